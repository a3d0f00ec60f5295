"""Recycles the memory of large results, because page faults cost more than the arithmetic.

A block is an object that everything over its memory refers to, such as the base of an array. So it
is idle when only the pool refers to it. No code runs when a result dies: it could run in any
thread, and would swallow a KeyboardInterrupt.
"""

from __future__ import annotations

import itertools
import math
import sys
import weakref
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from normkit._cpu.simd.machine import PAGE
from normkit._cpu.simd.vector import Cell, repeat, when
from normkit._native import layouts, shortcut
from normkit._native.library import builtin
from normkit._native.new_array import array_maker
from normkit._native.objects import OBJECT, Objects, PythonObject, api, known, leave

_SMALLEST = 64 * 1024  # below this, malloc keeps freed memory itself
MOST_BYTES = 2**30  # in blocks that are idle or will come back
_MOST_BLOCKS = 512
_ALWAYS_IDLE = 64 * 2**20
_UNCHECKED = 4 * 2**20
_SIZE_BITS = 5  # sizes are rounded up by at most 1/16, so that similar shapes share blocks

_numbers = itertools.count()


class _Ticket(NamedTuple):
    """The pool's one reference to a block. If the ticket is dropped, the block dies when idle."""

    number: int
    block: Any
    shelf: Shelf

    def is_idle(self) -> bool:
        return sys.getrefcount(self.block) == 2  # with that of the argument


class _Pool:
    def __init__(self) -> None:
        self.tickets: dict[int, _Ticket] = {}  # by number, the oldest first
        self.most_in_use = 0
        self.unchecked = 0  # bytes that may be added before all tickets are counted again

    def make_room(self, size: int) -> None:
        """For a new block. A program that never held much at once has no use for a large pool."""
        self.unchecked -= size
        if self.unchecked >= 0:
            return
        tickets = list(self.tickets.values())
        idle = list(filter(_Ticket.is_idle, tickets))
        total, idle_bytes = _bytes(tickets) + size, _bytes(idle)
        self.most_in_use = max(self.most_in_use, total - idle_bytes)
        most_idle = max(_ALWAYS_IDLE, 2 * self.most_in_use) - _UNCHECKED
        for ticket in idle:
            if total <= MOST_BYTES and idle_bytes <= most_idle:
                break
            self.drop(ticket)
            total, idle_bytes = total - ticket.shelf.size, idle_bytes - ticket.shelf.size
        for ticket in list(self.tickets.values()):
            if total <= MOST_BYTES and len(self.tickets) < _MOST_BLOCKS:
                break
            self.drop(ticket)
            total -= ticket.shelf.size
        self.unchecked = min(_UNCHECKED, MOST_BYTES - total)

    def drop(self, ticket: _Ticket) -> None:
        with suppress(ValueError):  # another thread dropped it
            ticket.shelf.tickets.remove(ticket)
        self.tickets.pop(ticket.number, None)


def _bytes(tickets: list[_Ticket]) -> int:
    return sum(ticket.shelf.size for ticket in tickets)


_pool = _Pool()


def _recycles() -> bool:
    """Only where a count of references is known to tell whether a block is idle."""
    return shortcut.is_on() and not layouts.FREE_THREADED


def allocated(make: Callable[..., Any], *arguments: Any, lack: type[Exception] = Exception) -> Any:
    """What `make` returns. It does not fail for want of memory that lies idle in the pool.

    `lack` is what it raises without memory. PyTorch and CUDA have no MemoryError for that.
    """
    with suppress(lack):
        return make(*arguments)
    release_memory()
    return make(*arguments)


class Shelf:
    """The blocks of one kind and size. `take()` gives an idle one, or None."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.tickets: list[_Ticket] = []
        self.take = _take(tickets=self.tickets) if _recycles() else lambda: None

    def add(self, make: Callable[[], Any]) -> Any:
        """A new block, made once there is room for it."""
        if self.size > MOST_BYTES or not _recycles():
            return allocated(make)
        _pool.make_room(self.size)
        block = allocated(make)
        ticket = _Ticket(next(_numbers), block, self)
        _pool.tickets[ticket.number] = ticket
        self.tickets.append(ticket)
        return block

    def discard(self, block: Any) -> None:
        for ticket in list(self.tickets):
            if ticket.block is block:
                _pool.drop(ticket)


@builtin(tickets=object)
def _take(self: Any, arguments: Objects) -> PythonObject:
    """The newest first, since old blocks that are in use tend to stay so."""
    index = Cell(self.tickets.length)
    for _ in repeat(lambda: index.value > 0):
        index.value -= 1
        ticket = api("PyList_GetItem", OBJECT, self.tickets, index.value)
        block = ticket.items[_Ticket._fields.index("block")]
        with when(block.references == 1):
            leave(block.owned())
    return known(None).owned()


_shelves: weakref.WeakValueDictionary[Hashable, Shelf] = weakref.WeakValueDictionary()


def shelf(kind: Hashable, size: int) -> Shelf:
    return _shelves.get((kind, size)) or _shelves.setdefault((kind, size), Shelf(size))


@lru_cache(maxsize=256)
def allocator(
    shape: tuple[int, ...], dtype: np.dtype, strides: tuple[int, ...]
) -> Callable[[], np.ndarray]:
    """A function that returns new dense arrays of this form."""
    if not shortcut.is_on():
        return lambda: np.ndarray(shape, dtype, strides=strides if all(shape) else None)
    size = math.prod(shape) * dtype.itemsize
    if size < _SMALLEST:
        in_c_order = list(strides) == sorted(strides, reverse=True) or size == 0
        return array_maker(shape, dtype, () if in_c_order else strides)
    step = 1 << size.bit_length() - _SIZE_BITS
    source = shelf("numpy", -(-size // step) * step)
    make = partial(np.empty, source.size + PAGE, np.uint8)
    return array_maker(shape, dtype, strides, source.take, partial(source.add, make))


def any_form(shape: tuple[int, ...], strides: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """A new dense array that is not empty, of a form that may never come again."""
    if math.prod(shape) * dtype.itemsize < _SMALLEST:
        return np.ndarray(shape, dtype, None, 0, strides)
    return allocator(shape, dtype, strides)()


def release_memory() -> int:
    """Give idle result buffers back to the system.

    normkit reuses the memory of CPU results once no array refers to it: NumPy arrays from 64 KiB,
    and tensors from 512 KiB. It keeps at most 1 GiB idle.

    Returns:
        The number of bytes released.
    """
    idle = list(filter(_Ticket.is_idle, list(_pool.tickets.values())))
    for ticket in idle:
        _pool.drop(ticket)
    _pool.most_in_use = _pool.unchecked = 0
    return _bytes(idle)
