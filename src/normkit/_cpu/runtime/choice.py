"""Chooses whose threads run the kernels: Numba's wherever that does the host no harm."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any, NamedTuple

import numba

from normkit._cpu.runtime import forks, layer, openmp
from normkit._cpu.runtime.pool import own_team
from normkit._cpu.runtime.team import numba_team


class Team(NamedTuple):
    name: str
    address: int
    limit: Callable[[], int]  # the most threads that it gives the calling thread
    is_final: bool  # or else PyTorch's threads take over when they come


def best_team(so_far: Team | None) -> Team:
    if so_far and so_far.is_final:
        return so_far
    if not forks.is_known_original():  # any other pool may have lost its threads in a fork
        return _own(is_final=True)
    running = layer.running()
    asked_for_tbb = "omp" not in layer.allowed() and (running or layer.upcoming()) == "tbb"
    if asked_for_tbb or (running == "omp" and layer.openmp_is_gnus()):
        return _numbas(is_final=True)
    # PyTorch's threads spin after each of its operations, and a second pool would compete.
    if runtime := openmp.hosts_runtime():
        return _direct(runtime)
    if so_far:
        return so_far
    if running in ("tbb", "omp") or (running is None and _is_safe_to_start(layer.upcoming())):
        return _numbas(is_final=False)
    if "omp" in layer.allowed() and layer.openmp_is_gnus():
        return _direct(layer.openmp_runtime())
    return _own(is_final=False)


def _is_safe_to_start(name: str) -> bool:
    """Never workqueue, which aborts the process when two threads use it at once."""
    if name == "tbb":
        return True
    if name != "omp" or layer.openmp_is_gnus():  # that kills forks that run parallel Numba code
        return False
    # LLVM's runtime aborts when a second copy starts, and PyTorch brings one.
    return os.name == "nt" or find_spec("torch") is None


def _numbas(is_final: bool) -> Team:
    if layer.running() is None:
        layer.start()
    elif layer.running() == "omp" and layer.openmp_is_gnus():
        openmp.end_threads_before_forks(openmp.hosts_runtime() or layer.openmp_runtime())
    name = f"Numba's {layer.running()} layer"
    return Team(name, numba_team().address, numba.get_num_threads, is_final)


def _direct(runtime: Any) -> Team:
    name = "LLVM's or Intel's OpenMP" if openmp.is_llvms(runtime) else "GNU OpenMP"
    return Team(name, openmp.direct_team(runtime).address, runtime.omp_get_thread_limit, True)


def _own(is_final: bool) -> Team:
    return Team("normkit's own pool", own_team().address, lambda: sys.maxsize, is_final)
