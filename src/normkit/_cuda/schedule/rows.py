"""Schedules for statistics that fit in a team's registers. Each is None for those that do not."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from normkit._cuda.kernels import row_gradients, rows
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
_DECLARED_SHARED = 64  # room for any that the linker adds to a kernel
_FULL_SIZE = 512  # `Chip.big_block` on real hardware


class Tiling(NamedTuple):
    chunks: tuple[int, ...]  # the choices, best first
    threads: int  # on a multiprocessor: 1024 leave each 64 registers, 768 leave 80, and 512 128
    most: int | None = None  # in a block, if not as many
    options: tuple[str, ...] = ()


def _forward_tilings(direction: Direction, lanes: int, options: list[str]) -> list[Tiling]:
    """The first that fits is taken. Later ones may spill a little, which beats a second read.

    Where it can, a multiprocessor gets two blocks, so that one loads while the other sums.
    """
    if lanes == 1:
        return [Tiling((8,), 768), Tiling((16,), 1024)]
    plain = not direction.crowded and "across" not in options
    wide = Tiling((8,), 768 if direction.problem.tallies else 1024, options=("wide",))
    if lanes * direction.itemsize > 16:
        if plain:  # takes 72 registers, which leave room for two blocks of 448 threads
            return [Tiling((4, 3, 2), 768, most=448), wide._replace(most=512)]
        return [Tiling((4, 3, 2), 512), Tiling((4,), 1024)]
    if plain and direction.itemsize == 4:
        return [Tiling((4, 3, 2), 1024, most=512), wide, wide._replace(threads=1024)]
    usual = Tiling((4, 3, 2), 512 if "across" in options else 768)
    return [usual, Tiling((8,), 512), Tiling((8,), 1024)]


def _backward_tilings(direction: Direction, lanes: int, options: list[str]) -> list[Tiling]:
    halves = lanes * direction.itemsize > 16
    usual = Tiling((8,) if lanes == 1 else (2,) if halves else (4, 3), 512)
    if "across" in options or (direction.problem.activation and "per_chunk" not in options):
        return [usual]
    # With a weight for each chunk, the sums are few enough to stay in registers.
    more = () if "per_chunk" in options else ("wide",)
    longer = (16,) if lanes == 1 else (4, 8) if halves else (8,)
    return [usual, *(Tiling((chunks,), 512, None, more) for chunks in longer)]


def _looks_ahead(direction: Direction, variant: Specialization) -> bool:
    """Whether the next row fits in registers too. If not, it is only brought into L2."""
    activated = variant.activation is not None and "per_chunk" not in variant.options
    if direction.crowded or activated or "across" in variant.options:
        return False
    return variant.chunks * variant.lanes * direction.problem.dtype.itemsize <= 32


def _fit(
    direction: Direction, build: Any, tilings: Callable[..., list[Tiling]]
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

    for tiling in tilings(direction, lanes, options):
        most = (tiling.most or tiling.threads) * direction.chip.big_block // _FULL_SIZE
        if fitting := [chunks for chunks in tiling.chunks if span(chunks) <= most]:
            break
    else:
        return None
    chunks = min(fitting, key=lambda chunks: chunks * span(chunks))
    variant = direction.variant(
        build,
        [*options, *tiling.options, *direction.tallying],
        ("dtype", *direction.parameters),
        chunks=chunks,
        lanes=lanes,
        mask_lanes=direction.mask_lanes(lanes, mask_varies),
        add=direction.problem.add,
        bounds=(tiling.threads, 1),
    )
    return variant, rows.Rows(
        teams=direction.chip.teams(spacing, span(chunks) // spacing),
        statistics=layout.statistics,
        width=layout.statistic_size,
        groups=Divisor.of(layout.groups),
        depth=layout.depth,
        inner=Divisor.of(layout.inner),
        mask=direction.mask,
        gaps=direction.gaps,
        per_element=direction.problem.compute.type(1 / layout.statistic_size),
    )


def forward(direction: Direction) -> Schedule | None:
    if not (found := _fit(direction, rows.rows_forward, _forward_tilings)):
        return None
    variant, geometry = found
    teams, (together, _) = geometry.teams, rows.lanes_of(variant)
    grid = ceil_div(direction.layout.statistics // together, teams.per_block), threads_of(teams)
    shared = shared_bytes(teams, 2 * together, direction.itemsize)
    return Schedule([Launch(variant, *grid, shared, (geometry, direction.numbers))], 0)


def _several_teams(teams: Teams, needed: int, most_threads: int) -> Teams:
    """Each block writes partial sums for all of its weights, so blocks are as large as can be."""
    span = teams.span.value
    threads = min(max(most_threads // span, 1), needed) * span
    return Teams.of(teams.spacing, teams.size, ceil_div(threads, WARP) * WARP)


def backward(direction: Direction, sums: list[str]) -> Schedule | None:
    if not (found := _fit(direction, row_gradients.rows_backward, _backward_tilings)):
        return None
    variant, geometry = found
    options = [*sums, *["ahead"] * _looks_ahead(direction, variant)]
    variant = replace(variant, options=variant.options.union(options))
    layout, chip, itemsize = direction.layout, direction.chip, direction.itemsize
    together, weight_lanes = rows.lanes_of(variant)
    if layout.weight_on_outer:
        groups, cells = 1, geometry.teams.spacing
    else:
        groups, cells = layout.groups, ceil_div(layout.inner, variant.lanes)
    teams, in_group = geometry.teams, layout.statistics // (together * groups)
    if sums:
        teams = _several_teams(teams, ceil_div(in_group, teams.spacing), chip.summing_block)
    threads, span = threads_of(teams), teams.span.value

    # As few blocks as fill the chip, unless their sums would grow too long. One level of twice the
    # length rounds as often as two levels do.
    resident = max(variant.bounds[0] * chip.big_block // _FULL_SIZE // threads, 1)
    batches, longest = (
        ceil_div(in_group, teams.per_block),
        2 if "wide" in variant.options else CHAIN,
    )
    steps = steps_each(groups, batches, chip.chain * longest, chip.multiprocessors * resident)
    splits = ceil_div(batches, steps)

    everyone, apart = Teams.of(1, threads, threads), max(span, WARP)
    rounds = row_gradients.Rounds(
        groups=Divisor.of(groups),
        splits=splits,
        steps=steps,
        everyone=everyone,
        mates=(WARP - 1) & -span if span < WARP else 0,
        apart=apart,
        reach=round_up_to_power_of_two(threads // apart) // 2 * apart,
        totals=max(
            shared_bytes(teams, 3 * together, itemsize), shared_bytes(everyone, 1, itemsize)
        ),
        cells=layout.channels * cells // groups,
        field=splits * layout.channels * cells,
    )
    shared = rounds.totals + threads * len(sums) * variant.chunks * weight_lanes * itemsize
    if shared > chip.shared - _DECLARED_SHARED:
        return None
    arguments = geometry._replace(teams=teams), rounds, direction.numbers
    main = Launch(variant, splits * groups, threads, shared, arguments)
    if not sums:
        return Schedule([main], 0)
    sizes = small.merge_sizes(chip, 1, splits, layout.channels, 1, cells, 0)
    last = small.merge_gradients(direction, sizes, "parameters", "twins")
    return Schedule([main, last], 4 * rounds.field)
