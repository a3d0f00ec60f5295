"""Arrays of floats with about 104 bits and no limit to their range, alike on every platform.

    h = (Wide(x) - mean) / np.sqrt(variance + eps)
    h.astype(np.float64)

Operators, `np.where` and the functions in the tables below take them, mixed with NumPy's arrays.
A number is `(high + low) * 2**(512 * step)`. The pair is a double-double (Dekker 1971). The step
keeps `high` between 2^-256 and 2^256, where neither it nor `low` can leave float64's range.
"""

import math
from functools import cache, partial

import numba
import numpy as np
from numba.extending import register_jitable
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.lib.mixins import NDArrayOperatorsMixin

_STEP_BITS = 512
_STEP, _LIMIT = 2.0**_STEP_BITS, 2.0 ** (_STEP_BITS // 2)


@register_jitable
def _exact_sum(a, b):
    total = a + b
    from_b = total - a
    return total, (a - (total - from_b)) + (b - from_b)


@register_jitable
def _exact_product(a, b):
    product, big_a, big_b = a * b, a * (2.0**27 + 1), b * (2.0**27 + 1)
    a1, b1 = big_a - (big_a - a), big_b - (big_b - b)
    a2, b2 = a - a1, b - b1
    return product, a1 * b1 - product + a1 * b2 + a2 * b1 + a2 * b2


@register_jitable
def _is_special(high):
    """Then float64's own rules give the result."""
    return not 0 < abs(high) < math.inf


@register_jitable
def _number(high, low, step):
    high, low = _exact_sum(high, low)
    if high == 0:
        return 0.0, 0.0, 0
    while abs(high) >= _LIMIT:
        high, low, step = high / _STEP, low / _STEP, step + 1
    while abs(high) < 1 / _LIMIT:
        high, low, step = high * _STEP, low * _STEP, step - 1
    return high, low, step


def _widen(a, _):
    return (a[0], 0.0, 0) if _is_special(a[0]) else _number(a[0], 0.0, 0)


def _add(a, b):
    if _is_special(a[0]) or _is_special(b[0]):
        return a[0] + b[0], a[1] + b[1] if math.isfinite(a[0] + b[0]) else 0.0, a[2] + b[2]
    if a[2] < b[2]:
        a, b = b, a
    if a[2] > b[2] + 1:
        return a
    shrink = 1.0 if a[2] == b[2] else 1 / _STEP
    high, rest = _exact_sum(a[0], b[0] * shrink)
    low, least = _exact_sum(a[1], b[1] * shrink)
    high, rest = _exact_sum(high, rest + low)
    return _number(high, rest + least, a[2])


def _multiply(a, b):
    high, rest = _exact_product(a[0], b[0])
    if _is_special(high):
        return high, 0.0, 0
    return _number(high, rest + (a[0] * b[1] + a[1] * b[0]), a[2] + b[2])


def _divide(a, b):
    high = a[0] / b[0]
    if _is_special(high):
        return high, 0.0, 0
    back, rest = _exact_product(high, b[0])
    return _number(high, (a[0] - back - rest + a[1] - high * b[1]) / b[0], a[2] - b[2])


def _sqrt(a, _):
    odd = _STEP if a[2] % 2 else 1.0
    high = math.sqrt(a[0] * odd)
    if _is_special(high):
        return high, 0.0, 0
    back, rest = _exact_product(high, high)
    return _number(high, (a[0] * odd - back - rest + a[1] * odd) / (2 * high), a[2] // 2)


@cache
def _compiled(function):
    """In plain NumPy, the thirty passes of each operation would slow the tests down."""
    scalar = numba.njit(function, error_model="numpy", no_cpython_wrapper=True)

    @numba.guvectorize("f8,f8,i8,f8,f8,i8,f8[:],f8[:],i8[:]", "(),(),(),(),(),()->(),(),()")
    def each(a_high, a_low, a_step, b_high, b_low, b_step, high, low, step):
        high[0], low[0], step[0] = scalar((a_high, a_low, a_step), (b_high, b_low, b_step))

    return each


def _apply(function, a, b=None):
    with np.errstate(all="ignore"):
        return Wide.of_parts(_compiled(function)(*a.parts, *(a if b is None else b).parts))


class Wide(NDArrayOperatorsMixin):
    def __init__(self, value):
        if not isinstance(value, Wide):
            value = _apply(_widen, Wide.of_parts((np.asarray(value, np.float64), 0.0, 0)))
        self.parts = value.parts

    @classmethod
    def of_parts(cls, parts):
        self = cls.__new__(cls)
        self.parts = tuple(map(np.asarray, parts))
        return self

    high = property(lambda self: self.parts[0])
    shape = property(lambda self: self.high.shape)
    ndim = property(lambda self: self.high.ndim)

    def astype(self, dtype):
        """Rounded to float64 first."""
        high, _, step = self.parts
        with np.errstate(over="ignore", under="ignore"):
            bits = _STEP_BITS * np.clip(step, -3, 3).astype(np.intc)
            return np.asarray(np.ldexp(high, bits)).astype(dtype, copy=False)

    def reshape(self, *shape):
        return self._rearranged(np.ndarray.reshape, *shape)

    def sum(self, axis=None):
        return self._reduced(np.add, axis, 0)

    def max(self, axis=None, initial=-np.inf):
        return self._reduced(np.maximum, axis, initial)

    def __getitem__(self, index):
        return self._rearranged(np.ndarray.__getitem__, index)

    def __repr__(self):
        return str(self.astype(np.float64))

    def __array__(self, dtype=None, copy=None):
        return self.astype(dtype or np.float64)

    def __array_ufunc__(self, ufunc, method, *operands, **options):
        if method != "__call__" or options or ufunc not in _UFUNCS:
            return NotImplemented
        return _UFUNCS[ufunc](*map(Wide, operands))

    def __array_function__(self, function, types, arguments, options):
        if function is np.where:
            condition, a, b = arguments
            return Wide.of_parts(map(partial(np.where, condition), Wide(a).parts, Wide(b).parts))
        if function in _REARRANGEMENTS:
            return self._rearranged(function, *arguments[1:], **options)
        return NotImplemented

    def __pow__(self, count):
        assert count >= 1, "only whole, positive powers are written"
        return self if count == 1 else self * self ** (count - 1)

    def _rearranged(self, function, *arguments, **options):
        return Wide.of_parts(function(part, *arguments, **options) for part in self.parts)

    def _reduced(self, ufunc, axis, initial):
        """Pairwise."""
        axes = normalize_axis_tuple(range(self.ndim) if axis is None else axis, self.ndim)
        moved = np.moveaxis(self, axes, range(len(axes)))
        count, kept = math.prod(moved.shape[: len(axes)]), moved.shape[len(axes) :]
        rows, result = moved.reshape(count, *kept), np.broadcast_to(Wide(initial), kept)
        while count:
            if count % 2:
                result = ufunc(result, rows[count - 1])
            count //= 2
            rows = ufunc(rows[:count], rows[count : 2 * count])
        return result


def _signed(a, sign):
    high, low, step = a.parts
    return Wide.of_parts((sign * high, sign * low, step))


def _compare(ufunc, a, b):
    finite = np.isfinite(a.high) & np.isfinite(b.high)
    return np.where(finite, ufunc((a - b).high, 0), ufunc(a.high, b.high))


_COMPARISONS = np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal
_REARRANGEMENTS = np.broadcast_to, np.expand_dims, np.moveaxis, np.transpose
_UFUNCS = {
    np.add: partial(_apply, _add),
    np.subtract: lambda a, b: a + -b,
    np.multiply: partial(_apply, _multiply),
    np.divide: partial(_apply, _divide),
    np.sqrt: partial(_apply, _sqrt),
    np.negative: lambda a: _signed(a, -1.0),
    np.absolute: lambda a: _signed(a, np.copysign(1.0, a.high)),
    np.maximum: lambda a, b: np.where((a >= b) | np.isnan(a), a, b),
    np.minimum: lambda a, b: np.where((a <= b) | np.isnan(a), a, b),
    np.isnan: lambda a: np.isnan(a.high),
    np.isfinite: lambda a: np.isfinite(a.high),
    **{ufunc: partial(_compare, ufunc) for ufunc in _COMPARISONS},
}
