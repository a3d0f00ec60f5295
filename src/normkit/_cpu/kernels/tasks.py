"""Turns a kernel's loop into tasks, which a *team* of threads can run.

The job has the team as a function pointer. So a kernel is compiled once for serial and parallel
use, and small calls start no threads.
"""

from __future__ import annotations

from collections.abc import Callable

from llvmlite import ir
from numba.core import types

from normkit._cpu.kernels.job import HEAD, Job
from normkit._cpu.simd.machine import LINE
from normkit._cpu.simd.memory import fence
from normkit._cpu.simd.vector import I64, VOID, Value, builder, either, emitting, loop
from normkit._cpu.simd.words import c_call, read, stack, write

# task(arguments, first item, last item, thread), and team(task, arguments, items, threads)
_FUNCTION = ir.FunctionType(VOID, [I64] * 4)
TEAM_SIGNATURE = types.void(*[types.int64] * 4)


def run_tasks(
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
    words, split = (job.address, *job.context, *values), 1 + len(job.context)
    arguments = stack(len(words))
    for number, value in enumerate(words):
        write(arguments, number, value)

    task = ir.Function(emit.module, _FUNCTION, emit.module.get_unique_name("task"))
    task.linkage = "internal"
    task.attributes.add("noinline")
    if (
        job.variant.activation
    ):  # these spill vectors, and one across two pages costs many times more
        task.attributes.alignstack = LINE
    inner = ir.IRBuilder(task.append_basic_block())
    address, first, last, thread = map(Value, task.args)
    with emitting(inner):
        given = [read(address, number) for number in range(len(words))]
        own = job.at(*given[:split])
        for item in loop(first, last):
            work(own, first + last - 1 - item if backwards else item, thread, *given[split:])
    inner.ret_void()

    for parallel in either((threads > 1) & (items > 1)):
        if parallel:
            c_call(job.team, VOID, Value(emit.ptrtoint(task, I64)), arguments, items, threads)
        else:
            emit.call(task, [arguments.ir, I64(0), items.ir, I64(0)])


def job_word(arguments: Value, name: str) -> Value:
    """For a team: a word of the job's head."""
    return read(read(arguments, 0), HEAD[name])


def run_items(task: Value, arguments: Value, items: Value, threads: Value, thread: Value) -> None:
    """For a team: all that falls to one thread."""
    c_call(
        task, VOID, arguments, items * thread // threads, items * (thread + 1) // threads, thread
    )
    fence()
