"""The kernels' dropout generator on tensors, so that a seed means the same however a call runs."""

from __future__ import annotations

import math
import operator
from typing import Any

import torch
from torch import Tensor

from normkit._core.plan import Plan
from normkit._math import dropout as _dropout


def draw_seed(device: Any) -> Tensor:
    """From PyTorch's generator for that device."""
    return torch.randint(2**63 - 1, (), device=device)


def dropped(plan: Plan, values: Tensor, seed: Any) -> Tensor:
    """Dropout of the very elements that the kernels drop for this seed."""
    dropout = plan.problem.dropout
    if not dropout:
        return values

    def numbered(columns: bool) -> _Unsigned:
        sizes = [
            n if (a in plan.roles.reduced) == columns else 1 for a, n in enumerate(values.shape)
        ]
        return _Unsigned(torch.arange(math.prod(sizes), device=values.device).reshape(sizes))

    seed = _Unsigned(seed_tensor(seed, values.device))
    key = _dropout.row_key(seed, numbered(columns=False))
    bits = _dropout.random_bits(numbered(columns=True), key, key >> 32).bits
    kept = bits >= (_dropout.threshold(dropout) if dropout < 1 else 2**32)
    return torch.where(kept, values * _dropout.gain(dropout), 0)


def seed_tensor(seed: Any, device: Any) -> Tensor:
    """A seed's 64 bits as int64."""
    if isinstance(seed, Tensor):
        return seed
    return torch.full((), _signed(seed), dtype=torch.int64, device=device)


def _signed(number: Any) -> Any:
    return number - 2**64 if number >= 2**63 else number


def _same_as_signed(operation: Any) -> Any:
    def method(self: _Unsigned, other: Any) -> _Unsigned:
        operand = other.bits if isinstance(other, _Unsigned) else _signed(int(other))
        return _Unsigned(operation(self.bits, operand))

    return method


class _Unsigned:
    """The uint64 arithmetic that PyTorch lacks, on int64 tensors."""

    def __init__(self, bits: Tensor) -> None:
        self.bits = bits

    __add__, __mul__ = _same_as_signed(operator.add), _same_as_signed(operator.mul)
    __and__, __xor__ = _same_as_signed(operator.and_), _same_as_signed(operator.xor)

    def __rshift__(self, count: Any) -> _Unsigned:
        return _Unsigned(self.bits >> int(count)) & (1 << 64 - int(count)) - 1
