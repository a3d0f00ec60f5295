"""Programs for GPUs and TPUs are only lowered. Exported ones have their formulas, and run here."""

from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose

import normkit as nk
from tests.contract.cases import add_mask, call, draw

jax = pytest.importorskip("jax")
P = jax.P

from tests.jax_adapter.ways import assert_right, mesh, parts, upstream, with_gradients  # noqa: E402

PLATFORMS = "cpu", "cuda", "rocm", "tpu"
exhaustive = partial(pytest.param, marks=pytest.mark.exhaustive)


@pytest.mark.parametrize("platform", [exhaustive("cuda"), "tpu"])
def test_a_program_has_neither_custom_calls_nor_float64(platform):
    case = add_mask(draw(call("add_layer", 3, 5, 83, dropout=0.3, seed=1)), "lengths")
    function, arrays = parts(case)
    traced = with_gradients(function).trace(arrays, upstream(case))
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    assert "stablehlo.rsqrt" in text and "custom_call" not in text and "f64" not in text


@pytest.mark.parametrize(
    "call",
    [
        call("add_rms", 3, 21, 5, axis=1, dropout=0.3, seed=2**63 + 5),
        call("batch", 5, 6, 7, skip=True, activation="silu"),
        call("layer", 3, 5, 83, leading=1),
        call("layer", 3, 83, sd=1e30),
        call("layer", 3, 83, dtype=jax.numpy.bfloat16),
        call("batch", 5, 6, 7, given=True),
        call("group", 3, 12, 7, groups=4),
        call("instance", 3, 7, 6, channel_axis=-1),
    ],
    ids=str,
)
@pytest.mark.exhaustive
def test_an_exported_program_is_right_at_a_large_mean(call):
    case = add_mask(draw(call._replace(options={}), mean=1e4, **call.options), "lengths")
    function, arrays = parts(case)
    exported = jax.export.export(with_gradients(function), platforms=PLATFORMS)
    given = arrays, upstream(case)
    assert_right(case, exported(*given).call(*given))


@pytest.mark.exhaustive
def test_axis_name_is_exported():
    x, grid = draw(call("batch", 8, 6, 7), mean=1e4).x, mesh(d=4)

    @jax.jit
    @jax.shard_map(mesh=grid, in_specs=P("d"), out_specs=(P("d"), P()))
    def step(x):
        y, saved = nk.batch_norm_forward(x, axis_name="d")
        return y, saved.moments.var

    sharded = jax.device_put(x, jax.NamedSharding(grid, P("d")))
    with jax.set_mesh(grid):
        y, var = jax.export.export(step, platforms=PLATFORMS)(sharded).call(sharded)
    assert_allclose(y, nk.batch_norm(x), atol=2e-6)
    assert_allclose(var, nk.moments(x, (0, 2)).var, rtol=1e-6)


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_lowering_needs_no_devices(kind):
    grid = jax.sharding.AbstractMesh((64,), ("d",), (getattr(jax.sharding.AxisType, kind),))
    x = jax.ShapeDtypeStruct((128, 6), "float32", sharding=jax.NamedSharding(grid, P("d")))
    gradient = jax.jit(jax.grad(lambda x: (nk.batch_norm(x) ** 3).sum()))
    with jax.sharding.use_abstract_mesh(grid):
        assert jax.export.export(gradient, platforms=["tpu"])(x).nr_devices == 64


@pytest.mark.parametrize(
    ("forward", "mean", "sd"),
    [
        (partial(nk.layer_norm_forward, activation="relu"), 1e4, 1),
        exhaustive(nk.layer_norm_forward, 0, 5e37),
        exhaustive(partial(nk.layer_norm_forward, eps=0), 0, 1e-30),
        exhaustive(partial(nk.rms_norm_forward, mask=np.arange(24).reshape(4, 6) > 4), 0, 1),
        exhaustive(partial(nk.batch_norm_forward, mask=np.arange(24).reshape(4, 6) > 4), 1e4, 1),
        exhaustive(partial(nk.batch_norm_forward, mean=[2.0] * 6, var=[3.0] * 6), 0, 1),
        exhaustive(lambda x, w, b: nk.group_norm_forward(x, 2, w, b, channel_axis=-1), 1e4, 1),
        exhaustive(lambda x, w, b: nk.add_layer_norm_forward(x, x * x, w, b), 0, 1),
    ],
)
def test_a_formulas_saved_serves_the_kernels_backward(forward, mean, sd):
    x, dy = np.random.default_rng(0).normal(size=(2, 4, 6, 6)).astype(np.float32)
    arrays = [jax.numpy.asarray(each) for each in (x * sd + mean, dy[0, 0], dy[0, 1])]
    _, saved = jax.export.export(jax.jit(forward))(*arrays).call(*arrays)
    ours, right = (nk.backward(dy, each) for each in (saved, forward(*arrays)[1]))
    for got, expected in zip(ours[:3], right[:3], strict=True):
        assert_allclose(got, expected, atol=1e-5 * np.abs(expected).max(), equal_nan=False)
