"""The one way into a CPU kernel, from Python, from XLA and from users' own `@njit` code."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache

import numba
import numpy as np

from normkit._cpu.kernels.job import HEAD, MOST_BUFFERS
from normkit._cpu.runtime.floats import standard_floats
from normkit._cpu.simd.compile import OPTIONS, compiled
from normkit._cpu.simd.vector import I32, Value, vector_function
from normkit._cpu.simd.words import c_call, copy, read, stack, word, write
from normkit._native.objects import forever


def launch(kernel: Value, head: Value, buffers: Value, **call: Value) -> Value:
    """Vector code that puts a job together, runs the kernel on it, and gives what that returns.

    `head` is the address of what `pack_head` made, and `call` replaces some of its words.
    `buffers` is that of MOST_BUFFERS words, which begin with the addresses of the operands.
    """
    job, result = stack(len(HEAD) + MOST_BUFFERS), stack(2)
    copy(job, head, len(HEAD))
    copy(job + 8 * len(HEAD), buffers, MOST_BUFFERS)
    for name, value in call.items():
        write(job, HEAD[name], value)
    # Numba's convention: the result, an exception, and then the arguments.
    with standard_floats():
        c_call(kernel, I32, *map(Value, (word(result, 0), word(result, 1), word(job, 0))))
    return read(result, 0)


def address_of(words: bytes | None) -> int:
    return np.frombuffer(words, np.uint8).ctypes.data if words else 0


@cache
def launch_function() -> Callable[..., int]:
    """`launch(kernel, head, buffers, seed, scratch, tally)` for Python. It releases the GIL."""
    signature = numba.int64(*[numba.uint64] * 6)
    return forever(compiled(numba.cfunc, _from_python, signature, **OPTIONS)).ctypes


def _from_python(kernel: int, head: int, buffers: int, seed: int, scratch: int, tally: int) -> int:
    return _launch(kernel, head, buffers, seed, scratch, tally)


@vector_function
def _launch(
    kernel: Value, head: Value, buffers: Value, seed: Value, scratch: Value, tally: Value
) -> Value:
    return launch(kernel, head, buffers, seed=seed, scratch=scratch, tally=tally)
