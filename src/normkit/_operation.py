"""Runs a plan on one library's arrays: stages the inputs, allocates results, calls the kernels."""

from __future__ import annotations

import math
import secrets
from collections.abc import Hashable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from normkit import _checks
from normkit._arrays import Arrays, Form
from normkit._backend import Array, Kernels, Problem
from normkit._layout import dense, fits, memory_order
from normkit._moments import Moments
from normkit._plan import INPUTS, MASK, Norm, Plan, make_plan

_MOST_CACHED = 1024  # a plan and its kernels' settings take about 10 KB


class Gradients(NamedTuple):
    """The gradient of each input, or None for one that the forward call was not given."""

    x: Array
    weight: Array
    bias: Array
    residual: Array


def prepare(
    arrays: Arrays, norm: Norm, inputs: tuple[Any, ...]
) -> tuple[Operation, tuple[Array, ...]]:
    """The checked operation for a call, and the call's inputs as arrays."""
    # 2.0 and True equal 2 and 1 as keys, but are refused as axes and group counts.
    options: Any = norm, type(norm[1]), type(norm[2])
    try:
        return arrays.operations[options, arrays.fingerprint(inputs)], inputs
    except (KeyError, TypeError):  # a TypeError is an unhashable option
        pass
    if isinstance(norm[1], list | range):
        return prepare(arrays, (norm[0], tuple(norm[1]), *norm[2:]), inputs)
    if inputs[0] is None:
        raise TypeError("x is None: expected an array")
    accepted = [
        None if value is None else arrays.accept(name, value)
        for name, value in zip(INPUTS, inputs, strict=True)
    ]
    mask = accepted[MASK]
    if mask is not None and (dtype := arrays.form(mask).dtype) != np.dtype(bool):
        _checks.floating("mask", dtype)
        accepted[MASK] = arrays.valid(mask)
    inputs = tuple(accepted)

    key = options, arrays.fingerprint(inputs)
    cacheable = all(isinstance(option, Hashable) for option in norm)
    operation = arrays.operations.get(key) if cacheable else None
    if operation is None:
        forms = tuple(None if array is None else arrays.form(array) for array in inputs)
        operation = Operation(arrays, make_plan(norm, forms))
        if cacheable:
            _remember(arrays.operations, key, operation)
    return operation, inputs


def _remember(cache: dict[Hashable, Any], key: Hashable, value: Any) -> None:
    if len(cache) >= _MOST_CACHED:
        cache.clear()
    cache[key] = value


class _Empty:
    """Stands in for a back end where x has no elements."""

    def forward(self, arrays: Arrays, buffers: tuple[Array, ...], seed: int) -> None:
        self._zero(arrays, buffers[-1:])

    def backward(self, arrays: Arrays, buffers: tuple[Array, ...], seed: int) -> None:
        self._zero(arrays, buffers[-2:])

    @staticmethod
    def _zero(arrays: Arrays, sums: tuple[Array, ...]) -> None:
        for array in sums:
            if array is not None and 0 not in array.shape:
                arrays.copy(array, arrays.zeros(arrays.form(array)))


class _Stage:
    """The arrays and kernels for x's shape in one dtype."""

    def __init__(self, arrays: Arrays, problem: Problem, form: Form) -> None:
        self.form = form
        self.new = arrays.allocator(form)
        self.kernels: Kernels = arrays.kernels(problem) if math.prod(form.shape) else _Empty()


