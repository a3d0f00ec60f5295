"""Recycles the memory of large results, because page faults cost more than the arithmetic.

An array's base is a lease on a block. Every view keeps the lease alive, and its death returns the
block. That can happen in any thread and inside any other function here, so nothing takes a lock.
"""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np

_SMALLEST = 64 * 1024  # below this, malloc keeps freed memory itself
MOST_IDLE = 2**30
_ALWAYS_ALLOWED = 64 * 2**20
_PAGE = 4096
_SIZE_BITS = 5  # sizes are rounded up by at most 1/16, so that similar shapes share blocks


class _Pool:
    def __init__(self) -> None:
        # (address, owner) by size
        self.idle: dict[int, list[tuple[int, np.ndarray]]] = {}
        self.idle_bytes = self.leased_bytes = 0
        self.limit = _ALWAYS_ALLOWED

    def take(self, size: int) -> tuple[int, np.ndarray]:
        try:
            block = self.idle[size].pop()
            self.idle_bytes -= size
        except (KeyError, IndexError):
            owner = np.empty(size + _PAGE, np.uint8)
            block = -(-owner.ctypes.data // _PAGE) * _PAGE, owner
            # A program that never held much at once has no use for a large pool.
            self.limit = min(MOST_IDLE, max(self.limit, 2 * (self.leased_bytes + size)))
        self.leased_bytes += size
        return block

    def give(self, size: int, block: tuple[int, np.ndarray]) -> None:
        self.leased_bytes -= size
        if size <= self.limit:
            self.idle.setdefault(size, []).append(block)
            self.idle_bytes += size
            if self.idle_bytes > self.limit:
                self.shrink(self.limit, spare=size)

    def shrink(self, limit: int, spare: int = 0) -> None:
        """Free idle blocks, the largest first, and those of the size in use last."""
        for size in sorted(self.idle.copy(), key=lambda size: (size == spare, -size)):
            while self.idle_bytes > limit:
                try:
                    self.idle[size].pop()
                except IndexError:
                    break
                self.idle_bytes -= size


_pool = _Pool()


def allocator(
    shape: tuple[int, ...], dtype: np.dtype, strides: tuple[int, ...]
) -> Callable[[], np.ndarray]:
    """A function that returns new dense arrays of this form."""
    size = math.prod(shape) * dtype.itemsize
    if size >= _SMALLEST:
        step = 1 << size.bit_length() - _SIZE_BITS
        return partial(_recycled, _lease_type(-(-size // step) * step), shape, dtype, strides)
    if list(strides) == sorted(strides, reverse=True) or size == 0:
        return partial(np.empty, shape, dtype)
    return lambda: np.ndarray(shape, dtype, None, 0, strides)


@cache
def _lease_type(size: int) -> Any:
    class Lease(ctypes.Array):
        _type_, _length_ = ctypes.c_char, size
        __slots__ = ("block",)
        block: tuple[int, np.ndarray]

        def __del__(self, give: Any = _pool.give) -> None:
            give(size, self.block)

    return Lease


def _recycled(kind: Any, shape: tuple[int, ...], dtype: np.dtype, strides: Any) -> np.ndarray:
    block = _pool.take(kind._length_)
    lease = kind.from_address(block[0])
    lease.block = block
    return np.ndarray(shape, dtype, lease, 0, strides)


def release_memory() -> int:
    """Give idle result buffers back to the system.

    normkit reuses the memory of CPU results of 64 KiB or more once no array refers to it. It keeps
    at most 1 GiB idle, and no more than 64 MiB or twice what was ever in use at once.

    Returns:
        The number of bytes released.
    """
    before = _pool.idle_bytes
    _pool.shrink(0)
    _pool.limit = _ALWAYS_ALLOWED
    return before - _pool.idle_bytes
