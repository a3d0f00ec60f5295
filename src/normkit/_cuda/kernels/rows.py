"""Statistics that fit in one team's registers: x is read once, by a single kernel.

A statistic is a contiguous row, with a weight for each element or, given the option "per_chunk",
for each chunk. With "across", each lane is a statistic of its own and chunks step along a middle
axis.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from numba import cuda

from normkit._cuda.kernels.arguments import (
    CHAIN,
    Backward,
    Forward,
    MaskSteps,
    Numbers,
    Specialization,
    lane_numbers,
)
from normkit._cuda.kernels.formulas import (
    DOUBLE,
    SHRINK,
    added,
    input_gradient,
    load_statistic,
    normalized,
    normalized_inside,
    not_negative,
    settle,
    shrink_for,
    store_add_gradients,
    store_moments,
    store_statistic,
)
from normkit._cuda.kernels.teams import Divisor, Teams, divide, seat, team_max, team_sum
from normkit._cuda.language import (
    Tile,
    any_of,
    block,
    cast,
    constant,
    device,
    fetch,
    fold_sum,
    load,
    prefetch,
    present,
    read_shared,
    reciprocal,
    rsqrt,
    stack,
    store,
    thread,
    unit_scale,
    unpack,
    unstack,
    warp_any,
    where,
    write_shared,
)

_FALSE = constant(False, bool)
_FIELDS = constant([[0], [1], [2], [3]], "int64")
_TRIES = 6  # at most: a new scale, and two new pivots before and after it


class Rows(NamedTuple):
    teams: Teams
    statistics: int
    width: int  # the elements of a statistic
    groups: Divisor
    depth: int
    inner: Divisor
    mask: MaskSteps
    per_element: Any  # 1 / width


class Rounds(NamedTuple):
    """In backward, a block keeps to one of `sets` sets of weights, and takes many rows."""

    sets: Divisor
    splits: int  # the blocks of a set
    steps: int
    mates: Teams  # the threads of a block that have the same weights
    everyone: Teams
    totals: int  # where shared memory keeps each thread's sums
    cells: int  # a block's partial sums of one kind
    field: int  # and all blocks'


def _addressing(v: Specialization) -> Any:
    across, per_chunk = "across" in v.options, "per_chunk" in v.options
    chunks, mask_lanes, masked = v.chunk_numbers(), lane_numbers(v.mask_lanes), v.mask_lanes > 0
    lanes = 1 if across else v.lanes

    @device
    def positions(rows: Rows, member: Tile) -> Tile:
        """Where in its statistic each of a thread's chunks begins."""
        return (member + chunks * rows.teams.size) * lanes

    @device
    def locate(rows: Rows, row: Tile, position: Tile) -> Any:
        """The chunks of x, as a start, offsets from it, and which of them exist."""
        inside = (row < rows.statistics) & (position < rows.width)
        if across:
            batch, group = divide(row, rows.groups)
            start = batch * rows.width * rows.groups.value + group
            return start, cast(position, row) * rows.groups.value, inside
        return row * rows.width, position, inside

    @device
    def channels(rows: Rows, row: Tile, position: Tile) -> Any:
        """The chunks' weights, as a start and offsets from it."""
        if across:
            return row * 0, position
        start = divide(row, rows.groups)[1] * rows.depth
        return start, divide(position, rows.inner)[0] if per_chunk else position

    @device
    def unmasked(mask: Any, rows: Rows, row: Tile, position: Tile, inside: Tile) -> Tile:
        if not masked:
            return inside
        batch, group = divide(row, rows.groups)
        steps = rows.mask
        if across:
            at = cast(position, row) * steps.outer + (group + mask_lanes) * steps.channel
        else:
            depth, inner = divide(position, rows.inner)
            at = (group * rows.depth + depth) * steps.channel + inner * steps.inner
            at = at + mask_lanes * (steps.inner if per_chunk else steps.channel)
        return load(mask + batch * steps.batch, at, inside, _FALSE)

    return positions, locate, channels, unmasked


def lanes_of(v: Specialization) -> tuple[int, int]:
    """The lanes of a statistic and of a weight."""
    across = "across" in v.options
    return v.lanes if across else 1, 1 if across or "per_chunk" in v.options else v.lanes


