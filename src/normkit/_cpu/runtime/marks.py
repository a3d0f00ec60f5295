"""Marks: hashes of the saved arrays, by which backward notices changes in place.

A large array gives only a sample: reading all of x once more would add a third to a step. Bits are
compared, so that an unchanged array never differs, whatever it holds.
"""

from __future__ import annotations

import math
from array import array
from collections.abc import Callable, Iterator
from functools import cache, lru_cache, partial
from typing import Any, NoReturn

import numba
from llvmlite import ir

from normkit._core.arrays import Arrays, Form, Marker
from normkit._core.backend import Array
from normkit._cpu.simd.compile import OPTIONS, compiled
from normkit._cpu.simd.vector import (
    I8,
    I64,
    Cell,
    Value,
    builder,
    call,
    constant,
    either,
    lane_numbers,
    loop,
    minimum,
    type_name,
    vector_function,
    when,
    where,
)
from normkit._cpu.simd.words import read, stack, write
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

_ODD = 0x2545F4914F6CDD1D
_MOST_ARRAYS = 16
_LINE_WORDS = 8
_BYTES_FOR_A_PROBE = 256  # so many in a row take about as long as one word of a sample
_FRACTION = 12  # bits of a fixed-point place
# A masked x is sampled as if it had at least so many elements, as `h += y` leaves padding as it is.
_LEAST_MASKED = 2**15


def marker(arrays: Arrays, forms: dict[str, Form], gaps: tuple[int, int]) -> Marker:
    """It serves any sizes."""
    itemsizes = tuple(form.dtype.itemsize for form in forms.values())
    return _marker(arrays, tuple(forms), itemsizes, *gaps)


@lru_cache(256)
def _marker(
    arrays: Arrays, titles: tuple[str, ...], itemsizes: tuple[int, ...], run: int, gap: int
) -> Marker:
    least = _LEAST_MASKED * ("mask" in titles)
    take = partial(_take_plainly, arrays, (run, gap), least)
    check = partial(_check_plainly, take, titles)
    if not shortcut.is_on():
        return Marker(take, check)
    layout = {"itemsizes": array("q", itemsizes).tobytes(), "run": run, "gap": gap}
    layout["least"] = least
    return Marker(
        _take_marks(**layout, otherwise=take),
        _check_marks(**layout, otherwise=check, refuse=partial(_refuse, titles)),
    )


def _refuse(titles: tuple[str, ...], place: int) -> NoReturn:
    raise RuntimeError(
        f"{titles[place]} has been modified by an inplace operation since the forward call: "
        "expected it unchanged, as backward reads it. Change a copy, as in `h = h + layer(h)`."
    )


def _probes(elements: Value) -> Value:
    """Words to read from each array. They are dearer once x has left the caches."""
    near, far = minimum(elements >> 9, 128), minimum(elements >> 11, 2048)
    return where(far > near, far, where(near > 8, near, 8))


def _load(address: Value, kind: Any) -> Value:
    place = builder().inttoptr(address.ir, kind.as_pointer())
    return Value(builder().load(place, align=1)).to(I64)


def _mixed(word: Value, salt: Value) -> Value:
    """As in the hash NH. A change to either half is multiplied by the other, even a sign's."""
    salted = word + salt
    return (salted & 0xFFFFFFFF) * (salted >> 32)


def _mark(start: Value, size: Value, elements: Value, run: Value, gap: Value) -> Value:
    """Of `size` bytes. Unless `run` is 0, a gap follows each run of bytes."""
    probes, mark = _probes(elements), Cell(0)
    for whole in either((run == 0) & (size <= probes * _BYTES_FOR_A_PROBE)):
        mark.value = (
            _of_all(start, size >> 3) if whole else _of_sample(start, size >> 3, probes, run, gap)
        )
    for place in loop(where(run > 0, size, size & -8), size):
        mark.value = mark.value * _ODD + _load(start + place, I8)
    return mark.value


