"""The forward and the backward kernel. The job's type decides which family's steps they run."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from numba import njit

from normkit._cpu.columns import Across, Columns
from normkit._cpu.compile import OPTIONS
from normkit._cpu.job import Job, step
from normkit._cpu.parameters import CHUNK, convert, finish
from normkit._cpu.planes import Planes
from normkit._cpu.rescue import HUGE, TINY
from normkit._cpu.rows import Rows
from normkit._cpu.settle import ATTEMPTS, SAMPLE
from normkit._cpu.team import fence_stores, revisit, share
from normkit._cpu.unit import Unit
from normkit._cpu.vector import Value

_FAMILIES: dict[str, Callable[..., Unit]] = {
    "rows": Rows,
    "planes": Planes,
    "columns": Columns,
    "across": Across,
}


def forward(job: Any) -> int:
    convert(job)
    share(job.team, 1 if job.split else job.threads, job.units, _forward_unit, (job,))
    fence_stores()
    return 0


def backward(job: Any) -> int:
    convert(job)
    tasks = job.slots * job.slot_tasks
    share(job.team, 1 if job.split else job.threads, tasks, _backward_units, (job,))
    if job.dweight | job.dbias:
        threads = job.threads if job.slots * job.channels > 32 * CHUNK else 1
        share(job.team, threads, (job.channels + CHUNK - 1) // CHUNK, finish, (job,))
    fence_stores()
    return job.huge * HUGE + job.tiny * TINY


@njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **OPTIONS)
def _forward_unit(job: Any, unit: int, worker: int) -> None:
    threads = job.threads if job.split else 1
    if job.given_code >= 0:
        _adopt(job, unit, worker)
    else:
        _begin(job, unit, worker)
        for attempt in range(SAMPLE if job.sample_step and job.center else 0, ATTEMPTS):
            parts = 1 if attempt == SAMPLE else job.parts
            share(job.team, threads, parts, _measure, (job, unit, worker, attempt))
            if _settle(job, unit, worker, attempt):
                break
    _publish(job, unit, worker)
    if job.y:
        revisit(job.team, threads, job.parts, _normalize, (job, unit, worker))


@njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **OPTIONS)
def _backward_units(job: Any, task: int, worker: int) -> None:
    """The units that add to one slot, in order: all of them, or those with the same channels."""
    threads = job.threads if job.split else 1
    reach = job.slot_units * job.owners
    start = task // job.slot_tasks * reach
    unit, stop = start + task % job.slot_tasks, min(start + reach, job.units)
    while unit < stop:
        _restore(job, unit, worker)
        share(job.team, threads, job.parts, _sum_gradients, (job, unit, worker))
        _average_gradients(job, unit, worker)
        if job.dx:
            revisit(job.team, threads, job.parts, _differentiate, (job, unit, worker))
        unit += job.slot_tasks


def _unit(job: Job, unit: Value, worker: Value) -> Unit:
    return _FAMILIES[job.variant.family](job, unit, worker)


@step
def _adopt(job: Job, unit: Value, worker: Value) -> None:
    if job.variant.takes_statistics:
        _unit(job, unit, worker).adopt()


@step
def _begin(job: Job, unit: Value, worker: Value) -> None:
    _unit(job, unit, worker).begin()


@step
def _measure(job: Job, unit: Value, worker: Value, attempt: Value, part: Value, _: Value) -> None:
    _unit(job, unit, worker).measure(part, attempt)


@step
def _settle(job: Job, unit: Value, worker: Value, attempt: Value) -> Value:
    return _unit(job, unit, worker).settle(attempt)


@step
def _publish(job: Job, unit: Value, worker: Value) -> None:
    _unit(job, unit, worker).publish()


@step
def _normalize(job: Job, unit: Value, worker: Value, part: Value, _: Value) -> None:
    _unit(job, unit, worker).normalize(part)


@step
def _restore(job: Job, unit: Value, worker: Value) -> None:
    _unit(job, unit, worker).restore()


@step
def _sum_gradients(job: Job, unit: Value, worker: Value, part: Value, _: Value) -> None:
    _unit(job, unit, worker).sum_gradients(part)


@step
def _average_gradients(job: Job, unit: Value, worker: Value) -> None:
    _unit(job, unit, worker).average_gradients()


@step
def _differentiate(job: Job, unit: Value, worker: Value, part: Value, _: Value) -> None:
    _unit(job, unit, worker).differentiate(part)
