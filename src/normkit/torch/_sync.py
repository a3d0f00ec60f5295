"""Batch norm of a batch that is spread over processes, with one collective each way.

Pickles of format 1 name this module.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, fx, nn
from torch.nn.modules.batchnorm import _BatchNorm

from normkit._calls.operation import prepare
from normkit._core.backend import MOMENT_FIELDS
from normkit._core.operands import Inputs, SavedArrays
from normkit._core.options import Activation, Options
from normkit._math.across import means_and_weight, rescaling
from normkit._math.moments import FIELDS, Moments, fields_of, merge_all
from normkit.torch import _context, _layers, _unfused
from normkit.torch._drop_in import standard_layout
from normkit.torch._modules import (
    BatchNorm1d,
    BatchNorm2d,
    BatchNorm3d,
    BatchNormLayer,
    named_layers,
)
from normkit.torch._overrides import overridden, restore
from normkit.torch._running import track
from normkit.torch._tensors import ARRAYS, number, unpack

_PLAIN = (
    *(nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm),
    *(BatchNorm1d, BatchNorm2d, BatchNorm3d),
)


class SyncBatchNorm(BatchNormLayer):
    """`torch.nn.SyncBatchNorm` for CPU and CUDA tensors, on any back end, with masks.

    In training, the statistics are those of the valid elements on all ranks of `process_group`,
    however many each rank has. Every rank has to call forward and backward, even without data.

    It does not derive from `torch.nn.SyncBatchNorm`, which `DistributedDataParallel` refuses on
    the CPU.
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: Any = None,
        device: Any = None,
        dtype: Any = None,
        *,
        bias: bool = True,
        activation: Activation = None,
        negative_slope: float = 0.01,
    ) -> None:
        options: Any = num_features, eps, momentum, affine, track_running_stats, device, dtype
        super().__init__(*options, bias=bias, activation=activation, negative_slope=negative_slope)
        self.process_group = process_group

    _check_input_dim = vars(nn.SyncBatchNorm)["_check_input_dim"]
    _check_non_zero_input_channels = nn.SyncBatchNorm._check_non_zero_input_channels

    def forward(
        self, input: Tensor, mask: Tensor | None = None, *, skip: Tensor | None = None
    ) -> Tensor:
        if isinstance(input, fx.Proxy):
            return self._as_node(input, mask, skip)
        return batch_norm(self, input, mask, self._epilogue(skip))

    @classmethod
    def convert_sync_batchnorm(cls, module: nn.Module, process_group: Any = None) -> nn.Module:
        """`convert` the batch norm layers of a model, and no others, to `SyncBatchNorm`."""
        layers = {n: m for n, m in named_layers(module).items() if isinstance(m, _BatchNorm)}
        for name, layer in layers.items():
            # One layer that was quietly left out would train on its own rank's statistics.
            if type(layer) not in (*_PLAIN, SyncBatchNorm) or (
                "forward" in vars(layer) and "forward" not in overridden(layer)
            ):
                raise TypeError(
                    f"{name or 'the module'} is a {type(layer).__name__}, whose own behaviour "
                    "would be lost: expected plain batch norm layers. Replace it with a "
                    "SyncBatchNorm first."
                )
        for layer in layers.values():
            restore(layer)
            layer.__class__ = SyncBatchNorm
            layer.process_group = process_group
        return module


def batch_norm(layer: Any, input: Tensor, mask: Any, epilogue: _unfused.Epilogue | None) -> Tensor:
    distributed = layer.training and dist.is_available() and dist.is_initialized()
    if not distributed or dist.get_world_size(layer.process_group) <= 1:
        return _layers.batch_norm(layer, input, mask, epilogue)
    if torch.compiler.is_dynamo_compiling():
        return torch.compiler.disable(_synchronized)(layer, input, mask, epilogue)
    return _synchronized(layer, input, mask, epilogue)


def _synchronized(layer: Any, input: Tensor, mask: Any, epilogue: Any) -> Tensor:
    activation, slope, skip = epilogue or (None, 0.01, None)
    inputs = input, layer.weight, layer.bias, mask, skip
    if ARRAYS[input.device] is None or not _context.PLAIN.issuperset(map(type, inputs)):
        if mask is None:
            _unfused.check(input, epilogue)
            return _unfused.finished(nn.SyncBatchNorm.forward(layer, input), epilogue)
        raise NotImplementedError("SyncBatchNorm takes masks with plain CPU and CUDA tensors")
    if _context.transformed():
        raise NotImplementedError(
            "SyncBatchNorm does not work under torch.func or forward-mode differentiation"
        )
    layer._check_input_dim(input)
    running = _layers.running_statistics(layer)
    eps = number(layer.eps)
    options = Options("batch_norm", 1, eps, activation=activation, negative_slope=slope)
    y, fields = NormkitSyncBatchNorm.apply(
        standard_layout(input), layer.weight, layer.bias, skip, mask, options, layer.process_group
    )
    if running is not None:
        track(running, fields)
    return y


