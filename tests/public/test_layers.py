"""The layer objects: results, running statistics and state dicts."""

import copy
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import normkit as nk
from tests.contract.cases import add_mask, call, draw
from tests.reference import assert_within_bounds


def assert_same_state(layer, expected):
    state = layer.state_dict()
    assert state.keys() == expected.keys()
    for key, value in state.items():
        assert_array_equal(value, expected[key], strict=True, err_msg=key)


LAYERS = [
    (lambda: nk.LayerNorm(83), call("layer", 3, 5, 83)),
    (lambda: nk.LayerNorm([5, 7], eps=0.1), call("layer", 3, 5, 7, axis=(1, 2), eps=0.1)),
    (lambda: nk.LayerNorm(21, axis=1), call("layer", 3, 21, 5, axis=1)),
    (lambda: nk.RMSNorm(83, bias=True), call("rms", 3, 5, 83)),
    (lambda: nk.BatchNorm(6, eps=0.1), call("batch", 5, 6, 7, eps=0.1)),
    (lambda: nk.BatchNorm(6, channel_axis=-1), call("batch", 5, 7, 6, channel_axis=-1)),
    (lambda: nk.BatchNorm(6).eval(), call("batch", 5, 6, 7, given=True)),
    (lambda: nk.BatchNorm(6, track_running_stats=False).eval(), call("batch", 5, 6, 7)),
    (lambda: nk.GroupNorm(4, 12), call("group", 3, 12, 7, groups=4)),
    (lambda: nk.InstanceNorm(6, affine=True), call("instance", 3, 6, 7)),
]


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize(("make", "call"), LAYERS, ids=[str(call) for _, call in LAYERS])
def test_results_and_gradients(backend, make, call, masked):
    case, layer = draw(call), make().to(backend.put)
    mask = backend.put(add_mask(case, "lengths").options["mask"]) if masked else None
    given = {f"running_{key}": case.options[key] for key in ("mean", "var") if key in case.options}
    layer.load_state_dict(layer.state_dict() | {"weight": case.weight, "bias": case.bias} | given)

    y = layer(backend.put(case.x), mask)
    dx = layer.backward(backend.put(case.dy))
    results = {"y": y, "dx": dx} | {f"d{key}": g for key, g in layer.gradients().items()}
    assert [*results] == ["y", "dx", "dweight", "dbias"]
    assert_within_bounds(case.expected(), **{key: backend.get(a) for key, a in results.items()})
    assert layer.parameters()["weight"] is layer.weight


def test_each_call_has_one_backward():
    layer, x = nk.LayerNorm(3), np.ones((2, 3), np.float32)
    layer(x), layer(x)
    with pytest.raises(ValueError, match="dy has shape"):
        layer.backward(x[0])
    layer.backward(x)
    with pytest.raises(RuntimeError, match="only its latest"):
        layer.backward(x)


@pytest.mark.parametrize("affine", [False, True])
@pytest.mark.parametrize("kind", [nk.LayerNorm, nk.RMSNorm, nk.BatchNorm, nk.InstanceNorm])
def test_a_wrong_width_is_refused(kind, affine):
    layer = kind(3, affine=affine)
    layer(np.ones((2, 3, 3), np.float32))
    before = layer.state_dict()
    with pytest.raises(ValueError, match=r"\(2, 4, 4\)"):
        layer(np.ones((2, 4, 4)).tolist())
    assert_same_state(layer, before)


def test_one_value_for_each_channel():
    layer = nk.BatchNorm(3)
    with pytest.raises(ValueError, match=r"one value per channel.*layer norm"):
        layer(np.ones((1, 3), np.float32))
    assert_same_state(layer, nk.BatchNorm(3).state_dict())
    assert_allclose(layer.eval()(np.ones((1, 3), np.float32)), 1, rtol=1e-5)


