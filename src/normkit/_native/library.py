"""Turns vector code on Python objects into builtin functions. All are compiled together, once."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any

import numba
from llvmlite import ir
from numba.extending import intrinsic

from normkit._cpu.compile import OPTIONS, compiled
from normkit._cpu.objects import (
    OBJECT,
    Objects,
    PythonObject,
    Record,
    forever,
    leave,
    python_function,
    read,
    structure,
)
from normkit._cpu.vector import I64, Value, emitting

Code = Callable[[Any, Objects], PythonObject]
_METH_FASTCALL = 0x80
_FAST_CALL = ir.FunctionType(OBJECT, [OBJECT, I64, I64])
_new_builtin = python_function(
    "PyCFunction_NewEx", ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
)
_codes: dict[str, tuple[Code, Any]] = {}


class _PyMethodDef(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


def builtin(**fields: type) -> Callable[[Code], Callable[..., Any]]:
    """Decorates vector code `function(self, arguments)`, which returns an owned reference.

    The result takes a value for each of `fields`, and makes a builtin function whose `self` has
    them. Nothing checks the arguments of that function. Use this only while normkit is imported.
    """

    def register(code: Code) -> Callable[..., Any]:
        name, kind = f"normkit_{code.__name__.lstrip('_')}", structure(**fields)
        _codes[name] = code, kind

        def bind(**values: Any) -> Any:
            state = kind(**values)
            bound = bytes(ctypes.c_int64(ctypes.addressof(state))), state
            return _new_builtin(_definitions()[name], bound, None)

        return bind

    return register


@intrinsic
def _define_all(typing_context: Any) -> Any:
    def generate(context: Any, emit: ir.IRBuilder, signature: Any, values: Any) -> None:
        for name, (code, kind) in _codes.items():
            function = ir.Function(emit.module, _FAST_CALL, name)
            bound, start, length = function.args
            with emitting(ir.IRBuilder(function.append_basic_block())):
                state = Record(kind, read(PythonObject.of(bound).items[0].contents, 0))
                leave(code(state, Objects(Value(start), Value(length))))

    return numba.void(), generate


def builtins() -> None:
    _define_all()


@cache
def _definitions() -> dict[str, int]:
    """The address of each function's PyMethodDef."""
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, **OPTIONS}
    (result,) = forever(compiled(numba.njit, builtins, numba.void(), **options)).overloads.values()
    find = result.library.get_pointer_to_function
    return {
        name: ctypes.addressof(forever(_PyMethodDef(name.encode(), find(name), _METH_FASTCALL)))
        for name in _codes
    }
