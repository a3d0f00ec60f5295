"""Compiles kernels on first use, through normkit's own disk cache.

Numba's cache ignores edits to other files, runs damaged code, depends on the install path, is not
read where it cannot be written, and can mix up signatures when processes race.
"""

from __future__ import annotations

import os
import pickle
import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any

import llvmlite
import numba
import numpy as np
from numba.core import serialize
from numba.core.caching import NullCache
from numba.core.ccallback import CFunc
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler, CompileResult
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.core.runtime import rtsys

from normkit._cache import sources
from normkit._cache.store import Entry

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

# All that the kernels import. It is kept small, as an edit to any of it compiles them all again.
_KERNEL_SOURCES = (
    "_cache",
    "_core.arrays",
    "_core.backend",
    "_core.operands",
    "_cpu.kernels",
    "_cpu.schedule.settings",
    "_cpu.simd",
    "_math.dropout",
    "_math.elementary",
    "_math.epilogue",
)
_RUNTIME_SOURCES = "_cache", "_core", "_cpu", "_math", "_native"
# Read now, as an upgrade could replace the files under a running program.
sources.digest(*_KERNEL_SOURCES, *_RUNTIME_SOURCES)

_VERSIONS = sys.version, *(each.__version__ for each in (llvmlite, numba, np))
_SETTINGS = "BOUNDSCHECK", "DEBUGINFO_DEFAULT", "LOOP_VECTORIZE", "OPT", "SLP_VECTORIZE"


def sources_of(module: str) -> tuple[str, ...]:
    """What the code that is compiled from a module of normkit may depend on."""
    if module.startswith("normkit._cpu.kernels."):
        return _KERNEL_SOURCES
    return *_RUNTIME_SOURCES, module.split(".")[1]


class _Cache(NullCache):
    """What Numba asks before it compiles a function, and tells afterwards."""

    def __init__(self, entry: Entry) -> None:
        self._entry = entry

    def load_overload(self, signature: Any, context: Any) -> Any:
        if (stored := self._entry.load()) is None:
            return None
        rtsys.initialize(context)  # all that loaded code needs of the slow `context.refresh()`
        return CompileResult._rebuild(context, *pickle.loads(stored))

    def save_overload(self, signature: Any, result: Any) -> None:
        if result.library.has_dynamic_globals:
            raise TypeError(f"{result.fndesc.qualname} holds an address, so it cannot be cached")
        self._entry.save(serialize.dumps(result._reduce()))


class _OptimizedOnce(JITCodeLibrary):
    def _optimize_functions(self, module: Any) -> None:
        """The passes over the whole module include these, which took a quarter of a compile."""
        module.data_layout = str(self.codegen.target_data)


class QuickCompiler(Compiler):
    """A `pipeline_class` for long vector code."""

    def compile_extra(self, function: Any) -> Any:
        codegen = self.state.targetctx.codegen()
        self.state.library = _OptimizedOnce(codegen, function.__qualname__)
        self.state.library.enable_object_caching()
        return super().compile_extra(function)


def compiled(decorator: Callable[..., Any], function: Any, signature: Any, **options: Any) -> Any:
    """`decorator(signature, **options)(function)`, for `numba.njit` or `numba.cfunc`."""
    if numba.config.DISABLE_JIT:
        raise RuntimeError("normkit's kernels cannot run as Python: unset NUMBA_DISABLE_JIT")
    with global_compiler_lock:
        entry = Entry(
            f"{function.__module__}.{function.__name__}({', '.join(map(str, signature.args))})",
            (decorator.__name__, str(signature), options),
            sources.digest(*sources_of(function.__module__)),
            _VERSIONS,
            [getattr(numba.config, name) for name in _SETTINGS],
            cpu_target.target_context.codegen().magic_tuple(),
        )
        # Symbols from different processes meet in one linker, so each needs a name of its own.
        twin = FunctionType(function.__code__, function.__globals__, function.__name__)
        twin.__qualname__ = f"{function.__name__}_{entry.name[:16]}"
        if decorator is numba.cfunc:
            result = CFunc(twin, (signature.args, signature.return_type), {}, options)
            result._cache = _Cache(entry)
            result.compile()
        else:
            result = decorator(**options)(twin)
            result._cache = _Cache(entry)
            result.compile(signature)
            result.disable_compile()
        return result
