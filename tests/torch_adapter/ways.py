"""Each way that a call on tensors can run, as a back end for the contract suite's cases."""

from contextlib import nullcontext

import ml_dtypes
import numpy as np
import torch
from numpy.lib.array_utils import byte_bounds
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

import normkit as nk

DIFFERENTIABLE = ("x", "weight", "bias", "residual")


def to_tensor(array, device="cpu"):
    """With the same strides, unless they are negative."""
    if array.size == 0 or min(array.strides, default=0) < 0:
        array = array.copy()
    dtype = getattr(torch, array.dtype.name)
    if array.size == 0:
        return torch.empty(array.shape, dtype=dtype, device=device)
    low, high = byte_bounds(array)
    flat = np.lib.stride_tricks.as_strided(
        array, [(high - low) // array.itemsize], [array.itemsize]
    )
    memory = torch.from_numpy(flat.view(np.uint8).copy()).view(dtype).to(device)
    return memory.as_strided(array.shape, [stride // array.itemsize for stride in array.strides])


def to_array(tensor):
    tensor = tensor.detach().cpu()
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return tensor.numpy()


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.names.append(operator.name())
        return operator(*args, **(kwargs or {}))


class Twins:
    """The `_forward` functions and `nk.backward`."""

    context = nullcontext

    def __init__(self, device="cpu"):
        self.device = device

    def put(self, array):
        return to_tensor(array, self.device)

    def get(self, tensor):
        assert tensor.device.type == self.device
        return to_array(tensor)

    def call(self, function, *args, **options):
        with self.context():
            return getattr(nk, function)(*args, **options)

    def backward(self, dy, saved, dtotal=None):
        with self.context():
            return nk.backward(dy, saved, dtotal=dtotal)


class Autograd(Twins):
    def call(self, function, **options):
        if not function.endswith("_forward"):
            return self.plain(function, options)
        leaves = [options.get(name) for name in DIFFERENTIABLE]
        for leaf in leaves:
            if leaf is not None:
                leaf.requires_grad_()
        result = self.plain(function.removesuffix("_forward"), options)
        return result, (tree_leaves(result), leaves)

    def plain(self, function, options):
        return super().call(function, **options)

    def backward(self, dy, saved, dtotal=None):
        results, leaves = saved
        gradients = [dy] if dtotal is None else [dy, dtotal]
        with self.context():
            torch.autograd.backward(results[: len(gradients)], gradients)
        return nk.Gradients(*(None if leaf is None else leaf.grad for leaf in leaves))


class Operator(Autograd):
    """A dispatch mode has to see the kernels as an operator."""

    context = Recording


class Formulas(Twins):
    """Forward mode takes the formulas, and `nk.backward` their written-out gradients."""

    context = forward_ad.dual_level


class DifferentiatedFormulas(Autograd):
    context = forward_ad.dual_level


class Mapped(Autograd):
    """Under `vmap`, over a batch of one."""

    def plain(self, function, options):
        mapped = torch.vmap(lambda x: getattr(nk, function)(**options | {"x": x}))
        return tree_map(lambda result: result[0], mapped(options["x"][None]))


WAYS = Twins, Autograd, Operator, Formulas, DifferentiatedFormulas, Mapped
