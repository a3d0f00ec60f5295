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

from normkit._core.operands import BACKWARD, FORWARD, Operand, names
from normkit._cpu.schedule.settings import Settings, Variant
from normkit._cpu.simd.memory import BYTE, Pointer, stored_kind
from normkit._cpu.simd.vector import F64, I64, Value, builder, emitting, when
from normkit._cpu.simd.words import word

_SETTINGS = {field.name: field.type == "float" for field in fields(Settings)}
# `team` is the address of the function that runs tasks on `threads` threads, out of a `pool` of
# `cap`. They share out each unit's parts if `split`, and else the units.
_CALL = ("ones", "zeros", "scratch", "seed", "team", "pool", "threads", "split", "cap")
# The number of each word of the head. The addresses of the variant's operands follow it.
HEAD = {name: number for number, name in enumerate((*_SETTINGS, *_CALL))}
MOST_BUFFERS = max(len(FORWARD), len(BACKWARD))
_PACKED = np.dtype([(name, "f8" if _SETTINGS.get(name) else "i8") for name in HEAD])


def pack_head(settings: Settings, **call: int) -> bytes:
    """Words that `call` leaves out are 0."""
    words = *attrgetter(*_SETTINGS)(settings), *(call.get(name, 0) for name in _CALL)
    return np.array(words, _PACKED).tobytes()


class JobType(types.Type):
    """A pointer to the words."""

    def __init__(self, variant: Variant) -> None:
        self.variant = variant
        super().__init__(f"job_{'_'.join(map(str, variant))}")

    @property
    def names(self) -> list[str]:
        return [*HEAD, *names(self.variant.operands)]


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
        if name == "size":  # of a statistic without a mask
            return (self._word("outer") * self._word("depth") * self._word("inner")).to(F64)
        if name == "reciprocal_size":
            return 1 / self._read("size")
        raw = self._word(name)
        if name in HEAD:
            return raw.view(F64) if _SETTINGS.get(name) else raw
        return self._buffer(self.variant.operands[self._names.index(name) - len(HEAD)], raw)

    def _buffer(self, operand: Operand, address: Value) -> Pointer | Value:
        """The bare address if its dtype is a setting, for `memory.typed`."""
        rule = operand.dtype_rule
        if isinstance(rule, np.dtype):
            return Pointer.at(address, BYTE if rule.kind == "b" else rule)
        if rule not in ("dtype", "compute"):
            return address
        return Pointer.at(address, operand.dtype(self.variant), self.real)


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
