"""The norms on JAX arrays: checks and converts the arguments, then binds the primitives."""

from __future__ import annotations

import math
import secrets
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from normkit._arrays.host import HOST
from normkit._calls.saved import Gradients, differentiable_of
from normkit._core import checks
from normkit._core.backend import FLOAT_NAMES
from normkit._core.libraries import library_of
from normkit._core.operands import DIFFERENTIABLE, Inputs, names
from normkit._core.options import Options
from normkit._jax import explicit
from normkit._jax.call import Call, Named, is_data
from normkit._jax.primitives import BACKWARD, FORWARD, saved_arrays
from normkit._math.masks import exposed
from normkit._math.moments import FIELDS, Moments

jax.tree_util.register_dataclass(Moments)
# As a named tuple it would lose the skip.
_KEYS = tuple(map(jax.tree_util.GetAttrKey, names(DIFFERENTIABLE)))
jax.tree_util.register_pytree_with_keys(
    Gradients,
    lambda gradients: (list(zip(_KEYS, differentiable_of(gradients), strict=True)), None),
    lambda _, leaves: Gradients(*leaves),
)


def route(
    options: tuple[Any, ...],
    out: Any,
    backend: Any,
    keep: bool,
    inputs: tuple[Any, ...],
    seed: Any,
    axis_name: Any = None,
) -> Any:
    if out is not None:
        raise TypeError("got out, but JAX arrays cannot be written to: leave it out")
    if backend == "cuda":
        raise ValueError("backend='cuda', but a JAX array's own device decides: leave it out")
    checks.backend(backend, "cpu")
    named = Inputs(*inputs)._asdict().items()
    arrays = {name: _accept(name, value) for name, value in named if value is not None}
    options, fresh = _static(Options(*options)), seed is None
    if not fresh or options.dropout:
        arrays["seed"] = _seed(seed)
    results = _forward(options, keep, () if axis_name is None else _names(axis_name), arrays)
    # Even constant inputs give traced results inside jit, so the results show whether it is one.
    if fresh and options.dropout and isinstance(jax.tree.leaves(results)[0], jax.core.Tracer):
        raise ValueError(
            "seed=None inside a JAX transformation, where a compiled program would drop the same "
            "elements on every call: pass a jax.random key or a traced integer as seed"
        )
    return results


def _accept(name: str, value: Any) -> Any:
    library = library_of(type(value))
    if library not in (None, "JAX"):
        raise TypeError(
            f"{name} is a {library} array, but x is a JAX array: expected JAX or NumPy arrays"
        )
    if library is None and any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value)):
        value = jnp.asarray(value)
    elif library is None:
        value = HOST.accept(name, value)
        value = value.astype(HOST.form(value).dtype, copy=False)
    checks.floating(name, value.dtype)
    if any(map(jax.export.is_symbolic_dim, value.shape)):
        raise TypeError(f"{name} has the symbolic shape {value.shape}: expected fixed sizes")
    if name == "mask" and value.dtype != bool and not isinstance(value, jax.core.Tracer):
        return HOST.valid(np.asarray(value))
    return value


def _static(options: Options) -> Options:
    """The options as plain, hashable numbers."""
    if any(isinstance(option, jax.core.Tracer) for option in jax.tree.leaves(options)):
        raise TypeError(
            f"an axis, groups, eps, dropout or negative_slope of {options.name} is traced: "
            "expected Python numbers. Name the argument in jax.jit's static_argnames."
        )
    return options.plain()


def _names(axis_name: Any) -> tuple[Hashable, ...]:
    names = tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)
    if not all(isinstance(name, Hashable) for name in names) or len(set(names)) < len(names):
        raise TypeError(
            f"axis_name is {axis_name!r}: expected a name, or a tuple of different ones"
        )
    return names


def _seed(seed: Any) -> Any:
    """A key, a traced integer, or the two words of a number."""
    if isinstance(seed, jax.Array):
        if seed.shape == (2,) and seed.dtype == np.uint32:
            seed = jax.random.wrap_key_data(seed)
        is_key = jnp.issubdtype(seed.dtype, jax.dtypes.prng_key)
        if seed.shape or not (is_key or jnp.issubdtype(seed.dtype, np.integer)):
            raise TypeError(
                f"seed must be an integer or one jax.random key, got {jax.typeof(seed)}"
            )
        if is_key or isinstance(seed, jax.core.Tracer):
            return seed
    number = secrets.randbits(64) if seed is None else checks.seed(seed)
    return np.array([number], np.uint64).view(np.uint32)


