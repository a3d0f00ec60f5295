"""Marks: checksums of the saved arrays, by which backward notices changes in place.

Bits are compared, so that an unchanged array never differs, whatever it holds.
"""

from __future__ import annotations

import ctypes
from array import array
from collections.abc import Callable, Iterator
from functools import cache, lru_cache, partial
from typing import Any, NoReturn

import numba
import numpy as np

from normkit._core.arrays import Arrays, Form, Marker
from normkit._core.backend import FLOAT_NAMES, Array
from normkit._core.checks import name_of
from normkit._core.layout import stored_elements
from normkit._cpu.kernels import tally
from normkit._cpu.runtime.launch import address_of
from normkit._cpu.simd.checksum import Checksum, Salts
from normkit._cpu.simd.compile import OPTIONS, compiled
from normkit._cpu.simd.machine import LANES
from normkit._cpu.simd.memory import BYTE, Pointer, typed
from normkit._cpu.simd.vector import (
    F32,
    I32,
    I64,
    Cell,
    Lanes,
    Value,
    constant,
    either,
    loop,
    splat,
    vector_function,
    when,
    where,
    wide_vectors,
)
from normkit._cpu.simd.words import Record, read, stack, structure, write
from normkit._native import shortcut
from normkit._native.library import builtin
from normkit._native.objects import (
    OBJECT,
    Objects,
    PythonObject,
    api,
    forever,
    integer,
    known,
    leave,
)
from normkit._native.views import View

# An array's place in the tally, the dtype it is read as, and its gaps in bytes, unless `run` is 0.
_Kind = structure(place=int, itemsize=int, code=int, run=int, gap=int)
_WORDS = FLOAT_NAMES.index("float32")


def _new_tally(*buffers: Array) -> bytes:
    return bytes(8 * tally.WORDS)


def marker(arrays: Arrays, forms: dict[str, Form], gaps: tuple[int, int]) -> Marker:
    """It serves any sizes."""
    return _marker(arrays, tuple(forms), tuple(form.dtype for form in forms.values()), *gaps)


@lru_cache(256)
def _marker(
    arrays: Arrays, titles: tuple[str, ...], dtypes: tuple[np.dtype, ...], run: int, gap: int
) -> Marker:
    kinds = [_kind(tally.PLACES["x"], dtypes[0], run, gap)]
    kinds += [
        _kind(tally.PLACES[title], dtype)
        for title, dtype in zip(titles[1:], dtypes[1:], strict=True)
    ]
    take = partial(_take_plainly, arrays, kinds)
    check = partial(_check_plainly, take, titles)
    if not shortcut.is_on():
        return Marker(_new_tally, take, check)
    return Marker(
        _new_tally,
        _take_marks(kinds=b"".join(kinds), otherwise=take),
        _check_marks(kinds=b"".join(kinds), otherwise=check, refuse=partial(_refuse, titles)),
    )


def checksum(values: np.ndarray) -> int:
    """Of an array's elements in C order, whatever its dtype."""
    dense, kind = np.ascontiguousarray(values), _kind(0, BYTE)
    return _mark_function()(0, address_of(kind), dense.ctypes.data, dense.nbytes)


def _kind(place: int, dtype: np.dtype, run: int = 0, gap: int = 0) -> bytes:
    code = FLOAT_NAMES.index(name_of(dtype)) if dtype.itemsize == 2 else _WORDS
    return bytes(_Kind(place, dtype.itemsize, code, run, gap))


def _refuse(titles: tuple[str, ...], place: int) -> NoReturn:
    raise RuntimeError(
        f"{titles[place]} has been modified by an inplace operation since the forward call: "
        "expected it unchanged, as backward reads it. Change a copy, as in `h = h + layer(h)`."
    )


def _stored_elements(view: View) -> Value:
    """As `stored_elements`."""
    count = Cell(1)
    for axis in loop(0, view.rank):
        count.value *= where(read(view.strides, axis) == 0, 1, read(view.shape, axis))
    return count.value