class Operation:
    """A plan, bound to one library and device."""

    def __init__(self, arrays: Arrays, plan: Plan) -> None:
        self.arrays, self.plan = arrays, plan
        self._stage = _Stage(arrays, plan.problem, plan.work)
        self._direct = not any(plan.copied) and fits(plan.work, plan.y)
        self._add, self._dropout = plan.problem.add, plan.problem.dropout
        self._new_stats = arrays.allocator(plan.stats)
        self._new_moments = plan.moments and arrays.allocator(plan.moments)
        self._new_dweight, self._new_dbias = (f and arrays.allocator(f) for f in plan.forms[1:3])
        self._gradient_stages: dict[Hashable, tuple[_Stage, bool]] = {}
        self._fitting_outs: dict[Hashable, bool] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Operation, (self.arrays, self.plan)

    def forward(
        self, inputs: tuple[Array, ...], out: Array = None, seed: Any = None, keep: bool = False
    ) -> Any:
        """y, or (y, total) for a fused add. With `keep`, that result and a `Saved`."""
        if seed is not None:
            seed = _checks.seed(seed)
        else:
            seed = secrets.randbits(64) if self._dropout else 0
        stage = self._stage
        if out is None:
            y = stage.new()
        else:
            target, usable = self.target(out, inputs, keep)
            y = target if usable else stage.new()
        total = stage.new() if self._add else None
        stats = moments = None
        if keep:
            stats = self._new_stats()
            moments = self._new_moments and self._new_moments()

        staged = inputs if self._direct else self._staged(inputs)
        stage.kernels.forward(self.arrays, staged + (y, total, stats, moments), seed)  # noqa: RUF005

        if out is not None:
            if not usable:
                self.arrays.copy(target, y)
            y = out
        if not self._direct:
            y = y if out is not None else self._as(y, self.plan.y)
            total = self._as(total, self.plan.total)
        result = y if total is None else (y, total)
        if not keep:
            return result
        x = inputs[0] if total is None else total
        return result, Saved(self, x, inputs[1], inputs[MASK], stats, moments, seed)

    def moments(self, inputs: tuple[Array, ...]) -> Moments:
        assert self._new_moments is not None
        fields = self._new_moments()
        buffers = (*self._staged(inputs), None, None, None, fields)
        self._stage.kernels.forward(self.arrays, buffers, 0)
        return self.unpack_moments(fields)

    def unpack_moments(self, fields: Array) -> Moments:
        count, mean, rest, var = (self.arrays.field(fields, field) for field in range(4))
        form = self.arrays.form(count)
        whole = self._as(count, dense(form.shape, np.dtype(np.int64), memory_order(form)))
        return Moments(whole, mean, var, rest)

    def backward(
        self,
        saved: Saved,
        dy: Any,
        dtotal: Any = None,
        *,
        means: Array = None,
        want_x: bool = True,
        want_parameters: bool = True,
        want_residual: bool = True,
    ) -> Gradients:
        """`means`, and `want_x=False`, are for given statistics only: see `Kernels.backward`."""
        arrays, plan = self.arrays, self.plan
        x, weight, mask, stats = saved.x, saved.weight, saved.mask, saved.stats
        # The saved arrays are part of the key, as their owner may have changed their form since.
        known = self._gradient_stages.get(arrays.fingerprint((dy, dtotal, x, weight, mask, stats)))
        if known is None:
            dy, dtotal, known = self._check_gradients(saved, dy, dtotal)
        stage, direct = known
        if not direct:
            dy, dtotal, x = (self._as(array, stage.form) for array in (dy, dtotal, x))
            weight, mask = self._as(weight, plan.forms[1]), self._staged_mask(mask)
            stats = self._as(stats, plan.stats)

        dx = stage.new() if want_x else None
        dresidual = stage.new() if self._add and want_residual else None
        dweight = dbias = None
        if want_parameters:
            dweight = self._new_dweight and self._new_dweight()
            dbias = self._new_dbias and self._new_dbias()
        buffers = dy, x, weight, mask, stats, dtotal, means, dx, dresidual, dweight, dbias
        stage.kernels.backward(arrays, buffers, saved.seed)
        if not direct:
            dx, dresidual = self._as(dx, plan.y), self._as(dresidual, plan.residual_gradient)
        return tuple.__new__(Gradients, (dx, dweight, dbias, dresidual))

    def _check_gradients(
        self, saved: Saved, dy: Any, dtotal: Any
    ) -> tuple[Array, Array, tuple[_Stage, bool]]:
        arrays, plan = self.arrays, self.plan
        if dy is None:
            raise TypeError(f"dy is None: expected an array of y's shape {plan.y.shape}")
        if dtotal is not None and not self._add:
            raise ValueError("got dtotal: expected it only after add_layer_norm or add_rms_norm")
        dy = arrays.accept("dy", dy)
        dtotal = None if dtotal is None else arrays.accept("dtotal", dtotal)
        named = {"dy": dy, "dtotal": dtotal, "the saved x": saved.x}
        forms = {name: arrays.form(array) for name, array in named.items() if array is not None}
        dtype = plan.work.dtype
        for name, form in forms.items():
            _checks.shape(name, form, plan.y.shape, "the shape of y")
            # Rounding a wider gradient to a narrower x would cost accuracy, so x is widened.
            if _checks.floating(name, form.dtype) != dtype:
                dtype = plan.problem.compute
        stage = self._stage
        if dtype != plan.work.dtype:
            form = dense(plan.work.shape, dtype, plan.order)
            stage = _Stage(arrays, replace(plan.problem, dtype=dtype), form)
        results = [form for form in (plan.y, plan.residual_gradient) if form]
        direct = self._direct and all(fits(f, stage.form) for f in (*forms.values(), *results))
        direct = (0 in plan.y.shape or self._check_saved(saved)) and direct
        key = arrays.fingerprint((dy, dtotal, saved.x, saved.weight, saved.mask, saved.stats))
        if key is not None:
            _remember(self._gradient_stages, key, (stage, direct))
        return dy, dtotal, (stage, direct)

    def _check_saved(self, saved: Saved) -> bool:
        """Whether the saved weight and statistics are still in the form that kernels need."""
        arrays, plan, unchanged = self.arrays, self.plan, True
        for name, array, form in (
            ("the saved weight", saved.weight, plan.forms[1]),
            ("the saved statistics", saved.stats, plan.stats),
            ("the saved mask", saved.mask, plan.mask),
        ):
            if form is not None:
                _checks.shape(name, arrays.form(array), form.shape, "as in the forward call")
                unchanged &= fits(arrays.form(array), form)
        if plan.mask and not plan.copied[MASK] and not fits(arrays.form(saved.mask), plan.mask):
            raise ValueError(
                "the saved mask has changed its strides or dtype since the forward call"
            )
        return unchanged

    def target(self, out: Any, inputs: tuple[Array, ...], keep: bool) -> tuple[Array, bool]:
        """`out` as an array, and whether kernels may write straight to it."""
        arrays = self.arrays
        fitting = self._fitting_outs.get(arrays.fingerprint((out,)))
        if fitting is None:
            if not hasattr(out, "dtype") or np.isscalar(out):
                raise TypeError(f"out is a {type(out).__name__}: expected an array")
            out = arrays.accept("out", out)
            form = arrays.form(out)
            _checks.out(form, self.plan.y)
            fitting = fits(form, self.plan.work)
            _remember(self._fitting_outs, arrays.fingerprint((out,)), fitting)
        if not arrays.writable(out):
            raise ValueError("out is read-only: expected a writable array")
        for name, array in zip(INPUTS, inputs, strict=True):
            if array is not None and 0 not in out.shape and arrays.overlap(out, array):
                if keep:
                    raise ValueError(
                        f"out overlaps {name}, which backward needs: expected separate memory"
                    )
                fitting &= array is out and name in ("x", "residual")
        return out, fitting

    def _staged(self, inputs: tuple[Array, ...]) -> tuple[Array, ...]:
        plan = self.plan
        return tuple(
            self._staged_mask(array)
            if index == MASK
            else self._copy(array, form)
            if copy
            else array
            for index, (array, form, copy) in enumerate(
                zip(inputs, plan.forms, plan.copied, strict=True)
            )
        )

    def _staged_mask(self, mask: Array) -> Array:
        if not self.plan.copied[MASK]:
            return mask
        return self._copy(self.ranked(mask), self.plan.forms[MASK])

    def ranked(self, mask: Array) -> Array:
        """The mask at x's rank."""
        shape = self.plan.mask_shape
        return None if mask is None or shape is None else self.arrays.reshape(mask, shape)

    def _as(self, array: Array, form: Form | None) -> Array:
        """The array in this form, copied only if it must be."""
        if array is None or form is None or fits(self.arrays.form(array), form):
            return array
        return self._copy(array, form)

    def _copy(self, array: Array, form: Any) -> Array:
        copy = self.arrays.empty(form)
        if 0 not in form.shape and 0 not in array.shape:
            self.arrays.copy(copy, array)
        return copy


