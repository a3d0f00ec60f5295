"""Numba's CUDA simulator as a device, under NUMBA_ENABLE_CUDASIM=1."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from normkit._cuda.kernels.arguments import SCALARS, Specialization
from normkit._cuda.language.simulated import Pointer
from normkit._cuda.schedule import SMALL_CHIP, Launch

_ONE_AT_A_TIME = threading.Lock()


@cache
def _kernel(variant: Specialization) -> Any:
    return variant.build(variant)


class Memory:
    def __init__(self, size: int) -> None:
        self._bytes = np.full(size, 0xFF, np.uint8)  # NaN, to show up what nothing wrote
        self.address = self._bytes.ctypes.data


class Simulator:
    ordinal = 0
    chip = SMALL_CHIP
    allocate = Memory
    transfer = staticmethod(ctypes.memmove)

    def program(self, launches: Sequence[Launch]) -> Callable[[tuple[int, ...], int], None]:
        def run(buffers: tuple[int, ...], stream: int) -> None:
            for variant, blocks, threads, shared, arguments, _ in launches:
                io = variant.buffers._make(
                    word if name in SCALARS else Pointer(word, variant.pointer_dtype(name))
                    for name, word in zip(variant.buffers._fields, buffers, strict=True)
                )
                with _ONE_AT_A_TIME:
                    _kernel(variant)[blocks, threads, 0, shared](io, *arguments)

        return run
