"""Runs a plan on one library's arrays: stages the inputs, allocates results, calls the kernels."""

from __future__ import annotations

import math
import secrets
import weakref
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from normkit._core import checks
from normkit._core.arrays import Arrays, Form
from normkit._core.backend import Array, Kernels, Problem
from normkit._core.layout import dense, fits, memory_order
from normkit._core.operands import BackwardBuffers, ForwardBuffers
from normkit._core.plan import INPUTS, MASK, Norm, Plan, make_plan, plain
from normkit._math.moments import Moments
from normkit._native.memo import MOST_CACHED, Memo, key_function, remember
from normkit._native.program import Compiled, Program

# Whether backward is to give the gradient of x, those of the parameters, and that of the residual.
Wanted: TypeAlias = tuple[bool, bool, bool]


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
    options = key_function()(norm, (), None) or plain(norm)
    operation = arrays.prepared.get((options, arrays.fingerprint(inputs)))
    if operation is not None:
        return operation, inputs
    if inputs[0] is None:
        raise TypeError("x is None: expected an array")
    accepted = [
        None if value is None else arrays.accept(name, value)
        for name, value in zip(INPUTS, inputs, strict=True)
    ]
    mask = accepted[MASK]
    if mask is not None and (dtype := arrays.form(mask).dtype) != np.dtype(bool):
        checks.floating("mask", dtype)
        accepted[MASK] = arrays.valid(mask)
    inputs = tuple(accepted)

    forms = arrays.fingerprint(inputs)
    operation = arrays.prepared.get((options, forms))
    if operation is None:
        plan = make_plan(norm, tuple(a if a is None else arrays.form(a) for a in inputs))
        operation = Operation(arrays, plan)
        remember(arrays.prepared, forms and (options, forms), operation)
    return operation, inputs


def validating(arrays: Arrays, program: Compiled) -> Compiled:
    """The program, for inputs whose mask is numeric."""

    def run(inputs: tuple[Array, ...], seed: Any) -> Any:
        return program((*inputs[:MASK], arrays.valid(inputs[MASK]), *inputs[MASK + 1 :]), seed)

    return run


