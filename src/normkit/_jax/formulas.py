"""The norms in plain JAX. They give forward-mode and higher derivatives, which have no kernels."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from normkit._jax.call import Call
from normkit._math import dropout


class _Statistics:
    """x's valid elements, and averages over those of each statistic."""

    def __init__(self, call: Call, arrays: dict[str, Any], dtype: Any) -> None:
        x = arrays["x"]
        self.axes = call.axes
        self.valid = call.split(jnp.broadcast_to(arrays.get("mask", True), x.shape))
        self.count = jnp.maximum(self.valid.sum(self.axes, dtype, keepdims=True), 1)
        self.x = self.masked(call.split(x).astype(dtype))

    def masked(self, array: jax.Array) -> jax.Array:
        return jnp.where(self.valid, array, 0)

    def mean(self, array: jax.Array) -> jax.Array:
        return (array / self.count).sum(self.axes, keepdims=True)

    def deviation(self) -> jax.Array:
        """The first mean is only a pivot: its rounding can exceed a small spread."""
        near = self.masked(self.x - lax.stop_gradient(self.mean(self.x)))
        return self.masked(near - self.mean(near))


def moments(call: Call, arrays: dict[str, Any], dtype: Any) -> dict[str, jax.Array]:
    s = _Statistics(call, arrays, dtype)
    both = {"mean": s.mean(s.x), "var": s.mean(s.deviation() ** 2)}
    return {name: array.squeeze(s.axes) for name, array in both.items()}


def norm(call: Call, arrays: dict[str, Any]) -> jax.Array:
    """y. After a fused add, `arrays["x"]` is the total."""
    plan, problem = call.plan, call.plan.problem
    others = [axis for axis in range(len(plan.y.shape)) if axis not in plan.roles.features]
    spread = {
        name: jnp.expand_dims(arrays[name].astype(problem.compute), others)
        for name in arrays.keys() & {"weight", "bias", "mean", "var"}
    }
    s = _Statistics(call, arrays, problem.compute)
    if "mean" in spread:
        h = (s.x - spread["mean"]) * _reciprocal_root(spread["var"] + problem.eps)
    else:
        deviation, root_eps = s.deviation() if problem.center else s.x, problem.eps**0.5
        # h is the same at any scale, and at this one no square overflows.
        peak = lax.stop_gradient(abs(deviation)).max(s.axes, keepdims=True, initial=root_eps)
        peak = jnp.where(peak == 0, 1, peak)
        scaled = deviation / peak
        h = scaled * _reciprocal_root(s.mean(scaled**2) + (root_eps / peak) ** 2)
    y = s.masked(h).reshape(plan.y.shape) * spread.get("weight", 1) + spread.get("bias", 0)
    return jnp.where(arrays.get("mask", True), y, 0).astype(plan.y.dtype)


def _reciprocal_root(spread: jax.Array) -> jax.Array:
    """0 at 0, as in the kernels."""
    return jnp.where(spread == 0, 0, lax.rsqrt(jnp.where(spread == 0, 1, spread)))


def total(call: Call, x: jax.Array, residual: jax.Array, mask: Any, kept: Any) -> jax.Array:
    """residual + dropout(x), where `kept` is true for the elements that dropout keeps."""
    problem = call.plan.problem
    dropped = jnp.where(kept, x.astype(problem.compute) * dropout.gain(problem.dropout), 0)
    return jnp.where(mask, residual.astype(problem.compute) + dropped, 0).astype(problem.dtype)
