"""Each channel's elements come in long runs: batch, group and instance norm on NCHW."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from normkit._cpu.kernels.bunch import Bunch, bunches
from normkit._cpu.kernels.channels import ChannelUnit
from normkit._cpu.kernels.formulas import BIAS, WEIGHT, Run, Statistic
from normkit._cpu.kernels.job import Job
from normkit._cpu.kernels.settle import SAMPLE
from normkit._cpu.schedule.settings import SAMPLES
from normkit._cpu.simd.machine import LANES
from normkit._cpu.simd.memory import Pointer, Table
from normkit._cpu.simd.vector import Cell, Value, constant, loop, minimum, vectors, when, where


class Planes(ChannelUnit):
    """Consecutive groups, of several examples only if there is no outer axis between them.

    A part is a range of the outer and of the inner axis.
    """

    def __init__(self, job: Job, number: Value, worker: Value, sliced: Value | None = None) -> None:
        super().__init__(job, number, worker, sliced, channel_span=1)

    def measure(self, part: Value, attempt: Value) -> None:
        self._clear_sums(3, part)
        sampling = (attempt == SAMPLE) & (self.job.sample_step > 0)
        for bunch in self._bunches(part, self.job.sum_bunched, Bunch.skip, sampling=sampling):
            self._add_sums(part, bunch, bunch.sum_deviations())

    def normalize(self, part: Value) -> None:
        for bunch in self._bunches(part, None, Bunch.clear):
            self._write(bunch, Run.output)

    def sum_gradients(self, part: Value) -> None:
        job = self.job
        self._clear_sums(2, part)
        hidden = Bunch.clear if job.variant.given else Bunch.skip
        for bunch in self._bunches(part, job.sum_bunched, hidden):
            self._add_sums(part, bunch, bunch.sum_gradients(*self._parameters(bunch)))
            if job.variant.given:
                with when(job.dx.present):
                    self._write(bunch, Run.input_gradient)

    def differentiate(self, part: Value) -> None:
        for bunch in self._bunches(part, None, Bunch.clear):
            self._write(bunch, Run.input_gradient)

    def _clear_sums(self, fields: int, part: Value) -> None:
        for field in loop(0, fields):
            for at in vectors(self.job.sums_pitch):
                self.partial(field, part).set(at, 0)

    def _add_sums(self, part: Value, bunch: Bunch, sums: Sequence[Value]) -> None:
        for field, value in enumerate(sums):
            self.partial(field, part).add(bunch.places, value)

    def _parameters(self, bunch: Bunch) -> list[list[Value]]:
        members, rows = range(len(bunch.runs)), (WEIGHT, BIAS)
        return [[self.lanes.row(row)[bunch.first + index] for index in members] for row in rows]

    def _write(self, bunch: Bunch, formula: Callable[..., Value]) -> None:
        bunch.write(formula, bunch.statistics, *self._parameters(bunch))

    def _bunches(
        self,
        part: Value,
        bunched: Value | None,
        hidden: Callable[[Bunch], None],
        sampling: Value | None = None,
    ) -> Iterator[Bunch]:
        """The part's runs, numbered within the unit. Only `measure` joins channels."""
        job = self.job
        join = constant(1) if sampling is None else self.join
        run_length, part_length = job.inner * join, job.part_length * join
        statistics = Table(
            Pointer.at(self.own + where(join > 1, job.table, job.lanes), job.variant.compute),
            where(join > 1, job.table_pitch, job.lanes_pitch),
        )
        numbers = 0, self.count * where(join > 1, 1, self.depth)
        skip = job.mask_batch - job.channels * job.mask_channel  # in the mask, between examples
        cuts = (job.inner + job.part_length - 1) // job.part_length
        first, start = part // cuts * job.part_rows, part % cuts * part_length
        rows = minimum(job.outer - first, job.part_rows)
        for number in loop(0, rows if sampling is None else where(sampling, SAMPLES, rows)):
            row, begin, most = Cell(first + number), Cell(start), Cell(part_length)
            if sampling is not None:
                with when(sampling):
                    place = number * job.sample_step + job.sample_step // 2
                    row.value, begin.value = place // job.inner, place % job.inner * join
                    most.value = LANES
            plane = (self.example * job.outer + row.value) * job.channels + self.channel
            origin = Run(
                job,
                plane * job.inner + begin.value,
                job.in_mask(self.example)
                + row.value * job.mask_outer
                + self.channel * job.mask_channel
                + begin.value * int(job.variant.masks_elements),
            )

            def locate(index: Value, origin: Run = origin) -> tuple[Run, Statistic]:
                example = index * join * job.examples_per_plane >> 32
                in_mask = index * job.mask_channel + example * skip
                return origin.shifted(index * run_length, in_mask), Statistic.read(
                    statistics, index
                )

            length = minimum(run_length - begin.value, most.value)
            yield from bunches(job, numbers, length, bunched, locate, hidden)
