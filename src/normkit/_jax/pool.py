"""A team for the CPU kernels on XLA's own threads, so that no second pool competes with them.

XLA's threads may be busy, and a helper may start late or after the work is done. So the caller
waits only for chunks that a helper has claimed, and whoever leaves last frees the shared block.
"""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import numba
from llvmlite import binding

from normkit._cpu.kernels.tasks import TEAM_SIGNATURE, job_word
from normkit._cpu.simd.compile import OPTIONS, compiled
from normkit._cpu.simd.machine import LINE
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
    vector_function,
    when,
)
from normkit._cpu.simd.words import (
    Record,
    acquire,
    c_call,
    fetch_add,
    stack,
    structure,
    symbol,
    write,
)
from normkit._native import xla
from normkit._native.objects import forever

# A block is this struct, then counters that have a cache line each. Thread t starts on the chunks
# of counter _CLAIMED + t, so that it meets the same data in each pass, and then helps the others.
_Work = structure(task=int, arguments=int, items=int, threads=int)
_JOINED, _LEFT, _DONE, _CLAIMED = 1, 2, 3, 4
_CHUNKS = 16  # for each thread
_FLOATS_WORDS = 8  # room for C's fenv_t
_floats = forever((ctypes.c_int64 * _FLOATS_WORDS)())


@cache
def xla_team() -> Any:
    """Its job's `pool` is XLA's call frame. Code from the disk cache finds the rest by name."""
    binding.add_symbol("normkit_floats", ctypes.addressof(_floats))
    compiled(numba.cfunc, _remember_floats, numba.void(), **OPTIONS).ctypes()
    helper = forever(compiled(numba.cfunc, _helper, numba.void(numba.int64), **OPTIONS))
    binding.add_symbol("normkit_xla_helper", helper.address)
    return compiled(numba.cfunc, _team, TEAM_SIGNATURE, **OPTIONS)


def _team(task: int, arguments: int, items: int, threads: int) -> None:
    _lead(task, arguments, items, threads)


def _helper(block: int) -> None:
    _help(block)


def _remember_floats() -> None:
    _save_floats()


@vector_function
def _lead(task: Value, arguments: Value, items: Value, threads: Value) -> None:
    frame, threads = Record(xla.CallFrame, job_word(arguments, "pool")), minimum(threads, items)
    block = c_call("malloc", I64, LINE * (_CLAIMED + threads))
    for no_memory in either(block == 0):
        if no_memory:
            c_call(task, VOID, arguments, 0, items, 0)
            continue
        work = Record(_Work, block)
        work.task, work.arguments, work.items, work.threads = task, arguments, items, threads
        for counter in loop(_JOINED, _CLAIMED + threads):
            write(block + LINE * counter, 0, 0)
        helper = symbol("normkit_xla_helper")
        for _ in loop(1, threads):
            with when(~xla.succeeds(frame, "pool_schedule", task=helper, data=block)):
                _leave(block)
        _work(block, constant(0))
        for _ in repeat(lambda: acquire(block + LINE * _DONE) < threads * _CHUNKS):
            pass
        _leave(block)


@vector_function
def _help(block: Value) -> None:
    with python_floats():
        _work(block, 1 + fetch_add(block + LINE * _JOINED, 1))
    _leave(block)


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


def _leave(block: Value) -> None:
    threads = Record(_Work, block).threads  # another thread may free it after the next line
    with when(fetch_add(block + LINE * _LEFT, 1) == threads - 1):
        c_call("free", VOID, block)


@vector_function
def _save_floats() -> None:
    c_call("fegetenv", I32, symbol("normkit_floats"))


@contextmanager
def python_floats() -> Iterator[None]:
    """Vector code. XLA flushes subnormal numbers to 0, and the kernels' error bounds need them."""
    before = stack(_FLOATS_WORDS)
    c_call("fegetenv", I32, before)
    c_call("fesetenv", I32, symbol("normkit_floats"))
    yield
    c_call("fesetenv", I32, before)
