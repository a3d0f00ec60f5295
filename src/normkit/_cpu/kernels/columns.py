"""Statistics lie side by side in a row, and sums run down the columns.

That is channels-last data, tiny images, and layer norm over a middle axis.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from normkit._cpu.kernels import parameters
from normkit._cpu.kernels.bunch import Bunch, bunches
from normkit._cpu.kernels.channels import ChannelUnit
from normkit._cpu.kernels.formulas import BIAS, MASK_BIT, WEIGHT, Run, Statistic, SwitchedRun
from normkit._cpu.kernels.job import Job
from normkit._cpu.kernels.settle import SAMPLE
from normkit._cpu.kernels.sums import Term, plus
from normkit._cpu.kernels.unit import Unit
from normkit._cpu.schedule.settings import CHAIN, SAMPLES, Masking
from normkit._cpu.simd.machine import LANES
from normkit._cpu.simd.memory import Table
from normkit._cpu.simd.vector import (
    F64,
    I32,
    Cell,
    Lanes,
    Value,
    constant,
    either,
    lane_numbers,
    loop,
    minimum,
    short_vectors,
    vectors,
    when,
    where,
)


class Columns(ChannelUnit):
    """Consecutive groups, or all groups of consecutive examples. A part is a range of rows."""

    def __init__(self, job: Job, number: Value, worker: Value, sliced: Value | None = None) -> None:
        super().__init__(job, number, worker, sliced, channel_span=job.inner)
        self.columns = self.groups * self.lane_span

    def prepare(self) -> None:
        job, bits = self.job, self.lanes.row(MASK_BIT)
        if job.variant.mask != Masking.SWITCHES:
            return
        period, reciprocal = (
            job.mask_period.to(I32),
            (constant(2**16) // job.mask_period + 1).to(I32),
        )
        for row in loop(0, job.fold):  # each store overwrites what the last one spilled
            for start in loop(0, self.columns, LANES):
                place = lane_numbers() + (start % job.mask_period).to(I32)
                place -= (place * reciprocal >> 16) * period  # vectors have no division
                number = (place + (row * job.mask_outer).to(I32)).to(bits.integers)
                bit = constant(1, bits.integers) << number
                bits[Lanes(row * self.columns + start)] = bit.view(bits.kind)

    def measure(self, part: Value, attempt: Value) -> None:
        job = self.job
        sampling = (attempt == SAMPLE) & (job.sample_step > 0)
        for example in loop(0, self.examples):
            sums = _ColumnSums(self, 2 + job.variant.masks_elements, part, example)
            for bunch in sums.over(self._bunches(part, example, Bunch.skip, sampling)):
                for at in bunch.to_sum():
                    statistic = Statistic.read(self._lanes_of(example), at)
                    sums.add(at, [run.deviation_terms(at, statistic) for run in bunch.runs])
            if not job.variant.masks_elements:
                counts = self.partial(2, part).shifted(example * self.columns)
                rows = sums.rows.value
                # The last row of the last part may be short.
                left_over = where((part == job.parts - 1) & ~sampling, job.outer % job.fold, 0)
                for at in vectors(job.fold * self.columns):
                    counts.set(at, (rows - where(left_over > 0, 1, 0)).to(F64))
                for at in vectors(left_over * self.columns):
                    counts.set(at, rows.to(F64))

    def normalize(self, part: Value) -> None:
        for example in loop(0, self.examples):
            for bunch in self._bunches(part, example, Bunch.clear, bunched=self.job.write_bunched):
                self._write(bunch, example, Run.output)

    def sum_gradients(self, part: Value) -> None:
        job = self.job
        hidden = Bunch.clear if job.variant.given else Bunch.skip
        for example in loop(0, self.examples):
            sums = _ColumnSums(self, 2, part, example)
            for bunch in sums.over(self._bunches(part, example, hidden)):
                for at in bunch.to_sum():
                    factors = bunch.gradient_factors(at, *self._operands(bunch, example))
                    sums.add(at, [[dz, (dz, h)] for dz, h in factors])
                if job.variant.given:
                    with when(job.dx.present):
                        self._write(bunch, example, Run.input_gradient)

    def differentiate(self, part: Value) -> None:
        bunched = self.job.write_bunched
        for example in loop(0, self.examples):
            for bunch in self._bunches(part, example, Bunch.clear, bunched=bunched):
                self._write(bunch, example, Run.input_gradient)

    def _lanes_of(self, example: Value) -> Table:
        return Table(self.lanes.first + example * self.columns, self.lanes.pitch)

    def _write(self, bunch: Bunch, example: Value, formula: Callable[..., Value]) -> None:
        bunch.write(formula, *self._operands(bunch, example))

    def _operands(self, bunch: Bunch, example: Value) -> list[Any]:
        return [self._lanes_of(example), *(self._parameter(bunch, row) for row in (WEIGHT, BIAS))]

    def _parameter(self, bunch: Bunch, row: int) -> Any:
        return self.lanes.row(row)

    def _bunches(
        self,
        part: Value,
        example: Value,
        hidden: Callable[[Bunch], None],
        sampling: Value | None = None,
        bunched: Any = 1,
    ) -> Iterator[Bunch]:
        job = self.job
        # Rows share their statistics and sums, so more of them take hardly more registers.
        size = 16 // job.variant.compute.itemsize
        if job.variant.streams and job.variant.skip and sampling is None:
            size = 1  # or there are more streams than the hardware's prefetch follows
        whole_rows, row_length = job.outer // job.fold, job.groups * job.depth * job.inner
        first, step = part * job.part_rows, job.fold
        stop = first + job.part_rows
        if sampling is not None:
            step, stop = where(sampling, job.sample_step, 1) * step, where(sampling, SAMPLES, stop)
        column = self.channel * job.inner
        origin = Run(
            job,
            (self.example + example) * job.outer * row_length + column,
            job.in_mask(self.example + example)
            + column * int(job.variant.mask == Masking.ELEMENTS),
        )

        def locate(number: Value, rows: tuple[Value, Value], folded: Value) -> tuple[Run, None]:
            row = self._row(number, *rows, size)
            run = origin.shifted(row * step * row_length, row * step * job.mask_outer)
            if job.variant.mask == Masking.SWITCHES:
                switches = (folded - 1) * job.mask_outer + job.mask_period
                run = SwitchedRun(run, switches, self.lanes.row(MASK_BIT))
            return run, None

        # Folding can leave a last row that is shorter.
        left_over = job.outer % job.fold
        for short in loop(0, where((stop > whole_rows) & (left_over > 0), 2, 1)):
            start = where(short == 0, first, whole_rows)
            folded = where(short == 0, job.fold, left_over)
            rows, length = (start, minimum(stop, whole_rows + short)), folded * self.columns
            locator = partial(locate, rows=rows, folded=folded)
            yield from bunches(job, rows, length, constant(bunched), locator, hidden, size)

    def _row(self, number: Value, start: Value, stop: Value, size: int) -> Value:
        """A bunch takes rows that lie far apart, so that each of its runs goes on where one ended.

        The hardware's prefetch follows such streams, and loses track of neighbouring rows.
        """
        apart = ((stop - start) // size - 1) | 1  # odd, or streams would start whole pages apart
        own, spread = number - start, where(self.job.spreads_rows != 0, apart * size, 0)
        return where(own < spread, start + own % size * apart + own // size, number)


class Across(Columns):
    """Columns whose weight varies from row to row."""

    def load_parameters(self) -> None:
        """They are read as each row comes."""

    def _parameter(self, bunch: Bunch, row: int) -> Any:
        source = self.weight if row == WEIGHT else self.bias
        members, length = range(len(bunch.runs)), self.job.fold * self.columns
        if self.job.variant.repeats_parameters:
            return [source.starting((bunch.first + index) * length) for index in members]
        return [source.starting(bunch.first)[index] for index in members]

    def sum_gradients(self, part: Value) -> None:
        """Sum g and g * h down the columns. dy and dy * h go to the slot, by row or by element."""
        job, slots = self.job, [self.slot(field) for field in range(2)]
        opens_slot, wanted = self.opens_slot, parameters.wanted(job)

        def terms(bunch: Bunch, operands: list[Any], at: Lanes) -> list[Any]:
            _, weights, _ = operands
            factors = list(bunch.gradient_factors(at, *operands))
            weighted = zip(bunch.runs, factors, bunch.values(weights, at), strict=True)
            sums.add(at, [[g := run.masked(at, dy * w), (g, h)] for run, (dy, h), w in weighted])
            return [term for dy, h in factors for term in (dy, (dy, h))]

        def add_to_slots(places: Lanes, values: Sequence[Value]) -> None:
            with when(wanted):
                for slot, value in zip(slots, values, strict=True):
                    slot.add(places, value, opens_slot & (example == 0))

        def hidden(bunch: Bunch) -> None:
            add_to_slots(bunch.places, [constant(0, F64)] * 2)

        for example in loop(0, self.examples):
            sums = _ColumnSums(self, 2, part, example)
            for bunch in sums.over(self._bunches(part, example, hidden)):
                each = partial(terms, bunch, self._operands(bunch, example))
                if not job.variant.repeats_parameters:
                    add_to_slots(bunch.places, bunch.sums(2, each))
                    continue
                for at in bunch.to_sum():
                    for index, (dy, h) in enumerate(each(at)[1::2]):
                        start = (bunch.first + index) * job.fold * self.columns
                        add_to_slots(at.shifted(start), [dy, dy * h])

    def weigh_sums(self) -> None:
        """They are sums of g already."""

    late_gain = Unit.late_gain


class _ColumnSums:
    """The sums down one part of one example. They gather in chains, and then go to the totals."""

    def __init__(self, unit: Columns, fields: int, part: Value, example: Value) -> None:
        job = unit.job
        self._width, offset = job.fold * unit.columns, part * 3 * job.chains_pitch
        self._chains = [unit.chains.row(field) + offset for field in range(fields)]
        self._totals = [
            unit.partial(f, part).shifted(example * unit.columns) for f in range(fields)
        ]
        self._additions, self._fresh, self.rows = Cell(0), Cell(constant(0) == 0), Cell(0)

    def over(self, bunches: Iterator[Bunch]) -> Iterator[Bunch]:
        """The caller adds each bunch's terms."""
        for at in vectors(self._width):
            for chain in self._chains:
                chain[at.whole] = 0
        for bunch in bunches:
            yield bunch
            self._additions.value += 1
            self.rows.value += len(bunch.runs)
            with when(
                self._additions.value == CHAIN - 4
            ):  # a bunch has added up to 4 terms already
                self._flush()
        self._flush()

    def add(self, at: Lanes, terms: Sequence[Sequence[Term]]) -> None:
        """`terms` has a list for each run."""
        for chain, column in zip(self._chains, zip(*terms, strict=True), strict=True):
            total = column[0][0] * column[0][1] if isinstance(column[0], tuple) else column[0]
            for term in column[1:]:
                total = plus(total, term)
            chain[at.whole] += total

    def _flush(self) -> None:
        # Reading fresh totals would wait for the last example's store beside them.
        for fresh in either(self._fresh.value):
            for at in short_vectors(self._width) if fresh else vectors(self._width):
                for total, chain in zip(self._totals, self._chains, strict=True):
                    (total.set if fresh else total.add)(at, chain[at.whole])
                    chain[at.whole] = 0
        self._additions.value, self._fresh.value = 0, False
