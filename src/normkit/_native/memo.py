"""Finds the program for a call, by the values of its options and the forms of its arrays."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import cache
from typing import Any

from normkit._cpu.objects import (
    NUMPY_NUMBERS,
    OBJECT,
    VOID,
    Objects,
    PythonObject,
    api,
    known,
    leave,
    read,
    stack,
)
from normkit._cpu.vector import (
    I8,
    I16,
    I32,
    I64,
    Cell,
    Value,
    builder,
    constant,
    either,
    loop,
    when,
)
from normkit._cpu.views import View
from normkit._native.library import builtin
from normkit._native.program import Compiled

_MOST_CACHED = 1024  # a plan and its kernels' settings take about 10 KB
_MOST_BYTES = 8 * 16 * 66  # eight arrays of NumPy's highest rank, and options
_SPARE = 64  # for an item's fixed part, and for absent arrays after it
_DEEPEST = 2  # tuples within tuples
_CONSTANTS = None, False, True


def remember(cache: dict[Any, Any], key: Hashable | None, value: Any) -> None:
    """A key of None stands for what has none."""
    if key is not None:
        if len(cache) >= _MOST_CACHED:
            cache.clear()
        cache[key] = value


class Memo:
    """`call(*options, arrays, extra)` runs `program(arrays, extra)` if it was taught one.

    Or else it passes all its arguments to `otherwise`, which may `teach` it.
    """

    def __init__(self, otherwise: Callable[..., Any]) -> None:
        self.programs: dict[bytes, Compiled] = {}
        self.call = self._otherwise = otherwise  # nothing is compiled until there is use for it

    def teach(self, program: Compiled, *arguments: Any) -> None:
        key = key_function()
        remember(self.programs, key(*arguments), program)
        if self.call is self._otherwise:
            self.call = _recall(key=key, programs=self.programs, otherwise=self._otherwise)


@cache
def key_function() -> Callable[..., bytes | None]:
    """It takes a memo's arguments, and gives bytes that are equal only if these are alike.

    Options must have equal types and values, since `2.0 == 2` but only one is an axis. Arrays must
    have equal forms. Of `extra` it counts only whether it is None. The result is None unless the
    options are plain numbers, strings or tuples, and each array is None or has a `View`.
    """
    return _key()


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
    key.add_options(Objects(arguments.start, arguments.length - 2), _DEEPEST)
    for index in loop(0, last[0].length):
        key.add_array(last[0].items[index])
    key.put(last[1].is_(None).to(I8))
    return api("PyBytes_FromStringAndSize", OBJECT, key.start, key.end.value - key.start)


class _Key:
    """Each item is a byte for its kind, and then what tells it from others of that kind."""

    def __init__(self) -> None:
        self.start = stack((_MOST_BYTES + _SPARE) // 8)
        self.end = Cell(self.start)

    def put(self, value: Value) -> None:
        place = builder().inttoptr(self.end.value.ir, value.kind.as_pointer())
        builder().store(value.ir, place, align=1)
        self.end.value += value.kind.width // 8

    def add_options(self, options: Objects, depth: int) -> None:
        for index in loop(0, options.length):
            self._need_room(0)
            self._add_option(options[index], depth)

    def _add_option(self, option: PythonObject, depth: int) -> None:
        kinds = *_CONSTANTS, int, str, float, *NUMPY_NUMBERS, *[tuple][:depth]
        done = builder().append_basic_block("described")
        for number, kind in enumerate(kinds):
            with when(option.is_(kind) if kind in _CONSTANTS else option.is_exactly(kind)):
                self.put(constant(number, I8))
                if kind is tuple:
                    self.put(option.length.to(I32))
                    self.add_options(option.items, depth - 1)
                elif kind is int:
                    overflow = stack(1)
                    value = api("PyLong_AsLongLongAndOverflow", I64, option, overflow)
                    self._give_up_if(read(overflow, 0).to(I32) != 0)
                    self.put(value)
                elif kind is str:  # one of normkit's few names
                    self.put(api("PyObject_Hash", I64, option))
                elif kind not in _CONSTANTS:
                    self.put(option.to_float().view(I64))
                builder().branch(done)
        leave(known(None).owned())
        builder().position_at_end(done)

    def add_array(self, array: PythonObject) -> None:
        for absent in either(array.is_(None)):
            self.put(constant(absent, I8))
            if absent:
                continue
            view = View(array, exact=True)
            self._give_up_if(~view.found)
            self._need_room(16 * view.rank)
            self.put(view.rank.to(I16))
            self.put(view.traits)
            for axis in loop(0, view.rank):
                self.put(read(view.shape, axis))
                self.put(read(view.strides, axis))

    def _need_room(self, size: Any) -> None:
        """Beyond what `_SPARE` is for."""
        self._give_up_if(self.end.value + size > self.start + _MOST_BYTES)

    @staticmethod
    def _give_up_if(condition: Value) -> None:
        with when(condition):
            leave(known(None).owned())
