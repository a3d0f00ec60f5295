"""The function that XLA calls. It runs a CPU kernel on XLA's buffers, without Python.

A compiled program names its kernel by a key, never by an address, so it is safe to cache or export.
"""

from __future__ import annotations

import ctypes
import hashlib
import inspect
import mmap
import threading
from functools import cache
from pathlib import Path
from types import FunctionType
from typing import Any

import jax
import numba
import numpy as np

from normkit._core.backend import Problem
from normkit._cpu.kernels.job import BUFFERS, JobType
from normkit._cpu.runtime.kernels import Pass
from normkit._cpu.runtime.team import TEAM_SIGNATURE
from normkit._cpu.simd.compile import OPTIONS, compiled
from normkit._jax import pool
from normkit._jax.pool import compiled_part, request, succeeds, use_python_floats
from normkit._native import xla
from normkit._native.xla import (
    API,
    BUCKETS,
    BUFFER,
    CALL_FRAME,
    EXTENSION,
    METADATA,
    PROCESS,
    SCALAR,
    call,
    fegetenv,
    fesetenv,
    madvise,
    process,
    process_address,
    stack,
    struct,
    view,
    words,
)

TARGET = "normkit"
# `job` has `length` words. For each of XLA's operands and then each result, `places` has the word
# that takes its address and its size in bytes. `threads` and `seed` are words' numbers too.
_LAUNCH = struct("next key kernel rescue job length places threads seed")
_STACK_WORDS = 128  # XLA's API and context, then the job
_MAJOR, _MINOR = xla.API_VERSION
_HUGE_PAGES = getattr(mmap, "MADV_HUGEPAGE", 0)
_HUGE_PAGE = 2**21
_UNKNOWN = ctypes.create_string_buffer(
    b"this program calls a normkit kernel that is not loaded: lower it again in this process"
)
_lock = threading.Lock()
_launches: dict[int, _Launch] = {}  # XLA may run a program at any time, so they stay for good


def _handle(address: int) -> int:
    frame = view(address, CALL_FRAME)
    if frame.extension and view(frame.extension, EXTENSION).type == xla.METADATA_EXTENSION:
        metadata = view(view(frame.extension, EXTENSION).metadata, METADATA)
        metadata.version_size, metadata.version_extension = 24, 0
        metadata.major, metadata.minor, metadata.traits, metadata.state_type = _MAJOR, _MINOR, 0, 0
        return 0

    key = words(view(words(frame.attrs)[0], SCALAR).value)[0]
    shared = view(process_address(), PROCESS)
    found = words(process_address())[key % BUCKETS]
    while found and view(found, _LAUNCH).key != key:
        found = view(found, _LAUNCH).next
    if not found:
        fields = shared.message, numba.int64(xla.FAILED_PRECONDITION)
        return request(view(frame.api, API).error_create, fields)

    launch, job = view(found, _LAUNCH), stack(_STACK_WORDS) + 16
    _fill(job, launch, frame)
    before = stack(8)
    use_python_floats(before)
    alarm = _run(launch.kernel, job)
    if alarm:
        call(launch.rescue, (key, job, alarm))
    fesetenv(before)
    return 0


@compiled_part
def _fill(address: int, launch: Any, frame: Any) -> None:
    job, places = words(address), words(launch.places)
    job[-2], job[-1] = frame.api, frame.context
    for word in range(launch.length):
        job[word] = words(launch.job)[word]
    for index in range(frame.arg_count):
        job[places[2 * index]] = view(words(frame.args)[index], BUFFER).data
    for index in range(frame.ret_count):
        data, place = view(words(frame.rets)[index], BUFFER).data, 2 * (frame.arg_count + index)
        job[places[place]] = data
        _ask_for_huge_pages(data, places[place + 1])
    if job[launch.seed]:
        job[launch.seed] = words(job[launch.seed])[0]
    if job[launch.threads] > 1:
        count = stack(1)
        pooled = succeeds(frame.api, view(frame.api, API).pool_threads, (frame.context, count))
        job[launch.threads] = min(job[launch.threads], words(count)[0] if pooled else 1)


