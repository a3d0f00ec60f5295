"""The epilogue's formulas, on tiles."""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np

from normkit._cuda.kernels.arguments import Specialization
from normkit._cuda.language import Tile, as_exponent, device, fma, reciprocal, where
from normkit._math.elementary import Primitives, elementary
from normkit._math.epilogue import epilogue


@device
def _divide(a: Any, b: Tile) -> Tile:
    return a * reciprocal(b)


@cache
def _formulas(compute: np.dtype, activation: str | None, skips: bool) -> tuple[Any, Any]:
    primitives = Primitives(where, fma, _divide, as_exponent, device)
    return epilogue(elementary(primitives, compute), activation, skips)


def epilogue_of(v: Specialization) -> tuple[Any, Any]:
    """`finish` and `upstream`."""
    return _formulas(v.compute, v.activation, v.skip)
