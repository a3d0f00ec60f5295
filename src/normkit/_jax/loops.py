"""Runs a call's loops: as one larger call where kernels can, and otherwise one after another."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial, wraps
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from normkit._core.layout import dense
from normkit._core.operands import Inputs
from normkit._jax.call import PARAMETERS, Call, Named, Names, Rule, is_data, primal


def run(rule: Rule, call: Call, arrays: Named, wanted: Names) -> Named:
    """`rule` gets calls without loops. The gradient of a shared parameter is the loop's sum."""
    if not call.loops:
        return rule(call, arrays, wanted)
    for index, loop in enumerate(call.loops):
        statistics_differ = call.options.norm.over_batch and "mean" not in loop.shared
        if statistics_differ or call.options.dropout:
            return _apart(lax.map, partial(run, rule), call, arrays, wanted, index)
    return _Folded(call).run(rule, arrays, wanted)


def over_loops(rule: Rule) -> Rule:
    """Lets a formula that knows no loops take them.

    Joint ones are folded, as JAX's collectives fail on a `vmap`'s axis inside `shard_map`.
    """

    @wraps(rule)
    def mapped(call: Call, arrays: Named, wanted: Names) -> Named:
        for index, loop in enumerate(call.loops):
            if not loop.joint:
                return _apart(_at_once, mapped, call, arrays, wanted, index)
        return run(rule, call, arrays, wanted)

    return mapped


def _at_once(function: Any, arrays: Named) -> Named:
    return jax.vmap(function)(arrays)


def _apart(map_: Any, rule: Rule, call: Call, arrays: Named, wanted: Names, index: int) -> Named:
    """Maps `rule` over one loop. It gets the others."""
    loop, before = call.loops[index], call.loops[:index]
    inner = replace(call, loops=before + call.loops[index + 1 :])
    places = {
        name: sum(call.has(name, each) for each in before)
        for name in (*arrays, *wanted)
        if call.has(name, loop)
    }
    mapped = {n: jnp.moveaxis(a, places[n], 0) for n, a in arrays.items() if n in places}
    results = map_(lambda each: rule(inner, arrays | each, wanted), mapped)
    return {
        name: jnp.moveaxis(each, 0, places[name]) if name in places else each.sum(0)
        for name, each in results.items()
    }


class _Folded:
    """The loops become leading axes of x, or join the batch axis of a norm over channels."""

    def __init__(self, call: Call) -> None:
        self._call, options, count = call, call.plan.options, len(call.loops)
        self._lead = call.sizes[:count]
        self._joins = options.norm.over_channels and options.axis != 0
        if options.norm.over_channels:
            axis = options.axis or 1
        else:
            joint = (index for index, loop in enumerate(call.loops) if loop.joint)
            axis = (*joint, *(each + count for each in options.axis))
        named = call.forms._asdict().items()
        forms = {name: dense(self._shape(name), form.dtype) for name, form in named if form}
        self._whole = Call(options._replace(axis=axis), Inputs(**forms), call.wide, call.across)

    def run(self, rule: Rule, arrays: Named, wanted: Names) -> Named:
        results = rule(self._whole, {n: self._fold(n, a) for n, a in arrays.items()}, wanted)
        return {name: self._unfold(name, result) for name, result in results.items()}

    def _fold(self, name: str, array: jnp.ndarray) -> jnp.ndarray:
        shape = self._whole.form(name).shape
        if self._repeats(name):
            array = jnp.broadcast_to(array.reshape(self._padded(name)), self._spanned(name))
        elif name == "stats" and self._call.options.norm.over_batch:  # all loops have the same
            return array.reshape(-1, *shape)[0]
        return array.reshape(shape)

    def _unfold(self, name: str, result: jnp.ndarray) -> jnp.ndarray:
        call = self._call
        if self._repeats(name):
            repeated = tuple(axis for axis, size in enumerate(self._padded(name)) if size == 1)
            result = result.reshape(self._spanned(name)).sum(repeated)
        elif name == "stats" and call.options.norm.over_batch:
            return jnp.broadcast_to(result.reshape(call.form(name).shape), call.shape(name))
        return result.reshape(call.shape(name))

    def _repeats(self, name: str) -> bool:
        """Whether it becomes an array of x's rank that has a part for each example."""
        if primal(name) not in PARAMETERS:
            return name == "mask"
        features = [len(self._lead) + axis for axis in self._call.plan.roles.features]
        return any(size > 1 for a, size in enumerate(self._padded(name)) if a not in features)

    def _padded(self, name: str) -> tuple[int, ...]:
        """Its shape at the rank of x with the loops."""
        call = self._call
        lead = (loop.size if call.has(name, loop) else 1 for loop in call.loops)
        return *lead, *call.plan.ranked(call.form(name).shape)

    def _spanned(self, name: str) -> tuple[int, ...]:
        first, *others = self._padded(name)[len(self._lead) :]
        return *self._lead, self._call.forms.x.shape[0] if self._joins else first, *others

    def _shape(self, name: str) -> tuple[int, ...]:
        call = self._call
        if not (is_data(name) or self._repeats(name)):
            return tuple(call.forms.x.shape[axis] for axis in call.plan.roles.features)
        shape = self._spanned(name)
        merged = len(self._lead) + self._joins if call.options.norm.over_channels else 1
        return math.prod(shape[:merged]), *shape[merged:]
