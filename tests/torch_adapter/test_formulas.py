"""`convert` finds a norm by what it computes, and leaves each look-alike as it is."""

import copy
import random
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import normkit.torch as nkt
from tests.torch_adapter.graphs import operations, runs_on_kernels, step

pytestmark = pytest.mark.filterwarnings("ignore:convert changed nothing")
EPS = 0.1  # large, so that its place matters


def layer_of(forward):
    layer = type("CustomNorm", (nn.Module,), {"forward": forward})()
    layer.weight, layer.bias = (nn.Parameter(torch.randn(6)) for _ in range(2))
    layer.register_buffer("mean", torch.randn(6))
    layer.register_buffer("var", torch.rand(6))
    layer.eps, layer.config, layer.act = EPS, SimpleNamespace(eps=EPS), nn.ReLU()
    return layer


def compared(forward, shape=(2, 3, 6)):
    """The converted layer and its result, once that is known to be the layer's own."""
    original, x = layer_of(forward), torch.randn(shape) + 1
    converted = nkt.convert(copy.deepcopy(original))
    (ours, y), (theirs, expected) = (step(each, each, x) for each in (converted, original))
    assert_close(ours, theirs, rtol=1e-4, atol=1e-4)
    assert y.stride() == expected.stride()
    return converted, y


def mean(x):
    return x.mean(-1, keepdim=True)


def rms(x, eps=EPS):
    return x * torch.rsqrt(mean(x**2) + eps)


def llama(self, x):
    h = x.to(torch.float32)
    h = h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + self.eps)
    return self.weight * h.to(x.dtype)


def gemma(self, x):
    return (rms(x.float()) * (1.0 + self.weight.float())).type_as(x)


def by_var_mean(self, x):
    var, center = torch.var_mean(x, -1, correction=0, keepdim=True)
    return (x - center) * (var + EPS).rsqrt() * self.weight + self.bias


def in_place(self, x):
    h = x - mean(x)
    return (h / mean(h * h).add_(EPS).sqrt_()).mul_(self.weight).add_(self.bias)


def channels_first(self, x):
    h = x - x.mean(1, keepdim=True)
    h = h / torch.sqrt(h.pow(2).mean(1, keepdim=True) + self.eps)
    return self.weight[:, None, None] * h + self.bias[:, None, None]


def permuting(self, x):
    return F.layer_norm(x.permute(0, 2, 3, 1), (6,), self.weight, self.bias).permute(0, 3, 1, 2)


def frozen(self, x):
    own = self.weight.detach(), self.bias.detach(), self.mean, self.var
    weight, bias, center, var = (each.reshape(1, -1, 1, 1) for each in own)
    scale = weight * (var + self.eps).rsqrt()
    return x * scale + (bias - center * scale)


NORMS = {
    "llama": llama,
    "gemma": gemma,
    "weight first": lambda s, x: s.weight * x * (mean(x.square()) + EPS) ** -0.5,
    "one over": lambda s, x: x * (1 / (EPS + mean(x * x)).sqrt()) * s.weight,
    "centered twice": lambda s, x: (
        (x - mean(x)) / (mean((x - mean(x)) ** 2) + s.config.eps).sqrt() * s.weight + s.bias
    ),
    "var": lambda s, x: (
        (x - mean(x)) / (x.var(-1, unbiased=False, keepdim=True) + EPS).sqrt() * s.weight + s.bias
    ),
    "var_mean": by_var_mean,
    "in place": in_place,
    "two scales": lambda s, x: F.layer_norm(x, (6,), s.weight, s.bias) * s.mean + s.var,
    "activation": lambda s, x: s.act(F.layer_norm(x, x.shape[-1:], s.weight, s.bias)),
}


@pytest.mark.parametrize("name", NORMS)
def test_a_norm_becomes_one_call(name):
    layer, y = compared(NORMS[name])
    assert nkt.report(layer) == {"": "swapped"}
    assert "Normkit" in y.grad_fn.name()


