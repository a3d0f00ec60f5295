"""Reads chunks once for each pass. Dask would keep them all in memory from one pass to the next.

`dask.graph_manipulation.bind` is made for this, but it breaks the graphs of slices and rechunks.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from typing import Any

import dask.array as da
import numpy as np
from dask._task_spec import convert_legacy_graph
from dask.base import clone_key, tokenize
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.task_spec import Alias, DataNode, Task, TaskRef

from normkit._cpu.runtime.marks import checksum
from normkit._dask.graphs import MERGED, each_chunk, keys_of


def reread(arrays: dict[str, Any], after: Sequence[Any]) -> dict[str, Any]:
    """The arrays by tasks of their own, which start once their chunks of `after` are there."""
    graph = HighLevelGraph.merge(*(array.dask for array in arrays.values()))
    outputs = {array.name for array in arrays.values()}
    renamed = cache(partial(clone_key, seed=tokenize(sorted(outputs), after)))

    def copy_of(key: Any) -> Any:
        return (renamed(key[0]), *key[1:]) if isinstance(key, tuple) else renamed(key)

    copies = _copies(convert_legacy_graph(graph.to_dict()), arrays.values(), copy_of, after)
    made = {}
    for name, layer in graph.layers.items():
        tasks = {copy_of(key): Alias(copy_of(key), key) for key in layer if name in outputs}
        if tasks := tasks | {task.key: task for key in layer for task in copies.get(key, ())}:
            made[renamed(name)] = MaterializedLayer(tasks, layer.annotations)

    layer_of = {key: name for name, layer in {**graph.layers, **made}.items() for key in layer}
    layer_of |= {key: each.name for each in after for key in keys_of(each.name, each.numblocks)}
    needs = {
        name: {layer_of.get(key, name) for task in layer.values() for key in task.dependencies}
        - {name}
        for name, layer in made.items()
    }
    graph = HighLevelGraph.merge(graph, *(each.dask for each in after))
    graph = HighLevelGraph({**graph.layers, **made}, {**graph.dependencies, **needs})
    # Layers that are no longer needed would keep Dask from fusing the ones that they refer to.
    return {
        name: da.Array(graph.cull_layers([new := renamed(each.name)]), new, each.chunks, meta=each)
        for name, each in arrays.items()
    }


def _copies(
    nodes: dict[Any, Any], arrays: Iterable[Any], copy_of: Callable[[Any], Any], after: Any
) -> dict[Any, list[Any]]:
    """What replaces each task behind the arrays' chunks, by its key."""

    @cache
    def is_copied(key: Any) -> bool:
        node = nodes.get(key)  # a future has none
        if node is None or isinstance(node, DataNode):
            return False
        if isinstance(key, tuple) and str(key[0]).startswith(MERGED):  # a whole pass's work
            return False
        # What follows the barrier of a shuffle between workers can run only once.
        return not any(nodes[each].block_fusion for each in node.dependencies if each in nodes)

    copies = {}
    for array in arrays:
        for output in filter(is_copied, keys_of(array.name, array.numblocks)):
            pending, awaited = [output], [_chunk_at(each, output[1:]) for each in after]
            while pending:
                if (key := pending.pop()) not in copies:
                    node = nodes[key]
                    sources = {each: copy_of(each) for each in node.dependencies if is_copied(each)}
                    copies[key] = _copy(node, copy_of(key), sources, awaited)
                    pending += sources
    return copies


def _copy(node: Any, key: Any, sources: dict[Any, Any], awaited: list[Any]) -> list[Any]:
    if isinstance(node, Alias):
        return [Alias(key, sources.get(node.target, node.target))]
    if sources or not awaited:
        return [node.substitute(sources, key=key)]
    # Dask's local schedulers run whatever has just become ready before all else. So the results
    # would all be made at once, and then wait for what the user's graph joins them with. A task
    # without inputs makes each take its turn.
    turn = Task(f"normkit-turn-{tokenize(key)}", int)
    return [turn, Task(key, _first, node, *map(TaskRef, [turn.key, *awaited]))]


def _first(value: Any, *_: Any) -> Any:
    return value


def _chunk_at(array: Any, index: tuple[int, ...]) -> tuple[Any, ...]:
    """The key of its chunk that broadcasts to another array's."""
    return array.name, *(min(i, n - 1) for i, n in zip(index, array.numblocks, strict=True))


def mark(*chunks: np.ndarray | None) -> int:
    """By which a later pass knows that it has read the same."""
    return zlib.crc32(np.array([checksum(each) for each in chunks if each is not None]).tobytes())


def marks_of(arrays: dict[str, Any]) -> Any:
    """For `checked`, where no pass takes the marks on its way."""
    return each_chunk("mark", _marks, object, **arrays)


def _marks(**chunks: np.ndarray) -> frozenset[int]:
    return frozenset([mark(*chunks.values())])


def checked(arrays: dict[str, Any], marks: Any) -> Any:
    """The first array, whose chunks raise an error unless all arrays' are as they were marked."""
    return each_chunk("checked", _checked, next(iter(arrays.values())).dtype, **arrays, marks=marks)


def _checked(marks: frozenset[int], **chunks: np.ndarray) -> np.ndarray:
    check_marked(marks, " or ".join(chunks), *chunks.values())
    return next(iter(chunks.values()))


def check_marked(marks: frozenset[int], title: str, *chunks: np.ndarray | None) -> None:
    if mark(*chunks) not in marks:
        raise RuntimeError(
            f"a chunk of {title} differed when it was read again: expected the same values, as a "
            "statistic that spans chunks takes several passes. Give random tasks a seed, or call "
            ".persist() on the array first."
        )
