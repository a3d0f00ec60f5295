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
from array import array
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
from numpy._core._multiarray_umath import _ARRAY_API

from normkit._cpu.simd.vector import I32, Cell, repeat, when, where
from normkit._native.library import builtin
from normkit._native.objects import OBJECT, Objects, PythonObject, api, known, leave
from normkit._native.views import WRITEABLE, data_of, function_table

_SMALLEST = 64 * 1024  # below this, malloc keeps freed memory itself
MOST_BYTES = 2**30  # in blocks that are idle or will come back
_MOST_BLOCKS = 512
_ALWAYS_IDLE = 64 * 2**20
_UNCHECKED = 4 * 2**20
_PAGE = 4096
_SIZE_BITS = 5  # sizes are rounded up by at most 1/16, so that similar shapes share blocks

_NUMPY = function_table(_ARRAY_API, None)
_NUMPY_FUNCTIONS = {"new_from_descr": _NUMPY[94], "set_base_object": _NUMPY[282]}
_FREE_THREADED = "free-threading" in sys.version  # reference counts are then inexact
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


class Shelf:
    """The blocks of one kind and size. `take()` gives an idle one, or None."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.tickets: list[_Ticket] = []
        self.take = _take(tickets=self.tickets)

    def add(self, make: Callable[[], Any]) -> Any:
        """A new block, made once there is room for it."""
        if self.size > MOST_BYTES or _FREE_THREADED:
            return make()
        _pool.make_room(self.size)
        block = make()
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


def shelf(kind: str, size: int) -> Shelf:
    return _shelves.get((kind, size)) or _shelves.setdefault((kind, size), Shelf(size))


@lru_cache(maxsize=256)
def allocator(
    shape: tuple[int, ...], dtype: np.dtype, strides: tuple[int, ...]
) -> Callable[[], np.ndarray]:
    """A function that returns new dense arrays of this form."""
    size, take, add = math.prod(shape) * dtype.itemsize, None, None
    if size >= _SMALLEST:
        step = 1 << size.bit_length() - _SIZE_BITS
        source = shelf("numpy", -(-size // step) * step)
        make = partial(np.empty, source.size + _PAGE, np.uint8)
        take, add = source.take, partial(source.add, make)
    elif list(strides) == sorted(strides, reverse=True) or size == 0:
        strides = ()
    sizes = {"shape": array("q", shape).tobytes(), "strides": array("q", strides).tobytes()}
    return _new_array(dtype=dtype, take=take, add=add, **sizes, **_NUMPY_FUNCTIONS)


@builtin(
    dtype=object,
    shape=object,
    strides=object,  # empty for C order
    take=object,  # None for an array that owns its memory
    add=object,
    new_from_descr=int,
    set_base_object=int,
)
def _new_array(self: Any, arguments: Objects) -> PythonObject:
    def new(data: Any, flags: int) -> PythonObject:
        strides = where(self.strides.length == 0, 0, self.strides.contents)
        form = self.dtype.owned(), self.shape.length >> 3, self.shape.contents, strides
        return api(self.new_from_descr, OBJECT, known(np.ndarray), *form, data, flags, 0)

    with when(self.take.is_(None)):
        leave(new(0, 0))
    taken = self.take().or_raise()  # any call fails at the recursion limit
    found = Cell(taken.address)
    with when(taken.is_(None)):
        taken.release()
        found.value = self.add().or_raise().address
    block = PythonObject(found.value)
    result = new((data_of(block) + _PAGE - 1) & -_PAGE, WRITEABLE).or_raise(block)
    api(self.set_base_object, I32, result, block)  # it takes the reference, and cannot fail here
    return result


def release_memory() -> int:
    """Give idle result buffers back to the system.

    normkit reuses the memory of CPU results of 64 KiB or more once no array refers to it. It keeps
    at most 1 GiB idle.

    Returns:
        The number of bytes released.
    """
    idle = list(filter(_Ticket.is_idle, list(_pool.tickets.values())))
    for ticket in idle:
        _pool.drop(ticket)
    _pool.most_in_use = _pool.unchecked = 0
    return _bytes(idle)
