"""A mask that is broadcast along some of the batch axes is read in place."""

from itertools import product

import numpy as np
import pytest

import normkit as nk
from tests.contract.backends import BACKENDS
from tests.contract.cases import call, draw

LEADING = (3, 2, 7)
PARTLY = [s for s in product(*((1, n) for n in LEADING)) if s not in (LEADING, (1, 1, 1))]
RARE = [
    call("layer", *LEADING, 5),
    call("layer", *LEADING, 5, 3, axis=3),
    call("layer", *LEADING, 40, 50, axis=3),
    call("rms", *LEADING, 17_000),
    call("add_layer", *LEADING, 5),
    call("add_layer", *LEADING, 83, dropout=0.3, seed=7),
    call("layer", *LEADING, 83, leading=1),
]


@pytest.mark.parametrize("leading", PARTLY, ids=str)
@pytest.mark.parametrize(
    "shaped",
    [
        call("layer", *LEADING, 83),
        *(pytest.param(each, marks=pytest.mark.exhaustive) for each in RARE),
    ],
    ids=str,
)
def test_it_gives_the_bits_of_the_expanded_mask(shaped, leading):
    case, backend = draw(shaped), BACKENDS["cpu"]()
    mask = np.random.default_rng(0).random(leading + shaped.shape[3:]) < 0.7
    whole = case.options["mask"] = np.broadcast_to(mask, shaped.shape).copy()
    case.x[~whole] = case.dy[~whole] = np.nan
    expected = case.check(backend)
    for form in (mask, np.broadcast_to(mask, shaped.shape), np.asfortranarray(mask)):
        case.options["mask"] = form
        for name, result in case.run(backend).items():
            np.testing.assert_array_equal(result, expected[name], err_msg=name)


@pytest.mark.parametrize("width", [83, pytest.param(17_000, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("leading", PARTLY, ids=str)
def test_moments(leading, width):
    rng = np.random.default_rng(0)
    x, mask = rng.random((*LEADING, width), np.float32), rng.random((*leading, width)) < 0.7
    found = nk.moments(x, axis=-1, mask=mask)
    np.testing.assert_allclose(found.var, x.var(-1, np.float64, where=mask), rtol=1e-5)
