"""Three JAX primitives: the forward kernel, its tangent, and the tangent's transpose.

That transpose is the backward kernel, so `grad` runs kernels alone. Every other derivative comes
from `formulas`. Arrays travel in dicts; a tangent or gradient has its input's name after a "d".
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from functools import partial
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from normkit._core import operands
from normkit._core.arrays import Form
from normkit._core.backend import FLOAT64
from normkit._core.layout import dense
from normkit._jax import formulas, lowering
from normkit._jax.call import Call
from normkit._math.moments import FIELDS

Named: TypeAlias = dict[str, Any]
Names: TypeAlias = tuple[str, ...]
_DIFFERENTIABLE = operands.names(operands.DIFFERENTIABLE)
_SAVED = (*operands.names(operands.TAPED), "seed", "stats")
_LIKE_X = operands.names(operands.INPUTS, operands.Role.DATA, operands.Role.MASK)
_PARAMETERS = operands.names(operands.INPUTS, operands.Role.PARAMETER)


class _Primitive(ABC):
    """A primitive from named arrays to the results that its caller names."""

    def __init__(self, name: str) -> None:
        self._primitive = primitive = Primitive(f"normkit_{name}")
        primitive.multiple_results = True
        self._compiled = jax.jit(primitive.bind, static_argnames=("call", "names", "wanted"))
        primitive.def_impl(self._run)
        primitive.def_abstract_eval(partial(self._flat, self._types))
        ad.primitive_jvps[primitive] = self._jvp_rule
        ad.primitive_transposes[primitive] = self._transpose_rule
        batching.primitive_batchers[primitive] = self._batch_rule
        mlir.register_lowering(primitive, self._refuse)
        rule = mlir.lower_fun(partial(self._flat, self.compute), multiple_results=True)
        mlir.register_lowering(primitive, rule, platform="cpu")

    def __call__(self, call: Call, arrays: Named, wanted: Names) -> Named:
        values = self._primitive.bind(
            *_varying_alike(arrays).values(), call=call, names=tuple(arrays), wanted=wanted
        )
        return dict(zip(wanted, values, strict=True))

    @abstractmethod
    def form(self, call: Call, result: str) -> Form: ...

    @abstractmethod
    def compute(self, call: Call, arrays: Named, wanted: Names) -> Named: ...

    @abstractmethod
    def formula(self, call: Call, arrays: Named, wanted: Names) -> Named: ...

    def jvp(self, call: Call, arrays: Named, tangents: Named, wanted: Names) -> tuple[Named, Named]:
        """The results, and those of their tangents that are not 0."""
        formula = partial(self.formula, call, wanted=wanted)
        return self(call, arrays, wanted), _tangents(formula, arrays, tangents)

    def transpose(self, call: Call, known: Named, linear: Named, cotangents: Named) -> Named:
        """The cotangents of the inputs in `linear`, which holds zeros."""
        _, pull = jax.vjp(lambda a: self.formula(call, known | a, tuple(cotangents)), linear)
        return pull(cotangents)[0]

    def batch(self, call: Call, shared: Named, mapped: Named, wanted: Names) -> Named:
        """The results for each index of the first axis of the `mapped` arrays."""
        return lax.map(lambda each: self(call, shared | each, wanted), mapped)

    def _run(self, *values: Any, **parameters: Any) -> Any:
        # Under these settings jit would bind the primitive again, for ever.
        with jax.disable_jit(False), jax.debug_nans(False), jax.debug_infs(False):
            return self._compiled(*values, **parameters)

    def _types(self, call: Call, types: Named, wanted: Names) -> Named:
        like = types["x"]
        whole = like.sharding.update(spec=jax.P())
        return {
            name: like.update(shape=form.shape, dtype=form.dtype, weak_type=False, sharding=whole)
            for name in wanted
            for form in [self.form(call, name)]
        }

    def _flat(self, rule: Any, *values: Any, call: Call, names: Names, wanted: Names) -> list[Any]:
        results = rule(call, dict(zip(names, values, strict=True)), wanted)
        return [results[name] for name in wanted]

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
        return [results.get(name) for name in names]

    def _batch_rule(self, values: Any, axes: Any, call: Call, names: Names, wanted: Names) -> Any:
        named = list(zip(names, values, axes, strict=True))
        shared = {name: array for name, array, axis in named if axis is None}
        mapped = {name: jnp.moveaxis(a, axis, 0) for name, a, axis in named if axis is not None}
        results = self.batch(call, shared, mapped, wanted)
        return [results[name] for name in wanted], [0] * len(wanted)

    @staticmethod
    def _refuse(context: Any, *values: Any, call: Call, **_: Any) -> Any:
        platforms = ", ".join(context.module_context.platforms)
        raise NotImplementedError(
            f"normkit's {call.options.name} takes JAX arrays on the CPU only, but this program is "
            f"for {platforms}. Use jax.device_put(x, jax.devices('cpu')[0]), or CuPy or PyTorch "
            "arrays."
        )

    def _like(self, call: Call, wanted: Names) -> dict[str, Form]:
        return {name: self.form(call, name) for name in wanted}


class _Forward(_Primitive):
    """From a call's inputs and seed to y, total, stats and the FIELDS of the moments."""

    def form(self, call: Call, result: str) -> Form:
        plan = call.plan
        if result not in FIELDS:
            return getattr(plan, result)
        assert plan.moments is not None
        # Without int64 the count is a float, since an int32 would wrap as merges add up.
        exact = result == "count" and call.wide == FLOAT64
        return dense(plan.moments.shape[1:], np.dtype(np.int64) if exact else call.wide)

    def compute(self, call: Call, arrays: Named, wanted: Names) -> Named:
        return lowering.forward(call.plan, arrays, self._like(call, wanted))

    def formula(self, call: Call, arrays: Named, wanted: Names) -> Named:
        """For the derivatives that `TANGENT` leaves out: of the moments, or by given ones."""
        if "mean" in arrays:
            return {"y": formulas.norm(call, arrays)}
        return formulas.moments(call, arrays)

    def jvp(self, call: Call, arrays: Named, tangents: Named, wanted: Names) -> tuple[Named, Named]:
        linear = {f"d{name}": tangents[name] for name in _DIFFERENTIABLE if name in tangents}
        outputs = tuple(name for name in wanted if name in ("y", "total"))
        more = ("stats",) if outputs and "stats" not in wanted else ()
        results, moved = self(call, arrays, wanted + more), {}
        if outputs and linear:
            moved = TANGENT(call, saved_arrays(call, arrays, results) | linear, outputs)

        others = ("x",) if "mean" in wanted else ("mean", "var")
        if moving := {name: tangents[name] for name in others if name in tangents}:
            formula = partial(self.formula, call, wanted=wanted)
            for name, tangent in _tangents(formula, arrays, moving).items():
                moved[name] = moved[name] + tangent if name in moved else tangent
        return results, moved

    def transpose(self, call: Call, known: Named, linear: Named, cotangents: Named) -> Named:
        raise TypeError(f"{call.options.name} is not linear, so it has no transpose: use jax.vjp")

    def batch(self, call: Call, shared: Named, mapped: Named, wanted: Names) -> Named:
        """Examples are one larger call, unless they differ in an array of a lower rank than x."""
        options = call.options
        apart = "stats" in wanted or options.dropout or options.norm.over_batch
        features = call.plan.roles.features
        ranked = {*_LIKE_X, *(n for n in _PARAMETERS if _rank(call, n) > len(features))}
        if apart or not mapped.keys() <= ranked:
            return super().batch(call, shared, mapped, wanted)
        size, shape = len(next(iter(mapped.values()))), call.plan.y.shape
        # Group and instance norm already have a batch axis, which the new one joins.
        joins = options.norm.per_example
        arrays = shared | mapped
        for key in arrays.keys() & ranked:
            own = getattr(call.forms, key).shape
            if joins:
                stacked = jnp.broadcast_to(arrays[key], (size, shape[0], *own[1:]))
                arrays[key] = stacked.reshape(size * shape[0], *own[1:])
            else:
                arrays[key] = jnp.broadcast_to(arrays[key], (size, *own))
        if not joins:
            options = options._replace(axis=tuple(axis + 1 for axis in options.axis))
        results = self(Call.of(options, arrays, call.wide), arrays, wanted)
        return {key: a.reshape(size, *self.form(call, key).shape) for key, a in results.items()}


