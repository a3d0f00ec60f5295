"""Checks the arrays of a backward pass, and writes the program for their forms."""

from __future__ import annotations

import weakref
from collections.abc import Hashable
from dataclasses import replace
from functools import partial
from operator import getitem
from typing import Any, TypeAlias

from normkit._calls.saved import Gradients, Saved
from normkit._calls.steps import Marking, Stage, Steps
from normkit._core import checks
from normkit._core.arrays import Arrays, Form
from normkit._core.backend import Array, Problem
from normkit._core.layout import fits, size_in_bytes
from normkit._core.operands import (
    DIFFERENTIABLE,
    FOR_ACTIVATION,
    SAVED,
    UPSTREAM,
    BackwardBuffers,
    BackwardInputs,
    Role,
    names,
)
from normkit._core.plan import Plan
from normkit._native.memo import Memo, remember
from normkit._native.program import Compiled

# The names of the inputs whose gradients are wanted, or None for all. x may be left out only with
# given statistics.
Wanted: TypeAlias = tuple[str, ...] | None

_TITLES = {name: f"the saved {name}" for name in names(SAVED)} | {"stats": "the saved statistics"}
_LIKE_X = tuple(each for each in UPSTREAM + SAVED if each.role is Role.DATA)
_EVERY = names(DIFFERENTIABLE)
_SAVED_PARAMETERS = names(SAVED, Role.PARAMETER)
_PARAMETERS = frozenset(names(DIFFERENTIABLE, Role.PARAMETER))


