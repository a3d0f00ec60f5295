"""Backward passes that adapters ask for: with some gradients only, shared ones, or given means."""

import numpy as np
import pytest

import normkit as nk
from tests.contract.cases import add_mask, assert_same_bits, call, draw
from tests.reference import Exact, assert_within_bounds


def backward(saved, dy, wanted=None, shares=False, means=None):
    given = dy, None, means, *saved.arrays
    return saved.operation.gradients.call(wanted, shares, False, given, 0)


def test_dx_is_the_same_where_the_skip_wants_no_gradient():
    case = draw(call("layer", 7, 83), activation="relu", skip=True)
    _, saved = nk.layer_norm_forward(**case.inputs())
    alone = backward(saved, case.dy, wanted=("x",))
    assert alone.skip is None
    assert_same_bits(alone.x, nk.backward(case.dy, saved).x)


def test_without_an_activation_the_skip_shares_dy_if_it_may():
    case = draw(call("layer", 7, 83), skip=True)
    _, saved = nk.layer_norm_forward(**case.inputs())
    for _ in range(3):  # repeats take the shortcut
        assert backward(saved, case.dy, shares=True).skip is case.dy
    own = nk.backward(case.dy, saved).skip
    assert not np.shares_memory(own, case.dy)
    assert_same_bits(own, case.dy)


def test_a_masked_dy_is_not_shared():
    case = add_mask(draw(call("instance", 29, 24, 3, 3), skip=True), "elements")
    _, saved = nk.instance_norm_forward(**case.inputs())
    assert_same_bits(backward(saved, case.dy, shares=True).skip, np.where(case.valid, case.dy, 0))


@pytest.mark.parametrize("wanted", [("x", "skip"), ("x",), ("skip",), ("bias",)], ids=str)
def test_given_means_are_those_of_the_gradient_of_z(wanted):
    """Half of a batch, given the whole's statistics and means, has the whole's gradients."""
    case = draw(call("batch", 90, 37), activation="silu", skip=True)
    whole, x, half = case.expected(), case.x.astype(float), slice(45)
    dz, h = whole["dskip"].value, (x - x.mean(0)) / np.sqrt(x.var(0) + 1e-5)
    options = {"mean": x.mean(0), "var": x.var(0), "activation": "silu", "skip": case.skip[half]}
    _, saved = nk.batch_norm_forward(case.x[half], case.weight, case.bias, **options)
    g = backward(saved, case.dy[half], wanted, means=np.stack([dz.mean(0), (dz * h).mean(0)]))

    expected = {n: Exact(whole[n].value[half], whole[n].scale[half], 16) for n in ("dx", "dskip")}
    expected["dbias"] = Exact(dz[half].sum(0), whole["dskip"].scale[half].sum(0), 16)
    assert_within_bounds(expected, **{f"d{name}": getattr(g, name) for name in wanted})
