"""What all norms share, in PyTorch's elementary operations: x at mean 0 and variance 1."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor


class Standardized:
    """`h` is the result, in the widest dtype. `valid` has x's rank, or is None."""

    def __init__(
        self, x: Tensor, valid: Tensor | None, axes: tuple[int, ...], center: bool, eps: float
    ) -> None:
        self._valid, self._axes, self._center = valid, axes, center
        if valid is None:
            size = math.prod([x.shape[axis] for axis in axes])
            self._count = torch.full((), size, dtype=torch.int64, device=x.device)
        else:
            self._count = valid.expand(x.shape).sum(axes, keepdim=True)
        has_room = x.is_floating_point() and x.dtype.itemsize < 8 and widest(x) == torch.float64
        d = x = hide(valid, x).to(widest(x))

        self._pivot: Tensor | float = 0.0
        self._unit: Tensor | float = 1.0
        if not has_room and 0 not in x.shape:
            # Any constants would do for these two, so they take no part in derivatives.
            self._pivot, self._unit = pivot, unit = self._frame(x.detach(), eps)
            half = torch.where(unit > 1, 0.5, torch.ones_like(unit))  # x - pivot may overflow
            d = hide(valid, torch.addcmul(-pivot * half, x, half) / (unit * half))
        if center:
            self._rest = self._mean(d)
            d = hide(valid, d - self._rest)
        self._var = self._mean(d * d)
        self._rstd = reciprocal_root(self._var + (math.sqrt(eps) / self._unit) ** 2)
        self.h = d * self._rstd

    def _frame(self, x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        """A point near the mean, and a unit in which squares neither overflow nor underflow."""
        least = max(math.sqrt(eps), torch.finfo(x.dtype).tiny)
        if not self._center:
            unit = x.abs().amax(self._axes, keepdim=True).clamp(min=least)
            return torch.zeros_like(unit), unit
        high = hide(self._valid, x, -math.inf).amax(self._axes, keepdim=True)
        low = hide(self._valid, x, math.inf).amin(self._axes, keepdim=True)
        high, low = (torch.where(self._count > 0, end / 2, 0) for end in (high, low))
        middle, unit = high + low, (high - low).clamp(min=least)
        return middle + self._mean(hide(self._valid, (x - middle) / unit)) * unit, unit

    def _mean(self, values: Tensor) -> Tensor:
        """Of values that are 0 where masked."""
        return summed(values, self._axes) / self._count.clamp(min=1)

    def pull_back(self, g: Tensor) -> Tensor:
        """x's gradient from h's."""
        g = hide(self._valid, g).to(self.h.dtype)
        slope = g - self.h * self._mean(g * self.h)
        if self._center:
            slope = slope - self._mean(g)
        return hide(self._valid, slope * self._rstd / self._unit)

    def fields(self) -> Tensor:
        """As the kernels write them: count, mean, the rest of the mean, and variance."""
        home = "cpu" if self.h.is_mps else self.h.device
        parts = self._count, self._pivot, self._unit, self._rest, self._var
        count, pivot, unit, rest, var = (
            part.to(home).double() if isinstance(part, Tensor) else part for part in parts
        )
        mean = pivot + rest * unit
        mean_rest = rest * unit - (mean - pivot)
        fields = torch.stack(torch.broadcast_tensors(count, mean, mean_rest, var * unit * unit))
        return fields.squeeze([axis + 1 for axis in self._axes])


def widest(x: Tensor) -> torch.dtype:
    """The widest float dtype on x's device."""
    return torch.float32 if x.is_mps else torch.float64


def hide(valid: Tensor | None, values: Tensor, filler: float = 0) -> Tensor:
    return values if valid is None else torch.where(valid, values, filler)


def summed(values: Tensor, axes: Sequence[int]) -> Tensor:
    """One axis at a time, because PyTorch's sums over several lose accuracy in some layouts."""
    for axis in reversed(axes):
        values = values.sum(axis, keepdim=True)
    return values


def reciprocal_root(spread: Tensor) -> Tensor:
    """0 for 0, with finite derivatives."""
    return torch.where(spread == 0, 0, torch.where(spread == 0, 1, spread).rsqrt())
