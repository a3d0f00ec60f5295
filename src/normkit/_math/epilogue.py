"""What follows every norm: y = activation(z), with z = h * weight + bias + skip.

An activation is one pair of formulas, its value and its pull-back. They use operators and a few
`Elementary` functions only, so they serve both back ends' kernels and any library's arrays.
Kinks and NaN are as in PyTorch.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

_FLAT = 2000.0  # beyond this, the smooth activations are exactly z or 0, and no cube overflows
_TANH = 2 * math.sqrt(2 / math.pi)  # (1 + tanh(u)) / 2 is sigmoid(2 u)
_CUBIC = 0.044715


class Elementary(NamedTuple):
    """`sigmoid` and `normal` get NaN, or arguments of at most about 1e9 in size."""

    where: Callable[..., Any]
    fma: Callable[..., Any]  # rounded the same way wherever it is called
    sigmoid: Callable[..., Any]
    normal: Callable[..., Any]  # the standard normal distribution function, and its density
    callable: Callable[..., Any] = lambda function: function  # lets a kernel call a formula


def formulas(m: Elementary) -> dict[str | None, tuple[Callable[..., Any], Callable[..., Any]]]:
    """By name, `value(z, slope)` and `pull_back(dy, z, slope)`. `slope` is `negative_slope`."""
    where, _, sigmoid, normal, _ = m

    @m.callable
    def at_least(z: Any, low: float) -> Any:
        return where(z < low, low, z)  # a maximum would drop NaN

    @m.callable
    def clipped(z: Any, low: float, high: float) -> Any:
        return where(z > high, high, at_least(z, low))

    @m.callable
    def tanh_gate(z: Any) -> Any:
        return sigmoid(z * (z * z * (_TANH * _CUBIC) + _TANH))

    def silu_back(dy: Any, z: Any, slope: Any) -> Any:
        z = clipped(z, -_FLAT, _FLAT)
        gate = sigmoid(z)
        return dy * (gate * (z * (1 - gate) + 1))

    def gelu_back(dy: Any, z: Any, slope: Any) -> Any:
        z = clipped(z, -_FLAT, _FLAT)
        gate, density = normal(z)
        return dy * (z * density + gate)

    def gelu_tanh_back(dy: Any, z: Any, slope: Any) -> Any:
        z = clipped(z, -_FLAT, _FLAT)
        gate, steepness = tanh_gate(z), z * z * (3 * _TANH * _CUBIC) + _TANH
        return dy * (gate * (z * steepness * (1 - gate) + 1))

    return {
        None: (lambda z, slope: z, lambda dy, z, slope: dy),
        "relu": (
            lambda z, slope: where(z <= 0, 0, z),
            lambda dy, z, slope: where(z <= 0, 0, dy),
        ),
        "relu6": (
            lambda z, slope: where(z <= 0, 0, where(z >= 6, 6, z)),
            lambda dy, z, slope: where((z <= 0) | (z >= 6), 0, dy),
        ),
        "leaky_relu": (
            lambda z, slope: where(z > 0, z, z * slope),
            lambda dy, z, slope: where(z > 0, dy, dy * slope),
        ),
        "silu": (
            lambda z, slope: at_least(z, -_FLAT) * sigmoid(clipped(z, -_FLAT, _FLAT)),
            silu_back,
        ),
        "gelu": (
            lambda z, slope: at_least(z, -_FLAT) * normal(clipped(z, -_FLAT, _FLAT))[0],
            gelu_back,
        ),
        "gelu_tanh": (
            lambda z, slope: at_least(z, -_FLAT) * tanh_gate(clipped(z, -_FLAT, _FLAT)),
            gelu_tanh_back,
        ),
        "hardswish": (
            lambda z, slope: where(z <= -3, 0, where(z >= 3, z, z * (z + 3) * (1 / 6))),
            lambda dy, z, slope: where(z <= -3, 0, where(z >= 3, dy, dy * (z * (1 / 3) + 0.5))),
        ),
    }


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
