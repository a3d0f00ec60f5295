"""Values that defeat the usual formulas."""

import ml_dtypes
import numpy as np
import pytest

from tests.contract.cases import (
    CALLS,
    LONG_CALLS,
    Case,
    assert_same_bits,
    call,
    draw,
    every,
    every_dtype,
    with_residual_in,
)
from tests.reference import assert_within_bounds, reference

OWN_STATISTICS = [each for each in CALLS + LONG_CALLS if "given" not in each.options]
CENTRED = [each for each in OWN_STATISTICS if each.norm != "rms_norm"]


class Limits:
    def __init__(self, dtype):
        limits = ml_dtypes.finfo(dtype)
        self.eps, self.max = float(limits.eps), float(limits.max)
        self.tiny, self.least = float(limits.smallest_normal), float(limits.smallest_subnormal)


def ramp(z):
    return np.linspace(0, 1, z.size).reshape(z.shape)


# From standard normal z and the dtype's limits: x, and a scale for dy that keeps dx in range.
VALUES = {
    "large-mean": lambda z, f: (z + 0.125 / f.eps, 1),
    "last-bit": lambda z, f: (1 + f.eps * (z > 0), 1),
    "nearly-constant": lambda z, f: (3 + 2 * f.eps * (z > 2.5), 0.01),
    "squares-overflow": lambda z, f: (z * f.max**0.6, 1),
    "sums-of-squares-overflow": lambda z, f: (z * f.max**0.5 / 5, 1),
    "differences-overflow": lambda z, f: (np.tanh(z + 1) * f.max, f.max**0.5),
    "mean-near-the-maximum": lambda z, f: (f.max * (0.9 + 4 * f.eps * np.tanh(z)), f.max**0.5),
    "squares-underflow": lambda z, f: (z * f.tiny**0.75, 0.1),
    "squares-are-denormal": lambda z, f: (z * (f.tiny * f.eps**0.7) ** 0.5, 1),
    "tiny-spread": lambda z, f: (f.tiny**0.5 * (1 + 8 * f.eps * z), 0.01),
    "denormal": lambda z, f: (np.round(20 * z) * f.least, f.tiny**0.5),
    "every-magnitude": lambda z, f: (np.sign(z) * f.max ** np.sin(99 * z) / 2, 1),
    "scale-drifts": lambda z, f: (z * f.max ** (1.7 * ramp(z) - 0.85), 1),
    "mean-drifts": lambda z, f: (z + 1e4 * ramp(z), 1),
    "sparse": lambda z, f: (np.where(z > 2.5, 1e3 * z, 0), 1),
    "two-values": lambda z, f: (np.where(z > -1, 0.1, 1000.1), 1),
}


@pytest.mark.large
@pytest.mark.parametrize("mean", [0.65, 0.95])
@every([call("layer", 5000, 16), call("layer", 5000, 64), call("batch", 48, 5000)])
def test_means_that_are_just_too_small_for_a_second_attempt(backend, call, mean):
    draw(call, mean=mean, sd=1).check(backend)


@pytest.mark.parametrize("values", VALUES)
@every_dtype
@every(OWN_STATISTICS)
def test_extreme_values(backend, call, dtype, values):
    case = draw(call, dtype)
    x, dy_scale = VALUES[values](np.random.default_rng(1).normal(size=call.shape), Limits(dtype))
    case.x, case.dy = x.astype(dtype), (case.dy.astype(float) * dy_scale).astype(dtype)
    for eps in (0, 1e-5):
        case.options["eps"] = eps
        case.check(backend)


