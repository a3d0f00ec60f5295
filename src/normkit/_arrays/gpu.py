"""Finds the `Arrays` for a GPU. numba-cuda is imported only once a call needs it."""

from __future__ import annotations

from functools import cache
from typing import Any

from normkit._core.arrays import Arrays
from normkit._core.backend import Array
from normkit._cuda import open_device, require_extra


@cache
def _finder(kind: type) -> Any:
    require_extra()
    from normkit._arrays.libraries import finder

    return finder(kind)


def arrays_of(x: Array) -> Arrays:
    """For a CuPy or Numba device array."""
    return _finder(type(x))(x)  # type: ignore[arg-type]


def staging() -> Any:
    """`StagingArrays` on the current GPU, for `backend="cuda"` with NumPy input."""
    device = open_device(None)
    from normkit._arrays.device import staging_on

    return staging_on(device)
