"""Tells which library a value is from, without importing any."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np


def _library_of(kind: type) -> str | None:
    """The name of the library whose arrays have this type, unless NumPy may convert them."""
    packages = {base.__module__.partition(".")[0] for base in kind.__mro__}
    if "torch" in packages:
        return "PyTorch"
    if packages & {"jax", "jaxlib"} and not issubclass(kind, np.ndarray):
        return "JAX"
    if "dask" in packages:
        return "Dask"
    return "CUDA" if hasattr(kind, "__cuda_array_interface__") else None


library_of: Callable[[type], str | None] = cache(_library_of)


def is_lazy(value: Any) -> bool:
    """Whether it is one of Dask's collections, or wraps one, as a DataArray may."""
    if not hasattr(type(value), "__dask_graph__"):
        return False
    return getattr(value, "variable", value).__dask_graph__() is not None  # without coordinates


def _is_masked_array(value: Any) -> bool:
    masked = sys.modules.get("numpy.ma")
    return masked is not None and isinstance(value, masked.MaskedArray)


def _holds(module: str, is_one: Callable[[Any], bool], value: Any) -> bool:
    """Whether a value, or anything in nested lists, is one of a kind that needs the module."""
    if module not in sys.modules or not isinstance(value, list | tuple):
        return is_one(value)
    plain = {float, int, bool}.issuperset(map(type, value))
    return not plain and any(_holds(module, is_one, each) for each in value)


def as_numpy(name: str, value: Any) -> np.ndarray:
    """The value as a NumPy array, or an error that names the argument."""
    if type(value) is np.ndarray:
        return value
    if _holds("dask", is_lazy, value):
        raise TypeError(
            f"{name} is or holds a Dask array, which would have to be loaded whole: call "
            ".compute() on it, or pass x as one Dask array"
        )
    if library := library_of(type(value)):
        raise TypeError(
            f"{name} is a {library} array, but x is a NumPy array or a list: "
            "expected arrays of one library on one device"
        )
    if _holds("numpy.ma", _is_masked_array, value):
        raise TypeError(
            f"{name} is or holds a numpy.ma masked array: expected a plain array. Pass its "
            "data, and its valid elements as mask=~numpy.ma.getmaskarray(array)."
        )
    try:
        return np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} is ragged: expected rows of equal length") from error
