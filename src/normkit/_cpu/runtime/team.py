"""The parallel loop of every CPU kernel, on Numba's threading layer."""

from __future__ import annotations

from functools import cache
from typing import Any

from numba import cfunc, njit, prange

from normkit._cpu.kernels.tasks import TEAM_SIGNATURE, job_word, run_items
from normkit._cpu.runtime.floats import standard_floats
from normkit._cpu.simd.compile import compiled
from normkit._cpu.simd.vector import I32, I64, VOID, Value, minimum, vector_function
from normkit._cpu.simd.words import c_call
from normkit._native.objects import forever


@vector_function
def _run_items(*work: Value) -> None:
    with standard_floats():
        run_items(*work)


@njit(parallel=True, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)
def run_in_parallel(task: int, arguments: int, items: int, threads: int) -> None:
    for thread in prange(threads):
        _run_items(task, arguments, items, threads, thread)


@cache
def numba_team() -> Any:
    """`run_in_parallel` as a C function, which kernels call by its address."""
    return forever(compiled(cfunc, _team, TEAM_SIGNATURE, error_model="numpy"))


def _team(task: int, arguments: int, items: int, threads: int) -> None:
    outside = _limit_pool(arguments)
    run_in_parallel(task, arguments, items, threads)
    _set_pool_size(outside)


@vector_function
def _limit_pool(arguments: Value) -> Value:
    """Lower this thread's Numba thread count to the job's cap, and return what it was.

    Fewer would do for a small job, but OpenMP ends and restarts threads as the count changes.
    Numba's own functions for this would keep the team out of the disk cache.
    """
    before = c_call("get_num_threads", I64).to(I32).to(I64)
    c_call("set_num_threads", VOID, minimum(job_word(arguments, "cap"), before).to(I32))
    return before


@vector_function
def _set_pool_size(count: Value) -> None:
    c_call("set_num_threads", VOID, count.to(I32))
