"""`moments`, and the moments that a batch norm saves."""

import numpy as np
import pytest

from tests.contract.cases import LAYOUTS, add_mask, call, draw, every, every_dtype
from tests.reference import arithmetic_dtype, assert_within_bounds, moments_reference

AXES = [-1, 0, 1, (0, 2, 3), (2, 3), (3, 1), (0, 1, 2), (0, 1, 2, 3)]


def check(backend, moments, x, axis, mask=None):
    count, mean, var = (backend.get(a) for a in (moments.count, moments.mean, moments.var))
    expected = moments_reference(x, axis, mask)
    np.testing.assert_array_equal(count, expected["count"].astype(np.int64), strict=True)
    assert mean.dtype == var.dtype == np.float64
    assert_within_bounds(expected, arithmetic_dtype(x), mean=mean, var=var)


def check_moments(backend, x, axis, mask=None):
    options = {} if mask is None else {"mask": backend.put(mask)}
    moments = backend.call("moments", backend.put(x), axis, **options)
    check(backend, moments, x, axis, mask)


def normal(shape, mean=0.0, sd=1.0, dtype=np.float32):
    return np.random.default_rng(0).normal(mean, sd, shape).astype(dtype)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("axis", AXES, ids=str)
def test_axes_and_layouts(backend, axis, layout):
    check_moments(backend, LAYOUTS[layout](normal((5, 6, 7, 9), mean=1e6)), axis)


@every_dtype
@pytest.mark.parametrize("axis", [-1, 0, (0, 2)], ids=str)
def test_dtypes(backend, axis, dtype):
    check_moments(backend, normal((19, 6, 37), mean=30, dtype=dtype), axis)


@pytest.mark.parametrize("mask_shape", [(5, 6, 7, 9), (5, 1, 7, 9), (1, 6, 1, 1), (5, 1, 1, 9)])
@pytest.mark.parametrize("axis", AXES, ids=str)
def test_masks(backend, axis, mask_shape):
    mask = normal(mask_shape) < 0.3
    check_moments(backend, np.where(mask, normal((5, 6, 7, 9), mean=1e4), np.nan), axis, mask)


@pytest.mark.parametrize("sd", [1e30, 1e-30])
@pytest.mark.parametrize("axis", [0, 1])
def test_variance_beyond_float32(backend, axis, sd):
    x = normal((37, 41), sd=sd)
    moments = backend.call("moments", backend.put(x), axis)
    np.testing.assert_allclose(backend.get(moments.var), x.astype(float).var(axis), rtol=2e-6)


@pytest.mark.parametrize(("shape", "axis"), [((0, 3), 0), ((0, 3), 1), ((2, 3, 0), (0, 2))])
def test_nothing_to_average(backend, shape, axis):
    check_moments(backend, normal(shape), axis)


@pytest.mark.large
@pytest.mark.parametrize(
    ("shape", "axis"),
    [((500_003, 2), 0), ((2, 500_003), 1), ((1031, 257), 1), ((9, 33, 999), (0, 2))],
)
def test_large(backend, shape, axis):
    check_moments(backend, normal(shape, mean=100), axis)


@pytest.mark.parametrize("mask", [None, "lengths", "features", "none"])
@pytest.mark.parametrize("layout", ["C", "channels-last", "reversed"])
@every([call("instance", 45, 37, 2, 2), call("instance", 45, 3, 21), call("instance", 3, 7, 45)])
def test_saved_moments_of_each_instance(backend, call, layout, mask):
    case = draw(call, layout=layout, mean=1e5)
    if mask:
        add_mask(case, mask)
    _, saved = backend.call("instance_norm_forward", **case.arguments(backend))
    check(backend, saved.moments, case.x, tuple(range(2, case.x.ndim)), case.valid)


@pytest.mark.parametrize("mask", [None, "lengths", "features", "none"])
@pytest.mark.parametrize("layout", ["C", "channels-last", "reversed"])
@every([call("batch", 45, 7), call("batch", 5, 6, 7, 9), call("batch", 1, 6, 83)])
def test_saved_moments(backend, call, layout, mask):
    case = draw(call, layout=layout, mean=1e5)
    if mask:
        add_mask(case, mask)
    _, saved = backend.call("batch_norm_forward", **case.arguments(backend))
    check(backend, saved.moments, case.x, (0, *range(2, case.x.ndim)), case.valid)
