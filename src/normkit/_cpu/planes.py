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
from normkit._cpu.vector import Cell, Value, loop, minimum, when


class Planes(ChannelUnit):
    """Consecutive groups of one example. A part is a range of the outer and of the inner axis."""

    def __init__(self, job: Job, number: Value, worker: Value) -> None:
        super().__init__(job, number, worker, channel_span=1)
        self.channel = self.group * job.depth

    def _bunches(
        self, part: Value, writing: bool = False, sampling: Value | None = None
    ) -> Iterator[Bunch]:
        """The part's runs, numbered by their channel within the unit."""
        job = self.job
        cuts = (job.inner + job.part_length - 1) // job.part_length
        first, start = part // cuts * job.part_rows, part % cuts * job.part_length
        rows = Cell(minimum(job.outer - first, job.part_rows))
        if sampling is not None:
            with when(sampling):
                rows.value = SAMPLES
        for number in loop(0, rows.value):
            row, begin, most = Cell(first + number), Cell(start), Cell(job.part_length)
            if sampling is not None:
                with when(sampling):
                    place = number * job.sample_step + job.sample_step // 2
                    row.value, begin.value, most.value = (
                        place // job.inner,
                        place % job.inner,
                        LANES,
                    )
            length = minimum(job.inner - begin.value, most.value)
            origin = Run(
                job,
                ((self.example * job.outer + row.value) * job.channels + self.channel) * job.inner
                + begin.value,
                self.example * job.mask_batch
                + row.value * job.mask_outer
                + self.channel * job.mask_channel
                + begin.value * int(job.variant.masks_elements),
            )

            def locate(channel: Value, origin: Run = origin) -> tuple[Run, Statistic]:
                run = origin.shifted(channel * job.inner, channel * job.mask_channel)
                return run, Statistic.read(self.lanes, channel)

            bunched = None if writing else job.sum_bunched
            hidden = Bunch.clear if writing else lambda _: None
            yield from bunches(job, (0, self.width), length, bunched, locate, hidden)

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
