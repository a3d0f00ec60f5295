import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize
from torch.testing import assert_close

import normkit.torch as nkt


class Renamed(nn.LayerNorm):
    """A subclass that keeps PyTorch's forward."""

    def __init__(self, width):
        super().__init__(width, eps=0.5)
        self.axis = "not normkit's"


class Shifted(nn.LayerNorm):
    def forward(self, x):
        return super().forward(x) + 1


class LlamaRMSNorm(nn.Module):
    def forward(self, x):
        return x


def model():
    shared = nn.LayerNorm(5)
    layers = (
        nn.Conv1d(3, 4, 1),
        nn.BatchNorm1d(4),
        shared,
        nn.Sequential(nn.GroupNorm(2, 4), shared),
    )
    return nn.Sequential(*layers, nn.InstanceNorm1d(4), nn.RMSNorm(5), Renamed(5), Shifted(5))


def test_everything_about_a_layer_is_kept():
    original = model()
    converted = copy.deepcopy(original)
    modules, parameters = list(converted.modules()), list(converted.parameters())
    optimizers = [torch.optim.SGD(each.parameters(), 0.1) for each in (converted, original)]
    calls = []
    converted[2].register_forward_hook(lambda *_: calls.append("forward"))
    converted[1].register_full_backward_hook(lambda *_: calls.append("backward"))
    converted[1].eval(), original[1].eval()

    assert nkt.convert(converted) is converted is nkt.convert(converted)
    assert list(converted.modules()) == modules and not converted[1].training
    assert all(a is b for a, b in zip(converted.parameters(), parameters, strict=True))
    x, target = torch.randn(6, 3, 5), torch.randn(6, 4, 5)
    for each, optimizer in zip((converted, original), optimizers, strict=True):
        nn.functional.mse_loss(each(x), target).backward()
        optimizer.step()
    assert calls == ["forward", "forward", "backward"]
    assert_close(converted.state_dict(), original.state_dict())
    original.load_state_dict(converted.state_dict())
    converted.load_state_dict(original.state_dict())


def test_report_tells_what_was_swapped_and_why_not():
    patched, parametrized = nn.LayerNorm(5), nn.LayerNorm(5)
    patched.forward = torch.sin
    parametrize.register_parametrization(parametrized, "weight", nn.Softplus())
    layers = nn.ModuleList(
        [nn.LayerNorm(5), Renamed(5), Shifted(5), patched, parametrized, nn.LazyBatchNorm1d()]
    ).extend([LlamaRMSNorm(), nn.Linear(2, 2)])
    assert nkt.report(layers)["0"] == "not converted"
    kinds = [type(layer) for layer in layers]
    assert nkt.report(nkt.convert(layers)) == {
        "0": "swapped",
        "1": "swapped",
        "2": "Shifted has its own forward",
        "3": "LayerNorm has its own forward",
        "4": "ParametrizedLayerNorm is a class that PyTorch manages: convert before it is made",
        "5": "LazyBatchNorm1d is lazy: run the model once, then convert it",
        "6": "LlamaRMSNorm is not one of the layers that normkit replaces",
    }
    assert [type(layer) for layer in layers[2:]] == kinds[2:]
    assert isinstance(layers[1], Renamed) and isinstance(layers[1], nkt.LayerNorm)
    assert "Normkit" in layers[1](torch.randn(5)).grad_fn.name()
    assert repr(layers[0]).startswith("normkit.LayerNorm((5,)")


def test_parametrizing_a_converted_layer():
    layer, x = nkt.convert(nn.LayerNorm(5)), torch.randn(5)
    expected = layer(x) * torch.tanh(torch.ones(()))
    assert_close(parametrize.register_parametrization(layer, "weight", nn.Tanh())(x), expected)
    assert type(parametrize.remove_parametrizations(layer, "weight")) is nkt.LayerNorm


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model)), saved_and_loaded]
)
def test_copies_stay_converted(clone):
    converted, x = nkt.convert(model()), torch.randn(6, 3, 5)
    converted(x)
    twin = clone(converted)
    assert list(map(type, twin.modules())) == list(map(type, converted.modules()))
    assert torch.equal(twin(x), converted(x))


def test_a_shallow_copy_of_a_converted_subclass():
    layer = nkt.convert(Renamed(5))
    twin = copy.copy(layer)
    assert twin is not layer and type(twin) is type(layer) and twin.weight is layer.weight


@pytest.mark.filterwarnings("ignore:.*prototype")
@pytest.mark.parametrize("hooked", [False, True])
def test_transformer_encoders_fast_path(hooked):
    """It reads the norms' parameters itself. A hook turns it off, and they get nested tensors."""
    block = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    original = nn.TransformerEncoder(block, 2, nn.LayerNorm(8)).eval()
    converted = nkt.convert(copy.deepcopy(original))
    if hooked:
        converted.layers[1].norm1.register_forward_hook(lambda *_: None)
    x, padding = torch.randn(2, 5, 8), torch.arange(5) >= torch.tensor([[5], [3]])
    for grad in (False, True):
        with torch.set_grad_enabled(grad):
            assert_close(*(each(x, src_key_padding_mask=padding) for each in (converted, original)))


def test_fx_sees_the_layers_as_leaves():
    converted, x = nkt.convert(model()[:-1]), torch.randn(6, 3, 5)
    traced = torch.fx.symbolic_trace(converted)
    assert {node.op for node in traced.graph.nodes} == {"placeholder", "call_module", "output"}
    assert torch.equal(traced.eval()(x), converted.eval()(x))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_jit_trace_records_more_than_an_allocation():
    converted, (x, other) = nkt.convert(model()).eval(), torch.randn(2, 6, 3, 5)
    traced = torch.jit.trace(converted, x)
    assert "normkit::" not in str(traced.inlined_graph)
    assert_close(traced(other), converted(other))
    masked, mask = nkt.LayerNorm(5), torch.rand(6, 3) > 0.5
    assert_close(torch.jit.trace(masked, (x, ~mask))(other, mask), masked(other, mask))


def test_convert_sync_batchnorm():
    converted = nkt.SyncBatchNorm.convert_sync_batchnorm(model(), "group")
    assert (type(converted[1]), converted[1].process_group) == (nkt.SyncBatchNorm, "group")
    assert type(converted[2]) is nn.LayerNorm
    assert type(nkt.convert(nn.SyncBatchNorm(4))) is nkt.SyncBatchNorm

    layers = nn.Sequential(nn.BatchNorm1d(4), type("Fused", (nn.BatchNorm1d,), {})(4))
    with pytest.raises(TypeError, match="1 is a Fused"):
        nkt.SyncBatchNorm.convert_sync_batchnorm(layers)
    assert type(layers[0]) is nn.BatchNorm1d
