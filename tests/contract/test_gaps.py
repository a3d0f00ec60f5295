"""Rows with gaps between them, such as slices of a packed QKV, are read where they lie."""

import numpy as np
import pytest

from normkit._arrays.host import HOST
from normkit._calls.operation import prepare
from tests.contract.cases import (
    add_mask,
    assert_same_bits,
    call,
    draw,
    every,
    memory_order,
    with_parameters,
)


def packed(x, axis):
    """x as the middle one of three arrays that alternate along an axis. The others are NaN."""
    others = np.full_like(x, np.nan)
    return np.split(np.concatenate([others, x, others], axis), 3, axis)[1]


VIEWS = {
    "keys": lambda x: packed(x, 2),
    "heads-first": lambda x: packed(x.swapaxes(1, 2).copy(), 2).swapaxes(1, 2),
    "columns": lambda x: packed(x, 3),
    "examples": lambda x: packed(x, 1),
}


@pytest.mark.parametrize("view", VIEWS)
@every([call("rms", 2, 19, 3, 49), call("layer", 2, 19, 3, 7), call("add_layer", 2, 19, 3, 49)])
def test_views(backend, call, view):
    case = draw(call)
    case.x = VIEWS[view](case.x)
    results = case.check(backend)
    for name in ("y", "dx"):
        assert memory_order(results[name]) == memory_order(case.x)
        assert results[name].transpose(memory_order(case.x)).flags.c_contiguous
    case.x = case.x.copy("K")
    for name, result in case.run(backend).items():
        if result is not None and backend.rows_are_independent:
            assert_same_bits(result, results[name])


@pytest.mark.parametrize("leading", [1, 3])
def test_with_sets_a_mask_and_dropout(backend, leading):
    case = draw(call("add_layer", 3, 7, 5, 49, dropout=0.3, seed=5))
    case = add_mask(with_parameters(case, leading, leading), "lengths")
    case.x = VIEWS["keys"](case.x)
    case.check(backend)


def test_a_wider_dy(backend):
    case = draw(call("rms", 2, 19, 3, 49))
    case.x, case.dy = VIEWS["keys"](case.x), case.dy.astype(np.float64)
    case.check(backend)


@pytest.mark.parametrize("view", VIEWS)
def test_nothing_is_copied(view):
    x = VIEWS[view](np.zeros((2, 19, 3, 49), np.float32))
    assert not prepare(HOST, ("rms_norm", -1), (x,))[0].plan.copied.x
