"""Loads and stores for a GPU: predicated, up to 128 bits wide, converting as they go."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from llvmlite import ir
from numba.cuda import cgutils, types

from normkit._core.backend import FLOAT16, FLOAT32, FLOAT64, float_dtype
from normkit._cuda.language.tiles import (
    BOOL,
    F32,
    F64,
    I16,
    I32,
    I64,
    Emitted,
    Emitter,
    PackedType,
    TileType,
    common_shape,
    element_type,
    primitive,
)

_HALVES = {FLOAT16: "f16", float_dtype("bfloat16"): "bf16"}
_WIDEST = 16  # bytes in one access
_SHARED_SPACE = 3
_BANKS = 32


def _single(e: Emitter, value: Any) -> Any:
    """A float32 that rounds to the same half as `value`: toward zero, and odd if inexact."""
    if value.type == F32:
        return value
    toward_zero = e.ptx("cvt.rz.f32.f64 $0, $1;", F32, value)
    inexact = e.fcmp_ordered("!=", e.fpext(toward_zero, F64), value)
    return e.bitcast(e.or_(e.bitcast(toward_zero, I32), e.zext(inexact, I32)), F32)


def _encode(e: Emitter, values: list[Any], dtype: np.dtype, stored: np.dtype) -> list[Any]:
    """The registers that hold a run of values as memory does."""
    if stored in _HALVES:
        singles = [_single(e, value) for value in values]
        if len(values) == 1:
            return [e.ptx(f"cvt.rn.{_HALVES[stored]}.f32 $0, $1;", I16, *singles)]
        text = f"cvt.rn.{_HALVES[stored]}x2.f32 $0, $2, $1;"
        return [e.ptx(text, I32, *singles[i : i + 2]) for i in range(0, len(values), 2)]
    if stored == BOOL:
        nonzero = e.fcmp_unordered if dtype.kind == "f" else e.icmp_unsigned
        return [e.zext(nonzero("!=", value, value.type(0)), I16) for value in values]
    word = ir.IntType(8 * stored.itemsize)
    words = [e.bitcast(e.convert(value, dtype, stored), word) for value in values]
    return [e.zext(word, I16) for word in words] if stored.itemsize == 1 else words


def _decode(e: Emitter, word: Any, stored: np.dtype, dtype: np.dtype) -> list[Any]:
    if stored == BOOL:
        return [e.convert(e.icmp_unsigned("!=", word, I16(0)), BOOL, dtype)]
    if stored not in _HALVES:
        bits = e.trunc(word, ir.IntType(8 * stored.itemsize))
        return [e.convert(e.bitcast(bits, element_type(stored)), stored, dtype)]
    if stored == FLOAT16:
        halves = [word] if word.type == I16 else [word, e.lshr(word, I32(16))]
        singles = [e.ptx("cvt.f32.f16 $0, $1;", F32, e.trunc(half, I16)) for half in halves]
    else:
        bits = [e.shl(e.zext(word, I32), I32(16))]
        bits += [] if word.type == I16 else [e.and_(word, I32(-(1 << 16)))]
        singles = [e.bitcast(each, F32) for each in bits]
    return [e.convert(single, FLOAT32, dtype) for single in singles]


def _runs(e: Emitter, pointer: Emitted, at: Emitted, valid: Emitted) -> Iterator[tuple[Any, Any]]:
    """The address and predicate of each run of elements."""
    shape = common_shape(at, valid)
    offsets = e.elements(e.spread(at, TileType(np.dtype(np.int64), shape)))
    predicates = e.elements(e.spread(valid, TileType(np.dtype(np.int32), shape)))
    for offset, predicate in zip(offsets, predicates, strict=True):
        yield e.add(pointer.llvm, e.mul(offset, I64(pointer.type.dtype.itemsize))), predicate


def _accesses(words: list[Any], stored: np.dtype) -> Iterator[tuple[int, list[Any], str]]:
    """A run's registers in accesses: byte offset, registers, and the instruction's suffix."""
    bits = 8 if stored.itemsize == 1 else words[0].type.width
    count = min(len(words), 8 * _WIDEST // bits)
    for first in range(0, len(words), count):
        suffix = f".v{count}.u{bits}" if count > 1 else f".u{bits}"
        yield first * bits // 8, words[first : first + count], suffix


def _registers(first: int, count: int) -> str:
    return "{" + ", ".join(f"${first + i}" for i in range(count)) + "}"


def _predicated(operand: int, instruction: str) -> str:
    return f"{{ .reg .pred p; setp.ne.u32 p, ${operand}, 0; @p {instruction}; }}"


@primitive
def present(e: Emitter, pointer: Emitted) -> Emitted:
    return Emitted(types.boolean, e.icmp_unsigned("!=", pointer.llvm, I64(0)))


@primitive
def fetch(e: Emitter, pointer: Emitted, at: Emitted, valid: Emitted, fill: Emitted) -> Emitted:
    stored, dtype = pointer.type.dtype, fill.type.dtype
    run = fill.type.shape[1] if at.type.shape[1] == 1 else 1
    fills = _encode(e, e.elements(fill.llvm)[:run], dtype, stored)
    policy = ".L1::no_allocate" * pointer.type.streamed
    words = []
    for address, predicate in _runs(e, pointer, at, valid):
        for offset, defaults, suffix in _accesses(fills, stored):
            n = len(defaults)
            text = _predicated(
                n, f"ld.global{policy}{suffix} {_registers(0, n)}, [${n + 1}+{offset}]"
            )
            kinds = [default.type for default in defaults]
            words += e.ptx(text, kinds, predicate, address, initial=defaults, volatile=True)
    chunks, runs = common_shape(at, valid)
    vector = e.vector(words)
    return Emitted(PackedType(stored, TileType(dtype, (chunks, runs * run)), vector.type), vector)


@primitive
def prefetch(e: Emitter, pointer: Emitted, at: Emitted, valid: Emitted) -> None:
    for address, predicate in _runs(e, pointer, at, valid):
        e.ptx(_predicated(0, "prefetch.global.L2 [$1]"), [], predicate, address, volatile=True)


@primitive
def unpack(e: Emitter, packed: Emitted) -> Emitted:
    stored, kind = packed.type.stored, packed.type.tile
    words = e.elements(packed.llvm)
    return Emitted(
        kind, e.vector([x for word in words for x in _decode(e, word, stored, kind.dtype)])
    )


@primitive
def afresh(e: Emitter, packed: Emitted) -> Emitted:
    def moved(word: Any) -> Any:
        return e.ptx(f"mov.b{word.type.width} $0, $1;", word.type, word, volatile=True)

    return e.map(moved, packed)


@primitive
def load(e: Emitter, pointer: Emitted, at: Emitted, valid: Emitted, fill: Emitted) -> Emitted:
    return unpack(e, fetch(e, pointer, at, valid, fill))


@primitive
def store(e: Emitter, pointer: Emitted, at: Emitted, valid: Emitted, tile: Emitted) -> None:
    stored, values = pointer.type.dtype, e.elements(tile.llvm)
    run = tile.type.shape[1] // at.type.shape[1]
    for index, (address, predicate) in enumerate(_runs(e, pointer, at, valid)):
        words = _encode(e, values[index * run : (index + 1) * run], tile.type.dtype, stored)
        for offset, part, suffix in _accesses(words, stored):
            text = _predicated(0, f"st.global{suffix} [$1+{offset}], {_registers(2, len(part))}")
            e.ptx(text, [], predicate, address, *part, volatile=True)


@primitive
def add_atomically(
    e: Emitter, pointer: Emitted, at: Emitted, valid: Emitted, word: Emitted
) -> None:
    ((address, predicate),) = _runs(e, pointer, at, valid)
    text = _predicated(0, "red.global.add.u32 [$1], $2")
    e.ptx(text, [], predicate, address, *e.elements(word.llvm), volatile=True)


@primitive
def as_stored(e: Emitter, pointer: Emitted, tile: Emitted) -> Emitted:
    stored, dtype, values = pointer.type.dtype, tile.type.dtype, e.elements(tile.llvm)
    run = tile.type.shape[1]
    runs = [values[first : first + run] for first in range(0, len(values), run)]
    words = [word for each in runs for word in _encode(e, each, dtype, stored)]
    return Emitted(
        tile.type, e.vector([x for word in words for x in _decode(e, word, stored, dtype)])
    )


def _slot(e: Emitter, offset: Emitted, slot: Emitted, kind: TileType) -> list[Any]:
    """Pointers to a slot's elements. Runs of 32 slots interleave, so a warp meets every bank."""
    memory = e.module.globals.get("shared_memory")
    if memory is None:
        empty = ir.ArrayType(ir.IntType(8), 0)
        memory = cgutils.add_global_variable(e.module, empty, "shared_memory", _SHARED_SPACE)
        memory.linkage, memory.align = "external", FLOAT64.itemsize
    base = e.gep(memory, [I32(0), e.trunc(offset.llvm, I32)])
    base = e.bitcast(base, kind.llvm.element.as_pointer(_SHARED_SPACE))
    number, length = e.elements(slot.llvm)[0], kind.llvm.count
    run, within = e.and_(number, I32(-_BANKS)), e.and_(number, I32(_BANKS - 1))
    start = e.gep(base, [e.add(e.mul(run, I32(length)), within)])
    return [e.gep(start, [I32(i * _BANKS)]) for i in range(length)]


