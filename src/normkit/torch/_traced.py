"""Calls that something is watching: a compiler, an exporter, a transform or a tensor subclass.

These functions take and return only tensors and constants, so `torch.compile` can put them in its
graph unread, and then run them on its fake tensors. So their options and inputs are bare tuples.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from normkit._core import checks
from normkit._core.operands import Inputs
from normkit._core.options import Options
from normkit._core.plan import Plan
from normkit._math.running import advance, over_examples
from normkit.torch import _context, _formulas, _operators, _transforms
from normkit.torch._dropout import draw_seed
from normkit.torch._repeats import is_repeat
from normkit.torch._tensors import check_tensor, form_of, has_kernels, plan_of, unpack


def forward(options: Any, inputs: Any, out: Any, seed: Any, keep: bool) -> Any:
    """y, the total, stats, the fields of the moments and a drawn seed, or None for each."""
    inputs = Inputs(*inputs)
    plan, x = _plan(options, inputs), inputs.x
    norm = plan.options.norm
    if out is not None:
        check_tensor("out", out, x.device)
        checks.out(form_of(out), plan.y)
        refuse_graph(out, inputs)
    if not isinstance(seed, Tensor | torch.SymInt | None):
        seed = checks.seed(seed)
    y = total = stats = fields = drawn = None
    if plan.problem.dropout and seed is None:
        seed = drawn = draw_seed("cpu" if _draws_as_eager_calls_do(x) else x.device)

    kernels = has_kernels(x.device) and _context.TRACEABLE.issuperset(map(type, inputs))
    if kernels and not _context.transformed() and _operators.differentiates(norm, inputs):
        y, total, stats, fields = _operators.forward(plan, inputs, seed)
    elif not norm.normalizes:
        fields = _formulas.moments(plan, inputs)
    else:
        kernel = _transforms.standardized if kernels and _transforms.take() else None
        y, total = _formulas.forward(plan, inputs, seed, kernel)
        if keep and plan.moments:
            fields = _formulas.moments(plan, inputs._replace(x=x.detach()))
    if out is not None:
        out.copy_(y)
    return y, total, stats, fields, drawn


def _draws_as_eager_calls_do(x: Tensor) -> bool:
    """A checkpoint may repeat a call by the other route, and must get the same seed."""
    plain = x.is_cuda and type(x) in _context.PLAIN and not _context.transformed()
    return plain and not torch.cuda.is_current_stream_capturing()


def backward(
    options: Any, inputs: Any, total: Any, stats: Any, seed: Any, dy: Any, dtotal: Any
) -> tuple[Any, ...]:
    inputs = Inputs(*inputs)
    plan = _plan(options, inputs)
    for name, gradient in plan.upstream(dy, dtotal).items():
        check_tensor(name, gradient, inputs.x.device)
        checks.shape(name, form_of(gradient), plan.y.shape, "the shape of y")
    tape = _operators.tape_of(plan, inputs, total)
    return _operators.backward(plan, tape, seed, stats, dy, dtotal)


def moments(options: Any, inputs: Any, total: Any) -> Tensor:
    """The fields of the moments behind a norm's statistics."""
    inputs = Inputs(*inputs)
    x = inputs.x if total is None else total
    return _formulas.moments(_plan(options, inputs), inputs._replace(x=x.detach()))


@torch.no_grad()
def update(fields: Tensor, mean: Any, var: Any, batches: Any, missed: Any, momentum: Any) -> None:
    """Moves running statistics on, in PyTorch's own operations."""
    for name, buffer in (("running_mean", mean), ("running_var", var)):
        check_tensor(name, buffer, None if getattr(buffer, "is_mps", False) else fields.device)
        if not buffer.is_floating_point():
            raise TypeError(f"{name} has dtype {buffer.dtype}: expected floats, which it will hold")
    moments, of_batch = unpack(fields), fields.ndim == 2
    if not of_batch:
        moments = over_examples(moments, unbiased=True)
    buffers = mean, var, batches, missed
    mean, var, batches, missed = (b if b is None else b.to(fields.device) for b in buffers)
    values = advance(mean, var, batches, moments, momentum, of_batch, missed)
    # A selective checkpoint expects the same operations again. A compiler repeats no update.
    repeated = type(fields) in _context.PLAIN and is_repeat(buffers[0])
    for buffer, value in zip(buffers, values, strict=True):
        if buffer is not None:
            buffer.copy_(buffer if repeated else value)


def refuse_graph(out: Any, inputs: tuple[Any, ...]) -> None:
    if _context.needs_graph(out, *inputs):
        raise ValueError(
            "got out, and a tensor that requires grad: expected one or the other, as in PyTorch. "
            "Leave out `out`, or call under torch.no_grad()."
        )


def _plan(options: Any, inputs: Any) -> Plan:
    return plan_of(Options(*map(_constant, options)), inputs)


def _constant(option: Any) -> Any:
    """A compiler makes symbols of numbers that it has seen change."""
    if isinstance(option, tuple | list | range):
        return tuple(map(_constant, option))
    if isinstance(option, torch.SymFloat):
        return float(option)
    return int(option) if isinstance(option, torch.SymInt) else option
