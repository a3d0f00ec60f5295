"""The primitives for a GPU. `simulated` says what each one means."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
from llvmlite import ir
from numba.cuda import cgutils, types
from numba.cuda.extending import register_jitable
from numpy.typing import ArrayLike, DTypeLike

from normkit._core.backend import FLOAT64
from normkit._cuda.language.memory import (
    add_atomically,
    add_shared,
    afresh,
    as_stored,
    fetch,
    load,
    prefetch,
    present,
    read_shared,
    store,
    unpack,
    write_shared,
)
from normkit._cuda.language.tiles import (
    BOOL,
    F64,
    I1,
    I32,
    I64,
    Constant,
    Emitted,
    Emitter,
    PackedType,
    PointerType,
    TileType,
    common_shape,
    common_type,
    indices,
    primitive,
)

__all__ = [
    "add_atomically",
    "add_shared",
    "advance",
    "afresh",
    "any_of",
    "as_exponent",
    "as_stored",
    "barrier",
    "bits",
    "block",
    "cast",
    "constant",
    "device",
    "fetch",
    "fma",
    "fold_max",
    "fold_sum",
    "high_product",
    "load",
    "maximum",
    "moved",
    "named_barrier",
    "prefetch",
    "present",
    "read_shared",
    "reciprocal",
    "rsqrt",
    "stack",
    "store",
    "thread",
    "unit_scale",
    "unpack",
    "unstack",
    "warp_any",
    "warp_max",
    "warp_sum",
    "warp_total",
    "where",
    "write_shared",
]

Function = TypeVar("Function", bound=Callable[..., Any])


def device(function: Function) -> Function:
    return register_jitable(forceinline=True)(function)


def constant(values: ArrayLike, dtype: DTypeLike) -> Any:
    return Constant(np.array(values, dtype, ndmin=2))


@primitive
def cast(e: Emitter, tile: Emitted, like: Emitted) -> Emitted:
    kind = TileType(like.type.dtype, tile.type.shape)
    return Emitted(kind, e.spread(tile, kind))


@primitive
def where(e: Emitter, condition: Emitted, a: Emitted, b: Emitted) -> Emitted:
    kind = TileType(common_type(a, b).dtype, common_shape(condition, a, b))
    chosen = e.spread(condition, TileType(BOOL, kind.shape))
    return Emitted(kind, e.select(chosen, e.spread(a, kind), e.spread(b, kind)))


@primitive
def fma(e: Emitter, a: Emitted, b: Emitted, c: Emitted) -> Emitted:
    kind = common_type(a, b, c)
    return Emitted(kind, e.each("fma.rn", *(e.spread(each, kind) for each in (a, b, c))))


@primitive
def moved(e: Emitter, buffers: Emitted, steps: Emitted, times: Emitted) -> Emitted:
    (count,), result = e.elements(times.llvm), buffers.llvm
    for index, kind in enumerate(buffers.type):
        if isinstance(kind, types.Float):
            continue
        word = e.extract_value(result, index)
        step = e.mul(e.extract_value(steps.llvm, index), count)
        if isinstance(kind, PointerType):
            present = e.icmp_unsigned("!=", word, I64(0))
            step = e.select(present, e.mul(step, I64(kind.dtype.itemsize)), I64(0))
        result = e.insert_value(result, e.add(word, step), index)
    return Emitted(buffers.type, result)


def _refined(e: Emitter, instruction: str, tile: Emitted, power: int) -> Emitted:
    """x ** (-1 / power). Exact float64 forms are calls, which spill a whole tile's registers."""
    x = tile.llvm
    guess = e.each(instruction, x)
    if tile.type.dtype == FLOAT64:
        one, part = (e.spread(Emitted(types.float64, F64(n)), tile.type) for n in (1, 1 / power))
        for _ in range(2):  # Newton's steps, from 20 bits
            product = e.fmul(e.fmul(x, guess), guess) if power == 2 else e.fmul(x, guess)
            guess = e.fadd(guess, e.fmul(e.fmul(guess, part), e.fsub(one, product)))
    return Emitted(tile.type, guess)


@primitive
def reciprocal(e: Emitter, tile: Emitted) -> Emitted:
    return _refined(e, "rcp.approx.ftz", tile, 1)


@primitive
def rsqrt(e: Emitter, tile: Emitted) -> Emitted:
    return _refined(e, "rsqrt.approx.ftz", tile, 2)


