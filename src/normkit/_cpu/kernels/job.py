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

from normkit._core.backend import STATS_FIELDS
from normkit._core.operands import BACKWARD, FORWARD, MARKED, Operand, Role, names
from normkit._cpu.schedule.settings import Settings, Variant
from normkit._cpu.simd.checksum import Checksum
from normkit._cpu.simd.memory import BYTE, Pointer, stored_kind
from normkit._cpu.simd.vector import F64, I64, Value, builder, emitting, when, where
from normkit._cpu.simd.words import word

_SETTINGS = {field.name: field.type == "float" for field in fields(Settings)}
# `team` is the address of the function that runs tasks on `threads` threads, out of a `pool` of
# `cap`. They share out each unit's parts if `split`, and else the units.
_CALL = ("ones", "zeros", "scratch", "seed", "tally", "team", "pool", "threads", "split", "cap")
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

    context: tuple[Value, ...] = ()  # what `at` needs beside the address
    examples_before: Any = 0  # in earlier sets

    def __init__(self, kind: JobType, words: ir.Value) -> None:
        self.variant, self.real = kind.variant, stored_kind(kind.variant.compute)
        self._kind, self._names, self._words = kind, kind.names, words
        # Of what this function reads of each saved array.
        self.checksums = {name: Checksum() for name in names(MARKED) if self.variant.tallies}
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

    def at(self, address: Value, *context: Value) -> Job:
        """This job, as another function sees it."""
        whole = Job(self._kind, word(address, 0))
        return _Set(whole, *context) if context else whole

    def of_set(self, number: Value, worker: Value) -> Job:
        return _Set(self, number, worker) if self.variant.sets else self

    def in_mask(self, example: Value) -> Value:
        """Where its mask starts. Without a division, and exact up to 2**50 examples."""
        if self.variant.shares_mask:
            middle = example.to(F64) + 0.5
            block = (middle * self.mask_blocks_per_example).to(I64)
            cycle = (middle * self.mask_cycles_per_example).to(I64)
            example = example + (block - cycle) * self.mask_cycle
        return example * self.mask_batch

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


class _Set(Job):
    """One set as a job of its own: its arrays, and its share of the scratch, start further on."""

    def __init__(self, whole: Job, number: Value, worker: Value) -> None:
        self.context, self.examples_before = (number, worker), number * whole.batch
        super().__init__(whole._kind, whole._words)

    def _read(self, name: str) -> Any:
        (number, worker), value, word = self.context, super()._read(name), self._word
        if name in ("weight_copy", "bias_copy", "slot_totals"):
            own = word("whole_sets") != 0
            return value + where(own, worker * word("worker_bytes"), number * word("set_bytes"))
        operand = next((each for each in self.variant.operands if each.name == name), None)
        if operand is None or (step := self._step(operand)) is None:
            return value
        if isinstance(value, Pointer):
            return value + where(value.present, number * step, 0)
        return value + where(value != 0, number * step, 0)

    def _step(self, operand: Operand) -> Value | None:
        """In elements, or in bytes for a bare address. Given statistics are the same for all."""
        word, statistics = self._word, self._word("batch") * self._word("groups")
        if operand.role is Role.DATA:
            return statistics * word("outer") * word("depth") * word("inner")
        if operand.role is Role.PARAMETER:
            code = word(f"{operand.dtype_rule}_code")
            return word("channels") * where(code == 0, 8, where(code == 1, 4, 2))
        if operand.role is Role.MASK:
            return word("batch") * word("mask_batch")
        fields = {"stats": STATS_FIELDS, "moments": 1}.get(operand.name)
        return None if fields is None else fields * statistics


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