def rows_forward(v: Specialization) -> Any:
    positions, locate, channels, unmasked = _addressing(v)
    together, weight_lanes = lanes_of(v)
    masked, add, lanes = v.mask_lanes > 0, v.add, lane_numbers(v.lanes)
    zero, zeros, ones = v.full(0, together), v.full(0, v.lanes), v.full(1, v.lanes)
    no_weight, no_bias = v.full(1, weight_lanes), v.full(0, weight_lanes)

    @device
    def write(
        io: Forward, rows: Rows, row: Tile, statistic: Any, x: Tile, position: Tile, valid: Tile
    ) -> None:
        start, at, inside = locate(rows, row, position)
        first, channel = channels(rows, row, position)
        weight = load(io.weight + first, channel, inside & present(io.weight), no_weight)
        bias = load(io.bias + first, channel, inside & present(io.bias), no_bias)
        y = normalized(x, statistic) * weight + bias
        store(io.y + start, at, inside & present(io.y), where(valid, y, 0) if masked else y)

    @cuda.jit
    def kernel(io: Forward, rows: Rows, numbers: Numbers) -> None:
        team, member = seat(rows.teams, block())
        row, position = team * together, positions(rows, member)
        start, at, inside = locate(rows, row, position)
        x = load(io.x + start, at, inside, zeros)
        valid = unmasked(io.mask, rows, row, position, inside)
        if add:
            residual = load(io.residual + start, at, inside, zeros)
            x = added(io, x, residual, row, position + lanes, numbers)
        x = where(valid, x, 0) if masked else x
        if add:
            store(io.total + start, at, inside, x)
        count, per_element = zero + rows.width, zero + rows.per_element
        if masked:
            count = team_sum(rows.teams, fold_sum(where(valid, ones, 0), zero))
            per_element = where(count > 0, reciprocal(count), 0)

        # Most rows have a mean that is small beside their spread, and need only the first try.
        pivot, scale = zero, zero + 1
        floor = where(present(io.moments), zero, numbers.eps)
        tries = 1
        while True:
            d = x * scale - where(valid, pivot, 0)
            sums = team_sum(rows.teams, stack(fold_sum(d, zero), fold_sum(d * d, zero)))
            rest, square = unstack(sums * per_element)
            rest = where(numbers.center != 0, rest, 0)
            overflows = (scale == 1) & ~(square <= numbers.largest)
            poor = (5 * rest * rest >= square) & (pivot + rest != pivot)
            faint = (scale == 1) & (square + floor < numbers.tiny) & (abs(pivot) < 1)
            if not warp_any(overflows | poor | faint) or tries == _TRIES:
                break
            pivot = where(faint, pivot * numbers.up, where(poor, pivot + rest, pivot))
            pivot = where(overflows, 0, pivot)
            scale = where(overflows, numbers.down, where(faint, numbers.up, scale))
            tries += 1

        variance = not_negative(square - rest * rest)
        padded = variance + numbers.eps
        rstd = rsqrt(padded)
        plain = (scale == 1) & (padded >= numbers.tiny) & (padded <= numbers.largest)
        leads = (member == 0) & (row < rows.statistics)
        if any_of(~plain) or present(io.moments):
            moments = (
                cast(pivot, DOUBLE),
                cast(rest, DOUBLE),
                cast(variance, DOUBLE),
                cast(scale, DOUBLE),
            )
            store_moments(io, rows.statistics, row, leads & present(io.moments), count, moments)
            if any_of(~plain):
                exact = settle(moments, numbers.root_eps, numbers, zero)
                pivot, rest = where(plain, pivot, exact[0]), where(plain, rest, exact[1])
                rstd, scale = where(plain, rstd, exact[2]), where(plain, scale, exact[3])
        statistic = pivot, rest, rstd, scale
        if any_of(leads) and present(io.stats):
            store_statistic(io.stats, rows.statistics, row, leads, statistic, per_element)

        # In two halves, as the whole tile's weights would not fit in registers beside it.
        xs, places, valids = unstack(x), unstack(position), unstack(valid)
        write(io, rows, row, statistic, xs[0], places[0], valids[0])
        write(io, rows, row, statistic, xs[1], places[1], valids[1])

    return kernel


