"""The task graphs over chunks that the norms are made of. Nothing here knows a norm."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeAlias

import dask.array as da
import numpy as np
from dask.base import tokenize
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Task, TaskRef

from normkit._dask.ranges import Rule

Chunks: TypeAlias = tuple[tuple[int, ...], ...]
MERGED = "normkit-merged-"  # begins the name of what `merged` gives
_FAN_IN = 4


def each_chunk(label: str, function: Callable[..., Any], dtype: Any, **arrays: Any) -> Any:
    """`function(**chunks)` for each chunk of the first array. An array of None is left out.

    The others have its rank, and along each axis as many chunks or one. With the dtype `object`, a
    chunk of the result may be anything.
    """
    given = {name: array for name, array in arrays.items() if array is not None}
    axes = tuple(range(next(iter(given.values())).ndim))
    return da.blockwise(
        partial(_by_name, function, tuple(given)),
        axes,
        *itertools.chain(*((array, axes) for array in given.values())),
        token=f"normkit-{label}",
        align_arrays=False,
        meta=np.empty((0,) * len(axes), dtype),
    )


def _by_name(function: Callable[..., Any], names: tuple[str, ...], *chunks: Any) -> Any:
    return _quietly(partial(function, **dict(zip(names, chunks, strict=True))))


def _quietly(function: Callable[..., Any], *arguments: Any) -> Any:
    with np.errstate(all="ignore"):  # as in the kernels, overflow gives inf and no warning
        return function(*arguments)


def picked(parts: Any, pick: Callable[[Any], Any], dtype: Any, chunks: Chunks | None = None) -> Any:
    """An array of what `pick` takes from each chunk. `chunks` may lack axes of size 1."""
    chunks = parts.chunks if chunks is None else chunks
    name = f"normkit-picked-{tokenize(parts.name, pick, dtype, chunks)}"
    tasks = [
        Task(key, _reshaped, pick, TaskRef(source), shape, dtype)
        for key, source, shape in zip(
            keys_of(name, map(len, chunks)),
            keys_of(parts.name, parts.numblocks),
            itertools.product(*chunks),
            strict=True,
        )
    ]
    return _array(name, tasks, parts, chunks, dtype)


def _reshaped(pick: Callable[[Any], Any], part: Any, shape: tuple[int, ...], dtype: Any) -> Any:
    with np.errstate(all="ignore"):
        return np.asarray(pick(part), dtype).reshape(shape)


def merged(
    parts: Any,
    take: Callable[[Any], Any] | None,
    rule: Rule,
    owners: Sequence[Sequence[int]],
    chunks: Chunks,
) -> Any:
    """Merges the chunks with one owner, or what `take` takes from them, in a fixed tree.

    `owners` has, along each axis, the number of the result's chunk that each chunk belongs to.
    """
    token = tokenize(parts.name, take, rule, owners)
    name, members = MERGED + token, defaultdict(list)
    tasks: list[Task] = []

    def added(label: str, function: Callable[..., Any], *sources: Any) -> Any:
        key = f"normkit-{label}-{token}", len(tasks)
        tasks.append(Task(key, _quietly, function, *map(TaskRef, sources)))
        return key

    for key, owner in zip(
        keys_of(parts.name, parts.numblocks), itertools.product(*owners), strict=True
    ):
        members[owner].append(added("take", take, key) if take else key)
    for owner, keys in members.items():
        while len(keys) > 1:
            starts = range(0, len(keys), _FAN_IN)
            keys = [added("merge", rule.merge, *keys[start : start + _FAN_IN]) for start in starts]
        tasks.append(Task((name, *owner), _quietly, rule.settle, TaskRef(keys[0])))
    return _array(name, tasks, parts, chunks, object)


def keys_of(name: str, numblocks: Any) -> Iterator[tuple[Any, ...]]:
    return itertools.product([name], *map(range, numblocks))


def _array(name: str, tasks: list[Any], source: Any, chunks: Chunks, dtype: Any) -> Any:
    graph = HighLevelGraph.from_collections(name, {task.key: task for task in tasks}, [source])
    return da.Array(graph, name, chunks, meta=np.empty((0,) * len(chunks), dtype))
