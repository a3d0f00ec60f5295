"""What a primitive becomes in a program for the CPU."""

from __future__ import annotations

from dataclasses import replace

import jax

from normkit._jax import across, formulas, loops, lowering
from normkit._jax.call import PARAMETERS, Call, Named, Names


def run(call: Call, arrays: Named, wanted: Names) -> Named:
    """On one device's arrays. With "dy" among them the results are gradients."""
    # Gradients are rounded only once the loops have been summed.
    inner = call.widened(PARAMETERS) if call.loops and "dy" in arrays else call
    own = {n: arrays[n].astype(inner.form(n).dtype) for n in PARAMETERS if n in arrays}
    with jax.numpy_dtype_promotion("standard"):
        results = loops.run(_without_loops, inner, arrays | own, wanted)
    return {name: results[name].astype(call.form(name).dtype) for name in wanted}


def _without_loops(call: Call, arrays: Named, wanted: Names) -> Named:
    return (_dropping_rows if "rows" in arrays else across.run)(call, arrays, wanted)


def _dropping_rows(call: Call, arrays: Named, wanted: Names) -> Named:
    """Kernels number rows from 0. A shard has other "rows" of the whole, so XLA drops for it."""
    kept, options = formulas.kept(call, arrays), call.options._replace(dropout=0.0)
    arrays = {name: array for name, array in arrays.items() if name not in ("rows", "seed")}
    if "dy" in arrays:
        results = lowering.run(replace(call.widened(("x",)), options=options), arrays, wanted)
        return {n: formulas.dropped(call, g, kept) if n == "x" else g for n, g in results.items()}
    arrays["x"] = total = formulas.total(call, arrays, kept)
    del arrays["residual"]
    plain = Call.of(options._replace(name=options.name.removeprefix("add_")), arrays, call.wide)
    return lowering.run(plain, arrays, tuple(n for n in wanted if n != "total")) | {"total": total}
