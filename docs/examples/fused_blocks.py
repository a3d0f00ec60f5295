import torch
import torch.nn.functional as F
from torch import nn

import normkit as nk
import normkit.torch as nkt


# --8<-- [start:resnet]
class ResNetBlock(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.conv1 = nn.Conv2d(channels, channels, 3, padding=1, bias=False)
        self.conv2 = nn.Conv2d(channels, channels, 3, padding=1, bias=False)
        self.bn1 = nkt.BatchNorm2d(channels, activation="relu")
        self.bn2 = nkt.BatchNorm2d(channels, activation="relu")

    def forward(self, x):
        h = self.bn1(self.conv1(x))
        return self.bn2(self.conv2(h), skip=x)


# --8<-- [end:resnet]


# --8<-- [start:diffusion]
class DiffusionBlock(nn.Module):
    def __init__(self, channels, time_features):
        super().__init__()
        self.norm = nkt.GroupNorm(8, channels, activation="silu")
        self.conv1 = nn.Conv2d(channels, channels, 3, padding=1)
        self.conv2 = nn.Conv2d(channels, channels, 3, padding=1)
        self.modulation = nn.Linear(time_features, 2 * channels)

    def forward(self, x, time):
        scale, shift = self.modulation(time)[:, :, None, None].chunk(2, 1)  # (N, C, 1, 1)
        h = self.conv1(self.norm(x))
        h = nk.group_norm(h, 8, 1 + scale, shift, activation="silu")
        return x + self.conv2(h)


# --8<-- [end:diffusion]


# --8<-- [start:adaln]
class AdaLN(nn.Module):
    def __init__(self, features):
        super().__init__()
        self.modulation = nn.Linear(features, 2 * features)

    def forward(self, tokens, condition):
        scale, shift = self.modulation(condition)[:, None].chunk(2, -1)  # (B, 1, D)
        return nk.layer_norm(tokens, 1 + scale, shift)


# --8<-- [end:adaln]


def unfused_resnet(block, x):
    def norm(layer, h):
        return F.batch_norm(h, None, None, layer.weight, layer.bias, training=True)

    h = F.relu(norm(block.bn1, block.conv1(x)))
    return F.relu(norm(block.bn2, block.conv2(h)) + x)


def unfused_diffusion(block, x, time):
    scale, shift = block.modulation(time)[:, :, None, None].chunk(2, 1)
    h = block.conv1(F.silu(F.group_norm(x, 8, block.norm.weight, block.norm.bias)))
    return x + block.conv2(F.silu(F.group_norm(h, 8) * (1 + scale) + shift))


def unfused_adaln(block, tokens, condition):
    scale, shift = block.modulation(condition)[:, None].chunk(2, -1)
    return F.layer_norm(tokens, tokens.shape[-1:]) * (1 + scale) + shift


torch.manual_seed(0)
images, tokens, condition = torch.randn(2, 16, 8, 8), torch.randn(2, 5, 40), torch.randn(2, 40)
for block, unfused, inputs in (
    (ResNetBlock(16), unfused_resnet, [images]),
    (DiffusionBlock(16, 40), unfused_diffusion, [images, condition]),
    (AdaLN(40), unfused_adaln, [tokens, condition]),
):
    leaves = [*(each.requires_grad_() for each in inputs), *block.parameters()]
    ours, theirs = (
        (y, *torch.autograd.grad(y.sin().sum(), leaves))
        for y in (block(*inputs), unfused(block, *inputs))
    )
    torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=1e-3)
    print(f"{type(block).__name__}: the result and {len(leaves)} gradients match PyTorch's")
