"""Kernels round to nearest and keep subnormal numbers, whatever mode their thread is in.

The mode belongs to a thread, and XLA and `torch.set_flush_denormal` change it on some. The error
bounds need the standard mode, and the bits must not depend on which thread took a task.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from normkit._cpu.simd.machine import ARM, X86
from normkit._cpu.simd.vector import I32, I64, VOID, Value, when
from normkit._cpu.simd.words import c_call, read, stack, word, write

_X86_FLAGS, _X86_STANDARD = 0x3F, 0x1F80  # in MXCSR: what has happened, and all traps masked


@contextmanager
def standard_floats() -> Iterator[None]:
    """Vector code. Reading the mode costs a few cycles, and it is written only if it differs."""
    if not (X86 or ARM):
        yield
        return
    before = _mode()
    standard = (before & _X86_FLAGS) | _X86_STANDARD if X86 else Value(I64(0))
    with when(before != standard):
        _set_mode(standard)
    yield
    with when(before != standard):
        _set_mode(before)


def _mode() -> Value:
    if ARM:
        return c_call("llvm.aarch64.get.fpcr", I64)
    place = stack(1)
    c_call("llvm.x86.sse.stmxcsr", VOID, Value(word(place, 0)))
    return read(place, 0).to(I32).to(I64)


def _set_mode(mode: Value) -> None:
    if ARM:
        c_call("llvm.aarch64.set.fpcr", VOID, mode)
    else:
        place = stack(1)
        write(place, 0, mode)
        c_call("llvm.x86.sse.ldmxcsr", VOID, Value(word(place, 0)))
