"""Recycles the memory of large results, because page faults cost more than the arithmetic.

A block is lent to an owner, such as the base of an array, which every view keeps alive. When the
owner dies, a weak reference puts the block back on its shelf. No Python code runs then: it could
run in any thread, and would swallow a KeyboardInterrupt.
"""

from __future__ import annotations

import ctypes
import math
import weakref
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import cache, partial
from operator import attrgetter
from typing import Any

import numpy as np

_SMALLEST = 64 * 1024  # below this, malloc keeps freed memory itself
MOST_BYTES = 2**30  # in blocks that are idle or will come back
_MOST_BLOCKS = 512
_ALWAYS_IDLE = 64 * 2**20
_UNCHECKED = 4 * 2**20
_PAGE = 4096
_SIZE_BITS = 5  # sizes are rounded up by at most 1/16, so that similar shapes share blocks


class _Ticket(weakref.ref):
    """A weak reference to a block's owner. If the ticket is dropped, the block dies with that."""

    __slots__ = ("block", "idle", "size")
    block: Any
    idle: list[_Ticket]
    size: int


class _Pool:
    def __init__(self) -> None:
        self.tickets: dict[int, _Ticket] = {}  # by id, the oldest first
        self.most_in_use = 0
        self.unchecked = 0  # bytes that may be added before all tickets are counted again

    def make_room(self, size: int) -> None:
        """For a new block. A program that never held much at once has no use for a large pool."""
        self.unchecked -= size
        if self.unchecked >= 0:
            return
        tickets = list(self.tickets.values())
        idle = [ticket for ticket in tickets if ticket() is None]
        total, idle_bytes = _bytes(tickets) + size, _bytes(idle)
        self.most_in_use = max(self.most_in_use, total - idle_bytes)
        most_idle = max(_ALWAYS_IDLE, 2 * self.most_in_use) - _UNCHECKED
        for ticket in idle:
            if total <= MOST_BYTES and idle_bytes <= most_idle:
                break
            self.drop(ticket)
            total, idle_bytes = total - ticket.size, idle_bytes - ticket.size
        for ticket in list(self.tickets.values()):
            if total <= MOST_BYTES and len(self.tickets) < _MOST_BLOCKS:
                break
            self.drop(ticket)
            total -= ticket.size
        self.unchecked = min(_UNCHECKED, MOST_BYTES - total)

    def drop(self, ticket: _Ticket) -> None:
        self.tickets.pop(id(ticket), None)
        with suppress(ValueError):  # it is in use
            ticket.idle.remove(ticket)


def _bytes(tickets: list[_Ticket]) -> int:
    return sum(map(attrgetter("size"), tickets))


_pool = _Pool()


class Shelf:
    """The idle blocks of one kind and size."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._idle: list[_Ticket] = []

    def take(self) -> Any:
        """An idle block. If there is none, the caller makes one. `lend` must follow."""
        try:
            ticket = self._idle.pop()
        except IndexError:
            if self.size <= MOST_BYTES:
                _pool.make_room(self.size)
            return None
        _pool.tickets.pop(id(ticket), None)
        return ticket.block

    def lend(self, block: Any, owner: Any) -> None:
        if self.size <= MOST_BYTES:
            ticket = _Ticket(owner, self._idle.append)
            ticket.block, ticket.idle, ticket.size = block, self._idle, self.size
            _pool.tickets[id(ticket)] = ticket


_shelves: weakref.WeakValueDictionary[Hashable, Shelf] = weakref.WeakValueDictionary()


def shelf(kind: str, size: int) -> Shelf:
    return _shelves.setdefault((kind, size), Shelf(size))


def allocator(
    shape: tuple[int, ...], dtype: np.dtype, strides: tuple[int, ...]
) -> Callable[[], np.ndarray]:
    """A function that returns new dense arrays of this form."""
    size = math.prod(shape) * dtype.itemsize
    if size >= _SMALLEST:
        step = 1 << size.bit_length() - _SIZE_BITS
        size = -(-size // step) * step
        return partial(_recycled, shelf("numpy", size), _base_type(size), shape, dtype, strides)
    if list(strides) == sorted(strides, reverse=True) or size == 0:
        return partial(np.empty, shape, dtype)
    return lambda: np.ndarray(shape, dtype, None, 0, strides)


@cache
def _base_type(size: int) -> Any:
    class Lease(ctypes.Array):
        _type_, _length_ = ctypes.c_char, size
        __slots__ = ("__weakref__", "block")

    return Lease


def _recycled(
    source: Shelf, base_type: Any, shape: tuple[int, ...], dtype: np.dtype, strides: Any
) -> np.ndarray:
    block = source.take()
    if block is None:
        memory = np.empty(source.size + _PAGE, np.uint8)
        block = -(-memory.ctypes.data // _PAGE) * _PAGE, memory
    base = base_type.from_address(block[0])
    base.block = block
    source.lend(block, base)
    return np.ndarray(shape, dtype, base, 0, strides)


def release_memory() -> int:
    """Give idle result buffers back to the system.

    normkit reuses the memory of CPU results of 64 KiB or more once no array refers to it. It keeps
    at most 1 GiB idle.

    Returns:
        The number of bytes released.
    """
    idle = [ticket for ticket in list(_pool.tickets.values()) if ticket() is None]
    for ticket in idle:
        _pool.drop(ticket)
    _pool.most_in_use = _pool.unchecked = 0
    return _bytes(idle)
