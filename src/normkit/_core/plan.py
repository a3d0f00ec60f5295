"""Checks a call and plans it, from its options and its arrays' forms alone."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from normkit._core import checks
from normkit._core.arrays import Form
from normkit._core.backend import FLOAT32, FLOAT64, MOMENT_FIELDS, STATS_FIELDS, Problem
from normkit._core.layout import (
    Arrangement,
    MaskLayout,
    Roles,
    arrange,
    by_example,
    dense,
    fits,
    gapless_run,
    gaps,
    memory_order,
    row_order,
)
from normkit._core.operands import INPUTS, Inputs, Role, names
from normkit._core.options import Options

_LIKE_X = names(INPUTS, Role.DATA)
_PARAMETERS = names(INPUTS, Role.PARAMETER)
_STATISTICS = names(INPUTS, Role.STATISTIC)


@dataclass(frozen=True, slots=True)
class Plan:
    options: Options  # plain, with a channel axis or a tuple of axes that is not negative
    # With parameters for each example, batch norm by its own statistics has more sets than batches.
    # Back ends never see that: `_calls.composed` takes it apart.
    problem: Problem
    roles: Roles
    order: tuple[int, ...]  # of x's axes, as kernels see them
    # These three are `Inputs`, with None for each that the call lacks.
    forms: Any  # what kernels need each to be; the smaller parameter gets the other's shape
    copied: Any  # whether it is not so already
    gradients: Any  # the form that the caller gets its gradient in
    mask: Form | None  # as it came
    mask_shape: tuple[int, ...] | None  # at x's rank
    work: Form  # of y, as kernels write it
    y: Form
    total: Form
    stats: Form
    moments: Form | None  # where forward computes them: MOMENT_FIELDS, then the kept axes

    def ranked(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """A parameter's or a given statistic's shape at x's rank."""
        rank = len(self.y.shape)
        sizes = dict(zip(self.roles.features, shape, strict=False))
        return shape if len(shape) == rank else tuple(sizes.get(axis, 1) for axis in range(rank))

    def broadcasts(self, name: str) -> bool:
        """Whether kernels see a parameter repeated, so that its gradient is yet to be summed."""
        own = getattr(self.gradients, name)
        return bool(own) and math.prod(own.shape) != math.prod(getattr(self.forms, name).shape)

    def split(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """A shape of x's rank, with group norm's channel axis as two: groups, and their size."""
        if not self.options.norm.grouped:
            return shape
        channel, groups = self.options.axis, self.options.groups
        halves = (1, 1) if shape[channel] == 1 else (groups, shape[channel] // groups)
        return (*shape[:channel], *halves, *shape[channel + 1 :])

    @property
    def statistic_axes(self) -> tuple[int, ...]:
        """Those that one statistic covers, in a shape from `split`."""
        if not self.options.norm.grouped:
            return self.roles.reduced
        return tuple(axis for axis in range(1, len(self.y.shape) + 1) if axis != self.options.axis)

    def upstream(self, dy: Any, dtotal: Any) -> dict[str, Any]:
        """The gradients that `backward` was given, by name, if these are the ones to give."""
        if dy is None:
            raise TypeError(f"dy is None: expected an array of y's shape {self.y.shape}")
        if dtotal is None:
            return {"dy": dy}
        if not self.problem.add:
            raise ValueError("got dtotal: expected it only after add_layer_norm or add_rms_norm")
        return {"dy": dy, "dtotal": dtotal}


def make_plan(options: Options, inputs: Any, on_cpu: bool = False) -> Plan:
    """`inputs` are the `Inputs`' forms. The CPU's kernels read more of those in place."""
    options = options.plain()
    norm, x = options.norm, inputs.x
    named = {name: form for name, form in inputs._asdict().items() if form is not None}
    dtypes = {name: checks.floating(name, form.dtype) for name, form in named.items()}
    roles = _roles(options, x.shape)
    _check_shapes(options, roles, named)

    own_order = order = memory_order(x)
    varying = {n: _varying(named[n].shape, x.shape, roles) for n in _PARAMETERS if n in named}
    set_axes = max(varying.values(), key=len, default=())
    if set_axes:
        order = _sets_first(x.shape, roles, order, list(varying.values()))
    dtype = dtypes["x"]
    if inputs.residual is not None:
        dtype = promoted(dtype, dtypes["residual"])
        # Dropout counts rows and columns in C order, whatever the layout.
        if options.dropout or arrange(x.shape, roles, order).layout.weight_on_outer:
            order = row_order(x.shape, roles)
    arrangement = arrange(x.shape, roles, order)

    forms, copied, gradients = {}, {}, {}
    mask_shape = mask_strides = shared_mask = None
    if (mask := inputs.mask) is not None:
        mask_shape = _mask_shape(mask.shape, x.shape, roles)
        may_share = on_cpu and not set_axes
        read, copied["mask"] = _mask(mask, mask_shape, x.shape, arrangement, may_share)
        forms["mask"], mask_strides, shared_mask = read
    data = {name: dtypes[name] for name in _LIKE_X if name in named}
    data["y"] = promoted(dtypes["x"], dtypes.get("skip", dtypes["x"]))
    wide = FLOAT64 in [*data.values(), *(dtypes[name] for name in _PARAMETERS if name in named)]
    compute = FLOAT64 if wide else FLOAT32
    # The gradient of a broadcast parameter is rounded only once it has been summed.
    seen = {name: dtypes[name] if axes == set_axes else compute for name, axes in varying.items()}
    # A slope of 0 would turn a z that overflowed into NaN.
    is_relu = options.activation == "leaky_relu" and options.negative_slope == 0
    problem = Problem(
        layout=arrangement.layout,
        dtype=dtype,
        compute=compute,
        weight=seen.get("weight"),
        bias=seen.get("bias"),
        center=norm.centers,
        eps=options.eps,
        mask=mask_strides,
        shared_mask=shared_mask,
        given=None if inputs.mean is None else promoted(dtypes["mean"], dtypes["var"]),
        add=inputs.residual is not None,
        dropout=options.dropout,
        activation="relu" if is_relu else options.activation,
        negative_slope=options.negative_slope if options.activation == "leaky_relu" else 0.0,
        skip=inputs.skip is not None,
        unlike=tuple((name, own) for name, own in data.items() if own != dtype),
        sets=math.prod(x.shape[axis] for axis in set_axes),
    )
    if set_axes and problem.given is not None:
        problem = by_example(problem)

    for operand, form in zip(INPUTS, inputs, strict=True):
        if form is None or operand.role is Role.MASK:
            continue
        name = operand.name
        if operand.role is Role.DATA:
            forms[name] = dense(x.shape, operand.dtype(problem), arrangement.order)
            gradient = dense(x.shape, dtypes[name], memory_order(form))
        else:
            own = dtypes[name] if operand.role is Role.PARAMETER else operand.dtype(problem)
            axes = range(len(x.shape)) if len(form.shape) == len(x.shape) else roles.features
            sizes = dict(zip(axes, form.shape, strict=True))
            ranked = tuple(sizes.get(axis, 1) for axis in range(len(x.shape)))
            forms[name] = gradient = arrangement.part(ranked, axes, own)
            if varying.get(name, set_axes) != set_axes:
                full = _spanning(x.shape, set_axes + roles.features)
                forms[name] = dense(full, compute, arrangement.order)
        copied[name] = form.shape != forms[name].shape or not fits(form, forms[name])
        if operand.differentiable:
            gradients[name] = gradient

    layout = problem.layout
    if norm.normalizes and not norm.over_channels and layout.size == layout.batch * layout.depth:
        problem = replace(problem, gaps=gaps(x, forms["x"], layout.depth))
    elif on_cpu and copied["x"] and problem.sets == 1:
        problem = replace(problem, gaps=gaps(x, forms["x"], gapless_run(layout)))
    if problem.gaps:
        forms["x"], copied["x"] = x, False

    y = dense(x.shape, data["y"], own_order)
    with_moments = norm.has_moments and problem.given is None
    axis = options.axis % len(x.shape) if norm.over_channels else roles.reduced
    return Plan(
        options=options._replace(axis=axis),
        problem=problem,
        roles=roles,
        order=arrangement.order,
        forms=Inputs(**forms),
        copied=Inputs(**copied),
        gradients=Inputs(**gradients),
        mask=mask,
        mask_shape=mask_shape,
        work=dense(x.shape, y.dtype, arrangement.order),
        y=y,
        total=y if dtype == y.dtype else dense(x.shape, dtype, own_order),
        stats=dense((STATS_FIELDS, problem.layout.statistics), problem.compute),
        moments=_moments(x.shape, roles, arrangement) if with_moments else None,
    )


def promoted(first: np.dtype, second: np.dtype) -> np.dtype:
    """The float dtype that holds every value of both."""
    if first == second:
        return first
    return FLOAT64 if FLOAT64 in (first, second) else FLOAT32


def _roles(options: Options, shape: tuple[int, ...]) -> Roles:
    name, norm, axis = options.name, options.norm, options.axis
    if not norm.over_channels:
        reduced = checks.axes("axis", axis, shape)
        return Roles(reduced, reduced if norm.normalizes else (), 1)

    spatial = norm.per_example and not norm.grouped  # or each statistic would have one value
    if len(shape) < 2 + spatial:
        needed = "a batch, a channel and a spatial" if spatial else "a batch and a channel"
        raise ValueError(f"x has shape {shape}: {name} expects at least {needed} axis")
    (channel,) = features = checks.axes("channel_axis", axis, shape)
    others = tuple(a for a in range(len(shape)) if a != channel)
    if norm.over_batch:
        return Roles(others, features, shape[channel])
    if channel == 0:
        raise ValueError(
            f"channel_axis={axis} is the batch axis: {name} expects 1 to {len(shape) - 1}"
        )
    groups = checks.groups(options.groups, shape[channel]) if norm.grouped else shape[channel]
    return Roles(others[1:], features, groups)


def _check_shapes(options: Options, roles: Roles, named: dict[str, Form]) -> None:
    shape = named["x"].shape
    sizes = tuple(shape[axis] for axis in roles.features)
    for name in _PARAMETERS + _STATISTICS:
        if name in named and named[name].shape != sizes:
            ranked = _ranked_shapes(options, roles, shape) if name in _PARAMETERS else []
            if named[name].shape not in ranked:
                reason = f"the size of x {shape} on axis {', '.join(map(str, roles.features))}"
                others = " or ".join(str(each) for each in dict.fromkeys(ranked) if each != sizes)
                also = f", or at x's rank {others}" if others else ""
                checks.shape(name, named[name], sizes, reason + also)
    for name in _LIKE_X:
        if name in named:
            checks.shape(name, named[name], shape, "the shape of x")
    if options.norm.adds and "residual" not in named:
        raise TypeError(f"residual is None: expected an array of x's shape {shape}")
    if ("mean" in named) != ("var" in named):
        got = "mean" if "mean" in named else "var"
        raise ValueError(f"got only {got}: expected both mean and var, or neither")
    if options.norm.over_batch and "mean" not in named and 0 < math.prod(shape) == math.prod(sizes):
        raise ValueError(
            f"x has shape {shape}, so one value per channel, and batch statistics need more than "
            "one. Pass mean and var, or use layer norm (layer_norm), which needs no batch."
        )


def _ranked_shapes(options: Options, roles: Roles, shape: tuple[int, ...]) -> list[tuple[int, ...]]:
    """Those that a parameter may have at x's rank."""
    leading = [0] if options.norm.over_channels else range(len(shape))
    leading = [axis for axis in leading if axis not in roles.features]
    return [_spanning(shape, (*leading[:n], *roles.features)) for n in range(len(leading) + 1)]


def _spanning(shape: tuple[int, ...], axes: tuple[int, ...]) -> tuple[int, ...]:
    """The shape with size 1 on all other axes."""
    return tuple(size if axis in axes else 1 for axis, size in enumerate(shape))


def _varying(own: tuple[int, ...], shape: tuple[int, ...], roles: Roles) -> tuple[int, ...]:
    """The axes along which a parameter has several sets. An empty x uses none of them."""
    if len(own) != len(shape) or 0 in shape:
        return ()
    return tuple(axis for axis, size in enumerate(own) if size > 1 and axis not in roles.features)


def _sets_first(
    shape: tuple[int, ...], roles: Roles, order: tuple[int, ...], varying: list[tuple[int, ...]]
) -> tuple[int, ...]:
    """An order like x's own, in which each set of either parameter applies to one piece of x."""

    def moved(order: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(sorted(order, key=lambda axis: sum(axis not in axes for axes in varying)))

    # Batch norm's examples must stay outermost too.
    apart = roles._replace(
        reduced=tuple(a for a in roles.reduced if a not in max(varying, key=len))
    )
    return moved(arrange(shape, apart, moved(order)).order)


def _mask_shape(mask: tuple[int, ...], shape: tuple[int, ...], roles: Roles) -> tuple[int, ...]:
    absent = [roles.features]
    if not roles.features:
        # Plain moments name no feature axes, so these may be the kept ones, as in batch norm,
        # the reduced ones, as in layer norm, or one kept axis, as in instance norm.
        kept = tuple(axis for axis in range(len(shape)) if axis not in roles.reduced)
        absent = [kept]
        if mask != tuple(shape[axis] for axis in roles.reduced):
            absent += [roles.reduced, *((axis,) for axis in kept)]
    return checks.mask_shape(mask, shape, absent)


def _mask(
    mask: Form,
    mask_shape: tuple[int, ...],
    shape: tuple[int, ...],
    arrangement: Arrangement,
    may_share: bool,
) -> tuple[MaskLayout, bool]:
    """What kernels get, and whether that takes a copy."""
    long_axes = [axis for axis, size in enumerate(mask_shape) if size > 1]
    long_strides = [step for step, size in zip(mask.strides, mask.shape, strict=True) if size > 1]
    steps = dict(zip(long_axes, long_strides, strict=True))
    read = arrangement.mask(shape, [axis for axis in steps if steps[axis]], may_share)
    as_given = mask._replace(strides=tuple(steps.get(axis, 0) for axis in range(len(shape))))
    if fits(as_given, read.form):
        return read, False
    return arrangement.mask(shape, long_axes, may_share), True


def _moments(shape: tuple[int, ...], roles: Roles, arrangement: Arrangement) -> Form:
    kept = [axis for axis in range(len(shape)) if axis not in roles.reduced]
    field = arrangement.part(shape, kept, FLOAT64)
    step = max(math.prod(field.shape), 1) * FLOAT64.itemsize
    return Form((MOMENT_FIELDS, *field.shape), (step, *field.strides), FLOAT64)
