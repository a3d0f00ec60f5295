"""Finds out about Numba's threading layer, and starts it without changing the host's settings."""

from __future__ import annotations

import ctypes
import multiprocessing
import os
import warnings
from contextlib import ExitStack, suppress
from functools import cache
from importlib import import_module
from typing import Any

import numba

_ALLOWED = {
    "safe": ("tbb",),
    "threadsafe": ("tbb", "omp"),
    "forksafe": ("tbb", "workqueue"),
}


def running() -> str | None:
    with suppress(ValueError):
        return numba.threading_layer()
    return None


def allowed() -> tuple[str, ...]:
    """The layers that Numba's configuration allows, in the order in which it tries them."""
    asked = str(numba.config.THREADING_LAYER).lower()
    if asked == "default":
        return tuple(numba.config.THREADING_LAYER_PRIORITY)
    return _ALLOWED.get(asked, (asked,))


def upcoming() -> str:
    """The layer that Numba would start."""
    loads: dict[str, Any] = {"tbb": _has_tbb, "omp": _openmp_pool, "workqueue": lambda: True}
    return next((name for name in allowed() if name in loads and loads[name]()), "")


@cache
def _has_tbb() -> bool:
    from numba.np.ufunc import parallel

    # Numba warns of a TBB that is too old.
    with suppress(ImportError, AttributeError), warnings.catch_warnings(action="ignore"):
        parallel._check_tbb_version_compatible()
        return bool(import_module("numba.np.ufunc.tbbpool"))
    return False


@cache
def _openmp_pool() -> Any:
    with suppress(ImportError):
        return import_module("numba.np.ufunc.omppool")
    return None


def openmp_is_gnus() -> bool:
    return _openmp_pool() is not None and _openmp_pool().openmp_vendor == "GNU"


def openmp_runtime() -> Any:
    """The one that Numba's OpenMP layer links to."""
    return ctypes.CDLL("vcomp140.dll" if os.name == "nt" else _openmp_pool().__file__)


def start() -> None:
    """Numba pins multiprocessing's start method, and sets OpenMP's thread count and nesting."""
    with ExitStack() as undo:
        method = multiprocessing.get_start_method(allow_none=True)
        undo.callback(multiprocessing.set_start_method, method, force=True)
        if upcoming() == "omp":
            runtime = openmp_runtime()
            undo.callback(runtime.omp_set_num_threads, runtime.omp_get_max_threads())
            nesting = "nested" if os.name == "nt" else "max_active_levels"
            undo.callback(runtime[f"omp_set_{nesting}"], runtime[f"omp_get_{nesting}"]())
        numba.get_num_threads()
