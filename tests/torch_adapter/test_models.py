"""Two pretrained models, converted, against themselves."""

import copy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn.utils import parameters_to_vector

import normkit.torch as nkt
from tests.public.test_real_activations import TEXT

pytestmark = [pytest.mark.download, pytest.mark.thorough]


def distilgpt2():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "distilbert/distilgpt2"
    tokens = AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids[:, :16]
    return AutoModelForCausalLM.from_pretrained(name), tokens, tokens


def resnet50():
    from sklearn.datasets import load_sample_images
    from transformers import AutoModelForImageClassification

    photos = torch.tensor(np.stack(load_sample_images().images)[:, 22:406:6, 128:512:3])
    pixels = torch.cat(photos.permute(0, 3, 1, 2).chunk(2, -1)).contiguous() / 64 - 2
    model = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    return model, pixels, torch.arange(4)


def distance(ours, theirs):
    return float(torch.dist(ours, theirs) / theirs.norm())


def train(model, inputs, labels, rate):
    """The first step's logits and gradients, and each step's loss. Dropout is on."""
    torch.manual_seed(0)
    optimizer, losses = torch.optim.SGD(model.train().parameters(), rate), []
    for step in range(8):
        optimizer.zero_grad()
        output = model(inputs, labels=labels)
        output.loss.backward()
        if step == 0:
            logits = output.logits.detach()
            gradients = parameters_to_vector(p.grad for p in model.parameters())
        optimizer.step()
        losses.append(output.loss.item())
    return SimpleNamespace(logits=logits, gradients=gradients, losses=losses)


# In float32, ResNet's loss on so small a batch strays by a tenth from that of PyTorch itself when
# the input changes by one unit in the last place. Float64 keeps every ReLU on the same side.
@pytest.mark.parametrize(
    ("load", "norms", "rate", "dtype", "tolerance"),
    [(distilgpt2, 13, 2e-3, torch.float32, 1e-4), (resnet50, 53, 5e-5, torch.float64, 1e-10)],
    ids=["distilgpt2", "resnet-50"],
)
def test_a_converted_model_follows_the_original(load, norms, rate, dtype, tolerance):
    original, inputs, labels = load()
    converted = nkt.convert(copy.deepcopy(original))
    models = converted, original
    assert list(nkt.report(converted).values()) == ["swapped"] * norms

    def assert_same_inference():
        with torch.inference_mode():
            assert distance(*(model.eval()(inputs).logits for model in models)) < 1e-5

    assert_same_inference()
    untrained = copy.deepcopy(original.state_dict())
    inputs = inputs.to(dtype) if inputs.is_floating_point() else inputs
    ours, theirs = (train(model.to(dtype), inputs, labels, rate) for model in models)
    assert distance(ours.logits, theirs.logits) < tolerance
    assert distance(ours.gradients, theirs.gradients) < tolerance
    assert theirs.losses[-1] < 0.8 * theirs.losses[0]
    assert ours.losses == pytest.approx(theirs.losses, rel=tolerance)
    assert_same_inference()

    original.load_state_dict(untrained)
    original.load_state_dict(converted.state_dict())
    assert_same_inference()
    original.load_state_dict(untrained)
    converted.load_state_dict(original.state_dict())
    assert_same_inference()
