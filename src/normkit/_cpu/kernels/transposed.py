"""Small statistics of many examples: narrow rows and tiny images.

Summing across a vector's lanes would cost more than their few elements do. So a unit is copied to
scratch memory with one example in each lane, and its results are copied back.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from normkit._core.backend import FLOAT64, MOMENT_FIELDS
from normkit._cpu.kernels import parameters, settle
from normkit._cpu.kernels.bunch import Bunch, bunches
from normkit._cpu.kernels.formulas import AddedRun, Run, Statistic
from normkit._cpu.kernels.job import Job
from normkit._cpu.kernels.sums import Term, sum_vectors
from normkit._cpu.kernels.unit import Unit
from normkit._cpu.schedule.settings import BLOCK, CHAIN, Masking
from normkit._cpu.simd.machine import LANES
from normkit._cpu.simd.memory import BYTE, Pointer, Table
from normkit._cpu.simd.vector import (
    F64,
    Lanes,
    Value,
    constant,
    joined,
    lane_sums,
    loop,
    minimum,
    short_vectors,
    shuffle,
    transposed,
    vectors,
    when,
    where,
)

# The copies: one in the order of memory, and the transposed ones. z's gradient replaces dy.
_FLAT, _X, _DY, _MASK, _SKIP = range(5)
_ALL = Lanes(constant(0))
_FOUR = Lanes(constant(0), width=4)


class _Element(Run):
    """The same element of a vector of examples."""

    def __init__(self, job: Job, x: Pointer, dy: Pointer, mask: Pointer, skip: Pointer) -> None:
        self.job, self.x, self.dy, self.mask, self._skip = job, x, dy, mask, skip
        self.masks_elements = job.variant.mask != Masking.NONE

    @property
    def skip(self) -> Pointer:
        return self._skip

    @property
    def kept(self) -> Pointer:
        return self.dy

    def gradient_terms(self, at: Lanes, statistic: Statistic, *parameters: Value) -> list[Term]:
        dz, h = self.gradient_factors(at, statistic, *parameters)
        if self.job.variant.skip or self.job.variant.keeps_upstream:
            self.kept[at.whole] = dz
        return [dz, (dz, h)]


class _Group:
    """The same group of a vector of examples. It has pieces with one weight each."""

    def __init__(self, unit: Transposed, group: Value, example: Value) -> None:
        job = self._job = unit.job
        self._active = Lanes(constant(0), unit.examples - example)
        place = self._active.shifted(group * unit.examples + example)
        self.place, self.statistic = place.whole, Statistic.read(unit.table, place)
        self.channel = group * job.group_channels
        self._copies = [unit.copy_of(which, example) for which in (_X, _DY, _MASK, _SKIP)]
        self._start, self._mask_start = group * job.depth * job.inner, group * job.mask_group

    def element(self, piece: Value, number: Value) -> _Element:
        job, (x, dy, mask, skip) = self._job, self._copies
        index = self._start + piece * job.piece_step + number * job.element_step
        in_mask = self._mask_start + piece * job.mask_piece + number * job.mask_element
        place = index * LANES
        return _Element(job, x + place, dy + place, mask + in_mask * LANES, skip + place)

    def sum_piece(
        self,
        terms: Callable[..., list[Term]],
        fields: int,
        length: Value,
        piece: Value,
        *more: Any,
    ) -> list[Value]:
        def each(number: Value) -> list[Term]:
            return terms(self.element(piece, number), self._active, self.statistic, *more)

        return sum_vectors(length, fields, self._job.real, each)


class Transposed(Unit):
    """It has one part. The table lists one group's examples after the other's."""

    def __init__(self, job: Job, number: Value, worker: Value) -> None:
        super().__init__(job, number, worker)
        self.first = constant(0)
        self._channel = self.group * job.group_channels
        self._channels = (self.groups - 1) * job.group_channels + job.pieces
        self._length = job.outer * self.groups * job.depth * job.inner  # of each example

    def each_part(self, step: str, parts: Value, *values: Value, backwards: bool = False) -> None:
        getattr(self, step)(constant(0), *values)

    def merge_parts(self, fields: int, parts: Value) -> None:
        """The sums are in place."""

    def saved_places(self) -> Iterator[tuple[Lanes, Lanes]]:
        """Each BLOCK of examples lists one group after the other, however units are cut."""
        job = self.job
        for group in loop(0, self.groups):
            for at in short_vectors(self.examples):
                block = (self.example + at.start) & -BLOCK
                before = block * job.groups + (self.group + group) * minimum(
                    job.batch - block, BLOCK
                )
                yield at.shifted(group * self.examples), at.shifted(before + self.example - block)

    def prepare(self) -> None:
        if self.job.variant.forward:
            self._copy_in(_X, lambda run, at: run.to_sum(at))
        else:
            self._copy_in(_X, lambda run, at: run.x[at])
            self._copy_in(_DY, lambda run, at: run.dy[at])
        if self.job.variant.skip and self.job.variant.finds_z:
            self._copy_in(_SKIP, lambda run, at: run.skip[at])
        if self.job.variant.mask != Masking.NONE:
            self._copy_mask()

    def measure(self, part: Value, attempt: Value) -> None:
        job = self.job
        fields, length = 2 + (job.variant.mask != Masking.NONE), job.piece_length * job.join
        for group in self._groups(0, self.groups):
            piece_sums = partial(group.sum_piece, Run.deviation_terms, fields, length)
            # The pieces are chains already, and two whole ones would use up y's bound.
            sums = sum_vectors(job.pieces // job.join, fields, job.real, piece_sums, CHAIN // 2)
            self._store_sums(group, [*sums, (job.pieces * job.piece_length).to(F64)][:3])

    def normalize(self, part: Value) -> None:
        self._write(Run.output)

    def sum_gradients(self, part: Value) -> None:
        """The terms of dbias and dweight gather in a vector for each channel."""
        job, channels = self.job, self._channels

        def weighted_sums(group: _Group, piece: Value) -> list[Term]:
            affine = self._parameters(group, piece) if job.variant.activation else (None, None)
            sums = group.sum_piece(_Element.gradient_terms, 2, job.piece_length, piece, *affine)
            for field, value in enumerate(sums):
                self.chains.row(field)[Lanes((group.channel + piece) * LANES)] += value
            weight, _ = self._parameters(group, piece)
            if job.variant.mask == Masking.NONE:
                return [(value, weight) for value in sums]
            return [(value, where(value != 0, weight, 0)) for value in sums]  # it may be NaN

        for first in loop(0, self.groups, job.chained_groups):
            for start in loop(0, channels * LANES, LANES):
                self.chains.row(0)[Lanes(start)] = self.chains.row(1)[Lanes(start)] = 0
            for group in self._groups(first, minimum(first + job.chained_groups, self.groups)):
                sums = sum_vectors(job.pieces, 2, job.real, partial(weighted_sums, group))
                self._store_sums(group, sums)
            for field in loop(0, where(parameters.wanted(job), 2, 0)):
                slot = self.slot(field).shifted(self._channel)
                for at in short_vectors(channels):
                    recent = Table(self.chains.row(field) + at.start * LANES, LANES)
                    total = lane_sums([recent.row(channel)[_ALL] for channel in range(LANES)])
                    slot.add(at, total, self.opens_slot & (first == 0))

    def late_gain(self) -> Value:
        return self.weight.gain(self._channel, self._channels)

    def differentiate(self, part: Value) -> None:
        self._write(Run.input_gradient)
        if self.job.variant.skip:
            with when(self.job.dskip.present):
                self._transpose_back(_DY)
                for bunch in self._bunches():
                    dskip, flat = self.job.dskip + bunch.runs[0].start, self._flat(self._length)
                    for at in vectors(bunch.length):
                        dskip[at] = flat.row(bunch.first)[at]

    def write_moments(self) -> None:
        """They go in the order of the examples."""
        job = self.job
        found = Table(Pointer.at(self.own + job.merged, FLOAT64), job.sums_pitch)
        for at in self.places():
            settle.write_moments(found, self.table, self.merged, at)
        moments = self.moments(self.group)
        for example in loop(0, self.examples):
            for group in loop(0, self.groups):
                for field in range(MOMENT_FIELDS):
                    value = found.row(field)[group * self.examples + example]
                    moments.row(field)[(self.example + example) * job.groups + group] = value

    def copy_of(self, which: int, example: Any = 0) -> Pointer:
        job = self.job
        copies = Table(Pointer.at(self.own + job.lanes, job.variant.compute), job.lanes_pitch)
        return copies.row(which) + example * job.copy_length

    def _groups(self, first: Any, stop: Value) -> Iterator[_Group]:
        for group in loop(first, stop):
            for example in loop(0, self.examples, LANES):
                yield _Group(self, group, example)

    def _parameters(self, group: _Group, piece: Value) -> list[Value]:
        channel = self._channel + group.channel + piece
        return [source.starting(channel)[0] for source in (self.weight, self.bias)]

    def _store_sums(self, group: _Group, sums: list[Value]) -> None:
        for field, value in enumerate(sums):
            self.merged.row(field)[group.place] = value

    def _write(self, formula: Callable[..., Value]) -> None:
        """Each result replaces its element of x."""
        job = self.job
        for group in self._groups(0, self.groups):
            for piece in loop(0, job.pieces):
                values = self._parameters(group, piece)
                for number in loop(0, job.piece_length):
                    run = group.element(piece, number)
                    run.x[_ALL] = run.masked(_ALL, formula(run, _ALL, group.statistic, *values))
        self._transpose_back(_X)
        if job.variant.forward:  # before the total is tallied
            self._clear_hidden()
        for bunch in self._bunches():
            bunch.write(lambda run, at, value: value, self._flat(self._length).row(bunch.first))
        if not job.variant.forward:
            self._clear_hidden()

    def _clear_hidden(self) -> None:
        """The total and its gradient are written as if they were valid."""
        job = self.job
        if job.variant.mask == Masking.RUNS:
            for example in loop(self.example, self.example + self.examples):
                whole = Run(job, example * self._length, job.in_mask(example))
                with when(whole.skipped):
                    whole.clear(self._length)

    def _copy_in(self, which: int, read: Callable[..., Value]) -> None:
        for bunch in self._bunches():
            (run,) = bunch.runs
            for at in vectors(bunch.length):
                self._flat(self._length).row(bunch.first)[at.whole] = read(run, at)
                if self.job.variant.forward and which == _X:
                    run.summed(at)
        self._transpose(which, self._length)

    def _copy_mask(self) -> None:
        job = self.job
        last = (self.groups - 1) * job.mask_group + (job.pieces - 1) * job.mask_piece
        length = last + (job.piece_length - 1) * job.mask_element + 1
        as_one = (length == job.mask_batch) & (job.spaced == 0) & (not job.variant.shares_mask)
        for example in loop(0, where(as_one, 1, self.examples)):
            start = job.in_mask(self.example + example) + self.group * job.mask_group
            mask = Pointer.at(job.mask.address + start, BYTE, job.real)
            for at in short_vectors(where(as_one, self.examples, 1) * length):
                self._flat(length).row(example)[at.whole] = mask[at]
        self._transpose(_MASK, length)

    def _transpose(self, which: int, length: Value) -> None:
        for flat, lanewise in self._blocks(which, length):
            fours = [flat.row(example)[_FOUR] for example in range(LANES)]
            for element, row in enumerate(transposed([joined(fours[n::4]) for n in range(4)])):
                lanewise.row(element)[_ALL] = row

    def _transpose_back(self, which: int) -> None:
        for flat, lanewise in self._blocks(which, self._length):
            rows = transposed([lanewise.row(element)[_ALL] for element in range(4)])
            for lane in range(LANES):
                row, first = rows[lane % 4], lane & -4
                flat.row(lane)[_FOUR] = shuffle(row, row, range(first, first + 4))

    def _blocks(self, which: int, length: Value) -> Iterator[tuple[Table, Table]]:
        """Four elements of a vector of examples, in the flat and in a transposed copy.

        An example's last four may reach into the next example, so its first four come last.
        """
        flat, last = self._flat(length), (length - 1) & -4
        for example in loop(0, self.examples, LANES):
            for done in loop(0, length, 4):
                lanewise = Table(self.copy_of(which, example) + (last - done) * LANES, LANES)
                yield Table(flat.row(example) + (last - done), flat.pitch), lanewise

    def _flat(self, length: Value) -> Table:
        """With a row for each example."""
        return Table(self.copy_of(_FLAT), where(self.job.spaced != 0, self.job.copy_length, length))

    def _bunches(self) -> Iterator[Bunch]:
        """Each example's elements, or all at once if they adjoin and are treated alike."""
        job = self.job
        masked = job.variant.add and job.variant.mask == Masking.ELEMENTS
        as_one = (
            (job.tiles == 1) & (job.spaced == 0) & (not (job.variant.drops or job.variant.gaps))
        )
        if masked:
            as_one &= (job.mask_batch == self._length) & (not job.variant.shares_mask)

        def locate(index: Value) -> tuple[Run, None]:
            example = self.example + index
            start = (example * job.outer * job.groups + self.group) * job.depth * job.inner
            if job.variant.add:
                in_mask = job.in_mask(example) if masked else None
                return AddedRun(job, start, in_mask, example, constant(0)), None
            return Run(job, start, None), None

        runs, length = (
            where(as_one, 1, self.examples),
            where(as_one, self.examples, 1) * self._length,
        )
        return bunches(job, (0, runs), length, None, locate, Bunch.skip)
