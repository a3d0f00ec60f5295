"""A converted model is still the user's model to PyTorch's tools and to those built on them."""

import copy
import subprocess
import sys

import pytest
import torch
from torch import fx, nn
from torch.ao import quantization
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import normkit.torch as nkt
from tests.torch_adapter.graphs import runs_on_kernels
from tests.torch_adapter.test_formulas import layer_of, llama

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")


def network():
    layers = nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), nn.ReLU(), nn.LayerNorm(6), layer_of(llama)
    return nkt.convert(nn.Sequential(*layers).eval()), torch.randn(2, 3, 5, 6)


def test_opacus_refuses_and_replaces_a_batch_norm():
    from opacus.validators import ModuleValidator

    model = nkt.convert(nn.Sequential(nn.BatchNorm1d(4, track_running_stats=False)))
    assert not ModuleValidator.is_valid(model)
    assert type(ModuleValidator.fix(model)[0]) is nn.GroupNorm


def test_opacus_judges_normkits_own_classes_as_pytorchs():
    from opacus.validators import ModuleValidator

    for kind in (nkt.BatchNorm1d, nkt.BatchNorm2d, nkt.BatchNorm3d, nkt.SyncBatchNorm):
        model = nn.Sequential(kind(4, track_running_stats=False))
        assert not ModuleValidator.is_valid(model)
        assert type(ModuleValidator.fix(model)[0]) is nn.GroupNorm
    tracking = nkt.InstanceNorm2d(4, affine=True, track_running_stats=True, activation="relu")
    assert not ModuleValidator.is_valid(tracking)
    assert ModuleValidator.is_valid(ModuleValidator.fix(tracking))
    with pytest.raises(TypeError, match="would drop the activation"):
        ModuleValidator.fix(nkt.BatchNorm2d(4, activation="relu"))


def test_opacus_gets_no_argument_that_its_gradients_would_leave_out():
    from opacus import GradSampleModule

    class Subclass(nn.LayerNorm):
        def forward(self, x):
            return super().forward(x)

    x, mask = torch.randn(2, 4, 4), torch.ones(2, 4, dtype=torch.bool)
    for library in (nn, nkt):
        kinds = library.LayerNorm(4), library.RMSNorm(4), library.GroupNorm(2, 4)
        for layer in (*kinds, library.InstanceNorm1d(4, affine=True), Subclass(4)):
            with pytest.raises(TypeError, match="Opacus would leave the mask out"):
                GradSampleModule(nkt.convert(layer))(x, mask=mask)
    private = GradSampleModule(nkt.LayerNorm(4, activation="relu"))
    with pytest.raises(TypeError, match="Opacus would leave the skip out"):
        private(x, skip=x)
    assert private.eval()(x, skip=x).min() == 0


@pytest.mark.parametrize(
    "build",
    [
        lambda library: library.LayerNorm(4),
        lambda library: library.GroupNorm(2, 4),
        lambda library: library.InstanceNorm1d(4, affine=True),
    ],
)
def test_opacus_gets_each_examples_gradient_from_expanded_weights(build):
    from opacus.grad_sample import GradSampleModuleExpandedWeights

    (x, dy), layers = torch.randn(2, 3, 4, 4), (build(nn), nkt.convert(build(nn)), build(nkt))
    for layer in layers:
        GradSampleModuleExpandedWeights(layer)(x).backward(dy)
        torch.testing.assert_close(layer.weight.grad_sample, layers[0].weight.grad_sample)


@pytest.mark.parametrize("kind", [nn.LayerNorm, nkt.LayerNorm, nkt.BatchNorm1d])
def test_fx_applies_a_hook_and_a_subclass_once(kind):
    class Shifted(kind):
        def forward(self, x):
            return super().forward(x) + 10

    hooked, x = kind(4), torch.randn(3, 4)
    hooked.register_forward_hook(lambda _, inputs, y: y + 10)
    for model in (nn.Sequential(hooked), nn.Sequential(Shifted(4)), Shifted(4)):
        traced = fx.symbolic_trace(nkt.convert(model))
        for training in (True, False):
            assert_close(traced.train(training)(x), model.train(training)(x))


def test_fx_traces_a_bare_layer():
    for layer in (nkt.convert(nn.LayerNorm(4)), nkt.LayerNorm(4)):
        traced = fx.symbolic_trace(layer, concrete_args={"mask": None, "skip": None})
        x = torch.randn(3, 4)
        assert_close(traced(x, *[None] * isinstance(layer, nkt.LayerNorm)), layer(x))


@pytest.mark.parametrize(
    "record",
    [
        lambda model, x: fx.symbolic_trace(model),
        lambda model, x: make_fx(model)(x),
        lambda model, x: torch.export.export(model, (x,)).module(),
        lambda model, x: torch.export.export(model, (x,), strict=True).module(),
    ],
    ids=["fx", "make_fx", "export", "strict export"],
)
def test_a_recorded_program_has_pytorchs_operators(record):
    model, x = network()
    program = record(model, x)
    assert "normkit" not in program.code and "rsqrt" in program.code
    assert_close(program(x), model(x))


