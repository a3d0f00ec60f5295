"""Finds the plan for a call, binds it to one library's arrays, and writes its forward programs."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from normkit._calls.backward import Backward, Wanted
from normkit._calls.out import Outs
from normkit._calls.saved import Gradients, Saved, saved_inputs_of
from normkit._calls.steps import Stage, Steps
from normkit._core import checks
from normkit._core.arrays import Arrays
from normkit._core.backend import Array, Rule
from normkit._core.layout import dense, memory_order
from normkit._core.operands import (
    FOR_ACTIVATION,
    INPUTS,
    RESULTS,
    ForwardBuffers,
    Inputs,
    Results,
    SavedArrays,
)
from normkit._core.options import Options
from normkit._core.plan import Plan, make_plan
from normkit._math.moments import FIELDS, Moments
from normkit._native.memo import Cache, Memo, key_function, remember
from normkit._native.program import Compiled, Program

_TOTAL = RESULTS[Results._fields.index("total")]


def prepare(arrays: Arrays, options: tuple[Any, ...], inputs: Any) -> tuple[Operation, Any]:
    """The checked operation for a call, and the call's inputs as arrays.

    Both tuples may be bare. Inputs that come with names are returned with names.
    """
    key = key_function()(tuple(options), (), None) or Options(*options).plain()
    operation = arrays.prepared.get((key, arrays.fingerprint(inputs)))
    if operation is not None:
        return operation, inputs
    given = Inputs(*inputs)
    if given.x is None:
        raise TypeError("x is None: expected an array")
    named = zip(given._fields, given, strict=True)
    accepted = Inputs(*[a if a is None else arrays.accept(name, a) for name, a in named])
    if accepted.mask is not None and (dtype := arrays.form(accepted.mask).dtype) != np.dtype(bool):
        checks.floating("mask", dtype)
        accepted = accepted._replace(mask=arrays.valid(accepted.mask))

    fingerprint = arrays.fingerprint(accepted[: len(inputs)])
    operation = arrays.prepared.get((key, fingerprint))
    if operation is None:
        forms = Inputs(*[a if a is None else arrays.form(a) for a in accepted])
        plan = make_plan(Options(*options), forms, on_cpu=arrays.gpu is None)
        operation = Operation(arrays, plan)
        remember(arrays.prepared, fingerprint and (key, fingerprint), operation)
    return operation, accepted


def run(
    arrays: Arrays, options: tuple[Any, ...], inputs: Any, out: Any, seed: Any, keep: bool
) -> Any:
    operation, accepted = prepare(arrays, options, inputs)
    if accepted is inputs or arrays.gpu is None or accepted.mask is (mask := Inputs(*inputs).mask):
        return operation.forward(accepted, out, seed, keep)
    target = None if out is None else operation.outs.target(out, accepted, keep)[0]
    returned = exposed(arrays, mask, operation.forward(accepted, None, seed, keep), keep)
    if target is None:
        return returned
    result = returned[0] if keep else returned
    y, *total = result if isinstance(result, tuple) else (result,)
    arrays.copy(target, y)
    result = (out, *total) if total else out
    return (result, returned[1]) if keep else result


def exposed(arrays: Arrays, mask: Array, returned: Any, keep: bool) -> Any:
    """What a call on a GPU returned. It becomes NaN if its numeric mask is not all 0 and 1."""
    saved: Any
    result, saved = returned if keep else (returned, None)
    if isinstance(result, Moments):
        arrays.expose(mask, [result.mean, result.var])
    else:
        y = result[0] if isinstance(result, tuple) else result
        arrays.expose(mask, [y, saved.arrays.stats, saved.fields] if keep else [y])
    return returned


def validating(arrays: Arrays, program: Compiled) -> Compiled:
    """The program, for inputs whose mask is numeric."""
    return _VALIDATING[arrays, program]


def _validating(arrays: Arrays, program: Compiled) -> Compiled:
    p = Program(len(INPUTS))
    inputs = Inputs(*p.arrays)
    inputs = inputs._replace(mask=p.call(arrays.valid, inputs.mask))
    return p.returning(p.call(program, inputs, p.extra))


class Operation:
    """A plan, bound to one library and device. Each way to call it is written as a `Program`.

    It holds nothing that refers back to it, so that it dies without the garbage collector.
    """

    backward_pass: Backward
    gradients: Memo
    outs: Outs

    def __init__(self, arrays: Arrays, plan: Plan) -> None:
        self.arrays, self.plan = arrays, plan
        self._stage = Stage(arrays, plan.problem, plan)
        self._new_counts: dict[tuple[int, ...], Any] = {}  # a traced plan has several shapes

    def __getattr__(self, name: str) -> Any:
        """Thousands of plans may never need these. Of threads that race, all get the first one."""
        made: Any
        if name == "backward_pass":
            made = Backward(self.arrays, self.plan, self._stage)
        elif name == "gradients":
            made = self.backward_pass.memo
        elif name == "outs":
            made = Outs(self.arrays, self.plan)
        else:
            raise AttributeError(name)
        return vars(self).setdefault(name, made)

    def __reduce__(self) -> tuple[Any, ...]:
        return Operation, (self.arrays, self.plan)

    def forward(
        self,
        inputs: tuple[Array, ...],
        out: Array = None,
        seed: Any = None,
        keep: bool = False,
        marked: bool = False,
    ) -> Any:
        """y, (y, total) for a fused add, or `Moments`. With `keep`, that result and a `Saved`."""
        if out is None:
            return _PROGRAMS[self, keep, seed is not None, None, None, marked](inputs, seed)
        target, usable = self.outs.target(out, inputs, keep)
        return self.program(keep, seed is not None, usable, None, marked)(
            (target, out, *inputs), seed
        )

    def program(
        self,
        keep: bool,
        seeded: bool,
        usable: bool | None = None,
        rule: Rule | None = None,
        marked: bool = False,
    ) -> Compiled:
        """`forward`, as a function of the inputs and the seed.

        Unless `usable` is None, what `Outs.target` gave and `out` itself precede the inputs. With
        a `rule`, which is for batch norm on a GPU, `RUNNING` and the momentum are the seed.
        `marked` asks for marks even though the library counts changes.
        """
        return _PROGRAMS[self, keep, seeded, usable, rule, marked]

    def write(
        self,
        keep: bool,
        seeded: bool,
        usable: bool | None,
        rule: Rule | None,
        marked: bool,
        steps: Any = Steps,
    ) -> Compiled:
        """`program`, anew."""
        plan, stage = self.plan, self._stage
        if not plan.options.norm.normalizes:
            return self._moments_program(steps)
        p = steps(self.arrays, plan, len(INPUTS) + 2 * (usable is not None))
        target, out, *given = (None, None, *p.arrays) if usable is None else p.arrays
        inputs = Inputs(*given)
        if seeded:
            seed = p.call(checks.seed, p.extra)
        else:
            seed = p.call(self.arrays.draw_seed) if plan.problem.dropout else 0
        own_total = stage.form(_TOTAL) if plan.problem.add else None
        y = target if usable else p.new(plan.work)
        total = p.new(own_total)
        stats, fields = (p.new(form) if keep else None for form in (plan.stats, plan.moments))
        buffers = ForwardBuffers(*p.staged(inputs), y=y, total=total, stats=stats, moments=fields)
        marking = (
            p.marking(buffers, total) if keep and (marked or self.arrays.needs_marks) else None
        )
        kernels, given_seed = stage.kernels, seed
        if marking and marking.tallies:
            kernels = Stage(self.arrays, replace(plan.problem, tallies=True), plan).kernels
            given_seed = marking.along_with(seed)
        if rule is None:
            p.launch(kernels, "forward", buffers, given_seed)
        else:
            p.call(kernels.tracking(rule), self.arrays, buffers, given_seed, p.extra)
        marks = marking and marking.take()

        if usable is False:
            p.call(self.arrays.copy, target, y)
        y = p.converted(y, plan.work, plan.y) if usable is None else out
        total = p.converted(total, own_total, plan.total)
        result = y if total is None else (y, total)
        if not keep:
            return p.returning(result)
        kept = SavedArrays(*saved_inputs_of(inputs), stats)
        if total is not None:
            kept = kept._replace(x=total)
        if plan.problem.activation is None:
            kept = kept._replace(**dict.fromkeys(FOR_ACTIVATION))
        saved = p.instance(
            Saved, operation=p.stand_in(self), arrays=kept, fields=fields, seed=seed, marks=marks
        )
        return p.returning((result, saved))

    def _moments_program(self, steps: Any) -> Compiled:
        p = steps(self.arrays, self.plan, len(INPUTS))
        fields = p.new(self.plan.moments)
        buffers = ForwardBuffers(*p.staged(p.arrays), moments=fields)
        p.launch(self._stage.kernels, "forward", buffers, 0)
        return p.returning(p.call(self.unpack_moments, fields))

    def backward(
        self,
        saved: Any,
        dy: Any,
        dtotal: Any = None,
        *,
        means: Array = None,
        seed: int = 0,
        wanted: Wanted = None,
    ) -> Gradients:
        """`saved` are the `SavedArrays`."""
        return self.gradients.call(wanted, False, False, (dy, dtotal, means, *saved), seed)

    def check_unchanged(self, saved: Saved, *results: Array) -> None:
        """What `Saved.backward` does, for all else that has made results from the saved arrays."""
        if saved.marks is not None:
            self.backward_pass.check_unchanged(saved, results)

    def measure(self, x: Array, mask: Array) -> Moments:
        """The moments behind this plan's statistics, by a pass of their own."""
        arrays, plan = self.arrays, self.plan
        if mask is not None and plan.mask_shape is not None:
            mask = arrays.reshape(mask, plan.split(plan.mask_shape))
        if plan.options.norm.grouped:
            x = arrays.reshape(x, plan.split(x.shape))
        inputs = Inputs(x, mask=mask)
        return run(arrays, Options("moments", plan.statistic_axes), inputs, None, None, False)

    def unpack_moments(self, fields: Array) -> Moments:
        rows = {name: self.arrays.field(fields, row) for row, name in enumerate(FIELDS)}
        if (new_count := self._new_counts.get(fields.shape)) is None:
            form = self.arrays.form(rows["count"])
            form = dense(form.shape, np.dtype(np.int64), memory_order(form))
            remember(self._new_counts, fields.shape, new_count := self.arrays.allocator(form))
        count, rows["count"] = rows["count"], (whole := new_count())
        if 0 not in whole.shape:
            self.arrays.copy(whole, count)
        return Moments(**rows)


# A program refers to its operation, which therefore cannot hold it.
_PROGRAMS = Cache(lambda key: Operation.write(*key))
_VALIDATING = Cache(lambda key: _validating(*key))
