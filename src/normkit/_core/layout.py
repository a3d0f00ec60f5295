"""From axes and strides to the five-axis `Layout` that kernels see."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np

from normkit._core.arrays import Form
from normkit._core.backend import Layout, Problem

BATCH, OUTER, CHANNEL, INNER = range(4)  # CHANNEL stands for the layout's groups and depth
_LONG_PLANE = 64


def dense(shape: tuple[int, ...], dtype: np.dtype, order: Sequence[int] | None = None) -> Form:
    """The gapless form whose axes lie in memory in `order`, outermost first. By default, C."""
    return _dense(shape, dtype, None if order is None else tuple(order))


@lru_cache(256)  # a plan and its programs ask for the same few again and again
def _dense(shape: tuple[int, ...], dtype: np.dtype, order: tuple[int, ...] | None) -> Form:
    strides, step = [0] * len(shape), dtype.itemsize
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = step
        step *= max(shape[axis], 1)
    return Form(shape, tuple(strides), dtype)


@lru_cache(256)
def memory_order(form: Form) -> tuple[int, ...]:
    """The axes from outermost to innermost. A broadcast array counts as C order."""
    axes = range(len(form.shape))
    if any(form.shape[axis] > 1 and form.strides[axis] == 0 for axis in axes):
        return tuple(axes)
    return tuple(sorted(axes, key=lambda axis: -abs(form.strides[axis])))


def size_in_bytes(form: Form) -> int:
    return math.prod(form.shape) * form.dtype.itemsize


def stored_elements(form: Form) -> int:
    """Kernels read a broadcast mask in place, and its memory is smaller than its shape."""
    return math.prod([size for size, step in zip(form.shape, form.strides, strict=True) if step])


def fits(form: Form, wanted: Form) -> bool:
    """Whether a kernel that expects `wanted` can use an array of this form as it is."""
    if form == wanted:
        return form.plain
    steps = zip(wanted.shape, form.strides, wanted.strides, strict=True)
    same_steps = all(size <= 1 or got == expected for size, got, expected in steps)
    return form.plain and form.dtype == wanted.dtype and same_steps


def gaps(form: Form, wanted: Form, row: int) -> tuple[int, int] | None:
    """`Problem.gaps`, if equal gaps between runs of whole rows are all that `fits` objects to."""
    size, found, step = wanted.dtype.itemsize, None, wanted.dtype.itemsize
    if not form.plain or form.dtype != wanted.dtype or 0 in form.shape:
        return None
    for axis in reversed(memory_order(wanted)):
        stride, run = form.strides[axis], wanted.strides[axis] // size
        if form.shape[axis] > 1 and stride != step:
            if found or stride < step or stride % size or run % row:
                return None
            found, step = (run, (stride - step) // size), stride
        step *= form.shape[axis]
    return found


def gapless_run(layout: Layout) -> int:
    """The elements that CPU kernels need in one piece: a batch, or a row of the only one.

    Long planes may lie apart too. Short ones are copied sooner than they are read one by one.
    """
    if layout.batch > 1:
        return layout.size // layout.batch
    return layout.depth * layout.inner * (1 if layout.inner >= _LONG_PLANE else layout.groups)


class Roles(NamedTuple):
    """What a norm does with each axis of x."""

    reduced: tuple[int, ...]
    features: tuple[int, ...]  # the axes that the weight varies along; none for plain moments
    groups: int  # of the feature axes: 1 if they are reduced, their size if they are kept


class MaskLayout(NamedTuple):
    """A mask as kernels read it."""

    form: Form
    strides: tuple[int, ...]  # `Problem.mask`
    shared: tuple[int, int] | None  # `Problem.shared_mask`


class Arrangement(NamedTuple):
    """An axis order that kernels can work in."""

    order: tuple[int, ...]
    slots: dict[int, int]  # the place in the layout of each axis longer than 1
    layout: Layout

    def part(self, shape: tuple[int, ...], axes: Sequence[int], dtype: np.dtype) -> Form:
        """The dense form over some of x's axes, in the same memory order."""
        order = [axes.index(axis) for axis in self.order if axis in axes]
        return dense(tuple(shape[axis] for axis in axes), dtype, order)

    def mask(self, shape: tuple[int, ...], varying: Sequence[int], may_share: bool) -> MaskLayout:
        """For a mask that varies along some axes. It is whole in each slot that has one of them.

        But if it `may_share`, and also varies within a batch, a run of batch axes stays broadcast.
        """
        slots = {self.slots[axis] for axis in varying if axis in self.slots}
        shares = may_share and BATCH in slots and len(slots) > 1
        left, shared = self._broadcast_batch(shape, varying) if shares else ([], None)
        whole = [axis for axis, slot in self.slots.items() if slot in slots and axis not in left]
        sizes = tuple(n if axis in whole else 1 for axis, n in enumerate(shape))
        places = zip((BATCH, OUTER, CHANNEL, CHANNEL, INNER), self.layout[:5], strict=True)
        lengths = tuple(length if slot in slots else 1 for slot, length in places)
        steps = dense(lengths, np.dtype(bool)).strides
        strides = tuple(step * (n > 1) for step, n in zip(steps, lengths, strict=True))
        return MaskLayout(dense(sizes, np.dtype(bool), self.order), strides, shared)

    def _broadcast_batch(
        self, shape: tuple[int, ...], varying: Sequence[int]
    ) -> tuple[list[int], tuple[int, int] | None]:
        """The largest run of batch axes that are not `varying`, and its `Problem.shared_mask`."""

        def size(axes: Sequence[int]) -> int:
            return math.prod(shape[axis] for axis in axes)

        batch = [axis for axis, slot in self.slots.items() if slot == BATCH]
        runs = [list(run) for varies, run in groupby(batch, varying.__contains__) if not varies]
        if not runs:
            return [], None
        run = max(runs, key=size)
        cycle = size(batch[batch.index(run[-1]) + 1 :])
        return run, (size(run) * cycle, cycle)


