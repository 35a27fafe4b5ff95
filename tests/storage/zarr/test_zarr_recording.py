"""Arrays that have too many chunks to record at the open are recorded before each computation."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import dask
import numpy as np
import pytest
import scipy.sparse
import zarr
from numpy.testing import assert_array_equal

import ndfold as nf
from ndfold.storage.formats.zarr import snapshots
from ndfold.storage.remote.s3 import S3
from ndfold.storage.remote.store import Store

pytestmark = pytest.mark.filterwarnings("ignore:.*too many chunks")

VALUES = np.arange(1.0, 49).reshape(8, 6)
BOTH = {"ETag", "Last-Modified"}
SOURCES = pytest.mark.parametrize(
    ("headers", "joins"), [({"ETag"}, True), (BOTH, False)], ids=["ETags alone, joined", "backdated"]
)


@pytest.fixture(autouse=True)
def no_wait(monkeypatch):
    """The files here are backdated, so the open need not wait for the server's clock to tick."""
    monkeypatch.setattr(Store, "wait_past", lambda store, path, moment: store.now())


@pytest.fixture(scope="module")
def pool():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield pool


@pytest.fixture(params=["threads", "dask.compute", "pool", "cluster", "dask.compute on a cluster"])
def compute(request):
    options = {"scheduler": request.getfixturevalue("pool")} if request.param == "pool" else {}
    if "cluster" in request.param:
        request.getfixturevalue("client")
    return lambda x: dask.compute(x)[0] if "dask" in request.param else x.compute(**options)


def backdate(folder):
    for path in folder.rglob("*"):
        os.utime(path, (10**9, 10**9))


def create(site, name="x.zarr", values=VALUES):
    array = zarr.create_array(site.folder / name, data=values, chunks=(2, 6), compressors=None)
    backdate(site.folder)
    return array


def chunks_asked(site, method):
    return sorted(
        path.partition("/c/")[2] for asked, path in site.requests if asked == method and "/c/" in path
    )


@SOURCES
def test_a_rewrite_between_two_reads_is_no_blend(site, huge, compute, headers, joins):
    site.headers, array = headers, create(site)
    x = nf.open([f"{site.url}/x.zarr"] * (1 + joins), chunks=(2, 6))
    assert_array_equal(compute(x[:2]), VALUES[:2])

    def rewrite(method, path):
        if method == "GET" and path.endswith("c/3/0"):
            array[4:] = -1
            backdate(site.folder)

    site.fault = rewrite
    with pytest.raises(nf.SourceChangedError, match="at the chunk"), nf.options(element_threshold=1):
        compute(x[4:8] + 1)


def test_a_graph_of_s3_holds_what_it_was_built_for(s3, huge, compute, monkeypatch):
    url, options = f"{s3[0]}/x.zarr", s3[1]
    array = zarr.create_array(url, data=VALUES, chunks=(2, 6), storage_options=options)
    monkeypatch.setattr(S3, "page", 2)
    with monkeypatch.context() as patch:
        patch.setattr(S3, "listing", lambda *_: [])
        listed, looked_at = (nf.open(url, storage_options=options)[rows] for rows in (np.s_[:], np.s_[4:6]))
    assert_array_equal(compute(listed), VALUES)
    assert_array_equal(compute(looked_at), VALUES[4:6])
    array[4:6] = 0
    for x in listed, looked_at:
        with pytest.raises(nf.SourceChangedError, match="at the chunk c/2/0"):
            compute(x)


def test_a_deleted_chunk_is_the_fill_value_only_if_the_user_says_so(site, huge, compute):
    site.headers, array = BOTH, create(site)
    x, vouched = (nf.open(f"{site.url}/x.zarr", storage_options=o) for o in (None, {"absent_chunks": "fill"}))
    array[2:4] = 0
    with pytest.raises(nf.SourceChangedError, match=r"c/1/0 is absent.*absent_chunks=fill"):
        compute(x)
    assert_array_equal(compute(vouched), array[...])


@pytest.mark.parametrize("headers", [{"ETag"}, BOTH], ids=["no dates", "absent chunks"])
def test_every_chunk_is_recorded_where_a_sample_would_not_do(site, monkeypatch, headers):
    monkeypatch.setattr(snapshots, "REQUESTS", 0)
    monkeypatch.setattr(snapshots, "SAMPLED", 2)
    values = np.where(np.arange(8)[:, None] < 4 * (headers == BOTH), 0, VALUES)
    site.headers, array = headers, create(site, values=values)
    for rows in np.s_[4:6], np.s_[6:]:
        x = nf.open(f"{site.url}/x.zarr")
        assert_array_equal(x[:4].compute(), values[:4])
        array[rows] = 0
        with pytest.raises(nf.SourceChangedError, match="at the chunk"):
            x[rows].compute()


def test_only_what_is_read_is_recorded_and_only_once(site, huge):
    site.headers = BOTH
    create(site, values=(values := np.arange(1.0, 121).reshape(20, 6)))
    x = nf.open(f"{site.url}/x.zarr")
    x.sum().explain()
    assert chunks_asked(site, "HEAD") == []
    for _ in range(2):
        assert_array_equal(x[::10].compute(), values[::10])
    assert chunks_asked(site, "HEAD") == ["0/0", "5/0"]
    wide = zarr.create_array(site.folder / "wide.zarr", shape=(10**6, 10**4), chunks=(1, 10**4), dtype="u1")
    wide[7] = wide[999_999] = 3
    backdate(site.folder)
    site.requests.clear()
    assert nf.open(f"{site.url}/wide.zarr")[[999_999, 7, 7]].sum().compute() == 9 * 10**4
    assert chunks_asked(site, "HEAD") == ["7/0", "999999/0"]


@SOURCES
def test_two_computations_never_see_two_states_of_the_store(site, huge, headers, joins):
    site.headers, values = headers, np.arange(1.0, 121).reshape(20, 6)
    arrays = [create(site, f"{n}.zarr", values) for n in range(1 + joins)]
    x = nf.open([f"{site.url}/{n}.zarr" for n in range(1 + joins)])
    assert_array_equal(x[:10].compute(), values[:10])
    arrays[0][6] = arrays[-1][-1] = -1  # one chunk that was read, and then one that was not
    backdate(site.folder)
    assert_array_equal(x[:2].compute(), values[:2])
    for _ in range(2):
        with pytest.raises(nf.SourceChangedError, match=r"0\.zarr.*c/3/0"):
            x[-1].compute()


@pytest.mark.parametrize("stores", [1, 8])
def test_a_loop_over_slices_takes_a_few_requests_for_each(site, huge, stores):
    values = np.arange(1.0, 385).reshape(64, 6)
    for n, part in enumerate(np.split(values, stores)):
        create(site, f"{n}.zarr", part)
    x = nf.open([f"{site.url}/{n}.zarr" for n in range(stores)])
    for row in range(0, 64, 2):
        assert_array_equal(x[row].compute(), values[row])
    assert len(chunks_asked(site, "HEAD")) < 4 * 32


def test_a_sparse_array_is_recorded_whole(site, huge):
    nf.save(nf.asarray(scipy.sparse.eye_array(5).tocsr()), site.folder / "s.zarr")
    x = nf.open(f"{site.url}/s.zarr")
    zarr.open_array(site.folder / "s.zarr/values")[...] = 2
    with pytest.raises(nf.SourceChangedError):
        x.sum().compute()
