"""Typed memory access for vector code."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from normkit._core.backend import FLOAT32, FLOAT64, FLOAT_NAMES, float_dtype
from normkit._cpu.simd import halves
from normkit._cpu.simd.machine import LINE, MASKED_LOADS, MASKED_STORES, X86
from normkit._cpu.simd.vector import (
    F32,
    F64,
    I8,
    I16,
    I32,
    I64,
    VOID,
    Cell,
    Lanes,
    Value,
    builder,
    call,
    constant,
    either,
    shuffle,
    splat,
    type_name,
    when,
    where,
)

BYTE = np.dtype(np.uint8)


def stored_kind(dtype: np.dtype) -> ir.Type:
    return {FLOAT64: F64, FLOAT32: F32, BYTE: I8}.get(dtype, I16)


class Pointer:
    """Indexed by `Lanes` it reads and writes vectors, and by a number scalars.

    Reads give the type `kind`, and writes take any float type.
    """

    def __init__(self, base: ir.Value, dtype: np.dtype, kind: ir.Type | None = None) -> None:
        self._base, self.dtype, self._stored = base, dtype, stored_kind(dtype)
        self.kind = kind or self._stored

    @classmethod
    def at(cls, address: Value, dtype: np.dtype, kind: ir.Type | None = None) -> Pointer:
        return cls(builder().inttoptr(address.ir, stored_kind(dtype).as_pointer()), dtype, kind)

    @classmethod
    def local(cls, length: int, dtype: np.dtype) -> Pointer:
        """Room on the stack. If it is only used at constant places, it ends up in registers."""
        kind = stored_kind(dtype)
        with builder().goto_entry_block():
            room = builder().alloca(ir.ArrayType(kind, length))
        return cls(builder().bitcast(room, kind.as_pointer()), dtype)

    @property
    def address(self) -> Value:
        return Value(builder().ptrtoint(self._base, I64))

    @property
    def integers(self) -> ir.IntType:
        """The type that has as many bits as an element."""
        return ir.IntType(8 * self.dtype.itemsize)

    @property
    def present(self) -> Value:
        return self.address != 0

    def __add__(self, offset: Any) -> Pointer:
        return Pointer(builder().gep(self._base, [constant(offset).ir]), self.dtype, self.kind)

    def __getitem__(self, at: Any) -> Value:
        return self._number(self._load(at))

    def __setitem__(self, at: Any, value: Any) -> None:
        self._store(at, self._raw(at, value))

    def rounded(self, value: Value) -> Value:
        """What a read would give after writing the value."""
        return self._number(self._raw(None, value))

    @property
    def narrowest(self) -> Pointer:
        """The same memory, read as the narrowest type that holds its values."""
        return Pointer(self._base, self.dtype, F64 if self._stored == F64 else F32)

    def prefetch(self, at: Lanes, level: int) -> None:
        for lane in range(0, at.width, LINE // self.dtype.itemsize):
            place = builder().bitcast((self + (at.start + lane))._base, I8.as_pointer())
            call("llvm.prefetch.p0", VOID, place, I32(0), I32(4 - level), I32(1))

    def _load(self, at: Any) -> Value:
        place, size = self._place(at), self.dtype.itemsize
        if not isinstance(at, Lanes) or (active := at.active) is None:
            return Value(builder().load(place, align=size))
        kind = ir.VectorType(self._stored, at.width)
        if size not in MASKED_LOADS:
            loaded = Cell(Value(kind(None)))
            for piece in _pieces(at, last_first=True):
                front = self._load(piece)
                wide = shuffle(front, front, (lane % piece.width for lane in range(at.width)))
                rest = range(at.width, 2 * at.width - piece.width)
                loaded.value = shuffle(wide, loaded.value, [*range(piece.width), *rest])
            return loaded.value
        name = f"llvm.masked.load.{type_name(kind)}.p0"
        raw = Value(call(name, kind, place, I32(size), active.ir, kind(None)))
        if raw.is_float:
            # Or LLVM folds the load into a masked FMA, and unfolds it again without the mask.
            raw = Value(call(f"llvm.arithmetic.fence.{type_name(kind)}", kind, raw.ir))
        return raw

    def _store(self, at: Any, raw: Value) -> None:
        place, size = self._place(at), self.dtype.itemsize
        if not isinstance(at, Lanes) or (active := at.active) is None:
            if isinstance(at, Lanes) and at.past_cache:
                store = builder().store(raw.ir, place, align=min(at.width * size, LINE))
                store.set_metadata("nontemporal", builder().module.add_metadata([I32(1)]))
            else:
                builder().store(raw.ir, place, align=size)
        elif size in MASKED_STORES:
            name = f"llvm.masked.store.{type_name(raw.ir.type)}.p0"
            call(name, VOID, raw.ir, place, I32(size), active.ir)
        else:
            left = Cell(raw)
            for piece in _pieces(at):
                lanes = left.value
                self._store(piece, shuffle(lanes, lanes, range(piece.width)))
                left.value = shuffle(lanes, lanes, range(piece.width, piece.width + at.width))

    def _place(self, at: Any) -> ir.Value:
        if not isinstance(at, Lanes):
            return (self + at)._base
        kind = ir.VectorType(self._stored, at.width)
        return builder().bitcast((self + at.start)._base, kind.as_pointer())

    def _number(self, raw: Value) -> Value:
        return (halves.widen(raw, self.dtype) if self._stored == I16 else raw).to(self.kind)

    def _raw(self, at: Any, value: Any) -> Value:
        value = constant(value, self.kind)
        if isinstance(at, Lanes):
            value = splat(value, at.width)
        if self._stored == I16:
            return halves.narrow(value, self.dtype)
        return value.to(self._stored)


def _pieces(at: Lanes, last_first: bool = False) -> Iterator[Lanes]:
    """The lanes up to the limit, as one unmasked piece for each bit of their number."""
    limit, widths = constant(at.limit), [1 << bit for bit in range(at.width.bit_length() - 1)]
    for whole in either(limit >= at.width):
        if whole:
            yield at.whole
            continue
        for width in widths if last_first else reversed(widths):
            with when(limit & width != 0):
                yield Lanes(at.start + (limit & -2 * width), width=width)


def choose(condition: Value, yes: Pointer, no: Pointer) -> Pointer:
    return Pointer.at(where(condition, yes.address, no.address), yes.dtype, yes.kind)


class Table(NamedTuple):
    """Rows of numbers, `pitch` apart."""

    first: Pointer
    pitch: Any

    def row(self, number: Any) -> Pointer:
        return self.first + number * self.pitch


def typed(address: Value, code: Value, kind: ir.Type) -> Iterator[Pointer]:
    """Compiles a `for` body for each float dtype. `code` indexes FLOAT_NAMES at run time.

    This keeps the dtypes of parameters from multiplying the number of kernels.
    """
    for number, dtype in enumerate(map(float_dtype, FLOAT_NAMES)):
        with when(code == number):
            yield Pointer.at(address, dtype, kind)


def fence() -> None:
    """Make stores past the cache visible to other threads."""
    if X86:
        call("llvm.x86.sse.sfence", VOID)
    else:
        builder().fence("release")
