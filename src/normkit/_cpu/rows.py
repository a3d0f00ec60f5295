"""Each statistic is one row, and the weight varies along it: layer and RMS norm."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from normkit._cpu import parameters
from normkit._cpu.formulas import AddedRun, Run, Statistic
from normkit._cpu.memory import Pointer
from normkit._cpu.sums import CHAIN, Term, plus, sum_run
from normkit._cpu.unit import Unit
from normkit._cpu.vector import F64, Lanes, Value, either, loop, minimum, vectors, when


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

    def _runs(self, channel: Value) -> Iterator[tuple[Value, Run, Statistic]]:
        job = self.job
        for index in loop(0, self.count):
            row = self.example + index
            starts = row * job.channels + channel, row * job.mask_batch + channel * job.mask_channel
            run = AddedRun(job, *starts, row, channel) if job.variant.add else Run(job, *starts)
            yield index, run, Statistic.read(self.table, index)

    def measure(self, part: Value, attempt: Value) -> None:
        channel, length = self._columns(part)
        for index, run, statistic in self._runs(channel):
            for skipped in either(run.skipped):
                if not skipped and isinstance(run, AddedRun):
                    with when(attempt == 0):
                        for at in vectors(length):
                            run.write_total(at)
                sums = [0, 0, 0] if skipped else run.sum_deviations(length, statistic)
                for field, value in enumerate(sums):
                    self.partial(field, part).set(index, value)

    def normalize(self, part: Value) -> None:
        channel, length = self._columns(part)
        weight, bias = self.weight.starting(channel), self.bias.starting(channel)
        for _, run, statistic in self._runs(channel):
            for at in run.to_write(length):
                run.write_output(at, statistic, weight[at], bias[at])

    def sum_gradients(self, part: Value) -> None:
        job = self.job
        channel, length = self._columns(part)
        weight = self.weight.starting(channel)
        # The terms of dbias and dweight gather in `recent` for CHAIN rows, then go to the slot.
        recent = [self.lanes.row(field) + part * job.part_length for field in range(2)]
        slots = [self.slot(field).shifted(channel) for field in range(2)]
        slot_rows = job.slot_units * job.tile
        before = self.example % slot_rows
        rows_left = minimum(slot_rows - before, job.batch - self.example)
        for wanted in either(parameters.wanted(job)):
            for index, run, statistic in self._runs(channel):
                if wanted:
                    with when(before + index == 0):
                        for at in vectors(length):
                            recent[0][at] = recent[1][at] = 0
                for skipped in either(run.skipped):
                    terms = _gradient_terms(run, statistic, weight, recent if wanted else [])
                    sums = [0, 0] if skipped else sum_run(length, 2, job.real, terms)
                    for field, value in enumerate(sums):
                        self.partial(field, part).set(index, value)
                if wanted:
                    with when(((before + index + 1) % CHAIN == 0) | (index + 1 == rows_left)):
                        for at in vectors(length):
                            for slot, chain in zip(slots, recent, strict=True):
                                slot.add(at, chain[at].to(F64), before + index < CHAIN)
                                chain[at] = 0

    def weigh_sums(self) -> None:
        """They are sums of g already."""

    def differentiate(self, part: Value) -> None:
        channel, length = self._columns(part)
        weight = self.weight.starting(channel)
        for _, run, statistic in self._runs(channel):
            for at in run.to_write(length):
                run.write_gradient(at, statistic, weight[at])


def _gradient_terms(
    run: Run, statistic: Statistic, weight: Pointer, recent: list[Pointer]
) -> Callable[[Lanes], list[Term]]:
    def terms(at: Lanes) -> list[Term]:
        dy, h = run.gradient_factors(at, statistic)
        g = run.masked(at, dy * weight[at])
        for chain, term in zip(recent, (dy, (dy, h)), strict=False):
            chain[at] = plus(chain[at], term)
        return [g, (g, h)]

    return terms
