"""Checks a call and plans it, from its options and its arrays' forms alone."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from normkit._core import checks
from normkit._core.arrays import Form
from normkit._core.backend import FLOAT32, FLOAT64, MOMENT_FIELDS, STATS_FIELDS, Problem
from normkit._core.layout import Arrangement, Roles, arrange, dense, fits, memory_order, row_order

# name, axis or channel_axis, groups, eps, dropout. The name is that of the public function,
# such as "layer_norm", "add_rms_norm" or "moments".
Norm: TypeAlias = tuple[str, Any, Any, Any, Any]
# A call's arrays travel as a tuple in this order, with None for those that it lacks.
INPUTS = ("x", "weight", "bias", "mask", "residual", "mean", "var", "mean_rest")
MASK = INPUTS.index("mask")
OVER_CHANNELS = ("batch_norm", "group_norm", "instance_norm")


@dataclass(frozen=True)
class Plan:
    problem: Problem
    roles: Roles
    order: tuple[int, ...]  # of x's axes, as kernels see them
    forms: tuple[Form | None, ...]  # what kernels need each input to be
    copied: tuple[bool, ...]  # the inputs that are not so already
    mask: Form | None  # as it came
    mask_shape: tuple[int, ...] | None  # at x's rank
    work: Form  # of x and every array of its size, as kernels see them
    y: Form  # and of x's gradient
    total: Form
    residual_gradient: Form | None
    stats: Form
    moments: Form | None  # where forward computes them: MOMENT_FIELDS, then the kept axes


def plain(norm: Norm) -> Norm:
    """The options as Python's own numbers and tuples."""
    name, axis, groups, eps, dropout = norm
    if name in OVER_CHANNELS:
        axis = checks.integer("channel_axis", axis)
    elif isinstance(axis, tuple | list | range):
        axis = tuple([checks.integer("axis", each) for each in axis])
    else:
        axis = checks.integer("axis", axis)
    groups, eps = checks.integer("groups", groups), checks.real("eps", eps)
    return name, axis, groups, eps, checks.real("dropout", dropout, most=1)


def make_plan(norm: Norm, inputs: tuple[Form | None, ...]) -> Plan:
    name, axis, groups, eps, dropout = plain(norm)
    x, _, _, mask, residual, mean, var, _ = inputs
    assert x is not None
    named = {key: form for key, form in zip(INPUTS, inputs, strict=True) if form is not None}
    dtypes = {key: checks.floating(key, form.dtype) for key, form in named.items()}
    roles = _roles(name, axis, groups, x.shape)
    _check_shapes(name, roles, named)

    own_order = order = memory_order(x)
    dtype = dtypes["x"]
    if residual is not None:
        dtype = widest(dtype, dtypes["residual"])
        # Dropout counts rows and columns in C order, whatever the layout.
        if dropout or arrange(x.shape, roles, order).layout.weight_on_outer:
            order = row_order(x.shape, roles)
    arrangement = arrange(x.shape, roles, order)
    work = dense(x.shape, dtype, arrangement.order)
    given = None if mean is None or var is None else widest(dtypes["mean"], dtypes["var"])

    forms = {"x": work, "residual": work}
    for key in named.keys() - {"x", "residual", "mask"}:
        wanted = given if given is not None and key in ("mean", "var") else dtypes[key]
        forms[key] = arrangement.part(x.shape, roles.features, wanted)
    copied = {key: not fits(named[key], forms[key]) for key in named.keys() - {"mask"}}
    mask_shape = mask_strides = None
    if mask is not None:
        mask_shape = _mask_shape(mask.shape, x.shape, roles)
        forms["mask"], mask_strides, copied["mask"] = _mask(mask, mask_shape, x.shape, arrangement)

    wide = FLOAT64 in [dtype, *(dtypes[key] for key in named.keys() & {"weight", "bias"})]
    problem = Problem(
        layout=arrangement.layout,
        dtype=dtype,
        compute=FLOAT64 if wide else FLOAT32,
        weight=dtypes.get("weight"),
        bias=dtypes.get("bias"),
        center="rms" not in name,
        eps=eps,
        mask=mask_strides,
        given=given,
        add=residual is not None,
        dropout=dropout,
    )
    with_moments = name in ("moments", "batch_norm", "instance_norm") and given is None
    return Plan(
        problem=problem,
        roles=roles,
        order=arrangement.order,
        forms=tuple(forms[key] if key in named else None for key in INPUTS),
        copied=tuple(copied.get(key, False) for key in INPUTS),
        mask=mask,
        mask_shape=mask_shape,
        work=work,
        y=dense(x.shape, dtypes["x"], own_order),
        total=dense(x.shape, dtype, own_order),
        residual_gradient=residual and dense(x.shape, dtypes["residual"], memory_order(residual)),
        stats=dense((STATS_FIELDS, problem.layout.statistics), problem.compute),
        moments=_moments(x.shape, roles, arrangement) if with_moments else None,
    )


