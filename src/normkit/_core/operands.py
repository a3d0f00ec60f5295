"""Every array that a call takes or makes, declared once.

The kernels' arguments, the PyTorch schema, the JAX names and the rescue's lists all derive from
these tables. An input is one row of `INPUTS`: its gradient and its places follow.
"""

from __future__ import annotations

from collections import namedtuple
from collections.abc import Iterable
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np

from normkit._core.backend import FLOAT64, MOMENT_FIELDS, STATS_FIELDS, Problem


class Role(Enum):
    DATA = auto()  # has x's shape
    PARAMETER = auto()  # has a value for each channel of each set
    STATISTIC = auto()  # has `fields` rows, with a value for each statistic
    MASK = auto()  # broadcasts to x's shape


class Operand(NamedTuple):
    name: str
    role: Role
    dtype_rule: str | np.dtype  # the dtype that kernels see, or the field of `Problem` that has it
    saved: bool = False  # backward's kernels read it
    differentiable: bool = False  # by the kernels
    fields: int = 1
    like: str | None = None  # the name that `Problem.unlike` has its dtype under, if not its own

    @property
    def gradient(self) -> Operand:
        return Operand(f"d{self.name}", self.role, self.dtype_rule, like=self.name)

    def dtype(self, problem: Any) -> Any:
        """None if the `Problem` lacks this operand."""
        rule = self.dtype_rule
        if self.role is Role.DATA and problem.unlike:
            return dict(problem.unlike).get(self.like or self.name, problem.dtype)
        return getattr(problem, rule) if isinstance(rule, str) else rule

    def size(self, problem: Problem) -> int:
        """In elements. Not for a mask, whose size depends on how it broadcasts."""
        layout = problem.layout
        sizes = {Role.DATA: layout.size, Role.PARAMETER: problem.sets * layout.channels}
        return sizes.get(self.role, self.fields * layout.statistics)


INPUTS = (
    Operand("x", Role.DATA, "dtype", saved=True, differentiable=True),
    Operand("weight", Role.PARAMETER, "weight", saved=True, differentiable=True),
    Operand("bias", Role.PARAMETER, "bias", saved=True, differentiable=True),
    Operand("mask", Role.MASK, np.dtype(bool), saved=True),
    Operand("residual", Role.DATA, "dtype", differentiable=True),
    Operand("mean", Role.STATISTIC, "given"),
    Operand("var", Role.STATISTIC, "given"),
    Operand("mean_rest", Role.STATISTIC, FLOAT64),  # is added to a given mean
    Operand("skip", Role.DATA, "dtype", saved=True, differentiable=True),
)
RESULTS = (
    # It may be x or the residual itself. None asks for the stats or moments alone.
    Operand("y", Role.DATA, "dtype", differentiable=True),
    Operand("total", Role.DATA, "dtype", differentiable=True),
    # None when no backward pass follows.
    Operand("stats", Role.STATISTIC, "compute", saved=True, fields=STATS_FIELDS),
    # All 0 for a statistic without elements. Never with given statistics, a weight on the outer
    # axis, or a depth above 1.
    Operand("moments", Role.STATISTIC, FLOAT64, fields=MOMENT_FIELDS),
)
# What the gradients are linear in. With given statistics, `means` may have the mean(dy) and
# mean(dy * h) of a batch that is spread over processes. Without it, they are constants.
UPSTREAM = (
    *(each.gradient for each in RESULTS if each.differentiable),
    Operand("means", Role.STATISTIC, FLOAT64, fields=2),
)
# After a fused add, the saved x is the total. Only an activation needs the bias and the skip.
SAVED = tuple(
    each._replace(like="total") if each.name == "x" else each
    for each in INPUTS + RESULTS
    if each.saved
)
FOR_ACTIVATION = "bias", "skip"
# The caller's arrays among them, which may be changed before backward reads them.
MARKED = tuple(each for each in INPUTS if each.saved)
DIFFERENTIABLE = tuple(each for each in INPUTS if each.differentiable)
# The inputs whose values the gradients depend on. Kernels find given statistics in `stats`.
TAPED = tuple(each for each in INPUTS if each.saved or each.role is Role.STATISTIC)
# Each is None when not wanted; dx only with given statistics.
GRADIENTS = tuple(each.gradient for each in DIFFERENTIABLE)

# What a layer's running statistics consist of. The counters may be None.
RUNNING = (
    Operand("running_mean", Role.PARAMETER, "running"),
    Operand("running_var", Role.PARAMETER, "running"),
    Operand("batches", Role.STATISTIC, np.dtype(np.int64)),
    # Only with momentum=None: how many of the counted batches each channel was left out of.
    Operand("missed", Role.PARAMETER, np.dtype(np.int64)),
)

FORWARD = INPUTS + RESULTS
BACKWARD = UPSTREAM + SAVED + GRADIENTS


def names(operands: Iterable[Operand], *roles: Role) -> tuple[str, ...]:
    """Of all, or only of those with one of some roles."""
    return tuple(each.name for each in operands if not roles or each.role in roles)


def named_tuple(name: str, operands: Iterable[Operand], *more: str) -> Any:
    """A type with a field for each operand, which is None unless given."""
    fields = (*names(operands), *more)
    return namedtuple(name, fields, defaults=[None] * len(fields), module=__name__)


# A named tuple takes a tenth of a tiny call's time to build. So a call starts out as a bare tuple
# in this order, without its last absent inputs, and gets names wherever it is not a repeat.
Inputs = named_tuple("Inputs", INPUTS)
PLACES = Inputs(*range(len(INPUTS)))  # of each input in such a tuple
Results = named_tuple("Results", RESULTS)
SavedArrays = named_tuple("SavedArrays", SAVED)
BackwardInputs = named_tuple("BackwardInputs", UPSTREAM + SAVED)
ForwardBuffers = named_tuple("ForwardBuffers", FORWARD)
BackwardBuffers = named_tuple("BackwardBuffers", BACKWARD)
