"""The elementary formulas give the forward-mode and higher derivatives, which have no kernels."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp

from normkit._core.operands import Inputs
from normkit._jax.call import Call
from normkit._math import dropout
from normkit._math.formulas import Formulas
from normkit._math.namespace import JaxNamespace

_SPACE = JaxNamespace()


def _formulas(call: Call, arrays: dict[str, Any], dtype: Any) -> Formulas:
    return Formulas(_SPACE, call.plan, Inputs(*map(arrays.get, Inputs._fields)), dtype)


def moments(call: Call, arrays: dict[str, Any]) -> dict[str, jax.Array]:
    found = _formulas(call, arrays, call.wide).moments(lambda part: part)
    return {"mean": found.mean, "var": found.var}


def norm(call: Call, arrays: dict[str, Any]) -> jax.Array:
    """y. After a fused add, `arrays["x"]` is the total."""
    formulas = _formulas(call, arrays, call.plan.problem.compute)
    h, _ = formulas.normalized(arrays["x"])
    return formulas.output(h).astype(call.plan.y.dtype)


def total(call: Call, arrays: dict[str, Any], kept: Any) -> jax.Array:
    """residual + dropout(x), where `kept` is true for the elements that dropout keeps."""
    problem = call.plan.problem
    scaled = arrays["x"].astype(problem.compute) * dropout.gain(problem.dropout)
    formulas = _formulas(call, arrays, problem.compute)
    return formulas.total(jnp.where(kept, scaled, 0)).astype(problem.dtype)
