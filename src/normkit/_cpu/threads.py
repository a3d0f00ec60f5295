"""Decides whether a call may use threads, such that the host process comes to no harm."""

from __future__ import annotations

import multiprocessing
import os
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba

from normkit import _checks
from normkit._cpu.compile import compiled
from normkit._cpu.openmp import compiled_team, gnu_runtime
from normkit._cpu.team import TEAM_SIGNATURE, team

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


class _Threads:
    def __init__(self) -> None:
        self.cap: int = numba.config.NUMBA_NUM_THREADS
        # OpenMP's threads do not survive a fork, and a child that waits for them hangs or dies.
        self.usable = not _was_forked()
        self._starting = threading.Lock()
        self.address = 0
        self._team: Any = None
        self.last_call = self._rest_until = self._taken_until = 0.0
        self._credit, self._rest_factor = _MOST_CREDIT, 0.5

    def claim(self, now: float, serial_seconds: float) -> bool:
        """Take the threads, if they are free and likely to speed up a call.

        Other calls run serially meanwhile, or cores would be oversubscribed. A claim expires, so
        that an interrupt cannot leave it standing, and two at once do no harm.
        """
        awake = now - self.last_call < _AWAKE or serial_seconds > _WORTH_WAKING
        if not (self.usable and awake and now > self._rest_until and now > self._taken_until):
            return False
        if not self.address:
            with self._starting:
                if self.usable and not self.address:
                    self._start()
        self._taken_until = now + 2 * serial_seconds + _STALL
        return self.usable

    def account(self, now: float, seconds: float, serial_seconds: float) -> None:
        """Rest the threads once they have lost more time than they lately saved.

        Where cores are busy, a call can wait a whole time slice for one thread to be scheduled.
        """
        self.last_call, self._taken_until, saved = now, 0.0, serial_seconds - seconds
        if saved > 0:
            self._credit = min(self._credit + saved, _MOST_CREDIT)
        elif -saved > serial_seconds + _STALL:
            self._credit += saved
            if self._credit < 0:
                # Page faults look like one stall, so rests are short unless stalls go on.
                ongoing = now - self._rest_until < _LONGEST_REST
                self._rest_factor = min(4 * self._rest_factor, _MOST_REST) if ongoing else 0.5
                self._rest_until = now + min(-saved * self._rest_factor, _LONGEST_REST)
                self._credit = 0.0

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
        self.address = self._team.address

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


THREADS = _Threads()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=THREADS.forked)


def set_num_threads(count: int) -> None:
    """Cap the threads that a CPU call uses. No other library's setting changes.

    Results are the same, bit for bit, for any count. Numba's own limit, `NUMBA_NUM_THREADS`, is
    the default and the most that takes effect.
    """
    count = _checks.integer("count", count)
    if count < 1:
        raise ValueError(f"count must be at least 1, got {count}")
    THREADS.cap = min(count, numba.config.NUMBA_NUM_THREADS)


def get_num_threads() -> int:
    """The most threads that a CPU call may use."""
    return THREADS.cap
