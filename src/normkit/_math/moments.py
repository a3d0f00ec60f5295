"""The count, mean and variance of some data."""

from collections.abc import Callable
from dataclasses import dataclass, field
from operator import attrgetter

import numpy as np

from normkit._core.backend import Array
from normkit._math.namespace import NUMPY, Namespace, common

FIELDS = "count", "mean", "mean_rest", "var"  # the rows of the one array that kernels write
fields_of = attrgetter(*FIELDS)


@dataclass(frozen=True, eq=False)
class Moments:
    """Statistics of x over some axes, shaped as the axes that remain.

    Attributes:
        count: How many valid elements there were, as int64.
        mean: Their mean, as float64; 0 where there were none.
        var: Their biased variance, as float64; 0 where there were none.
    """

    count: Array
    mean: Array
    var: Array
    # What rounding left of each. With these, any number of merges is as accurate as one pass.
    mean_rest: Array = field(default=0.0, repr=False)
    var_rest: Array = field(default=0.0, repr=False)

    def merge(self, other: "Moments") -> "Moments":
        """The moments of both sets of data together, as accurate as from one pass over them.

        Use it for data that comes in chunks or is spread over workers. Either side may be empty.
        The arrays stay in their library and on their device.
        """
        space, ours = unpack("self", self)
        their_space, theirs = unpack("other", other)
        if their_space.lazy and space is NUMPY:
            space = their_space
        elif their_space is not space and not (space.lazy and their_space is NUMPY):
            raise TypeError(
                f"other holds {their_space.name} arrays: expected {space.name} arrays, as self does"
            )
        if ours.mean.shape != theirs.mean.shape:
            shape, expected = tuple(theirs.mean.shape), tuple(ours.mean.shape)
            raise ValueError(f"other has shape {shape}: expected {expected}, the shape of self")
        theirs = Moments(*(space.sharded_like(each, ours.mean) for each in vars(theirs).values()))
        if space.lazy:
            fields = *vars(ours).values(), *vars(theirs).values()
            return Moments(*space.elementwise(_merged_chunks, len(fields) // 2, *fields))
        with np.errstate(all="ignore"):
            return _merged(space, ours, theirs)


def merge_all(parts: Moments) -> Moments:
    """Of moments that are stacked along their first axis. The order of the merges is fixed."""
    xp = unpack("parts", parts)[0].xp

    def each(change: Callable[[Array], Array]) -> Moments:
        return Moments(*(f if isinstance(f, float) else change(f) for f in vars(parts).values()))

    while (length := len(parts.mean)) > 1:
        if length % 2:  # empty moments change nothing
            parts = each(lambda rows: xp.concatenate([rows, xp.zeros_like(rows[:1])]))
        parts = each(lambda rows: rows[::2]).merge(each(lambda rows: rows[1::2]))
    return each(lambda rows: rows[0])


def unpack(name: str, moments: Moments) -> tuple[Namespace, Moments]:
    """The library of some moments, and these as its arrays, with the mean and variance widened."""
    if not isinstance(moments, Moments):
        raise TypeError(
            f"{name} is a {type(moments).__name__}: expected Moments, from moments() or "
            "saved.moments"
        )
    space, (count, mean, var) = common(count=moments.count, mean=moments.mean, var=moments.var)
    if var.shape != mean.shape or count.shape not in ((), mean.shape):
        shapes = ", ".join(str(tuple(array.shape)) for array in (count, mean, var))
        raise ValueError(f"{name} has count, mean and var of shapes {shapes}: expected one shape")
    rests = moments.mean_rest, moments.var_rest
    return space, Moments(count, space.wide(mean), space.wide(var), *rests)


def _merged(space: Namespace, first: Moments, second: Moments) -> Moments:
    """Chan's update. It starts from the side with more data, so that no term cancels."""
    count, swap = first.count + second.count, first.count < second.count
    mean, var, mean_rest, var_rest = (
        space.xp.where(swap, getattr(second, name), getattr(first, name))
        for name in ("mean", "var", "mean_rest", "var_rest")
    )
    toward = 1 - 2 * space.wide(swap)
    mean_gap = toward * ((second.mean - first.mean) + (second.mean_rest - first.mean_rest))
    var_gap = toward * ((second.var - first.var) + (second.var_rest - first.var_rest))
    share = space.wide(space.xp.minimum(first.count, second.count)) / (count + (count == 0))

    shift = share * mean_gap
    mean, mean_rest = _two_sum(mean, mean_rest + shift)
    var, var_rest = _two_sum(var, var_rest + share * var_gap + shift * (mean_gap - shift))
    return Moments(count, mean, var, mean_rest, var_rest)


def _merged_chunks(*fields: Array) -> tuple[Array, ...]:
    half = len(fields) // 2
    return tuple(vars(_merged(NUMPY, Moments(*fields[:half]), Moments(*fields[half:]))).values())


def _two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """a + b as rounded, and exactly what the rounding lost."""
    total = a + b
    from_b = total - a
    return total, (a - (total - from_b)) + (b - from_b)
