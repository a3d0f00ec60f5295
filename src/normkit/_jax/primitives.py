"""JAX primitives: the forward kernel, its tangent, and the tangent's transpose.

That transpose is the backward kernel, so on the CPU `grad` runs kernels alone. Every other
derivative, and every other platform, gets `formulas`. `vmap` only adds a `Loop` to the call: what
becomes of it is decided once each device's shard is known.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from normkit._core import operands
from normkit._jax import cpu, explicit, formulas, partition
from normkit._jax.call import PARAMETERS, Call, Loop, Named, Names, Rule, primal
from normkit._jax.loops import over_loops
from normkit._math.moments import FIELDS

_DIFFERENTIABLE = operands.names(operands.DIFFERENTIABLE)
_SAVED = (*operands.names(operands.TAPED), "seed", "stats")


class _Primitive(ABC):
    """A primitive from named arrays to the results that its caller names."""

    def __init__(self, name: str, has_kernel: bool = True) -> None:
        self._primitive = primitive = Primitive(f"normkit_{name}")
        primitive.multiple_results = True
        self._compiled = jax.jit(primitive.bind, static_argnames=("call", "names", "wanted"))
        primitive.def_impl(self._run)
        primitive.def_abstract_eval(partial(_flat, _types))
        ad.primitive_jvps[primitive] = self._jvp_rule
        ad.primitive_transposes[primitive] = self._transpose_rule
        batching.fancy_primitive_batchers[primitive] = self._batch_rule
        mlir.register_lowering(
            primitive, partial(_lower, partial(explicit.automatic, self.formula))
        )
        if has_kernel:
            mlir.register_lowering(primitive, self._lower_for_cpu, platform="cpu")

    def __call__(self, call: Call, arrays: Named, wanted: Names) -> Named:
        arrays = _varying_alike(call, explicit.aligned(call, arrays))
        values = self._primitive.bind(
            *arrays.values(), call=call, names=tuple(arrays), wanted=wanted
        )
        return dict(zip(wanted, values, strict=True))

    @abstractmethod
    def formula(self, call: Call, arrays: Named, wanted: Names) -> Named: ...

    def jvp(self, call: Call, arrays: Named, tangents: Named, wanted: Names) -> tuple[Named, Named]:
        """The results, and those of their tangents that are not 0."""
        formula = partial(explicit.automatic, self.formula, call, wanted=wanted)
        return self(call, arrays, wanted), _tangents(formula, arrays, tangents)

    def transpose(self, call: Call, known: Named, linear: Named, cotangents: Named) -> Named:
        """The cotangents of the inputs in `linear`, which holds zeros."""
        formula = partial(explicit.automatic, self.formula, call, wanted=tuple(cotangents))
        return jax.vjp(lambda linear: formula(known | linear), linear)[1](cotangents)[0]

    def _run(self, *values: Any, **parameters: Any) -> Any:
        # Under these settings jit would bind the primitive again, for ever.
        with jax.disable_jit(False), jax.debug_nans(False), jax.debug_infs(False):
            return self._compiled(*values, **parameters)

    def _lower_for_cpu(self, context: Any, *values: Any, call: Call, **parameters: Any) -> Any:
        meshes = [each.sharding.mesh for each in context.avals_in]
        is_explicit = any(mesh.explicit_axes and not mesh.auto_axes for mesh in meshes)
        # An exported program must run where normkit is not loaded.
        if context.module_context.lowering_parameters.for_export or 0 in call.sizes:
            rule = partial(explicit.automatic, self.formula)
        elif not is_explicit and (devices := partition.devices_of(context)):
            context = partition.with_devices(context, devices)
            rule = partial(explicit.automatic, partial(partition.run, devices, cpu.run))
        else:
            rule = partial(explicit.by_shard, cpu.run)
        return _lower(rule, context, *values, call=call, **parameters)

    def _jvp_rule(self, values: Any, tangents: Any, call: Call, names: Names, wanted: Names) -> Any:
        moving = {n: t for n, t in zip(names, tangents, strict=True) if type(t) is not ad.Zero}
        results, moved = self.jvp(call, dict(zip(names, values, strict=True)), moving, wanted)
        still = {name: ad.Zero(jax.typeof(results[name]).to_tangent_aval()) for name in wanted}
        return [results[name] for name in wanted], [(still | moved)[name] for name in wanted]

    def _transpose_rule(
        self, cotangents: Any, *values: Any, call: Call, names: Names, wanted: Names
    ) -> list[Any]:
        named = dict(zip(names, values, strict=True))
        known = {name: a for name, a in named.items() if not ad.is_undefined_primal(a)}
        linear = {
            name: ad.zeros_like_aval(a.aval) for name, a in named.items() if name not in known
        }
        given = {n: c for n, c in zip(wanted, cotangents, strict=True) if type(c) is not ad.Zero}
        results = self.transpose(call, known, linear, given) if given else {}
        results = {n: explicit.sharded(c, named[n].aval.sharding) for n, c in results.items()}
        return [results.get(name) for name in names]

    def _batch_rule(
        self, mapping: Any, values: Any, axes: Any, call: Call, names: Names, wanted: Names
    ) -> Any:
        arrays = dict(zip(names, values, strict=True))
        mapped = {name: axis for name, axis in zip(names, axes, strict=True) if axis is not None}
        joint = mapping.name in call.across
        if not (mapped or joint):
            return list(self(call, arrays, wanted).values()), [None] * len(wanted)
        shareable = {*PARAMETERS, "seed", *(("mean", "var") if call.given else ())}
        shared = shareable - {*map(primal, mapped), *wanted}
        if call.given and {"mean", "var"} - shared:
            shared -= {"mean", "var"}
        loop = Loop(
            mapping.size, frozenset(shared | {"stats", *FIELDS} if joint else shared), joint
        )
        across = tuple(name for name in call.across if name != mapping.name)
        call = replace(call, across=across, loops=(loop, *call.loops))
        for name, array in arrays.items():
            if name not in mapped:
                arrays[name] = lax.broadcast(array, (loop.size,)) if call.has(name, loop) else array
            elif call.has(name, loop):
                arrays[name] = jnp.moveaxis(array, mapped[name], 0)
            else:  # joint stats that left one `vmap` and entered another are all the same
                arrays[name] = array.max(mapped[name])
        results = self(call, arrays, wanted)
        return list(results.values()), [0 if call.has(name, loop) else None for name in wanted]


class _Forward(_Primitive):
    """From a call's inputs and seed to y, total, stats and the FIELDS of the moments."""

    def formula(self, call: Call, arrays: Named, wanted: Names) -> Named:
        return formulas.forward(call, arrays, wanted)

    def jvp(self, call: Call, arrays: Named, tangents: Named, wanted: Names) -> tuple[Named, Named]:
        linear = {f"d{name}": tangents[name] for name in _DIFFERENTIABLE if name in tangents}
        outputs = tuple(name for name in wanted if name in ("y", "total"))
        more = ("stats",) if outputs and "stats" not in wanted else ()
        results, moved = self(call, arrays, wanted + more), {}
        if outputs and linear:
            moved = TANGENT(call, saved_arrays(call, arrays, results) | linear, outputs)

        # `TANGENT` leaves out the derivatives of the moments, and those by given ones.
        if "mean" in wanted and "x" in tangents:
            moved |= MOMENTS_TANGENT(call, arrays | {"dx": tangents["x"]}, ("mean", "var"))
        if moving := {name: t for name, t in tangents.items() if name in ("mean", "var")}:
            formula = partial(explicit.automatic, self.formula, call, wanted=("y",))
            dy = _tangents(formula, arrays, moving)["y"]
            moved["y"] = moved["y"] + dy if "y" in moved else dy
        return results, moved

    def transpose(self, call: Call, known: Named, linear: Named, cotangents: Named) -> Named:
        raise TypeError(f"{call.options.name} is not linear, so it has no transpose: use jax.vjp")


