"""Repeats a backward pass whose dy * weight came near the ends of the float range.

Gradients are linear in dy, so the pass is repeated with dy times a power of two. That is rare and
slow, and keeps the scaling out of the kernels' loops. It is compiled, as XLA's threads run it and
must never wait for Python. One function serves all problems, and reads their sizes from a plan.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from typing import Any

import numba
import numpy as np

from normkit._core.backend import FLOAT16, FLOAT32, FLOAT_NAMES, Problem
from normkit._core.operands import BACKWARD, GRADIENTS, UPSTREAM, Role
from normkit._cpu.kernels.job import MOST_BUFFERS
from normkit._cpu.kernels.passes import HUGE, TINY
from normkit._cpu.runtime.floats import standard_floats
from normkit._cpu.runtime.launch import launch
from normkit._cpu.simd.compile import OPTIONS, compiled
from normkit._cpu.simd.memory import Pointer, typed
from normkit._cpu.simd.vector import (
    F64,
    I64,
    VOID,
    Cell,
    Value,
    constant,
    loop,
    minimum,
    vector_function,
    when,
    where,
)
from normkit._cpu.simd.words import Record, c_call, copy, read, stack, structure, write
from normkit._native.objects import forever

NO_MEMORY = "no memory is left to repeat a backward pass on a scaled dy"
# An array's uses. The factors' product may overflow. A saved array is copied only to widen it.
_SCALED, _MENDED, _FACTOR, _COPIED = 1, 2, 4, 8
_REPLACED = _SCALED | _MENDED | _COPIED
_Array = structure(uses=int, length=int, itemsize=int, dtype=int)  # the item size is the repeat's
_ARRAY_BYTES = 8 * len(_Array._fields_)
# `top` is the exponent at which the compute dtype overflows, or 0 if nothing can be done.
_Plan = structure(top=int, arrays=_Array * len(BACKWARD))
_BIAS, _FRACTION_BITS = 1023, 52  # of float64


def _dtypes(problem: Problem) -> dict[str, np.dtype]:
    """Of the arrays of x's shape, by the names of `Problem.unlike`."""
    present = "x", "y", *["residual"] * problem.add, *["skip"] * problem.skip
    return dict.fromkeys(present, problem.dtype) | dict(problem.unlike)


def repeated(problem: Problem) -> Problem:
    """The problem that the repeat runs. Float16 has no room for scaling, so it is widened."""
    dtypes = _dtypes(problem)
    if FLOAT16 not in dtypes.values() or set(dtypes.values()) == {FLOAT16}:
        return problem
    dtype = FLOAT32 if problem.add and problem.dtype == FLOAT16 else problem.dtype
    wide = {name: FLOAT32 if own == FLOAT16 else own for name, own in dtypes.items()}
    return replace(problem, dtype=dtype, unlike=tuple(e for e in wide.items() if e[1] != dtype))


def plan(problem: Problem) -> Any:
    # The range of float16 alone is too narrow to be the cause.
    narrow, repeat = set(_dtypes(problem).values()) == {FLOAT16}, repeated(problem)
    made = _Plan(top=0 if narrow else np.finfo(problem.compute).maxexp)
    for each, array in zip(BACKWARD, made.arrays, strict=True):
        uses = _SCALED * (each in UPSTREAM) + _MENDED * (each in GRADIENTS)
        uses += _FACTOR * (each.name in ("dy", "weight"))
        if not uses and each.role is Role.DATA and each.dtype(problem) != each.dtype(repeat):
            uses = _COPIED
        if uses and (dtype := each.dtype(problem)) is not None:
            array.uses, array.length = uses, each.size(problem)
            array.itemsize = each.dtype(repeat).itemsize
            array.dtype = FLOAT_NAMES.index(dtype.name)
    return made


@cache
def function() -> Any:
    """A C function of a plan, an alarm, and `launch_function`'s up to the scratch. 0: NO_MEMORY."""
    return forever(compiled(numba.cfunc, _entry, numba.int64(*[numba.uint64] * 7), **OPTIONS))


def _entry(
    plan: int, alarm: int, kernel: int, head: int, buffers: int, seed: int, scratch: int
) -> int:
    return _rescue(plan, alarm, kernel, head, buffers, seed, scratch)


