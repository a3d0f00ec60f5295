"""PyTorch's norm layers with another `forward`, which also takes a mask and a skip.

Pickles of format 1 name this module, and hold layers with no state beyond PyTorch's.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

from torch import Tensor, fx, nn
from torch.compiler import is_dynamo_compiling
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.instancenorm import _InstanceNorm

from normkit._core.options import Activation, Axis, checked_activation
from normkit.torch import _layers, _unfused, functional
from normkit.torch._opacus import KnownToOpacus, check_arguments


def named_layers(model: nn.Module) -> dict[str, nn.Module]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}: expected a torch.nn.Module")
    return dict(model.named_modules())


def counterpart(layer: Any) -> type | None:
    """The class of PyTorch's that computes what this layer of normkit's does."""
    kind = type(layer)
    if kind.__module__ != "normkit.torch" or layer.fused_activation is not None:
        return None
    return getattr(nn, kind.__name__) if getattr(layer, "normalized_axis", None) is None else None


def _bias_option(bias: bool) -> dict[str, Any]:
    """Older releases of PyTorch lack it."""
    return {} if bias else {"bias": False}


def _must_be_called(layer: nn.Module, arguments: Any) -> None:
    """In inference, `nn.TransformerEncoderLayer` takes only the weights of norms without a hook."""


class NormkitLayer(nn.Module):
    # A subclass may well have an `activation` of its own.
    fused_activation: Activation = None
    fused_negative_slope = 0.01

    def _fuse(self, activation: Activation, negative_slope: float) -> None:
        checked = checked_activation(activation, negative_slope)
        self.fused_activation, self.fused_negative_slope = checked

    def _epilogue(self, skip: Tensor | None) -> _unfused.Epilogue | None:
        if self.fused_activation is None and skip is None:
            return None
        return self.fused_activation, self.fused_negative_slope, skip

    def add_module(self, name: str, module: nn.Module | None) -> None:
        """Eager quantization adds this observer to just those layers that it will rebuild."""
        if name == "activation_post_process" and self.fused_activation is not None:
            raise TypeError(
                f"quantization would drop the activation of {self}: expected a layer without one. "
                "Set its qconfig to None to keep it in floating point, or build it without "
                "activation= and apply that after it."
            )
        super().add_module(name, module)

    def extra_repr(self) -> str:
        words = super().extra_repr()
        if self.fused_activation is not None:
            words += f", activation={self.fused_activation!r}"
        if self.fused_activation == "leaky_relu":
            words += f", negative_slope={self.fused_negative_slope}"
        return words

    def _get_name(self) -> str:
        return f"normkit.{type(self).__name__}"

    def _as_node(self, input: Any, mask: Any, skip: Any) -> Any:
        """Stay one node in a `torch.fx` graph, as PyTorch's layers do."""
        tracer = input.tracer
        options = {name: t for name, t in (("mask", mask), ("skip", skip)) if t is not None}
        hooked = self._forward_hooks or any(
            hook is not _must_be_called for hook in self._forward_pre_hooks.values()
        )
        own_forward = type(self).forward.__module__.startswith("normkit.")
        if self is not tracer.root and not hooked and own_forward:
            return tracer.create_proxy(
                "call_module", tracer.path_of_module(self), (input,), options
            )
        # The graph already has what hooks and subclasses add. It gets a layer without them.
        kind = next(k for k in type(self).__mro__ if k.__module__ == "normkit.torch")
        twin: Any = object.__new__(kind)
        blank = vars(nn.Module())
        vars(twin).update(vars(self), **{k: v for k, v in blank.items() if "hook" in k})
        name = tracer.get_fresh_qualname("_normkit_layer")
        vars(tracer.root)[name] = twin
        return tracer.create_proxy("call_module", name, (input,), options)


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
        activation: Activation = None,
        negative_slope: float = 0.01,
    ) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine, bias, device, dtype)  # type: ignore[arg-type]
        self.normalized_axis = axis
        self._fuse(activation, negative_slope)
        self._stay_called()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._stay_called()

    def _stay_called(self) -> None:
        """Any hook will do, and a new one could take the number of one that was unpickled."""
        differs = self.fused_activation is not None or self.normalized_axis is not None
        if differs and not self._forward_pre_hooks:
            self.register_forward_pre_hook(_must_be_called)

    def forward(
        self, input: Tensor, mask: Tensor | None = None, *, skip: Tensor | None = None
    ) -> Tensor:
        if isinstance(input, fx.Proxy):
            return self._as_node(input, mask, skip)
        if mask is not None or skip is not None:
            check_arguments(self, mask)
        shape, axis = self.normalized_shape, self.normalized_axis
        return functional.layer_norm(
            input,
            shape,
            self.weight,
            self.bias,
            self.eps,
            axis=axis,
            mask=mask,
            skip=skip,
            activation=self.fused_activation,
            negative_slope=self.fused_negative_slope,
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
        activation: Activation = None,
        negative_slope: float = 0.01,
    ) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine, device, dtype)  # type: ignore[arg-type]
        self.normalized_axis = axis
        self._fuse(activation, negative_slope)

    def forward(
        self, x: Tensor, mask: Tensor | None = None, *, skip: Tensor | None = None
    ) -> Tensor:
        if isinstance(x, fx.Proxy):
            return self._as_node(x, mask, skip)
        if mask is not None or skip is not None:
            check_arguments(self, mask)
        shape, axis = self.normalized_shape, self.normalized_axis
        return functional.rms_norm(
            x,
            shape,
            self.weight,
            self.eps,
            axis=axis,
            mask=mask,
            skip=skip,
            activation=self.fused_activation,
            negative_slope=self.fused_negative_slope,
        )


