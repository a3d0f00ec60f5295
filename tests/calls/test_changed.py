"""Inputs that change before backward, and numeric masks, give no silently wrong result."""

import pickle

import numpy as np
import pytest

import normkit as nk
from normkit._arrays.host import HOST
from normkit._cpu.runtime import marks
from tests.contract.backends import Ptx

rng = np.random.default_rng(0)
CHANGES = {
    "halved": lambda a: np.multiply(a, 0.5, out=a),
    "negated": lambda a: np.negative(a, out=a),
    "refilled": lambda a: np.copyto(a, rng.standard_normal(a.shape)),
    "shuffled": lambda a: np.copyto(a, np.roll(a, 1, 0)),
}


def normal(*shape):
    return rng.standard_normal(shape, np.float32)


def test_a_pre_norm_block_in_place_is_refused():
    layer, h = nk.LayerNorm(40), normal(6, 40)
    h += layer(h)
    with pytest.raises(RuntimeError, match="x has been modified"):
        layer.backward(h)


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("name", ["x", "weight"])
@pytest.mark.parametrize("strided", [False, True])
def test_a_changed_input_is_named(change, name, strided):
    inputs = {"x": normal(6, 80)[:, ::2] if strided else normal(6, 40), "weight": normal(40)}
    y, saved = nk.layer_norm_forward(**inputs)
    nk.backward(y, saved)
    CHANGES[change](inputs[name])
    for read in (lambda: nk.backward(y, saved), lambda: saved.moments):
        with pytest.raises(RuntimeError, match=f"{name} has been modified"):
            read()


def test_a_changed_total_or_mask_is_named_and_a_changed_branch_does_no_harm():
    x, mask = normal(6, 40), np.ones(6, bool)
    (y, total), saved = nk.add_layer_norm_forward(x, normal(6, 40), mask=mask)
    expected = nk.backward(y, saved).x
    x[...] = 0
    assert np.array_equal(nk.backward(y, saved).x, expected)
    mask[5] = False
    with pytest.raises(RuntimeError, match="mask has been modified"):
        nk.backward(y, saved)
    total += y
    with pytest.raises(RuntimeError, match="total has been modified"):
        nk.backward(y, saved)


@pytest.mark.parametrize("plainly", [False, True])
def test_nothing_beyond_a_broadcast_mask_is_read(plainly):
    x, memory = normal(64, 40), np.ones(64 * 40, bool)
    mask = np.broadcast_to(memory[:64, None], x.shape)
    y, saved = nk.layer_norm_forward(x, mask=mask)
    if plainly:
        saved.marks = marks._take_plainly(HOST, (0, 0), marks._LEAST_MASKED, x, mask)
    memory[64:] = False
    expected = nk.backward(y, nk.layer_norm_forward(x, mask=mask[:, 0])[1]).x
    assert np.array_equal(nk.backward(y, saved).x, expected)
    memory[:32] = False
    with pytest.raises(RuntimeError, match="mask has been modified"):
        nk.backward(y, saved)


def test_a_pre_norm_block_in_place_is_refused_amid_padding():
    for example in range(32):
        h, mask = normal(32, 6, 40), np.zeros((32, 6), bool)
        mask[example] = True
        y, saved = nk.layer_norm_forward(h, mask=mask)
        h += y
        with pytest.raises(RuntimeError, match="x has been modified"):
            nk.backward(y, saved)


def test_any_run_of_4096_elements_is_noticed():
    x = normal(512, 1024)
    y, saved = nk.layer_norm_forward(x)
    for row in range(0, 508, 7):
        x[row : row + 4] *= -1
        with pytest.raises(RuntimeError, match="x has been modified"):
            nk.backward(y, saved)
        x[row : row + 4] *= -1


@pytest.mark.parametrize("rows", [6, 14])
def test_a_float64_sign_is_noticed(rows):
    for _ in range(50):
        y, saved = nk.layer_norm_forward(x := rng.standard_normal((rows, 40)))
        x *= -1
        with pytest.raises(RuntimeError, match="x has been modified"):
            nk.backward(y, saved)


