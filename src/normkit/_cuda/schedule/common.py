"""What the schedulers of both families work with."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from normkit._core.backend import STATS_FIELDS, Problem
from normkit._core.operands import BACKWARD, FORWARD, Role
from normkit._cuda.kernels.arguments import CHAIN, Backward, MaskSteps, Numbers, Specialization
from normkit._cuda.kernels.sets import Gaps, Sets
from normkit._cuda.kernels.teams import WARP, Divisor, Teams

WIDEST_ACCESS = 16  # bytes
LINE = 128  # bytes that one request to L2 can move


class Chip(NamedTuple):
    """A GPU's size, and the block sizes that suit it."""

    multiprocessors: int
    shared: int = 99 * 1024  # the most bytes that a block can have; no supported GPU has fewer
    small_block: int = 128  # for teams within a warp
    walk_block: int = 256
    big_block: int = 512  # the most threads that can have 128 registers each
    summing_block: int = 512  # several teams, which join their parameter gradients
    chain: int = CHAIN

    def teams(self, spacing: int, size: int) -> Teams:
        span = spacing * size
        return Teams.of(spacing, size, span if span > WARP else self.small_block)


# With this, shapes small enough to emulate reach every kernel and every level of merging.
SMALL_CHIP = Chip(2, small_block=64, walk_block=64, big_block=64, summing_block=64, chain=2)


class Launch(NamedTuple):
    variant: Specialization
    blocks: int
    threads: int
    shared: int  # bytes
    arguments: tuple[Any, ...]  # those after the buffers
    needs: tuple[str, ...] = ()  # skip the launch unless these buffers are present


class Schedule(NamedTuple):
    launches: list[Launch]
    scratch: int  # elements of the compute dtype


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up_to_power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def steps_each(units: int, steps: int, most: int, capacity: int) -> int:
    """Split each unit's steps into parts of at most `most`, so that the parts fill whole waves."""
    room = ceil_div(units * ceil_div(steps, most), capacity) * capacity
    while room % units > room // 8:
        room += capacity
    return ceil_div(steps, room // units)


def threads_of(teams: Teams) -> int:
    return teams.per_block * teams.size


class Direction:
    """One direction of one of a problem's sets, on its share of a chip."""

    def __init__(self, problem: Problem, chip: Chip, aligned: bool, buffers: Any) -> None:
        self.problem, self.buffers = problem, buffers
        self.layout = problem.layout._replace(batch=problem.layout.batch // problem.sets)
        self.chip = chip._replace(multiprocessors=ceil_div(chip.multiprocessors, problem.sets))
        run, gap = problem.gaps or (self.layout.statistic_size, 0)
        self.gaps = Gaps(Divisor.of(run // self.layout.statistic_size), gap)
        self.numbers = Numbers.of(problem)
        self.itemsize = problem.compute.itemsize
        dtypes = problem.dtype, *dict(problem.unlike).values()
        element = 8 if self.itemsize == 8 else max(dtype.itemsize for dtype in dtypes)
        self.most_lanes = math.gcd(WIDEST_ACCESS // element, gap) if aligned else 1
        batch, outer, group, depth, inner = problem.mask or (0,) * 5
        self.mask = MaskSteps(batch, outer, depth if self.layout.depth > 1 else group, inner)
        # These keep more in registers than the tile itself.
        self.crowded = problem.add or problem.skip or problem.mask is not None

    def lanes(self, contiguous: int) -> int:
        """The elements in a chunk. Two halves or float32s gain too little to be worth a variant."""
        lanes = math.gcd(contiguous, self.most_lanes)
        return lanes if lanes * self.itemsize >= WIDEST_ACCESS else 1

    def mask_lanes(self, lanes: int, varies: Any) -> int:
        return 0 if self.problem.mask is None else lanes if varies else 1

    def variant(
        self, build: Callable[..., Any], options: Any, arrays: Any, **constants: Any
    ) -> Specialization:
        """`arrays` names the dtypes that matter. An absent array takes x's, to share a variant."""
        problem = self.problem
        for name in arrays:
            dtype = getattr(problem, name)
            constants[name] = problem.dtype if dtype is None else dtype
        if "dtype" in arrays:  # it reads x
            constants["unlike"], options = (
                problem.unlike,
                [*options, *["gaps"] * bool(self.gaps.size)],
            )
        if "dtype" in arrays and "weight" in arrays:
            constants |= {"activation": problem.activation, "skip": problem.skip}
        options = [*options, *["sets"] * (problem.sets > 1)]
        return Specialization(
            build, self.buffers, problem.compute, options=frozenset(options), **constants
        )

    @property
    def tallying(self) -> list[str]:
        """The options of the one pass that writes y or dx."""
        return ["tallies"] * self.problem.tallies

    @property
    def parameters(self) -> tuple[str, ...]:
        """Those that a pass which finishes y, or starts from dy, has to read."""
        reads_bias = self.buffers is not Backward or self.problem.activation is not None
        return ("weight", "bias") if reads_bias else ("weight",)

    def on_every_set(self, one: Schedule) -> Schedule:
        layout, count, scratch = self.layout, self.problem.sets, ceil_div(one.scratch, 8) * 8
        by_role = {Role.DATA: layout.size, Role.PARAMETER: layout.channels}
        steps = {each.name: by_role.get(each.role, 0) for each in FORWARD + BACKWARD} | {
            "mask": layout.batch * self.mask.batch,
            "stats": STATS_FIELDS * layout.statistics,
            "moments": layout.statistics,
            "scratch": scratch,
            "first_row": layout.statistics,
            "first_element": layout.size,
        }
        fields = tuple(steps.get(name, 0) for name in self.buffers._fields)
        launches = []
        for each in one.launches:
            sets = Sets(Divisor.of(each.blocks), count * layout.statistics, fields)
            arguments = *each.arguments, sets
            launches.append(each._replace(blocks=count * each.blocks, arguments=arguments))
        return Schedule(launches, count * scratch)
