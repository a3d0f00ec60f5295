"""normkit never harms the program that it runs in."""

import os
import platform
import subprocess
import sys
from ctypes.util import find_library
from pathlib import Path

import pytest

import normkit as nk

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's fork and libraries")


def python(*arguments, **environment):
    # The tbb package puts its library in the environment's lib folder.
    libraries = os.pathsep.join([f"{sys.prefix}/lib", os.environ.get("LD_LIBRARY_PATH", "")])
    environment = os.environ | {"LD_LIBRARY_PATH": libraries} | environment
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


@on_linux
@pytest.mark.parametrize(
    ("scenario", "layer"),
    [
        ("settings_and_pools", "omp"),
        ("settings_and_pools", "tbb"),
        ("settings_and_pools", "workqueue"),
        ("beside_pytorch", "omp"),
        ("beside_pytorch", "tbb"),
        ("beside_pytorch", "workqueue"),
        ("imported_after_a_fork", "omp"),
        ("fork_during_a_compile", "omp"),
        ("workers_with_parallel_code", "omp"),
        ("thread_cap", "omp"),
        ("thread_cap_on_numbas_layer", "omp"),
        ("thread_cap", "workqueue"),
        ("in_a_slim_container", "default"),
        ("a_thread_forks", "default"),
        ("a_fork_that_the_system_hides", "default"),
        ("on_a_layer_that_is_not_gnus", "omp"),
        ("on_llvms_runtime", "default"),
        ("interrupts", "omp"),
        ("at_the_recursion_limit", "omp"),
    ],
)
@pytest.mark.thorough
def test_scenario(scenario, layer):
    if layer == "tbb" and os.uname().machine != "x86_64":
        pytest.skip("the tbb package is for x86-64")
    if scenario == "on_llvms_runtime" and not find_library("omp"):
        pytest.skip("LLVM's OpenMP runtime is not installed")
    script = Path(__file__).with_name("scenarios.py")
    threads = "8" if scenario.startswith("thread_cap") else "2"
    output = python(script, scenario, NUMBA_THREADING_LAYER=layer, NUMBA_NUM_THREADS=threads)
    assert output == "unharmed"


@on_linux
@pytest.mark.skipif(platform.machine() != "x86_64", reason="the tbb package is for x86-64")
def test_tbb_runs_the_parallel_loop_until_pytorch_brings_its_threads():
    script = Path(__file__).with_name("scenarios.py")
    environment = {"NUMBA_THREADING_LAYER": "default", "NUMBA_NUM_THREADS": "2"}
    assert python(script, "on_tbb_and_then_beside_pytorch", **environment) == "unharmed"


def test_a_first_compile_under_a_fake_clock(tmp_path):
    script = Path(__file__).with_name("scenarios.py")
    assert python(script, "under_a_fake_clock", NUMBA_CACHE_DIR=str(tmp_path)) == "unharmed"


@pytest.mark.thorough
def test_a_processor_without_vector_extensions():
    """It lacks FMA and float16 conversions, and has narrower vectors."""
    tests = "tests/cpu/test_halves.py", "tests/contract/test_smoke.py::test_each_family"
    arguments = "-q", "--backend=cpu", "-k", "half or layer-2x37", "-p", "no:cacheprovider"
    assert " passed" in python("-m", "pytest", *tests, *arguments, NUMBA_CPU_NAME="generic")


def test_the_self_check():
    lines = python("-m", "normkit").splitlines()
    assert lines[0].startswith(f"normkit {nk.__version__} ")
    errors = [float(word) for line in lines[-4::2] for word in line.split()[3:5]]
    assert len(errors) == 4
    assert max(errors) < 1e-5


@pytest.mark.parametrize(("count", "error"), [(0, ValueError), (1.0, TypeError), (None, TypeError)])
def test_a_bad_thread_cap_changes_nothing(count, error):
    before = nk.get_num_threads()
    with pytest.raises(error, match="count"):
        nk.set_num_threads(count)
    assert nk.get_num_threads() == before
