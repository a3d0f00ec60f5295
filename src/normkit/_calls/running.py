"""Finds the kernel that moves running statistics on in place, where their forms allow one."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from normkit._arrays.host import HOST
from normkit._core.arrays import Arrays
from normkit._core.backend import FLOAT32, FLOAT64, FLOAT_NAMES, Array
from normkit._core.layout import dense, fits
from normkit._cpu.runtime.running import cpu_program
from normkit._cuda import running_kernel
from normkit._math.namespace import NAMESPACES
from normkit._native.memo import Memo, remember
from normkit._native.program import Compiled


def updater(
    arrays: Arrays, gpu: int | None, buffers: tuple[Array, ...], unbiased: bool, cumulative: bool
) -> Compiled | None:
    """The program that takes such buffers and the momentum, and returns True. Or None.

    The buffers are arrays of `arrays`, which is on the GPU with that ordinal or else on the host:
    the fields of batch or instance norm's moments, the mean, the variance, and the counter or None.
    """
    forms: list[Any] = [None if buffer is None else arrays.form(buffer) for buffer in buffers]
    fields, mean, var, batches = forms
    statistic, of_batch = dense(fields.shape[-1:], mean.dtype), len(fields.shape) == 2
    counter = batches and dense(batches.shape, np.dtype(np.int64))
    if not (
        math.prod(fields.shape)
        and fits(fields, dense(fields.shape, FLOAT64))
        and all(each.shape == statistic.shape and fits(each, statistic) for each in (mean, var))
        and (batches is None or (math.prod(batches.shape) == 1 and fits(batches, counter)))
    ):
        return None
    if gpu is None:
        if mean.dtype not in (FLOAT32, FLOAT64):
            return None
        return cpu_program(mean.dtype, fields.shape, unbiased, cumulative, batches is not None)
    if not of_batch or mean.dtype.name not in FLOAT_NAMES:
        return None
    kernel, (channels,) = running_kernel(mean.dtype, gpu), statistic.shape

    def launch(buffers: tuple[Array, ...], momentum: float | None) -> bool:
        kernel(arrays.addresses(buffers), channels, momentum, unbiased, arrays.stream())
        return True

    return launch


def advanced_in_place(
    saved: Any, mean: Array, var: Array, batches: Array, momentum: float | None, unbiased: bool
) -> bool:
    """`running.advance` as one kernel on a layer's NumPy or CuPy arrays, if these allow it."""
    fields: Any = getattr(saved, "fields", None)
    buffers = fields, mean, var, batches
    if type(mean) is np.ndarray:
        return _ON_HOST.call(unbiased, buffers, momentum)
    if len(set(map(type, buffers))) > 1 or NAMESPACES[type(mean)].name != "CuPy":
        return False
    arrays, gpu = saved.operation.arrays, fields.data.device_id
    program = arrays.prepared.get(key := (updater, unbiased, arrays.fingerprint(buffers)))
    if program is None and all(buffer.data.device_id == gpu for buffer in buffers):
        program = updater(arrays, gpu, buffers, unbiased, momentum is None)
        remember(arrays.prepared, key, program)
    return program is not None and program(buffers, momentum)


def _advanced_on_host(unbiased: bool, buffers: tuple[Any, ...], momentum: float | None) -> bool:
    if not all(type(buffer) is np.ndarray and HOST.writable(buffer) for buffer in buffers):
        return False
    if (program := updater(HOST, None, buffers, unbiased, momentum is None)) is None:
        return False
    _ON_HOST.teach(program, unbiased, buffers, momentum)
    return program(buffers, momentum)


_ON_HOST = Memo(_advanced_on_host)
