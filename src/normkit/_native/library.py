"""Turns vector code on Python objects into builtin functions. All are compiled together, once."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numba
from llvmlite import ir
from numba.core.compiler_lock import global_compiler_lock
from numba.extending import intrinsic

from normkit._cpu.simd.compile import OPTIONS, QuickCompiler, compiled
from normkit._cpu.simd.vector import I64, Value, emitting
from normkit._cpu.simd.words import structure
from normkit._native.layouts import python_function
from normkit._native.objects import OBJECT, ObjectRecord, Objects, PythonObject, forever, leave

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
    them. Nothing checks the arguments of that function. Decorate only while normkit is imported,
    and make one only if `shortcut.is_on()`.
    """

    def register(code: Code) -> Callable[..., Any]:
        name, kind = f"normkit_{code.__name__.lstrip('_')}", structure(**fields)
        _codes[name] = code, kind
        packer = struct.Struct("".join("d" if each is float else "q" for each in fields.values()))

        def bind(**values: Any) -> Any:
            words = [id(values[n]) if each is object else values[n] for n, each in fields.items()]
            # The struct, which the code may also write to, and what it refers to.
            bound = packer.pack(*words), *values.values()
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
                state = ObjectRecord(kind, PythonObject.of(bound).items[0].contents)
                leave(code(state, Objects(Value(start), Value(length))))

    return numba.void(), generate


def builtins() -> None:
    _define_all()


@cache
def _definitions() -> dict[str, int]:
    """The address of each function's PyMethodDef."""
    find = partial(function_address, compiled_once(builtins, numba.void()))
    return {
        name: ctypes.addressof(forever(_PyMethodDef(name.encode(), find(name), _METH_FASTCALL)))
        for name in _codes
    }


def compiled_once(function: Any, signature: Any) -> Any:
    """Numba's result for a function that only compiled code calls. It is never unloaded."""
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, **OPTIONS}
    options["pipeline_class"] = QuickCompiler
    (result,) = forever(compiled(numba.njit, function, signature, **options)).overloads.values()
    return result


def function_address(result: Any, name: str) -> int:
    with global_compiler_lock:  # which a fork waits for, unlike LLVM's own
        return result.library.get_pointer_to_function(name)
