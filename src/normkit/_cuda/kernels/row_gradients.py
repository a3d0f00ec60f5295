"""Backward of the statistics in `rows`: dy and x are read once, and a block takes many rows.

Each thread keeps to its weights, and sums their gradients over the block's rows. If a sum
comes near overflow, the block takes its rows again with dy shrunk, into a second set of partial
sums. Options:

    "dweight", "dbias"   the sums to take; never the second alone
    "wide"               the row fills the registers, so the sums are only in shared memory
    "ahead"              the next row waits in registers, and not only in L2
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numba import cuda

from normkit._cuda.kernels.arguments import (
    CHAIN,
    Backward,
    Numbers,
    Specialization,
    lane_numbers,
)
from normkit._cuda.kernels.epilogue import epilogue_of
from normkit._cuda.kernels.formulas import (
    SHRINK,
    input_gradient,
    load_statistic,
    normalized_inside,
    store_add_gradients,
)
from normkit._cuda.kernels.marks import NOTHING, hand_in
from normkit._cuda.kernels.rows import Rows, addressing, lanes_of, piecewise, row_tallying
from normkit._cuda.kernels.sets import Sets, entering, skipping
from normkit._cuda.kernels.teams import (
    Divisor,
    Teams,
    divide,
    own_team_sum,
    seat,
    team_max,
    team_sum,
)
from normkit._cuda.language import (
    Tile,
    add_shared,
    advance,
    afresh,
    any_of,
    barrier,
    constant,
    device,
    fetch,
    fold_sum,
    load,
    prefetch,
    present,
    read_shared,
    stack,
    store,
    thread,
    unpack,
    unstack,
    warp_any,
    warp_sum,
    where,
    write_shared,
)

_FIELDS = constant([[0], [1], [2], [3]], "int64")


class Rounds(NamedTuple):
    """A block keeps to the weights of one group."""

    groups: Divisor
    splits: int  # the blocks of a group
    steps: int
    everyone: Teams
    mates: int  # the lane bits in which a warp's threads with the same weights differ
    apart: int  # beyond a warp, such threads are this far apart
    reach: int  # and the farthest of them is less than twice this far from the first
    totals: int  # where shared memory keeps each thread's sums
    cells: int  # a block's partial sums of one kind
    field: int  # and all blocks'


def rows_backward(v: Specialization) -> Any:
    positions, locate, channels, unmasked = addressing(v)
    together, weight_lanes = lanes_of(v)
    masked, add, lanes = v.mask_lanes > 0, v.add, lane_numbers(v.lanes)
    ahead, wide = "ahead" in v.options, "wide" in v.options
    pieces = max(v.chunks * v.lanes // 8, 4) if wide else 1
    with_sums, with_bias = "dweight" in v.options, "dbias" in v.options
    chained, over_row = with_sums and not wide, own_team_sum if with_sums else team_sum
    unpacks_twice = wide or (
        bool(v.unlike) and v.activation is None
    )  # or the unpacked values would spill
    enter, skipped, (_, upstream) = entering(v), skipping(v), epilogue_of(v)
    activated, skips, no_bias = v.activation is not None, v.skip, v.full(0, weight_lanes)
    reads_skip = activated and skips
    early_dtotal = add and not wide  # while there are registers for it
    zero, zeros, no_weight = v.full(0, together), v.full(0, v.lanes), v.full(1, weight_lanes)
    one, per_weight = v.full(1), v.full(0, weight_lanes, v.chunks // pieces)
    no_sums = v.full(0, weight_lanes, (1 + with_bias) * v.chunks // pieces)
    tallies, tally_row = "tallies" in v.options, row_tallying(v, True, pieces)
    chunks, piece_numbers = v.chunk_numbers(), constant(np.arange(pieces)[:, None], np.int32)

    @device
    def request(io: Backward, rows: Rows, row: Tile, position: Tile) -> Any:
        start, at, inside = locate(rows, row, position)
        exists, stride = row < rows.statistics, rows.statistics
        return (
            fetch(io.dy + start, at, inside, zeros),
            fetch(io.x + (start + skipped(io, rows.gaps, row)), at, inside, zeros),
            load_statistic(io.stats, stride, row, exists, zero),
            load(io.stats + 4 * stride, row, exists, zero) if masked else zero + rows.per_element,
        )

    @device
    def request_dtotal(io: Backward, rows: Rows, row: Tile, position: Tile) -> Any:
        start, at, inside = locate(rows, row, position)
        return fetch(io.dtotal + start, at, inside & present(io.dtotal), zeros)

    @device
    def announce(io: Backward, rows: Rows, row: Tile, position: Tile) -> None:
        start, at, inside = locate(rows, row, position)
        prefetch(io.dy + start, at, inside)
        prefetch(io.x + (start + skipped(io, rows.gaps, row)), at, inside)
        if reads_skip:
            prefetch(io.skip + start, at, inside)
        if add:
            prefetch(io.dtotal + start, at, inside & present(io.dtotal))
        prefetch(io.stats, row + _FIELDS * rows.statistics, row < rows.statistics)

    @device
    def before_activation(context: Any, dy: Any, x: Any, position: Tile) -> Tile:
        """z's gradient, which then takes dy's place."""
        io, rows, row, statistic, slope = context
        start, at, inside = locate(rows, row, position)
        first, channel = channels(rows, row, position)
        weight = load(io.weight + first, channel, inside & present(io.weight), no_weight)
        bias = load(io.bias + first, channel, inside & present(io.bias), no_bias)
        skip = load(io.skip + start, at, inside, zeros) if skips else zero
        h = normalized_inside(unpack(x), statistic, inside)
        return upstream(unpack(dy), h, weight, bias, skip, slope)

    @device
    def terms(context: Any, piece: Any) -> Any:
        """dy, g, h and what is valid. Both sweeps work them out, as they take more registers."""
        (io, rows, row, statistic, shrink), (packed_dy, packed_x, position) = context, piece
        inside = locate(rows, row, position)[2]
        first, channel = channels(rows, row, position)
        weight = load(io.weight + first, channel, inside & present(io.weight), no_weight)
        valid = unmasked(io.mask, rows, row, position, inside)
        if unpacks_twice:
            packed_dy, packed_x = afresh(packed_dy), afresh(packed_x)
        dy = packed_dy if activated else unpack(packed_dy)
        h = normalized_inside(unpack(packed_x), statistic, inside)
        g = dy * shrink * weight
        if masked:
            dy, g, h = where(valid, dy, 0), where(valid, g, 0), where(valid, h, 0)
        return dy, g, h, valid

    @device
    def sum_piece(context: Any, piece: Any) -> Tile:
        dy, g, h, _ = terms(context, piece)
        return stack(fold_sum(abs(dy), zero), stack(fold_sum(g, zero), fold_sum(g * h, zero)))

    @device
    def parameter_terms(dy: Tile, h: Tile) -> Tile:
        dweight = fold_sum(dy * h, per_weight)
        return stack(fold_sum(dy, per_weight), dweight) if with_bias else dweight

    @device
    def write_piece(both: Any, piece: Any) -> Tile:
        """Store dx, and return the parameters' terms unless they go straight to shared memory."""
        context, (rounds, numbers, means) = both
        (io, rows, row, statistic, _), (tiles, dtotal, slot) = context, piece
        _, _, position = tiles
        start, at, inside = locate(rows, row, position)
        dy, g, h, valid = terms(context, tiles)
        dx = input_gradient(g, h, means, statistic)
        if add:
            dx = dx + unpack(request_dtotal(io, rows, row, position) if wide else dtotal)
        dx = where(valid, dx, 0) if masked else dx
        if add:
            store_add_gradients(io, (start, at, inside), dx, row, position + lanes, numbers)
        else:
            store(io.dx + start, at, inside, dx)

        if skips:
            store(io.dskip + start, at, inside & present(io.dskip), dy)

        sums = parameter_terms(dy, h)
        if with_sums and wide:
            add_shared(rounds.totals, slot, sums)
        return sums

    @device
    def shrink_piece(both: Any, piece: Any) -> Tile:
        (context, rounds), (tiles, slot) = both, piece
        dy, _, h, _ = terms(context, tiles)
        sums = parameter_terms(dy * SHRINK, h)
        if wide:
            add_shared(rounds.totals, slot, sums)
        return sums

    @device
    def clear_piece(rounds: Rounds, slot: Tile) -> Tile:
        write_shared(rounds.totals, slot, True, no_sums)
        return one

    @device
    def publish_piece(context: Any, piece: Any) -> Tile:
        """Join the threads that have the same weights, pairwise, into the block's partial sums.

        Returns 1 if one of them is too large to be merged as it is.
        """
        (io, rows, rounds, start, steep), (cell, position, slot) = context, piece
        sums = read_shared(rounds.totals, slot, True, no_sums)
        sums, reach = warp_sum(sums, rounds.mates), rounds.reach
        while reach >= rounds.apart:
            write_shared(rounds.totals, slot, thread() < 2 * reach, sums)
            barrier()
            paired = (thread() < reach) & (thread() + reach < rounds.everyone.size)
            sums = sums + read_shared(rounds.totals, slot + reach, paired, sums)
            reach = advance(reach >> 1, 0)
        mine = (thread() < rows.teams.span.value) & (position < rows.width)
        if with_bias:
            dbias, dweight = unstack(sums)
            store(io.scratch + start, cell, mine, dbias)
        else:
            dweight = sums
        store(io.scratch + (start + rounds.field), cell, mine, dweight)
        return where(any_of(~(abs(sums) <= steep)), one, 0)

    sum_row, write_row, shrink_row, clear, publish = (
        piecewise(each, pieces)
        for each in (sum_piece, write_piece, shrink_piece, clear_piece, publish_piece)
    )

    @device
    def sum_shrunk(
        io: Backward, rows: Rows, rounds: Rounds, where_to: Any, numbers: Numbers
    ) -> None:
        """The parameters' sums again, from the last row back."""
        row, stride, position, slot = where_to
        chain, step = no_sums, 0
        while step < rounds.steps:
            row, step = row - stride, advance(step, 1)
            dy, x, statistic, _ = request(io, rows, row, position)
            forward = io, rows, row, statistic, numbers.slope
            dz = before_activation(forward, dy, x, position) if activated else dy
            context = (io, rows, row, statistic, zero), rounds
            chain = chain + shrink_row(context, ((dz, x, position), slot))
            if chained and (step & (CHAIN - 1) == 0 or step == rounds.steps):
                add_shared(rounds.totals, slot, chain)
                chain = no_sums

    @cuda.jit
    def kernel(buffers: Backward, rows: Rows, rounds: Rounds, numbers: Numbers, sets: Sets) -> None:
        io, index = enter(buffers, sets)
        split, group = divide(index, rounds.groups)
        team, member = seat(rows.teams, split)
        row, position = (
            (team * rounds.groups.value + group) * together,
            positions(rows, member),
        )
        stride = rounds.splits * rows.teams.per_block * rounds.groups.value * together
        slot = thread() + piece_numbers * rounds.everyone.size

        if with_sums:
            clear(rounds, slot)
        if ahead:
            coming = request(io, rows, row, position)
        chain, step, mark = no_sums, 0, NOTHING
        while step < rounds.steps:
            if ahead:
                dy, x, statistic, per_element = coming
                coming = request(io, rows, row + stride, position)
            else:
                dy, x, statistic, per_element = request(io, rows, row, position)
                announce(io, rows, row + stride, position)
            if tallies:
                mark = mark + tally_row((io, rows, row), (x, position))

            forward = io, rows, row, statistic, numbers.slope
            dz = before_activation(forward, dy, x, position) if activated else dy
            tiles, shrink = (dz, x, position), zero + 1
            own = sum_row((io, rows, row, statistic, shrink), tiles)
            dtotal = request_dtotal(io, rows, row, position) if early_dtotal else position
            mass, totals = unstack(over_row(rows.teams, own))
            size = fold_sum(abs(totals), zero)
            steep, faint = (
                ~(size <= numbers.steep),
                (size < numbers.tiny) & (mass > 0) & (mass < 1),
            )
            if warp_any(steep | faint):
                shrink = where(steep, SHRINK, where(faint, 1 / SHRINK, shrink))
                again = sum_row((io, rows, row, statistic, shrink), tiles)
                # The same tile as before, so that each team keeps to its own shared slots.
                totals = unstack(over_row(rows.teams, again))[1]
            mean_g, mean_gh = unstack(totals * per_element)
            means = where(numbers.center != 0, mean_g, 0), mean_gh, shrink

            context = (io, rows, row, statistic, shrink), (rounds, numbers, means)
            sums = write_row(context, (tiles, dtotal, slot))
            row, step = row + stride, step + 1
            if chained:
                chain = chain + sums
                if step & (CHAIN - 1) == 0 or step == rounds.steps:
                    add_shared(rounds.totals, slot, chain)
                    chain = no_sums

        if tallies:
            hand_in(io, mark)
        if with_sums:
            cell = (thread() + chunks * rows.teams.span.value) * weight_lanes
            start, places = index * rounds.cells, (cell, position, slot)
            large = publish((io, rows, rounds, start, numbers.steep), places)
            if any_of(team_max(rounds.everyone, large) > 0):
                clear(rounds, slot)
                sum_shrunk(io, rows, rounds, (row, stride, position, slot), numbers)
                publish((io, rows, rounds, start + 2 * rounds.field, numbers.steep), places)

    return kernel
