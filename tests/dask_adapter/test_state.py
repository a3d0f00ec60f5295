"""Moments, running statistics and layers."""

import pickle

import dask
import dask.array as da
import numpy as np
import pytest

import normkit as nk
from tests.dask_adapter.chunked import lazily, normal

pytestmark = pytest.mark.filterwarnings("error")


def test_moments_merge_with_lazy_and_with_computed_ones():
    x = normal(120, 37, mean=1e6)
    first, last = (nk.moments(da.from_array(x[n : n + 40], (20, 20)), 0) for n in (0, 80))
    with lazily():
        merged = nk.moments(x[40:80], 0).merge(first).merge(last)
    (m,) = dask.compute(merged)
    np.testing.assert_array_equal(m.count, np.full(37, 120), strict=True)
    np.testing.assert_allclose(m.mean, x.astype(float).mean(0), 1e-12)
    np.testing.assert_allclose(m.var, x.astype(float).var(0), 1e-6)


def test_gradients_are_computed_together_with_the_skips():
    x = da.from_array(normal(6, 40), (4, -1))
    (g,) = dask.compute(nk.backward(x, nk.layer_norm_forward(x, skip=x)[1]))
    for each in (g, pickle.loads(pickle.dumps(g))):
        assert isinstance(each, nk.Gradients) and type(each.x) is np.ndarray
        np.testing.assert_array_equal(each.skip, normal(6, 40), strict=True)


@pytest.mark.parametrize("options", [{}, {"momentum": None, "batches": 2}], ids=str)
def test_update_running(options):
    x, mask = normal(120, 37), np.ones((120, 37), bool)
    mask[1:, 0] = mask[:, 1] = False
    running = np.zeros(37, np.float32), np.ones(37, np.float32)
    with lazily():
        m = nk.moments(da.from_array(x, (40, 20)), 0, mask=mask)
        updated = nk.update_running(*running, m, **options)
    expected = nk.update_running(*running, nk.moments(x, 0, mask=mask), **options)
    for ours, theirs in zip(dask.compute(*updated), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, 1e-6, strict=True)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nk.BatchNorm(4),
        lambda: nk.BatchNorm(4, momentum=None),
        lambda: nk.InstanceNorm(4, track_running_stats=True),
        lambda: nk.GroupNorm(2, 4),
        lambda: nk.LayerNorm(80),
        lambda: nk.RMSNorm(80, affine=False),
    ],
    ids=lambda make: repr(make()),
)
@pytest.mark.exhaustive
def test_layers_train_as_on_numpy_arrays(make):
    def results(put):
        layer, found = make(), []
        for seed in range(2):
            x = normal(2, 4, 80, seed=seed)
            found += [layer(put(x)), layer.backward(put(x[::-1])), *layer.gradients().values()]
        return layer, [*found, layer.eval()(put(x))]

    with lazily():
        layer, lazy = results(lambda x: da.from_array(x, (1, 2, 40)))
        repr(layer)
    plain, expected = results(np.asarray)
    for ours, theirs in zip(dask.compute(*lazy), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, 1e-5, 1e-4, strict=True)
    for key, value in layer.state_dict().items():
        np.testing.assert_allclose(value, plain.state_dict()[key], 1e-6, strict=True)


def test_running_statistics_are_computed_when_asked_and_in_one_pass():
    x, layer, reads = normal(120, 37), nk.BatchNorm(37, momentum=1.0), []
    layer(da.from_array(x, (20, -1)).map_blocks(lambda each: reads.append(1) or each, meta=x[:0]))
    with pytest.raises(TypeError, match=r"mean is or holds a Dask array(.|\n)*load_state_dict"):
        layer.eval()(x)
    assert not reads
    layer.load_state_dict(layer.state_dict())
    assert len(reads) == 6
    np.testing.assert_allclose(layer(x).std(0, ddof=1), 1, 1e-4)


def test_a_reset_drops_the_batches():
    layer = nk.BatchNorm(37)
    with lazily():
        layer(da.ones((120, 37), chunks=20))
        layer.reset_running_stats()
    np.testing.assert_array_equal(layer.running_var, np.ones(37, np.float32), strict=True)
    assert type(layer.num_batches_tracked) is np.ndarray and layer.num_batches_tracked == 0
