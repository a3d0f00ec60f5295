"""Chooses a problem's kernel, cuts it into units and parts, and lays out its scratch memory.

A *unit* is a few whole statistics. Its elements are cut into *parts*, whose sums are merged in
order. Threads share out either the units or each unit's parts. Backward sums the parameter
gradients of consecutive units in *slots*, which are merged in order too. Each of a problem's sets
is cut alike, and has slots of its own. All of this follows from the shape alone, so the bits do not
depend on the number of threads.
"""

from __future__ import annotations

import math
from dataclasses import replace

from normkit._core.backend import FLOAT64, FLOAT_NAMES, MOMENT_FIELDS, Layout, Problem
from normkit._core.checks import name_of
from normkit._core.operands import GRADIENTS, Role
from normkit._cpu.schedule import cuts
from normkit._cpu.schedule.cuts import ceiling, padded, round_down_to_power_of_two
from normkit._cpu.schedule.settings import (
    BLOCK,
    CHAIN,
    LONG_STREAM,
    STRIPES,
    SWITCHES,
    TABLE_ROWS,
    Family,
    Masking,
    Settings,
    Variant,
)
from normkit._cpu.simd.machine import L1, LANES, LAST_LEVEL, LINE, VECTOR_REGISTERS
from normkit._math import dropout
from normkit._math.epilogue import COSTLY
from normkit._native.sizes import larger, smaller

NARROW = 16  # shorter runs are transposed
_SMALL = 512  # elements that an example may have to be transposed
_FEW = 20  # elements whose mean is often far from 0 by chance, so that it pays to find it first
_SHORT_PLANE = 1024 // VECTOR_REGISTERS  # with fewer, fewer planes share the cost of a bunch
_MANY_SETS = 128  # enough tasks for any machine
_OWN_CACHE = 0.5  # of the last level: other cores want some of it


