"""What a norm absorbs: parameters, a skip and an activation after it, and an add before it."""

from __future__ import annotations

from collections.abc import Container, Iterator
from dataclasses import replace
from typing import Any

from torch.fx import Node

from normkit.torch._graphs.effects import Effects, is_alias
from normkit.torch._graphs.match import Match, Operand
from normkit.torch._graphs.nodes import (
    call_of,
    cast_source,
    example,
    holds,
    inverse,
    is_floats,
    is_kept_by_layer,
    is_number,
    other_operand,
    permutation,
    readers,
    same,
    same_layout,
)


def with_followers(
    match: Match, effects: Effects, taken: Container[Node], recomputes: bool
) -> Match:
    best = match
    for longer in _longer(match, taken):
        if not effects.can_gather(longer):
            break
        # Backward then reads these again, where PyTorch's would not.
        rereads = recomputes or longer.options.activation
        if rereads and effects.changed_after(longer.result, longer.addends):
            break
        if longer.options.activation and _may_lose_skip(longer, effects):
            break
        if not recomputes and _keeps_more(longer):
            break
        source = cast_source(longer.result)
        if source is None or holds(example(source).dtype, example(longer.result).dtype):
            best = longer
    return _without_copies(best, effects, taken)


def _may_lose_skip(match: Match, effects: Effects) -> bool:
    """Code after the graph is free to change a skip that nothing else keeps for backward."""
    if match.skip is None or not example(match.result).requires_grad:
        return False
    skip = match.skip.node
    kept = call_of(skip).name == "relu" or is_kept_by_layer(skip)
    return effects.outlives(skip) and not kept


def _keeps_more(match: Match) -> bool:
    """PyTorch's ReLU keeps only its result. A fused one keeps a skip that nothing else needs."""
    if match.options.activation != "relu" or match.skip is None:
        return False
    return example(match.result).requires_grad and len(readers(match.skip.node)) == 1


def _longer(match: Match, taken: Container[Node]) -> Iterator[Match]:
    while True:
        value = match.result
        # A question for a size is put to x instead, which has to have the same.
        users = readers(value) if match.order == tuple(sorted(match.order)) else list(value.users)
        if len(users) != 1 or users[0] in taken or not is_floats(user := users[0]):
            return
        # Rounding to fewer digits and back is no accident.
        before, after = example(value).dtype, example(user).dtype
        if not holds(before, match.x.dtype) and after != before:
            return
        if (changes := _changes(match, value, user)) is None:
            return
        yield (match := replace(match, nodes=(*match.nodes, user), **changes))


def _changes(match: Match, value: Node, user: Node) -> dict[str, Any] | None:
    if (order := permutation(user)) is not None:
        return {"order": tuple(match.order[axis] for axis in order)}
    before, after = example(value), example(user)
    if not (same(before.shape, after.shape) and same_layout(before, after)):
        return None
    if cast_source(user) is value:
        return {}
    if match.options.activation:
        return None
    if activation := _activation(user):
        return {"options": match.options._replace(**activation)}
    # The kernels make masked elements 0 last, so nothing may be added to those.
    if match.skip or match.inputs.skip is not None or match.inputs.mask is not None:
        return None
    for name in ("mul", "add"):
        other = other_operand(user, name, value)
        if not is_floats(other) or example(other).device != before.device:
            continue
        operand = Operand(other, match.order)
        if name == "add" and same(example(other).shape, before.shape):
            return {"skip": operand} if same_layout(example(other), before) else None
        if is_parameter(match, operand):
            return {"steps": (*match.steps, (name, operand))}
    return None


def _activation(node: Node) -> dict[str, Any] | None:
    call = call_of(node)
    if call.of("relu", "relu6", "silu", "hardswish"):
        return {"activation": call.name}
    if (bounds := call.of("hardtanh")) and (bounds.get("min_val"), bounds.get("max_val")) == (0, 6):
        return {"activation": "relu6"}
    if gelu := call.of("gelu"):
        return {"activation": "gelu_tanh" if gelu.get("approximate") == "tanh" else "gelu"}
    if (leaky := call.of("leaky_relu")) and is_number(slope := leaky.get("negative_slope", 0.01)):
        return {"activation": "leaky_relu", "negative_slope": slope}
    return None


