"""Large CPU results reuse idle memory, because page faults cost more than the arithmetic.

A tensor over borrowed memory could never be resized. So the pool gets PyTorch's own storages, each
when the tensor that was made on it dies, and a storage is reused only if nothing else holds it.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from normkit._cpu.buffers import Shelf, shelf

_SMALLEST = 512 * 1024  # below this, recycling takes longer than it saves
_CPU = torch.device("cpu")
# What Inductor's code allocates with. It takes half as long as `torch.empty_strided`.
_empty_strided_cpu = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]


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


def _holders(storage: UntypedStorage) -> tuple[int, int]:
    """How many references to a storage there are, in C++ and in Python."""
    return torch._C._storage_Use_Count(storage._cdata), sys.getrefcount(storage)


def _use_of(storage: UntypedStorage) -> tuple[Any, ...]:
    return _holders(storage), storage.resizable(), storage.is_shared()


def _unused() -> tuple[Any, ...]:
    """What `_use_of` says of a storage that only the caller's variable holds."""
    storage = UntypedStorage(1, device=_CPU)
    return _use_of(storage)


_UNUSED = _unused()


def _recycled(
    source: Shelf, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype
) -> Tensor:
    storage = source.take()
    # Its last user must have let go of it, and left it as it was.
    if storage is not None and _use_of(storage) == _UNUSED and storage.nbytes() == source.size:
        tensor = _empty_strided_cpu((0,), (1,), dtype).set_(storage, 0, shape, strides)
    else:
        tensor = _empty_strided_cpu(shape, strides, dtype)
        storage = tensor.untyped_storage()
    source.lend(storage, tensor)
    return tensor
