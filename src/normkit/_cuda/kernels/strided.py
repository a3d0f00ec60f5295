"""Statistics of any size and layout: teams walk over x in tiles, and `merge` joins their sums.

With the option "runs", a team keeps to one channel and walks along its contiguous runs. Without,
each lane keeps to one column of a matrix and walks down its rows. What a lane keeps to fixes its
statistic and weight, unless the option "moving_weight" or "moving_statistic" says that one of them
changes along the walk.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from numba import cuda

from normkit._cuda.kernels.arguments import (
    Backward,
    Forward,
    MaskSteps,
    Numbers,
    Specialization,
    lane_numbers,
)
from normkit._cuda.kernels.epilogue import epilogue_of
from normkit._cuda.kernels.formulas import (
    added,
    input_gradient,
    load_statistic,
    normalized,
    normalized_inside,
    recentered,
    scale_for,
    shifted,
    shrink_for,
    store_add_gradients,
)
from normkit._cuda.kernels.marks import NOTHING, hand_in, tallying
from normkit._cuda.kernels.running import Update, advance_running
from normkit._cuda.kernels.sets import Gaps, Sets, entering, skipping
from normkit._cuda.kernels.teams import Divisor, Teams, divide, seat, team_max, team_sum
from normkit._cuda.language import (
    Tile,
    any_of,
    constant,
    device,
    fold_max,
    fold_sum,
    load,
    maximum,
    present,
    reciprocal,
    stack,
    store,
    unstack,
    warp_any,
    where,
)

_FALSE = constant(False, bool)


class Walk(NamedTuple):
    teams: Teams
    blocks: int
    batch: int
    splits: Divisor  # the teams that share a walk
    slots: Divisor  # the teams side by side
    width: int  # the channels or columns that they cover
    length: int  # of a walk, in elements or rows
    steps: int  # the tiles in a team's part of it
    batch_step: int
    outer_step: int
    inner: Divisor
    channels: Divisor
    depth: Divisor
    groups: int
    folds: int  # narrow rows are laid side by side, this many at a time
    mask: MaskSteps
    gaps: Gaps
    statistics: int
    partials: int  # where they begin in scratch, after the table of statistics or means
    field: int  # the partial sums of one kind


class Place(NamedTuple):
    """What stays the same along a thread's walk."""

    batch: Tile
    column: Tile
    live: Tile
    start: Tile
    first: Tile  # its first position on the walk
    statistic: Tile
    channel: Tile
    mask: Tile
    partial: Tile
    leads: Tile


def _addressing(v: Specialization) -> Any:
    runs, masked = "runs" in v.options, v.mask_lanes > 0
    along, abreast = (v.lanes, 1) if runs else (1, v.lanes)
    chunks, tile_chunks = v.chunk_numbers(), v.chunks
    skipped, zeros = skipping(v), v.full(0, v.lanes)
    own_lanes, mask_lanes = lane_numbers(abreast), lane_numbers(v.mask_lanes)

    @device
    def locate(walk: Walk, index: Tile) -> Place:
        team, member = seat(walk.teams, index)
        part, slot = divide(team, walk.slots)
        batch, split = divide(part, walk.splits)
        column = slot * abreast
        live = (batch < walk.batch) & (column < walk.width)
        mask = batch * walk.mask.batch
        if runs:
            offset, channel = column * walk.inner.value, column
            mask = mask + channel * walk.mask.channel + mask_lanes * walk.mask.inner
        else:
            offset = column
            channel = divide(divide(column + own_lanes, walk.inner)[0], walk.channels)[1]
            cell, inner = divide(column + mask_lanes, walk.inner)
            fold, cell = divide(cell, walk.channels)
            mask = (
                mask + fold * walk.mask.outer + cell * walk.mask.channel + inner * walk.mask.inner
            )
        return Place(
            batch,
            column,
            live,
            batch * walk.batch_step + offset,
            split * (walk.steps * tile_chunks * walk.teams.size) + member,
            batch * walk.groups + divide(channel, walk.depth)[0],
            channel,
            mask,
            part * walk.width + column + walk.partials,
            live & (member == 0),
        )

    @device
    def visit(mask: Any, walk: Walk, place: Place, step: int) -> Any:
        """A tile's positions on the walk and offsets in x, and what of it exists and is valid."""
        position = (place.first + (chunks + step * tile_chunks) * walk.teams.size) * along
        inside = place.live & (position < walk.length)
        if runs:
            outer, inner = divide(position, walk.inner)
            at = outer * walk.outer_step + inner
            mask_at = outer * walk.mask.outer + inner * walk.mask.inner
        else:
            at, mask_at = position * walk.outer_step, position * (walk.folds * walk.mask.outer)
        valid = load(mask, place.mask + mask_at, inside, _FALSE) if masked else inside
        return position, at, inside, valid

    @device
    def load_x(io: Any, walk: Walk, place: Place, position: Tile, at: Tile, inside: Tile) -> Tile:
        """Only trailing rows have gaps. A team walks along one of them, or else down all."""
        row = place.batch if runs else position
        return load(io.x + place.start, at + skipped(io, walk.gaps, row), inside, zeros)

    return locate, visit, load_x, along, abreast


