"""A few runs that are processed side by side.

They share the loop, the loads of the parameters and the final sum across lanes, and their
additions hide each other's latency. A run's bits are the same in a bunch and alone.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator
from functools import reduce
from typing import Any, NamedTuple, TypeAlias

from normkit._cpu.kernels.formulas import Run, Statistic, worth_streaming
from normkit._cpu.kernels.job import Job
from normkit._cpu.kernels.sums import Term, sum_runs
from normkit._cpu.kernels.tally import RunsTally
from normkit._cpu.schedule.settings import Masking, bunch_size
from normkit._cpu.simd.machine import LANES, LINE
from normkit._cpu.simd.memory import Pointer, Table
from normkit._cpu.simd.vector import (
    F64,
    Cell,
    Lanes,
    Value,
    constant,
    either,
    in_lockstep,
    loop,
    repeat,
    short_vectors,
    vectors,
    when,
    where,
    wide_vectors,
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

    def width(self, writing: bool) -> int:
        """The elements of each run in one step of a pass."""
        return LANES * max(self.job.variant.vectors_at_once(writing) // len(self.runs), 1)

    def sums(self, fields: int, terms: Callable[[Lanes], list[Term]]) -> list[Value]:
        """Meanwhile the lines of the results are fetched, which their stores would wait for."""
        variant, shape = self.job.variant, (len(self.runs), fields)
        tally = self._tally(writing=False)

        def fetching(at: Lanes) -> list[Term]:
            for run in self.runs if variant.along_runs and not variant.streams else []:
                run.prefetch_results(at, 0)
            tally.add(at)
            return terms(at)

        return sum_runs(self.length, shape, self.job.real, fetching, self.width(writing=False))

    def sum_deviations(self) -> list[Value]:
        """The sums of d and d², and the number of valid elements."""

        def terms(at: Lanes) -> list[Term]:
            found = [t for run, statistic in self.pairs for t in run.deviation_terms(at, statistic)]
            for run in self.runs:
                run.summed(at)
            return found

        return [*self.sums(2 + self.job.variant.masks_elements, terms), self.length.to(F64)][:3]

    def gradient_factors(self, at: Lanes, *operands: Any) -> Iterator[tuple[Value, Value]]:
        """Each run's, from the statistics, the weight and the bias, which are as in `write`.

        Once all have been taken, z's gradients are stored where they are wanted.
        """
        yield from self._each(Run.gradient_factors, at, operands, writing=False)
        for run in self.runs:
            if self.job.variant.sums_prefetch:
                run.prefetch(at, self.job.write_ahead, writing=False)
            run.keep(at)

    def sum_gradients(self, *parameters: Any) -> list[Value]:
        """The sums of dz and dz * h."""

        def terms(at: Lanes) -> list[Term]:
            factors = self.gradient_factors(at, self.statistics, *parameters)
            return [term for dz, h in factors for term in (dz, (dz, h))]

        return self.sums(2, terms)

    def to_sum(self) -> Iterator[Lanes]:
        """The places along the runs, with a prefetch where that pays."""
        tally = self._tally(writing=False)
        for at in wide_vectors(self.length, self.width(writing=False)):
            tally.add(at)
            for run in self.runs if self.job.variant.columns_prefetch else []:
                run.prefetch(at, self.job.sum_ahead, writing=False)
            yield at

    def write(self, formula: Callable[..., Value], *operands: Any) -> None:
        """Write `formula(run, at, *values)`.

        An operand is a list of one value or pointer for each run, or the runs share it: a pointer,
        or a table of statistics.
        """
        variant, width = self.job.variant, self.width(writing=True)
        tally = self._tally(writing=True)
        for at in self._past_cache(width) if variant.streams else wide_vectors(self.length, width):
            # All loads come first: one after a store with the same low address bits would wait.
            results = list(self._each(formula, at, operands, writing=True))
            tally.add(at)
            for run, result in zip(self.runs, results, strict=True):
                if variant.prefetches:
                    run.prefetch(at, self.job.write_ahead, writing=True)
                if variant.columns_prefetch and not at.past_cache:
                    run.prefetch_results(at, self.job.write_ahead)
                run.write(at, result)

    def _tally(self, writing: bool) -> RunsTally:
        return RunsTally(self.job, self.runs if writing == self.job.variant.tallies_writing else [])

    def _each(
        self, formula: Callable[..., Any], at: Lanes, operands: Any, writing: bool
    ) -> Iterable[Any]:
        columns = [self.values(operand, at) for operand in operands]
        results = (formula(run, at, *v) for run, *v in zip(self.runs, *columns, strict=True))
        is_long = self.job.variant.vectors_at_once(writing) > 1
        return in_lockstep(results) if is_long else results

    def _past_cache(self, least: int) -> Iterator[Lanes]:
        """Stores that pass the cache must be aligned, so the runs' first lanes go before them.

        They are a line wide: with several results, lines would leave the core half written.
        """
        head, *others = (run.misalignment for run in self.runs)
        itemsize = self.runs[0].narrowest
        worthwhile = worth_streaming(head, self.length * itemsize)
        conditions = [worthwhile, self.runs[0].streamed, *(other == head for other in others)]
        done = Cell(0)
        for past_cache in either(reduce(operator.and_, conditions)):
            if past_cache:
                yield from short_vectors(head)
            start = head if past_cache else constant(0)
            width = max(least, LINE // itemsize) if past_cache else least
            done.value = stop = start + ((self.length - start) & -width)
            for first in loop(start, stop, width):
                yield Lanes(first, width=width, past_cache=past_cache)
        rest = short_vectors if least == LANES else vectors
        yield from (at.shifted(done.value) for at in rest(self.length - done.value))

    def skip(self) -> None:
        """For hidden runs in a pass that writes nothing."""

    def clear(self) -> None:
        RunsTally(self.job, self.runs).add_hidden(self.length)
        for run in self.runs:
            run.clear(self.length)

    def values(self, operand: Any, at: Lanes) -> list[Any]:
        if isinstance(operand, list):
            return [each[at] if isinstance(each, Pointer) else each for each in operand]
        value = Statistic.read(operand, at) if isinstance(operand, Table) else operand[at]
        return [value] * len(self.runs)


Locate: TypeAlias = Callable[[Value], tuple[Run, Statistic | None]]


def bunch_numbers(
    job: Job, numbers: tuple[Any, Value], bunched: Value | None, locate: Locate, size: int = 0
) -> Iterator[tuple[Value, int]]:
    """The first number and the size of each bunch in a range of runs. Hidden runs come alone."""
    start, stop = constant(numbers[0]), numbers[1]
    size = size or bunch_size(job.variant.compute, job.variant.forward)
    if bunched is None or size == 1:
        yield from ((number, 1) for number in loop(start, stop))
    elif job.variant.mask != Masking.RUNS:
        rest = where((bunched != 0) & (stop > start), stop - (stop - start) % size, start)
        yield from ((number, size) for number in loop(start, rest, size))
        yield from ((number, 1) for number in loop(rest, stop))
    else:
        number = Cell(start)
        for _ in repeat(lambda: number.value < stop):
            first = number.value
            together = Cell((first + size <= stop) & (bunched != 0))
            with when(together.value):
                skipped = (locate(first + index)[0].skipped for index in range(size))
                together.value = ~reduce(operator.or_, skipped)
            for several in either(together.value):
                number.value = first + (size if several else 1)
                yield first, size if several else 1


def visible(
    job: Job, first: Value, size: int, length: Value, locate: Locate, hidden: Callable[..., None]
) -> Iterator[Bunch]:
    """One bunch, unless it is a run that a mask hides. That goes to `hidden`."""
    found = [locate(first + index) for index in range(size)]
    bunch = Bunch(job, first, length, [run for run, _ in found], [s for _, s in found])
    may_hide = size == 1 and bunch.runs[0].may_be_hidden
    for is_hidden in either(bunch.runs[0].skipped) if may_hide else [False]:
        if is_hidden:
            hidden(bunch)
        else:
            yield bunch


def bunches(
    job: Job,
    numbers: tuple[Any, Value],
    length: Value,
    bunched: Value | None,
    locate: Locate,
    hidden: Callable[[Bunch], None],
    size: int = 0,
) -> Iterator[Bunch]:
    """A range of runs, in bunches if `bunched`, or alone. Those a mask hides go to `hidden`."""
    for first, count in bunch_numbers(job, numbers, bunched, locate, size):
        yield from visible(job, first, count, length, locate, hidden)