@pytest.mark.parametrize(
    ("name", "momentum"), [("BatchNorm", 0.1), ("BatchNorm", None), ("InstanceNorm", 0.3)]
)
def test_training_follows_pytorch(backend, name, momentum):
    torch = pytest.importorskip("torch")
    options = {"momentum": momentum, "affine": True, "track_running_stats": True}
    ours = getattr(nk, name)(6, **options, dtype="float64").to(backend.put)
    theirs = getattr(torch.nn, f"{name}1d")(6, **options).double()
    for step, mode in enumerate([True, True, False, True, False]):
        x = np.random.default_rng(step).normal(step, 2, (3 + step, 6, 7))
        y = backend.get(ours.train(mode)(backend.put(x)))
        assert_allclose(y, theirs.train(mode)(torch.tensor(x)).detach(), rtol=0, atol=1e-13)
    assert_allclose(backend.get(ours.running_mean), theirs.running_mean, rtol=1e-14)
    assert_allclose(backend.get(ours.running_var), theirs.running_var, rtol=1e-14)
    assert ours.num_batches_tracked == 3


@pytest.mark.parametrize("momentum", [0.1, None])
@pytest.mark.parametrize("kind", [nk.BatchNorm, nk.InstanceNorm])
def test_bad_batches_spoil_nothing(backend, kind, momentum):
    layer = kind(2, momentum=momentum, track_running_stats=True).to(backend.put)
    x, fresh = np.array([[[0, 2], [0, 2]]], np.float32), layer.state_dict()
    layer(backend.put(x[:0]))
    layer(backend.put(x), backend.put(np.array([[False, False]])))
    layer(backend.put(x), backend.put(np.array([[True, False]])))
    layer(backend.put(x * np.nan))
    layer(backend.put(x * 1e30))
    assert_same_state(layer, fresh)

    layer(backend.put(x + np.float32([[0], [np.inf]])))
    state = layer.state_dict()
    assert_allclose(state["running_mean"], [momentum or 1, 0], rtol=1e-7)
    assert_allclose(state["running_var"], [1 + (momentum or 1), 1], rtol=1e-7)
    assert state["num_batches_tracked"] == 1
    layer.reset_running_stats()
    assert_same_state(layer, fresh)


@pytest.mark.parametrize("var_dtype", ["f4", "f8"], ids=["kernel", "formula"])
@pytest.mark.parametrize("kind", [nk.BatchNorm, nk.InstanceNorm])
def test_an_equal_average_holds_only_real_batches(backend, kind, var_dtype):
    layer = kind(2, momentum=None, track_running_stats=True)
    layer.running_var = np.ones(2, var_dtype)
    layer.to(backend.put)
    x, spoil = np.float32([[[98, 102], [98, 102]]]), np.float32([[np.inf], [0]])
    for batch, mean, batches in [
        (x + spoil, [0, 100], 1),
        (x, [100, 100], 2),
        (x + 3 + spoil, [100, 101], 3),
    ]:
        layer(backend.put(batch))
        state = layer.state_dict()
        assert (state["running_mean"].tolist(), state["num_batches_tracked"]) == (mean, batches)
    assert state["running_var"].tolist() == [8, 8]

    # A channel that never has enough data must not stop the others from averaging.
    for valid in ([False, False], [True, False]):
        layer.reset_running_stats()
        for batch in (x, x + 2):
            layer(backend.put(batch), backend.put(np.array([[valid, [True, True]]])))
        assert layer.state_dict()["running_mean"].tolist() == [0, 101]


@pytest.mark.parametrize("channel_axis", [1, -1])
def test_instance_statistics_average_the_examples(channel_axis):
    layer = nk.InstanceNorm(3, channel_axis=channel_axis, momentum=1, track_running_stats=True)
    x = np.random.default_rng(0).normal(5, 2, (3, 3, 7)).astype(np.float32)
    for layout in (np.ascontiguousarray, np.asfortranarray):
        layer.reset_running_stats()
        layer(layout(np.moveaxis(x, 1, channel_axis)))
        assert_allclose(layer.running_mean, x.mean((0, 2)), rtol=1e-6)
        assert_allclose(layer.running_var, x.var(2, ddof=1).mean(0), rtol=1e-6)