@primitive
def advance(e: Emitter, counter: Emitted, by: Emitted) -> Emitted:
    text = r".pragma \22nounroll\22; add.s64 $0, $1, $2;"  # LLVM's escape for a quote
    return Emitted(types.int64, e.ptx(text, I64, counter.llvm, by.llvm))


def _max(e: Emitter, a: Any, b: Any) -> Any:
    return e.each("max", a, b)


@primitive
def maximum(e: Emitter, a: Emitted, b: Emitted) -> Emitted:
    kind = common_type(a, b)
    return Emitted(kind, _max(e, e.spread(a, kind), e.spread(b, kind)))


@primitive
def unit_scale(e: Emitter, tile: Emitted) -> Emitted:
    limits = np.finfo(tile.type.dtype)
    word, step = ir.IntType(limits.bits), 1 << limits.nmant
    ones = ((1 << limits.nexp) - 1) * step

    def scale(value: Any) -> Any:
        mirrored = e.sub(word(ones - step), e.and_(e.bitcast(value, word), word(ones)))
        for beyond, limit in (("<", word(step)), (">", word(ones - 2 * step))):
            mirrored = e.select(e.icmp_signed(beyond, mirrored, limit), limit, mirrored)
        return e.bitcast(mirrored, value.type)

    return e.map(scale, tile)


@primitive
def as_exponent(e: Emitter, tile: Emitted) -> Emitted:
    limits = np.finfo(tile.type.dtype)
    word = ir.IntType(limits.bits)
    return e.map(lambda x: e.bitcast(e.shl(e.bitcast(x, word), word(limits.nmant)), x.type), tile)


@primitive
def bits(e: Emitter, tile: Emitted) -> Emitted:
    kind = TileType(np.dtype(f"u{tile.type.dtype.itemsize}"), tile.type.shape)
    return Emitted(kind, e.bitcast(tile.llvm, kind.llvm))


@primitive
def high_product(e: Emitter, tile: Emitted, factor: Emitted, shift: Emitted) -> Emitted:
    def product(value: Any) -> Any:
        doubled = e.shl(e.zext(value, I64), I64(1))
        high = e.ptx("mul.hi.u64 $0, $1, $2;", I64, doubled, factor.llvm)
        return e.trunc(e.lshr(high, shift.llvm), value.type)

    return e.map(product, tile)


@primitive
def stack(e: Emitter, upper: Emitted, lower: Emitted) -> Emitted:
    chunks, lanes = upper.type.shape
    kind = TileType(upper.type.dtype, (chunks + lower.type.shape[0], lanes))
    return Emitted(kind, e.vector(e.elements(upper.llvm) + e.elements(lower.llvm)))


def _tuple(e: Emitter, items: Sequence[Emitted]) -> Emitted:
    kind = types.Tuple([item.type for item in items])
    pack = cgutils.pack_array if isinstance(kind, types.UniTuple) else cgutils.pack_struct
    return Emitted(kind, pack(e, [item.llvm for item in items]))


