"""What a task does with a chunk that holds whole statistics. Chunks all have x's rank."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from normkit._arrays.host import HostArrays
from normkit._calls.operation import prepare, run
from normkit._calls.saved import Gradients
from normkit._core.backend import Array, Kernels, Problem
from normkit._core.operands import INPUTS, Inputs, Role, names
from normkit._core.options import Options
from normkit._cpu.runtime.kernels import CpuKernels
from normkit._dask.ranges import SUM, Partial

PARAMETERS = names(INPUTS, Role.PARAMETER)


class _OneThread(HostArrays):
    """Dask has a thread for each core already."""

    needs_marks = False

    def kernels(self, problem: Problem) -> Kernels:
        return CpuKernels(problem, limit=lambda: 1)


ARRAYS = _OneThread()


class Call(NamedTuple):
    """What the tasks of one call share."""

    options: Options  # of the norm, without a fused add
    axes: tuple[int, ...]  # that a statistic covers, in a chunk from `split`
    depth: int  # channels in a group
    compute: np.dtype
    y: np.dtype

    def split(self, chunk: Array) -> Array:
        """With group norm's channel axis as two. A chunk has whole groups, or a part of one."""
        if chunk is None or not self.options.norm.grouped:
            return chunk
        axis, shape = self.options.axis, chunk.shape
        groups = self.groups_in(shape[axis])
        return chunk.reshape(*shape[:axis], groups, shape[axis] // groups, *shape[axis + 1 :])

    def groups_in(self, channels: int) -> int:
        return max(channels // self.depth, 1) if channels else self.options.groups

    def for_whole(self, chunks: dict[str, Array]) -> tuple[Options, Any]:
        options = self.options
        if options.norm.grouped:
            options = options._replace(groups=self.groups_in(chunks["x"].shape[options.axis]))
        given = {name: chunks[name].ravel() for name in ("mean", "var") if name in chunks}
        return options, Inputs(**chunks | given)


class Norm:
    """A forward pass that `backward` can follow."""

    def __init__(self, options: Options, inputs: Any) -> None:
        self._operation, inputs = prepare(ARRAYS, options, inputs)
        self.y, self._saved = self._operation.forward(inputs, keep=True)

    def backward(self, dy: Array, *wanted: str, means: Array = None) -> Gradients:
        return self._operation.backward(self._saved.arrays, dy, means=means, wanted=wanted or None)


def forward(call: Call, **chunks: Array) -> Array:
    return run(ARRAYS, *call.for_whole(chunks), None, None, False).astype(call.y, copy=False)


def backward(call: Call, dy: Array, **chunks: Array) -> dict[str, Any]:
    """Gradients by name. Those of the parameters are a chunk's share, and are not rounded yet."""
    parameters = {n: chunks[n].astype(call.compute) for n in PARAMETERS if n in chunks}
    norm = Norm(*call.for_whole(chunks | parameters))
    first = norm.backward(dy)

    def at(shift: int) -> Gradients:
        return norm.backward(np.ldexp(dy.astype(call.compute), shift)) if shift else first

    return {"x": first.x, "skip": first.skip} | shares(at, dict.fromkeys(parameters, np.asarray))


def shares(
    at: Callable[[int], Gradients], summed: Mapping[str, Callable[[Array], Array]]
) -> dict[str, Partial]:
    """Of the parameters' gradients. `at(shift)` scales dy, and `summed` gives each its shape."""
    at = cache(at)

    def share(name: str) -> Partial:
        return SUM.measured(lambda s: summed[name](getattr(at(s), name).astype(np.float64))[None])

    return {name: share(name) for name in summed}
