"""The rule for running statistics.

Its two steps use operators only, so both back ends compile them as they stand. `advance` takes
them on any library's arrays.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from normkit._core.backend import Array
from normkit._math.moments import Moments, unpack
from normkit._math.namespace import common


def estimate(count: Any, var: Any, unbiased: Any) -> tuple[Any, Any]:
    """The variance to average, and whether there were enough values for it."""
    return (var + var / (count - 1), count > 1) if unbiased else (var, count > 0)


def blend(old: Any, new: Any, momentum: Any, largest: float) -> tuple[Any, Any]:
    """A running statistic's next value, and whether that is finite in the statistic's dtype.

    A channel is updated if it had enough values and both its mean and its variance fit.
    """
    value = (1 - momentum) * old + momentum * new
    return value, abs(value) <= largest


def untouched(mean: Any, var: Any) -> Any:
    """Which channels still have their initial values, for where their counts are not known."""
    return (mean == 0) & (var == 1)


def advance(
    mean: Array,
    var: Array,
    batches: Array,
    moments: Moments,
    momentum: Any,
    unbiased: bool,
    missed: Array = None,
) -> tuple[Array, Array, Array, Array]:
    """The next running mean, variance, batch counter and `missed`. The last two may be None.

    `momentum=None` weights equally all batches that a channel has not `missed`. Nothing here waits
    for a device.
    """
    _, batch = unpack("m", moments)
    space, (mean, var, batches, count, new_mean, new_var) = common(
        mean=mean, var=var, batches=batches, m=batch.count, m_mean=batch.mean, m_var=batch.var
    )
    for name, array in (("mean", mean), ("var", var)):
        if array.shape != new_mean.shape:
            shape, expected = tuple(array.shape), tuple(new_mean.shape)
            raise ValueError(f"{name} has shape {shape}: expected {expected}, that of the moments")
    count, new_mean, new_var = (space.sharded_like(a, mean) for a in (count, new_mean, new_var))
    mean_dtype, var_dtype = space.result_dtype("mean", mean), space.result_dtype("var", var)
    if missed is not None:
        _, (missed, _) = common(missed=missed, m=batch.count)
        missed = space.xp.where((missed >= 0) & (missed <= batches), missed, 0)  # as after a reset
    if momentum is None:
        momentum = 1 / (space.wide(batches if missed is None else batches - missed) + 1)

    with np.errstate(all="ignore"):
        mean, var = space.wide(mean), space.wide(var)
        each, largest = space.elementwise, space.largest
        new_var, enough = each(estimate, 2, count, new_var, unbiased)
        new_mean, mean_fits = each(blend, 2, mean, new_mean, momentum, largest(mean_dtype))
        new_var, var_fits = each(blend, 2, var, new_var, momentum, largest(var_dtype))
    updated = enough & mean_fits & var_fits
    counted = updated.any()
    return (
        space.cast(space.xp.where(updated, new_mean, mean), mean_dtype),
        space.cast(space.xp.where(updated, new_var, var), var_dtype),
        None if batches is None else batches + counted,
        None if missed is None else missed + (counted & ~updated),
    )


def over_examples(moments: Moments, unbiased: bool) -> Moments:
    """Instance norm's (examples, channels) moments, averaged over the examples with enough data.

    The variance is already the estimate, so `advance` takes the result with `unbiased=False`.
    """
    space, own = unpack("m", moments)
    with np.errstate(all="ignore"):
        var, enough = space.elementwise(estimate, 2, own.count, own.var, unbiased)
        examples = enough.sum(0)
        divisor = examples + (examples == 0)
        averages = (space.xp.where(enough, each, 0).sum(0) / divisor for each in (own.mean, var))
        return Moments(examples, *averages)
