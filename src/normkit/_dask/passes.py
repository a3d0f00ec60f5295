"""Puts a call on Dask arrays together from passes over their chunks.

Where each chunk holds whole statistics, a task is an ordinary call. Otherwise one pass merges the
chunks' moments and another normalizes. Backward likewise merges sums in one pass and uses them in
the next.
"""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from typing import Any

import dask.array as da
import numpy as np

from normkit._calls.saved import Gradients
from normkit._core import checks
from normkit._core.backend import FLOAT64
from normkit._core.operands import DIFFERENTIABLE, INPUTS, Role, names
from normkit._core.plan import Plan
from normkit._dask import cut, ranges, whole
from normkit._dask.graphs import each_chunk, merged, picked
from normkit._dask.operands import accept, chunks_for, form_of, placed, rechunked, working_chunks
from normkit._dask.rereading import checked, marks_of, reread
from normkit._dask.residual import Add
from normkit._dask.whole import PARAMETERS, Call
from normkit._math.moments import Moments

_GIVEN = names(INPUTS, Role.STATISTIC)
_HELD = 4  # so many chunks may wait in memory for a later pass; more are read again


@dataclass(init=False, repr=False, eq=False, match_args=False)
class _Gradients(Gradients):  # type: ignore[misc]
    """`dask.compute` would take them for a mere named tuple, and drop the skip."""

    x: Any
    weight: Any
    bias: Any
    residual: Any
    skip: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Gradients, (*self, self.skip)


