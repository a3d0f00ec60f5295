"""Backward of the statistics in `rows`: dy and x are read once, and a block takes many rows.

Each thread keeps to its weights, and sums their gradients over the block's rows. Options:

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
from normkit._cuda.kernels.formulas import (
    SHRINK,
    input_gradient,
    load_statistic,
    normalized_inside,
    shrink_for,
    store_add_gradients,
)
from normkit._cuda.kernels.rows import Rows, addressing, lanes_of, piecewise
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
    advance,
    afresh,
    any_of,
    barrier,
    block,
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
    unit_scale,
    unpack,
    unstack,
    update_shared,
    warp_any,
    warp_sum,
    where,
    write_shared,
)

_FIELDS = constant([[0], [1], [2], [3]], "int64")


class Rounds(NamedTuple):
    """A block keeps to one of `sets` sets of weights."""

    sets: Divisor
    splits: int  # the blocks of a set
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
    unpacks_twice = wide or bool(v.unlike)  # or the unpacked values would spill
    early_dtotal = add and not wide  # while there are registers for it
    zero, zeros, no_weight = v.full(0, together), v.full(0, v.lanes), v.full(1, weight_lanes)
    one, per_weight = v.full(1), v.full(0, weight_lanes, v.chunks // pieces)
    no_sums = v.full(0, weight_lanes, (1 + with_bias) * v.chunks // pieces)
    chunks, piece_numbers = v.chunk_numbers(), constant(np.arange(pieces)[:, None], np.int32)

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
    def request_dtotal(io: Backward, rows: Rows, row: Tile, position: Tile) -> Any:
        start, at, inside = locate(rows, row, position)
        return fetch(io.dtotal + start, at, inside & present(io.dtotal), zeros)

    @device
    def announce(io: Backward, rows: Rows, row: Tile, position: Tile) -> None:
        start, at, inside = locate(rows, row, position)
        prefetch(io.dy + start, at, inside)
        prefetch(io.x + start, at, inside)
        if add:
            prefetch(io.dtotal + start, at, inside & present(io.dtotal))
        prefetch(io.stats, row + _FIELDS * rows.statistics, row < rows.statistics)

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
        dy, h = unpack(packed_dy), normalized_inside(unpack(packed_x), statistic, inside)
        g = dy * shrink * weight
        if masked:
            dy, g, h = where(valid, dy, 0), where(valid, g, 0), where(valid, h, 0)
        return dy, g, h, valid

    @device
    def sum_piece(context: Any, piece: Any) -> Tile:
        dy, g, h, _ = terms(context, piece)
        return stack(fold_sum(abs(dy), zero), stack(fold_sum(g, zero), fold_sum(g * h, zero)))

    @device
    def write_piece(both: Any, piece: Any) -> Tile:
        """Store dx, and return the parameters' terms unless they go straight to shared memory."""
        context, (rounds, numbers, means, kept, rescale) = both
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

        dy = dy * kept
        dweight = fold_sum(dy * h, per_weight)
        sums = stack(fold_sum(dy, per_weight), dweight) if with_bias else dweight
        if with_sums and wide:
            update_shared(rounds.totals, slot, rescale, sums)
        return sums

    @device
    def clear_piece(rounds: Rounds, slot: Tile) -> Tile:
        write_shared(rounds.totals, slot, True, no_sums)
        return one

    @device
    def publish_piece(context: Any, piece: Any) -> Tile:
        """Join the threads that have the same weights, pairwise, into the block's partial sums."""
        (io, rows, rounds, factor), (cell, position, slot) = context, piece
        sums = read_shared(rounds.totals, slot, True, no_sums) * factor
        sums, reach = warp_sum(sums, rounds.mates), rounds.reach
        while reach >= rounds.apart:
            write_shared(rounds.totals, slot, thread() < 2 * reach, sums)
            barrier()
            paired = (thread() < reach) & (thread() + reach < rounds.everyone.size)
            sums = sums + read_shared(rounds.totals, slot + reach, paired, sums)
            reach = advance(reach >> 1, 0)
        start = block() * rounds.cells
        mine = (thread() < rows.teams.span.value) & (position < rows.width)
        if with_bias:
            dbias, dweight = unstack(sums)
            store(io.scratch + start, cell, mine, dbias)
        else:
            dweight = sums
        store(io.scratch + (start + rounds.field), cell, mine, dweight)
        return one

    sum_row, write_row, clear, publish = (
        piecewise(each, pieces) for each in (sum_piece, write_piece, clear_piece, publish_piece)
    )

    @cuda.jit
    def kernel(io: Backward, rows: Rows, rounds: Rounds, numbers: Numbers) -> None:
        split, group = divide(block(), rounds.sets)
        team, member = seat(rows.teams, split)
        row, position = (team * rounds.sets.value + group) * together, positions(rows, member)
        stride = rounds.splits * rows.teams.per_block * rounds.sets.value * together
        slot = thread() + piece_numbers * rounds.everyone.size

        # The sums are times `kept`. Each chain of terms ends up in shared memory.
        chain, kept = no_sums, one
        if with_sums:
            clear(rounds, slot)
        if ahead:
            coming = request(io, rows, row, position)
        step = 0
        while step < rounds.steps:
            if ahead:
                dy, x, statistic, per_element = coming
                coming = request(io, rows, row + stride, position)
            else:
                dy, x, statistic, per_element = request(io, rows, row, position)
                announce(io, rows, row + stride, position)

            tiles, shrink = (dy, x, position), zero + 1
            own = sum_row((io, rows, row, statistic, shrink), tiles)
            dtotal = request_dtotal(io, rows, row, position) if early_dtotal else position
            mass, totals = unstack(over_row(rows.teams, own))
            size = fold_sum(abs(totals), zero)
            steep, faint = ~(size <= numbers.steep), (size < numbers.tiny) & (mass > 0) & (mass < 1)
            if warp_any(steep | faint):
                shrink = where(steep, SHRINK, where(faint, 1 / SHRINK, shrink))
                again = sum_row((io, rows, row, statistic, shrink), tiles)
                totals = over_row(rows.teams, unstack(again)[1])
            mean_g, mean_gh = unstack(totals * per_element)
            means = where(numbers.center != 0, mean_g, 0), mean_gh, shrink

            rescale = one
            if any_of((unstack(own)[0] > numbers.steep) & (kept == 1)):
                kept = rescale = one * SHRINK
                if chained:
                    update_shared(rounds.totals, slot, rescale, chain * rescale)
                    chain = no_sums
            context = (io, rows, row, statistic, shrink), (rounds, numbers, means, kept, rescale)
            sums = write_row(context, (tiles, dtotal, slot))
            row, step = row + stride, step + 1
            if chained:
                chain = chain + sums
                if step & (CHAIN - 1) == 0 or step == rounds.steps:
                    update_shared(rounds.totals, slot, 1, chain)
                    chain = no_sums

        if with_sums:
            peak = team_max(rounds.everyone, where(kept == 1, one, numbers.largest))
            factor = shrink_for(peak, numbers) * unit_scale(kept)
            cell = (thread() + chunks * rows.teams.span.value) * weight_lanes
            publish((io, rows, rounds, factor), (cell, position, slot))
            store(io.scratch + 2 * rounds.field, block(), thread() == 0, peak)

    return kernel
