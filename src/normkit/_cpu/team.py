"""Shares a kernel's tasks among threads.

All kernels hand their tasks, as function pointers, to a team, such as the small `parallel=True`
function here. So a kernel is compiled once for serial and parallel use, and small calls start no
threads.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from numba import prange
from numba.core import cgutils, types
from numba.extending import intrinsic

from normkit._cpu.job import CALL, SETTINGS
from normkit._cpu.memory import fence
from normkit._cpu.objects import word
from normkit._cpu.vector import I32, I64, Value, builder, call, either, emitting, loop, minimum

# task(arguments, first item, last item, thread), and team(task, arguments, items, threads)
_FUNCTION = ir.FunctionType(ir.VoidType(), [I64] * 4)
TEAM_SIGNATURE = types.void(*[types.int64] * 4)


def team(task: int, arguments: int, items: int, threads: int) -> None:
    outside = _limit_pool(arguments)
    for thread in prange(threads):
        _run(task, arguments, items, threads, thread)
    _set_pool_size(outside)


def job_cap(arguments: Value) -> Value:
    """How many threads to start.

    Fewer would do for a small job, but OpenMP ends and restarts threads as the count changes.
    """
    job = Value(builder().load(word(arguments, 0)))
    return Value(builder().load(word(job, [*SETTINGS, *CALL].index("cap"))))


def run_share(work: Sequence[Value], thread: Value) -> None:
    """One thread's items. `work` is the team's arguments."""
    task, arguments, items, threads = work
    first, last = items * thread // threads, items * (thread + 1) // threads
    function = builder().inttoptr(task.ir, _FUNCTION.as_pointer())
    builder().call(function, [value.ir for value in (arguments, first, last, thread)])
    fence()


@intrinsic
def _limit_pool(typing_context: Any, arguments: Any) -> Any:
    """Lower this thread's Numba thread count to the job's cap, and return what it was."""

    def generate(context: Any, emit: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        with emitting(emit):
            cap = job_cap(Value(values[0]))
            before = Value(call("get_num_threads", I64)).to(I32).to(I64)
            call("set_num_threads", ir.VoidType(), minimum(cap, before).to(I32).ir)
        return before.ir

    return types.int64(types.int64), generate


@intrinsic
def _set_pool_size(typing_context: Any, count: Any) -> Any:
    def generate(context: Any, emit: ir.IRBuilder, signature: Any, values: Any) -> None:
        with emitting(emit):
            call("set_num_threads", ir.VoidType(), emit.trunc(values[0], I32))

    return types.void(types.int64), generate


@intrinsic
def _run(context: Any, task: Any, arguments: Any, items: Any, threads: Any, thread: Any) -> Any:
    def generate(context: Any, emit: ir.IRBuilder, signature: Any, values: Any) -> None:
        with emitting(emit):
            run_share([Value(value) for value in values[:4]], Value(values[4]))

    return types.void(*[types.int64] * 5), generate


@intrinsic
def fence_stores(typing_context: Any) -> Any:
    def generate(context: Any, emit: ir.IRBuilder, signature: Any, values: Any) -> None:
        with emitting(emit):
            fence()

    return types.void(), generate


@intrinsic
def share(context: Any, team: Any, threads: Any, items: Any, function: Any, arguments: Any) -> Any:
    """Call `function(*arguments, item, thread)` for each item, on up to `threads` threads.

    The job is the first of the arguments, where a team can find it.
    """
    return _share(False, context, function, arguments)


@intrinsic
def revisit(
    context: Any, team: Any, threads: Any, items: Any, function: Any, arguments: Any
) -> Any:
    """`share` for a second pass. Each thread goes backwards, from what is still in its cache."""
    return _share(True, context, function, arguments)


def _share(backwards: bool, typing_context: Any, function: Any, arguments: Any) -> Any:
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
            for number in loop(Value(first), Value(last)):
                item = Value(first) + Value(last) - 1 - number if backwards else number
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
