"""The CPU's conversions to and from 16-bit floats, for every value and every tie."""

import ml_dtypes
import numpy as np
import pytest

import normkit as nk

HALVES = [np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16)]


def every_value(dtype):
    return np.arange(2**16, dtype=np.uint16).view(dtype)


def as_bias(values, dtype):
    """A constant row gives exactly the bias, converted to x's dtype."""
    return nk.layer_norm(np.zeros(len(values), dtype), None, values)


@pytest.mark.parametrize("half", HALVES, ids=str)
def test_every_half_is_read_exactly(half):
    values = every_value(half)
    np.testing.assert_array_equal(as_bias(values, np.float32), values.astype(np.float32))


@pytest.mark.parametrize("wide", [np.float32, np.float64])
@pytest.mark.parametrize("half", HALVES, ids=str)
def test_half_results_are_rounded_once_to_nearest_even(half, wide):
    halves = every_value(half)[: np.array(np.inf, half).view(np.uint16) + 1]
    below, above = halves[:-1], halves[1:]
    steps = np.diff(below.astype(wide))
    ties = below.astype(wide) + np.append(steps, steps[-1]) / 2
    even = np.where(below.view(np.uint16) % 2, above, below)
    values = np.concatenate(
        [np.nextafter(ties, 0), ties, np.nextafter(ties, np.inf), [wide("nan")]]
    )
    expected = np.concatenate([below, even, above, np.array([np.nan], half)]).astype(np.float32)
    for sign in (1, -1):
        np.testing.assert_array_equal(
            as_bias(sign * values, half).astype(np.float32), sign * expected
        )
