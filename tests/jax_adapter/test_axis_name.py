"""`axis_name` gives the results of one whole batch, inside the same bounds."""

from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import normkit as nk
from tests.contract.cases import call, draw
from tests.reference import assert_within_bounds, moments_reference

jax = pytest.importorskip("jax")
jnp, P = jax.numpy, jax.P

from tests.jax_adapter.ways import assert_right, mesh, parts, with_gradients  # noqa: E402

BATCH = call("batch", 8, 6, 7)
MASK = np.arange(7) < np.array([0, 0, 7, 1, 3, 7, 2, 5])[:, None]  # one device has no valid value
exhaustive = partial(pytest.param, marks=pytest.mark.exhaustive)


def is_split(array):
    return np.ndim(array) > 1


def cut(arrays, *lead):
    return {n: a.reshape(*lead, -1, *a.shape[1:]) if is_split(a) else a for n, a in arrays.items()}


def axes_of(arrays):
    return ({name: 0 if is_split(a) else None for name, a in arrays.items()},)


def by_vmap(function, arrays):
    y = jax.vmap(partial(function, axis_name="d"), axes_of(arrays), axis_name="d")(cut(arrays, 4))
    return y.reshape(arrays["x"].shape)


def by_shard_map(function, arrays, inner=lambda f, a: f(a, axis_name=("d", "e")), **options):
    specs = {name: P(("d", "e")) if is_split(a) else P() for name, a in arrays.items()}
    options |= {"mesh": mesh(d=2, e=2), "in_specs": (specs,), "out_specs": specs["x"]}
    return jax.shard_map(partial(inner, function), **options)(arrays)


def by_both(function, arrays):
    def inner(function, arrays):
        named = partial(function, axis_name=["v", "d", "e"])
        y = jax.vmap(named, axes_of(arrays), axis_name="v")(cut(arrays, 2))
        return y.reshape(arrays["x"].shape)

    return by_shard_map(function, arrays, inner)


WAYS = {
    "vmap": by_vmap,
    "shard_map": by_shard_map,
    "unchecked": partial(by_shard_map, check_vma=False),
    "both": by_both,
}


def check(case, way):
    function, arrays = parts(case)
    assert_right(case, with_gradients(partial(WAYS[way], function))(arrays, case.dy))


@pytest.mark.parametrize(
    "way", [exhaustive("vmap"), "shard_map", exhaustive("both"), exhaustive("unchecked")]
)
def test_bounds_with_a_mask(way):
    case = draw(BATCH, mean=1e4, mask=MASK)
    case.x[~case.valid] = np.nan
    check(case, way)


@pytest.mark.exhaustive
@pytest.mark.parametrize("way", ["vmap", "shard_map"])
@pytest.mark.parametrize(
    "options",
    [
        {"sd": 1e30},
        {"sd": 1e-30, "mean": 0, "eps": 0},
        {"dtype": np.float64, "sd": 1e300},
        {"dtype": np.float64, "sd": 1e-300, "mean": 0, "eps": 0},
        {"dtype": np.float64, "mean": 1e12},
        {"dtype": jnp.bfloat16},
        {"skip": True, "activation": "relu"},
        {"leading": 1, "activation": "silu", "mask": MASK},
        {"leading": 1, "dtype": np.float16},
        {"channel_axis": -1},
        {"given": True},
    ],
    ids=str,
)
def test_bounds(way, options):
    with jax.enable_x64(options.get("dtype") == np.float64):
        check(draw(BATCH, **options), way)


@pytest.mark.parametrize("mapped", [jax.pmap, exhaustive(jax.vmap)])
def test_a_training_step(mapped):
    """Each device gets its own share of the parameters' gradients, and the whole's statistics."""
    case, running = draw(BATCH, mask=MASK), (np.zeros(6, np.float32), np.ones(6, np.float32))

    def step(a):
        y, saved = nk.batch_norm_forward(a["x"], case.weight, mask=a["mask"], axis_name="d")
        g = nk.backward(a["dy"], saved)
        return y, g.x, jax.lax.psum(g.weight, "d"), nk.update_running(*running, saved.moments)

    arrays, case.bias = cut({"x": case.x, "dy": case.dy, "mask": MASK}, 4), None
    y, dx, dweight, updated = jax.tree.map(np.asarray, mapped(step, axis_name="d")(arrays))
    shape = case.x.shape
    assert_right(case, {"y": y.reshape(shape), "dx": dx.reshape(shape), "dweight": dweight[0]})
    expected = nk.update_running(*running, nk.moments(case.x, (0, 2), mask=MASK))
    assert_allclose(np.stack(updated, 1), [expected] * 4, rtol=1e-6)
    assert (np.stack(updated, 1) == np.stack(updated)[:, 0]).all()


def plain(x, weight, axis_name):
    d = x - jax.lax.pmean(x.mean((0, 2), keepdims=True), axis_name)
    var = jax.lax.pmean((d * d).mean((0, 2), keepdims=True), axis_name)
    return d * jax.lax.rsqrt(var + 1e-5) * weight[:, None]


@pytest.mark.parametrize("mapped", [jax.pmap, jax.vmap])
@pytest.mark.exhaustive
def test_devices_may_differ_in_their_weights(mapped):
    case = draw(BATCH)
    weights = np.float32([case.weight, 0 * case.weight, -3 * case.weight, case.weight**2])
    weights[:, 0] = 0

    def gradients(norm):
        def loss(x, weight, dy):
            return jnp.vdot(norm(x, weight, axis_name="d"), dy)

        x, dy = (each.reshape(4, 2, 6, 7) for each in (case.x, case.dy))
        return mapped(jax.grad(loss, (0, 1)), axis_name="d")(x, weights, dy)

    ours = gradients(nk.batch_norm)
    jax.tree.map(partial(assert_allclose, atol=2e-5), ours, gradients(plain))
    assert_array_equal(ours[0][:, :, 0], 0)


