"""What the plane and column families share: sums for each channel, or for each column of one."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from normkit._cpu.kernels import parameters
from normkit._cpu.kernels.formulas import BIAS, COUNT, MEAN_G, MEAN_GH, PIVOT, SCALE, WEIGHT
from normkit._cpu.kernels.job import Job
from normkit._cpu.kernels.sums import Totals, sum_neighbours, sum_slices
from normkit._cpu.kernels.unit import Unit
from normkit._cpu.simd.machine import LANES
from normkit._cpu.simd.memory import Pointer, Table
from normkit._cpu.simd.vector import (
    F64,
    Cell,
    Lanes,
    Value,
    constant,
    either,
    loop,
    minimum,
    short_vectors,
    when,
    where,
)


class ChannelUnit(Unit):
    """A channel has `channel_span` lanes, and a statistic `lane_span`.

    `lanes` repeats the table, and the weight and bias, for each of them. A statistic has `span`
    sums: one for each lane, unless its channels are joined. Given the number of a slice, the unit
    has only that slice's channels of its one group.
    """

    def __init__(
        self, job: Job, number: Value, worker: Value, sliced: Value | None, channel_span: Any
    ) -> None:
        super().__init__(job, number, worker)
        self.lanes = Table(Pointer.at(self.own + job.lanes, job.variant.compute), job.lanes_pitch)
        self.channel, self.depth, self.join = self.group * job.depth, job.depth, job.join
        if sliced is not None:
            self.identity += (sliced,)
            self.channel += sliced * job.slice_depth
            self.depth = minimum(job.depth - sliced * job.slice_depth, job.slice_depth)
            self.join = minimum(job.join, self.depth)
        self.channels = self.groups * self.depth
        self.channel_span, self.lane_span = channel_span, self.depth * channel_span
        self.span = where(self.join > 1, 1, self.lane_span)
        self.width = self.count * self.span

    def take_turn(self, step: str, parts: Value, *values: Value, backwards: bool) -> None:
        """A slice's whole step: from the table to `lanes`, and from its sums to one of each."""
        self.prepare()
        if step == "measure":
            self._widen_pivots()
        else:
            self._widen_table(SCALE, COUNT)
            self.load_parameters()
        if step == "differentiate":
            self._widen_table(MEAN_G, MEAN_GH + 1)
        self.each_part(step, parts, *values, backwards=backwards)
        if step == "measure":
            self.merge_deviations(parts)
        elif step == "sum_gradients":
            self.merge_parts(2, parts)
            self.weigh_sums()

    def begin(self) -> None:
        super().begin()
        self._widen_pivots()

    def merge_deviations(self, parts: Value) -> None:
        super().merge_deviations(parts)
        self._merge_neighbours(3, self.count, self.span)

    def settle(self, attempt: Value, parts: Value) -> Value:
        again = super().settle(attempt, parts)
        with when(again):
            self._widen_pivots()
        return again

    def publish(self) -> None:
        super().publish()
        self._widen_table(SCALE, COUNT)
        self.load_parameters()

    def restore(self) -> None:
        super().restore()
        self._widen_table(SCALE, COUNT)
        self.load_parameters()

    def adopt_means(self) -> None:
        super().adopt_means()
        self._widen_table(MEAN_G, MEAN_GH + 1)

    def average_gradients(self) -> None:
        super().average_gradients()
        self._widen_table(MEAN_G, MEAN_GH + 1)

    def weigh_sums(self) -> None:
        """On the way, each channel's sums go to the parameter gradients."""
        job, opens_slot = self.job, self.opens_slot
        self._merge_neighbours(2, self.examples * self.channels, self.channel_span)
        for field in loop(0, 2):
            sums, slot = self.merged.row(field), self.slot(field).shifted(self.channel)
            with when(parameters.wanted(job)):
                for at in short_vectors(self.channels):
                    total = sum_slices(
                        Totals(sums, None), at, self.examples, self.channels, job.real
                    )
                    slot.add(at, total, opens_slot)
            for at in short_vectors(self.examples * self.channels):
                total = sums[at]  # where all is masked, the weight may be NaN
                sums[at.whole] = where(total != 0, total * self._weights(at), 0)
        self._merge_neighbours(2, self.count, self.depth)

    def late_gain(self) -> Value:
        return self.weight.gain(self.channel, self.channels)

    def _weights(self, at: Lanes) -> Value:
        """Of the unit's channels, example after example. Only single examples have wider ones."""
        weights = Cell(self.lanes.row(WEIGHT)[at])
        if isinstance(self.channel_span, Value):
            with when(self.channel_span > 1):
                weights.value = self.weight.vector(self.channel, at)
        return weights.value.to(F64)

    def load_parameters(self) -> None:
        sources = ((WEIGHT, self.weight), (BIAS, self.bias))[: 1 + self.job.variant.finds_z]
        for row, source in sources:
            self._widen(
                row,
                lambda index, source=source: source.starting(self.channel + index),
                (self.channels, constant(self.channel_span)),
                self.job.fold * self.examples,
            )

    def _widen_pivots(self) -> None:
        with when(self.join == 1):  # joined channels are summed by the table itself
            self._widen_table(SCALE, PIVOT + 1)

    def _widen_table(self, first: int, stop: int) -> None:
        job = self.job
        with when(job.lanes != job.table):
            for row in loop(first, stop):
                self._widen(
                    row, self.table.row(row).__add__, (self.count, self.lane_span), job.fold
                )

    def _widen(
        self, row: Any, source: Callable[..., Pointer], shape: tuple[Value, Value], copies: Value
    ) -> None:
        """Fill a row of `lanes` with copies of `count` values, each repeated `span` times."""
        count, span = shape
        for copy in loop(0, copies):  # each store overwrites what the last one spilled
            target = self.lanes.row(row) + copy * count * span
            for single in either(span == 1):
                if single:
                    for at in short_vectors(count):
                        target[at.whole] = source(at.start)[Lanes(constant(0), at.limit)]
                else:
                    for index in loop(0, count):
                        value = source(index)[0]
                        for start in loop(index * span, (index + 1) * span, LANES):
                            target[Lanes(start)] = value

    def _merge_neighbours(self, fields: int, count: Value, span: Any) -> None:
        """Replace the first `count` merged sums by sums of `span` neighbours each."""
        if not isinstance(span, Value):
            return
        with when(span > 1):
            for field in loop(0, fields):
                row = self.merged.row(field)
                for index in loop(0, count):
                    total = sum_neighbours(row + index * span, span, self.job.real)
                    row[Lanes(index, width=1)] = total
