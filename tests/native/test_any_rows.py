"""Variable batch sizes and lengths need no plan each, and give the bits that their own would."""

import pickle

import numpy as np
import pytest

import normkit as nk
from normkit._calls import operation
from normkit._calls.any_rows import AnyRows
from normkit._native import memo, shortcut

pytestmark = pytest.mark.skipif(not shortcut.is_on(), reason="each shape is planned without it")
rng = np.random.default_rng(0)
SHAPES = [(2 + n % 3, 2 + n) for n in range(20)] + [(1, 1), (1, 7), (9, 1), (7, 147), (3, 1371)]


def normal(*shape):
    return rng.standard_normal(shape, np.float32)


def results(function, arrays, dy, **options):
    result, saved = function(*arrays, **options)
    fused = isinstance(result, tuple)
    gradients = nk.backward(dy, saved, dy if fused else None)
    found = *(result if fused else [result]), *gradients, saved.moments.var
    return saved, [(a.shape, a.tobytes()) for a in found if a is not None]


@pytest.mark.parametrize("kind", ["plain", "narrow", "masked", "fused", "rescued"])
def test_any_rows_give_the_bits_of_their_own_plan(kind, fresh_plans, monkeypatch):
    width = 5 if kind == "narrow" else 40
    function = nk.add_layer_norm_forward if kind == "fused" else nk.layer_norm_forward
    calls = []
    for shape in SHAPES:
        data = [normal(*shape, width) for _ in range(1 + (kind == "fused"))]
        options = {"mask": rng.integers(0, 2, shape)} if kind == "masked" else {}
        dy = normal(*shape, width) * np.float32(2e37 if kind == "rescued" else 1)
        calls.append(([*data, normal(width), normal(width)], dy, options))
    found = [results(function, arrays, dy, **options) for arrays, dy, options in calls]
    assert [type(saved.operation) for saved, _ in found[-4:]] == [AnyRows] * 4
    fresh_plans()
    monkeypatch.setattr(memo, "_VARIED", 10**9)
    for (arrays, dy, options), (_, bits) in zip(calls, found, strict=True):
        saved, expected = results(function, arrays, dy, **options)
        assert type(saved.operation) is operation.Operation
        assert bits == expected


def test_arrays_of_other_rows_are_refused(fresh_plans):
    for shape in SHAPES[:20]:
        x = normal(*shape, 40)
        y, saved = nk.layer_norm_forward(x, mask=np.ones(shape, bool))
        dx = nk.backward(y, saved).x
    assert type(saved.operation) is AnyRows
    assert np.array_equal(nk.backward(y, pickle.loads(pickle.dumps(saved))).x, dx)
    with pytest.raises(ValueError, match=r"dy has shape \(21, 3, 40\): expected \(3, 21, 40\)"):
        nk.backward(normal(21, 3, 40), saved)
    with pytest.raises(ValueError, match="mask has shape"):
        nk.layer_norm_forward(x, mask=np.ones((21, 3), bool))


def test_few_of_many_lengths_are_planned_for_tensors(monkeypatch):
    torch = pytest.importorskip("torch")
    from normkit.torch import LayerNorm

    plans, make_plan = [], operation.make_plan
    monkeypatch.setattr(operation, "make_plan", lambda *a: plans.append(a) or make_plan(*a))
    ours, theirs = LayerNorm(24), torch.nn.LayerNorm(24)
    for length in range(1, 150):
        x, dy = torch.randn(2, length, 24, requires_grad=True), torch.randn(2, length, 24)
        found, expected = (
            (y := layer(x), *torch.autograd.grad(y, (x, layer.weight), dy))
            for layer in (ours, theirs)
        )
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    assert len(plans) < 20


def test_a_frequent_shape_gets_a_plan_of_its_own(fresh_plans):
    for shape in SHAPES[:20]:
        nk.layer_norm_forward(normal(*shape, 40))
    x = normal(5, 5, 40)
    kinds = [type(nk.layer_norm_forward(x)[1].operation) for _ in range(600)]
    assert AnyRows in kinds[:2]
    assert kinds[-1] is operation.Operation


def test_a_loop_over_too_many_shapes_still_finds_most(monkeypatch):
    monkeypatch.setattr(memo, "MOST_CACHED", 1000)
    made = []
    cache = memo.Cache(made.append)
    for key in [*range(1100)] * 3:
        cache[key]
    assert len(cache) <= 1000
    assert len(made) < 1100 + 2 * 300
