"""Dask arrays for tests: cut as asked, or read from a file by tasks."""

import dask
import dask.array as da
import numpy as np

from tests.contract.backends import Dask


class Cut(Dask):
    """Arrays of x's shape get these chunks, and the others stay NumPy's."""

    def __init__(self, shape, chunks):
        super().__init__()
        self.shape, self.chunks = shape, chunks

    def put(self, array):
        return da.from_array(array, self.chunks) if array.shape == self.shape else array

    def get(self, array):
        if array.shape == self.shape:
            assert array.chunks == da.empty(self.shape, chunks=self.chunks).chunks
        return super().get(array)


def normal(*shape, mean=3.0, dtype=np.float32, seed=0):
    return np.random.default_rng(seed).normal(mean, 2, shape).astype(dtype)


def from_file(path, shape, rows):
    """Each task reads its float32 rows into memory, as for a Zarr or HDF5 store."""
    size = rows * shape[1]

    def read(number):
        return np.fromfile(path, np.float32, size, offset=4 * size * number).reshape(rows, -1)

    pieces = (dask.delayed(read)(number) for number in range(shape[0] // rows))
    return da.concatenate([da.from_delayed(each, (rows, shape[1]), np.float32) for each in pieces])


def never(*_, **__):
    """As the scheduler, it shows that nothing is computed."""
    raise AssertionError("a Dask array was computed")


def lazily():
    return dask.config.set(scheduler=never)
