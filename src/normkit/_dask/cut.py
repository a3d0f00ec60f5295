"""What a task does with a chunk that holds parts of statistics. Chunks all have x's rank.

Any norm is then two batch norms with given statistics. The first has a channel for each statistic,
and gives h. The second has one for each parameter, and statistics that change nothing.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np

from normkit._calls.operation import run
from normkit._calls.saved import Gradients
from normkit._core.backend import FLOAT64, Array
from normkit._core.operands import Inputs
from normkit._core.options import Options
from normkit._dask import ranges
from normkit._dask.ranges import Partial, Rule, Settled
from normkit._dask.rereading import check_marked, mark
from normkit._dask.whole import ARRAYS, PARAMETERS, Call, Norm, shares
from normkit._math.moments import Moments


def measure(call: Call, rule: Rule, x: Array, mask: Array = None, skip: Array = None) -> Partial:
    wide = x.astype(FLOAT64, copy=False) if call.compute == FLOAT64 else x

    def fields(shift: int) -> Array:
        inputs = Inputs(call.split(np.ldexp(wide, shift) if shift else wide), mask=call.split(mask))
        m = run(ARRAYS, Options("moments", call.axes), inputs, None, None, False)
        if not call.options.norm.centers:
            m = Moments(m.count, np.zeros_like(m.mean), m.var + m.mean * m.mean)
        return ranges.stacked(m)

    return rule.measured(fields, mark(x, mask, skip))


def forward(call: Call, **chunks: Any) -> Array:
    return _Chunk(call, **chunks).y.astype(call.y, copy=False)


def sums(call: Call, dy: Array, **chunks: Any) -> dict[str, Partial]:
    """The chunk's share of each parameter's gradient, and as "x" of the sums that dx needs."""
    chunk = _Chunk(call, **chunks)
    first = chunk.pulled_back(dy)

    def fields(shift: int) -> Array:
        norm, g = chunk.scaled(dy, shift) if shift else (chunk.norm, chunk.by_statistic(first.x))
        own = norm.backward(g, "weight", "bias")
        magnitude = abs(g).max((0, 2), initial=0, where=chunk.valid)
        return np.stack([own.bias, own.weight, magnitude], dtype=FLOAT64)

    def at(shift: int) -> Gradients:
        return chunk.pulled_back(np.ldexp(dy.astype(call.compute), shift)) if shift else first

    summed = {
        n: partial(chunk.by_parameter.sum, chunks[n].shape) for n in PARAMETERS if n in chunks
    }
    slopes = ranges.slopes(call.compute).measured(fields, mark(dy))
    return {"x": slopes} | shares(at, summed)


def backward(call: Call, dy: Array, slopes: Settled, **chunks: Any) -> dict[str, Array]:
    check_marked(slopes.marks, "dy", dy)
    chunk = _Chunk(call, **chunks)
    first, means = chunk.pulled_back(dy), slopes.fields[:2] / np.maximum(chunk.moments.count, 1)
    if not call.options.norm.centers:
        means[0] = 0
    if slopes.shift.any() or chunk.shift.any():
        to_one = -np.frexp(slopes.fields[-1])[1]  # a g near 1 keeps the scaled dx in range
        shift = (slopes.shift + to_one)[:, None]
        norm, g = chunk.scaled(dy, shift)
        dx = np.ldexp(norm.backward(g, "x", means=np.ldexp(means, to_one)).x, chunk.shift - shift)
    else:
        dx = chunk.norm.backward(chunk.by_statistic(first.x), "x", means=means).x
    return {"x": chunk.by_statistic.back(dx), "skip": first.skip}


class _Chunk:
    """Both norms' forward passes, in the compute dtype, so that y is rounded once."""

    def __init__(
        self, call: Call, statistics: Settled, x: Array, mask: Array = None, **others: Array
    ) -> None:
        check_marked(statistics.marks, "x, the mask or the skip", x, mask, others.get("skip"))
        self._call, self._mask, self._others = call, mask, others
        split = call.split(x).shape
        kept = (axis for axis in range(len(split)) if axis not in call.axes)
        self.by_statistic = fold = _Fold(x.shape, split, kept)
        self.valid = True if mask is None else fold(mask)
        self.moments = Moments(*statistics.fields.reshape(len(statistics.fields), -1))
        self.shift = statistics.shift.reshape(-1, 1)
        self._x = np.ldexp(fold(x), self.shift, dtype=FLOAT64) if self.shift.any() else fold(x)
        self.norm = self._standardized(call.compute)
        self.y = self._h = fold.back(self.norm.y)

        shapes = [others[name].shape for name in PARAMETERS if name in others]
        varying = (axis for axis in range(x.ndim) if any(shape[axis] > 1 for shape in shapes))
        self.by_parameter, self._affine = _Fold(x.shape, x.shape, varying), None
        if others or call.options.activation:
            self._affine = self._finished(others.get("skip"))
            self.y = self.by_parameter.back(self._affine.y)

    def pulled_back(self, dy: Array) -> Gradients:
        """x's gradient is that of h, g. The parameters' have `by_parameter`'s channels."""
        dy, fold = dy.astype(self._call.compute, copy=False), self.by_parameter
        if self._affine is None:
            return Gradients(dy, None, None, None)
        own = self._affine.backward(fold(dy))
        return own._replace(x=fold.back(own.x), skip=fold.back(own.skip))

    def scaled(self, dy: Array, shift: Any) -> tuple[Norm, Array]:
        """The first norm in float64, and g * 2**shift for it, though g may be out of range."""
        dz = dy.astype(self._call.compute, copy=False)
        if self._call.options.activation:  # z's gradient is that of a skip
            affine = self._finished(self._others.get("skip", np.zeros_like(dz)))
            dz = self.by_parameter.back(affine.backward(self.by_parameter(dz)).skip)
        weight = np.asarray(self._others.get("weight", 1), FLOAT64)
        fraction, exponent = map(self.by_statistic, np.frexp(weight))
        g = np.ldexp(self.by_statistic(dz), exponent + shift, dtype=FLOAT64) * fraction
        return self._standardized(FLOAT64), g

    def _standardized(self, dtype: np.dtype) -> Norm:
        """The sums that chunks share are the gradients of a weight of 1 and a bias of 0."""
        m, ones = self.moments, np.ones(len(self.shift), dtype)
        var = m.var + np.ldexp(self._call.options.eps, 2 * self.shift[:, 0], dtype=FLOAT64)
        inputs = Inputs(self._x.astype(dtype, copy=False), ones, np.zeros_like(ones))
        given = {"mean": m.mean, "var": var, "mean_rest": m.mean_rest}
        inputs = inputs._replace(mask=self.by_statistic(self._mask), **given)
        return Norm(Options("batch_norm", 1), inputs)

    def _finished(self, skip: Array) -> Norm:
        fold, compute, options = self.by_parameter, self._call.compute, self._call.options
        given = {
            name: fold.channels(self._others[name]).astype(compute)
            for name in PARAMETERS
            if name in self._others
        }
        if skip is not None:
            given["skip"] = fold(skip.astype(compute, copy=False))
        zeros = np.zeros(fold.folded[1], compute)
        inputs = Inputs(fold(self._h), mask=fold(self._mask), mean=zeros, var=zeros, **given)
        return Norm(options._replace(name="batch_norm", axis=1, eps=1.0, groups=1), inputs)


