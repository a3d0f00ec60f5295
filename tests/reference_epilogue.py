"""The activations for `reference`, and how they carry z's error on to y and to z's gradient.

z is known only to within its bound, so f' and f'' count with their largest sizes in that range.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from tests.wide import Wide

_PI = math.pi, 1.2246467991473532e-16
_PEAKS = -2.999, -2.4, -1.4, 0, 1.4, 2.4, 2.999  # where an f' or f'' is largest
_erfc = np.vectorize(math.erfc, otypes=[float])


def _like(z, high, low=0.0):
    return Wide(high) + low if isinstance(z, Wide) else high


def _clipped(z, limit):
    return np.minimum(np.maximum(z, -limit), limit)


def _exp(x):
    """Of x <= 0."""
    if not isinstance(x, Wide):
        return np.exp(x)
    small, total = _clipped(x, 900) / 2**14, 1
    for n in range(13, 0, -1):
        total = 1 + total * small / n
    for _ in range(14):
        total = total * total
    return np.where(x < -900, 0, total)


def _sigmoid_gate(u, slope=1, curvature=0):
    """The sigmoid of u(z) with two derivatives, from u and two of its own."""
    odds = _exp(-np.abs(u))
    gate, rest = np.where(u < 0, odds, 1) / (1 + odds), np.where(u < 0, 1, odds) / (1 + odds)
    return gate, gate * rest * slope, gate * rest * ((rest - gate) * slope * slope + curvature)


def _tanh_gate(z):
    gain, cubic = np.sqrt(8 / _like(z, *_PI)), _like(z, 44715) / 10**6
    u = gain * (z + cubic * z**3)
    return _sigmoid_gate(u, gain * (1 + 3 * cubic * z**2), gain * 6 * cubic * z)


def _normal_gate(z):
    density = _exp(-(z**2) / 2) / np.sqrt(2 * _like(z, *_PI))
    if not isinstance(z, Wide):
        return _erfc(-z / math.sqrt(2)) / 2, density, -z * density
    size, square, series, fraction = np.abs(z), z**2, 1, np.abs(z)
    for n in range(50, 0, -1):  # Taylor's series near 0, and Laplace's continued fraction beyond
        series, fraction = 1 + series * square / (2 * n + 1), size + n / fraction
    tail = np.where(size < 4, 0.5 - density * size * series, density / fraction)
    return np.where(z < 0, tail, 1 - tail), density, -z * density


GATES = {"silu": _sigmoid_gate, "gelu": _normal_gate, "gelu_tanh": _tanh_gate}


def _gated(gate, z):
    near = _clipped(z, 1000)
    value, slope, curvature = gate(near)
    return np.where(z < -1000, 0, z * value), value + near * slope, 2 * slope + near * curvature


class _Kink(NamedTuple):
    z: float
    y: float
    passed: Callable  # by a z. The kink itself and NaN fall as in PyTorch.
    shown: Callable | None  # whether a y is from beyond it


def _kinks(activation, slope):
    def positive(y):
        return y > 0

    zero = _Kink(0, 0, lambda z: ~(z <= 0), positive)
    return {
        "relu": [zero],
        "relu6": [zero, _Kink(6, 6, lambda z: z >= 6, lambda y: y >= 6)],
        "leaky_relu": [_Kink(0, 0, positive, positive if slope >= 0 else None)],
        "hardswish": [
            _Kink(-3, 0, lambda z: ~(z <= -3), lambda y: y != 0),
            _Kink(3, 3, lambda z: z >= 3, lambda y: y >= 3),
        ],
    }.get(activation, [])


def _piecewise(activation, slope, z, passed=None):
    flat, straight = (0, 0, 0), (z, 1, 0)
    found, *pieces = {
        "relu": lambda: [flat, straight],
        "relu6": lambda: [flat, straight, (6, 0, 0)],
        "leaky_relu": lambda: [(z * slope, slope, 0), straight],
        "hardswish": lambda: [flat, (z * (z + 3) / 6, z / 3 + 0.5, 1 / 3), straight],
    }[activation]()
    passed = passed or [kink.passed(z) for kink in _kinks(activation, slope)]
    for beyond, piece in zip(passed, pieces, strict=True):
        found = [np.where(beyond, new, old) for new, old in zip(piece, found, strict=True)]
    return found


class Activated:
    """`y` with its scale, for a z with its own. `shown` is the y under test, or None."""

    def __init__(self, activation, slope, z, scale, shown):
        self._activation, self._slope, self._z, self._shown = activation, slope, z, shown
        self._limits = np.finfo(np.float64 if isinstance(z, Wide) else np.float32)
        self._eps = float(self._limits.eps)
        self._doubt = 8 * self._eps * scale
        gate = GATES.get(activation)
        curve = partial(_gated, gate) if gate else partial(_piecewise, activation, slope)
        self.y, self._derivative, _ = curve(z)

        low, high = (np.asarray(_clipped(z + side * self._doubt, 1000)) for side in (-1, 1))
        peaks = _PEAKS if (high - low > 0.01).any() else ()
        around = [curve(each) for each in (low, high, *(np.clip(p, low, high) for p in peaks))]
        steepest, sharpest = (np.max([np.abs(f[n]) for f in around], axis=0) for n in (1, 2))
        self._bend = np.where(sharpest == 0, 0, 2 * sharpest * scale)
        # Rounding inside the activation. A gate that underflows has no digits left.
        self._own = 1
        if gate:
            self._own = np.where(gate(low)[0] < self._limits.smallest_normal, 1 / self._eps, 1)
        exact = activation in ("relu", "relu6")
        self.scale = steepest * scale + (0 if exact else self._own * np.abs(self.y))

    def pull_back(self, dy):
        """z's gradient, and what stands for its size in the bounds."""
        z, derivative, jump = self._z, self._derivative, 0
        if kinks := _kinks(self._activation, self._slope):
            sides = [self._side(kink) for kink in kinks]
            curve = partial(_piecewise, self._activation, self._slope, z)
            derivative = curve([passed for passed, _ in sides])[1]
            for other in False, True:
                either = [np.where(unknown, other, passed) for passed, unknown in sides]
                jump = jump + np.abs(curve(either)[1] - derivative) / self._eps
        size = self._own * np.abs(derivative) + self._bend + jump
        flat = size == 0
        return np.where(flat, 0, dy * derivative), np.where(flat, 0, np.abs(dy) * size)

    def _side(self, kink):
        """Within z's bound of a kink, y tells the side. Also returns where it does not."""
        near = (np.abs(self._z - kink.z) <= self._doubt) & (self._doubt > 0)
        if self._shown is None or kink.shown is None:
            return kink.passed(self._z), near
        y = np.asarray(self._shown)
        rounded_onto_it = (y.dtype != self._limits.dtype) & (y == kink.y)
        return np.where(near, kink.shown(y), kink.passed(self._z)), near & rounded_onto_it
