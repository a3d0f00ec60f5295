"""How many threads a call may use until the program says otherwise."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

import numba


def default_cap(root: Path = Path("/")) -> tuple[int, str]:
    """The cap and its reason. A variable overrides the quota, as in scikit-learn."""
    most = numba.config.NUMBA_NUM_THREADS
    asked = [(most, f"NUMBA_NUM_THREADS={most}")] if "NUMBA_NUM_THREADS" in os.environ else []
    with suppress(ValueError):  # OpenMP too ignores a value that it cannot read
        outermost = int(os.environ.get("OMP_NUM_THREADS", "").partition(",")[0])
        if outermost > 0:
            asked.append((outermost, f"OMP_NUM_THREADS={outermost}"))
    limits = asked or [(count, f"the CPU quota is {count}") for count in _quotas(root)]
    return min([*limits, (most, f"this process has {most} CPU")], key=lambda limit: limit[0])


def _quotas(root: Path) -> Iterator[int]:
    """In CPUs, rounded up, of this process's control groups and those above them.

    `joblib.cpu_count` reads only the topmost, and importing joblib sets an OpenMP variable and
    warns where there are no semaphores.
    """
    groups = {PurePosixPath("/")}  # a container often sees its own group there
    with suppress(OSError, IndexError):
        for line in (root / "proc/self/cgroup").read_text(errors="replace").splitlines():
            controllers, path = line.split(":", 2)[1], PurePosixPath(line.split(":", 2)[2])
            if not controllers or "cpu" in controllers.split(","):
                groups |= {path, *path.parents}
    for group in groups:
        for mount, files in (("", ["cpu.max"]), ("cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"])):
            folder = root.joinpath("sys/fs/cgroup", mount, *group.parts[1:])
            with suppress(OSError, ValueError):  # "max" in version 2, and -1 in 1, mean no quota
                words = " ".join((folder / name).read_text() for name in files).split()
                quota, period = map(int, words)
                if quota > 0 and period > 0:
                    yield math.ceil(quota / period)
