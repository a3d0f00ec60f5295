"""The kernels under `vmap` and reverse-mode `torch.func` transforms.

They only standardize, and leave weight and bias to PyTorch. So one batching rule serves every norm,
batched parameters and per-example gradients included.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch._C._functorch import TransformType, get_interpreter_stack
from torch.autograd import forward_ad
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from normkit._calls.operation import run
from normkit._core.operands import Inputs
from normkit._core.options import Options
from normkit.torch import _formulas
from normkit.torch._tensors import ARRAYS


def take() -> bool:
    """Forward mode is left out: nested, it gives a `Function`'s derivatives as 0, and no error."""
    levels = {level.key() for level in get_interpreter_stack() or ()}
    return (
        bool(levels)
        and levels <= {TransformType.Vmap, TransformType.Grad}
        and forward_ad._current_level < 0
        and not (is_in_torch_dispatch_mode() or torch.compiler.is_compiling())
    )


def standardized(x: Tensor, valid: Any, axes: tuple[int, ...], center: bool, eps: float) -> Tensor:
    return _Forward.apply(x, valid, _Standardization(axes, center, eps))


class _Standardization:
    """Not a tuple, which `torch.func` would take apart on every level."""

    def __init__(self, axes: tuple[int, ...], center: bool, eps: float) -> None:
        self.axes, self.center, self.eps = axes, center, eps

    def run(self, x: Tensor, valid: Any, keep: bool) -> Any:
        options = Options("layer_norm" if self.center else "rms_norm", self.axes, self.eps)
        return run(ARRAYS[x.device], options, Inputs(x, mask=valid), None, None, keep)

    def pull_back(self, g: Tensor, x: Tensor, valid: Any) -> Tensor:
        own = _formulas.standardized(x, valid, self.axes, self.center, self.eps)
        return own.pull_back(g).to(x.dtype)


def _batched(function: Any, info: Any, dims: Any, arguments: tuple[Any, ...]) -> tuple[Tensor, int]:
    """The batch becomes one more leading axis that statistics do not cover."""
    *tensors, options = arguments
    for index, (tensor, dim) in enumerate(zip(tensors, dims, strict=False)):
        if dim is not None:
            tensors[index] = tensor.movedim(dim, 0)
        elif tensor is not None:
            tensors[index] = tensor.expand(info.batch_size, *tensor.shape)
    axes = tuple(axis + 1 for axis in options.axes)
    return function.apply(*tensors, _Standardization(axes, options.center, options.eps)), 0


class _Forward(torch.autograd.Function):
    @staticmethod
    def forward(x: Tensor, valid: Any, options: _Standardization) -> Tensor:
        return options.run(x, valid, keep=False)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        *tensors, ctx.options = inputs
        ctx.save_for_backward(*tensors)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Any, ...]:
        x, valid = ctx.saved_tensors
        if take() and not g._is_zerotensor():
            return _Backward.apply(g, x, valid, ctx.options), None, None
        return ctx.options.pull_back(g, x, valid), None, None

    @staticmethod
    def vmap(info: Any, dims: Any, *arguments: Any) -> tuple[Tensor, int]:
        return _batched(_Forward, info, dims, arguments)


class _Backward(torch.autograd.Function):
    @staticmethod
    def forward(g: Tensor, x: Tensor, valid: Any, options: _Standardization) -> Tensor:
        _, saved = options.run(x, valid, keep=True)
        return saved.backward(g, None).x

    setup_context = _Forward.setup_context

    @staticmethod
    def backward(ctx: Any, u: Tensor) -> tuple[Any, ...]:
        g, x, valid = ctx.saved_tensors
        pull_back = torch.func.vjp(lambda g, x: ctx.options.pull_back(g, x, valid), g, x)[1]
        return *pull_back(u), None, None

    @staticmethod
    def vmap(info: Any, dims: Any, *arguments: Any) -> tuple[Tensor, int]:
        return _batched(_Backward, info, dims, arguments)
