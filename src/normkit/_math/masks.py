"""The check that a numeric mask holds only 0 and 1."""

from __future__ import annotations

from collections.abc import Callable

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
