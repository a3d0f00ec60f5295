"""The kernels as PyTorch operators, for compilers, exporters and dispatch modes.

An operator cannot return None, so an empty tensor stands for each result that a call lacks.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from normkit._cache import sources
from normkit._calls.operation import prepare
from normkit._calls.saved import differentiable_of, saved_inputs_of
from normkit._core.arrays import Form
from normkit._core.backend import MOMENT_FIELDS, STATS_FIELDS, DeviceSeed
from normkit._core.layout import dense, fits, memory_order
from normkit._core.operands import (
    DIFFERENTIABLE,
    FOR_ACTIVATION,
    INPUTS,
    MARKED,
    TAPED,
    Inputs,
    Results,
    Role,
    SavedArrays,
    names,
)
from normkit._core.options import Norm
from normkit._core.plan import Plan
from normkit._math.moments import fields_of
from normkit.torch import _context, _formulas
from normkit.torch._dropout import seed_tensor
from normkit.torch._schema import NAMES, SCHEMAS, packed, tensors_in, unpacked
from normkit.torch._tensors import ARRAYS, NUMPY_DTYPES, TORCH_DTYPES, plan_of

_library = torch.library.Library("normkit", "DEF")
for _schema in SCHEMAS:
    _library.define(_schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides))
_NORM, _NORM_BACKWARD = torch.ops.normkit.norm.default, torch.ops.normkit.norm_backward.default

_NOT_KEPT = tuple(each.name for each in INPUTS if each.role is Role.DATA and not each.saved)
_like_x_of = attrgetter(*names(INPUTS, Role.DATA))
_IS_PARAMETER = tuple(each.role is Role.PARAMETER for each in DIFFERENTIABLE)
_taped_of = attrgetter(*names(TAPED))
_TRACED_SOURCES = sources.digest("_core", "_math", "torch").hex()


def forward(plan: Plan, inputs: Any, seed: Any) -> Any:
    """The `Results`, with None for each that the call lacks."""
    y, total, stats, fields = _NORM(*_arguments(plan, inputs, seed))
    return Results(y, total if plan.problem.add else None, stats, fields if plan.moments else None)


def tape_of(plan: Plan, inputs: Any, total: Any) -> Any:
    """The `Inputs` that `backward` takes. The total is None unless there was a fused add."""
    unread = dict.fromkeys(_NOT_KEPT if plan.problem.activation else _NOT_KEPT + FOR_ACTIVATION)
    return inputs._replace(x=inputs.x if total is None else total, **unread)


def _with_stand_ins(plan: Plan, tape: Any) -> Any:
    """The operator plans the call again, from the shapes and dtypes of inputs that it never reads.

    After a fused add, it takes the total in the residual's place.
    """
    x, forms = tape.x, plan.gradients
    stand_ins: dict[str, Tensor] = {}

    def like_x(form: Form) -> Tensor:
        dtype = TORCH_DTYPES[form.dtype]
        return x if x.dtype == dtype else torch.empty_like(x, dtype=dtype)

    if plan.problem.add:
        stand_ins |= {"x": like_x(forms.x), "residual": x}
    if forms.skip and tape.skip is None:
        stand_ins["skip"] = like_x(forms.skip)
    if forms.bias and tape.bias is None:
        shape = forms.bias.shape
        axes = range(x.ndim) if len(shape) == x.ndim else plan.roles.features
        sizes = [1 if n == 1 else x.shape[axis] for axis, n in zip(axes, shape, strict=True)]
        stand_ins["bias"] = x.new_empty(sizes, dtype=TORCH_DTYPES[forms.bias.dtype])
    return tape._replace(**stand_ins)


def backward(plan: Plan, tape: Any, seed: Any, stats: Any, dy: Any, dtotal: Any) -> tuple[Any, ...]:
    """Each differentiable input's gradient, or None: by the operator wherever that is right."""
    if (
        stats is None
        or dy is None
        or _context.needs_graph(dy, dtotal, *_taped_of(tape))
        or _context.transformed()
        or not _context.TRACEABLE.issuperset(map(type, (dy, dtotal)))
        or not (_context.in_memory(dy) and _context.in_memory(dtotal))
    ):
        return _formulas.backward(plan, tape, seed, dy, dtotal)
    # The gradients do not depend on the others, such as a bias, even if these require grad.
    inputs = (
        t.detach() if t is not None and t.requires_grad else t for t in _with_stand_ins(plan, tape)
    )
    arguments = _arguments(plan, Inputs(*inputs), seed)
    gradients = _NORM_BACKWARD(dy, dtotal, stats, plan.order, *arguments)
    return tuple(
        form and gradient.to(TORCH_DTYPES[form.dtype])
        for form, gradient in zip(differentiable_of(plan.gradients), gradients, strict=True)
    )


