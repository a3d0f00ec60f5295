"""The path from a call to the driver, on the stand-in."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import normkit as nk
from normkit import _cuda
from normkit._arrays import gpu as gpu_arrays
from normkit._arrays import libraries
from normkit._arrays.device import StagingArrays
from normkit._calls.operation import run
from normkit._core.backend import FLOAT16, FLOAT32, Layout, Problem
from normkit._core.operands import Inputs
from normkit._core.options import Options
from normkit._cuda import schedule
from normkit._cuda.kernels.arguments import Forward
from normkit._cuda.kernels.teams import Divisor
from normkit._cuda.runtime import driver as product_driver
from normkit._cuda.runtime import launch
from tests.contract.backends import Ptx
from tests.contract.cases import LAYOUTS, call, draw
from tests.cuda import standin
from tests.reference import assert_within_bounds, reference


def batch_norm_on(arrays, case):
    inputs = Inputs(*map(arrays.upload, (case.x, case.weight, case.bias)))
    y, saved = run(arrays, Options("batch_norm", 1, 1e-5), inputs, None, None, True)
    dx = nk.backward(arrays.upload(case.dy), saved).x
    assert_within_bounds(case.expected(), y=arrays.download(y), dx=arrays.download(dx))


@pytest.mark.parametrize("current", [0, 100, 101], ids=["none", "another", "its own"])
def test_work_goes_to_the_arrays_device_and_stream(driver, current):
    arrays = StagingArrays(launch.open_device(1))
    arrays.stream = lambda: 0x77
    driver.cuCtxPushCurrent(current)
    batch_norm_on(arrays, draw(call("batch", 9, 3)))
    assert driver.cuCtxPopCurrent()[1] == current
    assert {(each.context, each.stream) for each in driver.launches + driver.checks} == {
        (101, 0x77)
    }


def test_staging_uses_the_current_device(driver):
    assert gpu_arrays.staging().device.ordinal == 0
    driver.cuCtxPushCurrent(101)
    assert gpu_arrays.staging().device.ordinal == 1
    driver.cuCtxPopCurrent()


def test_threads_share_kernels_but_not_parameters(driver):
    cases = [draw(call("batch", 9, 3), rng=seed) for seed in range(4)]
    batch_norm_on(gpu_arrays.staging(), cases[0])
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda case: batch_norm_on(gpu_arrays.staging(), case), cases))


def test_staged_memory_is_returned(driver):
    before = len(driver.memory.sizes)
    draw(call("batch", 9, 3)).check(Ptx())
    assert len(driver.memory.sizes) <= before


def test_one_plan_serves_aligned_and_unaligned_buffers(driver):
    """The interpreter faults on a 128-bit access that is not aligned."""
    arrays, x = gpu_arrays.staging(), draw(call("layer", 71, 16)).x.ravel()
    form = arrays.form(x[:-16].reshape(70, 16))
    for first in (0, 1, 4):
        view = arrays.view(arrays.upload(x), first * x.itemsize, form)
        y = run(arrays, Options("layer_norm", -1, 1e-5), Inputs(view), None, None, False)
        expected = reference("layer_norm", x[first : first - 16].reshape(70, 16))
        assert_within_bounds(expected, y=arrays.download(y))


@pytest.mark.parametrize(
    "layout",
    [
        Layout(1 << 22, 1, 1, 2048, 1),
        Layout(1, 1 << 26, 128, 1, 1),
        Layout(1, 1 << 10, 2, 1, 1 << 22),
    ],
)
def test_the_last_block_of_2_33_elements(layout):
    """Only the end of x exists, so an index that wraps is out of bounds."""
    tail, given = 1 << 17, FLOAT32 if layout.outer > 1 else None
    problem = Problem(layout, FLOAT16, FLOAT32, None, None, True, 1e-5, given=given)
    width = layout.channels
    x = draw(call("layer", tail // width, width), np.float16).x
    with standin.installed(small=False) as driver, pytest.MonkeyPatch.context() as patch:
        arrays = gpu_arrays.staging()
        launches, _ = schedule.forward(problem, arrays.device.chip, True)
        table = arrays.upload(np.repeat(np.float32([0, 0, 1, 1, 0]), width))
        staged, y = arrays.upload(x), arrays.upload(np.zeros_like(x))
        back = (layout.size - tail) * x.itemsize
        addresses = {"x": staged.address - back, "y": y.address - back, "scratch": table.address}
        patch.setattr(driver, "blocks", slice(1) if given else slice(-1, None))
        arrays.device.program(launches[-1:])(tuple(addresses.get(n, 0) for n in Forward._fields), 0)
        last = arrays.download(y)[-1]
    if given:
        np.testing.assert_array_equal(last, x[-1])
    else:
        assert_within_bounds(reference("layer_norm", x[-1]), y=last)


def test_divisors_are_exact():
    rng = np.random.default_rng(0)
    for bits in rng.integers(1, 41, 300).tolist():
        for value in (1 << bits - 1, (1 << bits) - 1, int(rng.integers(1, 1 << bits))):
            _, factor, shift = Divisor.of(value)
            assert -(2**63) <= factor < 0
            multiple = int(rng.integers(1, 1 << 20)) * value
            for n in (0, multiple - 1, multiple, 2**62):
                assert n * (factor % 2**64) >> (63 + shift) == n // value


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int64", "bool", "float16"])
def test_copies_cast_and_broadcast(staging, dtype):
    source = np.random.default_rng(0).integers(-100, 100, (3, 1, 70)).astype(dtype)
    target = staging.upload(np.zeros((2, 3, 4, 70), order="F"))
    staging.copy(target, staging.upload(LAYOUTS["channels-last"](source)))
    np.testing.assert_array_equal(staging.download(target), np.broadcast_to(source, target.shape))


def test_numeric_masks_and_zeros(staging):
    mask = staging.upload(np.float32([1, 0, np.nan, 1, 2]))
    assert staging.download(staging.valid(mask)).tolist() == [True, False, False, True, False]
    assert staging.download(staging.zeros(staging.form(mask))).tolist() == [0] * 5


def test_errors_say_what_to_do(driver, monkeypatch):
    x = np.ones((2, 3), np.float32)
    monkeypatch.setattr(driver, "capability", (7, 5))
    with pytest.raises(RuntimeError, match=r"capability 7.5: normkit needs 8.0"):
        product_driver.Gpu(0)

    monkeypatch.setattr(driver, "cuInit", lambda _: (driver.CUresult.CUDA_ERROR_NO_DEVICE,))
    with pytest.raises(RuntimeError, match=r"CUDA_ERROR_NO_DEVICE.*nvidia-smi"):
        nk.layer_norm(x, backend="cuda")

    monkeypatch.setattr(_cuda, "find_spec", lambda _: None)
    _cuda.require_extra.cache_clear()
    with pytest.raises(ImportError, match=r"extra cu13.*pip install"):
        nk.layer_norm(x, backend="cuda")


def test_arrays_of_another_library_or_device_are_refused(driver, monkeypatch):
    class Foreign:
        __cuda_array_interface__ = None

    with pytest.raises(TypeError, match=r"Foreign: expected a CuPy.*cupy.asarray"):
        nk.layer_norm(Foreign())

    arrays = libraries.NumbaArrays(0, libraries._Stream.of(0))
    with pytest.raises(TypeError, match=r"weight is a numpy.ndarray.*numba.cuda.to_device"):
        arrays.accept("weight", np.ones(3))
    monkeypatch.setattr(arrays, "ordinal_of", lambda _: 1)
    with pytest.raises(ValueError, match="weight is on GPU 1, but x is on GPU 0"):
        arrays.accept("weight", object.__new__(arrays.kind))


def test_importing_normkit_leaves_cuda_alone():
    program = "import sys, normkit; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert "normkit" in modules
    assert not {"cuda", "cupy", "numba.cuda"} & set(modules)