def _mark(sums: Value, kind_at: Value, address: Value, elements: Value) -> Value:
    """From the tally at `sums`, unless that is 0 or lacks the array."""
    kind, mark, tallied = Record(_Kind, kind_at), Cell(0), Cell(constant(0) != 0)
    with when(sums != 0):
        tallied.value = tally.is_summed(sums, kind.place)
    for by_kernel in either(tallied.value):
        if by_kernel:
            for each in tally.partial_sums(sums, kind.place):
                mark.value ^= each
        else:
            mark.value = _read(kind, address, elements * kind.itemsize).to(I64)
    return mark.value & 2**32 - 1


def _read(kind: Record, address: Value, size: Value) -> Value:
    """A pass of its own."""
    total, salts = Checksum(), Salts(constant(0), F32)
    run, start = where(kind.run > 0, kind.run, size), Cell(address)
    for _ in loop(0, size, run):
        for values in typed(start.value, kind.code, F32):
            if values.dtype.itemsize < 8:  # a float64 is two words
                for at in wide_vectors(run // values.dtype.itemsize, 4 * LANES):
                    total.add(salts.terms(values[at], at))
        start.value += run + kind.gap
    with when((kind.code == _WORDS) & (size % 4 != 0)):  # a mask may end in part of a word
        last = Cell(constant(0, I32))
        for index in loop(size & -4, size):
            last.value = last.value << 8 | Pointer.at(address, BYTE)[index].to(I32)
        total.add(salts.terms(splat(last.value), Lanes(constant(0), constant(1))))
    return total.take()


def _marks(self: Any, arguments: Objects, first: int) -> Iterator[tuple[Value, Value]]:
    """Compiles a `for` body for each array's number and mark. The first argument is the tally."""
    sums = where(arguments[0].is_(None), 0, arguments[0].contents)
    for number in loop(0, arguments.length - first):
        view, kind = (
            View(arguments[first + number]),
            self.kinds.contents + number * ctypes.sizeof(_Kind),
        )
        with when(~view.found):
            leave(self.otherwise.apply(arguments))
        yield number, _mark(sums, kind, view.data, _stored_elements(view))


@builtin(kinds=object, otherwise=object)
def _take_marks(self: Any, arguments: Objects) -> PythonObject:
    marks = stack(len(tally.PLACES))
    for number, mark in _marks(self, arguments, 1):
        write(marks, number, mark)
    return api("PyBytes_FromStringAndSize", OBJECT, marks, (arguments.length - 1) * 8)


@builtin(kinds=object, otherwise=object, refuse=object)
def _check_marks(self: Any, arguments: Objects) -> PythonObject:
    for number, mark in _marks(self, arguments, 3):
        with when(mark != read(arguments[1].contents, number)):
            place = integer(number).or_raise()
            error = self.refuse(place)
            place.release()
            leave(error)
    return known(None).owned()


def _take_plainly(arrays: Arrays, kinds: list[bytes], sums: bytes | None, *buffers: Array) -> bytes:
    marks = array("q")
    for kind, start, each in zip(kinds, arrays.addresses(buffers), buffers, strict=True):
        stored = stored_elements(arrays.form(each))
        marks.append(_mark_function()(address_of(sums), address_of(kind), start, stored))
    return marks.tobytes()


def _check_plainly(
    take: Callable[..., bytes],
    titles: tuple[str, ...],
    sums: Any,
    marks: bytes,
    _: Any,
    *buffers: Array,
) -> None:
    both = array("q", marks), array("q", take(sums, *buffers))
    for place, (before, now) in enumerate(zip(*both, strict=True)):
        if before != now:
            _refuse(titles, place)


@cache
def _mark_function() -> Callable[..., int]:
    signature = numba.int64(*[numba.uint64] * 4)
    return forever(compiled(numba.cfunc, _from_python, signature, **OPTIONS)).ctypes


def _from_python(sums: int, kind: int, address: int, elements: int) -> int:
    return _mark_in_numba(sums, kind, address, elements)


_mark_in_numba = vector_function(_mark)
