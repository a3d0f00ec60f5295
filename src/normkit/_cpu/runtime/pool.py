"""A team on threads of normkit's own, for where no other pool is both there and safe.

They run compiled code only, and the interpreter does not know them. CPython's locks, which need no
GIL, let them sleep on any system. They start when they are first needed, and end before a fork.
"""

from __future__ import annotations

import ctypes
import os
from functools import cache
from typing import Any

import numba
from llvmlite import binding, ir

from normkit._cpu.kernels.tasks import TEAM_SIGNATURE, job_word
from normkit._cpu.runtime import chunks
from normkit._cpu.simd.compile import OPTIONS, compiled
from normkit._cpu.simd.machine import LINE
from normkit._cpu.simd.vector import (
    I32,
    I64,
    VOID,
    Cell,
    Value,
    builder,
    constant,
    emitting,
    loop,
    minimum,
    repeat,
    vector_function,
    when,
    where,
)
from normkit._cpu.simd.words import (
    Record,
    acquire,
    c_call,
    exchange,
    read,
    replaces,
    structure,
    symbol,
)
from normkit._native.objects import forever

# Seat 0 has the number of seats, and each other one is a thread's. Only whoever holds a seat's
# `guard` may post to it, or start or end its thread. `bell` is a lock, and 0 without a thread.
_Seat = structure(mail=int, guard=int, bell=int, handle=int, number=int)
_GUARD, _HANDLE = _Seat.guard.offset, _Seat.handle.offset
_SEAT_BYTES = 2 * LINE  # so that no two share a cache line, however they are aligned
_EMPTY, _ASLEEP, _END = range(3)  # other mail is the address of a block of chunks
_AWAKE = 2**16  # pauses before a thread sleeps, which take about a millisecond
_FORKS = hasattr(os, "fork")


@cache
def own_team() -> Any:
    count = numba.config.NUMBA_NUM_THREADS
    seats = forever((ctypes.c_int64 * (count * _SEAT_BYTES // 8))(count))
    binding.add_symbol("normkit_seats", ctypes.addressof(seats))
    team = forever(compiled(numba.cfunc, _team, TEAM_SIGNATURE, **OPTIONS))
    if _FORKS:  # since 3.12, Python warns if a process with threads forks
        end_all, owner = team.ctypes, os.getpid()
        os.register_at_fork(before=lambda: os.getpid() == owner and end_all(0, 0, 0, 0))
    return team


def _team(task: int, arguments: int, items: int, threads: int) -> None:
    """Without a task, it ends the threads. A second function would be a second compile."""
    if task:
        _lead(task, arguments, items, threads)
    else:
        _end_all()


def _seat(number: Value) -> Record:
    return Record(_Seat, symbol("normkit_seats") + number * _SEAT_BYTES)


def _seat_count() -> Value:
    return read(symbol("normkit_seats"), 0)


@vector_function
def _lead(task: Value, arguments: Value, items: Value, threads: Value) -> None:
    most = minimum(job_word(arguments, "cap"), _seat_count())

    def posts(block: Value, thread: Value) -> Value:
        seat, posted = _seat(thread), Cell(0)
        with when(thread < most), when(replaces(seat.address + _GUARD, 0, 1)):
            with when(seat.bell == 0):
                _start(seat, thread)
            with when(seat.bell != 0):
                _post(seat, block)
                posted.value = 1
            exchange(seat.address + _GUARD, 0)
        return posted.value != 0

    chunks.lead(task, arguments, items, threads, posts)


def _post(seat: Record, mail: Value) -> None:
    unread = exchange(seat.address, mail)
    with when(unread == _ASLEEP):
        c_call("PyThread_release_lock", VOID, seat.bell)
    with when(unread > _END):
        chunks.leave(unread)


def _start(seat: Record, number: Value) -> None:
    """If the system refuses a thread, the others do its share."""
    seat.mail, seat.number, seat.bell = _EMPTY, number, c_call("PyThread_allocate_lock", I64)
    with when(seat.bell != 0):
        _wait_for_bell(seat)  # a new lock is open
        main = _thread_function()
        if _FORKS:  # CPython's threads cannot be joined
            failed = (
                c_call("pthread_create", I32, seat.address + _HANDLE, 0, main, seat.address) != 0
            )
        else:
            failed = ~c_call("PyThread_start_new_thread", I32, main, seat.address) == 0
        with when(failed):
            _free_bell(seat)


def _thread_function() -> Value:
    function = ir.Function(builder().module, ir.FunctionType(I64, [I64]), "serve")
    function.linkage = "internal"
    with emitting(ir.IRBuilder(function.append_basic_block())):
        seat, mail = Record(_Seat, Value(function.args[0])), Cell(_EMPTY)
        for _ in repeat(lambda: mail.value != _END):
            mail.value = _next_mail(seat)
            with when(mail.value > _END):
                chunks.assist(mail.value, seat.number)
        builder().ret(I64(0))
    return Value(function)


def _next_mail(seat: Record) -> Value:
    pauses = Cell(0)
    for _ in repeat(lambda: pauses.value < _AWAKE):
        chunks.pause()
        pauses.value = where(acquire(seat.address) == _EMPTY, pauses.value + 1, _AWAKE)
    with when(replaces(seat.address, _EMPTY, _ASLEEP)):
        _wait_for_bell(seat)
    return exchange(seat.address, _EMPTY)


def _wait_for_bell(seat: Record) -> None:
    c_call("PyThread_acquire_lock", I32, seat.bell, constant(1, I32))


def _free_bell(seat: Record) -> None:
    c_call("PyThread_release_lock", VOID, seat.bell)
    c_call("PyThread_free_lock", VOID, seat.bell)
    seat.bell = 0


@vector_function
def _end_all() -> None:
    if not _FORKS:
        return
    for number in loop(1, _seat_count()):
        seat = _seat(number)
        chunks.wait_while(lambda seat=seat: ~replaces(seat.address + _GUARD, 0, 1))  # type: ignore[misc]
        with when(seat.bell != 0):
            _post(seat, constant(_END))
            c_call("pthread_join", I32, seat.handle, 0)
            _free_bell(seat)
        exchange(seat.address + _GUARD, 0)
