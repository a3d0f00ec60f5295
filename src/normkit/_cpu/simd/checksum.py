"""A 32-bit checksum that takes five instructions for a vector, so that kernels can afford it.

Each 32-bit word is salted with its place, and the terms of all words are summed by XOR. So any
pieces in any order give the same sum, on any machine, and a value that moves changes it. A term is
a cubic in the word's halves. With squares, or with an ordinary sum, changes would be polynomials of
low degree in their places, and those to masks, one-hot rows or signs would often cancel.
"""

from __future__ import annotations

from functools import reduce
from operator import xor

from llvmlite import ir

from normkit._cpu.simd.machine import FEATURES, LANES
from normkit._cpu.simd.vector import (
    F64,
    I16,
    I32,
    Cell,
    Lanes,
    Value,
    builder,
    call,
    constant,
    lane_numbers,
    shuffle,
    splat,
    type_name,
    where,
)

_GOLDEN = 0x61C88647  # its multiples keep far apart
_FIRST_SALT = 0x2545F491  # arbitrary


class Checksum:
    def __init__(self) -> None:
        self._lanes = Cell(splat(constant(0, I32)))
        self.is_empty = True  # no code adds to it

    def add(self, terms: list[Value]) -> None:
        self._lanes.value ^= reduce(xor, terms)
        self.is_empty = False

    def take(self) -> Value:
        """The sum so far. It then starts anew."""
        lanes, self._lanes.value = self._lanes.value.ir, splat(constant(0, I32))
        return Value(call(f"llvm.vector.reduce.xor.{type_name(lanes.type)}", I32, lanes))


class Salts:
    """Goes through an array's elements in order, from number `first`."""

    def __init__(self, first: Value, kind: ir.Type) -> None:
        self._words = 1 + (kind == F64)
        lanes = lane_numbers() * _GOLDEN + _FIRST_SALT
        self._next = Cell((first * self._words).to(I32) * _GOLDEN + lanes)

    def terms(self, elements: Value, at: Lanes) -> list[Value]:
        """For the next elements. Halves count as float32, which kernels have at hand."""
        words = _as_lanes(elements, I32, at.width * self._words)
        count = constant(at.width if at.limit is None else at.limit).to(I32) * self._words
        salts, terms = self._next.value, []
        for first in range(0, words.width, LANES):
            own = shuffle(words, words, range(first, first + LANES))
            salted = own + (salts + constant(first, I32) * _GOLDEN)
            term = _dot(_dot(salted, salted), salted)
            terms.append(where(at.limit is None or lane_numbers() + first < count, term, 0))
        self._next.value = salts + count * _GOLDEN
        return terms


def _dot(left: Value, right: Value) -> Value:
    """For each word, the product of the lower halves plus that of the upper ones."""
    halves = [_as_lanes(words, I16, 2 * LANES).ir for words in (left, right)]
    if "avx2" in FEATURES:  # LLVM does not always find this instruction by itself
        name = "llvm.x86.avx512.pmaddw.d.512" if LANES == 16 else "llvm.x86.avx2.pmadd.wd"
        return Value(call(name, left.ir.type, *halves))
    a, b = (Value(builder().sext(each, ir.VectorType(I32, 2 * LANES))) for each in halves)
    products = a * b
    lower, upper = (shuffle(products, products, range(side, 2 * LANES, 2)) for side in range(2))
    return lower + upper


def _as_lanes(vector: Value, kind: ir.Type, width: int) -> Value:
    return Value(builder().bitcast(vector.ir, ir.VectorType(kind, width)))
