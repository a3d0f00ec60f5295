"""Launches of the small kernels: merges, tables, copies and running statistics."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import ml_dtypes
import numpy as np

from normkit._core.arrays import Form
from normkit._core.backend import FLOAT64, Rule
from normkit._core.layout import dense, memory_order, stored_elements
from normkit._core.operands import MARKED, names
from normkit._cuda.kernels import faults, marks, merge
from normkit._cuda.kernels.arguments import Changed, Copy, Exposed, Marks, Running, Specialization
from normkit._cuda.kernels.copy import Axis, copy_elements
from normkit._cuda.kernels.running import Update, running_statistics
from normkit._cuda.kernels.teams import WARP, Divisor, Teams, shared_bytes
from normkit._cuda.schedule.common import (
    Chip,
    Direction,
    Launch,
    ceil_div,
    round_up_to_power_of_two,
    threads_of,
)

_CHUNKS, _TALLY_CHUNKS = 4, 8
_SECTOR = 8  # float32s in the smallest read from L2


def merge_sizes(
    chip: Chip, batch: int, splits: int, groups: int, depth: int, cells: int, partials: int
) -> merge.Merge:
    """For partial sums of shape (batch, splits, groups, depth, cells), from offset `partials`."""
    items, run = batch * groups, depth * cells
    tiles = ceil_div(splits * run, _CHUNKS)
    # Neighbours share sectors when runs are short, but few items should still spread out.
    spacing = round_up_to_power_of_two(
        min(ceil_div(_SECTOR, run), ceil_div(2 * items, chip.multiprocessors))
    )
    fair = max(ceil_div(2 * chip.multiprocessors * chip.big_block, items), 4)
    size = min(round_up_to_power_of_two(min(tiles, fair)), chip.big_block // spacing)
    return merge.Merge(
        teams=chip.teams(spacing, size),
        items=items,
        groups=Divisor.of(groups),
        splits=splits,
        run=Divisor.of(run),
        cells=Divisor.of(cells),
        depth=depth,
        steps=ceil_div(tiles, size),
        partials=partials,
        field=items * splits * run,
    )


def _launch(
    direction: Direction, variant: Specialization, sizes: merge.Merge, *needs: str
) -> Launch:
    teams = sizes.teams
    grid = ceil_div(sizes.items, teams.per_block), threads_of(teams)
    return Launch(variant, *grid, shared_bytes(teams, 2, 8), (sizes, direction.numbers), needs)


def merge_moments(direction: Direction, sizes: merge.Merge) -> Launch:
    return _launch(direction, direction.variant(merge.merge_moments, (), (), chunks=_CHUNKS), sizes)


def merge_gradients(direction: Direction, sizes: merge.Merge, *options: str) -> Launch:
    arrays = (
        ("weight", "bias") if "parameters" in options else ("weight",) * ("weighted" in options)
    )
    variant = direction.variant(merge.merge_gradients, options, arrays, chunks=_CHUNKS)
    return _launch(direction, variant, sizes)


def table(direction: Direction, build: Callable[..., Any], array: str, *needs: str) -> Launch:
    """A thread for each statistic."""
    sizes = merge_sizes(direction.chip, 1, 1, direction.layout.statistics, 1, 1, 0)
    return _launch(direction, direction.variant(build, (), [array]), sizes, *needs)


def copy(target: Form, source: Form, validates: bool, chip: Chip) -> Launch:
    """target[...] = source, which broadcasts."""
    steps = [step * (size > 1) for size, step in zip(source.shape, source.strides, strict=True)]
    steps = [0] * (len(target.shape) - len(steps)) + steps
    axes = [
        Axis(Divisor.of(size), read // source.dtype.itemsize, written // target.dtype.itemsize)
        for size, read, written in zip(target.shape, steps, target.strides, strict=True)
        if size > 1
    ]
    axes.sort(key=lambda axis: abs(axis.target))
    axes += [Axis(Divisor.of(1), 0, 0)] * (-len(axes) % 4 if axes else 4)  # for fewer variants
    options = frozenset([f"{len(axes)}d", *["valid"] * validates])
    dtypes: dict[str, Any] = {"dtype": source.dtype, "unlike": (("y", target.dtype),)}
    variant = Specialization(copy_elements, Copy, FLOAT64, options=options, **dtypes)
    threads = chip.walk_block
    blocks = ceil_div(math.prod(target.shape), threads)
    return Launch(variant, blocks, threads, 0, (Teams.of(1, 1, threads), tuple(axes)))


def begin_tally(
    arrays: dict[str, Form], compute: np.dtype, gaps: tuple[int, int], chip: Chip
) -> tuple[Launch, int]:
    """For some of `MARKED`, and the tally's number of words. `gaps` are x's, in elements."""
    extents = []
    for name in names(MARKED):
        run, gap = gaps if name == "x" else (0, 0)
        size = stored_elements(arrays[name]) if name in arrays else 0
        extents.append(marks.Extent(size, Divisor.of(run or 1), gap))
    dtypes = {name: form.dtype for name, form in arrays.items()}
    constants: dict[str, Any] = {name: dtypes.get(name, compute) for name in ("weight", "bias")}
    constants["unlike"] = tuple((name, dtypes.get(name, compute)) for name in ("x", "skip"))
    variant = Specialization(marks.begin_tally, Marks, compute, _TALLY_CHUNKS, **constants)
    threads, largest = chip.walk_block, max(extent.size for extent in extents)
    blocks = min(max(ceil_div(largest, threads * _TALLY_CHUNKS), 1), 4 * chip.multiprocessors)
    launch = Launch(variant, blocks, threads, 0, (tuple(extents), threads, blocks * threads))
    return launch, marks.SLOTS + blocks * threads // WARP


def expose_change(words: tuple[int, int], sizes: tuple[int, ...], chip: Chip) -> Launch:
    """For tallies of so many words. `sizes` are the bytes of the arrays to spoil."""
    variant, threads = Specialization(faults.expose_change, Changed, FLOAT64), chip.walk_block
    return Launch(variant, 1, threads, 0, (words, sizes, threads))


def expose(mask: Form, sizes: tuple[int, ...], chip: Chip) -> Launch:
    """It reads a numeric mask as a copy would. `sizes` are the bytes of the arrays to spoil."""
    read = copy(dense(mask.shape, mask.dtype, memory_order(mask)), mask, False, chip)
    variant = Specialization(
        faults.expose_mask, Exposed, FLOAT64, dtype=mask.dtype, options=read.variant.options
    )
    teams = Teams.of(1, read.threads, read.threads)
    arguments = *read.arguments, teams, sizes
    return Launch(variant, read.blocks, read.threads, shared_bytes(teams, 1, 8), arguments)


def _update(rule: Rule, channels: int, threads: int) -> Update:
    largest = float(ml_dtypes.finfo(rule.dtype).max)
    numbers = int(rule.cumulative), int(rule.unbiased), largest
    return Update(Teams.of(1, threads, threads), channels, *numbers)


def running(rule: Rule, channels: int, chip: Chip) -> Launch:
    update = _update(rule, channels, chip.big_block)
    variant = Specialization(running_statistics, Running, FLOAT64, running=rule.dtype)
    return Launch(variant, 1, chip.big_block, shared_bytes(update.block, 1, 8), (update,))


def with_running(apply: Launch, rule: Rule, channels: int) -> Launch:
    """Batch norm's last pass, with one more block that moves the running statistics on."""
    update = _update(rule, channels, apply.threads)
    variant = replace(apply.variant, options=apply.variant.options | {"tracks"}, running=rule.dtype)
    shared, (walk, _, numbers) = shared_bytes(update.block, 1, 8), apply.arguments
    return Launch(variant, apply.blocks + 1, apply.threads, shared, (walk, update, numbers))
