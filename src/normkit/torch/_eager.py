"""The kernels under autograd, with as little as possible in between."""

from __future__ import annotations

from functools import cache
from typing import Any

import torch
from torch import is_grad_enabled
from torch.compiler import is_dynamo_compiling

from normkit._calls.saved import differentiable_of
from normkit._core.operands import DIFFERENTIABLE, INPUTS, SAVED, Inputs, SavedArrays, names
from normkit._native.memo import Cache
from normkit._native.program import Compiled, Program
from normkit.torch import _formulas
from normkit.torch._context import PLAIN, in_memory, watched

_SAVED_MASK = names(SAVED).index("mask")


class NormkitNorm(torch.autograd.Function):
    """`call` is the list [forward program, inputs, seed], and gets the `Saved` appended."""

    @staticmethod
    def forward(ctx: Any, call: list[Any], *differentiable: Any) -> Any:
        program, inputs, seed = call
        result, saved = program(inputs, seed)
        call.append(saved)
        given = {}
        if inputs.mean is not None:
            # Running statistics move on before backward, and PyTorch counts that as no change.
            given = {"mean": inputs.mean.clone(), "var": inputs.var.clone()}
        ctx.rest = saved.operation, inputs.mask, saved.seed, given
        ctx.save_for_backward(*saved.arrays)
        if inputs.residual is not None:
            ctx.set_materialize_grads(False)
        return result

    @staticmethod
    def backward(ctx: Any, dy: Any, dtotal: Any = None) -> tuple[Any, ...]:
        if is_dynamo_compiling():
            return torch.compiler.disable(NormkitNorm.backward)(ctx, dy, dtotal)
        (operation, mask, seed, given), saved = ctx.rest, ctx.saved_tensors
        # Hooks on saved tensors may change a layout, which for the mask is part of the plan.
        if saved[_SAVED_MASK] is not mask:
            saved = SavedArrays(*saved)._replace(mask=mask)
        if dy is None or is_grad_enabled() or not kernels_take(dy, dtotal):
            taped = SavedArrays(*saved)._asdict() | given
            tape = Inputs(*map(taped.get, Inputs._fields))
            return None, *_formulas.backward(operation.plan, tape, seed, dy, dtotal)
        # Autograd takes one tensor as the gradient of two inputs, as it does for `+`.
        wanted, shares = _wanted(ctx.needs_input_grad), True
        gradients = operation.gradients.call(
            wanted, shares, False, (dy, dtotal, None, *saved), seed
        )
        return None, *differentiable_of(gradients)


@cache
def _wanted(needs_input_grad: tuple[bool, ...]) -> tuple[str, ...]:
    _, *needed = needs_input_grad
    named = zip(names(DIFFERENTIABLE), needed, strict=False)
    return tuple(name for name, is_needed in named if is_needed or name == "x")


def kernels_take(dy: Any, dtotal: Any) -> bool:
    if type(dy) not in PLAIN or type(dtotal) not in PLAIN or watched():
        return False
    return in_memory(dy) and (dtotal is None or in_memory(dtotal))


# `Function.apply` is this, after a few microseconds of looking for `torch.func` transforms.
_apply = super(torch.autograd.Function, NormkitNorm).apply
# What autograd calls would only look for `backward`, and call it.
NormkitNorm._backward_cls.apply = NormkitNorm.backward


def differentiable(program: Compiled, keep: bool, skips: bool) -> Compiled:
    """A forward program that keeps, under autograd. Only `keep` passes the `Saved` on."""
    return _DIFFERENTIABLE[program, keep, skips]


def _differentiable(program: Compiled, keep: bool, skips: bool) -> Compiled:
    p = Program(len(INPUTS))
    inputs = Inputs(*p.arrays)
    call = p.call(list, (program, inputs, p.extra))
    # Autograd takes time for each argument, even None, and lets backward return spare ones.
    *others, skip = differentiable_of(inputs)
    result = p.call(_apply, call, *others, *[skip] * skips)
    return p.returning((result, p.call(list.pop, call)) if keep else result)


_DIFFERENTIABLE = Cache(lambda key: _differentiable(*key))
