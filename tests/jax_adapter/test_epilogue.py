"""The activation, the skip and parameters of x's rank, against JAX's own operations."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import normkit as nk

jax = pytest.importorskip("jax")
jnp = jax.numpy

SHAPE = 3, 4, 40
VALID = (np.arange(12) % 5 != 1).reshape(3, 4, 1)


def standardized(x, axes=-1):
    return (x - x.mean(axes, keepdims=True)) * jax.lax.rsqrt(x.var(axes, keepdims=True) + 1e-5)


def padded(*inputs):
    x, weight, bias, skip = (jnp.where(VALID, each, np.nan) for each in inputs)
    return nk.layer_norm(x, weight, bias, mask=VALID, skip=skip, activation="silu")


def grouped(x):
    return standardized(x.reshape(3, 2, -1)).reshape(SHAPE)


# Ours, the same in JAX's operations, and the inputs' shapes.
CASES = {
    "resnet": (
        lambda x, w, b, skip: nk.batch_norm(x, w, b, skip=skip, activation="relu"),
        lambda x, w, b, skip: jax.nn.relu(standardized(x, (0, 2)) * w[:, None] + b[:, None] + skip),
        [SHAPE, 4, 4, SHAPE],
    ),
    "modulated": (
        lambda x, w, b: nk.group_norm(x, 2, w, b, activation="leaky_relu", negative_slope=0.2),
        lambda x, w, b: jax.nn.leaky_relu(grouped(x) * w + b[:, None], 0.2),
        [SHAPE, (3, 4, 1), 4],
    ),
    "padded": (
        padded,
        lambda x, w, b, skip: jax.nn.silu(standardized(x) * w + b + skip) * VALID,
        [SHAPE] * 4,
    ),
    "added": (
        lambda x, residual, b, skip: nk.add_layer_norm(x, residual, None, b, skip=skip)[0],
        lambda x, residual, b, skip: standardized(x + residual) + b + skip,
        [SHAPE, SHAPE, (3, 1, 40), SHAPE],
    ),
}


def draw(shapes):
    rng = np.random.default_rng(0)
    return tuple(jnp.asarray(rng.standard_normal(shape, np.float32)) for shape in shapes)


def close(ours, theirs, tolerance=2e-4):
    for got, wanted in zip(*map(jax.tree.leaves, (ours, theirs)), strict=True):
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        got, wanted = np.asarray(got, float), np.asarray(wanted, float)
        assert_allclose(got, wanted, atol=tolerance * abs(wanted).max(), equal_nan=False)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.thorough
def test_derivatives_and_batches(case):
    ours, theirs, shapes = CASES[case]

    def results(function, inputs):
        gradient = jax.grad(lambda inputs: jnp.sin(function(*inputs)).sum())
        x, *others = inputs
        return (
            jax.jvp(function, inputs, tuple(map(jnp.cos, inputs))),
            jax.jvp(gradient, (inputs,), (tuple(map(jnp.cos, inputs)),)),
            jax.vmap(lambda x: function(x, *others))(jnp.stack([x, x**2])),
            jax.vmap(function)(*(jnp.stack([each, each**2]) for each in inputs)),
        )

    run = jax.jit(results, static_argnums=0)
    close(run(ours, draw(shapes)), run(theirs, draw(shapes)))


def test_mixed_dtypes_and_what_is_saved():
    ours, theirs, shapes = CASES["added"]
    x, *others = draw(shapes)
    inputs = x.astype(jnp.bfloat16), *others
    (y, pull), (expected, pull_expected) = (jax.vjp(each, *inputs) for each in (ours, theirs))
    close((y, pull(x)), (expected, pull_expected(x)), 1e-2)
    close(*(jax.jvp(each, inputs, inputs)[1] for each in (ours, theirs)), 1e-2)
    assert [each.shape for each in jax.tree.leaves(pull) if each.ndim == 3] == [SHAPE]


def test_the_skips_gradient_is_part_of_the_pytree():
    x, weight, bias, skip = draw(CASES["resnet"][2])
    y, saved = nk.batch_norm_forward(x, weight, bias, skip=skip, activation="relu")
    g = jax.jit(nk.backward)(x, saved)
    assert_array_equal(g.skip, jnp.where(y > 0, x, 0))
    assert_array_equal(jax.tree.map(jnp.negative, g).skip, -g.skip)
    assert len(g) == 4


@pytest.mark.parametrize(
    ("name", "slopes"),
    [
        ("relu", [0, 0, 0, 0, 1, 1, 1, 1]),
        ("relu6", [0, 0, 0, 0, 1, 0, 0, 0]),
        ("leaky_relu", [0.01, 0.01, 0.01, 0.01, 1, 1, 1, 1]),
        ("silu", [0, 0, -0.0881041, 0.5, 1.0881041, 1.0123264, 1, 1]),
    ],
)
def test_tangents_at_kinks_and_far_out(name, slopes):
    """A weight of 0 makes the skip the activation's argument."""
    z, ones = jnp.array([-np.inf, -3e38, -3, 0, 3, 6, 3e38, np.inf]), jnp.ones(8)

    def function(z):
        return nk.layer_norm(ones.cumsum(), 0 * ones, skip=z, activation=name)

    def slope(z):
        return jax.jvp(function, (z,), (ones,))[1]

    found, curvature = jax.jit(lambda z: jax.jvp(slope, (z,), (ones,)))(z)
    assert_allclose(found, slopes, atol=1e-6)
    assert_array_equal(curvature[abs(z) > 6], 0)