class _Fold:
    """Gives three axes to arrays that broadcast to a chunk. Some of `split`'s make up the second.

    The results are views where those axes are neighbours. None stays None.
    """

    def __init__(self, shape: tuple[int, ...], split: tuple[int, ...], axes: Iterable[int]) -> None:
        self._shape, self._split = shape, split
        self._axes = middle = [axis for axis in axes if split[axis] != 1]
        before = list(range(middle[0] if middle else 0))
        after = [axis for axis in range(len(split)) if axis not in before + middle]
        self._order = before + middle + after
        self.folded = [math.prod(split[a] for a in axes) for axes in (before, middle, after)]
        self._spanning = tuple(n if axis in middle else 1 for axis, n in enumerate(split))

    def __call__(self, array: Array) -> Array:
        if array is None:
            return None
        whole = np.broadcast_to(array, self._shape).reshape(self._split)
        return whole.transpose(self._order).reshape(self.folded)

    def back(self, folded: Array) -> Array:
        if folded is None:
            return None
        moved = folded.reshape([self._split[axis] for axis in self._order])
        return moved.transpose(np.argsort(self._order)).reshape(self._shape)

    def channels(self, parameter: Array) -> Array:
        return np.broadcast_to(parameter, self._spanning).ravel()

    def sum(self, shape: tuple[int, ...], channels: Array) -> Array:
        """The gradient of what `channels` gave, as that of a parameter of this shape."""
        own = _Fold(self._spanning, self._spanning, (a for a in self._axes if shape[a] > 1))
        rows = own(channels.reshape(self._spanning)).swapaxes(0, 1).reshape(own.folded[1], -1)
        return np.ascontiguousarray(rows).sum(1).reshape(shape)  # only that sum is pairwise
