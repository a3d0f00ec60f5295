"""Tensors as the kernels' `Arrays`."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from normkit import _cuda
from normkit._core.arrays import Arrays, Form, Marker
from normkit._core.backend import FLOAT_NAMES, Kernels, Problem, float_dtype
from normkit._core.operands import Inputs
from normkit._core.options import Options
from normkit._core.plan import Plan, make_plan
from normkit._cpu.runtime import marks
from normkit._cpu.runtime.kernels import CpuKernels
from normkit._math.masks import validated
from normkit._math.moments import Moments
from normkit._native.memo import key_function
from normkit._native.views import admit_tensors
from normkit.torch import _recycling
from normkit.torch._graphs.nodes import example_size

_WHOLE = [np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)]
TORCH_DTYPES = {
    dtype: getattr(torch, dtype.name)
    for dtype in (*map(float_dtype, FLOAT_NAMES), *_WHOLE, np.dtype(bool))
}
NUMPY_DTYPES = {theirs: ours for ours, theirs in TORCH_DTYPES.items()}
admit_tensors(Tensor, torch.nn.Parameter, _recycling.bare_tensor)


def check_tensor(name: str, value: Any, device: torch.device | None = None) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(
            f"{name} is a {type(value).__name__}: expected a tensor, as a call takes arrays of one "
            "library on one device"
        )
    if value.is_nested or value.layout != torch.strided:
        layout = "nested" if value.is_nested else value.layout
        raise TypeError(f"{name} is a {layout} tensor: expected a dense one")
    if value.dtype not in NUMPY_DTYPES:
        raise TypeError(
            f"{name} has dtype {value.dtype}: expected float64, float32, float16, bfloat16, "
            "integers or booleans"
        )
    if device is not None and value.device != device:
        raise ValueError(f"{name} is on {value.device}: expected {device}, where x is")


def misaligned(value: Any) -> bool:
    """Whether a tensor starts between two elements' addresses, as one over a raw buffer can."""
    dense = isinstance(value, Tensor) and value.layout is torch.strided
    return dense and value.data_ptr() % value.element_size() != 0


def number(value: Any) -> Any:
    """PyTorch takes a tensor without axes wherever it expects a number."""
    constant = isinstance(value, Tensor) and not value.ndim and not value.requires_grad
    return value.item() if constant else value


def form_of(tensor: Tensor) -> Form:
    shape, strides = (tuple(map(example_size, each)) for each in (tensor.shape, tensor.stride()))
    return _real_form(shape, strides, tensor.dtype, tensor.is_neg())


@lru_cache(256)
def _real_form(
    shape: tuple[int, ...], steps: tuple[int, ...], kind: torch.dtype, negated: bool
) -> Form:
    dtype = NUMPY_DTYPES[kind]
    return Form(shape, tuple([step * dtype.itemsize for step in steps]), dtype, not negated)


def plan_of(options: Options, inputs: Any) -> Plan:
    """Checks a call on tensors of any kind. Where sizes are symbolic, the plan has examples."""
    check_tensor("x", inputs.x)
    for name, value in inputs._asdict().items():
        if value is not None:
            check_tensor(name, value, inputs.x.device)
    return make_plan(options, Inputs(*(t if t is None else form_of(t) for t in inputs)))


def unpack(fields: Tensor) -> Moments:
    """From the array that kernels write."""
    count, mean, mean_rest, var = fields.unbind()
    return Moments(count.long(), mean, var, mean_rest)


class TensorArrays(Arrays):
    needs_marks = False

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device, self.gpu = device, device.index if device.type == "cuda" else None

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrays_on, (self.device,)

    def kernels(self, problem: Problem) -> Kernels:
        if self.gpu is not None:
            return _cuda.kernels_for(problem, self.gpu)
        return CpuKernels(problem, torch.get_num_threads)

    def marker(self, forms: dict[str, Form], compute: np.dtype, gaps: tuple[int, int]) -> Marker:
        """Only for the CPU. Inference tensors on a GPU are copied."""
        return marks.marker(self, forms, gaps)

    def accept(self, name: str, value: Any) -> Tensor:
        check_tensor(name, value, self.device)
        return value

    def fingerprint(self, values: tuple[Any, ...]) -> Hashable | None:
        return key_function()(values, None)

    def form(self, array: Tensor) -> Form:
        check_memory(array)
        return _real_form(tuple(array.shape), array.stride(), array.dtype, array.is_neg())

    def allocator(self, form: Form) -> Callable[[], Tensor]:
        strides = tuple(stride // form.dtype.itemsize for stride in form.strides)
        return _recycling.allocator(form.shape, strides, TORCH_DTYPES[form.dtype], self.device)

    def stride_unit(self, dtype: np.dtype) -> int:
        return dtype.itemsize

    def any_form(self, dtype: np.dtype) -> tuple[Callable[..., Tensor], Any]:
        """Not from the pool, where a storage serves only its very size."""
        return _recycling.any_form, TORCH_DTYPES[dtype]

    def empty(self, form: Form) -> Tensor:
        return self.allocator(form)()

    def copy(self, target: Tensor, source: Tensor) -> None:
        target.copy_(source.detach())

    def valid(self, mask: Tensor) -> Tensor:
        if mask.is_cpu:
            return validated(mask, torch.equal)
        # Looking at the values would make the host wait, so the GPU checks them, like indices.
        valid = mask == 1
        torch._assert_async((valid == mask).all(), "mask holds other values than 0 and 1")
        return valid

    def addresses(self, buffers: tuple[Any, ...]) -> tuple[int, ...]:
        return tuple([0 if t is None else t.data_ptr() for t in buffers])

    def overlap(self, first: Tensor, second: Tensor) -> bool:
        """Most tensors are told apart by their storages, which is quicker."""
        a, b = first.untyped_storage(), second.untyped_storage()
        near = -a.nbytes() < a.data_ptr() - b.data_ptr() < b.nbytes()
        return near and super().overlap(first, second)

    def writable(self, array: Tensor) -> bool:
        return not array.is_inference() or torch.is_inference_mode_enabled()

    def stream(self) -> int:
        return torch._C._cuda_getCurrentRawStream(self.device.index)


def check_memory(tensor: Tensor) -> None:
    """Once for each fingerprint, which tells whether a tensor has memory."""
    if tensor.numel() and tensor.data_ptr() <= tensor.storage_offset() * tensor.element_size():
        raise ValueError(
            f"got a tensor of shape {tuple(tensor.shape)} whose storage was freed: expected data"
        )


def has_kernels(device: torch.device) -> bool:
    """AMD's GPUs go by the name "cuda" too."""
    return device.type == "cpu" or (device.type == "cuda" and torch.version.hip is None)


class _Devices(dict[torch.device, TensorArrays | None]):
    def __missing__(self, device: torch.device) -> TensorArrays | None:
        return self.setdefault(device, TensorArrays(device) if has_kernels(device) else None)


ARRAYS: dict[torch.device, Any] = _Devices()


def _arrays_on(device: torch.device) -> TensorArrays:
    return ARRAYS[device]
