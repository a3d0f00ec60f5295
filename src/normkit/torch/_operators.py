"""The kernels as PyTorch operators, for compilers, exporters and dispatch modes.

An operator cannot return None, so an empty tensor stands for each result that a call lacks.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from normkit._calls.operation import Saved, prepare
from normkit._core.backend import MOMENT_FIELDS, STATS_FIELDS
from normkit._core.layout import dense, fits, memory_order
from normkit._core.plan import MASK, OVER_CHANNELS, Norm, Plan
from normkit.torch import _context, _formulas
from normkit.torch._dropout import seed_tensor
from normkit.torch._tensors import ARRAYS, TORCH_DTYPES, plan_of

_ARGUMENTS = (
    "Tensor x, Tensor? weight, Tensor? bias, Tensor? mask, Tensor? residual, Tensor? mean, "
    "Tensor? var, Tensor? seed, str name, int[] axes, int groups, float eps, float dropout"
)
_RESULTS = "(Tensor, Tensor, Tensor, Tensor)"
_TAGS = torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides
_library = torch.library.Library("normkit", "DEF")
# y, the total, stats and the fields of the moments
_library.define(f"norm({_ARGUMENTS}) -> {_RESULTS}", tags=_TAGS)
# The gradients of x, weight, bias and the residual. `order` is that of forward's plan.
_library.define(
    f"norm_backward(Tensor dy, Tensor? dtotal, Tensor stats, int[] order, {_ARGUMENTS}) "
    f"-> {_RESULTS}",
    tags=_TAGS,
)
_NORM, _NORM_BACKWARD = torch.ops.normkit.norm.default, torch.ops.normkit.norm_backward.default


def forward(name: str, plan: Plan, inputs: tuple[Any, ...], seed: Any) -> tuple[Any, ...]:
    """y, the total, stats and the fields of the moments, or None for each that the call lacks."""
    seed = seed_tensor(seed, "cpu") if plan.problem.dropout else None
    y, total, stats, fields = _NORM(*inputs[:7], seed, *_options(name, plan))
    return y, total if plan.problem.add else None, stats, fields if plan.moments else None


def backward(
    name: str, plan: Plan, tape: _formulas.Tape, bias: Any, stats: Any, dy: Any, dtotal: Any
) -> tuple[Any, ...]:
    """The gradients of x, weight, bias and the residual: by the operator wherever that is right."""
    x, weight, mask, mean, var, seed = tape
    if (
        stats is None
        or dy is None
        or _context.needs_graph(x, weight, mean, var, dy, dtotal)
        or _context.transformed()
        or not _context.TRACEABLE.issuperset(map(type, (dy, dtotal)))
        or not (_context.in_memory(dy) and _context.in_memory(dtotal))
    ):
        return _formulas.backward(plan, tape, dy, dtotal)
    seed = seed_tensor(seed, "cpu") if plan.problem.dropout else None
    tensors = x, weight, bias, mask, x if plan.problem.add else None, mean, var, seed
    gradients = _NORM_BACKWARD(dy, dtotal, stats, plan.order, *tensors, *_options(name, plan))
    forms = plan.y, plan.forms[1], plan.forms[2], plan.residual_gradient
    return tuple(
        form and gradient.to(TORCH_DTYPES[form.dtype])
        for form, gradient in zip(forms, gradients, strict=True)
    )


def _options(name: str, plan: Plan) -> tuple[Any, ...]:
    reduced, features, groups = plan.roles
    axes = features if name in OVER_CHANNELS else reduced
    return name, axes, groups if name == "group_norm" else 1, plan.problem.eps, plan.problem.dropout


def _call(arguments: Sequence[Any]) -> tuple[Norm, tuple[Any, ...], Any]:
    """An operator's arguments as norm, inputs and seed."""
    *inputs, seed, name, axes, groups, eps, dropout = arguments
    axis = axes[0] if name in OVER_CHANNELS else tuple(axes)
    return (name, axis, groups, eps, dropout), (*inputs, None), seed


def _number(seed: Tensor | None) -> int:
    return 0 if seed is None else int(seed) % 2**64


def _present(x: Tensor, *results: Any) -> tuple[Tensor, ...]:
    return tuple([x.new_empty(0) if result is None else result for result in results])


def _new_stats(name: str, plan: Plan, x: Tensor) -> Tensor:
    reduced, _, groups = plan.roles
    sizes = [n for axis, n in enumerate(x.shape) if axis not in reduced]
    if name == "group_norm":
        sizes[1] = groups
    return x.new_zeros((STATS_FIELDS, math.prod(sizes)), dtype=TORCH_DTYPES[plan.problem.compute])


def _new(like: Tensor, order: Sequence[int], dtype: Any) -> Tensor:
    return torch.empty_permuted(like.shape, [*order], dtype=TORCH_DTYPES[dtype], device=like.device)


def _run_forward(*arguments: Any) -> tuple[Tensor, ...]:
    norm, inputs, seed = _call(arguments)
    x = inputs[0]
    operation, inputs = prepare(ARRAYS[x.device], norm, inputs)
    if norm[0] == "moments":
        m = operation.moments(inputs)
        return _present(x, None, None, None, torch.stack([m.count, m.mean, m.mean_rest, m.var]))
    result, saved = operation.forward(inputs, None, _number(seed), True)
    y, total = result if operation.plan.problem.add else (result, None)
    stats = saved.stats if x.numel() else _new_stats(norm[0], operation.plan, x)
    return _present(x, y, total, stats, None if saved.fields is None else saved.fields.contiguous())


