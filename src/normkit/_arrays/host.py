"""NumPy arrays, and whatever converts to them."""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable
from functools import cache
from typing import Any

import numpy as np

from normkit._core.arrays import Arrays, Form
from normkit._core.backend import Array, Kernels, Problem
from normkit._cpu.runtime import buffers
from normkit._cpu.runtime.kernels import CpuKernels
from normkit._native.memo import key_function


def _library_of(kind: type) -> str | None:
    """The name of the library whose arrays have this type, unless NumPy may convert them."""
    packages = {base.__module__.partition(".")[0] for base in kind.__mro__}
    if "torch" in packages:
        return "PyTorch"
    if packages & {"jax", "jaxlib"} and not issubclass(kind, np.ndarray):
        return "JAX"
    return "CUDA" if hasattr(kind, "__cuda_array_interface__") else None


library_of: Callable[[type], str | None] = cache(_library_of)


def _holds_masked_array(value: Any) -> bool:
    masked = sys.modules.get("numpy.ma")
    if masked is None or not isinstance(value, list | tuple):
        return masked is not None and isinstance(value, masked.MaskedArray)
    plain = {float, int, bool}.issuperset(map(type, value))
    return not plain and any(map(_holds_masked_array, value))


class HostArrays(Arrays):
    def __reduce__(self) -> str:
        return "HOST"

    def kernels(self, problem: Problem) -> Kernels:
        return CpuKernels(problem)

    def accept(self, name: str, value: Any) -> Array:
        if type(value) is np.ndarray:
            return value
        if library := library_of(type(value)):
            raise TypeError(
                f"{name} is a {library} array, but x is a NumPy array or a list: "
                "expected arrays of one library on one device"
            )
        if _holds_masked_array(value):
            raise TypeError(
                f"{name} is or holds a numpy.ma masked array: expected a plain array. Pass its "
                "data, and its valid elements as mask=~numpy.ma.getmaskarray(array)."
            )
        try:
            return np.asarray(value)
        except ValueError as error:
            raise ValueError(f"{name} is ragged: expected rows of equal length") from error

    def fingerprint(self, values: tuple[Any, ...]) -> Hashable | None:
        return key_function()(values, None)

    def form(self, array: Array) -> Form:
        dtype = array.dtype
        plain = dtype.isnative and array.flags.aligned
        native = dtype if dtype.isnative else dtype.newbyteorder()
        return Form(array.shape, array.strides, native, plain)

    def allocator(self, form: Form) -> Callable[[], Array]:
        return buffers.allocator(form.shape, form.dtype, form.strides)

    def empty(self, form: Form) -> Array:
        return self.allocator(form)()

    def copy(self, target: Array, source: Array) -> None:
        if target.dtype == source.dtype:
            target[...] = source
            return
        with np.errstate(all="ignore"):  # as in the kernels, overflow gives inf and no warning
            target[...] = source

    def valid(self, mask: Array) -> Array:
        valid = mask.astype(bool)
        if not (valid == mask).all():
            raise ValueError(
                f"mask holds {mask[valid != mask][0]}: expected booleans, or 1 for valid elements "
                "and 0 for the others"
            )
        return valid

    def addresses(self, buffers: tuple[Array, ...]) -> tuple[int, ...]:
        return tuple([0 if buffer is None else buffer.ctypes.data for buffer in buffers])

    def overlap(self, first: Array, second: Array) -> bool:
        return np.may_share_memory(first, second, 1000)  # type: ignore[arg-type]

    def writable(self, array: Array) -> bool:
        return bool(array.flags.writeable)


HOST = HostArrays()
