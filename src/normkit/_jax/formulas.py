"""The norms in JAX's own operations: for forward-mode and higher derivatives, GPUs and TPUs."""

from __future__ import annotations

import math
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from normkit._core.operands import Inputs
from normkit._jax.call import Call, Named, Names
from normkit._jax.loops import over_loops
from normkit._math import dropout
from normkit._math.formulas import Formulas
from normkit._math.moments import FIELDS
from normkit._math.namespace import JaxNamespace

_LARGE = 2.0**60


class _Space(JaxNamespace):
    """Its reductions also cover some named axes, which may be none."""

    def __init__(self, across: tuple[Hashable, ...]) -> None:
        super().__init__()
        self._across = across

    def sum(self, array: Any, axes: tuple[int, ...]) -> Any:
        return lax.psum(super().sum(array, axes), self._across)

    def count(self, x: Any, valid: Any, axes: tuple[int, ...]) -> Any:
        own = super().count(x, valid, axes)
        return own * lax.axis_size(self._across) if valid is None else lax.psum(own, self._across)

    def extremes(self, low: Any, high: Any, axes: tuple[int, ...]) -> tuple[Any, Any]:
        low, high = super().extremes(low, high, axes)
        return lax.pmin(low, self._across), lax.pmax(high, self._across)


def _formulas(call: Call, arrays: Named, dtype: Any) -> Formulas:
    space = _Space(call.across) if call.across else JaxNamespace()
    return Formulas(space, call.plan, Inputs(*map(arrays.get, Inputs._fields)), dtype)


@over_loops
def forward(call: Call, arrays: Named, wanted: Names) -> Named:
    """Any of the forward kernel's results."""
    results = {}
    if set(FIELDS) & set(wanted):
        results = vars(_formulas(call, arrays, call.wide).moments(lambda part: part))
    if call.plan.problem.add:
        results["total"] = total(call, arrays, kept(call, arrays))
    normalized = arrays | {"x": results.get("total", arrays["x"])}
    if "y" in wanted:
        results["y"] = norm(call, normalized)
    if "stats" in wanted:
        results["stats"] = _stats(call, normalized)
    return {name: results[name].astype(call.form(name).dtype) for name in wanted}


def norm(call: Call, arrays: Named) -> jax.Array:
    """y. After a fused add, `arrays["x"]` is the total."""
    formulas = _formulas(call, arrays, call.plan.problem.compute)
    h, _ = formulas.normalized(arrays["x"])
    return formulas.output(h).astype(call.plan.y.dtype)


def _stats(call: Call, arrays: Named) -> jax.Array:
    """As a kernel leaves them. No formula reads them, but backward may run on the CPU."""
    form = call.form("stats")
    parts = _formulas(call, arrays, form.dtype).statistics(arrays["x"])
    pivot, unit, rest, rstd, count = (jnp.asarray(part, form.dtype) for part in parts)
    # A power of two that keeps x - pivot and the kernel's rstd in range.
    scale = jnp.select(
        [unit > _LARGE, abs(pivot) > _LARGE, unit < 1 / _LARGE], [1 / _LARGE, 0.5, _LARGE], 1
    )
    fields = scale, pivot * scale, rstd / (unit * scale), -rest * rstd, count
    return jnp.stack(jnp.broadcast_arrays(*fields), -1).reshape(form.shape)


def total(call: Call, arrays: Named, kept: Any) -> jax.Array:
    """residual + dropout(x), where `kept` is true for the elements that dropout keeps."""
    problem = call.plan.problem
    formulas = _formulas(call, arrays, problem.compute)
    return formulas.total(dropped(call, arrays["x"], kept)).astype(problem.dtype)


def dropped(call: Call, values: jax.Array, kept: Any) -> jax.Array:
    problem = call.plan.problem
    return jnp.where(kept, values.astype(problem.compute) * dropout.gain(problem.dropout), 0)


def kept(call: Call, arrays: Named) -> Any:
    """The very elements that the kernels keep. It needs uint64, so only a lowering may call it."""
    probability = call.plan.problem.dropout
    if probability in (0, 1):
        return probability == 0
    rows = arrays["rows"] if "rows" in arrays else numbered(call, columns=False)
    with jax.enable_x64():
        low, high = arrays["seed"].astype(np.uint64)
        key = dropout.row_key(low | high << np.uint64(32), rows.astype(np.uint64))
        halves = key.astype(np.uint32), (key >> np.uint64(32)).astype(np.uint32)
    bits = dropout.random_bits(numbered(call, columns=True), *halves)
    return bits >= np.uint32(dropout.threshold(probability))


def numbered(call: Call, columns: bool) -> jax.Array:
    """The rows or the columns, at x's rank."""
    reduced = call.plan.roles.reduced
    sizes = [n if (a in reduced) == columns else 1 for a, n in enumerate(call.plan.y.shape)]
    return jnp.arange(math.prod(sizes), dtype=np.uint32).reshape(sizes)
