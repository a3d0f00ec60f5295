"""The same kernel source in Numba's simulator, which a process must choose before it starts."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from numba import config

from tests.contract.backends import Simulator
from tests.cuda.paths import PATHS

if config.ENABLE_CUDASIM:

    @pytest.mark.smoke
    @pytest.mark.parametrize("path", PATHS)
    def test_path(path):
        PATHS[path][0]().check(Simulator())

else:

    def test_every_path():
        command = [sys.executable, "-m", "pytest", "-q", "-m", "smoke", "--backend", "simulator"]
        result = subprocess.run(
            [*command, __file__],
            cwd=Path(__file__).parents[2],
            env=os.environ | {"NUMBA_ENABLE_CUDASIM": "1"},
            capture_output=True,
            text=True,
        )
        assert result.returncode == 0, result.stdout
        assert "skipped" not in result.stdout
