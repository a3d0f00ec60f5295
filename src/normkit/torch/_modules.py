"""PyTorch's norm layers with another `forward`, which also takes a mask.

`convert` changes only a layer's class, so these must work with no state beyond PyTorch's.
Pickles of format 1 name this module.
"""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.compiler import is_dynamo_compiling
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.instancenorm import _InstanceNorm

from normkit._core.options import Axis
from normkit._math.running import untouched
from normkit.torch import functional
from normkit.torch._context import transformed
from normkit.torch._drop_in import by_running, left_to_pytorch, over_channels, standard_layout
from normkit.torch._running import Running, running_of


def named_layers(model: nn.Module) -> dict[str, nn.Module]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}: expected a torch.nn.Module")
    return dict(model.named_modules())


class NormkitLayer(nn.Module):
    def _get_name(self) -> str:
        return f"normkit.{type(self).__name__}"

    def _as_leaf(self, input: Any, mask: Any) -> Any:
        """Stay one node in a `torch.fx` graph, as PyTorch's layers do."""
        options = {} if mask is None else {"mask": mask}
        path = input.tracer.path_of_module(self)
        return input.tracer.create_proxy("call_module", path, (input,), options)


class _OverAxes(NormkitLayer):
    normalized_axis: Axis | None = None

    def extra_repr(self) -> str:
        axis = "" if self.normalized_axis is None else f", axis={self.normalized_axis}"
        return super().extra_repr() + axis


class LayerNorm(_OverAxes, nn.LayerNorm):
    """`torch.nn.LayerNorm`. With `axis`, it normalizes over those axes in place of the last ones.

    `LayerNorm(channels, axis=1)` takes (N, C, H, W) input without a permute.
    """

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        axis: Axis | None = None,
    ) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine, bias, device, dtype)  # type: ignore[arg-type]
        self.normalized_axis = axis

    def forward(self, input: Tensor, mask: Tensor | None = None) -> Tensor:
        if isinstance(input, fx.Proxy):
            return self._as_leaf(input, mask)
        shape, axis = self.normalized_shape, self.normalized_axis
        return functional.layer_norm(
            input, shape, self.weight, self.bias, self.eps, axis=axis, mask=mask
        )


class RMSNorm(_OverAxes, nn.RMSNorm):
    """`torch.nn.RMSNorm`, with `axis` as in `LayerNorm`."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        axis: Axis | None = None,
    ) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine, device, dtype)  # type: ignore[arg-type]
        self.normalized_axis = axis

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        if isinstance(x, fx.Proxy):
            return self._as_leaf(x, mask)
        shape, axis = self.normalized_shape, self.normalized_axis
        return functional.rms_norm(x, shape, self.weight, self.eps, axis=axis, mask=mask)


class GroupNorm(NormkitLayer, nn.GroupNorm):
    """`torch.nn.GroupNorm`."""

    def forward(self, input: Tensor, mask: Tensor | None = None) -> Tensor:
        if isinstance(input, fx.Proxy):
            return self._as_leaf(input, mask)
        groups = self.num_groups
        return functional.group_norm(input, groups, self.weight, self.bias, self.eps, mask=mask)


class BatchNormLayer(NormkitLayer, _BatchNorm):
    _missed: Tensor | None = None  # as in `RUNNING`

    def forward(self, input: Tensor, mask: Tensor | None = None) -> Tensor:
        if isinstance(input, fx.Proxy):
            return self._as_leaf(input, mask)
        weight = self.weight
        if mask is None and left_to_pytorch(input, weight):
            return super().forward(input)
        self._check_input_dim(input)
        x = standard_layout(input)
        if self.training:
            running = self._running()
        else:
            running, mean, var = None, self.running_mean, self.running_var
            if mean is not None or var is not None:
                return by_running(x, weight, self.bias, self.eps, mask, mean, var)
        return over_channels("batch_norm", x, weight, self.bias, self.eps, mask, running)

    def _running(self) -> Running | None:
        if not self.track_running_stats:
            return None
        mean, var = self.running_mean, self.running_var
        batches, momentum = self.num_batches_tracked, self.momentum
        if momentum is not None or mean is None or var is None or batches is None:
            return running_of(mean, var, batches, momentum)
        return running_of(mean, var, batches, None, self._missed_batches(mean, var, batches))

    def _missed_batches(self, mean: Tensor, var: Tensor, batches: Tensor) -> Tensor:
        """Of each channel. It is no buffer, as programs pair those up with PyTorch's."""
        if torch.compiler.is_exporting() or (not is_dynamo_compiling() and transformed()):
            return untouched(mean, var) * batches  # these can keep no other state
        missed = self._missed
        if missed is None or missed.shape != mean.shape or missed.is_meta:
            missed = untouched(mean, var) * batches.to(mean.device)
        elif not is_dynamo_compiling() and missed.is_inference() and not mean.is_inference():
            missed = missed.clone()
        self._missed = missed = missed.to(mean.device)
        return missed

    def reset_running_stats(self) -> None:
        super().reset_running_stats()
        self._recount(None)

    def _load_from_state_dict(self, *arguments: Any, **options: Any) -> None:
        super()._load_from_state_dict(*arguments, **options)
        self._recount(None)

    def _apply(self, *arguments: Any, **options: Any) -> Any:
        super()._apply(*arguments, **options)
        self._recount(self._missed)
        return self

    def _recount(self, known: Tensor | None) -> None:
        """Ahead of the first call, which would otherwise be compiled twice."""
        mean, var, batches = self.running_mean, self.running_var, self.num_batches_tracked
        self._missed = known
        if self.momentum is None and all(_has_values(each) for each in (mean, var, batches)):
            self._missed_batches(mean, var, batches)  # type: ignore[arg-type]


def _has_values(buffer: Tensor | None) -> bool:
    return buffer is not None and not buffer.is_meta


class BatchNorm1d(BatchNormLayer, nn.BatchNorm1d):
    """`torch.nn.BatchNorm1d`. A mask of shape (N, L) serves (N, C, L) input."""


class BatchNorm2d(BatchNormLayer, nn.BatchNorm2d):
    """`torch.nn.BatchNorm2d`."""


class BatchNorm3d(BatchNormLayer, nn.BatchNorm3d):
    """`torch.nn.BatchNorm3d`."""


class _InstanceNormLayer(NormkitLayer, _InstanceNorm):
    def forward(self, input: Tensor, mask: Tensor | None = None) -> Tensor:
        if isinstance(input, fx.Proxy):
            return self._as_leaf(input, mask)
        self._check_input_dim(input)
        if input.ndim == self._get_no_batch_dim():
            return self.forward(input[None], None if mask is None else mask[None])[0]
        if input.shape[1] != self.num_features and not self.affine:
            warnings.warn(
                f"input has {input.shape[1]} channels, but num_features is {self.num_features}",
                stacklevel=2,
            )
        return functional.instance_norm(
            input,
            self.running_mean,
            self.running_var,
            self.weight,
            self.bias,
            self.training or not self.track_running_stats,
            self.momentum or 0.0,
            self.eps,
            mask=mask,
        )


class InstanceNorm1d(_InstanceNormLayer, nn.InstanceNorm1d):
    """`torch.nn.InstanceNorm1d`."""


class InstanceNorm2d(_InstanceNormLayer, nn.InstanceNorm2d):
    """`torch.nn.InstanceNorm2d`."""


class InstanceNorm3d(_InstanceNormLayer, nn.InstanceNorm3d):
    """`torch.nn.InstanceNorm3d`."""
