"""Nothing is read unasked, and what is read does not pile up."""

import tracemalloc
from collections import Counter

import dask
import dask.array as da
import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import normkit as nk
from normkit._cpu.runtime import kernels
from tests.dask_adapter.chunked import from_file, lazily, normal

X = normal(120, 37)


def chunked(array=X, chunks=(20, -1)):
    return da.from_array(array, chunks)


@pytest.mark.parametrize(
    "chunks", [(60, -1), pytest.param((20, 5), marks=pytest.mark.exhaustive)], ids=str
)
@pytest.mark.parametrize("name", [name for name in nk.__all__ if name.endswith("_forward")])
def test_every_argument_may_be_lazy(name, chunks):
    x = chunked(normal(120, 36, 2), (*chunks, -1))
    features = x[0, :, 0] if name.startswith(("batch", "group", "instance")) else x[0, 0]
    second = [x] if name.startswith("add") else [4] if name.startswith("group") else []
    with lazily():
        y, saved = getattr(nk, name)(
            x, *second, features, features, mask=(x > 0).astype(int), skip=x, activation="silu"
        )
        g, m = nk.backward(x, saved), saved.moments
    y = y[0] if isinstance(y, tuple) else y
    assert {type(a) for a in (y, g.x, g.weight, g.bias, g.skip, m.count, m.var)} == {da.Array}


@pytest.mark.parametrize(
    "call",
    [
        lambda x: nk.layer_norm(X, x[0]),
        lambda x: nk.batch_norm(X, mask=x > 0),
        lambda x: nk.batch_norm(X, mean=x[0], var=x[1]),
        lambda x: nk.layer_norm(X, out=x),
        lambda x: nk.layer_norm([x[0], x[1]]),
        lambda x: nk.backward(x, nk.layer_norm_forward(X)[1]),
        lambda x: nk.LayerNorm(37, affine=False)([x[0], x[1]]),
        lambda x: nk.fold_affine(x, None, norm_weight=X[0]),
    ],
)
def test_beside_a_numpy_x_it_is_refused(call):
    with lazily(), pytest.raises(TypeError, match=r"Dask array.*\.compute\(\)"):
        call(chunked())


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: nk.layer_norm(x, out=np.empty_like(X)), TypeError, r"y\.store\(out\)"),
        (lambda x: nk.layer_norm(x, backend="cuda"), ValueError, "on the CPU only"),
        (lambda x: nk.layer_norm(x[x[:, 0] > 0]), ValueError, "compute_chunk_sizes"),
        (lambda x: nk.layer_norm(dask.delayed(X)), TypeError, "expected a Dask array"),
        (lambda x: nk.layer_norm(da.ma.masked_less(x, 0)), TypeError, "masked array"),
        (lambda x: nk.layer_norm(x.astype(complex)), TypeError, "x has dtype complex"),
        (lambda x: nk.layer_norm(x, x[0, 1:]), ValueError, r"weight has shape \(36,\)"),
        (lambda x: nk.layer_norm(x, mask=np.arange(120)), ValueError, "mask holds 2"),
        (lambda x: nk.batch_norm(x[:1]), ValueError, "one value per channel"),
        (lambda x: nk.backward(x[1:], nk.rms_norm_forward(x)[1]), ValueError, "dy has shape"),
        (lambda x: nk.backward(x, nk.rms_norm_forward(x)[1], x), ValueError, "got dtotal"),
    ],
)
def test_errors_come_at_once(call, error, message):
    with lazily(), pytest.raises(error, match=message):
        call(chunked())


def test_a_lazy_mask_is_checked_when_it_is_read():
    with pytest.raises(ValueError, match="mask holds 2"):
        nk.layer_norm(chunked(), mask=da.full(120, 2)).compute()


@pytest.mark.exhaustive
def test_later_changes_to_the_arguments_do_not_count():
    x, weight, mask = chunked(), normal(37), np.ones(120, bool)
    y, saved = nk.batch_norm_forward(x, weight, mask=mask)
    before = dask.compute(y, nk.backward(X[::-1], saved).x)
    x[:60], weight[:], mask[:60] = 0, 0, False
    np.testing.assert_array_equal(dask.compute(y, nk.backward(X[::-1], saved).x), before)


VIEWS = {
    "broadcast": lambda mask: np.broadcast_to(mask[:120, None], X.shape),
    "windows": lambda mask: sliding_window_view(mask, 37)[::-1],
    "memoryview": lambda mask: np.asarray(memoryview(mask[:120]).toreadonly()),
    "xarray": lambda mask: pytest.importorskip("xarray").DataArray(mask[:120]),
    "pandas": lambda mask: pytest.importorskip("pandas").Series(mask[:120], copy=False),
}


@pytest.mark.parametrize("view", VIEWS)
def test_later_changes_behind_a_view_do_not_count(view):
    base = np.arange(156) % 7 > 0
    mask = VIEWS[view](base)
    y, expected = nk.batch_norm(chunked(), mask=mask), nk.batch_norm(X, mask=np.array(mask))
    base[:60] = False
    np.testing.assert_allclose(y.compute(), expected, atol=1e-5)


def test_sliding_windows_are_not_spread_out():
    mask = sliding_window_view(np.ones(2**20, bool), 2**19)  # 256 GiB, if they were
    with lazily():
        assert nk.layer_norm(da.ones(mask.shape, chunks=(2**14, -1)), mask=mask).shape == mask.shape


