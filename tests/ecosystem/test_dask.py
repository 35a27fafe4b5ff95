import gc
import pickle
import threading
import weakref

import cloudpickle
import dask
import dask.array as da
import numpy as np
import pytest
import scipy.sparse
from dask.array.utils import assert_eq
from distributed import Client

import ndfold as nf

VALUES = np.random.default_rng(0).normal(size=(12, 10))
ANOMALY = VALUES - VALUES.mean(0)


@pytest.mark.parametrize("chunks", [-1, (5, 3), ((1, 7, 4), (10,)), ((0, 6, 0, 6, 0), (4, 0, 6))])
def test_any_chunks_come_in(chunks):
    x = nf.asarray(da.from_array(VALUES, chunks=chunks) + 0)
    anomaly, part, top = nf.compute(x - x.mean(0), x[::-3, 2:].T, x.max(axis=1))
    np.testing.assert_allclose(anomaly, ANOMALY, atol=1e-14)
    np.testing.assert_array_equal(part, VALUES[::-3, 2:].T)
    np.testing.assert_array_equal(top, VALUES.max(axis=1))


def test_scalars_empty_arrays_and_operands():
    d = da.from_array(VALUES, chunks=5)
    assert nf.asarray(d.max()).compute() == VALUES.max()
    assert nf.asarray(d[:0]).sum(axis=0).compute().tolist() == [0] * 10
    np.testing.assert_array_equal((nf.asarray(VALUES) + d).compute(), 2 * VALUES)
    np.testing.assert_array_equal((d + nf.asarray(VALUES)).compute(), 2 * VALUES)


def test_both_directions_are_lazy(no_compute):
    x = nf.asarray(da.ones((10**5, 10**4), chunks=(10**3, -1)))
    assert (x - x.mean(0)).to_dask().shape == x.shape
    assert x.sum().explain().delegated == ("the given graph",)


def test_unknown_chunk_sizes_are_found():
    d = da.from_array(VALUES, chunks=2)
    chosen = d[d[:, 0] > 0.3]
    np.testing.assert_array_equal(nf.asarray(chosen).max(axis=1).compute(), VALUES[VALUES[:, 0] > 0.3].max(1))
    assert np.isnan(chosen.shape[0])
    with nf.options(prevent_unpack=True), pytest.raises(nf.ImplicitComputeError, match="compute_chunk_sizes"):
        nf.asarray(chosen)


def test_chunks_that_are_not_what_they_should_be_are_refused():
    d = da.from_array(VALUES, chunks=5)
    with pytest.raises(TypeError, match="mask would be lost"):
        nf.asarray(da.ma.masked_less(d, 0))
    with pytest.raises(TypeError, match="csr_array"):
        nf.asarray(d.map_blocks(scipy.sparse.csr_array))
    with pytest.raises(TypeError, match="loaded whole"):
        nf.asarray(dask.delayed(VALUES))
    for function, error, words in [
        (lambda b: np.ma.masked_less(b, 0), TypeError, "mask would be lost"),
        (lambda b: b[:1], ValueError, "declared"),
        (lambda b: b * 1j, ValueError, "declared"),
    ]:
        with pytest.raises(error, match=words):
            nf.asarray(d.map_blocks(function, meta=np.empty((0, 0)))).sum().compute()


@pytest.mark.parametrize("scheduler", ["sync", "threads"])
@pytest.mark.parametrize("chunks", [(256, 4096), (2**13, 128)])
def test_a_later_pass_holds_few_chunks(scheduler, chunks):
    alive, counts, lock = weakref.WeakValueDictionary(), [], threading.Lock()

    def read(block_id):
        chunk = np.broadcast_to(float(sum(block_id)), chunks)
        with lock:
            alive[len(counts)] = chunk
            counts.append(len(alive))
        return chunk

    grid = da.core.normalize_chunks(chunks, (2**13, 4096))
    d = da.map_blocks(read, chunks=grid, meta=np.empty((0, 0)))
    x = nf.asarray(d)
    got = (x - x.mean()).norm2().compute(scheduler=scheduler, num_workers=2)
    assert got == pytest.approx(2**12.5 * np.arange(32).std())
    assert len(counts) == 32
    assert max(counts) <= 4


def test_futures_and_a_peer_to_peer_rechunk(client):
    x = nf.asarray((da.from_array(VALUES, chunks=5) + 0).persist()[:, ::-1])
    back = (x - x.mean(0)).to_dask()
    y = nf.asarray(da.from_array(VALUES, chunks=(6, -1)).persist())
    z = nf.asarray(da.from_array(VALUES, chunks=(6, -1)).rechunk((-1, 5), method="p2p"))
    del x
    gc.collect()
    for each in (y, z):
        np.testing.assert_allclose((each - each.mean(0)).compute(), ANOMALY, atol=1e-14)
    np.testing.assert_allclose(back.compute(), ANOMALY[:, ::-1], atol=1e-14)