def _words(seed: jax.Array) -> jax.Array:
    if jnp.issubdtype(seed.dtype, jax.dtypes.prng_key):
        return jax.random.bits(seed, (2,), np.uint32)
    if seed.shape:
        return seed
    high = seed >> 32 if seed.dtype.itemsize == 8 else jnp.zeros_like(seed)
    return jnp.stack([seed, high]).astype(np.uint32)


def _floating(array: jax.Array) -> jax.Array:
    return array if array.dtype.name in FLOAT_NAMES else array.astype(float)


def _size(name: Hashable) -> int:
    try:
        return jax.lax.axis_size(name)
    except NameError:
        raise NameError(
            f"axis_name has {name!r}, but no vmap, pmap or shard_map around this call has that "
            "axis. A batch that is sharded under jit needs no axis_name."
        ) from None


@partial(jax.jit, static_argnums=(0, 1, 2), inline=True)
def _forward(options: Options, keep: bool, across: tuple[Hashable, ...], given: Named) -> Any:
    wide = jnp.result_type(float)
    arrays = {name: _floating(a) for name, a in given.items() if name not in ("mask", "seed")}
    if "mask" in given:
        arrays["mask"] = given["mask"].astype(bool)
        if given["mask"].dtype != bool:
            added = "residual" if "residual" in arrays else "x"  # dropout may drop all of x
            arrays[added] = exposed(jnp, arrays[added], given["mask"])
    # One example's channels get a batch axis of their own.
    lifted = bool(across) and options.norm.over_batch and given["x"].ndim == 1
    if lifted:
        checks.axes("channel_axis", options.axis, given["x"].shape)
        options, arrays = options._replace(axis=1), _lifted(arrays)
    across = () if "mean" in given else across
    parts = math.prod(map(_size, across))
    plan = Call.of(options, arrays, wide, across if parts != 1 else ()).plan
    if "mask" in given:
        arrays["mask"] = arrays["mask"].reshape(plan.mask_shape)
    if plan.problem.dropout:
        arrays["seed"] = _words(given["seed"])
    call = Call.of(plan.options, arrays, wide, across)

    if not options.norm.normalizes:
        return _moments(FORWARD(call, arrays, FIELDS))
    outputs = ("y", "total") if plan.problem.add else ("y",)
    kept = ("stats", *(FIELDS if call.has_moments else ())) if keep else ()
    results = FORWARD(call, arrays, outputs + kept)
    result = (results["y"], results["total"]) if plan.problem.add else results["y"]
    result = results["y"][0] if lifted else result
    if not keep:
        return result
    saved = saved_arrays(call, arrays, results)
    return result, Saved(call, saved, _moments(results) if call.has_moments else None, lifted)


def _lifted(arrays: Named) -> Named:
    return {n: a[None] if is_data(n) or n == "mask" else a for n, a in arrays.items()}


def _moments(results: Named) -> Moments:
    return Moments(
        **{name: results[name] for name in FIELDS}, var_rest=jnp.zeros_like(results["var"])
    )


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Saved:
    """What a `_forward` function keeps. It is a pytree, so it can enter and leave `jit`."""

    call: Call = field(metadata={"static": True})
    arrays: Named = field(repr=False)
    measured: Moments | None = field(repr=False)
    lifted: bool = field(default=False, repr=False, metadata={"static": True})

    def backward(self, dy: Any, dtotal: Any) -> Gradients:
        plan = self.call.plan
        given = {name: _accept(name, value) for name, value in plan.upstream(dy, dtotal).items()}
        for name, array in given.items():
            checks.shape(name, array, plan.y.shape[self.lifted :], "the shape of y")
        return _backward(self, given)

    @property
    def moments(self) -> Moments:
        if self.measured is not None:
            return self.measured
        plan = self.call.plan
        found = {name: self.arrays[name] for name in ("x", "mask") if name in self.arrays}
        if plan.options.norm.grouped:
            found = {name: explicit.whole_along(a, plan.options.axis) for name, a in found.items()}
        split = {name: array.reshape(plan.split(array.shape)) for name, array in found.items()}
        return _forward(Options("moments", plan.statistic_axes), False, (), split)


@partial(jax.jit, inline=True)
def _backward(saved: Saved, given: Named) -> Gradients:
    wanted = tuple(name for name in names(DIFFERENTIABLE) if getattr(saved.call.forms, name))
    given = {name: _floating(array) for name, array in given.items()}
    given = _lifted(given) if saved.lifted else given
    gradients = BACKWARD(saved.call, saved.arrays | given, wanted)
    if saved.lifted:
        gradients = {name: g[0] if is_data(name) else g for name, g in gradients.items()}
    return Gradients(*map(gradients.get, names(DIFFERENTIABLE)))
