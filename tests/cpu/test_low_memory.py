"""No call fails for want of memory that lies idle in the pool."""

import gc
import mmap
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

import normkit as nk
from normkit._cpu.runtime import buffers
from normkit._native import layouts, shortcut

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not shortcut.is_on() or layouts.FREE_THREADED,
    reason="needs Linux's limit on address space, and a pool",
)
MIB = 2**20
WIDTH = MIB // 1024  # float32 values, so that 256 rows are a MiB


@contextmanager
def address_space(spare):
    import resource

    gc.collect()
    nk.release_memory()
    used = int(Path("/proc/self/statm").read_text().split()[0]) * mmap.PAGESIZE
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (used + spare, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)
        nk.release_memory()


def as_tensor(array):
    return pytest.importorskip("torch").from_numpy(array)


@pytest.mark.parametrize(
    ("first", "second", "most_pooled"),
    [
        (np.asarray, np.asarray, 1024),
        (np.asarray, np.asarray, 128),  # the second result is too large for the pool
        (np.asarray, as_tensor, 1024),
        (as_tensor, np.asarray, 1024),
    ],
)
def test_results_that_are_never_alive_together(first, second, most_pooled, monkeypatch):
    monkeypatch.setattr(buffers, "MOST_BYTES", most_pooled * MIB)
    x, bias = np.zeros((160 * 256, WIDTH), np.float32), np.ones(WIDTH, np.float32)
    calls = (first(x[: 120 * 256]), None, first(bias)), (second(x), None, second(bias))
    for arguments in calls:  # compiling and starting threads take address space too
        nk.layer_norm(*arguments)
    with address_space(220 * MIB):
        assert [float(nk.layer_norm(*arguments)[-1, -1]) for arguments in calls] == [1, 1]


def test_a_mask_that_must_be_converted():
    x = np.ones((160 * 256, WIDTH), np.float32)
    mask = np.ones(x.shape, np.int8)
    nk.layer_norm(x, mask=mask, out=x)
    with address_space(180 * MIB):
        nk.layer_norm(x)
        assert not nk.layer_norm(x, mask=mask, out=x).any()


def test_a_backward_pass_that_is_repeated_on_a_scaled_copy():
    rng = np.random.default_rng(0)
    x = np.tile(rng.standard_normal(WIDTH, np.float32) * 1e10, (64 * 256, 1))
    dy = np.tile(rng.standard_normal(WIDTH, np.float32) * 1e30, (64 * 256, 1))
    _, saved = nk.layer_norm_forward(x, np.full(WIDTH, 1e10, np.float32))
    expected = nk.backward(dy, saved).x[-1].copy()
    assert np.isfinite(expected).all()
    with address_space(240 * MIB):
        buffers.allocator((120 * MIB,), np.dtype(np.uint8), (1,))()
        np.testing.assert_array_equal(nk.backward(dy, saved).x[-1], expected)


def test_a_device_that_is_full():
    """Its blocks are whatever its library allocates, and so is the error."""
    alive = []

    class Block:
        def __init__(self):
            if alive:
                raise OSError("the device is full")
            alive.append(None)

        def __del__(self):
            if hasattr(self, "used"):
                alive.clear()

    buffers.shelf("device", MIB).add(Block).used = True
    assert alive
    held = buffers.shelf("device", 2 * MIB).add(Block)
    with pytest.raises(OSError, match="the device is full"):
        buffers.shelf("device", 3 * MIB).add(Block)
    assert isinstance(held, Block)
