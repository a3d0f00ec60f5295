"""What PyTorch is doing around a call, which decides how the call may run."""

from __future__ import annotations

from types import NoneType
from typing import Any

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _has_storage, _is_tracing
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

PLAIN = frozenset({Tensor, torch.nn.Parameter, NoneType})
# What tracers pass for plain tensors. Other subclasses know nothing of normkit's operators.
TRACEABLE = PLAIN | {FakeTensor, FunctionalTensor}


def transformed() -> bool:
    """Whether a `torch.func` transform or forward-mode differentiation is under way."""
    return _are_functorch_transforms_active() or forward_ad._current_level >= 0


def watched() -> bool:
    """Whether anything needs to see each operation on tensors."""
    return transformed() or is_in_torch_dispatch_mode() or _is_tracing()


def making_graph() -> bool:
    """Whether `make_fx` records the call for another tool than `torch.compile`."""
    if not is_in_torch_dispatch_mode():  # which is quicker to ask
        return False
    recording = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None
    return recording and not torch.compiler.is_compiling()


def direct(tensors: tuple[Any, ...]) -> bool:
    """Whether kernels may work on these tensors' memory, as nothing needs to see them do it."""
    return PLAIN.issuperset(map(type, tensors)) and not watched()


def unwrapped(tensor: Tensor | None) -> Tensor | None:
    """One that was kept from inside a `torch.func` transform still has its wrapper."""
    return tensor if tensor is None else torch._C._functorch.unwrap_if_dead(tensor)


def in_memory(gradient: Tensor | None) -> bool:
    """Autograd also passes gradients that have no memory of their own: batched or all zero."""
    return gradient is None or (_has_storage(gradient) and not gradient._is_zerotensor())


def needs_graph(*tensors: Any) -> bool:
    return torch.is_grad_enabled() and torch._C._any_requires_grad(*tensors)
