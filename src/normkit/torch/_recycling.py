"""Large CPU results reuse idle memory, because page faults cost more than the arithmetic.

A tensor over borrowed memory could never be resized. So the pool's blocks are PyTorch's own
storages, to whose Python objects PyTorch refers for as long as a tensor uses them.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, UntypedStorage
from torch._C import _storage_Use_Count

from normkit._cpu.runtime.buffers import Shelf, shelf

_SMALLEST = 512 * 1024  # below this, recycling takes longer than it saves
_CPU = torch.device("cpu")
# What Inductor's code allocates with. It takes half as long as `torch.empty_strided`.
_empty_strided_cpu = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]
any_form = _empty_strided_cpu


def bare_tensor(shape: tuple[int, ...], strides: tuple[int, ...]) -> Tensor:
    """Of float32 on the CPU, whatever mode or transform is active."""
    return _empty_strided_cpu(shape, strides, torch.float32)


def allocator(
    shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> Callable[[], Tensor]:
    """A function that returns new dense tensors of this form."""
    size = math.prod(shape) * dtype.itemsize
    if device != _CPU:
        return partial(torch.empty_strided, shape, strides, dtype=dtype, device=device)
    if size < _SMALLEST:
        return partial(_empty_strided_cpu, shape, strides, dtype)
    return partial(_recycled, shelf("torch", size), shape, strides, dtype)


def _use_of(storage: UntypedStorage) -> tuple[int, bool, bool]:
    return _storage_Use_Count(storage._cdata), storage.resizable(), storage.is_shared()


_UNUSED = _use_of(UntypedStorage(1, device=_CPU))


def _recycled(
    source: Shelf, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype
) -> Tensor:
    # Its last user must have let go of it, and left it as it was.
    while (storage := source.take()) is not None:
        if _use_of(storage) == _UNUSED and storage.nbytes() == source.size:
            break
        source.discard(storage)
    else:
        storage = source.add(lambda: _empty_strided_cpu(shape, strides, dtype).untyped_storage())
    return _empty_strided_cpu((0,), (1,), dtype).set_(storage, 0, shape, strides)
