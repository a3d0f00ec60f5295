"""`out=`: another array, the input itself, or a view that overlaps it."""

import numpy as np
import pytest

from tests.contract.cases import CALLS, LAYOUTS, add_mask, call, draw, every, every_dtype
from tests.reference import assert_within_bounds

LARGE_CALLS = [
    pytest.param(each, marks=pytest.mark.large)
    for each in (call("layer", 523, 515), call("layer", 2, 131_101), call("batch", 90_001, 3))
]


def check_into(backend, case, arguments, out):
    expected = case.expected()
    assert backend.call(case.norm, **arguments, out=out) is out
    assert_within_bounds(expected, y=backend.get(out))


@pytest.mark.parametrize("out_layout", LAYOUTS)
@pytest.mark.parametrize("layout", ["C", "channels-last"])
@every(CALLS)
def test_out_in_any_layout(backend, call, layout, out_layout):
    case = draw(call, layout=layout)
    out = backend.put(LAYOUTS[out_layout](np.full(call.shape, np.nan, np.float32)))
    check_into(backend, case, case.arguments(backend), out)


@every_dtype
@every(CALLS)
def test_nothing_is_written_around_out(backend, call, dtype):
    case = draw(call, dtype)
    buffer = backend.put(np.full(case.x.size + 2 * 67, 7, dtype))
    check_into(backend, case, case.arguments(backend), buffer[67:-67].reshape(call.shape))
    written = backend.get(buffer)
    assert (written[:67] == 7).all()
    assert (written[-67:] == 7).all()


@pytest.mark.parametrize("kind", ["plain", "masked", "rescaled", "outlier", "gaps", "float16"])
@every(CALLS + LARGE_CALLS)
def test_in_place(backend, call, kind):
    """Any second look at x, for a better pivot or scale, must come before the first write."""
    options = {"gaps": {"layout": "gaps"}, "float16": {"dtype": np.float16}}.get(kind, {})
    case = draw(call, **options)
    if kind == "masked":
        add_mask(case, "positions")
    elif kind == "rescaled":
        case.x *= 1e25
    elif kind == "outlier":
        case.x.flat[0] = 1e5
    arguments = case.arguments(backend)
    check_into(backend, case, arguments, arguments["x"])


@pytest.mark.parametrize("overlap", ["ahead", "behind", "transposed"])
@every([call("layer", 24, 24), call("batch", 24, 24)])
def test_partial_overlap_is_right_or_refused(backend, call, overlap):
    case = draw(call)
    buffer = backend.put(np.pad(case.x, ((1, 1), (0, 0))))
    x = buffer[1:-1]
    out = {"ahead": buffer[2:], "behind": buffer[:-2], "transposed": x.T}[overlap]
    try:
        check_into(backend, case, case.arguments(backend) | {"x": x}, out)
    except ValueError as error:
        assert "out" in str(error)
        np.testing.assert_array_equal(backend.get(x), case.x)


@every(CALLS)
def test_forward_twin_takes_out(backend, call):
    case = draw(call)
    out = backend.put(np.empty_like(case.x))
    y, saved = backend.call(f"{call.norm}_forward", **case.arguments(backend), out=out)
    assert y is out
    assert_within_bounds(case.expected(), y=backend.get(out))
    out[...] = np.nan  # backward must not read it
    assert_within_bounds(case.expected(), **case.backward(backend, saved))


@pytest.mark.parametrize("overlap", ["x", "reversed x", "weight"])
def test_forward_twin_refuses_to_overwrite_what_backward_reads(backend, overlap):
    case = draw(call("layer", 19))
    arguments = case.arguments(backend)
    out = arguments["x"][::-1] if overlap == "reversed x" else arguments[overlap]
    before = backend.get(out).copy()
    with pytest.raises(ValueError, match="out"):
        backend.call("layer_norm_forward", **arguments, out=out)
    np.testing.assert_array_equal(backend.get(out), before)