class Saved:
    """One call on Dask arrays. It holds graphs, and reads no chunk."""

    def __init__(self, plan: Plan, given: dict[str, Any], seed: int) -> None:
        self._plan, self._given_chunks = plan, given["x"].chunks
        self._chunks = working_chunks(plan, self._given_chunks)
        self._arrays = {name: self._placed(name, array) for name, array in given.items()}
        options, problem = plan.options, plan.problem
        depth = plan.y.shape[options.axis] // options.groups if options.norm.grouped else 1
        options = options._replace(name=options.name.removeprefix("add_"), dropout=0.0)
        self._call = Call(options, plan.statistic_axes, depth, problem.compute, plan.y.dtype)
        if problem.add:
            self._add_residual(seed if problem.dropout else 0)

        self._owners, self._statistic_chunks = self._ownership()
        self._span = math.prod(max(Counter(each).values()) for each in self._owners)
        # Lazy statistics may take a pass over x. These are the arguments that they come from.
        lazy = {name: array for name, array in given.items() if isinstance(array, da.Array)}
        behind = {layer for name in _GIVEN if name in lazy for layer in lazy[name].dask.layers}
        self._awaits_statistics = bool(behind) and self._span > _HELD
        self._measured_from = {name for name, array in lazy.items() if array.name in behind}
        self._is_cut = self._span > 1 and problem.given is None and options.norm.normalizes
        if self._is_cut:
            first = self._again(self._marked(self._arrays))
            self._statistics = self._measured(self._call, options.eps, first)

    def result(self) -> Any:
        call, tasks = self._call, cut if self._is_cut else whole
        y = each_chunk(call.options.name, partial(tasks.forward, call), call.y, **self._later())
        results = (y, self._total) if self._plan.problem.add else (y,)
        y, *total = (rechunked(each, self._given_chunks) for each in results)
        return (y, *total) if total else y

    def backward(self, dy: Any, dtotal: Any) -> Gradients:
        plan, call, upstream = self._plan, self._call, {}
        for name, value in plan.upstream(dy, dtotal).items():
            form = form_of(array := accept(name, value))
            checks.shape(name, form, plan.y.shape, "the shape of y")
            checks.floating(name, form.dtype)
            upstream[name] = self._placed(name, array)
        dy, task = upstream["dy"], partial(cut.sums if self._is_cut else whole.backward, call)
        shares = last = each_chunk("sums", task, object, **self._later(dy=dy))
        if self._is_cut:
            rule, owned = ranges.slopes(call.compute), (self._owners, self._statistic_chunks)
            slopes = self._spread_out(merged(shares, itemgetter("x"), rule, *owned))
            statistics = self._spread_out(self._statistics)
            arrays = self._again(self._arrays | {"dy": dy}, statistics=statistics, slopes=slopes)
            last = each_chunk("backward", partial(cut.backward, call), object, **arrays)

        dtypes = {name: form.dtype for name, form in plan.gradients._asdict().items() if form}
        dx = picked(last, itemgetter("x"), call.compute if plan.problem.add else dtypes["x"])
        found = self._through_add(dx, upstream.get("dtotal")) if plan.problem.add else {"x": dx}
        if plan.problem.skip:
            found["skip"] = picked(last, itemgetter("skip"), dtypes["skip"])
        found = {name: rechunked(array, self._given_chunks) for name, array in found.items()}
        found |= {name: self._summed(name, shares) for name in PARAMETERS if name in dtypes}
        return _Gradients(*map(found.get, names(DIFFERENTIABLE)))

    @property
    def moments(self) -> Moments:
        if self._is_cut and self._plan.options.norm.centers:
            statistics = self._statistics
        else:
            options = self._call.options
            options = options if options.norm.centers else options._replace(name="moments")
            # A variance may underflow here, as no root is taken.
            statistics = self._measured(self._call._replace(options=options), 1.0, self._measures)
        reduced = self._plan.roles.reduced
        chunks = tuple(c for axis, c in enumerate(self._statistic_chunks) if axis not in reduced)
        rule, dtypes = ranges.spread(True, 1.0), (np.int64, *[FLOAT64] * 4)
        fields = (
            picked(statistics, partial(rule.unscaled, n), d, chunks) for n, d in enumerate(dtypes)
        )
        return Moments(*fields)

    @property
    def _measures(self) -> dict[str, Any]:
        return {name: self._arrays[name] for name in ("x", "mask") if name in self._arrays}

    def _placed(self, name: str, array: Any) -> Any:
        plan = self._plan
        shape: Any = plan.mask_shape if name == "mask" else plan.ranked(tuple(array.shape))
        return placed(name, array, shape, self._chunks)

    def _ownership(self) -> tuple[list[list[int]], tuple[tuple[int, ...], ...]]:
        """Along each axis: the chunk of statistics that each chunk belongs to, and those chunks."""
        call, owners, chunks = self._call, [], []
        for axis, sizes in enumerate(self._chunks):
            if axis in self._plan.roles.reduced:
                opens, counts = [n == 0 for n in range(len(sizes))], [1] * len(sizes)
            elif call.options.norm.grouped and axis == call.options.axis:
                starts = np.cumsum([0, *sizes[:-1]])
                opens = list(starts % max(call.depth, 1) == 0)
                counts = list(map(call.groups_in, sizes))
            else:
                opens, counts = [True] * len(sizes), list(sizes)
            owners.append((np.cumsum(opens) - 1).tolist())
            chunks.append(tuple(count for count, new in zip(counts, opens, strict=True) if new))
        return owners, tuple(chunks)

    def _measured(self, call: Call, eps: float, arrays: dict[str, Any]) -> Any:
        rule = ranges.spread(self._plan.problem.dtype == FLOAT64, eps)
        parts = each_chunk("moments", partial(cut.measure, call, rule), object, **arrays)
        return merged(parts, None, rule, self._owners, self._statistic_chunks)

    def _spread_out(self, statistics: Any) -> Any:
        """Repeated for each chunk of a group, as broadcasting does along the reduced axes."""
        if not self._plan.options.norm.grouped:
            return statistics
        axis = self._plan.options.axis
        return statistics.blocks[(slice(None),) * axis + (self._owners[axis],)]

    def _again(self, arrays: dict[str, Any], **settled: Any) -> dict[str, Any]:
        """The arguments of a pass that reads for itself, once its small ones are there."""
        arguments = arrays | settled
        large = {n: a for n, a in arrays.items() if a.npartitions > _HELD and n not in _GIVEN}
        if self._span <= _HELD or not large:
            return arguments
        return arguments | reread(large, [a for n, a in arguments.items() if n not in large])

    def _later(self, **more: Any) -> dict[str, Any]:
        """The arguments of a pass that normalizes."""
        if self._is_cut:
            return self._again(self._arrays | more, statistics=self._spread_out(self._statistics))
        arrays = self._arrays | more
        if not self._awaits_statistics:
            return arrays
        # The marks share the statistics' pass if they can. Otherwise they take one of their own.
        marked = self._marked(arrays)
        marks = marks_of(marked if marked.keys() <= self._measured_from else self._again(marked))
        arrays = self._again(arrays, marks=marks)
        del arrays["marks"]
        return arrays | {"x": checked(self._marked(arrays), marks)}

    @staticmethod
    def _marked(arrays: dict[str, Any]) -> dict[str, Any]:
        """Those that must be the same in each pass."""
        return {name: arrays[name] for name in ("x", "mask", "skip", "dy") if name in arrays}

    def _summed(self, name: str, shares: Any) -> Any:
        """A parameter's gradient."""
        form, chunks = getattr(self._plan.gradients, name), self._arrays[name].chunks
        counts = zip(shares.numblocks, map(len, chunks), strict=True)
        owners = [[n % own for n in range(count)] for count, own in counts]
        total = merged(shares, itemgetter(name), ranges.SUM, owners, chunks)
        axes = range(len(chunks)) if len(form.shape) == len(chunks) else self._plan.roles.features
        own, given = (tuple(each[axis] for axis in axes) for each in (chunks, self._given_chunks))
        gradient = picked(total, partial(ranges.SUM.unscaled, 0), form.dtype, own)
        return rechunked(gradient, chunks_for(form.shape, given))

    def _add_residual(self, seed: int) -> None:
        """From here on x is the total, in the compute dtype, so that gradients are rounded once."""
        plan, arrays, shape = self._plan, self._arrays, self._plan.y.shape
        problem, self._indices = plan.problem, {}
        self._add = Add(problem.dropout, seed, shape, plan.roles.reduced, problem.compute)
        for axis, size in enumerate(shape if problem.dropout else ()):
            ranked = tuple(size if other == axis else 1 for other in range(len(shape)))
            indices = da.arange(size, chunks=(self._chunks[axis],))
            self._indices[f"axis{axis}"] = placed("indices", indices, ranked, self._chunks)
        added = self._measures | {"residual": arrays.pop("residual")} | self._indices
        self._total = each_chunk(
            "add", partial(self._add.total, problem.dtype), problem.dtype, **added
        )
        arrays["x"] = self._total.astype(problem.compute)

    def _through_add(self, g: Any, dtotal: Any) -> dict[str, Any]:
        arrays, found = {"g": g, "dtotal": dtotal, "mask": self._arrays.get("mask")}, {}
        for name, indices in (("x", self._indices), ("residual", {})):
            dtype = getattr(self._plan.gradients, name).dtype
            task = partial(self._add.gradient, dtype)
            found[name] = each_chunk(f"d{name}", task, dtype, **arrays, **indices)
        return found
