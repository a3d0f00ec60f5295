"""NumPy arrays, and whatever converts to them."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from normkit._core.arrays import Arrays, Form, Marker
from normkit._core.backend import Array, Kernels, Problem
from normkit._core.libraries import as_numpy
from normkit._cpu.runtime import buffers, marks
from normkit._cpu.runtime.kernels import CpuKernels
from normkit._math.masks import validated
from normkit._native.memo import key_function


def _equally_many(first: Array, second: Array) -> bool:
    return np.count_nonzero(first) == np.count_nonzero(second)


class HostArrays(Arrays):
    def __reduce__(self) -> str:
        return "HOST"

    def kernels(self, problem: Problem) -> Kernels:
        return CpuKernels(problem)

    def marker(self, forms: dict[str, Form], compute: np.dtype, gaps: tuple[int, int]) -> Marker:
        return marks.marker(self, forms, gaps)

    def accept(self, name: str, value: Any) -> Array:
        return as_numpy(name, value)

    def fingerprint(self, values: tuple[Any, ...]) -> Hashable | None:
        return key_function()(values, None)

    def form(self, array: Array) -> Form:
        dtype = array.dtype
        plain = dtype.isnative and array.flags.aligned
        native = dtype if dtype.isnative else dtype.newbyteorder()
        return Form(array.shape, array.strides, native, plain)

    def allocator(self, form: Form) -> Callable[[], Array]:
        return buffers.allocator(form.shape, form.dtype, form.strides)

    def any_form(self, dtype: np.dtype) -> tuple[Callable[..., Array], Any]:
        return buffers.any_form, dtype

    def empty(self, form: Form) -> Array:
        return self.allocator(form)()

    def copy(self, target: Array, source: Array) -> None:
        if target.dtype == source.dtype:
            target[...] = source
            return
        with np.errstate(all="ignore"):  # as in the kernels, overflow gives inf and no warning
            target[...] = source

    def valid(self, mask: Array) -> Array:
        return np.asarray(buffers.allocated(validated, mask, _equally_many, lack=MemoryError))

    def addresses(self, buffers: tuple[Array, ...]) -> tuple[int, ...]:
        return tuple([0 if buffer is None else buffer.ctypes.data for buffer in buffers])

    def overlap(self, first: Array, second: Array) -> bool:
        return np.may_share_memory(first, second, 1000)  # type: ignore[arg-type]

    def writable(self, array: Array) -> bool:
        return bool(array.flags.writeable)


HOST = HostArrays()
