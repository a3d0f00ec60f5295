"""Each channel's elements come in long runs: batch, group and instance norm on NCHW."""

from __future__ import annotations

from collections.abc import Iterator

from normkit._cpu.bunch import Bunch, bunches
from normkit._cpu.formulas import BIAS, WEIGHT, Run, Statistic
from normkit._cpu.job import Job
from normkit._cpu.machine import LANES
from normkit._cpu.schedule import SAMPLES
from normkit._cpu.settle import SAMPLE
from normkit._cpu.unit import ChannelUnit
from normkit._cpu.vector import Cell, Value, constant, loop, minimum, when, where


class Planes(ChannelUnit):
    """Consecutive groups of one example. A part is a range of the outer and of the inner axis."""

    def __init__(self, job: Job, number: Value, worker: Value) -> None:
        super().__init__(job, number, worker, channel_span=1)
        self.channel = self.group * job.depth

    def _bunches(
        self, part: Value, writing: bool = False, sampling: Value | None = None
    ) -> Iterator[Bunch]:
        """The part's runs, numbered by their sum within the unit."""
        job = self.job
        join = constant(1) if writing else job.join
        run_length, part_length = job.inner * join, job.part_length * join
        statistics = self.lanes if writing else self.summing_table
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
                self.example * job.mask_batch
                + row.value * job.mask_outer
                + self.channel * job.mask_channel
                + begin.value * int(job.variant.masks_elements),
            )

            def locate(index: Value, origin: Run = origin) -> tuple[Run, Statistic]:
                run = origin.shifted(index * run_length, index * job.mask_channel)
                return run, Statistic.read(statistics, index)

            length = minimum(run_length - begin.value, most.value)
            if writing:
                yield from bunches(job, (0, self.width), length, None, locate, Bunch.clear)
            else:
                numbers = 0, self.count * self.span
                yield from bunches(job, numbers, length, job.sum_bunched, locate, lambda _: None)

    def _each(self, bunch: Bunch, row: int) -> list[Value]:
        return [self.lanes.row(row)[bunch.first + index] for index in range(len(bunch.runs))]

    def measure(self, part: Value, attempt: Value) -> None:
        self.clear_partial(3, part)
        for bunch in self._bunches(part, sampling=attempt == SAMPLE):
            for field, value in enumerate(bunch.sum_deviations()):
                self.partial(field, part).add(bunch.places, value)

    def normalize(self, part: Value) -> None:
        for bunch in self._bunches(part, writing=True):
            bunch.write(
                Run.output, bunch.statistics, self._each(bunch, WEIGHT), self._each(bunch, BIAS)
            )

    def sum_gradients(self, part: Value) -> None:
        self.clear_partial(2, part)
        for bunch in self._bunches(part):
            for field, value in enumerate(bunch.sums(2, Run.gradient_terms)):
                self.partial(field, part).add(bunch.places, value)

    def differentiate(self, part: Value) -> None:
        for bunch in self._bunches(part, writing=True):
            bunch.write(Run.input_gradient, bunch.statistics, self._each(bunch, WEIGHT))
