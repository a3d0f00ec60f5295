"""How work would be shared out on a machine with 64 cores. No kernel runs."""

from itertools import product

import numpy as np
import pytest

from normkit._core.backend import FLOAT32, FLOAT64, Layout, Problem
from normkit._cpu.schedule.choose import schedule
from normkit._cpu.schedule.sharing import quickest


def shared(layout, dtype, forward, sets=1):
    real = FLOAT64 if dtype == "float64" else FLOAT32
    problem = Problem(layout, np.dtype(dtype), real, real, real, True, 1e-5, sets=sets)
    return quickest(problem, *schedule(problem, forward), cap=64)


@pytest.mark.parametrize("forward", [True, False])
@pytest.mark.parametrize(
    ("layout", "dtype"),
    [
        (Layout(2048, 1, 1, 768, 1), "float32"),
        (Layout(4096, 1, 1, 4096, 1), "float16"),
        (Layout(8, 1, 1, 2**21, 1), "float32"),
        (Layout(2**21, 1, 1, 3, 1), "float32"),
        (Layout(64, 96, 3136, 1, 1, weight_on_outer=True), "float32"),
        (Layout(1, 32, 64, 1, 3136), "float32"),
        (Layout(1, 2**18, 64, 1, 1), "float32"),
        (Layout(4, 1, 32, 10, 4096), "float32"),
    ],
    ids=str,
)
def test_a_large_machine_gets_work_for_most_of_its_threads(layout, dtype, forward):
    assert shared(layout, dtype, forward).threads >= 32


@pytest.mark.parametrize("forward", [True, False])
@pytest.mark.parametrize(
    "layout",
    [
        Layout(2048, 1, 1, 768, 1),
        Layout(4096, 1, 1, 4096, 1),
        Layout(200, 1, 1, 20_000, 1),
        Layout(160, 1, 1, 4000, 2),
        Layout(128, 7, 1, 4000, 1),
        Layout(1300, 400, 2, 1, 1, weight_on_outer=True),
    ],
    ids=str,
)
def test_many_threads_keep_within_the_scratch_limit(layout, forward):
    way = shared(layout, "float32", forward)
    assert way.scratch_bytes <= max(0.4 * layout.size, 2**20) + way.threads * 2**16


@pytest.mark.parametrize("forward", [True, False])
@pytest.mark.parametrize("channels", [2000, 4096, 12_500, 100_000])
@pytest.mark.parametrize(("outer", "inner"), [(1, 4), (4, 1), (64, 1), (16, 4), (200, 49)])
def test_a_wide_group_takes_a_few_times_its_parameters(outer, inner, channels, forward):
    layout = Layout(4, outer, 1, channels, inner)
    way = shared(layout, "float32", forward)
    limit = max(0.4 * layout.size, 2**20, 5 * 8 * channels)
    assert way.scratch_bytes <= limit + way.threads * 2**16


@pytest.mark.parametrize("forward", [True, False])
@pytest.mark.parametrize("sets", [2, 8, 128, 512, 2048])
def test_sets_of_any_size_share_out_within_the_scratch_limit(sets, forward):
    layout = Layout(2048, 1, 1, 1152, 1)
    way = shared(layout, "float32", forward, sets)
    assert way.threads >= 32
    assert way.scratch_bytes <= max(0.4 * layout.size, 2**20) + way.threads * 2**16


@pytest.mark.parametrize("forward", [True, False])
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_wide_channels_last_rows_keep_within_the_scratch_limit(dtype, forward):
    sizes = product([1, 2, 3, 8], [64, 130, 250, 351, 700, 1500], [1700, 2048, 3600, 4096])
    for (batch, rows, width), groups in product(sizes, [2, 8, 32]):
        layout = Layout(batch, rows, groups, width // groups, 1)
        way = shared(layout, dtype, forward)
        limit = max(layout.size * np.dtype(dtype).itemsize / 10, 2**20)
        assert way.scratch_bytes <= limit + way.threads * 2**16, layout


@pytest.mark.parametrize(
    ("dtype", "forward", "elements"),
    [
        ("float32", True, 2**15),
        ("float32", False, 2**14),
        ("float64", True, 2**14),
        ("float64", False, 2**13),
    ],
)
def test_threads_start_at_the_documented_size(dtype, forward, elements):
    at, below = (Layout(size // 64, 1, 1, 64, 1) for size in (elements, elements // 2))
    assert shared(at, dtype, forward).threads > 1
    assert shared(below, dtype, forward).threads == 1
