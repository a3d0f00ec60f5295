"""Shares out a team's items in chunks, among the caller and helpers that may come late or never.

The caller waits only for chunks that a helper has claimed, and whoever leaves last frees the shared
block. All of this is vector code.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial

from normkit._cpu.runtime.floats import standard_floats
from normkit._cpu.simd.machine import ARM, LINE, X86
from normkit._cpu.simd.memory import fence
from normkit._cpu.simd.vector import (
    I32,
    I64,
    VOID,
    Cell,
    Value,
    constant,
    either,
    loop,
    minimum,
    repeat,
    when,
)
from normkit._cpu.simd.words import Record, acquire, c_call, fetch_add, structure, write

# A block is this struct, then counters that have a cache line each. Thread t starts on the chunks
# of counter _CLAIMED + t, so that it meets the same data in each pass, and then helps the others.
_Work = structure(task=int, arguments=int, items=int, threads=int)
_JOINED, _LEFT, _DONE, _CLAIMED = 1, 2, 3, 4
_CHUNKS = 16  # for each thread
_PATIENCE = 2**12  # pauses, after which a waiting thread offers its core to others


def lead(
    task: Value,
    arguments: Value,
    items: Value,
    threads: Value,
    recruits: Callable[[Value, Value], Value],
) -> None:
    """Run all items. `recruits(block, thread)` says whether a helper will `assist` or `leave`."""
    threads = minimum(threads, items)
    block = c_call("malloc", I64, LINE * (_CLAIMED + threads))
    for no_memory in either(block == 0):
        if no_memory:
            c_call(task, VOID, arguments, 0, items, 0)
            continue
        work = Record(_Work, block)
        work.task, work.arguments, work.items, work.threads = task, arguments, items, threads
        for counter in loop(_JOINED, _CLAIMED + threads):
            write(block + LINE * counter, 0, 0)
        for thread in loop(1, threads):
            with when(~recruits(block, thread)):
                leave(block)
        _work(block, constant(0))
        wait_while(lambda: acquire(block + LINE * _DONE) < threads * _CHUNKS)
        leave(block)


def next_thread(block: Value) -> Value:
    """A number for a helper that has none of its own."""
    return 1 + fetch_add(block + LINE * _JOINED, 1)


def assist(block: Value, thread: Value) -> None:
    with standard_floats():
        _work(block, thread)
    leave(block)


def leave(block: Value) -> None:
    threads = Record(_Work, block).threads  # another thread may free it after the next line
    with when(fetch_add(block + LINE * _LEFT, 1) == threads - 1):
        c_call("free", VOID, block)


def _work(block: Value, thread: Value) -> None:
    work, done, chunk = Record(_Work, block), Cell(0), Cell(0)
    chunks = work.threads * _CHUNKS

    def claims(owner: Value) -> Value:
        claimed = fetch_add(block + LINE * (_CLAIMED + owner), 1)
        chunk.value = owner * _CHUNKS + claimed
        return claimed < _CHUNKS

    for turn in loop(0, work.threads):
        for _ in repeat(partial(claims, (thread + turn) % work.threads)):
            first, last = (work.items * (chunk.value + end) // chunks for end in (0, 1))
            c_call(work.task, VOID, work.arguments, first, last, thread)
            done.value += 1
    fence()
    fetch_add(block + LINE * _DONE, done.value)


def wait_while(condition: Callable[[], Value]) -> None:
    """For short waits. The thread that is waited for may need this very core."""
    pauses = Cell(0)
    for _ in repeat(condition):
        pause()
        pauses.value += 1
        with when(pauses.value > _PATIENCE):
            c_call("SwitchToThread" if os.name == "nt" else "sched_yield", I32)


def pause() -> None:
    """Idle for some tens of cycles."""
    if X86:
        c_call("llvm.x86.sse2.pause", VOID)
    elif ARM:
        c_call("llvm.aarch64.isb", VOID, constant(15, I32))
