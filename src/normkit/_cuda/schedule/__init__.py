"""What to launch for a problem: which kernels, on what grids. Nothing here touches a device."""

from __future__ import annotations

from normkit._core.backend import Problem, Rule
from normkit._cuda.kernels.arguments import Backward, Forward
from normkit._cuda.schedule import rows, strided
from normkit._cuda.schedule.common import (
    SMALL_CHIP,
    WIDEST_ACCESS,
    Chip,
    Direction,
    Launch,
    Schedule,
)
from normkit._cuda.schedule.small import (
    begin_tally,
    copy,
    expose,
    expose_change,
    running,
    with_running,
)

__all__ = [
    "SMALL_CHIP",
    "WIDEST_ACCESS",
    "Chip",
    "Launch",
    "backward",
    "begin_tally",
    "copy",
    "expose",
    "expose_change",
    "forward",
    "running",
    "tracking",
]


def forward(problem: Problem, chip: Chip, aligned: bool) -> Schedule:
    """`aligned` says that every buffer may be accessed 16 bytes at a time."""
    direction = Direction(problem, chip, aligned, Forward)
    return direction.on_every_set(rows.forward(direction) or strided.forward(direction))


def tracking(problem: Problem, chip: Chip, aligned: bool, rule: Rule) -> Schedule:
    """Forward of a batch norm that also updates running statistics."""
    direction = Direction(problem, chip, aligned, Forward)
    (*first, last), scratch = strided.forward(direction)
    last = with_running(last, rule, problem.layout.channels)
    return direction.on_every_set(Schedule([*first, last], scratch))


def backward(problem: Problem, chip: Chip, aligned: bool, parameters: bool = True) -> Schedule:
    """`parameters` says that their gradients are wanted, if the problem has any."""
    direction = Direction(problem, chip, aligned, Backward)
    sums = ["dweight", "dbias"] if problem.bias is not None else ["dweight"]
    if not parameters or (problem.weight is None and problem.bias is None):
        sums = []
    one = rows.backward(direction, sums) or strided.backward(direction, bool(sums))
    return direction.on_every_set(one)
