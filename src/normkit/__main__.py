"""`python -m normkit`: shows what is installed, and checks and times two norms beside NumPy."""

from __future__ import annotations

import argparse
import logging
import platform
import timeit
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec
from typing import Any

import numpy as np

import normkit as nk
from normkit._cache.store import writable_folder
from normkit._cpu.runtime.threads import describe_threads
from normkit._cpu.simd.machine import LANES
from normkit._native import shortcut


def plain(x: np.ndarray, weight: np.ndarray, dy: np.ndarray, axis: int) -> tuple[Any, ...]:
    """The textbook formulas on a matrix, in its own dtype. Returns y and the three gradients."""
    rstd = 1 / np.sqrt(x.var(axis, keepdims=True) + 1e-5)
    h = (x - x.mean(axis, keepdims=True)) * rstd
    g = dy * weight
    dx = rstd * (g - g.mean(axis, keepdims=True) - h * (g * h).mean(axis, keepdims=True))
    return h * weight + weight, dx, (dy * h).sum(0), dy.sum(0)


def ours(x: np.ndarray, weight: np.ndarray, dy: np.ndarray, axis: int) -> tuple[Any, ...]:
    y, saved = (nk.layer_norm_forward if axis else nk.batch_norm_forward)(x, weight, weight)
    return y, *nk.backward(dy, saved)[:3]


def milliseconds(call: Callable[[], Any]) -> float:
    return 1000 * min(timeit.repeat(call, number=1, repeat=10))


def gpu_status() -> str:
    try:
        nk.layer_norm(np.ones((1, 2), np.float32), backend="cuda")
    except (ImportError, RuntimeError) as error:
        return f"not available. {error}"
    return "available"


def read_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m normkit",
        description="Show what is installed, and check and time two norms beside NumPy.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        epilog="""environment:
  NUMBA_CACHE_DIR     the folder for compiled kernels; it may be read-only once it is filled
  NUMBA_CPU_NAME      with NUMBA_CPU_FEATURES, the processor to compile for, if not this one
  NUMBA_NUM_THREADS   the most threads to use
  OMP_NUM_THREADS     the threads to use unless the program sets another cap
  NORMKIT_SHORTCUT=0  make calls take the plain Python route

To fill the cache, as for a container image, run your own program once on its usual inputs.""",
    )
    parser.add_argument("--version", action="version", version=f"normkit {nk.__version__}")
    parser.add_argument(
        "-v", "--verbose", action="store_true", help="log each kernel that is compiled or loaded"
    )
    return parser.parse_args()


def main() -> None:
    if read_arguments().verbose:
        logging.basicConfig(format="%(name)s: %(message)s")
        logging.getLogger("normkit").setLevel(logging.DEBUG)
    libraries = ", ".join(f"{name} {version(name)}" for name in ("numba", "numpy", "ml_dtypes"))
    found = [name for name in ("torch", "jax", "cupy") if find_spec(name)]
    print(f"normkit {nk.__version__} on Python {platform.python_version()}, {libraries}")
    print(f"CPU:  {describe_threads()}; vectors of {LANES} float32 values")
    if reason := shortcut.why_off():
        print(f"      Calls take the plain Python route, as {reason}")
    print(f"CUDA: {gpu_status()}")
    print(f"Compile cache: {writable_folder() or 'no folder can be written'}")
    print(f"Array libraries beside NumPy: {', '.join(found) or 'none'}")

    rng = np.random.default_rng(0)
    x, dy = rng.standard_normal((2, 2048, 768), np.float32)
    x += 1000
    weight = rng.standard_normal(768, np.float32)
    print(
        f"\nForward and backward on float32 {x.shape} with mean 1000. Errors are against float64."
    )
    print(f"{'':24}{'error of y':>12}{'error of dx':>13}{'time':>11}")
    for norm, axis in (("layer norm", 1), ("batch norm", 0)):
        exact = plain(x.astype(np.float64), weight, dy.astype(np.float64), axis)
        for name, function in (("normkit", ours), ("NumPy", plain)):
            call = partial(function, x, weight, dy, axis)
            y, dx, *_ = (np.abs(a - b).max() for a, b in zip(call(), exact, strict=True))
            print(f"{norm:13}{name:11}{y:12.1e}{dx:13.1e}{milliseconds(call):8.2f} ms")


if __name__ == "__main__":
    main()
