"""A call's options, shapes and dtypes: all that is static under a trace.

Arrays travel in dicts. A tangent or a gradient has its array's name after a "d".
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from normkit._core import operands
from normkit._core.arrays import Form
from normkit._core.backend import FLOAT64, STATS_FIELDS
from normkit._core.layout import dense
from normkit._core.operands import Inputs, Role
from normkit._core.options import Options
from normkit._core.plan import Plan, make_plan
from normkit._math.moments import FIELDS

Named: TypeAlias = dict[str, Any]
Names: TypeAlias = tuple[str, ...]
Rule: TypeAlias = Callable[["Call", Named, Names], Named]  # gives the results that are named

PARAMETERS = operands.names(operands.INPUTS, Role.PARAMETER)
_PRIMALS = {e.gradient.name: e.name for e in operands.FORWARD if e.differentiable}
_DATA = operands.names(operands.FORWARD, Role.DATA)
_WORD = np.dtype(np.uint32)


def primal(name: str) -> str:
    """The array that a tangent or a gradient belongs to. Any other name stays."""
    return _PRIMALS.get(name, name)


def is_data(name: str) -> bool:
    return primal(name) in _DATA


class Loop(NamedTuple):
    """One `vmap`. It is a leading axis of every array that is not shared."""

    size: int
    shared: frozenset[str]
    joint: bool  # statistics cover this axis too


@dataclass(frozen=True)
class Call:
    options: Options
    forms: Any  # as `Inputs`, without the loops' axes
    wide: np.dtype  # the most precise float that JAX is set to allow
    across: tuple[Hashable, ...] = ()  # the named axes that statistics cover too
    loops: tuple[Loop, ...] = ()  # outermost first

    @classmethod
    def of(cls, options: Options, arrays: Named, wide: np.dtype, across: Any = ()) -> Call:
        found = map(arrays.get, Inputs._fields)
        forms = Inputs(*(a if a is None else dense(a.shape, np.dtype(a.dtype)) for a in found))
        return cls(options, forms, wide, across)

    @property
    def given(self) -> bool:
        return self.forms.mean is not None

    @property
    def has_moments(self) -> bool:
        return self.options.norm.has_moments and not self.given

    @cached_property
    def plan(self) -> Plan:
        """To a part of a batch, which may be a single value, the statistics are given ones."""
        is_part = self.across or any(loop.joint for loop in self.loops)
        if not (is_part and self.options.norm.normalizes):
            return make_plan(self.options, self.forms)
        axis, shape = self.options.axis, self.forms.x.shape
        whole = dense(shape[axis:][:1], FLOAT64)
        return make_plan(self.options, self.forms._replace(mean=whole, var=whole))

    @property
    def sizes(self) -> tuple[int, ...]:
        """The shape of x with its loops. `axes` refers to this."""
        return *(loop.size for loop in self.loops), *self.forms.x.shape

    def form(self, name: str) -> Form:
        """Of any input or result, without the loops' axes.

        The stats have x's rank and then their fields, so that they can be split wherever x is.
        """
        name, plan = primal(name), self.plan
        if form := self.forms._asdict().get(name):
            return form
        if name in ("y", "total"):
            return getattr(plan, name)
        if name == "seed":
            return dense((2,), _WORD)
        if name in FIELDS:
            # Without int64 the count is a float, since an int32 would wrap as merges add up.
            exact = name == "count" and self.wide == FLOAT64
            kept = tuple(plan.y.shape[axis] for axis in self._kept)
            return dense(kept, np.dtype(np.int64) if exact else self.wide)
        shape = [size if axis in self._kept else 1 for axis, size in enumerate(plan.y.shape)]
        if name == "rows":  # their numbers, for dropout
            return dense(tuple(shape), _WORD)
        if self.options.norm.grouped:
            shape[plan.options.axis] = plan.options.groups
        return dense((*shape, STATS_FIELDS), plan.problem.compute)

    def has(self, name: str, loop: Loop) -> bool:
        return name != "rows" and primal(name) not in loop.shared

    def shape(self, name: str) -> tuple[int, ...]:
        return *(loop.size for loop in self.loops if self.has(name, loop)), *self.form(name).shape

    def axes(self, name: str) -> tuple[int | None, ...]:
        """For each of an array's axes, the one of `sizes` that it runs along, if any."""
        rank, own = len(self.forms.x.shape), len(self.form(name).shape)
        inner: tuple[int | None, ...]
        if name in FIELDS:
            inner = self._kept
        elif name == "seed":
            inner = (None,)
        else:
            inner = self.plan.roles.features if own < rank else (*range(rank), None)[:own]
        axes = [index for index, loop in enumerate(self.loops) if self.has(name, loop)]
        moved = [*axes, *(axis if axis is None else axis + len(self.loops) for axis in inner)]
        return tuple(
            None if axis is None or (size == 1 and self.sizes[axis] != 1) else axis
            for axis, size in zip(moved, self.shape(name), strict=True)
        )

    def shard(self, parts: tuple[int, ...], across: tuple[Hashable, ...]) -> Call:
        """The call on one piece, when each axis of `sizes` is cut into that many parts."""
        forms, options = {}, self.plan.options
        for name, form in self.forms._asdict().items():
            if form is not None:
                along = zip(self.shape(name), self.axes(name), strict=True)
                shape = tuple(size if axis is None else size // parts[axis] for size, axis in along)
                forms[name] = dense(shape[len(shape) - len(form.shape) :], form.dtype)
        if options.norm.grouped:
            groups = options.groups // parts[len(self.loops) + options.axis]
            options = options._replace(groups=groups)
        cut = zip(self.loops, parts, strict=False)
        loops = tuple(loop._replace(size=loop.size // count) for loop, count in cut)
        return Call(options, Inputs(**forms), self.wide, across, loops)

    def widened(self, names: Names) -> Call:
        """With those of some inputs that it has in the compute dtype, which changes no value."""
        present = {name: form for name in names if (form := getattr(self.forms, name))}
        wide = {name: dense(f.shape, self.plan.problem.compute) for name, f in present.items()}
        return replace(self, forms=self.forms._replace(**wide))

    @cached_property
    def _kept(self) -> tuple[int, ...]:
        return tuple(a for a in range(len(self.forms.x.shape)) if a not in self.plan.roles.reduced)

    def __repr__(self) -> str:
        name, *numbers = self.options
        across = f" across {self.across}" if self.across else ""
        loops = "".join(f" {'over' if e.joint else 'for each of'} {e.size}" for e in self.loops)
        return f"{name}{tuple(numbers)}{across}{loops}"