def is_parameter(match: Match, operand: Operand) -> bool:
    """Whether it has a value for each feature, and perhaps for each example, but not each row."""
    shape, own = match.x.shape, example(operand.node).shape
    if len(own) > len(shape):
        return False
    ranked = *[1] * (len(shape) - len(own)), *own
    sizes, features = [ranked[axis] for axis in inverse(operand.order)], match.features
    norm = match.options.norm
    others = [axis for axis in range(len(shape)) if axis not in features]
    most = int(norm.per_example) if norm.over_channels else len(others) - 1
    return any(
        same(sizes, [n if axis in (*features, *others[:k]) else 1 for axis, n in enumerate(shape)])
        for k in range(max(most, 0) + 1)
    )


def _without_copies(match: Match, effects: Effects, taken: Container[Node]) -> Match:
    """`permute`, norm, `permute`, `contiguous` ends in x's layout, so the norm can stay in it."""
    users, x = readers(match.result), match.inputs.x
    if match.layout != "rows" or match.skip or len(users) != 1:
        return match
    nodes, keeps_x = match.nodes, match.keeps_x
    if (copy := call_of(x).of("contiguous")) and len(x.users) == 1 and x not in taken:
        nodes, x = (x, *nodes), copy["input"]
        keeps_x &= example(x).is_contiguous()
    if not call_of(users[0]).of("contiguous") or not same_layout(
        example(x).permute(match.order), example(users[0])
    ):
        return match
    inputs = match.inputs._replace(x=x)
    direct = replace(match, inputs=inputs, nodes=nodes, layout="own", keeps_x=keeps_x)
    return direct if effects.can_gather(direct) else match


def with_add(match: Match, effects: Effects, taken: Container[Node]) -> Match:
    """`norm(residual + dropout(x))`, where later nodes may read the sum."""
    total, end = match.inputs.x, effects.place[match.result]
    add = call_of(total)
    if match.options.name not in ("layer_norm", "rms_norm") or not add.of("add") or total in taken:
        return match
    terms, value = [add.arguments["input"], add.arguments["other"]], example(total)
    if not (
        match.inputs.mask is None
        and match.reads.count(total) == 1  # it is no skip as well
        and match.features == tuple(range(value.ndim))[-len(match.features) :]
        and holds(value.dtype, example(match.result).dtype)
        and all(is_floats(each) and same(example(each).shape, value.shape) for each in terms)
        and all(example(each).is_contiguous() for each in (total, *terms))
        and all(user in match.nodes or effects.place[user] > end for user in readers(total))
        and (match.keeps_x or not effects.outlives(total))
        and not effects.changed_after(total, [total], match.nodes)
        and not (add.in_place and not _is_spare(terms[0], effects))
    ):
        return match
    options, nodes = match.options._replace(name=f"add_{match.options.name}"), (total,)
    x, residual = sorted(terms, key=lambda term: example(term).dtype != value.dtype)
    for first, second in (terms, terms[::-1]):
        call = call_of(first)
        dropout = call.of("dropout") if first not in taken and first is not second else {}
        if not dropout or cast_source(first) or len(first.users) != 1:
            continue
        if is_number(p := dropout.get("p", 0.5)) and not call.in_place:
            options, nodes = options._replace(dropout=p), (first, total)  # type: ignore[assignment]
            x, residual = dropout["input"], second
            break
    inputs = match.inputs._replace(x=x, residual=residual)
    nodes += match.nodes
    fused = replace(
        match, options=options, inputs=inputs, nodes=nodes, total=total, layout="own", keeps_x=True
    )
    return fused if effects.can_gather(fused) else match


def _is_spare(value: Node, effects: Effects) -> bool:
    """Whether nothing would notice if its one reader did not overwrite it."""
    while len(value.users) == 1 and not effects.outlives(value):
        if (source := cast_source(value)) is None:
            return not is_alias(value)
        value = source
    return False
