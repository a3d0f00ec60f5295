"""The kernels' dropout generator on tensors, so that a seed means the same however a call runs."""

from __future__ import annotations

import math
import operator
from typing import Any

import torch
from torch import Tensor

from normkit._core.plan import Plan
from normkit._math import dropout as _dropout

_WORD = 2**32 - 1


def draw_seed(device: Any) -> Tensor:
    """From PyTorch's generator for that device."""
    return torch.randint(2**63 - 1, (), device=device)


def dropped(plan: Plan, values: Tensor, seed: Any) -> Tensor:
    """Dropout of the very elements that the kernels drop for this seed."""
    dropout = plan.problem.dropout
    if not dropout:
        return values

    def numbered(columns: bool) -> Tensor:
        sizes = [
            n if (a in plan.roles.reduced) == columns else 1 for a, n in enumerate(values.shape)
        ]
        return torch.arange(math.prod(sizes), device=values.device).reshape(sizes)

    seed = _Unsigned.of(seed_tensor(seed, values.device))
    key = _dropout.row_key(seed, numbered(columns=False))
    bits = _dropout.random_bits(*map(_Word, (numbered(columns=True), key.low, key.high))).bits
    kept = bits >= (_dropout.threshold(dropout) if dropout < 1 else 2**32)
    return torch.where(kept, values * _dropout.gain(dropout), 0)


def seed_tensor(seed: Any, device: Any) -> Tensor:
    """A seed's 64 bits as int64."""
    if isinstance(seed, Tensor):
        return seed
    return torch.full((), _signed(seed), dtype=torch.int64, device=device)


def _signed(number: Any) -> Any:
    return number - 2**64 if number >= 2**63 else number


class _Unsigned:
    """The uint64 arithmetic that PyTorch lacks, on two 32-bit halves in int64 tensors.

    Nothing overflows: Inductor's C++ would make that undefined.
    """

    def __init__(self, low: Any, high: Any) -> None:
        self.low, self.high = low & _WORD, high & _WORD

    @classmethod
    def of(cls, value: Any) -> _Unsigned:
        if isinstance(value, _Unsigned):
            return value
        bits = value if isinstance(value, Tensor) else int(value)
        return cls(bits, bits >> 32)

    def __add__(self, value: Any) -> _Unsigned:
        other = _Unsigned.of(value)
        low = self.low + other.low
        return _Unsigned(low, self.high + other.high + (low >> 32))

    def __mul__(self, value: Any) -> _Unsigned:
        other = _Unsigned.of(value)
        low, carry = _product(self.low, other.low)
        crossed = _product(self.low, other.high)[0] + _product(self.high, other.low)[0]
        return _Unsigned(low, carry + crossed)

    def __xor__(self, other: _Unsigned) -> _Unsigned:
        return _Unsigned(self.low ^ other.low, self.high ^ other.high)

    def __rshift__(self, value: Any) -> _Unsigned:
        """By less than 32 bits."""
        count = int(value)
        moved = (self.high & (1 << count) - 1) << 32 - count
        return _Unsigned(self.low >> count | moved, self.high >> count)


def _product(first: Any, second: int) -> tuple[Any, Any]:
    """The low and the high word of two words' product."""
    upper = first * (second >> 16)
    lower = first * (second & 0xFFFF) + ((upper & 0xFFFF) << 16)
    return lower & _WORD, (upper >> 16) + (lower >> 32)


def _on_words(operation: Any) -> Any:
    def method(self: _Word, other: Any) -> _Word:
        return _Word(operation(self.bits, other.bits if isinstance(other, _Word) else int(other)))

    return method


def _low_product(first: Any, second: int) -> Any:
    """Right in its low word, and with room for an addition."""
    return first * (second - 2**32 if second >= 2**31 else second)


class _Word:
    """The uint32 arithmetic of `random_bits`, which cuts each sum to a word before it goes on."""

    def __init__(self, bits: Tensor) -> None:
        self.bits = bits

    __add__, __mul__ = _on_words(operator.add), _on_words(_low_product)
    __and__, __xor__ = _on_words(operator.and_), _on_words(operator.xor)
    __rshift__ = _on_words(operator.rshift)
