"""The one recognizer, for the graph of a layer in `convert` and of a model in the back end."""

from __future__ import annotations

from dataclasses import replace

from torch.fx import Graph, Node

from normkit.torch._graphs.effects import Effects
from normkit.torch._graphs.formulas import NoNormError, is_root, match_formula
from normkit.torch._graphs.functions import match_function
from normkit.torch._graphs.match import Match
from normkit.torch._graphs.neighbours import is_parameter, with_add, with_followers
from normkit.torch._graphs.nodes import same


def find_norms(graph: Graph, recomputes: bool = False) -> tuple[list[Match], list[str]]:
    """The norms in a graph, and for each look-alike how it differs.

    `recomputes` says that backward will make their results again.
    """
    effects, matches, differences = Effects(graph), [], []
    if not effects.examples_hold:
        return [], ["it changes the shape of a tensor in place"]
    taken: set[Node] = set()
    for node in graph.nodes:
        try:
            match = _norm_at(node, effects, taken)
        except NoNormError as difference:
            differences.append(str(difference))
            continue
        if match is None:
            continue
        match = with_followers(match, effects, taken, recomputes)
        if not recomputes:  # a fused add would have to run again as a whole to give the same bits
            match = with_add(match, effects, taken)
        x = match.inputs.x
        # Then the kernels may keep x itself, as nothing can change it before backward.
        if not (match.keeps_x or effects.outlives(x) or effects.changed_after(match.result, [x])):
            match = replace(match, keeps_x=True)
        if recomputes and effects.changed_after(match.result, [match.result]):
            match = replace(match, overwritten=True)
        taken.update(match.nodes)
        matches.append(match)
    return sorted(matches, key=lambda match: effects.place[match.result]), differences


def _norm_at(node: Node, effects: Effects, taken: set[Node]) -> Match | None:
    match = (match_formula if is_root(node) else match_function)(node, taken)
    if match is None or not taken.isdisjoint(match.nodes) or same([match.x.numel()], [0]):
        return None
    match = replace(match, order=tuple(range(match.x.ndim)))
    if not all(is_parameter(match, operand) for _, operand in match.steps):
        raise NoNormError("its weight does not have one value for each feature")
    if not effects.can_gather(match):
        raise NoNormError("it changes a tensor or a mode between its steps")
    return match