def schedule(problem: Problem, forward: bool) -> tuple[Variant, Settings]:
    own = (problem.weight, problem.bias) if _is_each_row_a_set(problem) else ()
    if own:  # nothing is converted or summed for them
        problem = replace(problem, weight=None, bias=None, sets=1)
    problem = _as_rows(problem)
    s = _describe(problem)
    s.cached_stripes = _cached_stripes(problem, forward, sum(each is not None for each in own))
    family = Family.ROWS if own else _choose_family(problem, s)
    streams = s.cached_stripes < STRIPES

    keeps = not forward and _is_upstream_worth_keeping(problem, family)
    if keeps and not problem.skip:  # the second pass has just read each line of dx
        s.cached_stripes = STRIPES
    read = 1 + problem.add if forward else 2 + problem.skip + keeps
    read *= problem.dtype.itemsize
    in_registers = False
    if family == Family.ROWS:
        in_registers = cuts.cut_rows(s, problem, read, forward, streams)
    elif family == Family.PLANES:
        cuts.cut_planes(s, problem, read, forward)
    elif family == Family.TRANSPOSED:
        cuts.cut_transposed(s, problem)
    else:
        cuts.cut_columns(s, problem, read, forward, streams)
    # A run takes whole vectors and one more to start, and a statistic about two.
    runs = {Family.ROWS: s.depth, Family.PLANES: s.inner, Family.TRANSPOSED: LANES * LINE}
    run = runs.get(family, s.fold * s.sums // s.examples)
    s.work = (
        problem.layout.size * (padded(run) + LANES) // run * (1 + (family == Family.TRANSPOSED))
    )
    s.work += 2 * LANES * problem.layout.statistics
    streams &= run * problem.dtype.itemsize >= LINE
    s.units = ceiling(s.batch, s.examples) * s.tiles
    s.samples = s.sample_step > 0 or (
        problem.layout.statistic_size <= _FEW and family != Family.ROWS
    )

    sums_parameters = not forward and max(s.weight_code, s.bias_code) >= 0
    s.whole_sets = s.sets >= _MANY_SETS or (s.sets > 1 and s.units == 1)
    _deal_slots(s, problem, family, sums_parameters)
    _lay_out_scratch(s, problem, family, sums_parameters)
    options = (
        _choose_masking(s, problem, family),
        problem.add,
        problem.dropout > 0,
        problem.given is not None,
    )
    streams_total = streams and forward and _is_total_worth_streaming(problem)
    ways = streams, streams_total, in_registers, s.repeats > 1
    variant = Variant(family, forward, problem.dtype, problem.compute, *options, *ways)
    variant = variant._replace(
        activation=problem.activation, skip=problem.skip, keeps_upstream=keeps, row_parameters=own
    )
    variant = variant._replace(shares_mask=problem.shared_mask is not None, sliced=s.slices > 1)
    variant = variant._replace(tallies=problem.tallies)
    return variant._replace(unlike=problem.unlike, sets=s.sets > 1, gaps=s.gap > 0), s


def _is_each_row_a_set(problem: Problem) -> bool:
    batch, outer, groups, depth, inner, _ = problem.layout
    rows = problem.given is None and outer == inner == 1 and (depth > 1 or groups == 1)
    return rows and 1 < problem.sets == batch


def _as_rows(problem: Problem) -> Problem:
    """Without parameters, any statistic that lies in one piece is a row."""
    layout, mask = problem.layout, problem.mask
    if problem.weight or problem.bias or problem.given or (mask and layout.channels > 1):
        return problem
    if layout.outer > 1 or layout.statistic_size > cuts.SEGMENT:
        return problem
    rows = Layout(layout.statistics, 1, 1, layout.statistic_size, 1)
    return replace(problem, layout=rows, mask=mask and (mask[0], 0, 0, mask[4], 0))


def _describe(problem: Problem) -> Settings:
    layout, sets = problem.layout, problem.sets
    s = Settings(layout.batch // sets, *layout[1:5], layout.channels, sets=sets)
    if problem.gaps:
        s.gaps_per_element, s.gap = 1 / problem.gaps[0], problem.gaps[1]
    s.mask_batch, s.mask_outer, s.mask_group, along_depth, s.mask_inner = problem.mask or (0,) * 5
    s.mask_channel = along_depth or s.mask_group
    if problem.shared_mask:
        block, s.mask_cycle = problem.shared_mask
        s.mask_blocks_per_example, s.mask_cycles_per_example = 1 / block, 1 / s.mask_cycle
    s.center, s.eps = problem.center, problem.eps
    s.weight_code, s.bias_code, s.given_code = (
        -1 if dtype is None else FLOAT_NAMES.index(name_of(dtype))
        for dtype in (problem.weight, problem.bias, problem.given)
    )
    s.threshold, s.gain = dropout.threshold(problem.dropout), dropout.gain(problem.dropout)
    s.negative_slope = problem.negative_slope
    return s


def _cached_stripes(problem: Problem, forward: bool, row_parameters: int) -> int:
    """How much of the results fits the cache beside the inputs, and what forward left there."""
    arrays = LAST_LEVEL * _OWN_CACHE / (problem.layout.size * problem.dtype.itemsize)
    results = 1 + problem.add
    inputs = results + problem.skip + row_parameters
    room = arrays - (inputs if forward else 2 * inputs + 1)
    return smaller(larger(math.floor(STRIPES * room / results), 0), STRIPES)


def _is_total_worth_streaming(problem: Problem) -> bool:
    """Only where memory sets the pace: not with conversions, dropout or short rows."""
    itemsize, row = problem.dtype.itemsize, problem.layout.statistic_size
    cheap = problem.add and problem.dropout == 0 and itemsize > 2 and row * itemsize >= LONG_STREAM
    return cheap and problem.layout.size * itemsize > LAST_LEVEL * _OWN_CACHE


def _is_upstream_worth_keeping(problem: Problem, family: Family) -> bool:
    """It spares the second pass the activation, and the skip. A half would round it."""
    if problem.activation is None or family == Family.TRANSPOSED:  # which has a copy to keep it in
        return problem.activation is not None
    exact = all(g.dtype(problem) == problem.compute for g in GRADIENTS if g.role is Role.DATA)
    return exact and (problem.skip or problem.activation in COSTLY)


def _choose_family(problem: Problem, s: Settings) -> Family:
    if problem.given is None:
        if _is_small(problem):
            return Family.TRANSPOSED
        if s.outer == s.inner == 1 and (s.depth > 1 or s.groups == 1):
            return Family.ROWS
    if s.inner == 1:
        return Family.ACROSS if problem.layout.weight_on_outer else Family.COLUMNS
    if not cuts.is_in_one_piece(problem, s.channels * s.inner):
        return Family.PLANES
    # Short planes are better seen as columns, given enough rows to pay for a sum for each.
    run = s.inner * problem.dtype.itemsize
    ragged = s.cached_stripes == 0 and run % LINE and run < LONG_STREAM
    short = s.outer >= s.inner // 2 + 2 and (s.inner < _SHORT_PLANE or ragged)
    # Columns take a mask that is constant along a row, dense, or has a few values for any channel.
    fits = bool(s.mask_inner) if s.mask_channel else not s.mask_inner or s.inner <= SWITCHES
    return Family.COLUMNS if short and (fits or s.channels == 1) else Family.PLANES


def _is_small(problem: Problem) -> bool:
    """Forward and backward must agree on any machines, and a row must not depend on its batch."""
    batch, outer, groups, depth, inner, weight_on_outer = problem.layout
    batch //= problem.sets
    if outer == groups == inner == 1:
        return depth < NARROW
    if batch < 0.75 * padded(batch, BLOCK) or (outer > 1 and inner > 1):
        return False
    if outer == 1:
        return inner < NARROW and depth * inner <= (_SMALL if inner > 1 else NARROW)
    width = groups * depth
    if 2 * width <= BLOCK and weight_on_outer:  # other narrow rows can be folded
        return outer * width * problem.compute.itemsize <= 16 * _SMALL
    return outer * width <= _SMALL and (width < NARROW or (outer <= 4 and depth > 1))


def _choose_masking(s: Settings, problem: Problem, family: Family) -> Masking:
    if problem.mask is None:
        return Masking.NONE
    if family == Family.TRANSPOSED and not problem.add:  # it copies any mask for each element
        return Masking.ELEMENTS
    if family in (Family.COLUMNS, Family.ACROSS):
        if s.fold == s.mask_period == 1:
            return Masking.RUNS
        dense = s.mask_period == s.groups * s.depth * s.inner and (s.fold == 1 or s.mask_outer)
        return Masking.ELEMENTS if dense else Masking.SWITCHES
    return (
        Masking.ELEMENTS
        if s.mask_inner or (s.mask_channel and family != Family.PLANES)
        else Masking.RUNS
    )


def _deal_slots(s: Settings, problem: Problem, family: Family, sums_parameters: bool) -> None:
    elements, itemsize = problem.layout.size, problem.dtype.itemsize
    s.owners = 1 if problem.layout.weight_on_outer else s.tiles
    slots = rounds = s.units // s.owners
    if sums_parameters:
        budget = larger(
            cuts.SCRATCH_FRACTION * elements * itemsize, smaller(elements * itemsize, 2**20) / 8
        )
        affordable = budget / (4 * s.channels * s.repeats * problem.compute.itemsize)
        most = smaller(larger(affordable, 2), s.work / cuts.PART) / s.sets
        slots = smaller(rounds, round_down_to_power_of_two(most, 128))
    if s.whole_sets:
        slots = 1
    if family == Family.ROWS and sums_parameters and s.groups == 1 and s.batch <= CHAIN:
        slots, s.block_units = 1, rounds
    s.slot_units = ceiling(rounds, slots)
    s.slots = ceiling(rounds, s.slot_units)
    # A task for each owner gives more threads work, but skips through memory.
    skips = s.outer * s.tile * s.depth * s.inner * itemsize < L1 / 4
    # A block of rows that goes on in an owner's next unit would meet the other owners' rows.
    may_alternate = sums_parameters and (family != Family.ROWS or s.examples % s.block_rows == 0)
    enough = may_alternate and s.sets * s.slots >= (4 if skips else 64)
    s.slot_tasks = 1 if enough or s.whole_sets else s.owners


def block_by_block(problem: Problem, variant: Variant, s: Settings) -> Settings | None:
    """The same sums in more tasks, if they are the parameter gradients of rows.

    Memory for slots is scarce, so they can be too few for a large machine. Each block of rows can
    be a task instead, whose sums are kept until `parameters.finish` adds them in the slots' order.
    """
    slot_rows, examples = s.slot_units * s.examples, smaller(s.examples, s.block_rows)
    sums_parameters = not variant.forward and max(s.weight_code, s.bias_code) >= 0
    if (
        variant.family != Family.ROWS
        or not sums_parameters
        or s.groups > 1
        or s.whole_sets
        or slot_rows <= s.block_rows
    ):
        return None
    s = replace(s, examples=examples, units=ceiling(s.batch, examples))
    s.slot_units, s.slot_tasks = ceiling(slot_rows, examples), ceiling(slot_rows, s.block_rows)
    s.block_units = s.block_rows // examples
    _lay_out_scratch(s, problem, variant.family, sums_parameters)
    return s


def _lay_out_scratch(s: Settings, problem: Problem, family: Family, sums_parameters: bool) -> None:
    real, end = problem.compute.itemsize, 0
    total = 2 * real  # float64, and as much again for its error if that is the compute type

    def place(size: int) -> int:
        nonlocal end
        start, end = end, end + padded(size, LINE)
        return start

    def copy_of(code: int) -> int:
        converted = FLOAT_NAMES[code] != name_of(problem.compute)
        return place(
            s.channels * s.repeats * real * (code >= 0 and (converted or s.aligns_parameters))
        )

    s.weight_copy, s.bias_copy = copy_of(s.weight_code), copy_of(s.bias_code)
    s.slot_pitch = padded(s.channels * s.repeats)
    slot_sum = s.slot_tasks * real if s.block_units else total
    s.slot_totals = place(2 * s.slots * s.slot_pitch * slot_sum * sums_parameters)
    if not s.whole_sets:
        s.set_bytes, s.shared_bytes, end = end, s.sets * end, 0

    s.table_pitch = s.lanes_pitch = padded(s.examples * s.tile) + LANES
    s.sums_pitch = s.sums if s.fold > 1 else padded(s.sums)
    s.table = s.lanes = place(TABLE_ROWS * s.table_pitch * real)
    s.merged = place(MOMENT_FIELDS * padded(s.sums) * FLOAT64.itemsize)
    if family == Family.ROWS:  # dweight and dbias of the last block of rows, and of the last chain
        s.chains_pitch = padded(s.depth) + LANES
        pairs = (s.block_units == 0) + (s.slot_units * s.examples > CHAIN)
        s.chains = place(2 * pairs * s.chains_pitch * real * sums_parameters)
    elif (
        family == Family.TRANSPOSED
    ):  # the copies, and a vector of dweight and dbias for each channel
        s.lanes_pitch = s.examples * s.copy_length + LANES
        copies = 5 if problem.skip else 3 + (problem.mask is not None)
        s.lanes = place(copies * s.lanes_pitch * real)
        s.chains_pitch = padded((s.tile - 1) * s.group_channels + s.pieces) * LANES
        s.chains = place(2 * s.chains_pitch * real)
    else:
        if s.sums * s.fold > s.examples * s.tile:  # or else the table serves as it is
            s.lanes_pitch = padded(s.sums * s.fold) + LANES
            s.lanes = place(TABLE_ROWS * s.lanes_pitch * real)
        s.chains_pitch = s.lanes_pitch
        s.chains = place(3 * s.parts * s.chains_pitch * real * (family != Family.PLANES))
    s.partial = place(3 * s.parts * s.fold * s.sums_pitch * total)  # last, so that it can grow
    s.worker_bytes = end + 2 * LINE  # the neighbour's lines are prefetched in pairs
