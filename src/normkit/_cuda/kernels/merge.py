"""The small kernels between passes. They join partial sums in float64, in a fixed order."""

from __future__ import annotations

from typing import Any, NamedTuple

from numba import cuda

from normkit._core.backend import FLOAT64
from normkit._cuda.kernels.arguments import Backward, Forward, Numbers, Specialization
from normkit._cuda.kernels.formulas import (
    DOUBLE,
    load_statistic,
    not_negative,
    recentered,
    scale_for,
    settle,
    shifted,
    shrink_for,
    store_moments,
    store_statistic,
)
from normkit._cuda.kernels.sets import Sets, entering
from normkit._cuda.kernels.teams import Divisor, Teams, divide, seat, team_max, team_sum
from normkit._cuda.language import (
    Tile,
    any_of,
    cast,
    device,
    fold_max,
    fold_sum,
    load,
    maximum,
    present,
    reciprocal,
    stack,
    store,
    unit_scale,
    unstack,
    where,
)


class Merge(NamedTuple):
    """Partial sums of shape (batch, splits, groups, run), to be summed over splits and run."""

    teams: Teams
    items: int  # batch * groups
    groups: Divisor
    splits: int
    run: Divisor
    cells: Divisor  # the neighbours in a run that share a weight
    depth: int
    steps: int
    partials: int
    field: int


def _addressing(v: Specialization) -> Any:
    chunks, tile_chunks = v.chunk_numbers(), v.chunks

    @device
    def visit(merge: Merge, item: Tile, member: Tile, step: int) -> Any:
        """The offsets of a tile of partial sums, which exist, and their channels."""
        batch, group = divide(item, merge.groups)
        term = (
            cast(member + chunks * merge.teams.size, item) + step * tile_chunks * merge.teams.size
        )
        split, cell = divide(term, merge.run)
        at = ((batch * merge.splits + split) * merge.groups.value + group) * merge.run.value + cell
        inside = (item < merge.items) & (split < merge.splits)
        return at + merge.partials, inside, group * merge.depth + divide(cell, merge.cells)[0]

    return visit


@device
def _accumulate(total: Tile, lost: Tile, term: Tile) -> tuple[Tile, Tile]:
    """Kahan's sum, which lets infinity stay infinity."""
    term = term - lost
    new = total + term
    lost = (new - total) - term
    return new, where(lost == lost, lost, 0)


@device
def _publish(
    io: Forward, items: int, item: Tile, leads: Tile, statistic: Any, per_element: Tile
) -> None:
    store_statistic(io.scratch, items, item, leads, statistic, per_element)
    store_statistic(io.stats, items, item, leads & present(io.stats), statistic, per_element)


def merge_moments(v: Specialization) -> Any:
    enter = entering(v)
    visit, zero = _addressing(v), v.full(0)

    @device
    def gather(
        io: Forward, merge: Merge, at: Tile, inside: Tile, scale: Tile, numbers: Numbers
    ) -> Any:
        """Partial counts, pivots and sums, all at one scale."""
        count, pivot, first, second = load_statistic(io.scratch, merge.field, at, inside, DOUBLE)
        own = scale_for(load(io.scratch + 4 * merge.field, at, inside, zero), numbers)
        ratio = scale * unit_scale(cast(own, DOUBLE))
        return count, pivot * ratio, first * ratio, second * ratio * ratio

    @cuda.jit
    def kernel(buffers: Forward, merge: Merge, numbers: Numbers, sets: Sets) -> None:
        io, index = enter(buffers, sets)
        item, member = seat(merge.teams, index)
        peak = zero
        for step in range(merge.steps):
            at, inside, _ = visit(merge, item, member, step)
            peak = maximum(
                peak, fold_max(load(io.scratch + 4 * merge.field, at, inside, zero), zero)
            )
        scale = cast(scale_for(team_max(merge.teams, peak), numbers), DOUBLE)

        sums = stack(DOUBLE, DOUBLE)
        for step in range(merge.steps):
            at, inside, _ = visit(merge, item, member, step)
            counts, pivots, _, _ = gather(io, merge, at, inside, scale, numbers)
            sums = sums + stack(fold_sum(counts, zero), fold_sum(counts * pivots, zero))
        count, weighted = unstack(team_sum(merge.teams, sums))
        per_element = where(count > 0, reciprocal(count), 0)
        pivot = weighted * per_element

        sums = lost = stack(DOUBLE, DOUBLE)
        for step in range(merge.steps):
            at, inside, _ = visit(merge, item, member, step)
            counts, pivots, firsts, seconds = gather(io, merge, at, inside, scale, numbers)
            if numbers.center != 0:
                firsts, seconds = shifted(counts, firsts, seconds, pivots - pivot)
            sums, lost = _accumulate(
                sums, lost, stack(fold_sum(firsts, zero), fold_sum(seconds, zero))
            )
        first, second = unstack(team_sum(merge.teams, sums))

        rest = DOUBLE
        if numbers.center != 0:
            pivot, first, second = recentered(count, pivot, first, second)
            rest = first * per_element
        moments = pivot, rest, not_negative(second * per_element - rest * rest), scale
        leads = (member == 0) & (item < merge.items)
        store_moments(io, sets.statistics, item, leads & present(io.moments), count, moments)
        statistic = settle(moments, numbers.root_eps, numbers, zero)
        _publish(io, merge.items, item, leads, statistic, cast(per_element, zero))

    return kernel


