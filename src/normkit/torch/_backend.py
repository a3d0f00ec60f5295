"""`torch.compile(model, backend="normkit")`: fuses each norm with its neighbours.

The rest of the graph runs as it is, or is handed to another back end.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Graph, GraphModule, Node
from torch.utils.checkpoint import CheckpointPolicy

from normkit._core.operands import Inputs
from normkit._core.options import Options
from normkit.torch import _fused, _in_graph, _recompute
from normkit.torch._channels_last import turn_channels_last
from normkit.torch._checkpoints import checkpoints, run_checkpoints_eagerly
from normkit.torch._graphs.nodes import EXAMPLE, OWN, call_of, is_kept_by_layer
from normkit.torch._graphs.search import find_norms
from normkit.torch._rewrite import rewrite
from normkit.torch._unfused import unfused

_OPTIONS = {"recompute": (False, True), "then": (None, "inductor")}


def compile_graph(
    module: GraphModule, inputs: list[Any], options: Any = None, mode: str | None = None
) -> Callable[..., Any]:
    recompute, then = _checked(options or {}, mode)
    if then:
        _fuse(module, _for_inductor, recompute)
        _tag_for_recomputing(module.graph, recompute)
        return torch._dynamo.lookup_backend(then)(module, inputs)
    _fuse(module, _recompute.norm if recompute else _fused.norm, recompute)
    run_checkpoints_eagerly(module)
    return _recompute.recomputing(module.forward) if recompute else module.forward


def _checked(options: dict[str, Any], mode: str | None) -> list[Any]:
    if mode is not None:
        raise ValueError(
            f"got mode={mode!r}: expected none, as normkit's back end has only options"
        )
    for name, value in options.items():
        if name not in _OPTIONS:
            raise ValueError(f"got the option {name!r}: expected 'recompute' or 'then'")
        if value not in _OPTIONS[name]:
            accepted = " or ".join(map(repr, _OPTIONS[name]))
            raise ValueError(f"the option {name!r} is {value!r}: expected {accepted}")
    return [options.get(name, values[0]) for name, values in _OPTIONS.items()]


def _fuse(module: GraphModule, norm: Callable[..., Any], recomputes: bool) -> None:
    for node in list(module.graph.nodes):
        if node.target is _in_graph.forward:
            _gather_own_call(node)
    for _, body in checkpoints(module):
        _fuse(body, _fused.norm, False)
    matches, _ = find_norms(module.graph, recomputes)
    rewrite(module.graph, matches, norm)
    turn_channels_last(module.graph, for_inductor=norm is _for_inductor)
    module.recompile()


def _for_inductor(options: Any, inputs: Any, running: Any) -> Any:
    """It fuses a batch norm with given statistics into a neighbour, or folds it away."""
    named, given = Options(*options), Inputs(*inputs)
    if given.mean is None or given.mask is not None or named.axis != 1:
        return _fused.norm(options, inputs, running)
    plain = partial(F.batch_norm, given.x, given.mean, given.var, eps=named.eps)
    epilogue = named.activation, named.negative_slope, given.skip
    return unfused(plain, given.x, (given.weight, given.bias), None, epilogue)


def _tag_for_recomputing(graph: Graph, everywhere: bool) -> None:
    """As a checkpoint does for the partitioner, which splits forward from backward."""
    chains: dict[Any, int] = {}
    for node in graph.find_nodes(op="call_function", target=_for_inductor):
        chain = 1 + chains.get(Inputs(*node.args[1]).skip, 0)
        if chain <= _recompute.LONGEST_CHAIN and (everywhere or _inductor_would_recompute(node)):
            chains[node] = chain
            node.meta |= {"recompute": CheckpointPolicy.MUST_RECOMPUTE, "ac_graph_id": 0}


def _inductor_would_recompute(node: Node) -> bool:
    """It keeps no factor of a product that it can make again, unless a layer needs that anyway."""
    return any(call_of(user).name == "mul" for user in node.users) and not is_kept_by_layer(node)


def _gather_own_call(node: Node) -> None:
    """Makes one node of a call of normkit's and its update of running statistics.

    Dynamo records them for a compiler, in a form that would be planned anew each time it ran.
    """
    options, inputs, out, seed, _ = node.args
    norm = Options(*options).norm  # type: ignore[misc]
    items = {user.args[1]: user for user in node.users if user.target is operator.getitem}
    used = {index: item for index, item in items.items() if item.users}
    update = _update_after(used.pop(3)) if 3 in used else []
    if out is not None or seed is not None or update is None or not set(used) <= {0, 1}:
        return
    if len(items) != len(node.users) or not norm.normalizes:
        return
    graph, running = node.graph, update[-1].args[1:] if update else None
    with graph.inserting_before(update[-1] if update else node):
        call = graph.call_function(_fused.norm, (options, inputs, running))
    call.meta |= node.meta
    if norm.adds:
        call.meta[EXAMPLE] = node.meta[EXAMPLE][:2]
        for item in used.values():
            item.replace_input_with(node, call)
    else:
        call.meta |= {EXAMPLE: node.meta[EXAMPLE][0], OWN: True}
        for item in used.values():
            item.replace_all_uses_with(call)
    for old in (*reversed(update), *[user for user in node.users], node):
        graph.erase_node(old)


def _update_after(moments: Node) -> list[Node] | None:
    """The nodes that lead from a call's moments to the update, if they do nothing else."""
    nodes = [moments]
    while len(nodes[-1].users) == 1:
        (user,) = nodes[-1].users
        if user.target is _in_graph.update:
            return [*nodes[1:], user]
        if call_of(user).name != "detach" and "first_time" not in str(user.target):
            break
        nodes.append(user)
    return None
