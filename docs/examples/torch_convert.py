import torch
from torch import nn

import normkit.torch


class ShiftedNorm(nn.LayerNorm):
    def forward(self, x):
        return super().forward(x) + 1


model = nn.Sequential(nn.Conv1d(3, 8, 1), nn.BatchNorm1d(8), nn.LayerNorm(5), ShiftedNorm(5))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

normkit.torch.convert(model)
for name, outcome in normkit.torch.report(model).items():
    print(name, outcome)

model(torch.randn(4, 3, 5)).square().mean().backward()
optimizer.step()

# Padding stays out of the statistics.
x = torch.tensor([[[4.0, 5, 6, 7]], [[8, torch.nan, torch.nan, torch.nan]]])
norm = normkit.torch.BatchNorm1d(1, momentum=1)
norm(x, mask=torch.arange(4) < torch.tensor([[4], [1]]))
print(norm.running_mean, norm.running_var)
