"""The kernels under autograd, with as little as possible in between."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from normkit._operation import Operation, Saved
from normkit.torch import _formulas
from normkit.torch._context import direct, in_memory


class NormkitNorm(torch.autograd.Function):
    """`call` is the list [operation, inputs, seed], and gets the `Saved` appended."""

    @staticmethod
    def forward(ctx: Any, call: list[Any], x: Tensor, weight: Any, bias: Any, residual: Any) -> Any:
        operation, inputs, seed = call
        result, saved = operation.forward(inputs, None, seed, True)
        call.append(saved)
        mask, mean, var = inputs[3], inputs[5], inputs[6]
        # Running statistics move on before backward, and PyTorch does not count that as a change.
        given = (None, None) if mean is None else (mean.clone(), var.clone())
        # Hooks on saved tensors may change a layout, which for the mask is part of the plan.
        ctx.rest = operation, mask, saved.seed, given
        ctx.save_for_backward(saved.x, weight, saved.stats, mask)
        if residual is not None:
            ctx.set_materialize_grads(False)
        return result

    @staticmethod
    def backward(ctx: Any, dy: Any, dtotal: Any = None) -> tuple[Any, ...]:
        if torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(NormkitNorm.backward)(ctx, dy, dtotal)
        operation, mask, seed, (mean, var) = ctx.rest
        x, weight, stats, _ = ctx.saved_tensors
        if dy is None or torch.is_grad_enabled() or not kernels_take(dy, dtotal):
            tape = _formulas.Tape(x, weight, mask, mean, var, seed)
            return None, *_formulas.backward(operation.plan, tape, dy, dtotal)
        _, _, want_weight, want_bias, want_residual = ctx.needs_input_grad
        # Without dropout the two gradients are equal, and autograd may share them, as for `+`.
        plan = operation.plan
        shared = want_residual and not plan.problem.dropout and plan.residual_gradient == plan.y
        dx, dweight, dbias, dresidual = operation.backward(
            Saved(operation, x, weight, mask, stats, None, seed),
            dy,
            dtotal,
            want_parameters=want_weight or want_bias,
            want_residual=want_residual and not shared,
        )
        return None, dx, dweight, dbias, dx if shared else dresidual


def kernels_take(dy: Any, dtotal: Any) -> bool:
    return direct((dy, dtotal)) and in_memory(dy) and (dtotal is None or in_memory(dtotal))


# `Function.apply` is this, after a few microseconds of looking for `torch.func` transforms.
_apply = super(torch.autograd.Function, NormkitNorm).apply


def differentiable(operation: Operation, inputs: tuple[Any, ...], seed: Any) -> tuple[Any, Saved]:
    call = [operation, inputs, seed]
    return _apply(call, inputs[0], inputs[1], inputs[2], inputs[4]), call[-1]  # type: ignore[return-value]
