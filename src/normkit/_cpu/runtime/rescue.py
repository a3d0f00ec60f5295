"""Repeats a backward pass whose dy * weight came near the ends of the float range.

Gradients are linear in dy, so the pass is repeated with dy times a power of two. That is rare and
slow, and keeps the scaling out of the kernels' loops.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence

import numpy as np

from normkit._core.backend import FLOAT16, FLOAT32, Problem
from normkit._core.operands import BACKWARD, GRADIENTS, UPSTREAM, Role, names
from normkit._cpu.kernels.passes import HUGE, TINY

_PIECE = 2**16  # a NaN in the input ends here, so this search takes no memory to speak of


def rescue(
    problem: Problem, run: Callable[[Sequence[int]], int], addresses: Sequence[int], alarm: int
) -> None:
    if problem.dtype == FLOAT16:  # its range is too narrow to be the cause, or to be scaled
        return
    buffers = dict(zip(names(BACKWARD), addresses, strict=True))
    arrays = {
        each.name: _flat(buffers[each.name], each.size(problem), each.dtype(problem))
        for each in BACKWARD
        if buffers[each.name] and each.role != Role.MASK
    }
    upstream, gradients = arrays.keys() & names(UPSTREAM), arrays.keys() & names(GRADIENTS)
    top = np.finfo(problem.compute).maxexp

    def repeat(exponent: int, improves: Callable[..., np.ndarray]) -> int:
        scaled = {name: _scaled(arrays[name], exponent) for name in upstream}
        results = {name: np.empty_like(arrays[name]) for name in gradients}
        others = {name: array.ctypes.data for name, array in (scaled | results).items()}
        alarm = run(list((buffers | others).values()))
        for name, result in results.items():
            if result.dtype != FLOAT16:
                first = arrays[name]
                np.copyto(first, _scaled(result, -exponent), where=improves(first, result))
        return alarm

    with np.errstate(all="ignore"):
        if alarm & HUGE:
            reach = sum(_exponent(arrays[name]) for name in arrays.keys() & {"dy", "weight"})
            if reach > top // 2:  # or else the cause is a NaN or inf in the input
                repeat(top // 2 - reach, lambda first, _: ~np.isfinite(first))
        for exponent in (top * 5 // 8, top * 10 // 8):
            if alarm & TINY:
                alarm = repeat(exponent, lambda _, second: np.isfinite(second))


def _flat(address: int, length: int, dtype: np.dtype) -> np.ndarray:
    memory = (ctypes.c_char * (length * dtype.itemsize)).from_address(address)
    return np.frombuffer(memoryview(memory), dtype)


def _widened(array: np.ndarray) -> np.ndarray:
    return array.astype(FLOAT32) if array.itemsize == 2 else array


def _scaled(array: np.ndarray, exponent: int) -> np.ndarray:
    return np.ldexp(_widened(array), exponent).astype(array.dtype, copy=False)


def _exponent(array: np.ndarray) -> int:
    """Of the largest finite magnitude, and at least 0."""
    largest = 0.5
    for start in range(0, len(array), _PIECE):
        sizes = np.abs(_widened(array[start : start + _PIECE]))
        largest = sizes.max(where=np.isfinite(sizes), initial=largest)
    return int(np.frexp(largest)[1])
