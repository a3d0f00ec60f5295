"""Partial results of chunks that stay right near the ends of the float range.

One is a float64 array with a row for each field. Where some of its entries have left the safe
range, it is also worked out on data times a power of two, and the last merge picks for each entry.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from normkit._math.moments import Moments

_SPREAD_SHIFT = 600  # brings the square of any float64 that needs it into range
_SUM_SHIFT = 64


class Partial(NamedTuple):
    by_shift: dict[int, np.ndarray]  # the exponent that the data were scaled by; 0 is always there
    marks: frozenset[int]  # of the chunks behind it


class Settled(NamedTuple):
    shift: np.ndarray  # for each entry
    fields: np.ndarray  # of data times 2**shift
    marks: frozenset[int]


class Rule(NamedTuple):
    powers: tuple[int, ...]  # of the data's scale in each field
    join: Callable[[np.ndarray, np.ndarray], np.ndarray]
    shift_for: Callable[[np.ndarray], np.ndarray]  # from the fields of unscaled data

    def measured(self, measure: Callable[[int], np.ndarray], *marks: int) -> Partial:
        """`measure(shift)` gives the fields."""
        plain = measure(0)
        return Partial({0: plain} | {s: measure(s) for s in self._needed(plain)}, frozenset(marks))

    def merge(self, *parts: Partial) -> Partial:
        def joined(shift: int) -> np.ndarray:
            return reduce(self.join, (self._at(part, shift) for part in parts))

        plain = joined(0)
        shifts = self._needed(plain).union(*(part.by_shift for part in parts)) - {0}
        marks = frozenset().union(*(part.marks for part in parts))
        return Partial({0: plain} | {shift: joined(shift) for shift in shifts}, marks)

    def settle(self, whole: Partial) -> Settled:
        shift = self.shift_for(fields := whole.by_shift[0])
        for each in self._needed(fields):
            fields = np.where(shift == each, whole.by_shift[each], fields)
        return Settled(shift, fields, whole.marks)

    def unscaled(self, field: int, settled: Settled) -> np.ndarray:
        return np.ldexp(settled.fields[field], -self.powers[field] * settled.shift)

    def _needed(self, fields: np.ndarray) -> set[int]:
        shift = self.shift_for(fields)
        return {int(shift.min(initial=0)), int(shift.max(initial=0))} - {0}

    def _at(self, part: Partial, shift: int) -> np.ndarray:
        if shift in part.by_shift:
            return part.by_shift[shift]
        rows = zip(part.by_shift[0], self.powers, strict=True)
        return np.stack([np.ldexp(row, power * shift) for row, power in rows])


def stacked(moments: Moments) -> np.ndarray:
    """The fields of `spread`, in the order of the class's own."""
    return np.stack(np.broadcast_arrays(*vars(moments).values()), dtype=np.float64)


def spread(wide: bool, eps: float) -> Rule:
    """For moments. Those of anything but `wide` data, which is float64, are always in range."""
    shift_for = partial(_shift_for_spread, eps) if wide else _no_shift
    return Rule((0, 1, 2, 1, 2), _merged_moments, shift_for)


def _merged_moments(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return stacked(Moments(*first).merge(Moments(*second)))


def _no_shift(fields: np.ndarray) -> np.ndarray:
    return np.zeros(fields.shape[1:], np.int16)


def _shift_for_spread(eps: float, fields: np.ndarray) -> np.ndarray:
    m = Moments(*fields)
    # Around a mean that is not small, deviations that are not 0 cannot be tiny.
    tiny = (m.var + eps < 2.0**-850) & (abs(m.mean) < 2.0**-300) & (m.count > 0)
    return np.where(m.var + eps < 2.0**1000, tiny * _SPREAD_SHIFT, -_SPREAD_SHIFT)


def slopes(dtype: np.dtype) -> Rule:
    """For a statistic's sums of g and g * h, and g's magnitude, where g is computed in `dtype`."""
    return Rule((1, 1, 1), np.add, partial(_shift_for_slopes, int(np.finfo(dtype).maxexp)))


def _shift_for_slopes(top: int, fields: np.ndarray) -> np.ndarray:
    """g is a product of two floats, so it has twice their range."""
    magnitude, safe, shift = fields[-1], 2.0 ** (0.7 * top), top * 5 // 4
    return np.where(magnitude < safe, (magnitude < 1 / safe) * shift, -shift)


def _shift_for_sum(fields: np.ndarray) -> Any:
    return np.where(np.isfinite(fields[0]), 0, -_SUM_SHIFT)


SUM = Rule((1,), np.add, _shift_for_sum)  # for a parameter's gradient
