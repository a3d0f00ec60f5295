"""`Moments.merge` and `update_running`, in each array library."""

import pickle
from functools import reduce

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import normkit as nk
from tests.reference import assert_within_bounds, moments_reference


def moments(backend, x, axis=0, mask=None):
    mask = None if mask is None else backend.put(np.asarray(mask))
    return backend.call("moments", backend.put(np.asarray(x)), axis, mask=mask)


def check(backend, m, x):
    expected = moments_reference(x, 0)
    assert_array_equal(backend.get(m.count), expected["count"].astype(np.int64), strict=True)
    assert_within_bounds(expected, x.dtype, mean=backend.get(m.mean), var=backend.get(m.var))


def pairwise(parts):
    half = len(parts) // 2
    return pairwise(parts[:half]).merge(pairwise(parts[half:])) if half else parts[0]


ORDERS = {
    "forward": lambda parts: reduce(nk.Moments.merge, parts),
    "backward": lambda parts: reduce(lambda merged, part: part.merge(merged), parts),
    "pairwise": pairwise,
}


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(
    ("dtype", "mean", "sd"),
    [("f4", 1e6, 1), ("f8", 1e13, 1), ("f8", 0, 1e150), ("f8", 1e160, 1e150), ("f8", 0, 1e-150)],
)
def test_merge_is_as_accurate_as_one_pass(backend, order, dtype, mean, sd):
    x = np.random.default_rng(0).normal(mean, sd, (300, 3)).astype(dtype)
    chunks = np.split(x, [0, 0, 1, 2, 50, 50, 53, 299, 300])
    check(backend, ORDERS[order]([moments(backend, chunk) for chunk in chunks]), x)


def test_merge_errors_do_not_add_up():
    x = np.random.default_rng(0).normal(1e9, 1, (10_000, 64))
    merged = reduce(nk.Moments.merge, (nk.Moments(1, row, np.zeros(64)) for row in x))
    assert_within_bounds(moments_reference(x, 0), mean=merged.mean, var=merged.var)


@pytest.mark.parametrize("order", ["forward", "backward"])
def test_merge_with_a_far_outlier(order):
    x = np.random.default_rng(0).normal(0, 1, (100_000, 4))
    x[0] *= 1e9
    merged = ORDERS[order]([nk.moments(x[:1], 0), nk.moments(x[1:], 0)])
    assert_within_bounds(moments_reference(x, 0), mean=merged.mean, var=merged.var)


def test_merge_keeps_channels_apart(backend):
    x = np.array([[1, np.inf, 5, np.nan], [3, 0, np.nan, np.nan]])
    first = moments(backend, x, mask=~np.isnan(x))
    merged = first.merge(moments(backend, [[5.0, 1, 7, 0]], mask=[[1, 1, 1, 0]]))
    assert backend.get(merged.count).tolist() == [3, 3, 2, 0]
    assert_allclose(backend.get(merged.mean)[[0, 2, 3]], [3, 6, 0], rtol=1e-15)
    assert_allclose(backend.get(merged.var)[[0, 2, 3]], [8 / 3, 1, 0], rtol=1e-15)
    assert not np.isfinite(backend.get(merged.var)[1])


def test_moments_travel_between_processes():
    halves = nk.moments(1e15 + np.array([0.0, 1, 1]), 0), nk.moments(1e15 + np.array([2.0]), 0)
    merged = nk.Moments.merge(*pickle.loads(pickle.dumps(halves)))
    assert (merged.count, merged.mean, merged.var) == (4, 1e15 + 1, pytest.approx(0.5, rel=1e-15))


def update(backend, m, dtype=np.float32, **options):
    start = [backend.put(np.full(m.mean.shape, value, dtype)) for value in (0, 1)]
    mean, var = map(backend.get, nk.update_running(*start, m, **options))
    assert mean.dtype == var.dtype == dtype
    assert (backend.get(start[0]) == 0).all() and (backend.get(start[1]) == 1).all()
    return mean, var


@pytest.mark.parametrize(
    ("options", "mean", "var"),
    [
        ({}, 0.1, 1.1),
        ({"unbiased": False}, 0.1, 1),
        ({"momentum": 0}, 0, 1),
        ({"momentum": 1}, 1, 2),
        ({"momentum": None, "batches": 0}, 1, 2),
        ({"momentum": None, "batches": np.array(3)}, 0.25, 1.25),
    ],
)
def test_conventions(backend, options, mean, var):
    if isinstance(options.get("batches"), np.ndarray):
        options = options | {"batches": backend.put(options["batches"])}
    updated = update(backend, moments(backend, [[0.0], [2.0]]), np.float64, **options)
    assert_allclose(updated, [[mean], [var]], rtol=1e-15)


