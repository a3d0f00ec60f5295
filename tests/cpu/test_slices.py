"""Groups with so many channels that kernels take them in slices."""

import numpy as np
import pytest

from tests.contract.backends import BACKENDS
from tests.contract.cases import DTYPES, MASKS, add_mask, call, draw, every

SLICED = [
    call("group", 3, 2 * 2101, 3, groups=2),
    call("group", 3, 5, 2 * 2101, groups=2, channel_axis=-1),
    call("group", 2, 9, 700, 3, groups=1, channel_axis=2),
    call("group", 2, 2, 2050, 40, groups=1, channel_axis=2),
    call("group", 1, 150, 2100, groups=1, channel_axis=-1),
    call("group", 1, 2100, 1100, groups=1),
]
CPU = BACKENDS["cpu"]()


@pytest.mark.parametrize(("mean", "sd"), [(0.5, 2), (1e4, 1), (1e30, 1e25), (0, 1e-25)])
@every(SLICED[:-1])
def test_all_slices_make_one_statistic(call, mean, sd):
    draw(call, mean=mean, sd=sd, eps=0).check(CPU)


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", MASKS)
@every(SLICED)
def test_masks(call, kind):
    add_mask(draw(call, mean=1e4), kind).check(CPU)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        ("float64", {}),
        ("bfloat16", {}),
        ("float32", {"activation": "silu", "skip": True}),
        ("float32", {"leading": 1}),
    ],
    ids=str,
)
@every(SLICED[:3])
def test_dtypes_and_options(call, dtype, options):
    draw(call, DTYPES[dtype], **options).check(CPU)


@every(SLICED[:2])
def test_without_parameters(call):
    case = draw(call)
    case.weight = case.bias = None
    case.check(CPU)


@pytest.mark.exhaustive
@every(SLICED[:2])
def test_gaps_between_examples(call):
    case = draw(call)
    case.x = np.stack([case.x, np.full_like(case.x, np.nan)], 1)[:, 0]
    case.check(CPU)
