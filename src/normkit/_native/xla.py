"""The structs of XLA's FFI, and the check that the installed XLA has them.

They are the leading fields of those in `xla/ffi/api/c_api.h`, XLA's stable binary interface.
"""

from __future__ import annotations

import ctypes
import re
from collections.abc import Iterator
from ctypes import c_int32
from pathlib import Path
from typing import Any

from normkit._cpu.simd.vector import I64, Value, when
from normkit._cpu.simd.words import Record, c_call, structure

MAJOR, MINOR = 0, 3
METADATA_EXTENSION, RESOURCE_EXHAUSTED, FAILED_PRECONDITION = 1, 8, 9
_declared: dict[str, Any] = {}


def _struct(name: str, /, **fields: Any) -> Any:
    return _declared.setdefault(f"XLA_FFI_{name}", structure(**fields))


_SIZED = {"size": int, "extension": int}
_FUNCTIONS = (
    "error_create error_message error_destroy handler_register stream_get type_register "
    "context_get state_set state_get memory_allocate memory_free pool_schedule pool_threads"
)
Version = _struct("Api_Version", **_SIZED, major=c_int32, minor=c_int32)
Api = _struct(
    "Api", **_SIZED, version=Version, internal=int, **dict.fromkeys(_FUNCTIONS.split(), int)
)
CallFrame = _struct(
    "CallFrame",
    **_SIZED,
    api=int,
    context=int,
    stage=c_int32,
    operands=_struct("Args", **_SIZED, count=int, types=int, items=int),
    results=_struct("Rets", **_SIZED, count=int, types=int, items=int),
    attributes=_struct("Attrs", **_SIZED, count=int, types=int, names=int, items=int),
)
# Versions differ in its name, so it is checked only as a field of the next.
Extension = structure(size=int, type=c_int32, next=int)
MetadataExtension = _struct("Metadata_Extension", base=Extension, metadata=int)
Metadata = _struct(
    "Metadata", size=int, version=Version, traits=c_int32, state=_struct("TypeId", id=int)
)
Buffer = _struct("Buffer", **_SIZED, dtype=c_int32, data=int)
Scalar = _struct("Scalar", dtype=c_int32, value=int)
_ARGUMENTS = {
    "error_create": _struct("Error_Create_Args", **_SIZED, message=int, code=c_int32),
    "error_destroy": _struct("Error_Destroy_Args", **_SIZED, error=int),
    "pool_schedule": _struct("ThreadPool_Schedule_Args", **_SIZED, context=int, task=int, data=int),
    "pool_threads": _struct("ThreadPool_NumThreads_Args", **_SIZED, context=int, count=int),
}


def request(frame: Record, function: str, **fields: Any) -> Value:
    """Vector code that calls a function of XLA's API. It gives an error's address, or 0."""
    arguments = Record.local(_ARGUMENTS[function])
    arguments.size, arguments.extension = ctypes.sizeof(_ARGUMENTS[function]), 0
    for name, value in fields.items():
        setattr(arguments, name, value)
    return c_call(getattr(Record(Api, frame.api), function), I64, arguments.address)


def succeeds(frame: Record, function: str, **fields: Any) -> Value:
    error = request(frame, function, context=frame.context, **fields)
    with when(error != 0):
        request(frame, "error_destroy", error=error)
    return error == 0


def verify(include: Path) -> None:
    """Raise unless the header that came with XLA's library agrees with the structs above.

    At run time it would be too late: even to report an error takes these structs.
    """
    path = include / "xla/ffi/api/c_api.h"
    if difference := _difference(path.read_text("utf-8")) if path.exists() else "it is missing":
        raise RuntimeError(
            f"normkit cannot run on this jaxlib's CPU client. See {path}: {difference}. Expected "
            f"version {MAJOR}.{MINOR} of XLA's FFI, as in jaxlib 0.10, or a compatible one."
        )


def _difference(header: str) -> str | None:
    """Fields count by their widths, as a compatible version may rename them or add some."""
    header = re.sub(r"//.*", "", header)
    if not re.search(rf"#define XLA_FFI_API_MAJOR {MAJOR}\s", header):
        return "its major version differs"
    bodies = dict(re.findall(r"struct (\w+) \{([^}]*)\}", header))

    def theirs(name: str) -> Iterator[Any]:
        for field in bodies.get(name, "").split(";")[:-1]:
            kind = field.split()[0]
            if re.search(r"\*|_FIELD\(|size_t|int64_t", field):
                yield 8
            else:
                yield list(theirs(kind)) if kind in bodies else 4  # an int or an enum

    for name, struct in _declared.items():
        ours = list(_widths(struct))
        if list(theirs(name))[: len(ours)] != ours:
            return f"{name} has other fields"
    return None


def _widths(kind: Any) -> Iterator[Any]:
    for _, field in kind._fields_:
        yield list(_widths(field)) if hasattr(field, "_fields_") else ctypes.sizeof(field)
