"""The primitives under NUMBA_ENABLE_CUDASIM=1, where a tile is a NumPy array."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

Function = TypeVar("Function", bound=Callable[..., Any])

_ATOMIC = threading.Lock()

where = np.where
maximum = np.fmax


def device(function: Function) -> Function:
    """Let kernels call this function."""
    return function


def constant(values: ArrayLike, dtype: DTypeLike) -> Any:
    """A tile for kernels to close over."""
    tile = np.array(values, dtype, ndmin=2)
    tile.flags.writeable = False
    return tile


def cast(tile: Any, like: Any) -> Any:
    return tile.astype(like.dtype)


def fma(a: Any, b: Any, c: Any) -> Any:
    """a * b + c, which no compiler rounds in another way."""
    return (np.multiply(a, b, dtype=float) + c).astype(np.result_type(a, b, c))


def moved(buffers: Any, steps: tuple[int, ...], times: Any) -> Any:
    """A named tuple with each field moved by so many of its steps. Absent pointers stay so."""
    return buffers._make(
        field if isinstance(field, Pointer) and not present(field) else field + step * times.item()
        for field, step in zip(buffers, steps, strict=True)
    )


def reciprocal(tile: Any) -> Any:
    """Within an ulp or two, for normal numbers only; as is `rsqrt`."""
    return 1 / tile


def rsqrt(tile: Any) -> Any:
    return 1 / np.sqrt(tile)


def unit_scale(tile: Any) -> Any:
    """The power of two that takes each magnitude nearest to [1, 2), and has a normal inverse."""
    limits = np.finfo(tile.dtype)
    clipped = np.fmin(np.maximum(abs(tile), limits.tiny), 1 / limits.tiny)
    return np.ldexp(np.ones_like(tile), 1 - np.frexp(clipped)[1])


def as_exponent(tile: Any) -> Any:
    """The floats whose exponents are these ones' last bits."""
    return (tile.view(f"u{tile.itemsize}") << np.finfo(tile.dtype).nmant).view(tile.dtype)


def bits(tile: Any) -> Any:
    """Floats as unsigned integers."""
    return tile.view(f"u{tile.itemsize}")


def high_product(tile: Any, factor: int, shift: int) -> Any:
    """tile * factor >> (63 + shift), for a tile that is not negative and an unsigned factor."""
    return (tile.astype(object) * (factor % 2**64) >> (63 + shift)).astype(tile.dtype)


def advance(counter: int, by: int) -> int:
    """counter + by, in a way that keeps the compiler from unrolling a loop."""
    return counter + by


def stack(upper: Any, lower: Any) -> Any:
    return np.concatenate((upper, lower))


