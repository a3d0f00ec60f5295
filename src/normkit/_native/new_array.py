"""Makes NumPy arrays through NumPy's C API, for the shortcut."""

from __future__ import annotations

from array import array
from collections.abc import Callable
from typing import Any

import numpy as np

from normkit._cpu.simd.machine import PAGE
from normkit._cpu.simd.vector import I32, Cell, when, where
from normkit._native import layouts
from normkit._native.library import builtin
from normkit._native.objects import OBJECT, Objects, PythonObject, api, known, leave
from normkit._native.views import data_of


def array_maker(
    shape: tuple[int, ...],
    dtype: np.dtype,
    strides: tuple[int, ...],
    take: Callable[[], np.ndarray | None] | None = None,
    add: Callable[[], np.ndarray] | None = None,
) -> Callable[[], np.ndarray]:
    """Without strides, the arrays are in C order. Without `take`, they own their memory.

    Or else each starts at the first page of the block that `take` gives, or failing that `add`.
    """
    numpy = layouts.numpy_api()
    return _new_array(
        dtype=dtype,
        shape=array("q", shape).tobytes(),
        strides=array("q", strides).tobytes(),
        take=take,
        add=add,
        new_from_descr=numpy[layouts.NEW_FROM_DESCR],
        set_base_object=numpy[layouts.SET_BASE_OBJECT],
    )


@builtin(
    dtype=object,
    shape=object,
    strides=object,
    take=object,
    add=object,
    new_from_descr=int,
    set_base_object=int,
)
def _new_array(self: Any, arguments: Objects) -> PythonObject:
    def new(data: Any, flags: int) -> PythonObject:
        strides = where(self.strides.length == 0, 0, self.strides.contents)
        form = self.dtype.owned(), self.shape.length >> 3, self.shape.contents, strides
        return api(self.new_from_descr, OBJECT, known(np.ndarray), *form, data, flags, 0)

    with when(self.take.is_(None)):
        leave(new(0, 0))
    taken = self.take().or_raise()  # any call fails at the recursion limit
    found = Cell(taken.address)
    with when(taken.is_(None)):
        taken.release()
        found.value = self.add().or_raise().address
    block = PythonObject(found.value)
    result = new((data_of(block) + PAGE - 1) & -PAGE, layouts.WRITEABLE).or_raise(block)
    api(self.set_base_object, I32, result, block)  # it takes the reference, and cannot fail here
    return result
