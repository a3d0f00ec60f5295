"""Weights and biases of x's rank, which may differ from example to example."""

import numpy as np
import pytest

from tests.contract.cases import (
    add_mask,
    assert_same_bits,
    call,
    draw,
    every,
    with_parameters,
)
from tests.reference import assert_within_bounds

ROWS = call("layer", 3, 37, 83)
BATCH = call("batch", 5, 6, 7, 9)
CALLS = [
    ROWS,
    call("rms", 131, 2, 19),
    call("layer", 3, 37, 7),
    call("layer", 2, 3, 5, 7, axis=(2, 3)),
    call("layer", 3, 21, 5, 7, axis=1),
    BATCH,
    call("batch", 45, 37),
    call("batch", 5, 1, 63),
    call("batch", 5, 7, 9, 6, channel_axis=-1),
    call("batch", 5, 6, 7, 9, given=True),
    call("group", 3, 12, 5, 7, groups=4),
    call("group", 3, 5, 7, 12, groups=4, channel_axis=-1),
    call("group", 7, 72, groups=3),
    call("group", 29, 24, 3, 3, groups=8),
    call("instance", 3, 6, 7, 9),
]


@pytest.mark.parametrize("layout", ["C", "channels-last", "batch-second", "fortran"])
@every(CALLS)
def test_parameters_for_each_example(backend, call, layout):
    with_parameters(draw(call, layout=layout), 1, 1).check(backend)


@pytest.mark.parametrize(
    "leading", [(0, "plain"), (1, None), (None, 1), (1, "plain"), (0, 1)], ids=str
)
@every([ROWS, BATCH, call("group", 3, 12, 5, 7, groups=4)])
def test_parameters_of_different_shapes(backend, call, leading):
    with_parameters(draw(call), *leading).check(backend)


@pytest.mark.parametrize("leading", [(2, 2), (3, 3), (1, 3), (3, 2), (None, 3)], ids=str)
@pytest.mark.parametrize("layout", ["C", "batch-second"])
@every([call("layer", 3, 4, 5, 19), call("layer", 3, 19, 4, 5, axis=1)])
def test_parameters_for_each_position(backend, call, layout, leading):
    with_parameters(draw(call, layout=layout), *leading).check(backend)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_parameters_are_summed_before_they_are_rounded(backend, dtype):
    with_parameters(draw(ROWS), "plain", 2, dtype).check(backend)
    with_parameters(draw(ROWS), 1, 1, dtype).check(backend)


def test_half_batch_norm_is_rounded_once(backend):
    case = with_parameters(draw(BATCH, "bfloat16"), 1, 1)
    narrow = case.check(backend)["y"]
    case.x = case.x.astype(np.float32)
    assert np.mean(narrow != case.forward(backend)["y"].astype(narrow.dtype)) < 0.002


@pytest.mark.parametrize("kind", ["lengths", "samples"])
@every([call("add_layer", 3, 37, 83, dropout=0.3, seed=5), BATCH, call("batch", 5, 1, 63)])
def test_masks_and_dropout(backend, call, kind):
    add_mask(with_parameters(draw(call), 1, 1), kind).check(backend)


@pytest.mark.parametrize(
    ("call", "leading"), [(ROWS, ("plain", 1)), (ROWS, (2, 2)), (BATCH, (1, 1))], ids=str
)
def test_with_an_activation_and_a_narrower_skip(backend, call, leading):
    case = with_parameters(draw(call, activation="silu", skip=True), *leading)
    case.skip = case.skip.astype("bfloat16")
    add_mask(case, "lengths").check(backend)


@pytest.mark.parametrize(("sd", "weight", "dy"), [(1e20, 1e30, 1e20), (1e-20, 1e-30, 1e-20)])
@pytest.mark.parametrize(("call", "leading"), [(ROWS, 1), (ROWS, 2), (BATCH, 1)], ids=str)
def test_dy_times_the_weight_may_be_out_of_range(backend, call, leading, sd, weight, dy):
    case = with_parameters(draw(call, mean=0, sd=sd, eps=0), leading, leading)
    case.weight, case.dy = case.weight * np.float32(weight), case.dy * np.float32(dy)
    case.check(backend)


@pytest.mark.parametrize("leading", [1, 2])
def test_chunks_of_one_array(backend, leading):
    case = with_parameters(draw(ROWS), leading, leading)
    expected = case.run(backend)
    case.weight, case.bias = np.split(np.concatenate([case.weight, case.bias], -1), 2, -1)
    for name, result in case.run(backend).items():
        if result is not None:
            assert_same_bits(result, expected[name])


@every([call("instance", 3, 6, 7, 9), BATCH])
def test_moments_do_not_depend_on_the_parameters(backend, call):
    cases = draw(call), with_parameters(draw(call), 1, 1)
    plain, own = (backend.call(f"{call.norm}_forward", **c.arguments(backend))[1] for c in cases)
    for field in ("count", "mean", "var"):
        found = [backend.get(getattr(saved.moments, field)) for saved in (own, plain)]
        np.testing.assert_allclose(*found, rtol=1e-5)


@every([ROWS, BATCH])
def test_in_place(backend, call):
    case = with_parameters(draw(call), 1, 1)
    expected, arguments = case.expected(), case.arguments(backend)
    y = backend.call(call.norm, **arguments, out=arguments["x"])
    assert_within_bounds(expected, y=backend.get(y))


@pytest.mark.parametrize("shape", [(0, 5, 19), (3, 0, 19)])
def test_an_empty_batch(backend, shape):
    with_parameters(draw(call("layer", *shape)), 1, "plain").check(backend)


@pytest.mark.parametrize(
    ("call", "shape", "accepted"),
    [
        (ROWS, (1, 37, 83), r"\(83,\).*\(1, 1, 83\) or \(3, 1, 83\) or \(3, 37, 83\)$"),
        (ROWS, (3, 83), r"\(83,\)"),
        (ROWS, (3, 1, 1), r"\(83,\)"),
        (BATCH, (5, 6, 7, 9), r"\(6,\).*\(1, 6, 1, 1\) or \(5, 6, 1, 1\)$"),
    ],
    ids=str,
)
def test_any_other_shape_is_refused(backend, call, shape, accepted):
    case = draw(call)
    case.bias = np.zeros(shape, np.float32)
    with pytest.raises(ValueError, match=rf"bias has shape .*: expected {accepted}"):
        case.forward(backend)