def _of_all(start: Value, words: Value) -> Value:
    line = ir.VectorType(I64, _LINE_WORDS)
    marks, salts = Cell(Value(line(None))), Cell((lane_numbers(_LINE_WORDS).to(I64) + 1) * _ODD)
    for place in loop(0, words & -_LINE_WORDS, _LINE_WORDS):
        marks.value += _mixed(_load(start + place * 8, line), salts.value)
        salts.value += constant(_LINE_WORDS) * _ODD
    mark = Cell(Value(call(f"llvm.vector.reduce.add.{type_name(line)}", I64, marks.value.ir)))
    for place in loop(words & -_LINE_WORDS, words):
        mark.value += _mixed(_load(start + place * 8, I64), (place + 1) * _ODD)
    return mark.value


def _of_sample(start: Value, words: Value, probes: Value, run: Value, gap: Value) -> Value:
    """Each equal share gives one word, from a place of its own. No word reaches into a gap."""
    probes, mark = minimum(words, probes), Cell(0)
    share = (words << _FRACTION) // where(probes > 0, probes, 1)
    for probe in loop(0, probes):
        salt = (probe + 1) * _ODD
        place = (probe << _FRACTION | salt >> 64 - _FRACTION) * share >> 2 * _FRACTION
        offset = Cell(place * 8)
        with when(run > 0):
            runs = offset.value // run
            offset.value = runs * (run + gap) + minimum(offset.value - runs * run, run - 8)
        mark.value += _mixed(_load(start + offset.value, I64), salt)
    return mark.value


def _stored_elements(view: View) -> Value:
    """Kernels read a broadcast mask in place, and its memory is smaller than its shape."""
    count = Cell(1)
    for axis in loop(0, view.rank):
        count.value *= where(read(view.strides, axis) == 0, 1, read(view.shape, axis))
    return count.value


def _marks(self: Any, arguments: Objects, first: int) -> Iterator[tuple[Value, Value]]:
    """Compiles a `for` body for each array's number and mark."""
    elements = Cell(0)
    for number in loop(0, arguments.length - first):
        view = View(arguments[first + number])
        with when(~view.found):
            leave(self.otherwise.apply(arguments))
        own = _stored_elements(view)
        elements.value = where(number == 0, own, elements.value)
        size, run = own * read(self.itemsizes.contents, number), where(number == 0, self.run, 0)
        counted = where((number == 0) & (own < self.least), self.least, elements.value)
        yield number, _mark(view.data, size, counted, run, self.gap)


@builtin(itemsizes=object, run=int, gap=int, least=int, otherwise=object)
def _take_marks(self: Any, arguments: Objects) -> PythonObject:
    marks = stack(_MOST_ARRAYS)
    for number, mark in _marks(self, arguments, 0):
        write(marks, number, mark)
    return api("PyBytes_FromStringAndSize", OBJECT, marks, arguments.length * 8)


@builtin(itemsizes=object, run=int, gap=int, least=int, otherwise=object, refuse=object)
def _check_marks(self: Any, arguments: Objects) -> PythonObject:
    for number, mark in _marks(self, arguments, 2):
        with when(mark != read(arguments[0].contents, number)):
            place = integer(number).or_raise()
            error = self.refuse(place)
            place.release()
            leave(error)
    return known(None).owned()


def _take_plainly(arrays: Arrays, gaps: tuple[int, int], least: int, *buffers: Array) -> bytes:
    mark, elements, marks = _mark_function(), math.prod(buffers[0].shape), array("q")
    for start, each in zip(arrays.addresses(buffers), buffers, strict=True):
        shape, strides, dtype, _ = arrays.form(each)
        stored = math.prod([size for size, stride in zip(shape, strides, strict=True) if stride])
        sampling = (elements, 0, 0) if marks else (max(elements, least), *gaps)
        marks.append(mark(start, stored * dtype.itemsize, *sampling))
    return marks.tobytes()


def _check_plainly(
    take: Callable[..., bytes], titles: tuple[str, ...], marks: bytes, _: Array, *buffers: Array
) -> None:
    both = array("q", marks), array("q", take(*buffers))
    for place, (before, now) in enumerate(zip(*both, strict=True)):
        if before != now:
            _refuse(titles, place)


@cache
def _mark_function() -> Callable[..., int]:
    signature = numba.int64(*[numba.uint64] * 5)
    return forever(compiled(numba.cfunc, _from_python, signature, **OPTIONS)).ctypes


def _from_python(start: int, size: int, elements: int, run: int, gap: int) -> int:
    return _mark_in_numba(start, size, elements, run, gap)


_mark_in_numba = vector_function(_mark)