class Saved:
    """What `backward` needs: references to the inputs, and a few numbers for each statistic.

    Do not change the inputs in place before calling `backward`.
    """

    __slots__ = ("fields", "mask", "operation", "seed", "stats", "weight", "x")

    def __init__(
        self,
        operation: Operation,
        x: Array,
        weight: Array,
        mask: Array,
        stats: Array,
        fields: Array,
        seed: int,
    ) -> None:
        self.operation = operation
        self.x, self.weight, self.mask = x, weight, mask  # after a fused add, x is the total
        self.stats, self.fields, self.seed = stats, fields, seed

    def backward(self, dy: Any, dtotal: Any) -> Gradients:
        return self.operation.backward(self, dy, dtotal)

    @property
    def moments(self) -> Moments:
        """The count, mean and variance of the elements behind each statistic.

        Batch and instance norm have them at hand. The other norms compute them when asked.
        """
        operation = self.operation
        if self.fields is not None:
            return operation.unpack_moments(self.fields)
        x, mask = self.x, operation.ranked(self.mask)
        reduced, features, groups = operation.plan.roles
        if features != reduced and groups != x.shape[features[0]]:
            (channel,) = features
            x, mask = (_split_axis(operation.arrays, array, channel, groups) for array in (x, mask))
            reduced = (channel + 1, *(axis + (axis > channel) for axis in reduced))
        inputs = (x, None, None, mask, None, None, None, None)
        operation, inputs = prepare(operation.arrays, ("moments", reduced, 1, 0.0, 0.0), inputs)
        return operation.moments(inputs)


def _split_axis(arrays: Arrays, array: Array, axis: int, groups: int) -> Array:
    if array is None:
        return None
    shape = tuple(array.shape)
    halves = (1, 1) if shape[axis] == 1 else (groups, shape[axis] // groups)
    return arrays.reshape(array, shape[:axis] + halves + shape[axis + 1 :])
