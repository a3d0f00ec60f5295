"""`forward` of batch and instance norm, for normkit's layers and for PyTorch's converted ones."""

from __future__ import annotations

import warnings
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn.modules.batchnorm import _BatchNorm

from normkit._math.running import untouched
from normkit.torch import _unfused, functional
from normkit.torch._context import transformed
from normkit.torch._drop_in import by_running, left_to_pytorch, over_channels, standard_layout
from normkit.torch._running import Running, running_of

MISSED = "_missed"  # as in `RUNNING`. It is no buffer, as programs pair those up with PyTorch's.


def batch_norm(layer: Any, input: Tensor, mask: Any, epilogue: _unfused.Epilogue | None) -> Tensor:
    weight = layer.weight
    if mask is None and left_to_pytorch(input, weight):
        _unfused.check(input, epilogue)
        return _unfused.finished(_BatchNorm.forward(layer, input), epilogue)
    layer._check_input_dim(input)
    x, own = standard_layout(input), layer.__dict__
    # A tiny call would feel the guard on this attribute of normkit's layers.
    eps = own["eps"] if "eps" in own else layer.eps  # noqa: SIM401
    if layer.training:
        running = running_statistics(layer)
    else:
        running, mean, var = None, layer.running_mean, layer.running_var
        if mean is not None or var is not None:
            return by_running(x, weight, layer.bias, eps, mask, mean, var, epilogue)
    return over_channels("batch_norm", x, weight, layer.bias, eps, mask, running, epilogue)


def running_statistics(layer: Any) -> Running | None:
    if not layer.track_running_stats:
        return None
    mean, var = layer.running_mean, layer.running_var
    batches, momentum = layer.num_batches_tracked, layer.momentum
    if momentum is not None or mean is None or var is None or batches is None:
        return running_of(mean, var, batches, momentum)
    return running_of(mean, var, batches, None, _missed_batches(layer, mean, var, batches))


def _missed_batches(layer: Any, mean: Tensor, var: Tensor, batches: Tensor) -> Tensor:
    """Of each channel."""
    if torch.compiler.is_exporting() or (not is_dynamo_compiling() and transformed()):
        return untouched(mean, var) * batches  # these can keep no other state
    missed = getattr(layer, MISSED, None)
    if missed is None or missed.shape != mean.shape or missed.is_meta:
        missed = untouched(mean, var) * batches.to(mean.device)
    elif not is_dynamo_compiling() and missed.is_inference() and not mean.is_inference():
        missed = missed.clone()
    layer._missed = missed = missed.to(mean.device)
    return missed


def recount(layer: Any, forget: bool) -> None:
    """After the buffers were replaced, and ahead of a call, which would be compiled twice."""
    if forget:
        layer._missed = None
    buffers = layer.running_mean, layer.running_var, layer.num_batches_tracked
    if layer.momentum is None and all(each is not None and not each.is_meta for each in buffers):
        _missed_batches(layer, *buffers)


def instance_norm(layer: Any, input: Tensor, mask: Any, skip: Any, **activation: Any) -> Tensor:
    layer._check_input_dim(input)
    if input.ndim == layer._get_no_batch_dim():
        mask, skip = (each if each is None else each[None] for each in (mask, skip))
        return instance_norm(layer, input[None], mask, skip, **activation)[0]
    if input.shape[1] != layer.num_features and not layer.affine:
        warnings.warn(
            f"input has {input.shape[1]} channels, but num_features is {layer.num_features}",
            stacklevel=3,
        )
    return functional.instance_norm(
        input,
        layer.running_mean,
        layer.running_var,
        layer.weight,
        layer.bias,
        layer.training or not layer.track_running_stats,
        layer.momentum or 0.0,
        layer.eps,
        mask=mask,
        skip=skip,
        **activation,
    )
