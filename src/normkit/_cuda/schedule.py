"""What to launch for a problem: which kernels, on what grids. Nothing here touches a device."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from normkit._arrays import Form
from normkit._backend import FLOAT64, STATS_FIELDS, Problem
from normkit._cuda.kernels import merge, rows, strided
from normkit._cuda.kernels.arguments import CHAIN, Backward, Copy, Forward, MaskSteps, Numbers, Running, Variant
from normkit._cuda.kernels.running import Update, running_statistics
from normkit._cuda.kernels.copy import Axis
from normkit._cuda.kernels.copy import copy as copy_kernel
from normkit._cuda.kernels.teams import WARP, Divisor, Teams, shared_bytes

WIDEST_ACCESS = 16  # bytes
_LINE = 128  # bytes that one request to L2 can move
_MERGE_CHUNKS = 4


@dataclass(frozen=True)
class Chip:
    """A GPU's size, and the block sizes that suit it."""

    multiprocessors: int
    small_block: int = 128  # for teams within a warp
    walk_block: int = 256
    big_block: int = 512  # the most that may use 128 registers a thread
    chain: int = CHAIN
    knobs: tuple = ()

    def knob(self, name: str, default: Any) -> Any:
        return dict(self.knobs).get(name, default)


# With this, shapes small enough to emulate reach every kernel and every level of merging.
SMALL_CHIP = Chip(2, small_block=64, walk_block=64, big_block=64, chain=2)


class Launch(NamedTuple):
    variant: Variant
    blocks: int
    threads: int
    shared: int  # bytes
    arguments: tuple[Any, ...]  # those after the buffers
    needs: tuple[str, ...] = ()  # skip the launch unless one of these buffers is present


class Schedule(NamedTuple):
    launches: list[Launch]
    scratch: int  # elements of the compute dtype


def forward(problem: Problem, chip: Chip, aligned: bool) -> Schedule:
    """`aligned` says that every buffer may be accessed 16 bytes at a time."""
    scheduler = _Scheduler(problem, chip, aligned, Forward)
    return scheduler.rows_forward() or scheduler.strided_forward()


def backward(problem: Problem, chip: Chip, aligned: bool) -> Schedule:
    scheduler = _Scheduler(problem, chip, aligned, Backward)
    return scheduler.rows_backward() or scheduler.strided_backward()


