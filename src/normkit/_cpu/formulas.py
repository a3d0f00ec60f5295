"""The arithmetic on x's elements, which every kernel family shares."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from normkit import _dropout
from normkit._cpu.job import Job
from normkit._cpu.machine import LANES
from normkit._cpu.memory import Pointer, Table
from normkit._cpu.sums import Term, sum_run
from normkit._cpu.vector import (
    F64,
    I32,
    Cell,
    Lanes,
    Value,
    constant,
    either,
    fma,
    lane_numbers,
    short_vectors,
    splat,
    vectors,
    when,
    where,
)


class Statistic(NamedTuple):
    """Scalars for one statistic, or vectors with one statistic in each lane.

    `scale` is a power of two, and 1 unless squares would overflow or underflow. The next three
    are in scaled units. `pivot` is a float near the mean, and is subtracted first because that is
    exact where it matters. `offset` carries the rest of the mean.
    """

    scale: Value
    pivot: Value
    rstd: Value
    offset: Value
    count: Value
    mean_g: Value  # these two in backward only
    mean_gh: Value

    @classmethod
    def read(cls, table: Table, at: Any) -> Statistic:
        return cls(*(table.row(field)[at] for field in range(len(cls._fields))))

    def deviation(self, x: Value) -> Value:
        return fma(x, self.scale, -self.pivot)

    def normalized(self, x: Value) -> Value:
        return fma(self.deviation(x), self.rstd, self.offset)


SCALE, PIVOT, RSTD, OFFSET, COUNT, MEAN_G, MEAN_GH, WEIGHT, BIAS = range(9)


class Run:
    """Consecutive elements of x, and the same elements of every array that has x's shape."""

    def __init__(self, job: Job, start: Value, mask_start: Value) -> None:
        self.job, self.start, self.mask_start = job, start, mask_start
        self.x = (job.total if job.variant.add and job.variant.forward else job.x) + start
        self.mask = job.mask + mask_start

    def shifted(self, offset: Value, mask_offset: Value) -> Run:
        return Run(self.job, self.start + offset, self.mask_start + mask_offset)

    @property
    def skipped(self) -> Value:
        """Whether a mask that is constant along the run hides it."""
        hidden = Cell(constant(0) != 0)
        if not self.job.variant.masks_elements:
            with when(self.job.mask.present):
                hidden.value = self.mask[0] == 0
        return hidden.value

    def valid(self, at: Lanes) -> Value | None:
        return self.mask[at] != 0 if self.job.variant.masks_elements else at.active

    def deviation_terms(self, at: Lanes, statistic: Statistic) -> list[Term]:
        """d and d², and 1 for each valid element if a mask makes their number unknown."""
        valid = self.valid(at)
        self.x.prefetch(at.shifted(self.job.sum_ahead))
        d = where(valid, statistic.deviation(self.x[at]), 0)
        counted = [where(valid, constant(1, d.kind), 0)] if self.job.variant.masks_elements else []
        return [d, (d, d), *counted]

    def sum_deviations(self, length: Value, statistic: Statistic) -> list[Value]:
        """The sums of d and d², and the number of valid elements."""
        job, terms = self.job, partial(self.deviation_terms, statistic=statistic)
        sums = sum_run(length, 2 + job.variant.masks_elements, job.real, terms)
        return [*sums, length.to(F64)][:3]

    def sum_gradients(self, length: Value, statistics: Callable[[Lanes], Statistic]) -> list[Value]:
        """The sums of dy and dy * h."""

        def terms(at: Lanes) -> list[Term]:
            dy, h = self.gradient_factors(at, statistics(at))
            return [dy, (dy, h)]

        return sum_run(length, 2, self.job.real, terms)

    def to_write(self, length: Value) -> Iterator[Lanes]:
        """The vectors whose results are due. A hidden run has none, and gets zeros."""
        for skipped in either(self.skipped):
            if skipped:
                self.clear(length)
            else:
                yield from vectors(length)

    def write_output(self, at: Lanes, statistic: Statistic, weight: Value, bias: Value) -> None:
        self._prefetch(at, self.job.x, *([self.job.residual] if self.job.variant.add else []))
        y = fma(statistic.normalized(self.x[at]), weight, bias)
        self._write(self.job.y, at, y)

    def gradient_factors(self, at: Lanes, statistic: Statistic) -> tuple[Value, Value]:
        """dy and h, both 0 where masked."""
        valid, dy = self.valid(at), self.job.dy + self.start
        for source in (self.x, dy):
            source.prefetch(at.shifted(self.job.sum_ahead))
        return where(valid, dy[at], 0), where(valid, statistic.normalized(self.x[at]), 0)

    def input_gradient(self, at: Lanes, statistic: Statistic, weight: Value) -> Value:
        self._prefetch(at, self.job.x, self.job.dy)
        centred = (self.job.dy + self.start)[at] * weight - statistic.mean_g
        h = statistic.normalized(self.x[at])
        # Constant statistics make the gradient independent of x, even of a NaN in it.
        slope = where(statistic.mean_gh == 0, centred, fma(h, -statistic.mean_gh, centred))
        return slope * statistic.rstd * statistic.scale

    def write_gradient(self, at: Lanes, statistic: Statistic, weight: Value) -> None:
        self._write(self.job.dx, at, self.input_gradient(at, statistic, weight))

    def clear(self, length: Value) -> None:
        """Write the zeros of a hidden run."""
        job = self.job
        targets = [job.y, job.total] if job.variant.forward else [job.dx, job.dresidual]
        for target in targets[: 1 + job.variant.add]:
            with when(target.present):
                for at in short_vectors(length):
                    (target + self.start)[at] = 0

    def _prefetch(self, at: Lanes, *sources: Pointer) -> None:
        for source in sources:
            (source + self.start).prefetch(at.shifted(self.job.write_ahead))

    def masked(self, at: Lanes, value: Value) -> Value:
        return where(self.valid(at), value, 0) if self.job.variant.masks_elements else value

    def _write(self, target: Pointer, at: Lanes, value: Value) -> None:
        target += self.start
        aligned = target.address % (LANES * target.dtype.itemsize) == 0
        target.write(at, self.masked(at, value), aligned & (self.job.past_cache != 0))


