"""`torch.compile`, `torch.export` and the operators behind them."""

import copy
import io
import shutil
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import normkit as nk
import normkit.torch as nkt


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def compiled(function, **options):
    return torch.compile(function, fullgraph=True, **{"backend": "aot_eager"} | options)


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.batch, self.group = nkt.BatchNorm1d(6, momentum=None), nkt.GroupNorm(2, 6)
        self.instance = nkt.InstanceNorm1d(6, track_running_stats=True)
        self.channel, self.rms = nkt.LayerNorm(6, axis=1), nkt.RMSNorm(6)

    def forward(self, x, mask):
        h = self.channel(self.group(self.batch(x, mask).relu_()).sin())
        y, total = nk.add_layer_norm(self.instance(h).mT, x.mT, dropout=0.25, seed=7, mask=mask)
        return self.rms(y) + total


def batch(size, length, device="cpu"):
    x = torch.randn(size, 6, length, device=device, requires_grad=True)
    return x, (torch.rand(size, length, device=device) > 0.2).long()


def step(model, x, mask):
    y = model(x, mask)
    return y, torch.autograd.grad(y.sin().sum(), [x, *model.parameters()]), list(model.buffers())


def test_one_graph_trains_on_every_size(device):
    eager = Network().to(device)
    # Inductor's C++ takes a minute to build on a small machine.
    compiler = "aot_eager" if device == "cpu" else "inductor"
    optimized = compiled(copy.deepcopy(eager), dynamic=True, backend=compiler)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for shape in ((4, 9), (7, 11)):
            arguments = batch(*shape, device)
            assert_close(step(optimized, *arguments), step(eager, *arguments), atol=1e-4, rtol=1e-4)


@pytest.mark.skipif(
    sys.platform == "win32" and not shutil.which("cl"), reason="Inductor needs a C++ compiler"
)
def test_inductor_gets_the_layouts_that_it_was_promised():
    def function(x, weight):
        return nk.layer_norm(nk.group_norm(nk.batch_norm(x, weight), 2), axis=1)

    x = torch.randn(3, 6, 4, 5).to(memory_format=torch.channels_last).requires_grad_()
    results = [
        (y := run(x, torch.ones(6)), torch.autograd.grad(y, x, x.detach().sin()))
        for run in (compiled(function, backend="inductor"), function)
    ]
    assert_close(*results, check_stride=True, atol=0, rtol=0)


def test_options_that_change_between_calls():
    def function(x, groups, eps, seed):
        y = nk.group_norm(x, groups, eps=eps)
        return nk.add_rms_norm(y, x, dropout=0.5, seed=seed)

    optimized, x = compiled(function), torch.randn(2, 6, 5)
    for options in ((1, 0.1, 1), (2, 0.2, 2), (3, 0.3, 3), (3, 0.3, 4)):
        assert_close(optimized(x, *options), function(x, *options))


def test_compiled_dropout_follows_manual_seed(device):
    optimized = compiled(lambda x: nk.add_layer_norm(x, x * 0, dropout=0.5)[1])
    x = torch.ones(4, 50, device=device, requires_grad=True)
    totals = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        totals.append(optimized(x))
    assert torch.equal(totals[0], totals[1]) and not torch.equal(totals[0], totals[2])
    assert torch.equal(torch.autograd.grad(totals[0].sum(), x)[0], totals[0])


def test_twins_moments_and_out():
    def function(x, weight, out):
        y, saved = nk.group_norm_forward(x, 2, weight)
        g = nk.backward(y.sin(), saved)
        return nk.rms_norm(y, out=out), g.x, g.weight, saved.moments.var, nk.moments(x, 0).mean

    x, weight, outs = torch.randn(3, 6, 5), torch.randn(6), torch.zeros(2, 3, 6, 5)
    assert_close(compiled(function)(x, weight, outs[0]), function(x, weight, outs[1]))
    assert_close(*outs)


def test_compiled_transforms():
    gradients = torch.vmap(torch.func.grad(lambda x: nk.layer_norm(x).sin().sum()))
    x = torch.randn(3, 4, 5)
    assert_close(compiled(gradients)(x), gradients(x))


def test_backward_of_an_eager_call_inside_a_compiled_function():
    x = torch.randn(4, 5, requires_grad=True)
    loss = nk.layer_norm(x).sin().sum()
    (expected,) = torch.autograd.grad(loss, x, retain_graph=True)
    torch.compile(lambda: loss.backward(), backend="aot_eager")()
    assert torch.equal(x.grad, expected)


@pytest.mark.thorough
def test_first_use_is_inside_compile():
    code = """if True:
        import normkit as nk, torch
        torch._dynamo.config.error_on_recompile = True
        function = torch.compile(lambda x: nk.layer_norm(x), fullgraph=True, backend="aot_eager")
        x = torch.randn(4, 5)
        assert torch.equal(function(x), nk.layer_norm(x))
        nk.layer_norm([1.0, 2.0])
        function(x)
    """
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("strict", [False, True])
def test_export(strict):
    model = Network().eval()
    sizes = {0: torch.export.Dim("size", min=2)}
    program = torch.export.export(model, batch(4, 9), dynamic_shapes=(sizes, sizes), strict=strict)
    assert "normkit.norm" in str(program.run_decompositions({}).graph)
    torch.export.save(program, file := io.BytesIO())
    loaded, arguments = torch.export.load(file).module(), batch(7, 9)
    assert_close(step(loaded, *arguments)[:2], step(model, *arguments)[:2])
    with pytest.raises(NotImplementedError, match="only reverse-mode"):
        torch.func.jvp(lambda x: loaded(x, arguments[1]), arguments[:1], arguments[:1])


def test_rows_whose_number_depends_on_data():
    def function(x):
        return nk.layer_norm(x[x[:, 0] > 0])

    x = torch.randn(9, 5)
    assert_close(compiled(function)(x), function(x))


@pytest.mark.parametrize("name", ["layer_norm", "batch_norm", "group_norm", "add_rms_norm"])
def test_opcheck(device, name):
    x = torch.randn(3, 5, 4, device=device).mT.requires_grad_()
    weight, bias = (torch.randn(4, device=device, requires_grad=True) for _ in range(2))
    mask, fused = torch.rand(3, 5, device=device) > 0.3, name.startswith("add")
    residual = torch.randn_like(x, requires_grad=True) if fused else None
    seed = torch.tensor(3) if fused else None
    options = name, [1], 2 if name == "group_norm" else 1, 1e-5, 0.25 * fused
    arguments = x, weight, bias, mask, residual, None, None, seed, *options
    torch.library.opcheck(torch.ops.normkit.norm.default, arguments)

    arguments = [a.detach() if isinstance(a, torch.Tensor) else a for a in arguments]
    y, _, stats, _ = torch.ops.normkit.norm(*arguments)
    arguments = y, None, stats, [0, 2, 1], *arguments
    checks = "test_schema", "test_faketensor"
    torch.library.opcheck(torch.ops.normkit.norm_backward.default, arguments, test_utils=checks)
