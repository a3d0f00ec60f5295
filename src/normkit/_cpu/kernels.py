"""The CPU's `Kernels`: finds the compiled kernel, its scratch memory and its threads."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from time import perf_counter
from typing import Any, NamedTuple

import numba
import numpy as np

from normkit._arrays import Arrays
from normkit._backend import Array, Problem
from normkit._cpu import buffers, passes
from normkit._cpu.compile import OPTIONS, compiled
from normkit._cpu.job import STACK_SCRATCH, JobType, pack
from normkit._cpu.memory import BYTE
from normkit._cpu.rescue import rescue
from normkit._cpu.schedule import SEGMENT, Settings, Variant, ceiling, schedule
from normkit._cpu.threads import THREADS

_THREAD_WORK = 32768  # the fewest elements that are worth a thread
_SPLIT_COST = 8192  # starting the threads for a unit, in elements
_SLOWEST = 4e-9  # seconds for an element, page faults included, until a call has been timed


@cache
def compiled_kernel(variant: Variant) -> Any:
    """The Numba dispatcher, which has one signature."""
    function = passes.forward if variant.forward else passes.backward
    options = {"nogil": True, "no_cfunc_wrapper": True, **OPTIONS}
    return compiled(numba.njit, function, numba.int64(JobType(variant)), **options)


@cache
def stand_ins(dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
    """For an absent weight and bias."""
    return np.ones(SEGMENT, dtype), np.zeros(SEGMENT, dtype)


class Sharing(NamedTuple):
    threads: int
    split: bool  # the threads share out each unit's parts, and not the units
    scratch_bytes: int


def sharing(problem: Problem, s: Settings, forward: bool, cap: int) -> Sharing:
    """The quickest way to use up to `cap` threads."""
    size, tasks = problem.layout.size, s.slots * s.slot_tasks
    most = max(min(cap, size * (1 if forward else 2) // _THREAD_WORK), 1)
    by_units = size * ceiling(tasks, most) / tasks
    by_parts = size * ceiling(s.parts, most) / s.parts + s.units * _SPLIT_COST
    split = by_parts < by_units
    threads = min(most, s.parts if split else tasks)
    return Sharing(threads, split, s.scratch_bytes(1 if split else threads))


def _scratch_allocator(size: int) -> Callable[[], Array]:
    return type(None) if size <= STACK_SCRATCH else buffers.allocator((size,), BYTE, (1,))


class Pass:
    """One direction of one problem."""

    def __init__(self, problem: Problem, forward: bool) -> None:
        variant, settings = schedule(problem, forward)
        self._problem = problem
        self._entry = compiled_kernel(variant).get_overload((JobType(variant),))
        self._constants = pack(settings), *stand_ins(problem.compute)
        self._sharing = partial(sharing, problem, settings, forward)
        self._new_scratch = _scratch_allocator(self._sharing(1).scratch_bytes)
        self._is_small = self._sharing(2**30).threads == 1
        self._teams: dict[int, tuple[int, int, Callable[[], Array]]] = {}
        self._serial_seconds = problem.layout.size * _SLOWEST

    def run(self, arrays: Arrays, buffers: tuple[Array, ...], seed: int) -> None:
        addresses = arrays.addresses(buffers)
        if self._is_small:
            alarm = self._entry((self._constants, addresses, self._new_scratch(), seed))
        else:
            alarm = self._run_large(min(THREADS.cap, arrays.threads()), seed, addresses)
        if alarm:
            rescue(self._problem, partial(self.run_serially, seed), addresses, alarm)

    def run_serially(self, seed: int, addresses: tuple[Any, ...]) -> int:
        return self._entry((self._constants, addresses, self._new_scratch(), seed))

    def _run_large(self, cap: int, seed: int, addresses: tuple[Any, ...]) -> int:
        start = perf_counter()
        if cap > 1 and THREADS.claim(start, self._serial_seconds):
            threads, split, new_scratch = self._teams.get(cap) or self._plan_team(cap)
            team = THREADS.address, threads, split, cap
            start = perf_counter()
            alarm = self._entry((self._constants, addresses, new_scratch(), seed, *team))
            end = perf_counter()
            self._serial_seconds = min(self._serial_seconds, (end - start) * threads)
            THREADS.account(end, end - start, self._serial_seconds)
            return alarm
        alarm = self.run_serially(seed, addresses)
        THREADS.last_call = end = perf_counter()
        self._serial_seconds = end - start
        return alarm

    def _plan_team(self, cap: int) -> tuple[int, int, Callable[[], Array]]:
        threads, split, scratch_bytes = self._sharing(cap)
        self._teams[cap] = threads, int(split), _scratch_allocator(scratch_bytes)
        return self._teams[cap]


class CpuKernels:
    """Each direction is compiled when it is first called, and then replaces its method."""

    def __init__(self, problem: Problem) -> None:
        self._problem = problem

    def forward(self, arrays: Arrays, buffers: tuple[Array, ...], seed: int) -> None:
        run = self.__dict__["forward"] = Pass(self._problem, forward=True).run
        run(arrays, buffers, seed)

    def backward(self, arrays: Arrays, buffers: tuple[Array, ...], seed: int) -> None:
        run = self.__dict__["backward"] = Pass(self._problem, forward=False).run
        run(arrays, buffers, seed)
