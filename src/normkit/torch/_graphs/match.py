"""A part of a graph that one call of the kernels can replace."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from torch.fx import Node

from normkit._core.options import Options
from normkit.torch._graphs.nodes import example


class Operand(NamedTuple):
    node: Node
    order: tuple[int, ...]  # for each axis of the value that it met, the axis of x


@dataclass(frozen=True)
class Match:
    options: Options  # a number in it may be a node
    inputs: Any  # `Inputs` of nodes
    nodes: tuple[Node, ...]  # all that it replaces. The last is its result.
    running: tuple[Any, ...] | None = None  # the fields of a `Running`
    # The layout of the result: that of x, or the one that PyTorch's function returns.
    layout: Literal["own", "rows", "standard", "contiguous"] = "own"
    keeps_x: bool = True  # whether the replaced nodes kept x itself for backward
    frozen: bool = False  # they kept nothing of x's size
    overwritten: bool = False  # a later node changes the result, which cannot be made again
    order: tuple[int, ...] = ()  # for each axis of the result, the axis of x
    steps: tuple[tuple[Literal["mul", "add"], Operand], ...] = ()  # after the weight and the bias
    skip: Operand | None = None
    total: Node | None = None  # the sum that a fused add returns too

    @property
    def result(self) -> Node:
        return self.nodes[-1]

    @property
    def x(self) -> Any:
        """The example of what is normalized."""
        return example(self.total or self.inputs.x)

    @property
    def features(self) -> tuple[int, ...]:
        axis = self.options.axis
        return tuple(sorted(a % self.x.ndim for a in ((axis,) if isinstance(axis, int) else axis)))

    @property
    def addends(self) -> list[Node]:
        """The biases and the skip."""
        added = [operand for name, operand in self.steps if name == "add"] + [self.skip]
        nodes = self.inputs.bias, self.inputs.skip, *(each and each.node for each in added)
        return [node for node in nodes if node is not None]

    @property
    def reads(self) -> list[Node]:
        steps = (operand.node for _, operand in self.steps)
        values = *self.inputs, *(self.running or ()), *steps, *self.addends
        return [value for value in values if isinstance(value, Node)]