class GroupNorm(NormkitLayer, nn.GroupNorm):
    """`torch.nn.GroupNorm`."""

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        bias: bool = True,
        activation: Activation = None,
        negative_slope: float = 0.01,
    ) -> None:
        super().__init__(num_groups, num_channels, eps, affine, device, dtype, **_bias_option(bias))
        self._fuse(activation, negative_slope)

    def forward(
        self, input: Tensor, mask: Tensor | None = None, *, skip: Tensor | None = None
    ) -> Tensor:
        if isinstance(input, fx.Proxy):
            return self._as_node(input, mask, skip)
        if mask is not None or skip is not None:
            check_arguments(self, mask)
        groups = self.num_groups
        return functional.group_norm(
            input,
            groups,
            self.weight,
            self.bias,
            self.eps,
            mask=mask,
            skip=skip,
            activation=self.fused_activation,
            negative_slope=self.fused_negative_slope,
        )


class _Guarded:
    """An ordinary attribute, except to those of PyTorch's tools that would drop the activation.

    They offer no other hook, and it takes the reader's name to tell: `quantize_dynamic` also reads
    `qconfig`, but leaves norms alone.
    """

    def __init__(self, *tools: str, advice: str) -> None:
        self._tools, self._advice = tools, advice

    def __set_name__(self, kind: type, name: str) -> None:
        self._name = name

    def __get__(self, layer: Any, kind: type | None = None) -> Any:
        if layer is None:
            return self
        if layer.fused_activation and not is_dynamo_compiling():
            reader = sys._getframe(1).f_code.co_name
            if reader in self._tools:
                raise TypeError(f"{reader} would drop the activation of {layer}: {self._advice}")
        if self._name not in (own := layer.__dict__):
            raise AttributeError(self._name)
        return own[self._name]

    def __set__(self, layer: nn.Module, value: Any) -> None:
        vars(layer)[self._name] = value

    def __delete__(self, layer: nn.Module) -> None:
        if vars(layer).pop(self._name, self) is self:
            raise AttributeError(self._name)


class BatchNormLayer(NormkitLayer, KnownToOpacus, _BatchNorm):
    _judged_as = nn.BatchNorm1d
    qconfig = _Guarded(
        "convert_sync_batchnorm",
        advice="call normkit.torch.SyncBatchNorm.convert_sync_batchnorm(model) instead. In "
        "Lightning, also leave sync_batchnorm=False.",
    )
    eps: Any = _Guarded(
        "fuse_conv_bn_eval",
        "fuse_linear_bn_eval",
        advice="set its fused_activation to None, and apply the activation after the fused layer.",
    )

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        bias: bool = True,
        activation: Activation = None,
        negative_slope: float = 0.01,
    ) -> None:
        options: Any = num_features, eps, momentum, affine, track_running_stats, device, dtype
        super().__init__(*options, **_bias_option(bias))
        self._fuse(activation, negative_slope)

    def forward(
        self, input: Tensor, mask: Tensor | None = None, *, skip: Tensor | None = None
    ) -> Tensor:
        if isinstance(input, fx.Proxy):
            return self._as_node(input, mask, skip)
        return _layers.batch_norm(self, input, mask, self._epilogue(skip))

    def reset_running_stats(self) -> None:
        super().reset_running_stats()
        _layers.recount(self, forget=True)

    def _load_from_state_dict(self, *arguments: Any, **options: Any) -> None:
        super()._load_from_state_dict(*arguments, **options)
        _layers.recount(self, forget=True)

    def _apply(self, *arguments: Any, **options: Any) -> Any:
        super()._apply(*arguments, **options)
        _layers.recount(self, forget=False)
        return self


class BatchNorm1d(BatchNormLayer, nn.BatchNorm1d):
    """`torch.nn.BatchNorm1d`. A mask of shape (N, L) serves (N, C, L) input."""


class BatchNorm2d(BatchNormLayer, nn.BatchNorm2d):
    """`torch.nn.BatchNorm2d`."""


class BatchNorm3d(BatchNormLayer, nn.BatchNorm3d):
    """`torch.nn.BatchNorm3d`."""


class _InstanceNormLayer(NormkitLayer, KnownToOpacus, _InstanceNorm):
    _judged_as = nn.InstanceNorm1d

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
        device: Any = None,
        dtype: Any = None,
        *,
        bias: bool = True,
        activation: Activation = None,
        negative_slope: float = 0.01,
    ) -> None:
        options: Any = num_features, eps, momentum, affine, track_running_stats, device, dtype
        super().__init__(*options, **_bias_option(bias))
        self._fuse(activation, negative_slope)

    def forward(
        self, input: Tensor, mask: Tensor | None = None, *, skip: Tensor | None = None
    ) -> Tensor:
        if isinstance(input, fx.Proxy):
            return self._as_node(input, mask, skip)
        if mask is not None or skip is not None:
            check_arguments(self, mask)
        activation, slope = self.fused_activation, self.fused_negative_slope
        return _layers.instance_norm(
            self, input, mask, skip, activation=activation, negative_slope=slope
        )


class InstanceNorm1d(_InstanceNormLayer, nn.InstanceNorm1d):
    """`torch.nn.InstanceNorm1d`."""


class InstanceNorm2d(_InstanceNormLayer, nn.InstanceNorm2d):
    """`torch.nn.InstanceNorm2d`."""


class InstanceNorm3d(_InstanceNormLayer, nn.InstanceNorm3d):
    """`torch.nn.InstanceNorm3d`."""
