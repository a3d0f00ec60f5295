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
    for node, body in checkpoints(module):
        run_checkpoints_eagerly(body)
        effects, inputs = Effects(body.graph), body.graph.find_nodes(op="placeholder")
        changed = tuple(
            effects.changed_after(each, [each]) and not example(each).requires_grad
            for each in inputs
        )
        node.target, node.args = _checkpoint, (node.args[0], changed, *node.args[1:])
    module.recompile()


def _checkpoint(body: GraphModule, changed: tuple[bool, ...], *inputs: Any, **options: Any) -> Any:
    """What the body changes, such as a counter of batches, it changes once. Repeats get copies."""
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
