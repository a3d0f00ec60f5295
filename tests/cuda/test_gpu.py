"""What only a real device shows: streams, graphs, threads, and CuPy's arrays."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import normkit as nk
from tests.contract.backends import Cpu, Gpu
from tests.contract.cases import add_mask, call, draw, every
from tests.reference import assert_within_bounds

pytestmark = pytest.mark.gpu

# Enough work for every multiprocessor, and for every level of summing.
FAMILIES = [
    call("layer", 4100, 256),
    call("rms", 40, 4096),
    call("layer", 40, 16_384),
    call("rms", 300, 1001),
    call("layer", 3, 70_000),
    call("add_layer", 300, 1000, dropout=0.25, seed=7),
    call("layer", 4, 96, 400, axis=1),
    call("layer", 2, 2000, 40, axis=1),
    call("batch", 16, 3, 64, 64),
    call("batch", 9000, 24),
    call("batch", 16, 8, 49, given=True),
    call("group", 6, 32, 16, 16, groups=4),
    call("group", 6, 16, 16, 32, groups=4, channel_axis=-1),
]


@pytest.fixture
def gpu():
    return Gpu()


@pytest.fixture
def unpooled(gpu):
    """An allocation for each array, so that compute-sanitizer knows its bounds."""
    with gpu.cupy.cuda.using_allocator(
        lambda size: gpu.cupy.cuda.MemoryPointer(gpu.cupy.cuda.Memory(size), 0)
    ):
        yield


class Staged(Cpu):
    def call(self, function, *args, **options):
        return super().call(function, *args, **options, backend="cuda")


@every(FAMILIES)
@pytest.mark.parametrize("masked", [False, True])
def test_each_family(gpu, call, masked, unpooled):
    case = draw(call, np.float16, mean=30)
    (add_mask(case, "positions") if masked else case).check(gpu)


@every(FAMILIES[::2])
def test_numpy_arrays(gpu, call):
    draw(call).check(Staged())


@every(FAMILIES)
def test_a_captured_graph_replays_on_new_data(gpu, call):
    """Capture fails on any synchronization, and records only the current stream."""
    first, second = draw(call), draw(call, rng=1)
    arguments, dy = first.arguments(gpu), gpu.put(second.dy)
    first.run(gpu)
    with gpu.cupy.cuda.Stream() as stream:

        def step():
            result, saved = gpu.call(f"{call.norm}_forward", **arguments)
            return result, nk.backward(dy, saved)

        step()
        stream.begin_capture()
        result, gradients = step()
        graph = stream.end_capture()
        for name, value in second.inputs().items():
            if isinstance(value, np.ndarray):
                arguments[name].set(value)
        graph.launch(stream)
        stream.synchronize()
    second.dtotal = None
    y, total = map(gpu.get, result) if isinstance(result, tuple) else (gpu.get(result), None)
    dx, dweight = gpu.get(gradients.x), gpu.get(gradients.weight)
    assert_within_bounds(second.expected(total), y=y, dx=dx, dweight=dweight)


def test_a_graph_without_a_seed_drops_other_elements_on_each_replay(gpu):
    ones, zeros = (gpu.put(np.full((8, 64), value, np.float32)) for value in (1, 0))
    with (
        gpu.cupy.cuda.Stream() as stream,
        gpu.cupy.cuda.using_allocator(gpu.cupy.cuda.MemoryPool().malloc),
    ):

        def step():
            (_, total), saved = nk.add_layer_norm_forward(ones, zeros, dropout=0.5)
            return total, nk.backward(zeros, saved, ones).x

        step()
        stream.begin_capture()
        results = step()
        graph, replays = stream.end_capture(), []
        for _ in range(2):
            graph.launch(stream)
            stream.synchronize()
            replays.append([gpu.get(array) for array in results])
    assert (replays[0][0] != replays[1][0]).any()
    for total, dx in replays:
        np.testing.assert_array_equal(dx, total)


def test_threads_that_have_no_context_yet(gpu):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda each: draw(each).check(Staged()), FAMILIES))


def test_mixed_arrays_are_refused(gpu):
    x = gpu.put(np.ones((2, 3), np.float32))
    with pytest.raises(TypeError, match=r"weight is a numpy.ndarray, but x is a CuPy array on GPU"):
        nk.layer_norm(x, np.ones(3, np.float32))
    with pytest.raises(TypeError, match="weight is a CUDA array"):
        nk.layer_norm(np.ones((2, 3), np.float32), x[0])
    with pytest.raises(ValueError, match="x is on 'cuda'"):
        nk.layer_norm(x, backend="cpu")


def test_an_array_off_its_elements_is_refused(gpu):
    """The GPU would fault, and take the whole context with it."""
    x = gpu.put(np.ones((2, 3), np.float32))
    nk.layer_norm(x)
    odd = gpu.cupy.ndarray(x.shape, x.dtype, gpu.cupy.cuda.alloc(64) + 1)
    with pytest.raises(ValueError, match="not aligned"):
        nk.layer_norm(odd)
