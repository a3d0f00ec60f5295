"""Moves running statistics on in place, by normkit's rule for empty and non-finite batches."""

from __future__ import annotations

from operator import getitem
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.compiler import is_dynamo_compiling, is_exporting

from normkit._calls.operation import prepare, validating
from normkit._calls.running import tracking, updater
from normkit._core.operands import INPUTS, RUNNING, Inputs
from normkit._native.memo import Memo
from normkit._native.program import Program
from normkit.torch._context import direct, needs_graph, unwrapped, watched
from normkit.torch._eager import differentiable
from normkit.torch._repeats import is_repeat
from normkit.torch._tensors import ARRAYS, NUMPY_DTYPES
from normkit.torch._traced import update


class Running(NamedTuple):
    mean: Tensor
    var: Tensor
    batches: Tensor | None
    missed: Tensor | None
    momentum: float | None  # None weights all batches equally, and needs `batches`


def running_of(
    mean: Any, var: Any, batches: Any, momentum: Any, missed: Any = None
) -> Running | None:
    if mean is None or var is None:
        if mean is not None or var is not None:
            got = "running_var" if mean is None else "running_mean"
            raise ValueError(f"got only {got}: expected both running statistics, or neither")
        return None
    if momentum is not None and not 0 <= momentum <= 1:
        raise ValueError(f"momentum must be from 0 to 1, got {momentum!r}")
    return Running(
        mean, var, batches, missed, 0.0 if momentum is None and batches is None else momentum
    )


def tracked_on_gpu(options: tuple[Any, ...], inputs: tuple[Any, ...], running: Running) -> Any:
    """Batch norm's y, by kernels that `track` as well. None if the call has to take two steps."""
    if is_dynamo_compiling() or watched() or is_repeat(running.mean):
        return None
    way = tuple(options), running.momentum is None, torch.is_grad_enabled()
    return _TRACKED.call(*way, running[:-1] + inputs, running)


def _first_tracked(*arguments: Any) -> Any:
    options, cumulative, _, tensors, running = arguments
    buffers, inputs = running[:-1], Inputs(*tensors[len(RUNNING) :])
    device = inputs.x.device
    if not direct(tensors) or running.mean.device != device or (arrays := ARRAYS[device]) is None:
        return None
    inputs = Inputs(*map(unwrapped, inputs))
    operation, accepted = prepare(arrays, options, inputs)
    if (forward := tracking(operation, buffers, cumulative, True)) is None:
        return None
    if needs_graph(*inputs):
        forward = differentiable(forward, True, inputs.skip is not None)
    if accepted.mask is not inputs.mask:
        forward = validating(arrays, forward)
    p = Program(len(RUNNING) + len(INPUTS))
    y = p.call(getitem, p.call(forward, Inputs(*p.arrays[len(RUNNING) :]), p.extra), 0)
    _TRACKED.teach(program := p.returning(y), *arguments)
    return program(buffers + inputs, running)


_TRACKED = Memo(_first_tracked)


def track(running: Running, fields: Tensor) -> None:
    """Take in the fields of batch or instance norm's moments, unless a checkpoint repeats them."""
    buffers, momentum = (fields, *running[:-1]), running.momentum
    if is_dynamo_compiling() or type(fields) is FunctionalTensor:
        import normkit.torch._in_graph as in_graph

        if not is_exporting():
            buffers = in_graph.first_time(fields.detach(), running.mean), *buffers[1:]
        in_graph.update(*buffers, momentum)
    elif watched():
        update(*buffers, momentum)
    elif not is_repeat(running.mean):
        _UPDATES.call(buffers, momentum)


def _update_unwatched(buffers: tuple[Any, ...], momentum: Any) -> None:
    device, program = buffers[0].device, None
    if direct(buffers) and ARRAYS[device] is not None and all(_on(device, t) for t in buffers):
        program = updater(ARRAYS[device], buffers, True, momentum is None)
    if program is None:
        update(*buffers, momentum)  # type: ignore[call-arg]
    else:
        _UPDATES.teach(program, buffers, momentum)
        program(buffers, momentum)


_UPDATES = Memo(_update_unwatched)


def _on(device: torch.device, buffer: Tensor | None) -> bool:
    return buffer is None or (
        buffer.device == device and buffer.layout is torch.strided and buffer.dtype in NUMPY_DTYPES
    )
