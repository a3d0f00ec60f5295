"""Statistics lie side by side in a row, and sums run down the columns.

That is channels-last data, tiny images, and layer norm over a middle axis.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from normkit._cpu import parameters
from normkit._cpu.formulas import BIAS, MEAN_G, RSTD, WEIGHT, Run, Statistic
from normkit._cpu.job import Job
from normkit._cpu.machine import LANES
from normkit._cpu.memory import Pointer
from normkit._cpu.schedule import SAMPLES
from normkit._cpu.settle import SAMPLE
from normkit._cpu.sums import Chains
from normkit._cpu.unit import Unit
from normkit._cpu.vector import (
    F64,
    Cell,
    Lanes,
    Value,
    constant,
    either,
    loop,
    minimum,
    repeat,
    short_vectors,
    vectors,
    when,
    where,
)

_BLOCK = 8  # rows that share one load of a column's statistic; more would collide in L1's sets


class Block(NamedTuple):
    """A few rows that a mask hides either all or none of."""

    first: Value
    rows: Value
    length: Value
    skipped: Value
    run: Callable[[Value], Run]

    def runs(self) -> Iterator[tuple[Value, Run]]:
        for index in loop(0, self.rows):
            yield self.first + index, self.run(index)


class Columns(Unit):
    """Consecutive groups of one example. A part is a range of rows."""

    def __init__(self, job: Job, number: Value, worker: Value) -> None:
        super().__init__(job, number, worker)
        self.span, self.channel_span = job.depth * job.inner, job.inner
        self.width = self.count * self.span

    def refresh(self, *rows: int) -> None:
        for row in loop(rows[0], rows[-1] + 1):
            self._widen(
                row, lambda index, row=row: self.table.row(row) + index, self.count, self.span
            )
        if MEAN_G in rows or (RSTD in rows and self.job.variant.forward):
            self._load_parameters()

    def _load_parameters(self) -> None:
        job = self.job
        channel, channels = self.group * job.depth, self.count * job.depth
        for row, source in ((WEIGHT, self.weight), (BIAS, self.bias))[: 1 + job.variant.forward]:
            self._widen(row, lambda i, s=source: s.starting(channel + i), channels, job.inner)

    def _widen(self, row: Any, source: Callable[..., Pointer], count: Value, span: Value) -> None:
        """Fill a row of `lanes` with each of `count` values `span` times, once for each fold."""
        for copy in loop(0, self.job.fold):
            target = self.lanes.row(row) + copy * self.width
            for single in either(span == 1):
                if single:
                    for at in short_vectors(count):
                        target[at] = source(at.start)[Lanes(constant(0), at.active)]
                else:
                    for index in loop(0, count):  # each overwrites what the last one spilled
                        value = source(index)[0]
                        for start in loop(index * span, (index + 1) * span, LANES):
                            target[Lanes(start)] = value

    def parameter(self, row: int, at: Lanes) -> Callable[[Value], Value]:
        """The weight or bias of some columns, as a function of the row."""
        values = self.lanes.row(row)[at]
        return lambda _: values

    def _blocks(self, part: Value, sampling: Value | None = None) -> Iterator[Block]:
        job = self.job
        whole_rows, row_length = job.outer // job.fold, job.groups * self.span
        row, step = Cell(part * job.part_rows), constant(1)
        stop = minimum(row.value + job.part_rows, (job.outer + job.fold - 1) // job.fold)
        if sampling is not None:
            step, stop = where(sampling, job.sample_step, 1), where(sampling, SAMPLES, stop)
        pitch, mask_pitch = step * job.fold * row_length, step * job.fold * job.mask_outer
        column = self.group * self.span
        origin = Run(
            job,
            self.example * job.outer * row_length + column,
            self.example * job.mask_batch + column * int(job.variant.masks_elements),
        )
        for _ in repeat(lambda: row.value < stop):
            first = row.value
            top = origin.shifted(first * pitch, first * mask_pitch)

            def run(index: Value, top: Run = top) -> Run:
                return top.shifted(index * pitch, index * mask_pitch)

            # Folding can leave a last row that is shorter.
            whole, skipped = first < whole_rows, top.skipped
            rows = Cell(where(whole, minimum(minimum(stop, whole_rows) - first, _BLOCK), 1))
            if not job.variant.masks_elements:
                with when(job.mask.present):
                    for index in loop(1, rows.value):
                        with when(run(index).skipped != skipped):
                            rows.value = minimum(rows.value, index)
            length = where(whole, job.fold, job.outer % job.fold) * self.width
            yield Block(first, rows.value, length, skipped, run)
            row.value = first + rows.value

    def _vectors_to_write(self, part: Value) -> Iterator[tuple[Block, Lanes, Statistic]]:
        for block in self._blocks(part):
            for skipped in either(block.skipped):
                if skipped:
                    for _, run in block.runs():
                        run.clear(block.length)
                else:
                    for at in vectors(block.length):
                        yield block, at, Statistic.read(self.lanes, at)

    def measure(self, part: Value, attempt: Value) -> None:
        job = self.job
        self.clear_partial(3, part)
        for block in self._blocks(part, attempt == SAMPLE):
            with when(~block.skipped):
                for at in vectors(block.length):
                    statistic = Statistic.read(self.lanes, at)
                    chains = Chains(2 + job.variant.masks_elements, job.real)
                    for _, run in block.runs():
                        chains.add(run.deviation_terms(at, statistic))
                    for field, value in enumerate([*chains.values, block.rows.to(F64)][:3]):
                        self.partial(field, part).add(at, value)

    def normalize(self, part: Value) -> None:
        for block, at, statistic in self._vectors_to_write(part):
            weight, bias = self.parameter(WEIGHT, at), self.parameter(BIAS, at)
            for row, run in block.runs():
                run.write_output(at, statistic, weight(row), bias(row))

    def sum_gradients(self, part: Value) -> None:
        self.clear_partial(2, part)
        for block in self._blocks(part):
            with when(~block.skipped):
                for at in vectors(block.length):
                    statistic, chains = Statistic.read(self.lanes, at), Chains(2, self.job.real)
                    for row, run in block.runs():
                        dy, h = run.gradient_factors(at, statistic)
                        dy = self._summed(run, at, row, dy)
                        chains.add([dy, (dy, h)])
                    for field, value in enumerate(chains.values):
                        self.partial(field, part).add(at, value)
            self._sum_rows(block)

    def _summed(self, run: Run, at: Lanes, row: Value, dy: Value) -> Value:
        """A column's weight is constant, so it can wait for `weigh_sums`."""
        return dy

    def _sum_rows(self, block: Block) -> None:
        """The sums down the columns serve the parameter gradients too."""

    def differentiate(self, part: Value) -> None:
        for block, at, statistic in self._vectors_to_write(part):
            weight = self.parameter(WEIGHT, at)
            for row, run in block.runs():
                run.write_gradient(at, statistic, weight(row))


class Across(Columns):
    """Columns whose weight varies from row to row."""

    def _load_parameters(self) -> None:
        """They are read as each row comes."""

    def parameter(self, row: int, at: Lanes) -> Callable[[Value], Value]:
        source = self.weight if row == WEIGHT else self.bias
        return lambda channel: source.starting(channel)[0]

    def _summed(self, run: Run, at: Lanes, row: Value, dy: Value) -> Value:
        return run.masked(at, dy * self.weight.starting(row)[0])

    def _sum_rows(self, block: Block) -> None:
        with when(parameters.wanted(self.job)):
            slots, fresh = [self.slot(field) for field in range(2)], self.opens_slot
            for row, run in block.runs():
                length = where(block.skipped, 0, block.length)
                sums = run.sum_gradients(length, lambda at: Statistic.read(self.lanes, at))
                for slot, value in zip(slots, sums, strict=True):
                    slot.add(row, value, fresh)

    def weigh_sums(self) -> None:
        """They are sums of g already."""