class _Tangent(_Primitive):
    """From `saved_arrays` and the inputs' tangents to those of y and the total."""

    def formula(self, call: Call, arrays: Named, wanted: Names) -> Named:
        return _tangent_formula(call, arrays, wanted)

    def transpose(self, call: Call, known: Named, linear: Named, cotangents: Named) -> Named:
        arrays = {name: a for name, a in known.items() if name in _SAVED}
        arrays["dy"] = cotangents["y"] if "y" in cotangents else _zeros(call, known["x"], "y")
        if "total" in cotangents:
            arrays["dtotal"] = cotangents["total"]
        gradients = BACKWARD(call, arrays, tuple(map(primal, linear)))
        return {f"d{name}": gradient for name, gradient in gradients.items()}


class _MomentsTangent(_Primitive):
    """From a call's inputs and x's tangent. Most programs never use it, and so trace no formula."""

    def formula(self, call: Call, arrays: Named, wanted: Names) -> Named:
        measure = partial(FORWARD.formula, call, wanted=wanted)
        return _tangents(measure, arrays, {"x": arrays["dx"]})


class _Backward(_Primitive):
    """From `saved_arrays`, dy and dtotal to gradients, which have their inputs' names."""

    def formula(self, call: Call, arrays: Named, wanted: Names) -> Named:
        known = {name: a for name, a in arrays.items() if name in _SAVED}
        linear = {f"d{name}": _zeros(call, arrays["x"], name) for name in wanted}
        cotangents = {
            name: arrays[f"d{name}"].astype(call.form(name).dtype)
            for name in ("y", "total")
            if f"d{name}" in arrays
        }
        gradients = _Primitive.transpose(TANGENT, call, known, linear, cotangents)
        return {name: gradients[f"d{name}"] for name in wanted}


