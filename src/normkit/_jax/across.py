"""Batch norm and moments of a batch that is spread over devices, by kernels and collectives.

As in `SyncBatchNorm`, forward merges the devices' moments and normalizes by given statistics, and
backward adds up two sums for each channel. Both are exchanged as float64.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from normkit._core.backend import FLOAT64
from normkit._core.options import Options
from normkit._cpu.kernels.formulas import COUNT, SCALE
from normkit._jax import lowering
from normkit._jax.call import PARAMETERS, Call, Named, Names
from normkit._math.across import means_and_weight, rescaling
from normkit._math.moments import FIELDS, Moments, merge_all


def run(call: Call, arrays: Named, wanted: Names) -> Named:
    if not call.across:
        return lowering.run(call, arrays, wanted)
    with jax.enable_x64():
        return (_backward if "dy" in arrays else _forward)(call, arrays, wanted)


def _forward(call: Call, arrays: Named, wanted: Names) -> Named:
    whole = _measured(call, arrays)
    results = lowering.narrowed(call, vars(whole))
    if not call.options.norm.normalizes:
        return {name: results[name] for name in wanted}
    eps, scale = call.options.eps, jnp.ones_like(whole.var)
    if call.forms.x.dtype == FLOAT64:
        scale = rescaling(whole, eps)
        arrays = arrays | {"x": arrays["x"] * _ranked(call, scale)}
        whole = _measured(call, arrays)
    var = whole.var + eps * scale * scale
    arrays = arrays | {"mean": whole.mean, "var": var, "mean_rest": whole.mean_rest}
    given = Call.of(call.options._replace(eps=0.0), arrays, call.wide)
    results |= lowering.run(given, arrays, tuple(name for name in wanted if name not in FIELDS))
    if "stats" in wanted:  # as one call on the whole batch would have left them
        stats = results["stats"]
        count, scale = (_ranked(call, each).astype(stats.dtype) for each in (whole.count, scale))
        results["stats"] = stats.at[..., COUNT].set(count).at[..., SCALE].multiply(scale)
    return {name: results[name] for name in wanted}


def _measured(call: Call, arrays: Named) -> Moments:
    """Every device merges the same table in the same order, so all get the same bits."""
    inputs: Named = {name: arrays[name] for name in ("x", "mask") if name in arrays}
    options = Options("moments", call.plan.statistic_axes)
    own = lowering.run(Call.of(options, inputs, FLOAT64), inputs, FIELDS)
    # Each device fills its own row of zeros, so the sum is exact.
    is_own = jnp.arange(lax.axis_size(call.across)) == lax.axis_index(call.across)
    fields = jnp.stack([own[name].astype(FLOAT64) for name in FIELDS])[:, None]
    is_own = jnp.expand_dims(is_own, (0, *range(2, fields.ndim)))
    table = lax.psum(jnp.where(is_own, fields, 0), call.across)
    return merge_all(Moments(**dict(zip(FIELDS, table, strict=True))))


def _backward(call: Call, arrays: Named, wanted: Names) -> Named:
    compute, stats = call.plan.problem.compute, arrays["stats"]
    channels = call.forms.x.shape[call.plan.options.axis]
    # The sums are these two's gradients, so both exist and are not halves.
    defaults = {"weight": jnp.ones(channels, compute), "bias": jnp.zeros(channels, compute)}
    if call.forms.bias:
        defaults["bias"] = jnp.zeros(call.forms.bias.shape, compute)
    arrays = arrays | {n: arrays.get(n, defaults[n]).astype(compute) for n in PARAMETERS}
    if any(arrays[name].size > channels for name in PARAMETERS):
        return _backward_by_example(call, arrays, wanted)

    given, skip = _given(call, arrays), ("skip",) * ("skip" in wanted)
    own = lowering.run(given, arrays, PARAMETERS + skip)
    if "x" in wanted:
        weight, count = arrays["weight"].ravel(), stats[..., COUNT].ravel().clip(min=1)
        means, weight = means_and_weight(
            jnp.stack([own["bias"].ravel(), own["weight"].ravel()]),
            weight,
            lax.pmax(abs(weight), call.across),
            lambda sums: lax.psum(sums, call.across) / count.astype(FLOAT64),
        )
        last = {"means": means, "weight": weight.reshape(arrays["weight"].shape)}
        own |= lowering.run(given, arrays | last, ("x",))
    return {name: own[name].astype(call.form(name).dtype) for name in wanted}


def _backward_by_example(call: Call, arrays: Named, wanted: Names) -> Named:
    """With parameters for each example, kernels take no means. So h's gradient is formed first."""
    skip = arrays.get("skip", jnp.zeros_like(arrays["x"])).astype(call.plan.problem.compute)
    arrays = arrays | {"skip": skip}
    own = lowering.run(_given(call, arrays), arrays, (*PARAMETERS, "skip"))
    if "x" in wanted:
        plain: Named = {name: arrays[name] for name in ("x", "mask", "stats") if name in arrays}
        plain["x"] = plain["x"].astype(skip.dtype)
        plain["dy"] = own["skip"] * _ranked(call, arrays["weight"])
        options = call.options._replace(activation=None)
        own |= _backward(Call.of(options, plain, call.wide, call.across), plain, ("x",))
    return {name: own[name].astype(call.form(name).dtype) for name in wanted}


def _given(call: Call, arrays: Named) -> Call:
    """The call as forward ran it, with these arrays' parameters and skip."""
    whole = call.plan.forms.mean
    named = Call.of(call.options, arrays, call.wide).forms._asdict().items()
    forms = call.forms._replace(mean=whole, var=whole, **{n: form for n, form in named if form})
    return replace(call, forms=forms, across=())


def _ranked(call: Call, array: Any) -> Any:
    return array.reshape(call.plan.ranked(array.shape))