def unstack(tile: Any) -> Any:
    """The upper and the lower chunks, of a tile or of each tile in a tuple."""
    if isinstance(tile, tuple):
        return tuple(zip(*map(unstack, tile), strict=True))
    return tile[: len(tile) // 2], tile[len(tile) // 2 :]


def _pairwise(combine: Any, terms: Any) -> Any:
    while len(terms) > 1:
        half = len(terms) // 2
        terms = np.concatenate((combine(terms[:half], terms[half : 2 * half]), terms[2 * half :]))
    return terms


def _fold(combine: Any, tile: Any, like: Any) -> Any:
    if like.shape[0] == 1:
        tile = _pairwise(combine, tile)
    return _pairwise(combine, tile.T).T if like.shape[1] == 1 else tile


def fold_sum(tile: Any, like: Any) -> Any:
    """Sums, mostly pairwise, over the axes on which `like` has size 1."""
    return _fold(np.add, tile, like)


def fold_max(tile: Any, like: Any) -> Any:
    return _fold(np.fmax, tile, like)


def any_of(tile: Any) -> Any:
    return bool(tile.any())


@dataclass(frozen=True)
class Pointer:
    address: int
    dtype: np.dtype

    def __add__(self, offset: Any) -> Pointer:
        return replace(self, address=self.address + np.asarray(offset).item() * self.dtype.itemsize)

    def select(self, at: Any, valid: Any, lanes: int) -> tuple[Any, Any, Any]:
        """The memory, which elements of the tile are valid, and their indices."""
        index, valid = np.broadcast_arrays(at + np.arange(lanes), valid)
        index = index[valid]
        size = (int(index.max()) + 1) * self.dtype.itemsize if index.size else 0
        memory: Any = (ctypes.c_byte * size).from_address(self.address) if size else bytearray()
        return np.frombuffer(memory, self.dtype), valid, index


def present(pointer: Any) -> Any:
    return pointer.address != 0


def fetch(pointer: Any, at: Any, valid: Any, fill: Any) -> Any:
    """Start a load that `unpack` finishes: `fill` where not valid, and of its dtype.

    If `at` has one lane, each chunk is an aligned run as wide as `fill`. Else this gathers.
    """
    memory, valid, index = pointer.select(at, valid, fill.shape[1] if at.shape[1] == 1 else 1)
    tile = np.full(valid.shape, fill.flat[0])
    tile[valid] = memory[index]
    return tile


def prefetch(pointer: Any, at: Any, valid: Any) -> None:
    """Bring these chunks into L2."""


def unpack(fetched: Any) -> Any:
    return fetched


def afresh(fetched: Any) -> Any:
    """The same, but the compiler unpacks it again and does not keep the wider values."""
    return fetched


load = fetch


def store(pointer: Any, at: Any, valid: Any, tile: Any) -> None:
    memory, valid, index = pointer.select(at, valid, tile.shape[1] // at.shape[1])
    memory[index] = tile[valid]


def add_atomically(pointer: Any, at: Any, valid: Any, word: Any) -> None:
    """For one uint32."""
    with _ATOMIC:
        store(pointer, at, valid, load(pointer, at, valid, word) + word)


def as_stored(pointer: Any, tile: Any) -> Any:
    """The tile, rounded to the pointer's dtype."""
    return tile.astype(pointer.dtype).astype(tile.dtype)


def _self() -> Any:
    return threading.current_thread()


def thread() -> Any:
    np.seterr(all="ignore")  # for this simulated thread only: a GPU does not warn
    return np.full((1, 1), _self().threadIdx.x, np.int32)


def block() -> Any:
    return np.full((1, 1), _self().blockIdx.x, np.int64)


def barrier() -> None:
    _self().syncthreads()


def _of_block(name: Any, new: Any) -> Any:
    return vars(_self()._manager).setdefault(name, new)


def write_shared(offset: int, slot: Any, valid: Any, tile: Any) -> None:
    """Write a tile to shared memory. Slots begin at a byte offset, and take room 32 at a time."""
    if np.all(valid):
        _of_block("shared", {})[offset, slot.item()] = tile


def read_shared(offset: int, slot: Any, valid: Any, like: Any) -> Any:
    """Read such a slot; 0 if not valid."""
    return _of_block("shared", {})[offset, slot.item()] if np.all(valid) else np.zeros_like(like)


def add_shared(offset: int, slot: Any, tile: Any) -> None:
    """slot += tile, an element at a time, which takes no registers."""
    write_shared(offset, slot, True, read_shared(offset, slot, True, tile) + tile)


def named_barrier(number: Any, threads: int) -> None:
    """Wait for this many threads, in whole warps. Numbers go from 1 to 15."""
    _of_block(f"barrier{number.item()}", threading.Barrier(threads)).wait(timeout=60)


def _from_warp(value: Any) -> list[Any]:
    """Every lane's value. Two lists alternate, so that one wait is enough."""
    me = _self()
    warp, lane = divmod(me.threadIdx.x, 32)
    meeting, lists = _of_block(f"warp{warp}", (threading.Barrier(32), ([0] * 32, [0] * 32)))
    me.turn = 1 - getattr(me, "turn", 0)
    lists[me.turn][lane] = value
    meeting.wait(timeout=60)
    return lists[me.turn]


def _across_warp(combine: Any, tile: Any, lanes: int) -> Any:
    if not lanes:
        return tile
    mine = _self().threadIdx.x % 32
    terms = [term for lane, term in enumerate(_from_warp(tile)) if not (lane ^ mine) & ~lanes]
    return _pairwise(combine, np.array(terms))[0]


def warp_sum(tile: Any, lanes: int) -> Any:
    """The sum over the threads whose lane differs from this one's only in the bits of `lanes`."""
    return _across_warp(np.add, tile, lanes)


def warp_total(word: Any) -> Any:
    """The sum of all threads' one uint32."""
    return _across_warp(np.add, word, 31)


def warp_max(tile: Any, lanes: int) -> Any:
    return _across_warp(np.fmax, tile, lanes)


def warp_any(tile: Any) -> Any:
    return any(_from_warp(tile.any()))