def given_statistics(v: Specialization) -> Any:
    enter = entering(v)
    zero = v.full(0)

    @cuda.jit
    def kernel(buffers: Forward, merge: Merge, numbers: Numbers, sets: Sets) -> None:
        io, index = enter(buffers, sets)
        item, _ = seat(merge.teams, index)
        exists = item < merge.items
        mean = load(io.mean, item, exists, DOUBLE)
        rest = load(io.mean_rest, item, exists & present(io.mean_rest), DOUBLE)
        padded = load(io.var, item, exists, DOUBLE) + numbers.exact_eps
        statistic = settle((mean, rest, padded, DOUBLE + 1), 0.0, numbers, zero)
        _publish(io, merge.items, item, exists, statistic, zero)

    return kernel


@device
def _store_means(
    io: Backward, items: int, item: Tile, leads: Tile, means: Tile, shrink: Tile
) -> None:
    mean_g, mean_gh = unstack(means)
    store(io.scratch, item, leads, mean_g)
    store(io.scratch + items, item, leads, mean_gh)
    store(io.scratch + 2 * items, item, leads, shrink)


def merge_gradients(v: Specialization) -> Any:
    """With "means", each statistic's means of g and g * h. With "parameters", dweight and dbias.

    "weighted" says that the partial sums still lack the weight. Peaks tell how they are shrunk.
    With "twins" there are no peaks, but partial sums that are too large have shrunk twins.
    """
    visit, zero = _addressing(v), v.full(0)
    enter = entering(v)
    with_means, with_parameters = "means" in v.options, "parameters" in v.options
    weighted, twins = "weighted" in v.options, "twins" in v.options
    shrinks = with_means or v.compute == FLOAT64  # float32's sums cannot overflow here

    @device
    def gather(
        io: Backward, merge: Merge, item: Tile, member: Tile, step: int, numbers: Numbers
    ) -> Any:
        at, inside, channel = visit(merge, item, member, step)
        with_first = inside & (with_means or present(io.dbias))
        first = load(io.scratch, at, with_first, DOUBLE)
        second = load(io.scratch + merge.field, at, inside, DOUBLE)
        if twins:
            large = ~((abs(first) <= numbers.steep) & (abs(second) <= numbers.steep))
            peak = where(large, zero + numbers.largest, 1)
            if any_of(large):
                first = where(
                    large, load(io.scratch + 2 * merge.field, at, large & with_first, DOUBLE), first
                )
                second = where(large, load(io.scratch + 3 * merge.field, at, large, DOUBLE), second)
        else:
            peak = load(io.scratch + 2 * merge.field, at, inside, zero)
        weight = load(io.weight, channel, inside & (weighted and present(io.weight)), DOUBLE + 1)
        return first, second, peak, weight

    @cuda.jit
    def kernel(buffers: Backward, merge: Merge, numbers: Numbers, sets: Sets) -> None:
        io, index = enter(buffers, sets)
        item, member = seat(merge.teams, index)
        peaks = stack(DOUBLE, DOUBLE)
        if shrinks:
            for step in range(merge.steps):
                _, _, peak, weight = gather(io, merge, item, member, step, numbers)
                of_dy = cast(peak, DOUBLE)
                of_g = of_dy * abs(weight)
                peaks = maximum(peaks, stack(fold_max(of_dy, zero), fold_max(of_g, zero)))
            peaks = team_max(merge.teams, peaks)
        shrink, shrink_g = unstack(shrink_for(peaks, numbers))

        sums = lost = sums_g = lost_g = stack(DOUBLE, DOUBLE)
        for step in range(merge.steps):
            first, second, peak, weight = gather(io, merge, item, member, step, numbers)
            restore = cast(unit_scale(shrink_for(peak, numbers)), DOUBLE)
            if with_parameters:
                ratio = shrink * restore
                terms = stack(fold_sum(first * ratio, zero), fold_sum(second * ratio, zero))
                sums, lost = _accumulate(sums, lost, terms)
            if with_means:
                ratio = where(peak > 0, weight * (shrink_g * restore), 1)
                terms = stack(fold_sum(first * ratio, zero), fold_sum(second * ratio, zero))
                sums_g, lost_g = _accumulate(sums_g, lost_g, terms)

        leads = (member == 0) & (item < merge.items)
        if with_parameters:
            dbias, dweight = unstack(team_sum(merge.teams, sums) * unit_scale(shrink))
            store(io.dweight, item, leads & present(io.dweight), dweight)
            store(io.dbias, item, leads & present(io.dbias), dbias)
        if with_means:
            per_element = load(io.stats + 4 * merge.items, item, leads, DOUBLE)
            mean_g, mean_gh = unstack(team_sum(merge.teams, sums_g) * per_element)
            means = stack(where(numbers.center != 0, mean_g, 0), mean_gh)
            _store_means(io, merge.items, item, leads, means, shrink_g)

    return kernel


def given_means(v: Specialization) -> Any:
    enter = entering(v)

    @cuda.jit
    def kernel(buffers: Backward, merge: Merge, numbers: Numbers, sets: Sets) -> None:
        io, index = enter(buffers, sets)
        item, _ = seat(merge.teams, index)
        exists = item < merge.items
        weight = load(io.weight, item, exists & present(io.weight), DOUBLE + 1)
        mean_dy = load(io.means, item, exists, DOUBLE)
        means = stack(mean_dy, load(io.means + merge.items, item, exists, DOUBLE))
        shrink = shrink_for(fold_max(abs(means * weight), DOUBLE), numbers)
        _store_means(io, merge.items, item, exists, means * (weight * shrink), shrink)

    return kernel