@pytest.mark.exhaustive
@pytest.mark.parametrize("way", ["vmap", "both"])
def test_forward_mode_and_second_derivatives(way):
    case = draw(BATCH)

    def derivatives(norm, way):
        def loss(x):
            arrays = {"x": x, "weight": case.weight}
            return jnp.sin(WAYS[way](lambda a, **named: norm(**a, **named), arrays)).sum()

        return jax.jit(lambda x: jax.jvp(jax.value_and_grad(loss), (x,), (jnp.cos(x),))[1])(case.x)

    ours = derivatives(nk.batch_norm, way)
    theirs = derivatives(plain, "vmap")
    jax.tree.map(partial(assert_allclose, atol=1e-4), ours, theirs)


@pytest.mark.parametrize("mapped", [exhaustive("vmap"), "shard_map"])
def test_moments_are_the_same_everywhere(mapped):
    """Which JAX knows, or it would refuse these `out_axes` and `out_specs`."""
    x, mask = draw(BATCH, mean=1e4).x, MASK[:, None]

    def measure(x):
        own = lambda x, mask: nk.moments(x, (0, 2), mask=mask, axis_name="d")  # noqa: E731
        if mapped == "vmap":
            m = jax.vmap(own, out_axes=None, axis_name="d")(*cut({0: x, 1: mask}, 4).values())
        else:
            m = jax.shard_map(own, mesh=mesh(d=4), in_specs=P("d"), out_specs=P())(x, mask)
        return m.var.sum(), m

    dx, m = jax.tree.map(np.asarray, jax.jit(jax.grad(measure, has_aux=True))(x))
    mean = m.mean.astype(float) + m.mean_rest
    assert_array_equal(m.count, MASK.sum())
    assert_within_bounds(moments_reference(x, (0, 2), mask), np.float32, mean=mean, var=m.var)
    assert_allclose(dx, 2 * (x - mean[:, None]) * mask / MASK.sum(), atol=1e-6)


@pytest.mark.parametrize("shape", [(45, 37), (8, 6, 7)])
@pytest.mark.exhaustive
def test_one_example_at_a_time(shape):
    case = draw(call("batch", *shape))

    def step(x):
        y, saved = nk.batch_norm_forward(x, case.weight, case.bias, channel_axis=0, axis_name="d")
        return y, saved

    y, saved = jax.vmap(step, axis_name="d")(case.x)
    g = jax.vmap(nk.backward, axis_name="d")(case.dy, saved)
    assert_right(case, {"y": y, "dx": g.x, "dweight": g.weight.sum(0), "dbias": g.bias.sum(0)})


@pytest.mark.parametrize("leading", [None, exhaustive(1)])
def test_the_formula_spans_a_vmap_inside_shard_map(leading):
    """As Equinox needs it, for the moments' derivatives and for a GPU."""
    case = draw(BATCH, mask=MASK, leading=leading)
    function, arrays = parts(case)
    with jax.set_mesh(mesh(d=2, e=2)):
        exported = jax.export.export(with_gradients(partial(by_both, function)))(arrays, case.dy)
        assert_right(case, exported.call(arrays, case.dy))


def test_grad_inside_vmap_inside_shard_map_may_keep_the_moments():
    case = draw(BATCH)

    def loss(x, dy):
        options = {"channel_axis": 0, "axis_name": ("v", "d")}
        y, saved = nk.batch_norm_forward(x, case.weight, case.bias, **options)
        return jnp.vdot(y, dy), (y, saved.moments)

    each = jax.vmap(jax.grad(loss, has_aux=True), axis_name="v")
    step = jax.shard_map(each, mesh=mesh(d=4), in_specs=P("d"), out_specs=P("d"))
    dx, (y, _) = jax.jit(step)(case.x, case.dy)
    assert_right(case, {"y": y, "dx": dx})


@pytest.mark.exhaustive
def test_other_mapped_axes_stay_apart():
    x = draw(call("batch", 3, 8, 6, 7)).x
    norm, expected = partial(nk.batch_norm, channel_axis=0, axis_name="d"), map(nk.batch_norm, x)
    outside = jax.vmap(jax.vmap(norm, axis_name="d"))(x)
    assert_allclose(outside, list(expected), atol=1e-6)
    assert_array_equal(jax.vmap(jax.vmap(norm), 1, 1, axis_name="d")(x), outside)


@pytest.mark.exhaustive
def test_an_x_that_is_not_mapped_counts_for_each():
    measure = jax.vmap(lambda _: nk.moments(jnp.ones(2), 0, axis_name="d").count, axis_name="d")
    assert_array_equal(measure(jnp.ones(3)), 6)


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda x: nk.batch_norm(np.ones((2, 3)), axis_name="d"), TypeError, "x is a ndarray"),
        (lambda x: nk.batch_norm_forward([[1], [2]], axis_name="d"), TypeError, "a JAX array"),
        (lambda x: nk.moments(np.ones(3), 0, axis_name="d"), TypeError, "got axis_name='d'"),
        (lambda x: nk.moments(x, 0, axis_name="e"), NameError, "axis_name has 'e', but no vmap"),
        (lambda x: nk.moments(x, 0, axis_name=("d", "d")), TypeError, "different ones"),
        (lambda x: nk.batch_norm(x, axis_name="d"), ValueError, "one value per channel"),
        (lambda x: nk.batch_norm(x[0], axis_name="d"), ValueError, "channel_axis"),
    ],
)
def test_refusals(function, error, message):
    with pytest.raises(error, match=message):
        jax.vmap(function, axis_name="d")(jnp.ones((1, 1, 3)))
