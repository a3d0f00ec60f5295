"""From a kernel variant to machine code, through a disk cache.

Kernels reach the linker as LTO IR. It would assemble PTX as relocatable code, which takes more
registers: on Ampere and Ada the row kernels then spill.
"""

from __future__ import annotations

import re
from dataclasses import replace
from functools import cache
from importlib.metadata import version
from types import FunctionType
from typing import Any

from cuda.bindings import nvjitlink, nvvm
from numba import cuda
from numba.cuda import types

from normkit._cache import sources
from normkit._cache.store import Entry
from normkit._cuda.kernels.arguments import SCALARS, STREAMED, Specialization
from normkit._cuda.language.tiles import PointerType

Capability = tuple[int, int]
OLDEST = (8, 0)
# All that the kernels import, and this file.
SOURCES = "_cache", "_core", "_cuda.kernels", "_cuda.language", "_cuda.runtime.compile", "_math"
_SOURCE_DIGEST = sources.digest(*SOURCES)


def entry_name(variant: Specialization) -> str:
    """As a profiler shows it."""
    epilogue = filter(None, ("skip" * variant.skip, variant.activation))
    return "_".join(["normkit", variant.build.__name__, *sorted(variant.options), *epilogue])


def symbol(code: bytes) -> bytes:
    """The kernel's name in its code, as Numba has mangled it."""
    return re.findall(rb"_ZN\d+normkit_\w+", code)[0]


def to_ir(variant: Specialization, arguments: tuple[Any, ...]) -> bytes:
    """It links for any supported GPU. Only the types of `arguments` matter."""
    fields = [
        getattr(types, SCALARS[name])
        if name in SCALARS
        else PointerType(variant.pointer_dtype(name), name in STREAMED)
        for name in variant.buffers._fields
    ]
    buffers = types.NamedTuple(fields, variant.buffers)
    signature = (buffers, *map(cuda.typing.typeof.typeof, arguments))
    source = variant.build(variant).py_func
    kernel = FunctionType(source.__code__, source.__globals__, closure=source.__closure__)
    kernel.__module__, kernel.__qualname__ = entry_name(variant), "kernel"
    options = {"cc": OLDEST, "launch_bounds": variant.bounds}
    return cuda.compile(kernel, signature, device=False, abi="numba", output="ltoir", **options)[0]


def link(ir: bytes, capability: Capability, output: str = "cubin") -> tuple[bytes, str]:
    """The machine code, and the assembler's report on its registers and stack. Or the "ptx"."""
    options = ["-arch=sm_{}{}".format(*capability), "-lto", "-no-cache"]
    options += ["-ptx"] if output == "ptx" else ["-Xptxas=-v", "-verbose"]

    def read(what: str) -> bytes:
        content = bytearray(getattr(nvjitlink, f"get_{what}_size")(linker))
        getattr(nvjitlink, f"get_{what}")(linker, content)
        return bytes(content)

    linker = nvjitlink.create(len(options), options)
    try:
        nvjitlink.add_data(linker, nvjitlink.InputType.LTOIR, ir, len(ir), "normkit")
        nvjitlink.complete(linker)
        return read(f"linked_{output}"), read("info_log").decode()
    except nvjitlink.nvJitLinkError as error:
        log = read("error_log").decode().strip("\0\n")
        raise RuntimeError(
            "nvJitLink {}.{} cannot link a kernel for sm_{}{}: ".format(
                *nvjitlink.version(), *capability
            )
            + f"{log or error}\nIt must be at least as new as NVVM, which compiled the kernel. "
            "normkit's extra cu13, or cu12, installs both from one release."
        ) from error
    finally:
        nvjitlink.destroy(linker)


def cache_entry(variant: Specialization, target: str) -> Entry:
    constants = replace(variant, build=entry_name(variant), options=frozenset())  # type: ignore[arg-type]
    return Entry(f"{entry_name(variant)} for {target}", constants, _SOURCE_DIGEST, _tools())


def machine_code(
    variant: Specialization, arguments: tuple[Any, ...], capability: Capability
) -> bytes:
    entry = cache_entry(variant, "sm_{}{}".format(*capability))
    if (code := entry.load()) is None:
        code, _ = link(to_ir(variant, arguments), capability)
        entry.save(code)
    return code


@cache
def _tools() -> tuple[Any, ...]:
    return version("numba-cuda"), nvvm.version(), nvvm.ir_version(), nvjitlink.version()
