"""Where in memory a block's share of a call is: its set, and past which of x's gaps.

With the option "sets", a grid runs the same schedule on each of `Problem.sets` parts of the call.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from normkit._cuda.kernels.arguments import Specialization
from normkit._cuda.kernels.teams import Divisor, divide
from normkit._cuda.language import Tile, block, device, moved


class Sets(NamedTuple):
    blocks: Divisor  # of one set
    statistics: int  # of all sets
    steps: tuple[int, ...]  # from one set to the next, for each field of the buffers


class Gaps(NamedTuple):
    rows: Divisor  # between two gaps
    size: int


@device
def _in_own_set(io: Any, sets: Sets) -> tuple[Any, Tile]:
    number, index = divide(block(), sets.blocks)
    return moved(io, sets.steps, number), index


@device
def _in_only_set(io: Any, sets: Sets) -> tuple[Any, Tile]:
    return io, block()


def entering(v: Specialization) -> Any:
    """`enter(io, sets)` gives the buffers of this block's set, and the block's number in it."""
    return _in_own_set if "sets" in v.options else _in_only_set


@device
def _past_gaps(io: Any, gaps: Gaps, row: Tile) -> Tile:
    return divide(row + io.first_row, gaps.rows)[0] * gaps.size


@device
def _no_gaps(io: Any, gaps: Gaps, row: Tile) -> Tile:
    return row * 0


def skipping(v: Specialization) -> Any:
    """`skipped(io, gaps, row)` gives the elements that x's gaps take up before a row."""
    return _past_gaps if "gaps" in v.options else _no_gaps
