"""Runs a layer that has its own `forward` on the kernels, whenever that is a norm's formula."""

from __future__ import annotations

import contextlib
import inspect
import itertools
import logging
import threading
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.utils._python_dispatch import _disable_current_modes

from normkit.torch import _fused
from normkit.torch._context import TRACEABLE
from normkit.torch._graphs.match import Match
from normkit.torch._graphs.nodes import call_of, cast_source, permutation
from normkit.torch._graphs.search import find_norms
from normkit.torch._reading.conditions import Refusal
from normkit.torch._reading.objects import Reader
from normkit.torch._rewrite import rewrite

NO_NORM = "it computes none of normkit's norms"
_MOST_READINGS = 64  # of one layer. One whose attributes keep changing then runs its own code.
_lock = threading.RLock()


@dataclass(frozen=True, eq=False)
class Reading:
    # Gives the arguments of `run` for a layer, its args and kwargs, or None if it does not apply.
    fetch: Callable[..., tuple[Any, ...] | None]
    run: Callable[..., Any] | None  # takes a mask first
    obstacle: str | None = None
    takes_mask: bool = False
    misfit: bool = False  # the layer raised an error, as it does for input of the wrong shape


# A model repeats its layers, so most need no reading of their own.
_SHARED: dict[bool, deque[Reading]] = {probing: deque(maxlen=256) for probing in (False, True)}


class Readings:
    """Those that one layer has used, the latest first."""

    def __init__(self) -> None:
        self.recent: list[Reading] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return Readings, ()

    def find(self, layer: nn.Module, args: Any, kwargs: Any) -> tuple[Reading, Any]:
        """The reading for a call, and the tensors that it fetched."""
        recent = self.recent
        for reading in recent:
            if (tensors := reading.fetch(layer, args, kwargs)) is not None:
                if reading is not recent[0]:
                    self.recent = [reading, *(each for each in recent if each is not reading)]
                return reading, tensors
        reading = _TOO_MANY if len(recent) > _MOST_READINGS else read(layer, args, kwargs)
        self.recent = [reading, *(each for each in recent if each is not reading)]
        tensors = reading.fetch(layer, args, kwargs)
        return (_TOO_MANY, ()) if tensors is None else (reading, tensors)


_TOO_MANY = Reading(
    lambda *_: None, None, "its attributes or the sizes that it reads keep changing"
)


def read(layer: nn.Module, args: Any, kwargs: Any, probing: bool = False) -> Reading:
    with _lock:
        for known in _SHARED[probing]:
            if known.fetch(layer, args, kwargs) is not None:
                return known
        with _unobserved():
            _SHARED[probing].appendleft(reading := _read(layer, args, kwargs, probing))
        return reading


@contextlib.contextmanager
def _unobserved() -> Iterator[None]:
    """By the caller's dispatch modes, and by the log that fake tensors write errors to."""
    log, silence = logging.getLogger("torch._subclasses.fake_tensor"), logging.Filter("nothing")
    log.addFilter(silence)
    try:
        with _disable_current_modes():
            yield
    finally:
        log.removeFilter(silence)


def _read(layer: nn.Module, args: Any, kwargs: Any, probing: bool) -> Reading:
    reader = Reader(TRACEABLE, probing)
    recorder, obstacle, misfit = reader.recorder, None, False
    try:
        recorder.finish(reader.run(layer, args, kwargs))
    except Refusal as refusal:
        obstacle = str(refusal)
    except Exception as error:
        obstacle = f"reading it raised {type(error).__name__}: {error}".splitlines()[0]
        misfit = recorder.all_fixed = True
    graph, run, masked = recorder.graph, None, False
    if obstacle is None:
        matches, differences = find_norms(graph)
        for match in matches:
            recorder.fixed_sizes.update(match.x.shape[axis] for axis in match.features)
        if matches:
            masked = _admit_mask(graph, matches, recorder.arguments)
            rewrite(graph, matches)
            run = _function(graph)
        else:
            obstacle = differences[0] if differences else NO_NORM
    recorder.require_forms()
    return Reading(reader.conditions.function(recorder.fetched), run, obstacle, masked, misfit)


def _admit_mask(graph: fx.Graph, matches: list[Match], arguments: Any) -> bool:
    """Whether the graph has one norm, of an argument. That norm then takes the first input."""
    with graph.inserting_before():
        mask = graph.placeholder("mask")
    match, *others = matches
    source, order = match.inputs.x, tuple(range(match.x.ndim))
    while source not in arguments:
        if (step := permutation(source)) is not None:
            order = tuple(step[axis] for axis in order)
        elif not (cast_source(source) or call_of(source).of("contiguous")):
            return False
        source = source.args[0]
    if others or match.total:
        return False
    if order != tuple(sorted(order)):
        with graph.inserting_before(match.result):
            given = mask, match.inputs.x, order, match.features
            mask = graph.call_function(_fused.permuted_mask, given)
    matches[0] = replace(match, inputs=match.inputs._replace(mask=mask))
    return True


def _function(graph: fx.Graph) -> Callable[..., Any]:
    def has_effect(node: fx.Node) -> bool:
        return call_of(node).name not in ("view", "reshape", "to", "float")

    graph.eliminate_dead_code(has_effect)
    code = graph.python_code("self")
    exec(compile(code.src, "<normkit layer>", "exec"), code.globals)
    return code.globals["forward"]


def obstacle_of(layer: nn.Module) -> str | None:
    """Why a layer is no norm for any usual input. It is not run, and needs no weights."""
    _, *parameters = inspect.signature(type(layer).forward).parameters.values()
    positional = inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD
    parameters = [each for each in parameters if each.kind in positional]
    needed = sum(each.default is each.empty for each in parameters)
    counts = dict.fromkeys([max(needed, 1), len(parameters) or 1])
    own = [*layer.parameters(), *layer.buffers()]
    dtype = next((each.dtype for each in own if each.is_floating_point()), torch.float32)
    # A float64 layer may not be a norm in that precision, which its first call will tell.
    dtype = torch.float32 if dtype == torch.float64 else dtype
    reasons: dict[str, bool] = {}
    for count, shape in itertools.product(counts, _likely_shapes(layer, own)):
        args = tuple(torch.empty(shape, dtype=dtype, device="meta") for _ in range(count))
        reading = read(layer, args, {}, probing=True)
        if reading.obstacle in (None, NO_NORM):
            return reading.obstacle
        reasons.setdefault(reading.obstacle, reading.misfit)
    return min(reasons, key=reasons.__getitem__)


def _likely_shapes(layer: nn.Module, own: list[Tensor]) -> Iterator[tuple[int, ...]]:
    """Features last, or channels first, with the sizes that the layer has."""
    shapes = [tuple(n for n in each.shape if n > 1) for each in own]
    for value in vars(layer).values():
        sizes = tuple(value) if isinstance(value, tuple | list) else (value,)
        if all(type(size) is int and size > 1 for size in sizes):
            shapes.append(sizes)
    for features in list(dict.fromkeys(filter(None, shapes)))[:3] or [(8,)]:
        channels = features[0]
        yield from ((2, 3, *features), (2, channels, 3, 5), (2, 3, 5, *features))
        yield from ((2, channels, 3), (2, channels, 3, 5, 7), (2, *features))
