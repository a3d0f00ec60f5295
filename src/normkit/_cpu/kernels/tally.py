"""Checksums of the saved arrays that have x's shape, taken while a kernel reads them anyway.

The job's `tally` is 0, or the address of WORDS zeros. For each of `MARKED` they have a flag that
the kernel has summed it, and then a few partial sums, so that threads seldom share a line.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from normkit._core.operands import MARKED, names
from normkit._cpu.kernels.formulas import Run
from normkit._cpu.kernels.job import Job
from normkit._cpu.simd.checksum import Salts
from normkit._cpu.simd.machine import LINE
from normkit._cpu.simd.memory import Pointer
from normkit._cpu.simd.vector import I64, Lanes, Value, constant, loop, splat, vectors, when
from normkit._cpu.simd.words import fetch_xor, read, write

_SUMS, _APART = 16, 2 * LINE // 8
WORDS = (1 + _SUMS) * _APART
PLACES = {name: place for place, name in enumerate(names(MARKED))}


def is_summed(tally: Value, place: Value) -> Value:
    return read(tally, place) != 0


def partial_sums(tally: Value, place: Value) -> Iterator[Value]:
    return (read(tally, row + place) for row in loop(_APART, WORDS, _APART))


def _arrays(run: Run) -> dict[str, Pointer]:
    job, variant = run.job, run.job.variant
    if not variant.tallies:
        return {}
    found = {"x": job.total + run.start if variant.forward and variant.add else run.x}
    if variant.activation and variant.skip:
        found["skip"] = run.skip
    parameters = ("weight", "bias") if variant.activation else ("weight",)
    for name, dtype in zip(parameters, variant.row_parameters, strict=False):
        if dtype is not None:
            found[name] = Pointer.at(getattr(job, name), dtype) + run.start
    return found


def announce(job: Job) -> None:
    if job.variant.tallies:
        with when(job.tally != 0):
            for name in _arrays(Run(job, constant(0), None)):
                write(job.tally, PLACES[name], 1)


class RunsTally:
    """Of runs side by side. `add` must get all their places, in order."""

    def __init__(self, job: Job, runs: list[Run]) -> None:
        before = job.examples_before * job.outer * job.groups * job.depth * job.inner
        self._job, self._sources = job, dict[str, list[Any]]()
        for run in runs:
            for name, array in _arrays(run).items():
                salts = Salts(before + run.start, array.narrowest.kind)
                self._sources.setdefault(name, []).append((run, array.narrowest, salts))

    def add(self, at: Lanes, hidden: bool = False) -> None:
        """Before any of the runs' results is stored, and after a fused add's has been computed."""
        for name, sources in self._sources.items():
            terms = []
            for run, array, salts in sources:
                total = run.unstored_total(hidden) if name == "x" else None
                elements = array[at] if total is None else splat(total.to(array.kind), at.width)
                terms += salts.terms(elements, at)
            self._job.checksums[name].add(terms)

    def add_hidden(self, length: Value) -> None:
        for at in vectors(length) if self._sources else []:
            self.add(at, hidden=True)


def hand_in(job: Job, thread: Value) -> None:
    """What this function's runs have summed."""
    for name, checksum in job.checksums.items():
        if checksum.is_empty:
            continue
        with when(job.tally != 0):
            row = (1 + thread % _SUMS) * _APART
            fetch_xor(job.tally + 8 * (row + PLACES[name]), checksum.take().to(I64))
