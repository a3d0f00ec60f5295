"""Teams: the threads that sum something together, and the index arithmetic that seats them."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from normkit._cuda.language import (
    Tile,
    advance,
    barrier,
    device,
    high_product,
    maximum,
    named_barrier,
    read_shared,
    thread,
    warp_max,
    warp_sum,
    write_shared,
)

WARP = 32


class Divisor(NamedTuple):
    """A number with its fixed-point reciprocal, as a GPU has no integer division."""

    value: int
    factor: int
    shift: int

    @classmethod
    def of(cls, value: int) -> Divisor:
        shift = (value - 1).bit_length()
        unsigned = -(-(1 << (63 + shift)) // value)
        return cls(value, unsigned - (1 << 64), shift)


@device
def divide(tile: Tile, divisor: Divisor) -> tuple[Tile, Tile]:
    quotient = high_product(tile, divisor.factor, divisor.shift)
    return quotient, tile - quotient * divisor.value


class Teams(NamedTuple):
    """`spacing` teams of `size` threads interleave over a span, so that their loads coalesce.

    A span is a power of two within a warp, or else whole warps: the whole block, unless the
    kernel sums with `own_team_sum`.
    """

    spacing: int
    size: int
    span: Divisor
    per_block: int
    spacing_bits: int
    warps: int  # in a span
    mates: int  # the lane bits in which a team's members differ

    @classmethod
    def of(cls, spacing: int, size: int, threads: int) -> Teams:
        span = spacing * size
        mates = (min(span, WARP) - 1) & -spacing
        bits = spacing.bit_length() - 1
        return cls(spacing, size, Divisor.of(span), threads // size, bits, span // WARP, mates)


@device
def seat(teams: Teams, block: Tile) -> tuple[Tile, Tile]:
    """This thread's team, counted over the grid, and its number in that team."""
    span, rank = divide(thread(), teams.span)
    team = span * teams.spacing + (rank & (teams.spacing - 1))
    return block * teams.per_block + team, rank >> teams.spacing_bits


@device
def _add(a: Tile, b: Tile) -> Tile:
    return a + b


def _over_team(
    combine: Callable[..., Tile], over_warp: Callable[..., Tile], several_spans: bool = False
) -> Callable[..., Tile]:
    @device
    def wait(teams: Teams, span: Tile) -> None:
        if several_spans:
            named_barrier(span + 1, teams.span.value)
        else:
            barrier()

    @device
    def reduce(teams: Teams, tile: Tile) -> Tile:
        """Every member gets the same bits. All of a span's warps must call this together."""
        tile = over_warp(tile, teams.mates)
        if teams.warps > 1:
            lane, slots = thread() & (WARP - 1), teams.warps * teams.spacing
            span = divide(thread(), teams.span)[0] if several_spans else lane * 0
            wait(teams, span)  # the last reduction may still be reading
            write_shared(0, (thread() >> 5) * teams.spacing + lane, lane < teams.spacing, tile)
            wait(teams, span)
            own = span * slots + lane
            tile = read_shared(0, own, lane < slots, tile)
            first = WARP
            while first < slots:
                tile = combine(tile, read_shared(0, own + first, lane + first < slots, tile))
                first = advance(first, WARP)
            tile = over_warp(tile, teams.mates)
        return tile

    return reduce


team_sum = _over_team(_add, warp_sum)
team_max = _over_team(maximum, warp_max)  # of magnitudes
# Its barriers leave the block's other spans running. A multiprocessor has few, so they cost blocks.
own_team_sum = _over_team(_add, warp_sum, several_spans=True)


def shared_bytes(teams: Teams, tile_size: int, itemsize: int) -> int:
    """The shared memory that reducing such tiles takes."""
    slots = teams.per_block * teams.size // WARP * teams.spacing
    return -(-slots // WARP) * WARP * tile_size * itemsize if teams.warps > 1 else 0
