"""Recycled results behave as ordinary arrays, and memory stays within its limits."""

import copy
import gc
import pickle
import tracemalloc

import numpy as np
import pytest

import normkit as nk
from normkit._cpu.runtime import buffers
from tests.contract.cases import call, draw

rng = np.random.default_rng(0)
X, OTHER = rng.standard_normal((2, 256, 512), np.float32)


@pytest.fixture(autouse=True)
def empty_pool():
    gc.collect()
    nk.release_memory()


def test_memory_is_reused_and_can_be_released():
    address = nk.layer_norm(X).ctypes.data
    assert nk.layer_norm(OTHER).ctypes.data == address
    assert nk.release_memory() == X.nbytes
    assert nk.release_memory() == 0


@pytest.mark.parametrize(
    "hold",
    [
        lambda y: y[::2].T,
        lambda y: y.reshape(-1)[5:].view(np.int32),
        lambda y: np.broadcast_to(y, (2, *y.shape)),
        lambda y: y.base,
        lambda y: y.flat,
        memoryview,
        np.from_dlpack,
    ],
)
def test_memory_is_not_reused_while_anything_refers_to_it(hold):
    held = hold(nk.layer_norm(X))
    before = np.array(held).tobytes()
    others = [nk.layer_norm(OTHER) for _ in range(3)]
    assert np.array(held).tobytes() == before
    assert len({other.ctypes.data for other in others}) == 3


def test_results_are_ordinary_arrays():
    y = nk.layer_norm(X)
    assert type(y) is np.ndarray
    assert y.flags.carray
    for clone in (pickle.loads(pickle.dumps(y, protocol=5)), copy.deepcopy(y)):
        np.testing.assert_array_equal(clone, y)
    y.flags.writeable = False
    y.flags.writeable = True
    y[...] = 3
    nk.release_memory()
    assert (y == 3).all()


def test_idle_memory_is_capped(monkeypatch):
    monkeypatch.setattr(buffers, "MOST_BYTES", 4 * X.nbytes)
    results = [nk.layer_norm(X) for _ in range(10)]
    del results
    assert nk.release_memory() == 4 * X.nbytes


def traced(function):
    """The result, and the peak of memory that it took."""
    tracemalloc.start()
    try:
        return function(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_memory_stays_flat_over_many_shapes(fresh_plans):
    x = rng.standard_normal(2_000_000, np.float32)
    shapes = np.random.default_rng(0).integers(1, 1400, (3000, 2)).tolist()

    def normalize(shapes):
        for rows, width in shapes:
            nk.layer_norm(x[: rows * width].reshape(rows, width))

    normalize([(rows, 2**power) for rows in (1, 1400) for power in range(11)])  # compiles
    fresh_plans()
    nk.release_memory()
    assert traced(lambda: normalize(shapes))[1] < 64 * 2**20 + 4 * x.nbytes


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("shaped", "layout"),
    [
        (call("layer", 4096, 1024), "C"),
        (call("layer", 8, 64, 8192, axis=1), "C"),
        (call("batch", 32, 64, 32, 64), "C"),
        (call("batch", 32, 64, 32, 64), "channels-last"),
        (call("batch", 2**21, 2), "C"),
        (call("group", 32, 64, 32, 64, groups=8), "C"),
        (call("group", 32, 64, 32, 64, groups=8), "channels-last"),
    ],
    ids=str,
)
def test_scratch_memory_is_small_and_nothing_is_copied(shaped, layout, dtype):
    case = draw(shaped, dtype, layout=layout)
    forward = getattr(nk, f"{case.norm}_forward")

    def both():
        y, saved = forward(case.x, weight=case.weight, bias=case.bias, **case.options)
        return y, saved.arrays.stats, nk.backward(y, saved).x

    both()
    nk.release_memory()
    results, peak = traced(both)
    assert peak - sum(result.nbytes for result in results) < max(0.1 * case.x.nbytes, 2**20)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("channels", [1170, 2340])
def test_repeated_parameters_leave_scratch_memory_small(channels, dtype):
    case = draw(call("layer", 25, channels, 7, axis=1), dtype)
    _, saved = nk.layer_norm_forward(**case.inputs())
    nk.backward(case.dy, saved)
    nk.release_memory()
    gradients, peak = traced(lambda: nk.backward(case.dy, saved))
    assert peak - gradients.x.nbytes < 2**20


@pytest.mark.parametrize("layout", ["C", "channels-last"])
def test_a_wide_group_leaves_scratch_memory_small(layout):
    case = draw(call("group", 4, 12_500, 2, 2, groups=1), layout=layout)
    _, saved = nk.group_norm_forward(case.x, 1, case.weight, case.bias)
    nk.backward(case.dy, saved)
    nk.release_memory()
    gradients, peak = traced(lambda: nk.backward(case.dy, saved))
    assert peak - gradients.x.nbytes < 2**20


@pytest.mark.parametrize("leading", [(4, 1, 1), (1, 1, 64), (4, 1, 64)], ids=str)
def test_a_mask_is_not_expanded_along_batch_axes(leading):
    x, mask = np.ones((4, 32, 64, 200), np.float32), np.ones((*leading, 200), bool)
    nk.layer_norm(x, mask=mask)
    nk.release_memory()
    y, peak = traced(lambda: nk.layer_norm(x, mask=mask))
    assert peak - y.nbytes < x.size / 4
