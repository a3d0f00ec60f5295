"""Input as people really have it gives the clean result, or an error that names the cause."""

import array
import dataclasses

import numpy as np
import pytest
import torch

import normkit as nk
from tests.contract.backends import Cpu
from tests.contract.cases import Case, add_mask, assert_same_bits, call, draw, every
from tests.reference import assert_within_bounds, reference

CPU = Cpu()
CALLS = [
    call("layer", 4, 6, 19),
    call("rms", 4, 6, 19),
    call("batch", 4, 6, 19),
    call("batch", 4, 6, 19, given=True),
    call("group", 4, 6, 19, groups=2),
    call("instance", 4, 6, 19),
    call("add_layer", 4, 6, 19, dropout=0.25, seed=1),
]


def arrays_of(case):
    named = case.inputs() | {"dy": case.dy, "dtotal": case.dtotal}
    return {name: value for name, value in named.items() if isinstance(value, np.ndarray)}


def changed(case, **values):
    fields = {name: values.pop(name) for name in list(values) if hasattr(case, name)}
    return dataclasses.replace(case, **fields, options=case.options | values)


def read_only(values, _):
    values = values.copy()
    values.flags.writeable = False
    return values


def unaligned(values, _):
    view = np.empty(values.nbytes + 1, np.uint8)[1:].view(values.dtype).reshape(values.shape)
    view[...] = values
    return view


def packed_field(values, _):
    records = np.zeros(values.shape, [("tag", "u1"), ("value", values.dtype)])
    records["value"] = values
    return records["value"]


def memory_mapped(values, path):
    np.save(path, values)
    return np.load(path, mmap_mode="r")


class Subclass(np.ndarray):
    pass


class Convertible:
    def __init__(self, values, _):
        self.values = values

    def __array__(self, dtype=None, copy=None):
        return self.values


FORMS = {
    "read-only": read_only,
    "byte-swapped": lambda values, _: values.astype(values.dtype.newbyteorder()),
    "unaligned": unaligned,
    "packed-field": packed_field,
    "memory-mapped": memory_mapped,
    "subclass": lambda values, _: values.view(Subclass),
    "memoryview": lambda values, _: memoryview(values),
    "convertible": Convertible,
}


@pytest.mark.parametrize("form", FORMS)
@every(CALLS)
def test_each_argument_in_each_form(call, form, tmp_path):
    """The clean call goes first, so that its cached plan is there to be mistaken for this one's."""
    case = add_mask(draw(call), "positions")
    clean = case.run(CPU)
    for name, values in arrays_of(case).items():
        results = changed(case, **{name: FORMS[form](values, tmp_path / f"{name}.npy")}).run(CPU)
        for key, result in results.items():
            if result is not None:
                assert_same_bits(result, clean[key])
                assert result.flags.writeable


@every(CALLS)
def test_lists(call):
    case = add_mask(draw(call, np.float64), "positions")
    results = changed(case, **{k: v.tolist() for k, v in arrays_of(case).items()}).run(CPU)
    assert_within_bounds(case.expected(results.get("total")), **results)


@every(CALLS)
def test_broadcast_arguments(call):
    case = draw(call)
    for name, values in arrays_of(case).items():
        changed(case, **{name: np.broadcast_to(values[:1], values.shape)}).check(CPU)


def test_a_list_of_integers():
    y = nk.layer_norm([[2, 4, 6], [1, 3, 5], [0, 0, 0]])
    step = 2 / np.sqrt(8 / 3 + 1e-5)
    expected = np.array([[-step, 0, step], [-step, 0, step], [0, 0, 0]])
    np.testing.assert_allclose(y, expected, rtol=1e-15, strict=True)


@pytest.mark.parametrize("x", [(1, 2, 4), range(5), array.array("f", [1, 2, 4]), [1, 2.5, True]])
def test_other_sequences(x):
    assert_within_bounds(reference("layer_norm", np.array(x)), y=nk.layer_norm(x))


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint8", "int16", ">i4", "int64", "uint64"])
def test_integers_and_booleans_become_float64(dtype):
    x, dy = np.random.default_rng(0).integers(0, 4, (2, 5, 19)).astype(dtype)
    case = Case("layer_norm", x, weight=x[0], bias=x[1], dy=dy)
    results = case.run(CPU)
    assert_within_bounds(case.expected(), **results)
    assert all(result is None or result.dtype == np.float64 for result in results.values())


