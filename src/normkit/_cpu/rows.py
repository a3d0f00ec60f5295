"""Each statistic is one row, and the weight varies along it: layer and RMS norm."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from normkit._cpu import parameters
from normkit._cpu.bunch import Bunch, bunches
from normkit._cpu.formulas import AddedRun, Run, Statistic
from normkit._cpu.memory import Pointer
from normkit._cpu.schedule import CHAIN
from normkit._cpu.sums import Term, sum_runs
from normkit._cpu.unit import Unit
from normkit._cpu.vector import (
    Lanes,
    Value,
    constant,
    either,
    fma,
    loop,
    minimum,
    vectors,
    when,
    where,
)


class Rows(Unit):
    """The same group's rows of consecutive examples. A part is a range of columns."""

    def locate(self) -> tuple[Value, Value, Value, Value]:
        job = self.job
        example, group = self.number // job.groups * job.tile, self.number % job.groups
        return example, group, group * job.batch + example, minimum(job.batch - example, job.tile)

    def _columns(self, part: Value) -> tuple[Value, Value]:
        """The part's first channel, and its length."""
        job = self.job
        column = part * job.part_length
        return self.group * job.depth + column, minimum(job.depth - column, job.part_length)

    def _bunches(
        self, part: Value, bunched: Value | None, hidden: Callable[[Bunch], None], rows: Any = None
    ) -> Iterator[Bunch]:
        channel, length = self._columns(part)
        job = self.job

        def locate(index: Value) -> tuple[Run, Statistic]:
            row = self.example + index
            starts = row * job.channels + channel, row * job.mask_batch + channel * job.mask_channel
            run = AddedRun(job, *starts, row, channel) if job.variant.add else Run(job, *starts)
            return run, Statistic.read(self.table, index)

        return bunches(job, rows or (0, self.count), length, bunched, locate, hidden)

    def _store_sums(self, part: Value, bunch: Bunch, sums: Sequence[Any] = (0, 0, 0)) -> None:
        for field, value in enumerate(sums):
            self.partial(field, part).set(bunch.places, value)

    def measure(self, part: Value, attempt: Value) -> None:
        if self.job.variant.add:
            with when(attempt == 0):
                self._write_totals(part)
        for bunch in self._bunches(part, self.job.sum_bunched, partial(self._store_sums, part)):
            self._store_sums(part, bunch, bunch.sum_deviations())

    def _write_totals(self, part: Value) -> None:
        job = self.job
        # Where rows differ in nothing, the whole tile is one run, and only its end has a tail.
        as_one = (job.parts == 1) & (job.drops == 0) & ~job.mask.present
        for bunch in self._bunches(part, None, lambda _: None, (0, where(as_one, 1, self.count))):
            (run,) = bunch.runs
            assert isinstance(run, AddedRun)
            for at in vectors(bunch.length * where(as_one, self.count, 1)):
                run.write_total(at)

    def normalize(self, part: Value) -> None:
        channel, _ = self._columns(part)
        weight, bias = self.weight.starting(channel), self.bias.starting(channel)
        for bunch in self._bunches(part, self.job.write_bunched, Bunch.clear):
            bunch.write(Run.output, bunch.statistics, weight, bias)

    def sum_gradients(self, part: Value) -> None:
        job = self.job
        channel, length = self._columns(part)
        # The terms of dbias and dweight gather in `recent` for CHAIN rows, then go to the slot.
        recent = [self.chains.row(field) + part * job.part_length for field in range(2)]
        slots = [self.slot(field).shifted(channel) for field in range(2)]
        slot_rows = job.slot_units * job.tile
        before = self.example % slot_rows
        rows_left = minimum(slot_rows - before, job.batch - self.example)
        for wanted in either(parameters.wanted(job)):
            if not wanted:
                self._sum_rows(part, constant(0), self.count, [])
                continue
            with when(before == 0):
                for at in vectors(length):
                    recent[0][at.whole] = recent[1][at.whole] = 0
            for start in loop(0, self.count, CHAIN):
                stop = minimum(start + CHAIN, self.count)
                self._sum_rows(part, start, stop, recent)
                due = ((before + stop) % CHAIN == 0) | (stop == rows_left)
                with when(due & (job.one_chain == 0)):
                    for at in vectors(length):
                        for slot, chain in zip(slots, recent, strict=True):
                            slot.add(at, chain[at], before + stop <= CHAIN)
                            chain[at.whole] = 0

    def _sum_rows(self, part: Value, start: Value, stop: Value, recent: list[Pointer]) -> None:
        channel, length = self._columns(part)
        weight = self.weight.starting(channel)

        def terms(bunch: Bunch, at: Lanes) -> list[Term]:
            found: list[Term] = []
            weights, chains = weight[at], [chain[at.whole] for chain in recent]
            for run, statistic in bunch.pairs:
                dy, h = run.gradient_factors(at, statistic)
                g = run.masked(at, dy * weights)
                if chains:
                    chains = [chains[0] + dy, fma(dy, h, chains[1])]
                found += [g, (g, h)]
            for chain, value in zip(recent, chains, strict=True):
                chain[at.whole] = value
            return found

        hidden = partial(self._store_sums, part)
        for bunch in self._bunches(part, self.job.sum_bunched, hidden, (start, stop)):
            sums = sum_runs(length, (len(bunch.runs), 2), self.job.real, partial(terms, bunch))
            self._store_sums(part, bunch, sums)

    def weigh_sums(self) -> None:
        """They are sums of g already."""

    def differentiate(self, part: Value) -> None:
        weight = self.weight.starting(self._columns(part)[0])
        for bunch in self._bunches(part, self.job.write_bunched, Bunch.clear):
            bunch.write(Run.input_gradient, bunch.statistics, weight)