def strided_moments(v: Specialization) -> Any:
    """Partial count, pivot, sums of d = x * scale - pivot and of its square, and peak."""
    enter, (locate, visit, load_x, along, abreast) = entering(v), _addressing(v)
    masked, add, lanes = v.mask_lanes > 0, v.add, lane_numbers(v.lanes)
    zero, zeros = v.full(0, abreast), v.full(0, v.lanes)
    by_lane = v.mask_lanes > 1
    none, weighs = v.full(0, abreast if by_lane else 1), v.full(1 if by_lane else along)

    @cuda.jit
    def kernel(buffers: Forward, walk: Walk, numbers: Numbers, sets: Sets) -> None:
        io, index = enter(buffers, sets)
        place = locate(walk, index)
        scale, again = zero + 1, False
        while True:
            count, pivot, first, second, peak = none, zero, zero, zero, zero
            step = 0
            while step < walk.steps:
                position, at, inside, valid = visit(io.mask, walk, place, step)
                x = load_x(io, walk, place, position, at, inside)
                if add:
                    residual = load(io.residual + place.start, at, inside, zeros)
                    x = added(io, x, residual, place.batch, position + lanes, numbers)
                x = where(valid, x, 0) if masked else x
                if add:
                    store(io.total + place.start, at, inside, x)
                peak = maximum(peak, fold_max(abs(x), zero))
                x = x * scale
                arrived = fold_sum(where(valid, weighs, 0), zero)
                if numbers.center != 0:
                    # The pivot follows the running mean, so no sum of squares ever cancels.
                    excess = fold_sum(x, zero) - arrived * pivot + first
                    moved = pivot + excess * reciprocal(maximum(count + arrived, 1))
                    first, second = shifted(count, first, second, pivot - moved)
                    pivot = moved
                d = x - where(valid, pivot, 0)
                count, first = count + arrived, first + fold_sum(d, zero)
                second, step = second + fold_sum(d * d, zero), step + 1
            peak = team_max(walk.teams, peak)
            scale = scale_for(peak, numbers)
            if again or not warp_any(scale != 1):
                break
            again = True

        total, weighted = unstack(team_sum(walk.teams, stack(count + zero, count * pivot)))
        common = weighted * reciprocal(maximum(total, 1))
        if numbers.center != 0:
            first, second = shifted(count, first, second, pivot - common)
        first, second = unstack(team_sum(walk.teams, stack(first, second)))
        if numbers.center != 0:
            common, first, second = recentered(total, common, first, second)
        store(io.scratch, place.partial, place.leads, total)
        store(io.scratch + walk.field, place.partial, place.leads, common)
        store(io.scratch + 2 * walk.field, place.partial, place.leads, first)
        store(io.scratch + 3 * walk.field, place.partial, place.leads, second)
        store(io.scratch + 4 * walk.field, place.partial, place.leads, peak)

    return kernel


