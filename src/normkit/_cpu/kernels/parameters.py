"""Weight and bias on their way into a kernel, and their gradients on the way out."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

from normkit._core.backend import FLOAT64, FLOAT_NAMES
from normkit._cpu.kernels.job import Job
from normkit._cpu.kernels.sums import Totals, sum_in_order, sum_neighbours, sum_slices
from normkit._cpu.kernels.tasks import run_tasks
from normkit._cpu.schedule.settings import BLOCK, Family
from normkit._cpu.simd.machine import LANES, LINE
from normkit._cpu.simd.memory import Pointer, typed
from normkit._cpu.simd.vector import (
    F64,
    Cell,
    Lanes,
    Value,
    any_lane,
    constant,
    either,
    largest_lane,
    loop,
    minimum,
    short_vectors,
    splat,
    vectors,
    when,
    where,
)

_CHUNK = 1024  # the most channels that one task finishes


class Parameter(NamedTuple):
    """Values in the compute dtype. An absent parameter is a stretch of ones or zeros."""

    values: Pointer
    present: Value

    def starting(self, channel: Value) -> Pointer:
        return self.values + where(self.present, channel, 0)

    def vector(self, channel: Value, at: Lanes) -> Value:
        return self.starting(channel + at.start)[Lanes(constant(0), at.limit)]

    def gain(self, channel: Value, count: Value) -> Value:
        """At least 1, and at least each of some values' magnitudes. NaN does not count."""
        largest = Cell(splat(constant(1, self.values.kind)))
        for at in short_vectors(where(self.present, count, 0)):
            size = abs(self.vector(channel, at))
            largest.value = where(size > largest.value, size, largest.value)
        return largest_lane(largest.value).to(F64)


def scratch(job: Job) -> Value:
    return (job.scratch + LINE - 1) & -LINE


def _sources(job: Job) -> list[tuple[Value, Value, Value, Value]]:
    """Address, dtype code, the address of a converted copy, and that of the stand-in."""
    weight = job.weight, job.weight_code, scratch(job) + job.weight_copy, job.ones
    if not job.variant.finds_z:
        return [weight]
    return [weight, (job.bias, job.bias_code, scratch(job) + job.bias_copy, job.zeros)]


def _copied(job: Job, code: Value) -> Value:
    return (code != FLOAT_NAMES.index(job.variant.compute.name)) | (job.aligns_parameters != 0)


def readable(job: Job) -> tuple[Parameter, Parameter]:
    """Weight and bias. A backward pass that needs no bias gets the weight twice."""
    compute, found = job.variant.compute, []
    for address, code, copy, stand_in in _sources(job):
        place = where(code < 0, stand_in, where(_copied(job, code), copy, address))
        found.append(Parameter(Pointer.at(place, compute), code >= 0))
    return found[0], found[-1]


def convert(job: Job) -> None:
    compute = job.variant.compute
    for address, code, copy, _ in _sources(job):
        for source in typed(address, code, job.real):
            if source.dtype.itemsize <= compute.itemsize:
                for at in vectors(where(_copied(job, code), job.channels, 0)):
                    Pointer.at(copy, compute)[at] = source[at]
        if job.variant.repeats_parameters:
            _repeat_in_place(
                Pointer.at(copy, compute), where(code < 0, 0, job.channels), job.repeats
            )


def _repeat_in_place(values: Pointer, count: Value, repeats: Value) -> None:
    """Up to BLOCK of each value. Going backwards, none is overwritten before it is read."""
    for done in loop(0, count):
        index = count - 1 - done
        values[Lanes(index * repeats, repeats, BLOCK)] = values[index]


def wanted(job: Job) -> Value:
    return (job.dweight | job.dbias) != 0


def slot(job: Job, field: Any, number: Any) -> Totals:
    start = Pointer.at(scratch(job) + job.slot_totals, FLOAT64)
    totals = Totals.at(start, 2 * job.slots * job.slot_pitch, job.real)
    return totals.shifted((2 * number + field) * job.slot_pitch)


def kept_block(job: Job, field: Any, slot: Any, number: Any) -> Pointer:
    """Kept blocks take the slots' place."""
    start = Pointer.at(scratch(job) + job.slot_totals, job.variant.compute)
    return start + (2 * (slot * job.slot_tasks + number) + field) * job.slot_pitch


def finishing_threads(job: Job, sets: Any = 1) -> Value:
    slices = sets * job.slots * where(job.block_units > 0, job.slot_tasks, 1)
    return where(slices * job.slot_pitch > 32 * _CHUNK, job.threads, 1)


def finish(job: Job, threads: Value) -> None:
    """Merge the slots into dbias and dweight, rounding once."""
    chunk = minimum((job.channels // threads + 2 * LANES) & -(2 * LANES), _CHUNK)
    run_tasks(job, threads, (job.channels + chunk - 1) // chunk, _finish_chunk, chunk)


def _finish_chunk(job: Job, number: Value, thread: Value, chunk: Value) -> None:
    start = number * chunk
    length, sums = minimum(job.channels - start, chunk), Pointer.local(_CHUNK, FLOAT64)
    for field in loop(0, 2):
        address = where(field == 0, job.dbias, job.dweight)
        with when(address != 0):
            for at, total in _merged(job, field, start, length):
                sums[at.whole] = total
                job.raise_flag("huge", any_lane(~(abs(total) < math.inf)))
            for target in typed(
                address, where(field == 0, job.bias_code, job.weight_code), job.real
            ):
                for at in vectors(length):
                    (target + start)[at] = sums[at]


def _merged(job: Job, field: Value, start: Value, length: Value) -> Iterator[tuple[Lanes, Value]]:
    """The sums for `length` channels from `start`."""
    totals, pitch = slot(job, field, 0).shifted(start * job.repeats), 2 * job.slot_pitch
    if job.variant.repeats_parameters:
        for at in vectors(length * job.repeats):
            totals.sums[at] = sum_slices(totals, at, job.slots, pitch, job.real)
        for index in loop(0, length):
            repeats = totals.sums + index * job.repeats
            yield Lanes(index, width=1), sum_neighbours(repeats, job.repeats, job.real)
        return
    for kept in either(job.block_units > 0) if job.variant.family == Family.ROWS else [False]:
        if kept:
            yield from _merged_blocks(job, field, start, length)
        else:
            for at in vectors(length):
                yield at, sum_slices(totals, at, job.slots, pitch, job.real)


def _merged_blocks(
    job: Job, field: Value, start: Value, length: Value
) -> Iterator[tuple[Lanes, Value]]:
    """With the bits that they would have had in slots."""
    slot_rows = job.slot_units * job.examples

    def block(at: Lanes, slot: Any, number: Any) -> Value:
        return (kept_block(job, field, slot, number) + start)[at]

    def slot_sum(at: Lanes, slot: Value) -> Value:
        total, own = Totals.local(LANES, job.real), Lanes(constant(0))
        rows = minimum(job.batch - slot * slot_rows, slot_rows)
        for number in loop(0, (rows + job.block_rows - 1) // job.block_rows):
            total.add(own, block(at, slot, number), fresh=number == 0)
        return total.get(own)

    for single in either(job.slots * job.slot_tasks == 1):
        for at in vectors(length):
            if single:
                yield at, block(at, 0, 0)
            else:
                yield at, sum_in_order(job.slots, partial(slot_sum, at), job.real)
