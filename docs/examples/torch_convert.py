import torch
from torch import nn

import normkit.torch


class RootNorm(nn.Module):
    def __init__(self, width, eps_inside):
        super().__init__()
        self.weight, self.eps_inside = nn.Parameter(torch.ones(width)), eps_inside

    def forward(self, x):
        square = x.pow(2).mean(-1, keepdim=True)
        root = (square + 1e-6).sqrt() if self.eps_inside else square.sqrt() + 1e-6
        return self.weight * (x / root)


model = nn.Sequential(nn.Conv1d(3, 8, 1), nn.BatchNorm1d(8), RootNorm(5, True), RootNorm(5, False))
normkit.torch.convert(model)
for name, outcome in normkit.torch.report(model).items():
    print(name, outcome)
