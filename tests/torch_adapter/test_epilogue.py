"""The activation, the skip and parameters of x's rank, against PyTorch's own operators."""

import copy
import io
import math
import pickle
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.ao import quantization
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.checkpoint import checkpoint

import normkit as nk
import normkit.torch as nkt
from tests.torch_adapter.ways import Recording

ACTIVATIONS = {
    "relu": F.relu,
    "relu6": F.relu6,
    "leaky_relu": partial(F.leaky_relu, negative_slope=0.2),
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "hardswish": F.hardswish,
}
SHAPE = 3, 4, 40
VALID = (torch.arange(12) % 5 != 1).reshape(3, 4, 1)


def resnet(x, weight, bias, skip):
    return nk.batch_norm(x, weight, bias, skip=skip, activation="relu")


def unfused_resnet(x, weight, bias, skip):
    h = (x - x.mean((0, 2), True)) / (x.var((0, 2), correction=0, keepdim=True) + 1e-5).sqrt()
    return F.relu(h * weight[:, None] + bias[:, None] + skip)


def modulated(x, weight, bias):
    return nk.group_norm(x, 2, weight, bias, activation="leaky_relu", negative_slope=0.2)


def unfused_modulated(x, weight, bias):
    h = standardized(x.reshape(3, 2, -1)).view_as(x)
    return F.leaky_relu(h * weight + bias[:, None], 0.2)


def padded(x, weight, bias, skip):
    x, weight, bias, skip = (t.where(VALID, math.nan) for t in (x, weight, bias, skip))
    return nk.layer_norm(x, weight, bias, mask=VALID, skip=skip, activation="silu")


def unfused_padded(x, weight, bias, skip):
    return F.silu(standardized(x) * weight + bias + skip) * VALID


def mixed(x, residual, bias, skip):
    return nk.add_layer_norm(x, residual, None, bias, skip=skip)[0]


def unfused_mixed(x, residual, bias, skip):
    return standardized(x + residual) + bias + skip


def standardized(x):
    return (x - x.mean(-1, True)) / (x.var(-1, correction=0, keepdim=True) + 1e-5).sqrt()


def draw(*shapes):
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


def mixed_inputs():
    x, residual, bias, skip = draw(SHAPE, SHAPE, (3, 1, 40), SHAPE)
    return x.bfloat16(), residual, bias, skip


CASES = {
    "resnet": (resnet, unfused_resnet, partial(draw, SHAPE, 4, 4, SHAPE)),
    "modulated": (modulated, unfused_modulated, partial(draw, SHAPE, (3, 4, 1), 4)),
    "padded": (padded, unfused_padded, partial(draw, SHAPE, SHAPE, SHAPE, SHAPE)),
    "mixed": (mixed, unfused_mixed, mixed_inputs),
}


def within(context):
    def run(function, *inputs):
        with context():
            return function(*inputs)

    return run


def compiled(function, *inputs):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")(*inputs)


WAYS = {
    "eager": lambda function, *inputs: function(*inputs),
    "operator": within(Recording),
    "formulas": within(forward_ad.dual_level),
    "autocast": within(partial(torch.autocast, "cpu")),
    "checkpoint": partial(checkpoint, use_reentrant=False),
    "vmap": lambda function, *inputs: torch.vmap(function)(*(t[None] for t in inputs))[0],
    "compiled": compiled,
}
every_case = pytest.mark.parametrize("case", CASES)


def in_float64(function):
    return lambda *inputs: function(*(t.double() for t in inputs)).float()


def with_gradients(y, inputs, **options):
    dy = torch.arange(y.numel()).sin().reshape(y.shape).to(y)
    return y, *torch.autograd.grad(y, inputs, dy, **options)


def close(ours, theirs):
    for got, wanted in zip(ours, theirs, strict=True):
        tolerance = 2e-2 if wanted.dtype == torch.bfloat16 else 2e-5
        assert_close(got, wanted, atol=tolerance, rtol=tolerance)


@every_case
@pytest.mark.parametrize("way", WAYS)
def test_results_and_gradients(case, way):
    ours, theirs, make = CASES[case]
    inputs = make()
    expected = with_gradients(in_float64(theirs)(*inputs), inputs)
    close(with_gradients(WAYS[way](ours, *inputs), inputs), expected)


