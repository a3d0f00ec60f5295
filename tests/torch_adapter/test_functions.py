"""`normkit`'s own functions on tensors."""

import subprocess
import sys

import numpy as np
import pytest
import torch

import normkit as nk
from tests.contract.cases import CALLS, add_mask, call, draw, every, memory_order
from tests.reference import assert_within_bounds, kept_by_dropout, moments_reference

from .ways import WAYS, Autograd, Formulas, Recording, Twins, to_array, to_tensor

FUSED = [
    call("add_layer", 3, 5, 83),
    call("add_rms", 3, 21, 5, axis=1, dropout=0.3, seed=2**64 - 5),
]
every_way = pytest.mark.parametrize("way", WAYS)


@every_way
@every(CALLS + FUSED)
def test_results_are_within_the_bounds(device, way, call):
    for case in (
        draw(call, mean=1e6, sd=1),
        draw(call, layout="gaps"),
        add_mask(draw(call, layout="channels-last"), "positions"),
    ):
        results = case.check(way(device))
        assert memory_order(results["y"]) == memory_order(case.x)


@every_way
@pytest.mark.parametrize("dtype", ["float64", "float16", "bfloat16"])
def test_dtypes(device, way, dtype):
    draw(call("layer", 3, 5, 83), dtype).check(way(device))


@every_way
@pytest.mark.parametrize(("dtype", "sd"), [("float32", 1e30), ("float64", 1e300)])
def test_squares_that_overflow(device, way, dtype, sd):
    draw(call("layer", 3, 83), dtype, sd=sd).check(way(device))


@every_way
@every([call("layer", 0, 5), call("batch", 0, 3, 4), call("group", 2, 4, 0, groups=2)])
def test_no_elements(device, way, call):
    results = draw(call).run(way(device))
    assert results["y"].shape == results["dx"].shape == call.shape
    assert not results["dweight"].any() and not results["dbias"].any()


def test_tensors_are_not_copied(device):
    x = torch.randn(4, 6, 5, 5, device=device).to(memory_format=torch.channels_last)
    weight = torch.ones(6, device=device, requires_grad=True)
    nk.group_norm(x.requires_grad_(), 2, weight).backward(x.detach())
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        torch.autograd.grad(nk.group_norm(x, 2, weight), (x, weight), x.detach())
    operators = {event.name for event in profile.events() if event.name.startswith("aten::")}
    assert operators <= {"aten::empty_strided", "aten::detach"}


def test_a_dispatch_mode_sees_one_operator_each_way(device):
    x = torch.randn(4, 6, device=device, requires_grad=True)
    with Recording() as mode:
        nk.layer_norm(x).backward(x)
    assert [name for name in mode.names if "norm" in name] == [
        "normkit::norm",
        "normkit::norm_backward",
    ]


@pytest.mark.parametrize("way", [Twins, Formulas])
def test_moments(device, way):
    case, way = (
        add_mask(draw(call("group", 3, 4, 19, groups=4), mean=1e6), "positions"),
        way(device),
    )
    x, mask = way.put(case.x), way.put(case.options["mask"])
    expected = moments_reference(case.x, 2, case.valid)
    for m in (
        way.call("moments", x, 2, mask=mask[:, None]),
        way.call("instance_norm_forward", x, mask=mask)[1].moments,
        way.call("group_norm_forward", x, 4, mask=mask)[1].moments,
    ):
        assert m.count.dtype == torch.int64
        np.testing.assert_array_equal(way.get(m.count), expected["count"])
        assert_within_bounds(expected, np.float32, mean=way.get(m.mean), var=way.get(m.var))


@pytest.mark.parametrize("way", [Twins, Formulas])
def test_dropout_drops_what_it_does_for_numpy(device, way):
    x = torch.ones(7, 40, device=device)
    _, total = way(device).call("add_rms_norm", x, x * 0, dropout=0.5, seed=2**63 + 1)
    np.testing.assert_array_equal(to_array(total), 2 * kept_by_dropout((7, 40), -1, 0.5, 2**63 + 1))


@pytest.mark.parametrize("way", [Autograd, Formulas])
def test_dropout_follows_manual_seed(device, way):
    x = torch.ones(7, 40, device=device)

    def totals(seed):
        torch.manual_seed(seed)
        return [way(device).call("add_rms_norm", x=x, residual=x, dropout=0.5)[1] for _ in range(2)]

    first, again, other = totals(1), totals(1), totals(2)
    assert all(map(torch.equal, first, again))
    assert not torch.equal(*first) and not torch.equal(first[0], other[0])


def test_negative_bit(device):
    x, weight = torch.randn(4, 6, device=device), torch.randn(6, device=device)
    expected = nk.layer_norm(-x, -weight)
    assert torch.equal(nk.layer_norm(torch._neg_view(x), torch._neg_view(weight)), expected)
    imaginary = torch.complex(x, x).conj().imag
    assert imaginary.is_neg() and torch.equal(nk.layer_norm(imaginary, -weight), expected)


def test_integers_and_numeric_masks(device):
    x, mask = torch.arange(24, device=device).view(4, 6), torch.tensor([1, 0, 1, 1], device=device)
    assert torch.equal(nk.layer_norm(x, mask=mask), nk.layer_norm(x.double(), mask=mask.bool()))


