"""Each channel's elements come in long runs: batch, group and instance norm on NCHW."""

from __future__ import annotations

from collections.abc import Iterator

from normkit._cpu.formulas import Run, Statistic
from normkit._cpu.job import Job
from normkit._cpu.machine import LANES
from normkit._cpu.schedule import SAMPLES
from normkit._cpu.settle import SAMPLE
from normkit._cpu.unit import Unit
from normkit._cpu.vector import Cell, Value, loop, minimum, when


class Planes(Unit):
    """Consecutive groups of one example. A part is a range of the outer and of the inner axis."""

    def __init__(self, job: Job, number: Value, worker: Value) -> None:
        super().__init__(job, number, worker)
        self.span, self.channel = job.depth, self.group * job.depth

    def _runs(
        self, part: Value, sampling: Value | None = None
    ) -> Iterator[tuple[Value, Value, Run, Statistic]]:
        """For each run of the part: its channel within the unit, its length, and so on."""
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
            for index in loop(0, self.count):
                statistic = Statistic.read(self.table, index)
                for channel in loop(index * job.depth, (index + 1) * job.depth):
                    run = origin.shifted(channel * job.inner, channel * job.mask_channel)
                    yield channel, length, run, statistic

    def measure(self, part: Value, attempt: Value) -> None:
        self.clear_partial(3, part)
        for channel, length, run, statistic in self._runs(part, attempt == SAMPLE):
            with when(~run.skipped):
                for field, value in enumerate(run.sum_deviations(length, statistic)):
                    self.partial(field, part).add(channel, value)

    def normalize(self, part: Value) -> None:
        for channel, length, run, statistic in self._runs(part):
            weight, bias = (p.starting(self.channel + channel)[0] for p in (self.weight, self.bias))
            for at in run.to_write(length):
                run.write_output(at, statistic, weight, bias)

    def sum_gradients(self, part: Value) -> None:
        self.clear_partial(2, part)
        for channel, length, run, statistic in self._runs(part):
            with when(~run.skipped):
                for field, value in enumerate(run.sum_gradients(length, lambda _, s=statistic: s)):
                    self.partial(field, part).add(channel, value)

    def differentiate(self, part: Value) -> None:
        for channel, length, run, statistic in self._runs(part):
            weight = self.weight.starting(self.channel + channel)[0]
            for at in run.to_write(length):
                run.write_gradient(at, statistic, weight)
