"""What the nodes of a graph change, which limits how far a norm may move and what it may keep."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor
from torch.fx import Graph, Node, map_arg
from torch.utils._pytree import tree_leaves

from normkit.torch._graphs.match import Match
from normkit.torch._graphs.nodes import EXAMPLE, OWN, call_of, example

_RESHAPING = frozenset(
    "t transpose swapaxes swapdims squeeze unsqueeze resize resize_as set as_strided".split()  # noqa: SIM905
)


def _tensors(nodes: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(map_arg(nodes, example)) if isinstance(leaf, Tensor)]


def _storage(tensor: Tensor) -> int:
    try:
        return tensor.untyped_storage()._cdata
    except NotImplementedError:  # sparse, or wrapped by a transform
        return id(tensor)


def _memory(nodes: Any) -> set[int]:
    return set(map(_storage, _tensors(nodes)))


def _written(node: Node) -> set[int]:
    if OWN in node.meta:
        return _memory(node.args[2])
    call = call_of(node)
    if call.name in ("batch_norm", "instance_norm"):
        return _memory([call.arguments.get(name) for name in ("running_mean", "running_var")])
    if call.name:
        first = list(node.args[:1]) or node.all_input_nodes[:1]  # it may be a list of tensors
        return _memory([first * call.in_place, node.kwargs.get("out")])
    # An unknown function may be the one that changed any input which something did change.
    inputs = _tensors(node.all_input_nodes * (node.op != "output"))
    return {_storage(each) for each in inputs if each.is_inference() or each._version}


def switches_mode(node: Node) -> bool:
    """Entering `no_grad` or autocast is a call that involves no tensor and has no value."""
    is_call = node.op == "call_function" and not call_of(node).name
    return is_call and node.meta.get(EXAMPLE) is None and not _tensors(node.all_input_nodes)


def is_alias(node: Node) -> bool:
    """Whether it has the memory of one of its inputs, as `contiguous` may without being a view."""
    return bool(_memory(node) & _memory(node.all_input_nodes)) or _may_drop_nothing(node)


def _may_drop_nothing(node: Node) -> bool:
    """Such a dropout returns its input itself, although its example is a copy."""
    if "dropout" not in (call := call_of(node)).name:
        return False
    p, training = call.arguments.get("p", 0.5), call.arguments.get("training", True)
    return not (call.arguments and training is True and type(p) is float and p > 0)


def _with_hidden_aliases(nodes: list[Node]) -> Callable[[set[int]], set[int]]:
    """A function that adds to examples' storages those that are the same when the graph runs."""
    groups: dict[int, set[int]] = {}

    def widened(memory: set[int]) -> set[int]:
        return memory.union(*(groups.get(each, ()) for each in memory))

    for node in filter(_may_drop_nothing, nodes):
        group = widened(_memory([node, *node.all_input_nodes]))
        groups |= dict.fromkeys(group, group)
    return widened


class Effects:
    def __init__(self, graph: Graph) -> None:
        self._nodes = nodes = list(graph.nodes)
        self.place = {node: place for place, node in enumerate(nodes)}
        widened = _with_hidden_aliases(nodes)
        self._writes = {node: widened(written) for node in nodes if (written := _written(node))}
        given = [node for node in nodes if node.op in ("placeholder", "get_attr")]
        self._outside = widened(_memory(given + nodes[-1].all_input_nodes))
        # Such a call also changes the examples of the nodes before it.
        self.examples_hold = not any(
            call.in_place and call.name in _RESHAPING for call in map(call_of, self._writes)
        )

    def changed_after(self, start: Node, values: Iterable[Any], own: Iterable[Node] = ()) -> bool:
        memory, own = _memory(list(values)), set(own)
        return any(
            self.place[node] > self.place[start] and node not in own and written & memory
            for node, written in self._writes.items()
        )

    def outlives(self, value: Node) -> bool:
        """Whether code outside the graph has it, and may change it before backward."""
        return bool(_memory(value) & self._outside)

    def can_gather(self, match: Match) -> bool:
        """Whether all of its nodes may run where the last one does."""
        own = set(match.nodes)
        start = min(self.place[node] for node in own)
        running = _memory(list(match.running or ()))
        first_read = {
            value: min((self.place[user] for user in value.users if user in own), default=start)
            for value in match.reads
        }
        for place in range(start, self.place[match.result]):
            if (node := self._nodes[place]) in own:
                continue
            if switches_mode(node) or (running and running & _memory(node.all_input_nodes)):
                return False
            written = self._writes.get(node)
            if written and written & _memory([v for v, read in first_read.items() if read < place]):
                return False
        return True
