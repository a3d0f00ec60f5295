"""An activation and a skip after the norm. The tests share few kernels, to compile quickly."""

import numpy as np
import pytest

from tests.contract.cases import DTYPES, add_mask, assert_same_bits, call, draw, every
from tests.reference import assert_within_bounds

RELU = call("layer", 7, 83, activation="relu", skip=True)
SILU = call("group", 3, 6, 11, 17, groups=2, activation="silu")
RELU6 = call("batch", 45, 37, activation="relu6", skip=True)
GELU = call("layer", 5, 171, activation="gelu")
ADDED = call("add_rms", 9, 83, dropout=0.3, seed=5, activation="gelu", skip=True)
GIVEN = call("batch", 5, 6, 70, given=True, activation="hardswish", skip=True)
TANH = call("group", 2, 35, 44, groups=4, channel_axis=-1, activation="gelu_tanh")
# Every family and every activation, with a dtype and a mask.
KINDS = [
    (RELU, "float32", None),
    (SILU, "float32", None),
    (RELU6, "float32", None),
    (GELU, "float64", None),
    (ADDED, "float32", "lengths"),
    (GIVEN, "bfloat16", "samples"),
    (TANH, "float16", "elements"),
    (call("rms", 3, 21, 35, axis=1, activation="leaky_relu", negative_slope=0.2), "float32", None),
    (call("add_layer", 45, 7, activation="silu", skip=True), "float32", "positions"),
    (call("instance", 29, 24, 3, 3, skip=True), "float32", "elements"),
]


@pytest.fixture(params=KINDS, ids=lambda kind: "-".join(map(str, kind)))
def case(request):
    shaped, dtype, mask = request.param
    drawn = draw(shaped, DTYPES[dtype])
    drawn.weight *= 2  # to pass every kink
    return add_mask(drawn, mask) if mask else drawn


def test_each_kind(backend, case):
    case.check(backend)


@pytest.mark.parametrize("absent", ["weight", "bias"])
def test_without_a_parameter(backend, case, absent):
    setattr(case, absent, None)
    case.check(backend)


@pytest.mark.parametrize("gain", [10, 100, 1e30])
def test_far_out_in_the_tails(backend, case, gain):
    case.bias *= gain
    case.check(backend)


def test_a_nan_is_not_hidden(backend, case):
    case.bias[1] = np.nan
    y = case.forward(backend)["y"]
    np.testing.assert_array_equal(np.isnan(y), np.isnan(case.spread(case.bias)) & case.valid)


def test_out_may_be_the_skip(backend, case):
    arguments, expected = case.arguments(backend), case.forward(backend)["y"]
    out = arguments.get("skip", arguments["x"])
    backend.call(case.norm, **arguments, out=out)
    assert_same_bits(backend.get(out), expected)


@pytest.mark.parametrize(
    ("call", "kink", "x", "dy"),
    [
        (RELU, 0, "float32", "float32"),
        (RELU, 0, "bfloat16", "float64"),
        (RELU6, 0, "float32", "float32"),
        (RELU6, 6, "float32", "float32"),
    ],
    ids=str,
)
def test_backward_takes_the_side_of_a_kink_that_forward_took(backend, call, kink, x, dy):
    case = draw(call, mean=30)
    case.x, case.dy = case.x.astype(DTYPES[x]), case.dy.astype(dy)
    plain = draw(call, activation=None, skip=False)
    plain.x = case.x
    case.skip = (kink - plain.expected()["y"].value).astype(np.float32)
    results = case.check(backend)
    passed = (results["y"] > 0) & (results["y"] < 6)
    assert np.abs(results["y"] - kink).max() < 1e-5 and passed.any() and not passed.all()
    np.testing.assert_array_equal(results["dskip"], np.where(passed, case.dy, 0).astype(np.float32))


@every([SILU, GELU])
def test_a_z_that_overflows_gives_no_nan(backend, call):
    case = draw(call, np.float32 if call is SILU else np.float64)
    case.weight[:] = np.finfo(case.x.dtype).max
    case.dy *= 1e-3
    results = case.run(backend)
    assert np.isinf(results["y"]).any() and (results["y"] >= 0).all()
    assert_within_bounds(case.expected(), dweight=results["dweight"], dbias=results["dbias"])
    assert np.isfinite(results["dx"]).all()


@pytest.mark.parametrize("size", ["huge", "tiny"])
@every([RELU, SILU, RELU6])
def test_extreme_gradients(backend, call, size):
    """dx is ordinary, though the sum of z's gradient overflows or its weighted form underflows."""
    case = draw(call, mean=0, sd=1e6 if size == "huge" else 1e-9, eps=0)
    limits = np.finfo(np.float32)
    case.dy *= limits.max / 8 if size == "huge" else limits.tiny
    case.weight *= 1 if size == "huge" else 1e-3
    case.check(backend)


def test_halves_are_rounded_once(backend):
    """The skip cancels the bias, which would expose a rounding before it is added."""
    case = add_mask(draw(GIVEN, DTYPES["bfloat16"]), "samples")
    case.bias += 200
    case.skip[case.valid] = -200
    y, expected = case.forward(backend)["y"], case.expected()["y"].value
    np.testing.assert_allclose(y.astype(np.float64), expected, rtol=2**-8, atol=1e-4)


def test_a_slope_of_zero_gives_no_nan(backend):
    case = draw(RELU, activation="leaky_relu", negative_slope=0.0)
    case.bias[:] = -np.inf
    assert not case.forward(backend)["y"].any()