@pytest.mark.parametrize(
    "make", [lambda: nkt.convert(nn.BatchNorm1d(1)), lambda: nkt.BatchNorm1d(1)]
)
def test_an_exported_batch_norm_moves_to_evaluation(make):
    from torchao.quantization.pt2e import move_exported_model_to_eval

    x = torch.tensor([[9.0], [11.0]])
    program = torch.export.export(nn.Sequential(make()), (x,)).module()
    assert_close(move_exported_model_to_eval(program)(x), x, rtol=1e-4, atol=0)


@pytest.mark.thorough
def test_onnx_export_of_an_exported_program():
    model, x = network()
    exported = torch.onnx.export(torch.export.export(model, (x,)), verbose=False)
    assert "LayerNormalization" in {node.op_type for node in exported.model_proto.graph.node}


@pytest.mark.thorough
def test_an_aot_inductor_package_runs_without_normkit(tmp_path):
    model, x = network()
    program = torch.export.export(model, (x,))
    torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "model.pt2"))
    torch.save(x, tmp_path / "x.pt")
    script = (
        "import sys, torch; sys.modules['normkit'] = None; "
        "torch.save(torch._inductor.aoti_load_package('model.pt2')(torch.load('x.pt')), 'y.pt')"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert_close(torch.load(tmp_path / "y.pt"), model(x))


@pytest.mark.thorough
def test_inductors_freezing_folds_a_batch_norm():
    from torch._dynamo.utils import counters

    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU()
    model, x = nkt.convert(nn.Sequential(*layers)), torch.randn(2, 3, 5, 6)
    model(x)
    torch.compiler.reset()
    run = torch.compile(model.eval(), backend="normkit", options={"then": "inductor"})
    before = counters["inductor"]["binary_folding"]
    with torch.no_grad(), torch._inductor.config.patch(freezing=True):
        assert_close(run(x), model(x))
    assert counters["inductor"]["binary_folding"] > before


def test_static_quantization():
    layers = quantization.QuantStub(), nn.LayerNorm(6), quantization.DeQuantStub()
    model, x = nkt.convert(nn.Sequential(*layers).eval()), torch.randn(8, 6)
    model.qconfig = quantization.default_qconfig
    (prepared := quantization.prepare(model))(x)
    assert_close(quantization.convert(prepared)(x), model(x), rtol=0, atol=0.2)


def test_a_batch_norm_folds_into_its_convolution():
    from torch.ao.quantization.quantize_fx import fuse_fx

    model, x = network()
    for fused in (quantization.fuse_modules(model, ["0", "1"]), fuse_fx(copy.deepcopy(model))):
        assert not any(isinstance(each, nn.BatchNorm2d) for each in fused.modules())
        assert_close(fused(x), model(x))


@pytest.mark.thorough
def test_pt2e_folds_a_batch_norm():
    from torchao.quantization.pt2e.quantize_pt2e import prepare_pt2e
    from torchao.quantization.pt2e.quantizer.x86_inductor_quantizer import X86InductorQuantizer

    model, x = network()
    prepared = prepare_pt2e(torch.export.export(model, (x,)).module(), X86InductorQuantizer())
    assert "batch_norm" not in prepared.code


@pytest.mark.parametrize("first", [True, False], ids=["convert first", "offload first"])
def test_offloading(first):
    from accelerate import cpu_offload

    model, x = network()
    expected = model(x)
    if not first:
        nkt.revert(model)
    nkt.convert(cpu_offload(model, "cpu"))
    assert model[3].weight.is_meta and set(nkt.report(model).values()) == {"swapped"}
    with torch.profiler.profile() as profile:
        assert_close(model(x), expected)
    assert sum(event.name.startswith("normkit::") for event in profile.events()) == 3
    assert_close(y := nkt.revert(model)(x.requires_grad_()), expected)
    assert not runs_on_kernels(y)


@pytest.fixture
def one_rank():
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    yield
    torch.distributed.destroy_process_group()


@pytest.mark.parametrize("first", [True, False], ids=["convert first", "shard first"])
def test_fsdp_and_ddp(first, monkeypatch, request):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if torch.backends.mps.is_built() else "lo")
    request.getfixturevalue("one_rank")
    model, x = network()
    plain = nkt.revert(copy.deepcopy(model))
    plain(x).square().sum().backward()
    parallel = nn.parallel.DistributedDataParallel(copy.deepcopy(model))
    if not first:
        nkt.revert(model)
    for part in (model[3], model[4], model):
        fully_shard(part, mesh=init_device_mesh("cpu", (1,)))
    for run, own in ((nkt.convert(model), model), (parallel, parallel.module)):
        (y := run(x)).square().sum().backward()
        assert runs_on_kernels(y) and set(nkt.report(own).values()) == {"swapped"}
        gradient = own[4].weight.grad
        assert_close(gradient.full_tensor() if own is model else gradient, plain[4].weight.grad)
