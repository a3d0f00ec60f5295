"""Marks: a checksum of the saved arrays, by which backward notices changes in place.

It is the sum of a *tally's* words. Each element adds a square of its bits, salted with its place,
so any tiles in any order give the same sum. Kernels with the option "tallies" add x and the skip to
the first SLOTS words while they read them anyway.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numba import cuda

from normkit._core.operands import MARKED, names
from normkit._cuda.kernels.arguments import Specialization, lane_numbers
from normkit._cuda.kernels.teams import WARP, Divisor, divide
from normkit._cuda.language import (
    Tile,
    add_atomically,
    advance,
    bits,
    block,
    cast,
    constant,
    device,
    fold_sum,
    load,
    store,
    thread,
    warp_total,
    where,
)

SLOTS = 256
NOTHING = constant(0, np.uint32)
_LONG, _INDEX = constant(0, np.uint64), constant(0, np.int64)
_GOLDEN = 0x61C88647  # its multiples keep far apart
_PLACES = names(MARKED)


def terms_of(name: str, lanes: int) -> Any:
    """`terms(first, at, inside, tile)` sums chunks of an array that begin at `first + at`."""
    salt = _PLACES.index(name) * 0x3C6EF372 % 2**32  # so that two arrays' changes do not cancel
    salts = constant((np.arange(lanes) * _GOLDEN + salt) % 2**32, np.uint32)

    @device
    def terms(first: Tile, at: Tile, inside: Tile, tile: Tile) -> Tile:
        raw, place = cast(bits(tile), _LONG), cast(first, NOTHING) + cast(at, NOTHING)
        word = cast(raw, NOTHING) + cast(raw >> 32, NOTHING) * _GOLDEN
        salted = cast(word + (place * _GOLDEN + salts), _LONG)
        square = salted * salted
        # With a sum of the halves, changes would be linear in their places, and could cancel.
        chunks = fold_sum(cast(square, NOTHING) ^ cast(square >> 32, NOTHING), place)
        return fold_sum(where(inside, chunks, 0), NOTHING)

    return terms


def tallying(v: Specialization) -> Any:
    """`tallied(io, start, at, inside, x)` sums chunks of x, and of the skip if it is saved."""
    of_x, of_skip = terms_of("x", v.lanes), terms_of("skip", v.lanes)
    saves_skip, zeros = v.skip and v.activation is not None, v.full(0, v.lanes)

    @device
    def tallied(io: Any, start: Tile, at: Tile, inside: Tile, x: Tile) -> Tile:
        first = start + io.first_element
        total = of_x(first, at, inside, x)
        if saves_skip:
            total = total + of_skip(first, at, inside, load(io.skip + start, at, inside, zeros))
        return total

    return tallied


@device
def hand_in(io: Any, total: Tile) -> None:
    """All threads of a warp call this together."""
    slot = (block() * 8 + (thread() >> 5)) & (SLOTS - 1)
    add_atomically(io.tally, slot, thread() & (WARP - 1) == 0, warp_total(total))


class Extent(NamedTuple):
    size: int  # of an array, in elements. It is 0 if the array is absent or left to other kernels.
    run: Divisor  # after each run of elements comes a gap
    gap: int


def _read_up_to(v: Specialization, place: int) -> Any:
    """A kernel can index its buffers only with constants."""
    if place < 0:
        return _nothing
    earlier, terms = _read_up_to(v, place - 1), terms_of(_PLACES[place], 1)
    chunks, tile_chunks, zero = v.chunk_numbers(), v.chunks, v.full(0)

    @device
    def read(io: Any, extents: Any, own: Tile, threads: int) -> Tile:
        total, extent, first = earlier(io, extents, own, threads), extents[place], 0
        while first < extent.size:
            at = own + first + cast(chunks, own) * threads
            inside, stored_at = at < extent.size, at + divide(at, extent.run)[0] * extent.gap
            total = total + terms(_INDEX, at, inside, load(io[place], stored_at, inside, zero))
            first = advance(first, threads * tile_chunks)
        return total

    return read


@device
def _nothing(io: Any, extents: Any, own: Tile, threads: int) -> Tile:
    return NOTHING


def begin_tally(v: Specialization) -> Any:
    """Clears the slots. After them, each warp stores the sum of its share of the arrays."""
    read, slots = _read_up_to(v, len(MARKED) - 1), lane_numbers(SLOTS // WARP)
    none = constant(np.zeros(SLOTS // WARP), np.uint32)

    @cuda.jit
    def kernel(io: Any, extents: tuple[Extent, ...], in_block: int, threads: int) -> None:
        own = block() * in_block + thread()
        total = warp_total(read(io, extents, own, threads))
        store(io.tally + SLOTS, own >> 5, own & (WARP - 1) == 0, total)
        store(io.tally, own + slots * WARP, own < WARP, none)

    return kernel
