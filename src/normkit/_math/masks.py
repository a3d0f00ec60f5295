"""The check that a numeric mask holds only 0 and 1."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from normkit._core.backend import Array


def validated(mask: Array, alike: Callable[[Array, Array], bool]) -> Array:
    """The mask as booleans.

    `alike` is the library's quickest test that two boolean arrays are equal, given that the second
    is true wherever the first is.
    """
    valid, nonzero = mask == 1, mask != 0
    if not alike(valid, nonzero):
        raise ValueError(
            f"mask holds {mask[valid != nonzero][0]}: expected booleans, or 1 for valid elements "
            "and 0 for the others"
        )
    return valid


def exposed(xp: Any, values: Array, mask: Array) -> Array:
    """For a mask whose values cannot raise an error: the floats, or NaN if `validated` would raise.

    Their derivatives are NaN then too. Otherwise no bit changes, even where subnormals are flushed.
    """
    fine = ((mask == 0) | (mask == 1)).all()
    return xp.where(
        fine, values, values * xp.where(fine, xp.ones_like(fine, dtype=values.dtype), math.nan)
    )