@every_case
@pytest.mark.parametrize("way", ["eager", "operator"])
def test_second_derivatives(case, way):
    ours, theirs, make = CASES[case]
    inputs = [t.float() for t in make()]

    def second(y):
        gradients = torch.autograd.grad(y.sin().sum(), inputs, create_graph=True)
        return torch.autograd.grad(sum(g.sin().sum() for g in gradients), inputs)

    assert_close(
        second(WAYS[way](ours, *inputs)), second(in_float64(theirs)(*inputs)), atol=1e-3, rtol=1e-3
    )


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_formulas_at_kinks_and_far_out(name):
    """A weight of 0 makes the skip the activation's argument."""
    near = torch.tensor([-30, -3.5, -3, -1, 0, 0.5, 3, 6, 7, 30], dtype=torch.float64)
    far = torch.tensor([-math.inf, -1e308, -1e3, 1e3, 1e308, math.inf], dtype=torch.float64)
    z, ones = torch.cat([near, far]), torch.ones(16, dtype=torch.float64)
    options = {"activation": name, "negative_slope": 0.2}

    def ours(z):
        with forward_ad.dual_level():
            return nk.layer_norm(ones.cumsum(0), 0 * ones, skip=z, **options)

    def written_out(z):
        with forward_ad.dual_level():
            saved = nk.layer_norm_forward(ones.cumsum(0), 0 * ones, skip=z, **options)[1]
            return nk.backward(ones, saved).skip

    def derivative(function):
        def at(z):
            y = function(z)
            if not y.requires_grad:
                return torch.zeros_like(z)
            return torch.autograd.grad(y.sum(), z, create_graph=True, materialize_grads=True)[0]

        return at

    theirs, leaf = ACTIVATIONS[name], near.clone().requires_grad_()
    left, right = 0.2 * (name == "leaky_relu"), float(name != "relu6")
    lines = torch.tensor([left] * 3 + [right] * 3, dtype=torch.float64)
    values = torch.cat([theirs(near), (far * lines).where(lines != 0, (far > 0) * 6.0)])
    slopes = torch.cat([derivative(theirs)(leaf), lines])
    curvatures = torch.cat([derivative(derivative(theirs))(leaf), 0 * lines])

    tangent = torch.func.jvp(
        lambda z: nk.layer_norm(ones.cumsum(0), 0 * ones, skip=z, **options), (z,), (ones,)
    )[1]
    z.requires_grad_()
    assert_close(ours(z), values)
    assert_close([derivative(ours)(z), written_out(z), tangent], [slopes] * 3)
    assert_close([derivative(derivative(ours))(z), derivative(written_out)(z)], [curvatures] * 2)
    assert ours(z.detach() * math.nan).isnan().all()


