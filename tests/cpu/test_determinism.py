"""The bits depend on neither the number of threads nor, for a row, on its batch."""

from itertools import product

import numpy as np
import pytest

import normkit as nk
from normkit._cpu.runtime import kernels
from normkit._cpu.runtime.threads import _Threads
from normkit._cpu.schedule.choose import block_by_block
from normkit._cpu.schedule.sharing import Sharing, quickest
from tests.contract.backends import BACKENDS
from tests.contract.cases import call, draw

CALLS = [
    call("layer", 3, 100_001),
    call("rms", 5, 70, 1500, axis=1),
    call("add_layer", 700, 500, dropout=0.3, seed=7),
    call("layer", 30_001, 7),
    call("layer", 3001, 30, 3, axis=1),
    call("layer", 20, 3001, 3, axis=1),
    call("instance", 301, 200, 4),
    call("instance", 3001, 3, 36),
    call("batch", 20, 30, 700),
    call("batch", 50, 1, 9000),
    call("batch", 100_001, 3),
    call("batch", 300, 2500),
    call("group", 3, 60, 2000, groups=6),
    call("group", 3, 2000, 60, groups=6, channel_axis=-1),
    call("group", 700, 2000, groups=2),
    call("group", 1, 2100, 1030, groups=1),
    call("group", 2, 70, 2 * 2100, groups=2, channel_axis=-1),
    call("layer", 300, 500, activation="relu", skip=True),
    call("group", 1, 8, 20_000, groups=2, activation="silu"),
    call("batch", 3001, 70, activation="relu6", skip=True),
    call("layer", 3, 150, 700, leading=1),
    call("layer", 130, 9, 300, leading=1),
    call("batch", 20, 30, 700, leading=1, given=True),
]
ROWS = [call("layer", 1301, 300), call("rms", 301, 5000), call("layer", 150, 20_011)]


@pytest.mark.parametrize(
    ("shaped", "dtype"),
    [*product(CALLS, ["float32"]), *product(ROWS, ["float32", "float64", "bfloat16"])],
    ids=str,
)
def test_any_number_of_threads_gives_the_same_bits(shaped, dtype, monkeypatch, fresh_plans):
    # Numba runs more logical threads than it has real ones in turn.
    threads_at_once = _Threads()
    monkeypatch.setattr(kernels, "THREADS", threads_at_once)
    monkeypatch.setattr(kernels, "SLOWEST", 1.0)  # so a plan's first call takes the threads
    case, backend = draw(shaped, dtype, mean=3), BACKENDS["cpu"]()
    threads_at_once.cap = 1
    expected = case.check(backend)
    threads_at_once.cap = 2
    for threads in (2, 3, 7, 64):
        for way in ("units", "parts", "blocks"):
            asked = set()

            def forced(problem, variant, settings, cap, threads=threads, way=way, asked=asked):
                asked.add((variant.forward, cap))
                if cap == 1:
                    return quickest(problem, variant, settings, cap)
                if way == "blocks":
                    settings = block_by_block(problem, variant, settings) or settings
                return Sharing(settings, threads, way == "parts")

            monkeypatch.setattr(kernels, "quickest", forced)
            fresh_plans()
            for name, result in case.run(backend).items():
                np.testing.assert_array_equal(result, expected[name], err_msg=name)
            assert asked >= {(True, 2), (False, 2)} or not threads_at_once.usable


@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16"])
@pytest.mark.parametrize("width", [3, 15, 16, 64, 777, 5000, 40_000])
def test_a_rows_bits_do_not_depend_on_its_batch(width, dtype):
    case = draw(call("layer", 23, width), dtype, mean=0)
    case.x[::3] += 50  # these rows take a second attempt, and their neighbours with them
    y, saved = nk.layer_norm_forward(case.x, case.weight, case.bias)
    dx = nk.backward(case.dy, saved).x
    for rows in (slice(0, 1), slice(1, 2), slice(5, 12), slice(22, 23)):
        part, saved = nk.layer_norm_forward(case.x[rows].copy(), case.weight, case.bias)
        np.testing.assert_array_equal(part, y[rows])
        np.testing.assert_array_equal(nk.backward(case.dy[rows], saved).x, dx[rows])
