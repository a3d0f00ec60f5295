"""Calls that something is watching: a compiler, an exporter, a transform or a tensor subclass.

These functions take and return only tensors and constants, so `torch.compile` can put them in its
graph unread, and then run them on its fake tensors.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from normkit._core import checks
from normkit._core.plan import MASK, Norm, Plan
from normkit.torch import _context, _formulas, _operators, _transforms
from normkit.torch._dropout import draw_seed, dropped
from normkit.torch._tensors import check_tensor, form_of, has_kernels, plan_of


def forward(norm: Norm, inputs: tuple[Any, ...], out: Any, seed: Any, keep: bool) -> Any:
    """y, the total, stats, the fields of the moments and a drawn seed, or None for each."""
    name, plan, x = norm[0], _plan(norm, inputs), inputs[0]
    if out is not None:
        check_tensor("out", out, x.device)
        checks.out(form_of(out), plan.y)
        refuse_graph(out, inputs)
    if not isinstance(seed, Tensor | torch.SymInt | None):
        seed = checks.seed(seed)
    y = total = stats = fields = drawn = None
    if plan.problem.dropout and seed is None:
        seed = drawn = draw_seed(x.device)

    kernels = has_kernels(x.device) and _context.TRACEABLE.issuperset(map(type, inputs))
    if kernels and not _context.transformed() and _operators.differentiates(name, inputs):
        if drawn is None or x.is_cpu:
            y, total, stats, fields = _operators.forward(name, plan, inputs, seed)
        else:  # A CUDA graph would replay the seed that a kernel was launched with.
            inputs = dropped(plan, x, seed), *inputs[1:]
            y, total, *_ = _operators.forward(name, _plan((*norm[:4], 0), inputs), inputs, None)
    elif name == "moments":
        fields = _formulas.moments(plan, x, inputs[MASK])
    else:
        kernel = _transforms.standardized if kernels and _transforms.take() else None
        y, total = _formulas.forward(plan, inputs, seed, kernel)
        if keep and plan.moments:
            fields = _formulas.moments(plan, x.detach(), inputs[MASK])
    if out is not None:
        out.copy_(y)
    return y, total, stats, fields, drawn


def backward(
    norm: Norm, inputs: tuple[Any, ...], total: Any, stats: Any, seed: Any, dy: Any, dtotal: Any
) -> tuple[Any, ...]:
    plan = _plan(norm, inputs)
    x, weight, bias, mask, _, mean, var, _ = inputs
    if dtotal is not None and total is None:
        raise ValueError("got dtotal: expected it only after add_layer_norm or add_rms_norm")
    for name, gradient in {"dy": dy, "dtotal": dy if dtotal is None else dtotal}.items():
        check_tensor(name, gradient, x.device)
        checks.shape(name, form_of(gradient), plan.y.shape, "the shape of y")
    tape = _formulas.Tape(x if total is None else total, weight, mask, mean, var, seed)
    return _operators.backward(norm[0], plan, tape, bias, stats, dy, dtotal)


def moments(norm: Norm, inputs: tuple[Any, ...], total: Any) -> Tensor:
    """The fields of the moments behind a norm's statistics."""
    x = inputs[0] if total is None else total
    return _formulas.moments(_plan(norm, inputs), x.detach(), inputs[MASK])


def refuse_graph(out: Any, inputs: tuple[Any, ...]) -> None:
    if _context.needs_graph(out, *inputs):
        raise ValueError(
            "got out, and a tensor that requires grad: expected one or the other, as in PyTorch. "
            "Leave out `out`, or call under torch.no_grad()."
        )


def _plan(norm: Norm, inputs: tuple[Any, ...]) -> Plan:
    return plan_of(tuple(map(_constant, norm)), inputs)


def _constant(option: Any) -> Any:
    """A compiler makes symbols of numbers that it has seen change."""
    if isinstance(option, tuple | list | range):
        return tuple(map(_constant, option))
    if isinstance(option, torch.SymFloat):
        return float(option)
    return int(option) if isinstance(option, torch.SymInt) else option
