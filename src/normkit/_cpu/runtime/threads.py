"""Decides whether a call may use threads, such that the host process comes to no harm."""

from __future__ import annotations

import os
import threading
from typing import Any

import numba

from normkit._core import checks
from normkit._cpu.runtime import choice, forks
from normkit._cpu.runtime.default_cap import default_cap
from normkit._cpu.simd.vector import minimum, where
from normkit._cpu.simd.words import structure
from normkit._native.objects import forever

# Seconds.
_AWAKE = 1e-3  # threads spin at least this long after a call, before they sleep
_WORTH_WAKING = 1e-4
_STALL = 1e-3  # a call this much too slow waited for the scheduler, and not just for cold memory
_MOST_CREDIT = 0.01
_LONGEST_REST = 1.0
_MOST_REST = 32  # times the time lost
_FADING = 0.8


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
    # A time that page faults swelled would hide every stall, so it fades while threads lose.
    return where(end - start > serial_seconds, _FADING * serial_seconds, serial_seconds)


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
        cap, self.cap_reason = default_cap()
        super().__init__(cap=cap, credit=_MOST_CREDIT, rest_factor=0.5)
        # No pool's threads survive a fork, and a child that waits for them hangs or dies.
        self.usable = not forks.is_known_fork()
        self._starting = threading.Lock()
        self.chosen: choice.Team | None = None

    def team(self) -> int:
        """The address of the function that runs tasks, or 0 if there can be none."""
        return self.choose().address if self.usable else 0

    def choose(self) -> choice.Team:
        with self._starting:
            self.chosen = choice.best_team(self.chosen)
            return self.chosen

    def forked(self) -> None:
        self.usable = False


THREADS = forever(_Threads())
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=THREADS.forked)


def set_num_threads(count: int) -> None:
    """Cap the threads that a CPU call uses. No other library's setting changes.

    Results are the same, bit for bit, for any count. The default follows `OMP_NUM_THREADS` and the
    container's CPU quota. Numba's own limit, `NUMBA_NUM_THREADS`, is the most that takes effect.
    """
    count = checks.integer("count", count)
    if count < 1:
        raise ValueError(f"count must be at least 1, got {count}")
    THREADS.cap = min(count, numba.config.NUMBA_NUM_THREADS)
    THREADS.cap_reason = "the program set that cap"


def get_num_threads() -> int:
    """The threads that a large CPU call uses: the cap, or fewer where it must, as in a fork."""
    if not THREADS.usable:
        return 1
    return min(THREADS.cap, THREADS.chosen.limit()) if THREADS.chosen else THREADS.cap


def describe_threads() -> str:
    """Which threads a large call uses, and why if only one. This starts them."""
    if not THREADS.usable:
        return "1 thread, as this process is a fork"
    if THREADS.cap == 1:
        return f"1 thread, as {THREADS.cap_reason}"
    source, count = THREADS.choose().name, get_num_threads()
    return f"{count} threads of {source}" if count > 1 else f"1 thread, as {source} allows no more"
