"""Whether repeated calls may skip the interpreter. Each compiled step has a plain way without."""

from __future__ import annotations

import os
from functools import cache

from normkit._native import layouts

SWITCH = "NORMKIT_SHORTCUT"


@cache
def why_off() -> str | None:
    if os.environ.get(SWITCH) == "0":
        return f"{SWITCH}=0"
    for name, is_known in (("Python", layouts.python_is_known), ("NumPy", layouts.numpy_is_known)):
        try:
            known = is_known()
        except (AttributeError, ImportError, IndexError, ValueError):  # a part is not even there
            known = False
        if not known:
            return f"normkit does not know the memory layout of this {name}"
    return None


def is_on() -> bool:
    return why_off() is None
