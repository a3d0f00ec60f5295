"""Chooses how threads share out a scheduled problem. Every way gives the same bits."""

from __future__ import annotations

import sys
from typing import NamedTuple

from normkit._core.backend import Problem
from normkit._cpu.schedule.choose import block_by_block
from normkit._cpu.schedule.cuts import ceiling, scratch_limit
from normkit._cpu.schedule.settings import Settings, Variant
from normkit._native.sizes import larger, smaller

_THREAD_WORK = 16384  # the fewest float32 elements that are worth a thread
_THREAD_SCRATCH = 2**16  # bytes that each may have; what it needs beyond them counts as shared
_SPLIT_COST = 8192  # starting the threads for a unit, in elements
_KEEPING_COST = 1.25  # kept blocks go out to memory and come back


class Sharing(NamedTuple):
    settings: Settings
    threads: int
    split: bool  # the threads share out each unit's parts, and not the units

    @property
    def scratch_bytes(self) -> int:
        return self.settings.scratch_bytes(1 if self.split else self.threads)


def most_threads(variant: Variant, s: Settings, cap: int) -> int:
    """That the work is worth."""
    cost = (1 if variant.forward else 2) * variant.compute.itemsize // 4
    return larger(smaller(cap, s.work * cost // _THREAD_WORK), 1)


def quickest(problem: Problem, variant: Variant, s: Settings, cap: int) -> Sharing:
    """The way to use up to `cap` threads that leaves the busiest one the least to do."""
    most = most_threads(variant, s, cap)
    if most == 1:
        return Sharing(s, 1, False)

    def shared(settings: Settings, split: bool) -> tuple[float, Sharing]:
        tasks = settings.parts if split else s.sets * settings.slots * settings.slot_tasks
        threads = smaller(
            tasks, most if split else smaller(most, _affordable_threads(problem, settings))
        )
        starts = split * s.sets * s.units * s.slices
        cost = s.work * ceiling(tasks, threads) / tasks + starts * _SPLIT_COST
        return cost, Sharing(settings, threads, split)

    cost, best = min(shared(s, False), shared(s, True), key=lambda way: way[0])
    if cost > _KEEPING_COST * s.work / most and (finer := block_by_block(problem, variant, s)):
        finer_cost, way = shared(finer, False)
        if _KEEPING_COST * finer_cost < cost:
            return way
    return best


def _affordable_threads(problem: Problem, s: Settings) -> int:
    if s.worker_bytes <= _THREAD_SCRATCH:
        return sys.maxsize
    room = scratch_limit(problem) - s.shared_bytes
    return larger(room // (s.worker_bytes - _THREAD_SCRATCH), 2)
