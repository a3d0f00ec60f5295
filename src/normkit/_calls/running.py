"""Running statistics. `blend` is the formula; it runs on any library's arrays, and compiled."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from operator import attrgetter
from typing import Any

import numba
import numpy as np
from numba.extending import NativeValue, models, register_jitable, register_model, unbox

from normkit._core.backend import FLOAT32, FLOAT64, Array
from normkit._cpu.runtime.launch import address_of
from normkit._cpu.simd.compile import OPTIONS, compiled
from normkit._cpu.simd.vector import emitting
from normkit._cuda import running_kernel
from normkit._math.moments import Moments, unpack
from normkit._math.namespace import NAMESPACES, NUMPY, common
from normkit._native.memo import Memo
from normkit._native.objects import PythonObject
from normkit._native.program import Compiled, Program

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
    buffers: tuple[Any, ...] = getattr(saved, "fields", None), mean, var, batches
    if type(mean) is np.ndarray:
        return _ON_HOST.call(unbiased, buffers, momentum)
    if not _kernel_takes(*buffers) or buffers[0].ndim > 2:
        return False
    arrays = saved.operation.arrays
    kernel = running_kernel(mean.dtype, mean.data.device_id)
    kernel(arrays.addresses(buffers), mean.size, momentum, unbiased, arrays.stream())
    return True


def _advanced_on_host(unbiased: bool, buffers: tuple[Any, ...], momentum: float | None) -> bool:
    if not _kernel_takes(*buffers):
        return False
    program = cpu_program(buffers[1].dtype, buffers[0].shape, unbiased, momentum is None)
    _ON_HOST.teach(program, unbiased, buffers, momentum)
    return program(buffers, momentum)


_ON_HOST = Memo(_advanced_on_host)


def _kernel_takes(fields: Any, mean: Array, var: Array, batches: Array) -> bool:
    if not type(fields) is type(mean) is type(var) is type(batches):
        return False
    dtype, channels, space = mean.dtype, fields.shape[-1], NAMESPACES[type(fields)]
    if space.name not in _DESCRIBE or dtype not in (FLOAT32, FLOAT64):
        return False
    describe = _DESCRIBE[space.name]
    _, _, dense, place = describe(fields)
    fit = describe(mean) == describe(var) == ((channels,), dtype, True, place)
    return fit and dense and describe(batches) == ((), _INT64, True, place)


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
    arrays, rule = (fields, mean, var), (momentum, unbiased, largest)
    if examples == 1:  # knowing this, LLVM works on vectors of channels
        updated, spoilt = _advance_channels(arrays, 1, channels, rule)
    else:
        updated, spoilt = _advance_channels(arrays, examples, channels, rule)
    batches[0] += updated > 0 and not (starting and spoilt > 0)


@register_jitable(error_model="numpy", forceinline=True)
def _advance_channels(arrays: Any, examples: int, channels: int, rule: Any) -> tuple[int, int]:
    """How many were updated, and how many had data that would spoil them."""
    (fields, mean, var), (momentum, unbiased, largest) = arrays, rule
    field, updated, spoilt = examples * channels, 0, 0
    for c in range(channels):
        used, new_mean, new_var = 0, 0.0, 0.0
        for example in range(examples):
            at = example * channels + c
            count, own_mean, own_var = fields[at], fields[field + at], fields[3 * field + at]
            if count > unbiased:
                used += 1
                new_mean += own_mean
                new_var += estimate(count, own_var, unbiased)
        if used > 1:
            new_mean, new_var = new_mean / used, new_var / used
        new_mean, mean_fits = blend(mean[c], new_mean, momentum, largest)
        new_var, var_fits = blend(var[c], new_var, momentum, largest)
        usable = (used > 0) & mean_fits & var_fits
        if usable:
            mean[c], var[c] = new_mean, new_var
        updated, spoilt = updated + usable, spoilt + ((used > 0) & (not usable))
    return updated, spoilt


class _Buffer(numba.types.CPointer):
    """From Python, a NumPy array or a tensor."""


register_model(_Buffer)(models.PointerModel)


@unbox(_Buffer)
def _unbox_buffer(kind: _Buffer, item: Any, c: Any) -> NativeValue:
    with emitting(c.builder):
        address = address_of(PythonObject.of(item)).ir
    return NativeValue(c.builder.inttoptr(address, c.context.get_value_type(kind)))


@cache
def _cpu_kernel(dtype: np.dtype) -> Callable[..., None]:
    stored = numba.from_dtype(dtype)
    buffers = map(_Buffer, (numba.float64, stored, stored, numba.int64))
    sizes = numba.int64, numba.int64
    signature = numba.void(*buffers, *sizes, numba.float64, numba.bool_, numba.float64)
    return compiled(numba.njit, _advance_in_place, signature, **OPTIONS).get_overload(signature)


def cpu_program(dtype: np.dtype, shape: Any, unbiased: bool, cumulative: bool) -> Compiled:
    """`advance` in place, for float32 or float64 statistics in host memory. It returns True.

    It takes `(fields, mean, var, batches)` and the momentum, and checks nothing. These are dense
    arrays or tensors: batch or instance norm's `Saved.fields`, which have this shape, the running
    statistics and the int64 counter.
    """
    p, examples = Program(4), shape[1] if len(shape) > 2 else 1
    rule = _CUMULATIVE if cumulative else p.extra, unbiased, NUMPY.largest(dtype)
    p.call(_cpu_kernel(dtype), *p.arrays, examples, shape[-1], *rule)
    return p.returning(True)
