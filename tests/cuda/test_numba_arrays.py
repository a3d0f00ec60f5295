"""Numba's device arrays, on a GPU and with their memory on the stand-in."""

from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
from cuda.bindings.driver import CUdeviceptr, CUstream
from numba import cuda
from numba.cuda.cudadrv.devicearray import DeviceNDArray
from numba.cuda.cudadrv.driver import MemoryPointer, Stream

import normkit as nk
from normkit._arrays import libraries
from tests.contract.backends import Cpu
from tests.contract.cases import LAYOUTS, add_mask, call, draw, every
from tests.reference import assert_within_bounds, moments_reference


class Numba(Cpu):
    """For dense arrays, in any order."""

    def __init__(self, device, stream, wait):
        self.device, self.stream, self.wait = device, stream, wait

    def put(self, array):
        placed = DeviceNDArray(array.shape, array.strides, array.dtype, self.stream)
        self.device.transfer(placed.device_ctypes_pointer.value, array.ctypes.data, array.nbytes)
        self.wait()
        return placed

    def get(self, array):
        assert int(array.stream) == int(self.stream)
        self.wait()
        memory = np.empty(array.nbytes, np.uint8)
        self.device.transfer(memory.ctypes.data, array.device_ctypes_pointer.value, array.nbytes)
        return np.ndarray(array.shape, array.dtype, memory, strides=array.strides)


@pytest.fixture
def numba(staging, request, monkeypatch):
    libraries._numba_arrays.cache_clear()
    if request.node.get_closest_marker("gpu"):
        yield Numba(staging.device, cuda.stream(), cuda.synchronize)
        return

    def memalloc(size):
        memory = staging.device.allocate(size)
        return MemoryPointer(None, CUdeviceptr(memory.address), size, owner=memory)

    context = SimpleNamespace(memalloc=memalloc)
    monkeypatch.setattr("numba.cuda.cudadrv.devices.get_context", lambda: context)
    monkeypatch.setattr(cuda, "current_context", lambda: context)
    monkeypatch.setattr(cuda, "gpus", [nullcontext()])
    yield Numba(staging.device, Stream(CUstream(0x77)), lambda: None)
    nk.release_memory()
    assert {each.stream for each in request.getfixturevalue("driver").launches} == {0x77}


@every([call("layer", 70, 16), call("batch", 9, 3)])
def test_results_are_on_the_stream_of_x(numba, call):
    draw(call).check(numba)


def test_a_repeated_call_neither_allocates_nor_plans(numba, monkeypatch):
    case = draw(call("batch", 9, 3))
    arguments, dy = case.arguments(numba), numba.put(case.dy)

    def step():
        arguments["x"].stream = Stream(
            numba.stream.handle, external=True
        )  # as `as_cuda_array` does
        y, saved = nk.batch_norm_forward(**arguments)
        return saved.operation, {"y": numba.get(y), "dx": numba.get(nk.backward(dy, saved).x)}

    first, _ = step()
    monkeypatch.setattr(libraries.NumbaArrays, "_allocate", None)
    second, results = step()
    assert second is first
    assert_within_bounds(case.expected(), **results)


def test_a_view_keeps_a_results_memory_from_reuse(numba):
    first, second = draw(call("layer", 70, 16)), draw(call("layer", 70, 16), rng=1)
    y = nk.layer_norm(**first.arguments(numba))
    tail = y.gpu_data.view(3 * y.strides[0])  # as slicing does
    expected, view = numba.get(y)[3:], DeviceNDArray((67, 16), y.strides, y.dtype, y.stream, tail)
    del tail
    del y
    nk.layer_norm(**second.arguments(numba))
    np.testing.assert_array_equal(numba.get(view), expected)


def test_copies_and_views(numba):
    case = add_mask(draw(call("group", 3, 12, 5, 7, groups=4), layout="channels-last"), "positions")
    case.options["mask"] = LAYOUTS["fortran"](case.options["mask"]).astype(np.int32)
    y, saved = nk.group_norm_forward(**case.arguments(numba))
    assert_within_bounds(case.expected(), y=numba.get(y))
    expected = moments_reference(case.x.reshape(3, 4, -1), 2, case.valid.reshape(3, 4, -1))
    np.testing.assert_array_equal(numba.get(saved.moments.count), expected["count"])
    assert_within_bounds(expected, np.float32, var=numba.get(saved.moments.var))