class _Tangent(_Primitive):
    """From `saved_arrays` and the inputs' tangents to those of y and the total."""

    def form(self, call: Call, result: str) -> Form:
        return getattr(call.plan, result)

    def formula(self, call: Call, arrays: Named, wanted: Names) -> Named:
        tangents = {name: arrays[f"d{name}"] for name in _DIFFERENTIABLE if f"d{name}" in arrays}
        if call.plan.problem.add:
            zeros = jnp.zeros_like(arrays["x"])
            branches = {name: tangents.pop(name, zeros) for name in ("x", "residual")}
            tangents["x"] = formulas.total(call, arrays | branches, _kept(call, arrays))
        # Some inputs are not saved, as no derivative depends on their values.
        unsaved = [name for name in tangents if name not in arrays]
        arrays = arrays | {name: _zeros(arrays["x"], getattr(call.forms, name)) for name in unsaved}
        y = _tangents(partial(formulas.norm, call), arrays, tangents)
        return {name: y if name == "y" else tangents["x"] for name in wanted}

    def compute(self, call: Call, arrays: Named, wanted: Names) -> Named:
        return self.formula(call, arrays, wanted)

    def transpose(self, call: Call, known: Named, linear: Named, cotangents: Named) -> Named:
        arrays = {name: a for name, a in known.items() if name in _SAVED}
        arrays["dy"] = cotangents["y"] if "y" in cotangents else _zeros(known["x"], call.plan.y)
        if "total" in cotangents:
            arrays["dtotal"] = cotangents["total"]
        gradients = BACKWARD(call, arrays, tuple(name[1:] for name in linear))
        return {f"d{name}": gradient for name, gradient in gradients.items()}

    def batch(self, call: Call, shared: Named, mapped: Named, wanted: Names) -> Named:
        return jax.vmap(lambda each: self.formula(call, shared | each, wanted))(mapped)


