"""What batch norm needs beside the kernels when its batch is spread over devices or processes."""

from collections.abc import Callable

from normkit._core.backend import Array
from normkit._math.moments import Moments
from normkit._math.namespace import NAMESPACES

_STEP, _TINY = 2.0**600, 2.0**-900  # one step brings any float64 variance into range


def rescaling(whole: Moments, eps: float) -> Array:
    """For each channel of a float64 x, the power of two that makes its variance fit, or 1."""
    xp = NAMESPACES[type(whole.var)].xp
    one, is_tiny = xp.ones_like(whole.var), (whole.var + eps < _TINY) & (abs(whole.mean) < 1)
    return xp.where(xp.isfinite(whole.var), xp.where(is_tiny, one * _STEP, one), one / _STEP)


def means_and_weight(
    sums: Array, weight: Array, largest: Array, averaged: Callable[[Array], Array]
) -> tuple[Array, Array]:
    """The `means` and the weight for one part's dx, where the parts' weights may differ.

    `sums` are the part's gradients of bias and weight, and `largest` is the greatest magnitude of
    any part's weight. `averaged` adds up over the parts and divides by the count. Where the weights
    are the same, nothing is rounded here.
    """
    space = NAMESPACES[type(weight)]
    xp, dtype, least = space.xp, weight.dtype, space.epsilon(weight.dtype) ** 2
    weight, largest = space.wide(weight), space.wide(largest)
    share = xp.where(largest == 0, 0, weight / largest)
    means = averaged(space.wide(sums) * share)
    # The kernel multiplies the means by this part's weight, so that must not vanish alone.
    vanishes = abs(share) < least
    share, weight = xp.where(vanishes, least, share), xp.where(vanishes, largest * least, weight)
    return means / share, space.cast(weight, dtype)
