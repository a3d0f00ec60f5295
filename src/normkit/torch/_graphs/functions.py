"""Norms that are one call of a function: PyTorch's, or normkit's own."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node

from normkit._core.operands import Inputs
from normkit._core.options import Options
from normkit.torch._graphs.match import Match
from normkit.torch._graphs.nodes import (
    OWN,
    call_of,
    cast_source,
    example,
    holds,
    is_floats,
    is_number,
)

_NORMS = "layer_norm", "rms_norm", "group_norm", "batch_norm", "instance_norm"


def match_function(node: Node, taken: Any) -> Match | None:
    if OWN in node.meta:
        options, inputs, running = node.args
        match = Match(Options(*options), Inputs(*inputs), (node,), running)  # type: ignore[misc, arg-type]
        if not is_floats(node) or not is_floats(x := match.inputs.x):
            return None
        # A converted layer cannot see whether anything will change its input, and copies it.
        if call_of(x).name == "clone" and len(x.users) == 1 and not x.kwargs:
            inputs = match.inputs._replace(x=x.args[0])
            return replace(match, inputs=inputs, nodes=(x, node), keeps_x=False)
        return match
    call = call_of(node)
    if not (given := call.of(*_NORMS)):
        return None
    x, eps = given["input"], given.get("eps", None if call.name == "rms_norm" else 1e-5)
    tensors = [given.get(name) for name in ("weight", "bias", "running_mean", "running_var")]
    if not all(is_floats(each) for each in (node, x, *tensors) if each is not None):
        return None
    if eps is None:
        eps = torch.finfo(torch.promote_types(example(x).dtype, torch.float32)).eps
    weight, bias, mean, var = tensors
    momentum, groups = given.get("momentum", 0.1), example(given.get("num_groups", 1))
    if not (is_number(eps) and is_number(momentum) and type(groups) is int):
        return None
    if not isinstance(momentum, Node) and not 0 <= momentum <= 1:
        return None

    nodes: tuple[Node, ...] = (node,)
    keeps_x = True
    while x not in taken and len(x.users) == 1 and (source := cast_source(x)):
        if not holds(example(x).dtype, example(source).dtype):
            break
        keeps_x &= example(x).dtype == example(source).dtype
        nodes, x = (x, *nodes), source
    inputs, running = Inputs(x, weight, bias), None
    layout: Any = "contiguous" if call.name == "instance_norm" else "standard"
    options = Options(call.name, 1, eps, groups)
    if "normalized_shape" in given:
        shape = example(given["normalized_shape"])
        options = options._replace(axis=tuple(range(-len(shape), 0)))
        layout = "rows"
    elif given.get("training", given.get("use_input_stats", call.name != "batch_norm")):
        running = None if mean is None else (mean, var, None, None, momentum)
    else:
        options, inputs = options._replace(name="batch_norm"), inputs._replace(mean=mean, var=var)
    return Match(options, inputs, nodes, running, layout, keeps_x)