@pytest.mark.parametrize("forward", [channels_first, permuting, frozen])
def test_a_norm_of_images(forward):
    _, y = compared(forward, (2, 6, 3, 4))
    assert runs_on_kernels(y) and not {"Mul", "NativeLayerNorm"} & operations(y).keys()


def test_a_frozen_norm_keeps_no_input():
    layer, kept = nkt.convert(layer_of(frozen)), []
    with torch.autograd.graph.saved_tensors_hooks(kept.append, lambda _: None):
        assert runs_on_kernels(layer(torch.randn(2, 6, 3, 4, requires_grad=True)))
    assert not kept


@pytest.mark.parametrize("channels", [2, 3, 5])
def test_a_frozen_norm_of_any_width(channels):
    layer = layer_of(frozen)
    layer.weight, layer.bias = map(nn.Parameter, torch.randn(2, channels))
    layer.mean, layer.var = torch.rand(2, channels)
    assert nkt.report(nkt.convert(layer)) == {"": "swapped"}


def changes_its_input(self, x):
    x = x * 1
    root = (mean(x**2).detach() + EPS).rsqrt()
    return x.add_(1) * root


def changes_a_copy(self, x):
    wide = x.double()
    wide.mul_(3)
    return rms(wide).float()


def counts(self, x):
    self.eps += 0.0
    return rms(x)


def without_grad(self, x):
    with torch.no_grad():
        root = (mean(x**2) + EPS).rsqrt()
    return x * root


def with_statistic(self, x):
    square = mean(x**2)
    return x * (square + EPS).rsqrt() + square


def asserts_its_rank(self, x):
    torch._assert(x.ndim == 4, "expected images")
    return x / (mean(x**2).sqrt() + EPS)


def test_the_report_gives_the_reason_that_matters():
    class Adaptive_norm(nn.Linear):
        def forward(self, x):
            return F.normalize(x)

    class AdaGroupNorm(nn.Sequential):
        def forward(self, x, condition):
            return F.group_norm(x, 2) * self[0](condition)

    layers = layer_of(asserts_its_rank), Adaptive_norm(6, 6), AdaGroupNorm(nn.Linear(6, 6))
    found = nkt.report(nn.Sequential(*layers))
    assert "eps" in found["0"] and "none of" in found["1"] and "back end" in found["2"]


def swallows_errors(self, x):
    try:
        large = bool(x.max() > 0)
    except Exception:
        large = False
    return rms(x) * (2 if large else 1)


LOOK_ALIKES = {
    "eps outside": (lambda s, x: x / (mean(x**2).sqrt() + EPS), "eps"),
    "eps twice": (lambda s, x: x / ((mean(x**2) + EPS).sqrt() + EPS), "root alone"),
    "unbiased": (lambda s, x: (x - mean(x)) / (x.var(-1, keepdim=True) + EPS).sqrt(), "unbiased"),
    "uncentered": (lambda s, x: x / (x.var(-1, False, True) + EPS).sqrt(), "very tensor"),
    "detached": (lambda s, x: x * (mean(x**2).detach() + EPS).rsqrt(), "no plain variance"),
    "detached input": (lambda s, x: x * (mean(x.detach() ** 2) + EPS).rsqrt(), "very tensor"),
    "clamp for eps": (lambda s, x: x * mean(x**2).clamp(min=EPS).rsqrt(), "eps"),
    "clamp that is idle": (lambda s, x: x * (mean(x**2).clamp(max=1e9) + EPS).rsqrt(), "no plain"),
    "sum": (lambda s, x: x * ((x**2).sum(-1, keepdim=True) + EPS).rsqrt(), "no plain variance"),
    "cubes": (lambda s, x: x * (mean(x.abs() ** 3) + EPS).rsqrt(), "no plain variance"),
    "times the root": (lambda s, x: x * (mean(x**2) + EPS).sqrt(), "root alone"),
    "alpha": (lambda s, x: x * mean(x**2).add(EPS, alpha=2).rsqrt(), "eps"),
    "rounded": (lambda s, x: x * (mean(x**2).half().float() + EPS).rsqrt(), "rounds"),
    "values": (lambda s, x: rms(x) if x.abs().max() < 1e6 else x, "branches on the values"),
    "chance": (lambda s, x: rms(x) if random.random() < 2 else x, "calls random"),
    "swallowed": (swallows_errors, "branches on the values"),
    "changed input": (changes_its_input, "no plain variance"),
    "side effect": (counts, "sets the attribute `eps`"),
    "no_grad": (without_grad, "calls no_grad"),
    "shared statistic": (with_statistic, "something else reads"),
}


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_a_look_alike_is_left_and_reported(name):
    forward, reason = LOOK_ALIKES[name]
    layer, y = compared(forward)
    assert not runs_on_kernels(y)
    assert reason in nkt.report(layer)[""]


