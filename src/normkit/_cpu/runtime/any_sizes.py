"""Launches the kernels of a problem whose sizes are known only when it runs.

Its schedule is traced and replayed, so each size gets the very job that it would get on its own.
"""

from __future__ import annotations

import ctypes
from array import array
from collections.abc import Callable, Iterator
from dataclasses import fields, replace
from functools import partial
from operator import getitem
from typing import Any

from normkit._core.backend import Layout, Problem
from normkit._cpu.kernels.job import HEAD
from normkit._cpu.runtime import buffers
from normkit._cpu.runtime.builtin import STACK_SCRATCH, Setup, launcher
from normkit._cpu.runtime.kernels import BRIEF, SLOWEST, CpuKernels, Pass, PlainLauncher
from normkit._cpu.runtime.threads import THREADS
from normkit._cpu.schedule.cuts import padded
from normkit._cpu.schedule.settings import Settings
from normkit._cpu.simd.memory import BYTE
from normkit._native.memo import Cache
from normkit._native.program import Compiled, Program
from normkit._native.sizes import Size, Trace, UntraceableError
from normkit._native.traces import Traces, patcher, picker

_MOST_ELEMENTS = 2**25  # the schedule multiplies two such numbers, which must be exact in float64
_IS_FLOAT = {field.name: field.type == "float" for field in fields(Settings)}


def launcher_for(trace: Trace, kernels: CpuKernels, direction: str) -> tuple[Any, Any]:
    """For kernels whose problem has the trace's sizes.

    The first result takes what the second makes of the registers, a tuple of the arguments of
    `Kernels.forward`, and None.
    """
    sizes: list[Size] = []
    blank = _filled(kernels.problem, lambda n: sizes.append(n) if type(n) is Size else n)
    numbers = patcher(trace, bytes(8 * len(sizes)), {n: (s, False) for n, s in enumerate(sizes)})
    return _LAUNCHERS[blank, direction == "forward", kernels.limit].launch, numbers


def _filled(problem: Problem, change: Callable[[Any], Any]) -> Problem:
    layout: Any = map(change, problem.layout)
    gaps: Any = problem.gaps and tuple(map(change, problem.gaps))
    mask = problem.mask and tuple(map(change, problem.mask))
    shared: Any = problem.shared_mask and tuple(map(change, problem.shared_mask))
    problem = replace(problem, shared_mask=shared)
    return replace(problem, gaps=gaps, mask=mask, layout=Layout(*layout), sets=change(problem.sets))


class _Launcher:
    """`blank` has None for each size."""

    def __init__(self, blank: Problem, forward: bool, limit: Callable[[], int] | None) -> None:
        self._blank, self._forward, self._limit = blank, forward, limit
        self._serial, self._threaded = Traces(), Cache(lambda cap: Traces())
        self._exact = Cache(self._plan)
        self.launch = self._serial.runner(self._learn)

    def _learn(self, numbers: bytes, arguments: tuple[Any, ...], _: None) -> None:
        program, registers = self._serial.find(numbers) or self._serial.learn(numbers, self._trace)
        if program is None:
            self._exact[numbers](*arguments)
        else:
            program(arguments, (registers, numbers))

    def _trace(self, trace: Trace) -> Compiled:
        own, p = self._pass(trace), Program(3)
        run = launcher(
            kernel=own.kernel,
            operands=len(own.variant.operands),
            serial=None,
            threaded=self._threaded_setup if own.may_thread else None,
            threads=ctypes.addressof(THREADS),
            limit=self._limit,
            serial_seconds=SLOWEST,
            releases_gil=own.problem.layout.size > BRIEF,
            on_alarm=lambda *given: self._exact[given[-1]].on_alarm(*given[:-1]),
            otherwise=lambda *given: self._exact[given[-1]](*given[:-2]),
        )
        registers, numbers = (p.call(getitem, p.extra, place) for place in range(2))
        return p.returning(p.call(run, *p.arrays, _setup(p, registers, trace, own, 1), numbers))

    def _threaded_setup(self, cap: int, numbers: bytes) -> Setup:
        traces = self._threaded[cap]
        found = traces.find(numbers) or traces.learn(numbers, partial(self._trace_setup, cap))
        program, registers = found
        return program((), registers) if program else self._exact[numbers].setups[cap]

    def _trace_setup(self, cap: int, trace: Trace) -> Compiled:
        p = Program(0)
        return p.returning(_setup(p, p.extra, trace, self._pass(trace), cap))

    def _pass(self, trace: Trace) -> Pass:
        problem = self._problem(iter(trace.inputs))
        if problem.layout.size > _MOST_ELEMENTS:
            raise UntraceableError
        return Pass(problem, self._forward)

    def _plan(self, numbers: bytes) -> PlainLauncher:
        problem = self._problem(iter(array("q", numbers)))
        return PlainLauncher(Pass(problem, self._forward), self._limit)

    def _problem(self, sizes: Iterator[Any]) -> Problem:
        return _filled(self._blank, lambda number: next(sizes) if number is None else number)


def _setup(p: Program, registers: Any, trace: Trace, own: Pass, cap: int) -> Setup:
    """`Pass.setup`, as steps of a program."""
    team = THREADS.team() if cap > 1 else 0
    settings, threads, _ = sharing = own.sharing(cap := cap if team else 1)
    sizes = {name: word for name in _IS_FLOAT if type(word := getattr(settings, name)) is Size}
    blank = sharing._replace(settings=replace(settings, **dict.fromkeys(sizes, 0)))
    if type(threads) is Size:
        blank, sizes["threads"] = blank._replace(threads=0), threads
    patches = {HEAD[name]: (size, _IS_FLOAT.get(name, False)) for name, size in sizes.items()}
    head = p.call(patcher(trace, own.packed(blank, cap, team), patches), registers)
    if (size := sharing.scratch_bytes) <= STACK_SCRATCH:
        return Setup(head, STACK_SCRATCH, None)
    size = padded(size, 1 << size.bit_length() - 4)  # so that there are few allocators
    rounded = p.call(getitem, p.call(picker(trace, [size]), registers), 0)
    return Setup(head, rounded, p.call(getitem, _SCRATCH, rounded))


_LAUNCHERS = Cache(lambda key: _Launcher(*key))
_SCRATCH = Cache(lambda size: buffers.allocator((size,), BYTE, (1,)))