@pytest.mark.exhaustive
def test_a_fresh_seed_is_drawn_once_for_each_call():
    x, zeros = chunked(np.ones_like(X)), np.zeros_like(X)
    (_, total), saved = nk.add_layer_norm_forward(x, zeros, dropout=0.5)
    np.testing.assert_array_equal(nk.backward(zeros, saved, x).x.compute(), total.compute())
    assert (nk.add_layer_norm(x, zeros, dropout=0.5)[1] != total).any().compute()


def given_moments_of(source, x):
    m = nk.moments(source, 0)
    return nk.batch_norm(x, mean=m.mean, var=m.var)


@pytest.mark.parametrize(
    "work",
    [
        nk.batch_norm,
        lambda x: nk.batch_norm(chunked(), skip=x),
        lambda x: nk.backward(x, nk.batch_norm_forward(chunked())[1]).x,
        lambda x: given_moments_of(x, x),
        lambda x: given_moments_of(chunked(), x),
    ],
    ids=["x", "skip", "dy", "own moments", "other moments"],
)
@pytest.mark.parametrize("change", ["one value", "order"])
def test_chunks_that_change_between_passes_are_noticed(work, change):
    rng = np.random.default_rng(0)

    def changed(chunk):
        if change == "order":
            return rng.permutation(chunk)
        chunk = chunk.copy()
        chunk[0, 1] = rng.random()  # which is in no sample
        return chunk

    x = chunked().map_blocks(changed, meta=X[:0])
    with pytest.raises(RuntimeError, match=r"differed when it was read again.*persist"):
        work(x).compute()
    assert np.isfinite(work(x.persist()).compute()).all()


def test_given_moments_share_their_pass_with_the_check():
    reads = []
    x = chunked().map_blocks(lambda each: reads.append(1) or each, meta=X[:0])
    np.testing.assert_allclose(given_moments_of(x, x).compute(), nk.batch_norm(X), atol=1e-5)
    assert len(reads) == 2 * x.npartitions


@pytest.mark.parametrize(
    "made",
    [
        lambda x: x[7:].rechunk((11, -1)),
        lambda x: da.concatenate([x, x * 2])[::-1],
        lambda x: x - x.mean(0),
        lambda x: x.map_overlap(lambda each: each + np.roll(each, 1, 0), (1, 0), "reflect"),
        lambda x: x + da.random.default_rng(0).random(x.shape, x.dtype, chunks=x.chunks),
        lambda x: (x + 1).persist(),
    ],
    ids=["slice", "concatenate", "reduction", "overlap", "random", "persisted"],
)
def test_any_graph_can_be_read_again(made):
    x = made(chunked())
    np.testing.assert_allclose(nk.batch_norm(x).compute(), nk.batch_norm(x.compute()), atol=1e-5)


def test_each_norm_of_a_stack_adds_one_pass():
    reads = Counter()

    def counted(x, block_id):
        reads[block_id] += 1
        return x

    y = chunked().map_blocks(counted, meta=X[:0])
    for _ in range(4):
        y = nk.batch_norm(y)
    y.compute(scheduler="sync")
    assert set(reads.values()) == {5}


def test_tasks_start_no_threads(monkeypatch):
    monkeypatch.setattr(kernels.THREADS, "cap", 2)
    monkeypatch.setattr(kernels.THREADS, "usable", True)
    monkeypatch.setattr(kernels.THREADS, "rest_until", 0.0)
    monkeypatch.setattr(kernels.THREADS, "taken_until", 0.0)
    asked = []
    monkeypatch.setattr(kernels.THREADS, "team", lambda: asked.append(1) or 0)
    x = normal(2 * 3001, 211)
    y, saved = nk.batch_norm_forward(chunked(x, (3001, -1)))
    nk.backward(y, saved).x.compute()
    assert not asked
    nk.moments(x[:3001], 0)
    assert asked


CAP = 24 * 2**20  # bytes
SHAPE = 96 * 1024, 256  # four times as many, in chunks of 1 MiB


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    path = tmp_path_factory.mktemp("dask") / "x"
    np.random.default_rng(0).random(SHAPE, np.float32).tofile(path)
    yield path
    path.unlink()


def missing_values_stay(x, _):
    valid = x > 0.1
    return [np.where(valid, nk.batch_norm(x, mask=valid), np.nan)]


def given_its_own_moments(x, _):
    return [given_moments_of(x, x)]


def given_other_moments(x, _):
    half = len(x) // 2
    return [x[half:] + given_moments_of(x[:half], x[half:])]


def training_step(x, _):
    layer = nk.BatchNorm(SHAPE[1])
    y = layer(x)
    return [y, layer.backward(y * x), layer.weight_grad, layer.running_var]


def memory_mapped_dy(x, path):
    dy = np.memmap(path, np.float32, "r", shape=x.shape)
    return [nk.backward(dy, nk.layer_norm_forward(x)[1]).x]


@pytest.mark.parametrize(
    "work",
    [
        missing_values_stay,
        *(
            pytest.param(each, marks=pytest.mark.exhaustive)
            for each in (
                given_its_own_moments,
                given_other_moments,
                training_step,
                memory_mapped_dy,
            )
        ),
    ],
)
def test_memory_follows_the_chunks(stored, work):
    dask.compute(work(from_file(stored, (2048, SHAPE[1]), 1024), stored))  # compiling takes memory
    nk.release_memory()
    tracemalloc.start()
    try:
        results = work(from_file(stored, SHAPE, 1024), stored)
        dask.compute([result.sum() for result in results], scheduler="sync")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < CAP
