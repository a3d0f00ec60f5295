"""Moves running statistics on in place, by normkit's rule for empty and non-finite batches."""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from normkit import _cuda
from normkit._calls.running import advance, cpu_program, over_examples
from normkit._math.moments import Moments
from normkit._native.memo import Memo
from normkit._native.program import Compiled
from normkit.torch._context import direct, watched
from normkit.torch._tensors import ARRAYS, NUMPY_DTYPES, check_memory, check_tensor

_WIDE, _HALVES = (torch.float32, torch.float64), (torch.float16, torch.bfloat16)
_NO_COUNTER = np.zeros((), np.int64)  # written to, and never read


class Running(NamedTuple):
    mean: Tensor
    var: Tensor
    batches: Tensor | None
    momentum: float | None  # None weights all batches equally, and needs `batches`


def running_of(mean: Any, var: Any, batches: Any, momentum: Any) -> Running | None:
    if mean is None or var is None:
        if mean is not None or var is not None:
            got = "running_var" if mean is None else "running_mean"
            raise ValueError(f"got only {got}: expected both running statistics, or neither")
        return None
    if momentum is not None and not 0 <= momentum <= 1:
        raise ValueError(f"momentum must be from 0 to 1, got {momentum!r}")
    return Running(mean, var, batches, 0.0 if momentum is None and batches is None else momentum)


def track(running: Running, fields: Tensor) -> None:
    """Take in the fields of batch or instance norm's moments."""
    mean, var, batches, momentum = running
    buffers = fields, mean, var, batches
    if is_dynamo_compiling():
        import normkit.torch._in_graph as in_graph

        in_graph.update(*buffers, momentum)
    elif watched():
        update(*buffers, momentum)
    else:
        _UPDATES.call(buffers, momentum)


def _update_unwatched(buffers: tuple[Any, ...], momentum: Any) -> None:
    fields, mean, var, batches = buffers
    if not direct(buffers) or not _kernel_takes(*buffers):
        update(fields, mean, var, batches, momentum)
        return
    arrays, dtype = ARRAYS[fields.device], NUMPY_DTYPES[mean.dtype]
    for buffer in buffers:
        if buffer is not None:
            check_memory(buffer)
    if fields.is_cuda:
        kernel = _cuda.running_kernel(dtype, arrays.device.index)
        kernel(arrays.addresses(buffers), mean.numel(), momentum, True, arrays.stream())
        return
    program = cpu_program(dtype, fields.shape, True, momentum is None)
    if batches is None:
        program = partial(_uncounted, program)
    _UPDATES.teach(program, buffers, momentum)
    program(buffers, momentum)


_UPDATES = Memo(_update_unwatched)


def _uncounted(program: Compiled, buffers: tuple[Any, ...], momentum: Any) -> None:
    program((*buffers[:3], _NO_COUNTER), momentum)


def _kernel_takes(fields: Tensor, mean: Tensor, var: Tensor, batches: Tensor | None) -> bool:
    device, dtype = fields.device, mean.dtype
    return (
        ARRAYS[device] is not None
        and (dtype in _WIDE or (dtype in _HALVES and fields.is_cuda))
        and var.dtype is dtype
        and mean.device == var.device == device
        and mean.stride() == var.stride() == (1,)
        and fields.shape[-1] == mean.numel() == var.numel()
        and (fields.ndim == 2 or fields.is_cpu)
        and fields.numel() > 0
        and fields.is_contiguous()
        and (batches is None or (batches.device == device and batches.dtype is torch.int64))
    )


@torch.no_grad()
def update(fields: Tensor, mean: Any, var: Any, batches: Any, momentum: Any) -> None:
    """`track` in PyTorch's own operations."""
    for name, buffer in (("running_mean", mean), ("running_var", var)):
        check_tensor(name, buffer, None if getattr(buffer, "is_mps", False) else fields.device)
        if not buffer.is_floating_point():
            raise TypeError(f"{name} has dtype {buffer.dtype}: expected floats, which it will hold")
    moments, of_batch = unpack(fields), fields.ndim == 2
    if not of_batch:
        moments = over_examples(moments, unbiased=True)
    buffers = mean, var, batches
    mean, var, batches = (b if b is None else b.to(fields.device) for b in buffers)
    values = advance(mean, var, batches, moments, momentum, unbiased=of_batch)
    for buffer, value in zip(buffers, values, strict=True):
        if buffer is not None:
            buffer.copy_(value)


def unpack(fields: Tensor) -> Moments:
    count, mean, mean_rest, var = fields.unbind()
    return Moments(count.long(), mean, var, mean_rest)
