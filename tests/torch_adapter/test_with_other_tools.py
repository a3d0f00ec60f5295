"""Checkpoints, compilers, transforms and profilers change no result."""

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import normkit as nk
import normkit.torch as nkt
from normkit._math import dropout
from normkit.torch import _dropout, _operators


def gradient(x, weight, dy, change):
    y, saved = nk.layer_norm_forward(x, weight)
    if change:
        x += y
        weight /= 2
    return nk.backward(dy, saved).x


def test_a_change_under_inference_mode_is_named():
    with torch.inference_mode(), pytest.raises(RuntimeError, match="x has been modified"):
        gradient(torch.randn(6, 40), torch.randn(40), torch.randn(6, 40), True)


def test_a_change_in_a_compiled_function_leaves_the_gradient_right():
    arguments = torch.randn(6, 40), torch.randn(40), torch.randn(6, 40)
    expected = gradient(*arguments, False)
    compiled = torch.compile(gradient, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(*arguments, True), expected)


@pytest.mark.filterwarnings("error:Dynamo")
@pytest.mark.parametrize("inference", [False, True])
def test_a_compiled_backward_checks_the_inputs_of_an_eager_forward(inference):
    def step(dy, saved, weight):
        gradients = nk.backward(dy, saved)
        weight -= gradients.weight  # which comes too late to matter
        return gradients.x

    step = torch.compile(step, backend="aot_eager")
    with torch.inference_mode(inference):
        x, weight, dy = torch.randn(6, 40), torch.randn(40), torch.randn(6, 40)
        expected = gradient(x, weight, dy, False)
        assert torch.equal(step(dy, nk.layer_norm_forward(x, weight)[1], weight), expected)
        y, saved = nk.layer_norm_forward(x, weight)
        x += y
        with pytest.raises(RuntimeError, match="x has been modified"):
            step(dy, saved, weight)
        with pytest.raises(RuntimeError, match="x has been modified"):
            torch.compile(lambda x: x * saved.moments.var[:, None], backend="aot_eager")(x)


def test_an_upgrade_changes_the_key_of_pytorchs_compile_caches(monkeypatch):
    from torch._inductor.codecache import FxGraphHashDetails  # AOTAutograd's key extends it

    keys = []

    def backend(graph, _):
        keys.append(repr(FxGraphHashDetails(None, [], {}, []).inductor_config))
        return graph

    for version in ("old", "old", "new"):
        monkeypatch.setattr(_operators, "_TRACED_SOURCES", version)
        torch.compiler.reset()
        torch.compile(lambda x: nk.layer_norm(x), backend=backend)(torch.randn(6, 40))
    assert keys[0] == keys[1] != keys[2]


@pytest.mark.parametrize("way", ["numpy", "restored", "function", "torch", "watched", "compiled"])
@pytest.mark.parametrize("skipped", [0, 2])
def test_each_channel_averages_its_own_batches(way, skipped):
    batches = np.random.default_rng(0).normal(100, 0.1, (4, 8, 2)).astype(np.float32)
    on_numpy = way in ("numpy", "restored", "function")
    layer = (nk.BatchNorm if on_numpy else nkt.BatchNorm1d)(2, momentum=None)
    call = torch.compile(layer, fullgraph=True, backend="aot_eager") if way == "compiled" else layer
    counts = np.zeros(2, int)
    for number, x in enumerate(batches):
        mask = np.array([[True, number != skipped]])
        if way == "function":
            state = layer.running_mean, layer.running_var, nk.moments(x, 0, mask=mask)
            layer.running_mean, layer.running_var = nk.update_running(
                *state, momentum=None, batches=counts
            )
            counts += mask[0]
        elif on_numpy:
            layer(x, mask)
        elif way == "watched":
            with FlopCounterMode(display=False):
                layer(torch.tensor(x), torch.tensor(mask))
        else:
            call(torch.tensor(x), torch.tensor(mask))
        if way == "restored" and number == 0:
            layer.load_state_dict(layer.state_dict())
    means = batches.mean(1, dtype=float)
    expected = means[:, 0].mean(), np.delete(means[:, 1], skipped).mean()
    np.testing.assert_allclose(layer.running_mean, expected, rtol=2e-7)
    assert layer.state_dict().keys() == torch.nn.BatchNorm1d(2).state_dict().keys()