def widest(first: np.dtype, second: np.dtype) -> np.dtype:
    """The float dtype that holds every value of both."""
    if first == second:
        return first
    return FLOAT64 if FLOAT64 in (first, second) else FLOAT32


def _roles(name: str, axis: Any, groups: Any, shape: tuple[int, ...]) -> Roles:
    if name not in OVER_CHANNELS:
        reduced = checks.axes("axis", axis, shape)
        return Roles(reduced, () if name == "moments" else reduced, 1)

    least = 3 if name == "instance_norm" else 2
    if len(shape) < least:
        needed = "a batch, a channel and a spatial" if least == 3 else "a batch and a channel"
        raise ValueError(f"x has shape {shape}: {name} expects at least {needed} axis")
    features = checks.axes("channel_axis", axis, shape)
    channels = shape[features[0]]
    others = tuple(a for a in range(len(shape)) if a not in features)
    if name == "batch_norm":
        return Roles(others, features, channels)
    if features == (0,):
        raise ValueError(
            f"channel_axis={axis} is the batch axis: {name} expects 1 to {len(shape) - 1}"
        )
    count = channels if name == "instance_norm" else checks.groups(groups, channels)
    return Roles(others[1:], features, count)


def _check_shapes(name: str, roles: Roles, named: dict[str, Form]) -> None:
    shape = named["x"].shape
    sizes = tuple(shape[axis] for axis in roles.features)
    for key in ("weight", "bias", "mean", "var"):
        if key in named:
            reason = f"the size of x {shape} on axis {', '.join(map(str, roles.features))}"
            checks.shape(key, named[key], sizes, reason)
    if "residual" in named:
        checks.shape("residual", named["residual"], shape, "the shape of x")
    elif name.startswith("add"):
        raise TypeError(f"residual is None: expected an array of x's shape {shape}")
    if ("mean" in named) != ("var" in named):
        got = "mean" if "mean" in named else "var"
        raise ValueError(f"got only {got}: expected both mean and var, or neither")
    if name == "batch_norm" and "mean" not in named and 0 < math.prod(shape) == sizes[0]:
        raise ValueError(
            f"x has shape {shape}, so one value per channel, and batch statistics need more than "
            "one. Pass mean and var, or use layer norm (layer_norm), which needs no batch."
        )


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
    mask: Form, mask_shape: tuple[int, ...], shape: tuple[int, ...], arrangement: Arrangement
) -> tuple[Form, tuple[int, ...], bool]:
    """The form and layout strides that kernels get, and whether that takes a copy."""
    long_axes = [axis for axis, size in enumerate(mask_shape) if size > 1]
    long_strides = [step for step, size in zip(mask.strides, mask.shape, strict=True) if size > 1]
    steps = dict(zip(long_axes, long_strides, strict=True))
    form, strides = arrangement.mask(shape, [axis for axis in steps if steps[axis]])
    as_given = mask._replace(strides=tuple(steps.get(axis, 0) for axis in range(len(shape))))
    if fits(as_given, form):
        return form, strides, False
    return *arrangement.mask(shape, long_axes), True


def _moments(shape: tuple[int, ...], roles: Roles, arrangement: Arrangement) -> Form:
    kept = [axis for axis in range(len(shape)) if axis not in roles.reduced]
    field = arrangement.part(shape, kept, FLOAT64)
    step = max(math.prod(field.shape), 1) * FLOAT64.itemsize
    return Form((MOMENT_FIELDS, *field.shape), (step, *field.strides), FLOAT64)