@pytest.mark.parametrize(
    ("name", "shape"),
    [("x", (13, 39)), ("weight", (2, 501)), ("weight", (32, 2048)), ("mask", (999, 39))],
)
def test_any_element_of_a_small_array_is_noticed(name, shape):
    inputs = {"x": normal(*shape), "weight": normal(shape[1])}
    if name == "mask":
        inputs["mask"] = np.ones(shape[0], bool)
    y, saved = nk.layer_norm_forward(**inputs)
    bits = inputs[name].reshape(-1).view(f"u{inputs[name].itemsize}")
    for place in range(bits.size):
        bits[place] ^= 1
        with pytest.raises(RuntimeError, match=f"{name} has been modified"):
            nk.backward(y, saved)
        bits[place] ^= 1


def test_unchanged_oddities_raise_nothing():
    x = normal(5, 40)
    x[0], x[1], x[2, 3] = 7, x[1] + 1e30, np.nan
    _, saved = nk.layer_norm_forward(x)
    for dtype in (np.float32, np.float64):  # a wider dy has x widened
        dx = nk.backward(normal(5, 40).astype(dtype), saved).x
        assert np.isnan(dx).any(1).tolist() == [False, False, True, False, False]


@pytest.mark.parametrize("name", ["x", "weight"])
def test_a_gpu_gives_nan_after_a_change(name, request):
    from normkit._arrays.gpu import staging

    x, weight, dy = normal(6, 40), normal(40), normal(6, 40)
    expected = nk.backward(dy, nk.layer_norm_forward(x, weight)[1]).x
    with Ptx().running(request.node):
        _, saved = nk.layer_norm_forward(x, weight, backend="cuda")
        np.testing.assert_allclose(nk.backward(dy, saved).x, expected, atol=1e-5)
        halved = {"x": x, "weight": weight}[name] / 2
        staging().copy(getattr(saved._saved.arrays, name), staging().upload(halved))
        gradients = nk.backward(dy, saved)
    assert np.isnan(gradients.x).all()
    assert np.isnan(gradients.weight).all()


@pytest.mark.parametrize("bad", [False, True])
def test_a_gpu_gives_nan_for_a_mask_of_other_values(bad, request):
    from normkit._arrays.gpu import staging
    from normkit._calls.operation import run

    x, mask = normal(4, 40), np.array([1, 1, 2, 2] if bad else [1, 1, 0, 0])
    with Ptx().running(request.node):
        gpu = staging()
        inputs = gpu.upload(x), None, None, gpu.upload(mask)
        y, saved = run(gpu, ("layer_norm", -1, 1e-5), inputs, None, None, True)
        y, dx = gpu.download(y), gpu.download(saved.backward(inputs[0], None).x)
    expected = np.full_like(x, np.nan) if bad else nk.layer_norm(x, mask=mask)
    np.testing.assert_allclose(y, expected, atol=1e-5)
    assert np.isnan(dx[:2]).all() == bad


def test_jax_gives_nan_for_a_traced_mask_of_other_values():
    jax = pytest.importorskip("jax")
    x, norm = normal(4, 40), jax.jit(lambda x, mask: nk.layer_norm(x, mask=mask))
    assert np.isnan(norm(x, np.array([1, 1, 2, 2]))).all()
    mask = np.array([1, 1, 0, 0])
    assert np.array_equal(norm(x, mask), nk.layer_norm(x, mask=mask))


@pytest.mark.parametrize("name", ["bias", "skip"])
def test_the_bias_and_the_skip_count_only_with_an_activation(name):
    x, skip, dy = np.random.default_rng(0).normal(size=(3, 5, 83)).astype(np.float32)
    arrays = {"bias": x[0].copy(), "skip": skip}
    plain, activated = (nk.layer_norm_forward(x, **arrays, activation=a)[1] for a in (None, "relu"))
    arrays[name] *= 2
    np.testing.assert_array_equal(nk.backward(dy, plain).skip, dy)
    with pytest.raises(RuntimeError, match=f"^{name} has been modified"):
        nk.backward(dy, activated)


def test_what_lies_in_the_gaps_of_x_may_change():
    packed = np.random.default_rng(0).normal(size=(7, 2, 83)).astype(np.float32)
    y, saved = nk.layer_norm_forward(packed[:, 0])
    assert saved.operation.plan.problem.gaps
    expected = nk.backward(y, saved).x
    packed[:, 1] = 0
    for each in (saved, pickle.loads(pickle.dumps(saved))):
        np.testing.assert_array_equal(nk.backward(y, each).x, expected)
    packed[4:, 0] *= 2
    with pytest.raises(RuntimeError, match=r"^x has been modified"):
        nk.backward(y, saved)