class _Empty:
    """Stands in for a back end where x has no elements."""

    def forward(self, arrays: Arrays, buffers: tuple[Array, ...], seed: int) -> None:
        self._zero(arrays, buffers[-1:])

    def backward(self, arrays: Arrays, buffers: tuple[Array, ...], seed: int) -> None:
        self._zero(arrays, buffers[-3:-1])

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
    """A plan, bound to one library and device. Each way to call it is written as a `Program`.

    It holds nothing that refers back to it, so that it dies without the garbage collector.
    """

    def __init__(self, arrays: Arrays, plan: Plan) -> None:
        self.arrays, self.plan = arrays, plan
        self._stages = {plan.work.dtype: _Stage(arrays, plan.problem, plan.work)}
        self._backward_programs: dict[Hashable, Compiled] = {}
        self._fitting_outs: dict[Hashable, bool] = {}
        self._new_count: Any = None
        # It takes what is wanted, (dy, dtotal, x, weight, mask, stats, means), and the seed.
        self.gradients = Memo(partial(Operation._check_and_differentiate, weakref.proxy(self)))

    def __reduce__(self) -> tuple[Any, ...]:
        return Operation, (self.arrays, self.plan)

    def forward(
        self, inputs: tuple[Array, ...], out: Array = None, seed: Any = None, keep: bool = False
    ) -> Any:
        """y, or (y, total) for a fused add. With `keep`, that result and a `Saved`."""
        if out is None:
            return self.forward_program(keep, seed is not None)(inputs, seed)
        target, usable = self.target(out, inputs, keep)
        return self.forward_program(keep, seed is not None, usable)((*inputs, target, out), seed)

    @lru_cache(MOST_CACHED)  # noqa: B019
    def forward_program(self, keep: bool, seeded: bool, usable: bool | None = None) -> Compiled:
        """It takes the inputs and the seed.

        Unless `usable` is None, what `target` gave and `out` itself follow the inputs.
        """
        plan, stage = self.plan, self._stages[self.plan.work.dtype]
        p = Program(len(INPUTS) + 2 * (usable is not None))
        inputs, outs = p.arrays[: len(INPUTS)], p.arrays[len(INPUTS) :]
        if seeded:
            seed = p.call(checks.seed, p.extra)
        else:
            seed = p.call(secrets.randbits, 64) if plan.problem.dropout else 0
        y = outs[0] if usable else p.call(stage.new)
        total = p.call(stage.new) if plan.problem.add else None
        stats = self._new(p, plan.stats) if keep else None
        fields = self._new(p, plan.moments) if keep else None
        buffers = ForwardBuffers(*self._staged(p, inputs), y, total, stats, fields)
        p.call(stage.kernels.forward, self.arrays, buffers, seed)

        if usable is False:
            p.call(self.arrays.copy, outs[0], y)
        y = outs[1] if outs else self._as(p, y, plan.work, plan.y)
        total = self._as(p, total, plan.work, plan.total)
        result = y if total is None else (y, total)
        if not keep:
            return p.returning(result)
        x, weight, mask = inputs[0] if total is None else total, inputs[1], inputs[MASK]
        kept = dict(x=x, weight=weight, mask=mask, stats=stats, fields=fields, seed=seed)
        return p.returning((result, p.instance(Saved, operation=self, **kept)))

    def moments(self, inputs: tuple[Array, ...]) -> Moments:
        return self.moments_program()(inputs, None)

    @lru_cache(MOST_CACHED)  # noqa: B019
    def moments_program(self) -> Compiled:
        p, kernels = Program(len(INPUTS)), self._stages[self.plan.work.dtype].kernels
        fields = self._new(p, self.plan.moments)
        buffers = ForwardBuffers(*self._staged(p, p.arrays), moments=fields)
        p.call(kernels.forward, self.arrays, buffers, 0)
        return p.returning(p.call(self.unpack_moments, fields))

    def unpack_moments(self, fields: Array) -> Moments:
        count, mean, rest, var = (self.arrays.field(fields, field) for field in range(4))
        if self._new_count is None:
            form = self.arrays.form(count)
            form = dense(form.shape, np.dtype(np.int64), memory_order(form))
            self._new_count = self.arrays.allocator(form)
        whole = self._new_count()
        if 0 not in whole.shape:
            self.arrays.copy(whole, count)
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
        given = dy, dtotal, saved.x, saved.weight, saved.mask, saved.stats, means
        return self.gradients.call((want_x, want_parameters, want_residual), given, saved.seed)

    def _check_and_differentiate(
        self, wanted: Wanted, given: tuple[Any, ...], seed: int
    ) -> Gradients:
        # The saved arrays are part of the key, as their owner may have changed their form since.
        arrays, programs, (dy, dtotal, *others) = self.arrays, self._backward_programs, given
        program = programs.get((wanted, arrays.fingerprint(given)))
        if program is None:
            given = *self._accept_gradients(dy, dtotal), *others
            key = wanted, arrays.fingerprint(given)
            program = programs.get(key) or self._backward(wanted, given)
            remember(programs, key[1] and key, program)
        self.gradients.teach(program, wanted, given, seed)
        return program(given, seed)

    def _accept_gradients(self, dy: Any, dtotal: Any) -> tuple[Array, Array]:
        if dy is None:
            raise TypeError(f"dy is None: expected an array of y's shape {self.plan.y.shape}")
        if dtotal is not None and not self.plan.problem.add:
            raise ValueError("got dtotal: expected it only after add_layer_norm or add_rms_norm")
        accept = self.arrays.accept
        return accept("dy", dy), None if dtotal is None else accept("dtotal", dtotal)

    def _backward(self, wanted: Wanted, given: tuple[Array, ...]) -> Compiled:
        plan, p = self.plan, Program(len(given))
        forms: list[Any] = [None if array is None else self.arrays.form(array) for array in given]
        stage = self._gradient_stage(*forms[:3])
        if 0 not in plan.y.shape:
            self._check_saved(*forms[3:6])
        needed = stage.form, stage.form, stage.form, plan.forms[1], None, plan.stats, None
        staged = map(partial(self._as, p), p.arrays, forms, needed)
        dy, dtotal, x, weight, mask, stats, means = staged
        mask = self._staged_mask(p, mask)

        want_x, want_parameters, want_residual = wanted
        dx = p.call(stage.new) if want_x else None
        dresidual = p.call(stage.new) if plan.problem.add and want_residual else None
        dweight, dbias = (self._new(p, f) if want_parameters else None for f in plan.forms[1:3])
        buffers = BackwardBuffers(
            dy, dtotal, means, x, weight, mask, stats, dx, dweight, dbias, dresidual
        )
        p.call(stage.kernels.backward, self.arrays, buffers, p.extra)
        dx = self._as(p, dx, stage.form, plan.y)
        dresidual = self._as(p, dresidual, stage.form, plan.residual_gradient)
        gradients = p.instance(Gradients, x=dx, weight=dweight, bias=dbias, residual=dresidual)
        return p.returning(gradients)

    def _gradient_stage(self, *forms: Form | None) -> _Stage:
        plan = self.plan
        dtype = plan.work.dtype
        for name, form in zip(("dy", "dtotal", "the saved x"), forms, strict=True):
            if form is not None:
                checks.shape(name, form, plan.y.shape, "the shape of y")
                # Rounding a wider gradient to a narrower x would cost accuracy, so x is widened.
                if checks.floating(name, form.dtype) != dtype:
                    dtype = plan.problem.compute
        if dtype not in self._stages:
            form = dense(plan.work.shape, dtype, plan.order)
            self._stages[dtype] = _Stage(self.arrays, replace(plan.problem, dtype=dtype), form)
        return self._stages[dtype]

    def _check_saved(self, weight: Form, mask: Form, stats: Form) -> None:
        plan = self.plan
        for name, form, before in (
            ("the saved weight", weight, plan.forms[1]),
            ("the saved statistics", stats, plan.stats),
            ("the saved mask", mask, plan.mask),
        ):
            if before is not None:
                checks.shape(name, form, before.shape, "as in the forward call")
        if plan.mask and not plan.copied[MASK] and not fits(mask, plan.mask):
            raise ValueError(
                "the saved mask has changed its strides or dtype since the forward call"
            )

    def target(self, out: Any, inputs: tuple[Array, ...], keep: bool) -> tuple[Array, bool]:
        """`out` as an array, and whether kernels may write straight to it."""
        arrays = self.arrays
        fitting = self._fitting_outs.get(arrays.fingerprint((out,)))
        if fitting is None:
            if not hasattr(out, "dtype") or np.isscalar(out):
                raise TypeError(f"out is a {type(out).__name__}: expected an array")
            out = arrays.accept("out", out)
            form = arrays.form(out)
            checks.out(form, self.plan.y)
            fitting = fits(form, self.plan.work)
            remember(self._fitting_outs, arrays.fingerprint((out,)), fitting)
        if not arrays.writable(out):
            raise ValueError("out is read-only: expected a writable array")
        if 0 in self.plan.y.shape:
            return out, fitting
        for name, array in zip(INPUTS, inputs, strict=True):
            if array is not None and (array is out or arrays.overlap(out, array)):
                if keep:
                    raise ValueError(
                        f"out overlaps {name}, which backward needs: expected separate memory"
                    )
                fitting &= array is out and name in ("x", "residual")
        return out, fitting

    def ranked(self, mask: Array) -> Array:
        """The mask at x's rank."""
        shape = self.plan.mask_shape
        return None if mask is None or shape is None else self.arrays.reshape(mask, shape)

    # The rest add steps to a program.

    def _new(self, p: Program, form: Form | None) -> Any:
        return form and p.call(self.arrays.allocator(form))

    def _staged(self, p: Program, inputs: Sequence[Any]) -> list[Any]:
        staged = list(inputs)
        for index, form in enumerate(self.plan.forms):
            if index == MASK:
                staged[index] = self._staged_mask(p, inputs[index])
            elif self.plan.copied[index]:
                staged[index] = self._copy(p, inputs[index], form)
        return staged

    def _staged_mask(self, p: Program, mask: Any) -> Any:
        if not self.plan.copied[MASK]:
            return mask
        ranked = p.call(self.arrays.reshape, mask, self.plan.mask_shape)
        return self._copy(p, ranked, self.plan.forms[MASK])

    def _as(self, p: Program, array: Any, own: Form | None, form: Form | None) -> Any:
        """An array of the form `own` in another, copied only if it must be."""
        if array is None or own is None or form is None or fits(own, form):
            return array
        return self._copy(p, array, form)

    def _copy(self, p: Program, array: Any, form: Any) -> Any:
        copy = self._new(p, form)
        if 0 not in self.plan.y.shape:
            p.call(self.arrays.copy, copy, array)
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
        given = dy, dtotal, self.x, self.weight, self.mask, self.stats, None
        return self.operation.gradients.call((True, True, True), given, self.seed)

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
