"""The CPU's `Kernels`: finds the compiled kernel, its scratch memory and its threads."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numba
import numpy as np

from normkit._arrays import Arrays
from normkit._backend import Array, Problem
from normkit._cpu import buffers, passes
from normkit._cpu.compile import OPTIONS, compiled
from normkit._cpu.job import JobType, pack
from normkit._cpu.machine import LINE
from normkit._cpu.rescue import rescue
from normkit._cpu.schedule import SEGMENT, Variant, ceiling, schedule
from normkit._cpu.threads import THREADS

_THREAD_WORK = 32768  # the fewest elements that are worth a thread
_SPLIT_COST = 8192  # starting the threads for a unit, in elements


@cache
def _entry(variant: Variant) -> Callable[[tuple[Any, ...]], int]:
    function = passes.forward if variant.forward else passes.backward
    signature = numba.int64(JobType(variant))
    options = {"nogil": True, "no_cfunc_wrapper": True, **OPTIONS}
    return compiled(numba.njit, function, signature, **options).get_overload(signature)


@cache
def stand_ins(dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
    """For an absent weight and bias."""
    return np.ones(SEGMENT, dtype), np.zeros(SEGMENT, dtype)


class _Pass:
    """One direction of one problem."""

    def __init__(self, problem: Problem, forward: bool) -> None:
        variant, self._settings = schedule(problem, forward)
        self._entry, self._packed = _entry(variant), pack(self._settings)
        self._ones, self._zeros = stand_ins(problem.compute)
        self._problem = problem
        self._size = problem.layout.size
        self._most_threads = self._size * (1 if forward else 2) // _THREAD_WORK
        self._new_scratch = self._allocator(1)
        self._teams: dict[int, tuple[int, bool, Callable[[], Array]]] = {}

    def run(self, arrays: Arrays, buffers: tuple[Array, ...], seed: int) -> None:
        addresses = arrays.addresses(buffers)
        if self._most_threads > 1:
            alarm = self._launch(min(THREADS.cap, arrays.threads()), seed, addresses)
        else:
            scratch = self._new_scratch()
            alarm = self._entry(
                (self._packed, addresses, scratch, self._ones, self._zeros, 0, 1, 0, seed)
            )
        if alarm:
            rescue(self._problem, partial(self._launch, 1, seed), addresses, alarm)

    def _launch(self, cap: int, seed: int, addresses: tuple[Any, ...]) -> int:
        if self._most_threads > 1 and THREADS.usable:
            threads, split, new_scratch = self._teams.get(cap) or self._share(cap)
            if threads > 1 and THREADS.lock.acquire(False):
                try:
                    if team := THREADS.address or THREADS.start():
                        scratch = new_scratch(), self._ones, self._zeros
                        return self._entry(
                            (self._packed, addresses, *scratch, team, threads, int(split), seed)
                        )
                finally:
                    THREADS.lock.release()
        return self._entry(
            (self._packed, addresses, self._new_scratch(), self._ones, self._zeros, 0, 1, 0, seed)
        )

    def _share(self, cap: int) -> tuple[int, bool, Callable[[], Array]]:
        """The number of threads, whether they split each unit, and their scratch memory."""
        s, most = self._settings, min(cap, self._most_threads)
        tasks = s.slots * s.owners
        whole = self._size * ceiling(tasks, most) / tasks
        by_parts = self._size * ceiling(s.parts, most) / s.parts + s.units * _SPLIT_COST
        split = by_parts < whole
        threads = min(most, s.parts if split else tasks)
        self._teams[cap] = threads, split, self._allocator(1 if split else threads)
        return self._teams[cap]

    def _allocator(self, workers: int) -> Callable[[], Array]:
        size = LINE + self._settings.shared_bytes + workers * self._settings.worker_bytes
        return buffers.allocator((size,), np.dtype(np.uint8), (1,))


class CpuKernels:
    """Each direction is compiled when it is first called, and then replaces its method."""

    def __init__(self, problem: Problem) -> None:
        self._problem = problem

    def forward(self, arrays: Arrays, buffers: tuple[Array, ...], seed: int) -> None:
        run = self.__dict__["forward"] = _Pass(self._problem, forward=True).run
        run(arrays, buffers, seed)

    def backward(self, arrays: Arrays, buffers: tuple[Array, ...], seed: int) -> None:
        run = self.__dict__["backward"] = _Pass(self._problem, forward=False).run
        run(arrays, buffers, seed)
