"""What follows every norm: y = activation(z), with z = h * weight + bias + skip.

An activation is one pair of formulas, its value and its pull-back. They use operators and a few
`Elementary` functions only, so they serve both back ends' kernels and any library's arrays.
Kinks and NaN are as in PyTorch.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

COSTLY = "silu", "gelu", "gelu_tanh"  # they take an exponential
_OPEN = 50.0  # from here on a sigmoid is 1, and its slope is nothing beside that
_TANH = 2 * math.sqrt(2 / math.pi)  # (1 + tanh(u)) / 2 is sigmoid(2 u)
_CUBIC = 0.044715 * _TANH


class Elementary(NamedTuple):
    """`sigmoid(u)` gets u from `underflow` to 50, and `normal(z)` -z²/2 from there to 0, or NaN."""

    where: Callable[..., Any]
    fma: Callable[..., Any]  # rounded the same way wherever it is called; it may get constants
    sigmoid: Callable[..., Any]
    normal: Callable[..., Any]  # the standard normal distribution function, and its density
    callable: Callable[..., Any] = lambda function: function  # lets a kernel call a formula
    sigmoids: Callable[..., Any] | None = None  # of u and of -u, if that is quicker than two calls
    underflow: float = -800.0  # around here the exponential function is exactly 0
    number: Callable[[float], Any] = float  # makes a constant


def formulas(m: Elementary) -> dict[str | None, tuple[Callable[..., Any], Callable[..., Any]]]:
    """By name, `value(z, slope)` and `pull_back(dy, z, slope)`. `slope` is `negative_slope`."""
    where, fma, sigmoid, normal, number = m.where, m.fma, m.sigmoid, m.normal, m.number
    # Taking the second as 1 - the first would lose the digits that z then magnifies.
    sigmoids = m.sigmoids or m.callable(lambda u: (sigmoid(u), sigmoid(-u)))
    zero, half, one, three, minus_three, six = map(number, (0, 1 / 2, 1, 3, -3, 6))
    third, sixth, linear, cubic, steep = map(number, (1 / 3, 1 / 6, _TANH, _CUBIC, 3 * _CUBIC))

    def gated(ends: tuple[float, float], gate: Any, derivative: Any) -> tuple[Any, Any]:
        """For z * gate(z), where the gate is 0 and 1 beyond the ends. Clipping keeps inf out."""
        low, high = map(number, ends)
        gate, derivative = m.callable(gate), m.callable(derivative)

        def value(z: Any, slope: Any) -> Any:
            z = where(z < low, low, z)  # a maximum would drop NaN
            return z * gate(where(z > high, high, z))

        def pull_back(dy: Any, z: Any, slope: Any) -> Any:
            z = where(z < low, low, z)
            return dy * derivative(where(z > high, high, z))

        return value, pull_back

    def silu_slope(z: Any) -> Any:
        gate, rest = sigmoids(z)
        return gate * fma(z, rest, one)

    def gelu_slope(z: Any) -> Any:
        gate, density = normal(z)
        return fma(z, density, gate)

    def gelu_tanh_slope(z: Any) -> Any:
        gate, rest = sigmoids(z * fma(z * z, cubic, linear))
        return gate * fma(z * fma(z * z, steep, linear), rest, one)

    far = math.sqrt(-2 * m.underflow)
    return {
        None: (lambda z, slope: z, lambda dy, z, slope: dy),
        "relu": (
            lambda z, slope: where(z <= zero, zero, z),
            lambda dy, z, slope: where(z <= zero, zero, dy),
        ),
        "relu6": (
            lambda z, slope: where(z <= zero, zero, where(z > six, six, z)),
            lambda dy, z, slope: where((z <= zero) | (z >= six), zero, dy),
        ),
        "leaky_relu": (
            lambda z, slope: where(z > zero, z, z * slope),
            lambda dy, z, slope: where(z > zero, dy, dy * slope),
        ),
        "silu": gated((m.underflow, _OPEN), lambda z: sigmoid(z), silu_slope),
        "gelu": gated((-far, far), lambda z: normal(z)[0], gelu_slope),
        "gelu_tanh": gated(
            (_cubic_root(m.underflow), _cubic_root(_OPEN)),
            lambda z: sigmoid(z * fma(z * z, cubic, linear)),
            gelu_tanh_slope,
        ),
        "hardswish": (
            lambda z, slope: where(
                z <= minus_three, zero, where(z >= three, z, z * ((z + three) * sixth))
            ),
            lambda dy, z, slope: where(
                z <= minus_three, zero, where(z >= three, dy, dy * fma(z, third, half))
            ),
        ),
    }


def _cubic_root(u: float) -> float:
    """The z at which the tanh form of GELU takes the sigmoid of u."""
    radius = 2 * math.sqrt(_TANH / (3 * _CUBIC))
    return radius * math.sinh(math.asinh(3 * u / (_TANH * radius)) / 3)


def epilogue(m: Elementary, activation: str | None, skips: bool) -> tuple[Any, Any]:
    """`finish(h, weight, bias, skip, slope)` gives y, and `upstream(dy, h, ...)` z's gradient.

    Both work z out by the same steps, so backward takes the side of a kink that forward took.
    Without `skips`, `skip` is not read.
    """
    value, pull_back = map(m.callable, formulas(m)[activation])
    fma = m.fma

    @m.callable
    def argument(h: Any, weight: Any, bias: Any, skip: Any) -> Any:
        if skips:
            return fma(h, weight, bias) + skip
        return fma(h, weight, bias)

    def finish(h: Any, weight: Any, bias: Any, skip: Any, slope: Any) -> Any:
        return value(argument(h, weight, bias, skip), slope)

    def upstream(dy: Any, h: Any, weight: Any, bias: Any, skip: Any, slope: Any) -> Any:
        return pull_back(dy, argument(h, weight, bias, skip), slope)

    return m.callable(finish), m.callable(upstream)
