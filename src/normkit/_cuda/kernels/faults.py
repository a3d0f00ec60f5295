"""Turns results into NaN for faults that only the GPU can see, as an error would have to wait."""

from __future__ import annotations

from typing import Any

import numpy as np
from numba import cuda

from normkit._cuda.kernels.arguments import Specialization
from normkit._cuda.kernels.copy import Axis
from normkit._cuda.kernels.formulas import DOUBLE
from normkit._cuda.kernels.marks import NOTHING
from normkit._cuda.kernels.teams import WARP, Teams, divide, seat, team_max
from normkit._cuda.language import (
    Tile,
    advance,
    any_of,
    block,
    cast,
    constant,
    device,
    fold_sum,
    load,
    store,
    thread,
    warp_total,
    where,
)

_BYTE = constant(0, np.int64)
_NAN_BYTE = constant(255, np.int64)  # any float that consists of these is a NaN
_CHUNKS = 8
_WORDS = constant(np.arange(_CHUNKS)[:, None] * WARP, np.int64)


@device
def _spoil(array: Any, size: int, threads: int) -> None:
    first = 0
    while first < size:
        at, first = cast(thread(), _BYTE) + first, advance(first, threads)
        store(array, at, at < size, _NAN_BYTE)


@device
def _total(tally: Any, size: int) -> Tile:
    total, first = NOTHING, 0
    while first < size:
        at, first = _WORDS + (thread() & (WARP - 1)) + first, advance(first, _CHUNKS * WARP)
        total = total + fold_sum(load(tally, at, at < size, NOTHING), NOTHING)
    return warp_total(total)


def expose_change(v: Specialization) -> Any:
    """Spoils up to five arrays if two tallies differ. It takes one block."""

    @cuda.jit
    def kernel(io: Any, words: tuple[int, int], sizes: tuple[int, ...], threads: int) -> None:
        if any_of(_total(io.marks, words[0]) != _total(io.tally, words[1])):
            _spoil(io.first, sizes[0], threads)
            _spoil(io.second, sizes[1], threads)
            _spoil(io.third, sizes[2], threads)
            _spoil(io.fourth, sizes[3], threads)
            _spoil(io.fifth, sizes[4], threads)

    return kernel


def expose_mask(v: Specialization) -> Any:
    """Spoils up to three arrays if a numeric mask holds anything but 0 and 1."""

    @cuda.jit
    def kernel(io: Any, each: Teams, axes: tuple[Axis, ...], teams: Teams, sizes: Any) -> None:
        index, _ = seat(each, block())
        source = index * 0
        for axis in axes:
            index, coordinate = divide(index, axis.size)
            source = source + coordinate * axis.source
        value = load(io.numeric, source, index == 0, DOUBLE)
        if any_of(team_max(teams, where((value == 0) | (value == 1), DOUBLE, 1)) > 0):
            _spoil(io.first, sizes[0], teams.size)
            _spoil(io.second, sizes[1], teams.size)
            _spoil(io.third, sizes[2], teams.size)

    return kernel
