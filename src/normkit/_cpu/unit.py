"""A unit of work, and the steps that are the same in every kernel family."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from normkit._backend import FLOAT64, STATS_FIELDS
from normkit._cpu import parameters, settle
from normkit._cpu.formulas import BIAS, COUNT, MEAN_G, MEAN_GH, PIVOT, RSTD, SCALE, WEIGHT
from normkit._cpu.job import Job
from normkit._cpu.machine import LANES
from normkit._cpu.memory import Pointer, Table, typed
from normkit._cpu.sums import Totals, sum_slices
from normkit._cpu.vector import (
    F64,
    Cell,
    Lanes,
    Value,
    constant,
    either,
    loop,
    minimum,
    short_vectors,
    splat,
    vectors,
    when,
    where,
)


class Unit(ABC):
    """`count` statistics from number `first`, and the scratch memory of the thread that owns them.

    Each part leaves its sums in `partial`: `span` sums for each statistic, and `channel_span` of
    those for each channel.
    """

    span: Any = 1
    channel_span: Any = 1

    def __init__(self, job: Job, number: Value, worker: Value) -> None:
        self.job, self.number = job, number
        self.example, self.group, self.first, self.count = self.locate()
        self.weight, self.bias = parameters.readable(job)
        own = parameters.scratch(job) + job.shared_bytes + worker * job.worker_bytes
        real = job.variant.compute
        self.table = Table(Pointer.at(own + job.table, real), job.table_pitch)
        self.lanes = Table(Pointer.at(own + job.lanes, real), job.lanes_pitch)
        self.chains = Table(Pointer.at(own + job.chains, real), job.lanes_pitch)
        self.merged = Table(Pointer.at(own + job.merged, FLOAT64), (job.sums + LANES - 1) & -LANES)
        self._partial = Pointer.at(own + job.partial, FLOAT64)

    def locate(self) -> tuple[Value, Value, Value, Value]:
        """The unit's first example, group and statistic, and its number of statistics."""
        job = self.job
        example, group = self.number // job.tiles, self.number % job.tiles * job.tile
        return example, group, example * job.groups + group, minimum(job.groups - group, job.tile)

    @abstractmethod
    def measure(self, part: Value, attempt: Value) -> None:
        """Sum the deviations, their squares and the number of valid elements."""

    @abstractmethod
    def normalize(self, part: Value) -> None: ...

    @abstractmethod
    def sum_gradients(self, part: Value) -> None:
        """Sum dy and dy * h."""

    @abstractmethod
    def differentiate(self, part: Value) -> None: ...

    def refresh(self, *rows: int) -> None:  # noqa: B027
        """These rows of the table have changed."""

    def partial(self, field: Any, part: Any) -> Totals:
        job = self.job
        pitch = job.fold * job.sums_pitch
        totals = Totals.at(self._partial, 3 * job.parts * pitch, job.real)
        return totals.shifted((field * job.parts + part) * pitch)

    def clear_partial(self, fields: int, part: Value) -> None:
        for field in loop(0, fields):
            for at in vectors(self.job.fold * self.job.sums_pitch):
                self.partial(field, part).set(at, 0)

    def begin(self) -> None:
        for at in short_vectors(self.count):
            self.table.row(SCALE)[at.whole], self.table.row(PIVOT)[at.whole] = 1, 0
        self.refresh(SCALE, PIVOT)

    def settle(self, attempt: Value) -> Value:
        """Returns whether the statistics are final."""
        self._merge_parts(3, where(attempt == settle.SAMPLE, 1, self.job.parts))
        self._merge_neighbours(3, self.count, self.span)
        again = Cell(attempt == settle.SAMPLE)
        for at in short_vectors(self.count):
            again.value |= settle.settle(self.job, self.table, self.merged, at, attempt)
        with when(again.value):
            self.refresh(SCALE, PIVOT)
        return ~again.value

    def adopt(self) -> None:
        job = self.job
        for field, address in enumerate((job.mean, job.var)):
            for given in typed(address, job.given_code, F64):
                for at in short_vectors(self.count):
                    self.merged.row(field)[at] = (given + self.first)[at]
        for at in short_vectors(self.count):
            rest = Cell(splat(constant(0, F64)))
            with when(job.mean_rest.present):
                rest.value = (job.mean_rest + self.first)[at]
            mean, var = self.merged.row(0)[at], self.merged.row(1)[at]
            settle.adopt(job, self.table, at, mean, rest.value, var)

    def publish(self) -> None:
        job = self.job
        with when(job.stats.present):
            self._copy_stats(self.table, self._results(job.stats))
        with when(job.moments.present):
            for at in short_vectors(self.count):
                settle.write_moments(self._results(job.moments), self.table, self.merged, at)
        self.refresh(*range(COUNT))

    def restore(self) -> None:
        self._copy_stats(self._results(self.job.stats), self.table)
        self.refresh(*range(COUNT))

    def average_gradients(self) -> None:
        """Find mean(g) and mean(g * h)."""
        job = self.job
        self._merge_parts(2, job.parts)
        self.weigh_sums()
        for at in short_vectors(self.count):
            settle.check_gradient_range(job, self.table, self.merged, at)
        for given in either(job.given_code >= 0):
            for at in short_vectors(self.count):
                if given:
                    for field, row in enumerate((MEAN_G, MEAN_GH)):
                        self.table.row(row)[at] = 0
                        with when(job.means.present):
                            weight = self.weight.vector(self.first, at).to(F64)
                            self.table.row(row)[at] = (
                                weight * self._results(job.means).row(field)[at]
                            )
                else:
                    count = self.table.row(COUNT)[at].to(F64)
                    share = 1 / where(count > 0, count, 1)
                    mean_g = where(job.center != 0, self.merged.row(0)[at] * share, 0)
                    self.table.row(MEAN_G)[at.whole] = mean_g
                    self.table.row(MEAN_GH)[at.whole] = self.merged.row(1)[at] * share
        self.refresh(MEAN_G, MEAN_GH)

    def weigh_sums(self) -> None:
        """Turn the merged sums of dy and dy * h into each statistic's sums of g and g * h.

        On the way, each channel's go to the parameter gradients.
        """
        job = self.job
        channel, channels = self.group * job.depth, self.count * job.depth
        self._merge_neighbours(2, channels, self.channel_span)
        for field in loop(0, 2):
            sums = self.merged.row(field)
            for at in short_vectors(channels):
                with when(parameters.wanted(job)):
                    self.slot(field).shifted(channel).add(at, sums[at], self.opens_slot)
                sums[at] *= self.weight.vector(channel, at).to(F64)
        self._merge_neighbours(2, self.count, job.depth)

    def slot(self, field: Any) -> Totals:
        """Where this unit adds to dbias (field 0) or dweight (field 1)."""
        job = self.job
        return parameters.slot(job, field, self.number // job.owners // job.slot_units)

    @property
    def opens_slot(self) -> Value:
        return self.number // self.job.owners % self.job.slot_units == 0

    def _results(self, array: Pointer) -> Table:
        return Table(array + self.first, self.job.batch * self.job.groups)

    def _copy_stats(self, source: Table, target: Table) -> None:
        for at in short_vectors(self.count):
            for field in range(STATS_FIELDS):
                target.row(field)[at] = source.row(field)[at]

    def _merge_parts(self, fields: int, parts: Value) -> None:
        job = self.job
        for field in loop(0, fields):
            for at in short_vectors(self.count * self.span):
                totals, slices = self.partial(field, 0), parts * job.fold
                self.merged.row(field)[at.whole] = sum_slices(
                    totals, at, slices, job.sums_pitch, job.real
                )

    def _merge_neighbours(self, fields: int, count: Value, span: Any) -> None:
        """Replace the first `count` merged sums by sums of `span` neighbours each."""
        if not isinstance(span, Value):
            return
        with when(span > 1):
            for field in loop(0, fields):
                row = self.merged.row(field)
                for index in loop(0, count):
                    row[index] = sum_slices(Totals(row, None), index * span, span, 1, self.job.real)


class ChannelUnit(Unit):
    """A unit that has sums for each channel, or for each column of one.

    `lanes` repeats the table, and the weight and bias, for each of those sums.
    """

    def __init__(self, job: Job, number: Value, worker: Value, channel_span: Any) -> None:
        super().__init__(job, number, worker)
        self.channel_span, self.lane_span = channel_span, job.depth * channel_span
        self.span = where(job.join > 1, 1, self.lane_span)
        self.width = self.count * self.lane_span

    @property
    def summing_table(self) -> Table:
        """The table with an entry for each sum."""
        joined, first = self.job.join > 1, self.table.first
        address = where(joined, first.address, self.lanes.first.address)
        return Table(
            Pointer.at(address, first.dtype), where(joined, self.table.pitch, self.lanes.pitch)
        )

    def refresh(self, *rows: int) -> None:
        job = self.job
        needed = job.lanes != job.table
        with when(needed & (job.join == 1) if rows == (SCALE, PIVOT) else needed):
            for row in loop(rows[0], rows[-1] + 1):
                source = self.table.row(row)
                self._widen(row, source.__add__, self.count, self.lane_span)
        if MEAN_G in rows or (RSTD in rows and job.variant.forward):
            self.load_parameters()

    def load_parameters(self) -> None:
        job = self.job
        channel, channels = self.group * job.depth, self.count * job.depth
        for row, source in ((WEIGHT, self.weight), (BIAS, self.bias))[: 1 + job.variant.forward]:
            self._widen(
                row,
                lambda i, s=source: s.starting(channel + i),
                channels,
                constant(self.channel_span),
            )

    def _widen(self, row: Any, source: Callable[..., Pointer], count: Value, span: Value) -> None:
        """Fill a row of `lanes` with each of `count` values `span` times, once for each fold."""
        for copy in loop(0, self.job.fold):
            target = self.lanes.row(row) + copy * self.width
            for single in either(span == 1):
                if single:
                    for at in short_vectors(count):
                        target[at.whole] = source(at.start)[Lanes(constant(0), at.active)]
                else:
                    for index in loop(0, count):  # each overwrites what the last one spilled
                        value = source(index)[0]
                        for start in loop(index * span, (index + 1) * span, LANES):
                            target[Lanes(start)] = value
