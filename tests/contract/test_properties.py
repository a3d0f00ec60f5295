"""Seeded random combinations of shape, axes, layout, dtype, mask and value range."""

from functools import partial

import ml_dtypes
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from tests.contract.cases import DTYPES, LAYOUTS, Call, add_mask, call, draw, in_order
from tests.reference import CHANNEL_NORMS, NORMS

sizes = st.sampled_from([1, 2, 3, 4, 5, 6, 8, 12, 17, 33, 70])


@st.composite
def calls(choose):
    norm = choose(st.sampled_from(NORMS))
    rank = {"instance_norm": 3, "batch_norm": 2, "group_norm": 2}.get(norm, 1)
    shape = choose(st.lists(sizes, min_size=rank, max_size=5).filter(lambda s: np.prod(s) < 10_000))
    if norm not in CHANNEL_NORMS:
        axes = choose(st.lists(st.integers(0, len(shape) - 1), min_size=1, unique=True))
        return Call(norm, tuple(shape), {"axis": tuple(axes)})
    axis = choose(st.integers(0 if norm == "batch_norm" else 1, len(shape) - 1))
    options = {"channel_axis": axis - choose(st.sampled_from([0, len(shape)]))}
    if norm == "group_norm":
        divisors = [n for n in range(1, shape[axis] + 1) if shape[axis] % n == 0]
        options["groups"] = choose(st.sampled_from(divisors))
    if norm == "batch_norm":
        options["given"] = choose(st.booleans())
        assume(options["given"] or np.prod(shape) > shape[axis])
    return Call(norm, tuple(shape), options)


def layouts(rank):
    orders = st.permutations(range(rank)).map(lambda order: partial(in_order, order=order))
    return st.sampled_from(list(LAYOUTS)) | orders


@settings(max_examples=400)
@given(each=calls(), dtype=st.sampled_from(list(DTYPES)), data=st.data())
@pytest.mark.thorough
def test_any_call(backend, each, dtype, data):
    sd = 10.0 ** data.draw(st.integers(-2, 0) if dtype == "float16" else st.integers(-15, 15))
    mean = sd * data.draw(st.sampled_from([0, 1, -30, 1e4]))
    eps = data.draw(st.sampled_from([1e-5, 0, 1]))
    case = draw(each, dtype, layout=data.draw(layouts(len(each.shape))), mean=mean, sd=sd, eps=eps)
    for name in data.draw(st.sets(st.sampled_from(["weight", "bias"]))):
        setattr(case, name, None)
    mask = data.draw(st.sampled_from([None, "positions", "broadcast"]))
    if mask == "positions":
        add_mask(case, mask)
    elif mask == "broadcast":
        shape = [data.draw(st.sampled_from([size, 1])) for size in each.shape]
        case.options["mask"] = np.random.default_rng(0).random(shape) < 0.7
    case.check(backend)


@settings(max_examples=400)
@given(
    each=st.sampled_from(
        [
            call("layer", 2, 3),
            call("layer", 1, 35),
            call("rms", 2, 5),
            call("layer", 5, 2, axis=0),
            call("batch", 5, 2),
            call("batch", 2, 2, 19),
            call("group", 1, 3, 4, groups=2, channel_axis=-1),
        ]
    ),
    dtype=st.sampled_from(list(DTYPES)),
    eps=st.sampled_from([1e-5, 0]),
    data=st.data(),
)
def test_any_finite_values(backend, each, dtype, eps, data):
    case = draw(each, dtype, eps=eps)
    largest = float(ml_dtypes.finfo(DTYPES[dtype]).max)
    width = {"float64": 64, "float16": 16}.get(dtype, 32)
    elements = st.floats(-largest, largest, width=width)
    for name in data.draw(st.sampled_from([("x",), ("x", "dy"), ("x", "weight", "bias")])):
        like = getattr(case, name)
        values = data.draw(arrays(np.float64, like.shape, elements=elements), label=name)
        setattr(case, name, values.astype(like.dtype))
    case.check(backend)
