"""What a kernel is compiled for, and the arguments that all kernels share."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from normkit._core.backend import FLOAT32, Problem
from normkit._core.operands import BACKWARD, FORWARD, MARKED, RUNNING, Role, named_tuple, names
from normkit._cuda.language import Tile, constant
from normkit._math import dropout

# Plain sums in the compute dtype stop at this many terms, which keeps them inside the bounds.
CHAIN = 16
WORD = np.dtype(np.uint32)  # of a tally


# Dropout's seed is `seed`, plus what `seed_at` points to: a CUDA graph replays its arguments.
# `first_row` and `first_element` are those of the block's set.
_OWN = "scratch", "tally", "seed_at", "first_row", "first_element", "seed", "momentum"
# The rest are pointers.
SCALARS = dict.fromkeys(("first_row", "first_element", "seed"), "uint64") | {"momentum": "float64"}
Forward = named_tuple("Forward", FORWARD + RUNNING, *_OWN)
Backward = named_tuple("Backward", BACKWARD, *_OWN)
Marks = named_tuple("Marks", MARKED, "tally", "seed")
# These two take the arrays that they spoil as bytes.
Changed = named_tuple(
    "Changed", (), "marks", "tally", "first", "second", "third", "fourth", "fifth", "seed"
)
Exposed = named_tuple("Exposed", (), "numeric", "first", "second", "third", "seed")
for _kind in (Forward, Backward, Marks, Changed, Exposed):
    _kind.__module__ = __name__  # where pickle looks


class Copy(NamedTuple):
    x: Any
    y: Any
    seed: Any


class Running(NamedTuple):
    moments: Any
    running_mean: Any
    running_var: Any
    batches: Any
    missed: Any
    momentum: Any


STREAMED = frozenset(names(FORWARD + BACKWARD, Role.DATA))


@dataclass(frozen=True)
class Specialization:
    """A kernel and its compile-time constants. Whatever it ignores keeps its default."""

    build: Callable[[Specialization], Any]
    buffers: Any  # one of the tuples above
    compute: np.dtype
    chunks: int = 1
    lanes: int = 1
    dtype: np.dtype = FLOAT32
    weight: np.dtype = FLOAT32
    bias: np.dtype = FLOAT32
    given: np.dtype = FLOAT32
    unlike: tuple[tuple[str, np.dtype], ...] = ()
    running: np.dtype = FLOAT32
    mask_lanes: int = 0  # 0 without a mask, 1 if it is constant over a chunk, else `lanes`
    add: bool = False
    activation: str | None = None
    skip: bool = False
    options: frozenset[str] = frozenset()
    bounds: tuple[int, int] = (512, 1)  # most threads, and blocks of that size on a multiprocessor

    def pointer_dtype(self, name: str) -> np.dtype:
        if name in ("marks", "tally"):
            return WORD
        if self.buffers in (Changed, Exposed):
            return self.dtype if name == "numeric" else np.dtype(np.uint8)
        own = {"scratch": self.compute, "seed_at": np.dtype(np.uint64)}
        operands = BACKWARD if self.buffers is Backward else FORWARD + RUNNING
        return own.get(name) or next(each for each in operands if each.name == name).dtype(self)

    def full(self, value: float, lanes: int = 1, chunks: int = 1) -> Tile:
        return constant(np.full((chunks, lanes), value), self.compute)

    def chunk_numbers(self) -> Tile:
        return constant(np.arange(self.chunks)[:, None], np.int32)


def lane_numbers(lanes: int) -> Tile:
    return constant(np.arange(max(lanes, 1)), np.int32)


class Numbers(NamedTuple):
    """A problem's scalars. The powers of two are shown for float32, and grow for float64."""

    center: int
    threshold: int  # of dropout
    exact_eps: float
    root_eps: float
    eps: Any
    gain: Any
    slope: Any
    tiny: Any  # 2^-100: a mean square below this has lost bits to underflow
    up: Any  # 2^100: the scale that mends it
    down: Any  # 2^-76: the scale at which no row's squares overflow
    least_peak: Any  # 2^-32 and
    most_peak: Any  # 2^48: values that peak between these need no scale
    wide: Any  # 2^96: a spread beyond this, or its reciprocal, keeps a scale in `stats`
    steep: Any  # 2^80: gradients beyond this, or its reciprocal, are scaled before they are summed
    largest: Any

    @classmethod
    def of(cls, problem: Problem) -> Numbers:
        limits = np.finfo(problem.compute)
        top = limits.maxexp
        powers = 28 - top, top - 28, -top // 2 - 12, -top // 4, 3 * top // 8, top - 32, top - 48
        reals = (
            problem.eps,
            dropout.gain(problem.dropout),
            problem.negative_slope,
            *(2.0**p for p in powers),
            limits.max,
        )
        with np.errstate(over="ignore"):
            return cls(
                int(problem.center),
                dropout.threshold(problem.dropout),
                float(problem.eps),
                float(problem.eps) ** 0.5,
                *map(problem.compute.type, reals),
            )


class MaskSteps(NamedTuple):
    batch: int
    outer: int
    channel: int
    inner: int
