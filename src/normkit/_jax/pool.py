"""A team for the CPU kernels on XLA's own threads, so that no second pool competes with them."""

from __future__ import annotations

from functools import cache
from typing import Any

import numba
from llvmlite import binding

from normkit._cpu.kernels.tasks import TEAM_SIGNATURE, job_word
from normkit._cpu.runtime import chunks
from normkit._cpu.simd.compile import OPTIONS, compiled
from normkit._cpu.simd.vector import Value, vector_function
from normkit._cpu.simd.words import Record, symbol
from normkit._native import xla
from normkit._native.objects import forever


@cache
def xla_team() -> Any:
    """Its job's `pool` is XLA's call frame. Code from the disk cache finds the rest by name."""
    helper = forever(compiled(numba.cfunc, _helper, numba.void(numba.int64), **OPTIONS))
    binding.add_symbol("normkit_xla_helper", helper.address)
    return forever(compiled(numba.cfunc, _team, TEAM_SIGNATURE, **OPTIONS))


def _team(task: int, arguments: int, items: int, threads: int) -> None:
    _lead(task, arguments, items, threads)


def _helper(block: int) -> None:
    _help(block)


@vector_function
def _lead(task: Value, arguments: Value, items: Value, threads: Value) -> None:
    frame = Record(xla.CallFrame, job_word(arguments, "pool"))

    def schedules(block: Value, thread: Value) -> Value:
        return xla.succeeds(frame, "pool_schedule", task=symbol("normkit_xla_helper"), data=block)

    chunks.lead(task, arguments, items, threads, schedules)


@vector_function
def _help(block: Value) -> None:
    chunks.assist(block, chunks.next_thread(block))
