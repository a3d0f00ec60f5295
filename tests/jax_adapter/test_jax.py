"""The norms on JAX arrays, under each transformation."""

import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial, reduce
from textwrap import dedent

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import normkit as nk
from tests.contract.backends import Cpu
from tests.contract.cases import CALLS, add_mask, assert_same_bits, call, draw, every, every_dtype
from tests.reference import assert_within_bounds, moments_reference

jax = pytest.importorskip("jax")
jnp = jax.numpy

FUSED = [
    call("add_layer", 3, 5, 83),
    call("add_rms", 3, 21, 5, axis=1, dropout=0.3, seed=2**63 + 5),
]
SMALL = [
    call("layer", 3, 5),
    call("rms", 2, 4, 3, axis=1),
    call("batch", 4, 3),
    call("batch", 4, 3, given=True),
    call("group", 2, 4, 3, groups=2),
    call("add_layer", 3, 5, dropout=0.3, seed=1),
]


def function_of(case):
    """The case's function of a dict of float arrays, and that dict."""
    arrays = {k: v for k, v in case.inputs().items() if np.ndim(v) and k not in ("mask", "axis")}
    options = {k: v for k, v in case.inputs().items() if k not in arrays}
    return lambda a: getattr(nk, case.norm)(**a, **options), jax.tree.map(jnp.asarray, arrays)


def through_vjp(case, wrap=lambda function: function):
    function, arrays = function_of(case)
    fused = case.residual is not None

    @jax.jit
    def run(arrays, cotangents):
        result, pull = jax.vjp(wrap(function), arrays)
        return result, pull(cotangents)[0]

    result, gradients = run(arrays, (case.dy, case.dtotal) if fused else case.dy)
    results = dict(zip(("y", "total"), result if fused else (result,), strict=False))
    results |= {f"d{key}": g for key, g in gradients.items() if key not in ("mean", "var")}
    return jax.tree.map(np.asarray, results)


def check(case, **options):
    """Inside the bounds, and with the bits that NumPy arrays get."""
    results, on_numpy = through_vjp(case, **options), case.run(Cpu())
    assert_within_bounds(case.expected(results.get("total")), **results)
    for name, result in results.items():
        assert_same_bits(result, on_numpy[name])


@pytest.mark.parametrize("mask", [None, "lengths"])
@every(CALLS + FUSED)
def test_bounds(call, mask):
    case = draw(call, mean=1e4)
    check(add_mask(case, mask) if mask else case)


@every(
    [
        call("layer", 700, 768),
        call("layer", 2, 300_001),
        call("batch", 16, 24, 1021),
        call("batch", 9001, 48),
        call("add_layer", 1400, 768, dropout=0.1, seed=3),
    ]
)
def test_bounds_on_threads(call):
    check(draw(call))


@every_dtype
def test_dtypes(dtype):
    with jax.enable_x64(dtype == np.float64):
        check(draw(call("layer", 3, 83), dtype))


@pytest.mark.parametrize(
    ("x", "dy", "weight"),
    [(1e-41, 1e-10, 1), (5e37, 1e10, 1), (1e6, 5e37, 1), (1e-9, 1e-38, 1e-3)],
    ids=["subnormal x", "huge x", "huge dy", "subnormal dy"],
)
def test_extremes(x, dy, weight):
    case = draw(call("layer", 2000, 83), sd=1, eps=0)
    case.x, case.dy = case.x * np.float32(x), case.dy * np.float32(dy)
    case.weight *= np.float32(weight / 4)
    check(case)


def test_a_wider_residual():
    case = draw(FUSED[0])
    case.x, case.dy = case.x.astype(jnp.bfloat16), case.dy.astype(jnp.bfloat16)
    check(case)


@every([call("layer", 0, 5), call("batch", 0, 5), call("add_layer", 0, 5)])
def test_empty(call):
    results = through_vjp(draw(call))
    assert results["y"].shape == (0, 5)
    assert_array_equal(results["dweight"], np.zeros(5))


@every([CALLS[0], FUSED[1]])
def test_checkpoint(call):
    check(draw(call), wrap=jax.checkpoint)


