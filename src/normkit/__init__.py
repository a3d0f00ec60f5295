"""Batch, layer, RMS, group and instance normalization with gradients."""

from normkit import _njit as _njit  # teaches Numba to compile calls of the norms
from normkit._calls.saved import Gradients, Saved
from normkit._cpu.runtime import controller as _controller  # noqa: F401
from normkit._cpu.runtime.buffers import release_memory
from normkit._cpu.runtime.threads import get_num_threads, set_num_threads
from normkit._math.moments import Moments
from normkit.folding import fold_affine, fold_batch_norm
from normkit.functional import (
    add_layer_norm,
    add_layer_norm_forward,
    add_rms_norm,
    add_rms_norm_forward,
    backward,
    batch_norm,
    batch_norm_forward,
    group_norm,
    group_norm_forward,
    instance_norm,
    instance_norm_forward,
    layer_norm,
    layer_norm_forward,
    rms_norm,
    rms_norm_forward,
)
from normkit.layers import BatchNorm, GroupNorm, InstanceNorm, Layer, LayerNorm, RMSNorm
from normkit.statistics import moments, update_running

# Pickles name a class by its module, and only public names stay where they are.
Gradients.__module__ = Moments.__module__ = __name__

__version__ = "0.2.0"

__all__ = [
    "BatchNorm",
    "Gradients",
    "GroupNorm",
    "InstanceNorm",
    "Layer",
    "LayerNorm",
    "Moments",
    "RMSNorm",
    "Saved",
    "add_layer_norm",
    "add_layer_norm_forward",
    "add_rms_norm",
    "add_rms_norm_forward",
    "backward",
    "batch_norm",
    "batch_norm_forward",
    "fold_affine",
    "fold_batch_norm",
    "get_num_threads",
    "group_norm",
    "group_norm_forward",
    "instance_norm",
    "instance_norm_forward",
    "layer_norm",
    "layer_norm_forward",
    "moments",
    "release_memory",
    "rms_norm",
    "rms_norm_forward",
    "set_num_threads",
    "update_running",
]