@pytest.mark.parametrize(
    ("var", "message"),
    [
        (np.broadcast_to(np.float32(1), 6), "running_var is read-only"),
        (np.ones(6, np.int32), "running_var has dtype int32"),
    ],
)
def test_an_array_that_cannot_take_new_values_changes_nothing(var, message):
    layer = trained()
    layer.running_var = var
    before = layer.state_dict()
    for change in (
        lambda: layer.load_state_dict(nk.BatchNorm(6).state_dict()),
        lambda: layer(np.ones((2, 6), np.float32)),
        layer.reset_running_stats,
    ):
        with pytest.raises((ValueError, TypeError), match=message):
            change()
        assert_same_state(layer, before)


def test_instance_statistics_leave_out_padded_examples():
    layer = nk.InstanceNorm(1, momentum=1, track_running_stats=True)
    layer(np.float32([[[0, 2]], [[4, 8]], [[9, 9]]]), mask=[[1, 1], [1, 1], [0, 0]])
    assert (layer.running_mean, layer.running_var) == (3.5, 5)


@pytest.mark.parametrize("unbiased", [True, False])
@pytest.mark.parametrize(
    "var",
    [np.ones(6, "f4"), np.ones(12, "f4")[::2], np.ones(6, ">f4"), np.ones(6), np.ones(6, "f2")],
    ids=["plain", "strided", "byte-swapped", "float64", "float16"],
)
def test_assigned_statistics_follow_update_running(var, unbiased):
    layer, x = nk.BatchNorm(6, unbiased=unbiased), draw(call("batch", 5, 6, 7)).x
    layer.running_var, layer.momentum = var, 0.3
    m = nk.batch_norm_forward(x)[1].moments
    expected = nk.update_running(layer.running_mean, var, m, momentum=0.3, unbiased=unbiased)
    layer(x)
    assert_array_equal((layer.running_mean, var), expected)


def test_the_stored_format(backend):
    ones, zeros = np.ones(4, np.float32), np.zeros(4, np.float32)
    affine = {"weight": ones, "bias": zeros}
    running = {"running_mean": zeros, "running_var": ones, "num_batches_tracked": np.array(0, "i8")}
    for layer, expected in [
        (nk.LayerNorm(4), affine),
        (nk.LayerNorm((1, 4), bias=False), {"weight": ones[None]}),
        (nk.RMSNorm(4), {"weight": ones}),
        (nk.GroupNorm(2, 4), affine),
        (nk.InstanceNorm(4), {}),
        (nk.BatchNorm(4), affine | running),
        (nk.BatchNorm(4, dtype="f2", bias=False), {"weight": ones.astype("f2")} | running),
    ]:
        assert all(type(a) is np.ndarray for a in layer.to(backend.put).state_dict().values())
        assert_same_state(layer, expected)


def trained():
    layer, case = nk.BatchNorm(6), draw(call("batch", 5, 6, 7))
    layer.weight[...], layer.bias[...] = case.weight, case.bias
    layer(case.x)
    return layer


def test_round_trips(backend, tmp_path):
    safetensors = pytest.importorskip("safetensors.numpy")
    state = trained().to(backend.put).state_dict("norm.") | {"linear.weight": np.ones(2)}
    np.savez(tmp_path / "state.npz", **state)
    safetensors.save_file(state, tmp_path / "state.safetensors")
    with np.load(tmp_path / "state.npz") as archive:
        for stored in (archive, safetensors.load_file(tmp_path / "state.safetensors")):
            layer = nk.BatchNorm(6).to(backend.put)
            weight = layer.weight
            layer.load_state_dict(stored, "norm.")
            assert_same_state(layer, trained().state_dict())
            assert layer.weight is weight


def test_bfloat16_survives_savez(tmp_path):
    layer, loaded = nk.RMSNorm(3, dtype="bfloat16"), nk.RMSNorm(3, dtype="bfloat16")
    layer.weight[...] = [1e-30, np.pi, 1e30]
    np.savez(tmp_path / "state.npz", **layer.state_dict())
    with np.load(tmp_path / "state.npz") as archive:
        loaded.load_state_dict(archive)
    assert_array_equal(loaded.weight, layer.weight, strict=True)


