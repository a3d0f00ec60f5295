"""The error bounds, wherever the chunks cut. `pytest tests/contract --backend dask` checks more."""

import dask.array as da
import numpy as np
import pytest

import normkit as nk
from tests.contract.cases import add_mask, assert_same_bits, call, draw, with_residual_in
from tests.contract.test_moments import check
from tests.contract.test_values import VALUES, Limits
from tests.dask_adapter.chunked import Cut, normal
from tests.reference import assert_within_bounds

pytestmark = pytest.mark.filterwarnings("error")
exhaustive = pytest.mark.exhaustive


def check_cut(case, chunks):
    results = case.run(Cut(case.x.shape, chunks))
    assert_within_bounds(case.expected(results.get("total"), results["y"]), **results)
    return results


CUTS = [
    (call("layer", 6, 40), (4, -1)),
    (call("layer", 6, 40), (4, 20)),
    (call("layer", 120, 37, axis=0), (20, -1)),
    (call("rms", 6, 120), (4, 20)),
    (call("batch", 120, 37), (20, 20)),
    (call("batch", 120, 37), ((0, 1, 60, 0, 59), -1)),
    (call("batch", 120, 37, given=True), (20, 20)),
    (call("instance", 2, 3, 80), (1, 2, 40)),
    (call("group", 2, 12, 40, groups=4), (1, 6, -1)),
    (call("group", 2, 12, 40, groups=4), (1, 5, -1)),
    (call("group", 2, 12, 40, groups=2), (2, 4, -1)),
    (call("group", 2, 12, 80, groups=1), (2, 4, 40)),
    (call("add_layer", 6, 40, dropout=0.3, seed=5), (4, 20)),
    (call("add_rms", 6, 40), (4, -1)),
]


def cuts(*usual):
    """Each shape of a chunk compiles kernels of its own, so few run by default."""
    marked = (
        pytest.param(*each, marks=[exhaustive] * (n not in usual)) for n, each in enumerate(CUTS)
    )
    return pytest.mark.parametrize(("call", "chunks"), list(marked), ids=str)


@cuts(0, 2, 5, 9)
def test_each_norm(call, chunks):
    check_cut(draw(call, mean=1e5), chunks)


@cuts()
def test_a_mask_and_the_epilogue(call, chunks):
    case = draw(call, skip=True, activation="relu", leading=None if "given" in call.options else 1)
    check_cut(add_mask(case, "positions"), chunks)


def test_whole_rows_have_the_bits_of_a_numpy_call():
    x, weight, dy = normal(6, 40), normal(40), normal(6, 40, seed=1)
    y, saved = nk.layer_norm_forward(x, weight)
    lazy, lazily_saved = nk.layer_norm_forward(da.from_array(x, (4, -1)), weight)
    assert_same_bits(lazy.compute(), y)
    assert_same_bits(nk.backward(dy, lazily_saved).x.compute(), nk.backward(dy, saved).x)


def test_halves_are_rounded_once():
    case = with_residual_in(draw(call("add_layer", 6, 120)), "float16", "float32")
    results = check_cut(case, (4, 40))
    expected = case.expected(results["total"])
    for name in ("y", "dx"):
        assert np.mean(results[name] == expected[name].value.astype(np.float16)) > 0.99


@exhaustive
@pytest.mark.parametrize("values", VALUES)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_extreme_values(dtype, values):
    case = draw(call("batch", 120, 37, eps=0), dtype)
    x, dy_scale = VALUES[values](normal(120, 37, mean=0, dtype=float) / 2, Limits(np.dtype(dtype)))
    case.x, case.dy = x.astype(dtype), (case.dy.astype(float) * dy_scale).astype(dtype)
    check_cut(case, (40, -1))


@pytest.mark.parametrize("activation", [None, "silu"])
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@exhaustive
def test_dy_times_the_weight_is_out_of_range(dtype, sign, activation):
    far = float(np.finfo(dtype).max) ** (0.7 * sign)
    case = draw(call("batch", 120, 37, eps=0), dtype, mean=0, sd=far, activation=activation)
    case.weight, case.dy = case.weight * far, case.dy * far
    check_cut(case, (40, -1))


@pytest.mark.parametrize("given", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@exhaustive
def test_only_the_chunks_shares_of_a_gradient_overflow(dtype, given):
    case = draw(call("batch", 80, 37, given=given), dtype)
    case.dy[:40], case.dy[40:] = np.finfo(dtype).max / 8, np.finfo(dtype).max / -8
    assert np.isfinite(check_cut(case, (40, -1))["dbias"]).all()


def test_a_constant_gives_the_bias_and_nan_spoils_its_own_statistic():
    x, bias = normal(120, 37), normal(37)
    x[:, 0], x[50, 1] = 3.3e7, np.nan
    y = nk.batch_norm(da.from_array(x, (40, -1)), None, bias, eps=0).compute()
    assert (y[:, 0] == bias[0]).all() and np.isnan(y[:, 1]).all() and np.isfinite(y[:, 2:]).all()


@pytest.mark.parametrize("axis", [0, 1, (0, 1)], ids=str)
def test_moments(axis):
    x, backend = normal(120, 37, mean=1e6), Cut((120, 37), (20, 20))
    mask = normal(120, 37, seed=1) > 2
    mask[:, 3] = False
    check(backend, nk.moments(backend.put(x), axis, mask=backend.put(mask)), x, axis, mask)


@pytest.mark.parametrize(("call", "chunks"), [CUTS[n] for n in (0, 3, 4, 6, 9, 10, 12)], ids=str)
def test_saved_moments_are_those_of_a_numpy_call(call, chunks):
    case, function = draw(call), getattr(nk, f"{call.norm}_forward")
    ours = function(**case.arguments(Cut(call.shape, chunks)))[1].moments
    theirs = function(**case.inputs())[1].moments
    np.testing.assert_array_equal(ours.count.compute(), theirs.count, strict=True)
    np.testing.assert_allclose(ours.mean.compute(), theirs.mean, atol=1e-5)
    np.testing.assert_allclose(ours.var.compute(), theirs.var, rtol=1e-5)


@pytest.mark.parametrize(
    "call", [call("batch", 0, 4), call("layer", 3, 0), call("group", 0, 4, 3, groups=2)], ids=str
)
def test_no_elements(call):
    check_cut(draw(call), 2)
