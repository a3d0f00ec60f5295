"""What per-example parameters need beyond `Problem.sets`, made of ordinary kernel calls."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from normkit._core.arrays import Arrays
from normkit._core.backend import STATS_FIELDS, Array, Layout, Problem
from normkit._core.layout import by_example, dense
from normkit._core.operands import BackwardBuffers, ForwardBuffers


class _Affine:
    """A problem's weight, bias and epilogue alone: its given statistics change nothing."""

    def __init__(self, arrays: Arrays, problem: Problem) -> None:
        layout, compute = problem.layout, problem.compute
        self._kernels = arrays.kernels(replace(problem, given=compute, center=True, eps=1.0))
        self._zeros = dense((layout.groups,), compute)
        self._bias = None
        if problem.bias is not None:
            self._bias = dense((problem.sets * layout.groups,), problem.bias)
        self._new_stats = arrays.allocator(dense((STATS_FIELDS, layout.statistics), compute))

    def forward(self, arrays: Arrays, **buffers: Array) -> None:
        zeros = arrays.zeros(self._zeros)
        self._kernels.forward(arrays, ForwardBuffers(mean=zeros, var=zeros, **buffers), 0)

    def backward(self, arrays: Arrays, buffers: Any) -> None:
        stats = self._new_stats()
        inputs = {name: getattr(buffers, name) for name in ("x", "weight", "bias", "mask", "skip")}
        if self._bias and buffers.bias is None:  # it is saved only for an activation
            inputs["bias"] = arrays.zeros(self._bias)
        self.forward(arrays, stats=stats, **inputs)
        self._kernels.backward(arrays, buffers._replace(stats=stats), 0)


class SharedStatistics:
    """The `Kernels` of batch norm by its own statistics, with parameters for each example.

    The plain norm gives h in the compute dtype, so y is rounded once. Backward computes h again.
    """

    def __init__(self, arrays: Arrays, problem: Problem) -> None:
        compute, dtypes = problem.compute, dict(problem.unlike)

        def unlike(dtype: np.dtype, **own: np.dtype) -> tuple[tuple[str, np.dtype], ...]:
            return tuple((name, each) for name, each in own.items() if each != dtype)

        plain = Problem(problem.layout, problem.dtype, compute, None, None, True, problem.eps)
        self._norm = arrays.kernels(
            replace(plain, mask=problem.mask, unlike=unlike(problem.dtype, y=compute))
        )
        ends = {name: dtypes.get(name, problem.dtype) for name in ("y", "skip")[: 1 + problem.skip]}
        affine = replace(problem, dtype=compute, unlike=unlike(compute, **ends))
        self._affine = _Affine(arrays, by_example(affine))
        self._new = arrays.allocator(dense((problem.layout.size,), compute))

    def forward(self, arrays: Arrays, buffers: Any, seed: int) -> None:
        h = self._normalized(arrays, buffers, stats=buffers.stats, moments=buffers.moments)
        others = {name: getattr(buffers, name) for name in ("weight", "bias", "mask", "skip", "y")}
        self._affine.forward(arrays, x=h, **others)

    def backward(self, arrays: Arrays, buffers: Any, seed: int) -> None:
        h, dh = self._normalized(arrays, buffers), self._new()
        self._affine.backward(arrays, buffers._replace(x=h, dx=dh))
        others = {name: getattr(buffers, name) for name in ("x", "mask", "stats", "dx")}
        self._norm.backward(arrays, BackwardBuffers(dy=dh, **others), 0)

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
        self._affine = _Affine(arrays, adding)

    def __call__(self, arrays: Arrays, target: Array, source: Array) -> None:
        self._affine.backward(arrays, BackwardBuffers(dy=source, x=source, dbias=target))
