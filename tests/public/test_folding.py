"""A folded layer gives what the layer and its norm gave."""

import runpy
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose, assert_array_equal

import normkit as nk

OPTIONAL = [(), ("bias",), ("norm_weight",), ("norm_bias",), ("bias", "norm_weight", "norm_bias")]


def layer(x, weight, bias):
    """A Linear layer, or a zero-padded convolution along one axis."""
    if weight.ndim == 2:
        return x @ weight.T + (0 if bias is None else bias)
    windows = sliding_window_view(np.pad(x, [(0, 0), (0, 0), (1, 1)]), weight.shape[2], axis=2)
    return np.einsum("nitk,oik->not", windows, weight) + (0 if bias is None else bias[:, None])


def draw(weight_shape, channels, absent=()):
    rng = np.random.default_rng(0)
    arrays = {name: rng.normal(size=channels) for name in ("mean", "norm_weight", "norm_bias")}
    arrays["var"] = rng.uniform(0, 2, channels)
    arrays |= {"weight": rng.normal(size=weight_shape), "bias": rng.normal(size=weight_shape[0])}
    return rng.normal(size=(6, *weight_shape[1:])), arrays | dict.fromkeys(absent)


def fold(backend, function, arrays, **options):
    placed = {name: a if a is None else backend.put(a.copy()) for name, a in arrays.items()}
    results = function(**placed, **options)
    for name, array in arrays.items():
        assert array is None or (backend.get(placed[name]) == array).all(), f"{name} was changed"
    return [None if result is None else backend.get(result) for result in results]


def batch_norm(x, a, eps=1e-5):
    return nk.batch_norm(x, a["norm_weight"], a["norm_bias"], mean=a["mean"], var=a["var"], eps=eps)


@pytest.mark.parametrize("absent", OPTIONAL, ids=str)
@pytest.mark.parametrize("shape", [(5, 4), (4, 4), (5, 4, 3)], ids=str)
def test_batch_norm_after(backend, shape, absent):
    x, a = draw(shape, shape[0], absent)
    folded = fold(backend, nk.fold_batch_norm, a, eps=0.01)
    expected = batch_norm(layer(x, a["weight"], a["bias"]), a, 0.01)
    assert_allclose(layer(x, *folded), expected, rtol=0, atol=1e-13)


@pytest.mark.parametrize("absent", OPTIONAL, ids=str)
@pytest.mark.parametrize("shape", [(5, 4), (4, 4)], ids=str)
def test_batch_norm_before(backend, shape, absent):
    x, a = draw(shape, 4, absent)
    folded = fold(backend, nk.fold_batch_norm, a, norm_first=True)
    expected = layer(batch_norm(x, a), a["weight"], a["bias"])
    assert_allclose(layer(x, *folded), expected, rtol=0, atol=1e-13)


@pytest.mark.parametrize("absent", OPTIONAL, ids=str)
@pytest.mark.parametrize("norm", [nk.layer_norm, nk.rms_norm])
def test_affine(backend, norm, absent):
    x, a = draw((5, 4), 4, absent)
    del a["mean"], a["var"]
    weight, bias = fold(backend, nk.fold_affine, a)
    expected = layer(norm(x, a["norm_weight"], a["norm_bias"]), a["weight"], a["bias"])
    assert_allclose(layer(norm(x), weight, bias), expected, rtol=0, atol=1e-13)
    assert (bias is None) == (a["bias"] is None and a["norm_bias"] is None)


def test_a_dead_channel_without_eps_gives_the_shift(backend):
    _, a = draw((5, 4), 5)
    a["var"][2] = 0
    weight, bias = fold(backend, nk.fold_batch_norm, a, eps=0)
    assert not weight[2].any() and bias[2] == a["norm_bias"][2]


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_results_are_rounded_once(dtype):
    narrow = {name: array.astype(dtype) for name, array in draw((5, 4), 5)[1].items()}
    exact = nk.fold_batch_norm(**{name: array.astype(float) for name, array in narrow.items()})
    for result, wide in zip(nk.fold_batch_norm(**narrow), exact, strict=True):
        assert_array_equal(result, wide.astype(dtype), strict=True)