def _parameters(v: Specialization) -> Any:
    along = {"moving_weight", "runs"} <= v.options
    no_weight, no_bias = (v.full(value, v.lanes if along else 1) for value in (1, 0))

    @device
    def parameters(io: Any, channel: Tile, valid: Tile) -> tuple[Tile, Tile]:
        weight = load(io.weight, channel, valid & present(io.weight), no_weight)
        return weight, load(io.bias, channel, valid & present(io.bias), no_bias)

    return parameters


def strided_apply(v: Specialization) -> Any:
    """With the option "tracks", the first block updates the running statistics instead."""
    enter, (locate, visit, load_x, _, _) = entering(v), _addressing(v)
    masked, add, moving = v.mask_lanes > 0, v.add, "moving_weight" in v.options
    zero, zeros = v.full(0), v.full(0, v.lanes)
    tracks, skips, (finish, _) = int("tracks" in v.options), v.skip, epilogue_of(v)
    parameters, tallies, tallied = _parameters(v), "tallies" in v.options, tallying(v)

    @cuda.jit
    def kernel(buffers: Forward, walk: Walk, update: Update, numbers: Numbers, sets: Sets) -> None:
        io, index = enter(buffers, sets)
        if tracks:  # noqa: SIM102  (Numba drops only a branch on a constant)
            if any_of(index == 0):
                advance_running(io, update)
                return
        # Backwards, to begin with what the pass before left in L2.
        place = locate(walk, walk.blocks - 1 + tracks - index)
        statistic = load_statistic(io.scratch, walk.statistics, place.statistic, place.live, zero)
        if not moving:
            weight, bias = parameters(io, place.channel, place.live)
        step, mark = walk.steps, NOTHING
        while step > 0:
            step -= 1
            position, at, inside, valid = visit(io.mask, walk, place, step)
            if add:
                x = load(io.total + place.start, at, inside, zeros)
            else:
                x = load_x(io, walk, place, position, at, inside)
            skip = load(io.skip + place.start, at, inside, zeros) if skips else zero
            if tallies:
                mark = mark + tallied(io, place.start, at, inside, x)
            if moving:
                weight, bias = parameters(io, position, inside)
            y = finish(normalized(x, statistic), weight, bias, skip, numbers.slope)
            store(io.y + place.start, at, inside, where(valid, y, 0) if masked else y)
        if tallies:
            hand_in(io, mark)

    return kernel


