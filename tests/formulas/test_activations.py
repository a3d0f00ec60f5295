"""The kernels' activations, run on NumPy's arrays, and the reference that they are held to."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from normkit._core.options import ACTIVATIONS
from normkit._math.elementary import Primitives, elementary
from normkit._math.epilogue import formulas
from tests.reference import Exact, assert_within_bounds
from tests.reference_epilogue import Activated
from tests.wide import Wide

pytestmark = pytest.mark.parametrize("activation", ACTIVATIONS[1:])
KINKS = [-3.0, -0.0, 0.0, 3.0, 6.0]


def evaluate(activation, z):
    """The value and the derivative. The fma rounds twice, as on processors that have none."""
    dtype, unsigned, fraction = z.dtype, f"u{z.itemsize}", np.finfo(z.dtype).nmant
    primitives = Primitives(
        np.where,
        lambda a, b, c: a * b + c,
        np.divide,
        lambda value: (value.view(unsigned) << fraction).view(dtype),
    )
    value, pull_back = formulas(elementary(primitives, dtype))[activation]
    with np.errstate(all="ignore"):
        return value(z, dtype.type(0.2)), pull_back(np.ones_like(z), z, dtype.type(0.2))


def by_pytorch(activation, z):
    z = torch.tensor(z, requires_grad=True)
    options = {"leaky_relu": {"negative_slope": 0.2}, "gelu_tanh": {"approximate": "tanh"}}
    y = getattr(functional, activation.removesuffix("_tanh"))(z, **options.get(activation, {}))
    return y.detach().numpy(), torch.autograd.grad(y.sum(), z)[0].numpy()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_they_take_at_most_half_of_the_bound_over_the_whole_range(activation, dtype):
    limits = np.finfo(dtype)
    sizes = 2 ** np.linspace(limits.minexp, limits.maxexp - 0.01, 1000)
    ranges = (np.linspace(-end, end, 1500) for end in (4, 14, 40, 100, 800))
    z = np.concatenate([*ranges, sizes, -sizes]).astype(dtype)
    exact = Wide(z) if dtype == np.float64 else z.astype(np.float64)
    y, derivative = evaluate(activation, z)
    activated = Activated(activation, 0.2, exact, np.abs(exact), y)
    slope, size = activated.pull_back(np.ones(z.shape))
    expected = {"y": Exact(activated.y, activated.scale, 4), "dz": Exact(slope, size, 4)}
    assert_within_bounds(expected, y=y, dz=derivative)
    assert y.dtype == derivative.dtype == dtype


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_infinities_give_the_limits(activation, dtype):
    y, derivative = evaluate(activation, np.array([-np.inf, np.inf], dtype))
    leaks, caps = activation == "leaky_relu", activation == "relu6"
    assert y.tolist() == [-np.inf if leaks else 0, 6 if caps else np.inf]
    assert derivative.tolist() == [dtype(0.2) if leaks else 0, 0 if caps else 1]


def test_kinks_and_nan_are_as_in_pytorch(activation):
    z = np.array([*KINKS, np.nan] * 32)  # whole vectors: PyTorch's scalar code differs for NaN
    ours, theirs = evaluate(activation, z), by_pytorch(activation, z)
    if activation == "relu6":  # here ours is like its scalar code, and like ReLU
        theirs[1][np.isnan(z)] = 1
    np.testing.assert_allclose(ours, theirs, rtol=1e-12)


@pytest.mark.parametrize("work", [np.asarray, Wide])
def test_the_reference_agrees_with_pytorch(activation, work):
    z = np.concatenate([KINKS, np.linspace(-9, 9, 200)])
    activated = Activated(activation, 0.2, work(z), work(0 * z), None)
    ours = [np.asarray(each) for each in (activated.y, activated.pull_back(np.ones_like(z))[0])]
    np.testing.assert_allclose(ours, by_pytorch(activation, z), rtol=1e-14, atol=1e-14)