@pytest.mark.parametrize(
    "forward",
    [
        changes_a_copy,
        lambda s, x: rms(x - x.mean(0, keepdim=True)),
        lambda s, x: rms(x - mean(x).detach()),
        lambda s, x: rms(x).half().float() * s.weight,
        lambda s, x: rms(x).clamp(-1, 1) * s.weight,
        lambda s, x: (rms(x) + s.bias) * s.weight,
        lambda s, x: s.bias - rms(x),
    ],
)
def test_only_the_part_that_is_a_norm_is_taken(forward):
    assert runs_on_kernels(compared(forward)[1])


SCALE = [1.0]


def moody(self, x):
    if x.ndim == 2 or x.shape[1] == 7:
        return x * self.weight
    h = rms(x, self.eps + self.config.eps) * self.weight * SCALE[0]
    return self.act(h) if self.training and torch.is_grad_enabled() else h


def test_whatever_the_code_reads_may_change_later(monkeypatch):
    layer, x = nkt.convert(layer_of(moody)), torch.randn(2, 3, 6, requires_grad=True)

    def check(x=x, kernels=True):
        assert_close(y := layer(x), type(layer).forward(layer, x))
        assert runs_on_kernels(y) == kernels

    check()
    check(x[0], kernels=False)
    assert "none of" in nkt.report(layer)[""]
    check(torch.randn(2, 7, 6), kernels=False)
    check(x[..., :1])  # the weight broadcasts it
    changes = [
        lambda: setattr(layer, "eps", 2.0),
        lambda: setattr(layer.config, "eps", 3.0),
        lambda: setattr(layer, "weight", nn.Parameter(torch.randn(3, 1))),
        lambda: monkeypatch.setitem(globals(), "SCALE", [2.0]),
        lambda: SCALE.__setitem__(0, 3.0),
        lambda: monkeypatch.setitem(globals(), "mean", lambda x: x.mean(1, keepdim=True)),
        lambda: setattr(layer, "act", nn.Tanh()),
        layer.eval,
        layer.train,
        lambda: monkeypatch.setattr(type(layer), "forward", llama),
    ]
    for change in changes:
        change()
        check()


def test_hooks_inside_and_side_effects_still_happen():
    seen = []

    def logging(self, x):
        if not self.training:
            seen.append(x)
        return self.act(rms(x))

    layer, x = nkt.convert(layer_of(logging)), torch.randn(2, 6, requires_grad=True)
    assert runs_on_kernels(layer(x))
    assert_close(layer.eval()(x), rms(x).relu())
    assert len(seen) == 1 and seen[0] is x
    layer.train().act.register_forward_hook(lambda _, inputs, y: y + 10)
    assert_close(layer(x), rms(x).relu() + 10)


def test_an_attribute_that_keeps_changing_ends_the_reading():
    layer, x = nkt.convert(layer_of(llama)), torch.randn(2, 6)
    for count in range(1, 70):
        layer.eps = float(count)
        assert_close(layer(x), llama(layer, x))
    assert "keep changing" in nkt.report(layer)[""]


def test_one_reading_serves_all_lengths():
    layer = nkt.convert(layer_of(NORMS["activation"]))
    assert all(runs_on_kernels(layer(torch.randn(2, length, 6))) for length in range(2, 80))


