"""The layers and `normkit.torch.functional`, against PyTorch's."""

import inspect

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import normkit as nk
import normkit.torch as nkt

LAYERS = [
    ("LayerNorm", (5,), {}, (4, 6, 3, 5)),
    ("LayerNorm", ((3, 5),), {"bias": False}, (4, 6, 3, 5)),
    ("LayerNorm", (5,), {"elementwise_affine": False}, (5,)),
    ("RMSNorm", (5,), {}, (4, 6, 3, 5)),
    ("RMSNorm", ((3, 5),), {"eps": 0.1}, (4, 3, 5)),
    ("GroupNorm", (2, 6), {}, (4, 6, 3, 5)),
    ("BatchNorm1d", (6,), {"momentum": None}, (9, 6)),
    ("BatchNorm1d", (6,), {"track_running_stats": False}, (4, 6, 5)),
    ("BatchNorm2d", (6,), {}, (4, 6, 3, 5)),
    ("BatchNorm3d", (6,), {"affine": False, "momentum": 0.3}, (2, 6, 3, 2, 5)),
    ("SyncBatchNorm", (6,), {}, (4, 6, 5)),
    ("InstanceNorm1d", (6,), {"affine": True}, (6, 7)),
    ("InstanceNorm2d", (6,), {"track_running_stats": True, "affine": True}, (4, 6, 3, 5)),
    ("InstanceNorm3d", (6,), {}, (2, 6, 3, 2, 5)),
]
every_layer = pytest.mark.parametrize("layer", LAYERS, ids=lambda layer: layer[0])
LAYOUTS = {
    "contiguous": lambda x: x,
    "channels-last": lambda x: x.movedim(1, -1).contiguous().movedim(-1, 1) if x.ndim > 1 else x,
    "transposed": lambda x: x.transpose(0, -1).contiguous().transpose(0, -1),
}


def pair(layer, device):
    name, args, options, _ = layer
    ours, theirs = (getattr(home, name)(*args, **options, device=device) for home in (nkt, nn))
    for parameter in theirs.parameters():
        nn.init.normal_(parameter)
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


@every_layer
@pytest.mark.parametrize("layout", LAYOUTS)
def test_results_gradients_and_state_are_pytorchs(device, layer, layout):
    ours, theirs = pair(layer, device)
    for training in (True, True, False):
        x, dy = (LAYOUTS[layout](torch.randn(layer[3], device=device) + 1) for _ in range(2))
        x.requires_grad_()
        y, expected = (module.train(training)(x) for module in (ours, theirs))
        assert "Normkit" in str([y.grad_fn, y.grad_fn.next_functions])
        assert_close(y, expected, check_stride=device == "cpu", atol=2e-5, rtol=2e-5)
        assert_close(
            torch.autograd.grad(y, [x, *ours.parameters()], dy),
            torch.autograd.grad(expected, [x, *theirs.parameters()], dy.contiguous()),
            atol=1e-4,
            rtol=1e-4,
        )
        assert_close(ours.state_dict(), theirs.state_dict())


@every_layer
def test_autocast_gives_pytorchs_dtype(device, layer, recwarn):
    ours, theirs = pair(layer, device)
    x = torch.randn(layer[3], device=device, dtype=torch.bfloat16, requires_grad=True)
    with torch.autocast(device, torch.bfloat16):
        y, expected = ours(x), theirs(x)
    assert_close(y, expected, atol=0.05, rtol=0.02)
    y.sum().backward()
    assert x.grad.dtype == torch.bfloat16
    assert all(parameter.grad.dtype == torch.float32 for parameter in ours.parameters())


@every_layer
def test_inference_mode_and_then_training(layer):
    ours, theirs = pair(layer, "cpu")
    x = torch.randn(layer[3])
    with torch.inference_mode():
        assert_close(ours(x), theirs(x))
    ours(x.requires_grad_()).sum().backward()
    assert x.grad.shape == x.shape


@every_layer
def test_meta_device(layer):
    ours, _ = pair(layer, "meta")
    x = torch.empty(layer[3], device="meta")
    assert ours(x, mask=x > 0).shape == ours.eval()(x).shape == x.shape


@pytest.mark.parametrize("name", [*nkt.functional.__all__, *sorted({layer[0] for layer in LAYERS})])
def test_signatures_are_pytorchs(name):
    def parameters(*homes):
        callee = next(getattr(home, name) for home in homes if hasattr(home, name))
        listed = inspect.signature(callee).parameters.values()
        return [(p.name, p.default) for p in listed if p.kind is not p.KEYWORD_ONLY]

    assert parameters(nkt, nkt.functional) == parameters(nn, F)
    if name[0].isupper() and name != "SyncBatchNorm":
        assert issubclass(getattr(nkt, name), getattr(nn, name))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_functional_batch_norm_updates_its_arguments(device, dtype):
    x = torch.randn(9, 6, device=device, dtype=dtype)
    ours, theirs = (torch.ones(2, 6, device=device, dtype=dtype) for _ in range(2))
    nkt.functional.batch_norm(x, *ours, training=True, momentum=0.25)
    F.batch_norm(x, *theirs, training=True, momentum=0.25)
    assert_close(ours, theirs)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_rms_norms_default_eps(dtype):
    x = torch.full((1, 4), 1e-8 if dtype == torch.float64 else 1e-3, dtype=dtype)
    assert_close(nkt.functional.rms_norm(x, [4]), F.rms_norm(x, [4]))


