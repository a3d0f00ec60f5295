"""One call's settings and addresses, as a block of 8-byte words that compiled code reads."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import fields
from operator import attrgetter
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import types
from numba.core.typing.templates import AttributeTemplate
from numba.extending import (
    infer_getattr,
    intrinsic,
    lower_getattr_generic,
    models,
    register_model,
)

from normkit._core.backend import FLOAT64
from normkit._core.operands import BACKWARD, FORWARD, names
from normkit._cpu.schedule.settings import Settings, Variant
from normkit._cpu.simd.memory import BYTE, Pointer, stored_kind
from normkit._cpu.simd.vector import F64, I64, Value, builder, emitting, when
from normkit._math import dropout
from normkit._native.objects import word

SETTINGS = {field.name: field.type == "float" for field in fields(Settings)}
# `team` is the address of the function that runs tasks on `threads` threads, out of a pool of
# `cap`. They share out each unit's parts if `split`, and else the units.
CALL = ("ones", "zeros", "scratch", "seed", "team", "threads", "split", "cap")
STACK_SCRATCH = 32 * 1024
BUFFERS = {True: names(FORWARD), False: names(BACKWARD)}
_LIKE_X = ("x", "residual", "y", "total", "dy", "dtotal", "dx", "dresidual")
_PACKED = np.dtype([(name, "f8" if is_float else "i8") for name, is_float in SETTINGS.items()])


def pack(settings: Settings) -> np.ndarray:
    return np.array(attrgetter(*SETTINGS)(settings), _PACKED)


class JobType(types.Type):
    """A pointer to the words."""

    def __init__(self, variant: Variant) -> None:
        self.variant = variant
        super().__init__(f"job_{'_'.join(map(str, variant))}")

    @property
    def names(self) -> list[str]:
        return [*SETTINGS, *CALL, *BUFFERS[self.variant.forward]]


register_model(JobType)(
    lambda manager, kind: models.PrimitiveModel(manager, kind, I64.as_pointer())
)


class Job:
    """A job as vector code sees it: settings are values, and buffers are pointers."""

    def __init__(self, kind: JobType, words: ir.Value) -> None:
        self.variant, self.real = kind.variant, stored_kind(kind.variant.compute)
        self._kind, self._names, self._words = kind, kind.names, words
        # Words are read up front, since later stores could change them for all that LLVM knows.
        self._prologue, body = builder().block, builder().append_basic_block("step")
        builder().branch(body)
        builder().position_at_end(body)

    def __getattr__(self, name: str) -> Any:
        with builder().goto_block(self._prologue):
            value = self._read(name)
        setattr(self, name, value)
        return value

    @property
    def address(self) -> Value:
        return Value(builder().ptrtoint(self._words, I64))

    def at(self, address: Value) -> Job:
        """This job, as another function sees it."""
        return Job(self._kind, word(address, 0))

    def raise_flag(self, name: str, condition: Value) -> None:
        """Set a word for the caller. Threads may race, as they all store the same."""
        with when(condition):
            builder().store(I64(1), self._place(name))

    def _place(self, name: str) -> ir.Value:
        return builder().gep(self._words, [I64(self._names.index(name))])

    def _word(self, name: str) -> Value:
        return Value(builder().load(self._place(name)))

    def _read(self, name: str) -> Any:
        if name == "seed_key":
            return dropout.scramble(self._read("seed"))
        if name == "size":  # of a statistic without a mask
            return (self._word("outer") * self._word("depth") * self._word("inner")).to(F64)
        if name == "share":
            return 1 / self._read("size")
        raw = self._word(name)
        if name in _LIKE_X:
            return Pointer.at(raw, self.variant.dtype, self.real)
        dtypes = {"mask": BYTE, "stats": self.variant.compute}
        if name in (*dtypes, "mean_rest", "moments", "means"):
            return Pointer.at(raw, dtypes.get(name, FLOAT64))
        return raw.view(F64) if SETTINGS.get(name) else raw


@infer_getattr
class _JobAttributes(AttributeTemplate):
    key = JobType

    def generic_resolve(self, kind: JobType, name: str) -> types.Type | None:
        return types.int64 if name in kind.names else None


@lower_getattr_generic(JobType)
def _read_word(context: Any, emit: ir.IRBuilder, kind: JobType, words: Any, name: str) -> ir.Value:
    return emit.load(emit.gep(words, [I64(kind.names.index(name))]))


def kernel_body(function: Callable[[Job], None]) -> Any:
    """Turn vector code into an intrinsic."""

    def typer(typing_context: Any, kind: JobType) -> Any:
        def generate(context: Any, emit: ir.IRBuilder, signature: Any, arguments: Any) -> None:
            with emitting(emit):
                function(Job(kind, arguments[0]))

        return types.void(kind), generate

    return intrinsic(typer)
