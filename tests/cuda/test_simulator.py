"""The same kernel source in Numba's simulator, which a process must choose before it starts."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from numba import config

from tests.contract.backends import Simulator
from tests.cuda.paths import PATHS

# These reach every kernel. The others take minutes here, and the PTX interpreter runs them all.
QUICK = {
    "several rows a warp",
    "several warps a row",
    "unaligned rows",
    "fused rows",
    "rows of channels",
    "a middle axis",
    "tiny images",
    "rows with an epilogue",
    "sets of rows with gaps",
    "runs with an epilogue",
    "sets of columns with an epilogue",
    "given statistics",
}

if config.ENABLE_CUDASIM:

    @pytest.mark.smoke
    @pytest.mark.parametrize(
        "path",
        [pytest.param(n, marks=() if n in QUICK else pytest.mark.exhaustive) for n in PATHS],
    )
    def test_path(path):
        PATHS[path][0]().check(Simulator())

else:

    @pytest.mark.thorough
    def test_every_kernel(request):
        command = [sys.executable, "-m", "pytest", "-q", "-m", "smoke", "--backend", "simulator"]
        result = subprocess.run(
            [*command, *["--huge"] * request.config.getoption("huge"), __file__],
            cwd=Path(__file__).parents[2],
            env=os.environ | {"NUMBA_ENABLE_CUDASIM": "1"},
            capture_output=True,
            text=True,
        )
        assert result.returncode == 0, result.stdout
        assert "skipped" not in result.stdout
