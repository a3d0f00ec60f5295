"""Replaces the matches in a graph by calls of the kernels."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node, Proxy, map_arg
from torch.fx.proxy import GraphAppendingTracer

from normkit.torch import _fused
from normkit.torch._channels_last import ANY_LAYOUT
from normkit.torch._drop_in import row_layout, standard_layout
from normkit.torch._graphs.match import Match, Operand
from normkit.torch._graphs.nodes import OWN, asks_size, call_of, example, holds, inverse, same


def rewrite(graph: Graph, matches: list[Match], norm: Callable[..., Any] = _fused.norm) -> None:
    """`norm` takes what `_fused.norm` does."""
    writer = _Writer(graph, norm)
    for match in matches:
        with graph.inserting_before(match.result):
            writer.replace(match)
    replaced = {node for match in matches for node in match.nodes}
    for node in reversed(graph.nodes):
        if node in replaced:
            graph.erase_node(node)


class _Writer:
    def __init__(self, graph: Graph, norm: Callable[..., Any]) -> None:
        self._tracer, self._norm = GraphAppendingTracer(graph), norm
        self._successors: dict[Node, Node] = {}

    def _value(self, node: Any) -> Any:
        def proxy(old: Node) -> Any:
            return Proxy(self._successors.get(old, old), self._tracer)

        return map_arg(node, proxy)

    def _call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return self._tracer.create_proxy("call_function", function, arguments, {})

    def replace(self, match: Match) -> None:
        inputs = self._value(match.inputs)
        for node in match.nodes[:-1]:
            for question in list(filter(asks_size, node.users)):
                question.replace_input_with(node, inputs.x.node)

        weight, bias = self._parameters(match)
        inputs = inputs._replace(weight=weight, bias=bias)
        if match.skip:
            inputs = inputs._replace(skip=self._on_axes_of_x(match.skip))
        if match.frozen:
            mean, var = self._flat(match.inputs.mean), self._flat(match.inputs.var)
            inputs = inputs._replace(mean=mean, var=var)
        # The kernels give the wider of x's and the skip's dtypes.
        wanted, dtype = example(match.result).dtype, example(match.inputs.x).dtype
        skip = match.skip.node if match.skip else match.inputs.skip
        dtype = dtype if skip is None else torch.promote_types(dtype, example(skip).dtype)
        x = self._laid_out(match, inputs.x)
        if not holds(dtype, wanted):
            x = x.to(dtype := torch.promote_types(dtype, wanted))
        elif not (match.keeps_x or (match.frozen and not match.steps)):
            others = [each for each in (weight, bias, inputs.skip) if each is not None]
            x = self._call(_fused.own_copy, x, *others)

        options, running = self._value((tuple(match.options), match.running))
        norm = _fused.norm if match.overwritten else self._norm
        y = call = self._call(norm, options, tuple(inputs._replace(x=x)), running)
        call.node.meta[OWN] = True
        if match.total:
            y = call[0]
            self._succeed(match.total, call[1])
        if match.order != tuple(sorted(match.order)):
            y = y.permute(match.order)
        self._succeed(match.result, y if dtype == wanted else y.to(wanted))
        plain = y is call and dtype == wanted  # so the call has the result's example
        if plain and match.layout in ("own", "standard") and match.options.norm.over_channels:
            self._mark_indifferent(call.node, x.node, inputs.x.node)

    def _mark_indifferent(self, call: Node, x: Any, source: Node) -> None:
        """The norm takes x in any layout, and so do the steps from its source to x."""
        call.meta[ANY_LAYOUT] = True
        while x is not source:
            x.meta[ANY_LAYOUT] = True
            x = x.args[0]

    def _succeed(self, old: Node, new: Proxy) -> None:
        new.node.meta |= {key: value for key, value in old.meta.items() if key != OWN}
        old.replace_all_uses_with(new.node)
        self._successors[old] = new.node

    def _laid_out(self, match: Match, x: Any) -> Any:
        if match.layout == "rows":
            return self._call(row_layout, x, match.options.norm.centers)
        if match.layout == "standard":
            return self._call(standard_layout, x)
        return x.contiguous() if match.layout == "contiguous" else x

    def _parameters(self, match: Match) -> tuple[Any, Any]:
        """One weight and one bias for all the products and sums, which are small."""
        own: list[Any] = [match.inputs.weight, match.inputs.bias]
        names = [name for name, node in zip(("mul", "add"), own, strict=True) if node is not None]
        if names + [name for name, _ in match.steps] in ([], ["mul"], ["add"], ["mul", "add"]):
            found = {name: self._parameter(match, operand) for name, operand in match.steps}
            own = [*map(self._flat if match.frozen else self._value, own)]
            return found.get("mul", own[0]), found.get("add", own[1])

        dtype = torch.promote_types(example(match.result).dtype, torch.float32)
        weight, bias = (n if n is None else self._ranked(match, n).to(dtype) for n in own)
        for name, operand in match.steps:
            value = self._on_axes_of_x(operand).to(dtype)
            if name == "mul":
                weight = value if weight is None else weight * value
                bias = bias if bias is None else bias * value
            else:
                bias = value if bias is None else bias + value
        return weight, bias

    def _parameter(self, match: Match, operand: Operand) -> Any:
        sizes, rank = [match.x.shape[axis] for axis in match.features], match.x.ndim
        last = operand.order[rank - len(sizes) :] == match.features
        if last and same(example(operand.node).shape, sizes):
            return self._value(operand.node)
        return self._on_axes_of_x(operand)

    def _on_axes_of_x(self, operand: Operand) -> Any:
        value, order = self._value(operand.node), operand.order
        if missing := len(order) - example(operand.node).ndim:
            value = value[(None,) * missing]
        return value if order == tuple(sorted(order)) else value.permute(inverse(order))

    def _ranked(self, match: Match, node: Node) -> Any:
        value, axes = self._flat(node) if match.frozen else self._value(node), range(match.x.ndim)
        if not match.frozen and example(node).ndim == len(axes):
            return value
        return value[tuple(slice(None) if axis in match.features else None for axis in axes)]

    def _flat(self, node: Any) -> Any:
        """A frozen batch norm has reshaped its tensors for broadcasting."""
        if node is None:
            return None
        source: Any = node.args[0] if call_of(node).name in ("reshape", "view") else None
        if isinstance(value := example(source), Tensor) and value.ndim == 1:
            return self._value(source)
        return self._value(node).reshape(-1)
