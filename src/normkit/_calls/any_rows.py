"""One operation for every batch size and length, as a plan for each would cost more than its call.

It serves norms over the last axis on the CPU, and gives the bits of each shape's own operation.
"""

from __future__ import annotations

import weakref
from functools import partial
from typing import Any

from normkit._calls.backward import Wanted
from normkit._calls.operation import Operation
from normkit._calls.saved import Gradients, Saved
from normkit._calls.steps import AnyRowsSteps
from normkit._core.arrays import Arrays
from normkit._core.backend import Array
from normkit._core.layout import dense, fits
from normkit._core.operands import INPUTS, SAVED, UPSTREAM, BackwardInputs, Inputs, Role
from normkit._core.plan import Plan, make_plan
from normkit._math.moments import Moments
from normkit._native.memo import RowsMemo, remember

PATIENCE = 512  # calls for each new plan, which then adds about a microsecond to each
_WITH_ROWS = Role.DATA, Role.MASK


def for_any_rows(operation: Operation, inputs: tuple[Array, ...]) -> AnyRows | None:
    """If its plan can serve as an example. The inputs are accepted, and have a `rows_key`."""
    arrays, plan = operation.arrays, operation.plan
    if arrays.gpu is not None or not _is_example(plan):
        return None
    return AnyRows(arrays, plan, Inputs(*(a if a is None else arrays.form(a) for a in inputs)))


def _is_example(plan: Plan) -> bool:
    """An axis of size 1 tells neither its place in memory nor whether a mask varies along it."""
    shape, norm, mask = plan.y.shape, plan.options.norm, plan.mask
    small = [f for each, f in zip(INPUTS, plan.forms, strict=True) if each.role not in _WITH_ROWS]
    return (
        norm.normalizes
        and not norm.over_channels
        and min(shape) > 1
        and plan.problem.sets == 1
        and plan.problem.gaps is None
        and plan.roles.reduced == (len(shape) - 1,)
        and plan.order == tuple(range(len(shape)))
        and all(form is None or len(form.shape) == 1 for form in small)
        and (mask is None or (not plan.copied.mask and fits(mask, dense(mask.shape, mask.dtype))))
    )


class AnyRows(Operation):
    """`plan` is that of an example, whose inputs had `forms`."""

    _steps = AnyRowsSteps

    def __init__(self, arrays: Arrays, plan: Plan, forms: Any) -> None:
        super().__init__(arrays, plan)
        self._forms = forms
        otherwise = partial(AnyRows._check_and_run, weakref.proxy(self))
        self.gradients = self._by_rows = RowsMemo(otherwise, UPSTREAM + SAVED)

    def __reduce__(self) -> tuple[Any, ...]:
        return AnyRows, (self.arrays, self.plan, self._forms)

    def check_unchanged(self, saved: Saved) -> None:
        self._exact(saved.arrays.x).check_unchanged(saved)

    def measure(self, x: Array, mask: Array) -> Moments:
        return self._exact(x).measure(x, mask)

    def _check_and_run(
        self, wanted: Wanted, shares: bool, marked: bool, given: Any, extra: Any
    ) -> Gradients:
        arguments, named = (wanted, shares, marked, given, extra), BackwardInputs(*given)
        exact = self._exact(named.x)
        gradients = exact.gradients.call(*arguments)
        if self._by_rows.rows_key(*arguments) and _is_example(exact.plan):
            program = exact.backward_pass.program(wanted, shares, marked, named, AnyRowsSteps)
            self._by_rows.teach_any_rows(program, *arguments)
        return gradients

    def _exact(self, x: Array) -> Operation:
        """The operation for x's own rows."""
        leading = len(self.plan.y.shape) - 1
        if len(x.shape) != leading + 1:
            raise ValueError(
                f"the saved x has shape {tuple(x.shape)}: expected {leading + 1} axes, as in the "
                "forward call"
            )
        rows = tuple(x.shape[:leading])
        forms = [
            dense(rows + form.shape[leading:], form.dtype)
            if form is not None and each.role in _WITH_ROWS
            else form
            for each, form in zip(INPUTS, self._forms, strict=True)
        ]
        key = self.plan.options, Inputs(*forms)
        if (operation := self.arrays.prepared.get(key)) is None:
            operation = Operation(self.arrays, make_plan(*key))
            remember(self.arrays.prepared, key, operation)
        return operation
