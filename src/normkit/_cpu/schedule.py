"""Cuts a problem into units and parts, and lays out its scratch memory.

A *unit* is a few whole statistics. Its elements are cut into *parts*, whose sums are merged in
order. Threads share out either the units or each unit's parts. Backward sums the parameter
gradients of consecutive units in *slots*, which are merged in order too. All of this follows from
the shape alone, so the bits do not depend on the number of threads.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from normkit import _dropout
from normkit._backend import FLOAT64, FLOAT_NAMES, Layout, Problem
from normkit._cpu.machine import L1, L2, LANES, LAST_LEVEL, LINE

CHAIN = 16  # terms that may be added in a row in the compute type
SEGMENT = 16384  # elements in a part of a long row; an absent parameter is a constant this long
SAMPLES = 32  # rows or places that give the first pivot, where a second pass would be dear
_STRIPS = (1024, 512, 256, 128)  # columns in a unit; narrower ones defeat the hardware's prefetch
_SHORT = 256  # runs up to this length gain from being bunched even without shared parameters
_MOST_PARTS = 256
_PART = 32768  # elements that are worth a part or a slot of their own
_SCRATCH_SHARE = 0.03  # of x, for the parts' sums and for the slots each


class Variant(NamedTuple):
    """What a kernel is compiled for. Everything else is a setting."""

    family: str
    forward: bool
    dtype: np.dtype
    compute: np.dtype
    masks_elements: bool  # the mask varies along a run, and is not just a switch for each run
    add: bool

    @property
    def takes_statistics(self) -> bool:
        """Whether given statistics can reach this family."""
        return self.family in ("planes", "columns")


@dataclass
class Settings:
    """The numbers that a kernel reads at run time."""

    batch: int
    outer: int
    groups: int
    depth: int
    inner: int
    channels: int
    mask_batch: int = 0  # the mask's strides
    mask_outer: int = 0
    mask_channel: int = 0

    center: int = 1
    eps: float = 0.0
    drops: int = 0
    threshold: int = 0
    gain: float = 1.0
    weight_code: int = -1  # an index into FLOAT_NAMES, or -1 for an absent array
    bias_code: int = -1
    given_code: int = -1

    tile: int = 1  # statistics in a unit
    tiles: int = 1  # units side by side along the groups
    sums: int = 1  # sums of each kind in a unit
    join: int = 1  # channels that the plane family sums as one run
    fold: int = 1  # rows that the column family treats as one
    parts: int = 1
    part_rows: int = 1  # the size of a part along the outer axis ...
    part_length: int = 1  # ... and along a run
    sample_step: int = 0  # 0: the first pivot is 0
    units: int = 1
    owners: int = 1  # consecutive units that have no channel in common
    slots: int = 1
    slot_tasks: int = 1  # 1, or one for each owner
    one_chain: int = 0  # so few rows that their parameter gradients need no slot
    slot_units: int = 1  # that each owner adds to a slot

    sum_ahead: int = 0  # how far to prefetch, in elements, while summing and while writing
    write_ahead: int = 0
    past_cache: int = 0
    sum_bunched: int = 1
    write_bunched: int = 1

    huge: int = 0  # set by backward where dy * weight is near the ends of the float range
    tiny: int = 0

    # Scratch memory: pitches in elements, then offsets in bytes. A worker's are from its own start.
    table_pitch: int = 0
    sums_pitch: int = 0
    lanes_pitch: int = 0
    slot_pitch: int = 0
    weight_copy: int = 0
    bias_copy: int = 0
    slot_totals: int = 0
    shared_bytes: int = 0
    table: int = 0
    merged: int = 0
    partial: int = 0
    lanes: int = 0
    chains: int = 0
    worker_bytes: int = 0

    def scratch_bytes(self, workers: int) -> int:
        return LINE + self.shared_bytes + workers * self.worker_bytes  # with room to align it


def ceiling(a: int, b: int) -> int:
    return -(-a // b)


def _padded(count: int, step: int = LANES) -> int:
    return ceiling(count, step) * step


def _power_of_two(most: float, limit: int) -> int:
    """The largest up to both bounds, and at least 1. It divides evenly among usual core counts."""
    return 1 << max(int(min(most, limit)).bit_length() - 1, 0)


def schedule(problem: Problem, forward: bool) -> tuple[Variant, Settings]:
    layout, mask = problem.layout, problem.mask or (0,) * 5
    if layout[1:4] == (1, 1, 1) and layout.inner > 1 and not (problem.weight or problem.bias):
        # Without parameters, rows are as good as channels, of which a unit can hold several.
        layout, mask = Layout(1, 1, layout.batch, 1, layout.inner), (0, 0, mask[0], 0, mask[4])
    codes = [
        -1 if d is None else FLOAT_NAMES.index(d.name)
        for d in (problem.weight, problem.bias, problem.given)
    ]
    s = Settings(*layout[:5], layout.channels, mask[0], mask[1], mask[3] or mask[2])
    s.center, s.eps = problem.center, problem.eps
    s.weight_code, s.bias_code, s.given_code = codes
    s.drops = problem.dropout > 0
    s.threshold, s.gain = _dropout.threshold(problem.dropout), _dropout.gain(problem.dropout)

    # The bytes of an element that the second pass over a unit should find in cache.
    read = problem.dtype.itemsize * (1 if forward and not problem.add else 2)
    total = problem.compute.itemsize * 2  # the bytes of a total
    mask_fits_columns = not any(mask[2:]) or (mask[4] and (s.mask_channel or s.channels == 1))
    if s.outer == s.inner == 1 and (s.depth > 1 or s.groups == 1) and problem.given is None:
        family, masks_elements = "rows", s.depth > 1 and s.mask_channel != 0
        _cut_rows(s, read)
    elif s.inner == 1 or (s.inner < 2 * LANES and s.outer >= 8 and mask_fits_columns):
        family = "across" if layout.weight_on_outer else "columns"
        masks_elements = any(mask[2:])
        foldable = family == "columns" and (problem.mask is None or (masks_elements and mask[1]))
        _cut_columns(s, read, problem.dtype.itemsize, total, bool(foldable))
    else:
        family, masks_elements = "planes", mask[4] != 0
        s.join = s.depth if forward and not any(mask[2:]) else 1
        _cut_planes(s, read)

    size = layout.size * problem.dtype.itemsize
    arrays = 4 if problem.add else 2 if forward else 3
    s.past_cache = arrays * size > LAST_LEVEL / 2  # other cores want some of it
    if family == "rows":
        s.write_bunched = forward or s.depth < _SHORT or s.past_cache
    # Runs can pass the cache together only if they are aligned alike.
    pitch = s.fold * s.groups * s.depth * s.inner
    if s.past_cache and pitch * problem.dtype.itemsize % LINE and pitch >= 8 * LANES:
        s.write_bunched = False
    s.sum_ahead *= s.past_cache
    s.owners = 1 if family == "across" else s.tiles
    sums_parameters = not forward and max(s.weight_code, s.bias_code) >= 0
    rounds = s.units // s.owners
    slots = rounds
    if sums_parameters:
        affordable = max(_SCRATCH_SHARE * size, min(size, 2**20) / 8) / (2 * s.channels * total)
        slots = min(rounds, _power_of_two(min(max(affordable, 2), layout.size / _PART), 128))
    s.one_chain = family == "rows" and sums_parameters and s.groups == 1 and s.batch <= CHAIN
    s.slot_units = rounds if s.one_chain else ceiling(rounds, slots)
    s.slots = ceiling(rounds, s.slot_units)
    # A task for each owner gives more threads work, but skips through memory.
    skips = s.outer * s.tile * s.depth * s.inner * problem.dtype.itemsize < L1 / 4
    s.slot_tasks = 1 if s.slots >= (4 if skips else 64) and sums_parameters else s.owners
    _lay_out_scratch(s, family, problem.compute, sums_parameters)
    variant = Variant(family, forward, problem.dtype, problem.compute, masks_elements, problem.add)
    return variant, s


def _cut_rows(s: Settings, read: int) -> None:
    """Parts depend on the width alone, so a row's bits do not depend on its batch."""
    row = s.depth * read
    s.part_length = min(s.depth, SEGMENT)
    s.parts = ceiling(s.depth, SEGMENT)
    # Rows that no cache holds go in tiles too, so that each part of the parameters is reused.
    s.tile = s.sums = min(s.batch, _power_of_two(max(2 * L1 / row, 4), 64) if row < L2 / 2 else 16)
    s.tiles, s.units = s.groups, ceiling(s.batch, s.tile) * s.groups
    s.write_ahead = s.tile * s.depth if row < L2 / 8 else 1024


