"""The norms on Dask arrays: checks the arguments, and leaves the work to tasks on chunks."""

from __future__ import annotations

from typing import Any

import dask.array as da

from normkit._arrays.host import HOST
from normkit._core import checks
from normkit._core.operands import INPUTS, Inputs, Role, names
from normkit._core.options import Options
from normkit._core.plan import make_plan
from normkit._dask.operands import accept, form_of
from normkit._dask.passes import Saved

_LARGE = names(INPUTS, Role.DATA, Role.MASK)


def route(
    options: tuple[Any, ...], out: Any, backend: Any, keep: bool, inputs: tuple[Any, ...], seed: Any
) -> Any:
    if out is not None:
        raise TypeError(
            "got out, but the result for a Dask array is lazy: leave it out, and write the result "
            "with y.store(out)"
        )
    if backend == "cuda":
        raise ValueError("backend='cuda', but normkit takes Dask arrays on the CPU only")
    checks.backend(backend, "cpu")
    if da.array_expr_enabled():
        raise NotImplementedError(
            "Dask's experimental array.query-planning is on: expected it off, as it is by default"
        )
    named = Inputs(*inputs)._asdict().items()
    given = {name: accept(name, a, name in _LARGE) for name, a in named if a is not None}
    plan = make_plan(Options(*options), Inputs(**{n: form_of(a) for n, a in given.items()}))
    saved = Saved(plan, given, HOST.draw_seed() if seed is None else checks.seed(seed))
    if not plan.options.norm.normalizes:
        return saved.moments
    return (saved.result(), saved) if keep else saved.result()
