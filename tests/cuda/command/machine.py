"""What a run has to name: the sources, the device, and every version."""

import hashlib
import os
import platform
import re
import subprocess
from importlib import metadata

from tests.cuda.command import CORES, ROOT

_PACKAGES = re.compile(
    r"num(ba|py).*|llvmlite|ml.dtypes|torch|triton|cupy.*|cuda-(bindings|core|pathfinder)"
)


def _output(*command):
    return subprocess.check_output(
        command, cwd=ROOT, text=True, stderr=subprocess.DEVNULL, timeout=20
    ).strip()


def commit():
    return os.environ.get("NORMKIT_COMMIT") or _output(
        "git", "describe", "--always", "--dirty", "--exclude=*"
    )


def sources():
    """A digest, which tells two runs' code apart where git cannot."""
    files = sorted((ROOT / "src").rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:12]


def _smi(field):
    return _output("nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader").splitlines()[0]


def driver():
    from cuda.bindings import driver

    _, number = driver.cuDriverGetVersion()
    return f"{number // 1000}.{number % 1000 // 10}"


def nvvm():
    """Only the code that it emits names its release."""
    from normkit._cuda.language import cuda  # which lets numba-cuda compile with NumPy 2.5

    ptx, _ = cuda.compile_ptx(lambda: None, (), cc=(8, 0))
    return re.search(r"release [\d.]+, V([\d.]+)", ptx)[1]


def nvjitlink():
    from cuda.bindings import nvjitlink

    return "{}.{}".format(*nvjitlink.version())


def library(name):
    from cuda.pathfinder import load_nvidia_dynamic_lib

    return load_nvidia_dynamic_lib(name).abs_path


def attempt(find, *arguments):
    """One fact that cannot be had must not hide the others."""
    try:
        return find(*arguments)
    except Exception as error:
        return f"unknown ({type(error).__name__}: {str(error).strip()[:300]})"


def versions():
    found = {
        d.name: d.version for d in metadata.distributions() if _PACKAGES.fullmatch(d.name or "")
    }
    return dict(sorted(found.items())) | {
        "driver": attempt(_smi, "driver_version"),
        "driver API": attempt(driver),
        "NVVM": attempt(nvvm),
        "nvJitLink": attempt(nvjitlink),
    }


def describe():
    return {
        "commit": attempt(commit).partition(" ")[0],
        "sources": sources(),
        "gpu": attempt(_smi, "name"),
        "cpu": attempt(_cpu),
        "cores": CORES,
        "python": platform.python_version(),
        "versions": versions(),
    }


def _cpu():
    return re.search(r"Model name:\s*(.*)", _output("lscpu"))[1]
