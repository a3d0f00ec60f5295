"""The guide's layers for Flax and Equinox, against the stock layers whose state they load."""

import io
import runpy
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.public.test_examples import FOLDER

jax = pytest.importorskip("jax")
jnp = jax.numpy

X = np.random.default_rng(0).normal(1, 2, (8, 6, 6)).astype(np.float32)
every_layer = pytest.mark.parametrize(
    "name", [pytest.param("LayerNorm", marks=pytest.mark.exhaustive), "BatchNorm"]
)


def close(ours, theirs):
    for got, wanted in zip(*map(jax.tree.leaves, (ours, theirs)), strict=True):
        assert_allclose(got, wanted, rtol=1e-4, atol=1e-4, strict=True)


def trained(leaf):
    is_vector = getattr(leaf, "ndim", 0) > 0
    return leaf + np.linspace(0.5, 2, 6, dtype=np.float32) if is_vector else leaf


@every_layer
@pytest.mark.exhaustive
def test_flax(name):
    nnx = pytest.importorskip("flax.nnx")
    options = {"axis_name": "d", "momentum": 0.7} if name == "BatchNorm" else {}
    kinds = runpy.run_path(FOLDER / "flax_layers.py")[name], getattr(nnx, name)
    ours, stock = (kind(6, rngs=nnx.Rngs(0), **options) for kind in kinds)
    nnx.update(stock, jax.tree.map(trained, nnx.state(stock)))
    nnx.update(ours, nnx.state(stock))

    def loss(layer, x):
        mapped = nnx.vmap(lambda layer, x: layer(x), in_axes=(None, 0), axis_name="d")
        return jnp.sin(mapped(layer, x)).mean(0).sum()

    step = nnx.jit(nnx.value_and_grad(loss, argnums=(0, 1)))
    for mode in "train", "eval":
        for layer in ours, stock:
            getattr(layer, mode)()
        close(*((step(layer, X), nnx.state(layer)) for layer in (ours, stock)))


@every_layer
def test_a_flax_mask_broadcasts_from_the_last_axis(name):
    nnx = pytest.importorskip("flax.nnx")
    kinds = runpy.run_path(FOLDER / "flax_layers.py")[name], getattr(nnx, name)
    x, mask = jnp.asarray(X[:6]), np.tri(6, k=1, dtype=bool)
    layers = (kind(6, rngs=nnx.Rngs(0)) for kind in kinds)
    close(*(nnx.jit(lambda layer: layer(x, mask=mask) * mask)(layer) for layer in layers))


@every_layer
def test_equinox(name):
    eqx = pytest.importorskip("equinox")
    options = {"axis_name": "d", "momentum": 0.7, "mode": "batch"} if name == "BatchNorm" else {}
    kinds = runpy.run_path(FOLDER / "equinox_layers.py")[name], getattr(eqx.nn, name)

    def model(kind):
        return eqx.nn.Sequential([kind(6 if options else (6, 6), **options)])

    ours, stock = (eqx.nn.make_with_state(partial(model, kind))() for kind in kinds)
    stock = jax.tree.map(trained, stock)
    eqx.tree_serialise_leaves(file := io.BytesIO(), stock)
    file.seek(0)
    ours = eqx.tree_deserialise_leaves(file, ours)

    def loss(inputs, state):
        model, x = inputs
        y, state = jax.vmap(model, (0, None), (0, None), axis_name="d")(x, state)
        return jnp.sin(y).mean(0).sum(), state

    @eqx.filter_jit
    def steps(model, state):
        step = eqx.filter_value_and_grad(loss, has_aux=True)
        first = (_, state), _ = step((model, jnp.asarray(X)), state)
        return first, step((eqx.nn.inference_mode(model), jnp.asarray(X)), state)

    close(steps(*ours), steps(*stock))
