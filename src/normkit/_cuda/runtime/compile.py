"""From a kernel variant to machine code, through a disk cache."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import tempfile
from dataclasses import replace
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numba
from cuda.bindings import nvjitlink
from numba import cuda
from numba.cuda import types
from numba.misc.appdirs import user_cache_dir

from normkit._cuda.kernels.arguments import STREAMED, Specialization
from normkit._cuda.language.tiles import PointerType

Capability = tuple[int, int]


def entry_name(variant: Specialization) -> str:
    """As a profiler shows it."""
    return "_".join(["normkit", variant.build.__name__, *sorted(variant.options)])


def to_ptx(variant: Specialization, arguments: tuple[Any, ...], capability: Capability) -> str:
    """Only the types of `arguments` matter."""
    names = variant.buffers._fields[:-1]
    pointers = [PointerType(variant.pointer_dtype(name), name in STREAMED) for name in names]
    buffers = types.NamedTuple([*pointers, types.uint64], variant.buffers)
    signature = (buffers, *map(cuda.typing.typeof.typeof, arguments))
    kernel = variant.build(variant).py_func
    ptx, _ = cuda.compile_ptx(kernel, signature, cc=capability, launch_bounds=variant.bounds)
    return ptx.replace(re.findall(r"\.entry (\w+)", ptx)[0], entry_name(variant))


def assemble(ptx: str, capability: Capability) -> tuple[bytes, str]:
    """The machine code, and the assembler's report on its registers and stack."""
    options = ["-arch=sm_{}{}".format(*capability), "-Xptxas=-v", "-verbose", "-no-cache"]
    linker = nvjitlink.create(len(options), options)
    try:
        source = ptx.encode()
        nvjitlink.add_data(linker, nvjitlink.InputType.PTX, source, len(source), "normkit")
        nvjitlink.complete(linker)
        code = bytearray(nvjitlink.get_linked_cubin_size(linker))
        report = bytearray(nvjitlink.get_info_log_size(linker))
        nvjitlink.get_linked_cubin(linker, code)
        nvjitlink.get_info_log(linker, report)
    finally:
        nvjitlink.destroy(linker)
    return bytes(code), report.decode()


@cache
def _environment() -> bytes:
    here = Path(__file__).parents[1]
    borrowed = [here.parent / name for name in ("_math/dropout.py", "_calls/running.py")]
    sources = [*here.glob("kernels/*.py"), *here.glob("language/*.py"), Path(__file__), *borrowed]
    tools = version("numba-cuda"), nvjitlink.version()
    return repr(tools).encode() + b"".join(source.read_bytes() for source in sorted(sources))


def machine_code(
    variant: Specialization, arguments: tuple[Any, ...], capability: Capability
) -> bytes:
    """A cache file is named after all that its code depends on, and begins with its checksum."""
    constants = replace(variant, build=entry_name(variant), options=frozenset())  # type: ignore[arg-type]
    key = _environment() + repr((constants, capability)).encode()
    folder = Path(numba.config.CACHE_DIR or user_cache_dir("numba", False), "normkit-cuda")
    path = folder / hashlib.sha256(key).hexdigest()[:32]
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(stored[32:]).digest() == stored[:32]:
            return stored[32:]
    code, _ = assemble(to_ptx(variant, arguments, capability), capability)
    with contextlib.suppress(OSError):  # no folder is writable, or the disk is full
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
            file.write(hashlib.sha256(code).digest() + code)
        os.replace(file.name, path)
    return code
