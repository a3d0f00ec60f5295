"""What each stage runs, in the order of what matters most."""

import os
import shutil
import sys
from pathlib import Path

from tests.cuda.command import CORES, ROOT
from tests.cuda.command.runner import Stage

DEADLINE = 465  # seconds: under eight minutes, even if the last stage has to be killed
# Each worker imports PyTorch and makes a context, and all of them take turns on one GPU.
WORKERS = min(CORES, 8)

DEFAULT = ["families", "pytorch", "timing", "memcheck", "racecheck"]
NAMES = ["compile", "probe", *DEFAULT, "contract"]

_SANITIZED = ["tests/cuda/test_gpu.py::test_each_family"]
# What pytest is given. Of these, it runs the tests that are marked `gpu`.
TESTS = {
    "families": ["tests/cuda", "tests/contract/test_smoke.py"],
    "pytorch": [
        f"tests/torch_adapter/{name}"
        for name in (
            "test_compile.py",  # first, as Inductor takes the longest
            "test_cuda.py",
            "test_layers.py",
            "test_functions.py::test_dtypes",
            "test_functions.py::test_dropout_follows_manual_seed",
            "test_functions.py::test_integers_and_numeric_masks",
            "test_derivatives.py::test_checkpointing_repeats_dropout",
        )
    ],
    "memcheck": _SANITIZED,
    "racecheck": _SANITIZED,
    "contract": ["tests/contract", "tests/torch_adapter"],
}


def module(name, *arguments):
    return [sys.executable, "-m", name, *map(str, arguments)]


def pytest(plugin, tests, workers, *options):
    common = "-q", "-p", f"tests.cuda.command.{plugin}", "-p", "no:cacheprovider"
    choice = "-m", "gpu", "--backend", "gpu", "--huge"
    return module("pytest", *common, *choice, "-n", workers, "--dist=worksteal", *options, *tests)


def _checks(name, workers):
    # Inductor apart, a test that takes a minute has hung, and its stack says where.
    options = "--tb=short", "--maxfail=5", "--durations=3", "-o", "faulthandler_timeout=60"
    return pytest("strict", TESTS[name], workers, *options)


def _sanitizer(tool):
    # CuPy probes for features, and the driver's refusals are no fault.
    options = f"--tool {tool} --error-exitcode 1 --report-api-errors no --print-limit 10"
    options += " --launch-timeout 120"  # Python takes long to make its first call
    command = ["compute-sanitizer", *options.split(), *_checks(tool, 0)]
    return Stage(tool, command, 30, refusal=b"Device not supported")


def plan(names, measurements, cases=""):
    """The named stages in their order, after the probe and the compiling that they need."""
    launching = [name for name in NAMES if name in names and name in (*TESTS, "timing")]
    picked = f"--cases={cases}"
    stages = [
        Stage("compile", module("tests.cuda.variants"), 100),
        Stage("probe", module("tests.cuda.command.probe"), 20, vital=True),
        Stage("precompile", module("tests.cuda.command.precompile", picked, *launching), 90),
        Stage("families", _checks("families", WORKERS), 40),
        Stage("pytorch", _checks("pytorch", WORKERS), 70),
        Stage("timing", module("tests.cuda.timing", picked, "--json", measurements), 110),
        _sanitizer("memcheck"),
        _sanitizer("racecheck"),
        Stage("contract", _checks("contract", CORES), 200),
    ]
    wanted = {*names, "probe", "precompile"} if launching else set(names)
    return [stage for stage in stages if stage.name in wanted]


def environment(commit=""):
    folders = str(ROOT / "src"), str(ROOT), os.environ.get("PYTHONPATH")
    variables = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, folders)),
        "PYTHONUNBUFFERED": "1",
        "NORMKIT_COMMIT": commit,
        # The workers already fill the cores.
        "OMP_NUM_THREADS": "1",
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
    }
    # Without NVIDIA's wheels, libnvvm and libdevice come from the toolkit that nvcc is part of.
    if not variables.keys() & {"CUDA_HOME", "CUDA_PATH"} and (nvcc := shutil.which("nvcc")):
        variables["CUDA_HOME"] = str(Path(nvcc).resolve().parents[1])
    return variables
