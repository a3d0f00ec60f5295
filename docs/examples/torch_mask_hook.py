import torch
from torch import nn

import normkit.torch

model = normkit.torch.convert(nn.Sequential(nn.ReLU(), nn.BatchNorm1d(1, momentum=1)))
batch = {}


def pass_mask(layer, args, kwargs):
    return args, kwargs | {"mask": batch["mask"]}


for name, outcome in normkit.torch.report(model).items():
    if outcome == "swapped":
        model.get_submodule(name).register_forward_pre_hook(pass_mask, with_kwargs=True)

x = torch.tensor([[[4.0, 5, 6, 7]], [[8, torch.nan, torch.nan, torch.nan]]])
batch["mask"] = torch.arange(4) < torch.tensor([[4], [1]])
model(x)
print(model[1].running_mean, model[1].running_var)
