"""Finds the program for a call, by the values of its options and the forms of its arrays."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import cache
from typing import Any

from normkit._cpu.simd.vector import (
    I8,
    I32,
    I64,
    VOID,
    Cell,
    Value,
    builder,
    constant,
    loop,
    repeat,
    when,
)
from normkit._cpu.simd.words import read, stack
from normkit._native import shortcut
from normkit._native.library import builtin
from normkit._native.objects import (
    NUMPY_NUMBERS,
    OBJECT,
    Objects,
    PythonObject,
    api,
    known,
    leave,
)
from normkit._native.program import Compiled
from normkit._native.views import View, plain_form

MOST_CACHED = 1024  # a plan and its kernels' settings take about 10 KB
_MOST_OPTIONS = 96  # with the items of tuples
_MOST_ARRAYS = 63
_MOST_BYTES = 4096
_CONSTANTS = None, False, True
_KINDS = *_CONSTANTS, int, str, float, *NUMPY_NUMBERS, tuple


def remember(cache: dict[Any, Any], key: Hashable | None, value: Any) -> None:
    """A key of None stands for what has none."""
    if key is not None:
        if len(cache) >= MOST_CACHED:
            cache.clear()
        cache[key] = value


class Memo:
    """`call(*options, arrays, extra)` runs `program(arrays, extra)` if it was taught one.

    Or else it passes all its arguments to `otherwise`, which may `teach` it. Without the shortcut
    it learns nothing.
    """

    def __init__(self, otherwise: Callable[..., Any]) -> None:
        self.programs: dict[bytes, Compiled] = {}
        self.call = self._otherwise = otherwise  # nothing is compiled until there is use for it

    def teach(self, program: Compiled, *arguments: Any) -> None:
        if not shortcut.is_on():
            return
        key = key_function()
        remember(self.programs, key(*arguments), program)
        if self.call is self._otherwise:
            self.call = _recall(key=key, programs=self.programs, otherwise=self._otherwise)


@cache
def key_function() -> Callable[..., Hashable | None]:
    """It takes a memo's arguments, and gives a key that is equal only if these are alike.

    Options must have equal types and values, since `2.0 == 2` but only one is an axis. Arrays must
    have equal forms. Of `extra` it counts only whether it is None. The result is None unless the
    options are plain numbers, strings or tuples, and each array is None or has a `View`.
    """
    return _key() if shortcut.is_on() else _plain_key


def _plain_key(*arguments: Any) -> Hashable | None:
    """For arrays alone, which is enough to find a plan again."""
    *options, arrays, extra = arguments
    forms = tuple(() if array is None else plain_form(array) for array in arrays)
    return None if options or None in forms else (forms, extra is None)


@builtin(key=object, programs=object, otherwise=object)
def _recall(self: Any, arguments: Objects) -> PythonObject:
    key = self.key.apply(arguments).or_raise()
    program = api("PyObject_GetItem", OBJECT, self.programs, key)
    key.release()
    with when(program.address == 0):
        api("PyErr_Clear", VOID)
        leave(self.otherwise.apply(arguments))
    result = program.apply(arguments.last(2))
    program.release()
    return result


@builtin()
def _key(self: Any, arguments: Objects) -> PythonObject:
    key, last = _Key(), arguments.last(2)
    key.add_options(Objects(arguments.start, arguments.length - 2))
    key.add_arrays(last[0].items)
    key.put(last[1].is_(None).to(I8))
    return api("PyBytes_FromStringAndSize", OBJECT, key.start, key.end.value - key.start)


class _Key:
    """Each item is a byte for its kind, and then what tells it from others of that kind."""

    def __init__(self) -> None:
        self.start = stack((_MOST_BYTES + _MOST_ARRAYS + 1) // 8)  # and a byte for each None
        self.end = Cell(self.start)

    def put(self, value: Value) -> None:
        place = builder().inttoptr(self.end.value.ir, value.kind.as_pointer())
        builder().store(value.ir, place, align=1)
        self.end.value += value.kind.width // 8

    def add_options(self, options: Objects) -> None:
        """The items of tuples follow all that was waiting before them."""
        queue, length, done = Objects(stack(_MOST_OPTIONS), constant(0)), Cell(0), Cell(0)

        def enqueue(items: Objects) -> None:
            self._give_up_if(length.value + items.length > _MOST_OPTIONS)
            for index in loop(0, items.length):
                queue[length.value + index] = items[index]
            length.value += items.length

        enqueue(options)
        for _ in repeat(lambda: done.value < length.value):
            option, before = queue[done.value], self.end.value
            for number, kind in enumerate(_KINDS):
                with when(option.is_(kind) if kind in _CONSTANTS else option.is_exactly(kind)):
                    self.put(constant(number, I8))
                    if kind is tuple:
                        enqueue(option.items)
                    if kind not in _CONSTANTS:
                        self.put(self._value(option, kind))
            self._give_up_if(self.end.value == before)
            done.value += 1

    def _value(self, option: PythonObject, kind: Any) -> Value:
        if kind is tuple:
            return option.length.to(I8)
        if kind is str:  # one of normkit's few names
            return api("PyObject_Hash", I64, option)
        if kind is not int:
            return option.to_float().view(I64)
        overflow = stack(1)
        value = api("PyLong_AsLongLongAndOverflow", I64, option, overflow)
        self._give_up_if((read(overflow, 0).to(I32) != 0) | (value < -(2**31)) | (value >= 2**31))
        return value.to(I32)

    def add_arrays(self, arrays: Objects) -> None:
        self._give_up_if(arrays.length > _MOST_ARRAYS)
        for index in loop(0, arrays.length):
            self._add_array(arrays[index])

    def _add_array(self, array: PythonObject) -> None:
        self.put(array.is_(None).to(I8))
        with when(~array.is_(None)):
            view = View(array, exact=True)
            too_long = self.end.value + 16 * (view.rank + 1) > self.start + _MOST_BYTES
            self._give_up_if(~view.found | too_long)
            self.put(view.rank.to(I8))
            self.put(view.traits)
            for axis in loop(0, view.rank):
                self.put(read(view.shape, axis))
                self.put(read(view.strides, axis))

    @staticmethod
    def _give_up_if(condition: Value) -> None:
        with when(condition):
            leave(known(None).owned())
