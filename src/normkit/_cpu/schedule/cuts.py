"""Cuts a problem into units and parts that fit the caches, in each kernel family's way.

`read` is the bytes of an element that the second pass over a unit should find in cache.

The thresholds were fitted by timing on two shared AMD EPYC cores: Zen 5 (AVX-512) and Zen 3 (AVX2).
Those for 256-bit vectors, rows a page apart and the fused add were timed on Zen 3 only. None was
fitted on Intel or Arm, or on more cores. Cache sizes are those of the machine that runs.
"""

from __future__ import annotations

import math

from normkit._core.backend import Problem
from normkit._cpu.schedule.settings import (
    BLOCK,
    CHAIN,
    LONG_STREAM,
    SAMPLES,
    SWITCHES,
    Settings,
    bunch_size,
)
from normkit._cpu.simd.machine import L1, L2, LANES, LINE, PAGE
from normkit._native.sizes import gcd, larger, largest_coprime, smaller

SEGMENT = 16384  # elements in a part of a long row; an absent parameter is a constant this long
PART = 32768  # elements that are worth a part or a slot of their own
SCRATCH_FRACTION = 0.03  # of x, for the parts' sums and for the slots each
_STRIPS = (1024, 512, 256, 128)  # columns in a unit; narrower ones defeat the hardware's prefetch
_WHOLE_ROW = 4096  # such rows make one stream, which gains more than strips that stay in cache
_COLUMN_SCRATCH = 72  # numbers for each column of a unit, with the fewest parts and workers
_STREAM_AHEAD = 256  # elements
_SHORT = 256  # runs up to this length gain from being bunched even without shared parameters
_MOST_PARTS = 256
_SLICE = 4096  # bytes of one number for each lane of a slice; scratch takes up to 54 times that
_REPEATED = 65536  # bytes of a repeated parameter; backward's scratch takes nine times as many