@pytest.mark.parametrize("name", ["LayerNorm", "RMSNorm"])
def test_axis_saves_a_permute(device, name):
    ours, theirs = pair((name, (6,), {}, None), device)
    along = getattr(nkt, name)(6, axis=1, device=device)
    along.load_state_dict(theirs.state_dict())
    x = torch.randn(2, 6, 3, 5, device=device)
    assert_close(along(x), theirs(x.movedim(1, -1)).movedim(-1, 1))
    assert along(x).is_contiguous() and "axis=1" in repr(along) and "axis" not in repr(ours)


@pytest.mark.parametrize("name", ["BatchNorm1d", "SyncBatchNorm"])
def test_masked_batch_norm_sees_only_the_valid_positions(device, name):
    ours, theirs = pair((name, (6,), {}, None), device)
    x, mask = torch.randn(4, 6, 9, device=device), torch.rand(4, 9, device=device) > 0.4
    x.mT[~mask] = torch.nan
    y = ours(x, mask=mask.long())
    assert_close(y.mT[mask], theirs(x.mT[mask]))
    assert not y.mT[~mask].any()
    assert_close(ours.state_dict(), theirs.state_dict())


def test_masks_reach_every_layer():
    x, mask = torch.randn(4, 6, 6), torch.rand(4, 6) > 0.3
    assert_close(nkt.LayerNorm(6)(x, mask), nk.layer_norm(x, mask=mask))
    assert_close(nkt.RMSNorm(6, 1e-5)(x, mask), nk.rms_norm(x, mask=mask))
    assert_close(nkt.GroupNorm(2, 6)(x, mask), nk.group_norm(x, 2, mask=mask))
    assert_close(nkt.InstanceNorm1d(6)(x[1], mask[1]), nk.instance_norm(x, mask=mask)[1])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("momentum", [0.1, None])
def test_running_statistics_skip_what_would_spoil_them(device, dtype, momentum):
    layer = nkt.BatchNorm1d(2, momentum=momentum, device=device, dtype=dtype)
    x = torch.tensor([[1, 2], [3, torch.inf]], device=device, dtype=dtype)
    layer(x[:0])
    layer(x, mask=torch.zeros(2, dtype=torch.bool, device=device))
    assert [buffer.tolist() for buffer in layer.buffers()] == [[0, 0], [1, 1], 0]
    layer(x)
    share = momentum or 1
    expected = [2 * share, 0], [1 + share, 1], 1
    for buffer, values in zip(layer.buffers(), expected, strict=True):
        assert_close(buffer, buffer.new_tensor(values))
    if momentum is None:
        layer(x.new_tensor([[99, 99], [101, 101]]))
        assert [buffer.tolist() for buffer in layer.buffers()] == [[51, 100], [2, 2], 2]


def test_sparse_running_statistics_are_refused():
    mean, var = torch.zeros(3).to_sparse(), torch.ones(3)
    with pytest.raises(TypeError, match=r"running_mean is a torch\.sparse_coo tensor"):
        nkt.functional.batch_norm(torch.randn(4, 3), mean, var, training=True)
    assert (var == 1).all()


def test_integer_running_statistics_are_refused():
    mean, var = torch.zeros(3), torch.ones(3, dtype=torch.int64)
    with pytest.raises(TypeError, match=r"running_var has dtype torch\.int64"):
        nkt.functional.batch_norm(torch.randn(4, 3), mean, var, training=True)
    assert not mean.any()


@every_layer
def test_eps_may_be_a_tensor(layer):
    (ours, theirs), x = pair(layer, "cpu"), torch.randn(layer[3])
    ours.eps = torch.tensor(0.0)
    for eps in (0.25, 2.0):
        theirs.eps = ours.eps.fill_(eps).item()
        assert_close(ours(x), theirs(x))


@pytest.mark.parametrize(
    ("layer", "shape", "message"),
    [
        (nkt.BatchNorm1d(3), (1, 3), "one value per channel.*layer norm"),
        (nkt.BatchNorm1d(3), (4, 5), r"weight has shape \(3,\)"),
        (nkt.BatchNorm1d(3, affine=False), (4, 5), r"mean has shape \(3,\)"),
        (nkt.BatchNorm1d(3, momentum=-1), (4, 3), "momentum must be from 0 to 1"),
        (nkt.BatchNorm2d(3), (4, 3), "expected 4D input"),
        (nkt.InstanceNorm1d(3), (4, 3, 1), "more than 1 spatial element"),
        (nkt.LayerNorm(3, elementwise_affine=False), (4, 5), r"normalized_shape \(3,\)"),
        (nkt.LayerNorm(3, elementwise_affine=False, axis=0), (4, 3), r"\(3,\) on axis 0"),
        (nkt.LayerNorm(3, axis=2), (3, 3), "axis=2 is out of range"),
    ],
)
def test_bad_input_changes_nothing(layer, shape, message):
    before = {name: value.clone() for name, value in layer.state_dict().items()}
    with pytest.raises(ValueError, match=message):
        layer(torch.randn(shape))
    assert_close(dict(layer.state_dict()), before, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:.*prototype")
@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
def test_nested_tensors_are_left_to_pytorch(layout):
    parts = [torch.randn(3, 5), torch.randn(2, 5)]
    y = nkt.LayerNorm(5)(torch.nested.nested_tensor(parts, layout=layout))
    assert_close(y.unbind(), [nk.layer_norm(part) for part in parts])


def test_running_statistics_under_func_grad():
    ours, theirs = pair(("BatchNorm1d", (6,), {}, None), "cpu")
    x = torch.randn(9, 6)

    def step(layer):
        def loss(x, state):
            return torch.func.functional_call(layer, state, x).sin().sum()

        state = dict(layer.state_dict())
        return torch.func.grad(loss)(x, state), state

    assert_close(step(ours), step(theirs))
