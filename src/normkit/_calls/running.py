"""Finds the kernel that moves running statistics on in place, where their forms allow one."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from normkit._arrays.host import HOST
from normkit._calls.operation import Operation
from normkit._core.arrays import Arrays, Form
from normkit._core.backend import FLOAT32, FLOAT64, FLOAT_NAMES, Array, Rule
from normkit._core.layout import dense, fits
from normkit._core.operands import RUNNING, names
from normkit._cpu.runtime.running import cpu_program
from normkit._native.memo import Memo, remember
from normkit._native.program import Compiled


def _fit(fields: Form, mean: Form, var: Form, batches: Form | None, missed: Form | None) -> bool:
    statistic = dense(fields.shape[-1:], mean.dtype)
    counter: Any = batches and dense(batches.shape, np.dtype(np.int64))
    return (
        0 not in fields.shape
        and mean.dtype.name in FLOAT_NAMES
        and fits(fields, dense(fields.shape, FLOAT64))
        and all(each.shape == statistic.shape and fits(each, statistic) for each in (mean, var))
        and (batches is None or (math.prod(batches.shape) == 1 and fits(batches, counter)))
        and (missed is None or missed == dense(statistic.shape, np.dtype(np.int64)))
    )


def updater(
    arrays: Arrays, buffers: tuple[Array, ...], unbiased: bool, cumulative: bool
) -> Compiled | None:
    """The program that takes such buffers and the momentum, and returns True. Or None.

    The buffers are the fields of batch or instance norm's moments, and then `RUNNING`.
    """
    forms: list[Any] = [None if buffer is None else arrays.form(buffer) for buffer in buffers]
    (fields, mean, _, batches, missed), gpu = forms, arrays.gpu
    if not _fit(*forms):
        return None
    if gpu is None:
        if mean.dtype not in (FLOAT32, FLOAT64) or (cumulative and missed is None):
            return None
        return cpu_program(mean.dtype, fields.shape, unbiased, cumulative, batches is not None)
    if len(fields.shape) > 2:
        return None
    from normkit._cuda.runtime import launch

    rule = Rule(mean.dtype, cumulative, unbiased)
    kernel = launch.updater(launch.open_device(gpu), rule, *mean.shape)

    def update(buffers: tuple[Array, ...], momentum: float | None) -> bool:
        kernel((*arrays.addresses(buffers), momentum or 0.0), arrays.stream())
        return True

    return update


def tracking(
    operation: Operation, running: tuple[Array, ...], cumulative: bool, unbiased: bool
) -> Compiled | None:
    """Batch norm's program on a GPU that also updates the `RUNNING` arrays, if these allow it.

    It takes the inputs, and those arrays with the momentum. It keeps a `Saved`, and launches no
    kernel for the update.
    """
    arrays, plan = operation.arrays, operation.plan
    key = operation, cumulative, unbiased, (fingerprint := arrays.fingerprint(running))
    if program := arrays.prepared.get(key):
        return program
    try:
        named = zip(names(RUNNING), running, strict=True)
        forms: list[Any] = [a if a is None else arrays.form(arrays.accept(n, a)) for n, a in named]
    except (TypeError, ValueError):  # the update on its own says what is wrong
        return None
    if not (plan.options.norm.over_batch and plan.moments) or 0 in plan.y.shape:
        return None
    if plan.problem.sets > 1 or not _fit(plan.moments, *forms):
        return None
    program = operation.program(True, False, None, Rule(forms[0].dtype, cumulative, unbiased))
    remember(arrays.prepared, fingerprint and key, program)
    return program


def advanced_in_place(
    saved: Any, running: tuple[Array, ...], momentum: float | None, unbiased: bool
) -> bool:
    """`running.advance` as one kernel on a layer's NumPy arrays, if these allow it."""
    buffers = (getattr(saved, "fields", None),) + running  # noqa: RUF005  (unpacking is slower)
    return type(running[0]) is np.ndarray and _ON_HOST.call(unbiased, buffers, momentum)


def _advanced_on_host(unbiased: bool, buffers: tuple[Any, ...], momentum: float | None) -> bool:
    needed = buffers if momentum is None else buffers[:-1]
    if not all(type(buffer) is np.ndarray and HOST.writable(buffer) for buffer in needed):
        return False
    if (program := updater(HOST, buffers, unbiased, momentum is None)) is None:
        return False
    _ON_HOST.teach(program, unbiased, buffers, momentum)
    return program(buffers, momentum)


_ON_HOST = Memo(_advanced_on_host)