def _cut_planes(s: Settings, read: int) -> None:
    plane, reach = s.depth * s.inner, s.outer * s.depth * s.inner
    s.tile = min(s.groups, _power_of_two(min(L1 / 2 / plane, L2 / 4 / reach) / read, 64))
    s.tiles, s.sums = ceiling(s.groups, s.tile), s.tile * s.depth
    s.units = s.batch * s.tiles
    parts = _power_of_two(min(reach / _PART, s.outer * s.inner / 512), _MOST_PARTS)
    s.part_rows = ceiling(s.outer, min(parts, s.outer))
    row_parts = ceiling(s.outer, s.part_rows)
    s.part_length = _padded(ceiling(s.inner, max(parts // row_parts, 1)), 4 * LANES)
    s.parts = row_parts * ceiling(s.inner, s.part_length)
    if reach * read > L2 / 2 and s.outer * s.inner > 64 * SAMPLES * LANES:
        s.sample_step = _sample_step(s.outer * s.inner)
    s.write_ahead = s.tile * plane if reach * read < L2 / 2 else 1024
    s.sum_bunched = s.inner * s.join < _SHORT


def _cut_columns(s: Settings, read: int, itemsize: int, total: int, foldable: bool) -> None:
    sum_rows = 4.5 * total / itemsize  # rows of x that take as much memory as a part's sums
    span = s.depth * s.inner
    width = s.groups * span
    strip = next((n for n in _STRIPS if s.outer * n * read <= L2 / 2), _STRIPS[0])
    if s.outer * width * read <= L2:  # threads on strips of cached rows steal each other's lines
        strip = _STRIPS[0]
    s.tiles = ceiling(s.groups, max(strip // span, 1))
    s.tile = min(s.groups, _padded(ceiling(s.groups, s.tiles), LANES // math.gcd(span, LANES)))
    if s.tile * span > 2 * strip:
        s.tile = ceiling(s.groups, s.tiles)
    s.tiles, s.sums = ceiling(s.groups, s.tile), s.tile * span
    s.units = s.batch * s.tiles
    if foldable and s.tiles == 1:  # narrow rows are folded until they fill whole vectors
        whole = max(LANES, LINE // itemsize)
        fold = whole // math.gcd(width, whole)
        fold *= max(min(_STRIPS[-2] // (width * fold), s.outer // (64 * fold)), 1)
        s.fold = fold if width * fold * itemsize <= 4096 and s.outer >= 16 * fold else 1
    rows = ceiling(s.outer, s.fold)
    most = min(s.outer * s.sums / _PART, max(rows * _SCRATCH_SHARE / sum_rows, 4 / s.units))
    s.part_rows = _padded(ceiling(rows, _power_of_two(most, _MOST_PARTS)), 16)
    s.parts = ceiling(rows, s.part_rows)
    if s.outer // s.fold >= 8 * SAMPLES:
        s.sample_step = _sample_step(s.outer // s.fold)
    s.sum_ahead = 8 * width * s.fold
    s.write_ahead = s.sums if s.outer * s.sums * read < L2 / 2 and s.tiles > 1 else s.sum_ahead


def _sample_step(count: int) -> int:
    """It shares no factor with the count, so that samples fall on different places of images."""
    return next(n for n in range(count // SAMPLES, 0, -1) if math.gcd(n, count) == 1)


def _lay_out_scratch(s: Settings, family: str, compute: np.dtype, sums_parameters: bool) -> None:
    real, total, end = compute.itemsize, compute.itemsize * 2, 0

    def place(size: int) -> int:
        nonlocal end
        start, end = end, end + _padded(size, LINE)
        return start

    converted = {code for code, name in enumerate(FLOAT_NAMES) if name != compute.name}
    s.weight_copy = place(s.channels * real * (s.weight_code in converted))
    s.bias_copy = place(s.channels * real * (s.bias_code in converted))
    s.slot_pitch = _padded(s.channels)
    s.slot_totals = place(
        2 * s.slots * s.slot_pitch * total * (sums_parameters and not s.one_chain)
    )
    s.shared_bytes, end = end, 0

    s.table_pitch = _padded(s.tile) + LANES
    s.sums_pitch = s.sums if s.fold > 1 else _padded(s.sums)
    s.table = s.lanes = place(9 * s.table_pitch * real)
    s.merged = place(3 * _padded(s.sums) * FLOAT64.itemsize)
    if family == "rows":  # dweight and dbias of the last few rows
        s.lanes_pitch = _padded(s.depth) + LANES
        s.chains = place(2 * s.lanes_pitch * real * sums_parameters)
    else:
        s.lanes_pitch = s.table_pitch
        if s.sums * s.fold > s.tile:  # or else the table serves as it is
            s.lanes_pitch = _padded(s.sums * s.fold) + LANES
            s.lanes = place(9 * s.lanes_pitch * real)
        s.chains = place(3 * s.parts * s.lanes_pitch * real * (family != "planes"))
    s.partial = place(3 * s.parts * s.fold * s.sums_pitch * total)  # last, so that it can grow
    s.worker_bytes = end + 2 * LINE  # the neighbour's lines are prefetched in pairs
