import numpy as np
from numba import njit, prange

import normkit as nk
from normkit._cpu.simd import vector as v
from normkit._cpu.simd.machine import LANES
from normkit._cpu.simd.memory import Pointer

FLOAT32 = np.dtype(np.float32)


@v.vector_function
def rms_row(x_address, y_address, width):
    x, y = Pointer.at(x_address, FLOAT32), Pointer.at(y_address, FLOAT32)
    squares = v.Cell(v.splat(v.constant(0, v.F32)))  # a sum in each lane
    for at in v.vectors(width):
        value = v.where(at.active, x[at], 0)  # the tail has lanes past the row's end
        squares.value = v.fma(value, value, squares.value)
    rstd = 1 / v.sqrt(v.lane_sums([squares.value]) / width.to(v.F32) + 1e-5)
    rstd = v.shuffle(rstd, rstd, [0] * LANES)  # from one lane to all
    for at in v.vectors(width):
        y[at] = x[at] * rstd


@njit(parallel=True)
def rms_norm(x):
    y = np.empty_like(x)
    for row in prange(len(x)):
        rms_row(x[row].ctypes.data, y[row].ctypes.data, x.shape[1])
    return y


x = np.random.default_rng(0).standard_normal((100, 77), np.float32)
print(np.allclose(rms_norm(x), nk.rms_norm(x, eps=1e-5)))
