"""The reference's number type, against exact rational arithmetic."""

import operator
from fractions import Fraction

import numpy as np
import pytest

from tests.wide import Wide

TOLERANCE = Fraction(1, 2**102)
SPECIAL = np.array([0.0, -0.0, 1.0, -4.0, np.inf, -np.inf, np.nan])


def exact(wide):
    numbers = zip(*(part.ravel().tolist() for part in wide.parts), strict=True)
    return [(Fraction(h) + Fraction(low)) * Fraction(2) ** (512 * s) for h, low, s in numbers]


@pytest.fixture(scope="module")
def pairs():
    """Far outside float64's range. b is of another size, of a like one, or nearly cancels a."""
    rng = np.random.default_rng(0)
    a, b = (Wide(np.ldexp(rng.normal(size=600), rng.integers(-1060, 1020, 600))) for _ in "ab")
    a, kind = a**3 / 7, np.arange(600) % 3
    like = a * np.ldexp(rng.normal(size=600), rng.integers(-130, 130, 600))
    return a, np.where(kind == 0, b / 3, np.where(kind == 1, like, a * 2.0**-80 - a))


@pytest.mark.parametrize("name", ["add", "sub", "mul", "truediv"])
def test_arithmetic(pairs, name):
    apply = getattr(operator, name)
    for actual, a, b in zip(exact(apply(*pairs)), *map(exact, pairs), strict=True):
        assert abs(actual / apply(a, b) - 1) < TOLERANCE


def test_square_roots(pairs):
    for root, a in zip(exact(np.sqrt(abs(pairs[0]))), exact(pairs[0]), strict=True):
        assert abs(root**2 / abs(a) - 1) < TOLERANCE


def test_comparisons(pairs):
    a, b = map(abs, pairs)
    assert (a < b).tolist() == list(map(operator.lt, exact(a), exact(b)))
    assert exact(np.maximum(a, b)) == list(map(max, exact(a), exact(b)))


@pytest.mark.parametrize("count", [0, 1, 2, 13])
def test_reductions(count):
    x = np.random.default_rng(0).integers(-99, 99, (3, count, 5)) + 2.0**52
    sums = [sum(map(Fraction, x[..., column].ravel())) for column in range(5)]
    assert exact(Wide(x).sum((0, 1))) == sums
    np.testing.assert_array_equal(np.asarray(Wide(x).max(1, initial=0)), x.max(1, initial=0))


@pytest.mark.parametrize(
    "ufunc", [np.add, np.subtract, np.multiply, np.divide, np.sqrt, np.abs, np.less, np.equal]
)
def test_zeros_infinities_and_nan_behave_as_in_float64(ufunc):
    operands = (SPECIAL[:, None], SPECIAL)[: ufunc.nin]
    with np.errstate(all="ignore"):
        assert str(np.asarray(ufunc(*map(Wide, operands)))) == str(ufunc(*operands))


def test_float64_comes_back_unchanged_and_the_rest_is_rounded():
    x = np.array([5e-324, -1e-310, 2.0**-256, 0.1, 2.0**256, np.finfo(np.float64).max])
    assert (Wide(x) * x / x).astype(np.float64).tolist() == x.tolist()
    assert (Wide(x[[0, -1]]) ** 2).astype(np.float64).tolist() == [0, np.inf]
