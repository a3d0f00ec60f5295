"""The steps that forward and backward programs share: new arrays, and copies into other forms."""

from __future__ import annotations

import math
from typing import Any

from normkit._calls.composed import SharedStatistics, Sum
from normkit._core.arrays import Arrays, Form, Marker
from normkit._core.backend import Array, Problem
from normkit._core.layout import dense, fits, size_in_bytes
from normkit._core.operands import (
    FOR_ACTIVATION,
    GRADIENTS,
    INPUTS,
    MARKED,
    Inputs,
    Operand,
    Role,
    names,
)
from normkit._core.plan import Plan
from normkit._native.program import Program

LEAST_TALLIED = 2**17  # bytes of x. Less is not worth compiling kernels that tally.
_PARAMETERS = names(INPUTS, Role.PARAMETER)


class Steps(Program):
    """A program on one plan's arrays. Each method gives None for an array that the plan lacks."""

    def __init__(self, library: Arrays, plan: Plan, arrays: int) -> None:
        super().__init__(arrays)
        self._library, self._plan = library, plan

    def new(self, form: Form | None) -> Any:
        return form and self.call(self._library.allocator(form))

    def launch(self, kernels: Any, direction: str, buffers: Any, seed: Any) -> None:
        self.call(getattr(kernels, direction), self._library, buffers, seed)

    def stand_in(self, operation: Any) -> Any:
        """What a `Saved` refers to as its operation."""
        return operation

    def staged(self, inputs: Any) -> Any:
        """The `Inputs` as kernels need them."""
        plan, staged = self._plan, []
        for operand, array, form, copied in zip(
            INPUTS, inputs, plan.forms, plan.copied, strict=True
        ):
            if operand.role is Role.MASK:
                staged.append(self.staged_mask(array))
            elif operand.role is Role.PARAMETER and plan.broadcasts(operand.name):
                staged.append(self.broadcast(operand.name, array))
            else:
                staged.append(self._copy(array, form) if copied else array)
        return Inputs(*staged)

    def staged_mask(self, mask: Any) -> Any:
        if not self._plan.copied.mask:
            return mask
        ranked = self.call(self._library.reshape, mask, self._plan.mask_shape)
        return self._copy(ranked, self._plan.forms.mask)

    def broadcast(self, name: str, parameter: Any) -> Any:
        """In the shape of the other parameter."""
        plan = self._plan
        shape = plan.ranked(getattr(plan.gradients, name).shape)
        ranked = self.call(self._library.reshape, parameter, shape)
        return self._copy(ranked, getattr(plan.forms, name))

    def summed(self, name: str, gradient: Any) -> Any:
        """The gradient of what `broadcast` gave, as that of the parameter."""
        library, form = self._library, getattr(self._plan.gradients, name)
        summing = Sum(library, self._plan.problem, math.prod(form.shape), form.dtype)
        self.call(summing, library, target := self.new(form), gradient)
        return target

    def converted(self, array: Any, own: Form | None, form: Form | None) -> Any:
        """An array of the form `own` in another, copied only if it must be."""
        if array is None or own is None or form is None or fits(own, form):
            return array
        return self._copy(array, form)

    def marking(self, staged: Any, total: Any) -> Marking | None:
        """Of what backward will read, as forward's kernels see it."""
        if not (forms := self._marked_forms()):
            return None
        saved = staged if total is None else staged._replace(x=total)
        arrays = [getattr(saved, name) for name in forms]
        return Marking(self, self._marker(forms, with_gaps=True), arrays, self._tallies(forms["x"]))

    def checking(self, own: Any, needed: dict[str, Any], buffers: dict[str, Any]) -> Marking | None:
        """Of the program's arrays, which have the forms `own`. Kernels get them as `buffers`."""
        if not (forms := self._marked_forms()):
            return None
        plan, with_gaps = self._plan, fits(own.x, forms["x"])
        if not with_gaps:  # as after pickling
            forms["x"] = dense(plan.y.shape, forms["x"].dtype, plan.order)
        given, arrays = dict(zip(own._fields, self.arrays, strict=True)), {}
        for name, form in forms.items():
            staged = name == "mask" or (name in _PARAMETERS and plan.broadcasts(name))
            if staged or fits(needed[name], form):
                arrays[name] = buffers[name]
            else:
                arrays[name] = self.converted(given[name], getattr(own, name), form)
        tallies = self._tallies(forms["x"]) and all(arrays[name] is buffers[name] for name in forms)
        return Marking(self, self._marker(forms, with_gaps), [*arrays.values()], tallies)

    def _tallies(self, x: Form) -> bool:
        problem = self._plan.problem
        return problem.sets <= problem.layout.batch and size_in_bytes(x) >= LEAST_TALLIED

    def _marked_forms(self) -> dict[str, Form]:
        plan = self._plan
        forms = plan.forms._asdict()
        if plan.problem.add:
            forms["x"] = dense(plan.y.shape, plan.problem.dtype, plan.order)
        if plan.problem.activation is None:
            forms |= dict.fromkeys(FOR_ACTIVATION)
        marked = {name: forms[name] for name in names(MARKED) if forms[name] is not None}
        return {} if 0 in plan.y.shape else marked

    def _marker(self, forms: dict[str, Form], with_gaps: bool) -> Marker:
        problem, size = self._plan.problem, forms["x"].dtype.itemsize
        titles = {"x": "total"} if problem.add else {}
        titled = {titles.get(name, name): form for name, form in forms.items()}
        run, gap = (not problem.add and problem.gaps) or (0, 0)
        return self.new_marker(titled, (run * size, gap * size * with_gaps))

    def new_marker(self, forms: dict[str, Form], gaps: tuple[int, int]) -> Marker:
        return self._library.marker(forms, self._plan.problem.compute, gaps)

    def _copy(self, array: Any, form: Any) -> Any:
        copy = self.new(form)
        if 0 not in self._plan.y.shape:
            self.call(self._library.copy, copy, array)
        return copy


