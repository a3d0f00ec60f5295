"""The forward and the backward kernel. The job's type decides which family's steps they run."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from normkit._cpu.kernels import parameters, tally
from normkit._cpu.kernels.columns import Across, Columns
from normkit._cpu.kernels.job import Job, kernel_body
from normkit._cpu.kernels.planes import Planes
from normkit._cpu.kernels.rows import Rows
from normkit._cpu.kernels.settle import ATTEMPTS, SAMPLE
from normkit._cpu.kernels.sliced import Sliced
from normkit._cpu.kernels.tasks import run_tasks
from normkit._cpu.kernels.transposed import Transposed
from normkit._cpu.kernels.unit import Unit
from normkit._cpu.schedule.settings import Family
from normkit._cpu.simd.memory import fence
from normkit._cpu.simd.vector import Cell, Value, constant, loop, minimum, repeat, when, where

HUGE, TINY = 1, 2  # the bits that backward returns where dy * weight nears the float range's ends
_FAMILIES: dict[Family, Callable[..., Unit]] = {
    Family.ROWS: Rows,
    Family.PLANES: Planes,
    Family.COLUMNS: Columns,
    Family.ACROSS: Across,
    Family.TRANSPOSED: Transposed,
}


def forward(job: Any) -> int:
    _forward(job)
    return 0


def backward(job: Any) -> int:
    _backward(job)
    return job.huge * HUGE + job.tiny * TINY


@kernel_body
def _forward(job: Job) -> None:
    tally.announce(job)
    _convert(job)
    threads = where(job.split != 0, 1, job.threads)
    if job.variant.sets:
        run_tasks(job, threads, job.sets * where(job.whole_sets != 0, 1, job.units), _forward_set)
    else:
        run_tasks(job, threads, job.units, _forward_unit)
    if job.variant.streams:
        fence()


@kernel_body
def _backward(job: Job) -> None:
    tally.announce(job)
    _convert(job)
    threads, tasks = where(job.split != 0, 1, job.threads), job.slots * job.slot_tasks
    if job.variant.sets:
        run_tasks(job, threads, job.sets * tasks, _backward_set)
        with when(parameters.wanted(job) & (job.whole_sets == 0)):
            run_tasks(job, parameters.finishing_threads(job, job.sets), job.sets, _finish_set)
    else:
        run_tasks(job, threads, tasks, _backward_units)
        if not job.variant.row_parameters:
            with when(parameters.wanted(job)):
                parameters.finish(job, parameters.finishing_threads(job))
    if job.variant.streams:
        fence()


def _convert(job: Job) -> None:
    """The parameters of all sets, unless each set's task does that."""
    if not job.variant.sets:
        parameters.convert(job)
        return
    for number in loop(0, where(job.whole_sets != 0, 0, job.sets)):
        parameters.convert(job.of_set(number, constant(0)))


def _forward_set(job: Job, task: Value, worker: Value) -> None:
    """One unit of a set, or all of it."""
    whole = job.whole_sets != 0
    number = where(whole, task, task // job.units)
    own, first = job.of_set(number, worker), where(whole, 0, task % job.units)
    with when(whole):
        parameters.convert(own)
    for unit in loop(first, where(whole, job.units, first + 1)):
        _forward_unit(own, unit, worker)


def _backward_set(job: Job, task: Value, worker: Value) -> None:
    """One task of a set, which may be its only one."""
    tasks, whole = job.slots * job.slot_tasks, job.whole_sets != 0
    own = job.of_set(task // tasks, worker)
    with when(whole):
        parameters.convert(own)
    _backward_units(own, task % tasks, worker)
    with when(whole & parameters.wanted(job)):
        parameters.finish(own, where(job.split != 0, parameters.finishing_threads(job), 1))


def _finish_set(job: Job, number: Value, worker: Value) -> None:
    parameters.finish(job.of_set(number, worker), constant(1))


def _unit(job: Job, number: Value, worker: Value) -> Unit:
    return (Sliced if job.variant.sliced else _FAMILIES[job.variant.family])(job, number, worker)


def _forward_unit(job: Job, number: Value, worker: Value) -> None:
    for unit in _unit(job, number, worker).pieces():
        unit.prepare()
        if job.variant.given:
            unit.adopt()
        else:
            _find_statistics(job, unit)
        unit.publish()
        with when(job.y.present):
            unit.each_part("normalize", job.parts, backwards=not job.variant.given)
    tally.hand_in(job, worker)


def _find_statistics(job: Job, unit: Unit) -> None:
    unit.begin()
    next_attempt = Cell(where((job.samples & job.center) != 0, SAMPLE, 0))
    for _ in repeat(lambda: next_attempt.value < ATTEMPTS):
        attempt = next_attempt.value
        parts = where(attempt == SAMPLE, 1, job.parts)
        unit.each_part("measure", parts, attempt)
        next_attempt.value = where(unit.settle(attempt, parts), attempt + 1, ATTEMPTS)


def _backward_units(job: Job, task: Value, worker: Value) -> None:
    """Units of one slot, in order: all of them, those with the same channels, or one block's."""
    reach, by_blocks = job.slot_units * job.owners, job.block_units > 0
    start = task // job.slot_tasks * reach
    first = start + task % job.slot_tasks * where(by_blocks, job.block_units, 1)
    stop = minimum(start + reach, first + where(by_blocks, job.block_units, reach))
    for number in loop(first, minimum(stop, job.units), where(by_blocks, 1, job.slot_tasks)):
        for unit in _unit(job, number, worker).pieces():
            unit.prepare()
            unit.restore()
            if job.variant.given:  # dx does not depend on the sums, and is written along with them
                unit.adopt_means()
            unit.each_part("sum_gradients", job.parts)
            unit.merge_gradients()
            if not job.variant.given:
                unit.average_gradients()
                unit.each_part("differentiate", job.parts, backwards=True)
    tally.hand_in(job, worker)
