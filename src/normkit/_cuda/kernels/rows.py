"""Statistics that fit in one team's registers: x is read once, by a single kernel.

A statistic is a contiguous row, with a weight for each element or, given the option "per_chunk",
for each chunk. With "across", each lane is a statistic of its own and chunks step along a middle
axis. With "wide", a row stays as it came from memory, and is unpacked a piece at a time.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from numba import cuda

from normkit._cuda.kernels.arguments import (
    Forward,
    MaskSteps,
    Numbers,
    Specialization,
    lane_numbers,
)
from normkit._cuda.kernels.epilogue import epilogue_of
from normkit._cuda.kernels.formulas import (
    DOUBLE,
    added,
    normalized,
    not_negative,
    settle,
    store_moments,
    store_statistic,
)
from normkit._cuda.kernels.marks import hand_in, tallying
from normkit._cuda.kernels.sets import Gaps, Sets, entering, skipping
from normkit._cuda.kernels.teams import Divisor, Teams, divide, seat, team_sum
from normkit._cuda.language import (
    Tile,
    afresh,
    any_of,
    cast,
    constant,
    device,
    fetch,
    fold_sum,
    load,
    prefetch,
    present,
    reciprocal,
    rsqrt,
    stack,
    store,
    unpack,
    unstack,
    warp_any,
    where,
)

_FALSE = constant(False, bool)
_TRIES = 6  # at most: a new scale, and two new pivots before and after it


class Rows(NamedTuple):
    teams: Teams
    statistics: int
    width: int  # the elements of a statistic
    groups: Divisor
    depth: int
    inner: Divisor
    mask: MaskSteps
    gaps: Gaps
    per_element: Any  # 1 / width


def addressing(v: Specialization) -> Any:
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


def piecewise(function: Any, pieces: int) -> Any:
    """Call `function(context, tiles)` on each part of a tuple of tiles in turn, and add up."""
    if pieces == 1:
        return function
    on_half = piecewise(function, pieces // 2)

    @device
    def on_both(context: Any, tiles: Any) -> Tile:
        upper, lower = unstack(tiles)
        return on_half(context, upper) + on_half(context, lower)

    return on_both


def row_tallying(v: Specialization, packed: bool, pieces: int) -> Any:
    """`tally_row((io, rows, row), (x, position))` is a thread's share of the marks."""
    locate, tallied = addressing(v)[1], tallying(v)

    @device
    def tally_piece(context: Any, piece: Any) -> Tile:
        (io, rows, row), (x, position) = context, piece
        start, at, inside = locate(rows, row, position)
        return tallied(io, start, at, inside, unpack(afresh(x)) if packed else x)

    return piecewise(tally_piece, pieces)


def rows_forward(v: Specialization) -> Any:
    positions, locate, channels, unmasked = addressing(v)
    together, weight_lanes = lanes_of(v)
    masked, add, lanes = v.mask_lanes > 0, v.add, lane_numbers(v.lanes)
    zero, zeros, ones = v.full(0, together), v.full(0, v.lanes), v.full(1, v.lanes)
    no_weight, no_bias = v.full(1, weight_lanes), v.full(0, weight_lanes)
    enter, skipped, (finish, _) = entering(v), skipping(v), epilogue_of(v)
    wide, skips = "wide" in v.options, v.skip

    @device
    def sum_piece(context: Any, piece: Any) -> Tile:
        (pivot, scale), (x, _, valid) = context, piece
        d = (unpack(afresh(x)) if wide else x) * scale - where(valid, pivot, 0)
        return stack(fold_sum(d, zero), fold_sum(d * d, zero))

    @device
    def write_piece(context: Any, piece: Any) -> Tile:
        (io, rows, row, statistic, slope), (x, position, valid) = context, piece
        start, at, inside = locate(rows, row, position)
        first, channel = channels(rows, row, position)
        weight = load(io.weight + first, channel, inside & present(io.weight), no_weight)
        bias = load(io.bias + first, channel, inside & present(io.bias), no_bias)
        skip = load(io.skip + start, at, inside, zeros) if skips else zero
        h = normalized(unpack(afresh(x)) if wide else x, statistic)
        y = finish(h, weight, bias, skip, slope)
        store(io.y + start, at, inside & present(io.y), where(valid, y, 0) if masked else y)
        return zero

    # The whole tile's weights would not fit in registers beside it.
    sum_row = piecewise(sum_piece, v.chunks if wide else 1)
    write_row = piecewise(write_piece, v.chunks if wide else 2)
    tallies, tally_row = "tallies" in v.options, row_tallying(v, wide, v.chunks if wide else 2)
    tallies_x, tallies_total = tallies and not add, tallies and add

    @cuda.jit
    def kernel(buffers: Forward, rows: Rows, numbers: Numbers, sets: Sets) -> None:
        io, index = enter(buffers, sets)
        team, member = seat(rows.teams, index)
        row, position = team * together, positions(rows, member)
        start, at, inside = locate(rows, row, position)
        source = io.x + (start + skipped(io, rows.gaps, row))
        x = fetch(source, at, inside, zeros) if wide else load(source, at, inside, zeros)
        if skips:
            prefetch(io.skip + start, at, inside)
        valid = unmasked(io.mask, rows, row, position, inside)
        if tallies_x:
            hand_in(io, tally_row((io, rows, row), (x, position)))
        if add:
            residual = load(io.residual + start, at, inside, zeros)
            x = added(io, x, residual, row, position + lanes, numbers)
        x = where(valid, x, 0) if masked else x
        if add:
            store(io.total + start, at, inside, x)
        if tallies_total:
            hand_in(io, tally_row((io, rows, row), (x, position)))
        count, per_element = zero + rows.width, zero + rows.per_element
        if masked:
            count = team_sum(rows.teams, fold_sum(where(valid, ones, 0), zero))
            per_element = where(count > 0, reciprocal(count), 0)

        # Most rows have a mean that is small beside their spread, and need only the first try.
        pivot, scale = zero, zero + 1
        floor = where(present(io.moments), zero, numbers.eps)
        tries = 1
        while True:
            sums = team_sum(rows.teams, sum_row((pivot, scale), (x, position, valid)))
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
            store_moments(io, sets.statistics, row, leads & present(io.moments), count, moments)
            if any_of(~plain):
                exact = settle(moments, numbers.root_eps, numbers, zero)
                pivot, rest = where(plain, pivot, exact[0]), where(plain, rest, exact[1])
                rstd, scale = where(plain, rstd, exact[2]), where(plain, scale, exact[3])
        statistic = pivot, rest, rstd, scale
        if any_of(leads) and present(io.stats):
            store_statistic(io.stats, rows.statistics, row, leads, statistic, per_element)
        position = positions(rows, afresh(member)) if wide else position
        write_row((io, rows, row, statistic, numbers.slope), (x, position, valid))

    return kernel
