"""What a drop-in has to do to behave as PyTorch's own norms do."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, strided
from torch._C import _is_tracing
from torch._prims_common import suggest_memory_format
from torch.compiler import is_dynamo_compiling, is_exporting

from normkit._core.options import with_epilogue
from normkit.torch._context import TRACEABLE, making_graph
from normkit.torch._route import FIELDS_ONLY, route
from normkit.torch._running import Running, track, tracked_on_gpu
from normkit.torch._unfused import Epilogue

_CUDA_HAS_KERNELS = torch.version.hip is None
_AUTOCAST_TO_FLOAT32 = {
    name: torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", "AutocastCUDA")
    for name in ("layer_norm", "rms_norm", "group_norm")
}


def left_to_pytorch(x: Any, weight: Any) -> bool:
    """Whether PyTorch's own norm serves a call better, if it has the call's options.

    It knows other devices, layouts and tensor subclasses. What is traced or exported has to run
    without Python, and tools that rewrite it look for PyTorch's operators.
    """
    return (
        type(x) not in TRACEABLE
        or type(weight) not in TRACEABLE
        or x is None
        or not (x.is_cpu or (x.is_cuda and _CUDA_HAS_KERNELS))
        or x.is_nested
        or x.layout is not strided
        or x.is_quantized
        or is_exporting()
        or (not is_dynamo_compiling() and (_is_tracing() or making_graph()))
    )


def autocast(name: str, x: Tensor) -> Tensor:
    if x.is_cuda and _AUTOCAST_TO_FLOAT32[name] and torch.is_autocast_enabled("cuda"):
        return x if x.dtype == torch.float64 else x.float()
    return x


def standard_layout(x: Tensor) -> Tensor:
    """Contiguous or channels-last, as PyTorch's result would be: callers may `view` it."""
    return x if x.is_contiguous() else x.contiguous(memory_format=suggest_memory_format(x))


def row_layout(x: Tensor, centers: bool) -> Tensor:
    """That of the result of PyTorch's layer or RMS norm. Kernels step over gaps between rows."""
    if x.is_contiguous():
        return x
    steps = x.stride()
    if steps[-1] == 1 and all(steps[axis] >= steps[axis + 1] for axis in range(x.ndim - 1)):
        return x
    return x.contiguous() if centers or x.is_cuda else standard_layout(x)


def over_channels(
    name: str,
    x: Tensor,
    weight: Any,
    bias: Any,
    eps: float,
    mask: Any,
    running: Running | None,
    epilogue: Epilogue | None,
) -> Tensor:
    """Batch or instance norm by x's own statistics, which the running ones then take in."""
    options: Any = name, 1, eps
    inputs: Any = x, weight, bias, mask
    if epilogue:
        options, inputs = with_epilogue(options, inputs, *epilogue)
    if running is None:
        return route(options, None, None, False, inputs, None)
    return tracked(options, inputs, running)


def tracked(options: tuple[Any, ...], inputs: tuple[Any, ...], running: Running) -> Tensor:
    if inputs[0].is_cuda and (y := tracked_on_gpu(options, inputs, running)) is not None:
        return y
    y, saved = route(options, None, None, FIELDS_ONLY, inputs, None)
    track(running, saved.fields)
    return y


def by_running(
    x: Tensor,
    weight: Any,
    bias: Any,
    eps: float,
    mask: Any,
    mean: Any,
    var: Any,
    epilogue: Epilogue | None,
) -> Tensor:
    if mean is None or var is None:
        raise ValueError("running_mean or running_var is None: expected both, in evaluation mode")
    options: Any = "batch_norm", 1, eps
    inputs: Any = x, weight, bias, mask, None, mean, var
    if epilogue:
        options, inputs = with_epilogue(options, inputs, *epilogue)
    return route(options, None, None, False, inputs, None)
