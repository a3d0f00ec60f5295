"""Rows with gaps between them, such as slices of a packed QKV, are read where they lie."""

import tracemalloc

import numpy as np
import pytest

import normkit as nk
from normkit._arrays.host import HOST
from normkit._calls.operation import prepare
from tests.contract.cases import (
    MASKS,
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
    for name in ("y", "dx") if backend.keeps_layout else ():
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


# Tables with a column left out, some channels of images, the first steps of series.
SLICES = [
    (call("batch", 301, 5), 1),
    (call("batch", 40, 3, 7), 1),
    (call("batch", 40, 3, 65), 2),
    *(
        pytest.param(*each, marks=pytest.mark.exhaustive)
        for each in [
            (call("batch", 301, 37, given=True), 1),
            (call("batch", 3, 4, 83), 2),
            (call("batch", 9, 7, 3, channel_axis=-1), 2),
            (call("batch", 37, 5, channel_axis=0), 1),
            (call("layer", 301, 5, axis=0), 1),
            (call("layer", 40, 7, 3, axis=1), 1),
            (call("group", 1, 6, 65, groups=2), 1),
            (call("group", 40, 6, 3, groups=2), 1),
            (call("group", 1, 301, 6, groups=2, channel_axis=-1), 2),
            (call("group", 3, 301, 6, groups=2, channel_axis=-1), 1),
            (call("instance", 1, 6, 65), 2),
            (call("instance", 3, 6, 35), 1),
        ]
    ),
]


@pytest.mark.parametrize(
    "mask", [None, *(pytest.param(kind, marks=pytest.mark.exhaustive) for kind in MASKS[:6])]
)
@pytest.mark.parametrize(("call", "axis"), SLICES, ids=str)
def test_slices_for_the_other_norms(backend, call, axis, mask):
    case = add_mask(draw(call), mask) if mask else draw(call)
    case.x = packed(case.x, axis)
    case.check(backend)
    case.dy = case.dy.astype(np.float64)
    case.check(backend)


@pytest.mark.parametrize(
    "norm",
    [
        lambda x, out: nk.moments(x, 0),
        lambda x, out: nk.moments(x, 1),
        lambda x, out: nk.batch_norm(x, out=out),
        lambda x, out: nk.layer_norm(x, out=out),
    ],
    ids=["column-moments", "row-moments", "batch", "layer"],
)
def test_a_memory_mapped_slice_is_read_in_place(tmp_path, norm):
    table = np.random.default_rng(0).normal(3, 2, (4000, 301)).astype(np.float32)
    np.save(tmp_path / "table.npy", table)
    x = np.load(tmp_path / "table.npy", mmap_mode="r")[:, 1:]
    out, expected = np.empty((2, *x.shape), x.dtype)
    dense = norm(table[:, 1:].copy(), expected)
    norm(x, out)  # compiling takes memory too
    nk.release_memory()
    tracemalloc.start()
    try:
        result, peak = norm(x, out), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < x.nbytes / 4
    np.testing.assert_allclose(
        *(r.var if type(r) is nk.Moments else r for r in (result, dense)), atol=1e-5
    )