@vector_function
def _rescue(
    address: Value,
    first_alarm: Value,
    kernel: Value,
    head: Value,
    buffers: Value,
    seed: Value,
    scratch: Value,
) -> Value:
    plan, alarm, succeeded = Record(_Plan, address), Cell(first_alarm), Cell(1)
    with when(plan.top != 0), standard_floats():
        excess = Cell(0)
        with when(first_alarm & HUGE != 0):
            excess.value = _reach(plan, buffers) - plan.top // 2
        # Round 0 scales down, unless the cause is a NaN or inf in the input. The others scale up.
        for attempt in loop(0, 3):
            down = attempt == 0
            with when(where(down, excess.value > 0, alarm.value & TINY != 0)):
                exponent = where(down, -excess.value, plan.top * 5 * attempt // 8)
                others = stack(MOST_BUFFERS)
                succeeded.value &= _allocate(plan, buffers, others)
                with when(succeeded.value != 0):
                    _scale_upstream(plan, buffers, others, exponent)
                    again = launch(
                        kernel, head, others, seed=seed, scratch=scratch, threads=constant(1)
                    )
                    alarm.value = where(down, alarm.value, again)
                    _mend_gradients(plan, buffers, others, exponent)
                for number, _ in _arrays(plan, buffers, _REPLACED):
                    c_call("free", VOID, read(others, number))
    return succeeded.value


def _arrays(plan: Record, buffers: Value, uses: int) -> Iterator[tuple[Value, Record]]:
    """Compiles a `for` body for the call's arrays that have one of the uses, and their numbers."""
    for number in loop(0, len(BACKWARD)):
        array = Record(_Array, plan.arrays + number * _ARRAY_BYTES)
        with when((array.uses & uses != 0) & (read(buffers, number) != 0)):
            yield number, array


def _allocate(plan: Record, buffers: Value, others: Value) -> Value:
    """Fill in the buffers of a repeat. Gives 1, or 0 if one of them is null for lack of memory."""
    copy(others, buffers, MOST_BUFFERS)
    complete = Cell(1)
    for number, array in _arrays(plan, buffers, _REPLACED):
        write(others, number, c_call("malloc", I64, array.length * array.itemsize))
        complete.value &= (read(others, number) != 0).to(I64)
    return complete.value


def _pairs(array: Record, first: Value, second: Value) -> Iterator[tuple[Pointer, Pointer]]:
    """An array and its counterpart in the repeat, unless that is float16."""
    for own in typed(first, array.dtype, F64):
        dtype = FLOAT32 if own.dtype == FLOAT16 else own.dtype
        with when(array.itemsize == dtype.itemsize):
            yield own, Pointer.at(second, dtype, F64)


def _scale_upstream(plan: Record, buffers: Value, others: Value, exponent: Value) -> None:
    for number, array in _arrays(plan, buffers, _SCALED | _COPIED):
        rest, most = _factors(where(array.uses == _COPIED, 0, exponent))
        for given, scaled in _pairs(array, read(buffers, number), read(others, number)):
            for index in loop(0, array.length):
                scaled[index] = given[index] * rest * most


def _mend_gradients(plan: Record, buffers: Value, others: Value, exponent: Value) -> None:
    """Scaling down mends what overflowed. Scaling up improves all that it does not overflow."""
    rest, most = _factors(-exponent)
    for number, array in _arrays(plan, buffers, _MENDED):
        for first, second in _pairs(array, read(buffers, number), read(others, number)):
            for index in loop(0, array.length):
                old, new = first[index], second[index]
                with when(where(exponent < 0, ~(abs(old) < math.inf), abs(new) < math.inf)):
                    first[index] = new * rest * most


def _factors(exponent: Value) -> tuple[Value, Value]:
    """2**exponent may be no float64. Multiplying by these two, in order, rounds only once."""
    most = minimum(where(exponent < 1 - _BIAS, 1 - _BIAS, exponent), _BIAS)
    rest = exponent - most
    return ((rest + _BIAS) << _FRACTION_BITS).view(F64), ((most + _BIAS) << _FRACTION_BITS).view(
        F64
    )


def _reach(plan: Record, buffers: Value) -> Value:
    """The sum of the exponents of each factor's largest finite magnitude, each at least 0."""
    reach = Cell(0)
    for number, array in _arrays(plan, buffers, _FACTOR):
        largest = Cell(constant(0.5, F64))
        for values in typed(read(buffers, number), array.dtype, F64):
            for index in loop(0, array.length):
                size = abs(values[index])
                largest.value = where(
                    (size > largest.value) & (size < math.inf), size, largest.value
                )
        reach.value += (largest.value.view(I64) >> _FRACTION_BITS) - (_BIAS - 1)
    return reach.value
