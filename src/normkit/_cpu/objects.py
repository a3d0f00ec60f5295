"""Reads Python objects from compiled code, which saves Numba's cost of typing each argument."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import cache
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import types
from numba.extending import NativeValue, box, models, register_model, unbox

from normkit._cpu.compile import OPTIONS, compiled
from normkit._cpu.vector import I32, I64, Cell, Value, builder, call, either, emitting, loop, when

# Words of an array and of a dtype, which NumPy's ABI fixes, counted from the object header's end.
_HEADER = object.__basicsize__ // 8
_DATA, _RANK, _SHAPE, _STRIDES, _DTYPE, _FLAGS = (_HEADER + word for word in (0, 1, 2, 3, 5, 6))
_TYPE_AND_BYTE_ORDER = _HEADER + 1
_ALIGNED = 0x100
_MOST_WORDS = 8 * (3 + 2 * 64)  # eight arrays of NumPy's highest rank


def word(address: Value, number: Any) -> ir.Value:
    return builder().inttoptr((address + number * 8).ir, I64.as_pointer())


def _read(address: Value, number: Any) -> Value:
    return Value(builder().load(word(address, number)))


class PythonObject:
    """A borrowed reference. The caller holds the GIL."""

    def __init__(self, api: Any, pointer: ir.Value) -> None:
        self._api, self._pointer = api, pointer
        self.address = self._number(pointer)

    def __getitem__(self, index: Any) -> PythonObject:
        """Of a tuple."""
        place = index.ir if isinstance(index, Value) else I64(index)
        return PythonObject(
            self._api, call("PyTuple_GetItem", self._api.pyobj, self._pointer, place)
        )

    @property
    def length(self) -> Value:
        return Value(self._api.tuple_size(self._pointer))

    @property
    def is_none(self) -> Value:
        return self.address == self._number(self._api.borrow_none())

    @property
    def type(self) -> Value:
        return _read(self.address, _HEADER - 1)

    def as_word(self) -> Value:
        """The address of an array's data; an integer as it is; 0 for None.

        One kernel thus takes any rank, dtype and library.
        """
        result = Cell(0)
        with when(~self.is_none):
            for integer in either(self.type == self._number(self._api.get_c_object("PyLong_Type"))):
                if integer:
                    result.value = Value(self._api.long_as_ulonglong(self._pointer))
                else:
                    result.value = _read(self.address, _DATA)
        return result.value

    @staticmethod
    def _number(pointer: ir.Value) -> Value:
        return Value(builder().ptrtoint(pointer, I64))


class _Forms(types.Type):
    """It enters compiled code as (an array, a tuple), and leaves as the tuple's fingerprint."""


register_model(_Forms)(models.OpaqueModel)
unbox(_Forms)(lambda kind, pair, c: NativeValue(pair))


@box(_Forms)
def _describe(kind: _Forms, pair: ir.Value, c: Any) -> ir.Value:
    emit = c.builder
    with emitting(emit):
        example, values = (PythonObject(c.pyapi, pair)[index] for index in (0, 1))
        room = Value(emit.ptrtoint(emit.alloca(I64, size=_MOST_WORDS), I64))
        used = Cell(0)

        def put(value: Value) -> None:
            emit.store(value.ir, word(room, used.value))
            used.value += 1

        for index in loop(0, values.length):
            array = values[index]
            put(array.type)  # all there is to say of None, and of what is not yet an array
            with when(array.type == example.type):
                rank, flags = (_read(array.address, n).to(I32).to(I64) for n in (_RANK, _FLAGS))
                put(rank | (flags & _ALIGNED))
                put(_read(_read(array.address, _DTYPE), _TYPE_AND_BYTE_ORDER))
                for axis in loop(0, rank):
                    put(_read(_read(array.address, _SHAPE), axis))
                    put(_read(_read(array.address, _STRIDES), axis))
        start = emit.inttoptr(room.ir, c.pyapi.cstring)
        return c.pyapi.bytes_from_string_and_size(start, (used.value * 8).ir)


def _identity(forms: Any) -> Any:
    return forms


@cache
def fingerprinter() -> Callable[[tuple[np.ndarray, tuple[Any, ...]]], Hashable]:
    """Takes (any array, up to eight values). Returns bytes with each one's type and form."""
    kind = _Forms("array_forms")
    return compiled(numba.njit, _identity, kind(kind), **OPTIONS).get_overload((kind,))
