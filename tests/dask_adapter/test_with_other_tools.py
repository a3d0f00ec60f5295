"""xarray, and worker processes."""

import os
from unittest import mock

import dask
import dask.array as da
import numpy as np
import pytest

import normkit as nk
from tests.dask_adapter.chunked import from_file, lazily, normal

X = normal(120, 37)


@pytest.fixture
def xr():
    return pytest.importorskip("xarray")


@pytest.mark.parametrize(
    ("how", "chunks"), [("allowed", {"time": 20}), ("parallelized", {"site": 20})]
)
def test_apply_ufunc(xr, how, chunks):
    data = xr.DataArray(X, dims=("time", "site")).chunk(chunks)
    core = {"input_core_dims": [["time"]], "output_core_dims": [["time"]]}
    with lazily():
        y = xr.apply_ufunc(nk.layer_norm, data, **core, dask=how, output_dtypes=[X.dtype])
    np.testing.assert_allclose(y.transpose("time", ...), nk.batch_norm(X), atol=1e-5)


@pytest.mark.exhaustive
def test_a_data_array_is_as_lazy_as_what_it_holds(xr):
    data = xr.DataArray(X, dims=("time", "site"))
    lazy = data.chunk(time=20)
    with lazily():
        y, saved = nk.batch_norm_forward(lazy, lazy[0], mask=lazy > 0)
        dx = nk.backward(lazy[::-1], saved).x
        with pytest.raises(TypeError, match="mask is or holds a Dask array"):
            nk.batch_norm(data, mask=lazy > 0)
        with pytest.raises(TypeError, match="xarray Dataset: expected a Dask array"):
            nk.batch_norm(lazy.to_dataset(name="x"))
        data.coords["lazy"] = "time", da.arange(120)
        expected, saved = nk.batch_norm_forward(data, data[0], mask=X > 0)
    assert type(expected) is np.ndarray
    np.testing.assert_allclose(y.compute(), expected, atol=1e-5)
    np.testing.assert_allclose(dx.compute(), nk.backward(X[::-1], saved).x, atol=1e-4)


@pytest.mark.parametrize("thorough", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_a_cluster_of_processes(tmp_path, thorough):
    distributed = pytest.importorskip("distributed")
    X.tofile(tmp_path / "x")
    weight, dy = normal(37), normal(120, 37, seed=1)
    y, saved = nk.batch_norm_forward(X, weight)
    g = nk.backward(dy, saved)
    options = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": str(tmp_path)}
    # The scheduler serves HTTP even without a dashboard, by default on a fixed port.
    options["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with (
        mock.patch.dict(os.environ),  # a cluster leaves OMP_NUM_THREADS=1 there
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster,
        distributed.Client(cluster),
    ):
        stored = from_file(tmp_path / "x", X.shape, 20)
        shuffled = da.from_array(X, (-1, 10)).rechunk((20, -1), method="p2p")
        for x in (stored, stored.persist(), shuffled) if thorough else (stored,):
            lazy, lazily_saved = nk.batch_norm_forward(x, weight)
            lazy_g = nk.backward(dy, lazily_saved)
            results = dask.compute(lazy, lazy_g.x, lazy_g.weight)
            for ours, theirs in zip(results, (y, g.x, g.weight), strict=True):
                np.testing.assert_allclose(ours, theirs, 1e-5, 1e-4)
