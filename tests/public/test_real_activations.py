"""The inputs, parameters and gradients of every norm in two pretrained models."""

import numpy as np
import pytest
import torch

from tests.benchmarks.zoo.vision import allow_torchvision
from tests.contract.cases import LAYOUTS, Case

allow_torchvision()  # transformers imports it
pytestmark = [pytest.mark.download, pytest.mark.thorough]

TEXT = (
    "The tide went out at dawn, and the boats lay tilted in the mud.\n\nBy noon the harbour had "
    "filled again. Nobody on the quay looked up: they had seen it 14,000 times before."
)


def record(model, kind, loss):
    """(module, x, dy) for each module of this kind, from one forward and backward pass."""
    records = []

    def hook(module, inputs, output):
        x = inputs[0].detach().numpy().copy()
        output.register_hook(lambda dy: records.append((module, x, dy.numpy().copy())))

    for module in model.modules():
        if isinstance(module, kind):
            module.register_forward_hook(hook)
    loss().backward()
    return records


def case_of(norm, module, x, dy, **options):
    weight, bias = module.weight.detach().numpy(), module.bias.detach().numpy()
    return Case(norm, x, weight, bias, dy, options={"eps": module.eps, **options})


@pytest.fixture(scope="module")
def layer_norms():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "distilbert/distilgpt2"
    model = AutoModelForCausalLM.from_pretrained(name)
    tokens = AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids
    return record(model, torch.nn.LayerNorm, lambda: model(tokens, labels=tokens).loss)


@pytest.fixture(scope="module")
def batch_norms():
    from sklearn.datasets import load_sample_images
    from transformers import AutoModelForImageClassification

    model = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    photos = np.stack(load_sample_images().images)[:, 22:406:3, 128:512:3] / 255
    photos = (photos - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]  # ImageNet's statistics
    pixels = torch.tensor(photos, dtype=torch.float32).permute(0, 3, 1, 2).contiguous()
    labels = torch.tensor([0, 1])
    return record(model, torch.nn.BatchNorm2d, lambda: model(pixels, labels=labels).loss)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_distilgpt2(backend, layer_norms, dtype):
    assert len(layer_norms) == 13
    assert max(np.abs(x).max() / np.median(np.abs(x)) for _, x, _ in layer_norms) > 500
    for module, x, dy in layer_norms:
        case_of("layer_norm", module, x.astype(dtype), dy.astype(dtype)).check(backend)


@pytest.mark.large
@pytest.mark.parametrize("layout", ["C", "channels-last"])
@pytest.mark.parametrize("statistics", ["batch", "running"])
def test_resnet50(backend, batch_norms, statistics, layout):
    assert len(batch_norms) == 53
    arrange = LAYOUTS[layout]
    for module, x, dy in batch_norms:
        running = {"mean": module.running_mean.numpy(), "var": module.running_var.numpy()}
        options = running if statistics == "running" else {}
        case_of("batch_norm", module, arrange(x), arrange(dy), **options).check(backend)
