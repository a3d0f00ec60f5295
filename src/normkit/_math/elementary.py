"""The sigmoid and the normal distribution, for kernels, from a few primitive operations.

They have no branch and no table. Their error is relative, also far out in the tails, where it is
about what rounding the argument would cause. `tests/formulas/fit.py` made the coefficients.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from normkit._math.epilogue import Elementary


class Primitives(NamedTuple):
    """On float32 or on float64. Besides these, the formulas use `abs` and operators."""

    where: Callable[..., Any]
    fma: Callable[..., Any]
    divide: Callable[..., Any]
    # The float whose bits are this one's, shifted left by the bits of a fraction: 23 or 52.
    shifted: Callable[..., Any]
    callable: Callable[..., Any] = lambda function: function


class _Fit(NamedTuple):
    """Coefficients, from the constant term up."""

    power: Sequence[float]  # 2**r, for |r| <= 1/2
    above: Sequence[float]  # over `below`, the normal tail beyond a >= 0 divided by the density
    below: Sequence[float]


# fmt: off
_FITS = {
    "float32": _Fit(
        (1.0, 0.693147, 0.24022242, 0.055507336, 0.009671512, 0.0013264746),
        (1.2533141, 0.854204, 0.2694562, 0.035683677),
        (1.0, 1.4794383, 0.89544576, 0.26904973, 0.035696097),
    ),
    "float64": _Fit(
        (1.0, 0.6931471805599453, 0.2402265069591013, 0.055504108664820084, 0.009618129107594122,
         0.001333355814677474, 0.00015403530457108885, 1.5252733493021979e-05,
         1.3215435283933465e-06, 1.0178199613129043e-07, 7.0737829670346495e-09,
         4.4347654445445993e-10),
        (1.2533141373155003, 1.7512406236786013, 1.2107989330849567, 0.5256807794372731,
         0.15497841528358278, 0.03163941373140939, 0.004372496693735288, 0.0003762104007535974,
         1.5630759390003494e-05),
        (1.0, 2.195172416686824, 2.217571954518946, 1.3571743147396225, 0.5565687327152812,
         0.15931960183345234, 0.03201562591064005, 0.004388127409357285, 0.00037621040139369506,
         1.5630759385852863e-05),
    ),
}
# fmt: on


def elementary(p: Primitives, dtype: np.dtype) -> Elementary:
    """All constants have this dtype, so that Numba widens nothing."""
    where, fma, divide, shifted, _ = p
    number, limits, fit = dtype.type, np.finfo(dtype), _FITS[dtype.name]
    bias = limits.maxexp - 1
    # Adding this rounds to a whole n, and leaves the exponent of 2**n in the last bits. These are
    # all 0 for the lowest n, which makes the power exactly 0.
    rounder = number(1.5 * 2**limits.nmant + bias)
    zero, one = number(0), number(1)

    def exponential(rate: float, sign: int, gain: float = 1) -> Any:
        """exp(rate * x) is the first result, a power of two, times (the second / gain) ** sign."""
        in_bits = number(rate / math.log(2))
        power = _polynomial(p, [number(gain * c * sign**k) for k, c in enumerate(fit.power)])

        def split(x: Any) -> Any:
            rounded = fma(x, in_bits, rounder)
            return shifted(rounded), power(fma(x, in_bits, rounder - rounded))

        return p.callable(split)

    odds, bell = exponential(1, -1), exponential(-0.5, 1, 1 / math.sqrt(2 * math.pi))
    above, below = (_polynomial(p, list(map(number, each))) for each in (fit.above, fit.below))

    def sigmoid(u: Any) -> Any:
        pro, contra = odds(u)
        return divide(pro, pro + contra)

    def sigmoids(u: Any) -> Any:
        pro, contra = odds(u)
        share = divide(one, pro + contra)
        return pro * share, contra * share

    def normal(z: Any) -> Any:
        (scale, rest), size = bell(z * z), abs(z)
        density = scale * rest
        tail = density * divide(above(size), below(size))
        return where(z < zero, tail, one - tail), density

    return Elementary(
        where,
        fma,
        p.callable(sigmoid),
        p.callable(normal),
        p.callable,
        sigmoids=p.callable(sigmoids),
        underflow=-bias * math.log(2),
        number=number,
    )


def _polynomial(p: Primitives, coefficients: Sequence[Any]) -> Any:
    """Horner's rule, unrolled."""
    fma, (first, *rest) = p.fma, coefficients
    if len(rest) == 1:
        last = rest[0]
        return p.callable(lambda x: fma(x, last, first))
    higher = _polynomial(p, rest)
    return p.callable(lambda x: fma(x, higher(x), first))
