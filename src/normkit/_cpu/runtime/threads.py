"""Decides whether a call may use threads, such that the host process comes to no harm."""

from __future__ import annotations

import multiprocessing
import os
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba

from normkit._core import checks
from normkit._cpu.runtime.openmp import compiled_team, gnu_runtime
from normkit._cpu.runtime.team import TEAM_SIGNATURE, team
from normkit._cpu.simd.compile import compiled
from normkit._cpu.simd.vector import Value, minimum, when, where
from normkit._native.objects import forever, structure

_FORKED_WITHOUT_EXEC = 0x40  # in a Linux process's flags

# Seconds.
_AWAKE = 1e-3  # threads spin at least this long after a call, before they sleep
_WORTH_WAKING = 1e-4
_STALL = 1e-3  # a call this much too slow waited for the scheduler, and not just for cold memory
_MOST_CREDIT = 0.01
_LONGEST_REST = 1.0
_MOST_REST = 32  # times the time lost


def _was_forked() -> bool:
    """Whether this process is a fork, which matters even if normkit was imported after it."""
    stat = Path("/proc/self/stat")
    if stat.exists():
        return bool(int(stat.read_bytes().rpartition(b")")[2].split()[6]) & _FORKED_WITHOUT_EXEC)
    is_child = multiprocessing.parent_process() is not None
    return is_child and multiprocessing.get_start_method() != "spawn"


ThreadState = structure(
    cap=int,
    usable=int,
    last_call=float,
    rest_until=float,
    taken_until=float,
    credit=float,
    rest_factor=float,
)


def claim(threads: Any, now: Value, serial_seconds: Value) -> Value:
    """Vector code that takes the threads, if they are free and likely to speed up a call.

    Other calls run serially meanwhile, or cores would be oversubscribed. A claim expires, so
    that an interrupt cannot leave it standing, and two at once do no harm.
    """
    awake = (now - threads.last_call < _AWAKE) | (serial_seconds > _WORTH_WAKING)
    free = (threads.usable != 0) & (now > threads.rest_until) & (now > threads.taken_until)
    with when(awake & free):
        threads.taken_until = now + 2 * serial_seconds + _STALL
    return awake & free


def account(threads: Any, now: Value, seconds: Value, serial_seconds: Value) -> None:
    """Vector code that rests the threads once they have lost more time than they lately saved.

    Where cores are busy, a call can wait a whole time slice for one thread to be scheduled.
    """
    threads.last_call, threads.taken_until, saved = now, 0.0, serial_seconds - seconds
    with when((saved > 0) | (-saved > serial_seconds + _STALL)):
        threads.credit = minimum(threads.credit + saved, _MOST_CREDIT)
    with when(threads.credit < 0):
        # Page faults look like one stall, so rests are short unless stalls go on.
        ongoing = now - threads.rest_until < _LONGEST_REST
        threads.rest_factor = where(ongoing, minimum(4 * threads.rest_factor, _MOST_REST), 0.5)
        threads.rest_until = now + minimum(-saved * threads.rest_factor, _LONGEST_REST)
        threads.credit = 0.0


class _Threads(ThreadState):  # type: ignore[misc, valid-type]
    def __init__(self) -> None:
        super().__init__(cap=numba.config.NUMBA_NUM_THREADS, credit=_MOST_CREDIT, rest_factor=0.5)
        # OpenMP's threads do not survive a fork, and a child that waits for them hangs or dies.
        self.usable = not _was_forked()
        self._starting = threading.Lock()
        self._team: Any = None

    def team(self) -> int:
        """The address of the function that runs tasks, or 0 if there can be none."""
        with self._starting:
            if self.usable and self._team is None:
                self._start()
        return self._team.address if self.usable else 0

    def _start(self) -> None:
        openmp = gnu_runtime()
        if hasattr(openmp, "omp_pause_resource_all"):
            # Without this, other users of OpenMP, such as PyTorch, hang in a forked child.
            os.register_at_fork(before=lambda: openmp.omp_pause_resource_all(1))
        may_be_openmp = numba.config.THREADING_LAYER in ("default", "omp", "threadsafe")
        if openmp and may_be_openmp and _running_layer() is None:
            self._team = compiled_team(openmp)
        elif (_running_layer() or _start_layer()) == "workqueue":
            self.usable = False  # it aborts the process if any other thread uses it meanwhile
            return
        else:
            options = {"parallel": True, "error_model": "numpy"}
            self._team = compiled(numba.cfunc, team, TEAM_SIGNATURE, **options)

    def forked(self) -> None:
        self.usable = False


def _running_layer() -> str | None:
    with suppress(ValueError):
        return numba.threading_layer()
    return None


def _start_layer() -> str:
    start_method = multiprocessing.get_start_method(allow_none=True)
    try:
        numba.get_num_threads()  # starts the layer, which pins the start method
    finally:
        multiprocessing.set_start_method(start_method, force=True)
    return numba.threading_layer()


THREADS = forever(_Threads())
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=THREADS.forked)


def set_num_threads(count: int) -> None:
    """Cap the threads that a CPU call uses. No other library's setting changes.

    Results are the same, bit for bit, for any count. Numba's own limit, `NUMBA_NUM_THREADS`, is
    the default and the most that takes effect.
    """
    count = checks.integer("count", count)
    if count < 1:
        raise ValueError(f"count must be at least 1, got {count}")
    THREADS.cap = min(count, numba.config.NUMBA_NUM_THREADS)


def get_num_threads() -> int:
    """The most threads that a CPU call may use."""
    return THREADS.cap
