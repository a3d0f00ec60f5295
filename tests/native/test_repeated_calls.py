"""A call that is like an earlier one takes a compiled shortcut, which must change nothing else."""

import gc
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import torch

import normkit as nk
import normkit.torch as nkt
from normkit._calls.operation import Operation
from normkit._cpu.runtime.kernels import Pass

rng = np.random.default_rng(0)
X = rng.standard_normal((4, 6, 3), np.float32)
LIBRARIES = {"NumPy": np.array, "PyTorch": torch.tensor, "JAX": jnp.array}
every_library = pytest.mark.parametrize("put", LIBRARIES.values(), ids=LIBRARIES)
eager_libraries = pytest.mark.parametrize("put", [np.array, torch.tensor], ids=["NumPy", "PyTorch"])


def normalize(norm, x, **options):
    return getattr(nk, norm)(*[x] * (2 if norm.startswith("add") else 1), **options)


@every_library
@pytest.mark.parametrize(
    ("norm", "option", "right", "wrong"),
    [
        ("layer_norm", "axis", (1, 2), (True, 2.0)),
        ("layer_norm", "axis", (1, 2), [1, 2.0]),
        ("layer_norm", "axis", (1, 2), (np.True_, 2)),
        ("layer_norm", "axis", (1, 2), (np.int64(1), np.float64(2))),
        ("layer_norm", "axis", 1, np.array(1.0)),
        ("layer_norm", "axis", 1, torch.tensor(True)),
        ("moments", "axis", (0, 1), (False, True)),
        ("batch_norm", "channel_axis", 1, np.float32(1)),
        ("group_norm", "groups", 2, Decimal(2)),
        ("layer_norm", "eps", 0.5, Decimal("0.5")),
        ("layer_norm", "eps", 0.5, 0.5 + 0j),
        ("layer_norm", "eps", 0.5, np.array(0.5 + 0j)),
        ("layer_norm", "eps", 0.5, np.array([0.5])),
        ("layer_norm", "eps", 0.5, np.ma.array(0.5, mask=True)),
        ("layer_norm", "eps", 0.5, torch.tensor(0.5, requires_grad=True)),
        ("layer_norm", "eps", 1, np.True_),
        ("layer_norm", "eps", 1, np.datetime64(1, "ns")),
        ("add_rms_norm", "dropout", 0.0, 0j),
        ("add_rms_norm", "seed", 1, True),
    ],
    ids=repr,
)
def test_an_option_that_only_equals_an_earlier_one_is_refused(put, norm, option, right, wrong):
    for _ in range(2):
        normalize(norm, put(X), **{option: right})
    with pytest.raises(TypeError, match=f"{option} must be"):
        normalize(norm, put(X), **{option: wrong})


SCALARS = {
    "NumPy": np.array,
    "JAX": jnp.array,
    "PyTorch": torch.tensor,
    "scalar": lambda value: np.array(value)[()],
}


@every_library
@pytest.mark.parametrize("scalar", SCALARS.values(), ids=SCALARS)
def test_an_array_without_axes_counts_by_its_value(put, scalar):
    x = put(X)
    for options in (
        {"eps": 0.5, "dropout": 0.5, "seed": 3},
        {"eps": 2, "dropout": 0.25, "seed": 4},
    ):
        for axis in (1, 2):
            given = {name: scalar(value) for name, value in (options | {"axis": axis}).items()}
            expected = nk.add_layer_norm(x, x, axis=axis, **options)
            np.testing.assert_array_equal(nk.add_layer_norm(x, x, **given), expected)


@pytest.mark.parametrize("half", [jnp.float32(0.5), np.array(0.5, ml_dtypes.bfloat16)], ids=repr)
def test_running_statistics_take_arrays_without_axes(half):
    layer, expected = (
        nk.BatchNorm(6, eps=half, momentum=half),
        nk.BatchNorm(6, eps=0.5, momentum=0.5),
    )
    np.testing.assert_array_equal(layer(X), expected(X))
    np.testing.assert_equal(layer.state_dict(), expected.state_dict())
    state = layer.running_mean, layer.running_var, nk.moments(X, (0, 2))
    np.testing.assert_equal(*(nk.update_running(*state, momentum=m) for m in (half, 0.5)))


def test_an_option_that_is_changed_in_place_is_read_again():
    eps, axis = np.array(0.5), [1]
    for eps[()], axis[0] in ((0.5, 1), (0.5, 1), (2.0, 1), (2.0, 2)):
        expected = nk.layer_norm(X, axis=axis[0], eps=float(eps))
        np.testing.assert_array_equal(nk.layer_norm(X, axis=axis, eps=eps), expected)


@pytest.mark.parametrize("axis", [2**70, (0,) * 5000, ((((0,),),),)], ids=["huge", "long", "deep"])
def test_options_that_fit_no_key_are_refused(axis):
    nk.layer_norm(X)
    with pytest.raises((TypeError, ValueError), match="axis"):
        nk.layer_norm(X, axis=axis)


def test_a_tensor_is_told_from_its_negated_view():
    x = torch.tensor(X)
    y = [nk.rms_norm(x) for _ in range(2)][-1]
    assert torch.equal(nk.rms_norm(torch._neg_view(x)), -y)


