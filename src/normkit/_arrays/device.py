"""What all device arrays have in common, and normkit's own for `backend="cuda"`."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Hashable
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from normkit._core.arrays import Arrays, Form, Marker
from normkit._core.backend import Array, Kernels, Problem
from normkit._core.layout import dense, memory_order, size_in_bytes
from normkit._cpu.runtime.buffers import allocated
from normkit._cuda import schedule
from normkit._cuda.runtime.launch import CudaKernels, Device
from normkit._cuda.runtime.marks import marker


@lru_cache(maxsize=256)
def _copier(device: Device, target: Form, source: Form, validates: bool) -> Any:
    return device.program([schedule.copy(target, source, validates, device.chip)])


@lru_cache(maxsize=256)
def _exposer(device: Device, mask: Form, sizes: tuple[int, ...]) -> Any:
    return device.program([schedule.expose(mask, sizes, device.chip)])


class DeviceArrays(Arrays):
    def __init__(self, device: Device) -> None:
        super().__init__()
        self.device, self.gpu = device, device.ordinal

    def kernels(self, problem: Problem) -> Kernels:
        return CudaKernels(problem, self.device)

    def marker(self, forms: dict[str, Form], compute: np.dtype, gaps: tuple[int, int]) -> Marker:
        return marker(self.device, self, forms, compute, gaps)

    def expose(self, mask: Array, results: list[Array]) -> None:
        if 0 not in mask.shape:
            three = [*results, None, None][:3]
            sizes = tuple(0 if each is None else size_in_bytes(self.form(each)) for each in three)
            run = _exposer(self.device, self.form(mask), sizes)
            run((*self.addresses((mask, *three)), 0), self.stream())

    def form(self, array: Array) -> Form:
        return Form(tuple(array.shape), tuple(array.strides), array.dtype)

    @abstractmethod
    def view(self, array: Array, offset: int, form: Form) -> Array:
        """The array's memory from this many bytes past its first element, in another form."""

    def reshape(self, array: Array, shape: tuple[int, ...]) -> Array:
        form = self.form(array)
        # NumPy works out the strides. Splitting or inserting axes reads no element.
        model = as_strided(np.empty(0, np.uint8), form.shape, form.strides).reshape(shape)
        return self.view(array, 0, Form(model.shape, model.strides, form.dtype))

    def field(self, array: Array, index: int) -> Array:
        shape, strides, dtype, _ = self.form(array)
        offset = index * strides[0] if math.prod(shape) else 0
        return self.view(array, offset, Form(shape[1:], strides[1:], dtype))

    def copy(self, target: Array, source: Array) -> None:
        self._copy(target, source)

    def zeros(self, form: Form) -> Array:
        return self._copy(self.empty(form), None)

    def valid(self, mask: Array) -> Array:
        form = self.form(mask)
        return self._copy(
            self.empty(dense(form.shape, np.dtype(bool), memory_order(form))), mask, True
        )

    def _copy(self, target: Array, source: Array, validates: bool = False) -> Array:
        if 0 not in target.shape:
            forms = self.form(target), self.form(target if source is None else source)
            run = _copier(self.device, *forms, validates)
            run((*self.addresses((source, target)), 0), self.stream())
        return target


@dataclass(frozen=True, eq=False)
class Staged:
    memory: Any
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype


class StagingArrays(DeviceArrays):
    def accept(self, name: str, value: Any) -> Array:
        return value

    def fingerprint(self, values: tuple[Any, ...]) -> Hashable | None:
        return tuple(value and self.form(value) for value in values)

    def empty(self, form: Form) -> Array:
        memory = allocated(self.device.allocate, max(size_in_bytes(form), 1))
        return Staged(memory, memory.address, *form[:3])

    def view(self, array: Array, offset: int, form: Form) -> Array:
        return Staged(array.memory, array.address + offset, *form[:3])

    def addresses(self, buffers: tuple[Array, ...]) -> tuple[Any, ...]:
        return tuple(buffer.address if buffer else 0 for buffer in buffers)

    def upload(self, array: np.ndarray) -> Staged:
        staged = self.empty(self.form(array))
        self.device.transfer(staged.address, array.ctypes.data, array.nbytes)
        return staged

    def download(self, staged: Staged) -> np.ndarray:
        memory = allocated(np.empty, size_in_bytes(self.form(staged)), np.uint8)
        self.device.transfer(memory.ctypes.data, staged.address, memory.nbytes)
        strides = staged.strides if memory.size else None
        return np.ndarray(staged.shape, staged.dtype, memory, strides=strides)


staging_on = cache(StagingArrays)
