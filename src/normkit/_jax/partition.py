"""Along automatic mesh axes XLA finds the shardings, and then asks how to run on the shards."""

from __future__ import annotations

import math
import secrets
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.custom_partitioning import custom_partitioning
from jax.interpreters import mlir
from jax.sharding import Mesh, NamedSharding

from normkit._jax.call import Call, Named, Names, Rule, is_data
from normkit._jax.shards import Cut, with_rows


def devices_of(context: mlir.LoweringRuleContext) -> tuple[Any, ...]:
    """As many as the program has, or none if XLA does not partition it here.

    Any devices will do, as shardings name them by number.
    """
    axes = context.module_context.axis_context
    if not isinstance(axes, mlir.ShardingContext) or axes.num_devices == 1:
        return ()
    devices = tuple(jax.devices("cpu")[: axes.num_devices])
    return devices if len(devices) == axes.num_devices else ()


def with_devices(context: Any, devices: tuple[Any, ...]) -> mlir.LoweringRuleContext:
    """`run` needs them in its context, where JAX puts them only for its own primitives."""
    axes = replace(context.module_context.axis_context, device_assignment=devices)
    return context.replace(module_context=context.module_context.replace(axis_context=axes))


def run(devices: tuple[Any, ...], rule: Rule, call: Call, arrays: Named, wanted: Names) -> Named:
    """`rule` runs on the shards."""
    arrays = with_rows(call, arrays)
    names = tuple(arrays)

    def partition(_: Any, operands: Any, results: Any = ()) -> tuple[Any, ...]:
        """The mesh, the function on shards, and the shardings of its results and its operands.

        XLA aborts the process if this raises.
        """
        proposed = zip(names + wanted, (*operands[1:], *results), strict=False)
        shardings = [each.sharding for name, each in proposed if is_data(name) and each.sharding]
        shardings.append(NamedSharding(Mesh(devices, "all"), jax.P()))
        cuts = (Cut(call, *_mesh_of(sharding, len(call.sizes))) for sharding in shardings)
        cut = max(cuts, key=lambda cut: math.prod(cut.parts))

        def on_shard(_: Any, *values: Any) -> list[Any]:
            return [*cut.on_shard(rule, dict(zip(names, values, strict=True)), wanted).values()]

        given = NamedSharding(cut.mesh, jax.P()), *map(cut.sharding, names)
        return cut.mesh, on_shard, list(map(cut.sharding, wanted)), given

    # JAX reads only the types of this function's results.
    whole = custom_partitioning(
        lambda *_: [jnp.zeros(call.shape(name), call.form(name).dtype) for name in wanted]
    )
    whole.def_partition(
        partition,
        infer_sharding_from_operands=lambda mesh, operands, _: partition(mesh, operands)[2],
        decode_shardings=False,
        **_sharding_rule(call, names, wanted),
    )
    # The program does not show what `partition` will do, so JAX's disk cache must never serve it.
    unique = np.frombuffer(secrets.token_bytes(8), np.uint32)
    return dict(zip(wanted, whole(unique, *arrays.values()), strict=True))


def _sharding_rule(call: Call, names: Names, wanted: Names) -> dict[str, Any]:
    """Which axes of the arrays are to be sharded alike, in the notation of einsum."""
    options = call.plan.options
    channel = len(call.loops) + options.axis if options.norm.grouped else None
    depth = 1 if channel is None else call.sizes[channel] // options.groups
    grouped = depth > 1 and options.groups > 1

    def factors(side: str, name: str) -> str:
        found = []
        for place, axis in enumerate(call.axes(name)):
            in_groups = grouped and axis == channel and name != "stats"
            own = f"{side}_{name}{place}" if axis is None else f"axis{axis}"
            found.append(f"({own} depth)" if in_groups else own)
        return " ".join(found)

    operands = ", ".join(factors("operand", name) for name in names)
    results = ", ".join(factors("result", name) for name in wanted)
    sizes = {"depth": depth} if grouped else {}
    if grouped and "stats" not in names + wanted:
        sizes[f"axis{channel}"] = options.groups
    return {"sharding_rule": f"unique, {operands} -> {results}", **sizes}


def _mesh_of(sharding: jax.sharding.Sharding, rank: int) -> tuple[Mesh, list[list[str]]]:
    """A mesh that can express a sharding, and its axes for each of the array's.

    The program's own mesh cannot after a reshape that splits one of its axes.
    """
    slices = sharding.devices_indices_map((sharding.num_devices,) * rank)
    starts = np.array([[part.start or 0 for part in each] for each in slices.values()])
    sizes: dict[str, int] = {}
    steps: dict[str, np.ndarray] = {}
    while len(starts) > 1:  # from the innermost mesh axis, along which shards advance evenly
        even = (starts - starts[0] == np.outer(range(len(starts)), starts[1] - starts[0])).all(1)
        size = math.gcd(len(starts), int(np.append(even, False).argmin()))
        size, name = size if size > 1 else len(starts), f"part{len(sizes)}"
        sizes[name], steps[name], starts = size, starts[1] - starts[0], starts[::size]
    spec: list[list[str]] = [[] for _ in range(rank)]
    for name in sorted(steps, key=lambda name: -steps[name].max()):
        if steps[name].any():
            spec[abs(steps[name]).argmax()].append(name)
    devices = np.array(list(slices)).reshape([*sizes.values()][::-1])
    return Mesh(devices, [*sizes][::-1]), spec
