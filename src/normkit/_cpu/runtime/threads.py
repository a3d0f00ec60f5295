"""Decides whether a call may use threads, such that the host process comes to no harm."""

from __future__ import annotations

import multiprocessing
import os
import threading
import warnings
from contextlib import suppress
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

import numba

from normkit._core import checks
from normkit._cpu.runtime import openmp
from normkit._cpu.runtime.team import numba_team
from normkit._cpu.simd.vector import minimum, where
from normkit._cpu.simd.words import structure
from normkit._native.objects import forever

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


# These rules run both as Python and as vector code, so they use `where` and no `if`.


def claim(threads: Any, now: Any, serial_seconds: Any) -> Any:
    """Take the threads, if they are free and likely to speed up a call.

    Other calls run serially meanwhile, or cores would be oversubscribed. A claim expires, so
    that an interrupt cannot leave it standing, and two at once do no harm.
    """
    awake = (now - threads.last_call < _AWAKE) | (serial_seconds > _WORTH_WAKING)
    free = (threads.usable != 0) & (now > threads.rest_until) & (now > threads.taken_until)
    until = now + 2 * serial_seconds + _STALL
    threads.taken_until = where(awake & free, until, threads.taken_until)
    return awake & free


def learn(threads: Any, serial_seconds: Any, start: Any, end: Any, used: Any) -> Any:
    """A better `serial_seconds`, after a call that `used` so many threads, or None."""
    threads.last_call = end
    if used is None:
        return end - start
    serial_seconds = minimum(serial_seconds, (end - start) * used)
    account(threads, end, end - start, serial_seconds)
    return serial_seconds


def account(threads: Any, now: Any, seconds: Any, serial_seconds: Any) -> None:
    """Rest the threads once they have lost more time than they lately saved.

    Where cores are busy, a call can wait a whole time slice for one thread to be scheduled.
    """
    threads.taken_until, saved = 0.0, serial_seconds - seconds
    counts = (saved > 0) | (-saved > serial_seconds + _STALL)
    credit = where(counts, minimum(threads.credit + saved, _MOST_CREDIT), threads.credit)
    # Page faults look like one stall, so rests are short unless stalls go on.
    ongoing, rests = now - threads.rest_until < _LONGEST_REST, credit < 0
    factor = where(ongoing, minimum(4 * threads.rest_factor, _MOST_REST), 0.5)
    until = now + minimum(-saved * factor, _LONGEST_REST)
    threads.rest_factor = where(rests, factor, threads.rest_factor)
    threads.rest_until = where(rests, until, threads.rest_until)
    threads.credit = where(rests, 0.0, credit)


class _Threads(ThreadState):  # type: ignore[misc, valid-type]
    def __init__(self) -> None:
        super().__init__(cap=numba.config.NUMBA_NUM_THREADS, credit=_MOST_CREDIT, rest_factor=0.5)
        # OpenMP's threads do not survive a fork, and a child that waits for them hangs or dies.
        self.usable = not _was_forked()
        self._starting = threading.Lock()
        self._team: Any = None
        self.calls_openmp = False

    def team(self) -> int:
        """The address of the function that runs tasks, or 0 if there can be none."""
        with self._starting:
            # PyTorch may have been imported since the last time.
            if self.usable and not self.calls_openmp and (self._team is None or _needs_openmp()):
                self._start()
        return self._team.address if self.usable else 0

    def _start(self) -> None:
        runtime = openmp.gnu_runtime()
        if hasattr(runtime, "omp_pause_resource_all"):
            # Without this, other users of OpenMP, such as PyTorch, hang in a forked child.
            os.register_at_fork(before=lambda: runtime.omp_pause_resource_all(1))
        if _needs_openmp():
            self._team, self.calls_openmp = openmp.direct_team(runtime), True
        elif (_running_layer() or _start_layer()) == "workqueue":
            self.usable = False  # it aborts the process if any other thread uses it meanwhile
        else:
            self._team = numba_team()

    def forked(self) -> None:
        self.usable = False


def _needs_openmp() -> bool:
    """Whether one of the reasons in `openmp.py` holds."""
    if numba.config.THREADING_LAYER not in ("default", "omp", "threadsafe"):
        return False
    running = _running_layer()
    if running not in (None, "tbb") or not openmp.gnu_runtime():
        return False
    return openmp.is_global() or not (running or _would_start_tbb())


@cache
def _would_start_tbb() -> bool:
    layer = numba.config.THREADING_LAYER
    if layer == "omp" or (layer == "default" and numba.config.THREADING_LAYER_PRIORITY[0] != "tbb"):
        return False
    with (
        suppress(ImportError),
        warnings.catch_warnings(action="ignore"),
    ):  # of a TBB that is too old
        from numba.np.ufunc import parallel

        parallel._check_tbb_version_compatible()
        return bool(import_module("numba.np.ufunc.tbbpool"))
    return False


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
