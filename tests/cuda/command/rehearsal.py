"""Notes the kernels that code would launch, and launches none. It is also a pytest plugin.

The real tests and the real scheduler decide, so no list of variants has to be kept. Results are
garbage here, so comparisons are turned off, and a test gets as far as its first bare `assert`
on a value. What it needs after that is compiled when it really runs.
"""

import os
import pickle
import uuid
from pathlib import Path

FOLDER = "NORMKIT_REHEARSAL"  # the environment variable that says where notes go


def _nothing(*_, **__):
    pass


def start():
    """For the rest of this process, whose plans will hold on to programs that do nothing."""
    from normkit._cuda.runtime.driver import Gpu

    folder, seen = Path(os.environ[FOLDER]), set()

    def program(gpu, launches):
        for launch in launches:
            if launch.variant not in seen:
                seen.add(launch.variant)
                note = folder / uuid.uuid4().hex
                note.write_bytes(pickle.dumps((launch.variant, launch.arguments, gpu.capability)))
                note.rename(note.with_suffix(".note"))  # so that nobody reads half of it
        return _nothing

    Gpu.program = program


def pytest_configure():
    import numpy.testing

    import tests.reference

    start()
    tests.reference.assert_within_bounds = _nothing
    for name in ("assert_allclose", "assert_array_equal", "assert_array_max_ulp"):
        setattr(numpy.testing, name, _nothing)


def pytest_runtest_setup(item):
    if hasattr(item.module, "assert_close"):  # PyTorch's, which is slow to import for all
        item.module.assert_close = _nothing
