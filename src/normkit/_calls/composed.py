"""What per-example parameters need beyond `Problem.sets`, made of ordinary kernel calls."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from normkit._core.arrays import Arrays
from normkit._core.backend import STATS_FIELDS, Array, Layout, Problem
from normkit._core.layout import by_example, dense
from normkit._core.operands import BackwardBuffers, ForwardBuffers


def _with_given(problem: Problem) -> Problem:
    """A mean and a variance of 0 then change nothing."""
    return replace(problem, given=problem.compute, center=True, eps=1.0)


def _with_dtypes(problem: Problem, dtype: np.dtype, **own: np.dtype) -> Problem:
    return replace(problem, dtype=dtype, unlike=tuple(e for e in own.items() if e[1] != dtype))


class SharedStatistics:
    """The `Kernels` of batch norm by its own statistics, with parameters for each example.

    The plain norm gives h in the compute dtype, so y is rounded once. Backward first takes the
    statistics as given, as dy * weight alone may be out of range. Then it takes out of that
    gradient the parts along 1 and h, as does a norm of h whose statistics change nothing.
    """

    def __init__(self, arrays: Arrays, problem: Problem) -> None:
        layout, dtype, compute = problem.layout, problem.dtype, problem.compute
        dtypes = dict(problem.unlike)
        ends = {name: dtypes.get(name, dtype) for name in ("y", "skip")[: 1 + problem.skip]}
        plain = Problem(layout, dtype, compute, None, None, True, problem.eps, problem.mask)
        self._norm = arrays.kernels(_with_dtypes(plain, dtype, y=compute))
        affine = _with_given(by_example(problem))
        self._affine = arrays.kernels(_with_dtypes(affine, compute, **ends))
        # Backward reads the saved x in the problem's dtype, and writes dx in that of "x".
        self._given = arrays.kernels(_with_dtypes(affine, dtype, x=compute, **ends))
        self._project = arrays.kernels(_with_dtypes(replace(plain, eps=1.0), compute, x=dtype))

        self._zeros, self._blank = dense((layout.groups,), compute), dense((layout.size,), dtype)
        self._new = arrays.allocator(dense((layout.size,), compute))
        self._new_stats, self._new_set_stats = (
            arrays.allocator(dense((sets, STATS_FIELDS, layout.groups), compute))
            for sets in (1, problem.sets)
        )

    def forward(self, arrays: Arrays, buffers: Any, seed: int) -> None:
        h = self._normalized(arrays, buffers, stats=buffers.stats, moments=buffers.moments)
        others = {name: getattr(buffers, name) for name in ("weight", "bias", "mask", "skip", "y")}
        zeros = arrays.zeros(self._zeros)
        self._affine.forward(arrays, ForwardBuffers(h, mean=zeros, var=zeros, **others), 0)

    def backward(self, arrays: Arrays, buffers: Any, seed: int) -> None:
        mask, neutral, given = buffers.mask, self._new_stats(), self._new_set_stats()
        self._project.forward(
            arrays, ForwardBuffers(arrays.zeros(self._blank), mask=mask, stats=neutral), 0
        )
        arrays.copy(given, arrays.reshape(buffers.stats, neutral.shape))
        h, partial = self._normalized(arrays, buffers), self._new()
        self._given.backward(arrays, buffers._replace(stats=given, dx=partial), 0)
        last = BackwardBuffers(dy=partial, x=h, mask=mask, stats=neutral, dx=buffers.dx)
        self._project.backward(arrays, last, 0)

    def _normalized(self, arrays: Arrays, buffers: Any, **results: Array) -> Array:
        h = self._new()
        self._norm.forward(arrays, ForwardBuffers(buffers.x, mask=buffers.mask, y=h, **results), 0)
        return h


class Sum:
    """Sums a gradient down to a parameter that was broadcast to the other's shape.

    That is the gradient of a bias, with the values to sum as dy.
    """

    def __init__(self, arrays: Arrays, problem: Problem, size: int, dtype: np.dtype) -> None:
        """`size` and `dtype` are the parameter's own."""
        channels, compute = problem.layout.channels, problem.compute
        sets = size // channels
        layout = Layout(sets, problem.sets // sets, channels, 1, 1)
        adding = Problem(layout, compute, compute, None, dtype, True, 0.0, sets=sets)
        self._kernels = arrays.kernels(_with_given(adding))
        self._zeros, self._bias = dense((channels,), compute), dense((size,), dtype)
        self._new_stats = arrays.allocator(dense((STATS_FIELDS, layout.statistics), compute))

    def __call__(self, arrays: Arrays, target: Array, source: Array) -> None:
        zeros, bias, stats = arrays.zeros(self._zeros), arrays.zeros(self._bias), self._new_stats()
        given = ForwardBuffers(source, bias=bias, mean=zeros, var=zeros, stats=stats)
        self._kernels.forward(arrays, given, 0)
        sums = BackwardBuffers(dy=source, x=source, stats=stats, dbias=target)
        self._kernels.backward(arrays, sums, 0)
