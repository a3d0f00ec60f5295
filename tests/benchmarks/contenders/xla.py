"""JAX under jit: the formula, and calling normkit."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from ..worker import Way
from ..workloads import NEGATIVE_SLOPE, differentiable
from .formula import written_out

_ACTIVATIONS = {
    None: lambda z: z,
    "leaky_relu": partial(jax.nn.leaky_relu, negative_slope=NEGATIVE_SLOPE),
    "gelu": partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": partial(jax.nn.gelu, approximate=True),
    "hardswish": jax.nn.hard_swish,
    **{name: getattr(jax.nn, name) for name in ("relu", "relu6", "silu")},
}


def jitted(workload, inputs, dy, backward):
    has_variance = workload.norm != "rms" and not workload.given
    for one_pass in (True, False) if has_variance else (True,):
        function = partial(_formula, workload, one_pass)
        key = {"key": jax.random.key(0)} if workload.dropout else {}
        yield _way(workload, function, inputs | key, dy, backward)


def through_normkit(workload, inputs, dy, backward):
    from .ours import function_of

    yield _way(workload, function_of(workload), inputs, dy, backward)


def _formula(workload, one_pass, x, residual=None, key=None, skip=None, **others):
    if workload.dropout:
        keep = 1 - workload.dropout
        x = jnp.where(jax.random.bernoulli(key, np.float32(keep), x.shape), x / keep, 0)
    total = x if residual is None else residual + x
    wide = total.astype(jnp.promote_types(x.dtype, jnp.float32))
    z = written_out(workload, jax.lax.rsqrt, one_pass, wide, **others)
    y = _ACTIVATIONS[workload.activation](z if skip is None else z + skip).astype(x.dtype)
    return y if residual is None else (y, total)


def _way(workload, function, inputs, dy, backward):
    jax.config.update("jax_enable_x64", workload.dtype == "float64")
    names = ["y", "total"] if workload.add else ["y"]
    leaves = differentiable(inputs)

    def forward(*arrays):
        results = function(**dict(zip(inputs, arrays, strict=True)))
        return results if workload.add else (results,)

    def both(dy, *arrays):
        given = dict(zip(inputs, arrays, strict=True))

        def y_and_total(*varied):
            y, *total = forward(*(given | dict(zip(leaves, varied, strict=True))).values())
            return y, total

        y, pull_back, total = jax.vjp(y_and_total, *map(given.get, leaves), has_aux=True)
        return y, *total, *pull_back(dy)

    arrays = [jnp.array(array) for array in inputs.values()]
    if backward:
        names += [f"d{name}" for name in leaves]
        call = partial(jax.jit(both), jnp.array(dy), *arrays)
    else:
        call = partial(jax.jit(forward), *arrays)

    def run():
        results = call()
        results[0].block_until_ready()  # the results of one program are ready together
        return results

    return Way(run, lambda results: dict(zip(names, map(np.asarray, results), strict=True)))
