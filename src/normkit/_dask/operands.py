"""Takes a call's arguments as Dask arrays of x's rank, cut like x. Nothing is read for that."""

from __future__ import annotations

import math
import mmap
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
from numpy.lib.stride_tricks import as_strided

from normkit._arrays.host import HOST
from normkit._core import checks
from normkit._core.arrays import Form
from normkit._core.layout import dense
from normkit._core.libraries import as_numpy, is_lazy, library_of
from normkit._core.plan import Plan
from normkit._dask.graphs import Chunks, each_chunk


class _Stored:
    """An array that may lie in a file. `from_array` would copy a memory-mapped one whole."""

    def __init__(self, array: Any) -> None:
        self._array, self.shape, self.dtype = array, tuple(array.shape), np.dtype(array.dtype)
        self.ndim = len(self.shape)

    def __getitem__(self, index: Any) -> Any:
        return np.asanyarray(self._array[index])


def accept(name: str, value: Any, large: bool = True) -> Any:
    """A Dask array, a NumPy array, or if it may be as `large` as x, a `_Stored`."""
    if is_lazy(value):
        return _lazy(name, value)
    if library := library_of(type(value)):
        raise TypeError(
            f"{name} is a {library} array, but x is a Dask array: expected Dask or NumPy arrays"
        )
    value = _unlabelled(value)
    in_memory = type(value) is np.ndarray and value.flags.writeable
    is_array = isinstance(getattr(value, "dtype", None), np.dtype) and np.ndim(value) > 0
    if large and is_array and not in_memory and not np.ma.isMaskedArray(value):
        return _Stored(_compact_copy(value) if _views_writable_memory(value) else value)
    array = as_numpy(name, value)
    checks.floating(name, HOST.form(array).dtype)
    return _accepted(name, array)


def _unlabelled(value: Any) -> Any:
    """The NumPy array in one of pandas or xarray, unless that has yet to be read from a file."""
    library = type(value).__module__.partition(".")[0]
    if library == "xarray" and getattr(value, "_in_memory", False):
        return value.data
    return np.asarray(value) if library == "pandas" else value


def _views_writable_memory(array: Any) -> bool:
    """A read-only view, as `broadcast_to` and pandas give, still changes with its base."""
    writable = False
    while array is not None:
        if isinstance(array, mmap.mmap):
            return False
        writable |= isinstance(array, np.ndarray) and array.flags.writeable
        writable |= isinstance(array, bytearray)
        array = array.obj if isinstance(array, memoryview) else getattr(array, "base", None)
    return writable


def _compact_copy(array: np.ndarray) -> np.ndarray:
    """Elements that share memory, as in a broadcast or in sliding windows, still do."""
    ascending = tuple(slice(None, None, -1 if stride < 0 else 1) for stride in array.strides)
    own = array[tuple(slice(None if stride else 1) for stride in array.strides)][ascending]
    span = 1 + sum((n - 1) * s for n, s in zip(own.shape, own.strides, strict=True)) // own.itemsize
    if 0 < span < own.size and not any(stride % own.itemsize for stride in own.strides):
        copy = as_strided(as_strided(own, [span], [own.itemsize]).copy(), own.shape, own.strides)
    else:
        copy = own.copy()
    return np.broadcast_to(copy[ascending], array.shape)


def _lazy(name: str, value: Any) -> Any:
    array = value if isinstance(value, da.Array) else getattr(value, "data", None)  # as in xarray
    if not isinstance(array, da.Array):
        kind = type(value)
        raise TypeError(
            f"{name} is a {kind.__module__.partition('.')[0]} {kind.__name__}: expected a Dask "
            "array, or a DataArray that holds one"
        )
    if any(map(math.isnan, array.shape)):
        raise ValueError(
            f"{name} has shape {array.shape}: expected known sizes. {name}.compute_chunk_sizes() "
            "finds them, in one pass."
        )
    _chunk(name, da.utils.meta_from_array(array))
    return array.copy()  # assigning to a Dask array changes its graph


def form_of(array: Any) -> Form:
    return dense(tuple(array.shape), HOST.form(np.empty(0, array.dtype)).dtype)


def placed(name: str, array: Any, shape: tuple[int, ...], chunks: Chunks) -> Any:
    """What `accept` gave, with axes of size 1 inserted to make `shape`. `chunks` are x's."""
    cut, own, sizes = chunks_for(shape, chunks), [], list(array.shape)
    for axis, size in enumerate(shape):
        if sizes[:1] == [size]:
            own.append(axis)
            sizes.pop(0)
    own_chunks = tuple(cut[axis] for axis in own)
    if isinstance(array, da.Array):
        array = rechunked(array, own_chunks)
    else:  # it copies a NumPy array, which may be changed before the result is computed
        array = da.from_array(array, own_chunks, name=False, meta=np.ndarray)
    array = array[tuple(slice(None) if axis in own else None for axis in range(len(shape)))]
    dtype = bool if name == "mask" else array.dtype
    return each_chunk("accept", partial(_accepted, name), dtype, chunk=array)


def chunks_for(shape: tuple[int, ...], chunks: Chunks) -> Chunks:
    """Of an array that broadcasts to x."""
    return tuple(own if sum(own) == n else (n,) for n, own in zip(shape, chunks, strict=True))


def rechunked(array: Any, chunks: Chunks) -> Any:
    if array.chunks == chunks:
        return array
    if array.size == 0:  # `rechunk` leaves these as they are
        return da.empty(array.shape, dtype=array.dtype, chunks=chunks)
    return array.rechunk(chunks)


def working_chunks(plan: Plan, chunks: Chunks) -> Chunks:
    """x's without empty ones, such that each has whole groups or lies within one group."""
    if 0 in plan.y.shape:
        return tuple((size,) for size in plan.y.shape)
    cut = [tuple(size for size in sizes if size) for sizes in chunks]
    if plan.options.norm.grouped:
        axis = plan.options.axis
        ends = np.cumsum(cut[axis])
        depth = ends[-1] // plan.options.groups
        if max(cut[axis]) >= depth:
            ends = np.union1d([0], ends // depth * depth)
        else:
            ends = np.union1d(ends, np.arange(0, ends[-1], depth))
        cut[axis] = tuple(np.diff(ends).tolist())
    return tuple(cut)


def _accepted(name: str, chunk: Any) -> np.ndarray:
    """A Dask array does not always know what its chunks are."""
    array = _chunk(name, chunk)
    return HOST.valid(array) if name == "mask" and array.dtype != bool else array


def _chunk(name: str, chunk: Any) -> np.ndarray:
    if not isinstance(chunk, np.ndarray) and hasattr(chunk, "__array_function__"):
        kind = type(chunk)
        raise TypeError(
            f"{name} has chunks of {kind.__module__}.{kind.__qualname__}: expected NumPy arrays"
        )
    return as_numpy(name, chunk)
