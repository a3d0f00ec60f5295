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
from normkit._core.backend import Array, Kernels, Problem
from normkit._core.layout import dense, memory_order
from normkit._core.operands import Inputs, SavedArrays
from normkit._core.plan import Plan
from normkit._cpu.runtime.threads import THREADS
from normkit._jax import handler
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


def forward(plan: Plan, arrays: dict[str, Any], wanted: dict[str, Any]) -> dict[str, jax.Array]:
    """The results that `wanted` describes: of y, total, stats, and the fields of `Moments`."""
    operation = Operation(_Slots(arrays.get("seed")), plan)
    inputs = _slots(Inputs, arrays)
    results: dict[str, Any] = {}
    saved: Any = None
    with jax.enable_x64():  # the kernels' moments are float64, whatever the program allows
        if "y" in wanted:
            result = operation.forward(inputs, None, 0, "stats" in wanted)
            result, saved = result if "stats" in wanted else (result, None)
            results["y"], results["total"] = result if plan.problem.add else (result, None)
            results["stats"] = saved and saved.arrays.stats
            results = {name: slot.read() for name, slot in results.items() if slot}
        if "count" in wanted:
            moments = saved.moments if "y" in wanted else operation.forward(inputs)
            results |= {name: getattr(moments, name).read() for name in FIELDS}
            mean = results["mean"]
            results["mean_rest"] += mean - mean.astype(wanted["mean"].dtype).astype(mean.dtype)
        return {name: results[name].astype(like.dtype) for name, like in wanted.items()}


def backward(plan: Plan, arrays: dict[str, Any], wanted: dict[str, Any]) -> dict[str, jax.Array]:
    """The gradients of the inputs that `wanted` names."""
    operation = Operation(_Slots(arrays.get("seed")), plan)
    dy, dtotal = _Slot.of(arrays["dy"]), _Slot.of(arrays.get("dtotal"))
    gradients = operation.backward(_slots(SavedArrays, arrays), dy, dtotal, wanted=("x", *wanted))
    return {name: getattr(gradients, name).read() for name in wanted}
