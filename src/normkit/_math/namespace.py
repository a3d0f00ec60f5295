"""Array arithmetic in the caller's own library. A library is imported only once an array is its."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from typing import Any

import numpy as np

from normkit._core import checks
from normkit._core.backend import FLOAT64, Array
from normkit._core.libraries import as_numpy, library_of


class Namespace:
    """The little that differs among NumPy, CuPy, PyTorch, JAX and Dask. `xp` has the rest."""

    lazy = False  # its arrays are graphs, and reading one may take a pass over a data set

    def __init__(self, name: str, module: str) -> None:
        self.name = name
        self.xp: Any = import_module(module)

    def cast(self, array: Array, dtype: Any) -> Array:
        return array.astype(dtype, copy=False)

    def wide(self, array: Array) -> Array:
        return self.cast(array, self.xp.float64)

    def result_dtype(self, name: str, array: Array) -> Any:
        """The array's float dtype. Integers count as float64."""
        return _floating(name, array.dtype)

    def largest(self, dtype: Any) -> float:
        return _largest(dtype)

    def epsilon(self, dtype: Any) -> float:
        return float(_finfo(dtype).eps)

    def is_float(self, array: Array) -> bool:
        return array.dtype.kind not in "biu"

    def writable(self, array: Array) -> bool:
        return self.name == "CuPy" or (isinstance(array, np.ndarray) and array.flags.writeable)

    def traced(self, array: Array) -> bool:
        """Whether the array stands for values that are not known yet."""
        return False

    def sharded_like(self, array: Array, like: Array) -> Array:
        """For a library that will not choose between two arrays that are sharded differently."""
        return array

    def to_numpy(self, array: Array) -> np.ndarray:
        return array.get() if self.name == "CuPy" else np.asarray(array)

    def elementwise(self, function: Callable[..., Any], results: int, *values: Any) -> Any:
        """What the function gives for arrays and numbers: a tuple of so many arrays."""
        return function(*values)


class DaskNamespace(Namespace):
    lazy = True

    def __init__(self) -> None:
        super().__init__("Dask", "dask.array")

    def writable(self, array: Array) -> bool:
        """Its owner puts another array in its place."""
        return True

    def elementwise(self, function: Callable[..., Any], results: int, *values: Any) -> Any:
        """In one task for each chunk, which the caller's `np.errstate` would not reach."""
        signature = "->".join(",".join(["()"] * count) for count in (len(values), results))
        quiet = partial(_without_warnings, function)
        return self.xp.apply_gufunc(quiet, signature, *values, allow_rechunk=True)


def _without_warnings(function: Callable[..., Any], *arrays: Array) -> Any:
    with np.errstate(all="ignore"):
        return function(*arrays)


class Differentiable(Namespace, ABC):
    """What `formulas` needs beyond that, from a library with automatic derivatives."""

    @abstractmethod
    def constant(self, array: Array) -> Array:
        """The array, with derivatives of 0."""

    @abstractmethod
    def rsqrt(self, array: Array) -> Array: ...

    @abstractmethod
    def sigmoid(self, array: Array) -> Array: ...

    @abstractmethod
    def erfc(self, array: Array) -> Array: ...

    @abstractmethod
    def sum(self, array: Array, axes: tuple[int, ...]) -> Array:
        """The axes stay, with size 1."""

    @abstractmethod
    def count(self, x: Array, valid: Array | None, axes: tuple[int, ...]) -> Array:
        """How many of x's elements are valid. It broadcasts to the `sum`, and may divide it."""

    def extremes(self, low: Array, high: Array, axes: tuple[int, ...]) -> tuple[Array, Array]:
        """The least of one array and the greatest of another, shaped as the `sum`."""
        over = {"axis": axes, "keepdims": True}
        return self.xp.amin(low, **over), self.xp.amax(high, **over)


class TorchNamespace(Differentiable):
    def __init__(self) -> None:
        super().__init__("PyTorch", "torch")

    def constant(self, array: Array) -> Array:
        return array.detach()

    def rsqrt(self, array: Array) -> Array:
        return array.rsqrt()

    def sigmoid(self, array: Array) -> Array:
        return array.sigmoid()

    def erfc(self, array: Array) -> Array:
        return array.erfc()

    def sum(self, array: Array, axes: tuple[int, ...]) -> Array:
        """One axis at a time, because PyTorch's sums over several lose accuracy in some layouts."""
        for axis in reversed(axes):
            array = array.sum(axis, keepdim=True)
        return array

    def count(self, x: Array, valid: Array | None, axes: tuple[int, ...]) -> Array:
        if valid is not None:
            return valid.expand(x.shape).sum(axes, keepdim=True)
        size = math.prod([x.shape[axis] for axis in axes])
        return self.xp.full((), size, dtype=self.xp.int64, device=x.device)

    def cast(self, array: Array, dtype: Any) -> Array:
        return array.to(dtype)

    def result_dtype(self, name: str, array: Array) -> Any:
        if array.is_complex():
            raise TypeError(f"{name} has dtype {array.dtype}: expected real numbers")
        return array.dtype if array.is_floating_point() else self.xp.float64

    def largest(self, dtype: Any) -> float:
        return self.xp.finfo(dtype).max

    def epsilon(self, dtype: Any) -> float:
        return self.xp.finfo(dtype).eps

    def is_float(self, array: Array) -> bool:
        return array.is_floating_point()

    def writable(self, array: Array) -> bool:
        return not array.is_inference() or self.xp.is_inference_mode_enabled()

    def to_numpy(self, array: Array) -> np.ndarray:
        exact = array.float() if array.dtype == self.xp.bfloat16 else array
        return exact.numpy(force=True)


