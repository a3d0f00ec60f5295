"""Schedules that read x twice: partial sums, a merge, and an elementwise pass."""

from __future__ import annotations

from typing import Any, NamedTuple

from normkit._core.backend import STATS_FIELDS
from normkit._cuda.kernels import merge, strided
from normkit._cuda.kernels.arguments import MaskSteps
from normkit._cuda.kernels.teams import Divisor, shared_bytes
from normkit._cuda.schedule import small
from normkit._cuda.schedule.common import (
    LINE,
    Direction,
    Launch,
    Schedule,
    ceil_div,
    round_up_to_power_of_two,
    steps_each,
    threads_of,
)

_SPACINGS = 32, 16, 8  # chunks side by side: at least a line
_WALK_BLOCK = 256  # `Chip.walk_block` on real hardware


class _View(NamedTuple):
    """x as (batch, outer, channels, inner), with `depth` channels to a statistic."""

    batch: int
    outer: int
    channels: int
    inner: int
    depth: int
    mask: MaskSteps
    runs: bool
    foldable: bool = False


def _views(direction: Direction) -> tuple[_View, _View | None]:
    """x by statistic, and again by weight if the weight changes along the walk."""
    batch, outer, groups, depth, inner, weight_on_outer = direction.layout
    mask = direction.mask
    if weight_on_outer:
        return (
            _View(batch, outer, groups, 1, 1, mask, runs=False),
            _View(1, batch, outer, groups, 1, MaskSteps(0, *mask[:3]), runs=True),
        )
    if outer == groups == inner == 1 and direction.problem.given is None:
        return (
            _View(batch, 1, 1, depth, 1, MaskSteps(mask.batch, 0, 0, mask.channel), runs=True),
            _View(1, batch, depth, 1, 1, MaskSteps(0, mask.batch, mask.channel, 0), runs=False),
        )
    # Short or ragged runs are better read as columns, if there are rows enough to walk down.
    short = inner * direction.problem.dtype.itemsize < LINE
    ragged = direction.lanes(inner) < direction.lanes(groups * depth * inner)
    runs = inner > 1 and not ((short and outer >= 8) or (ragged and outer >= 64))
    return _View(batch, outer, groups * depth, inner, depth, mask, runs, foldable=True), None


def _folds(direction: Direction, view: _View) -> int:
    """How many narrow rows to lay side by side, so that they make whole lines."""
    folds, line = 1, _SPACINGS[-1] * direction.most_lanes
    while view.foldable and view.outer % (2 * folds) == 0:
        width = folds * view.channels * view.inner
        if width % line == 0 or (width >= 8 * line and width % direction.most_lanes == 0):
            break
        folds *= 2
    return folds


def _tiling(direction: Direction, build: Any, options: list[str], lanes: int) -> tuple[int, int]:
    """The chunks in a tile, and the blocks on a multiprocessor that their registers allow."""
    wide, tallies = lanes * direction.itemsize > 16, "tallies" in options
    if build is strided.strided_backward:
        activated = direction.problem.activation is not None
        if activated and wide and "sums" in options and "runs" not in options:
            return 4, 1  # each lane holds a statistic, two parameters and three sums
        if activated and wide and tallies and "runs" not in options:
            return 4, 1
        busy = direction.crowded or activated or (tallies and "runs" not in options)
        both = "sums" in options and "dx" in options
        if both and tallies and "moving_statistic" in options:
            return 2, 2
        return 8 if lanes == 1 and not both else 2 if wide and (both or busy) else 4, 2
    roomy = (
        direction.crowded
        or direction.itemsize == 8
        or lanes == 1
        or (wide and "runs" not in options)
    )
    return 8 if lanes == 1 else 4, 2 if roomy else 4 - tallies


