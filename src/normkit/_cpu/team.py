"""Shares a kernel's tasks among threads.

All kernels hand their tasks, as function pointers, to one small `parallel=True` function. So each
kernel is compiled once for serial and parallel use, and small calls never start Numba's threads.
"""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba import prange
from numba.core import cgutils, types
from numba.extending import intrinsic

from normkit._cpu.memory import fence
from normkit._cpu.vector import I64, Value, either, emitting, loop

# task(arguments, first item, last item, thread), and team(task, arguments, items, threads)
_FUNCTION = ir.FunctionType(ir.VoidType(), [I64] * 4)
TEAM_SIGNATURE = types.void(*[types.int64] * 4)


def team(task: int, arguments: int, items: int, threads: int) -> None:
    for number in prange(threads):
        thread = types.int64(number)
        _run(task, arguments, items * thread // threads, items * (thread + 1) // threads, thread)
        fence_stores()


@intrinsic
def _run(typing_context: Any, task: Any, arguments: Any, first: Any, last: Any, thread: Any) -> Any:
    def generate(context: Any, emit: ir.IRBuilder, signature: Any, values: Any) -> None:
        emit.call(emit.inttoptr(values[0], _FUNCTION.as_pointer()), values[1:])

    return types.void(*[types.int64] * 5), generate


@intrinsic
def fence_stores(typing_context: Any) -> Any:
    def generate(context: Any, emit: ir.IRBuilder, signature: Any, values: Any) -> None:
        with emitting(emit):
            fence()

    return types.void(), generate


@intrinsic
def share(
    typing_context: Any, team: Any, threads: Any, items: Any, function: Any, arguments: Any
) -> Any:
    """Call `function(*arguments, item, thread)` for each item, on up to `threads` threads."""
    called = typing_context.resolve_function_type(function, (*arguments, *[types.int64] * 2), {})

    def generate(context: Any, emit: ir.IRBuilder, signature: Any, values: Any) -> None:
        team, threads, items, _, arguments = values
        packed = cgutils.alloca_once_value(emit, arguments)

        task = ir.Function(emit.module, _FUNCTION, emit.module.get_unique_name("task"))
        task.linkage = "internal"
        task.attributes.add("noinline")
        inner = ir.IRBuilder(task.append_basic_block())
        address, first, last, thread = task.args
        with emitting(inner):
            given = cgutils.unpack_tuple(inner, inner.load(inner.inttoptr(address, packed.type)))
            for item in loop(Value(first), Value(last)):
                _call(context, inner, function, called, (*given, item.ir, thread))
        inner.ret_void()

        with emitting(emit):
            address = emit.ptrtoint(packed, I64)
            for parallel in either((Value(threads) > 1) & (Value(items) > 1)):
                if parallel:
                    start = emit.inttoptr(team, _FUNCTION.as_pointer())
                    emit.call(start, [emit.ptrtoint(task, I64), address, items, threads])
                else:
                    emit.call(task, [address, I64(0), items, I64(0)])

    return types.void(types.int64, types.int64, types.int64, function, arguments), generate


def _call(context: Any, emit: ir.IRBuilder, function: Any, signature: Any, values: Any) -> None:
    if isinstance(function, types.Dispatcher):
        # Kernels raise nothing, and a task has no way to pass an exception on.
        compiled = function.dispatcher.get_compile_result(signature)
        context.add_linking_libs([compiled.library])
        context.call_internal_no_propagate(emit, compiled.fndesc, signature, values)
    else:
        context.get_function(function, signature)(emit, values)
