"""The kernels under autograd, with as little as possible in between."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from normkit._native.program import Compiled
from normkit.torch import _formulas
from normkit.torch._context import PLAIN, in_memory, watched


class NormkitNorm(torch.autograd.Function):
    """`call` is the list [forward program, inputs, seed], and gets the `Saved` appended."""

    @staticmethod
    def forward(ctx: Any, call: list[Any], x: Tensor, weight: Any, bias: Any, residual: Any) -> Any:
        program, inputs, seed = call
        result, saved = program(inputs, seed)
        call.append(saved)
        mask, mean, var = inputs[3], inputs[5], inputs[6]
        if mean is not None:
            # Running statistics move on before backward, and PyTorch counts that as no change.
            mean, var = mean.clone(), var.clone()
        # Hooks on saved tensors may change a layout, which for the mask is part of the plan.
        ctx.rest = saved.operation, mask, saved.seed, mean, var
        ctx.save_for_backward(saved.x, weight, saved.stats, mask)
        if residual is not None:
            ctx.set_materialize_grads(False)
        return result

    @staticmethod
    def backward(ctx: Any, dy: Any, dtotal: Any = None) -> tuple[Any, ...]:
        if is_dynamo_compiling():
            return torch.compiler.disable(NormkitNorm.backward)(ctx, dy, dtotal)
        operation, mask, seed, mean, var = ctx.rest
        x, weight, stats, _ = ctx.saved_tensors
        if dy is None or is_grad_enabled() or not kernels_take(dy, dtotal):
            tape = _formulas.Tape(x, weight, mask, mean, var, seed)
            return None, *_formulas.backward(operation.plan, tape, dy, dtotal)
        _, _, want_weight, want_bias, want_residual = ctx.needs_input_grad
        # Without dropout the two gradients are equal, and autograd may share them, as for `+`.
        plan = operation.plan
        shared = want_residual and not plan.problem.dropout and plan.residual_gradient == plan.y
        wanted = True, want_weight or want_bias, want_residual and not shared
        given = dy, dtotal, x, weight, mask, stats, None
        dx, dweight, dbias, dresidual = operation.gradients.call(wanted, given, seed)
        return None, dx, dweight, dbias, dx if shared else dresidual


def kernels_take(dy: Any, dtotal: Any) -> bool:
    if type(dy) not in PLAIN or type(dtotal) not in PLAIN or watched():
        return False
    return in_memory(dy) and (dtotal is None or in_memory(dtotal))


# `Function.apply` is this, after a few microseconds of looking for `torch.func` transforms.
_apply = super(torch.autograd.Function, NormkitNorm).apply
# What autograd calls would only look for `backward`, and call it.
NormkitNorm._backward_cls.apply = NormkitNorm.backward


def differentiable(program: Compiled, keep: bool, inputs: tuple[Any, ...], seed: Any) -> Any:
    """Runs a forward program that keeps, under autograd. Only `keep` passes the `Saved` on."""
    call = [program, inputs, seed]
    result = _apply(call, inputs[0], inputs[1], inputs[2], inputs[4])
    return (result, call[-1]) if keep else result