@pytest.mark.parametrize("put", [np.array, torch.tensor], ids=["NumPy", "PyTorch"])
def test_one_count_tells_a_channel_without_batches_from_a_standard_one(put):
    state = put([0.0, 0.0]), put([1.0, 1.0])
    for number, m in enumerate([([3, 0], [0, 0], [1, 0]), ([3, 3], [100, 100], [1, 1])]):
        options = {"momentum": None, "batches": number, "unbiased": False}
        state = nk.update_running(*state, nk.Moments(*map(put, m)), **options)
    assert state[0].tolist() == [50, 100]


@pytest.mark.parametrize("way", ["plain", "reentrant", "watched", "compiled"])
def test_a_checkpoint_counts_a_batch_once(way):
    layer, x = nkt.BatchNorm1d(1), torch.tensor([[9.0], [11.0]], requires_grad=True)
    block = torch.nn.Sequential(layer, torch.nn.Tanh())
    if way == "compiled":
        block = torch.compile(block, fullgraph=True, backend="aot_eager")
    loss = checkpoint(block, x, use_reentrant=way == "reentrant").sum()
    with FlopCounterMode(display=False) if way == "watched" else torch.enable_grad():
        loss.backward()
    assert (layer.running_mean.item(), layer.num_batches_tracked.item()) == (1.0, 1)


@pytest.mark.parametrize("half", ["forward", "backward"])
def test_a_mode_around_half_of_a_checkpoint(half):
    x, layer = torch.randn(4, 40, requires_grad=True), nkt.LayerNorm(40)
    mask, dy = torch.tensor([1, 1, 0, 1]), torch.randn(4, 40)
    with FlopCounterMode(display=False) if half == "forward" else torch.enable_grad():
        y = checkpoint(layer, x, mask, use_reentrant=False)
    with FlopCounterMode(display=False) if half == "backward" else torch.enable_grad():
        y.backward(dy)
    torch.testing.assert_close(x.grad, torch.autograd.grad(layer(x, mask), x, dy)[0])


def test_backward_when_only_the_bias_requires_grad():
    x, bias, dy = torch.randn(4, 40), torch.randn(40, requires_grad=True), torch.randn(4, 40)
    _, saved = nk.layer_norm_forward(x, None, bias)
    torch.testing.assert_close(nk.backward(dy, saved).bias, dy.sum(0))


def test_a_tensor_kept_from_inside_a_transform():
    kept, x = [], torch.randn(4, 40)
    torch.func.grad(lambda x: kept.append(x * 2) or x.sum())(x)
    assert torch.equal(nk.layer_norm(kept[0]), nk.layer_norm(x * 2))


def test_the_profiler_names_a_call_without_grad():
    with torch.profiler.profile() as profile, torch.no_grad():
        nkt.LayerNorm(40)(torch.randn(4, 40))
    assert "normkit::layer_norm" in [event.name for event in profile.events()]


def test_vmap_gives_nan_for_a_mask_of_other_values():
    x, masks = torch.randn(2, 4, 40), torch.tensor([[1, 1, 2, 2], [1, 1, 0, 0]])
    y = torch.vmap(lambda x, mask: nk.layer_norm(x, mask=mask))(x, masks)
    assert y[0].isnan().all()
    torch.testing.assert_close(y[1], nk.layer_norm(x[1], mask=masks[1]))


def test_the_dropout_generator_overflows_no_int64(monkeypatch):
    """That is undefined in Inductor's C++, where backward then dropped other elements."""

    class Checked(int):
        def __new__(cls, value):
            assert -(2**63) <= value < 2**63
            return super().__new__(cls, value)

    for name in ("add", "radd", "mul", "and", "or", "xor", "lshift", "rshift"):
        method = getattr(int, f"__{name}__")
        setattr(Checked, f"__{name}__", lambda a, b, method=method: Checked(method(a, b)))
    monkeypatch.setattr(_dropout, "Tensor", Checked)
    for seed, row, column in np.random.default_rng(0).integers(0, 2**63, (200, 3), np.uint64):
        column %= np.uint64(2**32)
        key = dropout.row_key(_dropout._Unsigned.of(Checked(int(seed))), Checked(int(row)))
        words = map(_dropout._Word, (Checked(int(column)), key.low, key.high))
        with np.errstate(over="ignore"):
            whole = dropout.row_key(seed, row)
            expected = dropout.random_bits(column, whole, whole >> np.uint64(32))
        assert dropout.random_bits(*words).bits == expected
