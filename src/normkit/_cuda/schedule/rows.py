"""Schedules for statistics that fit in a team's registers. Each is None for those that do not."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from normkit._cuda.kernels import rows
from normkit._cuda.kernels.arguments import CHAIN, Specialization
from normkit._cuda.kernels.teams import WARP, Divisor, Teams, shared_bytes
from normkit._cuda.schedule import small
from normkit._cuda.schedule.common import (
    Direction,
    Launch,
    Schedule,
    ceil_div,
    round_up_to_power_of_two,
    steps_each,
    threads_of,
)

_ACROSS_LANES, _ACROSS_SPACING = 4, 8
_FULL_SIZE = 512  # `Chip.big_block` on real hardware


class Tiling(NamedTuple):
    chunks: tuple[int, ...]  # the choices, best first
    threads: int  # on a multiprocessor: 1024 leave each 64 registers, 768 leave 80, and 512 128


def _forward_tilings(direction: Direction, lanes: int, options: list[str]) -> list[Tiling]:
    """The first that fits is taken. Later ones spill a little, which still beats a second read."""
    if lanes == 1:
        return [Tiling((8,), 768), Tiling((16,), 1024)]
    roomy = 512 if direction.crowded or "across" in options else 768
    if lanes * direction.itemsize > 16:
        return [Tiling((4, 3, 2), roomy), Tiling((4,), 1024)]
    plain = not direction.crowded and direction.itemsize == 4 and "across" not in options
    return [Tiling((4, 3, 2), 1024 if plain else 768), Tiling((8,), 512), Tiling((8,), 1024)]


def _backward_tilings(direction: Direction, lanes: int, options: list[str]) -> list[Tiling]:
    if lanes == 1:
        return [Tiling((8,), 512)]
    if lanes * direction.itemsize > 16:
        return [Tiling((2,), 512), *[Tiling((4,), 512)] * ("per_chunk" in options)]
    return [Tiling((4, 3), 512), *[Tiling((8,), 512)] * ("per_chunk" in options)]


def _looks_ahead(direction: Direction, variant: Specialization) -> bool:
    """Whether the next row fits in registers too. If not, it is only brought into L2."""
    return (
        not direction.crowded
        and variant.chunks * variant.lanes * direction.problem.dtype.itemsize <= 32
    )


def _fit(
    direction: Direction, build: Any, tilings: Callable[..., list[Tiling]], *arrays: str
) -> tuple[Specialization, rows.Rows] | None:
    layout = direction.layout
    if direction.problem.given is not None or (layout.outer > 1 and not layout.weight_on_outer):
        return None
    if layout.weight_on_outer:
        lanes = min(direction.lanes(layout.groups), _ACROSS_LANES)
        spacing = min(round_up_to_power_of_two(layout.statistics // lanes), _ACROSS_SPACING)
        count, options, mask_varies = layout.outer, ["across"], direction.mask.channel
    elif layout.inner > 1:
        lanes, spacing, options = direction.lanes(layout.inner), 1, ["per_chunk"]
        count, mask_varies = layout.statistic_size // lanes, direction.mask.inner
    else:
        lanes, spacing, options = direction.lanes(layout.depth), 1, []
        count, mask_varies = layout.depth // lanes, direction.mask.channel

    def span(chunks: int) -> int:
        threads = spacing * ceil_div(count, chunks)
        return (
            round_up_to_power_of_two(threads) if threads <= WARP else ceil_div(threads, WARP) * WARP
        )

    for choices, threads in tilings(direction, lanes, options):
        most = threads * direction.chip.big_block // _FULL_SIZE
        if fitting := [chunks for chunks in choices if span(chunks) <= most]:
            break
    else:
        return None
    chunks = min(fitting, key=lambda chunks: chunks * span(chunks))
    variant = direction.variant(
        build,
        options,
        ("dtype", *arrays),
        chunks=chunks,
        lanes=lanes,
        mask_lanes=direction.mask_lanes(lanes, mask_varies),
        add=direction.problem.add,
        bounds=(threads, 1),
    )
    return variant, rows.Rows(
        teams=direction.chip.teams(spacing, span(chunks) // spacing),
        statistics=layout.statistics,
        width=layout.statistic_size,
        groups=Divisor.of(layout.groups),
        depth=layout.depth,
        inner=Divisor.of(layout.inner),
        mask=direction.mask,
        per_element=direction.problem.compute.type(1 / layout.statistic_size),
    )


def forward(direction: Direction) -> Schedule | None:
    if not (found := _fit(direction, rows.rows_forward, _forward_tilings, "weight", "bias")):
        return None
    variant, geometry = found
    teams, (together, _) = geometry.teams, rows.lanes_of(variant)
    grid = ceil_div(direction.layout.statistics // together, teams.per_block), threads_of(teams)
    shared = shared_bytes(teams, 2 * together, direction.itemsize)
    return Schedule([Launch(variant, *grid, shared, (geometry, direction.numbers))], 0)


def backward(direction: Direction) -> Schedule | None:
    if not (found := _fit(direction, rows.rows_backward, _backward_tilings, "weight")):
        return None
    variant, geometry = found
    if _looks_ahead(direction, variant):
        variant = replace(variant, options=variant.options | {"ahead"})
    layout, chip, teams = direction.layout, direction.chip, geometry.teams
    threads, span, (together, weight_lanes) = (
        threads_of(teams),
        teams.span.value,
        rows.lanes_of(variant),
    )
    if layout.weight_on_outer:
        sets, cells = 1, teams.spacing
    else:
        sets, cells = layout.groups, ceil_div(layout.inner, variant.lanes)

    # As few blocks as fill the chip, unless their two levels of sums would grow too long.
    resident = max(variant.bounds[0] * chip.big_block // _FULL_SIZE // threads, 1)
    batches = ceil_div(layout.statistics // (together * sets), teams.per_block)
    steps = steps_each(sets, batches, chip.chain * CHAIN, chip.multiprocessors * resident)
    splits = ceil_div(batches, steps)

    mates = Teams.of(span, threads // span, threads) if span <= WARP else Teams.of(1, 1, threads)
    everyone, sums = Teams.of(1, threads, threads), 2 * variant.chunks * weight_lanes
    reduced = (teams, 3 * together), (mates, sums), (everyone, 1)
    rounds = rows.Rounds(
        sets=Divisor.of(sets),
        splits=splits,
        steps=steps,
        mates=mates,
        everyone=everyone,
        totals=max(shared_bytes(*each, direction.itemsize) for each in reduced),
        cells=layout.channels * cells // sets,
        field=splits * layout.channels * cells,
    )
    shared = rounds.totals + threads * (sums | 1) * direction.itemsize
    main = Launch(variant, splits * sets, threads, shared, (geometry, rounds, direction.numbers))
    sizes = small.merge_sizes(chip, 1, splits, layout.channels, 1, cells, 0)
    last = small.merge_gradients(
        direction, sizes._replace(sharing=Divisor.of(rounds.cells)), "parameters"
    )
    return Schedule([main, last], 2 * rounds.field + main.blocks)
