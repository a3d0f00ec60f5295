"""Kernels run on each device's shard of a sharded array."""

from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import normkit as nk
from tests.contract.cases import add_mask, call, draw

jax = pytest.importorskip("jax")
jnp, P = jax.numpy, jax.P

from tests.jax_adapter.test_jax import run  # noqa: E402
from tests.jax_adapter.ways import (  # noqa: E402
    assert_right,
    largest_exchange,
    mesh,
    parts,
    upstream,
    with_gradients,
)

exhaustive = partial(pytest.param, marks=pytest.mark.exhaustive)
KINDS = "Auto", "Explicit"


def run_sharded(case, kind, spec, kept=True):
    """Checks the results and their sharding, and returns the compiled program."""
    function, arrays = parts(case)
    with jax.set_mesh(mesh(kind, d=2, e=2)):

        def put(array):
            along = range(case.x.ndim)
            if array.ndim < case.x.ndim:  # a mask lacks the feature axes, and the others have them
                along = [axis for axis in along if (axis in case.features) != (array.dtype == bool)]
            sizes = zip(((*spec, None, None)[axis] for axis in along), array.shape, strict=True)
            return jax.device_put(array, P(*(axis if size > 1 else None for axis, size in sizes)))

        given = jax.tree.map(put, (arrays, upstream(case)))
        compiled = with_gradients(function).lower(*given).compile()
        results = compiled(*given)
    assert_right(case, results)
    for name in results.keys() - {"dweight", "dbias"} if kept else ():
        assert results[name].sharding.is_equivalent_to(given[0]["x"].sharding, case.x.ndim), name
    assert 'custom_call_target="normkit"' in compiled.as_text()
    return compiled


@pytest.mark.parametrize(
    ("call", "spec", "kind"),
    [
        (exhaustive if quick != kind else pytest.param)(call, spec, kind)
        for call, spec, quick in [
            (call("layer", 8, 6, 83), P("d", "e"), None),
            (call("rms", 8, 21, 36, axis=1), P("d", None, "e"), None),
            (call("layer", 8, 6, 83, leading=1, skip=True), P("d", "e"), None),
            (call("layer", 4, 21, 36, axis=1, leading=2), P("d", None, "e"), None),
            (call("add_layer", 8, 6, 83, dropout=0.3, seed=2**63 + 5), P("d", "e"), None),
            (call("add_rms", 8, 6, 83, dtype=jnp.bfloat16, dropout=0.3, seed=1), P("d"), None),
            (call("group", 8, 12, 35, groups=4), P("d", "e"), None),
            (call("group", 8, 35, 12, groups=4, channel_axis=-1, leading=1), P("d"), None),
            (call("instance", 8, 6, 63), P("d", "e"), None),
            (call("batch", 8, 6, 63), P("d", "e"), "Auto"),
            (call("batch", 8, 6, 64, leading=1), P("d", None, "e"), None),
            (call("batch", 8, 6, 63, given=True), P("d", "e"), None),
            (call("batch", 8, 6, 63, given=True, leading=1), P(("e", "d")), None),
        ]
        for kind in KINDS
    ],
    ids=str,
)
def test_only_sums_and_moments_are_exchanged(call, spec, kind):
    options = dict(call.options)
    case = draw(call._replace(options={}), mean=100, **options)
    compiled = run_sharded(add_mask(case, "lengths"), kind, spec)
    moments = 4 * 4 * 6 * (call.norm == "batch_norm")
    assert largest_exchange(compiled) <= max(case.weight.size, moments)
    assert "all-gather" not in compiled.as_text()


@pytest.mark.parametrize(
    ("call", "kind"),
    [
        (call("layer", 8, 84), "Explicit"),
        (call("layer", 8, 84), "Auto"),
        *((call("group", 8, 12, 5, groups=3), kind) for kind in KINDS),
    ],
    ids=str,
)
@pytest.mark.exhaustive
def test_a_split_statistic_is_gathered_along_that_axis_alone(call, kind):
    case = draw(call)
    case.weight = case.bias = None
    compiled = run_sharded(case, kind, P("d", "e"), kept=kind == "Explicit")
    assert largest_exchange(compiled) == case.x.size / 2


def plain(x, weight):
    return (x - x.mean(-1, keepdims=True)) * jax.lax.rsqrt(x.var(-1, keepdims=True) + 1e-5) * weight


ORDERS = {
    "vmap": lambda norm: jax.vmap(norm, (0, None)),
    "grad of vmap": lambda norm: cubes(jax.vmap(norm, (0, None))),
    "vmap of grad": lambda norm: jax.vmap(cubes(norm), (0, None)),
    "vmap of jvp": lambda norm: jax.vmap(lambda *a: jax.jvp(cubes(norm), a, a), (0, None)),
}


def cubes(norm):
    return jax.grad(lambda x, weight: (norm(x, weight) ** 3).sum(), (0, 1))


