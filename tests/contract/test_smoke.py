"""The least that reaches each kernel family, forward and backward: what a slow emulator can run."""

import numpy as np
import pytest

from tests.contract.cases import DTYPES, add_mask, call, draw, every
from tests.reference import assert_within_bounds, moments_reference

pytestmark = pytest.mark.smoke


@every(
    [
        call("layer", 2, 37),
        call("rms", 2, 5, 3, axis=1),
        call("batch", 3, 2, 7),
        call("batch", 9, 3),
        call("batch", 3, 2, 7, given=True),
        call("group", 1, 4, 9, groups=2),
        call("group", 1, 9, 4, groups=2, channel_axis=-1),
        call("add_layer", 2, 19, dropout=0.25, seed=7),
    ]
)
def test_each_family(backend, call):
    draw(call, mean=1e3).check(backend)


@every([call("layer", 2, 19), call("batch", 3, 2, 7), call("batch", 9, 3)])
def test_masked(backend, call):
    add_mask(draw(call), "elements").check(backend)


@pytest.mark.parametrize("dtype", ["float64", "float16", "bfloat16"])
def test_other_dtypes(backend, dtype):
    draw(call("layer", 1, 24), DTYPES[dtype]).check(backend)


@every([call("layer", 1, 9), call("batch", 9, 2)])
def test_squares_that_overflow(backend, call):
    draw(call, sd=1e25).check(backend)


def test_saved_moments(backend):
    case = add_mask(draw(call("batch", 3, 2, 7), mean=1e3), "positions")
    _, saved = backend.call("batch_norm_forward", **case.arguments(backend))
    expected = moments_reference(case.x, (0, 2), case.valid)
    np.testing.assert_array_equal(backend.get(saved.moments.count), expected["count"])
    mean, var = backend.get(saved.moments.mean), backend.get(saved.moments.var)
    assert_within_bounds(expected, np.float32, mean=mean, var=var)
