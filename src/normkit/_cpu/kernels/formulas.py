"""The arithmetic on x's elements, which every kernel family shares."""

from __future__ import annotations

from typing import Any, NamedTuple

from normkit._cpu.kernels.epilogue import vector_epilogue
from normkit._cpu.kernels.job import Job
from normkit._cpu.kernels.sums import Term
from normkit._cpu.schedule.settings import LONG_STREAM, STRIPES, SWITCHES, TABLE_ROWS, Masking
from normkit._cpu.simd.machine import LANES, LINE
from normkit._cpu.simd.memory import Pointer, Table, choose
from normkit._cpu.simd.vector import (
    F64,
    I32,
    I64,
    Cell,
    Lanes,
    Value,
    constant,
    fma,
    lane_bits,
    lane_numbers,
    vectors,
    when,
    where,
)
from normkit._math import dropout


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


SCALE, PIVOT, RSTD, OFFSET, COUNT, MEAN_G, MEAN_GH, WEIGHT, BIAS, MASK_BIT = range(TABLE_ROWS)
_STRIPE_BITS = 14


def _alignment(itemsize: int) -> int:
    return max(LANES * itemsize, LINE)


def worth_streaming(head: Value, size: Value) -> Value:
    """For a run of `size` bytes. A line that it shares with another run must not pass the cache."""
    return ((head == 0) & (size % LINE == 0)) | ((head >= 0) & (size >= LONG_STREAM))


def _in_x(job: Job, element: Value) -> Pointer:
    """Past the gaps before it. They are counted without a division, exactly up to 2**50."""
    if not job.variant.gaps:
        return job.x + element
    before = (element + job.examples_before * job.depth).to(F64) + 0.5
    return job.x + (element + (before * job.gaps_per_element).to(I64) * job.gap)


