"""C's structs, pointers and atomics for Numba, and the structs of XLA's FFI.

The structs are the leading fields of those in `xla/ffi/api/c_api.h`, XLA's stable binary interface.
Every address is an int64.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import extending, types
from numba.core import cgutils

_I64 = ir.IntType(64)
# Compiled code calls these with values, which Numba's type hints do not describe.
intrinsic: Any = extending.intrinsic
_external: Any = types.ExternalFunction


def struct(fields: str) -> np.dtype:
    """A C struct of int64s, and of int32s where a name ends in `:i4`."""
    pairs = [field.partition(":") for field in fields.split()]
    return np.dtype([(name, kind or "i8") for name, _, kind in pairs], align=True)


API_VERSION = 0, 3
METADATA_EXTENSION, FAILED_PRECONDITION = 1, 9
API = struct(
    "size extension version_size version_extension major:i4 minor:i4 internal error_create "
    "error_message error_destroy handler_register stream_get type_register context_get state_set "
    "state_get memory_allocate memory_free pool_schedule pool_threads"
)
CALL_FRAME = struct(
    "size extension api context stage:i4 "
    "args_size args_extension arg_count arg_types args "
    "rets_size rets_extension ret_count ret_types rets "
    "attrs_size attrs_extension attr_count attr_types attr_names attrs"
)
EXTENSION = struct("size type:i4 next metadata")
METADATA = struct("size version_size version_extension major:i4 minor:i4 traits:i4 state_type")
BUFFER = struct("size extension dtype:i4 data")
SCALAR = struct("dtype:i4 value")

# What compiled code needs to know of this process. Code from the disk cache finds it by name.
BUCKETS = 1024
PROCESS = np.dtype(
    [("launches", "i8", BUCKETS), ("helper", "i8"), ("message", "i8"), ("floats", "i8", 8)]
)
process = np.zeros((), PROCESS)
_PROCESS_SYMBOL = "normkit_xla_process"
binding.add_symbol(_PROCESS_SYMBOL, process.ctypes.data)

malloc = _external("malloc", types.int64(types.int64))
free = _external("free", types.void(types.int64))
madvise = _external("madvise", types.int32(types.int64, types.int64, types.int32))
fegetenv = _external("fegetenv", types.int32(types.int64))
fesetenv = _external("fesetenv", types.int32(types.int64))


def _emits(result: Any, *arguments: Any) -> Callable[[Any], Any]:
    """An intrinsic's signature and code, from `function(emit, kind of result, *values)`."""

    def typed(function: Callable[..., Any]) -> Any:
        def generate(context: Any, emit: ir.IRBuilder, signature: Any, values: Any) -> Any:
            return function(emit, context.get_value_type(result), *values)

        return result(*arguments), generate

    return typed


@intrinsic
def process_address(typing_context: Any) -> Any:
    def declare(emit: ir.IRBuilder, kind: ir.Type) -> ir.Value:
        known = emit.module.globals.get(_PROCESS_SYMBOL)
        return emit.ptrtoint(known or ir.GlobalVariable(emit.module, _I64, _PROCESS_SYMBOL), kind)

    return _emits(types.int64)(declare)


@intrinsic
def view(typing_context: Any, address: Any, dtype: Any) -> Any:
    """The struct at an address."""
    return _emits(dtype.dtype, types.int64, dtype)(
        lambda emit, kind, at, _: emit.inttoptr(at, kind)
    )


@intrinsic
def words(typing_context: Any, address: Any) -> Any:
    """The int64s at an address."""
    pointer = types.CPointer(types.int64)
    return _emits(pointer, types.int64)(lambda emit, kind, at: emit.inttoptr(at, kind))


@intrinsic(prefer_literal=True)
def stack(typing_context: Any, count: Any) -> Any:
    """The address of `count` int64s that live until the calling function returns."""
    return _emits(types.int64, count)(
        lambda emit, kind, _: emit.ptrtoint(
            cgutils.alloca_once(emit, kind, count.literal_value), kind
        )
    )


@intrinsic
def call(typing_context: Any, address: Any, arguments: Any) -> Any:
    """Call a C function on a tuple of int64s. The result means nothing if it has none."""

    def generate(emit: ir.IRBuilder, kind: ir.Type, at: ir.Value, values: ir.Value) -> ir.Value:
        function = ir.FunctionType(kind, [kind] * len(arguments)).as_pointer()
        return emit.call(emit.inttoptr(at, function), cgutils.unpack_tuple(emit, values))

    return _emits(types.int64, types.int64, types.UniTuple(types.int64, len(arguments)))(generate)


@intrinsic
def fetch_add(typing_context: Any, address: Any, step: Any) -> Any:
    def generate(emit: ir.IRBuilder, kind: ir.Type, at: ir.Value, step: ir.Value) -> ir.Value:
        return emit.atomic_rmw("add", emit.inttoptr(at, kind.as_pointer()), step, "acq_rel")

    return _emits(types.int64, types.int64, types.int64)(generate)


@intrinsic
def acquire(typing_context: Any, address: Any) -> Any:
    """The int64 at an address, as another thread last left it."""
    return _emits(types.int64, types.int64)(
        lambda emit, kind, at: emit.load_atomic(emit.inttoptr(at, kind.as_pointer()), "acquire", 8)
    )