def _pass(
    direction: Direction, build: Any, view: _View, options: list[str], *arrays: str
) -> Launch:
    chip, row = direction.chip, view.channels * view.inner
    if view.runs:
        options, folds, lanes, spacing = [*options, "runs"], 1, direction.lanes(view.inner), 1
        width = slots = view.channels
        length, mask_varies = view.outer * view.inner, view.mask.inner
        count = length // lanes
    else:
        folds = _folds(direction, view)
        width = folds * row
        lanes = direction.lanes(width)
        spacing = min(_SPACINGS, key=lambda n: ceil_div(width // lanes, n) * n)
        spacing = min(spacing, round_up_to_power_of_two(width // lanes))
        slots = ceil_div(width // lanes, spacing) * spacing
        length = count = view.outer // folds
        mask_varies = view.mask.channel or view.mask.inner or (folds > 1 and view.mask.outer)
    if build is strided.strided_apply or "dx" in options:
        options = [*options, *direction.tallying]
    chunks, resident = _tiling(direction, build, options, lanes)

    # A team grows to fill the chip and to keep chains short, but no further than it has tiles.
    walks, capacity = view.batch * slots, chip.multiprocessors * resident * chip.walk_block
    wanted = max(ceil_div(capacity, walks), ceil_div(count, chunks * chip.chain))
    size = min(
        round_up_to_power_of_two(min(wanted, ceil_div(count, chunks))), chip.walk_block // spacing
    )
    teams, tiles = chip.teams(spacing, size), ceil_div(count, chunks * size)
    steps = steps_each(walks * size, tiles, chip.chain, capacity)
    splits = ceil_div(tiles, steps)

    walk = strided.Walk(
        teams=teams,
        blocks=ceil_div(walks * splits, teams.per_block),
        batch=view.batch,
        splits=Divisor.of(splits),
        slots=Divisor.of(slots),
        width=width,
        length=length,
        steps=steps,
        batch_step=view.outer * row,
        outer_step=folds * row,
        inner=Divisor.of(view.inner),
        channels=Divisor.of(view.channels),
        depth=Divisor.of(view.depth),
        groups=view.channels // view.depth,
        folds=folds,
        mask=view.mask,
        gaps=direction.gaps,
        statistics=direction.layout.statistics,
        partials=ceil_div(STATS_FIELDS * direction.layout.statistics, 8) * 8,
        field=view.batch * splits * width,
    )
    variant = direction.variant(
        build,
        options,
        ("dtype", *arrays),
        chunks=chunks,
        lanes=lanes,
        mask_lanes=direction.mask_lanes(lanes, mask_varies),
        add=direction.problem.add and (build is not strided.strided_backward or "dx" in options),
        bounds=(_WALK_BLOCK, resident),
    )
    shared = shared_bytes(teams, 2 if view.runs else 2 * lanes, direction.itemsize)
    return Launch(variant, walk.blocks, threads_of(teams), shared, (walk, direction.numbers))


def _partials(direction: Direction, launch: Launch, by_weight: bool = False) -> merge.Merge:
    """A pass's partial sums, to be merged for each statistic or each weight."""
    walk = launch.arguments[0]
    splits, channels = walk.splits.value * walk.folds, walk.channels.value
    cells = walk.width // (walk.folds * channels)
    shape = walk.batch, splits, walk.groups, walk.depth.value
    if by_weight:
        shape = 1, walk.batch * splits, channels, 1
    return small.merge_sizes(direction.chip, *shape, cells, walk.partials)


def forward(direction: Direction) -> Schedule:
    view, by_weight = _views(direction)
    moving = ["moving_weight"] * (by_weight is not None)
    last = _pass(direction, strided.strided_apply, view, moving, "weight", "bias")._replace(
        needs=("y",)
    )
    last = last._replace(
        arguments=(last.arguments[0], 0, direction.numbers)
    )  # no running statistics to update
    if direction.problem.given is not None:
        table = small.table(direction, merge.given_statistics, "given")
        return Schedule([table, last], last.arguments[0].partials)
    first = _pass(direction, strided.strided_moments, view, [])
    sizes = _partials(direction, first)
    return Schedule(
        [first, small.merge_moments(direction, sizes), last], sizes.partials + 5 * sizes.field
    )


def backward(direction: Direction, with_parameters: bool) -> Schedule:
    view, by_weight = _views(direction)

    def walk(view: _View, *options: str) -> Launch:
        of_dy_alone = options == ("sums",) and direction.problem.activation is None
        arrays = () if of_dy_alone else direction.parameters
        return _pass(direction, strided.strided_backward, view, [*options], *arrays)

    def parameters(launch: Launch) -> list[Launch]:
        if not with_parameters:
            return []
        sizes = _partials(direction, launch, by_weight=True)
        return [small.merge_gradients(direction, sizes, "parameters")]

    beside_dx = ["sums"] * with_parameters
    if direction.problem.given is not None:
        last = walk(view, *beside_dx, "dx", "given")
        table = small.table(direction, merge.given_means, "weight", "means")
        launches = [table, last, *parameters(last)]
    elif by_weight is not None:
        sums = walk(view, "sums", "moving_weight")
        last = walk(by_weight, *beside_dx, "dx", "moving_statistic")
        means = small.merge_gradients(direction, _partials(direction, sums), "means")
        launches = [sums, means, last, *parameters(last)]
    else:
        sums, last = walk(view, "sums"), walk(view, "dx")
        sizes = _partials(direction, sums)
        if sizes == _partials(direction, sums, by_weight=True):
            merges = [small.merge_gradients(direction, sizes, "weighted", "means", "parameters")]
        else:
            merges = [
                small.merge_gradients(direction, sizes, "weighted", "means"),
                *parameters(sums),
            ]
        launches = [sums, *merges, last]
    walks = [launch.arguments[0] for launch in launches if "sums" in launch.variant.options]
    partial_sums = max((3 * each.field for each in walks), default=0)
    return Schedule(launches, last.arguments[0].partials + partial_sums)
