"""Cuts a call along a mesh, so that kernels run on each device's shard."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax
from jax.sharding import NamedSharding

from normkit._jax import formulas
from normkit._jax.call import PARAMETERS, Call, Named, Names, Rule


class Cut:
    """`spec` has the mesh axes for each of `call.sizes`. Those that cannot be cut are dropped."""

    def __init__(self, call: Call, mesh: Any, spec: Sequence[Sequence[str]]) -> None:
        self._call, self.mesh = call, mesh
        self._spec: list[Names] = []
        self.parts: list[int] = []
        for names, most in zip(spec, _pieces(call), strict=True):
            while most % (count := math.prod(mesh.shape[name] for name in names)):
                names = names[:-1]
            self._spec.append(tuple(names))
            self.parts.append(count)

    def sharding(self, name: str) -> NamedSharding:
        spec = (axis if axis is None else self._spec[axis] for axis in self._call.axes(name))
        return NamedSharding(self.mesh, jax.P(*spec))

    def on_shard(self, rule: Rule, arrays: Named, wanted: Names) -> Named:
        call = self._call
        summed = tuple(name for name in wanted if name in PARAMETERS and self._lacking(name))
        across = call.across + (self._lacking("mean") if call.has_moments else ())
        shard = call.shard(tuple(self.parts), across).widened(summed)
        if math.prod(self.parts[len(call.loops) :]) == 1:
            arrays = {name: array for name, array in arrays.items() if name != "rows"}
        results = rule(shard, arrays, wanted)
        results |= {name: lax.psum(results[name], self._lacking(name)) for name in summed}
        return {name: results[name].astype(call.form(name).dtype) for name in wanted}

    def _lacking(self, name: str) -> Names:
        """The mesh axes that cut x, but not this array."""
        axes = self._call.axes(name)
        return tuple(n for axis, names in enumerate(self._spec) if axis not in axes for n in names)


def with_rows(call: Call, arrays: Named) -> Named:
    """For dropout, a shard has to know which rows it has."""
    rows = {"rows": formulas.numbered(call, columns=False)} if call.options.dropout else {}
    return arrays | rows


def _pieces(call: Call) -> list[int]:
    """Into how many parts each axis of `call.sizes` can be cut, or into a divisor of that.

    Only batch norm and moments combine a statistic's parts.
    """
    options, sizes, start = call.plan.options, list(call.sizes), len(call.loops)
    if options.norm.normalizes and not options.norm.over_batch:
        for axis in call.plan.roles.reduced:
            sizes[start + axis] = 1
    if options.norm.grouped:
        sizes[start + options.axis] = options.groups
    return sizes
