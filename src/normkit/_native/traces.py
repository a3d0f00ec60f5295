"""Replays traces of planning code on other sizes, in compiled code. Only with the shortcut.

*Numbers* are bytes of int64. *Registers* are bytes of float64, in which whole numbers are exact
up to 2**53.
"""

from __future__ import annotations

import struct
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

from normkit._cpu.simd.vector import (
    F64,
    I8,
    I32,
    I64,
    Cell,
    Value,
    builder,
    call,
    constant,
    loop,
    minimum,
    repeat,
    when,
    where,
)
from normkit._cpu.simd.words import read, stack, write
from normkit._native.library import builtin
from normkit._native.objects import OBJECT, Objects, PythonObject, api, integer, known, leave
from normkit._native.sizes import (
    FIRST,
    JUMP,
    MOST_REGISTERS,
    OUTCOME,
    SECOND,
    Code,
    Size,
    Trace,
    UntraceableError,
)
from normkit._native.views import View

_MOST_TRACES = 1024  # of one function; each takes a few KB
_MOST_NUMBERS = 512
_CODE, _OPERAND, _WITHOUT_OUTCOME = (1 << FIRST) - 1, (1 << SECOND - FIRST) - 1, (1 << OUTCOME) - 1


class Traces:
    """Those of one function, as a tree that forks where their guards came out differently.

    `find(numbers)` gives the function's result for such numbers, and the registers that hold its
    sizes. It gives None if no trace has passed the same guards.
    """

    def __init__(self) -> None:
        self._words = array("q")
        self._results: list[Any] = []  # the words have their addresses
        self.find: Callable[[bytes], Any] = lambda numbers: None
        self._latest = [self.find]

    def runner(self, otherwise: Callable[[Any, Any, Any], Any]) -> Callable[[Any, Any, Any], Any]:
        """Where the results are programs: a function of the numbers, the arrays and `extra`.

        A program gets (registers, numbers, extra) as its `extra`. If there is none, or the numbers
        are None, `otherwise` gets the arguments.
        """
        return _run_traced(latest=self._latest, otherwise=otherwise)

    def learn(self, numbers: bytes, function: Callable[[Trace], Any]) -> tuple[Any, bytes]:
        """Gives what `find` now does. The result is None if it is untraceable, or one too many.

        Of threads that race, one's trace is kept.
        """
        if len(self._results) >= _MOST_TRACES:
            return None, b""
        trace, result = Trace(array("q", numbers)), None
        with suppress(UntraceableError):
            result = function(trace)
        self._results.append(result)
        self._words = words = _grafted(self._words, trace.steps, id(result))
        self.find = self._latest[0] = find = _replay(words=words.tobytes(), results=self._results)
        trace.known.clear()  # its sizes refer to it
        trace.inputs.clear()
        return find(numbers) or (None, b"")


def _grafted(tree: array[int], steps: list[tuple[int, float | None]], result: int) -> array[int]:
    path = array("q")
    for instruction, number in steps:
        path.append(instruction)
        if number is not None:
            path.frombytes(struct.pack("d", number))
    path.extend((Code.END, result))
    at = done = 0
    while tree and (tree[at] ^ path[done]) & _WITHOUT_OUTCOME == 0:
        code, jump = tree[at] & _CODE, tree[at] >> JUMP
        if code == Code.END:  # another thread was quicker
            return tree
        if code == Code.CONSTANT and tree[at + 1] != path[done + 1]:
            break
        forks, length = (tree[at] ^ path[done]) >> OUTCOME & 1, 1 + (code == Code.CONSTANT)
        if forks and not jump:
            grown = tree + path[done + 1 :]
            grown[at] |= len(tree) << JUMP
            return grown
        at, done = jump if forks else at + length, done + length
    return path  # the first trace, or the function has changed its ways


def picker(trace: Trace, values: Sequence[Any]) -> Callable[[bytes], tuple[int, ...]]:
    """A function of the registers, which gives these sizes and whole numbers as a tuple."""
    return _pick(places=array("q", map(trace.register, values)).tobytes())


def patcher(trace: Trace, words: bytes, sizes: dict[int, tuple[Size, bool]]) -> Any:
    """A function of the registers, which gives the words with these sizes in their places.

    Each size comes with whether its word is a float.
    """
    patches = array("q")
    for place, (size, is_float) in sizes.items():
        patches.extend((place, trace.register(size), is_float))
    return _patch(words=words, patches=patches.tobytes())


@cache
def number_reader() -> Callable[[tuple[Any, ...]], bytes | None]:
    """It gives the shape and then the strides of each array, or None if they are too many.

    Each array must be None or have a `View`.
    """
    return _read_numbers()


@builtin()
def _read_numbers(self: Any, arguments: Objects) -> PythonObject:
    arrays, numbers, count = arguments[0].items, stack(_MOST_NUMBERS), Cell(0)
    for index in loop(0, arrays.length):
        view = View(arrays[index])
        with when(count.value + 2 * view.rank > _MOST_NUMBERS):
            leave(known(None).owned())
        for axis in loop(0, view.rank):
            write(numbers, count.value + axis, read(view.shape, axis))
            write(numbers, count.value + view.rank + axis, read(view.strides, axis))
        count.value += 2 * view.rank
    return api("PyBytes_FromStringAndSize", OBJECT, numbers, count.value * 8)


