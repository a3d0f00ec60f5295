"""The back ends that the contract suite runs on. Tests hold NumPy arrays; a back end moves them."""

from contextlib import contextmanager
from importlib.util import find_spec

import numpy as np
import pytest
from numpy.lib.array_utils import byte_bounds

import normkit as nk

HAS_CUDA_COMPILER = find_spec("numba_cuda") is not None  # there is none for macOS


class Cpu:
    marks = ()
    rows_are_independent = True  # a layer-norm row has the same bits in any batch
    keeps_layout = True  # results have x's order in memory

    @classmethod
    def runs_by_default(cls, smoke):
        """Whether a test runs here when no `--backend` is given."""
        return True

    @contextmanager
    def running(self, test):
        """Surrounds each test: the place to skip it, or to set up and tear down."""
        yield self

    def put(self, array):
        """A NumPy array as this back end takes it, with the same strides."""
        return array

    def get(self, array):
        """A result as a NumPy array, with the same strides."""
        assert isinstance(array, np.ndarray)
        return array

    def call(self, function, *args, **options):
        """Call a public function by name, on arrays from `put`."""
        return getattr(nk, function)(*args, **options)

    def backward(self, dy, saved, dtotal=None):
        return nk.backward(dy, saved, dtotal=dtotal)


class Dask(Cpu):
    """Every array is cut in a few uneven chunks, so most statistics span several."""

    rows_are_independent = keeps_layout = False

    @classmethod
    def runs_by_default(cls, smoke):
        return False

    def __init__(self):
        self.array = pytest.importorskip("dask.array")

    def put(self, array):
        long_axes = np.argsort(array.shape)[::-1][:3].tolist()
        chunks = [n * 2 // (5 if a == long_axes[0] else 3) for a, n in enumerate(array.shape)]
        chunks = [max(n, 1) if a in long_axes else -1 for a, n in enumerate(chunks)]
        return self.array.from_array(array, tuple(chunks), name=False)

    def get(self, array):
        assert isinstance(array, self.array.Array)
        result = np.asarray(array.compute(scheduler="sync"))
        assert (result.shape, result.dtype) == (array.shape, array.dtype)
        return result

    def call(self, function, *args, **options):
        if "out" in options:
            pytest.skip("a lazy result cannot be written to out")
        return super().call(function, *args, **options)


class Gpu(Cpu):
    """CuPy arrays on a real device."""

    marks = (pytest.mark.gpu,)
    rows_are_independent = False

    @classmethod
    def runs_by_default(cls, smoke):
        return find_spec("cupy") is not None

    def __init__(self):
        self.cupy = pytest.importorskip("cupy")
        if not self.cupy.is_available():
            pytest.skip("no CUDA device")

    def put(self, array):
        if array.size == 0:
            return self.cupy.empty(array.shape, array.dtype)
        low, high = byte_bounds(array)
        # Keeping the offset from a 256-byte boundary keeps a view's misalignment.
        start = self.cupy.cuda.alloc(high - low + low % 256) + low % 256
        start.copy_from_host(low, high - low)
        first = start + (array.ctypes.data - low)
        return self.cupy.ndarray(array.shape, array.dtype, first, array.strides)

    def get(self, array):
        assert isinstance(array, self.cupy.ndarray)
        order = np.argsort([-abs(stride) for stride in array.strides], kind="stable")
        return array.transpose(*order.tolist()).get().transpose(np.argsort(order))


class Emulated(Cpu):
    """The CUDA kernels without a device, through `backend="cuda"`. Subclasses say how they run."""

    rows_are_independent = False
    largest = 20_000  # elements; a test with a larger array is skipped

    @classmethod
    def runs_by_default(cls, smoke):
        return False

    @contextmanager
    def running(self, test):
        if test.get_closest_marker("large"):
            pytest.skip("too large to emulate")
        yield self

    def put(self, array):
        if array.size > self.largest:
            pytest.skip("too large to emulate")
        return array

    def call(self, function, *args, **options):
        return super().call(function, *args, **options, backend="cuda")


class Simulator(Emulated):
    @contextmanager
    def running(self, test):
        from numba import config

        if not config.ENABLE_CUDASIM:
            pytest.fail("set NUMBA_ENABLE_CUDASIM=1 to use the simulator")
        with super().running(test):
            yield self


class Ptx(Emulated):
    """The compiled kernels and the real launcher, on a stand-in driver that interprets PTX."""

    @classmethod
    def runs_by_default(cls, smoke):
        return smoke and HAS_CUDA_COMPILER

    @contextmanager
    def running(self, test):
        from tests.cuda import standin

        with super().running(test), standin.installed():
            yield self


BACKENDS = {"cpu": Cpu, "dask": Dask, "gpu": Gpu, "ptx": Ptx, "simulator": Simulator}
