"""Views and siblings of one source read it about once, and get the bits that they would alone."""

import dask
import dask.array as da
import numpy as np
import pytest
import zarr
from numpy.testing import assert_allclose, assert_array_equal

import ndfold as nf
from ndfold.plan import sharing
from tests.plan.measuring import FORMATS, measured, needs_io_counters, write_all

RNG = np.random.default_rng(0)
VALUES = RNG.random((4096, 1024), "f4")
LABELS, COLUMNS, QUERIES = RNG.integers(0, 6, 4096), RNG.choice(1024, 20), RNG.random((3000, 1024), "f4")


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return write_all(tmp_path_factory.mktemp("reads"), VALUES)


def neighbours(x):
    return x[2:, 1:-1] + x[:-2, 1:-1] + x[1:-1, 2:] + x[1:-1, :-2]


def relaxed(x, xp):
    y = x.copy()
    y[1:-1, 1:-1] = neighbours(x) / 4
    return [y]


def quantised(x, xp):
    groups = x.reshape(-1, 128)
    u = xp.floor(groups / groups.max(axis=1, keepdims=True) * 15).astype("u1").reshape(x.shape)
    return [u[:, 0::2] | u[:, 1::2] << 4]


JOBS = {
    "stencil": lambda x, xp: [neighbours(x).sum(axis=0)],
    "assigned stencil": relaxed,
    "deep halo": lambda x, xp: [sum(x[i : i + 2000] for i in (0, 700, 1400, 2096)).max(axis=1)],
    "backward": lambda x, xp: [x[:0:-1] - x[-2::-1]],
    "first column": lambda x, xp: [(x - x[:, :1]).max()],
    "columns": lambda x, xp: [x[:, int(j)].max() for j in COLUMNS],
    "quantised": quantised,
    "slices": lambda x, xp: [x.sum(), x[100:].max(), x[::2].min(axis=1), x[:, :500].mean(axis=0)],
    "masks": lambda x, xp: [x[k == LABELS].mean(axis=0) for k in range(6)],
    "lists": lambda x, xp: [x[np.arange(k, 4096, 9)[::-1]].max(axis=0) for k in range(9)],
    "transposed": lambda x, xp: [x[:1024] + x[:1024].T, x[1024:].sum()],
    "stencil beneath a join": lambda x, xp: [xp.concat([neighbours(x), x[:1, 2:]]).max(axis=1)],
}


@needs_io_counters
@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("job", JOBS)
def test_a_file_is_read_about_once(files, name, job):
    results, read, _ = measured(*JOBS[job](files[name], nf))
    assert read <= 1.2 * VALUES.nbytes
    for result, expected in zip(results, JOBS[job](VALUES, np), strict=True):
        assert_allclose(result, expected, rtol=1e-4)


@pytest.mark.parametrize("job", ["stencil", "slices", "masks", "quantised"])
def test_sharing_changes_no_bit(files, job, backend, client):
    lazy = JOBS[job](files["tiles.zarr"], nf)
    with nf.options(memory_limit="512MiB"):
        on_cluster = nf.compute(*lazy)
    for shared, each in zip(on_cluster, lazy, strict=True):
        assert_array_equal(shared, each.compute(scheduler="sync"))


def test_an_array_times_its_transpose_has_the_same_bits_however_it_is_read(tmp_path):
    np.save(tmp_path / "x.npy", values := VALUES[:3000, :700])
    x, y = nf.open(tmp_path / "x.npy"), nf.asarray(values.copy())
    first, *others = ((a @ b.T).compute() for a, b in [(x, x), (y, y), (x, y)])
    assert all(np.array_equal(first, each) for each in others)


@needs_io_counters
def test_many_queries_read_the_data_once(tmp_path):
    np.save(tmp_path / "x.npy", data := VALUES.reshape(-1, 128))
    lazy = nf.top_k(QUERIES[:1000, :128] @ nf.open(tmp_path / "x.npy").T, 3)
    (scores, _), read, _ = measured(*lazy)
    assert read <= 1.1 * VALUES.nbytes
    assert_allclose(scores[:, 0], (QUERIES[:1000, :128] @ data.T).max(axis=1), rtol=1e-5)


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    folder = tmp_path_factory.mktemp("large")
    for name in "x.npy", "x.zarr":
        nf.save(nf.random((40_000, 1000), seed=0, dtype="f4"), folder / name)
    return folder


