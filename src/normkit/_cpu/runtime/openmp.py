"""The one exception to `team.py`: a team on GNU OpenMP's own entry point. It has two reasons.

- Once Numba's layer over this runtime has run, it kills every forked child that launches parallel
  code. A program whose workers do so would break as soon as its parent process called normkit.
- PyTorch's threads are this runtime's, and spin after each of its operations. Those of a second
  pool would compete with them for the cores.
"""

from __future__ import annotations

import ctypes
from typing import Any

import numba
from llvmlite import binding, ir

from normkit._cpu.kernels.tasks import TEAM_SIGNATURE, job_word, run_items
from normkit._cpu.simd.compile import OPTIONS, compiled
from normkit._cpu.simd.vector import I32, I64, VOID, Value, builder, emitting, loop, vector_function
from normkit._cpu.simd.words import c_call, read, stack, write

_USED = ("GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads")


def is_global() -> bool:
    """Whether a library such as PyTorch has loaded GNU OpenMP for the whole process."""
    return hasattr(ctypes.CDLL(None), "GOMP_parallel")


def gnu_runtime() -> Any:
    """The GNU OpenMP runtime that Numba binds to, if any. One that is already global wins."""
    try:
        from numba.np.ufunc import omppool
    except ImportError:
        return None
    if omppool.openmp_vendor != "GNU":
        return None
    return ctypes.CDLL(None if is_global() else omppool.__file__)


def direct_team(runtime: Any) -> Any:
    for name in _USED:
        address = ctypes.cast(getattr(runtime, name), ctypes.c_void_p).value
        binding.add_symbol(f"normkit_{name}", address)
    return compiled(numba.cfunc, _team, TEAM_SIGNATURE, **OPTIONS)


def _team(task: int, arguments: int, items: int, threads: int) -> None:
    _fork_and_join(task, arguments, items, threads)


@vector_function
def _fork_and_join(*work: Value) -> None:
    packed = stack(len(work))
    for number, value in enumerate(work):
        write(packed, number, value)
    member = ir.Function(builder().module, ir.FunctionType(VOID, [I64]), "member")
    member.linkage = "internal"
    with emitting(ir.IRBuilder(member.append_basic_block())):
        task, arguments, items, threads = (read(Value(member.args[0]), n) for n in range(len(work)))
        own, present = (c_call(f"normkit_{name}", I32).to(I64) for name in _USED[1:])
        for thread in loop(own, threads, present):  # the runtime may grant fewer than asked
            run_items(task, arguments, items, threads, thread)
        builder().ret_void()
    # Fewer would do for a small job, but OpenMP ends and restarts threads as the count changes.
    cap = job_word(work[1], "cap").to(I32)
    c_call("normkit_GOMP_parallel", VOID, Value(member), packed, cap, Value(I32(0)))
