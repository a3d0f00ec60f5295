"""What follows a norm, in PyTorch's own operators, for the calls that are left to PyTorch.

Exporters and tensor subclasses know these operators by name, which formulas would hide from them.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from operator import add, mul
from typing import Any, TypeAlias

import torch.nn.functional as F
from torch import Tensor, fx
from torch.jit import is_tracing

from normkit._core.options import ACTIVATIONS, checked_activation

# The activation, its negative slope and the skip. None stands for a call with neither.
Epilogue: TypeAlias = tuple[Any, Any, Any]
_ACTIVATIONS: dict[str, Callable[..., Tensor]] = {
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    **{name: getattr(F, name) for name in ACTIVATIONS if name and hasattr(F, name)},
}


def unfused(
    norm: Callable[..., Tensor],
    x: Any,
    parameters: tuple[Any, ...],
    normalized_shape: Any,
    epilogue: Epilogue | None,
) -> Tensor:
    """`norm(*parameters)` is PyTorch's. A `normalized_shape` of None stands for the channels."""
    check(x, epilogue)
    if not any(_has_rank_of(x, each, normalized_shape) for each in parameters):
        return finished(norm(*parameters), epilogue)
    h = z = norm(*[None] * len(parameters))
    for operator, each in zip((mul, add), parameters, strict=False):
        if each is not None:
            is_flat = normalized_shape is None and each.ndim == 1
            z = operator(z, each.reshape(-1, *[1] * (x.ndim - 2)) if is_flat else each)
    return finished(z.to(h.dtype), epilogue)


def check(x: Any, epilogue: Epilogue | None) -> None:
    """Before PyTorch's norm moves running statistics on. Its add would broadcast a skip."""
    if not epilogue:
        return
    activation, slope, skip = epilogue
    checked_activation(activation, slope)
    if skip is None or isinstance(x, fx.Proxy):
        return
    if not isinstance(skip, Tensor):
        raise TypeError(f"skip is a {type(skip).__name__}: expected a tensor")
    if not (is_tracing() or x.is_nested) and skip.shape != x.shape:
        raise ValueError(
            f"skip has shape {tuple(skip.shape)}: expected {tuple(x.shape)}, the shape of x"
        )


def finished(z: Tensor, epilogue: Epilogue | None) -> Tensor:
    if not epilogue:
        return z
    activation, slope, skip = epilogue
    if skip is not None:
        z = z + skip
    if activation == "leaky_relu":
        return F.leaky_relu(z, slope)
    return z if activation is None else _ACTIVATIONS[activation](z)


def _has_rank_of(x: Any, parameter: Any, normalized_shape: Any) -> bool:
    """Where PyTorch's norm would not take that."""
    if not (isinstance(x, Tensor) and isinstance(parameter, Tensor)):
        return False
    rank = len(parameter.shape)  # an `ExpandedWeight`, as in Opacus, has no `ndim`
    return rank == x.ndim > (1 if normalized_shape is None else len(normalized_shape))
