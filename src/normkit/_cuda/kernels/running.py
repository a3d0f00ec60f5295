"""The update of a batch norm's running statistics, in place and by one block."""

from __future__ import annotations

from typing import Any, NamedTuple

from numba import cuda

from normkit._cuda.kernels.arguments import Running, Specialization
from normkit._cuda.kernels.formulas import DOUBLE
from normkit._cuda.kernels.teams import Teams, team_max
from normkit._cuda.language import advance, device, load, present, store, thread, where
from normkit._math import running

_blend = device(running.blend)
_estimate = device(running.estimate)


class Update(NamedTuple):
    block: Teams
    channels: int
    cumulative: int  # whether the momentum is 1 / batches
    unbiased: int
    largest: float  # of the statistics' dtype


@device
def advance_running(io: Any, update: Update) -> None:
    teams, channels, origin = update.block, update.channels, thread() * 0
    batches = load(io.batches, origin, present(io.batches), DOUBLE) + 1
    updated, first = DOUBLE, 0
    while first < channels:
        at, first = thread() + first, advance(first, teams.size)
        exists = at < channels
        missed = load(io.missed, at, exists & present(io.missed), DOUBLE)
        missed = where((missed >= 0) & (missed < batches), missed, 0)
        momentum = where(update.cumulative != 0, 1 / (batches - missed), io.momentum)
        count = load(io.moments, at, exists, DOUBLE)
        mean = load(io.moments + channels, at, exists, DOUBLE)
        var = load(io.moments + 3 * channels, at, exists, DOUBLE)
        var, enough = _estimate(count, var, update.unbiased != 0)
        mean, mean_fits = _blend(
            load(io.running_mean, at, exists, DOUBLE), mean, momentum, update.largest
        )
        var, var_fits = _blend(
            load(io.running_var, at, exists, DOUBLE), var, momentum, update.largest
        )
        usable = enough & mean_fits & var_fits
        store(io.running_mean, at, usable, mean)
        store(io.running_var, at, usable, var)
        updated = where(usable, 1, updated)
        store(io.missed, at, exists & present(io.missed), where(usable, missed, missed + 1))
    counted, first = team_max(teams, updated) > 0, 0
    while first < channels:  # no channel misses a batch that is not counted
        at, first = thread() + first, advance(first, teams.size)
        undone = (at < channels) & present(io.missed) & ~counted
        store(io.missed, at, undone, load(io.missed, at, undone, DOUBLE) - 1)
    store(io.batches, origin, counted & (thread() == 0) & present(io.batches), batches)


def running_statistics(v: Specialization) -> Any:
    @cuda.jit
    def kernel(io: Running, update: Update) -> None:
        advance_running(io, update)

    return kernel
