"""Running statistics. `blend` is the formula; it runs on any library's arrays, and compiled."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from operator import attrgetter
from typing import Any

import numba
import numpy as np
from numba.extending import NativeValue, models, register_jitable, register_model, unbox

from normkit._backend import FLOAT32, FLOAT64, Array
from normkit._cpu.compile import OPTIONS, compiled
from normkit._cpu.objects import PythonObject
from normkit._cpu.vector import emitting
from normkit._cuda import running_kernel
from normkit._moments import Moments, unpack
from normkit._namespace import NAMESPACES, NUMPY, common

_CUMULATIVE = -1.0  # stands for momentum=None in compiled code
_INT64 = np.dtype(np.int64)
_DESCRIBE = {
    "NumPy": attrgetter("shape", "dtype", "flags.carray", "device"),  # dense, aligned and writable
    "CuPy": attrgetter("shape", "dtype", "flags.c_contiguous", "data.device_id"),
}


@register_jitable(error_model="numpy")
def blend(old: Any, new: Any, momentum: Any, largest: float) -> tuple[Any, Any]:
    """A running statistic's next value, and whether that is finite in the statistic's dtype."""
    value = (1 - momentum) * old + momentum * new
    return value, abs(value) <= largest


@register_jitable(error_model="numpy")
def estimate(count: Any, var: Any, unbiased: bool) -> Any:
    """The variance to average. One value has no unbiased variance, and gives NaN."""
    return var + var / (count - 1) if unbiased else var


def advance(
    mean: Array, var: Array, batches: Array, moments: Moments, momentum: Any, unbiased: bool
) -> tuple[Array, Array, Array]:
    """The next running mean, variance and batch counter. The counter may be None.

    A channel without data, or whose next mean or variance would not be finite, keeps both. The
    counter stays too if every channel does. With `momentum=None` it also stays at 0 while a
    channel's data is spoilt, or that channel would average its initial values in as a batch.
    Nothing here waits for a device.
    """
    _, (count, new_mean, new_var, *_) = unpack("m", moments)
    space, (mean, var, batches, count, new_mean, new_var) = common(
        mean=mean, var=var, batches=batches, m=count, m_mean=new_mean, m_var=new_var
    )
    for name, array in (("mean", mean), ("var", var)):
        if array.shape != new_mean.shape:
            shape, expected = tuple(array.shape), tuple(new_mean.shape)
            raise ValueError(f"{name} has shape {shape}: expected {expected}, that of the moments")
    mean_dtype, var_dtype = space.result_dtype("mean", mean), space.result_dtype("var", var)
    cumulative = momentum is None
    if cumulative:
        momentum = 1 / (space.wide(batches) + 1)

    with np.errstate(all="ignore"):
        mean, var, new_var = space.wide(mean), space.wide(var), estimate(count, new_var, unbiased)
        new_mean, mean_fits = blend(mean, new_mean, momentum, space.largest(mean_dtype))
        new_var, var_fits = blend(var, new_var, momentum, space.largest(var_dtype))
    enough = count > int(unbiased)
    usable = enough & mean_fits & var_fits
    counts = usable.any()
    if cumulative:
        counts = counts & ((batches > 0) | (usable == enough).all())
    return (
        space.cast(space.xp.where(usable, new_mean, mean), mean_dtype),
        space.cast(space.xp.where(usable, new_var, var), var_dtype),
        None if batches is None else batches + counts,
    )


def over_examples(moments: Moments, unbiased: bool) -> Moments:
    """Instance norm's (examples, channels) moments, averaged over the examples with enough data.

    The variance is already the estimate, so `advance` takes the result with `unbiased=False`.
    """
    space, (count, mean, var, *_) = unpack("m", moments)
    enough = count > int(unbiased)
    examples = enough.sum(0)
    with np.errstate(all="ignore"):
        both = mean, estimate(count, var, unbiased)
        return Moments(examples, *(space.xp.where(enough, a, 0).sum(0) / examples for a in both))


def advanced_in_place(
    saved: Any, mean: Array, var: Array, batches: Array, momentum: float | None, unbiased: bool
) -> bool:
    """`advance` as one kernel on batch or instance norm's saved moments, if the arrays allow."""
    fields: Any = getattr(saved, "fields", None)
    if not type(fields) is type(mean) is type(var) is type(batches):
        return False
    dtype, channels, space = mean.dtype, fields.shape[-1], NAMESPACES[type(fields)]
    if space.name not in _DESCRIBE or dtype not in (FLOAT32, FLOAT64):
        return False
    describe = _DESCRIBE[space.name]
    shape, _, dense, place = describe(fields)
    fit = describe(mean) == describe(var) == ((channels,), dtype, True, place)
    if not (fit and dense) or describe(batches) != ((), _INT64, True, place):
        return False
    if space is NUMPY:
        cpu_kernel(dtype)(fields, mean, var, batches, shape, momentum, unbiased)
    elif len(shape) > 2:
        return False
    else:
        arrays = saved.operation.arrays
        addresses = arrays.addresses((fields, mean, var, batches))
        running_kernel(dtype, place)(addresses, channels, momentum, unbiased, arrays.stream())
    return True