class Run:
    """Consecutive elements of x, and the same elements of every array that has x's shape."""

    def __init__(self, job: Job, start: Value, mask_start: Value | None) -> None:
        """Without a `mask_start`, the mask is left to the caller."""
        kind = Masking.NONE if mask_start is None else job.variant.mask
        self.masks_elements, self.may_be_hidden = (
            kind in (Masking.ELEMENTS, Masking.SWITCHES),
            kind == Masking.RUNS,
        )
        self.job, self.start, self.mask_start = (
            job,
            start,
            constant(0) if mask_start is None else mask_start,
        )
        self.x, self.mask = _in_x(job, start), job.mask + self.mask_start
        if not job.variant.forward:
            self.dy = job.dy + start
        self.result = (job.y if job.variant.forward else job.dx) + start

    def shifted(self, offset: Value, mask_offset: Value) -> Run:
        return Run(self.job, self.start + offset, self.mask_start + mask_offset)

    @property
    def skipped(self) -> Value:
        """Whether a mask that is constant along the run hides it."""
        return self.mask[0] == 0

    def valid(self, at: Lanes) -> Value | None:
        return self.mask[at] != 0 if self.masks_elements else at.active

    def to_sum(self, at: Lanes) -> Value:
        """What is normalized, as the pass that sums reads it."""
        return self.x[at]

    def summed(self, at: Lanes) -> None:
        """Called once `to_sum` has been read for all runs of a bunch."""

    def to_normalize(self, at: Lanes) -> Value:
        return self.x[at]

    def unstored_total(self, hidden: bool) -> Value | None:
        """The total that `write` or `clear` is about to store, if it does."""
        return None

    @property
    def skip(self) -> Pointer:
        return self.job.skip + self.start

    @property
    def _keeper(self) -> Pointer:
        """The whole array that backward's first pass stores z's gradient to. It may be absent."""
        job = self.job
        if not job.variant.skip:
            return job.dx
        if not job.variant.keeps_upstream:
            return job.dskip
        return choose(job.dskip.present, job.dskip, job.dx)

    @property
    def kept(self) -> Pointer:
        return self._keeper + self.start

    def deviation_terms(self, at: Lanes, statistic: Statistic) -> list[Term]:
        """d and d², and 1 for each valid element if a mask makes their number unknown."""
        valid = self.valid(at)
        d = where(valid, statistic.deviation(self.to_sum(at)), 0)
        counted = [where(valid, constant(1, d.kind), 0)] if self.masks_elements else []
        return [d, (d, d), *counted]

    def output(self, at: Lanes, statistic: Statistic, weight: Value, bias: Value) -> Value:
        finish, _ = self._epilogue
        h = statistic.normalized(self.to_normalize(at))
        return finish(h, weight, bias, *self._skip_and_slope(at))

    def gradient_factors(
        self, at: Lanes, statistic: Statistic, weight: Value, bias: Value
    ) -> tuple[Value, Value]:
        """z's gradient and h, both 0 where masked. `keep` must follow."""
        valid = self.valid(at)
        self._dz = where(valid, self._upstream(at, statistic, weight, bias), 0)
        return self._dz, where(valid, statistic.normalized(self.x[at]), 0)

    def keep(self, at: Lanes) -> None:
        """Store z's gradient, once it has been found for all runs of a bunch."""
        if self.job.variant.skip or self.job.variant.keeps_upstream:
            with when(self._keeper.present):
                self.kept[at] = self._dz

    @property
    def _epilogue(self) -> tuple[Any, Any]:
        variant = self.job.variant
        return vector_epilogue(variant.compute, variant.activation, variant.skip)

    def _skip_and_slope(self, at: Lanes) -> tuple[Value | None, Value]:
        job = self.job
        return self.skip[at] if job.variant.skip else None, job.negative_slope.to(job.real)

    def _upstream(self, at: Lanes, statistic: Statistic, weight: Value, bias: Value) -> Value:
        if self.job.variant.activation is None:
            return self.dy[at]
        _, upstream = self._epilogue
        h = statistic.normalized(self.x[at])
        return upstream(self.dy[at], h, weight, bias, *self._skip_and_slope(at))

    def input_gradient(self, at: Lanes, statistic: Statistic, weight: Value, bias: Value) -> Value:
        keeps = self.job.variant.keeps_upstream
        dz = self.kept[at] if keeps else self._upstream(at, statistic, weight, bias)
        centred = dz * weight - statistic.mean_g
        slope = fma(statistic.normalized(self.x[at]), -statistic.mean_gh, centred)
        if self.job.variant.given:
            # Constant statistics make the gradient independent of x, even of a NaN in it.
            slope = where(statistic.mean_gh == 0, centred, slope)
        return slope * statistic.rstd * statistic.scale

    def write(self, at: Lanes, value: Value) -> None:
        """Store y in forward, and dx in backward."""
        self.result[at] = self.masked(at, value)

    @property
    def results(self) -> list[Pointer]:
        """The whole arrays that `write` stores to. All but the first may be absent."""
        job = self.job
        both = [job.y, job.total] if job.variant.forward else [job.dx, job.dresidual]
        return both[: 1 + job.variant.add]

    @property
    def narrowest(self) -> int:
        """The smallest item size among the results."""
        return min(result.dtype.itemsize for result in self.results)

    @property
    def misalignment(self) -> Value:
        """The elements before all results are at the start of a cache line, or -1 if never."""
        lead, *others = sorted(self.results, key=lambda result: result.dtype.itemsize)
        size = lead.dtype.itemsize
        # An absent array counts as aligned at its start, as a new one nearly always is.
        head = first = -(lead + self.start).address % _alignment(size) // size
        for other in others:
            aligned = (other + (self.start + first)).address % _alignment(other.dtype.itemsize) == 0
            head = where(aligned | ~other.present, head, -1)
        return head

    @property
    def streamed(self) -> Value:
        """Whether it is in the stripes of the result that the cache has no room for."""
        return (self.result.address >> _STRIPE_BITS) % STRIPES >= self.job.cached_stripes

    def clear(self, length: Value) -> None:
        """Write the zeros of a hidden run."""
        job = self.job
        dskip = [job.dskip] if job.variant.skip and not job.variant.forward else []
        for target in self.results + dskip:
            with when(target.present):
                zeros = target + self.start
                itemsize = zeros.dtype.itemsize
                head = where(zeros.address % _alignment(itemsize) == 0, 0, -1)
                past_cache = worth_streaming(head, length * itemsize) & self.streamed
                for at in vectors(length, past_cache if job.variant.streams else None):
                    zeros[at] = 0

    def masked(self, at: Lanes, value: Value) -> Value:
        return where(self.valid(at), value, 0) if self.masks_elements else value

    def prefetch(self, at: Lanes, ahead: Value, writing: bool) -> None:
        job, variant = self.job, self.job.variant
        others = []
        if variant.forward:
            others += [job.residual] if variant.add else []
            others += [job.skip] if variant.skip and writing else []
        elif not (writing and variant.keeps_upstream):
            others += [job.dy, job.skip] if variant.skip and variant.finds_z else [job.dy]
        if variant.keeps_upstream:
            others.append(self._keeper)
        sources = [_in_x(job, ahead + self.start), *(each + ahead + self.start for each in others)]
        for source in sources:
            source.prefetch(at, level=2 if job.variant.streams else 1)

    def prefetch_results(self, at: Lanes, ahead: Any) -> None:
        """x stands in for an absent one, as asking for unmapped memory is slow."""
        for result in self.results:
            (choose(result.present, result + self.start, self.x) + ahead).prefetch(at, level=1)


