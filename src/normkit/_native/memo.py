"""Finds the program for a call, by the values of its options and the forms of its arrays."""

from __future__ import annotations

import random
from collections.abc import Callable, Hashable
from functools import cache
from typing import Any

from normkit._cpu.simd.vector import (
    I8,
    I32,
    I64,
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

MOST_CACHED = 12288  # a plan and its kernels' settings take about 15 KB
_EVICTED = 32  # a full cache forgets one entry in this many
_chance = random.Random(0)
_VARIED = 32  # calls that differ only in their sizes, after which more are expected
_PATIENCE = 512  # calls for each new plan, which then adds about a microsecond to each
_MOST_OPTIONS = 96  # with the items of tuples
_MOST_ARRAYS = 63
_MOST_BYTES = 4096
_CONSTANTS = None, False, True
_KINDS = *_CONSTANTS, int, str, float, *NUMPY_NUMBERS, tuple


def remember(cache: dict[Any, Any], key: Hashable | None, value: Any) -> None:
    """A key of None stands for what has none.

    What goes is chosen by chance. By age, a loop over too many shapes would never find one.
    """
    if key is not None:
        if len(cache) >= MOST_CACHED:
            keys = list(cache)
            kept = min(len(keys), MOST_CACHED - MOST_CACHED // _EVICTED - 1)
            for old in _chance.sample(keys, len(keys) - kept):
                cache.pop(old, None)
        cache[key] = value


class Cache(dict[Any, Any]):
    """`cache[key]` is `make(key)`, remembered."""

    def __init__(self, make: Callable[[Any], Any]) -> None:
        self._make = make

    def __missing__(self, key: Any) -> Any:
        remember(self, key, value := self._make(key))
        return value


class Memo:
    """`call(*options, arrays, extra)` runs `program(arrays, extra)` if it was taught one.

    Or else it passes all its arguments to `otherwise`, which may `teach` it. Without the shortcut
    it learns nothing.
    """

    def __init__(self, otherwise: Callable[..., Any]) -> None:
        self.programs: dict[bytes, Compiled] = {}
        self.call = self._otherwise = otherwise  # nothing is compiled until there is use for it

    def can_learn(self, *arguments: Any) -> bool:
        return shortcut.is_on() and key_function()(*arguments) is not None

    def teach(self, program: Compiled, *arguments: Any) -> None:
        if not shortcut.is_on():
            return
        key = key_function()
        remember(self.programs, key(*arguments), program)
        if self.call is self._otherwise:
            self.call = _recall(key=key, programs=self.programs, otherwise=self._otherwise)


class SizesMemo(Memo):
    """It can also be taught a program for arrays of any sizes. The first array is x.

    Such a program is a little slower. So a few of its calls still go to `otherwise`, which sooner
    or later teaches each frequent shape a program of its own.
    """

    def __init__(self, otherwise: Callable[..., Any]) -> None:
        super().__init__(otherwise)
        self._misses: dict[Hashable, int] = {}
        self._recalls_any = False

    def sizes_vary(self, *arguments: Any) -> bool:
        """Whether a program for any sizes would have served many calls like this one."""
        if not shortcut.is_on() or (key := sizeless_key()(*arguments)) is None:
            return False
        if key in self.programs:
            return False
        remember(self._misses, key, misses := self._misses.get(key, 0) + 1)
        return misses >= _VARIED

    def teach_any_sizes(self, program: Compiled, *arguments: Any) -> None:
        key = sizeless_key()
        remember(self.programs, key(*arguments), program)
        if not self._recalls_any:
            self._recalls_any = True
            general = _recall_any(
                key=key, programs=self.programs, otherwise=self._otherwise, waited=0
            )
            self.call = _recall(key=key_function(), programs=self.programs, otherwise=general)


@cache
def sizeless_key() -> Callable[..., Hashable | None]:
    """As `key_function`, but without shapes and strides. No array may be empty."""
    return _sizeless_key()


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
    return _run(_find(self, arguments), arguments)


@builtin(key=object, programs=object, otherwise=object, waited=int)
def _recall_any(self: Any, arguments: Objects) -> PythonObject:
    program = _find(self, arguments)
    # A large call has more to gain from a program of its own, and its planning counts less.
    view = View(arguments.last(2)[0].items[0])
    self.waited += 1 + (view.size(view.rank) >> 16)
    with when(self.waited >= _PATIENCE):
        self.waited = 0
        program.release()
        leave(self.otherwise.apply(arguments))
    return _run(program, arguments)


def _find(self: Any, arguments: Objects) -> PythonObject:
    key = self.key.apply(arguments).or_raise()
    program = api("PyDict_GetItem", OBJECT, self.programs, key).owned()  # a miss raises nothing
    key.release()
    with when(program.address == 0):
        leave(self.otherwise.apply(arguments))
    return program


def _run(program: PythonObject, arguments: Objects) -> PythonObject:
    result = program.apply(arguments.last(2))
    program.release()
    return result


@builtin()
def _key(self: Any, arguments: Objects) -> PythonObject:
    return _Key().of(arguments)


@builtin()
def _sizeless_key(self: Any, arguments: Objects) -> PythonObject:
    return _SizelessKey().of(arguments)


class _Key:
    """Each item is a byte for its kind, and then what tells it from others of that kind."""

    def __init__(self) -> None:
        self.start = stack((_MOST_BYTES + _MOST_ARRAYS + 1) // 8)  # and a byte for each None
        self.end = Cell(self.start)

    def of(self, arguments: Objects) -> PythonObject:
        last = arguments.last(2)
        self.add_options(Objects(arguments.start, arguments.length - 2))
        self.add_arrays(last[0].items)
        self.put(last[1].is_(None).to(I8))
        return api("PyBytes_FromStringAndSize", OBJECT, self.start, self.end.value - self.start)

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
            self._add_axes(view)

    def _add_axes(self, view: View) -> None:
        for axis in loop(0, view.rank):
            self.put(read(view.shape, axis))
            self.put(read(view.strides, axis))

    @staticmethod
    def _give_up_if(condition: Value) -> None:
        with when(condition):
            leave(known(None).owned())


class _SizelessKey(_Key):
    def __init__(self) -> None:
        super().__init__()
        self.put(constant(len(_KINDS), I8))  # no other key starts so

    def _add_axes(self, view: View) -> None:
        self._give_up_if(view.size(view.rank) == 0)