def strided_backward(v: Specialization) -> Any:
    """With "sums", partial sums of dy and of dy * h, and the peak of dy. With "dx", that.

    A moving weight multiplies dy in the sums. With "given", dx does not depend on them.
    """
    enter, (locate, visit, load_x, along, abreast) = entering(v), _addressing(v)
    masked, add, lanes = v.mask_lanes > 0, v.add, lane_numbers(v.lanes)
    with_sums, with_dx = "sums" in v.options, "dx" in v.options
    moving_weight, moving_statistic = "moving_weight" in v.options, "moving_statistic" in v.options
    given, activated, skips = "given" in v.options, v.activation is not None, v.skip
    tallies, tallied = "tallies" in v.options, tallying(v)
    may_skip_x = given and not (activated or tallies)
    parameters, (_, upstream) = _parameters(v), epilogue_of(v)
    own_parameters = activated and not moving_weight
    zero, zeros, no_weight = (
        v.full(0, abreast),
        v.full(0, v.lanes),
        v.full(1, along if moving_weight else 1),
    )
    no_mean, no_shrink = (v.full(value, along if moving_statistic else 1) for value in (0, 1))

    @device
    def look_up(io: Backward, walk: Walk, at: Tile, valid: Tile, with_means: bool) -> Any:
        stride, known = walk.statistics, valid & with_means
        return load_statistic(io.stats, stride, at, valid, no_mean), (
            load(io.scratch, at, known, no_mean),
            load(io.scratch + stride, at, known, no_mean),
            load(io.scratch + 2 * stride, at, known, no_shrink),
        )

    @cuda.jit
    def kernel(buffers: Backward, walk: Walk, numbers: Numbers, sets: Sets) -> None:
        io, index = enter(buffers, sets)
        place = locate(walk, walk.blocks - 1 - index if with_dx else index)
        projects = present(io.means) if given else with_dx
        reads_x = projects or present(io.dweight) if may_skip_x else True
        if not moving_statistic:
            statistic, means = look_up(io, walk, place.statistic, place.live, projects)
        if own_parameters:
            affine = parameters(io, place.channel, place.live)
        if with_dx:
            weight = load(io.weight, place.channel, place.live & present(io.weight), no_weight)
            if given:
                # No table says how to shrink dy. But if weight * rstd is out of range, both pull
                # the same way, and dy * weight lies between dy and the result.
                pivot, rest, rstd, scale = statistic
                both = abs(weight * rstd)
                first = (both >= numbers.tiny) & (both <= numbers.largest) & (not projects)
                weight = where(first, weight * rstd, weight)
                outer = pivot, rest, where(first, 1, rstd), scale
        shrink, again = zero + 1, False
        while True:
            sums, peak = stack(zero, zero), zero
            done, mark = 0, NOTHING
            while done < walk.steps:
                step = walk.steps - 1 - done if with_dx else done
                done += 1
                position, at, inside, valid = visit(io.mask, walk, place, step)
                dy = load(io.dy + place.start, at, inside, zeros)
                x = load_x(io, walk, place, position, at, inside & reads_x)
                if tallies:
                    mark = mark + tallied(io, place.start, at, inside, x)
                if moving_statistic:
                    statistic, means = look_up(io, walk, position, inside, projects)
                if with_sums and not masked:
                    h = normalized_inside(x, statistic, inside)
                else:
                    h = normalized(x, statistic)
                if activated:
                    if moving_weight:
                        affine = parameters(io, position, inside)
                    skip = load(io.skip + place.start, at, inside, zeros) if skips else zero
                    dy = upstream(dy, h, affine[0], affine[1], skip, numbers.slope)
                if with_sums:
                    g, shrunk = dy, dy * shrink
                    if moving_weight:
                        weight = load(io.weight, position, inside & present(io.weight), no_weight)
                        g, shrunk = g * weight, shrunk * weight
                    if masked:
                        g, shrunk, h = (
                            where(valid, g, 0),
                            where(valid, shrunk, 0),
                            where(valid, h, 0),
                        )
                    peak = maximum(peak, fold_max(abs(g), zero))
                    sums = sums + stack(fold_sum(shrunk, zero), fold_sum(shrunk * h, zero))
                if with_dx:
                    if skips:
                        dskip = where(valid, dy, 0) if masked else dy
                        store(io.dskip + place.start, at, inside & present(io.dskip), dskip)
                    h = where(projects, h, 0) if given else h
                    dx = input_gradient(
                        dy * (weight * means[2]), h, means, outer if given else statistic
                    )
                    if add:
                        dx = dx + load(
                            io.dtotal + place.start, at, inside & present(io.dtotal), zeros
                        )
                    dx = where(valid, dx, 0) if masked else dx
                    if add:
                        chunks = place.start, at, inside
                        store_add_gradients(io, chunks, dx, position, place.column + lanes, numbers)
                    else:
                        store(io.dx + place.start, at, inside & present(io.dx), dx)
            if tallies:
                hand_in(io, where(again, 0, mark))
            if not with_sums:
                return
            peak = team_max(walk.teams, peak)
            shrink = shrink_for(peak, numbers)
            if again or not warp_any(shrink != 1):
                break
            again = True

        of_dy, of_products = unstack(team_sum(walk.teams, sums))
        store(io.scratch, place.partial, place.leads, of_dy)
        store(io.scratch + walk.field, place.partial, place.leads, of_products)
        store(io.scratch + 2 * walk.field, place.partial, place.leads, peak)

    return kernel