@pytest.mark.parametrize("chunks", [None, (5, -1), 4])
def test_to_dask(chunks):
    x = nf.asarray(VALUES, chunks=(3, 4))
    d = (x - x.mean(0)).T.to_dask(chunks)
    assert_eq(d, ANOMALY.T)
    assert chunks is None or d.chunks == da.core.normalize_chunks(chunks, d.shape)
    assert_eq(x.sum().to_dask(), VALUES.sum())
    assert_eq(x[:0].to_dask(), VALUES[:0])


@pytest.mark.parametrize("shape", [(2**34,), (70_001, 33_333), (3, 2**31)])
def test_chunks_are_of_a_sensible_size_however_large_the_array(shape, no_compute):
    with nf.options(memory_limit="512MiB"):
        d = nf.random(shape, dtype="float32").to_dask()
    assert all(len(set(lengths[:-1])) <= 1 for lengths in d.chunks)
    assert 2**23 <= np.prod(d.chunksize) * 4 <= 2**26


def test_a_dask_array_runs_on_a_scheduler_that_starts_later(cluster):
    x = nf.asarray(VALUES)
    d = (x - x.mean(0)).to_dask(5)
    with Client(cluster):
        np.testing.assert_allclose(d.compute(), ANOMALY, atol=1e-14)
        made_there = (x * 2).to_dask()
    np.testing.assert_allclose(pickle.loads(cloudpickle.dumps(d)).compute(), ANOMALY, atol=1e-14)
    np.testing.assert_array_equal(made_there.compute(), VALUES * 2)


def test_sparse_arrays_go_to_dask_only_when_made_dense():
    dense = np.where(VALUES > 1, VALUES, 0)
    s = nf.asarray(scipy.sparse.coo_array(dense))
    with pytest.raises(TypeError, match="todense"):
        s.to_dask()
    with pytest.raises(TypeError, match=r"^This needs a dense array.*todense"):
        nf.fft.fft(s, axis=0)
    assert_eq(nf.cumulative_sum(s, axis=0).compute(), dense.cumsum(axis=0))
    assert_eq(s.todense().to_dask(7), dense)
    assert_eq(s.sum(axis=0).to_dask(), dense.sum(axis=0))
    assert (s * da.from_array(VALUES, chunks=5)).sum().compute() == pytest.approx((dense * VALUES).sum())


def test_dask_computes_and_persists_ours_beside_its_own():
    d = da.from_array(VALUES, chunks=5)
    x = nf.asarray(d)
    ours, theirs = dask.compute(x - x.mean(0), d.max())
    [kept] = dask.persist(x - x.mean(0))
    assert theirs == VALUES.max()
    np.testing.assert_allclose(ours, ANOMALY, atol=1e-14)
    np.testing.assert_array_equal(kept.compute(), ours)


def test_visualize(tmp_path, monkeypatch):
    pytest.importorskip("graphviz")
    drawn = []
    monkeypatch.setattr("dask.dot.graphviz_to_file", lambda graph, *_: drawn.append(graph.source))
    x = nf.asarray(VALUES).var(axis=0)
    x.visualize(tmp_path / "graph", engine="graphviz")
    dask.visualize(x, engine="graphviz")
    assert len(drawn) == 2
    assert all("var" in source for source in drawn)


def test_map_blocks():
    x, row = nf.asarray(VALUES, chunks=(5, 3)), nf.asarray(VALUES[0])
    ranks = x.map_blocks(np.argsort, block=(4, -1), axis=1)
    mixed = nf.map_blocks(lambda a, k, b, c: a * k + b - c, x, 2, row, x.mean(1, keepdims=True))
    medians = x.map_blocks(np.median, block=(-1, 4), axis=0, drop_axis=0, dtype=float)
    assert (ranks.dtype, medians.shape, ranks.explain().delegated) == (np.int64, (10,), ("map_blocks",))
    np.testing.assert_array_equal(ranks.compute(), np.argsort(VALUES, axis=1))
    np.testing.assert_allclose(mixed.compute(), VALUES * 2 + VALUES[0] - VALUES.mean(1, keepdims=True))
    np.testing.assert_array_equal(medians.compute(), np.median(VALUES, axis=0))
    with pytest.raises(TypeError, match="function first"):
        nf.map_blocks(x, np.sin)


def test_compute_takes_what_was_left_to_dask():
    x = nf.arange(3)
    left = x.astype("m8[s]")
    assert repr(nf.compute(left)) == repr((np.arange(3, dtype="m8[s]"),))
    assert repr(nf.compute({"left": left, "ours": x.sum()})) == repr(
        ({"left": np.arange(3, dtype="m8[s]"), "ours": np.int64(3)},)
    )
