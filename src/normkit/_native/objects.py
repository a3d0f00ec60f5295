"""Python objects, for vector code. Whatever touches an object holds the GIL."""

from __future__ import annotations

import ctypes
import time
from typing import Any, TypeVar

import numpy as np
from llvmlite import binding, ir

from normkit._cpu.simd.vector import F64, I8, I32, I64, VOID, Value, builder, constant, when
from normkit._cpu.simd.words import Record, c_call, read, stack, symbol, write
from normkit._native import layouts

OBJECT = I8.as_pointer()
NUMPY_NUMBERS = np.float64, np.float32, np.int64
_KNOWN = (None, True, False, int, float, str, tuple, np.ndarray, *NUMPY_NUMBERS, time.perf_counter)
_T = TypeVar("_T")


def forever(value: _T) -> _T:
    """For what compiled code points to. A finalizer may run that code while Python shuts down."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    return value


def api(function: str | Value, result: ir.Type, *arguments: Any) -> Any:
    """`c_call` that takes and gives objects. A result of type OBJECT may be null."""
    given = (Value(a.ir) if isinstance(a, PythonObject) else a for a in arguments)
    value = c_call(function, result, *given)
    return PythonObject.of(value.ir) if result == OBJECT else value


class PythonObject:
    """A reference. What a call returns is owned, and must be released or returned."""

    def __init__(self, address: Value) -> None:
        self.address = address

    @classmethod
    def of(cls, pointer: ir.Value) -> PythonObject:
        return cls(Value(builder().ptrtoint(pointer, I64)))

    @property
    def ir(self) -> Any:
        return builder().inttoptr(self.address.ir, OBJECT)

    @property
    def type(self) -> Value:
        return read(self.address, layouts.TYPE)

    @property
    def references(self) -> Value:
        """The count, unless Python is free-threaded."""
        return read(self.address, layouts.REFERENCES).to(I32).to(I64)

    def is_(self, value: Any) -> Value:
        return self.address == known(value).address

    def is_exactly(self, kind: Any) -> Value:
        return self.type == known(kind).address

    @property
    def length(self) -> Value:
        """Of a tuple, a list or bytes."""
        return read(self.address, layouts.LENGTH)

    @property
    def items(self) -> Objects:
        """Of a tuple."""
        return Objects(self.address + 8 * layouts.TUPLE_ITEMS, self.length)

    @property
    def contents(self) -> Value:
        """The address of the data of bytes."""
        return self.address + 8 * layouts.BYTES_DATA

    def to_integer(self) -> Value:
        """The lowest 64 bits of an int."""
        return api("PyLong_AsUnsignedLongLongMask", I64, self)

    def to_float(self) -> Value:
        return api("PyFloat_AsDouble", F64, self)

    def __call__(self, *arguments: PythonObject) -> PythonObject:
        given = Objects(stack(len(arguments) + 1), constant(len(arguments)))
        for index, argument in enumerate(arguments):
            given[index] = argument
        return self.apply(given)

    def apply(self, arguments: Objects) -> PythonObject:
        return api("PyObject_Vectorcall", OBJECT, self, arguments.start, arguments.length, 0)

    def owned(self) -> PythonObject:
        api("Py_IncRef", VOID, self)
        return self

    def release(self) -> None:
        """Null is allowed."""
        api("Py_DecRef", VOID, self)

    def or_raise(self, *owned: PythonObject) -> PythonObject:
        """If the call that made this failed, release `owned` and pass the exception on."""
        with when(self.address == 0):
            for other in owned:
                other.release()
            leave(self)
        return self


class Objects:
    """An array of borrowed references."""

    def __init__(self, start: Value, length: Value) -> None:
        self.start, self.length = start, length

    def __getitem__(self, index: Any) -> PythonObject:
        return PythonObject(read(self.start, index))

    def __setitem__(self, index: Any, item: PythonObject) -> None:
        write(self.start, index, item.address)

    def last(self, count: int) -> Objects:
        return Objects(self.start + (self.length - count) * 8, constant(count))


def leave(result: PythonObject) -> None:
    """Return an owned reference. Nothing may follow in the same branch."""
    builder().ret(result.ir)


def known(value: Any) -> PythonObject:
    return PythonObject(symbol("normkit_known")).items[_KNOWN.index(value)]


def clock() -> PythonObject:
    """`perf_counter`, by its place: tools that fake the time replace it under every name."""
    return PythonObject(symbol("normkit_known")).items[len(_KNOWN) - 1]


def integer(value: Value) -> PythonObject:
    return api("PyLong_FromLongLong", OBJECT, value)


binding.add_symbol("normkit_known", id(forever(_KNOWN)))


class ObjectRecord(Record):
    """A `Record` whose fields may also be objects."""

    def __getattr__(self, name: str) -> Any:
        if self._fields[name] is ctypes.py_object:
            return PythonObject(read(self._address_of(name), 0))
        return super().__getattr__(name)
