"""Turns results into NaN for faults that only the GPU can see, as an error would have to wait."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numba import cuda

from normkit._core.operands import MARKED
from normkit._cuda.kernels.arguments import Specialization
from normkit._cuda.kernels.copy import Axis
from normkit._cuda.kernels.formulas import DOUBLE
from normkit._cuda.kernels.teams import Divisor, Teams, divide, seat, team_max, team_sum
from normkit._cuda.language import (
    Tile,
    advance,
    any_of,
    block,
    cast,
    constant,
    device,
    load,
    present,
    store,
    thread,
    where,
)

PROBE = 8  # bytes that a thread reads of each array
_BYTE = constant(0, np.int64)
_NAN_BYTE = constant(255, np.int64)  # any float that consists of these is a NaN


class Sample(NamedTuple):
    size: int  # of an array, in bytes
    share: int  # of each thread
    slack: int  # how far into its share a probe may start, plus one
    run: Divisor  # after each run of bytes comes a gap
    gap: int


@device
def _spoil(array: Any, size: int, threads: int) -> None:
    first = 0
    while first < size:
        at, first = cast(thread(), _BYTE) + first, advance(first, threads)
        store(array, at, at < size, _NAN_BYTE)


@device
def _probe(array: Any, sample: Sample, number: Tile, salt: int) -> Tile:
    """A weighted sum of bytes. It is exact, so equal bytes give equal sums."""
    start = number * sample.share + (((number * 0x9E3779B1) & 0xFFFFFF) * sample.slack >> 24)
    total = DOUBLE
    for offset in range(PROBE):
        at = start + offset
        weight = (((number * PROBE + offset + salt) * 0x9E3779B1 >> 11) & 0xFFFFF) + 1
        place = at + divide(at, sample.run)[0] * sample.gap
        total = total + cast(load(array, place, at < sample.size, _BYTE) * weight, DOUBLE)
    return total


def _probe_up_to(place: int) -> Any:
    """A kernel can index its buffers only with constants."""
    if place < 0:
        return _nothing
    earlier = _probe_up_to(place - 1)

    @device
    def probe(io: Any, samples: Any, number: Tile) -> Tile:
        return earlier(io, samples, number) + _probe(io[place], samples[place], number, place << 20)

    return probe


@device
def _nothing(io: Any, samples: Any, number: Tile) -> Tile:
    return DOUBLE


def marks(v: Specialization) -> Any:
    """Each block marks its part of the saved arrays. Given `stats`, it checks its mark instead."""
    probe = _probe_up_to(len(MARKED) - 1)

    @cuda.jit
    def kernel(io: Any, teams: Teams, samples: tuple[Sample, ...], stats_bytes: int) -> None:
        mark = team_sum(teams, probe(io, samples, block() * teams.size + cast(thread(), _BYTE)))
        store(io.marks, block(), (thread() == 0) & (stats_bytes == 0), mark)
        if any_of(load(io.marks, block(), present(io.stats) & (thread() >= 0), mark) != mark):
            _spoil(io.stats, stats_bytes, teams.size)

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