def _halves(e: Emitter, whole: Emitted) -> list[Emitted]:
    kind = whole.type
    if isinstance(kind, types.BaseTuple):
        items = map(Emitted, kind, cgutils.unpack_tuple(e, whole.llvm, len(kind)))
        return [_tuple(e, half) for half in zip(*(_halves(e, item) for item in items), strict=True)]
    packed = isinstance(kind, PackedType)
    tile = kind.tile if packed else kind
    chunks, lanes = tile.shape
    halves = []
    for half in np.split(np.arange(kind.llvm.count).reshape(chunks, -1), [chunks // 2]):
        own, vector = TileType(tile.dtype, (len(half), lanes)), e.pick(whole.llvm, half)
        halves.append(Emitted(PackedType(kind.stored, own, vector.type) if packed else own, vector))
    return halves


@primitive
def unstack(e: Emitter, whole: Emitted) -> Emitted:
    return _tuple(e, _halves(e, whole))


def _pairwise(combine: Callable[[Any, Any], Any], terms: list[Any]) -> Any:
    while (half := len(terms) // 2) > 0:
        terms = [*map(combine, terms[:half], terms[half : 2 * half]), *terms[2 * half :]]
    return terms[0]


def _fold(e: Emitter, combine: Callable[[Any, Any], Any], tile: Emitted, like: Emitted) -> Emitted:
    kind, vector = tile.type, tile.llvm
    for axis in (0, 1):
        if like.type.shape[axis] == 1 < kind.shape[axis]:
            slices = np.split(indices(kind), kind.shape[axis], axis)
            terms = [e.pick(vector, each) for each in slices]
            if axis == 0:  # short chains take a fused multiply-add for each product
                terms = [
                    functools.reduce(combine, terms[i : i + 4]) for i in range(0, len(terms), 4)
                ]
            vector = _pairwise(combine, terms)
            kind = TileType(kind.dtype, slices[0].shape)
    return Emitted(kind, vector)


@primitive
def fold_sum(e: Emitter, tile: Emitted, like: Emitted) -> Emitted:
    return _fold(e, e.fadd if tile.type.dtype.kind == "f" else e.add, tile, like)


@primitive
def fold_max(e: Emitter, tile: Emitted, like: Emitted) -> Emitted:
    return _fold(e, functools.partial(_max, e), tile, like)


def _nvvm(e: Emitter, name: str, result: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return e.call(cgutils.get_or_insert_function(e.module, kind, f"llvm.nvvm.{name}"), arguments)


@primitive
def thread(e: Emitter) -> Emitted:
    index = _nvvm(e, "read.ptx.sreg.tid.x", I32)
    return Emitted(TileType(np.dtype(np.int32), (1, 1)), e.vector([index]))


@primitive
def block(e: Emitter) -> Emitted:
    index = e.zext(_nvvm(e, "read.ptx.sreg.ctaid.x", I32), I64)
    return Emitted(TileType(np.dtype(np.int64), (1, 1)), e.vector([index]))


@primitive
def barrier(e: Emitter) -> None:
    _nvvm(e, "barrier0", ir.VoidType())


@primitive
def named_barrier(e: Emitter, number: Emitted, threads: Emitted) -> None:
    word = TileType(np.dtype(np.int32), (1, 1))
    operands = [e.elements(e.spread(each, word))[0] for each in (number, threads)]
    _nvvm(e, "barrier.sync.cnt", ir.VoidType(), *operands)


@primitive
def any_of(e: Emitter, tile: Emitted) -> Emitted:
    return Emitted(types.boolean, _pairwise(e.or_, e.elements(tile.llvm)))


@primitive
def warp_any(e: Emitter, tile: Emitted) -> Emitted:
    kind = ir.LiteralStructType([I32, I1])
    votes = _nvvm(e, "vote.sync", kind, I32(-1), I32(1), any_of(e, tile).llvm)
    return Emitted(types.boolean, e.extract_value(votes, 1))


def _shuffle(e: Emitter, offset: int, value: Any) -> Any:
    def word(bits: Any) -> Any:
        kind = ir.LiteralStructType([I32, I1])
        moved = _nvvm(e, "shfl.sync.i32", kind, I32(-1), I32(3), bits, I32(offset), I32(31))
        return e.extract_value(moved, 0)

    if isinstance(value.type, ir.FloatType):
        return e.bitcast(word(e.bitcast(value, I32)), value.type)
    halves = e.elements(e.bitcast(value, ir.VectorType(I32, 2)))
    return e.bitcast(e.vector([word(half) for half in halves]), value.type)


def _butterfly(e: Emitter, instruction: str, tile: Emitted, lanes: Emitted) -> Emitted:
    bits = e.trunc(lanes.llvm, I32)
    for offset in (16, 8, 4, 2, 1):
        before = e.block
        with e.if_then(e.icmp_unsigned("!=", e.and_(bits, I32(offset)), I32(0))):
            other = e.map(functools.partial(_shuffle, e, offset), tile)
            combined, inside = e.each(instruction, tile.llvm, other.llvm), e.block
        merged = e.phi(tile.type.llvm)
        merged.add_incoming(tile.llvm, before)
        merged.add_incoming(combined, inside)
        tile = Emitted(tile.type, merged)
    return tile


@primitive
def warp_sum(e: Emitter, tile: Emitted, lanes: Emitted) -> Emitted:
    # An add with a rounding mode is never fused with a product, so all threads get the same bits.
    return _butterfly(e, "add.rn", tile, lanes)


@primitive
def warp_total(e: Emitter, word: Emitted) -> Emitted:
    text = "redux.sync.add.u32 $0, $1, 0xffffffff;"
    return e.map(lambda own: e.ptx(text, I32, own, volatile=True), word)


@primitive
def warp_max(e: Emitter, tile: Emitted, lanes: Emitted) -> Emitted:
    return _butterfly(e, "max", tile, lanes)
