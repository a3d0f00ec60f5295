"""`torch.nn.functional`'s norms with the same signatures and meanings, plus a few keywords.

A mask is true or 1 where the input is valid. It has the input's rank and broadcasts, or the
input's shape without the feature (channel) axes. Other elements enter no statistic and give 0.

Each computes `activation(h * weight + bias + skip)` in one pass, as `normkit.layer_norm` does, and
likewise takes a weight and a bias of the input's rank.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from normkit._core import checks
from normkit._core.options import Activation, Axis, with_epilogue
from normkit.torch._drop_in import (
    autocast,
    by_running,
    left_to_pytorch,
    over_channels,
    row_layout,
    standard_layout,
)
from normkit.torch._route import route
from normkit.torch._running import running_of
from normkit.torch._unfused import unfused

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
    skip: Tensor | None = None,
    activation: Activation = None,
    negative_slope: float = 0.01,
) -> Tensor:
    """`torch.nn.functional.layer_norm`, over `axis` in place of the last axes if that is given."""
    epilogue = None if activation is None and skip is None else (activation, negative_slope, skip)
    if axis is not None and _is_last_of_nested(input, normalized_shape, axis):
        axis = None
    if mask is None and axis is None and left_to_pytorch(input, weight):
        norm = partial(F.layer_norm, input, normalized_shape, eps=eps)
        return unfused(norm, input, (weight, bias), normalized_shape, epilogue)
    options: Any = "layer_norm", _axes(input, normalized_shape, axis), eps
    if axis is None and not input.is_contiguous():
        input = row_layout(input, centers=True)
    inputs: Any = autocast("layer_norm", input), weight, bias, mask
    if epilogue:
        options, inputs = with_epilogue(options, inputs, *epilogue)
    return route(options, None, None, False, inputs, None)


def rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    axis: Axis | None = None,
    mask: Tensor | None = None,
    skip: Tensor | None = None,
    activation: Activation = None,
    negative_slope: float = 0.01,
) -> Tensor:
    """`torch.nn.functional.rms_norm`, over `axis` in place of the last axes if that is given."""
    epilogue = None if activation is None and skip is None else (activation, negative_slope, skip)
    if axis is not None and _is_last_of_nested(input, normalized_shape, axis):
        axis = None
    if mask is None and axis is None and left_to_pytorch(input, weight):
        norm = partial(F.rms_norm, input, normalized_shape, eps=eps)
        return unfused(norm, input, (weight,), normalized_shape, epilogue)
    if eps is None:  # the machine epsilon of the dtype that PyTorch computes in
        eps = 2.0**-52 if input.dtype == torch.float64 else 2.0**-23
    options: Any = "rms_norm", _axes(input, normalized_shape, axis), eps
    if axis is None and not input.is_contiguous():
        input = row_layout(input, centers=False)
    inputs: Any = autocast("rms_norm", input), weight, None, mask
    if epilogue:
        options, inputs = with_epilogue(options, inputs, *epilogue)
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
    skip: Tensor | None = None,
    activation: Activation = None,
    negative_slope: float = 0.01,
) -> Tensor:
    """`torch.nn.functional.batch_norm`.

    A channel keeps its running statistics if the batch has fewer than two valid elements in it, or
    would make them infinite or NaN.
    """
    epilogue = None if activation is None and skip is None else (activation, negative_slope, skip)
    if mask is None and left_to_pytorch(input, weight):
        rule: Any = {"training": training, "momentum": momentum, "eps": eps}
        norm = partial(F.batch_norm, input, running_mean, running_var, **rule)
        return unfused(norm, input, (weight, bias), None, epilogue)
    x = standard_layout(input)
    if not training:
        return by_running(x, weight, bias, eps, mask, running_mean, running_var, epilogue)
    running = running_of(running_mean, running_var, None, momentum)
    return over_channels("batch_norm", x, weight, bias, eps, mask, running, epilogue)


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    mask: Tensor | None = None,
    skip: Tensor | None = None,
    activation: Activation = None,
    negative_slope: float = 0.01,
) -> Tensor:
    """`torch.nn.functional.group_norm`."""
    epilogue = None if activation is None and skip is None else (activation, negative_slope, skip)
    if mask is None and left_to_pytorch(input, weight):
        norm = partial(F.group_norm, input, num_groups, eps=eps)
        return unfused(norm, input, (weight, bias), None, epilogue)
    options: Any = "group_norm", 1, eps, num_groups
    inputs: Any = autocast("group_norm", standard_layout(input)), weight, bias, mask
    if epilogue:
        options, inputs = with_epilogue(options, inputs, *epilogue)
    return route(options, None, None, False, inputs, None)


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
    skip: Tensor | None = None,
    activation: Activation = None,
    negative_slope: float = 0.01,
) -> Tensor:
    """`torch.nn.functional.instance_norm`. Running statistics skip what `batch_norm`'s skip."""
    epilogue = None if activation is None and skip is None else (activation, negative_slope, skip)
    if mask is None and left_to_pytorch(input, weight):
        rule: Any = {"use_input_stats": use_input_stats, "momentum": momentum, "eps": eps}
        norm = partial(F.instance_norm, input, running_mean, running_var, **rule)
        return unfused(norm, input, (weight, bias), None, epilogue)
    x = input.contiguous()
    if not use_input_stats:
        return by_running(x, weight, bias, eps, mask, running_mean, running_var, epilogue)
    if math.prod(x.shape[2:]) == 1:
        raise ValueError(f"input has shape {tuple(x.shape)}: expected more than 1 spatial element")
    running = running_of(running_mean, running_var, None, momentum)
    return over_channels("instance_norm", x, weight, bias, eps, mask, running, epilogue)


def _is_last_of_nested(x: Any, normalized_shape: Any, axis: Axis) -> bool:
    """`nn.TransformerEncoder` makes tensors without a shape, which only PyTorch's norms take."""
    if not (isinstance(x, Tensor) and x.is_nested and x.layout is torch.strided):
        return False
    listed = sorted(a + x.ndim * (a < 0) for a in ((axis,) if isinstance(axis, int) else axis))
    if listed != list(range(x.ndim - len(normalized_shape), x.ndim)):
        raise TypeError(
            f"input is a nested tensor and axis is {axis}: expected its last axes. In "
            "nn.TransformerEncoder, pass enable_nested_tensor=False."
        )
    return True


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
