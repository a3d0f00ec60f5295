"""The activation and the skip in the layers, and the skip's gradient in `Gradients`."""

import copy
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import normkit as nk

X, SKIP, DY = np.random.default_rng(0).standard_normal((3, 3, 4, 40), np.float32)
LAYERS = {
    nk.LayerNorm: (40,),
    nk.RMSNorm: (40,),
    nk.BatchNorm: (4,),
    nk.GroupNorm: (2, 4),
    nk.InstanceNorm: (4,),
}


@pytest.mark.parametrize("kind", LAYERS)
def test_a_layer_is_the_plain_one_and_then_the_rest(kind):
    plain = kind(*LAYERS[kind])
    fused = kind(*LAYERS[kind], activation="leaky_relu", negative_slope=0.2)
    assert repr(fused) == repr(plain)[:-1] + ", activation='leaky_relu', negative_slope=0.2)"
    fused = pickle.loads(pickle.dumps(fused))
    for training in (True, False):
        z = plain.train(training)(X) + SKIP
        slope = np.where(z > 0, 1, np.float32(0.2))
        assert_allclose(fused.train(training)(X, skip=SKIP), z * slope, atol=1e-5)
        assert_allclose(fused.backward(DY), plain.backward(DY * slope), atol=1e-5)
        assert_array_equal(fused.skip_grad, DY * slope)
        assert plain.skip_grad is None
        for name, gradient in plain.gradients().items():
            assert_allclose(fused.gradients()[name], gradient, atol=1e-4)
    for name, array in plain.state_dict().items():
        assert_allclose(fused.state_dict()[name], array, atol=1e-6)


def test_bad_input_changes_nothing():
    with pytest.raises(ValueError, match="activation must be one of None, 'relu'"):
        nk.BatchNorm(4, activation="swish")
    layer = nk.BatchNorm(4)
    with pytest.raises(ValueError, match=r"skip has shape \(40,\)"):
        layer(X, skip=SKIP[0, 0])
    assert layer.num_batches_tracked == 0


def test_gradients_unpack_as_four_and_never_lose_the_fifth():
    g = nk.Gradients(1, 2, 3, None, skip=5)
    assert [*g] == [1, 2, 3, None]
    assert repr(g) == "Gradients(x=1, weight=2, bias=3, residual=None, skip=5)"
    pickled = [pickle.loads(pickle.dumps(g, protocol)) for protocol in (0, 2, 5)]
    for same in (
        copy.copy(g),
        copy.deepcopy(g),
        g._replace(),
        nk.Gradients(**g._asdict()),
        *pickled,
    ):
        assert (type(same), same, same.skip) == (nk.Gradients, g, 5)
    assert (g._replace(x=0).skip, g._replace(skip=6).skip) == (5, 6)
    assert repr(g._replace(skip=None)) == "Gradients(x=1, weight=2, bias=3, residual=None)"
