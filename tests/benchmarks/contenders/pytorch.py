"""PyTorch: eager, compiled, and calling normkit."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F

from ..worker import Way
from ..workloads import EPS, NEGATIVE_SLOPE, differentiable
from .formula import written_out


def eager(workload, inputs, dy, backward):
    for function in _functions(workload):
        yield _way(workload, function, inputs, dy, backward)


def compiled(workload, inputs, dy, backward):
    for function in _functions(workload):
        torch.compiler.reset()
        optimized = torch.compile(function, dynamic=False, fullgraph=True)
        yield _way(workload, optimized, inputs, dy, backward)


def through_normkit(workload, inputs, dy, backward):
    from .ours import function_of

    yield _way(workload, function_of(_channels_second(workload)), inputs, dy, backward)


def _channels_second(workload):
    """PyTorch's channels-last tensors have their channels on axis 1, with other strides."""
    if not workload.over_channels or workload.axis == 1:
        return workload
    batch, *space, channels = workload.shape
    return replace(workload, shape=(batch, channels, *space), axis=1)


def _functions(workload):
    norms = _norms(_channels_second(workload))
    if not (workload.skip or workload.activation):
        return norms
    return [_with_epilogue(workload.activation, norm) for norm in norms]


def _with_epilogue(activation, norm):
    def function(x, skip=None, **others):
        z = norm(x, **others)
        if skip is not None:
            z += skip
        # In place, as in torchvision, unless autograd would then have to copy z.
        in_place = activation in ("relu", "leaky_relu") or not z.requires_grad
        if activation in ("gelu", "gelu_tanh"):
            return F.gelu(z, approximate="tanh" if activation == "gelu_tanh" else "none")
        if activation == "leaky_relu":
            return F.leaky_relu(z, NEGATIVE_SLOPE, in_place)
        return getattr(F, activation)(z, inplace=in_place) if activation else z

    return function


def _norms(workload):
    formula = partial(_formula, workload)
    if workload.mask and workload.over_channels and not workload.given:
        return [formula]
    built_in = _built_in(workload)
    if workload.modulated:
        plain = built_in

        def built_in(x, weight, bias=None):
            y = plain(x) * weight
            return y if bias is None else y.add_(bias)

    if workload.mask:
        unmasked = built_in

        def built_in(x, mask, **others):
            return unmasked(x, **others) * mask

    if workload.add:

        def add_and_norm(x, residual, **others):
            total = residual + (F.dropout(x, workload.dropout) if workload.dropout else x)
            return built_in(total, **others), total

        return [add_and_norm]
    return [built_in] if workload.over_channels or workload.axis == -1 else [built_in, formula]


def _built_in(workload):
    width, groups = (workload.features,), workload.groups

    def layer(x, weight=None, bias=None):
        return F.layer_norm(x, width, weight, bias, EPS)

    def rms(x, weight=None):
        return F.rms_norm(x, width, weight, EPS)

    def batch(x, weight=None, bias=None, mean=None, var=None):
        return F.batch_norm(x, mean, var, weight, bias, mean is None, eps=EPS)

    def group(x, weight=None, bias=None):
        # Instance norm too: F.instance_norm is slower, and copies channels-last input.
        return F.group_norm(x, groups or width[0], weight, bias, EPS)

    norm = {"layer": layer, "rms": rms, "batch": batch}.get(workload.norm, group)
    if workload.over_channels or workload.axis == -1:
        return norm
    return lambda x, **others: norm(x.movedim(1, -1), **others).movedim(-1, 1)


def _formula(workload, x, **others):
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return written_out(workload, torch.rsqrt, False, wide, **others).to(x.dtype)


def _way(workload, function, inputs, dy, backward):
    moved = _channels_second(workload) is not workload

    def to_tensor(array):
        if array.dtype == "bfloat16":
            tensor = torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
        else:
            tensor = torch.from_numpy(array)
        # The clone has PyTorch's own alignment.
        return (tensor.movedim(-1, 1) if moved and array.ndim > 1 else tensor).clone()

    def to_array(tensor):
        tensor = tensor.movedim(1, -1) if moved and tensor.ndim > 1 else tensor
        return tensor.detach().float().numpy()

    tensors, dy = {name: to_tensor(array) for name, array in inputs.items()}, to_tensor(dy)
    run = forward = partial(function, **tensors)
    names = ["y", "total"] if workload.add else ["y"]
    if backward:
        leaves = [tensors[name].requires_grad_() for name in differentiable(inputs)]
        names += [f"d{name}" for name in differentiable(inputs)]

        def run():
            results = forward() if workload.add else (forward(),)
            return *results, *torch.autograd.grad(results[0], leaves, dy)

    def unpack(results):
        results = results if isinstance(results, tuple) else (results,)
        return dict(zip(names, map(to_array, results), strict=True))

    return Way(run, unpack)
