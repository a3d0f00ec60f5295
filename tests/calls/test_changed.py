"""Inputs that change before backward, and numeric masks, give no silently wrong result."""

import pickle

import numpy as np
import pytest

import normkit as nk
from normkit._arrays.host import HOST
from normkit._calls.steps import LEAST_TALLIED
from normkit._cpu.runtime import marks
from tests.contract.backends import Cpu, Ptx
from tests.contract.cases import DTYPES, add_mask, call, draw, with_gaps, with_parameters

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
        kinds = [marks._kind(0, each.dtype) for each in (x, mask)]
        saved.marks = marks._take_plainly(HOST, kinds, None, x, mask)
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


def large(*arguments, dtype="float32", layout="C", activation=None, **options):
    own = {"activation": activation, "skip": True} if activation else {}
    return draw(call(*arguments, **options), DTYPES[dtype], layout=layout, **own)


USUAL = {
    "rows": lambda: large("layer", 515, 383),
    "planes": lambda: large("batch", 9, 6, 4099),
    "columns": lambda: large("batch", 4099, 37),
    "padded totals": lambda: add_mask(large("add_layer", 203, 383), "positions"),
}
RARE = {
    "streamed rows": lambda: large("add_rms", 4100, 1029),
    "long rows": lambda: large("rms", 3, 70_001, dtype="float64"),
    "narrow rows": lambda: large("layer", 20_011, 5, dtype="float16"),
    "a middle axis": lambda: large("layer", 3, 37, 1021, axis=1, dtype="bfloat16"),
    "gaps": lambda: large("rms", 515, 383, layout=with_gaps),
    "a skip": lambda: large("group", 5, 8, 1021, groups=4, activation="relu"),
    "given statistics": lambda: large("batch", 4099, 37, given=True),
    "sets": lambda: with_parameters(large("layer", 5, 103, 383), 1, 1),
    "weights of x's shape": lambda: with_parameters(large("layer", 5, 103, 383), 2, 2),
    "a mask of x's shape": lambda: add_mask(large("batch", 9, 6, 4099), "elements"),
}


@pytest.mark.parametrize(
    "kind", [*USUAL, *(pytest.param(each, marks=pytest.mark.thorough) for each in RARE)]
)
def test_any_element_of_a_large_array_is_noticed(kind):
    case, places = (USUAL | RARE)[kind](), np.random.default_rng(1)
    assert case.x.nbytes >= LEAST_TALLIED
    case.check(Cpu())
    result, saved = getattr(nk, f"{case.norm}_forward")(**case.inputs())
    arrays = {"x": case.x} if case.residual is None else {"total": result[1]}
    arrays |= {"weight": case.weight, "mask": case.options.get("mask"), "skip": case.skip}
    for name, array in ((n, a) for n, a in arrays.items() if a is not None):
        bits = array.view(f"u{array.itemsize}")
        for place in (0, bits.size - 1, *places.integers(bits.size, size=8)):
            bits.flat[place] ^= 1
            with pytest.raises(RuntimeError, match=f"^{name} has been modified"):
                nk.backward(case.dy, saved)
            bits.flat[place] ^= 1
    nk.backward(case.dy, saved)


def swap(x, first, second):
    x[first], x[second] = x[second].copy(), x[first].copy()


@pytest.mark.parametrize(
    "change",
    [
        lambda x, i, j: swap(x, i, i + 256),
        lambda x, i, j: swap(x, (i, j), (i, j + 1)),
        lambda x, i, j: swap(x, (i, j), (i + 128, j)),
        lambda x, i, j: np.negative(x[i : i + 2, j : j + 2], out=x[i : i + 2, j : j + 2]),
        lambda x, i, j: np.negative(x[i, j : j + 4], out=x[i, j : j + 4]),
    ],
    ids=["rows", "neighbours", "far apart", "signs of a square", "signs in a row"],
)
def test_changes_that_leave_a_plain_sum_as_it_is_are_noticed(change):
    x = np.random.default_rng(2).standard_normal((512, 512), np.float32)
    for place in range(40):
        y, saved = nk.layer_norm_forward(x)
        change(x, 5 * place, 11 * place)
        with pytest.raises(RuntimeError, match=r"^x has been modified"):
            nk.backward(y, saved)


@pytest.mark.parametrize("rows", [200, 4100])
def test_a_changed_sign_of_a_constant_row_is_noticed(rows):
    y, saved = nk.rms_norm_forward(x := np.ones((rows, 8), np.float32))
    for row in x[:200]:
        row *= -1
        with pytest.raises(RuntimeError, match=r"^x has been modified"):
            nk.backward(y, saved)
        row *= -1


def test_close_values_that_swap_from_afar_are_noticed():
    x = np.random.default_rng(3).uniform(1, 1.001, (257, 256)).astype(np.float32)
    for column in range(20):
        y, saved = nk.layer_norm_forward(x)
        swap(x, (0, column), (256, column))
        with pytest.raises(RuntimeError, match=r"^x has been modified"):
            nk.backward(y, saved)


def test_a_reshaped_x_is_named():
    y, saved = nk.layer_norm_forward(x := normal(2, 3, 40))
    x.resize((6, 40), refcheck=False)
    for read in (lambda: nk.backward(y, saved), lambda: saved.moments):
        with pytest.raises(ValueError, match=r"^the saved x has shape"):
            read()


def test_a_refused_backward_leaves_a_layers_gradients():
    layer, x = nk.LayerNorm(383), normal(515, 383)
    layer.backward(layer(x))
    before, y = {name: each.copy() for name, each in layer.gradients().items()}, layer(x)
    x[300, 7] = 1e3
    with pytest.raises(RuntimeError, match=r"^x has been modified"):
        layer.backward(y)
    np.testing.assert_equal(layer.gradients(), before)


def test_lengths_that_vary_are_checked_too():
    weight, bias = normal(2, 383)
    for rows in range(60, 120):  # they cross LEAST_TALLIED
        y, saved = nk.layer_norm_forward(x := normal(rows, 383), weight, bias)
        nk.backward(y, saved)
        x[rows // 2, rows] += 1
        with pytest.raises(RuntimeError, match=r"^x has been modified"):
            nk.backward(y, saved)
    assert type(saved.operation).__name__ == "_Sized"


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