def test_meta_and_subclass_tensors():
    class Marked(torch.Tensor):
        pass

    x, mask = torch.randn(4, 6, 5), torch.rand(4, 5) > 0.3
    y = nk.batch_norm(x.to("meta").half(), mask=mask.to("meta"))
    assert (y.device.type, y.shape, y.dtype) == ("meta", x.shape, torch.half)
    y = nk.batch_norm(x.as_subclass(Marked), mask=mask)
    assert type(y) is Marked
    torch.testing.assert_close(y.as_subclass(torch.Tensor), nk.batch_norm(x, mask=mask))


def freed():
    weight = torch.ones(6)
    weight.untyped_storage().resize_(0)
    return weight


@pytest.mark.filterwarnings("ignore:.*(prototype|beta)")
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: {"x": x.to_sparse()}, "x is a torch.sparse_coo tensor"),
        (lambda x: {"x": x.to_sparse_csr()}, "x is a torch.sparse_csr tensor"),
        (lambda x: {"x": torch.nested.as_nested_tensor([x, x[1:]])}, "x is a nested tensor"),
        (lambda x: {"x": x.cfloat()}, "x has dtype torch.complex64"),
        (lambda x: {"weight": np.ones(6)}, "weight is a ndarray: expected a tensor"),
        (lambda x: {"weight": torch.ones(6, device="meta")}, "weight is on meta: expected cpu"),
        (lambda x: {"weight": torch.ones(5)}, r"weight has shape \(5,\)"),
        (lambda x: {"weight": freed()}, "storage was freed"),
        (lambda x: {"mask": torch.tensor([0, -torch.inf, 0, 0])}, "mask holds -inf"),
        (lambda x: {"backend": "cuda"}, "x is on 'cpu'"),
        (lambda x: {"out": x.clone(), "x": x.requires_grad_()}, "got out, and a tensor that"),
        (lambda x: {"out": torch.inference_mode()(x.clone)()}, "out is read-only"),
    ],
)
def test_bad_input_is_named(change, message):
    x = torch.randn(4, 6)
    nk.layer_norm(x, torch.ones(6))
    with pytest.raises((TypeError, ValueError), match=message):
        nk.layer_norm(**{"x": x} | change(x))


@pytest.mark.parametrize("way", [Twins, Formulas])
def test_out_counts_as_a_change_in_place(device, way):
    x, scale = torch.randn(4, 6, device=device), torch.ones((), device=device, requires_grad=True)
    expected, loss = nk.layer_norm(x), (x * scale).sum()
    assert way(device).call("layer_norm", x, out=x) is x
    torch.testing.assert_close(x, expected)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_tensors_that_are_not_aligned_to_their_element():
    x = torch.randn(4096, 1024)  # large enough for streaming stores
    odd = torch.frombuffer(bytearray(x.nbytes + 2), dtype=x.dtype, offset=2).view(x.shape)
    expected = nk.layer_norm(x, out=torch.empty_like(x))
    assert nk.layer_norm(x, out=odd) is odd and torch.equal(odd, expected)
    assert torch.equal(nk.layer_norm(odd.copy_(x)), expected)
    with pytest.raises(ValueError, match="out overlaps x"):
        nk.layer_norm_forward(odd[:], out=odd)
    assert torch.equal(nk.layer_norm(odd, out=odd), expected)


@pytest.mark.parametrize("way", [Twins, Formulas])
@pytest.mark.parametrize("name", ["x", "weight", "mask", "mean", "var"])
def test_backward_refuses_what_was_changed_in_place(device, way, name):
    x, way = torch.randn(4, 6, device=device), way(device)
    inputs = {key: torch.ones(6, device=device) for key in ("weight", "mean", "var")}
    inputs |= {"x": x, "mask": torch.ones(4, device=device)}
    y, saved = way.call("batch_norm_forward", **inputs)
    way.backward(y, saved)
    inputs[name][0] = 0
    with pytest.raises(RuntimeError, match=f"{name} has been modified by an inplace operation"):
        way.backward(y, saved)


def test_a_fused_add_needs_only_its_total_unchanged(device):
    x, residual, dy = (torch.randn(4, 6, device=device) for _ in range(3))
    (_, total), saved = nk.add_layer_norm_forward(x, residual)
    expected = nk.backward(dy, saved).x
    x.mul_(3), residual.mul_(3)
    assert torch.equal(nk.backward(dy, saved).x, expected)
    total.mul_(3)
    for use in (lambda: nk.backward(dy, saved), lambda: saved.moments):
        with pytest.raises(RuntimeError, match="total has been modified"):
            use()


def test_backward_in_inference_mode(device):
    x, dy = torch.randn(2, 4, 6, device=device)
    expected = nk.backward(dy, nk.layer_norm_forward(x)[1]).x
    with torch.inference_mode():
        assert torch.equal(nk.backward(dy, nk.layer_norm_forward(x.clone())[1]).x, expected)


def test_set_num_threads_is_followed(monkeypatch):
    from normkit._cpu.runtime import kernels
    from normkit._cpu.runtime.threads import THREADS

    caps = []
    monkeypatch.setattr(THREADS, "cap", 2)
    monkeypatch.setattr(THREADS, "rest_until", 0)
    monkeypatch.setattr(THREADS, "team", lambda: caps.append(torch.get_num_threads()) or 0)
    monkeypatch.setattr(kernels, "SLOWEST", 1.0)  # so a plan's first call takes the threads
    before = torch.get_num_threads()
    try:
        for count in (1, 2):
            torch.set_num_threads(count)
            nk.layer_norm(to_tensor(np.ones((512 + count, 769), np.float32)))
        assert caps == [2]
    finally:
        torch.set_num_threads(before)


def test_normkit_alone_does_not_import_torch():
    code = "import sys, normkit; normkit.layer_norm([1., 2.]); sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
