"""`saved` refers to arrays that their owner can still change or move."""

import copy
import pickle

import numpy as np
import pytest
import torch

import normkit as nk
from normkit._cpu.schedule import cuts
from tests.contract.cases import call, draw, every
from tests.reference import assert_within_bounds


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda saved: pickle.loads(pickle.dumps(saved))])
@pytest.mark.parametrize("put", [np.array, torch.tensor], ids=["NumPy", "PyTorch"])
def test_a_copy_gives_the_same_gradients(clone, put):
    case = draw(call("batch", 45, 37))
    _, saved = nk.batch_norm_forward(put(case.x), put(case.weight), put(case.bias))
    gradients = (nk.backward(put(case.dy), each)[:3] for each in (clone(saved), saved))
    for result, expected in zip(*gradients, strict=True):
        np.testing.assert_array_equal(result, expected)


@every([call("instance", 250, 3, 4), call("layer", 250, 3, 5, axis=1)])
def test_a_pickle_serves_a_machine_with_other_caches(call, monkeypatch, fresh_plans):
    case = draw(call)
    monkeypatch.setattr(cuts, "L1", 48 << 10)
    pickled = pickle.dumps(getattr(nk, f"{call.norm}_forward")(**case.inputs())[1])
    monkeypatch.setattr(cuts, "L1", 32 << 10)
    fresh_plans()
    g = nk.backward(case.dy, pickle.loads(pickled))
    assert_within_bounds(case.expected(), dx=g.x, dweight=g.weight, dbias=g.bias)


@pytest.mark.parametrize("name", ["x", "weight", "mask"])
def test_an_input_that_was_resized_is_refused(name):
    inputs = {"x": np.ones((4, 8), "f4"), "weight": np.ones(8, "f4"), "mask": np.ones(4, bool)}
    y, saved = nk.layer_norm_forward(**inputs)
    nk.backward(y, saved)
    inputs[name].resize(2, refcheck=False)
    with pytest.raises(ValueError, match=f"saved {name} has shape"):
        nk.backward(y, saved)


def test_arrays_that_come_back_in_another_form_are_converted():
    """As PyTorch's hooks for saved tensors may return them."""
    case = draw(call("layer", 9, 37))
    _, saved = nk.layer_norm_forward(case.x, case.weight)
    expected = nk.backward(case.dy, saved)
    weight, stats = case.weight.astype(np.float64), np.asfortranarray(saved.arrays.stats)
    saved.arrays = saved.arrays._replace(weight=weight, stats=stats)
    np.testing.assert_equal(nk.backward(case.dy, saved), expected)


def test_arrays_that_come_back_as_memory_maps(tmp_path):
    """As joblib hands large arrays to its workers."""
    case = draw(call("layer", 9, 37))
    _, saved = nk.layer_norm_forward(case.x, case.weight)
    expected = nk.backward(case.dy, saved)
    for name in ("x", "weight", "stats"):
        np.save(tmp_path / name, getattr(saved.arrays, name))
        mapped = np.load(tmp_path / f"{name}.npy", mmap_mode="r")
        saved.arrays = saved.arrays._replace(**{name: mapped})
    np.testing.assert_equal(nk.backward(case.dy, saved), expected)
