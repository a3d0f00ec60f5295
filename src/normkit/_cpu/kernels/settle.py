"""From sums of deviations to a statistic, or to a better scale and pivot for another attempt."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from normkit._cpu.kernels.formulas import COUNT, OFFSET, PIVOT, RSTD, SCALE
from normkit._cpu.kernels.job import Job
from normkit._cpu.schedule.settings import Family, Masking
from normkit._cpu.simd.memory import Table
from normkit._cpu.simd.vector import (
    F32,
    F64,
    Cell,
    Lanes,
    Value,
    any_lane,
    constant,
    either,
    sqrt,
    when,
    where,
)

SAMPLE = -1  # the attempt that only finds the first pivot, from a few elements
ATTEMPTS = 16  # a constant near the largest float takes the most, about half of these
_SHORT = 64  # so few terms, added in a tree, are exact enough for a pivot that is farther off


class _Range(NamedTuple):
    step: float  # two steps of scale reach the largest and the smallest float
    tiny: float  # a variance below this has lost bits to underflow
    large: float  # products of two such numbers come near overflow


_RANGES = {F32: _Range(2.0**56, 2.0**-90, 2.0**60), F64: _Range(2.0**384, 2.0**-900, 2.0**500)}


class _Found(NamedTuple):
    """What an attempt says of the deviations from the pivot."""

    size: Value
    rest: Value  # their mean
    square: Value  # their mean square
    var: Value
    spread: Value  # with eps
    far: Value  # from the mean, where the variance is a difference of large numbers

    @property
    def finite(self) -> Value:
        return self.square < math.inf


def reciprocal_of(job: Job, count: Value) -> Value:
    """What turns a sum into a mean. Without a mask it takes no division."""
    return (
        job.reciprocal_size if job.variant.mask == Masking.NONE else 1 / where(count > 0, count, 1)
    )


def settle(job: Job, table: Table, sums: Table, at: Lanes, attempt: Value) -> Value:
    """Returns whether any lane needs another attempt. The others keep their scale and pivot.

    `sums` holds the sum of deviations, that of their squares and their number. The first two are
    replaced by the rest of the mean and the variance.
    """
    count = sums.row(2)[at]
    again = Cell(attempt == SAMPLE)
    for sampled in either(again.value):
        if sampled:
            # Only these families sample all elements.
            whole = job.variant.family in (Family.ROWS, Family.TRANSPOSED)
            mean = sums.row(0)[at] * (reciprocal_of(job, count) if whole else 1 / count)
            table.row(PIVOT)[at.whole] = where(abs(mean) < math.inf, mean, 0)
            continue
        reciprocal = reciprocal_of(job, count)
        rest = where(job.center != 0, sums.row(0)[at] * reciprocal, 0)
        scale, square = table.row(SCALE)[at].to(F64), sums.row(1)[at] * reciprocal
        var = square - rest * rest
        var = where(var < 0, 0, var)
        in_a_tree = (job.size <= _SHORT) & (job.variant.family in (Family.ROWS, Family.PLANES))
        far = where(in_a_tree, constant(1, F64), 2) * rest * rest >= var
        found = _Found(count, rest, square, var, var + job.eps * scale * scale, far)
        plain = found.finite & ~found.far & (found.spread >= _RANGES[job.real].tiny) & (scale == 1)
        with when(any_lane(~plain, at) & (attempt < ATTEMPTS - 1)):
            again.value = _improve(job, table, at, found, attempt)
        with when(~again.value):
            rstd = where(found.finite, _reciprocal_root(found.spread), math.nan)
            for row, value in ((RSTD, rstd), (OFFSET, -rest * rstd), (COUNT, count)):
                table.row(row)[at.whole] = value
            sums.row(0)[at.whole], sums.row(1)[at.whole] = rest, where(found.finite, var, math.nan)
    return again.value


def _improve(job: Job, table: Table, at: Lanes, found: _Found, attempt: Value) -> Value:
    """Returns whether it changed any lane's scale or pivot."""
    step, tiny, _ = _RANGES[job.real]
    scale, pivot = table.row(SCALE)[at].to(F64), table.row(PIVOT)[at].to(F64)
    shrink = ~found.finite & (scale > step**-2)
    # Where the squares have underflowed, being far means nothing, and two moves are enough to land
    # on a constant.
    far = found.far & ((found.square >= tiny) | (attempt < 2))
    better = (pivot + found.rest).to(job.real).to(F64)
    move = found.finite & (better != pivot) & far
    # Around a pivot that is not small, deviations that are not 0 cannot be tiny.
    too_small = (found.spread < tiny) & (abs(pivot) < 2.0**-10) & (scale < step**2)
    shrunk_in_vain = (scale < 1) & (found.spread < 2.0**-50)
    grow = found.finite & ~move & ((too_small & (found.size > 0)) | shrunk_in_vain)

    factor = where(shrink, 1 / step, where(grow, step, constant(1, F64)))
    table.row(SCALE)[at.whole] = scale * factor
    table.row(PIVOT)[at.whole] = where(move, better, pivot) * factor
    return any_lane(shrink | move | grow, at)


def adopt(job: Job, table: Table, at: Lanes, mean: Value, rest: Value, var: Value) -> None:
    """Take a given mean and variance, which may be wider than the compute type."""
    step, _, large = _RANGES[job.real]
    rstd = _reciprocal_root(var + job.eps)
    vast = (abs(mean) > np.finfo(job.variant.compute).max) | ((rstd < 1 / large) & (rstd > 0))
    halved = where(abs(mean) > large, 0.5, constant(1, F64))  # so that x - mean cannot overflow
    scale = where(vast, 1 / step, where(rstd > large, where(halved < 1, halved, step), halved))
    pivot = (mean * scale).to(job.real).to(F64)
    table.row(SCALE)[at], table.row(PIVOT)[at], table.row(RSTD)[at] = scale, pivot, rstd / scale
    table.row(OFFSET)[at] = ((pivot / scale - mean) - rest) * rstd
    table.row(COUNT)[at] = 1  # unknown, and not empty


def write_moments(moments: Table, table: Table, sums: Table, at: Lanes) -> None:
    unscale, pivot = 1 / table.row(SCALE)[at].to(F64), table.row(PIVOT)[at].to(F64)
    rest, var, count = (sums.row(field)[at] for field in range(3))
    mean = pivot + rest
    fields = count, mean * unscale, (rest - (mean - pivot)) * unscale, var * unscale * unscale
    for number, field in enumerate(fields):
        moments.row(number)[at] = field


def check_gradient_range(job: Job, table: Table, sums: Table, at: Lanes, gain: Value) -> None:
    """Flag sums of g and g * h that suggest an overflow, or an underflow that dx would expose.

    Weights have multiplied them by at most `gain` since their terms were added.
    """
    _, tiny, _ = _RANGES[job.real]
    size = abs(sums.row(0)[at]) + abs(sums.row(1)[at])
    rstd = table.row(RSTD)[at].to(F64) * table.row(SCALE)[at].to(F64)
    near_underflow = job.size * (tiny * 2.0**-30) * gain
    # A sum of exactly 0 nearly always comes from a dy of 0.
    exposed = (rstd > where(size > 0, 1 / gain, 2**22)) & (table.row(COUNT)[at] > 0)
    small = (size < near_underflow) & exposed
    job.raise_flag("huge", any_lane(~(size < 1 / tiny), at))
    job.raise_flag("tiny", any_lane(small, at))


def _reciprocal_root(spread: Value) -> Value:
    return where(spread == 0, 0, 1 / sqrt(spread))