def arrange(shape: tuple[int, ...], roles: Roles, order: tuple[int, ...]) -> Arrangement:
    """x's own order if kernels can work in it, or else one that a copy should have."""
    found = _try_order(shape, roles, order) or _try_order(shape, roles, row_order(shape, roles))
    assert found is not None
    return found


def by_example(problem: Problem) -> Problem:
    """Batch norm's problem, with each of its sets as a batch. They are outermost in memory."""
    _, outer, groups, depth, inner, _ = problem.layout
    _, along_outer, *along_channels, along_inner = problem.mask or (0,) * 5
    if outer > 1:
        outer //= problem.sets
        along_batch = along_outer * outer
    else:  # a single channel has no outer axis
        inner //= problem.sets
        along_batch = along_inner * inner
    mask = along_batch, along_outer * (outer > 1), *along_channels, along_inner * (inner > 1)
    layout = Layout(problem.sets, outer, groups, depth, inner)
    return replace(problem, layout=layout, mask=problem.mask and mask)


def row_order(shape: tuple[int, ...], roles: Roles) -> tuple[int, ...]:
    """The order that makes each statistic one contiguous run."""
    axes = range(len(shape))
    return tuple(sorted(axes, key=lambda a: 1 if a in roles.features else 2 * (a in roles.reduced)))


def _try_order(shape: tuple[int, ...], roles: Roles, order: tuple[int, ...]) -> Arrangement | None:
    axes = [axis for axis in order if shape[axis] > 1]
    # Without weights, or with weights along every reduced axis, there are just two kinds of axis,
    # and the kept ones may lie on both sides of the reduced ones.
    two_kinds = roles.features in ((), roles.reduced)
    trailing = all(b in roles.reduced for a, b in pairwise(axes) if a in roles.reduced)
    weight_on_outer = bool(roles.features) and two_kinds and not trailing

    slots: dict[int, int] = {}
    for position, axis in enumerate(axes):
        if axis in roles.features:
            slots[axis] = OUTER if weight_on_outer else CHANNEL
        elif axis in roles.reduced:
            last = all(a in roles.reduced and a not in roles.features for a in axes[position:])
            slots[axis] = INNER if last else OUTER
        else:
            slots[axis] = CHANNEL if two_kinds and OUTER in slots.values() else BATCH
    if list(slots.values()) != sorted(slots.values()):
        return None

    batch, outer, channels, inner = (
        math.prod(shape[axis] for axis in axes if slots[axis] == slot) for slot in range(4)
    )
    groups = channels if weight_on_outer or not roles.features else max(roles.groups, 1)
    layout = Layout(batch, outer, groups, channels // groups, inner, weight_on_outer)
    return Arrangement(order, slots, layout)