def _arguments(plan: Plan, inputs: Any, seed: Any) -> tuple[Any, ...]:
    return packed(plan.options, inputs, seed_tensor(seed, "cpu") if plan.problem.dropout else None)


def _seed(seed: Tensor | None, x: Tensor) -> Any:
    """One on x's GPU stays there. Reading it would wait, and a CUDA graph would replay it."""
    if seed is None:
        return 0
    stays = not seed.is_cpu and (seed.device, seed.dtype, seed.numel()) == (
        x.device,
        torch.int64,
        1,
    )
    return DeviceSeed(seed) if stays else int(seed) % 2**64


def _present(x: Tensor, results: Sequence[Any]) -> tuple[Tensor, ...]:
    return tuple([x.new_empty(0) if result is None else result for result in results])


def _kept_sizes(plan: Plan, x: Tensor) -> list[int]:
    return [n for axis, n in enumerate(plan.split(x.shape)) if axis not in plan.statistic_axes]


def _new_stats(plan: Plan, x: Tensor) -> Tensor:
    repeats = x.shape[0] if plan.problem.given is not None and plan.problem.sets > 1 else 1
    shape = STATS_FIELDS, repeats * math.prod(_kept_sizes(plan, x))
    return x.new_zeros(shape, dtype=TORCH_DTYPES[plan.problem.compute])


def _new(like: Tensor, order: Sequence[int], dtype: Any) -> Tensor:
    return torch.empty_permuted(like.shape, [*order], dtype=TORCH_DTYPES[dtype], device=like.device)


def _run_forward(*arguments: Any) -> tuple[Tensor, ...]:
    options, inputs, seed = unpacked(arguments)
    x = inputs.x
    operation, inputs = prepare(ARRAYS[x.device], options, inputs)
    if not options.norm.normalizes:
        return _present(x, Results(moments=torch.stack(fields_of(operation.forward(inputs)))))
    result, saved = operation.forward(inputs, None, _seed(seed, x), True)
    y, total = result if operation.plan.problem.add else (result, None)
    stats = saved.arrays.stats if x.numel() else _new_stats(operation.plan, x)
    fields = None if saved.fields is None else saved.fields.contiguous()
    return _present(x, (y, total, stats, fields))


def _key_compiler_caches() -> None:
    """They keep what was traced through normkit's code, and would serve it after an upgrade."""
    from torch._inductor import config

    own = {"torch.ops.normkit.norm": _TRACED_SOURCES}  # a change in place would go unnoticed
    config.unsafe_marked_cacheable_functions = config.unsafe_marked_cacheable_functions | own


def _trace_forward(*arguments: Any) -> tuple[Tensor, ...]:
    _key_compiler_caches()
    options, inputs, _ = unpacked(arguments)
    x, plan = inputs.x, plan_of(options, inputs)
    y = total = stats = fields = None
    if options.norm.normalizes:
        y, stats = _new(x, memory_order(plan.y), plan.y.dtype), _new_stats(plan, x)
    if plan.problem.add:
        total = _new(x, memory_order(plan.total), plan.total.dtype)
    if plan.moments:
        fields = x.new_empty((MOMENT_FIELDS, *_kept_sizes(plan, x)), dtype=torch.float64)
    return _present(x, (y, total, stats, fields))