@pytest.mark.parametrize("form", ["byte-swapped", "unaligned", "packed-field", "subclass"])
def test_out_in_each_form(form):
    case = draw(call("layer", 5, 19))
    out = FORMS[form](np.zeros_like(case.x), None)
    assert nk.layer_norm(**case.inputs(), out=out) is out
    np.testing.assert_array_equal(out, case.forward(CPU)["y"])


def test_a_file_is_normalized_in_place(tmp_path):
    case = draw(call("batch", 19, 5))
    np.save(tmp_path / "x.npy", case.x)
    x = np.load(tmp_path / "x.npy", mmap_mode="r+")
    nk.batch_norm(x, case.weight, case.bias, out=x).flush()
    assert_within_bounds(case.expected(), y=np.load(tmp_path / "x.npy"))


@pytest.mark.parametrize(
    "options",
    [{"axis": np.int64(1)}, {"axis": [1]}, {"axis": (np.int8(-1),)}, {"eps": np.float32(0.5)}],
    ids=str,
)
def test_options_as_numpy_scalars_and_lists(options):
    x = draw(call("layer", 5, 19)).x
    assert_same_bits(nk.layer_norm(x, **{"eps": 0.5} | options), nk.layer_norm(x, eps=0.5))


@pytest.mark.parametrize("masked", [False, True], ids=["unmasked", "masked"])
@pytest.mark.parametrize("empty_axis", [0, 1, 2])
@every(CALLS)
def test_empty_arrays(call, empty_axis, masked):
    shape = tuple(0 if axis == empty_axis else size for axis, size in enumerate(call.shape))
    case = draw(call._replace(shape=shape))
    results = (add_mask(case, "positions") if masked else case).run(CPU)
    for name in ("y", "dx"):
        np.testing.assert_array_equal(results[name], np.empty_like(case.x), strict=True)
    for name in ("dweight", "dbias"):
        np.testing.assert_array_equal(results[name], np.zeros_like(case.weight), strict=True)


