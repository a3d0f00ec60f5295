"""The norms in PyTorch's elementary operations, for where kernels cannot go.

These run on any device and tensor subclass, and can be differentiated to any order in any mode.
PyTorch's own norm operators cannot: some of their higher derivatives are wrong.
"""

from __future__ import annotations

import math
import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normkit import _dropout
from normkit._plan import Plan
from normkit.torch._tensors import TORCH_DTYPES


class Tape(NamedTuple):
    """What the gradients depend on. After a fused add, x is the total."""

    x: Tensor
    weight: Tensor | None
    mask: Tensor | None
    mean: Tensor | None
    var: Tensor | None
    seed: Any


def forward(plan: Plan, inputs: tuple[Any, ...], seed: Any) -> tuple[Tensor, Any, Any]:
    """y, the total of a fused add, and the fields of the moments where the plan has them."""
    x, weight, bias, mask, residual, mean, var, _ = inputs
    compute, valid = TORCH_DTYPES[plan.problem.compute], _valid(plan, x, mask)
    total = None
    if residual is not None:
        total = _hide(valid, residual.to(compute) + _dropped(plan, x.to(compute), seed))
        x = total = total.to(TORCH_DTYPES[plan.total.dtype])
    statistics = _Statistics(plan, x, valid, mean, var)
    y = statistics.h
    if weight is not None:
        y = y * _per_feature(plan, x, weight.to(compute))
    if bias is not None:
        y = y + _per_feature(plan, x, bias.to(compute))
    y = _hide(valid, y).to(TORCH_DTYPES[plan.y.dtype])
    return y, total, statistics.fields() if plan.moments else None


def moments(plan: Plan, x: Tensor, mask: Tensor | None) -> Tensor:
    """The fields of the moments behind each of a plan's statistics."""
    return _Statistics(plan, x, _valid(plan, x, mask), None, None, center=True).fields()


def backward(plan: Plan, tape: Tape, dy: Tensor | None, dtotal: Tensor | None) -> tuple[Any, ...]:
    """The gradients of x, weight, bias and the residual. Either given gradient may be None."""
    x, weight, mask, mean, var, seed = tape
    problem, valid = plan.problem, _valid(plan, x, mask)
    compute = TORCH_DTYPES[problem.compute]
    dx: Any = None
    dweight = dbias = None
    if dy is not None:
        statistics = _Statistics(plan, x, valid, mean, var)
        dy = _hide(valid, dy.to(compute))
        if weight is not None:
            dweight = _feature_sum(plan, dy * statistics.h).to(TORCH_DTYPES[problem.weight])
        if problem.bias is not None:
            dbias = _feature_sum(plan, dy).to(TORCH_DTYPES[problem.bias])
        g = dy if weight is None else dy * _per_feature(plan, x, weight.to(compute))
        dx = statistics.pull_back(g)
    if dtotal is not None:
        dx = dtotal.to(compute) if dx is None else dx + dtotal
    if dx is None:
        return None, None, None, None
    dx = _hide(valid, dx)
    dresidual = plan.residual_gradient and dx.to(TORCH_DTYPES[plan.residual_gradient.dtype])
    return _dropped(plan, dx, seed).to(TORCH_DTYPES[plan.y.dtype]), dweight, dbias, dresidual


