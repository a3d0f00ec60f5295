"""What a task does with a chunk before the norm of a fused add, and after it in backward."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from normkit._core.backend import Array
from normkit._math import dropout


class Add(NamedTuple):
    """The kernels number rows and columns from 0, but dropout must count them in all of x."""

    dropout: float
    seed: int
    shape: tuple[int, ...]
    columns: tuple[int, ...]  # the normalized axes
    compute: np.dtype

    def total(
        self, dtype: Any, x: Array, residual: Array, mask: Array = None, **at: Array
    ) -> Array:
        """With dropout, `at` has the chunk's indices along each axis."""
        dropped = self._dropped(x.astype(self.compute, copy=False), at)
        return _hidden(np.add(residual.astype(self.compute, copy=False), dropped), mask, dtype)

    def gradient(
        self, dtype: Any, g: Array, dtotal: Array = None, mask: Array = None, **at: Array
    ) -> Array:
        """Of x, or without `at` of the residual. g comes by way of y."""
        if dtotal is not None:
            g = g + dtotal.astype(self.compute, copy=False)
        return _hidden(self._dropped(g, at), mask, dtype)

    def _dropped(self, values: Array, at: dict[str, Array]) -> Array:
        if not at:
            return values

        def numbered(axes: list[int]) -> Array:
            numbers = np.zeros((1,) * len(self.shape), np.uint64)
            for axis in axes:
                step = math.prod(self.shape[a] for a in axes if a > axis)
                numbers = numbers + at[f"axis{axis}"].astype(np.uint64) * np.uint64(step)
            return numbers

        rows = numbered([axis for axis in range(len(self.shape)) if axis not in self.columns])
        key = dropout.row_key(np.array([self.seed], np.uint64), rows)
        words = numbered(list(self.columns)), key, key >> np.uint64(32)
        bits = dropout.random_bits(*(each.astype(np.uint32) for each in words))
        kept = (bits >= dropout.threshold(self.dropout)) & (self.dropout < 1)
        return np.where(kept, values * dropout.gain(self.dropout), 0)


def _hidden(values: Array, mask: Array, dtype: Any) -> Array:
    return (values if mask is None else np.where(mask, values, 0)).astype(dtype, copy=False)
