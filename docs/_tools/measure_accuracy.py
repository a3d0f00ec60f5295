"""Measures normkit's error and its peers' on hard inputs: python -m docs._tools.measure_accuracy"""

import json
from pathlib import Path

import numpy as np

from tests.benchmarks.compare import environment
from tests.benchmarks.contenders.ours import axis_option
from tests.benchmarks.worker import ways
from tests.benchmarks.workloads import BOTH, FORWARD, Workload
from tests.reference import reference

# Each kind of input: the call, and the mean and standard deviation of x.
CASES = {
    "ordinary": (Workload("layer", (64, 768)), 0, 1),
    "large mean": (Workload("layer", (64, 768)), 1e6, 1),
    "constant": (Workload("batch", (4, 2, 5, 5), axis=1), 3.3e7, 0),
    "squares overflow": (Workload("layer", (64, 768)), 0, 1e20),
    "small spread": (Workload("group", (2, 64, 64, 8), groups=2), 100, 0.1),
    "long sums": (Workload("batch", (2_000_000, 2), axis=1), 100, 1),
    "large halves": (Workload("rms", (64, 768), dtype="float16"), 0, 300),
    "many halves": (Workload("layer", (8192, 64), dtype="bfloat16"), 0, 1),
}
# The name of each way that a contender yields.
CONTENDERS = {
    "normkit": ["normkit"],
    "torch": ["PyTorch"],
    "jax": ["JAX, one pass", "JAX, two passes"],
    "onnxruntime": ["ONNX Runtime"],
}


def measure(kind, workload, mean, deviation):
    inputs, dy = workload.arrays()
    x = np.random.default_rng(1).normal(mean, deviation, workload.shape)
    inputs["x"] = x.astype(workload.dtype)
    options = axis_option(workload) | {"groups": workload.groups, "dy": dy}
    exact = reference(f"{workload.norm}_norm", **inputs, **options)

    row = {"kind": kind, "case": f"{workload}, N({mean:g}, {deviation:g})", "y": {}, "grad": {}}
    for direction, column, results in ((FORWARD, "y", {"y"}), (BOTH, "grad", exact.keys() - {"y"})):
        for contender, names in CONTENDERS.items():
            found = ways(contender, workload, direction, inputs, dy)
            for name, way in zip(names, found, strict=False):
                got = way.unpack(way.run())
                worst = max(exact[result].error(got[result], workload.dtype) for result in results)
                row[column][name] = float(f"{worst:.3g}")
    return row


if __name__ == "__main__":
    report = environment() | {"rows": [measure(kind, *case) for kind, case in CASES.items()]}
    path = Path(__file__).parents[1] / "measurements/accuracy.json"
    path.write_text(json.dumps(report, indent=1) + "\n")
