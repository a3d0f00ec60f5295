"""Variable batch sizes and lengths need no plan each, and give the bits that their own would."""

import pickle
import random
from array import array
from dataclasses import fields
from functools import partial

import numpy as np
import pytest

import normkit as nk
from normkit._calls import any_sizes, operation
from normkit._core.backend import FLOAT16, FLOAT32, FLOAT64, Layout, Problem
from normkit._cpu.schedule.choose import schedule
from normkit._cpu.schedule.sharing import quickest
from normkit._native import memo, shortcut, traces
from normkit._native.sizes import Size

pytestmark = pytest.mark.skipif(not shortcut.is_on(), reason="each shape is planned without it")
rng = np.random.default_rng(0)
SHAPES = [(2 + n % 3, 40 + n) for n in range(12)] + [(1, 40), (7, 147), (3, 1371), (3, 1370)]


@pytest.fixture
def plans(monkeypatch, fresh_plans):
    """Those for one shape that have been made."""
    made, make_plan = [], operation.make_plan

    def counted(options, forms, **where):
        made.extend([forms] * (type(forms.x.shape[0]) is int))
        return make_plan(options, forms, **where)

    for module in (operation, any_sizes):
        monkeypatch.setattr(module, "make_plan", counted)
    monkeypatch.setattr(memo, "_VARIED", 2)
    return made


def normal(*shape):
    return rng.standard_normal(shape, np.float32)


def mask(*shape):
    return rng.integers(0, 2, shape)


def call(function, *arrays, **options):
    return partial(function, *arrays, normal(40), normal(40), **options)


KINDS = {
    "layer": lambda n, t: call(nk.layer_norm_forward, normal(n, t, 40)),
    "rescued": lambda n, t: call(nk.layer_norm_forward, normal(n, t, 40)),
    "narrow": lambda n, t: partial(nk.layer_norm_forward, normal(n, t, 5), normal(5)),
    "masked": lambda n, t: call(nk.layer_norm_forward, normal(n, t, 40), mask=mask(n, t)),
    "copied mask": lambda n, t: call(nk.layer_norm_forward, normal(n, t, 40), mask=mask(t, n).T),
    "shared mask": lambda n, t: call(nk.layer_norm_forward, normal(n, t, 40), mask=mask(n, 1, 40)),
    "fused": lambda n, t: call(nk.add_layer_norm_forward, normal(n, t, 40), normal(n, t, 40)),
    "gaps": lambda n, t: call(nk.layer_norm_forward, normal(n, t + 3, 40)[:, :t]),
    "columns": lambda n, t: call(nk.batch_norm_forward, normal(n * t, 43)[:, :40]),
    "sets": lambda n, t: partial(nk.layer_norm_forward, normal(n, t, 40), *normal(2, n, 1, 40)),
    "batch": lambda n, t: call(nk.batch_norm_forward, normal(n, 40, t)),
    "channels-last": lambda n, t: call(nk.batch_norm_forward, normal(n, t, 40).swapaxes(1, 2)),
    "instance": lambda n, t: call(nk.instance_norm_forward, normal(n, 40, t), mask=mask(n, t)),
    "group": lambda n, t: call(nk.group_norm_forward, normal(n, 40, t), 4),
}


def results(forward, scale):
    result, saved = forward()
    y, *total = result if isinstance(result, tuple) else [result]
    dy = np.cos(y) * np.float32(scale)
    found = y, *total, *nk.backward(dy, saved, dy if total else None)
    return saved, [(a.shape, np.squeeze(a).strides, a.tobytes()) for a in found if a is not None]


@pytest.mark.parametrize("kind", KINDS)
def test_any_sizes_give_the_bits_of_their_own_plan(kind, plans, fresh_plans, monkeypatch):
    calls, scale = [KINDS[kind](*shape) for shape in SHAPES], 2e37 if kind == "rescued" else 1
    found = [results(each, scale) for each in calls]
    assert len(plans) <= 8
    found = [(saved.moments.var.tobytes(), bits) for saved, bits in found]
    fresh_plans()
    monkeypatch.setattr(memo, "_VARIED", 10**9)
    for each, (var, bits) in zip(calls, found, strict=True):
        saved, expected = results(each, scale)
        assert type(saved.operation) is operation.Operation
        assert (var, bits) == (saved.moments.var.tobytes(), expected)


def test_moments_of_any_sizes(plans):
    for shape in SHAPES:
        found = nk.moments(x := normal(*shape, 40), axis=-1)
        assert np.array_equal(found.count, np.full(shape, 40))
        np.testing.assert_allclose(found.var, x.var(-1), rtol=1e-5)
    assert len(plans) < 6


