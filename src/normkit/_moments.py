"""The count, mean and variance of some data."""

from __future__ import annotations

from dataclasses import dataclass, field

from normkit._backend import Array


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
    mean_rest: Array = field(default=0.0, repr=False)  # what rounding left of the mean