def copy(target: Form, source: Form, validates: bool, chip: Chip) -> Launch:
    """target[...] = source, which broadcasts."""
    steps = [step if size > 1 else 0 for size, step in zip(source.shape, source.strides, strict=True)]
    steps = [0] * (len(target.shape) - len(steps)) + steps
    axes = [
        Axis(Divisor.of(size), read // source.dtype.itemsize, written // target.dtype.itemsize)
        for size, read, written in zip(target.shape, steps, target.strides, strict=True)
        if size > 1
    ]
    axes.sort(key=lambda axis: abs(axis.target))
    axes += [Axis(Divisor.of(1), 0, 0)] * (-len(axes) % 4 if axes else 4)
    options = frozenset([f"{len(axes)}d", *["valid"] * validates])
    variant = Variant(copy_kernel, Copy, FLOAT64, dtype=source.dtype, result=target.dtype, options=options)
    threads = chip.walk_block
    blocks = _ceil(math.prod(target.shape), threads)
    return Launch(variant, blocks, threads, 0, (Teams.of(1, 1, threads), tuple(axes)))


def running(
    dtype: np.dtype, channels: int, momentum: float | None, unbiased: bool, *, chip: Chip
) -> Launch:
    largest = float(ml_dtypes.finfo(dtype).max)
    update = Update(channels, int(momentum is None), float(momentum or 0), int(unbiased), largest)
    teams = Teams.of(1, chip.big_block, chip.big_block)
    variant = Variant(running_statistics, Running, FLOAT64, given=dtype)
    return Launch(variant, 1, teams.size, shared_bytes(teams, 1, 8), (teams, update))


def _ceil(a: int, b: int) -> int:
    return -(-a // b)


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def _spacing(chunks: int, least: int, most: int) -> int:
    """How many teams to put side by side over this many chunks, with the fewest left idle."""
    choices = [n for n in (32, 16, 8, 4, 2) if least <= n <= most]
    return min(min(choices, key=lambda n: _ceil(chunks, n) * n), _power_of_two(chunks))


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


class _Scheduler:
    def __init__(self, problem: Problem, chip: Chip, aligned: bool, buffers: Any) -> None:
        self.problem, self.layout, self.chip, self.buffers = problem, problem.layout, chip, buffers
        self.numbers = Numbers.of(problem)
        self.itemsize = problem.compute.itemsize
        self.most_lanes = WIDEST_ACCESS // problem.dtype.itemsize if aligned else 1
        if self.itemsize == 8:
            self.most_lanes = min(self.most_lanes, 2)
        batch, outer, group, depth, inner = problem.mask or (0,) * 5
        self.mask = MaskSteps(batch, outer, depth if self.layout.depth > 1 else group, inner)

    def _lanes(self, contiguous: int) -> int:
        """The elements in a chunk. Two halves or float32s gain too little to be worth a variant."""
        lanes = math.gcd(contiguous, self.most_lanes)
        return lanes if lanes * self.itemsize >= WIDEST_ACCESS else 1

    def _variant(self, build: Callable[..., Any], *options: str, **constants: Any) -> Variant:
        problem = self.problem
        return Variant(build, self.buffers, problem.compute, options=frozenset(options), **constants)

    def _dtypes(self, *names: str) -> dict[str, Any]:
        """An absent array takes x's dtype, so that it needs no variant of its own."""
        found = {name: getattr(self.problem, name) for name in names}
        return {name: self.problem.dtype if dtype is None else dtype for name, dtype in found.items()}

    def _mask_lanes(self, lanes: int, varies: bool) -> int:
        return 0 if self.problem.mask is None else lanes if varies else 1

    # Rows

    def _rows(self, build: Any, most_threads: int, choose: Any, *dtypes: str) -> Any:
        """The variant, its geometry and its block size, if a statistic fits in a team's registers."""
        layout, chip = self.layout, self.chip
        across = layout.weight_on_outer
        if self.problem.given is not None or (layout.outer > 1 and not across):
            return None
        if across:
            lanes = min(self._lanes(layout.groups), chip.knob("across_lanes", 4))
            line = _LINE // (lanes * self.problem.dtype.itemsize)
            spacing = min(_power_of_two(layout.statistics // lanes), chip.knob("across_spacing", min(line, 8)))
            count, options, varies = layout.outer, ["across"], self.mask.channel
        elif layout.inner > 1:
            lanes, spacing, options = self._lanes(layout.inner), 1, ["per_chunk"]
            count, varies = layout.statistic_size // lanes, self.mask.inner
        else:
            lanes, spacing, options = self._lanes(layout.depth), 1, []
            count, varies = layout.depth // lanes, self.mask.channel

        def span(chunks: int) -> int:
            threads = spacing * _ceil(count, chunks)
            return _power_of_two(threads) if threads <= WARP else _ceil(threads, WARP) * WARP

        for group in choose(lanes, bool(options)):
            if fitting := [chunks for chunks in group if span(chunks) <= most_threads]:
                break
        else:
            return None
        chunks = min(fitting, key=lambda chunks: chunks * span(chunks))
        threads = span(chunks) if span(chunks) > WARP else chip.small_block
        geometry = rows.Rows(
            Teams.of(spacing, span(chunks) // spacing, threads),
            layout.statistics,
            layout.statistic_size,
            Divisor.of(layout.groups),
            layout.depth,
            Divisor.of(layout.inner),
            self.mask,
            self.problem.compute.type(1 / layout.statistic_size),
        )
        variant = self._variant(
            build,
            *options,
            chunks=chunks,
            lanes=lanes,
            mask_lanes=self._mask_lanes(lanes, bool(varies)),
            add=self.problem.add,
            **self._dtypes("dtype", *dtypes),
        )
        return variant, geometry, threads

    def _chunks(self, lanes: int, register_bytes: int) -> int:
        return min(register_bytes // (lanes * self.itemsize), 16 if lanes > 1 else 8)

    def rows_forward(self) -> Schedule | None:
        def choose(lanes: int, _: bool) -> list[list[int]]:
            if k := self.chip.knob("chunks", 0):
                return [[k]]
            return [[4, 3, 2], [self._chunks(lanes, 128)]] if lanes > 1 else [[8], [16]]

        found = self._rows(rows.rows_forward, 2 * self.chip.big_block, choose, "weight", "bias")
        if found is None:
            return None
        variant, geometry, threads = found
        together = variant.lanes if "across" in variant.options else 1
        variant = replace(variant, bounds=self.chip.knob("bounds", (1024, 1)))
        blocks = _ceil(self.layout.statistics // together, geometry.teams.per_block)
        shared = shared_bytes(geometry.teams, 2 * together, self.itemsize)
        return Schedule([Launch(variant, blocks, threads, shared, (geometry, self.numbers))], 0)

    def rows_backward(self) -> Schedule | None:
        def choose(lanes: int, few_sums: bool) -> list[list[int]]:
            if k := self.chip.knob("chunks", 0):
                return [[k]]
            most = self._chunks(lanes, 64)
            return [[most, 3] if most == 4 else [most]]

        layout, chip = self.layout, self.chip
        found = self._rows(rows.rows_backward, chip.knob("resident", chip.big_block), choose, "weight")
        if found is None:
            return None
        variant, geometry, threads = found
        variant = replace(variant, bounds=self.chip.knob("bounds", (512, 1)), options=variant.options | chip.knob("options", frozenset()))
        teams, lanes = geometry.teams, variant.lanes
        if "across" in variant.options:
            sets, together, weight_lanes, cells = 1, lanes, 1, teams.spacing
        elif "per_chunk" in variant.options:
            sets, together, weight_lanes, cells = layout.groups, 1, 1, layout.inner // lanes
        else:
            sets, together, weight_lanes, cells = layout.groups, 1, lanes, 1

        # One wave of blocks, unless their two levels of sums would grow too long.
        rounds = _ceil(layout.statistics // (together * sets), teams.per_block)
        wave = max(chip.multiprocessors * (chip.knob("resident", chip.big_block) // threads) // sets, 1)
        steps = _ceil(rounds, wave * _ceil(rounds, wave * chip.chain * CHAIN))
        splits = _ceil(rounds, steps)
        span = teams.span.value
        mates = Teams.of(span, threads // span, threads) if span <= WARP else Teams.of(1, 1, threads)
        sums = 2 * variant.chunks * weight_lanes
        everyone = Teams.of(1, threads, threads)
        reduced = (teams, 3 * together), (mates, sums), (everyone, 1)
        totals = max(shared_bytes(*each, self.itemsize) for each in reduced)
        field = splits * layout.channels * cells
        plan = rows.Rounds(Divisor.of(sets), splits, steps, mates, everyone, totals, field // (splits * sets), field)
        shared = totals + threads * (sums | 1) * self.itemsize
        main = Launch(variant, splits * sets, threads, shared, (geometry, plan, self.numbers))
        sizes = self._merge(1, splits, layout.channels, 1, cells, 0)._replace(sharing=Divisor.of(plan.cells))
        return Schedule([main, self._merge_gradients(sizes, "parameters")], 2 * field + main.blocks)

    # Strided

    def _views(self) -> tuple[_View, _View | None]:
        """x by statistic, and again by weight if the weight varies within a statistic's channels."""
        batch, outer, groups, depth, inner, weight_on_outer = self.layout
        mask = self.mask
        if weight_on_outer:
            by_weight = MaskSteps(0, mask.batch, mask.outer, mask.channel)
            return (
                _View(batch, outer, groups, 1, 1, mask, runs=False),
                _View(1, batch, outer, groups, 1, by_weight, runs=True),
            )
        if outer == groups == inner == 1 and self.problem.given is None:
            return (
                _View(batch, 1, 1, depth, 1, MaskSteps(mask.batch, 0, 0, mask.channel), runs=True),
                _View(1, batch, depth, 1, 1, MaskSteps(0, mask.batch, mask.channel, 0), runs=False),
            )
        # Short or ragged runs are better read as columns, if there are rows enough to walk down.
        short = inner * self.problem.dtype.itemsize < _LINE
        ragged = self._lanes(inner) < self._lanes(groups * depth * inner)
        runs = inner > 1 and not ((short and outer >= 8) or (ragged and outer >= 64))
        return _View(batch, outer, groups * depth, inner, depth, mask, runs, foldable=True), None

    def _walk(self, view: _View, chunks: int, resident: int, table: int) -> tuple[strided.Walk, int]:
        """A walk that fills whole waves of blocks, and its lanes."""
        chip, folds = self.chip, 1
        if view.runs:
            lanes, width, spacing = self._lanes(view.inner), view.channels, 1
            slots, length, count = width, view.outer * view.inner, view.outer * view.inner // lanes
        else:
            width = view.channels * view.inner
            while view.foldable and view.outer % (2 * folds) == 0 and folds < 64:
                if width * folds % (8 * self.most_lanes) == 0 or width * folds >= 64 * self.most_lanes:
                    break
                folds *= 2
            width *= folds
            lanes = self._lanes(width)
            spacing = _spacing(width // lanes, 8, chip.knob("spacing", WARP))
            slots = _ceil(width // lanes, spacing) * spacing
            length = count = view.outer // folds
        walks, capacity = view.batch * slots, chip.multiprocessors * resident * chip.walk_block
        # A team grows as far as its share of the chip allows, and no further than it has tiles.
        wanted = max(_ceil(capacity, walks), _ceil(count, chunks * chip.chain))
        size = min(_power_of_two(min(wanted, _ceil(count, chunks))), chip.walk_block // spacing)
        threads = spacing * size if spacing * size > WARP else chip.small_block
        teams = Teams.of(spacing, size, threads)
        tiles = _ceil(count, chunks * size)
        waves = _ceil(walks * size * _ceil(tiles, chip.knob("chain", chip.chain)), capacity)
        steps = _ceil(tiles, waves * capacity // (walks * size))
        splits = _ceil(tiles, steps)
        row = view.channels * view.inner
        walk = strided.Walk(
            teams,
            _ceil(walks * splits, teams.per_block),
            view.batch,
            Divisor.of(splits),
            Divisor.of(slots),
            width,
            length,
            steps,
            view.outer * row,
            folds * row,
            Divisor.of(view.inner),
            Divisor.of(view.channels),
            Divisor.of(view.depth),
            view.channels // view.depth,
            folds,
            view.mask,
            self.layout.statistics,
            _ceil(table * self.layout.statistics, 8) * 8,
            view.batch * splits * width,
        )
        return walk, lanes

    def _pass(self, build: Any, view: _View, *options: str, **constants: Any) -> Launch:
        name = build.__name__ + "".join(o for o in options if o in ("sums", "dx"))
        heavy = build is strided.strided_backward
        name = {"strided_moments": "moments", "strided_apply": "apply"}.get(name, name[16:])
        resident = self.chip.knob(name + "_resident", 2 if heavy or not view.runs else 4)
        chunks = self.chip.knob(name + "_chunks", 4)
        table = STATS_FIELDS if self.buffers is Forward else 3
        walk, lanes = self._walk(view, chunks, resident, table)
        if lanes == 1:
            chunks = 8
            walk, lanes = self._walk(view, chunks, resident, table)
        if view.runs:
            varies = view.mask.inner
        else:
            varies = view.mask.channel or view.mask.inner or (walk.folds > 1 and view.mask.outer)
        variant = self._variant(
            build,
            *options,
            *["runs"] * view.runs,
            chunks=chunks,
            lanes=lanes,
            mask_lanes=self._mask_lanes(lanes, bool(varies)),
            bounds=(256, resident),
            **constants,
        )
        shared = shared_bytes(walk.teams, 2 if view.runs else 2 * lanes, self.itemsize)
        threads = walk.teams.per_block * walk.teams.size
        return Launch(variant, walk.blocks, threads, shared, (walk, self.numbers))

    def _merge(
        self, batch: int, splits: int, groups: int, depth: int, cells: int, partials: int
    ) -> merge.Merge:
        items, run = batch * groups, depth * cells
        terms = _ceil(splits * run, _MERGE_CHUNKS)
        # Neighbouring items share sectors when runs are short.
        spacing = min(_power_of_two(_ceil(8, run)), _power_of_two(_ceil(items, self.chip.multiprocessors)) * 2, _power_of_two(items))
        share = _ceil(self.chip.multiprocessors * self.chip.big_block, items)
        size = min(_power_of_two(min(terms, max(share, 4))), self.chip.big_block // spacing)
        threads = spacing * size if spacing * size > WARP else self.chip.small_block
        return merge.Merge(
            Teams.of(spacing, size, threads),
            items,
            Divisor.of(groups),
            splits,
            Divisor.of(run),
            Divisor.of(cells),
            depth,
            _ceil(terms, size),
            partials,
            items * splits * run,
            Divisor.of(1),
        )

    def _merge_after(self, launch: Launch, by_weight: bool = False) -> merge.Merge:
        walk = launch.arguments[0]
        splits, channels = walk.splits.value * walk.folds, walk.channels.value
        cells = walk.width // (walk.folds * channels)
        if by_weight:
            return self._merge(1, walk.batch * splits, channels, 1, cells, walk.partials)
        return self._merge(walk.batch, splits, walk.groups, walk.depth.value, cells, walk.partials)

    def _small(self, variant: Variant, sizes: merge.Merge, *needs: str) -> Launch:
        teams = sizes.teams
        blocks, threads = _ceil(sizes.items, teams.per_block), teams.per_block * teams.size
        return Launch(variant, blocks, threads, shared_bytes(teams, 2, 8), (sizes, self.numbers), needs)

    def _merge_gradients(self, sizes: merge.Merge, *options: str) -> Launch:
        dtypes = self._dtypes("weight", "bias") if {"weighted", "parameters"} & {*options} else {}
        variant = self._variant(merge.merge_gradients, *options, chunks=_MERGE_CHUNKS, **dtypes)
        return self._small(variant, sizes, *(() if "means" in options else ("dweight", "dbias")))

    def _per_statistic(self, variant: Variant, *needs: str) -> Launch:
        return self._small(variant, self._merge(1, 1, self.layout.statistics, 1, 1, 0), *needs)

    def strided_forward(self) -> Schedule:
        view, by_weight = self._views()
        add, moving = self.problem.add, ["moving_weight"] * (by_weight is not None)
        dtypes = self._dtypes("dtype", "weight", "bias")
        last = self._pass(strided.strided_apply, view, *moving, add=add, **dtypes)
        last = last._replace(needs=("y",))
        if self.problem.given is not None:
            table = self._per_statistic(self._variant(merge.given_statistics, **self._dtypes("given")))
            return Schedule([table, last], last.arguments[0].partials)
        first = self._pass(strided.strided_moments, view, add=add, **self._dtypes("dtype"))
        sizes = self._merge_after(first)
        middle = self._small(self._variant(merge.merge_moments, chunks=_MERGE_CHUNKS), sizes)
        return Schedule([first, middle, last], sizes.partials + 5 * sizes.field)

    def strided_backward(self) -> Schedule:
        view, by_weight = self._views()
        build, dtypes = strided.strided_backward, self._dtypes("dtype", "weight")
        if self.problem.given is not None:
            table = self._variant(merge.given_means, **self._dtypes("weight"))
            both = self._pass(build, view, "sums", "dx", **dtypes)
            launches = [self._per_statistic(table, "means"), both]
            launches += [self._merge_gradients(self._merge_after(both, True), "parameters")]
        elif by_weight is not None:
            sums = self._pass(build, view, "sums", "moving_weight", **dtypes)
            options = "sums", "dx", "moving_statistic"
            both = self._pass(build, by_weight, *options, add=self.problem.add, **dtypes)
            launches = [sums, self._merge_gradients(self._merge_after(sums), "means"), both]
            launches += [self._merge_gradients(self._merge_after(both, True), "parameters")]
        else:
            sums = self._pass(build, view, "sums", **self._dtypes("dtype"))
            means, parameters = self._merge_after(sums), self._merge_after(sums, True)
            wanted = ["weighted", "means"]
            if means == parameters:
                merges = [self._merge_gradients(means, *wanted, "parameters")]
            else:
                merges = [self._merge_gradients(means, *wanted)]
                merges += [self._merge_gradients(parameters, "parameters")]
            launches = [sums, *merges, self._pass(build, view, "dx", **dtypes)]
        walks = [launch.arguments[0] for launch in launches if "sums" in launch.variant.options]
        return Schedule(launches, max(walk.partials + 3 * walk.field for walk in walks))