def _advance_in_place(
    fields: Any,
    mean: Any,
    var: Any,
    batches: Any,
    examples: int,
    channels: int,
    momentum: float,
    unbiased: bool,
    largest: float,
) -> None:
    """Batch norm's moments count as those of one example."""
    starting = momentum == _CUMULATIVE and batches[0] == 0
    if momentum == _CUMULATIVE:
        momentum = 1 / (batches[0] + 1)
    updated = spoilt = False
    field = examples * channels
    for c in range(channels):
        used, new_mean, new_var = 0, 0.0, 0.0
        for example in range(examples):
            at = example * channels + c
            if fields[at] > unbiased:
                used += 1
                new_mean += fields[field + at]
                new_var += estimate(fields[at], fields[3 * field + at], unbiased)
        if used > 1:
            new_mean, new_var = new_mean / used, new_var / used
        new_mean, mean_fits = blend(mean[c], new_mean, momentum, largest)
        new_var, var_fits = blend(var[c], new_var, momentum, largest)
        if used and mean_fits and var_fits:
            mean[c], var[c], updated = new_mean, new_var, True
        elif used:
            spoilt = True
    batches[0] += updated and not (starting and spoilt)


class _Buffer(numba.types.CPointer):
    """From Python, a NumPy array or an address."""


register_model(_Buffer)(models.PointerModel)


@unbox(_Buffer)
def _unbox_buffer(kind: _Buffer, item: Any, c: Any) -> NativeValue:
    with emitting(c.builder):
        address = PythonObject(c.pyapi, item).as_word().ir
    return NativeValue(c.builder.inttoptr(address, c.context.get_value_type(kind)))


@cache
def cpu_kernel(dtype: np.dtype) -> Callable[..., None]:
    """`advance` in place and in one call, for float32 or float64 statistics in host memory.

    The kernel takes `(fields, mean, var, batches, shape, momentum, unbiased)`, and checks nothing.
    The first four are dense NumPy arrays or addresses: batch or instance norm's `Saved.fields`, the
    running statistics and the int64 counter. `shape` is that of the fields.
    """
    stored = numba.from_dtype(dtype)
    buffers = map(_Buffer, (numba.float64, stored, stored, numba.int64))
    sizes = numba.int64, numba.int64
    signature = numba.void(*buffers, *sizes, numba.float64, numba.bool_, numba.float64)
    kernel = compiled(numba.njit, _advance_in_place, signature, **OPTIONS).get_overload(signature)
    largest = NUMPY.largest(dtype)

    def run(
        fields: Any, mean: Any, var: Any, batches: Any, shape: Any, momentum: Any, unbiased: bool
    ) -> None:
        momentum = _CUMULATIVE if momentum is None else momentum
        examples = shape[1] if len(shape) > 2 else 1
        kernel(fields, mean, var, batches, examples, shape[-1], momentum, unbiased, largest)

    return run