def test_a_large_mean_does_not_magnify_the_weights_rounding():
    x, a = draw((5, 4), 4)
    a["mean"], a["weight"] = a["mean"] + 1e6, a["weight"].astype(np.float32)
    expected = layer(batch_norm(x + 1e6, a), a["weight"], a["bias"])
    folded = nk.fold_batch_norm(**a, norm_first=True)
    assert_allclose(layer(x + 1e6, *folded), expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("norm_first", [False, True])
def test_what_carries_no_signal_may_underflow(norm_first):
    weight, statistics = np.float16([[1, 1e-7], [1, 1]]), {"mean": [0, 0], "var": [64, 64]}
    folded, _ = nk.fold_batch_norm(
        weight, None, **statistics, norm_weight=[1, 1e-12], eps=0, norm_first=norm_first
    )
    assert folded.tolist() == [[0.125, 0], [0.125 * norm_first, 0]]


def test_lists_of_integers():
    weight, bias = nk.fold_batch_norm([[1, 3]], None, mean=[1], var=[4], eps=0)
    assert_array_equal(weight, [[0.5, 1.5]], strict=True)
    assert_array_equal(bias, [-0.5], strict=True)


def test_tensors_fold_as_in_pytorch():
    torch = pytest.importorskip("torch")
    a = {name: torch.tensor(array).float() for name, array in draw((5, 4, 3, 3), 5)[1].items()}
    expected = torch.nn.utils.fuse_conv_bn_weights(
        a["weight"], a["bias"], a["mean"], a["var"], 1e-5, a["norm_weight"], a["norm_bias"]
    )
    torch.testing.assert_close(nk.fold_batch_norm(**a), expected)


@pytest.mark.parametrize("dimensions", [1, 2, 3])
@pytest.mark.parametrize(
    ("inputs", "outputs", "groups"), [(4, 6, 1), (4, 6, 2), (4, 4, 2), (4, 4, 4), (3, 6, 3)]
)
def test_the_guides_recipe_for_transposed_convolutions(inputs, outputs, groups, dimensions):
    torch = pytest.importorskip("torch")
    recipe = runpy.run_path(Path(__file__).parents[2] / "docs/examples/fold_transposed.py")
    torch.manual_seed(0)
    options = {"stride": 2, "padding": 1, "groups": groups, "bias": dimensions != 2}
    conv = getattr(torch.nn, f"ConvTranspose{dimensions}d")(inputs, outputs, 3, **options).double()
    norm = getattr(torch.nn, f"BatchNorm{dimensions}d")(outputs, eps=0.01).double().eval()
    for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
        tensor.detach().uniform_(0.5, 2)
    x = torch.randn(2, inputs, *[3] * dimensions).double()
    expected = norm(conv(x))
    recipe["fold_transposed"](conv, norm)
    torch.testing.assert_close(conv(x), expected, rtol=0, atol=1e-13)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"weight": np.ones((5, 5, 3)), "norm_first": True}, "convolution.*padding"),
        ({"weight": np.ones(5)}, r"expected \(out, in\)"),
        ({"weight": np.ones((4, 5)), "bias": None}, r"shape \(5,\): expected \(4,\).*each output"),
        ({"norm_first": True}, r"shape \(5,\): expected \(4,\).*each input"),
        ({"bias": np.ones(1)}, r"bias has shape \(1,\)"),
        ({"mean": None}, "each batch's own statistics"),
        ({"var": -np.ones(5)}, "negative variance"),
        ({"mean": np.full(5, np.nan)}, "mean holds inf or NaN"),
        ({"weight": np.full((5, 4), 6e4, "f2"), "var": np.zeros(5)}, "weight overflows float16"),
        ({"weight": np.full((5, 4), 1e-3, "f2"), "var": np.full(5, 1e10)}, "underflows float16"),
        (
            {"weight": np.eye(5, dtype="f2"), "var": [1, 1, 1, 1, 1e16], "norm_first": True},
            "underflows float16",
        ),
        ({"eps": -1}, "eps must be"),
    ],
)
def test_refusals(changes, message):
    with pytest.raises(ValueError, match=message):
        nk.fold_batch_norm(**draw((5, 4), 5)[1] | changes)


def test_affine_refuses_a_norm_over_several_axes():
    with pytest.raises(ValueError, match=r"norm_weight has shape \(2, 4\): expected \(4,\)"):
        nk.fold_affine(np.ones((5, 4)), None, norm_weight=np.ones((2, 4)))
