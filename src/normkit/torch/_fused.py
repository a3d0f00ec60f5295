"""What a rewritten graph calls in place of the nodes that a norm took."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from normkit._core import checks
from normkit._core.operands import PLACES, Inputs
from normkit._core.options import Options
from normkit.torch._context import needs_graph, transformed
from normkit.torch._drop_in import tracked
from normkit.torch._route import route
from normkit.torch._running import Running
from normkit.torch._unfused import finished


def norm(options: tuple[Any, ...], inputs: tuple[Any, ...], running: Any) -> Any:
    if running is not None:
        return tracked(options, inputs, Running(*running))
    if not is_frozen(inputs):
        return route(options, None, None, False, inputs, None)
    named, given = Options(*options), Inputs(*inputs)
    alone = tuple(named._replace(activation=None)), tuple(given._replace(skip=None))
    y = NormkitFrozenNorm.apply(given.x, *alone)
    return finished(y, (named.activation, named.negative_slope, given.skip))


def is_frozen(inputs: tuple[Any, ...]) -> bool:
    """With constant statistics and parameters, backward needs no x, and none is kept."""
    if len(inputs) <= PLACES.mean or inputs[PLACES.mean] is None:
        return False
    if is_dynamo_compiling() or not needs_graph((given := Inputs(*inputs)).x):
        return False
    small = [each for each in (given.weight, given.bias, given.mean, given.var) if each is not None]
    flat = all(each.ndim == 1 for each in small)
    return flat and given.mask is None and not (needs_graph(*small) or transformed())


class NormkitFrozenNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, options: Any, inputs: Any) -> Tensor:
        named, given = Options(*options), Inputs(*inputs)
        y = route(options, None, None, False, inputs, None)
        scale = (given.var.double() + named.eps).rsqrt()
        scale = scale if given.weight is None else scale * given.weight
        ctx.scale = scale.to(y.dtype).reshape(-1, *[1] * (x.ndim - 1 - named.axis % x.ndim))
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Any, ...]:
        return dy * ctx.scale, None, None


def own_copy(x: Tensor, *others: Tensor) -> Tensor:
    """The layer's formula kept no x for backward, so its caller is free to change that."""
    return x.clone() if needs_graph(x, *others) else x


def permuted_mask(mask: Any, x: Tensor, order: tuple[int, ...], features: tuple[int, ...]) -> Any:
    """For a layer that normalizes x, its input permuted by `order`, over `features`."""
    if mask is None:
        return None
    shape = tuple([x.shape[order.index(axis)] for axis in range(x.ndim)])
    absent = tuple(sorted([order[axis] for axis in features]))
    return mask.reshape(checks.mask_shape(tuple(mask.shape), shape, [absent])).permute(order)