@pytest.mark.parametrize(
    ("order", "kind"),
    [
        (pytest.param if kind == "Explicit" and "grad" in order else exhaustive)(order, kind)
        for order in ORDERS
        for kind in KINDS
    ],
)
def test_vmap_over_a_sharded_batch(order, kind):
    case = draw(call("layer", 8, 6, 83))
    with jax.set_mesh(mesh(kind, d=4)):
        given = jax.device_put((case.x, case.weight), (P("d"), P()))
        compiled = jax.jit(ORDERS[order](nk.layer_norm)).lower(*given).compile()
        ours, theirs = compiled(*given), jax.jit(ORDERS[order](plain))(*given)
    assert largest_exchange(compiled) <= case.weight.size
    for got, wanted in zip(*map(jax.tree.leaves, (ours, theirs)), strict=True):
        assert_allclose(got, wanted, atol=1e-5 * abs(np.asarray(wanted)).max())
        assert got.sharding.is_equivalent_to(wanted.sharding, got.ndim)


@pytest.mark.parametrize("kind", [exhaustive("Auto"), "Explicit"])
def test_a_loop_of_calls_runs_on_each_device(kind):
    x = draw(call("batch", 4, 45, 37)).x
    sharded = jax.device_put(x, jax.NamedSharding(mesh(kind, d=4), P("d")))
    compiled = jax.jit(jax.vmap(nk.batch_norm)).lower(sharded).compile()
    assert_array_equal(compiled(sharded), list(map(nk.batch_norm, x)))
    assert largest_exchange(compiled) == 0


@pytest.mark.exhaustive
def test_saved_does_not_depend_on_the_sharding():
    case = add_mask(draw(call("batch", 8, 6, 63), mean=100), "lengths")
    x = jax.device_put(case.x, jax.NamedSharding(mesh(d=4), P("d")))
    y, saved = nk.batch_norm_forward(x, case.weight, case.bias, **case.options)
    g = nk.backward(case.dy, jax.device_get(saved))
    assert_right(case, {"y": y, "dx": g.x, "dweight": g.weight, "dbias": g.bias})


def test_a_reshape_may_split_a_mesh_axis():
    x = draw(call("layer", 48, 83)).x
    sharded = jax.device_put(x, jax.NamedSharding(mesh(d=4), P("d")))
    function = jax.jit(lambda x: nk.layer_norm(x.reshape(2, 24, 83)).reshape(x.shape))
    compiled = function.lower(sharded).compile()
    assert_array_equal(compiled(sharded), nk.layer_norm(x))
    assert largest_exchange(compiled) == 0


def test_shard_map_sums_a_shared_weights_gradient():
    case = draw(call("layer", 8, 6, 83))
    function, arrays = parts(case)
    specs = ({"x": P("d"), "weight": P(), "bias": P()},)
    mapped = jax.shard_map(function, mesh=mesh(d=4), in_specs=specs, out_specs=P("d"))
    assert_right(case, with_gradients(mapped)(arrays, case.dy))


@pytest.mark.exhaustive
def test_running_statistics_keep_their_own_sharding():
    x = draw(call("batch", 8, 6, 63)).x
    with jax.set_mesh(mesh("Explicit", d=2, e=2)):

        @jax.jit
        def step(x, running):
            split, whole = nk.moments(x, (0, 2)), nk.moments(jax.reshard(x, P()), (0, 2))
            return split, nk.update_running(*running, split.merge(whole), momentum=1)

        m, (mean, _) = step(jax.device_put(x, P("d", "e")), (jnp.zeros(6), jnp.ones(6)))
    assert (m.mean.sharding.spec, mean.sharding.spec) == (P("e"), P(None))
    assert_allclose(mean, x.mean((0, 2)), rtol=1e-5)


@pytest.mark.exhaustive
def test_the_older_partitioner():
    jax.config.update("jax_use_shardy_partitioner", False)
    try:
        run_sharded(draw(call("batch", 8, 6, 63)), "Auto", P("d", "e"))
    finally:
        jax.config.update("jax_use_shardy_partitioner", True)


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", KINDS)
def test_a_shard_map_over_some_axes(kind):
    case = draw(call("batch", 8, 6, 63), mean=100)
    function, arrays = parts(case)
    specs = {"x": P("d"), "weight": P(), "bias": P()}
    named = partial(function, axis_name="d")
    mapped = jax.shard_map(named, in_specs=(specs,), out_specs=P("d"), axis_names={"d"})
    with jax.set_mesh(mesh(kind, d=2, e=2)):
        arrays["x"], dy = jax.device_put((case.x, case.dy), P(("d", "e")))
        assert_right(case, with_gradients(mapped)(arrays, dy))


@pytest.mark.exhaustive
def test_the_disk_cache_serves_no_other_norms_program(tmp_path):
    script = """
        jax.config.update("jax_num_cpu_devices", 2)
        jax.config.update("jax_compilation_cache_dir", sys.argv[1])
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        jax.config.update("jax_remove_custom_partitioning_ptr_from_cache_key", True)
        grid = jax.sharding.Mesh(jax.devices(), "d")
        x = jax.device_put(np.float32([[1, 3]] * 4), jax.NamedSharding(grid, jax.P("d")))
        for eps in 0, 3:
            print(np.asarray(jax.jit(lambda x: nk.layer_norm(x, eps=eps))(x))[0, 1])
    """
    ran = run(script, tmp_path)
    assert ran.stdout.split() == ["1.0", "0.5"], ran.stderr