class JaxNamespace(Differentiable):
    """Python's `float` means the most precise float that JAX is set to allow."""

    def __init__(self) -> None:
        super().__init__("JAX", "jax.numpy")
        self._lax = import_module("jax.lax")

    def constant(self, array: Array) -> Array:
        return self._lax.stop_gradient(array)

    def rsqrt(self, array: Array) -> Array:
        return self._lax.rsqrt(array)

    def sigmoid(self, array: Array) -> Array:
        return self._lax.logistic(array)

    def erfc(self, array: Array) -> Array:
        return self._lax.erfc(array)

    def sum(self, array: Array, axes: tuple[int, ...]) -> Array:
        return array.sum(axes, keepdims=True)

    def count(self, x: Array, valid: Array | None, axes: tuple[int, ...]) -> Array:
        if valid is None:
            return self.xp.asarray(float(math.prod(x.shape[axis] for axis in axes)), x.dtype)
        return self.xp.broadcast_to(valid, x.shape).sum(axes, x.dtype, keepdims=True)

    def wide(self, array: Array) -> Array:
        return array.astype(float)

    def result_dtype(self, name: str, array: Array) -> Any:
        dtype = super().result_dtype(name, array)
        return self.xp.result_type(float) if dtype == FLOAT64 else dtype

    def traced(self, array: Array) -> bool:
        return isinstance(array, import_module("jax.core").Tracer)

    def sharded_like(self, array: Array, like: Array) -> Array:
        jax = import_module("jax")
        own, wanted = (jax.typeof(each).sharding for each in (array, like))
        if own.spec == wanted.spec or not np.ndim(array):
            return array
        mesh = (own if any(own.spec) else wanted).mesh
        reshard = partial(jax.sharding.reshard, out_shardings=wanted.update(mesh=mesh))
        return jax.jit(reshard)(array)  # which finds the devices without `set_mesh`


@cache
def _floating(name: str, dtype: np.dtype) -> np.dtype:
    return checks.floating(name, dtype.newbyteorder("="))


def _finfo(dtype: np.dtype) -> Any:
    return (import_module("ml_dtypes").finfo if dtype.name == "bfloat16" else np.finfo)(dtype)


@cache
def _largest(dtype: np.dtype) -> float:
    return float(_finfo(dtype).max)


NUMPY = Namespace("NumPy", "numpy")


@cache
def _library(name: str) -> Namespace:
    if name == "PyTorch":
        return TorchNamespace()
    if name == "Dask":
        return DaskNamespace()
    return JaxNamespace() if name == "JAX" else Namespace("CuPy", "cupy")


class _Namespaces(dict[type, Namespace]):
    def __missing__(self, kind: type) -> Namespace:
        library = library_of(kind)
        if library == "CUDA" and not any(b.__module__.startswith("cupy") for b in kind.__mro__):
            raise TypeError(
                f"got a {kind.__name__}, which has no arithmetic: expected a CuPy array. "
                "cupy.asarray wraps it without a copy."
            )
        self[kind] = NUMPY if library is None else _library(library)
        return self[kind]


NAMESPACES = _Namespaces()


def common(**values: Any) -> tuple[Namespace, list[Array]]:
    """The one library of some values, and the values as its arrays. None stays None."""
    found = {name: NAMESPACES[type(value)] for name, value in values.items() if value is not None}
    first = next((name for name, space in found.items() if space is not NUMPY), None)
    space = NUMPY if first is None else found[first]
    for name, own in found.items():
        if own is NUMPY and space.name in ("NumPy", "JAX", "Dask"):
            array = as_numpy(name, values[name])
            space.result_dtype(name, array)
            values[name] = space.xp.asarray(array)
        elif own is not space:
            raise TypeError(
                f"{name} is a {own.name} array, but {first} is a {space.name} array: "
                "expected arrays of one library on one device"
            )
    return space, list(values.values())
