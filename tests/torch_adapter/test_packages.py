"""The norms of transformers, timm, torchvision and diffusers, from those packages themselves."""

import copy
import importlib
import inspect
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import normkit.torch as nkt
from tests.benchmarks.zoo import networks
from tests.torch_adapter.graphs import operations, runs_on_kernels

pytestmark = pytest.mark.filterwarnings("ignore:convert changed nothing")
WIDTH = 6
NORM_CLASS = re.compile(r"^class (\w*Norm(?:\dd|1P|Activation|Gated)?)\(.*?(?=^\S)", re.M | re.S)


class AnyConfig:
    def __getattr__(self, name):
        return value_for(name)


def value_for(name):
    if "config" in name:
        return AnyConfig()
    return 1e-5 if "eps" in name else "relu" if "act" in name else 2 if "groups" in name else WIDTH


def needed(function):
    _, *parameters = inspect.signature(function).parameters.values()
    return [
        p.name for p in parameters if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD
    ]


def norm_classes():
    """Each is run from its source where that suffices, as importing every model takes minutes."""
    import transformers

    for path in sorted(Path(transformers.__file__).with_name("models").rglob("modeling_*.py")):
        for found in NORM_CLASS.finditer(path.read_text("utf-8")):
            scope = {"__name__": path.stem, "torch": torch, "nn": nn, "F": F}
            if re.search(r"ACT2FN|_autocast|@deprecate", found[0]):
                module = f"transformers.models.{path.parent.name}.{path.stem}"
                yield getattr(importlib.import_module(module), found[1])
            elif re.match(r"class \w+\((torch\.)?nn\.", found[0]):
                exec(f"from __future__ import annotations\n{found[0]}", scope)
                yield scope[found[1]]


def built(kind):
    """A layer and an input that it takes, or None."""
    names = needed(kind.__init__)
    for arguments in (map(value_for, names), [WIDTH], [(WIDTH,)]):
        try:
            layer = kind(*arguments)
        except Exception:
            continue
        for shape in ((2, 3, WIDTH), (2, WIDTH, 3, 5), (2, WIDTH, 3), (2, WIDTH, WIDTH, WIDTH)):
            try:
                layer(x := torch.randn(shape))
            except Exception:
                continue
            return layer, x
    return None


@pytest.mark.thorough
def test_the_norm_classes_of_transformers():
    taken, left = [], []
    for kind in norm_classes():
        if len(needed(kind.forward)) != 1 or (made := built(kind)) is None:
            continue
        layer, x = made
        for parameter in layer.parameters():
            parameter.data.normal_()
        converted = nkt.convert(copy.deepcopy(layer))
        for dtype, tolerance in ((torch.float32, 1e-4), (torch.bfloat16, 0.1)):
            given = x.to(dtype).requires_grad_()
            try:
                theirs = layer.to(dtype)(given)
            except RuntimeError:  # it wants its parameters in float32
                continue
            ours = converted.to(dtype)(given)
            assert_close(ours, theirs, rtol=tolerance, atol=tolerance, check_stride=True)
        first = ours[0] if isinstance(ours, tuple) else ours
        (taken if runs_on_kernels(first) else left).append(kind.__name__)
    print(f"{len(taken)} taken, and left: {left}")
    assert len(taken) > 250 and len(taken) >= 0.95 * (len(taken) + len(left)), left


def slow(make, *arguments, **options):
    name = next((each for each in arguments if isinstance(each, str)), make.__name__)
    return pytest.param(make, arguments, options, id=name, marks=pytest.mark.thorough)


@pytest.mark.parametrize(
    ("make", "arguments", "options"),
    [
        pytest.param(networks.from_timm, ("test_efficientnet", 2, 64), {}, id="efficientnet"),
        pytest.param(networks.llama, (2, 5, 16, 1), {}, id="llama"),
        slow(networks.from_timm, "mobilenetv3_small_050", 2, 64),
        slow(networks.from_timm, "test_vit", 2, 160),
        slow(networks.from_timm, "convnext_atto", 2, 32),
        slow(networks.from_timm, "resnet10t", 2, 64, channels_last=True),
        slow(networks.from_torchvision, "convnext_tiny", 2, 32),
        slow(networks.from_torchvision, "shufflenet_v2_x0_5", 2, 64),
        slow(networks.unet, 2, 8, (32, 32)),
        slow(networks.dit, 2, 4, 2, 8, 1),
    ],
)
def test_a_model_equals_eager_in_float64(make, arguments, options):
    def network():
        torch.manual_seed(0)
        return make(*arguments, **options)

    def outcome(prepare):
        torch.compiler.reset()
        run = prepare((own := network()).model)
        torch.manual_seed(1)
        (loss := own.loss(run)).backward()
        results = loss, [each.grad for each in own.model.parameters()], list(own.model.buffers())
        return results, operations(loss)

    torch.set_default_dtype(torch.float64)
    try:
        expected, _ = outcome(lambda model: model)
        names = nkt.report(nkt.convert(network().model))
        assert set(names.values()) == {"swapped"}
        recomputing = {"backend": "normkit", "options": {"recompute": True}}
        for prepare in (nkt.convert, lambda model: torch.compile(model, **recomputing)):
            results, found = outcome(prepare)
            # Llama's norm rounds to float32 whatever the model's dtype.
            tolerance = 1e-5 if make is networks.llama else 1e-8
            assert_close(results, expected, rtol=tolerance, atol=tolerance)
            assert found["NormkitNorm"] == len(names)
    finally:
        torch.set_default_dtype(torch.float32)


def test_training_on_digits_follows_eager():
    from sklearn.datasets import load_digits
    from torchvision.models.resnet import BasicBlock

    digits = load_digits()
    images, labels = torch.tensor(digits.images)[:, None] / 16, torch.tensor(digits.target)
    stem = nn.Conv2d(1, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU()
    original = nn.Sequential(*stem, BasicBlock(8, 8), nn.Flatten(), nn.Linear(512, 10)).double()

    def losses(prepare):
        run = prepare(model := copy.deepcopy(original))
        optimizer, found = torch.optim.SGD(model.parameters(), 0.004, momentum=0.9), []
        for batch in torch.arange(1792).split(32):
            optimizer.zero_grad()
            found.append(loss := F.cross_entropy(run(images[batch]), labels[batch]))
            loss.backward()
            optimizer.step()
        with torch.no_grad():
            return torch.stack([*found, F.cross_entropy(run.eval()(images), labels)])

    expected = losses(lambda model: model)
    assert expected[-1] < 0.2 * expected[0]
    assert_close(losses(nkt.convert), expected, rtol=1e-8, atol=0)
    assert_close(losses(lambda m: torch.compile(m, backend="normkit")), expected, rtol=1e-8, atol=0)