def test_grad_is_two_kernels_on_the_callers_buffers():
    x, w = jnp.ones((512, 256)), jnp.ones(256)

    def step(x, w, dy):
        y, pull = jax.vjp(jax.vmap(nk.layer_norm, (0, None)), x, w)
        return y, pull(dy)

    compiled = jax.jit(step).lower(x, w, x).compile()
    assert compiled.as_text().count('custom_call_target="normkit"') == 2
    assert not any(op in compiled.as_text() for op in (" copy(", " while(", " fusion("))
    assert compiled.memory_analysis().temp_size_in_bytes < x.nbytes / 4


def test_calls_from_many_threads():
    x = draw(call("layer", 700, 768)).x
    function, expected = jax.jit(lambda x: nk.layer_norm(x) + nk.rms_norm(x)), nk.layer_norm(x)
    expected, x = expected + nk.rms_norm(x), jnp.asarray(x, device=jax.devices("cpu")[0])
    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(lambda _: np.array_equal(function(x), expected), range(120)))


@every([*SMALL, call("instance", 2, 3, 4), call("add_rms", 3, 5)])
def test_vmap_over_each_argument(call):
    cases = [draw(call, rng=rng) for rng in range(3)]
    for rng, case in enumerate(cases):
        case.options["mask"] = add_mask(draw(call), "positions", rng).options["mask"]
    each = [{k: v for k, v in case.inputs().items() if np.ndim(v)} for case in cases]
    options = {k: v for k, v in cases[0].inputs().items() if k not in each[0]}

    def function(mapped):
        return getattr(nk, call.norm)(**jax.tree.map(jnp.asarray, each[0] | mapped), **options)

    for names in (*([name] for name in each[0]), each[0]):
        stacked = {name: np.stack([e[name] for e in each], -1) for name in names}
        expected = [
            getattr(nk, call.norm)(**each[0] | {n: e[n] for n in names}, **options) for e in each
        ]
        results = jax.jit(jax.vmap(function, -1, -len(call.shape) - 1))(stacked)
        assert_allclose(results, np.stack(expected, -len(call.shape) - 1), atol=1e-5)


@pytest.mark.parametrize(
    "function",
    [
        jax.grad(lambda w, x: (nk.layer_norm(x, w) ** 3).sum()),
        lambda w, x: nk.batch_norm(x, w, mean=w, var=w),
        lambda w, x: nk.batch_norm(x, w, axis_name="d"),
    ],
    ids=["grad", "given", "named"],
)
def test_vmap_is_one_larger_call(function):
    mapped = jax.jit(jax.vmap(function, (None, 0), axis_name="d"))
    assert "while" not in mapped.lower(jnp.ones(83), jnp.ones((4, 3, 83))).as_text()


@pytest.mark.exhaustive
@every(
    [
        call("layer", 3, 21, 5, 7, axis=1),
        call("layer", 3, 21, 5, 7, axis=1, leading=2),
        call("layer", 5, 4, 3, 7, axis=(3, 1)),
        call("group", 3, 5, 7, 12, groups=4, channel_axis=-1, leading=1),
        call("batch", 5, 6, 7, given=True, leading=1),
        call("add_layer", 3, 5, 83, dropout=0.3, seed=1),
    ]
)
def test_backward_may_be_mapped_otherwise_than_forward(call):
    case = draw(call._replace(options={}), **call.options)
    forward = getattr(nk, f"{call.norm}_forward")
    _, saved = forward(**case.inputs() | {"x": jnp.asarray(case.x)})
    dys = jnp.broadcast_to(case.dy, (2, 3, *case.dy.shape))
    results = jax.vmap(jax.vmap(lambda dy: nk.backward(dy, saved)))(dys)
    expected = nk.backward(case.dy, forward(**case.inputs())[1])
    jax.tree.map(lambda got, wanted: assert_allclose(got[1, 2], wanted, 0, 2e-5), results, expected)


def test_vmap_of_moments():
    x = draw(call("layer", 4, 3, 83)).x
    m, expected = jax.vmap(partial(nk.moments, axis=0), 1)(x), nk.moments(x, 0)
    assert_allclose([m.count, m.mean, m.var], [expected.count, expected.mean, expected.var], 1e-5)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["plain", "jit"])
