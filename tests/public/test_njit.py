"""Layer and RMS norm inside users' own Numba functions."""

import numba
import numpy as np
import pytest
from numba.core.errors import TypingError

import normkit as nk

rng = np.random.default_rng(0)


@numba.njit
def layer(x, weight=None, bias=None, axis=-1, eps=1e-5):
    return nk.layer_norm(x, weight, bias, axis=axis, eps=eps)


@numba.njit
def masked_rms(x, weight, mask, out):
    return nk.rms_norm(x, weight, mask=mask, out=out)


@pytest.mark.parametrize(
    "shape", [(1, 1), (0, 5), (5, 0), (131, 3), (9, 15), (70, 16), (70, 768), (5, 40_001)]
)
def test_gives_the_bits_of_a_call_from_python(shape):
    x = rng.normal(1e4, 1, shape).astype(np.float32)
    weight, bias = rng.standard_normal((2, shape[1]), np.float32)
    expected = nk.layer_norm(x, weight, bias, eps=0.25)
    np.testing.assert_array_equal(layer(x, weight, bias, 1, 0.25), expected, strict=True)


def test_integers_with_gaps_and_no_parameters():
    x = rng.integers(0, 100, (3, 4, 40_000))[:, ::2, ::2]
    np.testing.assert_array_equal(layer(x), nk.layer_norm(x), strict=True)


@pytest.mark.parametrize("mask_shape", [(4, 9), (4, 1, 37)])
@pytest.mark.thorough
def test_rms_with_a_mask_and_out(mask_shape):
    x, weight = rng.standard_normal((4, 9, 37), np.float32), rng.standard_normal(37, np.float32)
    mask = rng.integers(0, 2, mask_shape)
    expected = nk.rms_norm(x, weight, mask=mask)
    assert masked_rms(x, weight, mask, x) is x
    np.testing.assert_array_equal(x, expected)
    with pytest.raises(ValueError, match="mask holds"):
        masked_rms(x, weight, mask + 1, x)


@pytest.mark.thorough
def test_inside_a_parallel_loop():
    @numba.njit(parallel=True)
    def row_by_row(x):
        y = np.empty_like(x)
        for row in numba.prange(len(x)):
            y[row] = nk.rms_norm(x[row])
        return y

    x = rng.standard_normal((50, 100), np.float32)
    np.testing.assert_array_equal(row_by_row(x), nk.rms_norm(x))


def test_bad_arguments_are_named():
    x, good, short = np.ones((2, 3), np.float32), np.ones(3, np.float32), np.ones(2, np.float32)
    for name, arguments in {
        "weight": (short, good, 1, 0.1),
        "bias": (good, short, 1, 0.1),
        "axis": (good, good, 0, 0.1),
        "eps": (good, good, 1, -0.1),
    }.items():
        with pytest.raises(ValueError, match=name):
            layer(x, *arguments)
    with pytest.raises(TypingError, match=r"x is array\(complex128"):
        layer(np.ones(3, complex))


def test_an_epilogue_is_refused():
    x = np.ones((2, 3), np.float32)
    with pytest.raises(TypingError, match="activation is not taken in compiled code"):
        numba.njit(lambda x: nk.layer_norm(x, activation="relu"))(x)
    with pytest.raises(TypingError, match="skip is not taken in compiled code"):
        numba.njit(lambda x: nk.rms_norm(x, skip=x))(x)
