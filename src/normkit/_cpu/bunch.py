"""A few runs that are processed side by side.

They share the loop, the loads of the parameters and the final sum across lanes, and their
additions hide each other's latency. A run's bits are the same in a bunch and alone.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from typing import Any, NamedTuple

from normkit._cpu.formulas import Run, Statistic
from normkit._cpu.job import Job
from normkit._cpu.machine import LANES, VECTOR_REGISTERS
from normkit._cpu.memory import Table
from normkit._cpu.sums import Term, sum_runs
from normkit._cpu.vector import (
    F64,
    Cell,
    Lanes,
    Value,
    constant,
    either,
    first_lanes,
    loop,
    repeat,
    short_vectors,
    vectors,
    when,
)


class Bunch(NamedTuple):
    job: Job
    first: Value  # the number of the first run
    length: Value
    runs: list[Run]
    statistics: list[Any]  # each run's, or None where they vary along the run

    @property
    def places(self) -> Lanes:
        """Where the runs' sums go."""
        return Lanes(self.first, width=len(self.runs))

    @property
    def pairs(self) -> list[tuple[Run, Statistic]]:
        return list(zip(self.runs, self.statistics, strict=True))

    def sums(
        self, fields: int, terms: Callable[[Run, Lanes, Statistic], Sequence[Term]]
    ) -> list[Value]:
        def all_terms(at: Lanes) -> list[Term]:
            return [term for run, statistic in self.pairs for term in terms(run, at, statistic)]

        return sum_runs(self.length, (len(self.runs), fields), self.job.real, all_terms)

    def sum_deviations(self) -> list[Value]:
        """The sums of d and d², and the number of valid elements."""
        sums = self.sums(2 + self.job.variant.masks_elements, Run.deviation_terms)
        return [*sums, self.length.to(F64)][:3]

    def to_sum(self) -> Iterator[Lanes]:
        """The places along the runs, with a prefetch where the data is not in cache."""
        for at in vectors(self.length, self.job.sum_ahead != 0):
            for run in self.runs:
                run.prefetch(at, self.job.sum_ahead)
            yield at._replace(past_cache=False)

    def write(self, formula: Callable[..., Value], *operands: Any) -> None:
        """Write `formula(run, at, *values)`.

        An operand is a list of one value for each run, or varies along the runs: a pointer, or a
        table of statistics.
        """
        for at in self._to_write():
            columns = [self._values(operand, at) for operand in operands]
            # All loads come first: one after a store with the same low address bits would wait.
            results = [formula(run, at, *v) for run, *v in zip(self.runs, *columns, strict=True)]
            for run, result in zip(self.runs, results, strict=True):
                run.prefetch(at, self.job.write_ahead)
                run.write(at, result)

    def _to_write(self) -> Iterator[Lanes]:
        """Stores that pass the cache must be aligned, so the runs' first lanes go before them."""
        head, *others = (run.misalignment for run in self.runs)
        worthwhile = (head == 0) | ((head > 0) & (self.length >= 8 * LANES))
        conditions = [self.job.past_cache != 0, worthwhile, *(other == head for other in others)]
        done = Cell(0)
        for past_cache in either(reduce(operator.and_, conditions)):
            if past_cache:
                yield from short_vectors(head)
            start = head if past_cache else constant(0)
            done.value = stop = start + ((self.length - start) & -LANES)
            for first in loop(start, stop, LANES):
                yield Lanes(first, past_cache=past_cache)
        with when(done.value < self.length):
            yield first_lanes(done.value, self.length - done.value)

    def clear(self) -> None:
        for run in self.runs:
            run.clear(self.length)

    def _values(self, operand: Any, at: Lanes) -> list[Any]:
        if isinstance(operand, list):
            return operand
        value = Statistic.read(operand, at) if isinstance(operand, Table) else operand[at]
        return [value] * len(self.runs)


def bunches(
    job: Job,
    numbers: tuple[Any, Value],
    length: Value,
    bunched: Value | None,
    locate: Callable[[Value], tuple[Run, Statistic | None]],
    hidden: Callable[[Bunch], None],
) -> Iterator[Bunch]:
    """A range of runs, in bunches if `bunched`, or alone. Those a mask hides go to `hidden`."""
    size = VECTOR_REGISTERS // 2 // job.variant.compute.itemsize  # about 8 registers for each
    number, stop = Cell(numbers[0]), numbers[1]
    for _ in repeat(lambda: number.value < stop):
        first = number.value
        together = Cell((first + size <= stop) & (bunched != 0))
        if bunched is not None and not job.variant.masks_elements:
            with when(together.value & job.mask.present):
                skipped = (locate(first + index)[0].skipped for index in range(size))
                together.value = ~reduce(operator.or_, skipped)
        for several in [False] if bunched is None else either(together.value):
            found = [locate(first + index) for index in range(size if several else 1)]
            bunch = Bunch(job, first, length, [run for run, _ in found], [s for _, s in found])
            number.value = first + len(found)
            for is_hidden in [False] if several else either(bunch.runs[0].skipped):
                if is_hidden:
                    hidden(bunch)
                else:
                    yield bunch