def test_gradients_for_each_example(wrap):
    case = draw(call("layer", 4, 3, 83))
    gradient = wrap(jax.grad(lambda w, x, dy: jnp.vdot(nk.layer_norm(x, w), dy)))
    results = jax.vmap(gradient, (None, 0, 0))(case.weight, case.x, case.dy)
    for result, x, dy in zip(results, case.x, case.dy, strict=True):
        assert_array_equal(result, nk.backward(dy, nk.layer_norm_forward(x, case.weight)[1]).weight)


@pytest.mark.parametrize(
    ("call", "modes"),
    [*zip(SMALL, ["rrr", "ff", "rf", "rr", "fr", "rr"], strict=True), (SMALL[-1], "ff")],
    ids=str,
)
def test_derivatives_of_any_mode_and_order(call, modes):
    """Each forward or reverse derivative along a line is the slope of the order below it."""
    with jax.enable_x64():
        case = draw(call, np.float64)
        function, arrays = function_of(add_mask(case, "lengths") if case.x.shape[0] == 3 else case)
        rng = np.random.default_rng(0)
        line = {name: rng.normal(0, 0.5, array.shape) for name, array in arrays.items()}

        def loss(t):
            results = function({name: array + t * line[name] for name, array in arrays.items()})
            return sum(jnp.sin(result).sum() for result in jax.tree.leaves(results))

        below = jax.jit(loss)
        for mode in modes:
            slope = (below(1e-5) - below(-1e-5)) / 2e-5
            below = jax.jit({"f": jax.jacfwd, "r": jax.grad}[mode](below))
            assert_allclose(below(0.0), slope, rtol=1e-6)


@pytest.mark.parametrize("norm", [nk.layer_norm, nk.rms_norm])
def test_forward_mode_near_the_largest_float(norm):
    """XLA divides by multiplying with the reciprocal, which for such an x would be flushed to 0."""
    x, t = jnp.array([[3.0, -2.5, 1, 0.5], [1, -2, 4, 0.25]])
    _, expected = jax.jvp(partial(norm, eps=0), (x,), (t,))
    _, tangent = jax.jit(lambda x, t: jax.jvp(norm, (x,), (t,)))(x * 2.0**126, t * 2.0**120)
    assert_allclose(tangent * 2**6, expected, rtol=0, atol=2e-6)


@pytest.mark.parametrize("scale", [0, 1e-37, 1e38])
def test_the_mean_has_its_derivative_at_any_spread(scale):
    x = jnp.array([3.0, -2.5, 1, 0.5]) * scale
    _, tangent = jax.jvp(lambda x: nk.moments(x, 0).mean, (x,), (jnp.array([10.0, 20, 30, 60]),))
    assert tangent == 30


def test_jacobians_agree_on_hard_rows():
    x = jnp.array([[5000, 5000.5, 5001, 5002], [1e20, -2e20, 3e20, 5e19], [7, 7, 7, 7]])
    for row in x:
        reverse = jax.jit(jax.jacrev(nk.layer_norm))(row)
        assert_allclose(jax.jit(jax.jacfwd(nk.layer_norm))(row), reverse, atol=2e-6 * reverse.max())


def test_the_pullback_transposes_to_the_tangent():
    case = draw(call("layer", 3, 5))
    x, dy = jnp.asarray(case.x), jnp.asarray(case.dy)
    (pushed,) = jax.linear_transpose(jax.vjp(nk.layer_norm, x)[1], x)((dy,))
    assert_allclose(pushed, jax.jvp(nk.layer_norm, (x,), (dy,))[1], atol=1e-6)


@pytest.mark.parametrize(
    "measure", [partial(nk.moments, axis=0), lambda x: nk.batch_norm_forward(x)[1].moments]
)
def test_gradients_flow_through_moments(measure):
    case = draw(call("batch", 45, 7))

    def loss(x):
        m = measure(x[:20]).merge(measure(x[20:]))
        return jnp.vdot(nk.batch_norm(x, case.weight, mean=m.mean, var=m.var), case.dy)

    assert_allclose(jax.jit(jax.grad(loss))(case.x), case.expected()["dx"].value, atol=1e-5)


