"""Along the explicit axes of a mesh, an array's sharding is part of its type."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import jax
from jax.sharding import NamedSharding

from normkit._jax.call import Call, Named, Names, Rule, is_data
from normkit._jax.shards import Cut, with_rows


def aligned(call: Call, arrays: Named) -> Named:
    """With all arrays of x's shape sharded wherever one of them, or a loop, is."""
    spec: list[Any] = [None] * len(call.sizes)
    mesh, taken = None, set[str]()
    for name, array in arrays.items():
        own = jax.typeof(array).sharding
        for axis, entry in zip(call.axes(name), own.spec, strict=True) if any(own.spec) else ():
            mesh = own.mesh
            if axis is None or not (is_data(name) or axis < len(call.loops)):
                continue
            if entry and not spec[axis] and taken.isdisjoint(_names(entry)):
                spec[axis] = entry
                taken.update(_names(entry))
    if mesh is None:
        return arrays
    common = NamedSharding(mesh, jax.P(*spec))
    return {name: sharded(a, common) if is_data(name) else a for name, a in arrays.items()}


def sharded(array: Any, sharding: NamedSharding) -> Any:
    own = jax.typeof(array).sharding.spec
    differs = (any(own) or any(sharding.spec)) and own != sharding.spec
    return jax.sharding.reshard(array, sharding) if differs else array


def whole_along(array: Any, axis: int) -> Any:
    own = jax.typeof(array).sharding
    spec = (None if index == axis else entry for index, entry in enumerate(own.spec))
    return sharded(array, own.update(spec=jax.P(*spec)))


def sharding_of(call: Call, name: str, x: NamedSharding) -> NamedSharding:
    """A result is sharded as x is, along the axes that it has."""
    spec = []
    for size, axis in zip(call.shape(name), call.axes(name), strict=True):
        entry = None if axis is None else x.spec[axis]
        divides = size % math.prod(x.mesh.shape[each] for each in _names(entry)) == 0
        spec.append(entry if divides else None)
    return x.update(spec=jax.P(*spec))


def automatic(rule: Rule, call: Call, arrays: Named, wanted: Names) -> Named:
    """Runs a rule that knows nothing of shardings. XLA chooses those between its operations."""
    if (x := _sharding_of_x(arrays)) is None:
        return rule(call, arrays, wanted)
    shardings = {name: sharding_of(call, name, x) for name in wanted}
    return jax.sharding.auto_axes(
        lambda arrays: rule(call, arrays, wanted), axes=x.mesh.explicit_axes, out_sharding=shardings
    )(arrays)


def by_shard(rule: Rule, call: Call, arrays: Named, wanted: Names) -> Named:
    """Runs a rule on each device's shard."""
    if (x := _sharding_of_x(arrays)) is None:
        return rule(call, arrays, wanted)
    cut = Cut(call, x.mesh, list(map(_names, x.spec)))
    with jax.sharding.use_abstract_mesh(x.mesh.abstract_mesh):
        arrays = {n: sharded(a, cut.sharding(n)) for n, a in with_rows(call, arrays).items()}
        results = jax.shard_map(
            partial(cut.on_shard, rule, wanted=wanted),
            in_specs=({name: cut.sharding(name).spec for name in arrays},),
            out_specs={name: cut.sharding(name).spec for name in wanted},
            axis_names=set(x.mesh.explicit_axes),
            check_vma=False,
        )(arrays)
        return {name: sharded(a, sharding_of(call, name, x)) for name, a in results.items()}


def _sharding_of_x(arrays: Named) -> NamedSharding | None:
    """None if no array is on a mesh with explicit axes."""
    meshes = (jax.typeof(array).sharding.mesh for array in arrays.values())
    mesh = next((each for each in meshes if each.explicit_axes), None)
    return None if mesh is None else jax.typeof(arrays["x"]).sharding.update(mesh=mesh)


def _names(entry: Any) -> tuple[str, ...]:
    return entry if isinstance(entry, tuple) else () if entry is None else (entry,)
