"""The CPU's `Kernels`: finds the compiled kernel, its scratch memory and its threads."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from functools import cache
from time import perf_counter
from typing import Any

import numba
import numpy as np

from normkit._core.arrays import Arrays
from normkit._core.backend import Array, Problem
from normkit._core.operands import names
from normkit._cpu.kernels import passes
from normkit._cpu.kernels.job import HEAD, MOST_BUFFERS, JobType, pack_head
from normkit._cpu.runtime import buffers, rescue
from normkit._cpu.runtime.buffers import allocated
from normkit._cpu.runtime.builtin import STACK_SCRATCH, Setup, launcher
from normkit._cpu.runtime.launch import address_of, launch_function
from normkit._cpu.runtime.threads import THREADS, claim, learn
from normkit._cpu.schedule.choose import schedule
from normkit._cpu.schedule.cuts import SEGMENT
from normkit._cpu.schedule.settings import Variant
from normkit._cpu.schedule.sharing import Sharing, most_threads, quickest
from normkit._cpu.simd.memory import BYTE
from normkit._native import shortcut
from normkit._native.library import compiled_once, function_address
from normkit._native.objects import forever

SLOWEST = 4e-9  # seconds for an element, page faults included, until a call has been timed
BRIEF = 8192  # elements that take less time than handing over the GIL would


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


@cache
def _stand_in_addresses(dtype: np.dtype) -> list[int]:
    return [array.ctypes.data for array in stand_ins(dtype)]


class Pass:
    """One direction of one problem, on addresses."""

    def __init__(self, problem: Problem, forward: bool) -> None:
        self.problem = problem
        self.variant, self._settings = schedule(problem, forward)
        self.kernel = _address(self.variant)

    def sharing(self, cap: int) -> Sharing:
        return quickest(self.problem, self.variant, self._settings, cap)

    @property
    def may_thread(self) -> bool:
        """Whether it is large enough, if it can be cut."""
        return most_threads(self.variant, self._settings, 2) > 1

    def head(self, cap: int, team: int) -> tuple[bytes, int]:
        """A job's words up to its buffers, and the bytes of scratch that it needs."""
        sharing = self.sharing(cap)
        return self.packed(sharing, cap, team), sharing.scratch_bytes

    def packed(self, sharing: Sharing, cap: int, team: int) -> bytes:
        settings, threads, split = sharing
        ones, zeros = _stand_in_addresses(self.problem.compute)
        call = dict(ones=ones, zeros=zeros, team=team, threads=threads, split=split, cap=cap)
        return pack_head(settings, **call)

    def setup(self, cap: int) -> Setup:
        team = THREADS.team() if cap > 1 else 0
        head, size = self.head(cap if team else 1, team)
        new_scratch = None if size <= STACK_SCRATCH else buffers.allocator((size,), BYTE, (1,))
        return Setup(head, size, new_scratch)

    def repeat(self) -> Pass:
        """What the rescue runs."""
        problem = rescue.repeated(self.problem)
        return self if problem is self.problem else Pass(problem, forward=False)

    def run(self, setup: Setup, addresses: Sequence[int], seed: Any, alarm: int = 0) -> int:
        """What the kernel returns. Given that as `alarm`, this mends the results of that run."""
        if len(addresses) != len(self.variant.operands):
            expected = ", ".join(names(self.variant.operands))
            raise TypeError(f"got {len(addresses)} buffers: expected {expected}")
        seed, tally = seed if type(seed) is tuple else (seed, None)
        own = self.repeat() if alarm else self
        setup = setup if own is self else own.setup(1)
        scratch = setup.new_scratch() if setup.new_scratch else np.empty(setup.scratch_bytes, BYTE)
        head, given = address_of(setup.head), (ctypes.c_uint64 * MOST_BUFFERS)(*addresses)
        job = own.kernel, head, ctypes.addressof(given), seed, scratch.ctypes.data
        if not alarm:
            return launch_function()(*job, address_of(tally))
        plan = rescue.plan(self.problem)
        if not rescue.function().ctypes(ctypes.addressof(plan), alarm, *job):
            raise MemoryError(rescue.NO_MEMORY)
        return 0


class PlainLauncher:
    """`Kernels.forward` or `Kernels.backward`. It takes threads if that should pay."""

    def __init__(self, own: Pass, limit: Callable[[], int] | None) -> None:
        self._pass, self._limit, self._serial = own, limit, own.setup(1)
        self.setups = _Setups(own.setup)
        self._threaded = None if own.sharing(2**30).threads == 1 else self.setups
        self._serial_seconds = own.problem.layout.size * SLOWEST

    def __call__(self, arrays: Arrays, buffers: tuple[Array, ...], seed: Any) -> None:
        setup, used, start = self._serial, None, perf_counter()
        cap = min(THREADS.cap, self._limit()) if self._limit else THREADS.cap
        if self._threaded is not None and cap > 1 and claim(THREADS, start, self._serial_seconds):
            setup = self._threaded[cap]
            used, start = memoryview(setup.head).cast("q")[HEAD["threads"]], perf_counter()
        alarm = self._pass.run(setup, arrays.addresses(buffers), seed)
        if self._threaded is not None:
            self._serial_seconds = learn(THREADS, self._serial_seconds, start, perf_counter(), used)
        if alarm:
            self.on_alarm(arrays, buffers, seed, alarm)

    def on_alarm(self, arrays: Arrays, buffers: tuple[Array, ...], seed: Any, alarm: int) -> None:
        addresses = arrays.addresses(buffers)
        allocated(self._pass.run, self._serial, addresses, seed, alarm, lack=MemoryError)

    def as_builtin(self) -> Callable[..., None]:
        return launcher(
            kernel=self._pass.kernel,
            operands=len(self._pass.variant.operands),
            serial=self._serial,
            threaded=self._threaded,
            threads=ctypes.addressof(THREADS),
            limit=self._limit,
            serial_seconds=self._serial_seconds,
            releases_gil=self._pass.problem.layout.size > BRIEF,
            on_alarm=self.on_alarm,
            otherwise=self,
        )


class _Setups(dict[int, Setup]):
    def __init__(self, make: Callable[[int], Setup]) -> None:
        self._make = make

    def __missing__(self, cap: int) -> Setup:
        return self.setdefault(cap, self._make(cap))


class CpuKernels:
    """Each direction is compiled when it is first asked for.

    `limit` returns the most threads that the arrays' library lets a call use.
    """

    forward: Any
    backward: Any

    def __init__(self, problem: Problem, limit: Callable[[], int] | None = None) -> None:
        self.problem, self.limit = problem, limit

    def __getattr__(self, name: str) -> Any:
        if name not in ("forward", "backward"):
            raise AttributeError(name)
        plain = PlainLauncher(Pass(self.problem, forward=name == "forward"), self.limit)
        return vars(self).setdefault(name, plain.as_builtin() if shortcut.is_on() else plain)
