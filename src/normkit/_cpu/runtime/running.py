"""The update of running statistics in host memory, in place and as one compiled call."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numba
import numpy as np
from numba.extending import register_jitable

from normkit._cpu.simd.compile import OPTIONS, compiled
from normkit._math import running
from normkit._native.program import Compiled, Program
from normkit._native.views import Buffer

_CUMULATIVE = -1.0  # stands for momentum=None in compiled code
_NO_COUNTER = np.zeros((), np.int64)  # written to, and never read
_estimate, _blend, _is_counted = map(
    register_jitable(error_model="numpy"), (running.estimate, running.blend, running.is_counted)
)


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
    batches[0] += _is_counted(updated > 0, spoilt > 0, starting)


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
            own_var, enough = _estimate(count, own_var, unbiased)
            if enough:
                used += 1
                new_mean += own_mean
                new_var += own_var
        if used > 1:
            new_mean, new_var = new_mean / used, new_var / used
        new_mean, mean_fits = _blend(mean[c], new_mean, momentum, largest)
        new_var, var_fits = _blend(var[c], new_var, momentum, largest)
        usable = (used > 0) & mean_fits & var_fits
        if usable:
            mean[c], var[c] = new_mean, new_var
        updated, spoilt = updated + usable, spoilt + ((used > 0) & (not usable))
    return updated, spoilt


@cache
def _cpu_kernel(dtype: np.dtype) -> Callable[..., None]:
    stored = numba.from_dtype(dtype)
    buffers = map(Buffer, (numba.float64, stored, stored, numba.int64))
    sizes = numba.int64, numba.int64
    signature = numba.void(*buffers, *sizes, numba.float64, numba.bool_, numba.float64)
    return compiled(numba.njit, _advance_in_place, signature, **OPTIONS).get_overload(signature)


def cpu_program(
    dtype: np.dtype, shape: tuple[int, ...], unbiased: bool, cumulative: bool, counted: bool
) -> Compiled:
    """`running.advance` in place, for float32 or float64 statistics. It returns True.

    It takes `(fields, mean, var, batches)` and the momentum, and checks nothing. These are dense
    arrays or tensors: batch or instance norm's `Saved.fields`, which have this shape, the running
    statistics and, if `counted`, the int64 counter.
    """
    p, (_, *examples, channels) = Program(4), shape
    *statistics, batches = p.arrays
    sizes = math.prod(examples), channels
    rule = _CUMULATIVE if cumulative else p.extra, unbiased, float(np.finfo(dtype).max)
    p.call(_cpu_kernel(dtype), *statistics, batches if counted else _NO_COUNTER, *sizes, *rule)
    return p.returning(True)
