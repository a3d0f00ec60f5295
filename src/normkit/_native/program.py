"""A sequence of calls that is worked out once, and then runs without the interpreter."""

from __future__ import annotations

from array import array
from collections.abc import Callable
from functools import cache
from typing import Any, TypeAlias

from normkit._cpu.simd.vector import Cell, constant, either, loop, repeat, where
from normkit._native.library import builtin
from normkit._native.objects import (
    HEADER,
    OBJECT,
    Objects,
    PythonObject,
    api,
    known,
    read,
    stack,
    write,
)

# It takes a tuple of arrays, and one more value, such as a seed.
Compiled: TypeAlias = Callable[[tuple[Any, ...], Any], Any]
_MOST_VALUES = 64


class _Value(int):
    """Stands for an argument or a call's result. They are numbered in order."""


class Program:
    """Code that uses this runs once, so its `if`s choose the calls and cost nothing later.

    `arrays` and `extra` stand for the arguments, and what `call` returns for its result. They can
    be passed to later calls, also inside plain or named tuples. Any other argument is a constant.
    A caller may leave out the last arrays, which then count as None.
    """

    def __init__(self, arrays: int) -> None:
        self.extra, *self.arrays = map(_Value, range(1 + arrays))
        self._values = 1 + arrays
        self._constants: list[Any] = []
        self._steps = array("q")  # for each call: the number of arguments, the function, and those

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        operands = [self._operand(operand) for operand in (function, *arguments)]
        self._steps.extend([len(arguments), *operands])
        self._values += 1
        return _Value(self._values - 1)

    def instance(self, kind: Any, **fields: Any) -> Any:
        """Of a named tuple, or of a class with slots and no base. No `__init__` is called."""
        names = kind._fields if issubclass(kind, tuple) else sorted(kind.__slots__)  # as in memory
        return self.call(_maker(kind), *(fields[name] for name in names))

    def returning(self, result: Any) -> Compiled:
        operand = self._operand(result)
        assert self._values <= _MOST_VALUES
        steps, arrays = self._steps.tobytes(), len(self.arrays)
        return _execute(steps=steps, arrays=arrays, result=operand, constants=self._constants)

    def _operand(self, value: Any) -> int:
        """A value's number, or a constant's address."""
        if type(value) is tuple or (isinstance(value, tuple) and hasattr(value, "_fields")):
            return self.call(_maker(type(value)), *value)
        if type(value) is _Value:
            return value
        self._constants.append(value)
        return id(value)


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
    for cached_hash in range(HEADER + 1, tuple.__basicsize__ // 8):  # from Python 3.14 on
        write(address.value, cached_hash, -1)
    return _filled(PythonObject(address.value), tuple.__basicsize__, arguments)


@builtin(kind=object)
def _make_object(self: Any, arguments: Objects) -> PythonObject:
    made = api("PyType_GenericAlloc", OBJECT, self.kind, 0).or_raise()
    return _filled(made, object.__basicsize__, arguments)


def _filled(made: PythonObject, start: int, fields: Objects) -> PythonObject:
    for index in loop(0, fields.length):
        write(made.address + start, index, fields[index].owned().address)
    return made


@cache
def _maker(kind: type) -> Any:
    return (_make_tuple if issubclass(kind, tuple) else _make_object)(kind=kind)
