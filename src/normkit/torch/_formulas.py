"""The elementary formulas on tensors of any device and subclass, with results as kernels give."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from normkit._core.arrays import Form
from normkit._core.layout import memory_order
from normkit._core.operands import DIFFERENTIABLE, Role
from normkit._core.plan import Plan
from normkit._math.formulas import Formulas, Standardized
from normkit._math.masks import exposed
from normkit._math.moments import fields_of
from normkit._math.namespace import TorchNamespace
from normkit.torch._dropout import dropped
from normkit.torch._tensors import TORCH_DTYPES

_SPACE = TorchNamespace()


def forward(plan: Plan, inputs: Any, seed: Any, kernel: Any = None) -> tuple[Any, Any]:
    """y and the total of a fused add. `kernel` may take the place of `standardized(...).h`."""
    inputs = inputs._replace(x=_exposed(inputs.x, inputs.mask))
    x, problem, total = inputs.x, plan.problem, None
    by_kernel = kernel is not None and inputs.mean is None
    work = TORCH_DTYPES[problem.compute] if by_kernel else _most_precise(x)
    formulas = _formulas(plan, inputs, work)
    if problem.add:
        x = total = _as(formulas.total(dropped(plan, x.to(work), seed)), plan.total)
    if by_kernel:
        h = kernel(*formulas.by_statistic(x.to(work)), problem.center, problem.eps).reshape(x.shape)
    else:
        h, _ = formulas.normalized(x)
    return _as(formulas.output(h), plan.y), total


def moments(plan: Plan, inputs: Any) -> Tensor:
    """The fields of the moments behind each of a plan's statistics."""
    inputs = inputs._replace(x=_exposed(inputs.x, inputs.mask))
    home = "cpu" if inputs.x.is_mps else inputs.x.device
    formulas = _formulas(plan, inputs, _most_precise(inputs.x))
    return torch.stack(fields_of(formulas.moments(lambda part: part.to(home).double())))


def backward(plan: Plan, tape: Any, seed: Any, dy: Any, dtotal: Any) -> tuple[Any, ...]:
    """The gradient of each differentiable input, or None. Either given gradient may be None.

    `tape` is the `Inputs` with at least those that are `TAPED`. After a fused add, x is the total.
    """
    work = _most_precise(tape.x)
    formulas = _formulas(plan, tape, work)
    terms: dict[str, Tensor] = {}  # each gradient, before any sum over the axes that it lacks
    dx: Any = None
    if dy is not None:
        h, pull_back = formulas.normalized(tape.x)
        terms["bias"] = dz = formulas.upstream(_exposed(dy.to(work), tape.mask), h)
        if tape.weight is not None:
            terms["weight"] = dz * h
        if plan.problem.skip:
            terms["skip"] = dz.clone()
        dx = pull_back(formulas.weighted(dz))
    if dtotal is not None:
        dx = dtotal.to(work) if dx is None else dx + dtotal
    if dx is not None:
        dx = formulas.hide(dx)
        terms["x"] = dropped(plan, dx, seed)
        if plan.problem.add:
            terms["residual"] = dx.clone()

    def gradient(name: str, role: Role) -> Tensor | None:
        if name not in terms or (form := getattr(plan.gradients, name)) is None:
            return None
        term = terms[name]
        return _as(term if role is Role.DATA else _summed(plan, term, form), form)

    return tuple(gradient(each.name, each.role) for each in DIFFERENTIABLE)


def _summed(plan: Plan, term: Tensor, parameter: Form) -> Tensor:
    """Over the axes that the parameter does not vary along."""
    if len(parameter.shape) == term.ndim:
        return _SPACE.sum(term, tuple(axis for axis, n in enumerate(parameter.shape) if n == 1))
    others = tuple(axis for axis in range(term.ndim) if axis not in plan.roles.features)
    return _SPACE.sum(term, others).squeeze(others)


def standardized(
    x: Tensor, valid: Any, axes: tuple[int, ...], center: bool, eps: float
) -> Standardized:
    return Standardized(_SPACE, x, valid, axes, _most_precise(x), center, eps)


def _exposed(values: Tensor, mask: Tensor | None) -> Tensor:
    if mask is None or mask.dtype == torch.bool:
        return values
    return exposed(torch, values if values.is_floating_point() else values.double(), mask)


def _most_precise(x: Tensor) -> torch.dtype:
    """Of the float dtypes on x's device."""
    return torch.float32 if x.is_mps else torch.float64


def _formulas(plan: Plan, inputs: Any, dtype: torch.dtype) -> Formulas:
    if plan.mask_shape is not None:
        shape = [1 if n == 1 else inputs.x.shape[axis] for axis, n in enumerate(plan.mask_shape)]
        inputs = inputs._replace(mask=(inputs.mask != 0).reshape(shape))
    return Formulas(_SPACE, plan, inputs, dtype)


def _as(values: Tensor, form: Form) -> Tensor:
    """In the form's dtype and memory order."""
    order, values = memory_order(form), values.to(TORCH_DTYPES[form.dtype])
    if list(order) == sorted(order):
        return values.contiguous()
    return values.permute(order).contiguous().movedim(tuple(range(len(order))), order)
