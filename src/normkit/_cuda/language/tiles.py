"""Tiles as Numba types, lowered to LLVM vectors, and their operators."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba.cuda import types
from numba.cuda.core.imputils import lower_constant
from numba.cuda.descriptor import cuda_target
from numba.cuda.extending import lower_builtin, models, register_model, typeof_impl
from numba.cuda.typing.templates import AbstractTemplate, infer, infer_global, signature

BOOL = np.dtype(bool)
I1, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 16, 32, 64))
F32, F64 = ir.FloatType(), ir.DoubleType()
Shape = tuple[int, int]


def element_type(dtype: np.dtype) -> ir.Type:
    if dtype.kind == "f":
        return F64 if dtype.itemsize == 8 else F32
    return I1 if dtype == BOOL else ir.IntType(8 * dtype.itemsize)


class TileType(types.Type):
    def __init__(self, dtype: np.dtype, shape: Shape) -> None:
        self.dtype, self.shape = dtype, shape
        self.llvm = ir.VectorType(element_type(dtype), shape[0] * shape[1])
        super().__init__(f"Tile({dtype}, {shape})")


class PackedType(types.Type):
    """A tile as it came from memory, in registers of 16, 32 or 64 bits."""

    def __init__(self, stored: np.dtype, tile: TileType, words: ir.VectorType) -> None:
        self.stored, self.tile, self.llvm = stored, tile, words
        super().__init__(f"Packed({stored}, {tile}, {words})")


class PointerType(types.Type):
    """Global memory. What is `streamed` bypasses L1, which then keeps the weights."""

    def __init__(self, dtype: np.dtype, streamed: bool) -> None:
        self.dtype, self.streamed, self.llvm = dtype, streamed, I64
        super().__init__(f"Pointer({dtype}, {streamed})")


@register_model(TileType)
@register_model(PackedType)
@register_model(PointerType)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, kind.llvm)


@dataclass(frozen=True, eq=False)
class Constant:
    values: np.ndarray


@typeof_impl.register(Constant)
def _type_constant(constant: Constant, context: Any) -> TileType:
    return TileType(constant.values.dtype, constant.values.shape)


@lower_constant(TileType)
def _lower_constant(context: Any, builder: Any, kind: TileType, constant: Constant) -> ir.Emitted:
    return kind.llvm([kind.llvm.element(value) for value in constant.values.ravel().tolist()])


class Emitted(NamedTuple):
    type: Any
    llvm: Any


class Emitter(ir.IRBuilder):
    """What a primitive gets as its first argument."""

    def ptx(
        self,
        text: str,
        result: Any,
        *operands: Any,
        initial: Sequence[Any] = (),
        volatile: bool = False,
    ) -> Any:
        """Inline PTX. `result` is the outputs' type or list of types. They start as `initial`."""
        letters = {I16: "h", I32: "r", I64: "l", F32: "f", F64: "d"}
        outputs = result if isinstance(result, list) else [result]
        constraints = [f"={letters[kind]}" for kind in outputs]
        constraints += [letters[operand.type] for operand in operands]
        constraints += map(str, range(len(initial)))
        operands += tuple(initial)
        returned = ir.LiteralStructType(outputs) if outputs else ir.VoidType()
        returned = outputs[0] if len(outputs) == 1 else returned
        kind = ir.FunctionType(returned, [operand.type for operand in operands])
        call = self.asm(kind, text, ",".join(constraints), operands, volatile)
        if not isinstance(result, list):
            return call
        return (
            [call]
            if len(outputs) == 1
            else [self.extract_value(call, i) for i in range(len(outputs))]
        )

    def each(self, instruction: str, *vectors: Any) -> Any:
        """One floating-point instruction on every element."""
        element = vectors[0].type.element
        registers = ", ".join(f"${i}" for i in range(len(vectors) + 1))
        text = f"{instruction}.f{64 if element == F64 else 32} {registers};"
        operands = zip(*map(self.elements, vectors), strict=True)
        return self.vector([self.ptx(text, element, *each) for each in operands])

    def elements(self, vector: Any) -> list[Any]:
        return [self.extract_element(vector, I32(i)) for i in range(vector.type.count)]

    def vector(self, elements: Sequence[Any]) -> Any:
        vector = ir.VectorType(elements[0].type, len(elements))(ir.Undefined)
        for i, element in enumerate(elements):
            vector = self.insert_element(vector, element, I32(i))
        return vector

    def pick(self, vector: Any, indices: Any) -> Any:
        indices = np.ravel(indices).tolist()
        mask = ir.VectorType(I32, len(indices))([I32(i) for i in indices])
        return self.shuffle_vector(vector, vector.type(ir.Undefined), mask)

    def convert(self, value: Any, source: np.dtype, target: np.dtype) -> Any:
        """A scalar or vector in another dtype."""
        kind = element_type(target)
        if isinstance(value.type, ir.VectorType):
            kind = ir.VectorType(kind, value.type.count)
        if kind == value.type:
            return value
        grows = source == BOOL or target.itemsize > source.itemsize
        if source.kind == "f":
            shrink = self.fptrunc if target.kind == "f" else self.fptosi
            return (self.fpext if grows and target.kind == "f" else shrink)(value, kind)
        if target.kind == "f":
            return (self.sitofp if source.kind == "i" else self.uitofp)(value, kind)
        return ((self.sext if source.kind == "i" else self.zext) if grows else self.trunc)(
            value, kind
        )

    def spread(self, value: Emitted, kind: TileType) -> Any:
        """A scalar or tile as a vector of this type."""
        if not isinstance(value.type, TileType):
            scalar = self.convert(value.llvm, np.dtype(str(value.type)), kind.dtype)
            return self.pick(self.vector([scalar]), [0] * kind.llvm.count)
        vector = self.convert(value.llvm, value.type.dtype, kind.dtype)
        if value.type.shape == kind.shape:
            return vector
        return self.pick(vector, np.broadcast_to(indices(value.type), kind.shape))

    def map(self, function: Callable[..., Any], tile: Emitted) -> Emitted:
        return Emitted(tile.type, self.vector([function(x) for x in self.elements(tile.llvm)]))


