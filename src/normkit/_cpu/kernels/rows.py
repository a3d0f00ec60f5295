"""Each statistic is one row, and the weight varies along it: layer and RMS norm."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from normkit._core.backend import FLOAT64
from normkit._cpu.kernels import parameters
from normkit._cpu.kernels.bunch import Bunch, Locate, bunch_numbers, bunches, visible
from normkit._cpu.kernels.formulas import AddedRun, Run, Statistic
from normkit._cpu.kernels.job import Job
from normkit._cpu.kernels.sums import Term, Totals
from normkit._cpu.kernels.unit import Unit
from normkit._cpu.schedule.settings import CHAIN
from normkit._cpu.simd.memory import Pointer, Table, choose
from normkit._cpu.simd.vector import (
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

    def __init__(self, job: Job, number: Value, worker: Value) -> None:
        super().__init__(job, number, worker)
        self.first = self.group * job.batch + self.example
        slot_rows = job.slot_units * job.examples
        self._before = self.example % slot_rows  # rows of its slot
        self._rows_left = minimum(slot_rows - self._before, job.batch - self.example)
        slot, block = self.example // slot_rows, self._before // job.block_rows
        self._kept = parameters.kept_block(job, 0, slot, block)

    def pieces(self) -> Iterator[Unit]:
        job, part = self.job, constant(0)
        if not job.variant.in_registers:
            yield self
            return
        locate = self._locator(part)
        chained = not (job.variant.forward or job.variant.row_parameters)
        for rows in self._chains_of_rows(part) if chained else [(0, self.count)]:
            for first, size in bunch_numbers(job, rows, job.sum_bunched, locate):
                yield _RowsInRegisters(self, first, size)

    def measure(self, part: Value, attempt: Value) -> None:
        for bunch in self._bunches(part, self.job.sum_bunched, partial(self._store_sums, part)):
            self._store_sums(part, bunch, bunch.sum_deviations())

    def normalize(self, part: Value) -> None:
        for bunch in self._bunches(part, self.job.write_bunched, Bunch.clear):
            bunch.write(Run.output, bunch.statistics, *self._parameters(part, bunch))

    def sum_gradients(self, part: Value) -> None:
        job = self.job
        if job.variant.row_parameters:
            self._sum_own_gradients(part)
            return
        weight, bias = self._shared_parameters(part)

        def terms(bunch: Bunch, chains: list[Pointer], at: Lanes) -> list[Term]:
            found: list[Term] = []
            weights, sums = weight[at], [chain[at.whole] for chain in chains]
            factors = bunch.gradient_factors(at, bunch.statistics, weight, bias)
            for run, (dy, h) in zip(bunch.runs, factors, strict=True):
                g = run.masked(at, dy * weights)
                if sums:
                    sums = [sums[0] + dy, fma(dy, h, sums[1])]
                found += [g, (g, h)]
            for chain, value in zip(chains, sums, strict=True):
                chain[at.whole] = value
            return found

        hidden = partial(self._store_sums, part)
        for rows in self._chains_of_rows(part):
            for bunch in self._bunches(part, job.sum_bunched, hidden, rows):
                for wanted in either(parameters.wanted(job)):
                    each = partial(terms, bunch, self._chain(part, bunch.first) if wanted else [])
                    self._store_sums(part, bunch, bunch.sums(2, each))

    def differentiate(self, part: Value) -> None:
        for bunch in self._bunches(part, self.job.write_bunched, Bunch.clear):
            bunch.write(Run.input_gradient, bunch.statistics, *self._parameters(part, bunch))

    def _sum_own_gradients(self, part: Value) -> None:
        """Where each row has its own parameters, each of their gradients is a single term."""
        job = self.job

        def store(run: Run, at: Lanes, *values: Any) -> None:
            pairs = zip((job.dweight, job.dbias), job.variant.row_parameters, strict=True)
            with when(parameters.wanted(job)):
                for (address, dtype), value in zip(pairs, values, strict=True):
                    if dtype is not None:
                        (Pointer.at(address, dtype, job.real) + run.start)[at] = value

        def terms(bunch: Bunch, at: Lanes) -> list[Term]:
            found: list[Term] = []
            weight, bias = self._parameters(part, bunch)
            weights = bunch.values(weight, at)
            factors = bunch.gradient_factors(at, bunch.statistics, weight, bias)
            for run, own, (dy, h) in zip(bunch.runs, weights, factors, strict=True):
                store(run, at, dy * h, dy)
                found += [g := run.masked(at, dy * own), (g, h)]
            return found

        def hidden(bunch: Bunch) -> None:
            self._store_sums(part, bunch)
            for at in vectors(bunch.length):
                store(bunch.runs[0], at, 0, 0)

        for bunch in self._bunches(part, job.sum_bunched, hidden):
            self._store_sums(part, bunch, bunch.sums(2, partial(terms, bunch)))

    def _shared_parameters(self, part: Value) -> list[Pointer]:
        channel, _ = self._columns(part)
        return [self.weight.starting(channel), self.bias.starting(channel)]

    def _parameters(self, part: Value, bunch: Bunch) -> list[Any]:
        """The weight and the bias, as `Bunch.write` takes them."""
        job = self.job
        if not job.variant.row_parameters:
            return self._shared_parameters(part)

        def each(address: Value, dtype: Any, absent: int) -> list[Any]:
            if dtype is None:
                return [constant(absent, job.real)] * len(bunch.runs)
            return [Pointer.at(address, dtype, job.real) + run.start for run in bunch.runs]

        weight, bias = job.variant.row_parameters
        return [
            each(job.weight, weight, 1),
            each(job.bias, bias if job.variant.finds_z else None, 0),
        ]

    def _columns(self, part: Value) -> tuple[Value, Value]:
        """The part's first channel, and its length."""
        job = self.job
        column = part * job.part_length
        return self.group * job.depth + column, minimum(job.depth - column, job.part_length)

    def _locator(self, part: Value) -> Locate:
        job, (channel, _) = self.job, self._columns(part)

        def locate(index: Value) -> tuple[Run, Statistic]:
            row = self.example + index
            starts = row * job.channels + channel, job.in_mask(row) + channel * job.mask_channel
            run = AddedRun(job, *starts, row, channel) if job.variant.add else Run(job, *starts)
            return run, Statistic.read(self.table, index)

        return locate

    def _bunches(
        self, part: Value, bunched: Value, hidden: Callable[[Bunch], None], rows: Any = None
    ) -> Iterator[Bunch]:
        numbers, (_, length) = rows or (0, self.count), self._columns(part)
        return bunches(self.job, numbers, length, bunched, self._locator(part), hidden)

    def _store_sums(self, part: Value, bunch: Bunch, sums: Sequence[Any] = (0, 0, 0)) -> None:
        for field, value in enumerate(sums):
            self.partial(field, part).set(bunch.places, value)

    def _block(self, part: Value) -> list[Pointer]:
        """Where the terms of dbias and dweight gather for some chains, on their way to the slot."""
        job, kept = self.job, self.job.block_units > 0
        start = choose(kept, self._kept, self.chains.first) + part * job.part_length
        return [start, start + where(kept, job.slot_pitch, self.chains.pitch)]

    def _in_first_chain(self, row: Value) -> Value:
        return (self._before + row) & (self.job.block_rows - 1) < CHAIN

    def _chain(self, part: Value, row: Value) -> list[Pointer]:
        """Where they gather for CHAIN rows. A block's first chain needs no room of its own."""
        after = where(self.job.block_units > 0, 0, 2)  # the worker's own block, if it has one
        own = [self.chains.row(after + field) + part * self.job.part_length for field in range(2)]
        first = self._in_first_chain(row)
        return [choose(first, *pair) for pair in zip(self._block(part), own, strict=True)]

    def _chains_of_rows(self, part: Value) -> Iterator[Any]:
        """Ranges of rows. After each, the sums move on to the block and the slot if that is due."""
        job, wanted = self.job, parameters.wanted(self.job)
        channel, length = self._columns(part)
        blocks, slots = self._block(part), [self.slot(field).shifted(channel) for field in range(2)]
        for start in loop(0, self.count, CHAIN):
            stop, chains = minimum(start + CHAIN, self.count), self._chain(part, start)
            with when(wanted & ((self._before + start) % CHAIN == 0)):
                for at in vectors(length):
                    chains[0][at.whole] = chains[1][at.whole] = 0
            yield start, stop
            done, last = self._before + stop, stop == self._rows_left
            with when(wanted & (last | (done % CHAIN == 0)) & ~self._in_first_chain(start)):
                for at in vectors(length):
                    for block, chain in zip(blocks, chains, strict=True):
                        block[at.whole] += chain[at.whole]
            full = done & (job.block_rows - 1) == 0
            with when(wanted & (last | full) & (job.block_units == 0)):
                for at in vectors(length):
                    for slot, block in zip(slots, blocks, strict=True):
                        slot.add(at, block[at], done <= job.block_rows)


