"""The epilogue's formulas, on vectors."""

from __future__ import annotations

from functools import cache
from operator import truediv
from typing import Any

import numpy as np

from normkit._cpu.simd.vector import F32, I32, I64, Value, fma, where
from normkit._math.elementary import Primitives, elementary
from normkit._math.epilogue import epilogue


def _shifted(value: Value) -> Value:
    integers, fraction = (I32, 23) if value.kind == F32 else (I64, 52)
    return (value.view(integers) << fraction).view(value.kind)


@cache
def vector_epilogue(compute: np.dtype, activation: str | None, skips: bool) -> tuple[Any, Any]:
    """`finish` and `upstream`."""
    functions = elementary(Primitives(where, fma, truediv, _shifted), compute)
    return epilogue(functions, activation, skips)
