"""Python objects and C structs, for vector code. Whatever touches an object holds the GIL."""

from __future__ import annotations

import ctypes
import time
from typing import Any, TypeVar

import numpy as np
from llvmlite import binding, ir
from numba.core import cgutils

from normkit._cpu.simd.vector import F64, I8, I32, I64, Value, builder, call, constant, when

OBJECT, VOID = I8.as_pointer(), ir.VoidType()
HEADER = object.__basicsize__ // 8  # words before an object's own fields
NUMPY_NUMBERS = np.float64, np.float32, np.int64
_KNOWN = (None, True, False, int, float, str, tuple, np.ndarray, *NUMPY_NUMBERS, time.perf_counter)
_T = TypeVar("_T")


def forever(value: _T) -> _T:
    """For what compiled code points to. A finalizer may run that code while Python shuts down."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    return value


def python_function(name: str, result: Any, *arguments: Any) -> Any:
    """A function of Python's C API, to call from Python."""
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


def symbol(name: str) -> Value:
    """The address that `binding.add_symbol` gave this name, in whichever process runs the code."""
    module = builder().module
    variable = module.globals.get(name) or ir.GlobalVariable(module, I64, name)
    return Value(builder().ptrtoint(variable, I64))


def word(address: Value, number: Any) -> ir.Value:
    return builder().inttoptr((address + number * 8).ir, I64.as_pointer())


def read(address: Value, number: Any) -> Value:
    return Value(builder().load(word(address, number)))


def write(address: Value, number: Any, value: Any) -> None:
    builder().store(constant(value).ir, word(address, number))


def stack(words: int) -> Value:
    """The address of memory that lives until the function returns."""
    return Value(builder().ptrtoint(cgutils.alloca_once(builder(), I64, size=words), I64))


def api(function: str | Value, result: ir.Type, *arguments: Any) -> Any:
    """Call a C function by name or address. A result of type OBJECT may be null."""
    given = [a.ir if isinstance(a, PythonObject) else constant(a).ir for a in arguments]
    if isinstance(function, str):
        value = call(function, result, *given)
    else:
        kind = ir.FunctionType(result, [argument.type for argument in given])
        value = builder().call(builder().inttoptr(function.ir, kind.as_pointer()), given)
    if result == OBJECT:
        return PythonObject.of(value)
    return None if result == VOID else Value(value)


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
        return read(self.address, HEADER - 1)

    @property
    def references(self) -> Value:
        """The count, unless Python is free-threaded."""
        return read(self.address, 0).to(I32).to(I64)

    def is_(self, value: Any) -> Value:
        return self.address == known(value).address

    def is_exactly(self, kind: Any) -> Value:
        return self.type == known(kind).address

    @property
    def length(self) -> Value:
        """Of a tuple, a list or bytes."""
        return read(self.address, HEADER)

    @property
    def items(self) -> Objects:
        """Of a tuple."""
        return Objects(self.address + tuple.__basicsize__, self.length)

    @property
    def contents(self) -> Value:
        """The address of the data of bytes."""
        return self.address + (bytes.__basicsize__ - 1)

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


def structure(**fields: type) -> Any:
    """A ctypes struct, whose fields are each an `int`, a `float` or an `object`."""
    kinds = {int: ctypes.c_int64, float: ctypes.c_double, object: ctypes.py_object}
    layout = [(name, kinds[kind]) for name, kind in fields.items()]
    return type("Structure", (ctypes.Structure,), {"_fields_": layout})


class Record:
    """The fields of a `structure` at an address."""

    def __init__(self, kind: Any, address: Value) -> None:
        places = {name: (n, field) for n, (name, field) in enumerate(kind._fields_)}
        vars(self).update(_places=places, _address=address)

    def __getattr__(self, name: str) -> Any:
        number, kind = self._places[name]
        value = read(self._address, number)
        if kind is ctypes.py_object:
            return PythonObject(value)
        return value.view(F64) if kind is ctypes.c_double else value

    def __setattr__(self, name: str, value: Any) -> None:
        number, kind = self._places[name]
        is_float = kind is ctypes.c_double
        write(self._address, number, constant(value, F64).view(I64) if is_float else value)
