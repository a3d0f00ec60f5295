"""Kernels touch nothing past the end of an array. A fault here kills the test process."""

import ctypes
import math
import mmap
import sys

import numpy as np
import pytest

from normkit._core.options import ACTIVATIONS
from normkit._cpu.runtime import buffers, kernels
from normkit._cpu.schedule import choose, cuts
from tests.contract.backends import Cpu
from tests.contract.cases import (
    DTYPES,
    MASKS,
    add_mask,
    call,
    draw,
    every,
    in_turn,
    with_residual_in,
)

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")


def guarded(shape, dtype, strides):
    """A dense array that ends where an unreadable page begins."""
    size = math.prod(shape) * dtype.itemsize
    room = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = mmap.mmap(-1, room + mmap.PAGESIZE)
    memory.write(b"\xff" * room)
    guard = ctypes.c_void_p(np.frombuffer(memory, np.uint8).ctypes.data + room)
    assert ctypes.CDLL(None).mprotect(guard, mmap.PAGESIZE, 0) == 0
    return np.ndarray(shape, dtype, memory, room - size, strides)


class Guarded(Cpu):
    def put(self, array):
        copy = guarded(array.shape, array.dtype, None)
        copy[...] = array
        return copy


def pretend_caches(monkeypatch, first, last):
    """Small caches reach the parts, slots, samples and streaming stores that large arrays do."""
    for name, size in {"L1": first, "L2": 4 * first, "PART": first // 2, "SEGMENT": 192}.items():
        monkeypatch.setattr(cuts, name, size)
    monkeypatch.setattr(choose, "L1", first)
    monkeypatch.setattr(choose, "LAST_LEVEL", last)


@pytest.fixture(autouse=True)
def guarded_results_and_scratch(monkeypatch, fresh_plans):
    monkeypatch.setattr(kernels, "STACK_SCRATCH", 0)
    monkeypatch.setattr(buffers, "allocator", lambda *form: lambda: guarded(*form))


@in_turn(
    "call, small_caches, mask, dtype",
    [
        call("layer", 8, 3),
        call("layer", 21, 301),
        call("add_layer", 8, 5, dropout=0.5, seed=1),
        call("add_rms", 21, 301),
        call("add_layer", 9, 601),
        call("add_layer", 9, 601, dropout=0.5, seed=1),
        call("layer", 2, 8, 3, axis=1),
        call("layer", 2, 40, 301, axis=1),
        call("batch", 8, 3),
        call("batch", 2501, 3),
        call("batch", 70, 1101),
        call("batch", 3, 8, 5),
        call("batch", 3, 8, 5, given=True),
        call("batch", 6, 2, 6001),
        call("group", 2, 24, 3, groups=4),
        call("group", 29, 24, 3, groups=4),
        call("layer", 29, 40, 3, axis=1),
        call("layer", 2, 301, 3, axis=1),
        call("batch", 301, 3, 4),
        call("instance", 45, 3, 21),
        call("group", 2, 4, 5001, groups=2),
        call("group", 2, 300, 21, groups=3, channel_axis=-1),
    ],
    [False, True],
    [None, "positions", "elements"],
    ["float32", "float64", "bfloat16"],
    always=lambda small_caches, mask, dtype: dtype == "float32",
)
@pytest.mark.thorough
def test_arrays_that_end_at_an_unreadable_page(call, dtype, mask, small_caches, monkeypatch):
    if small_caches:
        pretend_caches(monkeypatch, first=1024, last=1)
    case = draw(call, dtype, mean=3)
    if mask:
        add_mask(case, mask)
    case.check(Guarded())


@pytest.mark.parametrize("dtypes", ["bfloat16 float32", "float64 float16"])
def test_results_of_different_item_sizes_pass_the_cache(dtypes, monkeypatch):
    pretend_caches(monkeypatch, first=2**15, last=1)
    monkeypatch.setattr(cuts, "SEGMENT", 2048)
    for shape in [(8, 2304), (8, 2500), (7, 2501)]:  # their starts are aligned alike, or not
        with_residual_in(draw(call("add_layer", *shape)), *dtypes.split()).check(Guarded())


@pytest.mark.exhaustive
@pytest.mark.parametrize("mask", [None, "positions", "elements"])
def test_slices_of_any_size(mask, monkeypatch):
    rng = np.random.default_rng(0)
    monkeypatch.setattr(cuts, "_SLICE", 64)
    for _ in range(60):
        batch, groups, outer, inner = (int(n) for n in rng.choice([1, 1, 2, 3, 7], 4))
        shape = batch, outer**2, groups * int(rng.integers(33, 70)), inner**2
        case = draw(call("group", *shape, groups=groups, channel_axis=2), mean=300)
        (add_mask(case, mask) if mask else case).check(Guarded())


def any_call(rng):
    """The axes share about 50,000 elements in any proportion, and some have size 1."""
    shares = rng.dirichlet([0.6] * 4)
    batch, groups, depth, positions = (round(5e4**share) for share in shares)
    channels = groups * depth
    return [
        call("layer", batch * groups, depth * positions),
        call("layer", batch, channels, positions, axis=1),
        call("batch", batch + 1, channels, positions),
        call("batch", batch + 1, channels, positions, given=True),
        call("group", batch * positions, channels, groups=groups),
        call("group", batch, channels, positions, groups=groups),
        call("group", batch, positions, channels, groups=groups, channel_axis=-1),
    ][rng.integers(7)]


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.thorough
def test_any_shape_with_any_caches(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    pretend_caches(monkeypatch, first=512 << seed % 4, last=[1, 2**30][seed // 4])
    for _ in range(60):
        case = draw(any_call(rng), mean=3)
        if rng.random() < 0.3:
            add_mask(case, "positions")
        case.check(Guarded())


@every(
    [
        call("layer", 9, 733, activation="gelu"),
        call("group", 2, 4, 1301, groups=2, activation="silu", skip=True),
        call("batch", 301, 155, activation="silu"),
    ]
)
@pytest.mark.thorough
def test_epilogues_that_pass_the_cache(call, monkeypatch):
    pretend_caches(monkeypatch, first=4096, last=1)
    draw(call, mean=3).check(Guarded())


@pytest.mark.parametrize("seed", range(200))
def test_any_epilogue_with_any_caches(seed, monkeypatch, request):
    """Nearly every seed compiles two kernels."""
    if not request.config.getoption("huge"):
        pytest.skip("needs --huge")
    rng = np.random.default_rng(seed)
    pretend_caches(monkeypatch, first=512 << seed % 7, last=[1, 1, 2**30][seed % 3])
    activation = ACTIVATIONS[seed % len(ACTIVATIONS)]
    shaped = any_call(rng)
    if shaped.norm == "layer_norm" and rng.random() < 0.4:
        shaped = call("add_layer", *shaped.shape, dropout=rng.choice([0, 0.3]), seed=1)
    dtype = DTYPES[rng.choice(list(DTYPES), p=[0.5, 0.2, 0.15, 0.15])]
    skip = activation is None or rng.random() < 0.5
    case = draw(shaped, dtype, mean=3, activation=activation, skip=skip)
    if rng.random() < 0.5:
        add_mask(case, rng.choice(MASKS[:6]))
    case.check(Guarded())
