"""Compiles kernels on first use, through a disk cache that cannot hand back the wrong code.

Numba's cache ignores edits to other files and can mix up signatures when processes race. So every
kernel gets a cache file of its own, named after all that its code depends on.
"""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import FunctionType
from typing import Any

import numba
from numba.core.compiler_lock import global_compiler_lock
from numba.core.errors import NumbaError

from normkit._cpu.simd import machine

OPTIONS: dict[str, Any] = {
    "error_model": "numpy",
    "fastmath": False,
    "boundscheck": False,
    "_nrt": False,
}

# A child that is forked in the middle of a compile would wait for this lock for ever.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=global_compiler_lock.acquire,
        after_in_parent=global_compiler_lock.release,
        after_in_child=global_compiler_lock.release,
    )


@cache
def _sources(folder: Path) -> bytes:
    return hashlib.sha256(b"".join(map(Path.read_bytes, sorted(folder.glob("*.py"))))).digest()


# Read now, as an upgrade could replace the files under a running program.
_PACKAGE = Path(__file__).parents[2]
_FOLDERS = "_cpu/simd", "_cpu/kernels", "_cpu/runtime", "_native"
_FILES = (
    "_core/backend.py",
    "_core/operands.py",
    "_math/dropout.py",
    "_math/running.py",
    "_cpu/schedule/settings.py",
)
_SHARED = b"".join(_sources(_PACKAGE / name) for name in _FOLDERS)
_SHARED += b"".join((_PACKAGE / name).read_bytes() for name in _FILES)
_TARGET = numba.__version__, numba.config.CPU_NAME, sorted(machine.FEATURES)
_ENVIRONMENT = hashlib.sha256(_SHARED + repr(_TARGET).encode()).digest()


def compiled(decorator: Callable[..., Any], function: Any, signature: Any, **options: Any) -> Any:
    """`decorator(signature, **options)(function)`, for `numba.njit` or `numba.cfunc`."""
    if numba.config.DISABLE_JIT:
        raise RuntimeError("normkit's kernels cannot run as Python: unset NUMBA_DISABLE_JIT")
    own = _sources(Path(function.__code__.co_filename).parent)
    digest = hashlib.sha256(_ENVIRONMENT + own + str(signature).encode()).hexdigest()[:16]
    twin = FunctionType(function.__code__, function.__globals__, function.__name__)
    twin.__qualname__ = f"{function.__name__}_{digest}"
    try:
        return decorator(signature, cache=True, **options)(twin)
    except NumbaError:
        raise
    except Exception:  # no folder is writable, the disk is full, or a cache file is damaged
        return decorator(signature, **options)(twin)
