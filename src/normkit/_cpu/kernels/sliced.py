"""A group with too many channels to keep sums for each: its channels take turns in slices."""

from __future__ import annotations

from normkit._cpu.kernels.channels import ChannelUnit
from normkit._cpu.kernels.columns import Columns
from normkit._cpu.kernels.planes import Planes
from normkit._cpu.kernels.sums import Totals
from normkit._cpu.kernels.unit import Unit
from normkit._cpu.schedule.settings import Family
from normkit._cpu.simd.vector import Lanes, Value, constant, loop


class Sliced(Unit):
    """One statistic. Each slice is a unit of the variant's family, with the same scratch memory."""

    def each_part(self, step: str, parts: Value, *values: Value, backwards: bool = False) -> None:
        """Slice after slice. Their sums are added in that order."""
        job, fields = self.job, {"measure": 3, "sum_gradients": 2}.get(step, 0)
        totals, only = Totals.local(3, job.real), Lanes(constant(0), width=1)
        for done in loop(0, job.slices):
            piece = self._slice(job.slices - 1 - done if backwards else done)
            piece.take_turn(step, parts, *values, backwards=backwards)
            for field in range(fields):
                totals.shifted(field).add(only, piece.merged.row(field)[only], done == 0)
        for field in range(fields):
            self.merged.row(field)[only] = totals.shifted(field).get(only)

    def merge_parts(self, fields: int, parts: Value) -> None:
        """The sums are in place."""

    def late_gain(self) -> Value:
        return self.weight.gain(self.group * self.job.depth, self.job.depth)

    def _slice(self, number: Value) -> ChannelUnit:
        family = Planes if self.job.variant.family == Family.PLANES else Columns
        return family(self.job, self.number, self.worker, number)