@pytest.mark.parametrize("forward", [llama, gemma])
@pytest.mark.parametrize("weight", [torch.float32, torch.bfloat16])
def test_result_dtypes(forward, weight):
    layer, x = nkt.convert(layer_of(forward).to(weight)), torch.randn(2, 6).bfloat16()
    with torch.no_grad():
        assert_close(layer(x), forward(layer, x), rtol=0.02, atol=0.02)
    assert nkt.report(layer) == {"": "swapped"}


def test_autocast_may_start_later():
    def forward(self, x):
        return rms((x @ torch.diag(self.var)).float())

    layer, x = nkt.convert(layer_of(forward)), torch.randn(2, 6, requires_grad=True)
    for enabled in (False, True, False):
        with torch.autocast("cpu", enabled=enabled):
            assert_close(y := layer(x), forward(layer, x))
        assert runs_on_kernels(y)


def test_a_parametrized_weight_that_is_read_twice():
    class Casting(nn.LayerNorm):
        def forward(self, x):
            return F.layer_norm(x.to(self.weight.dtype), (6,), self.weight, self.bias)

    layer, x = Casting(6), torch.randn(2, 6)
    expected = nn.utils.parametrize.register_parametrization(layer, "weight", nn.Softplus())(x)
    assert_close(y := nkt.convert(layer)(x), expected)
    assert runs_on_kernels(y)


def by_given_statistics(self, x):
    return (x - self.mean[:, None]) / (self.var[:, None] + EPS).sqrt() * self.weight[:, None]


@pytest.mark.parametrize("forward", [NORMS["centered twice"], by_given_statistics])
def test_the_input_may_change_where_the_formula_allowed_it(forward):
    def block(x):
        h = x * 1
        h += layer(h)
        return h

    original, x = layer_of(forward), torch.randn(2, 6, 6)
    results = []
    for layer in (nkt.convert(copy.deepcopy(original)), original):
        results.append(step(block, layer, x)[0])
    assert_close(*results)


def test_a_mask_reaches_the_norm():
    def transposing(self, x):
        return F.batch_norm(x.transpose(1, 2), None, None, self.weight, self.bias, True).mT

    layer, x = nkt.convert(layer_of(transposing)), torch.randn(2, 3, 6)
    mask = torch.tensor([[1, 1, 0], [1, 0, 0]]).bool()
    expected = F.batch_norm(x[mask], None, None, layer.weight, layer.bias, True)
    for each in (mask, mask[..., None]):
        y = layer(x, mask=each)
        assert_close(y[mask], expected)
        assert not y[~mask].any()
    with pytest.raises(TypeError, match="takes no mask"):
        nkt.convert(layer_of(lambda s, x: rms(x.sin())))(x, mask=mask)
    own = nkt.convert(layer_of(lambda s, x, mask=None: rms(x) + (0 if mask is None else 10)))
    assert_close(own(x, mask=mask), rms(x) + 10)


def test_a_first_call_inside_a_checkpoint_and_a_mode():
    def run(x):
        with FlopCounterMode(display=False):
            return checkpoint(layer, x, use_reentrant=False)

    layer, x = nkt.convert(layer_of(llama)), torch.randn(2, 3, 6)
    assert_close(step(run, layer, x)[0], step(lambda x: llama(layer, x), layer, x)[0])


def test_torch_compile_runs_the_kernels_and_guards_the_attributes():
    graphs = []
    layer, x = nkt.convert(layer_of(moody)), torch.randn(2, 3, 6)
    compiled = torch.compile(layer, backend=lambda g, _: graphs.append(g) or g, fullgraph=True)
    for eps, x in ((EPS, x), (5.0, x), (5.0, torch.randn(2, 4, 6))):  # noqa: B020
        layer.config.eps = eps
        assert_close(y := compiled(x), moody(layer, x))
        assert runs_on_kernels(y)
    assert not any("rsqrt" in graph.code for graph in graphs)
