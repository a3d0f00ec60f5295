"""Whether this process began as a fork, before normkit was imported. Not every system tells."""

from __future__ import annotations

import ctypes
import multiprocessing
import os
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

_LINUX_FORKED_WITHOUT_EXEC = 0x40
_MACOS_SHORT_INFO, _MACOS_FLAGS_WORD, _MACOS_CALLED_EXEC = 13, 8, 0x4000  # from sys/proc_info.h


def is_known_fork() -> bool:
    if flags := _linux_flags():
        return bool(flags & _LINUX_FORKED_WITHOUT_EXEC)
    if multiprocessing.parent_process() is None:
        return False
    # A process from `get_context` has a method of its own.
    method = getattr(multiprocessing.current_process(), "_start_method", None)
    return (method or multiprocessing.get_start_method(allow_none=True)) in ("fork", "forkserver")


@cache
def is_known_original() -> bool:
    if sys.platform == "darwin":
        info = (ctypes.c_uint32 * 16)()
        ask = ctypes.CDLL(None).proc_pidinfo
        ask(os.getpid(), _MACOS_SHORT_INFO, ctypes.c_uint64(0), info, ctypes.sizeof(info))
        return bool(info[_MACOS_FLAGS_WORD] & _MACOS_CALLED_EXEC)
    return not hasattr(os, "fork") or (_linux_flags() != 0 and not is_known_fork())


def _linux_flags() -> int:
    """0 says nothing: sandboxes such as gVisor give that for every process."""
    with suppress(OSError, IndexError, ValueError):
        return int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6])
    return 0