class SwitchedRun(Run):
    """A run whose mask has so few values that they fit the bits of one word."""

    def __init__(self, run: Run, switches: Value, bits: Pointer) -> None:
        """`bits` has 2**n in the lanes that the mask's value n applies to."""
        super().__init__(run.job, run.start, run.mask_start)
        self._visible = lane_bits(self.mask[Lanes(constant(0), switches, SWITCHES)] != 0)
        self._bits = bits

    def valid(self, at: Lanes) -> Value:
        bits = self._bits[at].view(self._bits.integers)
        return (bits & self._visible.to(bits.kind)) != 0


class AddedRun(Run):
    """Part of a row of total = residual + dropout(x).

    Forward stores the total while summing, and reads it back. But a total that passes the cache
    cannot be read back cheaply, so it is computed again and stored with y.
    """

    def __init__(
        self, job: Job, start: Value, mask_start: Value | None, row: Value, column: Value
    ) -> None:
        super().__init__(job, start, mask_start)
        self.column = column
        self._recomputes = job.variant.streams_total
        self.key = dropout.row_key(job.seed, row + job.examples_before)

    def to_sum(self, at: Lanes) -> Value:
        residual = (self.job.residual + self.start)[at]
        self._total = self.masked(at, residual + self._dropped(at, self.x[at]))
        return self.job.total.rounded(self._total)

    def summed(self, at: Lanes) -> None:
        if not self._recomputes:
            (self.job.total + self.start)[at] = self._total

    def to_normalize(self, at: Lanes) -> Value:
        return self.to_sum(at) if self._recomputes else (self.job.total + self.start)[at]

    def unstored_total(self, hidden: bool) -> Value | None:
        if hidden and self.job.variant.forward:
            return constant(0, F64)
        return self._total if self._recomputes else None

    def write(self, at: Lanes, value: Value) -> None:
        job = self.job
        if job.variant.forward and self._recomputes:
            (job.total + self.start)[at] = self._total
        elif not job.variant.forward:
            gradient = Cell(value)
            with when(job.dtotal.present):
                gradient.value += (job.dtotal + self.start)[at]
            with when(job.dresidual.present):
                (job.dresidual + self.start)[at] = self.masked(at, gradient.value)
            value = self._dropped(at, gradient.value)
        super().write(at, value)

    def _dropped(self, at: Lanes, value: Value) -> Value:
        job = self.job
        if not job.variant.drops:
            return value
        columns = (self.column + at.start).to(I32) + lane_numbers(at.width)
        bits = dropout.random_bits(columns, self.key.to(I32), (self.key >> 32).to(I32))
        unless_all_drop = where(job.gain != 0, -1, 0).to(I32)  # cheaper than a second condition
        kept = bits & unless_all_drop >= job.threshold.to(I32)
        return where(kept, value * job.gain.to(value.kind), 0)
