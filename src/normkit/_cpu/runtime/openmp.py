"""A team on GNU OpenMP's own entry point, for programs that have not started Numba's threads.

Once Numba's layer over this runtime has run, it kills every forked child that launches parallel
code. A program whose workers do so would break as soon as its parent process called normkit.
"""

from __future__ import annotations

import ctypes
from typing import Any

import numba
from llvmlite import binding, ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from normkit._cpu.runtime.team import TEAM_SIGNATURE, job_cap, run_share
from normkit._cpu.simd.compile import OPTIONS, compiled
from normkit._cpu.simd.vector import I32, I64, Value, call, emitting, loop

_VOID = ir.VoidType()
_USED = ("GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads")


def gnu_runtime() -> Any:
    """The GNU OpenMP runtime that Numba binds to, if any. One that is already global wins."""
    try:
        from numba.np.ufunc import omppool
    except ImportError:
        return None
    if omppool.openmp_vendor != "GNU":
        return None
    loaded = ctypes.CDLL(None)
    return loaded if hasattr(loaded, "GOMP_parallel") else ctypes.CDLL(omppool.__file__)


def compiled_team(runtime: Any) -> Any:
    for name in _USED:
        address = ctypes.cast(getattr(runtime, name), ctypes.c_void_p).value
        binding.add_symbol(f"normkit_{name}", address)
    return compiled(numba.cfunc, _team, TEAM_SIGNATURE, **OPTIONS)


def _team(task: int, arguments: int, items: int, threads: int) -> None:
    _fork_and_join((task, arguments, items, threads))


@intrinsic
def _fork_and_join(typing_context: Any, work: Any) -> Any:
    def generate(context: Any, emit: ir.IRBuilder, signature: Any, values: Any) -> None:
        packed = cgutils.alloca_once_value(emit, values[0])
        member = ir.Function(emit.module, ir.FunctionType(_VOID, [packed.type]), "member")
        member.linkage = "internal"
        inner = ir.IRBuilder(member.append_basic_block())
        with emitting(inner):
            shared = [Value(v) for v in cgutils.unpack_tuple(inner, inner.load(member.args[0]))]
            own, present = (Value(call(f"normkit_{name}", I32)).to(I64) for name in _USED[1:])
            for thread in loop(own, shared[3], present):  # the runtime may grant fewer than asked
                run_share(shared, thread)
        inner.ret_void()
        with emitting(emit):
            cap = job_cap(Value(emit.extract_value(values[0], 1))).to(I32)
            call("normkit_GOMP_parallel", _VOID, member, packed, cap.ir, I32(0))

    return types.void(work), generate
