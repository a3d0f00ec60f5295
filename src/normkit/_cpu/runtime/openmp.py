"""A team on an OpenMP runtime's own entry point, which is what a C compiler would call."""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import numba
from llvmlite import binding, ir

from normkit._cpu.kernels.tasks import TEAM_SIGNATURE, job_word, run_items
from normkit._cpu.runtime.floats import standard_floats
from normkit._cpu.simd.compile import OPTIONS, compiled
from normkit._cpu.simd.vector import I32, I64, VOID, Value, builder, emitting, loop, vector_function
from normkit._cpu.simd.words import c_call, read, stack, symbol, write
from normkit._native.objects import forever

_QUERIES = ("omp_get_thread_num", "omp_get_num_threads")
_GNU = ("GOMP_parallel",)
_LLVM = ("__kmpc_fork_call", "__kmpc_push_num_threads", "__kmpc_global_thread_num")  # and Intel's
_SOFT_PAUSE = 1


class _Location(ctypes.Structure):
    """LLVM's `ident_t`: four words, of which the second has flags, and a place in the source."""

    _fields_ = (("words", ctypes.c_int32 * 4), ("source", ctypes.c_char_p))


_LOCATION = forever(_Location((0, 2, 0, 0), b";normkit;team;0;0;;"))


def is_llvms(runtime: Any) -> bool:
    return hasattr(runtime, _LLVM[0])


def hosts_runtime() -> Any:
    """PyTorch's runtime, or on Linux any that a library has loaded for the whole process."""
    if sys.platform == "linux":
        return _runtime_in(None)
    if (pytorch := sys.modules.get("torch._C")) is None:
        return None
    # Windows does not look for a symbol among a library's dependencies.
    return _runtime_in("libiomp5md.dll" if os.name == "nt" else pytorch.__file__)


def _runtime_in(path: str | None) -> Any:
    with suppress(OSError):
        library = _library(path)
        if hasattr(library, _GNU[0]) or is_llvms(library):
            return library
    return None


_library = cache(ctypes.CDLL)


def end_threads_before_forks(runtime: Any) -> None:
    """Or other users of GNU's runtime, such as PyTorch, hang in the child. LLVM's minds forks."""
    if not is_llvms(runtime) and hasattr(runtime, "omp_pause_resource_all"):
        os.register_at_fork(before=lambda: runtime.omp_pause_resource_all(_SOFT_PAUSE))


def direct_team(runtime: Any) -> Any:
    entries, team = (_LLVM, _llvm_team) if is_llvms(runtime) else (_GNU, _gnu_team)
    for name in (*entries, *_QUERIES):
        binding.add_symbol(f"normkit_{name}", ctypes.cast(runtime[name], ctypes.c_void_p).value)
    binding.add_symbol("normkit_location", ctypes.addressof(_LOCATION))
    end_threads_before_forks(runtime)
    return forever(compiled(numba.cfunc, team, TEAM_SIGNATURE, **OPTIONS))


def _gnu_team(task: int, arguments: int, items: int, threads: int) -> None:
    _gnu_fork_and_join(task, arguments, items, threads)


def _llvm_team(task: int, arguments: int, items: int, threads: int) -> None:
    _llvm_fork_and_join(task, arguments, items, threads)


@vector_function
def _gnu_fork_and_join(*work: Value) -> None:
    member, packed, size = _region(work, unused_arguments=0)
    c_call("normkit_GOMP_parallel", VOID, member, packed, size, Value(I32(0)))


@vector_function
def _llvm_fork_and_join(*work: Value) -> None:
    member, packed, size = _region(work, unused_arguments=2)
    location = symbol("normkit_location")
    caller = c_call("normkit___kmpc_global_thread_num", I32, location)
    c_call("normkit___kmpc_push_num_threads", VOID, location, caller, size)
    # Apple silicon passes variable arguments differently, so the type must say that it has them.
    kind = ir.FunctionType(VOID, [I64, I32, member.ir.type], var_arg=True)
    fork = ir.Function(builder().module, kind, "normkit___kmpc_fork_call")
    builder().call(fork, [location.ir, I32(1), member.ir, packed.ir])


def _region(work: Sequence[Value], unused_arguments: int) -> tuple[Value, Value, Value]:
    """The function that each thread runs, its last argument, and how many threads to ask for."""
    packed = stack(len(work))
    for number, value in enumerate(work):
        write(packed, number, value)
    kind = ir.FunctionType(VOID, [I64] * (unused_arguments + 1))
    member = ir.Function(builder().module, kind, "member")
    member.linkage = "internal"
    with emitting(ir.IRBuilder(member.append_basic_block())):
        task, arguments, items, threads = (
            read(Value(member.args[-1]), n) for n in range(len(work))
        )
        own, present = (c_call(f"normkit_{name}", I32).to(I64) for name in _QUERIES)
        with standard_floats():
            for thread in loop(own, threads, present):  # the runtime may grant fewer than asked
                run_items(task, arguments, items, threads, thread)
        builder().ret_void()
    # Fewer would do for a small job, but OpenMP ends and restarts threads as the count changes.
    return Value(member), packed, job_word(work[1], "cap").to(I32)
