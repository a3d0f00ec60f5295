"""One call's settings and addresses, as a block of 8-byte words that compiled code reads."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import fields
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.typing.templates import AttributeTemplate
from numba.extending import (
    NativeValue,
    infer_getattr,
    intrinsic,
    lower_getattr_generic,
    models,
    register_model,
    unbox,
)

from normkit._backend import FLOAT64
from normkit._cpu.memory import BYTE, Pointer, stored_kind
from normkit._cpu.schedule import Settings, Variant
from normkit._cpu.vector import F64, I64, Cell, Value, builder, either, emitting, when

SETTINGS = {field.name: field.type == "float" for field in fields(Settings)}
# `team` is the address of the function that runs tasks on `threads` threads. They share out each
# unit's parts if `split`, and else the units.
CALL = ("scratch", "ones", "zeros", "team", "threads", "split", "seed")
BUFFERS = {
    True: "x weight bias mask residual mean var mean_rest y total stats moments".split(),  # noqa: SIM905
    False: "dy x weight mask stats dtotal means dx dresidual dweight dbias".split(),  # noqa: SIM905
}
_LIKE_X = ("x", "residual", "y", "total", "dy", "dtotal", "dx", "dresidual")


def pack(settings: Settings) -> np.ndarray:
    dtype = [(name, "f8" if is_float else "i8") for name, is_float in SETTINGS.items()]
    return np.array(tuple(getattr(settings, name) for name in SETTINGS), dtype)


class JobType(types.Type):
    """From Python, a job is the tuple (packed settings, buffers, *CALL)."""

    def __init__(self, variant: Variant) -> None:
        self.variant = variant
        super().__init__(f"job_{'_'.join(map(str, variant))}")

    @property
    def names(self) -> list[str]:
        return [*SETTINGS, *CALL, *BUFFERS[self.variant.forward]]


register_model(JobType)(
    lambda manager, kind: models.PrimitiveModel(manager, kind, I64.as_pointer())
)


def _word(words: ir.Value, number: int) -> ir.Value:
    return builder().gep(words, [I64(number)])


class Job:
    """A job as vector code sees it: settings are values, and buffers are pointers."""

    def __init__(self, kind: JobType, words: ir.Value) -> None:
        self.variant, self.real = kind.variant, stored_kind(kind.variant.compute)
        self._names, self._words = kind.names, words
        # Words are read up front, since later stores could change them for all that LLVM knows.
        self._prologue, body = builder().block, builder().append_basic_block("step")
        builder().branch(body)
        builder().position_at_end(body)

    def __getattr__(self, name: str) -> Any:
        with builder().goto_block(self._prologue):
            word = Value(builder().load(_word(self._words, self._names.index(name))))
            value = self._typed(name, word)
        setattr(self, name, value)
        return value

    def raise_flag(self, name: str, condition: Value) -> None:
        """Set a word for the caller. Threads may race, as they all store the same."""
        with when(condition):
            builder().store(I64(1), _word(self._words, self._names.index(name)))

    def _typed(self, name: str, word: Value) -> Value | Pointer:
        if name in _LIKE_X:
            return Pointer.at(word, self.variant.dtype, self.real)
        dtypes = {"mask": BYTE, "stats": self.variant.compute}
        if name in (*dtypes, "mean_rest", "moments", "means"):
            return Pointer.at(word, dtypes.get(name, FLOAT64))
        return word.view(F64) if SETTINGS.get(name) else word


@infer_getattr
class _JobAttributes(AttributeTemplate):
    key = JobType

    def generic_resolve(self, kind: JobType, name: str) -> types.Type | None:
        return types.int64 if name in kind.names else None


@lower_getattr_generic(JobType)
def _read_word(context: Any, emit: ir.IRBuilder, kind: JobType, words: Any, name: str) -> ir.Value:
    return emit.load(emit.gep(words, [I64(kind.names.index(name))]))


def _address(api: Any, item: ir.Value) -> Value:
    """Of an array's data; an integer as it is; 0 for None.

    One kernel thus takes any rank, dtype and library, without Numba's cost of typing arrays.
    """
    emit, result = builder(), Cell(0)
    with when(Value(cgutils.is_not_null(emit, item)) & ~_same(item, api.borrow_none())):
        for integer in either(_same(api.get_type(item), api.get_c_object("PyLong_Type"))):
            if integer:
                result.value = Value(api.long_as_ulonglong(item))
            else:  # NumPy's ABI puts the data pointer straight after the object's header
                words = emit.bitcast(item, I64.as_pointer())
                result.value = Value(emit.load(_word(words, object.__basicsize__ // 8)))
    return result.value


def _same(first: ir.Value, second: ir.Value) -> Value:
    return Value(builder().icmp_unsigned("==", first, builder().bitcast(second, first.type)))


@unbox(JobType)
def _unbox_job(kind: JobType, job: ir.Value, c: Any) -> NativeValue:
    api, emit = c.pyapi, c.builder
    words = cgutils.alloca_once(emit, I64, size=len(kind.names))
    with emitting(emit):
        settings = emit.inttoptr(_address(api, api.tuple_getitem(job, 0)).ir, words.type)
        cgutils.raw_memcpy(emit, words, settings, I64(len(SETTINGS)), 8)
        sources = (
            (job, 2, len(SETTINGS), len(CALL)),
            (
                api.tuple_getitem(job, 1),
                0,
                len(SETTINGS) + len(CALL),
                len(BUFFERS[kind.variant.forward]),
            ),
        )
        for source, first_item, first_word, count in sources:
            with cgutils.for_range(emit, I64(count)) as each:
                get = api._get_function(
                    ir.FunctionType(api.pyobj, [api.pyobj, I64]), "PyTuple_GetItem"
                )
                item = emit.call(get, [source, emit.add(each.index, I64(first_item))])
                place = emit.gep(words, [emit.add(each.index, I64(first_word))])
                emit.store(_address(api, item).ir, place)
    return NativeValue(words)


def step(function: Callable[..., Value | None]) -> Any:
    """Turn vector code `function(job, *integers)` into an intrinsic. It may return a flag."""

    def typer(typing_context: Any, *kinds: types.Type) -> Any:
        def generate(context: Any, emit: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
            with emitting(emit):
                flag = function(Job(kinds[0], arguments[0]), *map(Value, arguments[1:]))
            return cgutils.false_bit if flag is None else flag.ir

        return types.boolean(kinds[0], *[types.int64] * (len(kinds) - 1)), generate

    # Numba reads an intrinsic's parameters from its signature.
    own = inspect.signature(function).parameters.values()
    first = inspect.Parameter("typing_context", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    typer.__signature__ = inspect.Signature([first, *own])  # type: ignore[attr-defined]
    typer.__name__ = function.__name__
    return intrinsic(typer)
