"""Statistics lie side by side in a row, and sums run down the columns.

That is channels-last data, tiny images, and layer norm over a middle axis.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from normkit._cpu import parameters
from normkit._cpu.bunch import Bunch, bunches
from normkit._cpu.formulas import BIAS, WEIGHT, Run, Statistic
from normkit._cpu.job import Job
from normkit._cpu.schedule import CHAIN, SAMPLES
from normkit._cpu.settle import SAMPLE
from normkit._cpu.sums import Term, plus, sum_runs
from normkit._cpu.unit import ChannelUnit
from normkit._cpu.vector import (
    F64,
    Cell,
    Lanes,
    Value,
    constant,
    loop,
    minimum,
    vectors,
    when,
    where,
)


class Columns(ChannelUnit):
    """Consecutive groups of one example. A part is a range of rows."""

    def __init__(self, job: Job, number: Value, worker: Value) -> None:
        super().__init__(job, number, worker, channel_span=job.inner)

    def _bunches(
        self, part: Value, bunched: Value, hidden: Callable[..., None], sampling: Value
    ) -> Iterator[Bunch]:
        job = self.job
        whole_rows, row_length = job.outer // job.fold, job.groups * self.lane_span
        first, step = part * job.part_rows, where(sampling, job.sample_step, 1) * job.fold
        stop = where(sampling, SAMPLES, first + job.part_rows)
        column = self.group * self.lane_span
        origin = Run(
            job,
            self.example * job.outer * row_length + column,
            self.example * job.mask_batch + column * int(job.variant.masks_elements),
        )

        def locate(row: Value) -> tuple[Run, None]:
            return origin.shifted(row * step * row_length, row * step * job.mask_outer), None

        # Folding can leave a last row that is shorter.
        left_over = job.outer % job.fold
        for short in loop(0, where((stop > whole_rows) & (left_over > 0), 2, 1)):
            start = where(short == 0, first, whole_rows)
            length = where(short == 0, job.fold, left_over) * self.width
            rows = start, minimum(stop, whole_rows + short)
            yield from bunches(job, rows, length, bunched, locate, hidden)

    def _sum_columns(
        self,
        part: Value,
        fields: int,
        sum_bunch: Callable[[Bunch, Callable[[Lanes, Sequence[Sequence[Term]]], None]], None],
        hidden: Callable[..., None] = lambda *_: None,
        sampling: Value | None = None,
    ) -> Value:
        """Returns the number of rows. `sum_bunch` hands each run's terms to its second argument."""
        job, width = self.job, self.job.fold * self.width
        chains = [self.chains.row(field) + part * 3 * job.lanes_pitch for field in range(fields)]
        additions, rows = Cell(0), Cell(0)

        def add(at: Lanes, terms: Sequence[Sequence[Term]]) -> None:
            for chain, column in zip(chains, zip(*terms, strict=True), strict=True):
                total = column[0][0] * column[0][1] if isinstance(column[0], tuple) else column[0]
                for term in column[1:]:
                    total = plus(total, term)
                chain[at.whole] += total

        def flush() -> None:
            for at in vectors(width):
                for field, chain in enumerate(chains):
                    self.partial(field, part).add(at, chain[at])
                    chain[at.whole] = 0
            additions.value = 0

        self.clear_partial(3, part)
        for at in vectors(width):
            for chain in chains:
                chain[at.whole] = 0
        sampling = constant(0) != 0 if sampling is None else sampling
        for bunch in self._bunches(part, job.sum_bunched, hidden, sampling):
            sum_bunch(bunch, add)
            additions.value += 1
            rows.value += len(bunch.runs)
            with when(additions.value == CHAIN - 4):  # a bunch has added up to 4 terms already
                flush()
        flush()
        return rows.value

    def measure(self, part: Value, attempt: Value) -> None:
        job = self.job

        def sum_bunch(bunch: Bunch, add: Callable[..., None]) -> None:
            for at in bunch.to_sum():
                statistic = Statistic.read(self.lanes, at)
                add(at, [run.deviation_terms(at, statistic) for run in bunch.runs])

        fields = 2 + job.variant.masks_elements
        rows = self._sum_columns(part, fields, sum_bunch, sampling=attempt == SAMPLE)
        if not job.variant.masks_elements:
            # The last row of the last part may be short.
            last = (part == job.parts - 1) & (attempt != SAMPLE) & (job.outer % job.fold > 0)
            for at in vectors(job.fold * self.width):
                self.partial(2, part).set(at, (rows - where(last, 1, 0)).to(F64))
            for at in vectors(where(last, job.outer % job.fold * self.width, 0)):
                self.partial(2, part).set(at, rows.to(F64))

    def sum_gradients(self, part: Value) -> None:
        def sum_bunch(bunch: Bunch, add: Callable[..., None]) -> None:
            for at in bunch.to_sum():
                statistic = Statistic.read(self.lanes, at)
                add(at, [run.gradient_terms(at, statistic) for run in bunch.runs])

        self._sum_columns(part, 2, sum_bunch)

    def _write(self, part: Value, formula: Callable[..., Value], *rows: int) -> None:
        never = constant(0) != 0
        for bunch in self._bunches(part, self.job.write_bunched, Bunch.clear, never):
            bunch.write(formula, self.lanes, *(self._parameter(bunch, row) for row in rows))

    def _parameter(self, bunch: Bunch, row: int) -> Any:
        return self.lanes.row(row)

    def normalize(self, part: Value) -> None:
        self._write(part, Run.output, WEIGHT, BIAS)

    def differentiate(self, part: Value) -> None:
        self._write(part, Run.input_gradient, WEIGHT)


class Across(Columns):
    """Columns whose weight varies from row to row."""

    def load_parameters(self) -> None:
        """They are read as each row comes."""

    def _parameter(self, bunch: Bunch, row: int) -> Any:
        source = self.weight if row == WEIGHT else self.bias
        return [source.starting(bunch.first + index)[0] for index in range(len(bunch.runs))]

    def sum_gradients(self, part: Value) -> None:
        """Sum g and g * h down the columns, and dy and dy * h along each row."""
        slots, fresh = [self.slot(field) for field in range(2)], self.opens_slot

        def terms(bunch: Bunch, weights: list[Value], add: Any, at: Lanes) -> list[Term]:
            statistic = Statistic.read(self.lanes, at)
            factors = [run.gradient_factors(at, statistic) for run in bunch.runs]
            weighted = zip(bunch.runs, factors, weights, strict=True)
            add(at, [[g := run.masked(at, dy * w), (g, h)] for run, (dy, h), w in weighted])
            return [term for dy, h in factors for term in (dy, (dy, h))]

        def add_to_slots(bunch: Bunch, sums: Sequence[Value]) -> None:
            with when(parameters.wanted(self.job)):
                for slot, value in zip(slots, sums, strict=True):
                    slot.add(bunch.places, value, fresh)

        def sum_bunch(bunch: Bunch, add: Callable[..., None]) -> None:
            row_terms = partial(terms, bunch, self._parameter(bunch, WEIGHT), add)
            add_to_slots(
                bunch, sum_runs(bunch.length, (len(bunch.runs), 2), self.job.real, row_terms)
            )

        self._sum_columns(part, 2, sum_bunch, lambda row: add_to_slots(row, [constant(0, F64)] * 2))

    def weigh_sums(self) -> None:
        """They are sums of g already."""
