"""Real kernels, from one process to the next, however normkit is installed."""

import compileall
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import normkit

FIRST_CALL = """
import logging, sys
import normkit as nk

logging.basicConfig(level="INFO")
assert nk.__file__.startswith(sys.argv[1]), nk.__file__
assert nk.layer_norm([1, 3], eps=0).tolist() == [-1, 1]
"""


def first_call(install, cache, before="", **environment):
    """What it compiled."""
    environment |= {"PYTHONPATH": str(install), "NUMBA_CACHE_DIR": str(cache)}
    command = [sys.executable, "-c", before + FIRST_CALL, str(install)]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return [line for line in done.stderr.splitlines() if line.startswith("INFO:normkit:compiled")]


@pytest.fixture(scope="module")
def warm(tmp_path_factory):
    cache = tmp_path_factory.mktemp("cache")
    compiled = first_call(Path(normkit.__file__).parents[1], cache)
    assert len([line for line in compiled if "kernels.passes" in line]) == 1  # not backward too
    return cache


@pytest.fixture
def install(tmp_path):
    source, ignore = Path(normkit.__file__).parent, shutil.ignore_patterns("__pycache__")
    return shutil.copytree(source, tmp_path / "install/normkit", ignore=ignore).parent


def test_a_read_only_cache_from_another_install_path(warm, install):
    refuse_writes = f"""
import os, sys
def refuse(event, arguments):  # permissions would not stop root
    if event == "open" and str(arguments[0]).startswith({str(warm)!r}):
        if arguments[2] & (os.O_WRONLY | os.O_RDWR):
            raise PermissionError(arguments[0])
sys.addaudithook(refuse)
"""
    assert first_call(install, warm, refuse_writes) == []


def test_a_zip_shares_the_cache_and_a_damaged_kernel_is_compiled_once(warm, install, tmp_path):
    archive = shutil.make_archive(tmp_path / "normkit", "zip", install)
    cache = shutil.copytree(warm, tmp_path / "cache")
    (kernel,) = (file for file in cache.glob("*/*") if b"JobType" in file.read_bytes())
    content = kernel.read_bytes()
    kernel.write_bytes(content[:4096] + bytes(4096) + content[8192:])
    (compiled,) = first_call(archive, cache)
    assert compiled.endswith(str(kernel))
    assert first_call(archive, cache) == []


def test_pyc_files_alone(install, tmp_path):
    assert compileall.compile_dir(install, legacy=True, quiet=1)
    for source in list(install.rglob("*.py")):
        source.unlink()
    assert first_call(install, tmp_path / "cache") != []
    assert first_call(install, tmp_path / "cache") == []


def test_the_help_names_the_cache_and_compiles_nothing(tmp_path):
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "normkit", "--help"]
    assert "NUMBA_CACHE_DIR" in subprocess.check_output(command, env=environment, text=True)
    assert not list(tmp_path.iterdir())
