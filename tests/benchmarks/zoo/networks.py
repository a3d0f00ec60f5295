"""Whole models from their own packages, untrained, each with a batch and a loss.

This folder has no __init__.py, or asv would import PyTorch to look for benchmarks.
"""

from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from .vision import allow_torchvision


class Network(NamedTuple):
    model: torch.nn.Module
    loss: object  # of the model, or of its compiled form


def from_timm(name, batch, size=224, channels_last=False):
    allow_torchvision()
    import timm

    return _classifier(timm.create_model(name), batch, size, channels_last)


def from_torchvision(name, batch, size=224, channels_last=False):
    allow_torchvision()
    import torchvision

    return _classifier(torchvision.models.get_model(name), batch, size, channels_last)


def _classifier(model, batch, size, channels_last):
    layout = torch.channels_last if channels_last else torch.contiguous_format
    images = torch.randn(batch, 3, size, size).to(memory_format=layout)
    labels = torch.randint(1000, (batch,))
    return Network(model.to(memory_format=layout), lambda run: F.cross_entropy(run(images), labels))


class _InvertedResidual(nn.Sequential):
    def __init__(self, width, inner):
        super().__init__(
            *(nn.Conv2d(width, inner, 1, bias=False), nn.BatchNorm2d(inner), nn.SiLU()),
            nn.Conv2d(inner, inner, 3, padding=1, groups=inner, bias=False),
            *(nn.BatchNorm2d(inner), nn.SiLU()),
            *(nn.Conv2d(inner, width, 1, bias=False), nn.BatchNorm2d(width)),
        )

    def forward(self, x):
        return x + super().forward(x)


def inverted_residuals(batch):
    """It needs no package but PyTorch, so it stays the same throughout the history."""
    images = torch.randn(batch, 24, 28, 28)
    model = nn.Sequential(*(_InvertedResidual(24, 144) for _ in range(4)))
    return Network(model, lambda run: run(images).square().mean())


def unet(batch, size=64, widths=(64, 128)):
    allow_torchvision()
    from diffusers import UNet2DModel

    blocks = {"down_block_types": ["DownBlock2D"] * 2, "up_block_types": ["UpBlock2D"] * 2}
    model = UNet2DModel(size, block_out_channels=widths, layers_per_block=1, **blocks)
    images, noise = torch.randn(2, batch, 3, size, size)
    times = torch.randint(1000, (batch,))
    return Network(model, lambda run: F.mse_loss(run(images, times).sample, noise))


def dit(batch, size=32, heads=6, head_width=64, layers=3):
    allow_torchvision()
    from diffusers import DiTTransformer2DModel

    model = DiTTransformer2DModel(heads, head_width, num_layers=layers, sample_size=size)
    images, noise = torch.randn(2, batch, 4, size, size)
    times, labels = torch.randint(1000, (2, batch))
    return Network(model, lambda run: F.mse_loss(run(images, times, labels).sample, noise))


def llama(batch, length=256, width=512, layers=3):
    allow_torchvision()
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": width, "intermediate_size": width * 11 // 4, "vocab_size": 2000}
    config = LlamaConfig(**sizes, num_hidden_layers=layers, num_attention_heads=8, use_cache=False)
    tokens = torch.randint(2000, (batch, length))
    return Network(LlamaForCausalLM(config), lambda run: run(tokens, labels=tokens).loss)


_BATCH_NORM = {
    "ResNet-50": partial(from_timm, "resnet50", 4),
    "EfficientNet-B0": partial(from_timm, "efficientnet_b0", 8),
    "MobileNetV3": partial(from_timm, "mobilenetv3_large_100", 8),
    "RegNetY-400MF": partial(from_torchvision, "regnet_y_400mf", 8),
    "MnasNet": partial(from_torchvision, "mnasnet1_0", 8),
}
BATCH_NORM = _BATCH_NORM | {
    f"{name}, channels last": partial(make, channels_last=True)
    for name, make in _BATCH_NORM.items()
}
NETWORKS = dict(sorted(BATCH_NORM.items())) | {
    "UNet": partial(unet, 2),
    "ConvNeXt-Atto": partial(from_timm, "convnext_atto", 8),
    "DiT": partial(dit, 4),
    "Llama": partial(llama, 2),
}


def saved_bytes(network, run):
    """Of the activations that a forward pass keeps for backward, and its loss."""
    storages = {}

    def count(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
        loss = network.loss(run)
    for own in (*network.model.parameters(), *network.model.buffers()):
        storages.pop(own.untyped_storage().data_ptr(), None)
    return sum(storages.values()), loss