def rows_backward(v: Specialization) -> Any:
    """With the option "ahead", the next row waits in registers. Without, it waits in L2."""
    positions, locate, channels, unmasked = _addressing(v)
    together, weight_lanes = lanes_of(v)
    masked, add, lanes, chunks = v.mask_lanes > 0, v.add, lane_numbers(v.lanes), v.chunk_numbers()
    zero, zeros, no_weight = v.full(0, together), v.full(0, v.lanes), v.full(1, weight_lanes)
    one, ahead = v.full(1), "ahead" in v.options
    per_weight, no_sums = v.full(0, weight_lanes, v.chunks), v.full(0, weight_lanes, 2 * v.chunks)

    @device
    def request(io: Backward, rows: Rows, row: Tile, position: Tile) -> Any:
        start, at, inside = locate(rows, row, position)
        exists, stride = row < rows.statistics, rows.statistics
        return (
            fetch(io.dy + start, at, inside, zeros),
            fetch(io.x + start, at, inside, zeros),
            load_statistic(io.stats, stride, row, exists, zero),
            load(io.stats + 4 * stride, row, exists, zero) if masked else zero + rows.per_element,
        )

    @device
    def announce(io: Backward, rows: Rows, row: Tile, position: Tile) -> None:
        start, at, inside = locate(rows, row, position)
        prefetch(io.dy + start, at, inside)
        prefetch(io.x + start, at, inside)
        if add:
            prefetch(io.dtotal + start, at, inside & present(io.dtotal))
        prefetch(io.stats, row + _FIELDS * rows.statistics, row < rows.statistics)

    @device
    def row_sums(g: Tile, h: Tile) -> Tile:
        return stack(fold_sum(g, zero), fold_sum(g * h, zero))

    @device
    def with_earlier(rounds: Rounds, sums: Tile) -> Tile:
        return sums + read_shared(rounds.totals, thread(), True, sums)

    @cuda.jit
    def kernel(io: Backward, rows: Rows, rounds: Rounds, numbers: Numbers) -> None:
        split, group = divide(block(), rounds.sets)
        team, member = seat(rows.teams, split)
        row, position = (team * rounds.sets.value + group) * together, positions(rows, member)
        stride = rounds.splits * rows.teams.per_block * rounds.sets.value * together
        first, channel = channels(rows, row, position)
        weighted = (position < rows.width) & present(io.weight)

        # dbias over dweight, times `kept`. Each chain of terms ends up in shared memory.
        sums, kept = no_sums, one
        write_shared(rounds.totals, thread(), True, sums)
        if ahead:
            coming = request(io, rows, row, position)
        step = 0
        while step < rounds.steps:
            start, at, inside = locate(rows, row, position)
            weight = load(io.weight + first, channel, weighted, no_weight)
            valid = unmasked(io.mask, rows, row, position, inside)
            if add:
                dtotal = fetch(io.dtotal + start, at, inside & present(io.dtotal), zeros)
            if ahead:
                packed_dy, packed_x, statistic, per_element = coming
                coming = request(io, rows, row + stride, position)
            else:
                packed_dy, packed_x, statistic, per_element = request(io, rows, row, position)
                announce(io, rows, row + stride, position)

            h, dy = normalized_inside(unpack(packed_x), statistic, inside), unpack(packed_dy)
            if masked:
                h, dy = where(valid, h, 0), where(valid, dy, 0)
            mass = fold_sum(abs(dy), zero)
            if any_of((mass > numbers.steep) & (kept == 1)):
                write_shared(rounds.totals, thread(), True, with_earlier(rounds, sums) * SHRINK)
                sums, kept = no_sums, one * SHRINK
            terms = dy * kept
            sums = sums + stack(fold_sum(terms, per_weight), fold_sum(terms * h, per_weight))

            g = where(valid, dy * weight, 0) if masked else dy * weight
            mass, totals = unstack(team_sum(rows.teams, stack(mass, row_sums(g, h))))
            size, shrink = fold_sum(abs(totals), zero), zero + 1
            steep, faint = ~(size <= numbers.steep), (size < numbers.tiny) & (mass > 0) & (mass < 1)
            if warp_any(steep | faint):
                shrink = where(steep, SHRINK, where(faint, 1 / SHRINK, shrink))
                dy = load(io.dy + start, at, inside, zeros) * shrink
                g = where(valid, dy * load(io.weight + first, channel, weighted, no_weight), 0)
                totals = team_sum(rows.teams, row_sums(g, h))
            mean_g, mean_gh = unstack(totals * per_element)
            means = where(numbers.center != 0, mean_g, 0), mean_gh, shrink
            dx = input_gradient(g, h, means, statistic)
            if add:
                dx = dx + unpack(dtotal)
            dx = where(valid, dx, 0) if masked else dx
            if add:
                store_add_gradients(io, (start, at, inside), dx, row, position + lanes, numbers)
            else:
                store(io.dx + start, at, inside, dx)

            row, step = row + stride, step + 1
            if step & (CHAIN - 1) == 0:
                write_shared(rounds.totals, thread(), True, with_earlier(rounds, sums))
                sums = no_sums

        peak = team_max(rounds.everyone, where(kept == 1, one, numbers.largest))
        sums = with_earlier(rounds, sums) * (shrink_for(peak, numbers) * unit_scale(kept))
        dbias, dweight = unstack(team_sum(rounds.mates, sums))
        span = rows.teams.span.value
        cell = (thread() + chunks * span) * weight_lanes
        mine = (thread() < span) & (position < rows.width)
        store(io.scratch + block() * rounds.cells, cell, mine, dbias)
        store(io.scratch + (block() * rounds.cells + rounds.field), cell, mine, dweight)
        store(io.scratch + 2 * rounds.field, block(), thread() == 0, peak)

    return kernel
