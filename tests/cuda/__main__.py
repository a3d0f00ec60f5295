"""Everything that needs a GPU, in the environment as it is: python -m tests.cuda [STAGE ...]"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--backend", "gpu"]
SANITIZED = [*PYTEST, "tests/cuda/test_gpu.py::test_each_family"]


def sanitizer(tool):
    # CuPy probes for features, and the driver's refusals are no fault.
    options = ["--tool", tool, "--error-exitcode", "1", "--report-api-errors", "no"]
    return ["compute-sanitizer", *options, *SANITIZED]


STAGES = {
    "contract": [*PYTEST, "-n", "auto", "--huge", "-m", "gpu", "tests/cuda", "tests/contract"],
    "memcheck": sanitizer("memcheck"),
    "racecheck": sanitizer("racecheck"),
    "timing": [sys.executable, "-m", "tests.cuda.timing"],
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="*", help=f"any of {', '.join(STAGES)}; all by default")
    chosen = parser.parse_args().stages or list(STAGES)
    if unknown := set(chosen) - set(STAGES):
        parser.error(f"no such stage: {', '.join(unknown)}")
    path = os.pathsep.join(filter(None, [str(ROOT / "src"), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path, "PYTHONUNBUFFERED": "1"}
    # Tests skip without a device, and that must not look like a pass.
    probe = [sys.executable, "-c", "import cupy; cupy.cuda.Device().synchronize()"]
    if subprocess.run(probe, env=environment).returncode:
        sys.exit("These checks need CuPy and a GPU.")
    summary = []
    for stage in chosen:
        start = time.perf_counter()
        failed = subprocess.run(STAGES[stage], cwd=ROOT, env=environment).returncode
        summary.append(
            f"{stage}: {'FAILED' if failed else 'ok'} in {time.perf_counter() - start:.0f} s"
        )
    print(*summary, sep="\n")
    sys.exit(any("FAILED" in line for line in summary))


if __name__ == "__main__":
    main()
