"""Where CPython, NumPy and DLPack keep what the shortcut reads, and the checks that they do.

A check reads an object of known content, within its size, and follows no pointer before the other
fields have proved right. Compiled code runs only after `shortcut.is_on()`, which asks them.
"""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np

from normkit._cpu.simd.words import structure

# What a field means cannot be probed, so a newer version is unknown even if its layout fits.
NEWEST_PYTHON, NUMPY_ABI, DLPACK_MAJOR = (3, 14), 0x2000000, 1
FREE_THREADED = "free-threading" in sys.version  # reference counts are then inexact

# Numbers of 8-byte words in an object.
HEADER = object.__basicsize__ // 8  # slots follow it, in the order of their names
REFERENCES, TYPE, LENGTH = 0, HEADER - 1, HEADER
TUPLE_ITEMS, BYTES_DATA = tuple.__basicsize__ // 8, bytes.__basicsize__ // 8
TUPLE_HASH = LENGTH + 1 if sys.version_info >= (3, 14) else None  # -1 until it is computed
DATA, RANK, SHAPE, STRIDES, DTYPE, FLAGS = (HEADER + word for word in (0, 1, 2, 3, 5, 6))
TYPE_AND_BYTE_ORDER = HEADER + 1  # of a dtype
ALIGNED, WRITEABLE = 0x100, 0x400

# Places in NumPy's table of functions, and in DLPack's DLPackExchangeAPI.
_ABI_VERSION, _ARRAY_TYPE, NEW_FROM_DESCR, SET_BASE_OBJECT = 0, 2, 94, 282
_DLPACK_VERSION, DLTENSOR_FROM_OBJECT = 0, 5
DLTensor = structure(data=int, device=int, rank_and_dtype=int, shape=int, strides=int, offset=int)
_LOW = 2**32 - 1


def python_function(name: str, result: Any, *arguments: Any) -> Any:
    """A function of Python's C API, to call from Python."""
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


def _function_table(capsule: Any, name: bytes | None) -> Any:
    table = ctypes.POINTER(ctypes.c_int64)
    pointer_of = python_function("PyCapsule_GetPointer", table, ctypes.py_object, ctypes.c_char_p)
    return pointer_of(capsule, name)


@cache
def numpy_api() -> Any:
    return _function_table(import_module("numpy._core._multiarray_umath")._ARRAY_API, None)


def _words(address: int, count: int) -> list[int]:
    return list((ctypes.c_int64 * count).from_address(address))


def _words_of(value: Any) -> list[int]:
    kind = type(value)
    size = kind.__basicsize__ + (kind.__itemsize__ and kind.__itemsize__ * len(value))
    return _words(id(value), size // 8)


class _Slotted:
    __slots__ = ("second", "first")  # noqa: RUF023

    def __init__(self, first: Any, second: Any) -> None:
        self.first, self.second = first, second


def python_is_known() -> bool:
    machine = sys.implementation.name, sys.byteorder, ctypes.sizeof(ctypes.c_void_p)
    if machine != ("cpython", "little", 8) or sys.version_info[:2] > NEWEST_PYTHON:
        return False
    counted, text = object(), b"\7".ljust(8, b"\0")
    before = _words_of(counted)[REFERENCES] & _LOW
    three = counted, counted, text
    added = (_words_of(counted)[REFERENCES] & _LOW) - before
    own = _words_of(three)
    return (
        (added == 2 or FREE_THREADED)
        and (own[TYPE], own[LENGTH]) == (id(tuple), 3)
        and own[LENGTH + 1 : TUPLE_ITEMS] == ([] if TUPLE_HASH is None else [-1])
        and own[TUPLE_ITEMS:] == list(map(id, three))
        and (_words_of(text)[LENGTH], _words_of(text)[BYTES_DATA]) == (8, 7)
        and _words_of(list(three))[LENGTH] == 3
        and _words_of(_Slotted(text, three))[HEADER:] == [id(text), id(three)]
    )


def numpy_is_known() -> bool:
    """Only once Python is."""
    api = numpy_api()
    if api[_ARRAY_TYPE] != id(np.ndarray):
        return False
    if ctypes.CFUNCTYPE(ctypes.c_uint)(api[_ABI_VERSION])() != NUMPY_ABI:
        return False
    array = np.empty((5, 3), ">f4").T
    misaligned = np.frombuffer(bytes(9), "f8", offset=1)
    own, kind = _words_of(array), _words_of(array.dtype)[TYPE_AND_BYTE_ORDER]
    return (
        (own[DATA], own[RANK] & _LOW, own[DTYPE]) == (array.ctypes.data, 2, id(array.dtype))
        and own[FLAGS] & (ALIGNED | WRITEABLE) == ALIGNED | WRITEABLE
        and _words_of(misaligned)[FLAGS] & (ALIGNED | WRITEABLE) == 0
        and (kind & 0xFFFFFF, kind >> 32) == (int.from_bytes(b"ff>", "little"), array.dtype.num)
        and own[STRIDES] - own[SHAPE] == 16  # NumPy keeps both in one block
        and _words(own[SHAPE], 4) == [*array.shape, *array.strides]
    )


def tensor_describer(tensor_type: Any, new_tensor: Callable[..., Any]) -> int | None:
    """The address of the function that fills in a tensor's `DLTensor`, if DLPack is as known.

    `new_tensor(shape, strides)` makes one of float32 on the CPU.
    """
    try:
        api = _function_table(tensor_type.__dlpack_c_exchange_api__, b"dlpack_exchange_api")
    except (AttributeError, ValueError):
        return None
    if api[_DLPACK_VERSION] & _LOW != DLPACK_MAJOR or not api[DLTENSOR_FROM_OBJECT]:
        return None
    sample, own = new_tensor((3, 5), (1, 3)), DLTensor.from_buffer(bytearray(1024))
    describe = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p)
    cpu, float32 = 1, int.from_bytes(bytes([2, 32, 1, 0]), "little")
    known = (
        describe(api[DLTENSOR_FROM_OBJECT])(sample, ctypes.addressof(own)) == 0
        and (own.data + own.offset, own.device & _LOW) == (sample.data_ptr(), cpu)
        and own.rank_and_dtype == 2 | float32 << 32
        and min(own.shape, own.strides) > 0
        and _words(own.shape, 2) + _words(own.strides, 2) == [3, 5, 1, 3]
    )
    return api[DLTENSOR_FROM_OBJECT] if known else None