class NormkitSyncBatchNorm(torch.autograd.Function):
    """Returns y and the fields of the whole batch's moments."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Any,
        bias: Any,
        skip: Any,
        mask: Any,
        options: Options,
        group: Any,
    ) -> tuple[Tensor, Tensor]:
        arrays, channels = ARRAYS[x.device], x.shape[1]
        # Planning with a stand-in for the statistics finds any bad input before the collective.
        fields = x.new_empty((MOMENT_FIELDS, channels), dtype=torch.float64)
        _, mean, mean_rest, var = fields.unbind()
        wide_weight, wide_bias = _wide_parameters(x, weight, bias)
        given = {"mean": mean, "var": var, "mean_rest": mean_rest}
        inputs = Inputs(x, wide_weight, wide_bias, mask, skip=skip, **given)
        operation, inputs = prepare(arrays, options, inputs)

        mask, size = inputs.mask, x.numel() // max(channels, 1)
        whole, largest = _gathered(operation.measure(x, mask), wide_weight, size, group)
        torch.stack(fields_of(whole), out=fields)
        scale = rescaling(whole, options.eps) if x.dtype == torch.float64 else None
        if scale is None or (scale == 1).all():  # all ranks have the same bits, and so agree
            scale = None
        else:
            ranked = scale.reshape(channels, *[1] * (x.ndim - 2))
            scaled = x * ranked
            whole, _ = _gathered(operation.measure(scaled, mask), wide_weight, size, group)
            var, scale = whole.var + options.eps * scale * scale, ranked
            inputs = inputs._replace(x=scaled, mean=whole.mean, var=var, mean_rest=whole.mean_rest)
            operation, inputs = prepare(arrays, options._replace(eps=0.0), inputs)
        y, saved = operation.forward(inputs, None, None, True)

        ctx.rest = operation, mask, group, scale, largest
        sources = x, weight, bias if options.activation else None  # of the saved arrays
        ctx.save_for_backward(fields, *sources, *saved.arrays)
        ctx.mark_non_differentiable(fields)
        return y, fields

    @staticmethod
    def backward(ctx: Any, dy: Tensor, dfields: Any) -> tuple[Any, ...]:
        if torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(NormkitSyncBatchNorm.backward)(ctx, dy, None)
        if _context.transformed() or not torch._C._has_storage(dy):
            raise NotImplementedError("SyncBatchNorm takes no batched or forward-mode gradients")
        operation, mask, group, scale, largest = ctx.rest
        fields, x, weight, bias, *arrays = ctx.saved_tensors
        saved = SavedArrays(*arrays)._replace(mask=mask)
        want_x, want_weight, want_bias, want_skip, *_ = ctx.needs_input_grad
        with torch.no_grad():
            dense_dy = dy if _context.in_memory(dy) else torch.zeros_like(saved.x)
            # The skip's gradient comes with the last pass.
            skip = ("skip",) * want_skip
            wanted = "weight", "bias", *(() if want_x else skip)
            own = operation.backward(saved, dense_dy, wanted=wanted)
            dx, dweight, dbias, dskip = None, own.weight, own.bias, own.skip
            if want_x:
                count, sums = fields[FIELDS.index("count")], torch.stack([dbias, dweight])
                averaged = partial(_averaged, count, group)
                means, factor = means_and_weight(sums, saved.weight, largest, averaged)
                saved = saved._replace(weight=factor)
                last = operation.backward(saved, dense_dy, means=means, wanted=("x", *skip))
                dx, dskip = last.x if scale is None else last.x * scale, last.skip
        # The parameters' gradients stay this rank's own: averaging them is the caller's job.
        gradients = [dx, dweight if want_weight else None, dbias if want_bias else None, dskip]
        if _context.needs_graph(*(sources := (x, weight, bias, saved.skip, dy))):
            gradients = [g if g is None else _Final.apply(g, *sources) for g in gradients]
        return *gradients, None, None, None


class _Final(torch.autograd.Function):
    """A gradient that refuses to be differentiated by any of the tensors that it depends on."""

    @staticmethod
    def forward(ctx: Any, gradient: Tensor, *sources: Any) -> Tensor:
        return gradient.clone()

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> Any:
        raise NotImplementedError("SyncBatchNorm has no second derivatives across processes")


def _wide_parameters(x: Tensor, weight: Any, bias: Any) -> tuple[Tensor, Tensor]:
    """The sums that ranks exchange are these two's gradients, so both exist and are not halves."""
    double = torch.float64 in [tensor.dtype for tensor in (x, weight, bias) if tensor is not None]
    dtype = torch.float64 if double or not x.is_floating_point() else torch.float32
    return (
        x.new_ones(x.shape[1], dtype=dtype) if weight is None else weight.to(dtype),
        x.new_zeros(x.shape[1], dtype=dtype) if bias is None else bias.to(dtype),
    )


def _averaged(count: Tensor, group: Any, sums: Tensor) -> Tensor:
    dist.all_reduce(sums, group=group)
    return sums / count.clamp(min=1)


def _gathered(own: Moments, weight: Tensor, size: int, group: Any) -> tuple[Moments, Tensor]:
    """All ranks' moments merged, with the same bits on each, and their weights' largest magnitude.

    `size` counts masked values too.
    """
    message = torch.stack([*fields_of(own), weight.abs(), own.var.new_full(own.var.shape, size)])
    table = message.new_empty((dist.get_world_size(group), *message.shape))
    dist.all_gather(list(table.unbind()), message, group=group)
    # Only if no rank has more than one value do they all look, and wait for their devices.
    if size <= 1 and table.numel() and table[:, -1, 0].sum() == 1:
        raise ValueError(
            "all ranks together have one value per channel, and batch statistics need more than "
            "one. Use layer norm, which needs no batch."
        )
    return merge_all(unpack(table[:, :MOMENT_FIELDS].transpose(0, 1))), table[:, -2].amax(0)
