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
_estimate, _blend = map(register_jitable(error_model="numpy"), (running.estimate, running.blend))


def _advance_in_place(
    fields: Any,
    mean: Any,
    var: Any,
    batches: Any,
    missed: Any,
    examples: int,
    channels: int,
    momentum: float,
    unbiased: bool,
    largest: float,
) -> None:
    """Batch norm's moments count as those of one example."""
    arrays, rule = (fields, mean, var, missed), (momentum, batches[0], unbiased, largest)
    if momentum == _CUMULATIVE:
        updated = _advance_channels(arrays, examples, channels, rule, True)
        for c in range(0 if updated else channels):  # no channel misses a batch that is not counted
            missed[c] -= 1
    elif examples == 1:  # knowing this, LLVM works on vectors of channels
        updated = _advance_channels(arrays, 1, channels, rule, False)
    else:
        updated = _advance_channels(arrays, examples, channels, rule, False)
    batches[0] += updated > 0


@register_jitable(error_model="numpy", forceinline=True)
def _advance_channels(
    arrays: Any, examples: int, channels: int, rule: Any, cumulative: bool
) -> int:
    """How many were updated."""
    (fields, mean, var, missed), (momentum, batches, unbiased, largest) = arrays, rule
    field, updated = examples * channels, 0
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
        if cumulative:
            missed[c] *= 0 <= missed[c] <= batches
            momentum = 1 / (batches - missed[c] + 1)
        new_mean, mean_fits = _blend(mean[c], new_mean, momentum, largest)
        new_var, var_fits = _blend(var[c], new_var, momentum, largest)
        usable = (used > 0) & mean_fits & var_fits
        if usable:
            mean[c], var[c] = new_mean, new_var
        elif cumulative:
            missed[c] += 1
        updated += usable
    return updated


@cache
def _cpu_kernel(dtype: np.dtype) -> Callable[..., None]:
    stored = numba.from_dtype(dtype)
    buffers = map(Buffer, (numba.float64, stored, stored, numba.int64, numba.int64))
    sizes = numba.int64, numba.int64
    signature = numba.void(*buffers, *sizes, numba.float64, numba.bool_, numba.float64)
    return compiled(numba.njit, _advance_in_place, signature, **OPTIONS).get_overload(signature)


def cpu_program(
    dtype: np.dtype, shape: tuple[int, ...], unbiased: bool, cumulative: bool, counted: bool
) -> Compiled:
    """`running.advance` in place, for float32 or float64 statistics. It returns True.

    It takes `(fields, mean, var, batches, missed)` and the momentum, and checks nothing. These are
    dense arrays or tensors: batch or instance norm's `Saved.fields`, which have this shape, and
    `RUNNING`. `batches` is used only if `counted`, and `missed` only if `cumulative`.
    """
    p, (_, *examples, channels) = Program(5), shape
    *statistics, batches, missed = p.arrays
    sizes = math.prod(examples), channels
    rule = _CUMULATIVE if cumulative else p.extra, unbiased, float(np.finfo(dtype).max)
    counters = batches if counted else _NO_COUNTER, missed if cumulative else _NO_COUNTER
    p.call(_cpu_kernel(dtype), *statistics, *counters, *sizes, *rule)
    return p.returning(True)