def indices(kind: TileType) -> np.ndarray:
    return np.arange(kind.llvm.count).reshape(kind.shape)


def common_shape(*values: Emitted) -> Any:
    return np.broadcast_shapes(*(v.type.shape for v in values if isinstance(v.type, TileType)))


def common_type(*values: Emitted) -> TileType:
    dtypes = {value.type.dtype for value in values if isinstance(value.type, TileType)}
    if len(dtypes) > 1 and any(dtype.kind != "i" for dtype in dtypes):
        raise TypeError(f"tiles of {dtypes} meet without a cast")
    return TileType(np.result_type(*dtypes), common_shape(*values))


def _register(key: Any, emit: Callable[..., Emitted | None], *patterns: tuple[Any, ...]) -> None:
    """Type a call by emitting it once into a scratch function, so that one definition serves."""

    @functools.cache
    def result_type(arguments: tuple[Any, ...]) -> Any:
        kinds = [cuda_target.target_context.get_value_type(kind) for kind in arguments]
        scratch = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), kinds), "scratch")
        result = emit(Emitter(scratch.append_basic_block()), *map(Emitted, arguments, scratch.args))
        return types.none if result is None else result.type

    class Template(AbstractTemplate):
        def generic(self, arguments: tuple[Any, ...], keywords: Any) -> Any:
            if patterns and not any(isinstance(a, TileType | PointerType) for a in arguments):
                return None
            arguments = tuple(types.unliteral(argument) for argument in arguments)
            return signature(result_type(arguments), *arguments)

    Template.key = staticmethod(key)
    infer_global(key, types.Function(infer(Template)))

    def lower(context: Any, builder: Any, call: Any, arguments: Any) -> Any:
        emitter = Emitter(builder.block)
        result = emit(emitter, *map(Emitted, call.args, arguments))
        builder.position_at_end(emitter.block)
        return context.get_dummy_value() if result is None else result.llvm

    for pattern in patterns or [(types.VarArg(types.Any),)]:
        lower_builtin(key, *pattern)(lower)


def primitive(emit: Callable[..., Emitted | None]) -> Any:
    _register(emit, emit)
    return emit


def _arithmetic(floating: str, integer: str, e: Emitter, a: Emitted, b: Emitted) -> Emitted:
    if isinstance(a.type, PointerType):
        offset = e.elements(e.spread(b, TileType(np.dtype(np.int64), (1, 1))))[0]
        return Emitted(a.type, e.add(a.llvm, e.mul(offset, I64(a.type.dtype.itemsize))))
    kind = common_type(a, b)
    instruction = getattr(e, floating if kind.dtype.kind == "f" else integer)
    return Emitted(kind, instruction(e.spread(a, kind), e.spread(b, kind)))


def _comparison(symbol: str, e: Emitter, a: Emitted, b: Emitted) -> Emitted:
    kind = common_type(a, b)
    compare = e.icmp_signed if kind.dtype.kind == "i" else e.icmp_unsigned
    if kind.dtype.kind == "f":
        compare = e.fcmp_unordered if symbol == "!=" else e.fcmp_ordered
    return Emitted(
        TileType(BOOL, kind.shape), compare(symbol, e.spread(a, kind), e.spread(b, kind))
    )


def _invert(e: Emitter, tile: Emitted) -> Emitted:
    return Emitted(tile.type, e.xor(tile.llvm, e.spread(Emitted(types.boolean, I1(1)), tile.type)))


def _register_operators() -> None:
    scalars = (types.Number, types.Boolean)
    pairs = [(TileType, TileType), (PointerType, types.Any)]
    pairs += [(TileType, scalar) for scalar in scalars] + [(scalar, TileType) for scalar in scalars]
    for key, floating, integer in [
        (operator.add, "fadd", "add"),
        (operator.sub, "fsub", "sub"),
        (operator.mul, "fmul", "mul"),
        (operator.truediv, "fdiv", ""),
        (operator.and_, "", "and_"),
        (operator.or_, "", "or_"),
        (operator.xor, "", "xor"),
        (operator.rshift, "", "lshr"),
    ]:
        _register(key, functools.partial(_arithmetic, floating, integer), *pairs)
    for name, symbol in dict(lt="<", le="<=", gt=">", ge=">=", eq="==", ne="!=").items():
        _register(getattr(operator, name), functools.partial(_comparison, symbol), *pairs)
    _register(operator.invert, _invert, (TileType,))
    _register(abs, lambda e, tile: Emitted(tile.type, e.each("abs", tile.llvm)), (TileType,))


_register_operators()
