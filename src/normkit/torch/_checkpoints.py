"""Runs a graph's checkpoints as eager mode does.

Dynamo records each in a form that only a compiler gets right. Run as it is, it would draw other
random numbers in backward, and take a batch norm's own update for a change of its input.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.utils.checkpoint import checkpoint, noop_context_fn

from normkit.torch._graphs.effects import Effects
from normkit.torch._graphs.nodes import example


def checkpoints(module: GraphModule) -> list[tuple[Node, GraphModule]]:
    """Each with the part of the model that it runs."""
    target = torch.ops.higher_order.tag_activation_checkpoint
    nodes = module.graph.find_nodes(op="call_function", target=target)
    return [(node, getattr(module, node.args[0].target)) for node in nodes]


def run_checkpoints_eagerly(module: GraphModule) -> None:
    if not (found := checkpoints(module)):
        return
    outer = Effects(module.graph)
    for node, body in found:
        run_checkpoints_eagerly(body)
        inner, inputs = Effects(body.graph), body.graph.find_nodes(op="placeholder")
        changed = tuple(
            (inner.changed_after(each, [each]) or outer.changed_after(node, [given]))
            and not example(each).requires_grad
            for each, given in zip(inputs, node.args[1:], strict=True)
        )
        node.target, node.args = _checkpoint, (node.args[0], changed, *node.args[1:])
    module.recompile()


def _checkpoint(body: GraphModule, changed: tuple[bool, ...], *inputs: Any, **options: Any) -> Any:
    """Repeats get copies of what the body or a later node changes, such as a layer's counter."""
    own = {place: each for place, each in enumerate(inputs) if changed[place]}
    first, before = [own], _copies(own)

    def run(*saved: Any) -> Any:
        state = first.pop() if first else _copies(before)
        return body.forward(*(state.get(place, each) for place, each in enumerate(saved)))

    options["use_reentrant"] = False  # the other kind needs an input that requires grad
    options["context_fn"] = body.meta.get("_checkpoint_context_fn", noop_context_fn)
    saved = (None if place in own else each for place, each in enumerate(inputs))
    return checkpoint(run, *saved, **options)


def _copies(tensors: dict[int, Any]) -> dict[int, Any]:
    return {place: each.clone() for place, each in tensors.items()}