def _run_backward(dy: Tensor, dtotal: Any, stats: Tensor, order: Any, *arguments: Any) -> Any:
    options, inputs, seed = unpacked(arguments)
    x = inputs.x
    arrays = ARRAYS[x.device]
    operation, inputs = prepare(arrays, options, inputs)
    plan = operation.plan
    # The order of the stats follows forward's layout, which x may have lost while it was saved.
    astray = {
        id(t): t
        for t, form in zip(_like_x_of(inputs), _like_x_of(plan.gradients), strict=True)
        if form
        and not (plan.order == (*order,) and fits(form, dense(form.shape, form.dtype, order)))
    }
    if astray:
        copies = {key: _new(t, order, NUMPY_DTYPES[t.dtype]).copy_(t) for key, t in astray.items()}
        inputs = Inputs(*(copies.get(id(t), t) for t in inputs))
        operation, inputs = prepare(arrays, options, inputs)
    if not x.numel():  # the plan counts statistics differently, and reads none
        stats = arrays.empty(plan.stats)
    expected = plan.stats.shape, TORCH_DTYPES[plan.stats.dtype], x.device
    if (stats.shape, stats.dtype, stats.device) != expected:
        raise ValueError("stats are not those that normkit::norm returned for these arguments")
    inputs = tape_of(plan, inputs, inputs.residual)
    saved = SavedArrays(*saved_inputs_of(inputs), stats.contiguous())
    gradients = differentiable_of(operation.backward(saved, dy, dtotal, seed=_seed(seed, x)))
    both = zip(gradients, _IS_PARAMETER, strict=True)
    return _present(x, [g.contiguous() if small and g is not None else g for g, small in both])


def _trace_backward(dy: Tensor, dtotal: Any, stats: Tensor, order: Any, *arguments: Any) -> Any:
    _key_compiler_caches()
    options, inputs, _ = unpacked(arguments)
    plan, gradients = plan_of(options, inputs), []
    for each in DIFFERENTIABLE:
        like, form = getattr(inputs, each.name), getattr(plan.gradients, each.name)
        axes = order if each.role is Role.DATA or like is None else range(like.ndim)
        gradients.append(form and _new(like, axes, form.dtype))
    return _present(inputs.x, gradients)


def _below_autograd(operator: Any, arguments: tuple[Any, ...]) -> Any:
    with torch._C._AutoDispatchBelowAutograd():
        return operator(*arguments)


class NormkitOperator(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        _, total, stats, fields = results = _below_autograd(_NORM, arguments)
        options, inputs, seed = unpacked(arguments)
        ctx.plan = plan = plan_of(options, inputs)
        if inputs.mean is not None:
            inputs = inputs._replace(mean=inputs.mean.clone(), var=inputs.var.clone())
        tape = tape_of(plan, inputs, total if plan.problem.add else None)
        if tape.mask is not None and tape.mask.dtype != torch.bool:
            tape = tape._replace(mask=tape.mask != 0)
        # The same as eager calls save, as a checkpoint may repeat a call by the other route.
        ctx.save_for_backward(*SavedArrays(*saved_inputs_of(tape), stats))
        ctx.rest = tape._replace(**dict.fromkeys(names(MARKED))), seed
        ctx.mark_non_differentiable(stats, fields, *([] if plan.problem.add else [total]))
        ctx.set_materialize_grads(False)
        return results

    @staticmethod
    def backward(ctx: Any, dy: Any, dtotal: Any, *_: Any) -> tuple[Any, ...]:
        (rest, seed), saved = ctx.rest, SavedArrays(*ctx.saved_tensors)
        tape = rest._replace(**{name: getattr(saved, name) for name in names(MARKED)})
        dtotal = dtotal if ctx.plan.problem.add else None
        gradients = backward(ctx.plan, tape, seed, saved.stats, dy, dtotal)
        named = dict(zip(names(DIFFERENTIABLE), gradients, strict=True))
        return tuple(map(named.get, NAMES[: len(ctx.needs_input_grad)]))


def differentiates(norm: Norm, inputs: Any) -> bool:
    """Whether the kernels have every gradient that autograd will ask of this call."""
    if not norm.normalizes:
        return not _context.needs_graph(inputs.x)
    return inputs.mean is None or not _context.needs_graph(inputs.mean, inputs.var)


def _forward_under_autograd(*arguments: Any) -> Any:
    """`register_autograd` would give forward mode a derivative of 0, and no error."""
    graph, transformed = _context.needs_graph(*tensors_in(arguments)), _context.transformed()
    if not (graph or transformed):
        return _below_autograd(_NORM, arguments)
    options, inputs, _ = unpacked(arguments)
    if transformed or not differentiates(options.norm, inputs):
        raise NotImplementedError(
            "normkit::norm, as in an exported program, has only reverse-mode derivatives of y and "
            "the total. Call normkit's functions or modules for the others and for torch.func."
        )
    return NormkitOperator.apply(*arguments)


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
