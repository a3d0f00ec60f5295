"""What a back end is asked to do. The CPU and CUDA back ends both implement `Kernels`.

Every norm is one operation on a dense array. With h = (x - mean) * rstd and g = dy * weight:

    y  = h * weight + bias
    dx = rstd * (g - center * mean(g) - h * mean(g * h))

A back end never validates, allocates results or sees an axis number or an empty array.
"""

from __future__ import annotations

from dataclasses import dataclass
from importlib import import_module
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

Array: TypeAlias = Any

FLOAT64 = np.dtype(np.float64)
FLOAT32 = np.dtype(np.float32)
FLOAT16 = np.dtype(np.float16)
FLOAT_NAMES = ("float64", "float32", "float16", "bfloat16")


def float_dtype(name: str) -> np.dtype:
    """ml_dtypes is imported only for bfloat16, as that takes as long as all of normkit's start."""
    return np.dtype(import_module("ml_dtypes").bfloat16 if name == "bfloat16" else name)


# Values of the compute dtype that forward may keep for each statistic. Their meaning and order
# are the back end's own, but must not depend on `Problem.dtype`: a backward pass may see the same
# x in a wider dtype.
STATS_FIELDS = 5
# The rows of `moments`: count, mean, what rounding left of the mean, biased variance.
MOMENT_FIELDS = 4


class Layout(NamedTuple):
    """x as a C-contiguous array of shape (batch, outer, groups, depth, inner).

    Statistic `b * groups + g` covers x[b, :, g, :, :], and weight `g * depth + d` applies to
    x[:, :, g, d, :]. With `weight_on_outer`, depth and inner are 1, and weight `m` applies to
    x[:, m].

        layer, RMS over trailing axes      (rows, 1, 1, width, 1)
        layer, RMS over a middle axis      (N, C, HW, 1, 1), weight_on_outer
        batch, NCHW and channels-last      (1, N, C, 1, HW)     (1, NHW, C, 1, 1)
        group, NCHW and channels-last      (N, 1, G, C/G, HW)   (N, HW, G, C/G, 1)
        instance                           group, with depth 1
        moments over trailing axes         (rows, 1, 1, 1, width)
    """

    batch: int
    outer: int
    groups: int
    depth: int
    inner: int
    weight_on_outer: bool = False

    @property
    def statistics(self) -> int:
        return self.batch * self.groups

    @property
    def statistic_size(self) -> int:
        return self.outer * self.depth * self.inner

    @property
    def size(self) -> int:
        return self.statistics * self.statistic_size

    @property
    def channels(self) -> int:
        """The length of weight and bias."""
        return self.outer if self.weight_on_outer else self.groups * self.depth


@dataclass(frozen=True, slots=True)
class Problem:
    """Everything about a call but its data. A dtype of None means that the array is absent."""

    layout: Layout
    dtype: np.dtype  # of what is normalized: x, or the total
    compute: np.dtype  # float64 if a parameter or an array of x's shape is, else float32
    weight: np.dtype | None
    bias: np.dtype | None
    center: bool  # False for RMS norm
    eps: float
    # Strides of a byte mask (nonzero is valid) over the layout's five axes: 0 where it is
    # constant, and dense over the others. It varies along groups and depth together or not at all.
    mask: tuple[int, ...] | None = None
    # The dtype of a given mean and variance. Only with depth == 1, and one batch in a set.
    given: np.dtype | None = None
    # Normalize total = residual + dropout(x), as rounded to `dtype`. Only on trailing rows.
    add: bool = False
    dropout: float = 0.0
    # y = activation(h * weight + bias + skip). Backward gets the bias and the skip only if there is
    # an activation. Given `means` are then those of z's gradient, and not of dy.
    activation: str | None = None
    negative_slope: float = 0.0
    skip: bool = False
    # The dtypes of x, y, the residual and the skip, and so of their gradients, where not `dtype`.
    unlike: tuple[tuple[str, np.dtype], ...] = ()
    # x is this many problems end to end, which share out `layout.batch`. Each has its own row of
    # the weight and bias, and of their gradients. Given statistics are the same for all, but
    # each has its own `stats`. There are no `means`.
    sets: int = 1
    # After each run of this many elements of x, which are whole trailing rows, or on the CPU
    # multiples of `layout.gapless_run`, x's memory has a gap of that many. No other array has gaps.
    # In backward they are the saved x's, and may differ from forward's, so `stats` must not depend
    # on them.
    gaps: tuple[int, int] | None = None
    # (block, cycle): batch b has the mask of batch `b // block * cycle + b % cycle`, as the mask is
    # broadcast along some of the axes that make up the batch. Only on the CPU, and with one set.
    shared_mask: tuple[int, int] | None = None
    # The kernels add to a tally, as in `Marker`. Forward needs y.
    tallies: bool = False


class DeviceSeed(NamedTuple):
    """A seed that a GPU's kernels read when they run, so that a CUDA graph does not replay it."""

    array: Array  # one 64-bit integer


class Rule(NamedTuple):
    """How running statistics take in a batch."""

    dtype: np.dtype  # theirs
    cumulative: bool  # all batches weigh the same, and there is no momentum
    unbiased: bool


class Kernels(Protocol):
    """A back end's kernels for one problem. Any number of threads may call them at once.

    `arrays` is an `Arrays`. Buffers are its dense arrays, aligned to their element only, or None.
    The seed is an integer or a `DeviceSeed`, paired with a tally if the problem `tallies`.

    Masked elements may hold NaN in any input. They enter no sum and get 0 in every output.
    Where variance + eps is 0, rstd counts as 0.
    """

    def forward(self, arrays: Any, buffers: Any, seed: Any) -> None:
        """`buffers` are `operands.ForwardBuffers`."""

    def backward(self, arrays: Any, buffers: Any, seed: Any) -> None:
        """`buffers` are `operands.BackwardBuffers`."""
