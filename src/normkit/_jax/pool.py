"""A `team` for the CPU kernels on XLA's own threads, so that no second pool competes with them.

XLA's threads may be busy, and a helper may start late or after the work is done. So the caller
waits only for chunks that a helper has claimed, and whoever leaves last frees the shared block.
"""

from __future__ import annotations

from typing import Any

from numba import njit

from normkit._cpu.runtime.team import fence_stores
from normkit._cpu.simd.compile import OPTIONS
from normkit._native.xla import (
    API,
    PROCESS,
    acquire,
    call,
    fegetenv,
    fesetenv,
    fetch_add,
    free,
    malloc,
    process_address,
    stack,
    struct,
    view,
    words,
)

_NO_WRAPPERS: Any = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, **OPTIONS}
compiled_part = njit(**_NO_WRAPPERS)

# A block is this struct, then counters that have a cache line each. Thread t starts on the chunks
# of counter _CLAIMED + t, so that it meets the same data in each pass, and then helps the others.
_WORK = struct("task arguments items threads")
_JOINED, _LEFT, _DONE, _CLAIMED = 1, 2, 3, 4
_CHUNKS = 16  # for each thread
_LINE = 64
FLOATS_OFFSET = PROCESS.fields["floats"][1]  # type: ignore[index]


def team(task: int, arguments: int, items: int, threads: int) -> None:
    job = words(words(arguments)[0])  # the handler leaves XLA's API and context before the job
    api, context = job[-2], job[-1]
    threads = min(threads, items)
    block = malloc(_LINE * (_CLAIMED + threads))
    if not block:
        call(task, (arguments, 0, items, 0))
        return
    work = view(block, _WORK)
    work.task, work.arguments, work.items, work.threads = task, arguments, items, threads
    for counter in range(_JOINED, _CLAIMED + threads):
        words(block + _LINE * counter)[0] = 0

    helper = view(process_address(), PROCESS).helper
    for _ in range(threads - 1):
        if not succeeds(api, view(api, API).pool_schedule, (context, helper, block)):
            _leave(block)
    _work(block, 0)
    while acquire(block + _LINE * _DONE) < threads * _CHUNKS:
        pass
    _leave(block)


def helper(block: int) -> None:
    before = stack(8)
    use_python_floats(before)
    _work(block, 1 + fetch_add(block + _LINE * _JOINED, 1))
    fesetenv(before)
    _leave(block)


@compiled_part
def _work(block: int, thread: int) -> None:
    work, done = view(block, _WORK), 0
    chunks = work.threads * _CHUNKS
    for turn in range(work.threads):
        owner = (thread + turn) % work.threads
        while True:
            claimed = fetch_add(block + _LINE * (_CLAIMED + owner), 1)
            if claimed >= _CHUNKS:
                break
            chunk = owner * _CHUNKS + claimed
            first, last = work.items * chunk // chunks, work.items * (chunk + 1) // chunks
            call(work.task, (work.arguments, first, last, thread))
            done += 1
    fence_stores()
    fetch_add(block + _LINE * _DONE, done)


@compiled_part
def _leave(block: int) -> None:
    threads = view(block, _WORK).threads
    if fetch_add(block + _LINE * _LEFT, 1) == threads - 1:
        free(block)


@compiled_part
def use_python_floats(before: int) -> None:
    """XLA flushes subnormal numbers to 0, and the kernels' error bounds need them."""
    fegetenv(before)
    fesetenv(process_address() + FLOATS_OFFSET)


@compiled_part
def request(function: int, fields: tuple[int, ...]) -> int:
    """Call a function of XLA's API. Each takes a struct: its size, no extension, and `fields`."""
    address = stack(8)
    arguments = words(address)
    arguments[0], arguments[1] = 8 * (2 + len(fields)), 0
    for index in range(len(fields)):
        arguments[2 + index] = fields[index]
    return call(function, (address,))


@compiled_part
def succeeds(api: int, function: int, fields: tuple[int, ...]) -> bool:
    error = request(function, fields)
    if error:
        request(view(api, API).error_destroy, (error,))
    return error == 0
