"""Large CPU results reuse idle memory, because page faults cost more than the arithmetic.

A tensor over borrowed memory could never be resized. So the pool gets PyTorch's own storages, each
when the tensor that was made on it dies, and a storage is reused only if nothing else holds it.
"""

from __future__ import annotations

import math
import sys
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from normkit._cpu.buffers import _pool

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
    return partial(_recycled, size, shape, strides, dtype)


def _holders(block: tuple[Any, Any]) -> tuple[int, int]:
    """How many references to a block's storage there are, in C++ and in Python."""
    return torch._C._storage_Use_Count(block[1]._cdata), sys.getrefcount(block[1])


_ONLY_THE_POOL = _holders((0, UntypedStorage(0, device=_CPU)))
_leases: dict[int, weakref.ref[Tensor]] = {}


def _reusable(block: tuple[Any, Any], size: int) -> bool:
    """Whether its last user has let go of a storage, and left it as it was."""
    if not isinstance(block[1], UntypedStorage) or _holders(block) != _ONLY_THE_POOL:
        return False
    storage = block[1]
    return storage.nbytes() == size and storage.resizable() and not storage.is_shared()


def _recycled(
    size: int, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype
) -> Tensor:
    shelf = size | 1  # NumPy's blocks have even sizes, so the two kinds never mix
    block: Any = _pool.take(shelf)
    if _reusable(block, size):
        tensor = _empty_strided_cpu((0,), (1,), dtype).set_(block[1], 0, shape, strides)
    else:
        tensor = _empty_strided_cpu(shape, strides, dtype)
        block = 0, tensor.untyped_storage()

    def give_back(lease: Any, leases: Any = _leases, give: Any = _pool.give) -> None:
        del leases[id(lease)]
        give(shelf, block)

    lease = weakref.ref(tensor, give_back)
    _leases[id(lease)] = lease
    return tensor