class AddedRun(Run):
    """Part of a row of total = residual + dropout(x)."""

    def __init__(
        self, job: Job, start: Value, mask_start: Value, row: Value, column: Value
    ) -> None:
        super().__init__(job, start, mask_start)
        self.column = column
        self.key = _dropout.scramble(_dropout.scramble(job.seed) + row)

    def write_total(self, at: Lanes) -> None:
        job = self.job
        x, residual = job.x + self.start, job.residual + self.start
        for source in (x, residual):
            source.prefetch(at.shifted(job.sum_ahead))
        self.x[at] = self.masked(at, residual[at] + self._dropped(at, x[at]))

    def write_gradient(self, at: Lanes, statistic: Statistic, weight: Value) -> None:
        job, gradient = self.job, Cell(self.input_gradient(at, statistic, weight))
        with when(job.dtotal.present):
            gradient.value += (job.dtotal + self.start)[at]
        with when(job.dresidual.present):
            self._write(job.dresidual, at, gradient.value)
        self._write(job.dx, at, self._dropped(at, gradient.value))

    def _dropped(self, at: Lanes, value: Value) -> Value:
        job, result = self.job, Cell(value)
        with when(job.drops != 0):
            columns = splat((self.column + at.start).to(I32)) + lane_numbers()
            bits = _dropout.random_bits(columns, self.key.to(I32), (self.key >> 32).to(I32))
            kept = (bits >= job.threshold.to(I32)) & (job.gain != 0)
            result.value = where(kept, value * job.gain.to(value.kind), 0)
        return result.value
