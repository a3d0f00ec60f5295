import sys

import pytest

from normkit._arrays import gpu as gpu_arrays
from tests.contract.backends import HAS_CUDA_COMPILER, Gpu

collect_ignore_glob = [] if HAS_CUDA_COMPILER else ["test_*.py"]
if sys.platform == "win32":  # the command stops its stages by process group
    collect_ignore_glob.append("test_command.py")


@pytest.fixture
def driver():
    from tests.cuda import standin  # the compiler, which the simulator lacks

    with standin.installed() as driver:
        yield driver


@pytest.fixture(params=["ptx", pytest.param("gpu", marks=pytest.mark.gpu)])
def staging(request):
    """normkit's own device arrays, on the stand-in and on a GPU."""
    request.getfixturevalue("driver") if request.param == "ptx" else Gpu()
    return gpu_arrays.staging()
