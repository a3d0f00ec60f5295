"""Runs a graph's convolutions on the CPU in channels-last layout, and the norms between them too.

In the default layout, each convolution reorders its input and its result, forward and backward.
That is much of a grouped or a pointwise one's time, whereas others gain nothing from turning.
Inductor always takes it, and would convert back and forth around each of normkit's norms.
Whatever could tell the layout, and the caller, gets values and gradients in the default one.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from normkit.torch._graphs.effects import Effects, switches_mode
from normkit.torch._graphs.nodes import (
    EXAMPLE,
    asks_size,
    call_of,
    cast_source,
    example,
    is_floats,
    same,
)

# Their values do not depend on the layout, and they are no views.
_INDIFFERENT = frozenset(
    "add sub mul div neg relu relu6 hardtanh leaky_relu silu gelu mish elu hardswish "  # noqa: SIM905
    "hardsigmoid sigmoid tanh clamp mean sum cat concat pad interpolate max_pool2d avg_pool2d "
    "adaptive_avg_pool2d conv2d conv_transpose2d".split()
)
ANY_LAYOUT = "normkit_any_layout"  # in the `meta` of a norm over channels, and of its preparations


def turn_channels_last(graph: Graph, for_inductor: bool) -> None:
    nodes = list(graph.nodes)
    convolutions = list(filter(_can_turn, nodes))
    mostly_pointwise = 2 * sum(map(_is_pointwise, convolutions)) > len(convolutions)
    pays = for_inductor or mostly_pointwise or any(map(_is_grouped, convolutions))
    if not (pays and any(map(_feeds_norm, convolutions))):
        return
    if not (effects := Effects(graph)).examples_hold:
        return
    turned: set[Node] = set()  # those that may not have their example's layout
    copies: dict[Node, Node] = {}  # each in the other layout, of a value that nothing changes

    def use_copy(node: Node, source: Node) -> None:
        if source in copies:
            copy = copies[source]
        elif source in turned:
            with graph.inserting_after(source):  # in the same grad mode
                copy = graph.call_function(_in_default_layout, (source,))
        else:
            with graph.inserting_before(node):
                layout: Any = {"memory_format": torch.channels_last}
                copy = graph.call_method("contiguous", (_entering(source, node),), layout)
        if not effects.changed_after(node, [source]):
            copies[source] = copy
        node.replace_input_with(source, copy)

    for node in nodes:
        if switches_mode(node):  # a copy from under `no_grad` passes no gradient on
            copies = {source: copy for source, copy in copies.items() if source in turned}
        sources = [each for each in node.all_input_nodes if each in turned]
        if asks_size(node) or not (sources or _can_turn(node)):
            continue
        if not _is_indifferent(node):
            for source in sources:
                use_copy(node, source)
            continue
        if call_of(node).in_place and node.all_input_nodes[0] not in turned:
            continue  # its result is that tensor
        for source in [each for each in node.all_input_nodes if each not in turned]:
            if source in copies or (_can_turn(node) and source is node.args[0]):
                use_copy(node, source)
            else:
                node.replace_input_with(source, _entering(source, node))
        _merge_other_names(node)
        if _stays_whole(node, effects):
            turned.add(node)
            continue
        with graph.inserting_after(node):
            own = graph.call_function(_in_default_layout, (node,))
        own.meta[EXAMPLE] = example(node)  # by which later changes of it are known
        for user in [user for user in node.users if user is not own]:
            user.replace_input_with(node, own)


def _in_default_layout(x: Tensor) -> Tensor:
    """`contiguous` leaves the strides of axes of size 1, by which later results are laid out."""
    return x.contiguous().to(memory_format=torch.contiguous_format)


def _entering(source: Node, user: Node) -> Node:
    """A value for a turned node, whose gradient comes back in the default layout."""
    if not (is_floats(source) and is_floats(user) and example(user).requires_grad):
        return source
    value = example(source)
    if not value.requires_grad or value.ndim < 3 or same(value.shape[-2:], (1, 1)):
        return source
    with user.graph.inserting_before(user):
        return user.graph.call_function(_with_default_gradient, (source,))


def _with_default_gradient(x: Tensor) -> Tensor:
    """Backward has to flatten the gradient, which copies a channels-last one."""
    return x.flatten(-3).view_as(x)


def _merge_other_names(node: Node) -> None:
    """In its own layout, these calls would return the node's value itself."""

    def returns_it(user: Node) -> bool:
        same_dtype = cast_source(user) is node and example(user).dtype == example(node).dtype
        return same_dtype or bool(call_of(user).of("contiguous"))

    while user := next(filter(returns_it, node.users), None):
        user.replace_all_uses_with(node)
        node.graph.erase_node(user)


def _can_turn(node: Node) -> bool:
    if call_of(node).name != "conv2d" or not node.args or not is_floats(node):
        return False
    y = example(node)
    return y.is_cpu and y.ndim == 4 and y.is_contiguous() and not same(y.shape[2:], (1, 1))


def _weight_shape(node: Node) -> Any:
    return example(node.args[1] if len(node.args) > 1 else node.kwargs["weight"]).shape


def _is_grouped(node: Node) -> bool:
    return not same(_weight_shape(node)[1:2], example(node.args[0]).shape[1:2])


def _is_pointwise(node: Node) -> bool:
    return same(_weight_shape(node)[2:], (1, 1))


def _feeds_norm(node: Node) -> bool:
    return any(ANY_LAYOUT in user.meta for user in node.users)


def _is_indifferent(node: Node) -> bool:
    value, call = example(node), call_of(node)
    if ANY_LAYOUT in node.meta:
        return value is None or value.is_contiguous()
    known = call.name in _INDIFFERENT or cast_source(node) is not None
    return known and "out" not in node.kwargs and is_floats(node) and value.is_contiguous()


def _stays_whole(node: Node, effects: Effects) -> bool:
    """Whether a copy of it would be as good: nothing changes it, but for its only reader."""
    users = list(node.users)
    if any(user.op == "output" for user in users):  # the caller may ask for its gradient
        return False
    if not effects.changed_after(node, [node]):
        return True
    return len(users) == 1 and call_of(users[0]).in_place and _is_indifferent(users[0])
