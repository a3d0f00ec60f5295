"""`torch.nn.functional`'s norms with the same signatures and meanings, plus `mask`.

A mask is true or 1 where the input is valid. It has the input's rank and broadcasts, or the
input's shape without the feature (channel) axes. Other elements enter no statistic and give 0.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from normkit._core import checks
from normkit._core.options import Axis
from normkit.torch._drop_in import (
    autocast,
    by_running,
    left_to_pytorch,
    over_channels,
    standard_layout,
)
from normkit.torch._route import route
from normkit.torch._running import running_of

__all__ = ["batch_norm", "group_norm", "instance_norm", "layer_norm", "rms_norm"]


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    axis: Axis | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    """`torch.nn.functional.layer_norm`, over `axis` in place of the last axes if that is given."""
    if mask is None and axis is None and left_to_pytorch(input, weight):
        return F.layer_norm(input, normalized_shape, weight, bias, eps)
    options = "layer_norm", _axes(input, normalized_shape, axis), eps
    x = autocast("layer_norm", input.contiguous() if axis is None else input)
    return route(options, None, None, False, (x, weight, bias, mask), None)


def rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    axis: Axis | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    """`torch.nn.functional.rms_norm`, over `axis` in place of the last axes if that is given."""
    if mask is None and axis is None and left_to_pytorch(input, weight):
        return F.rms_norm(input, normalized_shape, weight, eps)
    if eps is None:  # the machine epsilon of the dtype that PyTorch computes in
        eps = 2.0**-52 if input.dtype == torch.float64 else 2.0**-23
    options = "rms_norm", _axes(input, normalized_shape, axis), eps
    if axis is None:
        input = input.contiguous() if input.is_cuda else standard_layout(input)
    inputs = autocast("rms_norm", input), weight, None, mask
    return route(options, None, None, False, inputs, None)


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    mask: Tensor | None = None,
) -> Tensor:
    """`torch.nn.functional.batch_norm`.

    A channel keeps its running statistics if the batch has fewer than two valid elements in it, or
    would make them infinite or NaN.
    """
    if mask is None and left_to_pytorch(input, weight):
        return F.batch_norm(input, running_mean, running_var, weight, bias, training, momentum, eps)
    x = standard_layout(input)
    if not training:
        return by_running(x, weight, bias, eps, mask, running_mean, running_var)
    running = running_of(running_mean, running_var, None, momentum)
    return over_channels("batch_norm", x, weight, bias, eps, mask, running)


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    mask: Tensor | None = None,
) -> Tensor:
    """`torch.nn.functional.group_norm`."""
    if mask is None and left_to_pytorch(input, weight):
        return F.group_norm(input, num_groups, weight, bias, eps)
    x = autocast("group_norm", standard_layout(input))
    inputs = x, weight, bias, mask
    return route(("group_norm", 1, eps, num_groups), None, None, False, inputs, None)


def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    mask: Tensor | None = None,
) -> Tensor:
    """`torch.nn.functional.instance_norm`. Running statistics skip what `batch_norm`'s skip."""
    if mask is None and left_to_pytorch(input, weight):
        statistics = running_mean, running_var
        return F.instance_norm(input, *statistics, weight, bias, use_input_stats, momentum, eps)
    x = input.contiguous()
    if not use_input_stats:
        return by_running(x, weight, bias, eps, mask, running_mean, running_var)
    if math.prod(x.shape[2:]) == 1:
        raise ValueError(f"input has shape {tuple(x.shape)}: expected more than 1 spatial element")
    running = running_of(running_mean, running_var, None, momentum)
    return over_channels("instance_norm", x, weight, bias, eps, mask, running)


def _axes(x: Tensor, normalized_shape: Any, axis: Axis | None) -> Axis:
    """The axes to normalize over, once x is known to have `normalized_shape` on them."""
    shape, sizes = x.shape, tuple(normalized_shape)
    if axis is None:
        if len(sizes) == 1 and shape and shape[-1] == sizes[0]:
            return -1
        if shape[-len(sizes) :] == sizes:
            return tuple(range(-len(sizes), 0))
    else:
        listed = sorted(
            a % max(len(shape), 1) for a in ((axis,) if isinstance(axis, int) else axis)
        )
        if shape and tuple([shape[a] for a in listed]) == sizes:
            return axis
        checks.axes("axis", axis, tuple(shape))
    where = "its last axes" if axis is None else f"axis {axis}"
    raise ValueError(
        f"input has shape {tuple(shape)}: expected normalized_shape {sizes} on {where}"
    )
