"""A GPU gives NaN after any change to what backward reads, and only then."""

import numpy as np
import pytest

from normkit._arrays import gpu
from normkit._calls import steps
from normkit._calls.operation import run
from normkit._core.options import Options
from tests.contract.backends import Ptx
from tests.cuda.paths import PATHS

rng = np.random.default_rng(0)


@pytest.fixture
def tally_from(monkeypatch):
    """Sets LEAST_TALLIED. No plan is shared with other tests."""
    plans = []

    def set_least(size):
        monkeypatch.setattr(steps, "LEAST_TALLIED", size)
        plans.append(gpu.staging().prepared)
        plans[-1].clear()

    yield set_least
    for each in plans:
        each.clear()


def flip_a_bit(arrays, array, place):
    address, byte = array.address + place * array.dtype.itemsize, np.empty(1, np.uint8)
    arrays.device.transfer(byte.ctypes.data, address, 1)
    byte ^= 1
    arrays.device.transfer(address, byte.ctypes.data, 1)


@pytest.mark.parametrize("norm", ["layer_norm", "batch_norm"])
@pytest.mark.parametrize("least", [0, steps.LEAST_TALLIED], ids=["tallied", "a pass of its own"])
def test_one_changed_bit_spoils_every_gradient(staging, tally_from, least, norm):
    tally_from(least)
    x, dy, weight = (
        staging.upload(rng.standard_normal(shape, np.float32)) for shape in ((70, 16), (70, 16), 16)
    )
    _, saved = run(staging, Options(norm, -1, 1e-5), (x, weight, weight), None, None, True)

    def results():
        gradients = saved.backward(dy, None)[:3]
        moments = [saved.moments.mean] if norm == "layer_norm" else []
        return np.concatenate([staging.download(each).ravel() for each in (*gradients, *moments)])

    expected = results()
    assert np.isfinite(expected).all()
    for array, place in ((x, 0), (x, 777), (x, 1119), (weight, 15)):
        flip_a_bit(staging, array, place)
        assert np.isnan(results()).all()
        flip_a_bit(staging, array, place)
    np.testing.assert_array_equal(results(), expected)


def test_a_refill_with_other_one_hot_rows_spoils_the_gradient(staging):
    rows = np.eye(16, dtype=np.float32)
    x = staging.upload(rows[[0, 15]])
    y, saved = run(staging, Options("layer_norm", -1, 1e-5), (x,), None, None, True)
    for label in range(1, 16):  # the ones' places have the same sum
        refill = rows[[label, 15 - label]]
        staging.device.transfer(x.address, refill.ctypes.data, refill.nbytes)
        assert np.isnan(staging.download(saved.backward(y, None).x)).all()


@pytest.mark.thorough
@pytest.mark.parametrize("path", PATHS)
def test_every_path_tallies_each_element_once(driver, tally_from, path):
    tally_from(0)
    case = PATHS[path][0]()
    case.check(Ptx())
    assert sum("tallies" in each.name for each in driver.launches) == 2
    saved = Ptx().call(f"{case.norm}_forward", **case.inputs())[1]._saved
    arrays = saved.operation.arrays
    for changes in (False, True):
        if changes:
            flip_a_bit(arrays, saved.arrays.x, 3)
        saved.operation.check_unchanged(saved, witness := arrays.upload(np.zeros(1)))
        assert np.isnan(arrays.download(witness)[0]) == changes
