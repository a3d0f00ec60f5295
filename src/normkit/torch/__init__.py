"""Drop-in norm layers for PyTorch. `convert(model)` makes a model's own run on normkit."""

from normkit.torch import _stored as _stored
from normkit.torch import functional
from normkit.torch._convert import convert, report, revert
from normkit.torch._modules import (
    BatchNorm1d,
    BatchNorm2d,
    BatchNorm3d,
    GroupNorm,
    InstanceNorm1d,
    InstanceNorm2d,
    InstanceNorm3d,
    LayerNorm,
    RMSNorm,
)
from normkit.torch._sync import SyncBatchNorm

__all__ = [
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "GroupNorm",
    "InstanceNorm1d",
    "InstanceNorm2d",
    "InstanceNorm3d",
    "LayerNorm",
    "RMSNorm",
    "SyncBatchNorm",
    "convert",
    "functional",
    "report",
    "revert",
]

# Pickles name a class by its module, and only public names stay where they are.
for _name in set(__all__) - {"functional"}:
    globals()[_name].__module__ = __name__
