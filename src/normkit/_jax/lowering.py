"""Runs an `Operation` on traced values, so that its kernel calls become XLA custom calls."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from normkit._calls.operation import Operation
from normkit._core.arrays import Arrays, Form
from normkit._core.backend import STATS_FIELDS, Array, Kernels, Problem
from normkit._core.layout import dense, memory_order
from normkit._core.operands import FOR_ACTIVATION, Inputs, SavedArrays
from normkit._cpu.runtime.threads import THREADS
from normkit._jax import handler
from normkit._jax.call import Call, Named, Names
from normkit._math.moments import FIELDS


@dataclass(eq=False)
class _Slot:
    """A traced value that can be assigned, and the memory layout that XLA is to give it."""

    form: Form
    value: Any = None  # until a kernel or a copy writes it

    @classmethod
    def of(cls, value: Any) -> Any:
        return None if value is None else cls(dense(value.shape, value.dtype), value)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.form.shape

    def read(self) -> jax.Array:
        return jnp.zeros(self.shape, self.form.dtype) if self.value is None else self.value


class _Slots(Arrays):
    needs_marks = False

    def __init__(self, seed: Any) -> None:
        super().__init__()
        self._seed = _Slot.of(seed)

    def kernels(self, problem: Problem) -> Kernels:
        return _CustomCalls(problem, self._seed)

    def accept(self, name: str, value: Any) -> Array:
        return value

    def fingerprint(self, values: tuple[Any, ...]) -> Hashable | None:
        return None

    def form(self, array: Array) -> Form:
        return array.form

    def empty(self, form: Form) -> Array:
        return _Slot(form)

    def zeros(self, form: Form) -> Array:
        return _Slot(form, jnp.zeros(form.shape, form.dtype))

    def copy(self, target: Array, source: Array) -> None:
        target.value = jnp.broadcast_to(source.read(), target.shape).astype(target.form.dtype)

    def reshape(self, array: Array, shape: tuple[int, ...]) -> Array:
        return _Slot.of(array.read().reshape(shape))

    def field(self, array: Array, index: int) -> Array:
        return _Slot.of(array.read()[index])

    def valid(self, mask: Array) -> Array:
        return _Slot.of(mask.read() == 1)

    def addresses(self, buffers: tuple[Array, ...]) -> tuple[Any, ...]:
        raise TypeError("a traced array has no address")


class _CustomCalls:
    def __init__(self, problem: Problem, seed: _Slot | None) -> None:
        self._problem, self._seed = problem, seed

    def forward(self, arrays: Arrays, buffers: tuple[Array, ...], seed: int) -> None:
        self._call(True, buffers)

    def backward(self, arrays: Arrays, buffers: tuple[Array, ...], seed: int) -> None:
        self._call(False, buffers)

    def _call(self, forward: bool, buffers: Any) -> None:
        named = zip((*buffers._fields, "seed"), (*buffers, self._seed), strict=True)
        slots = {name: slot for name, slot in named if slot is not None}
        operands = {name: slot for name, slot in slots.items() if slot.value is not None}
        results = {name: slot for name, slot in slots.items() if slot.value is None}
        sizes = {
            name: math.prod(slot.shape) * slot.form.dtype.itemsize
            for name, slot in (operands | results).items()
        }
        key, scratch = handler.register(self._problem, forward, THREADS.cap, sizes)
        forms = [*(slot.form for slot in results.values()), dense((scratch,), np.dtype(np.uint8))]
        *values, _ = jax.ffi.ffi_call(
            handler.TARGET,
            [jax.ShapeDtypeStruct(form.shape, form.dtype) for form in forms],
            input_layouts=[memory_order(slot.form) for slot in operands.values()],
            output_layouts=list(map(memory_order, forms)),
        )(*(slot.value for slot in operands.values()), key=np.int64(key))
        for slot, value in zip(results.values(), values, strict=True):
            slot.value = value


def _slots(kind: Any, arrays: dict[str, Any]) -> Any:
    return kind(*(_Slot.of(arrays.get(name)) for name in kind._fields))


def run(call: Call, arrays: Named, wanted: Names) -> Named:
    """One call of the kernels, which has neither loops nor named axes."""
    operation = Operation(_Slots(arrays.get("seed")), call.plan)
    with jax.enable_x64():  # the kernels' moments are float64, whatever the program allows
        results = (_backward if "dy" in arrays else _forward)(call, operation, arrays, wanted)
    return {name: results[name] for name in wanted}


def narrowed(call: Call, moments: Named) -> Named:
    """The FIELDS in the call's dtypes. The rest takes what rounding leaves of the mean."""
    mean = moments["mean"]
    rest = moments["mean_rest"] + (mean - mean.astype(call.wide).astype(mean.dtype))
    return {n: (moments | {"mean_rest": rest})[n].astype(call.form(n).dtype) for n in FIELDS}


def _forward(call: Call, operation: Operation, arrays: Named, wanted: Names) -> Named:
    inputs = _slots(Inputs, arrays)
    results: Named = {}
    saved: Any = None
    if "y" in wanted:
        result = operation.forward(inputs, None, 0, "stats" in wanted)
        result, saved = result if "stats" in wanted else (result, None)
        slots = zip(("y", "total"), result if call.plan.problem.add else (result,), strict=False)
        results = {name: slot.read() for name, slot in slots}
    if "stats" in wanted:
        results["stats"] = _ranked_stats(call, saved.arrays.stats.read())
    if "count" in wanted:
        moments = saved.moments if "y" in wanted else operation.forward(inputs)
        results |= narrowed(call, {name: getattr(moments, name).read() for name in FIELDS})
    return results


def _backward(call: Call, operation: Operation, arrays: Named, wanted: Names) -> Named:
    """Only with given statistics can kernels leave out x's gradient."""
    unread = () if call.options.activation else FOR_ACTIVATION
    read = {name: array for name, array in arrays.items() if name not in unread}
    saved = _slots(SavedArrays, read | {"stats": _kernel_stats(call, arrays["stats"])})
    dy, dtotal, means = (_Slot.of(arrays.get(name)) for name in ("dy", "dtotal", "means"))
    made = wanted if call.given else ("x", *wanted)
    gradients = operation.backward(saved, dy, dtotal, means=means, wanted=made)
    return {name: getattr(gradients, name).read() for name in wanted}


def _ranked_stats(call: Call, stats: jax.Array) -> jax.Array:
    """Kernels store them by set, then by field, then in the order of x's axes."""
    order, shape = (*call.plan.order, -1), call.form("stats").shape
    by_set = stats.reshape(_sets(call), STATS_FIELDS, -1)
    if call.options.norm.over_batch:  # all sets have the same
        by_set = by_set[:1]
    ordered = by_set.swapaxes(1, 2).reshape([shape[axis] for axis in order])
    return jnp.moveaxis(ordered, range(len(order)), order)


def _kernel_stats(call: Call, stats: jax.Array) -> jax.Array:
    sets, form = _sets(call), call.plan.stats
    distinct = 1 if call.options.norm.over_batch else sets
    by_set = stats.transpose(*call.plan.order, -1).reshape(distinct, -1, STATS_FIELDS)
    return jnp.broadcast_to(by_set, (sets, *by_set.shape[1:])).swapaxes(1, 2).reshape(form.shape)


def _sets(call: Call) -> int:
    shared = call.options.norm.over_batch and not call.given
    return 1 if shared else call.plan.problem.sets
