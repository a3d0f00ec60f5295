"""The `Marker` of a GPU. A change turns the results into NaN, as an error would have to wait."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from operator import itemgetter
from typing import Any

import numpy as np

from normkit._core.arrays import Arrays, Form, Marker
from normkit._core.backend import Array
from normkit._core.operands import GRADIENTS, MARKED, Role, names
from normkit._cuda import schedule
from normkit._cuda.kernels.arguments import WORD, Marks
from normkit._cuda.runtime.launch import Device


def marker(
    device: Device, arrays: Arrays, forms: dict[str, Form], compute: np.dtype, gaps: tuple[int, int]
) -> Marker:
    named = dict(zip(("x", *list(forms)[1:]), forms.values(), strict=True))
    run, gap = (size // named["x"].dtype.itemsize for size in gaps)
    given = [*named, "tally"]
    in_order = itemgetter(*(given.index(name) if name in given else -1 for name in Marks._fields))
    # Each is made when it is first needed, as that compiles a kernel.
    starts: dict[bool, Any] = {}

    def start(tallies: bool, buffers: tuple[Array, ...]) -> Array:
        if tallies not in starts:
            left_out = names(MARKED, Role.DATA) if tallies else ()
            own = {name: form for name, form in named.items() if name not in left_out}
            launch, words = schedule.begin_tally(own, compute, (run, gap), device.chip)
            form = Form((words,), (WORD.itemsize,), WORD)
            starts[tallies] = device.program([launch]), arrays.allocator(form)
        program, new_tally = starts[tallies]
        tally = new_tally()
        program(in_order(arrays.addresses((*buffers, tally, None))), arrays.stream())
        return tally

    def begin(*buffers: Array) -> Array:
        return start(True, buffers)

    def take(tally: Array, *buffers: Array) -> Array:
        return start(False, buffers) if tally is None else tally

    def check(tally: Array, marks: Array, results: Any, *buffers: Array) -> None:
        tally, (spoiled, sizes) = take(tally, *buffers), results
        absent = (0,) * (len(GRADIENTS) - len(sizes))
        program = _exposer(device, (marks.shape[0], tally.shape[0]), sizes + absent)
        program((*arrays.addresses((marks, tally, *spoiled)), *absent, 0), arrays.stream())

    return Marker(begin, take, check)


@lru_cache(256)
def _exposer(device: Device, words: tuple[int, int], sizes: tuple[int, ...]) -> Callable[..., None]:
    return device.program([schedule.expose_change(words, sizes, device.chip)])
