"""The arithmetic on x's elements, which every kernel family shares."""

from __future__ import annotations

from typing import Any, NamedTuple

from normkit import _dropout
from normkit._cpu.job import Job
from normkit._cpu.machine import LANES, LINE
from normkit._cpu.memory import Table
from normkit._cpu.sums import Term
from normkit._cpu.vector import (
    I32,
    Cell,
    Lanes,
    Value,
    constant,
    fma,
    lane_numbers,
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
    size: Value  # the number of valid elements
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


def _alignment(itemsize: int) -> int:
    return max(LANES * itemsize, LINE)


class Run:
    """Consecutive elements of x, and the same elements of every array that has x's shape."""

    def __init__(self, job: Job, start: Value, mask_start: Value) -> None:
        self.job, self.start, self.mask_start = job, start, mask_start
        self.x = (job.total if job.variant.add and job.variant.forward else job.x) + start
        self.mask = job.mask + mask_start
        self.result = (job.y if job.variant.forward else job.dx) + start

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
        d = where(valid, statistic.deviation(self.x[at]), 0)
        counted = [where(valid, constant(1, d.kind), 0)] if self.job.variant.masks_elements else []
        return [d, (d, d), *counted]

    def output(self, at: Lanes, statistic: Statistic, weight: Value, bias: Value) -> Value:
        return fma(statistic.normalized(self.x[at]), weight, bias)

    def gradient_factors(self, at: Lanes, statistic: Statistic) -> tuple[Value, Value]:
        """dy and h, both 0 where masked."""
        valid, dy = self.valid(at), self.job.dy + self.start
        return where(valid, dy[at], 0), where(valid, statistic.normalized(self.x[at]), 0)

    def gradient_terms(self, at: Lanes, statistic: Statistic) -> list[Term]:
        dy, h = self.gradient_factors(at, statistic)
        return [dy, (dy, h)]

    def input_gradient(self, at: Lanes, statistic: Statistic, weight: Value) -> Value:
        centred = (self.job.dy + self.start)[at] * weight - statistic.mean_g
        x = (self.job.x_for_slope + self.start)[at]
        slope = fma(statistic.normalized(x), -statistic.mean_gh, centred)
        if self.job.variant.takes_statistics:
            # Constant statistics make the gradient independent of x, even of a NaN in it.
            slope = where(statistic.mean_gh == 0, centred, slope)
        return slope * statistic.rstd * statistic.scale

    def write(self, at: Lanes, value: Value) -> None:
        """Store y in forward, and dx in backward."""
        self.result[at] = self.masked(at, value)

    @property
    def misalignment(self) -> Value:
        """The elements before the result's next cache line."""
        size = self.result.dtype.itemsize
        return -self.result.address % _alignment(size) // size

    def clear(self, length: Value) -> None:
        """Write the zeros of a hidden run."""
        job = self.job
        targets = [job.y, job.total] if job.variant.forward else [job.dx, job.dresidual]
        for target in targets[: 1 + job.variant.add]:
            with when(target.present):
                zeros = target + self.start
                aligned = zeros.address % _alignment(zeros.dtype.itemsize) == 0
                for at in vectors(length, aligned & (job.past_cache != 0)):
                    zeros[at] = 0

    def masked(self, at: Lanes, value: Value) -> Value:
        return where(self.valid(at), value, 0) if self.job.variant.masks_elements else value

    def prefetch(self, at: Lanes, ahead: Value) -> None:
        """Only in loops for data beyond the caches: for the rest it costs more than it saves."""
        if not at.past_cache:
            return
        job = self.job
        sources = [job.x]
        if not job.variant.forward:
            sources.append(job.dy)
        elif job.variant.add:
            sources.append(job.residual)
        for source in sources:
            (source + ahead + self.start).prefetch(at)


class AddedRun(Run):
    """Part of a row of total = residual + dropout(x)."""

    def __init__(
        self, job: Job, start: Value, mask_start: Value, row: Value, column: Value
    ) -> None:
        super().__init__(job, start, mask_start)
        self.column = column
        self.key = _dropout.scramble(job.seed_key + row)

    def write_total(self, at: Lanes) -> None:
        job = self.job
        x, residual = job.x + self.start, job.residual + self.start
        self.x[at] = self.masked(at, residual[at] + self._dropped(at, x[at]))

    def write(self, at: Lanes, value: Value) -> None:
        job = self.job
        if not job.variant.forward:
            gradient = Cell(value)
            with when(job.dtotal.present):
                gradient.value += (job.dtotal + self.start)[at]
            with when(job.dresidual.present):
                (job.dresidual + self.start)[at] = self.masked(at, gradient.value)
            value = self._dropped(at, gradient.value)
        super().write(at, value)

    @property
    def misalignment(self) -> Value:
        """-1 if dx and dresidual are aligned differently, so that no head can align both."""
        job = self.job
        if job.variant.forward:
            return super().misalignment
        apart = (job.dresidual.address - job.dx.address) % _alignment(job.dx.dtype.itemsize)
        return where((apart == 0) | ~job.dresidual.present, super().misalignment, -1)

    def _dropped(self, at: Lanes, value: Value) -> Value:
        job, result = self.job, Cell(value)
        with when(job.drops != 0):
            columns = splat((self.column + at.start).to(I32)) + lane_numbers()
            bits = _dropout.random_bits(columns, self.key.to(I32), (self.key >> 32).to(I32))
            kept = (bits >= job.threshold.to(I32)) & (job.gain != 0)
            result.value = where(kept, value * job.gain.to(value.kind), 0)
        return result.value