class _Statistics:
    """`h` is x normalized. Inside, group norm's channel axis is split in two."""

    def __init__(
        self, plan: Plan, x: Tensor, valid: Any, mean: Any, var: Any, center: bool = False
    ) -> None:
        self._shape, self._given = x.shape, mean is not None
        self._center, eps = center or plan.problem.center, plan.problem.eps
        x = _hide(valid, x.to(TORCH_DTYPES[plan.problem.compute]))
        if self._given:
            wide = torch.promote_types(x.dtype, torch.promote_types(mean.dtype, var.dtype))
            self._rstd = _reciprocal_root(_per_feature(plan, x, var.to(wide)) + eps)
            self.h = (x - _per_feature(plan, x, mean.to(wide))) * self._rstd
            return
        x, self._valid, self._axes = by_statistic(plan, x, valid)
        if self._valid is None:
            size = math.prod([x.shape[axis] for axis in self._axes])
            self._count = x.new_full((), size, dtype=torch.int64)
        else:
            self._count = self._valid.expand(x.shape).sum(self._axes, keepdim=True)

        # Any constants would do for these two, so they take no part in derivatives.
        self._pivot, self._reach = pivot, reach = self._frame(x.detach(), eps)
        if self._center:
            half = torch.where(reach > 1, 0.5, torch.ones_like(reach))  # x - pivot may overflow
            d = _hide(self._valid, torch.addcmul(-pivot * half, x, half) / (reach * half))
            self._rest = self._mean(d)
            d = _hide(self._valid, d - self._rest)
        else:
            d = x / reach
        self._var = self._mean(d * d)
        scaled_rstd = _reciprocal_root(self._var + (math.sqrt(eps) / reach) ** 2)
        self._h, self._rstd = d * scaled_rstd, scaled_rstd / reach
        self.h = self._h.reshape(self._shape)

    def _frame(self, x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        """A point near the mean, and a unit in which squares neither overflow nor underflow."""
        if 0 in x.shape:
            nothing = self._mean(x)
            return nothing, nothing + 1
        if self._center:
            high = _hide(self._valid, x, -math.inf).amax(self._axes, keepdim=True)
            low = _hide(self._valid, x, math.inf).amin(self._axes, keepdim=True)
            high, low = (torch.where(self._count > 0, end / 2, 0) for end in (high, low))
            middle, reach = high + low, high - low
        else:
            middle = reach = x.abs().amax(self._axes, keepdim=True)
        reach = reach.clamp(min=max(math.sqrt(eps), torch.finfo(x.dtype).tiny))
        if self._center:
            middle = middle + self._mean(_hide(self._valid, (x - middle) / reach)) * reach
        return middle, reach

    def _mean(self, values: Tensor) -> Tensor:
        """Of values that are 0 where masked."""
        return values.sum(self._axes, keepdim=True) / self._count.clamp(min=1)

    def pull_back(self, g: Tensor) -> Tensor:
        """x's gradient from h's."""
        if self._given:
            return g * self._rstd
        g = g.reshape(self._h.shape)
        slope = g - self._h * self._mean(g * self._h)
        return (self._rstd * (slope - self._mean(g) if self._center else slope)).reshape(
            self._shape
        )

    def fields(self) -> Tensor:
        parts = self._count, self._pivot, self._reach, self._rest, self._var
        home = "cpu" if self._var.is_mps else self._var.device  # Apple's GPUs have no float64
        count, pivot, reach, rest, var = (part.to(home).double() for part in parts)
        mean = pivot + rest * reach
        mean_rest = (rest * reach - (mean - pivot)).detach()
        fields = torch.stack([count.expand(mean.shape), mean, mean_rest, var * reach * reach])
        return fields.squeeze([axis + 1 for axis in self._axes])


def by_statistic(plan: Plan, x: Tensor, valid: Any) -> tuple[Tensor, Any, tuple[int, ...]]:
    """x and its mask, reshaped such that each statistic covers the returned axes."""
    reduced, features, groups = plan.roles
    if features in ((), reduced) or groups == plan.y.shape[features[0]]:
        return x, valid, reduced
    (channel,) = features

    def split(array: Tensor) -> Tensor:
        size = array.shape[channel]
        halves = (1, 1) if size == 1 else (groups, size // groups)
        return array.reshape(*array.shape[:channel], *halves, *array.shape[channel + 1 :])

    axes = (channel + 1, *(axis + (axis > channel) for axis in reduced))
    return split(x), None if valid is None else split(valid), axes


def _valid(plan: Plan, x: Tensor, mask: Tensor | None) -> Tensor | None:
    """The mask as booleans of x's rank."""
    if mask is None or plan.mask_shape is None:
        return None
    shape = [1 if size == 1 else x.shape[axis] for axis, size in enumerate(plan.mask_shape)]
    return (mask == 1).reshape(shape)


def _hide(valid: Tensor | None, values: Tensor, filler: float = 0) -> Tensor:
    return values if valid is None else torch.where(valid, values, filler)


def _per_feature(plan: Plan, x: Tensor, values: Tensor) -> Tensor:
    return values.reshape(
        [n if axis in plan.roles.features else 1 for axis, n in enumerate(x.shape)]
    )


def _feature_sum(plan: Plan, values: Tensor) -> Tensor:
    others = [axis for axis in range(values.ndim) if axis not in plan.roles.features]
    return values.sum(others) if others else values


def _reciprocal_root(spread: Tensor) -> Tensor:
    """0 for 0, with finite derivatives."""
    return torch.where(spread == 0, 0, torch.where(spread == 0, 1, spread).rsqrt())


def _dropped(plan: Plan, values: Tensor, seed: Any) -> Tensor:
    """Dropout of the very elements that the kernels drop for this seed."""
    dropout = plan.problem.dropout
    if not dropout:
        return values

    def numbered(columns: bool) -> _Unsigned:
        sizes = [
            n if (a in plan.roles.reduced) == columns else 1 for a, n in enumerate(values.shape)
        ]
        return _Unsigned(torch.arange(math.prod(sizes), device=values.device).reshape(sizes))

    seed = _Unsigned(seed_tensor(seed, values.device))
    key = _dropout.scramble(_dropout.scramble(seed) + numbered(columns=False))
    bits = _dropout.random_bits(numbered(columns=True), key, key >> 32).bits
    kept = bits >= (_dropout.threshold(dropout) if dropout < 1 else 2**32)
    return torch.where(kept, values * _dropout.gain(dropout), 0)


def seed_tensor(seed: Any, device: Any) -> Tensor:
    """A seed's 64 bits as int64."""
    if isinstance(seed, Tensor):
        return seed
    return torch.full((), _signed(seed), dtype=torch.int64, device=device)


def _signed(number: Any) -> Any:
    return number - 2**64 if number >= 2**63 else number


def _same_as_signed(operation: Any) -> Any:
    def method(self: _Unsigned, other: Any) -> _Unsigned:
        operand = other.bits if isinstance(other, _Unsigned) else _signed(int(other))
        return _Unsigned(operation(self.bits, operand))

    return method


class _Unsigned:
    """The uint64 arithmetic that PyTorch lacks, on int64 tensors."""

    def __init__(self, bits: Tensor) -> None:
        self.bits = bits

    __add__, __mul__ = _same_as_signed(operator.add), _same_as_signed(operator.mul)
    __and__, __xor__ = _same_as_signed(operator.and_), _same_as_signed(operator.xor)

    def __rshift__(self, count: Any) -> _Unsigned:
        return _Unsigned(self.bits >> int(count)) & (1 << 64 - int(count)) - 1
