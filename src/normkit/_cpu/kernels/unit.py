"""A unit of work, and the steps that are the same in every kernel family."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from normkit._core.backend import FLOAT64, STATS_FIELDS
from normkit._cpu.kernels import parameters, settle, tally
from normkit._cpu.kernels.formulas import COUNT, MEAN_G, MEAN_GH, PIVOT, SCALE
from normkit._cpu.kernels.job import Job
from normkit._cpu.kernels.sums import Totals, sum_slices
from normkit._cpu.kernels.tasks import run_tasks
from normkit._cpu.simd.machine import LANES
from normkit._cpu.simd.memory import Pointer, Table, typed
from normkit._cpu.simd.vector import (
    F64,
    Cell,
    Lanes,
    Value,
    constant,
    loop,
    minimum,
    short_vectors,
    splat,
    when,
    where,
)


class Unit:
    """Some groups of some examples, and the scratch memory of the thread that owns them.

    They make `count` statistics from number `first`. Each part leaves `width` sums of each kind in
    `partial`, and these are merged to one for each statistic.

    A family has these steps for `each_part` to call:

    - `measure` sums the deviations, their squares and the number of valid elements.
    - `normalize` writes y.
    - `sum_gradients` sums dy and dy * h, or g and g * h. With given statistics, it writes dx too.
    - `differentiate` writes dx.
    """

    def __init__(self, job: Job, number: Value, worker: Value) -> None:
        self.job, self.number, self.worker = job, number, worker
        self.identity: tuple[Value, ...] = number, worker  # with the job, it makes this unit again
        self.example, self.group = number // job.tiles * job.examples, number % job.tiles * job.tile
        self.examples = minimum(job.batch - self.example, job.examples)
        self.groups = minimum(job.groups - self.group, job.tile)
        self.first = self.example * job.groups + self.group
        self.count = self.width = self.examples * self.groups
        self.weight, self.bias = parameters.readable(job)
        self.own = own = parameters.scratch(job) + job.shared_bytes + worker * job.worker_bytes
        real = job.variant.compute
        self.table = Table(Pointer.at(own + job.table, real), job.table_pitch)
        self.chains = Table(Pointer.at(own + job.chains, real), job.chains_pitch)
        self._merges = job.parts * job.fold > 1  # or else the sums stay where they are
        merged = Pointer.at(own + where(self._merges, job.merged, job.partial), FLOAT64)
        self.merged = Table(merged, (job.sums + LANES - 1) & -LANES)

    def pieces(self) -> Iterator[Unit]:
        """The sets of statistics that go through the steps together."""
        yield self

    def prepare(self) -> None:
        """Fill scratch memory with what all later steps read."""

    def places(self) -> Iterator[Lanes]:
        """Of the statistics in the table."""
        return short_vectors(self.count)

    def saved_places(self) -> Iterator[tuple[Lanes, Lanes]]:
        """In the table, and in `stats` from `first` on. Another machine may read the latter."""
        return ((at, at) for at in self.places())

    def each_part(self, step: str, parts: Value, *values: Value, backwards: bool = False) -> None:
        """Call the method `step(part, *values)`, on several threads if they share out parts."""
        split = len(self.identity)

        def work(job: Job, part: Value, thread: Value, *given: Value) -> None:
            unit = type(self)(job, *given[:split])
            getattr(unit, step)(part, *given[split:])
            tally.hand_in(job, unit.worker + thread)

        threads = where(self.job.split != 0, self.job.threads, 1)
        run_tasks(self.job, threads, parts, work, *self.identity, *values, backwards=backwards)

    def partial(self, field: Any, part: Any) -> Totals:
        job = self.job
        start, pitch = Pointer.at(self.own + job.partial, FLOAT64), job.fold * job.sums_pitch
        totals = Totals.at(start, 3 * job.parts * pitch, job.real)
        return totals.shifted((field * job.parts + part) * pitch)

    def merge_parts(self, fields: int, parts: Value) -> None:
        job = self.job
        for field in loop(0, where(self._merges, fields, 0)):
            for at in short_vectors(self.width):
                totals, slices = self.partial(field, 0), parts * job.fold
                self.merged.row(field)[at.whole] = sum_slices(
                    totals, at, slices, job.sums_pitch, job.real
                )

    def merge_deviations(self, parts: Value) -> None:
        self.merge_parts(3, parts)

    def begin(self) -> None:
        for at in self.places():
            self.table.row(SCALE)[at.whole], self.table.row(PIVOT)[at.whole] = 1, 0

    def settle(self, attempt: Value, parts: Value) -> Value:
        """Returns whether another attempt is needed."""
        self.merge_deviations(parts)
        again = Cell(constant(0) != 0)
        for at in self.places():
            again.value |= settle.settle(self.job, self.table, self.merged, at, attempt)
        return again.value

    def adopt(self) -> None:
        job = self.job
        for field, address in enumerate((job.mean, job.var)):
            for given in typed(address, job.given_code, F64):
                for at in self.places():
                    self.merged.row(field)[at.whole] = (given + self.first)[at]
        for at in self.places():
            rest = Cell(splat(constant(0, F64)))
            with when(job.mean_rest.present):
                rest.value = (job.mean_rest + self.first)[at]
            mean, var = self.merged.row(0)[at], self.merged.row(1)[at]
            settle.adopt(job, self.table, at, mean, rest.value, var)

    def publish(self) -> None:
        job = self.job
        with when(job.stats.present):
            for at, saved in self.saved_places():
                for field in range(STATS_FIELDS):
                    self._results(job.stats).row(field)[saved] = self.table.row(field)[at.whole]
        with when(job.moments.present):
            self.write_moments()

    def write_moments(self) -> None:
        for at in self.places():
            settle.write_moments(self.moments(self.first), self.table, self.merged, at)

    def moments(self, first: Value) -> Table:
        job = self.job
        sets = job.sets if job.variant.sets else 1
        return Table(job.moments + first, sets * job.batch * job.groups)

    def restore(self) -> None:
        for at, saved in self.saved_places():
            for field in range(STATS_FIELDS):
                self.table.row(field)[at.whole] = self._results(self.job.stats).row(field)[saved]

    def adopt_means(self) -> None:
        """mean(g) and mean(g * h) of given statistics, which are 0 if these are constants."""
        job = self.job
        for at in self.places():
            for field, row in enumerate((MEAN_G, MEAN_GH)):
                self.table.row(row)[at.whole] = 0
                with when(job.means.present):
                    weight = self.weight.vector(self.first, at).to(F64)
                    self.table.row(row)[at.whole] = weight * self._results(job.means).row(field)[at]

    def merge_gradients(self) -> None:
        """Find each statistic's sums of g and g * h."""
        self.merge_parts(2, self.job.parts)
        self.weigh_sums()
        gain = self.late_gain()
        for at in self.places():
            settle.check_gradient_range(self.job, self.table, self.merged, at, gain)

    def late_gain(self) -> Value:
        """The largest weight that is applied to sums and not to their terms, and at least 1."""
        return constant(1, F64)

    def weigh_sums(self) -> None:
        """Turn sums of dy and dy * h into sums of g and g * h, unless they are those already."""

    def average_gradients(self) -> None:
        for at in self.places():
            reciprocal = settle.reciprocal_of(self.job, self.table.row(COUNT)[at].to(F64))
            mean_g = where(self.job.center != 0, self.merged.row(0)[at] * reciprocal, 0)
            self.table.row(MEAN_G)[at.whole] = mean_g
            self.table.row(MEAN_GH)[at.whole] = self.merged.row(1)[at] * reciprocal

    def slot(self, field: Any) -> Totals:
        """Where this unit adds to dbias (field 0) or dweight (field 1)."""
        job = self.job
        return parameters.slot(job, field, self.number // job.owners // job.slot_units)

    @property
    def opens_slot(self) -> Value:
        return self.number // self.job.owners % self.job.slot_units == 0

    def _results(self, array: Pointer) -> Table:
        return Table(array + self.first, self.job.batch * self.job.groups)
