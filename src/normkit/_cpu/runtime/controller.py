"""Lets `threadpoolctl` read and limit the thread cap."""

from __future__ import annotations

import os
import sys

from normkit._cpu.runtime.threads import THREADS, set_num_threads

# Importing threadpoolctl sets this variable, and importing normkit must change no setting. So it
# is put off until the program uses threadpoolctl.
_VARIABLE = "KMP_DUPLICATE_LIB_OK"
_was_set = _VARIABLE in os.environ
import threadpoolctl  # noqa: E402

_put_off = {} if _was_set or _VARIABLE not in os.environ else {_VARIABLE: os.environ.pop(_VARIABLE)}


class Controller(threadpoolctl.LibController):
    user_api = internal_api = "normkit"
    # A controller must belong to a shared library. This one holds normkit's compiled code.
    filename_prefixes = ("libllvmlite", "llvmlite")

    def set_additional_attributes(self) -> None:
        while _put_off:
            os.environ.setdefault(*_put_off.popitem())

    def get_num_threads(self) -> int:
        return THREADS.cap if THREADS.usable else 1

    def set_num_threads(self, num_threads: int) -> None:
        set_num_threads(max(num_threads, 1))

    def get_version(self) -> str:
        return sys.modules["normkit"].__version__


threadpoolctl.register(Controller)
