"""Lets torchvision, and so timm, be imported beside the CPU build of PyTorch.

PyPI's torchvision cannot load its compiled operators there, and still registers two of them.
"""

import torch


def allow_torchvision():
    if torch.version.cuda is None and not hasattr(torch.ops.torchvision, "nms"):
        for name in ("nms", "qnms"):
            schema = "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor"
            torch.library.define(f"torchvision::{name}", schema)
