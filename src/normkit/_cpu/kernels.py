"""The CPU's `Kernels`: finds the compiled kernel, its scratch memory and its threads."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import numba
import numpy as np

from normkit._arrays import Arrays
from normkit._backend import Array, Problem
from normkit._cpu import buffers, passes
from normkit._cpu.compile import OPTIONS, compiled
from normkit._cpu.job import CALL, STACK_SCRATCH, JobType, pack
from normkit._cpu.launch import Team, launcher
from normkit._cpu.memory import BYTE
from normkit._cpu.objects import forever
from normkit._cpu.rescue import rescue
from normkit._cpu.schedule import SEGMENT, Settings, Variant, ceiling, schedule
from normkit._cpu.threads import THREADS

_THREAD_WORK = 32768  # the fewest elements that are worth a thread
_SPLIT_COST = 8192  # starting the threads for a unit, in elements
_SLOWEST = 4e-9  # seconds for an element, page faults included, until a call has been timed
_BRIEF = 8192  # elements that take less time than handing over the GIL would


@cache
def compiled_kernel(variant: Variant) -> Any:
    """The Numba dispatcher, which has one signature."""
    function = passes.forward if variant.forward else passes.backward
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, **OPTIONS}
    return forever(compiled(numba.njit, function, numba.int64(JobType(variant)), **options))


@cache
def stand_ins(dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
    """For an absent weight and bias."""
    return forever((np.ones(SEGMENT, dtype), np.zeros(SEGMENT, dtype)))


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


class Pass:
    """One direction of one problem."""

    def __init__(self, problem: Problem, forward: bool) -> None:
        self.variant, settings = schedule(problem, forward)
        self.problem, self.sharing = problem, partial(sharing, problem, settings, forward)
        (kernel,) = compiled_kernel(self.variant).overloads.values()
        self.kernel: int = kernel.library.get_pointer_to_function(kernel.fndesc.llvm_func_name)
        self._settings = pack(settings).tobytes()

    def job(self, cap: int, team: int) -> tuple[bytes, int]:
        """A job's words up to its buffers, and the bytes of scratch that it needs."""
        threads, split, scratch_bytes = self.sharing(cap)
        ones, zeros = (array.ctypes.data for array in stand_ins(self.problem.compute))
        known = dict(ones=ones, zeros=zeros, team=team, threads=threads, split=split, cap=cap)
        words = np.array([known.get(name, 0) for name in CALL], np.int64)
        return self._settings + words.tobytes(), scratch_bytes

    def team(self, cap: int) -> Team:
        address = THREADS.team() if cap > 1 else 0
        job, size = self.job(cap if address else 1, address)
        return Team(job, None if size <= STACK_SCRATCH else buffers.allocator((size,), BYTE, (1,)))

    def runner(self, limit: Callable[[], int] | None) -> Callable[..., None]:
        """`Kernels.forward` or `Kernels.backward`."""

        def repeat(arrays: Arrays, buffers: tuple[Array, ...], seed: int, alarm: int) -> None:
            self.rescue(arrays.addresses(buffers), seed, alarm)

        def by_address(arrays: Arrays, buffers: tuple[Array, ...], seed: int) -> None:
            run(arrays, arrays.addresses(buffers), seed)

        teams = None if self.sharing(2**30).threads == 1 else _Teams(self.team)
        run = self._launcher(teams=teams, limit=limit, on_alarm=repeat, by_address=by_address)
        return run

    def rescue(self, addresses: tuple[Any, ...], seed: int, alarm: int) -> None:
        run = self._launcher(teams=None, limit=None, on_alarm=lambda *a: a[-1], by_address=None)
        rescue(self.problem, lambda scaled: run(None, scaled, seed) or 0, addresses, alarm)

    def _launcher(self, **fields: Any) -> Any:
        size = self.problem.layout.size
        return launcher(
            kernel=self.kernel,
            serial=self.team(1),
            threads=ctypes.addressof(THREADS),
            serial_seconds=size * _SLOWEST,
            releases_gil=size > _BRIEF,
            **fields,
        )


class _Teams(dict[int, Team]):
    def __init__(self, plan: Callable[[int], Team]) -> None:
        self._plan = plan

    def __missing__(self, cap: int) -> Team:
        return self.setdefault(cap, self._plan(cap))


class CpuKernels:
    """Each direction is compiled when it is first asked for.

    `limit` returns the most threads that the arrays' library lets a call use.
    """

    forward: Any
    backward: Any

    def __init__(self, problem: Problem, limit: Callable[[], int] | None = None) -> None:
        self._problem, self._limit = problem, limit

    def __getattr__(self, name: str) -> Any:
        if name not in ("forward", "backward"):
            raise AttributeError(name)
        run = vars(self)[name] = Pass(self._problem, name == "forward").runner(self._limit)
        return run