class Backward:
    """`memo.call(wanted, shares, marked, given, extra)` returns `Gradients`.

    `given` is a tuple in the order of `BackwardInputs`. With `shares`, gradients that are equal may
    be one array. `extra` is the seed, or if `marked`, the `Saved` whose marks are to be checked.
    """

    def __init__(self, arrays: Arrays, plan: Plan, stage: Stage) -> None:
        self._arrays, self._plan = arrays, plan
        self._stages = {plan.problem: stage}
        self._programs: dict[Hashable, Compiled] = {}
        self.memo = Memo(partial(Backward._check_and_run, weakref.proxy(self)))

    def _check_and_run(
        self, wanted: Wanted, shares: bool, marked: bool, given: Any, extra: Any
    ) -> Gradients:
        # The saved arrays are part of the key, as their owner may have changed their form since.
        arrays, programs, way = self._arrays, self._programs, (wanted, shares, marked)
        program = programs.get((*way, arrays.fingerprint(given)))
        if program is None:
            given = BackwardInputs(*given)
            upstream = self._plan.upstream(given.dy, given.dtotal)
            given = given._replace(**{n: arrays.accept(n, value) for n, value in upstream.items()})
            forms = arrays.fingerprint(given)
            program = programs.get((*way, forms)) or self.program(*way, self._forms(given))
            remember(programs, forms and (*way, forms), program)
        self.memo.teach(program, *way, given, extra)
        return program(given, extra)

    def check_unchanged(self, saved: Saved, results: tuple[Array, ...]) -> None:
        given = BackwardInputs(**saved.arrays._asdict())
        key = self._arrays.fingerprint(given)
        if (program := self._programs.get(key)) is None:
            p = Steps(self._arrays, self._plan, len(given))
            if marking := self._staged(p, self._forms(given), True)[2]:
                marking.check(*(p.call(getitem, p.extra, place) for place in range(2)))
            remember(self._programs, key, program := p.returning(None))
        sizes = tuple(size_in_bytes(self._arrays.form(each)) for each in results)
        program(given, (saved.marks, (results, sizes)))

    def _forms(self, given: Any) -> Any:
        return BackwardInputs(*(a if a is None else self._arrays.form(a) for a in given))

    def _staged(
        self, p: Steps, forms: Any, marked: bool, without_skip: bool = False
    ) -> tuple[Stage, dict[str, Any], Marking | None]:
        """The kernels, and the arrays of these forms as the kernels need them."""
        plan = self._plan
        stage = self._stage(forms, without_skip)
        needed = self._needed(forms) | {each.name: stage.form(each) for each in _LIKE_X}
        if stage.problem.gaps:
            needed["x"] = plan.forms.x
        buffers = {}
        for name, array, own in zip(forms._fields, p.arrays, forms, strict=True):
            if name == "mask":
                buffers[name] = p.staged_mask(array)
            elif name in _PARAMETERS and own is not None and plan.broadcasts(name):
                buffers[name] = p.broadcast(name, array)
            else:
                buffers[name] = p.converted(array, own, needed.get(name))
        return stage, buffers, p.checking(forms, needed, buffers) if marked else None

    def program(
        self, wanted: Wanted, shares: bool, marked: bool, forms: Any, steps: Any = Steps
    ) -> Compiled:
        plan, p = self._plan, steps(self._arrays, self._plan, len(forms))
        seed, broadcast = 0, set(filter(plan.broadcasts, _PARAMETERS))
        if plan.problem.dropout:
            seed = p.call(getattr, p.extra, "seed") if marked else p.extra
        made = set(_EVERY if wanted is None else wanted)
        if made & _PARAMETERS:  # kernels sum all of them or none
            made |= _PARAMETERS
        twins = not plan.problem.dropout and plan.gradients.residual == plan.gradients.x
        shared = shares and twins and "residual" in made
        if shared:
            made.remove("residual")
        passes_dy_on = shares and "skip" in made and self._is_skip_gradient(forms.dy)
        if passes_dy_on:
            made.remove("skip")
        stage, buffers, marking = self._staged(p, forms, marked, passes_dy_on)
        if marking and marking.tallies:
            stage = self._stage_for(replace(stage.problem, tallies=True))
            seed = marking.along_with(seed)
        results = {
            each.gradient.name: stage.form(each) if each.role is Role.DATA else form
            for each in DIFFERENTIABLE
            if each.name in made and (form := getattr(plan.forms, each.name))
        }
        buffers |= {name: p.new(form) for name, form in results.items()}
        p.launch(stage.kernels, "backward", BackwardBuffers(**buffers), seed)
        if marking:
            spoiled = tuple(map(buffers.get, results)), tuple(map(size_in_bytes, results.values()))
            marking.check(
                p.call(getattr, p.extra, "marks"), None if self._arrays.gpu is None else spoiled
            )

        gradients: dict[str, Any] = {}
        for each in DIFFERENTIABLE:
            own = stage.form(each) if each.role is Role.DATA else None
            form = getattr(plan.gradients, each.name)
            gradients[each.name] = p.converted(buffers.get(each.gradient.name), own, form)
            if each.name in broadcast & made:
                gradients[each.name] = p.summed(each.name, gradients[each.name])
        if shared:
            gradients["residual"] = gradients["x"]
        if passes_dy_on:
            gradients["skip"] = BackwardInputs(*p.arrays).dy
        if gradients["skip"] is None:  # a program builds a bare tuple without calling Python
            return p.returning(Gradients(**gradients))
        return p.returning(p.call(Gradients, *gradients.values()))

    def _is_skip_gradient(self, dy: Form) -> bool:
        problem, form = self._plan.problem, self._plan.gradients.skip
        return problem.skip and not problem.activation and not problem.mask and fits(dy, form)

    def _stage(self, forms: Any, without_skip: bool) -> Stage:
        plan = self._plan
        problem = replace(plan.problem, skip=False) if without_skip else plan.problem
        for each in _LIKE_X:
            if (form := getattr(forms, each.name)) is not None:
                title = _TITLES.get(each.name, each.name)
                checks.shape(title, form, plan.y.shape, "the shape of y")
                # Rounding a wider gradient to a narrower x would cost accuracy, so x is widened.
                if checks.floating(title, form.dtype) != each.dtype(plan.problem):
                    problem = replace(problem, dtype=problem.compute, unlike=(), gaps=None)
        if problem.gaps and (problem.add or not fits(forms.x, plan.forms.x)):
            problem = replace(problem, gaps=None)
        return self._stage_for(problem)

    def _stage_for(self, problem: Problem) -> Stage:
        if problem not in self._stages:
            self._stages[problem] = Stage(self._arrays, problem, self._plan)
        return self._stages[problem]

    def _needed(self, forms: Any) -> dict[str, Any]:
        """The forms that the smaller saved arrays had in forward. Their shapes must be the same."""
        plan = self._plan
        before = {name: getattr(plan.gradients, name) for name in _SAVED_PARAMETERS}
        before |= {"stats": plan.stats, "mask": plan.mask}
        if 0 in plan.y.shape:
            return before
        for name, form in before.items():
            if form is not None and (plan.problem.activation or name not in FOR_ACTIVATION):
                checks.shape(
                    _TITLES[name], getattr(forms, name), form.shape, "as in the forward call"
                )
        if plan.mask and not plan.copied.mask and not fits(forms.mask, plan.mask):
            raise ValueError(
                "the saved mask has changed its strides or dtype since the forward call"
            )
        return before
