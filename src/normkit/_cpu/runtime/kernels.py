"""The CPU's `Kernels`: finds the compiled kernel, its scratch memory and its threads."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any

import numba
import numpy as np

from normkit._core.arrays import Arrays
from normkit._core.backend import Array, Problem
from normkit._cpu.kernels import passes
from normkit._cpu.kernels.job import CALL, STACK_SCRATCH, JobType, pack
from normkit._cpu.runtime import buffers
from normkit._cpu.runtime.launch import Team, launcher
from normkit._cpu.runtime.rescue import rescue
from normkit._cpu.runtime.threads import THREADS
from normkit._cpu.schedule.choose import schedule
from normkit._cpu.schedule.cuts import SEGMENT
from normkit._cpu.schedule.settings import Variant
from normkit._cpu.schedule.sharing import Sharing, quickest
from normkit._cpu.simd.memory import BYTE
from normkit._native.library import compiled_once, function_address
from normkit._native.objects import forever

_SLOWEST = 4e-9  # seconds for an element, page faults included, until a call has been timed
_BRIEF = 8192  # elements that take less time than handing over the GIL would


@cache
def compiled_kernel(variant: Variant) -> Any:
    """What Numba compiled, with its `library`."""
    function = passes.forward if variant.forward else passes.backward
    return compiled_once(function, numba.int64(JobType(variant)))


@cache
def _address(variant: Variant) -> int:
    kernel = compiled_kernel(variant)
    return function_address(kernel, kernel.fndesc.llvm_func_name)


@cache
def stand_ins(dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
    """For an absent weight and bias."""
    return forever((np.ones(SEGMENT, dtype), np.zeros(SEGMENT, dtype)))


class Pass:
    """One direction of one problem."""

    def __init__(self, problem: Problem, forward: bool) -> None:
        self._problem = problem
        self.variant, self._settings = schedule(problem, forward)
        self.kernel = _address(self.variant)

    def job(self, cap: int, team: int) -> tuple[bytes, int]:
        """A job's words up to its buffers, and the bytes of scratch that it needs."""
        settings, threads, split = shared = self._sharing(cap)
        ones, zeros = (array.ctypes.data for array in stand_ins(self._problem.compute))
        known = dict(ones=ones, zeros=zeros, team=team, threads=threads, split=split, cap=cap)
        words = np.array([known.get(name, 0) for name in CALL], np.int64)
        return pack(settings).tobytes() + words.tobytes(), shared.scratch_bytes

    def team(self, cap: int) -> Team:
        address = THREADS.team() if cap > 1 else 0
        job, size = self.job(cap if address else 1, address)
        return Team(job, None if size <= STACK_SCRATCH else buffers.allocator((size,), BYTE, (1,)))

    def runner(self, limit: Callable[[], int] | None) -> Callable[..., None]:
        """`Kernels.forward` or `Kernels.backward`."""
        teams = None if self._sharing(2**30).threads == 1 else _Teams(self.team)
        return self._launcher(teams=teams, limit=limit, on_alarm=self._on_alarm)

    def _sharing(self, cap: int) -> Sharing:
        return quickest(self._problem, self.variant, self._settings, cap)

    def _on_alarm(self, arrays: Arrays, buffers: tuple[Array, ...], seed: int, alarm: int) -> None:
        self.rescue(arrays.addresses(buffers), seed, alarm)

    def rescue(self, addresses: tuple[Any, ...], seed: int, alarm: int) -> None:
        run = self._launcher(teams=None, limit=None, on_alarm=lambda *a: a[-1])
        rescue(self._problem, lambda scaled: run(None, scaled, seed) or 0, addresses, alarm)

    def _launcher(self, **fields: Any) -> Any:
        size = self._problem.layout.size
        return launcher(
            kernel=self.kernel,
            serial=self.team(1),
            threads=ctypes.addressof(THREADS),
            serial_seconds=size * _SLOWEST,
            releases_gil=size > _BRIEF,
            addresses=_addresses,
            **fields,
        )


def _addresses(arrays: Arrays, buffers: tuple[Array, ...]) -> tuple[int, ...]:
    return arrays.addresses(buffers)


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