@needs_io_counters
def test_a_shared_read_holds_only_a_window_of_its_source(large):
    x = nf.open(large / "x.npy")
    lazy = JOBS["slices"](x, nf)
    with nf.options(memory_limit="96MiB"):
        explained, (_, read, peak) = nf.explain(*lazy), measured(*lazy)
    assert explained.bytes_shared == x.nbytes and read <= 1.05 * x.nbytes
    assert peak <= explained.peak_memory < x.nbytes * 0.7


@needs_io_counters
def test_decoded_chunks_wait_on_disk_where_no_window_is_small_enough(large, tmp_path):
    x = nf.open(large / "x.zarr")
    lazy = [x[np.arange(k, len(x), 200)].max(axis=0) for k in range(12)]
    with nf.options(memory_limit="96MiB"), dask.config.set({"temporary-directory": str(tmp_path)}):
        explained, (results, read, peak) = nf.explain(*lazy), measured(*lazy)
    assert explained.bytes_shared == pytest.approx(x.nbytes, rel=0.03) and explained.bytes_spilled
    assert read < 1.3 * x.nbytes and peak <= explained.peak_memory
    assert_array_equal(results[5], np.load(large / "x.npy", "r")[5::200].max(axis=0))
    assert not list(tmp_path.iterdir())


def test_a_file_that_changes_is_noticed_through_a_shared_read(tmp_path):
    np.save(tmp_path / "x.npy", VALUES)
    lazy = JOBS["slices"](nf.open(tmp_path / "x.npy"), nf)
    np.save(tmp_path / "x.npy", VALUES[:4000])
    with pytest.raises(nf.SourceChangedError):
        nf.compute(*lazy)


def test_a_staged_save_waits_for_stages_that_follow_a_shared_read(files, tmp_path):
    x = files["c.npy"]
    nf.save((x - x.mean()) / x[:3000].std(), tmp_path / "out.zarr", chunks=(-1, 8))
    expected = (VALUES - VALUES.mean(dtype="f8")) / VALUES[:3000].std(dtype="f8")
    assert_allclose(nf.open(tmp_path / "out.zarr").compute(), expected, atol=1e-5)


def test_siblings_beside_a_large_dask_array(large):
    x, ones = nf.open(large / "x.npy"), da.ones((40_000, 500), dtype="f4", chunks=(2000, -1))
    with nf.options(memory_limit="200MiB"):
        got = nf.compute((x[:, ::2] * ones).max(), x[:, 1::3].min(), x[5:].max())
    values = np.load(large / "x.npy", "r")
    assert got == (values[:, ::2].max(), values[:, 1::3].min(), values[5:].max())


def test_a_halo_is_given_up_before_a_plan_is_refused(files):
    lazy = nf.diff(files["c.npy"], axis=0).std()
    with nf.options(memory_limit="12MiB"):
        assert lazy.explain().bytes_read > 1.9 * VALUES.nbytes
        tight = lazy.compute()
    assert tight == lazy.compute()


def test_a_copy_that_only_saves_time_never_gets_a_plan_refused(large, monkeypatch):
    x = nf.open(large / "x.zarr")
    monkeypatch.setattr(sharing, "free_disk", lambda: x.nbytes)
    with nf.options(memory_limit="96MiB"):
        explained = nf.explain(*(x[np.arange(k, len(x), 200)].max(axis=0) for k in range(12)))
    assert explained.refusal is None and not explained.bytes_spilled


def test_a_pool_of_processes_shares_no_read(files):
    lazy = JOBS["slices"](files["c.npy"], nf)
    assert nf.explain(*lazy).bytes_shared and not nf.explain(*lazy, scheduler="processes").bytes_shared


@needs_io_counters
def test_chunks_at_the_edges_count_whole(tmp_path):
    zarr.create_array(tmp_path / "x.zarr", data=VALUES[:1100], chunks=(1000, 1000), compressors=None)
    lazy = nf.open(tmp_path / "x.zarr").sum()
    assert lazy.explain().bytes_read == pytest.approx(measured(lazy)[1], rel=0.01)
