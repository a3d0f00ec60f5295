"""The CUDA back end. Importing this package touches neither numba-cuda nor the driver."""

from __future__ import annotations

from functools import cache, partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from collections.abc import Callable

    import numpy as np

    from normkit._arrays.device import StagingArrays
    from normkit._core.arrays import Arrays
    from normkit._core.backend import Array, Kernels, Problem


@cache
def _require_extra() -> None:
    if find_spec("numba_cuda") is None:
        raise ImportError(
            "running on a GPU needs normkit's extra cu13, or cu12 for a CUDA 12 driver: "
            "in a clone of normkit, pip install '.[cu13]' adds what is missing"
        )


def kernels(problem: Problem, device: int) -> Kernels:
    """The kernels for the GPU with this ordinal, for any `Arrays` whose memory is there."""
    _require_extra()
    from normkit._cuda.runtime.launch import CudaKernels, open_device

    return CudaKernels(problem, open_device(device))


def running_kernel(dtype: np.dtype, device: int) -> Callable[..., None]:
    """`_running.cpu_program` for a GPU and any float dtype.

    It takes `(addresses, channels, momentum, unbiased, stream)`. The addresses are those of the
    fields, the mean, the variance, and the counter or 0.
    """
    _require_extra()
    from normkit._cuda.runtime.launch import open_device, update_running

    return partial(update_running, open_device(device), dtype)


@cache
def _finder(kind: type) -> Any:
    _require_extra()
    from normkit._arrays.libraries import finder

    return finder(kind)


def arrays_of(x: Array) -> Arrays:
    """The `Arrays` for a CuPy or Numba device array."""
    return _finder(type(x))(x)  # type: ignore[arg-type]


def staging() -> StagingArrays:
    """Arrays on the current GPU, for `backend="cuda"` with NumPy input."""
    _require_extra()
    from normkit._arrays.device import staging_on
    from normkit._cuda.runtime.launch import open_device

    return staging_on(open_device(None))
