"""Backward against finite differences, and with the gradients that frameworks really pass."""

import numpy as np
import pytest

from tests.contract.cases import CALLS, LAYOUTS, add_mask, call, draw, every, memory_order
from tests.reference import assert_within_bounds

FUSED_CALLS = [call("add_layer", 5, 19), call("add_rms", 5, 19, dropout=0.3, seed=1)]


@pytest.mark.parametrize("masked", [False, True], ids=["unmasked", "masked"])
@every(CALLS + FUSED_CALLS)
def test_finite_differences(backend, call, masked):
    """Uses no formula for the gradient, so it checks the reference's too."""
    case = draw(call, np.float64)
    if masked:
        add_mask(case, "elements")
    gradients = case.run(backend)
    rng, step = np.random.default_rng(1), 1e-6

    def loss():
        pairs = zip(case.forward(backend).values(), (case.dy, case.dtotal), strict=False)
        return sum(result[case.valid] @ gradient[case.valid] for result, gradient in pairs)

    for name in ("x", "weight", "bias", "residual"):
        if (start := getattr(case, name)) is None:
            continue
        direction = rng.normal(size=start.shape)
        losses = []
        for sign in (1, -1):
            setattr(case, name, start + sign * step * direction)
            losses.append(loss())
        setattr(case, name, start)
        slope = (losses[0] - losses[1]) / (2 * step)
        assert np.sum(gradients[f"d{name}"] * direction) == pytest.approx(slope, rel=1e-6, abs=1e-6)


@pytest.mark.parametrize("layout", ["C", "channels-last"])
@pytest.mark.parametrize("dy_layout", [*LAYOUTS, "scalar", "one-sample"])
@every(CALLS + FUSED_CALLS)
def test_dy_in_any_layout(backend, call, dy_layout, layout):
    case = draw(call, layout=layout)
    arrange = LAYOUTS | {
        "scalar": lambda dy: np.broadcast_to(dy.flat[0], dy.shape),
        "one-sample": lambda dy: np.broadcast_to(dy[0], dy.shape),
    }
    case.dy = arrange[dy_layout](case.dy)
    if case.dtotal is not None:
        case.dtotal = arrange[dy_layout](case.dtotal)
    dx = case.check(backend)["dx"]
    if backend.keeps_layout:
        assert memory_order(dx) == memory_order(case.x)


@pytest.mark.parametrize(
    ("dtype", "dy_dtype"),
    [
        ("float32", "float64"),
        ("float32", "float16"),
        ("float16", "float32"),
        ("float64", "float32"),
    ],
)
@every([call("layer", 9, 37), call("batch", 37, 9)])
def test_dy_of_another_dtype(backend, call, dtype, dy_dtype):
    case = draw(call, dtype)
    case.dy = np.random.default_rng(1).normal(size=call.shape).astype(dy_dtype)
    case.check(backend)


@every(CALLS)
def test_saved_outlives_other_calls_and_serves_twice(backend, call):
    case = draw(call)
    _, saved = backend.call(f"{call.norm}_forward", **case.arguments(backend))
    first, first_expected = case.backward(backend, saved), case.expected()
    draw(call, mean=50, rng=1).run(backend)
    case.dy = draw(call, rng=2).dy
    assert_within_bounds(case.expected(), **case.backward(backend, saved))
    assert_within_bounds(first_expected, **first)