@pytest.mark.parametrize("way", ["eager", "operator"])
@pytest.mark.parametrize("case", ["resnet", "mixed"])
def test_what_is_saved(case, way):
    function, _, make = CASES[case]
    inputs, saved = make(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        y = WAYS[way](function, *inputs)
    *_, bias, skip = inputs
    kept = [any(t is each for t in saved) for each in (bias, skip, y)]
    assert kept == [case == "resnet"] * 2 + [False]
    assert sum(t.shape == SHAPE for t in saved) == (2 if case == "resnet" else 1)


def test_backward_minds_a_changed_skip_only_if_it_reads_it():
    with torch.no_grad():
        x, weight, bias, skip = CASES["resnet"][2]()
        y, saved = nk.batch_norm_forward(x, weight, bias, skip=skip, activation="relu")
        skip += 1
        with pytest.raises(RuntimeError, match="skip has been modified"):
            nk.backward(y, saved)
        x, residual, bias, skip = mixed_inputs()
        (y, _), saved = nk.add_layer_norm_forward(x, residual, None, bias, skip=skip)
        skip += 1
        bias += 1
        assert_close(nk.backward(y, saved).skip, y)


def test_the_skips_gradient_leaves_compile_and_vmap():
    def gradients(x, weight, bias, skip):
        y, saved = nk.batch_norm_forward(x, weight, bias, skip=skip, activation="relu")
        return nk.backward(y + 1, saved)

    inputs = [t.detach() for t in CASES["resnet"][2]()]
    y, g = resnet(*inputs), gradients(*inputs)
    assert_close(g.skip, (y + 1) * (y > 0))
    assert tree_map(lambda t: t, g).skip is g.skip and len(tree_leaves(g)) == 5
    assert_close(compiled(gradients, *inputs).skip, g.skip)
    assert_close(compiled(lambda *each: gradients(*each).skip, *inputs), g.skip)


def test_a_skip_in_another_layout():
    x, weight, bias, skip = draw(SHAPE, 4, 4, SHAPE[::-1])
    inputs = x, weight, bias, skip.permute(2, 1, 0)
    expected = with_gradients(in_float64(unfused_resnet)(*inputs), inputs)
    for way in ("eager", "compiled"):
        close(with_gradients(WAYS[way](resnet, *inputs), inputs), expected)


LAYERS = {
    "BatchNorm1d": (4,),
    "SyncBatchNorm": (4,),
    "InstanceNorm1d": (4,),
    "GroupNorm": (2, 4),
    "LayerNorm": (40,),
    "RMSNorm": (40,),
}


class Subclass(torch.Tensor):
    pass


class Block(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.norm = norm

    def forward(self, x, skip):
        return self.norm(x, skip=skip)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("name", LAYERS)
def test_layers_however_they_run(name):
    layer = getattr(nkt, name)(*LAYERS[name], activation="leaky_relu", negative_slope=0.2)
    assert "activation='leaky_relu', negative_slope=0.2" in repr(layer)
    plain, (x, skip) = getattr(nn, name)(*LAYERS[name]), draw(SHAPE, SHAPE)
    block, expected = Block(layer), F.leaky_relu(plain(x) + skip, 0.2)
    assert_close(block(x, skip), expected)
    assert_close(layer.state_dict(), plain.state_dict())
    torch.save(block, file := io.BytesIO())
    file.seek(0)
    assert_close(torch.load(file, weights_only=False)(x, skip), expected)
    assert_close(torch.fx.symbolic_trace(block)(x, skip), expected)
    assert_close(block(x.as_subclass(Subclass), skip).as_subclass(torch.Tensor), expected)
    traced = torch.jit.trace(block, (skip, x), check_trace=False)
    assert "normkit::" not in str(traced.inlined_graph)
    assert_close(traced(x, skip), expected)
    assert copy.deepcopy(block).to("meta")(x.to("meta"), skip.to("meta")).shape == SHAPE
    if name == "InstanceNorm1d":
        assert_close(block(x[0], skip[0]), expected[0])


@pytest.mark.parametrize("kind", [torch.Tensor, Subclass])
def test_a_bad_skip_changes_nothing(kind):
    layer, x = nkt.BatchNorm1d(4), torch.randn(SHAPE).as_subclass(kind)
    with pytest.raises(ValueError, match=r"skip has shape \(40,\)"):
        layer(x, skip=torch.ones(40))
    with pytest.raises(ValueError, match="activation must be one of"):
        nkt.functional.batch_norm(
            x, layer.running_mean, layer.running_var, training=True, activation="swish"
        )
    assert layer.num_batches_tracked == 0 and not layer.running_mean.any()
    with pytest.raises(ValueError, match="activation must be one of"):
        nkt.GroupNorm(2, 4, activation=nn.ReLU())


def test_a_converted_subclass_keeps_its_own_activation_attribute():
    layer = type("Own", (nn.LayerNorm,), {})(40)
    layer.activation = act = nn.ReLU()
    x = torch.randn(SHAPE)
    expected = layer(x)
    assert_close(nkt.convert(layer)(x), expected)
    assert layer.activation is act


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_pytorchs_own_norm_gets_parameters_of_xs_rank_and_every_activation(name):
    x, weight, bias, skip = draw(SHAPE, (3, 4, 1), 4, SHAPE)
    options = {"skip": skip, "activation": name, "negative_slope": 0.2}
    y = nkt.functional.group_norm(x.as_subclass(Subclass), 2, weight, bias, **options)
    expected = ACTIVATIONS[name](F.group_norm(x, 2) * weight + bias[:, None] + skip)
    assert_close(y.as_subclass(torch.Tensor), expected)


def test_an_exported_program_in_evaluation():
    block, inputs = Block(nkt.BatchNorm1d(4, activation="relu")).eval(), draw(SHAPE, SHAPE)
    torch.export.save(torch.export.export(block, tuple(inputs)), file := io.BytesIO())
    expected = F.relu(inputs[0] * (1 + 1e-5) ** -0.5 + inputs[1])
    for run in (block, torch.export.load(file).module()):
        close(
            with_gradients(run(*inputs), inputs),
            with_gradients(expected, inputs, retain_graph=True),
        )


@pytest.mark.parametrize("name", ["layer_norm", "rms_norm"])
def test_rows_with_gaps_are_read_in_place(name):
    (qkv,) = draw((3, 4, 120))
    keys, saved = qkv[..., 40:80], []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        y = getattr(nkt.functional, name)(keys, (40,))
    assert saved[0] is keys
    expected = getattr(F, name)(keys, (40,))
    close(with_gradients(y, [qkv], retain_graph=True), with_gradients(expected, [qkv]))
    heads_first = keys.transpose(0, 1)
    assert y.is_contiguous() and nkt.functional.layer_norm(heads_first, (40,)).is_contiguous()


@pytest.mark.parametrize("kind", [nkt.BatchNorm2d, nkt.SyncBatchNorm])
@pytest.mark.parametrize("attributes", [{}, {"qconfig": None}])
def test_pytorchs_convert_sync_batchnorm_does_not_drop_an_activation(kind, attributes):
    fused, plain = kind(4, activation="relu"), kind(4)
    vars(fused).update(attributes)
    with pytest.raises(TypeError, match=r"normkit\.torch\.SyncBatchNorm\.convert_sync_batchnorm"):
        nn.SyncBatchNorm.convert_sync_batchnorm(nn.Sequential(fused))
    assert type(nn.SyncBatchNorm.convert_sync_batchnorm(plain)) is nn.SyncBatchNorm
    assert nkt.SyncBatchNorm.convert_sync_batchnorm(fused).fused_activation == "relu"


@pytest.mark.parametrize("kind", [nkt.BatchNorm1d, nkt.SyncBatchNorm])
@pytest.mark.parametrize("fuse", [nn.utils.fuse_conv_bn_eval, nn.utils.fuse_linear_bn_eval])
def test_pytorchs_folding_does_not_drop_an_activation(kind, fuse):
    is_linear = fuse is nn.utils.fuse_linear_bn_eval
    before = (nn.Linear(4, 4) if is_linear else nn.Conv1d(4, 4, 1)).eval()
    norm, x = kind(4, activation="relu").eval(), torch.randn((6, 4) if is_linear else (6, 4, 1))
    norm.eps = 0.5
    expected = norm(before(x))
    with pytest.raises(TypeError, match=f"{fuse.__name__} would drop the activation"):
        fuse(before, norm)
    norm.fused_activation = None
    torch.testing.assert_close(fuse(before, norm)(x).relu(), expected)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
@pytest.mark.parametrize("kind", [nkt.BatchNorm2d, nkt.LayerNorm])
def test_eager_quantization_does_not_drop_an_activation(kind):
    model = nn.Sequential(kind(4, activation="relu")).eval()
    model.qconfig = quantization.default_qconfig
    with pytest.raises(TypeError, match="would drop the activation"):
        quantization.prepare(model, allow_list={kind})
    # These leave the layer as it is.
    model[0].qconfig = None
    static = quantization.convert(quantization.prepare(model, allow_list={kind}))
    for (layer,) in (static, quantization.quantize_dynamic(model)):
        assert layer.fused_activation == "relu" and not hasattr(layer, "qconfig")


def test_an_encoder_layers_fast_path_does_not_drop_an_activation():
    layer, x = nn.TransformerEncoderLayer(40, 2, 8, batch_first=True), torch.randn(SHAPE)
    layer.norm2 = nkt.LayerNorm(40, activation="relu")
    with torch.no_grad():
        assert layer.eval()(x).min() == 0


def test_an_encoder_layers_fast_path_does_not_drop_an_axis():
    layer, x = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), torch.randn(2, 8, 8)
    layer.norm2 = nkt.LayerNorm(8, axis=1)
    with torch.no_grad():
        assert layer.eval()(x).mean(1).abs().max() < 1e-5


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("axis", [-1, 2, 1])
def test_an_encoders_nested_tensors_meet_an_axis(axis):
    layer, x = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), torch.randn(2, 8, 8)
    layer.norm2 = nkt.LayerNorm(8, axis=axis)
    padding = torch.arange(8) >= torch.tensor([[8], [5]])
    encoder = nn.TransformerEncoder(layer, 2).eval()
    expected = encoder(x, src_key_padding_mask=padding)[~padding]
    with torch.no_grad():
        if axis == 1:
            with pytest.raises(TypeError, match="enable_nested_tensor=False"):
                encoder(x, src_key_padding_mask=padding)
            encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False).eval()
        torch.testing.assert_close(encoder(x, src_key_padding_mask=padding)[~padding], expected)


@pytest.mark.parametrize("options", [{"axis": 1}, {"activation": "relu"}])
def test_the_hook_for_an_encoder_hinders_no_other_tool(options, tmp_path):
    model, x = nn.Sequential(nkt.LayerNorm(8, **options)), torch.randn(2, 8, 8)
    assert torch.fx.symbolic_trace(model).state_dict().keys() == model.state_dict().keys()
    torch.save(model[0], tmp_path / "layer.pt")
    with torch.serialization.safe_globals([nkt.LayerNorm]):
        assert torch.equal(torch.load(tmp_path / "layer.pt", weights_only=True)(x), model(x))


def test_a_layer_stored_without_the_hook_keeps_its_axis_in_an_encoder():
    layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True).eval()
    layer.norm2 = nkt.LayerNorm(8, axis=1)
    layer.norm2._forward_pre_hooks.clear()  # as 0.2.0 pickled it
    with torch.no_grad():
        assert pickle.loads(pickle.dumps(layer))(torch.randn(2, 8, 8)).mean(1).abs().max() < 1e-5
