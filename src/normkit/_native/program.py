"""A sequence of calls that is worked out once, and then runs without the interpreter."""

from __future__ import annotations

from array import array
from collections.abc import Callable
from functools import cache
from typing import Any, TypeAlias

from normkit._cpu.objects import OBJECT, Objects, PythonObject, api, read, stack
from normkit._cpu.vector import I32, Cell, constant, loop, repeat, when, where
from normkit._native.library import builtin

# It takes a tuple of arrays, and one more value, such as a seed.
Compiled: TypeAlias = Callable[[tuple[Any, ...], Any], Any]
_MOST_VALUES = 64


class _Value(int):
    """Stands for an argument or a call's result. They are numbered in order."""


class Program:
    """Code that uses this runs once, so its `if`s choose the calls and cost nothing later.

    `arrays` and `extra` stand for the arguments, and what `call` returns for its result. They can
    be passed to later calls, also inside plain tuples. Any other argument is a constant.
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

    def instance(self, kind: type, **attributes: Any) -> Any:
        """An object with these attributes. Its `__init__` is not called."""
        return self.call(_maker(kind, *attributes), *attributes.values())

    def returning(self, result: Any) -> Compiled:
        operand = self._operand(result)
        assert self._values <= _MOST_VALUES
        return _execute(steps=self._steps.tobytes(), result=operand, constants=self._constants)

    def _operand(self, value: Any) -> int:
        """A value's number, or a constant's address."""
        if type(value) is tuple:
            return self.call(_packer(), *value)
        if type(value) is _Value:
            return value
        self._constants.append(value)
        return id(value)


@builtin(steps=object, result=int, constants=object)
def _execute(self: Any, arguments: Objects) -> PythonObject:
    arrays, values = arguments[0].items, Objects(stack(_MOST_VALUES), constant(_MOST_VALUES))
    values[0] = arguments[1]
    for index in loop(0, arrays.length):
        values[1 + index] = arrays[index]
    made = Cell(1 + arrays.length)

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
    for index in loop(1 + arrays.length, made.value):
        values[index].release()
    return result


@builtin()
def _pack(self: Any, arguments: Objects) -> PythonObject:
    packed = api("PyTuple_New", OBJECT, arguments.length).or_raise()
    for index in loop(0, arguments.length):
        packed.items[index] = arguments[index].owned()
    return packed


@builtin(kind=object, names=object)
def _make(self: Any, arguments: Objects) -> PythonObject:
    made = api("PyType_GenericAlloc", OBJECT, self.kind, 0).or_raise()
    for index in loop(0, arguments.length):
        name, value = self.names.items[index], arguments[index]
        with when(api("PyObject_GenericSetAttr", I32, made, name, value) != 0):
            PythonObject(constant(0)).or_raise(made)
    return made


_packer = cache(_pack)


@cache
def _maker(kind: type, *names: str) -> Any:
    return _make(kind=kind, names=names)
