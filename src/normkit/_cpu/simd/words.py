"""Raw memory, C structs and C functions, for vector code. An address is an int64."""

from __future__ import annotations

import ctypes
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from normkit._cpu.simd.vector import F64, I32, I64, VOID, Value, builder, call, constant

_C_TYPES = {int: ctypes.c_int64, float: ctypes.c_double, object: ctypes.py_object}
_KINDS = {ctypes.c_int64: I64, ctypes.c_int32: I32, ctypes.c_double: F64}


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


def copy(target: Value, source: Value, words: int) -> None:
    cgutils.raw_memcpy(builder(), word(target, 0), word(source, 0), I64(words), 8)


def fetch_add(address: Value, step: Any) -> Value:
    return Value(builder().atomic_rmw("add", word(address, 0), constant(step).ir, "acq_rel"))


def fetch_xor(address: Value, bits: Value) -> Value:
    return Value(builder().atomic_rmw("xor", word(address, 0), bits.ir, "acq_rel"))


def exchange(address: Value, new: Any) -> Value:
    return Value(builder().atomic_rmw("xchg", word(address, 0), constant(new).ir, "acq_rel"))


def replaces(address: Value, old: Any, new: Any) -> Value:
    """Whether the word was `old`. Only then it is now `new`."""
    pair = builder().cmpxchg(
        word(address, 0), constant(old).ir, constant(new).ir, "acq_rel", "acquire"
    )
    return Value(builder().extract_value(pair, 1))


def acquire(address: Value) -> Value:
    """A word as another thread last left it."""
    return Value(builder().load_atomic(word(address, 0), "acquire", 8))


def c_call(function: str | Value, result: ir.Type, *arguments: Any) -> Any:
    """Call a C function by name or address."""
    given = [constant(argument).ir for argument in arguments]
    if isinstance(function, str):
        value = call(function, result, *given)
    else:
        kind = ir.FunctionType(result, [argument.type for argument in given])
        value = builder().call(builder().inttoptr(function.ir, kind.as_pointer()), given)
    return None if result == VOID else Value(value)


def structure(**fields: Any) -> Any:
    """A ctypes struct. `int`, `float` and `object` stand for one word each."""
    layout = [(name, _C_TYPES.get(kind, kind)) for name, kind in fields.items()]
    return type("Structure", (ctypes.Structure,), {"_fields_": layout})


class Record:
    """The fields of a `structure` at an address. An array's value is its address."""

    address: Value

    def __init__(self, kind: Any, address: Value) -> None:
        vars(self).update(_kind=kind, _fields=dict(kind._fields_), address=address)

    @classmethod
    def local(cls, kind: Any) -> Record:
        return cls(kind, stack(-(-ctypes.sizeof(kind) // 8)))

    def __getattr__(self, name: str) -> Any:
        field, address = self._fields[name], self._address_of(name)
        if issubclass(field, ctypes.Structure):
            return Record(field, address)
        if issubclass(field, ctypes.Array):
            return address
        return Value(builder().load(builder().inttoptr(address.ir, _KINDS[field].as_pointer())))

    def __setattr__(self, name: str, value: Any) -> None:
        kind = _KINDS[self._fields[name]]
        place = builder().inttoptr(self._address_of(name).ir, kind.as_pointer())
        builder().store(constant(value, kind).ir, place)

    def _address_of(self, name: str) -> Value:
        return self.address + getattr(self._kind, name).offset