def test_copies_share_nothing():
    layer = trained()
    state, copies = layer.state_dict(), [copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))]
    layer(np.ones((2, 6), np.float32))
    for other in copies:
        assert_same_state(other, state)


@pytest.mark.parametrize(
    ("ours", "theirs", "arguments"),
    [
        ("LayerNorm", "LayerNorm", [(6, 7)]),
        ("RMSNorm", "RMSNorm", [7]),
        ("BatchNorm", "BatchNorm1d", [6]),
        ("GroupNorm", "GroupNorm", [2, 6]),
        ("InstanceNorm", "InstanceNorm1d", [6]),
    ],
)
def test_pytorch_checkpoints(ours, theirs, arguments):
    torch = pytest.importorskip("torch")
    ours, theirs = getattr(nk, ours)(*arguments), getattr(torch.nn, theirs)(*arguments, eps=1e-5)
    x = torch.tensor(draw(call("batch", 5, 6, 7)).x)
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter, generator=torch.Generator().manual_seed(0))
    theirs(x)
    ours.load_state_dict(theirs.bfloat16().state_dict(keep_vars=True))
    assert_allclose(ours.eval()(x.numpy()), theirs.float().eval()(x).detach(), atol=1e-5)
    theirs.load_state_dict({key: torch.tensor(a) for key, a in ours.state_dict().items()})


def test_a_checkpoint_without_the_counter_loads():
    layer, state = nk.BatchNorm(6), trained().state_dict()
    layer.load_state_dict({key: a.tolist() for key, a in state.items() if a.ndim})
    assert_same_state(layer, state | {"num_batches_tracked": np.array(0)})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"running_var": None}, "lacks 'running_var'"),
        ({"gamma": [1]}, "has unexpected 'gamma'"),
        ({"running_var": [1]}, r"running_var has shape \(1,\): expected \(6,\)"),
        ({"running_var": ["1"] * 6}, "running_var has dtype"),
        ({"running_var": [1e39] * 6}, "running_var overflows this layer's float32"),
        ({"running_var": [1, 1, -2, 1, 1, 1]}, "running_var holds -2.0: expected no negative"),
        ({"num_batches_tracked": -1}, "num_batches_tracked is -1"),
        ({"num_batches_tracked": 1.5}, "num_batches_tracked is 1.5"),
    ],
)
def test_a_wrong_state_changes_nothing(changes, message):
    layer, state = nk.BatchNorm(6), trained().state_dict() | changes
    with pytest.raises((ValueError, TypeError), match=message):
        layer.load_state_dict({key: value for key, value in state.items() if value is not None})
    assert_same_state(layer, nk.BatchNorm(6).state_dict())


@pytest.mark.parametrize(
    "text",
    [
        "LayerNorm((3, 4), axis=(1, 3), eps=0.001, bias=False)",
        "RMSNorm((8,), bias=True, dtype='bfloat16')",
        "BatchNorm(8, momentum=None, unbiased=False).eval()",
        "BatchNorm(8, track_running_stats=False, affine=False, backend='cuda')",
        "GroupNorm(2, 8, channel_axis=-1)",
        "InstanceNorm(8)",
    ],
)
def test_repr_is_the_call(text):
    assert repr(eval(text, dict(vars(nk)))) == text


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nk.LayerNorm(0), "shape must be positive"),
        (lambda: nk.LayerNorm(()), "at least one size"),
        (lambda: nk.LayerNorm((2, 3), axis=1), "one axis for each size"),
        (lambda: nk.LayerNorm(2, dtype=int), "dtype must be"),
        (lambda: nk.LayerNorm(2).to(np.float64), "convert must be a function"),
        (lambda: nk.BatchNorm(2.0), "channels must be an integer"),
        (lambda: nk.BatchNorm(2, momentum=2), "momentum must be from 0 to 1"),
        (lambda: nk.GroupNorm(3, 8), "divisor of 8 channels"),
    ],
)
def test_wrong_options(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()