def check_rows_in_each_family(backend, x, dy_scale=1):
    """Each row of x is one statistic. A sweep of rows crosses whatever threshold a kernel has."""
    rows, length = x.shape
    for each, arranged in [
        (call("layer", rows, length), lambda a: a),
        (call("rms", rows, length), lambda a: a),
        (call("batch", length, rows), lambda a: a.T),
        (call("batch", 2, rows, length // 2), lambda a: a.reshape(rows, 2, -1).swapaxes(0, 1)),
    ]:
        case = draw(each, x.dtype, eps=0)
        case.x[...] = arranged(x)
        case.dy *= arranged(np.broadcast_to(dy_scale, x.shape)).astype(x.dtype)
        case.check(backend)


@pytest.mark.parametrize("mean", [0, 1000])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_every_power_of_two(backend, dtype, mean):
    limits = np.finfo(dtype)
    scales = 2.0 ** np.arange(limits.minexp - limits.nmant, limits.maxexp)[:, None]
    z = np.random.default_rng(1).uniform(-1, 1, (len(scales), 70))
    x = (z + mean) / (1 + mean) * scales
    check_rows_in_each_family(backend, x.astype(dtype), np.sqrt(scales))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_zero_at_every_distance_from_the_mean(backend, dtype):
    means = np.geomspace(0.1, 1000, 250)[:, None]
    z = np.random.default_rng(1).normal(size=(len(means), 70))
    check_rows_in_each_family(backend, (z + means).astype(dtype))


@pytest.mark.large
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_pivot_at_every_distance_from_the_mean(backend, dtype):
    """A run of k outliers among n lies about sqrt(n / k) standard deviations out."""
    runs = np.geomspace(1, 2048, 120)[:, None]
    z = np.random.default_rng(1).normal(size=(len(runs), 4096))
    check_rows_in_each_family(backend, (z + 1e4 * (np.arange(4096) < runs)).astype(dtype))


@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16"])
@pytest.mark.parametrize("size", ["huge", "tiny"])
@every(CALLS)
def test_extreme_gradients(backend, call, size, dtype):
    """dx is ordinary, though dy's sum overflows or its product with the weight underflows."""
    limits = Limits(np.dtype(dtype))
    case = draw(call, dtype, mean=0, sd=1e6 if size == "huge" else 1e-9, eps=0)
    scale = limits.max / 8 if size == "huge" else limits.tiny
    case.dy = (case.dy.astype(float) * scale).astype(dtype)
    case.weight *= 1 if size == "huge" else 1e-3
    case.check(backend)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@every([call("layer", 2, 37), call("batch", 2, 37, channel_axis=0), call("batch", 37, 2)])
def test_extreme_gradients_of_both_kinds_in_one_call(backend, call, dtype):
    limits = Limits(np.dtype(dtype))
    case = draw(call, dtype, mean=0, sd=1, eps=0)
    x, dy = (np.moveaxis(array, call.shape.index(2), 0) for array in (case.x, case.dy))
    x[0], dy[0] = x[0] * 1e6, dy[0] * (limits.max / 8)
    x[1], dy[1] = x[1] * 1e-9, dy[1] * limits.tiny / 1000
    case.check(backend)


@pytest.mark.parametrize(
    ("sd", "weight", "dy"),
    [
        (1e20, 1e30, 1e20),
        (1e-20, 1e-30, 1e-20),
        (1e-20, 1e30, 1e-30),
        (1e20, 1e-30, 1e30),
    ],
)
@every([*CALLS, call("add_layer", 3, 37)])
def test_extreme_weights(backend, call, sd, weight, dy):
    """Each result is in range, though weight * rstd or weight * dy is not."""
    case = draw(call, np.float64, mean=0, sd=sd, eps=0)
    case.weight, case.bias, case.dy, case.dtotal = case.weight * weight, None, case.dy * dy, None
    for name in ("x", "residual", "weight", "dy"):
        if (array := getattr(case, name)) is not None:
            setattr(case, name, array.astype(np.float32))
    case.check(backend)


def test_a_float16_gradient_beside_a_wide_total_and_a_large_weight(backend):
    case = with_residual_in(draw(call("add_rms", 2, 4200)), "float16", "float32")
    case.residual, case.weight = case.residual * np.float32(1e36), case.weight * np.float32(1e36)
    case.dy = case.dy * np.float16(1e3)
    results = case.run(backend)
    gradients = {name: results[name] for name in ("dx", "dresidual", "dweight")}
    assert_within_bounds(case.expected(results["total"]), **gradients)


@pytest.mark.parametrize("sd", [0.1, 10])
@every(CALLS)
def test_a_large_weight_brings_a_subnormal_dy_into_range(backend, call, sd):
    case = draw(call, sd=sd)
    case.weight, case.dy = case.weight * 1e10, case.dy * np.float32(1e-43)
    assert_within_bounds(case.expected(), dx=case.run(backend)["dx"])


@pytest.mark.parametrize("eps", [1e-60, 1e-42, 1e-12, 1.0, 1e30, 1e50])
@every([call("layer", 4, 37), call("rms", 4, 37), call("batch", 37, 4), call("batch", 3, 4, 37)])
def test_eps_of_any_size(backend, call, eps):
    for sd in (1, eps**0.5):
        draw(call, mean=0, sd=sd, eps=eps).check(backend)


OUTLIERS = {
    "first": lambda i, n: i == 0,
    "last": lambda i, n: i == n - 1,
    "middle": lambda i, n: i == n // 2,
    "ends-and-middle": lambda i, n: (i == 0) | (i == n // 2) | (i == n - 1),
    "first-16": lambda i, n: i < 16,
    "first-256": lambda i, n: i < 256,
    "every-256th": lambda i, n: i % 256 == 0,
    "eight-spread": lambda i, n: i % (n // 8) == 0,
}


@pytest.mark.parametrize("where", OUTLIERS)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@every(
    [
        *LONG_CALLS,
        pytest.param(call("layer", 2, 140_001), marks=pytest.mark.large),
        pytest.param(call("batch", 140_001, 2), marks=pytest.mark.large),
    ]
)
def test_outliers_where_a_pivot_would_be_sampled(backend, call, dtype, where):
    case = draw(call, dtype, mean=1, sd=1)
    along = np.moveaxis(case.x, np.argmax(call.shape), -1)
    length = along.shape[-1]
    along[..., OUTLIERS[where](np.arange(length), length)] += 3e4
    case.check(backend)


@pytest.mark.parametrize("value", [0, 0.1, -765.4321, "max", "least"])
@every_dtype
@every(CENTRED)
def test_constant_input_gives_exactly_the_bias(backend, call, dtype, value):
    case = draw(call, dtype)
    case.x[...] = getattr(Limits(dtype), value) if isinstance(value, str) else value
    for eps in (1e-5, 0):
        case.options["eps"] = eps
        results = case.check(backend)
        np.testing.assert_array_equal(results["y"], case.spread(case.bias).astype(dtype))
        assert not results["dweight"].any()
    assert not results["dx"].any()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("power", [0.5, 0.75, 1])
@every([call("layer", 2, 19), call("batch", 19, 2), call("batch", 2, 2, 19)])
def test_huge_constant_with_a_large_gradient(backend, call, power, dtype):
    """If x is scaled down, the scaled rstd of a constant is vast, and so is its product with dy."""
    largest = Limits(np.dtype(dtype)).max
    case = draw(call, dtype)
    case.x[...] = largest**power
    case.dy *= largest**0.7
    case.check(backend)


@every([call("rms", 3, 19), call("rms", 3, 19, 5, axis=1), call("batch", 3, 4, 5, given=True)])
def test_no_variance_and_no_eps_gives_the_bias(backend, call):
    case = draw(call, eps=0)
    case.options.get("var", case.x)[...] = 0
    results = case.check(backend)
    np.testing.assert_array_equal(results["y"], case.spread(case.bias))
    assert not results["dx"].any()


@every([call("batch", 5, 6, 19, given=True), call("batch", 19, 6, given=True)])
@pytest.mark.parametrize(
    ("dtype", "statistics", "mean", "sd"),
    [
        ("float32", "float32", 1e6, 1),
        ("float32", "float64", 1e6, 0.1),
        ("float32", "float64", 0, 1e30),
        ("float32", "float64", 0, 1e-30),
        ("float32", "float16", 100, 1),
        ("float64", "float64", 1e14, 1),
        ("float64", "float32", 100, 1),
        ("bfloat16", "bfloat16", 10, 1),
        ("float16", "float32", 1000, 1),
    ],
)
def test_given_statistics_are_taken_exactly(backend, call, dtype, statistics, mean, sd):
    case = draw(call, np.float64, mean=mean, sd=sd, eps=0)
    for name in ("mean", "var"):
        case.options[name] = case.options[name].astype(statistics)
    case.x, case.dy = case.x.astype(dtype), case.dy.astype(dtype)
    case.weight, case.bias = case.weight.astype(np.float32), case.bias.astype(np.float32)
    case.check(backend)


@every([call("batch", 5, 6, 19, given=True), call("batch", 19, 6, given=True)])
def test_distance_from_a_given_mean_overflows(backend, call):
    case = draw(call)
    case.x = np.tanh(case.x) * np.float32(3e38)
    case.options["mean"][:], case.options["var"][:] = -3e38, 1e38
    case.check(backend)


@pytest.mark.parametrize("poison", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("holder", ["x", "dy"])
@every_dtype
@every(CALLS)
def test_nan_and_inf_spoil_their_own_statistic_only(backend, call, dtype, holder, poison):
    for place in (0, np.prod(call.shape) // 2, -1):
        case = draw(call, dtype)
        clean = case.expected()
        getattr(case, holder).flat[place] = np.nan
        spoiled = case.expected()
        getattr(case, holder).flat[place] = poison
        results = case.run(backend)
        for name in ("y", "dx"):
            own = np.isnan(spoiled[name].value)
            assert clean[name].errors(results[name])[~own].max(initial=0) <= 1, name
            assert np.isfinite(results[name].flat[place]) != own.flat[place], name


@pytest.mark.parametrize(
    "x",
    [
        np.float32([5000, 5000.5, 5001, 5002]),
        np.float32([1e20, -2e20, 3e20, 5e19]),
        np.float16([300, -300, 100, 0]),
    ],
    ids=["large-mean", "float32-squares", "float16-squares"],
)
def test_reported_rows(backend, x):
    for norm in ("layer_norm", "rms_norm"):
        Case(norm, x, dy=np.array([1, -2, 0.5, 3], x.dtype)).check(backend)


def test_reported_constant_batch(backend):
    case = draw(call("batch", 4, 2, 5, 5))
    case.x[...] = 3.3e7
    assert_same_bits(case.forward(backend)["y"], case.spread(case.bias))


def test_width_one_has_no_weight_gradient(backend):
    case = draw(call("layer", 1, 1))
    case.x[...] = 765432.1
    assert case.check(backend)["dweight"] == 0


def test_reported_channels_last_group_norm(backend):
    each = call("group", 2, 8, 64, 64, groups=2)
    draw(each, layout="channels-last", mean=100, sd=0.1).check(backend)


@pytest.mark.large
def test_long_sums(backend):
    draw(call("batch", 2_000_000, 2), mean=100, sd=1).check(backend)


@pytest.mark.large
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@every(
    [
        call("layer", 50_000, 8),
        call("layer", 2, 200_000),
        call("layer", 4, 2, 50_000, axis=1),
        call("batch", 200_000, 2),
        call("batch", 2, 2, 100_000),
        call("instance", 25_000, 2, 8),
    ]
)
def test_long_sums_of_equal_terms(backend, call, dtype):
    """Equal terms round the same way each time, so a plain sum's error grows linearly."""
    case = draw(call, dtype)
    case.x[...] = np.where(np.indices(call.shape).sum(axis=0) % 2, 0.1, 0.7)
    case.dy[...] = case.x + 1
    case.weight[...] = 1.1
    case.check(backend)


@pytest.mark.large
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_squares_that_vanish_beside_the_first(backend, dtype):
    """Each square of its channel, and each other channel's sum, is just under half its ulp."""
    case = draw(call("group", 4096, 16, 15, groups=1, channel_axis=-1), dtype, eps=0.0)
    lost = np.sqrt(0.4999 * np.finfo(dtype).eps)
    case.x[:], case.x[..., 0] = lost / 4, lost
    case.x[:, 1::2] *= -1
    case.x[:, 0, 0] = np.linspace(1, 1.004, len(case.x))
    case.weight[:], case.bias[:] = 1.06, 0
    case.check(backend)


@pytest.mark.large
def test_half_gradients_are_summed_in_float32(backend):
    case = draw(call("layer", 8192, 24), ml_dtypes.bfloat16)
    case.dy[...] = 1
    np.testing.assert_array_equal(case.check(backend)["dbias"], 8192)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@every([call("layer", 64, 97), call("batch", 97, 64), call("group", 4, 8, 97, groups=2)])
def test_half_results_are_rounded_once(backend, call, dtype):
    """Truncating, or rounding h first, stays inside the bound but misses the nearest half."""
    case = draw(call, dtype)
    results, expected = case.run(backend), case.expected()
    for name in ("y", "dx"):
        assert np.mean(results[name] == expected[name].value.astype(dtype)) > 0.99, name


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_every_half_passes_through_unchanged(backend, dtype):
    x = np.arange(2**16, dtype=np.uint16).view(dtype).reshape(-1, 2)
    zeros, ones = backend.put(np.zeros(2, np.float32)), backend.put(np.ones(2, np.float32))
    y = backend.get(backend.call("batch_norm", backend.put(x), mean=zeros, var=ones, eps=0))
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(y.astype(np.float32), x.astype(np.float32))


def test_float16_results_overflow_to_inf(backend):
    case = Case("layer_norm", np.float16([-1, 1, -1, 1]), np.float32([1e5, 1e5, 6e4, 6e4]))
    y = case.forward(backend)["y"]
    np.testing.assert_array_equal(y[:2], [-np.inf, np.inf])
    assert_within_bounds(reference("layer_norm", case.x, case.weight), y=y)
