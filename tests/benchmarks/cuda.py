"""The asv suite for a GPU, on CuPy arrays. It is skipped where there is none."""

from importlib.util import find_spec

import normkit as nk

from .contenders.ours import function_of
from .history import by_name, require, require_epilogue
from .workloads import FORWARD, PASSES, Workload

HALF = "bfloat16"
# About 400 MB each: eight times an H100's L2.
LARGE = [
    Workload("layer", (24576, 4096)),
    Workload("layer", (49152, 4096), dtype=HALF),
    Workload("layer", (262144, 768), dtype="float16"),
    Workload("layer", (3145728, 64), dtype=HALF),
    Workload("layer", (12288, 16384), dtype=HALF),
    Workload("rms", (24576, 8192), dtype=HALF),
    Workload("layer", (49152, 4096), dtype=HALF, add=True, dropout=0.1),
    Workload("layer", (320, 96, 56, 56), axis=1),
    Workload("batch", (128, 256, 56, 56), axis=1),
    Workload("batch", (256, 256, 56, 56), axis=1, dtype=HALF),
    Workload("batch", (256, 56, 56, 256), dtype=HALF),
    Workload("batch", (640, 3, 224, 224), axis=1),
    Workload("batch", (2048, 2048, 7, 7), axis=1, dtype=HALF),
    Workload("group", (160, 320, 64, 64), axis=1, groups=32, dtype=HALF),
    Workload("group", (160, 64, 64, 320), groups=32, dtype=HALF),
    Workload("instance", (192, 128, 64, 64), axis=1),
    Workload("batch", (256, 56, 56, 256), dtype=HALF, skip=True, activation="relu"),
    Workload("group", (160, 320, 64, 64), axis=1, groups=32, dtype=HALF, activation="silu"),
]
# What one layer of a model gets in a training step: 6 to 70 MB.
MODEL = [
    Workload("layer", (8192, 768), dtype=HALF),
    Workload("batch", (64, 28, 28, 512), dtype=HALF, skip=True, activation="relu"),
    Workload("rms", (4096, 4096), dtype=HALF),
    Workload("batch", (64, 56, 56, 64), dtype=HALF),
    Workload("group", (4, 320, 64, 64), axis=1, groups=32, dtype="float16"),
    Workload("layer", (32, 256, 1152), dtype=HALF, modulated=True),
    Workload("rms", (8192, 4096), dtype=HALF, add=True),
    Workload("group", (8, 64, 64, 320), groups=32, dtype="float16", activation="silu"),
    Workload("layer", (4096, 1024)),
    Workload("batch", (64, 512, 7, 7), axis=1),
    Workload("layer", (8192, 1024), dtype=HALF, add=True, dropout=0.1),
    Workload("batch", (64, 240, 28, 28), axis=1, activation="silu"),
]
# So small that the host's time is all there is.
SMALL = [
    Workload("layer", (8, 768)),
    Workload("layer", (8, 768), add=True),
    Workload("group", (2, 32, 8, 8), axis=1, groups=4),
    Workload("batch", (8, 32, 8, 8), axis=1),
    Workload("batch", (8, 32, 8, 8), axis=1, skip=True, activation="relu"),
]


class Cuda:
    version = "1"
    timeout = 300
    workloads = by_name(*LARGE, *SMALL)
    param_names = ("case", "pass")
    params = (list(workloads), list(PASSES))

    def setup(self, case, direction):
        require(find_spec("cupy"))
        import cupy

        require(cupy.is_available())
        if self.workloads[case].activation:
            require_epilogue()
        inputs, dy = self.workloads[case].arrays()
        self.inputs = {name: cupy.asarray(array) for name, array in inputs.items()}
        self.dy, self.wait = cupy.asarray(dy), cupy.cuda.get_current_stream().synchronize
        self.forward = function_of(self.workloads[case], "" if direction == FORWARD else "_forward")
        self.time_call(case, direction)

    def time_call(self, case, direction):
        result = self.forward(**self.inputs)
        if direction != FORWARD:
            nk.backward(self.dy, result[1])
        self.wait()
