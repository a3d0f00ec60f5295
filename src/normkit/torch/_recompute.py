"""Backward makes a norm's output again, from what the norm keeps anyway, and none is kept.

It runs the same kernel on the same tensors, so it gets the same bits.
"""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from normkit._core.operands import Inputs
from normkit._core.options import Options
from normkit.torch import _fused

# An output whose skip is such an output needs that one first. A longer chain would be alive at
# once in backward, as if it had been kept.
LONGEST_CHAIN = 3
_Unpack = Callable[[], Tensor]


class _Recipe:
    """It keeps the output, once made, until the last node that saved it has run."""

    def __init__(self, options: Any, inputs: list[_Unpack | None], y: Tensor, chain: int) -> None:
        self._options, self._inputs, self._y = options, inputs, None
        self.version, self.chain, self.strides = y._version, chain, y.stride()

    def view(self, *form: Any) -> Tensor:
        if self._y is None:
            inputs = tuple(unpack and unpack() for unpack in self._inputs)
            with torch.no_grad():
                y = _fused.norm(self._options, inputs, None)
            if y.stride() != self.strides:  # the caller's hooks gave x back in another layout
                y = y.new_empty_strided(y.shape, self.strides).copy_(y)
            self._y = y
        return self._y.as_strided(*form)


class _Pass:
    """One forward pass through a graph."""

    def __init__(self) -> None:
        # Hooks do not nest, so the caller's get all that is still kept from here.
        self._outer: Any = torch._C._autograd._top_saved_tensors_default_hooks(False)
        self._recipes: dict[Any, _Recipe] = {}  # by the autograd node that made the output

    def pack(self, tensor: Tensor) -> _Unpack:
        if recipe := self._recipe(tensor):
            form = tensor.shape, tensor.stride(), tensor.storage_offset()
            return lambda: recipe.view(*form)
        if self._outer:
            pack, unpack = self._outer
            packed = pack(tensor)
            return lambda: unpack(packed)
        kept, version = tensor.detach(), tensor._version
        return lambda: _unchanged(kept, version)

    def _recipe(self, tensor: Tensor) -> _Recipe | None:
        base = tensor if tensor._base is None else tensor._base
        recipe = self._recipes.get(base.grad_fn)
        fits = recipe and recipe.version == base._version and base.dtype == tensor.dtype
        return recipe if fits else None

    def note(self, options: Any, inputs: Any, y: Tensor) -> None:
        earlier = [self._recipe(each) for each in inputs if each is not None]
        chain = 1 + max((recipe.chain for recipe in earlier if recipe), default=0)
        # Only with an activation does the norm itself keep its skip.
        if chain > LONGEST_CHAIN or (
            inputs.skip is not None and Options(*options).activation is None
        ):
            return
        if inputs.mean is not None:  # running statistics may move on before backward
            inputs = inputs._replace(mean=inputs.mean.clone(), var=inputs.var.clone())
        packed = [None if each is None else self.pack(each) for each in inputs]
        self._recipes[y.grad_fn] = _Recipe(options, packed, y, chain)

    def end(self) -> None:
        """Each saved tensor refers to the hooks, which must not keep the whole graph alive."""
        self._recipes.clear()
        self._outer = None


def _unchanged(tensor: Tensor, version: int) -> Tensor:
    """Autograd leaves this check to the hooks."""
    if tensor._version != version:
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace "
            f"operation: a tensor of shape {tuple(tensor.shape)} is at version {tensor._version}; "
            f"expected version {version}"
        )
    return tensor


_PASS: ContextVar[_Pass | None] = ContextVar("normkit_pass", default=None)


def norm(options: Any, inputs: Any, running: Any) -> Any:
    y = _fused.norm(options, inputs, running)
    current = _PASS.get()
    if current and y.grad_fn and not _fused.is_frozen(inputs):
        current.note(options, Inputs(*inputs), y)
    return y


def recomputing(graph: Callable[..., Any]) -> Callable[..., Any]:
    """For a graph that calls this module's `norm`."""

    def run(*arguments: Any) -> Any:
        if not torch._C._autograd._saved_tensors_hooks_is_enabled():  # type: ignore[attr-defined]
            return graph(*arguments)
        token = _PASS.set(current := _Pass())
        try:
            with torch.autograd.graph.saved_tensors_hooks(current.pack, lambda unpack: unpack()):
                return graph(*arguments)
        finally:
            _PASS.reset(token)
            current.end()

    return run