def _lower(rule: Rule, context: Any, *values: Any, **parameters: Any) -> Any:
    with jax.numpy_dtype_promotion("standard"):
        return mlir.lower_fun(partial(_flat, rule))(context, *values, **parameters)


def _flat(rule: Rule, *values: Any, call: Call, names: Names, wanted: Names) -> list[Any]:
    results = rule(call, dict(zip(names, values, strict=True)), wanted)
    return [results[name] for name in wanted]


def _types(call: Call, types: Named, wanted: Names) -> Named:
    x, results = types["x"], {}
    for name in wanted:
        manual = x.manual_axis_type
        if name in FIELDS:  # every device has the same
            manual = manual.update(varying=manual.varying - set(call.across))
        results[name] = x.update(
            shape=call.shape(name),
            dtype=call.form(name).dtype,
            weak_type=False,
            sharding=explicit.sharding_of(call, name, x.sharding),
            manual_axis_type=manual,
        )
    return results


FORWARD, TANGENT, BACKWARD = _Forward("forward"), _Tangent("tangent", False), _Backward("backward")
MOMENTS_TANGENT = _MomentsTangent("moments_tangent", False)


def saved_arrays(call: Call, inputs: Named, results: Named) -> Named:
    """What the derivatives depend on. After a fused add, x is the total."""
    own = {"x": results.get("total", inputs["x"]), "stats": results["stats"]}
    unread = () if call.options.activation else operands.FOR_ACTIVATION
    return {name: a for name, a in inputs.items() if name in _SAVED and name not in unread} | own


@over_loops
def _tangent_formula(call: Call, arrays: Named, wanted: Names) -> Named:
    tangents = {name: arrays[f"d{name}"] for name in _DIFFERENTIABLE if f"d{name}" in arrays}
    if call.plan.problem.add:
        zeros = jnp.zeros_like(arrays["x"])
        branches = {name: tangents.pop(name, zeros) for name in ("x", "residual")}
        tangents["x"] = formulas.total(call, arrays | branches, _kept(call, arrays))
    # Some inputs are not saved, as no derivative depends on their values.
    unsaved = {name: _zeros(call, arrays["x"], name) for name in tangents if name not in arrays}
    y = _tangents(partial(formulas.norm, call), arrays | unsaved, tangents)
    return {name: y if name == "y" else tangents["x"] for name in wanted}


def _tangents(function: Any, arrays: Named, tangents: Named) -> Any:
    moving = {name: arrays[name] for name in tangents}
    return jax.jvp(lambda moving: function(arrays | moving), (moving,), (tangents,))[1]


def _zeros(call: Call, like: jax.Array, name: str) -> jax.Array:
    """Zeros that vary over the same mesh axes as `like`."""
    zeros = jnp.zeros(call.shape(name), call.form(name).dtype)
    return _varying_alike(call, {"like": like, "zeros": zeros})["zeros"]


def _kept(call: Call, arrays: Named) -> Any:
    """Where dropout keeps an element: the kernel's own answer for an x of ones."""
    if not call.plan.problem.dropout:
        return True
    ones = jnp.ones(call.plan.y.shape, jnp.float32)
    probe = {"x": ones, "residual": 0 * ones, "seed": arrays["seed"]}
    options = call.options._replace(activation=None)
    return FORWARD(Call.of(options, probe, call.wide), probe, ("y", "total"))["total"] != 0


def _varying_alike(call: Call, arrays: Named) -> Named:
    """Inside `shard_map`, a shared input's gradient is then summed over the devices."""
    axes = {name: jax.typeof(array).manual_axis_type.varying for name, array in arrays.items()}
    spanned = frozenset(jax.sharding.get_abstract_mesh().manual_axes).intersection(call.across)
    every = spanned.union(*axes.values())
    return {
        name: array
        if axes[name] == every
        else lax.pcast(array, (*every - axes[name],), to="varying")
        for name, array in arrays.items()
    }