class _Backward(_Primitive):
    """From `saved_arrays`, dy and dtotal to gradients, which have their inputs' names."""

    def form(self, call: Call, result: str) -> Form:
        return getattr(call.forms, result)

    def compute(self, call: Call, arrays: Named, wanted: Names) -> Named:
        return lowering.backward(call.plan, arrays, self._like(call, wanted))

    def formula(self, call: Call, arrays: Named, wanted: Names) -> Named:
        known = {name: a for name, a in arrays.items() if name in _SAVED}
        linear = {f"d{name}": _zeros(arrays["x"], getattr(call.forms, name)) for name in wanted}
        cotangents = {
            name: arrays[f"d{name}"].astype(TANGENT.form(call, name).dtype)
            for name in ("y", "total")
            if f"d{name}" in arrays
        }
        gradients = _Primitive.transpose(TANGENT, call, known, linear, cotangents)
        return {name: gradients[f"d{name}"] for name in wanted}


FORWARD, TANGENT, BACKWARD = _Forward("forward"), _Tangent("tangent"), _Backward("backward")


def saved_arrays(call: Call, inputs: Named, results: Named) -> Named:
    """What the derivatives depend on. After a fused add, x is the total."""
    own = {"x": results.get("total", inputs["x"]), "stats": results["stats"]}
    unread = () if call.options.activation else operands.FOR_ACTIVATION
    return {name: a for name, a in inputs.items() if name in _SAVED and name not in unread} | own


def _rank(call: Call, name: str) -> int:
    form = getattr(call.forms, name)
    return len(form.shape) if form else 0


def _tangents(function: Any, arrays: Named, tangents: Named) -> Any:
    moving = {name: arrays[name] for name in tangents}
    return jax.jvp(lambda moving: function(arrays | moving), (moving,), (tangents,))[1]


def _zeros(like: jax.Array, form: Form) -> jax.Array:
    """Zeros that vary over the same mesh axes as `like`."""
    return _varying_alike({"like": like, "zeros": jnp.zeros(form.shape, form.dtype)})["zeros"]


def _kept(call: Call, arrays: Named) -> Any:
    """Where dropout keeps an element: the kernel's own answer for an x of ones."""
    if not call.plan.problem.dropout:
        return True
    ones = jnp.ones(call.plan.y.shape, jnp.float32)
    probe = {"x": ones, "residual": 0 * ones, "seed": arrays["seed"]}
    options = call.options._replace(activation=None)
    return FORWARD(Call.of(options, probe, call.wide), probe, ("y", "total"))["total"] != 0


def _varying_alike(arrays: Named) -> Named:
    """Inside `shard_map`, a shared input's gradient is then summed over the devices."""
    axes = {name: jax.typeof(array).manual_axis_type.varying for name, array in arrays.items()}
    every = frozenset().union(*axes.values())
    return {
        name: array
        if axes[name] == every
        else lax.pcast(array, (*every - axes[name],), to="varying")
        for name, array in arrays.items()
    }
