"""Shares a kernel's tasks among threads.

All kernels hand their tasks, as function pointers, to a team, such as the small `parallel=True`
function here. So a kernel is compiled once for serial and parallel use, and small calls start no
threads.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import prange
from numba.core import cgutils, types
from numba.extending import intrinsic

from normkit._cpu.kernels.job import CALL, SETTINGS, Job
from normkit._cpu.simd.memory import fence
from normkit._cpu.simd.vector import I32, I64, Value, builder, call, either, emitting, loop, minimum
from normkit._native.objects import word

# task(arguments, first item, last item, thread), and team(task, arguments, items, threads)
_FUNCTION = ir.FunctionType(ir.VoidType(), [I64] * 4)
TEAM_SIGNATURE = types.void(*[types.int64] * 4)


def team(task: int, arguments: int, items: int, threads: int) -> None:
    outside = _limit_pool(arguments)
    for thread in prange(threads):
        _run(task, arguments, items, threads, thread)
    _set_pool_size(outside)


def job_cap(arguments: Value) -> Value:
    """How many threads to start.

    Fewer would do for a small job, but OpenMP ends and restarts threads as the count changes.
    """
    job = Value(builder().load(word(arguments, 0)))
    return Value(builder().load(word(job, [*SETTINGS, *CALL].index("cap"))))


def run_share(work: Sequence[Value], thread: Value) -> None:
    """One thread's items. `work` is the team's arguments."""
    task, arguments, items, threads = work
    first, last = items * thread // threads, items * (thread + 1) // threads
    function = builder().inttoptr(task.ir, _FUNCTION.as_pointer())
    builder().call(function, [value.ir for value in (arguments, first, last, thread)])
    fence()


@intrinsic
def _limit_pool(typing_context: Any, arguments: Any) -> Any:
    """Lower this thread's Numba thread count to the job's cap, and return what it was."""

    def generate(context: Any, emit: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        with emitting(emit):
            cap = job_cap(Value(values[0]))
            before = Value(call("get_num_threads", I64)).to(I32).to(I64)
            call("set_num_threads", ir.VoidType(), minimum(cap, before).to(I32).ir)
        return before.ir

    return types.int64(types.int64), generate


@intrinsic
def _set_pool_size(typing_context: Any, count: Any) -> Any:
    def generate(context: Any, emit: ir.IRBuilder, signature: Any, values: Any) -> None:
        with emitting(emit):
            call("set_num_threads", ir.VoidType(), emit.trunc(values[0], I32))

    return types.void(types.int64), generate


@intrinsic
def _run(context: Any, task: Any, arguments: Any, items: Any, threads: Any, thread: Any) -> Any:
    def generate(context: Any, emit: ir.IRBuilder, signature: Any, values: Any) -> None:
        with emitting(emit):
            run_share([Value(value) for value in values[:4]], Value(values[4]))

    return types.void(*[types.int64] * 5), generate


@intrinsic
def fence_stores(typing_context: Any) -> Any:
    def generate(context: Any, emit: ir.IRBuilder, signature: Any, values: Any) -> None:
        with emitting(emit):
            fence()

    return types.void(), generate


def share(
    job: Job,
    threads: Value,
    items: Value,
    work: Callable[..., None],
    *values: Value,
    backwards: bool = False,
) -> None:
    """Call `work(job, item, thread, *values)` for each item, on up to `threads` threads.

    It is compiled into a function of its own, so it can use no other values of its caller. A
    second pass that goes `backwards` starts with what is still in each thread's cache.
    """
    emit = builder()
    # The job is the first of the arguments, where a team can find it.
    arguments = Value(emit.ptrtoint(cgutils.alloca_once(emit, I64, 1 + len(values)), I64))
    for number, value in enumerate((job.address, *values)):
        emit.store(value.ir, word(arguments, number))

    task = ir.Function(emit.module, _FUNCTION, emit.module.get_unique_name("task"))
    task.linkage = "internal"
    task.attributes.add("noinline")
    inner = ir.IRBuilder(task.append_basic_block())
    address, first, last, thread = map(Value, task.args)
    with emitting(inner):
        given = [Value(inner.load(word(address, number))) for number in range(1 + len(values))]
        own = job.at(given[0])
        for item in loop(first, last):
            work(own, first + last - 1 - item if backwards else item, thread, *given[1:])
    inner.ret_void()

    for parallel in either((threads > 1) & (items > 1)):
        if parallel:
            start = emit.inttoptr(job.team.ir, _FUNCTION.as_pointer())
            emit.call(start, [emit.ptrtoint(task, I64), arguments.ir, items.ir, threads.ir])
        else:
            emit.call(task, [arguments.ir, I64(0), items.ir, I64(0)])