X = np.arange(72, dtype=np.float32).reshape(4, 6, 3)
SIX = np.ones(6, np.float32)
# The function, the arguments that are wrong, and what the message must hold.
MISTAKES = [
    ("layer_norm", {"weight": SIX}, ValueError, ["weight", "(6,)", "(3,)"]),
    ("layer_norm", {"bias": np.ones((1, 3))}, ValueError, ["bias", "(1, 3)", "(3,)"]),
    ("layer_norm", {"weight": 2.0}, ValueError, ["weight", "()", "(3,)"]),
    ("layer_norm", {"weight": np.ones((3, 6)), "axis": (2, 1)}, ValueError, ["weight", "(6, 3)"]),
    ("group_norm", {"groups": 2, "weight": SIX[:2]}, ValueError, ["weight", "(2,)", "(6,)"]),
    ("layer_norm", {"axis": 3}, ValueError, ["axis", "3", "(4, 6, 3)"]),
    ("rms_norm", {"axis": -4}, ValueError, ["axis", "-4", "(4, 6, 3)"]),
    ("layer_norm", {"axis": (2, -1)}, ValueError, ["axis", "(2, -1)"]),
    ("layer_norm", {"axis": ()}, ValueError, ["axis", "()"]),
    ("layer_norm", {"axis": -1.0}, TypeError, ["axis", "-1.0", "integer"]),
    ("layer_norm", {"axis": None}, TypeError, ["axis", "None", "integer"]),
    ("batch_norm", {"channel_axis": 3}, ValueError, ["channel_axis", "3", "(4, 6, 3)"]),
    ("batch_norm", {"channel_axis": True}, TypeError, ["channel_axis", "True", "integer"]),
    ("batch_norm", {"channel_axis": (1, 2)}, TypeError, ["channel_axis", "(1, 2)", "integer"]),
    ("instance_norm", {"channel_axis": 0}, ValueError, ["channel_axis", "batch"]),
    ("group_norm", {"groups": 4}, ValueError, ["groups", "4", "6"]),
    ("group_norm", {"groups": 0}, ValueError, ["groups", "0"]),
    ("group_norm", {"groups": -2}, ValueError, ["groups", "-2"]),
    ("group_norm", {"groups": 2.0}, TypeError, ["groups", "2.0", "integer"]),
    ("group_norm", {"groups": SIX}, TypeError, ["groups", "integer"]),
    ("layer_norm", {"eps": -1e-5}, ValueError, ["eps", "-1e-05", "negative"]),
    ("layer_norm", {"eps": np.nan}, ValueError, ["eps", "nan"]),
    ("layer_norm", {"eps": np.inf}, ValueError, ["eps", "inf"]),
    ("layer_norm", {"eps": "1e-5"}, TypeError, ["eps", "'1e-5'"]),
    ("layer_norm", {"eps": None}, TypeError, ["eps", "None"]),
    ("layer_norm", {"x": X.astype(np.complex64)}, TypeError, ["x", "complex64", "float32"]),
    ("layer_norm", {"x": X.astype(object)}, TypeError, ["x", "object", "float32"]),
    ("layer_norm", {"x": X.astype(str)}, TypeError, ["x", "<U", "float32"]),
    ("layer_norm", {"x": X.astype("m8[s]")}, TypeError, ["x", "timedelta64", "float32"]),
    ("layer_norm", {"weight": [1j, 1, 1]}, TypeError, ["weight", "complex128"]),
    ("layer_norm", {"x": [[1, 2], [3]]}, ValueError, ["x", "ragged"]),
    ("layer_norm", {"x": 3.0}, ValueError, ["x", "()"]),
    ("layer_norm", {"x": None}, TypeError, ["x", "None"]),
    ("layer_norm", {"weight": torch.ones(3)}, TypeError, ["weight", "PyTorch", "NumPy"]),
    ("layer_norm", {"x": np.ma.masked_less(X, 2)}, TypeError, ["x", "mask="]),
    ("layer_norm", {"x": list(np.ma.masked_less(X, 2))}, TypeError, ["x", "mask="]),
    ("batch_norm", {"weight": np.ma.masked_less(SIX, 2)}, TypeError, ["weight", "mask="]),
    ("layer_norm", {"mask": np.ones((6, 4), bool)}, ValueError, ["mask", "(6, 4)", "(4, 6)"]),
    ("batch_norm", {"mask": np.ones((4, 6), bool)}, ValueError, ["mask", "(4, 6)", "(4, 3)"]),
    ("layer_norm", {"mask": np.ones((4, 2, 3), bool)}, ValueError, ["mask", "(4, 2, 3)"]),
    ("layer_norm", {"mask": np.full((4, 6), 2)}, ValueError, ["mask", "2"]),
    ("layer_norm", {"mask": np.full((4, 6), 0.5)}, ValueError, ["mask", "0.5"]),
    ("layer_norm", {"mask": np.full((4, 6), -np.inf)}, ValueError, ["mask", "-inf"]),
    ("layer_norm", {"mask": np.full((4, 6), np.nan)}, ValueError, ["mask", "nan"]),
    ("batch_norm", {"mean": SIX}, ValueError, ["mean", "var"]),
    ("batch_norm", {"var": SIX}, ValueError, ["mean", "var"]),
    ("batch_norm", {"mean": SIX, "var": SIX[:3]}, ValueError, ["var", "(3,)", "(6,)"]),
    ("batch_norm", {"x": X[:1, 0]}, ValueError, ["(1, 3)", "one value per channel", "layer norm"]),
    ("batch_norm", {"x": SIX}, ValueError, ["x", "(6,)", "channel"]),
    ("instance_norm", {"x": X[0]}, ValueError, ["x", "(6, 3)", "spatial"]),
    ("layer_norm", {"backend": "gpu"}, ValueError, ["backend", "'gpu'", "'cuda'"]),
    ("layer_norm", {"out": X[:3].copy()}, ValueError, ["out", "(3, 6, 3)", "(4, 6, 3)"]),
    ("layer_norm", {"out": X.astype(np.float64)}, TypeError, ["out", "float64", "float32"]),
    ("layer_norm", {"out": read_only(X, None)}, ValueError, ["out", "read-only"]),
    ("layer_norm", {"out": X.tolist()}, TypeError, ["out", "list", "array"]),
    ("layer_norm", {"out": np.ma.masked_less(X, 2)}, TypeError, ["out", "masked"]),
    (
        "layer_norm",
        {"out": np.ndarray(X.shape, "f4", X.copy(), 0, (0, 12, 4))},
        ValueError,
        ["out"],
    ),
    ("add_layer_norm", {"residual": X[0]}, ValueError, ["residual", "(6, 3)", "(4, 6, 3)"]),
    ("add_layer_norm", {"residual": None}, TypeError, ["residual", "None"]),
    ("add_layer_norm", {"dropout": 1.5}, ValueError, ["dropout", "1.5"]),
    ("add_rms_norm", {"dropout": -0.1}, ValueError, ["dropout", "-0.1"]),
    ("add_layer_norm", {"dropout": 0.5, "seed": -1}, ValueError, ["seed", "-1"]),
    ("add_layer_norm", {"dropout": 0.5, "seed": 2**64}, ValueError, ["seed", str(2**64)]),
    ("add_layer_norm", {"dropout": 0.5, "seed": 1.5}, TypeError, ["seed", "1.5"]),
]


