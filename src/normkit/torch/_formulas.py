"""The norms in PyTorch's elementary operations, for where kernels cannot go.

These run on any device and tensor subclass, and can be differentiated to any order in any mode.
PyTorch's own norm operators cannot: some of their higher derivatives are wrong.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor

from normkit._core.arrays import Form
from normkit._core.layout import memory_order
from normkit._core.plan import Plan
from normkit.torch._dropout import dropped
from normkit.torch._standardized import Standardized, hide, reciprocal_root, summed, widest
from normkit.torch._tensors import TORCH_DTYPES


class Tape(NamedTuple):
    """What the gradients depend on. After a fused add, x is the total."""

    x: Tensor
    weight: Tensor | None
    mask: Tensor | None
    mean: Tensor | None
    var: Tensor | None
    seed: Any


def forward(plan: Plan, inputs: tuple[Any, ...], seed: Any, kernel: Any = None) -> tuple[Any, Any]:
    """y and the total of a fused add. `kernel` may take the place of `Standardized(...).h`."""
    x, weight, bias, mask, residual, mean, var, _ = inputs
    problem, valid = plan.problem, _valid(plan, x, mask)
    work = widest(x) if kernel is None or mean is not None else TORCH_DTYPES[problem.compute]
    total = None
    if residual is not None:
        total = hide(valid, residual.to(work) + dropped(plan, x.to(work), seed))
        x = total = _as(total, plan.total)
    if kernel is None or mean is not None:
        y = _normalized(plan, x, valid, mean, var)[0]
    else:
        y = kernel(*by_statistic(plan, x.to(work), valid), problem.center, problem.eps)
        y = y.reshape(x.shape)
    if weight is not None:
        y = y * _per_feature(plan, x, weight.to(work))
    if bias is not None:
        y = y + _per_feature(plan, x, bias.to(work))
    return _as(hide(valid, y), plan.y), total


def moments(plan: Plan, x: Tensor, mask: Tensor | None) -> Tensor:
    """The fields of the moments behind each of a plan's statistics."""
    return Standardized(*by_statistic(plan, x, _valid(plan, x, mask)), True, 0.0).fields()


def backward(plan: Plan, tape: Tape, dy: Tensor | None, dtotal: Tensor | None) -> tuple[Any, ...]:
    """The gradients of x, weight, bias and the residual. Either given gradient may be None."""
    x, weight, mask, mean, var, seed = tape
    work, valid = widest(x), _valid(plan, x, mask)
    dx: Any = None
    dweight = dbias = None
    if dy is not None:
        h, pull_back = _normalized(plan, x, valid, mean, var)
        dy = hide(valid, dy.to(work))
        others = [axis for axis in range(x.ndim) if axis not in plan.roles.features]
        if form := plan.forms[1]:
            dweight = _as(summed(dy * h, others).squeeze(others), form)
        if form := plan.forms[2]:
            dbias = _as(summed(dy, others).squeeze(others), form)
        dx = pull_back(dy if weight is None else dy * _per_feature(plan, x, weight))
    if dtotal is not None:
        dx = dtotal.to(work) if dx is None else dx + dtotal
    if dx is None:
        return None, None, None, None
    dx = hide(valid, dx)
    dresidual = plan.residual_gradient and _as(dx.clone(), plan.residual_gradient)
    return _as(dropped(plan, dx, seed), plan.y), dweight, dbias, dresidual


def _normalized(plan: Plan, x: Tensor, valid: Any, mean: Any, var: Any) -> tuple[Tensor, Any]:
    """h, and the function from its gradient to x's."""
    problem = plan.problem
    if mean is not None:
        x, mean, var = (array.to(widest(x)) for array in (hide(valid, x), mean, var))
        rstd = reciprocal_root(_per_feature(plan, x, var) + problem.eps)
        half = x / 2 - _per_feature(plan, x, mean) / 2  # the whole distance may overflow
        return half * (2 * rstd), rstd.mul
    own = Standardized(*by_statistic(plan, x, valid), problem.center, problem.eps)
    return own.h.reshape(x.shape), lambda g: own.pull_back(g.reshape(own.h.shape)).reshape(x.shape)


def by_statistic(plan: Plan, x: Tensor, valid: Any) -> tuple[Tensor, Any, tuple[int, ...]]:
    """x and its mask, reshaped such that each statistic covers the returned axes."""
    reduced, features, groups = plan.roles
    if features in ((), reduced) or groups == plan.y.shape[features[0]]:
        return x, valid, reduced
    (channel,) = features

    def split(array: Tensor) -> Tensor:
        size = array.shape[channel]
        halves = (1, 1) if size == 1 else (groups, size // groups)
        return array.reshape(*array.shape[:channel], *halves, *array.shape[channel + 1 :])

    axes = (channel + 1, *(axis + (axis > channel) for axis in reduced))
    return split(x), None if valid is None else split(valid), axes


def _valid(plan: Plan, x: Tensor, mask: Tensor | None) -> Tensor | None:
    """The mask as booleans of x's rank."""
    if mask is None or plan.mask_shape is None:
        return None
    shape = [1 if size == 1 else x.shape[axis] for axis, size in enumerate(plan.mask_shape)]
    return (mask == 1).reshape(shape)


def _per_feature(plan: Plan, x: Tensor, values: Tensor) -> Tensor:
    return values.reshape(
        [n if axis in plan.roles.features else 1 for axis, n in enumerate(x.shape)]
    )


def _as(values: Tensor, form: Form) -> Tensor:
    """In the form's dtype and memory order."""
    order, values = memory_order(form), values.to(TORCH_DTYPES[form.dtype])
    if list(order) == sorted(order):
        return values.contiguous()
    return values.permute(order).contiguous().movedim(tuple(range(len(order))), order)
