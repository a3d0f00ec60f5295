"""The column family takes whole rows where it can, and bunches rows that lie far apart."""

import numpy as np
import pytest

from normkit._cpu.runtime import kernels
from normkit._cpu.schedule import choose, cuts
from tests.contract.backends import BACKENDS
from tests.contract.cases import add_mask, call, draw, every

CPU = BACKENDS["cpu"]()


@pytest.fixture
def scheduled(monkeypatch, fresh_plans):
    """The settings of each pass, with caches that do not depend on the machine."""
    found = []

    def recorded(problem, forward):
        variant, settings = choose.schedule(problem, forward)
        found.append(settings)
        return variant, settings

    monkeypatch.setattr(kernels, "schedule", recorded)
    monkeypatch.setattr(cuts, "L2", 2**17)
    monkeypatch.setattr(choose, "LAST_LEVEL", 2**30)
    return found


@pytest.mark.parametrize("mask", [None, "elements"])
def test_each_row_counts_once_whatever_is_left_after_the_bunches(mask, scheduled):
    for rows in range(32, 49):
        case = draw(call("batch", rows, 40 * 8), mean=3)
        (add_mask(case, mask) if mask else case).check(CPU)
    assert all(s.spreads_rows for s in scheduled)


@pytest.mark.parametrize("left_over", [0, 1, 5])
def test_folded_rows_in_parts_with_a_short_last_one(left_over, scheduled):
    draw(call("batch", 2**15 + 320 + left_over, 3), mean=1e4).check(CPU)
    assert all(s.spreads_rows and s.fold > 1 and s.parts > 1 for s in scheduled)


@every(
    [
        call("batch", 131, 3001),
        call("batch", 131, 3001, given=True),
        call("batch", 67, 301, 9),
        call("group", 2, 67, 3000, groups=4, channel_axis=-1),
    ]
)
def test_rows_wider_than_a_strip(call, scheduled):
    draw(call, mean=1e4).check(CPU)
    assert all(s.spreads_rows and s.sums > 2048 for s in scheduled)


def test_far_apart_rows_with_gaps(scheduled):
    case = draw(call("batch", 131, 1500), mean=3)
    case.x = np.pad(case.x, [(0, 0), (0, 3)], constant_values=np.nan)[:, :-3]
    case.check(CPU)
    assert all(s.spreads_rows and s.gap for s in scheduled)