@compiled_part
def _ask_for_huge_pages(start: int, size: int) -> None:
    """As NumPy does. XLA's large results are fresh memory, whose faults cost more than the norm."""
    if _HUGE_PAGES:  # noqa: SIM102  (Numba drops this branch where there is no madvise)
        if size >= 2 * _HUGE_PAGE:
            first = (start + _HUGE_PAGE - 1) & -_HUGE_PAGE
            madvise(first, ((start + size) & -_HUGE_PAGE) - first, _HUGE_PAGES)


@compiled_part
def _run(kernel: int, job: int) -> int:
    result = stack(2)
    call(kernel, (result, result + 8, job))  # Numba's convention: result, exception, arguments
    return words(result)[0]


def _remember_floats() -> None:
    fegetenv(process_address() + pool.FLOATS_OFFSET)


@ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)
def _rescue(key: int, job: int, alarm: int) -> None:
    _launches[key].rescue(job, alarm)


@cache
def _c_function(function: Any, signature: Any) -> Any:
    """The disk cache goes by name, so the name takes in the other files that the code is from."""
    sources = b"".join(Path(inspect.getfile(module)).read_bytes() for module in (xla, pool))
    name = f"{function.__name__}_{hashlib.sha256(sources).hexdigest()[:8]}"
    named = FunctionType(function.__code__, function.__globals__, name)
    return compiled(numba.cfunc, named, signature, **OPTIONS)


@cache
def _start() -> None:
    _c_function(_remember_floats, numba.void()).ctypes()
    process["helper"] = _c_function(pool.helper, numba.void(numba.int64)).address
    process["message"] = ctypes.addressof(_UNKNOWN)
    handler = _c_function(_handle, numba.int64(numba.int64))
    jax.ffi.register_ffi_target(TARGET, jax.ffi.pycapsule(handler.ctypes), platform="cpu")


class _Launch:
    """One direction of one problem, as a job that lacks only XLA's addresses."""

    def __init__(self, problem: Problem, forward: bool, cap: int, sizes: dict[str, int]) -> None:
        self._pass = Pass(problem, forward)
        job, self.scratch_bytes = self._pass.job(
            cap, _c_function(pool.team, TEAM_SIGNATURE).address
        )

        self._names = names = JobType(self._pass.variant).names
        assert 2 + len(names) <= _STACK_WORDS
        self._job = np.frombuffer(job.ljust(8 * len(names), b"\0"), np.int64)
        sizes = sizes | {"scratch": self.scratch_bytes}
        self._places = np.array([(names.index(name), n) for name, n in sizes.items()], np.int64)

        self.record = record = np.zeros((), _LAUNCH)
        record["kernel"] = self._pass.kernel
        record["rescue"] = ctypes.cast(_rescue, ctypes.c_void_p).value
        record["job"], record["places"] = self._job.ctypes.data, self._places.ctypes.data
        record["length"] = len(names)
        record["threads"], record["seed"] = names.index("threads"), names.index("seed")

    def rescue(self, address: int, alarm: int) -> None:
        values = (ctypes.c_uint64 * len(self._names)).from_address(address)
        job = dict(zip(self._names, values, strict=True))
        addresses = tuple(job[name] for name in BUFFERS[False])
        self._pass.rescue(addresses, job["seed"], alarm)


def register(problem: Problem, forward: bool, cap: int, sizes: dict[str, int]) -> tuple[int, int]:
    """The key of a call to TARGET, and the size in bytes of its last result, which is scratch.

    `sizes` has the bytes of the call's operands and other results, in order, by their job words.
    """
    digest = hashlib.sha256(repr((problem, forward, cap, sizes)).encode()).digest()
    key = int.from_bytes(digest[:8]) >> 1
    with _lock:
        _start()
        if key not in _launches:
            launch = _launches[key] = _Launch(problem, forward, cap, sizes)
            launch.record["key"], launch.record["next"] = key, process["launches"][key % BUCKETS]
            process["launches"][key % BUCKETS] = launch.record.ctypes.data
    return key, _launches[key].scratch_bytes
