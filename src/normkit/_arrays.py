"""What normkit needs from an array library on one device."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from normkit._backend import Array, Kernels, Problem


class Form(NamedTuple):
    """An array without its data."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes
    dtype: np.dtype  # in native byte order
    plain: bool = True  # False if kernels cannot read it in place: byte-swapped or unaligned


class Arrays(ABC):
    """One instance serves one library on one device, and lives as long as the process."""

    def __init__(self) -> None:
        self.plans: dict[Hashable, Any] = {}

    @abstractmethod
    def kernels(self, problem: Problem) -> Kernels:
        """The kernels of the back end that runs on this device."""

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
        """Each buffer's address, and 0 for None. The CPU back end also takes NumPy arrays."""

    def writable(self, array: Array) -> bool:
        return True

    def stream(self) -> int:
        """The handle of the caller's current CUDA stream on this device."""
        return 0
