"""The asv suite for the CPU. Raise a benchmark's `version` when an edit changes what it measures.

It also runs on older commits, where setup skips a feature they lack with NotImplementedError.
"""

import inspect
import math
import sys
from importlib.util import find_spec
from pathlib import Path

import normkit as nk

from . import compare, models, worker
from .workloads import BOTH, COMMON, FUSED, PASSES, Workload


def by_name(*workloads):
    return {str(workload): workload for workload in workloads}


def require(present):
    if not present:
        raise NotImplementedError


def installed(module):
    """A later commit's install can leave its cache folder, which imports as an empty package."""
    spec = find_spec(module)
    return spec and spec.has_location


def require_epilogue():
    require("activation" in inspect.signature(nk.layer_norm).parameters)


class _Timed:
    rounds = 1
    repeat = 9
    warmup_time = 0.05


class _Calls(_Timed):
    """Times `contender` on each of `workloads`, forward and forward + backward."""

    param_names = ("case", "pass")
    contender = "normkit"

    def __init_subclass__(cls):
        cls.params = (list(cls.workloads), list(PASSES))

    def setup(self, case, direction):
        workload = self.workloads[case]
        (way,) = worker.ways(self.contender, workload, direction, *workload.arrays())
        self.run = way.run
        self.run()

    def time_call(self, case, direction):
        self.run()


class Functions(_Calls):
    version = "1"
    workloads = by_name(*(each for each in COMMON if not each.add and not each.mask))


class Masks(_Calls):
    version = "1"
    workloads = by_name(
        Workload("layer", (16, 128, 768), mask=True),
        Workload("batch", (32, 256, 400), axis=1, mask=True),
    )


class AddNorm(_Calls):
    version = "1"
    workloads = by_name(
        Workload("layer", (2048, 768), add=True),
        Workload("layer", (2048, 768), add=True, dropout=0.1),
    )


class Inference(_Calls):
    version = "1"
    workloads = by_name(Workload("batch", (32, 64, 56, 56), axis=1, given=True))


class Fused(_Calls):
    version = "1"
    workloads = by_name(*FUSED)

    def setup(self, case, direction):
        require_epilogue()
        super().setup(case, direction)


class Layers(_Calls):
    version = "1"
    contender = "normkit-layers"
    workloads = by_name(Workload("layer", (1, 768)), Workload("batch", (256, 512), axis=1))

    def setup(self, case, direction):
        require(hasattr(nk, "LayerNorm"))
        super().setup(case, direction)


class PyTorch(_Calls):
    version = "1"
    contender = "normkit-torch"
    workloads = by_name(Workload("layer", (1, 768)), Workload("layer", (2048, 768)))

    def setup(self, case, direction):
        require(installed("normkit.torch"))
        super().setup(case, direction)


class VariableLengths(_Timed):
    """One pass over 10,000 different (batch, length) shapes. `torch` is PyTorch's own layer."""

    version = "1"
    params = (("normkit-torch", "torch"), ("LayerNorm", "BatchNorm1d"))
    param_names = ("contender", "layer")
    repeat = 3
    timeout = 300

    def setup(self, contender, layer):
        require(installed("normkit.torch"))
        import torch

        import normkit.torch

        self.layer = getattr(torch.nn if contender == "torch" else normkit.torch, layer)(16)
        values = torch.randn(16 * 626 * 16)
        shapes = [
            (batch, length, 16) if layer == "LayerNorm" else (batch, 16, length)
            for length in range(2, 627)
            for batch in range(1, 17)
        ]
        self.inputs = [values[: math.prod(shape)].view(shape) for shape in shapes]

    def time_calls(self, contender, layer):
        for x in self.inputs:
            self.layer(x)


class Models(_Timed):
    """A training step of four inverted residual blocks, as MobileNet and EfficientNet have."""

    version = "1"
    params = ("eager", "convert", "backend", "recompute")
    param_names = ("route",)
    timeout = 300

    def setup(self, route):
        require(installed("normkit.torch") and installed("normkit.torch._backend"))
        from .zoo.networks import inverted_residuals

        self.network = inverted_residuals(8)
        self.run = models.prepared(self.network, route)
        self.time_step(route)

    def time_step(self, route):
        models.step(self.network, self.run)


class Jax(_Calls):
    version = "1"
    contender = "normkit-jax"
    workloads = by_name(Workload("layer", (1, 768)), Workload("layer", (2048, 768)))

    def setup(self, case, direction):
        require(installed("normkit._jax"))
        super().setup(case, direction)


class Moments(_Timed):
    version = "1"
    params = (0, 1)
    param_names = ("axis",)

    def setup(self, axis):
        self.x = Workload("layer", (2048, 768)).arrays()[0]["x"]
        nk.moments(self.x, axis)

    def time_moments(self, axis):
        nk.moments(self.x, axis)


class Memory:
    """The whole process. x, dy, y and dx take 134 MB each."""

    version = "1"
    workloads = by_name(
        Workload("layer", (8192, 4096)), Workload("batch", (128, 64, 64, 64), axis=1)
    )
    params = (list(workloads),)
    param_names = ("case",)

    def setup_cache(self):
        """Fills the compile cache in another process, as the compiler's memory would count."""
        for case in self.workloads:
            self.peakmem_forward_and_backward(case)

    def peakmem_forward_and_backward(self, case):
        workload = self.workloads[case]
        (way,) = worker.ways("normkit", workload, BOTH, *workload.arrays())
        way.run()


class Start:
    """A new interpreter's import and first call."""

    version = "1"
    rounds = 1
    repeat = 3
    code = "import numpy, normkit; normkit.layer_norm(numpy.ones((8, 768), numpy.float32))"

    def timeraw_warm(self):
        return self.code

    timeraw_warm.warmup_time = 0.1

    def timeraw_cold(self):
        empty_cache = """
            import os, tempfile
            global folder
            folder = tempfile.TemporaryDirectory()
            os.environ["NUMBA_CACHE_DIR"] = folder.name
        """
        return self.code, empty_cache

    timeraw_cold.warmup_time = 0
    timeraw_cold.repeat = 1


class Ratios:
    """Steadier than times, as both sides are measured within a second of each other.

    torch.compile is left out for its compile time, so these are cases where another peer leads.
    """

    version = "1"
    unit = "ratio"
    timeout = 300
    workloads = by_name(
        Workload("layer", (128, 768)),
        Workload("layer", (2048, 768)),
        Workload("batch", (32, 56, 56, 64)),
        Workload("group", (4, 320, 64, 64), axis=1, groups=32),
    )
    params = (list(workloads), list(PASSES))
    param_names = ("case", "pass")

    def setup_cache(self):
        # The workers must import this package, which asv loads by a hook of its own. It goes
        # first, as opacus installs a package of the same name.
        sys.path.insert(0, str(Path(__file__).parents[1]))
        contenders = ["normkit", "torch", "jax", "onnxruntime", "floor"]
        rows = compare.compare(self.workloads.values(), contenders, duration=0.1)
        return {(row["case"], row["pass"]): row["seconds"] for row in rows}

    def track_time_over_fastest_peer(self, seconds, case, direction):
        """Lower is better, as asv assumes when it looks for regressions."""
        return 1 / compare.speedups(seconds[case, direction])["normkit"]

    def track_time_over_floor(self, seconds, case, direction):
        return seconds[case, direction]["normkit"] / seconds[case, direction]["floor"]