def _scalar(e: Emitter, valid: Emitted) -> Any:
    return e.elements(e.spread(valid, TileType(BOOL, (1, 1))))[0]


@primitive
def write_shared(e: Emitter, offset: Emitted, slot: Emitted, valid: Emitted, tile: Emitted) -> None:
    with e.if_then(_scalar(e, valid)):
        places = _slot(e, offset, slot, tile.type)
        for element, place in zip(e.elements(tile.llvm), places, strict=True):
            e.store(element, place)


@primitive
def add_shared(e: Emitter, offset: Emitted, slot: Emitted, tile: Emitted) -> None:
    for element, place in zip(
        e.elements(tile.llvm), _slot(e, offset, slot, tile.type), strict=True
    ):
        e.store(e.fadd(e.load(place), element), place)


@primitive
def read_shared(
    e: Emitter, offset: Emitted, slot: Emitted, valid: Emitted, like: Emitted
) -> Emitted:
    before = e.block
    with e.if_then(_scalar(e, valid)):
        found = e.vector([e.load(place) for place in _slot(e, offset, slot, like.type)])
        inside = e.block
    tile = e.phi(like.type.llvm)
    tile.add_incoming(like.type.llvm(None), before)
    tile.add_incoming(found, inside)
    return Emitted(like.type, tile)