def test_a_mask_whose_readings_agree_is_not_ambiguous(plans):
    for length in range(40, 50):
        x, valid = normal(1, 1, length), np.arange(length)[None] < 30
        found = nk.moments(x, axis=-1, mask=valid)
        np.testing.assert_allclose(found.var, x[..., :30].var(-1), rtol=1e-5)
    assert len(plans) < 6


@pytest.mark.parametrize(
    "layout",
    ["n 1 1 c 1", "n c t 1 1 across", "1 n c 1 t", "1 t c 1 1", "n 1 g c t", "n t g c 1"],
)
@pytest.mark.parametrize("forward", [True, False])
def test_a_replayed_schedule_is_that_of_its_sizes(layout, forward):
    chance, known = random.Random(layout), traces.Traces()
    dtype, compute = chance.choice([(FLOAT16, FLOAT32), (FLOAT32, FLOAT32), (FLOAT64, FLOAT64)])

    def scheduled(numbers):
        named = dict(zip("nctg", numbers, strict=True)) | {"1": 1, "across": True}
        sizes = Layout(*(named[name] for name in layout.split()))
        problem = Problem(sizes, dtype, compute, dtype, dtype, True, 1e-5)
        variant, settings = schedule(problem, forward)
        settings, threads, split = quickest(problem, variant, settings, 6)
        return variant, [threads, split, *(getattr(settings, f.name) for f in fields(settings))]

    def traced(trace):
        variant, words = scheduled(trace.inputs)
        places = [n for n, word in enumerate(words) if type(word) is Size]
        return variant, words, places, traces.picker(trace, [words[n] for n in places])

    for _ in range(300):
        numbers = array("q", [int(2 ** chance.uniform(0, top)) for top in (6, 7, 10, 2)])
        found = known.find(numbers.tobytes()) or known.learn(numbers.tobytes(), traced)
        (variant, words, places, pick), registers = found
        replayed = dict(enumerate(words)) | dict(zip(places, pick(registers), strict=True))
        assert (variant, [*replayed.values()]) == scheduled(numbers)


def test_arrays_of_other_sizes_are_refused(plans):
    for shape in SHAPES[:12]:
        x = normal(*shape, 40)
        y, saved = nk.layer_norm_forward(x, normal(40), mask=np.ones(shape, bool))
        dx = nk.backward(y, saved).x
    assert len(plans) < 6
    assert np.array_equal(nk.backward(y, pickle.loads(pickle.dumps(saved))).x, dx)
    with pytest.raises(ValueError, match=r"dy has shape \(51, 4, 40\): expected \(4, 51, 40\)"):
        nk.backward(normal(51, 4, 40), saved)
    with pytest.raises(ValueError, match="mask has shape"):
        nk.layer_norm_forward(x, normal(40), mask=np.ones((51, 4), bool))
    with pytest.raises(ValueError, match="weight has shape"):
        nk.layer_norm_forward(x, normal(39), mask=np.ones((4, 51), bool))
    x += 1
    with pytest.raises(RuntimeError, match="x has been modified"):
        nk.backward(y, saved)


@pytest.mark.parametrize("name", ["LayerNorm", "BatchNorm1d"])
def test_few_of_many_lengths_are_planned_for_tensors(name, plans):
    torch = pytest.importorskip("torch")
    import normkit.torch

    ours, theirs = (getattr(each, name)(24, eps=3e-5) for each in (normkit.torch, torch.nn))
    for length in range(40, 90):
        shape = (2, length, 24) if name == "LayerNorm" else (2, 24, length)
        x, dy = torch.randn(shape, requires_grad=True), torch.randn(shape)
        found, expected = (
            (y := layer(x), *torch.autograd.grad(y, (x, layer.weight), dy), *layer.buffers())
            for layer in (ours, theirs)
        )
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    assert len(plans) < 6


def test_a_frequent_shape_gets_a_plan_of_its_own(plans):
    for shape in SHAPES[:12]:
        nk.layer_norm_forward(normal(*shape, 40))
    x = normal(5, 5, 40)
    planned = [
        type(nk.layer_norm_forward(x)[1].operation) is operation.Operation for _ in range(600)
    ]
    assert not all(planned[:2])
    assert planned[-1]


def test_a_loop_over_too_many_shapes_still_finds_most(monkeypatch):
    monkeypatch.setattr(memo, "MOST_CACHED", 1000)
    made = []
    cache = memo.Cache(made.append)
    for key in [*range(1100)] * 3:
        cache[key]
    assert len(cache) <= 1000
    assert len(made) < 1100 + 2 * 300
