"""Numbers that record what is done with them, so that planning code is traced as it stands.

A `Size` has the value of one example. Arithmetic gives another `Size`. A comparison gives a plain
bool and leaves a *guard* in the `Trace`: the result holds for all sizes that pass the same guards.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from enum import IntEnum, auto
from typing import Any, NoReturn

MOST_REGISTERS = 4096
# An instruction is a word of a `Code`, two operands, and for a guard its outcome and a jump.
FIRST, SECOND, OUTCOME, JUMP = 8, 24, 40, 41


class Code(IntEnum):
    """Those before `LESS` fill the next register."""

    INPUT = 0
    CONSTANT = auto()  # the next word has it
    ADD = auto()
    SUBTRACT = auto()
    MULTIPLY = auto()
    DIVIDE = auto()
    FLOOR_DIVIDE = auto()
    SMALLER = auto()
    LARGER = auto()
    OR = auto()
    SHIFT = auto()
    BIT_LENGTH = auto()
    GCD = auto()
    COPRIME = auto()
    LESS = auto()
    EQUAL = auto()
    END = auto()  # the next word has the address of the result


class UntraceableError(Exception):
    """The code needs a size as a plain number."""


class Trace:
    """`steps` has what the guards and the results need, each once, as (instruction, constant)."""

    def __init__(self, numbers: Sequence[int]) -> None:
        self.steps: list[tuple[int, float | None]] = []
        self.inputs = [Size(self, value, Code.INPUT, n, 0) for n, value in enumerate(numbers)]
        self.known: dict[tuple[Any, ...], Any] = {}
        self._registers: dict[Any, int] = {}

    def register(self, number: Any) -> int:
        """Which holds this size or constant."""
        if (found := self._registers.get(number)) is None:
            if type(number) is not Size:
                self.steps.append((Code.CONSTANT, float(number)))
            elif number.code is Code.INPUT:
                self.steps.append((number.first << FIRST, None))
            else:
                self.add(number.code, number.first, number.second)
            found = self._registers[number] = len(self._registers)
            if found == MOST_REGISTERS:
                raise UntraceableError
        return found

    def add(self, code: Code, first: Any, second: Any, outcome: bool = False) -> None:
        operands = self.register(first) << FIRST | self.register(second) << SECOND
        self.steps.append((code | operands | outcome << OUTCOME, None))


def _apply(code: Code, function: Callable[..., Any], first: Any, second: Any) -> Any:
    if type(first) is Size:
        trace, a = first.trace, first.value
        b = second.value if type(second) is Size else second
    elif type(second) is Size:
        trace, a, b = second.trace, first, second.value
    else:
        return function(first, second)
    # Sizes hash by identity, so that each expression is made once.
    key = code, id(first) if a is not first else (a,), id(second) if b is not second else (b,)
    if (found := trace.known.get(key)) is None:
        found = function(a, b)
        if code < Code.LESS:
            found = Size(trace, found, code, first, second)
        elif first is not second:
            trace.add(code, first, second, found)
        trace.known[key] = found
    return found


def _floor_divide(first: Any, second: Any) -> int:
    return int(first // second)


class Size:
    __slots__ = ("code", "first", "second", "trace", "value")

    def __init__(self, trace: Trace, value: Any, code: Code, first: Any, second: Any) -> None:
        self.trace, self.value, self.code = trace, value, code
        self.first, self.second = first, second

    def __add__(self, other: Any) -> Any:
        return self if _is(other, 0) else _apply(Code.ADD, operator.add, self, other)

    def __mul__(self, other: Any) -> Any:
        if _is(other, 0) or _is(other, 1):
            return self if other else 0
        return _apply(Code.MULTIPLY, operator.mul, self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __sub__(self, other: Any) -> Any:
        return _apply(Code.SUBTRACT, operator.sub, self, other)

    def __rsub__(self, other: Any) -> Any:
        return _apply(Code.SUBTRACT, operator.sub, other, self)

    def __truediv__(self, other: Any) -> Any:
        return _apply(Code.DIVIDE, operator.truediv, self, other)

    def __rtruediv__(self, other: Any) -> Any:
        return _apply(Code.DIVIDE, operator.truediv, other, self)

    def __floordiv__(self, other: Any) -> Any:
        if other is self or _is(other, 1):
            return 1 if other is self else self
        return _apply(Code.FLOOR_DIVIDE, _floor_divide, self, other)

    def __rfloordiv__(self, other: Any) -> Any:
        return _apply(Code.FLOOR_DIVIDE, _floor_divide, other, self)

    def __floor__(self) -> Any:
        return _apply(Code.FLOOR_DIVIDE, _floor_divide, self, 1)

    def __mod__(self, other: Any) -> Any:
        return self - self // other * other

    def __rmod__(self, other: Any) -> Any:
        return other - other // self * self

    def __neg__(self) -> Any:
        return 0 - self

    def __abs__(self) -> Any:
        return larger(self, -self)

    def __or__(self, other: Any) -> Any:
        return _apply(Code.OR, operator.or_, self, other)

    def __rlshift__(self, other: Any) -> Any:
        return _apply(Code.SHIFT, operator.lshift, other, self)

    def bit_length(self) -> Any:
        return _apply(Code.BIT_LENGTH, lambda number, _: number.bit_length(), self, self)

    def __lt__(self, other: Any) -> bool:
        return _apply(Code.LESS, operator.lt, self, other)

    def __gt__(self, other: Any) -> bool:
        return _apply(Code.LESS, operator.lt, other, self)

    def __le__(self, other: Any) -> bool:
        return not self > other

    def __ge__(self, other: Any) -> bool:
        return not self < other

    def __eq__(self, other: Any) -> bool:
        return isinstance(other, Size | int | float) and _apply(
            Code.EQUAL, operator.eq, self, other
        )

    def __bool__(self) -> bool:
        return self != 0

    __hash__ = object.__hash__  # so no cache takes it for a plain number, or for another trace's

    def __index__(self) -> NoReturn:
        raise UntraceableError


def _is(number: Any, whole: int) -> bool:
    return isinstance(number, int) and number == whole


# These leave no guard, and each guard can double the number of traces.


def smaller(first: Any, second: Any) -> Any:
    return _apply(Code.SMALLER, min, first, second)


def larger(first: Any, second: Any) -> Any:
    return _apply(Code.LARGER, max, first, second)


def gcd(first: Any, second: Any) -> Any:
    return _apply(Code.GCD, math.gcd, first, second)


def largest_coprime(most: Any, other: Any) -> Any:
    """The largest number from 1 to `most` that shares no factor with `other`."""
    return _apply(Code.COPRIME, _largest_coprime, most, other)


def _largest_coprime(most: int, other: int) -> int:
    return next(n for n in range(most, 0, -1) if math.gcd(n, other) == 1)
