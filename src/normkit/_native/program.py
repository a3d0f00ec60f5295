"""A sequence of calls that is worked out once, and with the shortcut runs without Python."""

from __future__ import annotations

from array import array
from collections.abc import Callable
from functools import cache, partial
from typing import Any, TypeAlias

from normkit._cpu.simd.vector import Cell, constant, either, loop, repeat, where
from normkit._cpu.simd.words import read, stack, write
from normkit._native import layouts, shortcut
from normkit._native.library import builtin
from normkit._native.objects import OBJECT, Objects, PythonObject, api, known

# It takes a tuple of arrays, and one more value, such as a seed.
Compiled: TypeAlias = Callable[[tuple[Any, ...], Any], Any]
_MOST_VALUES = 64


class _Placeholder(int):
    """Stands for an argument or a call's result. They are numbered in order."""


_PLACEHOLDERS = tuple(map(_Placeholder, range(_MOST_VALUES)))  # all programs share them


class Program:
    """Code that uses this runs once, so its `if`s choose the calls and cost nothing later.

    `arrays` and `extra` stand for the arguments, and what `call` returns for its result. They can
    be passed to later calls, also inside plain or named tuples. Any other argument is a constant.
    A caller may leave out the last arrays, which then count as None.
    """

    def __init__(self, arrays: int) -> None:
        self.extra, *self.arrays = _PLACEHOLDERS[: 1 + arrays]
        self._steps: list[tuple[Any, ...]] = []  # each is a function and its arguments

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        given = [self._argument(each) if isinstance(each, tuple) else each for each in arguments]
        self._steps.append((function, *given))
        number = len(self.arrays) + len(self._steps)
        return _PLACEHOLDERS[number] if number < _MOST_VALUES else _Placeholder(number)

    def instance(self, kind: Any, **fields: Any) -> Any:
        """Of a named tuple, or of a class with slots and no base. No `__init__` is called."""
        return self.call(_maker(kind), *(fields[name] for name in _fields(kind)))

    def returning(self, result: Any) -> Compiled:
        result, arrays, steps = self._argument(result), len(self.arrays), tuple(self._steps)
        if not shortcut.is_on() or max([1 + arrays + len(steps), *map(len, steps)]) > _MOST_VALUES:
            return partial(_interpret, steps, arrays, result)
        # For each call: the number of arguments, the function, and those. Then the result.
        # A word is a placeholder's number, or a constant's address.
        values = [each for step in steps for each in (_PLACEHOLDERS[len(step) - 1], *step)]
        values.append(result)
        words = array("q", [each if type(each) is _Placeholder else id(each) for each in values])
        last = words.pop()
        return _execute(steps=words.tobytes(), arrays=arrays, result=last, constants=tuple(values))

    def _argument(self, value: Any) -> Any:
        if type(value) is tuple or (isinstance(value, tuple) and hasattr(value, "_fields")):
            return self.call(_maker(type(value)), *value)
        return value


def _interpret(steps: Any, count: int, result: Any, arrays: tuple[Any, ...], extra: Any) -> Any:
    values = [extra, *arrays, *[None] * (count - len(arrays))]

    def fetch(value: Any) -> Any:
        return values[value] if type(value) is _Placeholder else value

    for step in steps:
        function, *arguments = map(fetch, step)
        values.append(function(*arguments))
    return fetch(result)


@builtin(steps=object, arrays=int, result=int, constants=object)
def _execute(self: Any, arguments: Objects) -> PythonObject:
    arrays, values = arguments[0].items, Objects(stack(_MOST_VALUES), constant(_MOST_VALUES))
    values[0] = arguments[1]
    for index in loop(0, arrays.length):
        values[1 + index] = arrays[index]
    for index in loop(arrays.length, self.arrays):
        values[1 + index] = known(None)
    made = Cell(1 + self.arrays)

    def fetch(operand: Any) -> PythonObject:
        numbered = operand < _MOST_VALUES
        return PythonObject(where(numbered, values[where(numbered, operand, 0)].address, operand))

    step, end, failed = Cell(self.steps.contents), self.steps.contents + self.steps.length, Cell(0)
    for _ in repeat(lambda: (step.value < end) & (failed.value == 0)):
        given = Objects(stack(_MOST_VALUES), read(step.value, 0))
        for index in loop(0, given.length):
            given[index] = fetch(read(step.value, 2 + index))
        values[made.value] = value = fetch(read(step.value, 1)).apply(given)
        failed.value = where(value.address == 0, 1, 0)
        made.value += 1
        step.value += (2 + given.length) * 8

    result = PythonObject(where(failed.value == 0, fetch(self.result).address, 0)).owned()
    for index in loop(1 + self.arrays, made.value):
        values[index].release()
    return result


@builtin(kind=object)
def _make_tuple(self: Any, arguments: Objects) -> PythonObject:
    address = Cell(0)
    for plain in either(self.kind.is_(tuple)):
        function, *kind = ("PyTuple_New",) if plain else ("PyType_GenericAlloc", self.kind)
        address.value = api(function, OBJECT, *kind, arguments.length).or_raise().address
    if layouts.TUPLE_HASH is not None:
        write(address.value, layouts.TUPLE_HASH, -1)
    return _filled(PythonObject(address.value), layouts.TUPLE_ITEMS, arguments)


@builtin(kind=object)
def _make_object(self: Any, arguments: Objects) -> PythonObject:
    made = api("PyType_GenericAlloc", OBJECT, self.kind, 0).or_raise()
    return _filled(made, layouts.HEADER, arguments)


def _filled(made: PythonObject, start: int, fields: Objects) -> PythonObject:
    for index in loop(0, fields.length):
        write(made.address, start + index, fields[index].owned().address)
    return made


@cache
def _fields(kind: Any) -> Any:
    """In the order that they have in memory."""
    return kind._fields if issubclass(kind, tuple) else sorted(kind.__slots__)


def _make_plainly(kind: Any, *values: Any) -> Any:
    if issubclass(kind, tuple):
        return tuple.__new__(kind, values)
    made = object.__new__(kind)
    for name, value in zip(_fields(kind), values, strict=True):
        setattr(made, name, value)
    return made


@cache
def _maker(kind: Any) -> Any:
    if shortcut.is_on() and issubclass(kind, tuple):
        return _make_tuple(kind=kind)
    if shortcut.is_on() and kind.__basicsize__ == 8 * (layouts.HEADER + len(kind.__slots__)):
        return _make_object(kind=kind)
    return partial(_make_plainly, kind)