def ceiling(a: int, b: int) -> int:
    return -(-a // b)


def padded(count: int, step: int = LANES) -> int:
    return ceiling(count, step) * step


def round_down_to_power_of_two(most: float, limit: int) -> int:
    """The largest up to both bounds, and at least 1. It divides evenly among usual core counts."""
    return 1 << larger(math.floor(smaller(most, limit)).bit_length() - 1, 0)


def scratch_limit(problem: Problem) -> int:
    """In bytes, without what each thread may add."""
    return larger(problem.layout.size * problem.dtype.itemsize // 10, 2**20)


def _collide(pitch: int, rows: int) -> bool:
    """Whether two of a bunch's rows are whole pages apart.

    Written past the cache together, they can take four times as long, depending on where x lies.
    """
    return any(pitch * apart % PAGE == 0 for apart in range(1, rows))


def is_in_one_piece(problem: Problem, length: int) -> bool:
    """Whether x's gaps, if any, leave each run of this length whole."""
    return problem.gaps is None or problem.gaps[0] % length == 0


def cut_rows(s: Settings, problem: Problem, read: int, forward: bool, streams: bool) -> bool:
    """Returns whether they go through registers.

    Parts depend on the width alone, so a row's bits do not depend on its batch.
    """
    row, pitch = s.depth * read, s.channels * problem.dtype.itemsize
    s.part_length = smaller(s.depth, SEGMENT)
    s.parts, s.tiles = ceiling(s.depth, SEGMENT), s.groups
    # Rows that no cache holds go in tiles too, so that each part of the parameters is reused.
    examples = round_down_to_power_of_two(larger(2 * L1 / row, 4), 64) if row < L2 / 2 else 16
    s.examples = s.sums = smaller(s.batch, examples)
    s.block_rows = 2 * CHAIN * problem.compute.itemsize // problem.dtype.itemsize  # 1/16 of x
    s.aligns_parameters = s.batch >= 128 and s.batch * s.depth >= 16 * PART
    # Rows can pass the cache together only if they are aligned alike.
    ragged = pitch % LINE > 0 and pitch >= LONG_STREAM
    # With a fused add, a bunch has more pointers than there are registers.
    crowded = problem.add and s.depth >= _SHORT and problem.dtype.itemsize > 2
    alone = streams and (ragged or crowded or _collide(pitch, bunch_size(problem.compute, forward)))
    if s.parts > 1 or (alone and 2 * row > L1):
        s.write_bunched = (forward or streams) and not alone
        s.write_ahead = s.examples * s.depth if row < L2 / 8 else 1024
        return False
    if forward and problem.dtype.itemsize == 2 and s.depth < _SHORT:
        # Converting fills the window in which the core would overlap one bunch with the next.
        s.write_ahead = s.examples * s.depth
        return False
    # Backward takes rows alone if they fit the first cache along with the parameters' sums.
    s.sum_bunched = not alone and (forward or s.depth < _SHORT or 3 * row > L1)
    s.write_ahead = larger(bunch_size(problem.compute, forward) * s.depth, 2048 * streams)
    return True


def _slice(s: Settings, problem: Problem, channel_lanes: int) -> None:
    """Scratch memory has lanes for each channel, so a group with many takes them in slices."""
    most = larger(_SLICE // problem.compute.itemsize // channel_lanes, 1)
    s.slice_depth = s.depth
    if s.depth > 2 * most:  # fewer are affordable, and quicker in one piece
        s.slice_depth = smaller(padded(ceiling(s.depth, ceiling(s.depth, most)), 4 * BLOCK), most)
        s.slices = ceiling(s.depth, s.slice_depth)


def cut_planes(s: Settings, problem: Problem, read: int, forward: bool) -> None:
    _slice(s, problem, 1)
    plane, reach = s.depth * s.inner, s.outer * s.depth * s.inner
    # Even where the cache cannot hold them, short planes are read a few lines at a time.
    statistics = round_down_to_power_of_two(
        smaller(L1 / 2 / plane, larger(L2 / 4 / reach, 1024 / plane)) / read, 64
    )
    if s.slices > 1:
        statistics = 1
    s.tile = smaller(s.groups, statistics)
    if s.outer == 1 and not problem.shared_mask:
        s.examples = smaller(s.batch, larger(statistics // s.groups, 1))
        s.examples_per_plane = ceiling(2**32, s.channels) * (s.examples > 1)
    s.tiles, s.sums = ceiling(s.groups, s.tile), s.examples * s.tile * s.slice_depth
    s.join = s.depth if forward and not (s.mask_channel or s.mask_inner) else 1
    parts = round_down_to_power_of_two(
        smaller(s.tile * reach / s.slices / PART, s.outer * s.inner / 512), _MOST_PARTS
    )
    s.part_rows = ceiling(s.outer, smaller(parts, s.outer))
    row_parts = ceiling(s.outer, s.part_rows)
    s.part_length = padded(ceiling(s.inner, larger(parts // row_parts, 1)), 4 * LANES)
    s.parts = row_parts * ceiling(s.inner, s.part_length)
    if reach * read > L2 / 2 and s.outer * s.inner > 64 * SAMPLES * LANES:
        s.sample_step = _sample_step(s.outer * s.inner)
    s.write_ahead = s.sums * s.inner if reach * read < L2 / 2 else 1024
    s.sum_bunched = s.inner * s.join < _SHORT


def cut_columns(s: Settings, problem: Problem, read: int, forward: bool, streams: bool) -> None:
    _slice(s, problem, s.inner)
    span = s.depth * s.inner
    width = s.groups * span
    across, strip = problem.layout.weight_on_outer, _STRIPS[0]
    scratch = width * _COLUMN_SCRATCH * problem.compute.itemsize
    if width <= _WHOLE_ROW // (1 + across) and scratch <= scratch_limit(problem):
        strip = _WHOLE_ROW
    elif forward or not across:
        strip = next((n for n in _STRIPS if s.outer * n * read <= L2 / 2), strip)
    # Threads on narrow strips of cached rows steal each other's lines. Beside a few rows, the
    # tables of wide strips would be most of what the cache holds.
    if s.outer * width * read <= L2 or s.outer < 64:
        strip = _STRIPS[1]
    s.tiles = ceiling(s.groups, larger(strip // span, 1))
    s.tile = smaller(s.groups, padded(ceiling(s.groups, s.tiles), LANES // gcd(span, LANES)))
    if s.tile * span > 2 * strip:
        s.tile = ceiling(s.groups, s.tiles)
    if s.slices > 1:
        s.tile = 1
    s.tiles, s.sums = ceiling(s.groups, s.tile), s.tile * s.slice_depth * s.inner
    whole_rows = s.tiles == s.slices == 1
    s.mask_period = width if s.mask_channel else s.inner if s.mask_inner else 1
    # Folded rows with different weights need those repeated, to the size of an example.
    small = s.outer * width * problem.compute.itemsize <= _REPEATED
    repeatable = width < BLOCK and (small or s.batch >= 256)
    if whole_rows and (repeatable or not across) and is_in_one_piece(problem, s.outer * width):
        s.fold = _fold(s, problem, width)
    if across and s.fold > 1:
        s.repeats, s.aligns_parameters = width, True
    if whole_rows and s.fold == s.inner == 1:  # small examples share what a unit costs
        s.examples = smaller(
            s.batch, larger(smaller(L1 // 2 // (s.outer * width * read), 256 // width), 1)
        )
        s.sums *= s.examples

    rows, units = ceiling(s.outer, s.fold), ceiling(s.batch, s.examples) * s.tiles
    # So many rows of x take as much memory as a part's sums.
    sum_rows = 9 * problem.compute.itemsize / problem.dtype.itemsize
    most = smaller(
        s.outer * larger(s.sums, 2 * LANES // s.fold) / PART,
        larger(rows * SCRATCH_FRACTION / sum_rows, 4 / units),
    )
    s.part_rows = padded(ceiling(rows, round_down_to_power_of_two(most, _MOST_PARTS)), 16)
    s.parts = ceiling(rows, s.part_rows)
    if s.outer // s.fold >= 8 * SAMPLES:
        s.sample_step = _sample_step(s.outer // s.fold)
    s.write_bunched = not (streams and _collide(width * s.fold * problem.dtype.itemsize, 4))
    skips_rows = problem.mask is not None and s.fold == s.mask_period == 1  # neighbours, if padding
    s.spreads_rows = whole_rows and rows >= 32 and not (across or skips_rows)
    s.sum_ahead = _STREAM_AHEAD if s.spreads_rows else 8 * width * s.fold
    s.write_ahead = s.sums if s.outer * s.sums * read < L2 / 2 and not whole_rows else s.sum_ahead


def _fold(s: Settings, problem: Problem, width: int) -> int:
    """Narrow rows are folded until they fill whole vectors."""
    itemsize = problem.dtype.itemsize
    whole = larger(LANES, LINE // itemsize)
    fold = whole // gcd(width, whole)
    fold *= larger(smaller(_STRIPS[-2] // (width * fold), s.outer // (64 * fold)), 1)
    if problem.mask is not None and s.mask_outer != width:  # a run's switches must fit a word
        skips = s.mask_period == 1 and width >= 2 * LANES  # wide rows gain more if they are hidden
        if skips or s.mask_period > SWITCHES:
            return 1
        if s.mask_outer:
            fold = smaller(fold, round_down_to_power_of_two(SWITCHES / s.mask_period, SWITCHES))
    return fold if width * fold * itemsize <= 4096 and s.outer >= 16 * fold else 1


def cut_transposed(s: Settings, problem: Problem) -> None:
    span, room = s.depth * s.inner, L1 // 6 // problem.compute.itemsize // LANES
    s.tile = s.groups if s.outer > 1 else smaller(s.groups, larger(room // span, 1))
    s.tiles = ceiling(s.groups, s.tile)
    length = s.outer * s.tile * span
    s.spaced = length > 4 * LANES  # an odd number of vectors apart, examples evict each other less
    s.copy_length = padded(length) | LANES if s.spaced else padded(length, 4)
    vectors = smaller(
        round_down_to_power_of_two(room / s.copy_length, CHAIN // 2), ceiling(s.batch, LANES)
    )
    s.examples = vectors * LANES
    s.sums = s.examples * s.tile

    # Along each axis: the length, and the steps in x and in the mask.
    outer, inner = (s.outer, s.groups * span, s.mask_outer), (s.inner, 1, s.mask_inner)
    if problem.layout.weight_on_outer:
        pieces, elements, s.chained_groups = outer, inner, CHAIN // vectors
    else:
        pieces, elements = (s.depth, s.inner, s.mask_channel), outer if s.outer > 1 else inner
        s.chained_groups, s.group_channels = s.tile, s.depth
    s.pieces, s.piece_step, s.mask_piece = pieces
    s.piece_length, s.element_step, s.mask_element = elements
    if s.piece_length == 1:
        s.element_step, s.mask_element = s.piece_step, s.mask_piece
    evenly = pieces[1:] == (s.piece_length * s.element_step, s.piece_length * s.mask_element)
    s.join = s.pieces if evenly else 1


def _sample_step(count: int) -> int:
    """It shares no factor with the count, so that samples fall on different places of images."""
    return largest_coprime(count // SAMPLES, count)