def _trace_forward(*arguments: Any) -> tuple[Tensor, ...]:
    norm, inputs, _ = _call(arguments)
    x, plan = inputs[0], plan_of(norm, inputs)
    y = total = stats = fields = None
    if norm[0] != "moments":
        y, stats = _new(x, memory_order(plan.y), plan.y.dtype), _new_stats(norm[0], plan, x)
    if plan.problem.add:
        total = _new(x, memory_order(plan.total), plan.total.dtype)
    if plan.moments:
        kept = [n for axis, n in enumerate(x.shape) if axis not in plan.roles.reduced]
        fields = x.new_empty((MOMENT_FIELDS, *kept), dtype=torch.float64)
    return _present(x, y, total, stats, fields)


def _run_backward(dy: Tensor, dtotal: Any, stats: Tensor, order: Any, *arguments: Any) -> Any:
    norm, inputs, seed = _call(arguments)
    x = inputs[0]
    arrays = ARRAYS[x.device]
    operation, inputs = prepare(arrays, norm, inputs)
    plan = operation.plan
    # The order of the stats follows forward's layout, which x may have lost while it was saved.
    if plan.order != tuple(order) or not fits(plan.work, plan.y):
        x = arrays.empty(dense(plan.y.shape, plan.y.dtype, order)).copy_(x)
        inputs = x, *inputs[1:4], x if plan.problem.add else None, *inputs[5:]
        operation, inputs = prepare(arrays, norm, inputs)
    if not x.numel():  # the plan counts statistics differently, and reads none
        stats = arrays.empty(plan.stats)
    expected = plan.stats.shape, TORCH_DTYPES[plan.stats.dtype], x.device
    if (stats.shape, stats.dtype, stats.device) != expected:
        raise ValueError("stats are not those that normkit::norm returned for these arguments")
    saved = Saved(operation, x, inputs[1], inputs[MASK], stats.contiguous(), None, _number(seed))
    dx, *parameters, dresidual = operation.backward(saved, dy, dtotal)
    return _present(x, dx, *[p if p is None else p.contiguous() for p in parameters], dresidual)


def _trace_backward(dy: Tensor, dtotal: Any, stats: Tensor, order: Any, *arguments: Any) -> Any:
    norm, inputs, _ = _call(arguments)
    x, plan = inputs[0], plan_of(norm, inputs)
    dweight, dbias = (
        form and _new(parameter, range(parameter.ndim), form.dtype)
        for parameter, form in zip(inputs[1:3], plan.forms[1:3], strict=True)
    )
    dresidual = _new(x, order, plan.y.dtype) if plan.problem.add else None
    return _present(x, _new(x, order, plan.y.dtype), dweight, dbias, dresidual)


def _below_autograd(operator: Any, arguments: tuple[Any, ...]) -> Any:
    with torch._C._AutoDispatchBelowAutograd():
        return operator(*arguments)


class NormkitOperator(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        _, total, stats, fields = results = _below_autograd(_NORM, arguments)
        norm, inputs, seed = _call(arguments)
        x, weight, bias, mask, residual, mean, var, _ = inputs
        ctx.name, ctx.plan = norm[0], plan_of(norm, inputs)
        given = (None, None) if mean is None else (mean.clone(), var.clone())
        ctx.save_for_backward(
            x if residual is None else total, weight, mask, *given, seed, bias, stats
        )
        ctx.mark_non_differentiable(stats, fields, *([total] if residual is None else []))
        ctx.set_materialize_grads(False)
        return results

    @staticmethod
    def backward(ctx: Any, dy: Any, dtotal: Any, *_: Any) -> tuple[Any, ...]:
        *tape, bias, stats = ctx.saved_tensors
        dtotal = dtotal if ctx.plan.problem.add else None
        gradients = backward(ctx.name, ctx.plan, _formulas.Tape(*tape), bias, stats, dy, dtotal)
        return *gradients[:3], None, gradients[3], *[None] * 8


def differentiates(name: str, inputs: tuple[Any, ...]) -> bool:
    """Whether the kernels have every gradient that autograd will ask of this call."""
    if inputs[5] is None and name != "moments":
        return True
    return not _context.needs_graph(inputs[0] if name == "moments" else None, *inputs[5:7])


def _forward_under_autograd(*arguments: Any) -> Any:
    """`register_autograd` would give forward mode a derivative of 0, and no error."""
    if _context.transformed() or not differentiates(arguments[8], arguments):
        raise NotImplementedError(
            "normkit::norm, as in an exported program, has only reverse-mode derivatives of y and "
            "the total. Call normkit's functions or modules for the others and for torch.func."
        )
    if _context.needs_graph(*arguments[:5]):
        return NormkitOperator.apply(*arguments)
    return _below_autograd(_NORM, arguments)


def _backward_under_autograd(*arguments: Any) -> Any:
    if _context.transformed() or _context.needs_graph(*arguments):
        raise NotImplementedError("normkit::norm_backward cannot be differentiated")
    return _below_autograd(_NORM_BACKWARD, arguments)


for _name, _run, _trace, _under_autograd in (
    ("norm", _run_forward, _trace_forward, _forward_under_autograd),
    ("norm_backward", _run_backward, _trace_backward, _backward_under_autograd),
):
    _library.impl(_name, _run, "CPU")
    _library.impl(_name, _run, "CUDA")
    _library.impl(_name, _under_autograd, "Autograd")
    torch.library.register_fake(f"normkit::{_name}", _trace, lib=_library)
