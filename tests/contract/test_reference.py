"""The oracle itself, against exact rational arithmetic and PyTorch's autograd."""

from fractions import Fraction

import numpy as np
import pytest

from tests.reference import assert_within_bounds, reference

TORCH_NORMS = {
    "layer_norm": lambda F, x, w, b: F.layer_norm(x, (6,), w, b),
    "rms_norm": lambda F, x, w, b: F.rms_norm(x, (6,), w, 1e-5) + b,
    "batch_norm": lambda F, x, w, b: F.batch_norm(x, None, None, w, b, training=True),
    "group_norm": lambda F, x, w, b: F.group_norm(x, 2, w, b),
    "instance_norm": lambda F, x, w, b: F.instance_norm(x, weight=w, bias=b),
}


@pytest.mark.parametrize("norm", TORCH_NORMS)
def test_agrees_with_pytorch_on_easy_input(norm):
    torch = pytest.importorskip("torch")
    rng = np.random.default_rng(0)
    (x, dy), (weight, bias) = rng.normal(size=(2, 3, 6, 5, 6)), rng.normal(size=(2, 6))
    inputs = [torch.tensor(array, requires_grad=True) for array in (x, weight, bias)]
    y = TORCH_NORMS[norm](torch.nn.functional, *inputs)
    dx, dweight, dbias = (g.numpy() for g in torch.autograd.grad(y, inputs, torch.tensor(dy)))
    expected = reference(norm, x, weight, bias, groups=2, dy=dy)
    assert_within_bounds(expected, y=y.detach().numpy(), dx=dx, dweight=dweight, dbias=dbias)


def test_is_exact_for_float64_with_a_huge_mean():
    x = 1e15 + np.random.default_rng(0).normal(size=101)
    mean = sum(map(Fraction, x)) / x.size
    deviations = [Fraction(value) - mean for value in x]
    variance = sum(d * d for d in deviations) / x.size
    squares = reference("layer_norm", x, eps=0)["y"].value ** 2
    assert np.asarray(squares).tolist() == [float(d * d / variance) for d in deviations]


def test_errors_are_multiples_of_the_bound():
    y = reference("layer_norm", np.float32([-1, 1, 7]), eps=0, mask=[1, 1, 0])["y"]
    assert y.error(np.float32([-1, 1, 0])) == 0
    assert y.error(np.float32([-1, 1 + 16 * 2.0**-23, 0])) == 2
    assert y.error(np.float16([-1, 1 + 3 * 2.0**-10, 0])) == 3
    assert y.error(np.float32([-1, np.nan, 0])) == np.inf
    assert y.error(np.float32([-1, 1, 1e-45])) == np.inf
    with pytest.raises(AssertionError, match=r"y is .* times its bound at \(1,\)"):
        assert_within_bounds({"y": y}, y=np.float32([-1, 1.001, 0]))