class _RowsInRegisters(Rows):
    """One bunch of a unit's rows, which have one part. Their table and sums are in registers.

    So little is spent between the two passes that the rows can be few enough for the second to
    find them in the first-level cache.
    """

    def __init__(self, unit: Rows, first: Value, size: int) -> None:
        vars(self).update(vars(unit))
        self.example, self.first, self._size = unit.example + first, unit.first + first, size
        self._before += first
        self.table = Table(
            Pointer.local(len(Statistic._fields) * size, unit.table.first.dtype), size
        )
        self.merged = Table(Pointer.local(3 * size, FLOAT64), size)

    def places(self) -> Iterator[Lanes]:
        yield Lanes(constant(0), width=self._size)

    def each_part(self, step: str, parts: Value, *values: Value, backwards: bool = False) -> None:
        getattr(self, step)(constant(0), *values)

    def partial(self, field: Any, part: Any) -> Totals:
        return Totals(self.merged.row(field), None)

    def merge_parts(self, fields: int, parts: Value) -> None:
        """The sums are in place."""

    def _bunches(
        self, part: Value, bunched: Value, hidden: Callable[[Bunch], None], rows: Any = None
    ) -> Iterator[Bunch]:
        job = self.job
        return visible(job, constant(0), self._size, job.depth, self._locator(part), hidden)

    def _chains_of_rows(self, part: Value) -> Iterator[Any]:
        """The unit goes through the chains."""
        yield None
