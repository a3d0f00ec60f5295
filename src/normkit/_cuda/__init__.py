"""The CUDA back end. Importing this package touches neither numba-cuda nor the driver."""

from __future__ import annotations

from functools import cache
from importlib.util import find_spec
from typing import Any


@cache
def require_extra() -> None:
    if find_spec("numba_cuda") is None:
        raise ImportError(
            "running on a GPU needs normkit's extra cu13, or cu12 for a CUDA 12 driver: "
            "in a clone of normkit, pip install '.[cu13]' adds what is missing"
        )


def open_device(ordinal: int | None) -> Any:
    """The GPU with this ordinal, or else this thread's current one, as a `launch.Device`."""
    require_extra()
    from normkit._cuda.runtime import launch

    return launch.open_device(ordinal)


def kernels_for(problem: Any, gpu: int) -> Any:
    """A `Problem`'s `Kernels`, for any `Arrays` whose memory is on the GPU with this ordinal."""
    device = open_device(gpu)
    from normkit._cuda.runtime.launch import CudaKernels

    return CudaKernels(problem, device)
