"""The function that XLA calls. It runs a CPU kernel on XLA's buffers, without Python.

XLA's threads may still run while Python shuts down, so all that they read or run is kept for good.
A compiled program names its kernel by a key, never by an address, so it is safe to cache or export.
"""

from __future__ import annotations

import ctypes
import hashlib
import mmap
import threading
from functools import cache
from pathlib import Path
from typing import Any

import jax
import numba
import numpy as np
from llvmlite import binding

from normkit._core.backend import Problem
from normkit._core.operands import names
from normkit._cpu.kernels.job import HEAD, MOST_BUFFERS
from normkit._cpu.runtime import rescue
from normkit._cpu.runtime.kernels import Pass
from normkit._cpu.runtime.launch import launch
from normkit._cpu.runtime.threads import THREADS, ThreadState
from normkit._cpu.simd.compile import OPTIONS, compiled
from normkit._cpu.simd.vector import (
    I32,
    I64,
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
from normkit._cpu.simd.words import Record, c_call, read, stack, structure, symbol, write
from normkit._jax.pool import xla_team
from normkit._native import xla
from normkit._native.objects import forever

TARGET = "normkit"
# For each of XLA's operands and then each result, `places` has the number of the kernel's buffer
# that it is, and its size in bytes. The seed and the scratch count as two more buffers.
_Entry = structure(
    next=int,
    key=int,
    kernel=int,
    head=int,
    places=int,
    rescue=int,
    rescue_plan=int,
    repeat_kernel=int,
    repeat_head=int,
)
_SEED, _SCRATCH = MOST_BUFFERS, MOST_BUFFERS + 1
_BUCKETS = 1024
_HUGE_PAGES = getattr(mmap, "MADV_HUGEPAGE", 0)
_HUGE_PAGE = 2**21
_MESSAGES = {
    "unknown": "this program calls a normkit kernel that is not loaded: "
    "lower it again in this process, under the same thread cap",
    "no_memory": rescue.NO_MEMORY,
}
_lock = threading.Lock()
_buckets = forever((ctypes.c_int64 * _BUCKETS)())  # each is a linked list of entries
_calls: dict[int, _CustomCall] = forever({})


def _handler(frame: int) -> int:
    return _handle(frame)


@vector_function
def _handle(address: Value) -> Value:
    frame, error, asks_version = Record(xla.CallFrame, address), Cell(0), Cell(0)
    extension = Record(xla.MetadataExtension, frame.extension)
    with when(frame.extension != 0), when(extension.base.type == xla.METADATA_EXTENSION):
        metadata, asks_version.value = Record(xla.Metadata, extension.metadata), 1
        version, metadata.traits, metadata.state.id = metadata.version, 0, 0
        version.size, version.extension = ctypes.sizeof(xla.Version), 0
        version.major, version.minor = xla.MAJOR, xla.MINOR
    with when(asks_version.value == 0):
        entry = _find(read(Record(xla.Scalar, read(frame.attributes.items, 0)).value, 0))
        for found in either(entry.address != 0):
            if found:
                with when(~_runs(entry, frame)):
                    error.value = _error(frame, "no_memory", xla.RESOURCE_EXHAUSTED)
            else:
                error.value = _error(frame, "unknown", xla.FAILED_PRECONDITION)
    return error.value


def _error(frame: Record, name: str, code: int) -> Value:
    return xla.request(frame, "error_create", message=symbol(f"normkit_{name}"), code=code)


def _find(key: Value) -> Record:
    found, following = Cell(0), Cell(read(symbol("normkit_buckets"), key % _BUCKETS))
    for _ in repeat(lambda: (following.value != 0) & (found.value == 0)):
        entry = Record(_Entry, following.value)
        with when(entry.key == key):
            found.value = entry.address
        following.value = entry.next
    return Record(_Entry, found.value)


def _runs(entry: Record, frame: Record) -> Value:
    """False if memory ran out."""
    buffers, seed = _buffers(entry.places, frame), Cell(0)
    with when(read(buffers, _SEED) != 0):
        seed.value = read(read(buffers, _SEED), 0)
    cap = Record(ThreadState, symbol("normkit_threads")).cap  # it may have been lowered since
    threads = Cell(minimum(read(entry.head, HEAD["threads"]), cap))
    with when(threads.value > 1):
        count = stack(1)
        for pooled in either(xla.succeeds(frame, "pool_threads", count=count)):
            threads.value = minimum(threads.value, read(count, 0)) if pooled else 1
    call = {"seed": seed.value, "scratch": read(buffers, _SCRATCH), "threads": threads.value}
    alarm, done = launch(entry.kernel, entry.head, buffers, pool=frame.address, **call), Cell(1)
    with when(alarm != 0):
        job = entry.repeat_kernel, entry.repeat_head, buffers, call["seed"], call["scratch"]
        done.value = c_call(entry.rescue, I64, entry.rescue_plan, alarm, *job)
    return done.value != 0


def _buffers(places: Value, frame: Record) -> Value:
    buffers, place = stack(_SCRATCH + 1), Cell(places)
    for index in loop(0, _SCRATCH + 1):
        write(buffers, index, 0)
    for given, are_results in ((frame.operands, False), (frame.results, True)):
        for index in loop(0, given.count):
            data = Record(xla.Buffer, read(given.items, index)).data
            write(buffers, read(place.value, 0), data)
            if are_results and _HUGE_PAGES:
                _ask_for_huge_pages(data, read(place.value, 1))
            place.value += 16
    return buffers


def _ask_for_huge_pages(start: Value, size: Value) -> None:
    """As NumPy does. XLA's large results are fresh memory, whose faults cost more than the norm."""
    with when(size >= 2 * _HUGE_PAGE):
        first, last = (start + _HUGE_PAGE - 1) & -_HUGE_PAGE, (start + size) & -_HUGE_PAGE
        c_call("madvise", I32, first, last - first, constant(_HUGE_PAGES, I32))


@cache
def _start() -> int:
    """The address of the team."""
    xla.verify(Path(jax.ffi.include_dir()))
    team = xla_team()
    texts = {name: ctypes.create_string_buffer(text.encode()) for name, text in _MESSAGES.items()}
    symbols: dict[str, Any] = {"buckets": _buckets, "threads": THREADS, **texts}
    for name, value in symbols.items():
        binding.add_symbol(f"normkit_{name}", ctypes.addressof(forever(value)))
    handler = forever(compiled(numba.cfunc, _handler, numba.int64(numba.int64), **OPTIONS))
    jax.ffi.register_ffi_target(TARGET, jax.ffi.pycapsule(handler.ctypes), platform="cpu")
    return team.address


class _CustomCall:
    """One direction of one problem, as a job that lacks only XLA's addresses."""

    def __init__(self, direction: Pass, cap: int, team: int, sizes: dict[str, int]) -> None:
        head, self.scratch_bytes = direction.head(cap, team)
        repeat = direction if direction.variant.forward else direction.repeat()
        repeat_head, repeat_bytes = repeat.head(cap, team)
        self.scratch_bytes = max(self.scratch_bytes, repeat_bytes)
        numbers = {name: number for number, name in enumerate(names(direction.variant.operands))}
        places = [((numbers | {"seed": _SEED})[name], size) for name, size in sizes.items()]
        self._head = np.frombuffer(head, np.int64)
        self._places = np.array([*places, (_SCRATCH, self.scratch_bytes)], np.int64)
        self.entry = _Entry(
            kernel=direction.kernel, head=self._head.ctypes.data, places=self._places.ctypes.data
        )
        if not direction.variant.forward:
            self._repeat_head = np.frombuffer(repeat_head, np.int64)
            self.entry.repeat_kernel = repeat.kernel
            self.entry.repeat_head = self._repeat_head.ctypes.data
            self._rescue_plan = rescue.plan(direction.problem)
            self.entry.rescue = rescue.function().address
            self.entry.rescue_plan = ctypes.addressof(self._rescue_plan)


def register(problem: Problem, forward: bool, cap: int, sizes: dict[str, int]) -> tuple[int, int]:
    """The key of a call to TARGET, and the size in bytes of its last result, which is scratch.

    `sizes` has the bytes of the call's operands and other results, in order, by their names.
    """
    digest = hashlib.sha256(repr((problem, forward, cap, sizes)).encode()).digest()
    key = int.from_bytes(digest[:8]) >> 1
    with _lock:
        team = _start()
        if key not in _calls:
            call = _calls[key] = _CustomCall(Pass(problem, forward), cap, team, sizes)
            call.entry.key, call.entry.next = key, _buckets[key % _BUCKETS]
            _buckets[key % _BUCKETS] = ctypes.addressof(call.entry)
    return key, _calls[key].scratch_bytes
