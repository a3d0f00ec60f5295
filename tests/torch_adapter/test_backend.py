"""`torch.compile(model, backend="normkit")` against eager mode."""

import copy
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import normkit as nk
import normkit.torch as nkt
from tests.benchmarks.zoo.networks import Network, saved_bytes
from tests.torch_adapter.graphs import operations, step

IMAGES, TOKENS = (3, 4, 5, 6), (2, 5, 6)
RECOMPUTE = {"recompute": True}


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


class Model(nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.formula = forward
        self.convs = nn.ModuleList(
            # A depthwise one makes the back end turn a graph channels-last.
            nn.Conv2d(4, 4, 3, padding=1, groups=groups, bias=False)
            for groups in (4, 1) * 3
        )
        self.bns = nn.ModuleList(nn.BatchNorm2d(4) for _ in range(6))
        self.gn, self.ln, self.linear = nn.GroupNorm(2, 4), nn.LayerNorm(6), nn.Linear(6, 6)
        for each in self.parameters():
            each.data.uniform_(-1, 1)
        self.double()

    def unit(self, index, x):
        return self.bns[index](self.convs[index](x))

    def forward(self, x):
        return self.formula(self, x)


def compiled(model, options=None, **more):
    return torch.compile(model, backend="normkit", options=options, **more)


def compared(forward, shape=IMAGES, options=None, prepare=lambda model: model, **more):
    """The operations of the compiled model, once two steps are known to give eager's results."""
    original, x = Model(forward), torch.randn(shape, dtype=torch.float64)
    model = prepare(copy.deepcopy(original))
    original.train(model.training)
    run = compiled(model, options, **{"fullgraph": True} | more)
    for _ in range(2):
        (ours, y), (theirs, expected) = step(run, model, x), step(original, original, x)
        assert_close(ours, theirs, rtol=1e-9, atol=1e-9)
        assert y.stride() == expected.stride()
    return operations(y)


def resnet(m, x):
    for index in (0, 2):
        out = m.unit(index + 1, F.relu(m.unit(index, x), inplace=True))
        out += x
        x = out.relu_()
    return x


def transformer(m, x):
    x = m.linear(x) + x
    return x + m.linear(m.ln(x))


def adaln(m, x):
    scale, shift = m.linear(x.mean(1))[:, None], x.mean(1, keepdim=True)
    return m.linear(m.ln(x) * (1 + scale) + shift)


@pytest.mark.parametrize("prepare", [lambda model: model, nkt.convert], ids=["plain", "converted"])
@pytest.mark.parametrize("options", [None, RECOMPUTE], ids=["keeping", "recomputing"])
def test_a_resnet_has_only_convolutions_and_norms_left(prepare, options):
    found = compared(resnet, options=options, prepare=prepare)
    assert found["NormkitNorm"] == 4 and not {"Relu", "Add", "NativeBatchNorm"} & found.keys()


@pytest.mark.parametrize(
    "activation",
    [
        nn.ReLU6(inplace=True),
        nn.LeakyReLU(0.2, inplace=True),
        nn.SiLU(),
        nn.GELU(),
        nn.GELU("tanh"),
        nn.Hardswish(inplace=True),
        pytest.param(torch.relu, id="relu"),
    ],
    ids=str,
)
@pytest.mark.thorough
def test_each_activation(activation):
    found = compared(lambda m, x: activation(m.gn(x * 3)))
    assert found.keys() == {"NormkitNorm", "Mul", "torch::autograd::AccumulateGrad"}


def test_the_add_before_a_norm():
    found = compared(transformer, TOKENS)
    assert (found["NormkitNorm"], found["Add"]) == (1, 1)


def test_dropout_before_a_norm():
    def forward(m, x):
        total = x + F.dropout(m.linear(x), 0.5, m.training)
        return m.ln(total), total

    model, x = Model(forward), torch.randn(40, 5, 6, dtype=torch.float64, requires_grad=True)
    y, total = compiled(model)(x)
    assert not {"Add", "Mul"} & operations(y).keys()
    kept = total != x
    assert 0.4 < kept.double().mean() < 0.6
    expected = model.ln(x + 2 * kept * model.linear(x))
    assert_close(y, expected)
    assert_close(*(torch.autograd.grad(each.sin().sum(), x) for each in (y, expected)))
    assert_close(compiled(model.eval())(x), model(x))


def test_modulation_for_each_example():
    found = compared(adaln, TOKENS)
    assert found["NormkitNorm"] == 1 and "NativeLayerNorm" not in found


def test_permutes_around_a_norm_copy_nothing():
    def forward(m, x):
        return m.ln(x.sin().movedim(1, -1).contiguous()).permute(0, 3, 1, 2).contiguous()

    assert "Clone" not in compared(forward, (2, 6, 3, 4))


def read_twice(m, x):
    y = m.unit(0, x)
    return y.relu(), y


def skip_changes_later(m, x):
    skip = x.sin()
    y = (m.unit(0, x) + skip).relu() + m.unit(1, skip.detach().clone())
    return y + skip.mul_(2)


def overwrites_its_skip(m, x):
    skip = x.sin()
    alias = skip.view(-1)
    skip += m.unit(0, x)
    return alias.view_as(x) * 1


def same_layer_twice(m, x):
    first = m.bns[0](x)
    second = m.bns[0](x * 3 + 1)
    return second.sin() + first.relu()


def reads_running_mean(m, x):
    y = m.unit(0, x)
    return m.bns[0].running_mean.sum() + y.relu()


def switches_mode(m, x):
    y = m.unit(0, x)
    with torch.no_grad():
        z = y.relu()
    return z + x


def sum_changes_later(m, x):
    total = x + m.linear(x)
    h = total - total.mean(-1, keepdim=True)
    h = h / (h.square().mean(-1, keepdim=True) + 0.1).sqrt()
    total += m.linear(h)
    return total


def sum_read_first(m, x):
    total = x + m.linear(x)
    return total.sin() + m.ln(total)


def views_images(m, x):
    y = m.unit(0, x).relu()
    flat = y.contiguous().view(3, -1)
    z = m.convs[1](y.view(3, 2, 2, 5, 6).transpose(1, 2).reshape(IMAGES))
    z.view(-1)[::2] *= 2
    return F.dropout(m.bns[1](z).sin(), 0.5) + flat.view(IMAGES)


def reshapes_in_place(m, x):
    return m.unit(0, x).unsqueeze_(0).relu()


def sum_is_its_own_skip(m, x):
    total = x + m.linear(x)
    return m.ln(total) + total


def adds_to_an_alias(m, x):
    h = x.sin()
    total = h.contiguous()
    total += x
    return m.ln(total) + h.cos()


def changes_what_dropout_passed_on(m, x):
    y = m.unit(0, x)
    F.dropout2d(F.dropout(y, 0.5, training=False), 0.0)[:, 0] = 1
    return y.tanh()


def reads_without_grad(m, x):
    with torch.no_grad():
        teacher = m.unit(0, x)
    y = m.unit(1, x)
    with torch.no_grad():
        largest = y.abs().max()
    return y.sin() / largest + teacher


def views_what_grew_from_one_pixel(m, x):
    pooled = F.adaptive_avg_pool2d(m.unit(0, x), 1)
    return F.interpolate(pooled.detach(), (5, 6)).view(3, -1) + pooled.sum()


@pytest.mark.parametrize(
    "forward",
    [
        sum_is_its_own_skip,
        adds_to_an_alias,
        changes_what_dropout_passed_on,
        reads_without_grad,
        views_what_grew_from_one_pixel,
        read_twice,
        skip_changes_later,
        overwrites_its_skip,
        same_layer_twice,
        reads_running_mean,
        switches_mode,
        sum_changes_later,
        sum_read_first,
        views_images,
        reshapes_in_place,
    ],
)
def test_a_value_that_something_else_reads_or_changes(forward):
    assert ("NormkitNorm" in compared(forward)) == (
        forward not in (switches_mode, reshapes_in_place)
    )


def test_a_skip_changes_after_the_graph():
    def forward(m, x):
        skip = x.sin()
        y = F.silu(m.gn(x) + skip)
        torch._dynamo.graph_break()
        return skip.add_(y)

    assert compared(forward, fullgraph=False)["NormkitNorm"]


def changes_data(m, x):
    y = m.ln(x)
    y.data.clamp_(-0.5, 0.5)
    return m.linear(y)


def shift_changes_later(m, x):
    shift = x.mean(1, keepdim=True)
    return m.linear(F.layer_norm(x, (6,)) + shift) + shift.add_(1)


@pytest.mark.parametrize("forward", [changes_data, shift_changes_later])
def test_recomputing_leaves_what_changes(forward):
    assert compared(forward, TOKENS, RECOMPUTE)["NormkitNorm"]


@pytest.mark.parametrize(
    ("size", "groups", "turns"), [(3, 1, False), (3, 2, True), (3, 4, True), (1, 1, True)]
)
def test_only_grouped_and_pointwise_convolutions_run_channels_last(size, groups, turns):
    def pack(tensor):
        kept.append(tensor)
        return tensor

    convolution, kept = nn.Conv2d(4, 4, size, groups=groups), []
    run = compiled(nn.Sequential(convolution, nn.BatchNorm2d(4), nn.ReLU()).double())
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        assert run(torch.randn(IMAGES, dtype=torch.float64)).is_contiguous()
    assert any(not each.is_contiguous() for each in kept) == turns


@pytest.mark.parametrize("method", ["relu", "contiguous", "double"])
def test_a_returned_feature_map_has_a_gradient(method):
    """As Grad-CAM needs."""

    def forward(m, x):
        inner = m.unit(0, x).relu()
        features = getattr(inner, method)()
        return m.unit(1, features if method == "relu" else inner).relu(), features

    model, x = Model(forward), torch.randn(IMAGES, dtype=torch.float64)
    results = [run(x) for run in (compiled(model), model)]
    gradients = [torch.autograd.grad(y.sum(), features) for y, features in results]
    assert_close(*gradients, check_stride=True)


def test_gradients_keep_their_layout():
    """A gradient penalty and `parameters_to_vector` take a `view` of them."""

    def forward(m, inputs):
        x, summand, target = inputs
        target = target * 2
        target += m.unit(0, x)
        return m.unit(2, m.unit(1, x).sigmoid() + summand + target)

    model = Model(forward)
    inputs = [torch.randn(IMAGES, dtype=torch.float64, requires_grad=True) for _ in range(3)]
    leaves = *inputs, model.convs[1].weight
    results = [run(inputs).sin().sum() for run in (compiled(model), model)]
    assert_close(*(torch.autograd.grad(y, leaves) for y in results), check_stride=True)


def test_a_convolutions_input_changes_before_another_reads_it():
    def forward(m, x):
        y = m.unit(0, x)
        first = m.unit(1, y)
        y.relu_()
        return first + m.unit(2, y)

    model, x = Model(forward), torch.randn(IMAGES, dtype=torch.float64)
    with torch.no_grad():
        assert_close(compiled(model)(x), model(x))


def test_inference():
    model, x = Model(resnet).eval(), torch.randn(IMAGES, dtype=torch.float64)
    with torch.inference_mode(), torch.profiler.profile() as profile:
        y = compiled(model)(x)
    assert_close(y, model(x))
    names = [event.name for event in profile.events()]
    assert names.count("normkit::batch_norm") == 4


def test_autocast():
    model, x = Model(lambda m, x: m.unit(0, x).relu()).float(), torch.randn(IMAGES)
    with torch.autocast("cpu"), torch.no_grad():
        assert_close(compiled(model)(x), model(x), rtol=0.02, atol=0.02)


@pytest.mark.parametrize(("forward", "shape"), [(resnet, IMAGES), (transformer, TOKENS)])
def test_dynamic_shapes(forward, shape):
    def sized(m, x):
        y = forward(m, x)
        return y.reshape(y.size(0), -1)

    model = Model(sized)
    original, run = copy.deepcopy(model), compiled(model, dynamic=True, fullgraph=True)
    for batch, stance in ((7, "default"), (9, "fail_on_recompile")):
        x = torch.randn(batch, *shape[1:], dtype=torch.float64)
        with torch.compiler.set_stance(stance):
            ours, y = step(run, model, x)
        assert_close(ours, step(original, original, x)[0])
        assert operations(y)["NormkitNorm"] and "Relu" not in operations(y)


def test_graph_breaks_and_checkpoints():
    def forward(m, x):
        y = m.unit(0, x).relu()
        torch._dynamo.graph_break()
        return checkpoint(lambda h: m.ln(h).sin(), y, use_reentrant=False)

    found = compared(forward, options=RECOMPUTE, fullgraph=False)
    assert found["NormkitNorm"] == 2


def test_a_checkpoint_repeats_its_random_numbers():
    def forward(m, x):
        def inner(h):
            return F.dropout(m.ln(h).sin(), 0.5).sin()

        return checkpoint(lambda h: checkpoint(inner, h, **kind).sin(), x.sin(), **kind)

    kind = {"use_reentrant": False}
    assert compared(forward)["NormkitNorm"] == 1


@pytest.mark.parametrize("prepare", [lambda model: model, nkt.convert], ids=["plain", "converted"])
def test_a_checkpoint_around_a_batch_norm(prepare):
    def forward(m, x):
        return checkpoint(lambda h: m.unit(0, h).relu(), x, use_reentrant=False)

    plain, x = Model(lambda m, x: m.unit(0, x).relu()), torch.randn(IMAGES, dtype=torch.float64)
    model = prepare(copy.deepcopy(plain))
    model.formula = forward
    ours, theirs = step(compiled(model, fullgraph=True), model, x)[0], step(plain, plain, x)[0]
    assert_close(ours[:2], theirs[:2])
    assert_close(model.bns[0].state_dict(), plain.bns[0].state_dict())


def test_a_checkpoint_reads_a_buffer_that_changes_later():
    def forward(m, x):
        def inner(h):
            return m.unit(0, h).sin() * (m.bns[1].num_batches_tracked >= 0)

        return m.unit(1, checkpoint(inner, x, use_reentrant=False))

    model, x = Model(forward), torch.randn(IMAGES, dtype=torch.float64)
    assert_close(*(step(run, model, x)[0][:2] for run in (compiled(model), model)))


def test_a_checkpoint_refuses_a_buffer_that_changed_outside_the_graph():
    """Eager mode repeats the pass with the new value, and so gives another function's gradient."""

    def forward(m, x):
        return checkpoint(lambda h: (h + m.bns[0].running_var[0]).sin(), x, use_reentrant=False)

    model, x = Model(forward), torch.randn(IMAGES, dtype=torch.float64, requires_grad=True)
    y = compiled(model)(x)
    model.bns[0].running_var.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_normkits_own_functions_take_the_direct_route():
    def forward(m, x):
        y, total = nk.add_layer_norm(x, x.sin(), m.ln.weight, m.ln.bias)
        return nk.layer_norm(y + total, m.ln.weight, m.ln.bias)

    for options in (None, RECOMPUTE):
        assert compared(forward, TOKENS, options)["NormkitNorm"] == 2


def kept_bytes(model, run, x):
    return saved_bytes(Network(model, lambda run: run(x).sum()), run)[0]


def test_recomputing_keeps_no_output_and_gives_the_same_bits():
    model, x = Model(resnet), torch.randn(8, 4, 32, 32, dtype=torch.float64)
    keeping, recomputing = compiled(model), compiled(model, RECOMPUTE)
    results = [step(run, model, x)[0][:2] for run in (keeping, recomputing)]
    assert_close(*results, rtol=0, atol=0)
    # The input, in both layouts, and each convolution's result; without it, three outputs too.
    images = [kept_bytes(model, run, x) // x.nbytes for run in (model, keeping, recomputing)]
    assert images[0] >= images[1] == images[2] + 3


def test_recomputing_frees_all_and_notices_changes():
    model, x = Model(resnet), torch.randn(IMAGES, dtype=torch.float64)
    run, kept = compiled(model, RECOMPUTE), []

    def pack(tensor):
        kept.append(weakref.ref(tensor := tensor.clone().detach()))
        return tensor

    run(x)
    gc.disable()
    try:
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            loss = run(x).sum()
        loss.backward()
        assert kept and not any(tensor() is not None for tensor in kept)
    finally:
        gc.enable()
    loss = run(x).sum()
    with torch.no_grad():
        model.bns[0].bias += 1
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def test_recomputing_inside_a_checkpoint_and_twice_differentiated():
    model, x = Model(resnet), torch.randn(IMAGES, dtype=torch.float64)
    run = compiled(model, RECOMPUTE)

    def penalty(run):
        def forward(x):
            y = checkpoint(run, x, use_reentrant=False)
            return torch.autograd.grad(y.sin().sum(), x, create_graph=True)[0]

        return step(forward, model, x)[0][:2]

    assert_close(penalty(run), penalty(model))


@pytest.mark.parametrize("options", [{"then": "nothing"}, {"recompute": "yes"}, {"other": 1}])
def test_bad_options(options):
    with pytest.raises(Exception, match=r"option .*: expected"):
        compiled(nn.LayerNorm(6), options)(torch.randn(6))


def diffusion(m, x):
    return F.silu(m.gn(m.convs[1](F.silu(m.gn(m.convs[0](x))))))


@pytest.mark.thorough
@pytest.mark.parametrize("recompute", [False, True])
def test_then_inductor(recompute):
    options = {"then": "inductor", "recompute": recompute}
    compared(resnet, options=options, prepare=nkt.convert)
    model, x = nkt.convert(Model(diffusion)), torch.randn(4, 4, 32, 32, dtype=torch.float64)
    assert kept_bytes(model, compiled(model, options), x) // x.nbytes == 4 - recompute


def test_inductor_gets_a_batch_norm_that_it_can_fold(monkeypatch):
    def lookup(name):
        from torch.fx.experimental.proxy_tensor import make_fx

        return lambda graph, inputs: graphs.append(make_fx(graph)(*inputs)) or graph

    graphs, model = [], nkt.convert(Model(resnet).eval())
    run = compiled(model, {"then": "inductor"})
    monkeypatch.setattr(torch._dynamo, "lookup_backend", lookup)
    with torch.no_grad():
        assert_close(run(x := torch.randn(IMAGES, dtype=torch.float64)), model(x))
    assert "normkit" not in graphs[0].code and "batch_norm" in graphs[0].code
