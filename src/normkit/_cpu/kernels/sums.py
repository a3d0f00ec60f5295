"""Sums whose error does not grow with their length.

No more than CHAIN terms are added in a row in the compute type. Those sums go into float64
totals, which are compensated where the compute type is float64 itself.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from llvmlite import ir

from normkit._core.backend import FLOAT64
from normkit._cpu.schedule.settings import CHAIN
from normkit._cpu.simd.machine import LANES
from normkit._cpu.simd.memory import Pointer
from normkit._cpu.simd.vector import (
    F64,
    Cell,
    Lanes,
    Value,
    constant,
    either,
    fma,
    lane_sums,
    loop,
    minimum,
    short_vectors,
    shuffle,
    splat,
    when,
    where,
    wide_vectors,
)

_LINKS = 4  # chains that are added up before a sum leaves the vector registers
# A term is a value, or two to be multiplied without rounding.
Term: TypeAlias = Value | tuple[Value, Value]


def plus(total: Value, term: Term) -> Value:
    return fma(*term, total) if isinstance(term, tuple) else total + term


def _one_vector(term: Any, first: int) -> Any:
    if isinstance(term, tuple):
        return tuple(_one_vector(factor, first) for factor in term)
    return shuffle(term, term, range(first, first + LANES)) if term.width > LANES else term


class Totals(NamedTuple):
    """An array of running totals."""

    sums: Pointer
    errors: Pointer | None

    @classmethod
    def at(cls, sums: Pointer, length: Any, kind: ir.Type) -> Totals:
        return cls(sums, sums + length if kind == F64 else None)

    @classmethod
    def local(cls, length: int, kind: ir.Type) -> Totals:
        return cls.at(Pointer.local(2 * length, FLOAT64), length, kind)

    def shifted(self, offset: Any) -> Totals:
        return Totals(self.sums + offset, self.errors and self.errors + offset)

    def get(self, at: Any) -> Value:
        return self.sums[at] if self.errors is None else self.sums[at] - self.errors[at]

    def set(self, at: Any, value: Any) -> None:
        self.sums[at] = value
        if self.errors is not None:
            self.errors[at] = 0

    def add(self, at: Any, value: Value, fresh: Value | None = None) -> None:
        """If `fresh`, the total starts anew, which saves a pass to clear it."""
        used = None if fresh is None else ~fresh
        before, value = where(used, self.sums[at], 0), value.to(F64)
        if self.errors is None:
            self.sums[at] = before + value
        else:
            value = value - where(used, self.errors[at], 0)
            self.sums[at] = after = before + value
            self.errors[at] = (after - before) - value


class Chains:
    """Several vector sums of at most CHAIN terms each."""

    def __init__(self, count: int, kind: ir.Type) -> None:
        self._cells = [Cell(splat(constant(0, kind))) for _ in range(count)]

    def add(self, terms: Sequence[Term]) -> None:
        for cell, term in zip(self._cells, terms, strict=True):
            cell.value = plus(cell.value, term)

    @property
    def values(self) -> list[Value]:
        return [cell.value for cell in self._cells]


def sum_runs(
    length: Value,
    shape: tuple[int, int],
    kind: ir.Type,
    terms: Callable[[Lanes], Sequence[Term]],
    width: int = LANES,
) -> list[Value]:
    """Sums along a few runs side by side. `shape` is the number of runs, and of sums for each.

    `terms` lists one run's terms after the other's, and gives 0 in inactive lanes. The result has
    a float64 vector for each sum, with a lane for each run. The `width` changes no bits.
    """
    runs, fields = shape
    totals = [Totals.local(runs, kind) for _ in range(fields)]
    each = Lanes(constant(0), width=runs)
    link, block = CHAIN * LANES, _LINKS * CHAIN * LANES

    def chain(start: Any, size: Value) -> list[Value]:
        chains = Chains(runs * fields, kind)
        for at in wide_vectors(size, width):
            wide = terms(at.shifted(start))
            for first in range(0, at.width, LANES):
                chains.add([_one_vector(term, first) for term in wide])
        return chains.values

    # A short run gives the same bits either way, but spends half its time on the outer loops.
    for short in either(length <= link) if runs > 1 else [False]:
        if short:
            sums = chain(0, length)
            for field, total in enumerate(totals):
                total.set(each, lane_sums(sums[field::fields]))
            continue
        for total in totals:
            total.set(each, 0)
        for first in loop(0, length, block):
            links = Chains(runs * fields, kind)
            for start in loop(first, minimum(first + block, length), link):
                links.add(chain(start, minimum(length - start, link)))
            for field, total in enumerate(totals):
                total.add(each, lane_sums(links.values[field::fields]))
    return [total.get(each) for total in totals]


def sum_vectors(
    count: Value,
    fields: int,
    kind: ir.Type,
    terms: Callable[[Value], Sequence[Term]],
    chain: int = CHAIN,
) -> list[Value]:
    """Sums of `count` vectors each, lane by lane, with `chain` terms in a row at most."""
    totals, own = [Totals.local(LANES, kind) for _ in range(fields)], Lanes(constant(0))
    results = [Cell(splat(constant(0, kind))) for _ in range(fields)]
    for start in loop(0, count, chain):
        chains = Chains(fields, kind)
        for number in loop(start, minimum(start + chain, count)):
            chains.add(terms(number))
        for result, value in zip(results, chains.values, strict=True):
            result.value = value
        with when(count > chain):
            for total, result in zip(totals, results, strict=True):
                total.add(own, result.value, fresh=start == 0)
                result.value = total.get(own).to(kind)
    return [result.value for result in results]


def sum_slices(totals: Totals, at: Lanes, count: Any, pitch: Any, kind: ir.Type) -> Value:
    """The sum of `count` totals, `pitch` apart."""
    return sum_in_order(count, lambda number: totals.shifted(number * pitch).get(at), kind)


def sum_in_order(count: Any, term: Callable[[Value], Value], kind: ir.Type) -> Value:
    """Of at least one float64 vector."""
    merged, own = Totals.local(LANES, kind), Lanes(constant(0))
    merged.set(own, term(constant(0)))
    for number in loop(1, count):
        merged.add(own, term(number))
    return merged.get(own)


def sum_neighbours(values: Pointer, count: Value, kind: ir.Type) -> Value:
    """The sum of consecutive float64 values, as a vector of one."""
    total, own = Totals.local(LANES, kind), Lanes(constant(0))
    total.set(own, 0)
    for at in short_vectors(count):
        total.add(own, values[at])
    return lane_sums([total.get(own)])