def _register(registers: Value, place: Value) -> Value:
    return read(registers, place).view(F64)


@builtin(places=object)
def _pick(self: Any, arguments: Objects) -> PythonObject:
    count = self.places.length >> 3
    made = api("PyTuple_New", OBJECT, count).or_raise()
    for index in loop(0, count):
        value = _register(arguments[0].contents, read(self.places.contents, index))
        api("PyTuple_SetItem", I32, made, index, integer(value.to(I64)).or_raise(made))
    return made


@builtin(words=object, patches=object)
def _patch(self: Any, arguments: Objects) -> PythonObject:
    made = api("PyBytes_FromStringAndSize", OBJECT, self.words.contents, self.words.length)
    made.or_raise()
    for at in loop(0, self.patches.length >> 3, 3):
        place, register, is_float = (read(self.patches.contents, at + n) for n in range(3))
        value = _register(arguments[0].contents, register)
        write(made.contents, place, where(is_float != 0, value.view(I64), value.to(I64)))
    return made


@builtin(words=object, results=object)
def _replay(self: Any, arguments: Objects) -> PythonObject:
    words, numbers = self.words.contents, arguments[0].contents
    registers, filled, at = stack(MOST_REGISTERS + 1), Cell(0), Cell(0)
    for _ in repeat(lambda: read(words, at.value) != Code.END):
        word = read(words, at.value)
        at.value += 1
        for code in _cases((word & _CODE).to(I8)):
            if code is Code.INPUT:
                value = read(numbers, word >> FIRST).to(F64)
            elif code is Code.CONSTANT:
                value = read(words, at.value).view(F64)
                at.value += 1
            else:
                a, b = (_register(registers, word >> each & _OPERAND) for each in (FIRST, SECOND))
                value = _OPERATIONS[code](a, b)
            if code < Code.LESS:
                write(registers, filled.value, value.view(I64))
                filled.value += 1
                continue
            with when(value.to(I64) != word >> OUTCOME & 1):
                at.value = word >> JUMP
                with when(at.value == 0):
                    leave(known(None).owned())
    kept = api("PyBytes_FromStringAndSize", OBJECT, registers, filled.value * 8).or_raise()
    pair = api("PyTuple_New", OBJECT, 2).or_raise(kept)
    for index, item in enumerate((PythonObject(read(words, at.value + 1)).owned(), kept)):
        api("PyTuple_SetItem", I32, pair, index, item)
    return pair


@builtin(latest=object, otherwise=object)
def _run_traced(self: Any, arguments: Objects) -> PythonObject:
    numbers, arrays, extra = (arguments[index] for index in range(3))
    with when(~numbers.is_(None)):
        find = api("PySequence_GetItem", OBJECT, self.latest, 0).or_raise()
        pair = find(numbers).or_raise(find)
        find.release()
        with when(~pair.is_(None)), when(~pair.items[0].is_(None)):
            more = api("PyTuple_New", OBJECT, 3).or_raise(pair)
            for index, item in enumerate((pair.items[1], numbers, extra)):
                api("PyTuple_SetItem", I32, more, index, item.owned())
            result = pair.items[0](arrays, more)
            more.release()
            pair.release()
            leave(result)
        pair.release()
    return self.otherwise.apply(arguments)


def _cases(code: Value) -> Iterator[Code]:
    """Compiles a `for` body for each code but END, as the branches of a switch."""
    emit = builder()
    end = emit.append_basic_block("switched")
    switch = emit.switch(code.ir, end)
    for each in list(Code)[: Code.END]:
        switch.add_case(I8(int(each)), block := emit.append_basic_block("case"))
        emit.position_at_end(block)
        yield each
        emit.branch(end)
    emit.position_at_end(end)


def _gcd(first: Value, second: Value) -> Value:
    a, b = Cell(first.to(I64)), Cell(second.to(I64))
    for _ in repeat(lambda: b.value != 0):
        a.value, b.value = b.value, a.value % b.value
    return a.value.to(F64)


def _largest_coprime(most: Value, other: Value) -> Value:
    number = Cell(most)
    for _ in repeat(lambda: (number.value > 1) & (_gcd(number.value, other) != 1)):
        number.value -= 1
    return number.value


def _floor_divide(first: Value, second: Value) -> Value:
    return Value(call("llvm.floor.f64", F64, (first / second).ir))


def _bit_length(number: Value, _: Value) -> Value:
    return where(number == 0, constant(0), (abs(number).view(I64) >> 52) - 1022).to(F64)


_OPERATIONS: dict[Code, Callable[[Value, Value], Value]] = {
    Code.ADD: lambda a, b: a + b,
    Code.SUBTRACT: lambda a, b: a - b,
    Code.MULTIPLY: lambda a, b: a * b,
    Code.DIVIDE: lambda a, b: a / b,
    Code.FLOOR_DIVIDE: _floor_divide,
    Code.SMALLER: minimum,
    Code.LARGER: lambda a, b: where(a > b, a, b),
    Code.OR: lambda a, b: (a.to(I64) | b.to(I64)).to(F64),
    Code.SHIFT: lambda a, b: (a.to(I64) << b.to(I64)).to(F64),
    Code.BIT_LENGTH: _bit_length,
    Code.GCD: _gcd,
    Code.COPRIME: _largest_coprime,
    Code.LESS: lambda a, b: a < b,
    Code.EQUAL: lambda a, b: a == b,
}
