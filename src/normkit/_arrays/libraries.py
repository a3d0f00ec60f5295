"""CuPy's and Numba's device arrays."""

from __future__ import annotations

import secrets
import threading
from abc import abstractmethod
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
from numba import cuda
from numba.cuda.cudadrv.driver import MemoryPointer

from normkit._arrays.device import DeviceArrays, size_in_bytes
from normkit._core.arrays import Arrays, Form
from normkit._core.backend import Array, DeviceSeed
from normkit._cpu.runtime.buffers import shelf
from normkit._cuda.runtime.driver import current_ordinal, ordinal_of
from normkit._cuda.runtime.launch import open_device


def finder(kind: type) -> Callable[[Array], Arrays]:
    """The function from an array of this type to its `Arrays`."""
    if any(base.__module__.partition(".")[0] == "cupy" for base in kind.__mro__):
        return lambda x: _cupy_arrays(x.data.device_id)
    if getattr(kind, "__cuda_ndarray__", False):
        return lambda x: _numba_arrays(NumbaArrays.ordinal_of(x), _Stream.of(x.stream))
    raise TypeError(
        f"x is a {kind.__module__}.{kind.__qualname__}: expected a CuPy, Numba, PyTorch, JAX or "
        "NumPy array. cupy.asarray(x) makes one without a copy."
    )


class _LibraryArrays(DeviceArrays):
    name: str
    kind: Any
    mover: str

    @staticmethod
    @abstractmethod
    def ordinal_of(array: Array) -> int: ...

    def accept(self, name: str, value: Any) -> Array:
        ordinal = self.device.ordinal
        if not isinstance(value, self.kind):
            kind = type(value)
            raise TypeError(
                f"{name} is a {kind.__module__}.{kind.__qualname__}, but x is a {self.name} array "
                f"on GPU {ordinal}: expected arrays of one library on one device. Move {name} "
                f"there with {self.mover}."
            )
        if (other := self.ordinal_of(value)) != ordinal:
            raise ValueError(
                f"{name} is on GPU {other}, but x is on GPU {ordinal}: expected one device"
            )
        _, strides, dtype, _ = self.form(value)
        if not dtype.isnative or any(
            n % dtype.itemsize for n in self.addresses((value,)) + strides
        ):
            raise ValueError(
                f"{name} is byte-swapped, or not aligned to its elements: a GPU cannot read it"
            )
        return value


class CupyArrays(_LibraryArrays):
    name, mover = "CuPy", "cupy.asarray"

    def __init__(self, ordinal: int) -> None:
        import cupy

        super().__init__(open_device(ordinal))
        self._cupy, self.kind = cupy, cupy.ndarray
        self._current_stream = partial(cupy.cuda.get_current_stream, ordinal)
        self._seeds: Any = None

    @staticmethod
    def ordinal_of(array: Array) -> int:
        return array.data.device_id

    def fingerprint(self, values: tuple[Any, ...]) -> Hashable | None:
        try:
            return tuple(
                [
                    None
                    if v is None
                    else (v.shape, v.strides, v.dtype, v.data.device_id, v.data.ptr % v.itemsize)
                    for v in values
                ]
            )
        except (AttributeError, ValueError):  # NumPy refuses `.data` for some dtypes
            return None

    def allocator(self, form: Form) -> Callable[[], Array]:
        cupy, ordinal, size = self._cupy, self.device.ordinal, size_in_bytes(form)
        ndarray, allocate, current = cupy.ndarray, cupy.cuda.alloc, cupy.cuda.runtime.getDevice
        shape, strides, dtype, _ = form

        def new() -> Array:
            if current() != ordinal:
                with cupy.cuda.Device(ordinal):
                    return new()
            return ndarray(shape, dtype, allocate(size), strides) if size else ndarray(shape, dtype)

        return new

    def empty(self, form: Form) -> Array:
        return self.allocator(form)()

    def view(self, array: Array, offset: int, form: Form) -> Array:
        if 0 in form.shape:
            return self.empty(form)
        return self.kind(form.shape, form.dtype, array.data + offset, form.strides)

    def addresses(self, buffers: tuple[Array, ...]) -> tuple[Any, ...]:
        return tuple([0 if buffer is None else buffer.data.ptr for buffer in buffers])

    def stream(self) -> int:
        return self._current_stream().ptr

    def draw_seed(self) -> Any:
        """A graph gets a counter on the GPU, which each replay moves on."""
        if self._seeds is None:  # in the call that must come before any capture
            with self._cupy.cuda.Device(self.gpu):
                self._seeds = self._cupy.full((), secrets.randbits(62), np.int64)
                self._next_seed()
        return self._next_seed() if self._current_stream().is_capturing() else secrets.randbits(64)

    def _next_seed(self) -> DeviceSeed:
        self._seeds += 1
        return DeviceSeed(self._seeds + secrets.randbits(62))


@dataclass(frozen=True)
class _Stream:
    """Numba makes a new object for a stream each time that it wraps another library's array."""

    handle: int
    external: bool
    numba_stream: Any = field(compare=False)

    @classmethod
    def of(cls, stream: Any) -> _Stream:
        return cls(int(stream), bool(stream) and stream.external, stream)


class _Block(NamedTuple):
    """Not one of Numba's pointers, so every view of an array refers to it as its owner."""

    memory: Any


class NumbaArrays(_LibraryArrays):
    """Numba has no current stream, so work goes on the stream that x is bound to."""

    name, mover = "Numba", "numba.cuda.to_device"
    kind = cuda.devicearray.DeviceNDArray

    def __init__(self, ordinal: int, stream: _Stream) -> None:
        super().__init__(open_device(ordinal))
        self._handle, self._stream = stream.handle, stream.numba_stream

    @staticmethod
    def ordinal_of(array: Array) -> int:
        return ordinal_of(array.device_ctypes_pointer.value) if array.size else current_ordinal()

    def fingerprint(self, values: tuple[Any, ...]) -> Hashable | None:
        if not all(value is None or isinstance(value, self.kind) for value in values):
            return None
        return tuple(None if v is None else (self.form(v), self.ordinal_of(v)) for v in values)

    def empty(self, form: Form) -> Array:
        """Freeing Numba's memory waits for the GPU, so it is reused, in the order of its stream."""
        size = size_in_bytes(form)
        if not size:
            return self.kind(*form[:3], self._stream)
        # One handle stands for every thread's own default stream.
        source = shelf(("numba", self.device.ordinal, self._handle, threading.get_ident()), size)
        block = source.take() or source.add(partial(self._allocate, source.size))
        memory = MemoryPointer(block.memory.context, block.memory.device_pointer, size, block)
        return self.kind(*form[:3], self._stream, memory)

    def _allocate(self, size: int) -> _Block:
        with cuda.gpus[self.device.ordinal]:
            return _Block(cuda.current_context().memalloc(size))

    def view(self, array: Array, offset: int, form: Form) -> Array:
        memory = array.gpu_data.view(offset) if offset else array.gpu_data
        return self.kind(*form[:3], self._stream, memory)

    def addresses(self, buffers: tuple[Array, ...]) -> tuple[Any, ...]:
        return tuple(0 if b is None else b.device_ctypes_pointer.value or 0 for b in buffers)

    def stream(self) -> int:
        return self._handle


_cupy_arrays = cache(CupyArrays)
_numba_arrays = lru_cache(maxsize=64)(NumbaArrays)