@pytest.mark.parametrize("x64", [False, True])
def test_moments_merge_in_a_scan(x64):
    x = draw(call("batch", 3000, 3), mean=1e6).x

    @jax.jit
    def stream(chunks):
        step = lambda m, chunk: (m.merge(nk.moments(chunk, 0)), None)  # noqa: E731
        m, _ = jax.lax.scan(step, nk.moments(chunks[0, :0], 0), chunks)
        return m, nk.update_running(np.zeros(3), np.ones(3), m, momentum=None, batches=jnp.array(0))

    with jax.enable_x64(x64):
        m, (mean, var) = jax.tree.map(np.asarray, stream(x.reshape(1000, 3, 3)))
    assert m.mean.dtype == mean.dtype == (np.float64 if x64 else np.float32)
    assert_array_equal(m.count, 3000)
    whole = m.mean.astype(float) + m.mean_rest
    assert_within_bounds(moments_reference(x, 0), np.float32, mean=whole, var=m.var)
    assert_allclose(var, x.astype(float).var(0, ddof=1), rtol=1e-6)


def test_a_count_does_not_wrap():
    m = reduce(lambda m, _: m.merge(m), range(33), nk.moments(jnp.array([0.0, 2]), 0))
    assert (m.count, m.mean, m.var) == (2.0**34, 1, 1)


@every([call("batch", 5, 6, 7), call("group", 3, 12, 7, groups=4), CALLS[0], FUSED[1]])
def test_saved_crosses_jit(call):
    case = add_mask(draw(call), "lengths")
    forward = partial(getattr(nk, f"{call.norm}_forward"), **case.options)
    arrays = {k: v for k, v in case.inputs().items() if k not in case.options}
    (_, saved), (_, on_numpy) = jax.jit(forward)(**arrays), forward(**arrays)
    gradients = jax.jit(nk.backward)(case.dy, saved, case.dtotal)
    jax.tree.map(assert_array_equal, gradients, nk.backward(case.dy, on_numpy, case.dtotal))
    assert_allclose(saved.moments.var, on_numpy.moments.var, rtol=1e-6)


def dropped(seed):
    return nk.add_layer_norm(jnp.ones((4, 83)), np.zeros((4, 83)), dropout=0.5, seed=seed)[1] == 0


@pytest.mark.parametrize("make", [np.int32, jax.random.key, jax.random.PRNGKey])
def test_a_traced_seed_decides_the_mask(make):
    seeds = jnp.stack([make(1), make(2)])
    first, second = map(jax.jit(dropped), seeds)
    assert 0.35 < np.mean(first != second) < 0.65
    assert_array_equal(jax.vmap(dropped)(seeds), [first, second])
    assert_array_equal(dropped(seeds[0]), first)


def test_all_64_bits_of_a_traced_seed_count():
    with jax.enable_x64():
        assert_array_equal(jax.jit(dropped)(np.uint64(2**63 + 5)), dropped(2**63 + 5))


def test_no_seed_is_fresh_or_refused():
    assert (dropped(None) != dropped(None)).any()
    with pytest.raises(ValueError, match="seed=None inside a JAX transformation"):
        jax.jit(lambda: dropped(None))()


@pytest.mark.parametrize(
    "setting",
    [jax.disable_jit, partial(jax.debug_nans, True), partial(jax.numpy_dtype_promotion, "strict")],
    ids=["disable_jit", "debug_nans", "strict"],
)
def test_debugging_settings(setting):
    case = draw(call("batch", 5, 6), mask=np.arange(5) > 0)
    function, arrays = function_of(case)
    with setting():
        y, pull = jax.vjp(function, arrays)
        assert_within_bounds(case.expected(), y=y, dx=pull(jnp.asarray(case.dy))[0]["x"])


