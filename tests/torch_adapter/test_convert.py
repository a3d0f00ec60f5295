import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize
from torch.testing import assert_close

import normkit.torch as nkt
from tests.torch_adapter.graphs import runs_on_kernels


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
        "2": "swapped",
        "3": "LayerNorm: its forward was replaced on the instance",
        "4": "swapped",
        "5": "LazyBatchNorm1d: it is lazy: run the model once, then convert it",
        "6": "LlamaRMSNorm: it computes none of normkit's norms",
    }
    assert [type(layer) for layer in layers] == kinds
    assert all(runs_on_kernels(layers[index](torch.randn(5))) for index in (0, 1, 2, 4))


def test_it_warns_if_nothing_is_converted():
    with pytest.warns(UserWarning, match="no norm layer"):
        nkt.convert(nn.Linear(2, 2))
    with pytest.warns(UserWarning, match="report"):
        nkt.convert(LlamaRMSNorm())


def test_parametrizing_a_converted_layer():
    layer, x = nkt.convert(nn.LayerNorm(5)), torch.randn(5)
    expected = layer(x) * torch.tanh(torch.ones(()))
    assert_close(parametrize.register_parametrization(layer, "weight", nn.Tanh())(x), expected)
    twin = copy.deepcopy(layer)
    twin.eps = 1e6
    assert twin(x).abs().max() < 0.01
    assert runs_on_kernels(parametrize.remove_parametrizations(layer, "weight")(x))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_revert_undoes_it_all():
    original, x = model()[:-1].eval(), torch.randn(6, 3, 5)
    converted = nkt.convert(copy.deepcopy(original))
    converted.load_state_dict(original.state_dict())
    with pytest.raises(TypeError, match="revert"):
        torch.jit.script(converted)
    assert nkt.revert(converted) is converted
    for ours, theirs in zip(converted.modules(), original.modules(), strict=True):
        assert vars(ours).keys() == vars(theirs).keys()
    assert torch.equal(torch.jit.script(converted)(x), original(x))

    own = nn.Sequential(
        nkt.LayerNorm(5), nkt.LayerNorm(5, axis=1), nkt.GroupNorm(1, 2, activation="relu")
    )
    assert list(map(type, nkt.revert(own))) == [nn.LayerNorm, nkt.LayerNorm, nkt.GroupNorm]


@pytest.mark.parametrize("kind", [nn.LayerNorm, Shifted])
def test_a_replica_uses_its_own_parameters(kind):
    """As `DataParallel` makes them."""
    layer, x = nkt.convert(kind(5)), torch.randn(5)
    replica = layer._replicate_for_data_parallel()
    replica.weight, replica.bias = layer.weight * 1, layer.bias + 10
    assert_close(replica(x), layer(x) + 10)
    assert runs_on_kernels(replica(x))


def test_an_average_over_all_batches_starts_anew():
    layer = nkt.convert(nn.BatchNorm1d(2, momentum=None))
    blank = copy.deepcopy(layer.state_dict())
    for restart in (layer.reset_running_stats, lambda: layer.load_state_dict(blank)):
        layer(torch.tensor([[1.0, torch.nan], [3.0, 0.0]]))
        restart()
        for mean in (2.0, 6.0):
            layer(mean + torch.tensor([[-1.0, -1.0], [1.0, 1.0]]))
        assert layer.running_mean.tolist() == [4, 4]


def test_new_pickles_load_with_weights_only():
    torch.save(nkt.convert(nn.LayerNorm(5)), file := io.BytesIO())
    with torch.serialization.safe_globals([nn.LayerNorm, nkt.convert]):
        layer = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert runs_on_kernels(layer(torch.randn(5)))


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
    assert set(nkt.report(twin).values()) == {"swapped"}
    assert all(twin[index].forward.__self__ is twin[index] for index in (1, 2, -1))


def test_a_shallow_copy_of_a_converted_subclass():
    layer = nkt.convert(Renamed(5))
    twin = copy.copy(layer)
    assert twin is not layer and type(twin) is type(layer) and twin.weight is layer.weight
    assert twin.forward.__self__ is twin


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
    converted, x = nkt.convert(model()[:-2]), torch.randn(6, 3, 5)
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
    assert runs_on_kernels(nkt.convert(nn.SyncBatchNorm(4))(torch.randn(3, 4)))
    assert (
        type(nkt.SyncBatchNorm.convert_sync_batchnorm(nkt.convert(model()))[1]) is nkt.SyncBatchNorm
    )

    layers = nn.Sequential(nn.BatchNorm1d(4), type("Fused", (nn.BatchNorm1d,), {})(4))
    with pytest.raises(TypeError, match="1 is a Fused"):
        nkt.SyncBatchNorm.convert_sync_batchnorm(layers)
    assert type(layers[0]) is nn.BatchNorm1d
