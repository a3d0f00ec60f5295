"""The norms in a library's elementary operations, for where kernels cannot go.

These run on any device, and can be differentiated to any order in any mode. PyTorch's own norm
operators cannot: some of their higher derivatives are wrong.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from normkit._core.backend import Array
from normkit._core.plan import Plan
from normkit._math import epilogue
from normkit._math.moments import Moments
from normkit._math.namespace import Differentiable

_PIECEWISE_LINEAR = "relu", "relu6", "leaky_relu"
_STRAIGHT = 1000.0  # beyond this, the other activations are z or 0, even in float64


class _Centered:
    """x = pivot + unit * (rest + d), where d has mean 0 and squares that stay in range.

    All is in `dtype`. `valid` has x's rank, or is None. With `eps=None` no root will be taken.
    """

    def __init__(
        self,
        space: Differentiable,
        x: Array,
        valid: Array | None,
        axes: tuple[int, ...],
        dtype: Any,
        center: bool,
        eps: float | None,
    ) -> None:
        self._space, self._valid, self._axes, self._center = space, valid, axes, center
        has_room = space.is_float(x) and x.dtype.itemsize < 8 and dtype.itemsize == 8
        d = x = space.cast(self._hide(x), dtype)
        self.count = space.count(x, valid, axes)

        self.pivot: Array = 0.0
        self.unit: Array = 1.0
        self.rest: Array = 0.0
        if not has_room and 0 not in x.shape:
            # Any constants would do for these two, so they take no part in derivatives.
            self.pivot, self.unit = pivot, unit = self._frame(space.constant(x), eps)
            half = space.xp.where(unit > 1, 0.5, space.xp.ones_like(unit))  # x - pivot may overflow
            d = self._hide((x * half - pivot * half) / (unit * half))
        if center:
            self.rest = self._mean(d)
            d = self._hide(d - self.rest)
        self.d, self.var = d, self._mean(d * d)

    def _frame(self, x: Array, eps: float | None) -> tuple[Array, Array]:
        """A point near the mean, and a unit near the spread."""
        xp = self._space.xp
        limits = xp.finfo(x.dtype)
        if (
            eps is None
        ):  # the mean's derivatives pass through the unit, and must not leave the range
            least, most = float(limits.tiny) ** 0.25, float(limits.max) ** 0.25
        else:  # XLA divides by the reciprocal, which is 0 where it would be subnormal
            least, most = max(math.sqrt(eps), float(limits.tiny)), float(limits.max) / 16

        def unit_for(spread: Array, flat: Array) -> Array:
            return xp.where(flat, least if eps else 1.0, xp.clip(spread, least, most))

        if not self._center:
            peak = xp.amax(abs(x), axis=self._axes, keepdims=True)
            return xp.zeros_like(peak), unit_for(peak, peak == 0)
        ends = self._space.extremes(self._hide(x, math.inf), self._hide(x, -math.inf), self._axes)
        low, high = (xp.where(self.count > 0, end, 0) for end in ends)
        middle, unit = high / 2 + low / 2, unit_for(high / 2 - low / 2, high == low)
        return middle + self._mean(self._hide((x - middle) / unit)) * unit, unit

    def _hide(self, values: Array, filler: float = 0) -> Array:
        return values if self._valid is None else self._space.xp.where(self._valid, values, filler)

    def _mean(self, values: Array) -> Array:
        """Of values that are 0 where masked."""
        return self._space.sum(values, self._axes) / self.count.clip(min=1)


class Standardized(_Centered):
    """What all norms share: `h` is x at mean 0 and variance 1."""

    def __init__(
        self,
        space: Differentiable,
        x: Array,
        valid: Array | None,
        axes: tuple[int, ...],
        dtype: Any,
        center: bool,
        eps: float,
    ) -> None:
        super().__init__(space, x, valid, axes, dtype, center, eps)
        self.rstd = _reciprocal_root(space, self.var + (math.sqrt(eps) / self.unit) ** 2)
        self.h = self.d * self.rstd

    def pull_back(self, g: Array) -> Array:
        """x's gradient from h's."""
        g = self._space.cast(self._hide(g), self.h.dtype)
        slope = g - self.h * self._mean(g * self.h)
        if self._center:
            slope = slope - self._mean(g)
        return self._hide(slope * self.rstd / self.unit)


class Formulas:
    """One call's steps, computed in `dtype`. The inputs' mask is boolean and has x's rank.

    Sizes are read from the arrays, as those in the plan may be examples of symbolic ones.
    """

    def __init__(self, space: Differentiable, plan: Plan, inputs: Any, dtype: Any) -> None:
        self._space, self._plan, self._inputs, self._dtype = space, plan, inputs, dtype

    def total(self, dropped: Array) -> Array:
        """From x after dropout."""
        return self.hide(self._space.cast(self._inputs.residual, self._dtype) + dropped)

    def normalized(self, x: Array) -> tuple[Array, Callable[[Array], Array]]:
        """h, and the function from its gradient to x's. After a fused add, x is the total."""
        space, inputs = self._space, self._inputs
        if inputs.mean is not None:
            rstd = self._given_rstd()
            # The whole distance may overflow.
            half = space.cast(self.hide(x), self._dtype) / 2 - self.per_feature(inputs.mean) / 2
            return self.hide(half * (2 * rstd)), lambda g: g * rstd
        own = self._standardized(x)
        h = own.h
        return h.reshape(x.shape), lambda g: own.pull_back(g.reshape(h.shape)).reshape(x.shape)

    def statistics(self, x: Array) -> tuple[Array, ...]:
        """The pivot, unit, rest, rstd and count, with h = ((x - pivot) / unit - rest) * rstd."""
        if self._inputs.mean is not None:
            return self.per_feature(self._inputs.mean), 1.0, 0.0, self._given_rstd(), 1.0
        own = self._standardized(x)
        return own.pivot, own.unit, own.rest, own.rstd, own.count

    def _given_rstd(self) -> Array:
        spread = self.per_feature(self._inputs.var) + self._plan.problem.eps
        return _reciprocal_root(self._space, spread)

    def _standardized(self, x: Array) -> Standardized:
        center, eps = self._plan.problem.center, self._plan.problem.eps
        return Standardized(self._space, *self.by_statistic(x), self._dtype, center, eps)

    def output(self, h: Array) -> Array:
        z, problem = self._argument(h), self._plan.problem
        if problem.activation is None:
            return z
        value, pull_back = _activations(self._space)[problem.activation]
        xp, constant, slope = self._space.xp, self._space.constant, problem.negative_slope
        if problem.activation in _PIECEWISE_LINEAR:
            # The pull-back says which side a kink belongs to.
            y, flat = value(z, slope), pull_back(xp.ones_like(z), constant(z), slope) == 0
            return self.hide(xp.where(flat, constant(y), y))
        # A huge z in the formula would make derivatives of the form 0 * inf.
        curve = value(self._bounded(z), slope)
        return self.hide(xp.where(z > _STRAIGHT, z, xp.where(z < -_STRAIGHT, 0, curve)))

    def upstream(self, dy: Array, h: Array) -> Array:
        """The gradient of the activation's argument."""
        dy, problem = self.hide(self._space.cast(dy, self._dtype)), self._plan.problem
        if problem.activation is None:
            return dy
        _, pull_back = _activations(self._space)[problem.activation]
        return pull_back(dy, self._bounded(self._argument(h)), problem.negative_slope)

    def weighted(self, values: Array) -> Array:
        weight = self._inputs.weight
        if weight is None:
            return values
        if weight.ndim == values.ndim:  # it may have entries, and so NaN, for masked elements alone
            return values * self.hide(self.per_feature(weight))
        return values * self.per_feature(weight)

    def _argument(self, h: Array) -> Array:
        z = self.weighted(h)
        for term in (self._inputs.bias, self._inputs.skip):
            if term is not None:
                z = z + self.per_feature(term)
        return self.hide(z)

    def _bounded(self, z: Array) -> Array:
        where = self._space.xp.where
        return where(z > _STRAIGHT, _STRAIGHT, where(z < -_STRAIGHT, -_STRAIGHT, z))

    def moments(self, widen: Callable[[Array], Array]) -> Moments:
        """Those behind each statistic. Their parts pass through `widen` before they are joined."""
        x, valid, axes = self.by_statistic(self._inputs.x)
        own = _Centered(self._space, x, valid, axes, self._dtype, True, None)
        count, pivot, unit, rest, var = (
            part if isinstance(part, float) else widen(part)
            for part in (own.count, own.pivot, own.unit, own.rest, own.var)
        )
        mean: Array = pivot + rest * unit
        fields = count, mean, var * unit * unit, rest * unit - (mean - pivot)
        return Moments(*(self._space.xp.broadcast_to(f, mean.shape).squeeze(axes) for f in fields))

    def by_statistic(self, x: Array) -> tuple[Array, Array | None, tuple[int, ...]]:
        """x and the mask, reshaped such that each statistic covers the returned axes."""
        plan, valid = self._plan, self._inputs.mask
        if plan.options.norm.grouped:
            x, valid = (a if a is None else a.reshape(plan.split(a.shape)) for a in (x, valid))
        return x, valid, plan.statistic_axes

    def per_feature(self, values: Array) -> Array:
        """At x's rank, which they may have already."""
        features, shape = self._plan.roles.features, self._inputs.x.shape
        if values.ndim != len(shape):
            values = values.reshape([n if a in features else 1 for a, n in enumerate(shape)])
        return self._space.cast(values, self._dtype)

    def hide(self, values: Array) -> Array:
        valid = self._inputs.mask
        return values if valid is None else self._space.xp.where(valid, values, 0)


def _activations(space: Differentiable) -> dict[str | None, Any]:
    def normal(z: Array) -> tuple[Array, Array]:
        density = space.xp.exp(z * z * -0.5) * (2 * math.pi) ** -0.5
        return space.erfc(z * -math.sqrt(0.5)) / 2, density

    return epilogue.formulas(
        epilogue.Elementary(space.xp.where, lambda a, b, c: a * b + c, space.sigmoid, normal)
    )


def _reciprocal_root(space: Differentiable, spread: Array) -> Array:
    """0 for 0, as in the kernels, and with finite derivatives."""
    where = space.xp.where
    return where(spread == 0, 0, space.rsqrt(where(spread == 0, 1, spread)))