def test_symbolic_shapes_are_refused():
    with pytest.raises(TypeError, match="symbolic shape"):
        jax.eval_shape(nk.layer_norm, jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 8"), "f4"))


def test_plain_input():
    x, weight = jnp.array([[1, 2, 9]]), np.array([1, 2, 3], ">f8")
    y = nk.layer_norm(x, weight, [0, jnp.array(1.0), 0], axis=[1], mask=[[1, 1, 0]], eps=0)
    assert isinstance(y, jax.Array)
    assert_array_equal(y, np.float32([[-1, 3, 0]]), strict=True)
    assert_array_equal(jax.jit(partial(nk.layer_norm, eps=0))(x, mask=x % 9 // x), [[-1, 1, 0]])


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda x: nk.layer_norm(x, out=x), TypeError, "cannot be written"),
        (lambda x: nk.layer_norm(x, backend="cuda"), ValueError, "own device decides"),
        (lambda x: nk.layer_norm(x, x.T), ValueError, r"weight has shape \(3, 2\)"),
        (lambda x: nk.layer_norm(x * 1j), TypeError, "x has dtype complex64"),
        (lambda x: nk.layer_norm(x, axis=1.0), TypeError, "axis must be an integer"),
        (lambda x: nk.layer_norm(x, mask=[2, 0]), ValueError, "mask holds 2"),
        (lambda x: nk.layer_norm(x, eps=x[0, 0]), TypeError, "is traced"),
        (
            lambda x: nk.layer_norm(np.ones(3), x[0]),
            TypeError,
            "weight is a JAX array, but x is a N",
        ),
        (lambda x: nk.add_rms_norm(x, x, seed=x[0, 0]), TypeError, "seed must be an integer or"),
        (lambda x: nk.backward(x.T, nk.rms_norm_forward(x)[1]), ValueError, "dy has shape"),
    ],
)
def test_refusals(function, error, message):
    with pytest.raises(error, match=message):
        jax.jit(function)(jnp.ones((2, 3)))


def run(script, *arguments):
    setup = "import sys, jax, numpy as np, normkit as nk; jax.config.update('jax_platforms', 'cpu')"
    command = [sys.executable, "-c", setup + dedent(script), *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=300)


def test_what_needs_values_says_so_under_jit():
    x, layer = jnp.array([[0.0, 1], [2, 5]]), nk.BatchNorm(2, momentum=1)
    for fold in (
        lambda w: nk.fold_affine(w, None, norm_weight=x[0]),
        lambda _: nk.fold_batch_norm(x, None, mean=[0, 0], var=[1, 1]),
    ):
        assert fold(x)[0].shape == x.shape
        with pytest.raises(TypeError, match=r"weight is traced.*outside jax\.jit"):
            jax.jit(fold)(x)
    with pytest.raises(TypeError, match="running statistics inside a JAX transformation"):
        jax.jit(layer)(x)
    assert layer.num_batches_tracked == 0
    layer(x)
    assert_array_equal(layer.running_mean, [1, 3])
    assert_allclose(jax.jit(layer.eval())(x), 0.5**0.5 * np.array([[-1, -1], [1, 1]]), rtol=1e-5)


def test_a_stored_program_holds_no_address(tmp_path):
    from jax.experimental.serialize_executable import serialize

    compiled = jax.jit(nk.layer_norm).lower(jnp.zeros(2)).compile()
    (tmp_path / "program").write_bytes(pickle.dumps(serialize(compiled)))
    script = """
        import pickle
        from jax.experimental.serialize_executable import deserialize_and_load

        nk.layer_norm(jax.numpy.zeros(3))
        program = deserialize_and_load(*pickle.load(open(sys.argv[1], "rb")))
        x = jax.numpy.array([0.0, 2.0])
        try:
            program(x).block_until_ready()
        except jax.errors.JaxRuntimeError as error:
            print(error)
        jax.jit(nk.layer_norm).lower(x)
        print(program(x).round())
        nk.layer_norm(jax.numpy.ones((4000, 4000)))  # still running at exit
    """
    ran = run(script, tmp_path / "program")
    assert ran.returncode == 0, ran.stderr
    assert "lower it again" in ran.stdout and ran.stdout.endswith("[-1.  1.]\n")


def test_a_program_may_end_while_xla_repeats_a_backward_pass():
    """A NaN sets off the rescue, on a thread of XLA's that must not wait for the interpreter."""
    ran = run("""
        gradient = jax.grad(lambda x: (nk.layer_norm(x) ** 3).sum())
        steps = jax.jit(lambda x: jax.lax.fori_loop(0, 300, lambda _, x: x - gradient(x), x))
        x = np.ones((700, 768), np.float32)
        x[0, 0] = np.nan
        steps(x)
    """)
    assert ran.returncode == 0, ran.stderr
