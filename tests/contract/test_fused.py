"""add_layer_norm and add_rms_norm, with their dropout."""

import numpy as np
import pytest

from tests.contract.cases import (
    DTYPES,
    LAYOUTS,
    add_mask,
    assert_same_bits,
    call,
    draw,
    every,
    every_dtype,
    in_turn,
    memory_order,
    with_residual_in,
)
from tests.reference import assert_within_bounds, kept_by_dropout

CALLS = [
    call("add_layer", 3, 5, 83),
    call("add_rms", 3, 5, 83),
    call("add_layer", 3, 5, 83, dropout=0.3, seed=11),
    call("add_rms", 3, 5, 83, dropout=0.3, seed=11),
]
OTHER_AXES = [
    call("add_layer", 4, 21, 5, axis=1, dropout=0.3, seed=11),
    call("add_layer", 4, 3, 5, 7, axis=(2, 3), dropout=0.3, seed=11),
    call("add_rms", 5, 4, 3, 7, axis=(3, 1), dropout=0.3, seed=11),
    call("add_layer", 19, dropout=0.3, seed=11),
]


@in_turn("call, dtype", CALLS, DTYPES, always=lambda dtype: dtype == "float32")
def test_dtypes(backend, call, dtype):
    draw(call, DTYPES[dtype]).check(backend)


@every_dtype
@every(CALLS[:2])
def test_total_is_the_rounded_sum(backend, call, dtype):
    case = draw(call, dtype, mean=100, sd=1)
    assert_same_bits(case.check(backend)["total"], case.x + case.residual)


@pytest.mark.parametrize("layout", LAYOUTS)
@every(CALLS + OTHER_AXES)
def test_layouts(backend, call, layout):
    case = draw(call, layout=layout, mean=1e4)
    results = case.check(backend)
    if backend.keeps_layout:
        assert memory_order(results["y"]) == memory_order(results["dx"]) == memory_order(case.x)
    case.x = np.ascontiguousarray(case.x)
    case.check(backend)


@pytest.mark.parametrize("missing", ["dtotal", "weight", "bias"])
@every(CALLS)
def test_optional_arguments(backend, call, missing):
    case = draw(call)
    setattr(case, missing, None)
    case.check(backend)


@pytest.mark.parametrize("kind", ["lengths", "elements", "features", "none"])
@every(CALLS + OTHER_AXES[:1])
def test_masks(backend, call, kind):
    add_mask(draw(call), kind).check(backend)


@pytest.mark.parametrize("sd", [1e25, 1e-25])
@every(CALLS)
def test_extreme_scales(backend, call, sd):
    draw(call, mean=0, sd=sd, eps=0).check(backend)


@pytest.mark.parametrize("width", [1, 3, 16, 17, 64, 768])
def test_widths(backend, width):
    draw(call("add_layer", 11, width, dropout=0.5, seed=3)).check(backend)


@pytest.mark.large
@pytest.mark.parametrize("dropout", [0, 0.1])
@every([call("add_layer", 523, 515), call("add_layer", 2, 131_101), call("add_rms", 50_021, 5)])
def test_large(backend, call, dropout):
    draw(call, dropout=dropout, seed=5).check(backend)


@pytest.mark.parametrize("target", ["x", "residual"])
@every(CALLS)
def test_in_place(backend, call, target):
    case = draw(call, mean=1e4)
    arguments = draw(call, mean=1e4).arguments(backend)
    y, total = backend.call(call.norm, **arguments, out=arguments[target])
    assert y is arguments[target]
    total = backend.get(total)
    assert_within_bounds(case.expected(total), y=backend.get(y), total=total)


@in_turn(
    "call, dtypes",
    [CALLS[2], call("add_rms", 2, 4200), CALLS[0]],
    ["bfloat16 float32", "float32 float16", "float16 float64"],
)
def test_a_residual_of_another_dtype(backend, call, dtypes):
    with_residual_in(draw(call), *dtypes.split()).check(backend)


def test_the_two_input_gradients_do_not_share_memory(backend):
    case = draw(CALLS[0])
    _, saved = backend.call("add_layer_norm_forward", **case.arguments(backend))
    g = backend.backward(backend.put(case.dy), saved)
    g.x[...] = 0
    assert backend.get(g.residual).any()


def kept(backend, shape, dropout, seed, dtype=np.float32):
    ones, zeros = backend.put(np.ones(shape, dtype)), backend.put(np.zeros(shape, dtype))
    _, total = backend.call("add_rms_norm", ones, zeros, dropout=dropout, seed=seed)
    return backend.get(total) != 0


@pytest.mark.parametrize("seed", [0, 1, 2**32, 2**63 + 5, 2**64 - 1])
@pytest.mark.parametrize("dropout", [1e-12, 0.1, 0.5, 0.9, 1.0])
def test_dropout_follows_its_formula(backend, dropout, seed):
    expected = kept_by_dropout((9, 83), -1, dropout, seed) & (dropout < 1)
    np.testing.assert_array_equal(kept(backend, (9, 83), dropout, seed), expected)
    draw(call("add_layer", 3, 19, dropout=dropout, seed=seed)).check(backend)


def test_no_seed_draws_a_fresh_one_that_backward_remembers(backend):
    case = draw(call("add_layer", 9, 83, dropout=0.5))
    case.residual[...] = 0
    first, second = case.run(backend), case.run(backend)
    assert ((first["total"] == 0) != (second["total"] == 0)).any()
    np.testing.assert_array_equal(first["dx"] == 0, first["total"] == 0)


@pytest.mark.large
@pytest.mark.parametrize("dropout", [0.1, 0.5])
def test_dropout_statistics(backend, dropout):
    def standardized(seed):
        keeps = kept(backend, (512, 1024), dropout, seed)
        return (keeps - (1 - dropout)) / np.sqrt(dropout * (1 - dropout))

    def assert_standard_normal(scores):
        assert np.abs(scores).max() < 5.5
        assert abs(np.mean(scores**2) - 1) < 5 * np.sqrt(2 / scores.size)

    def score(products, axis=None):
        sums = products.sum(axis)
        return sums / np.sqrt(products.size / np.size(sums))

    z, next_z = standardized(41), standardized(42)
    assert abs(score(z)) < 5
    assert_standard_normal(score(z, axis=0))
    assert_standard_normal(score(z, axis=1))
    lags = [*range(1, 33), 64, 128, 256]
    assert_standard_normal(np.array([score(z[:, lag:] * z[:, :-lag]) for lag in lags]))
    assert_standard_normal(np.array([score(z[lag:] * z[:-lag]) for lag in lags]))
    # Every pair of rows, within a seed and across seeds: one must not be another's, moved down.
    assert_standard_normal((z @ z.T / 32)[np.triu_indices(512, 1)])
    assert_standard_normal(z @ next_z.T / 32)
