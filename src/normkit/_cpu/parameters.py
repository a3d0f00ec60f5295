"""Weight and bias on their way into a kernel, and their gradients on the way out."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from normkit._backend import FLOAT64, FLOAT_NAMES
from normkit._cpu.job import Job
from normkit._cpu.machine import LINE
from normkit._cpu.memory import Pointer, typed
from normkit._cpu.sums import Totals, sum_neighbours, sum_slices
from normkit._cpu.vector import (
    Lanes,
    Value,
    any_lane,
    either,
    first_lanes,
    loop,
    minimum,
    vectors,
    when,
    where,
)

CHUNK = 1024  # channels that one task converts or finishes


class Parameter(NamedTuple):
    """Values in the compute dtype. An absent parameter is a stretch of ones or zeros."""

    values: Pointer
    present: Value

    def starting(self, channel: Value) -> Pointer:
        return self.values + where(self.present, channel, 0)

    def vector(self, channel: Value, at: Lanes) -> Value:
        return self.starting(channel + at.start)[Lanes(at.start * 0, at.active)]


def scratch(job: Job) -> Value:
    return (job.scratch + LINE - 1) & -LINE


def _sources(job: Job) -> list[tuple[Value, Value, Value, Value]]:
    """Address, dtype code, the address of a converted copy, and that of the stand-in."""
    weight = job.weight, job.weight_code, scratch(job) + job.weight_copy, job.ones
    if not job.variant.forward:
        return [weight]
    return [weight, (job.bias, job.bias_code, scratch(job) + job.bias_copy, job.zeros)]


def _copied(job: Job, code: Value) -> Value:
    return (code != FLOAT_NAMES.index(job.variant.compute.name)) | (job.aligns_parameters != 0)


def readable(job: Job) -> tuple[Parameter, Parameter]:
    """Weight and bias. Backward has no bias, and gets the weight twice."""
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
    """Up to a vector of each value. Going backwards, none is overwritten before it is read."""
    for done in loop(0, count):
        index = count - 1 - done
        values[first_lanes(index * repeats, repeats)] = values[index]


def wanted(job: Job) -> Value:
    return (job.dweight | job.dbias) != 0


def slot(job: Job, field: Any, number: Any) -> Totals:
    start = Pointer.at(scratch(job) + job.slot_totals, FLOAT64)
    totals = Totals.at(start, 2 * job.slots * job.slot_pitch, job.real)
    return totals.shifted((2 * number + field) * job.slot_pitch)


def finish(job: Job, chunk: Value, thread: Value) -> None:
    """Merge the slots into dbias and dweight, rounding once."""
    start = chunk * CHUNK
    length, sums = minimum(job.channels - start, CHUNK), Pointer.local(CHUNK, FLOAT64)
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
    chains = Pointer.at(scratch(job) + job.shared_bytes + job.chains, job.variant.compute)
    for one_chain in either(job.one_chain != 0) if job.variant.family == "rows" else [False]:
        for at in vectors(length):
            if one_chain:
                yield at, (chains + field * job.chains_pitch + start)[at]
            else:
                yield at, sum_slices(totals, at, job.slots, pitch, job.real)
