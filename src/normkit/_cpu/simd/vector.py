"""Vector arithmetic and control flow for Numba intrinsics, written as ordinary Python.

Code that uses this module runs once, while Numba compiles, and each operation emits its LLVM
instruction. So a Python `if` chooses what is compiled, and `when`, `either` and `loop` compile to
branches. A variable that changes in a loop or branch must be a `Cell`.

Explicit vectors need no fastmath, and fix the order of every sum.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import pairwise, zip_longest
from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from normkit._cpu.simd.machine import LANES

BOOL, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
F16, F32, F64 = ir.HalfType(), ir.FloatType(), ir.DoubleType()
VOID = ir.VoidType()

_builders: list[ir.IRBuilder] = []  # Numba compiles under one global lock


@contextmanager
def emitting(target: ir.IRBuilder) -> Iterator[None]:
    _builders.append(target)
    try:
        yield
    finally:
        _builders.pop()


def builder() -> ir.IRBuilder:
    return _builders[-1]


def vector_function(code: Callable[..., Value | None]) -> Any:
    """Lets Numba code call vector code. It takes 64-bit numbers, and returns an int64, or 0."""

    def typer(typing_context: Any, *kinds: Any) -> Any:
        def generate(context: Any, emit: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
            with emitting(emit):
                result = code(*map(Value, cgutils.unpack_tuple(emit, values[0])))
            return I64(0) if result is None else result.ir

        return types.int64(types.StarArgTuple.from_types(kinds)), generate

    return intrinsic(typer)


def _arithmetic(floats: str, integers: str, swap: bool = False) -> Callable[[Any, Any], Value]:
    def operate(left: Any, right: Any) -> Value:
        a, b = _alike(*((right, left) if swap else (left, right)))
        return Value(getattr(builder(), floats if a.is_float else integers)(a.ir, b.ir))

    return operate


def _comparison(symbol: str) -> Callable[[Any, Any], Any]:
    def compare(left: Any, right: Any) -> Value:
        a, b = _alike(left, right)
        emit = builder()
        if not a.is_float:  # 64-bit integers are indices; narrower ones are raw bits
            method = emit.icmp_signed if a.kind == I64 else emit.icmp_unsigned
        else:
            method = emit.fcmp_unordered if symbol == "!=" else emit.fcmp_ordered
        return Value(method(symbol, a.ir, b.ir))

    return compare


class Value:
    """A scalar, or a vector of them. Scalars and Python numbers broadcast."""

    __array_ufunc__ = None

    def __init__(self, value: ir.Value) -> None:
        self.ir = value
        self.is_vector = isinstance(value.type, ir.VectorType)
        self.kind = value.type.element if self.is_vector else value.type
        self.width = value.type.count if self.is_vector else 1
        self.is_float = not isinstance(self.kind, ir.IntType)

    __add__ = __radd__ = _arithmetic("fadd", "add")
    __mul__ = __rmul__ = _arithmetic("fmul", "mul")
    __sub__, __rsub__ = _arithmetic("fsub", "sub"), _arithmetic("fsub", "sub", swap=True)
    __truediv__, __rtruediv__ = _arithmetic("fdiv", ""), _arithmetic("fdiv", "", swap=True)
    __floordiv__, __mod__ = _arithmetic("", "udiv"), _arithmetic("", "urem")
    __and__ = __rand__ = _arithmetic("", "and_")
    __or__ = __ror__ = _arithmetic("", "or_")
    __xor__ = _arithmetic("", "xor")
    __lshift__, __rshift__ = _arithmetic("", "shl"), _arithmetic("", "lshr")
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("<", "<=", ">", ">="))
    __eq__, __ne__ = map(_comparison, ("==", "!="))

    def __neg__(self) -> Value:
        return Value(builder().fneg(self.ir)) if self.is_float else 0 - self

    def __invert__(self) -> Value:
        return Value(builder().not_(self.ir))

    def __abs__(self) -> Value:
        return _llvm("fabs", self)

    def __bool__(self) -> bool:
        raise TypeError("a value is not known while compiling: use when() or where()")

    def to(self, kind: ir.Type) -> Value:
        """The same number in another type. An integer type takes its whole part."""
        if kind == self.kind:
            return self
        emit = builder()
        if self.is_float and isinstance(kind, ir.IntType):
            convert = emit.fptosi
        elif self.is_float:
            convert = emit.fpext if _bits(kind) > _bits(self.kind) else emit.fptrunc
        elif not isinstance(kind, ir.IntType):
            convert = emit.sitofp
        else:
            convert = emit.zext if _bits(kind) > _bits(self.kind) else emit.trunc
        return Value(convert(self.ir, self._shaped(kind)))

    def view(self, kind: ir.Type) -> Value:
        """The same bits in another type."""
        return Value(builder().bitcast(self.ir, self._shaped(kind)))

    def _shaped(self, kind: ir.Type) -> ir.Type:
        return ir.VectorType(kind, self.width) if self.is_vector else kind


def _bits(kind: ir.Type) -> int:
    return kind.width if isinstance(kind, ir.IntType) else {F16: 16, F32: 32, F64: 64}[kind]


def type_name(kind: ir.Type) -> str:
    """How LLVM spells a type in the name of an intrinsic."""
    if isinstance(kind, ir.VectorType):
        return f"v{kind.count}{type_name(kind.element)}"
    return f"{'i' if isinstance(kind, ir.IntType) else 'f'}{_bits(kind)}"


def constant(number: Any, kind: ir.Type = I64) -> Value:
    if isinstance(number, Value):
        return number
    return Value(kind(int(number) if isinstance(kind, ir.IntType) else float(number)))


def splat(value: Value, width: int = LANES) -> Value:
    if value.is_vector:
        return value
    kind = ir.VectorType(value.kind, width)
    if isinstance(value.ir, ir.Constant):
        return Value(kind([value.ir] * width))
    first = builder().insert_element(kind(ir.Undefined), value.ir, I32(0))
    return Value(builder().shuffle_vector(first, first, ir.VectorType(I32, width)(None)))


def _alike(*operands: Any) -> list[Value]:
    kind = next((operand.kind for operand in operands if isinstance(operand, Value)), I64)
    values = [constant(operand, kind) for operand in operands]
    widths = [value.width for value in values if value.is_vector]
    return [splat(value, widths[0]) for value in values] if widths else values


def call(name: str, result: ir.Type, *arguments: ir.Value) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder().module, signature, name)
    return builder().call(function, arguments)


def _llvm(name: str, *operands: Any) -> Value:
    arguments = [value.ir for value in _alike(*operands)]
    kind = arguments[0].type
    return Value(call(f"llvm.{name}.{type_name(kind)}", kind, *arguments))


def fma(a: Any, b: Any, c: Any) -> Value:
    return _llvm("fmuladd", a, b, c)


def sqrt(value: Value) -> Value:
    return _llvm("sqrt", value)


def where(condition: Value | bool | None, yes: Any, no: Any) -> Any:
    """A condition of None is always true. With a bool this is plain Python."""
    if not isinstance(condition, Value):
        return yes if condition is None or condition else no
    a, b = _alike(yes, no)
    if condition.is_vector:
        a, b = splat(a, condition.width), splat(b, condition.width)
    return Value(builder().select(condition.ir, a.ir, b.ir))


def minimum(a: Any, b: Any) -> Value:
    return where(a < b, a, b)


def lane_bits(flags: Value) -> Value:
    return Value(builder().bitcast(flags.ir, ir.IntType(flags.width)))


def any_lane(flags: Value, at: Lanes | None = None) -> Value:
    if at is not None and (active := at.active) is not None:
        flags &= active
    return lane_bits(flags) != 0


def largest_lane(vector: Value) -> Value:
    return Value(
        call(f"llvm.vector.reduce.fmax.{type_name(vector.ir.type)}", vector.kind, vector.ir)
    )


def lane_sums(vectors: list[Value]) -> Value:
    """A vector of each given vector's sum. Their number, a power of two, changes no bits."""
    emit, values, span = builder(), [vector.ir for vector in vectors], LANES
    while span > 1:  # each of the original vectors is down to `span` lanes
        joined = len(values) > 1
        pairs = zip(values[::2], values[1::2], strict=True) if joined else [(values[0],) * 2]
        lanes = range(values[0].type.count * (1 + joined))
        halves = [[n for n in lanes if n % span * 2 // span == half] for half in (0, 1)]
        picks = [ir.VectorType(I32, len(half))(half) for half in halves]
        values = [emit.fadd(*(emit.shuffle_vector(*pair, p) for p in picks)) for pair in pairs]
        span //= 2
    return Value(values[0])


def shuffle(first: Value, second: Value, picks: Iterable[int]) -> Value:
    """Lanes of two vectors, whose numbers go on from the first to the second."""
    lanes = list(picks)
    return Value(
        builder().shuffle_vector(first.ir, second.ir, ir.VectorType(I32, len(lanes))(lanes))
    )


def joined(vectors: list[Value]) -> Value:
    """End to end. Their number is a power of two."""
    while len(vectors) > 1:
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [shuffle(a, b, range(2 * a.width)) for a, b in pairs]
    return vectors[0]


def transposed(rows: list[Value]) -> list[Value]:
    """Each square of 4 by 4 lanes in four vectors."""

    def pick(pair: list[Value], *square: int) -> Value:
        own = [lane % 4 + lane // 4 * LANES for lane in square]
        return shuffle(
            pair[0], pair[1], (first + lane for first in range(0, LANES, 4) for lane in own)
        )

    halves = [[pick(rows[n : n + 2], c, c + 4, c + 1, c + 5) for n in (0, 2)] for c in (0, 2)]
    return [pick(half, c, c + 1, c + 4, c + 5) for half in halves for c in (0, 2)]


def lane_numbers(width: int = LANES) -> Value:
    return Value(ir.VectorType(I32, width)(list(range(width))))


def in_lockstep(results: Iterable[Any]) -> list[Any]:
    """Lists what a generator computes, with the instructions for its items taken in turns.

    A core looks too few instructions ahead to overlap long chains that follow each other. The items
    must not store, or use each other's values.
    """
    block = builder().block
    found, ends = [], [len(block.instructions)]
    for result in results:
        found.append(result)
        ends.append(len(block.instructions))
    if builder().block is block:  # or else there were branches
        turns = zip_longest(*(block.instructions[a:b] for a, b in pairwise(ends)))
        block.instructions[ends[0] :] = [each for turn in turns for each in turn if each]
    return found


class Cell:
    """A variable."""

    def __init__(self, first: Any) -> None:
        first = constant(first)
        self._kind, self._slot = first.kind, cgutils.alloca_once(builder(), first.ir.type)
        self.value = first

    @property
    def value(self) -> Value:
        return Value(builder().load(self._slot))

    @value.setter
    def value(self, new: Any) -> None:
        builder().store(constant(new, self._kind).ir, self._slot)


def when(condition: Value) -> Any:
    """`with when(condition):` is an `if` at run time."""
    return builder().if_then(condition.ir)


def either(condition: Value) -> Iterator[bool]:
    """Compiles a `for` body twice: as the branch for True, and as that for False."""
    with builder().if_else(condition.ir) as branches:
        for taken, branch in zip((True, False), branches, strict=True):
            with branch:
                yield taken


def repeat(condition: Callable[[], Value]) -> Iterator[None]:
    """`for _ in repeat(condition):` is a `while` at run time."""
    emit = builder()
    head, body, end = (emit.append_basic_block(name) for name in ("while", "do", "done"))
    emit.branch(head)
    emit.position_at_end(head)
    emit.cbranch(condition().ir, body, end)
    emit.position_at_end(body)
    yield
    emit.branch(head).set_metadata("llvm.loop", _as_written(emit.module))
    emit.position_at_end(end)


def _as_written(module: ir.Module) -> ir.MDValue:
    """Loop metadata against unrolling and vectorizing, which would only add compile time."""
    hints = [["llvm.loop.unroll.disable"], ["llvm.loop.isvectorized", I32(1)]]
    operands = [module.add_metadata(hint) for hint in hints]
    node = ir.MDValue(module, operands, name=str(len(module.metadata)))
    node.operands = (node, *operands)
    return node


def loop(start: Any, stop: Any, step: Any = 1) -> Iterator[Value]:
    counter = Cell(start)
    for _ in repeat(lambda: counter.value < stop):
        index = counter.value
        yield index
        counter.value = index + step


class Lanes(NamedTuple):
    """The place of a vector in a run: `width` elements from `start`, or the first `limit`."""

    start: Value
    limit: Value | None = None  # at least 1
    width: int = LANES
    past_cache: bool = False  # for stores: they must be aligned, and a fence must follow

    def shifted(self, offset: Any) -> Lanes:
        return self._replace(start=self.start + offset)

    @property
    def active(self) -> Value | None:
        return None if self.limit is None else lane_numbers(self.width) < self.limit.to(I32)

    @property
    def whole(self) -> Lanes:
        """For stores to padded memory, which later loads find sooner if they are not masked."""
        return Lanes(self.start, width=self.width)


def vectors(length: Value, past_cache: Value | None = None) -> Iterator[Lanes]:
    """Compiles a `for` body for the whole vectors of a run, and again for its tail."""
    whole = length & -LANES
    for streaming in [False] if past_cache is None else either(past_cache):
        for start in loop(0, whole, LANES):
            yield Lanes(start, past_cache=streaming)
    with when(whole < length):
        yield Lanes(whole, length - whole)


def wide_vectors(length: Value, width: int) -> Iterator[Lanes]:
    """As `vectors`, but with several as one for as long as the run has room."""
    if width == LANES:
        yield from vectors(length)
        return
    whole = length & -width
    yield from (Lanes(start, width=width) for start in loop(0, whole, width))
    yield from (at.shifted(whole) for at in vectors(length - whole))


def short_vectors(length: Value) -> Iterator[Lanes]:
    """As `vectors`, with half the code and a little slower: for work outside the hot loops."""
    for start in loop(0, length, LANES):
        yield Lanes(start, minimum(length - start, LANES))