class Marking:
    """A marker's steps around one launch."""

    def __init__(self, p: Program, marker: Marker, arrays: list[Any], tallies: bool) -> None:
        self._p, self._marker, self._arrays, self.tallies = p, marker, arrays, tallies
        self._tally = None

    def along_with(self, seed: Any) -> Any:
        """What kernels that tally take in the seed's place."""
        self._tally = self._p.call(self._marker.begin, *self._arrays)
        return seed, self._tally

    def take(self) -> Any:
        return self._p.call(self._marker.take, self._tally, *self._arrays)

    def check(self, marks: Any, results: Any) -> None:
        self._p.call(self._marker.check, self._tally, marks, results, *self._arrays)


class Stage:
    """The kernels for x's shape in one set of dtypes, and the form of each array of that shape."""

    def __init__(self, arrays: Arrays, problem: Problem, plan: Plan) -> None:
        self.problem, self._shape, self._order = problem, plan.y.shape, plan.order
        self.kernels: Any
        if 0 in self._shape:
            self.kernels = _Empty()
        elif problem.sets > problem.layout.batch:
            self.kernels = SharedStatistics(arrays, problem)
        else:
            self.kernels = arrays.kernels(problem)

    def form(self, operand: Operand) -> Form:
        return dense(self._shape, operand.dtype(self.problem), self._order)


class _Empty:
    """Stands in for a back end where x has no elements. All that is left to write are sums."""

    def forward(self, arrays: Arrays, buffers: Any, seed: int) -> None:
        self._zero(arrays, buffers.moments)

    def backward(self, arrays: Arrays, buffers: Any, seed: int) -> None:
        for name in names(GRADIENTS):
            self._zero(arrays, getattr(buffers, name))

    @staticmethod
    def _zero(arrays: Arrays, array: Array) -> None:
        if array is not None and 0 not in array.shape:
            arrays.copy(array, arrays.zeros(arrays.form(array)))
