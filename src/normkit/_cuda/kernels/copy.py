"""Copies between layouts and dtypes, for libraries that have no such operation."""

from __future__ import annotations

from typing import Any, NamedTuple

from numba import cuda

from normkit._cuda.kernels.arguments import Copy, Specialization
from normkit._cuda.kernels.teams import Divisor, Teams, divide, seat
from normkit._cuda.language import block, load, present, store


class Axis(NamedTuple):
    size: Divisor
    source: int  # strides, in elements
    target: int


def copy_elements(v: Specialization) -> Any:
    """y = x, or 0 without an x, or x == 1 with the option "valid". Axes go fastest first."""
    zero, validates = v.full(0), "valid" in v.options

    @cuda.jit
    def kernel(io: Copy, teams: Teams, axes: tuple[Axis, ...]) -> None:
        index, _ = seat(teams, block())
        source = target = index * 0
        for axis in axes:
            index, coordinate = divide(index, axis.size)
            source, target = source + coordinate * axis.source, target + coordinate * axis.target
        exists = index == 0
        x = load(io.x, source, exists & present(io.x), zero)
        store(io.y, target, exists, x == 1 if validates else x)

    return kernel