def test_a_tiny_variance_replaces_a_large_one(backend):
    _, var = update(backend, moments(backend, [[-1e-15], [1e-15]]), momentum=1, unbiased=False)
    assert_allclose(var, 1e-30, rtol=1e-7)


def test_bad_channels_are_skipped(backend):
    columns = {
        "clean": ([0, 2], [1, 1]),
        "inf": ([np.inf, 2], [1, 1]),
        "NaN": ([np.nan, 2], [1, 1]),
        "masked": ([5, 7], [0, 0]),
        "one value": ([5, 7], [1, 0]),
        "variance beyond float32": ([-1e30, 2e30], [1, 1]),
    }
    x, mask = np.array([*columns.values()]).transpose(1, 2, 0)
    m = moments(backend, x, mask=mask)
    assert_allclose(update(backend, m), [[0.1, 0, 0, 0, 0, 0], [1.1, 1, 1, 1, 1, 1]], rtol=1e-7)
    assert_allclose(np.array(update(backend, m, unbiased=False))[:, 4], [0.5, 0.9], rtol=1e-7)
    assert_array_equal(update(backend, moments(backend, x[:0]), unbiased=False), [[0] * 6, [1] * 6])


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_halves(dtype):
    m = nk.moments([[0, 0], [2, 1e30]], 0)
    mean, var = nk.update_running(np.zeros(2, dtype), np.ones(2, dtype), m)
    assert_array_equal(np.array([mean, var]), np.array([[0.1, 0], [1.1, 1]], dtype), strict=True)


@pytest.mark.parametrize("convert", [list, np.array, lambda a: np.array(a, ">f8")])
def test_plain_input(convert):
    mean, var = nk.update_running(convert([0]), convert([1]), nk.Moments([2], [1], [1]))
    assert_array_equal([mean, var], [[0.1], [1.1]], strict=True)


def test_tensors_need_no_host_sync():
    torch = pytest.importorskip("torch")

    def run(device):
        m = nk.Moments(*(torch.tensor([value], device=device) for value in (2, 1.0, 1.0)))
        mean, var, batches = (torch.tensor(v, device=device) for v in ([0.0], [1.0], 1))
        return nk.update_running(mean, var, m.merge(m), momentum=None, batches=batches)

    torch.testing.assert_close(run("cpu"), (torch.tensor([0.5]), torch.tensor([7 / 6])))
    assert all(result.is_meta for result in run("meta"))  # reading a meta tensor's value raises
    with pytest.raises(TypeError, match="mean is a NumPy array, but var is a PyTorch array"):
        nk.update_running(np.zeros(1), torch.ones(1), nk.Moments([2], [1], [1]))


M = nk.Moments([2, 2], [0, 0], [1, 1])


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"mean": [0]}, ValueError, r"mean has shape \(1,\): expected \(2,\)"),
        ({"var": [[1, 1]]}, ValueError, r"var has shape \(1, 2\)"),
        ({"var": None}, TypeError, "var is None"),
        ({"var": [1j, 1j]}, TypeError, "var has dtype complex128"),
        ({"m": (2, 0, 1)}, TypeError, "m is a tuple: expected Moments"),
        ({"m": nk.Moments([2], [0, 0], [1, 1])}, ValueError, "expected one shape"),
        ({"momentum": 1.5}, ValueError, "momentum must be from 0 to 1"),
        ({"momentum": None}, TypeError, "needs batches"),
        ({"momentum": None, "batches": -1}, ValueError, "batches must not be negative"),
        ({"batches": 3}, ValueError, "expected momentum=None"),
    ],
)
def test_update_refuses(arguments, error, message):
    with pytest.raises(error, match=message):
        nk.update_running(**{"mean": [0, 0], "var": [1, 1], "m": M} | arguments)


def test_merge_refuses():
    with pytest.raises(ValueError, match=r"other has shape \(1,\): expected \(2,\)"):
        M.merge(nk.Moments([2], [0], [1]))
    with pytest.raises(TypeError, match="other is a ndarray: expected Moments"):
        M.merge(np.ones(2))