@pytest.mark.parametrize("suffix", ["", "_forward"])
@pytest.mark.parametrize(
    ("norm", "wrong", "error", "words"),
    MISTAKES,
    ids=[f"{norm}-{'-'.join(words)}" for norm, _, _, words in MISTAKES],
)
def test_mistakes_are_named_and_write_nothing(norm, wrong, error, words, suffix):
    function = getattr(nk, norm + suffix)
    right = {"x": X.copy(), "out": np.zeros_like(X)}
    right |= {"groups": 2} if norm == "group_norm" else {}
    right |= {"residual": X.copy()} if norm.startswith("add") else {}
    function(**right)  # the mistake must not slip past on this call's cached plan
    right["out"][...] = 7
    arguments = right | wrong
    arrays = [value for value in arguments.values() if isinstance(value, np.ndarray)]
    before = [value.tobytes() for value in arrays]
    with pytest.raises(error) as raised:
        function(**arguments)
    assert [word for word in words if word not in str(raised.value)] == []
    assert [value.tobytes() for value in arrays] == before


@pytest.mark.parametrize(
    ("wrong", "error", "message"),
    [
        ({"dy": X[:3]}, ValueError, r"dy .*\(3, 6, 3\).*\(4, 6, 3\)"),
        ({"dy": 1.0}, ValueError, r"dy .*\(\).*\(4, 6, 3\)"),
        ({"dy": None}, TypeError, "dy .*None"),
        ({"dy": X.astype(complex)}, TypeError, "dy .*complex128"),
        ({"dy": np.ma.masked_less(X, 2)}, TypeError, "dy .*mask="),
        ({"dtotal": X}, ValueError, "dtotal.*add_layer_norm"),
        ({"saved": X}, TypeError, "saved .*ndarray.*_forward"),
        ({"saved": None}, TypeError, "saved .*None.*_forward"),
    ],
)
def test_mistakes_in_backward(wrong, error, message):
    right = {"dy": X, "saved": nk.layer_norm_forward(X)[1]}
    nk.backward(**right)
    with pytest.raises(error, match=message):
        nk.backward(**right | wrong)


def test_moments_refuses_a_masked_array():
    with pytest.raises(TypeError, match="mask="):
        nk.moments(np.ma.masked_less(X, 2), 0)


def test_a_mask_is_checked_on_every_call():
    mask = np.ones((4, 6), int)
    nk.layer_norm(X, mask=mask)
    mask[1, 1] = 2
    with pytest.raises(ValueError, match="mask"):
        nk.layer_norm(X, mask=mask)
