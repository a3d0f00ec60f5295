"""Padding: masked elements enter no statistic, get 0, and may hold anything."""

import numpy as np
import pytest

from tests.contract.cases import (
    CALLS,
    DTYPES,
    LAYOUTS,
    LONG_CALLS,
    MASKS,
    Case,
    add_mask,
    assert_same_bits,
    call,
    draw,
    every,
    in_turn,
)


@pytest.mark.parametrize("layout", ["C", "channels-last", "fortran", "gaps", "reversed"])
@pytest.mark.parametrize("kind", MASKS)
@every(CALLS)
def test_mask_shapes(backend, call, kind, layout):
    add_mask(draw(call, layout=layout, mean=1e4), kind).check(backend)


@pytest.mark.parametrize("kind", MASKS)
@every(
    [
        call("batch", 301, 6),
        call("batch", 301, 6, given=True),
        call("batch", 301, 3, 2, 2),
        call("batch", 40, 90, 5, 5),
        call("instance", 2, 301, 5, channel_axis=-1),
        call("instance", 45, 3, 21),
        call("layer", 3, 301, 3, axis=1),
    ]
)
def test_many_short_runs(backend, call, kind):
    add_mask(draw(call, mean=1e4), kind).check(backend)


@every(
    [
        call("layer", 20, 5),
        call("layer", 20, 50),
        call("layer", 20, 5, 3, axis=1),
        call("group", 32, 6, 3, groups=2),
        call("group", 3, 6, 50, groups=2),
        call("group", 3, 50, 6, groups=2, channel_axis=-1),
    ]
)
def test_a_masked_features_weight_may_be_nan(backend, call):
    case = draw(call)
    case.options["mask"] = case.spread(np.arange(len(case.weight)) > 0).copy()
    expected = case.run(backend)
    case.weight[0] = np.nan
    for name, result in case.run(backend).items():
        np.testing.assert_array_equal(result, expected[name], err_msg=name)


@in_turn("call, kind, dtype", CALLS, ["positions", "elements"], ["float64", "float16", "bfloat16"])
@pytest.mark.thorough
def test_dtypes(backend, call, dtype, kind):
    add_mask(draw(call, DTYPES[dtype], mean=20), kind).check(backend)


@pytest.mark.parametrize("form", ["uint8", "int64", "float32", "fortran", "reversed", "broadcast"])
@every([call("layer", 4, 5, 19), call("batch", 4, 5, 19), call("group", 4, 6, 19, groups=2)])
def test_any_form_of_one_mask(backend, call, form):
    case = add_mask(draw(call), "positions")
    expected, mask = case.run(backend), case.options["mask"]
    forms = {
        "fortran": np.asfortranarray(mask),
        "reversed": np.flip(np.flip(mask).copy()),
        "broadcast": case.valid,
    }
    case.options["mask"] = forms[form] if form in forms else mask.astype(form)
    results = case.check(backend)
    if form != "broadcast":
        assert_same_bits(results["y"], expected["y"])


def test_statistics_of_the_five_valid_values(backend):
    x = np.float32([[[4, 5, 6, 7]], [[8, np.nan, np.nan, np.nan]]])
    mask = np.array([[1, 1, 1, 1], [1, 0, 0, 0]])
    y = Case("batch_norm", x, options={"mask": mask, "eps": 0}).forward(backend)["y"]
    np.testing.assert_allclose(y * 2**0.5, [[[-2, -1, 0, 1]], [[2, 0, 0, 0]]], atol=1e-6)


@pytest.mark.parametrize("sd", [1, 1e25, 1e-25])
@pytest.mark.parametrize("valid", [slice(-40, None), slice(700, 703), slice(1, None, 2)], ids=str)
@every(LONG_CALLS)
def test_padding_where_a_pivot_would_be_sampled(backend, call, valid, sd):
    case = draw(call, mean=1e5 * sd, sd=sd, eps=0)
    mask = np.zeros(call.shape, bool)
    np.moveaxis(mask, np.argmax(call.shape), 0)[valid] = True
    case.options["mask"] = mask
    case.x[~mask] = case.dy[~mask] = np.nan
    case.check(backend)


@every([each for each in CALLS if each.norm != "rms_norm" and "given" not in each.options])
def test_constant_valid_elements_give_exactly_the_bias(backend, call):
    case = draw(call)
    case.x[...] = 3.3e7
    y = add_mask(case, "elements").check(backend)["y"]
    np.testing.assert_array_equal(y, np.where(case.valid, case.spread(case.bias), 0))


@every(CALLS)
def test_one_valid_element(backend, call):
    mask = np.zeros(call.shape, bool)
    mask.flat[mask.size // 2] = True
    draw(call, mask=mask).check(backend)


@every(CALLS)
def test_padding_stays_zero_beside_a_valid_nan(backend, call):
    case = add_mask(draw(call), "elements")
    case.x.flat[np.flatnonzero(case.valid)[0]] = np.nan
    results = case.run(backend)
    assert np.isnan(results["y"]).any()
    assert not results["y"][~case.valid].any()
    assert not results["dx"][~case.valid].any()


@pytest.mark.parametrize("size", [1, 3, 8, 17, 64, 65, 400])
@pytest.mark.parametrize("kind", ["lengths", "elements"])
def test_sizes_around_the_vector_widths(backend, kind, size):
    for each in (call("layer", 2, 5, size), call("batch", 5, 3, size), call("batch", 11, size)):
        add_mask(draw(each, layout=LAYOUTS["offset"]), kind).check(backend)


@pytest.mark.large
@pytest.mark.parametrize("kind", ["lengths", "elements"])
@every(
    [
        call("layer", 8, 129, 257),
        call("layer", 2, 131_101),
        call("layer", 8, 96, 401, axis=1),
        call("batch", 8, 96, 401),
        call("batch", 8, 401, 96, channel_axis=-1),
        call("batch", 8, 96, 401, given=True),
        call("batch", 140_001, 2),
        call("group", 8, 96, 401, groups=8),
        call("instance", 8, 401, 96, channel_axis=-1),
    ]
)
def test_large(backend, call, kind):
    add_mask(draw(call, mean=100, sd=1), kind).check(backend)