def test_a_graph_is_recorded_exactly_when_autograd_would():
    x, weight = torch.tensor(X), torch.ones(3)
    for _ in range(2):
        for requires_grad in (False, True):
            for mode in (torch.enable_grad, torch.no_grad):
                with mode():
                    y = nk.layer_norm(x, weight.requires_grad_(requires_grad))
                    assert y.requires_grad == (x * weight).requires_grad


def test_tensors_may_overlap_without_sharing_a_storage():
    memory = rng.standard_normal((6, 8), np.float32)
    x, apart, across = (torch.from_numpy(memory[rows : rows + 2]) for rows in (2, 4, 3))
    expected = nk.layer_norm(x)
    assert torch.equal(nk.layer_norm_forward(x, out=apart)[0], expected)
    with pytest.raises(ValueError, match="out overlaps x"):
        nk.layer_norm_forward(x, out=across)
    assert torch.equal(nk.layer_norm(x, out=across), expected)


@pytest.mark.parametrize("offset", [0, 5000])
@pytest.mark.parametrize("name", ["running_var", "weight"])
def test_a_tensor_whose_storage_was_freed_is_refused(name, offset):
    """Sharded training frees a flat buffer, of which the parameters are views."""
    layer, flat, x = nkt.BatchNorm1d(6), torch.ones(offset + 6), torch.tensor(X)
    getattr(layer, name).data = flat[offset:]
    layer(x).sum().backward()
    y = layer(x)
    flat.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="freed"):
        layer(x)
    if name == "weight":
        with pytest.raises(ValueError, match="freed"):
            y.sum().backward()


def every_way(put, rows):
    """Calls that reach each kind of step, and that fail at each."""
    x, dy = (put(rng.standard_normal((rows, 64), np.float32)) for _ in range(2))
    weight, mask, bad = put(np.ones(64, "f4")), put(np.ones(rows, int)), put(np.full(rows, 2))
    out, huge, layer = x * 0, dy * 5e37, nk.BatchNorm(64)

    def run():
        nk.layer_norm(x, weight, mask=mask, eps=np.float32(0.5))
        nk.rms_norm(x[::-1] if put is np.array else x[::2])
        nk.layer_norm(x, out=out)
        nk.moments(x, (0,))
        _, saved = nk.add_layer_norm_forward(x, x, weight, dropout=0.5, seed=2**63)
        nk.backward(dy, saved, dy)
        nk.backward(huge, nk.batch_norm_forward(x, weight)[1])
        layer.backward(layer(np.asarray(x)))
        for wrong in ({"seed": -1}, {"mask": bad}, {"axis": 2}):
            with pytest.raises(ValueError):
                nk.add_layer_norm_forward(x, x, weight, **wrong)

    return run, [x, dy, weight, mask, bad, out, huge, layer.running_mean]


@eager_libraries
@pytest.mark.parametrize("rows", [8, 2100])
def test_no_reference_is_leaked_or_lost(put, rows):
    run, arrays = every_way(put, rows)
    watched = [*arrays, np.dtype("f4"), np.dtype("f8"), nk.Saved, nk.Gradients, np.ndarray]

    def census(calls):
        for _ in range(calls):
            run()
        gc.collect()
        sys._clear_type_cache()  # it holds the names of recent lookups
        shared = [sys.getrefcount(value) for value in (None, True, False, 0, 2)]
        return [sys.getrefcount(value) for value in watched], [*shared, sys.getallocatedblocks()]

    (before, shared_before), (after, shared_after) = census(20), census(100)
    assert after == before
    np.testing.assert_allclose(shared_after, shared_before, rtol=0, atol=90)  # less than 1 a run


@eager_libraries
def test_nothing_holds_a_calls_arrays(put):
    x, weight = put(X), put(X[0, 0])
    for _ in range(2):
        y, saved = nk.layer_norm_forward(x, weight)
        gradients = nk.backward(y, saved)
    references = [weakref.ref(array) for array in (x, weight, y, gradients.x, gradients.weight)]
    del x, weight, y, saved, gradients
    assert [reference() for reference in references] == [None] * 5


@eager_libraries
def test_a_plan_that_was_forgotten_needs_no_garbage_collector(put, monkeypatch):
    """Training loops often switch that off."""
    monkeypatch.setattr("normkit._native.memo.MOST_CACHED", 3)
    batch = rng.standard_normal((400, 3), np.float32)

    def run(rows):
        x = put(batch[:rows])
        y, saved = nk.layer_norm_forward(x, mask=put(np.ones(2 * rows, bool))[::2])
        nk.backward(y, saved)
        nk.moments(x, 0)

    def census():
        return sum(type(each) in (Operation, Pass) for each in gc.get_objects())

    gc.disable()
    try:
        for rows in range(2, 400):
            run(rows)
            if rows == 300:  # all caches are full
                before = census()
        assert census() < before + 100
    finally:
        gc.enable()


def test_threads_get_their_own_results_while_plans_come_and_go(monkeypatch):
    monkeypatch.setattr("normkit._native.memo.MOST_CACHED", 3)
    batch = rng.standard_normal((1200, 64), np.float32)
    y, saved = nk.layer_norm_forward(batch)
    dx = nk.backward(batch, saved).x

    def check(seed):
        for start, rows in np.random.default_rng(seed).choice([1, 7, 300, 600], (150, 2)):
            part = slice(start, start + rows)
            own, saved = nk.layer_norm_forward(batch[part])
            assert np.array_equal(nk.backward(batch[part], saved).x, dx[part])
            assert np.array_equal(own, y[part])

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(check, range(4)))
