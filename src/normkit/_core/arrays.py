"""What normkit needs from an array library on one device."""

from __future__ import annotations

import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from normkit._core.backend import Array, Kernels, Problem


class Form(NamedTuple):
    """An array without its data."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes
    dtype: np.dtype  # in native byte order
    plain: bool = True  # False if kernels cannot read it in place: byte-swapped or unaligned


class Marker(NamedTuple):
    """Notices whether dense arrays change between a forward and a backward pass."""

    # (*arrays) -> a *tally*, to which kernels add the arrays of x's shape as they read them anyway.
    begin: Callable[..., Any]
    # (tally, *arrays) -> marks. What the tally lacks, which may be None, takes a pass of its own.
    take: Callable[..., Any]
    # (tally, marks, results, *arrays). After a change it raises. A GPU fills the results with NaN:
    # they are a tuple of dense arrays and one of their bytes.
    check: Callable[..., None]


class Arrays(ABC):
    """One instance serves one library on one device, and lives as long as the process."""

    gpu: int | None = None  # the device's ordinal
    needs_marks = True  # False if arrays cannot change, or the library counts their changes
    draw_seed: Callable[[], Any] = staticmethod(partial(secrets.randbits, 64))

    def __init__(self) -> None:
        self.prepared: dict[Hashable, Any] = {}  # operations

    @abstractmethod
    def kernels(self, problem: Problem) -> Kernels:
        """The kernels of the back end that runs on this device."""

    def marker(self, forms: dict[str, Form], compute: np.dtype, gaps: tuple[int, int]) -> Marker:
        """For arrays with these titles and forms, of which x is the first.

        `gaps` are as in `Problem`, but in bytes, and (0, 0) for a dense x.
        """
        raise NotImplementedError

    @abstractmethod
    def accept(self, name: str, value: Any) -> Array:
        """`value` as an array of this library and device, or an error that names the argument."""

    @abstractmethod
    def fingerprint(self, values: tuple[Any, ...]) -> Hashable | None:
        """A key that is equal only for equal forms. Values may be None. It runs on every call.

        None if some value is not as `accept` returns it.
        """

    @abstractmethod
    def form(self, array: Array) -> Form: ...

    @abstractmethod
    def empty(self, form: Form) -> Array:
        """A new array. The form is dense, with its axes in any order."""

    @abstractmethod
    def copy(self, target: Array, source: Array) -> None:
        """target[...] = source, with broadcasting and casting."""

    @abstractmethod
    def valid(self, mask: Array) -> Array:
        """A numeric mask as booleans, true where it is 1."""

    @abstractmethod
    def addresses(self, buffers: tuple[Array, ...]) -> tuple[Any, ...]:
        """Each buffer's address, and 0 for None."""

    def expose(self, mask: Array, results: list[Array]) -> None:
        """Where `valid` could not raise for a value but 0 and 1, fill dense results with NaN."""
        return

    def allocator(self, form: Form) -> Callable[[], Array]:
        """`empty` for one form, with whatever can be worked out beforehand."""
        return partial(self.empty, form)

    def stride_unit(self, dtype: np.dtype) -> int:
        """The bytes that the library counts strides in."""
        return 1

    def any_form(self, dtype: np.dtype) -> tuple[Callable[..., Array], Any]:
        """`empty` on the CPU, which takes a shape, the library's strides and the second result."""
        raise NotImplementedError

    def zeros(self, form: Form) -> Array:
        array = self.empty(form)
        array[...] = 0
        return array

    def reshape(self, array: Array, shape: tuple[int, ...]) -> Array:
        """A view with axes of size 1 inserted, or with one axis split."""
        return array.reshape(shape)

    def field(self, array: Array, index: int) -> Array:
        return array[index, ...]

    def overlap(self, first: Array, second: Array) -> bool:
        """Whether two arrays, neither of them empty, may share memory."""
        spans = []
        for array, start in zip((first, second), self.addresses((first, second)), strict=True):
            shape, strides, dtype, _ = self.form(array)
            reach = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
            low = start + sum(step for step in reach if step < 0)
            spans.append((low, low + sum(map(abs, reach)) + dtype.itemsize))
        return spans[0][0] < spans[1][1] and spans[1][0] < spans[0][1]

    def writable(self, array: Array) -> bool:
        return True

    def stream(self) -> int:
        """The handle of the caller's current CUDA stream on this device."""
        return 0
