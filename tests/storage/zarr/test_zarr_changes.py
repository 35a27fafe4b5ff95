"""A remote source that changes is an error, and one that does not change is read."""

import itertools
import os
import pickle
import shutil
import time
import warnings
from email.utils import parsedate_to_datetime

import dask
import numpy as np
import pytest
import zarr
from numpy.testing import assert_array_equal
from storage.servers import Handler

import ndfold as nf
from ndfold.storage.formats import OpenRequest, dispatch
from ndfold.storage.formats.zarr import snapshots
from ndfold.storage.formats.zarr.files import LocalFiles
from ndfold.storage.location import Location
from ndfold.storage.remote.s3 import S3
from ndfold.storage.remote.store import Store

pytestmark = pytest.mark.filterwarnings(
    "error::UserWarning:ndfold", "ignore:Consolidated metadata", "ignore:.*too many chunks"
)

# The last two rows are the fill value, so their chunks are not stored.
VALUES = np.vstack([np.arange(1.0, 25).reshape(4, 6), np.zeros((2, 6))])
KINDS = {"v3": {}, "v2": {"zarr_format": 2}, "shards": {"shards": (2, 6)}}
CHANGES = {"rewritten": (np.s_[2:4], -1), "deleted": (np.s_[2:4], 0), "added": (np.s_[4:], 5)}
BOTH = {"ETag", "Last-Modified"}
FILL = {"absent_chunks": "fill"}


def create(path, kind="v3", **more):
    return zarr.create_array(path, data=VALUES, chunks=(2, 3), compressors=None, **KINDS[kind], **more)


def redate(folder, seconds, pattern="*"):
    for path in folder.rglob(pattern):
        os.utime(path, (time.time() + seconds,) * 2)


def assert_noticed(x, array, change):
    region, value = CHANGES[change]
    array[region] = value
    with pytest.raises(nf.SourceChangedError, match="at the chunk"):
        x.compute()


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("kind", KINDS)
def test_etags_alone_show_a_change(site, anywhere, kind, change):
    array = create(site.folder / "x.zarr", kind)
    x = nf.open(f"{site.url}/x.zarr")
    assert_array_equal(x[:2].compute(), VALUES[:2])
    assert_noticed(x, array, change)
    assert_array_equal(nf.open(f"{site.url}/x.zarr").compute(), array[...])


def test_a_change_between_two_passes(site, monkeypatch):
    monkeypatch.setattr("ndfold.plan.fetching.SMALL_ARRAY", 0)  # which would be fetched only once
    array = create(site.folder / "x.zarr")
    x = nf.open(f"{site.url}/x.zarr", chunks=(2, 3))

    def rewrite(*request):
        if request[0] == "GET" and site.requests.count(request) == 2:  # the second pass has begun
            array[...] = 7

    site.requests.clear()
    site.fault = rewrite
    with pytest.raises(nf.SourceChangedError), nf.options(element_threshold=1):
        abs(x - x.mean()).sum().compute(scheduler="sync")


@pytest.mark.parametrize(
    ("kind", "change"), [("v3", "deleted"), ("v2", "added"), ("shards", "deleted"), ("shards", "rewritten")]
)
def test_a_change_on_s3(s3, anywhere, kind, change):
    url, options = f"{s3[0]}/data/x", s3[1]
    array = create(url, kind, storage_options=options)
    x = nf.open(url, storage_options=options)
    assert_array_equal(x.compute(), VALUES)
    assert_noticed(x, array, change)


def test_a_shard_that_shrinks_after_its_index_was_read(s3):
    array = create(url := f"{s3[0]}/x.zarr", "shards", storage_options=s3[1])
    source, out = dispatch.member(OpenRequest(Location.of(url, s3[1]))), np.empty((2, 3))
    with source.open() as handle:
        handle.read((range(2), range(3)), out)
        Location.of(url, s3[1]).filesystem()[0].pipe_file(f"{array.store.path}/c/0/0", b"short")
        with pytest.raises(nf.SourceChangedError, match="c/0/0"):
            handle.read((range(2), range(3, 6)), out)


def test_a_listing_in_parts_and_one_that_is_too_long(s3, monkeypatch):
    url, options = f"{s3[0]}/é +&%41/x.zarr", s3[1]
    array = zarr.create_array(url, data=VALUES, chunks=(2, 2), storage_options=options)
    page, starts = S3._page, set()

    def in_small_pages(self, path, **arguments):
        starts.add(arguments.get("StartAfter"))
        return page(self, path, **{"MaxKeys": 2} | arguments)

    monkeypatch.setattr(S3, "_page", in_small_pages)
    monkeypatch.setattr("ndfold.storage.remote.s3.S3.page", 1)
    monkeypatch.setattr(snapshots, "REQUESTS", 9)
    listed = nf.open(url, storage_options=options)
    assert len(starts) == 3
    monkeypatch.setattr(snapshots, "REQUESTS", 8)
    monkeypatch.setattr(snapshots, "SAMPLED", 0)
    dated = nf.open(url, storage_options=options)
    assert_array_equal(listed.compute(), VALUES)
    assert_noticed(dated, array, "rewritten")
    assert_noticed(listed, array, "deleted")


def test_every_chunk_of_a_long_listing_is_recorded(tmp_path):
    zarr.create_array(tmp_path, shape=(3, 3500), chunks=(1, 1), dtype="u1", compressors=None, zarr_format=2)
    (tmp_path / "0.0").write_bytes(b"\1")
    strays = "0.3500", "1.0.old", "1.00"
    for name in *(f"{i}.{j}" for i in range(3) for j in range(1, 3500)), *strays:
        os.link(tmp_path / "0.0", tmp_path / name)
    x = nf.open(f"local://{tmp_path}")  # through fsspec
    assert len(pickle.dumps(x)) < 50_000
    assert x[1, :2].compute().tolist() == [0, 1]
    (tmp_path / "2.1234").unlink()
    with pytest.raises(nf.SourceChangedError, match="1234"):
        x[2, 1234].compute()


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_in_any_other_store(tmp_path, change):
    array = create(url := f"memory://{tmp_path.name}/x")
    x = nf.open(url)
    assert_array_equal(x.compute(), VALUES)
    assert_noticed(x, array, change)


@pytest.mark.parametrize(("skew", "is_huge"), [(-3600.5, True), (3600.5, True), (-3600, False)])
def test_the_servers_clock_need_not_agree(site, request, skew, is_huge):
    if is_huge:
        request.getfixturevalue("huge")
    site.headers, site.skew = {"Last-Modified"}, skew
    array = create(site.folder / "x.zarr")
    x = nf.open(f"{site.url}/x.zarr")
    assert_array_equal(x[:2].compute(), VALUES[:2])
    assert_noticed(x, array, "rewritten")


def test_a_single_file_that_is_rewritten_within_its_second(site):
    site.headers = {"Last-Modified"}
    np.save(site.folder / "x.npy", VALUES)
    x = nf.open(f"{site.url}/x.npy")
    np.save(site.folder / "x.npy", -VALUES)
    with pytest.raises(nf.SourceChangedError):
        x.compute()


@pytest.mark.parametrize(
    ("name", "lag", "headers"), [("x.npy", 20, "Last-Modified"), ("x.zarr", 7200, "nginx")]
)
def test_a_rewrite_within_its_second_on_a_disk_that_lags(site, monkeypatch, name, lag, headers):
    def as_nginx(handler, content, headers):
        date = int(parsedate_to_datetime(headers["Last-Modified"]).timestamp())
        answer(handler, content, headers | {"ETag": f'"{date:x}-{len(content):x}"'})

    if headers == "nginx":
        answer = Handler.answer_with_file
        monkeypatch.setattr(Handler, "answer_with_file", as_nginx)
    site.headers, site.clock = {"Last-Modified"}, lambda: time.time() + lag
    array = create(site.folder / "x.zarr")
    np.save(site.folder / "x.npy", VALUES)
    x = nf.open(f"{site.url}/{name}")
    with monkeypatch.context() as patch:
        patch.setattr(time, "sleep", None)  # the disk's clock is now known to have passed these dates
        assert_array_equal(nf.open(f"{site.url}/{name}").compute(), VALUES)
    np.save(site.folder / "x.npy", -VALUES)
    array[:2] = -1
    with pytest.raises(nf.SourceChangedError):
        x.compute()


def test_metadata_that_is_rewritten_while_the_open_waits(site, monkeypatch):
    def rewrite(*_):
        array.attrs["gain"] = 2
        os.utime(site.folder / "x.zarr/zarr.json", (then, then))
        monkeypatch.setattr(Store, "wait_past", lambda *_: None)

    site.headers, array = {"Last-Modified"}, create(site.folder / "x.zarr", attributes={"gain": 1})
    then = os.path.getmtime(site.folder / "x.zarr/zarr.json")
    monkeypatch.setattr(Store, "wait_past", rewrite)
    source = dispatch.member(OpenRequest(Location.of(f"{site.url}/x.zarr")))
    assert source.description.attrs["gain"] == 2


@pytest.mark.parametrize("is_huge", [False, True])
def test_a_chunk_dated_in_the_future(site, request, is_huge):
    if is_huge:
        request.getfixturevalue("huge")
    site.headers = BOTH
    array = create(site.folder / "x.zarr")
    redate(site.folder, -60)
    redate(site.folder / "x.zarr/c", 3600)
    for x in (
        opened := [nf.open(f"{site.url}/x.zarr", storage_options=FILL), nf.open(site.folder / "x.zarr")]
    ):
        assert_array_equal(x.compute(), VALUES)
    for x in opened:
        assert_noticed(x, array, "rewritten")


def test_a_disk_whose_clock_is_ahead(tmp_path, huge, monkeypatch):
    stamp = LocalFiles.stat

    def ahead(files, key):
        return (found := stamp(files, key)) and found._replace(changed=found.changed + 3600 * 10**9)

    monkeypatch.setattr(LocalFiles, "stat", ahead)
    array = create(tmp_path / "x.zarr")
    x = nf.open(tmp_path / "x.zarr", storage_options=FILL)
    assert_array_equal(x.compute(), VALUES)
    assert_noticed(x, array, "rewritten")


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("kind", KINDS)
def test_a_change_to_a_huge_local_array(tmp_path, huge, kind, change):
    array = create(tmp_path / "x.zarr", kind)
    x = nf.open(tmp_path / "x.zarr")
    assert_array_equal(x.compute(), VALUES)
    assert_noticed(x, array, change)


def test_a_chunk_replaced_by_an_older_one(site):
    site.headers = BOTH
    create(site.folder / "x.zarr")
    redate(site.folder, -60)
    x = nf.open(f"{site.url}/x.zarr")
    shutil.copy2(site.folder / "x.zarr/c/0/0", site.folder / "x.zarr/c/1/1")
    with pytest.raises(nf.SourceChangedError, match="c/1/1"):
        x.compute()


@pytest.mark.parametrize("change", CHANGES)
def test_a_huge_array_with_etags_alone_remembers_what_it_read(site, huge, change):
    array = create(site.folder / "x.zarr")
    x = nf.open(f"{site.url}/x.zarr", storage_options=FILL)
    assert_array_equal(x.compute(), VALUES)
    assert_noticed(x, array, change)


@pytest.mark.parametrize("change", ["rewritten", "deleted"])
def test_a_sample_shows_a_change_to_chunks_that_are_not_read(site, huge, monkeypatch, change):
    monkeypatch.setattr(snapshots, "SAMPLED", 3)
    array = create(site.folder / "x.zarr")
    x = nf.open(f"{site.url}/x.zarr")
    array[:4] = CHANGES[change][1]
    for chunk in x[:2, :3], x[:2, 3:]:  # one of which is not in the sample
        for compute in nf.compute, dask.compute:
            with pytest.raises(nf.SourceChangedError, match="at the chunk"):
                compute(chunk)


@pytest.mark.parametrize("change", ["rewritten", "deleted"])
def test_a_change_between_two_tasks_is_no_blend(site, huge, anywhere, tmp_path, change):
    array = create(site.folder / "x.zarr")
    x, turns, asked = nf.open(f"{site.url}/x.zarr"), itertools.count(), []

    def rewrite(method, path):
        if method == "GET" and "/c/" in path:
            asked.append(path)
            if next(turns) == 1:
                time.sleep(0.1)  # for the first task to end
                array[...] = CHANGES[change][1]

    site.fault = rewrite
    with pytest.raises(nf.SourceChangedError, match="at the chunk"):
        nf.save({"a": x[:2, :3], "b": x[2, :2]}, tmp_path / "copy.safetensors")
    assert len(asked) == 2 and not (tmp_path / "copy.safetensors").exists()
    assert_array_equal(nf.open(f"{site.url}/x.zarr", storage_options=FILL).compute(), array[...])


@pytest.mark.parametrize("clock", [None, lambda: 4e9], ids=["no date", "stopped"])
def test_dates_are_no_use_without_the_servers_clock(site, huge, clock, monkeypatch):
    monkeypatch.setattr("ndfold.storage.remote.store._TICK_PATIENCE", 0)
    site.headers, site.clock = BOTH, clock
    create(site.folder / "x.zarr")
    assert_array_equal(nf.open(f"{site.url}/x.zarr", storage_options=FILL).compute(), VALUES)


def test_a_server_that_describes_a_file_in_two_ways(site, monkeypatch):
    def describe(handler, content, headers):
        names = {"ETag"} if handler.command == "HEAD" else BOTH if "c/0" in handler.path else set()
        answer(handler, content, {name: headers[name] for name in names})

    array, answer, site.headers = create(site.folder / "x.zarr"), Handler.answer_with_file, BOTH
    monkeypatch.setattr(Handler, "answer_with_file", describe)
    x = nf.open(f"{site.url}/x.zarr")
    assert_array_equal(x.compute(), VALUES)
    assert_noticed(x, array, "rewritten")


@pytest.mark.parametrize("name", ["g.zarr", "*.npy", "1.npy"])
def test_a_server_with_no_versions_gives_one_warning_for_an_open(site, name):
    site.headers, site.lists = set(), True
    nf.save({"a": VALUES, "b/c": VALUES}, site.folder / "g.zarr", chunks=2)
    for part in 1, 2:
        np.save(site.folder / f"{part}.npy", VALUES)
    for _ in range(2):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for x in nf.open_all(f"{site.url}/{name}").values():
                assert_array_equal(x[:6].compute(), VALUES)
        assert ["neither an ETag nor a date" in str(each.message) for each in caught] == [True]


def test_a_chunk_takes_one_request_and_a_huge_open_only_a_few(site):
    site.headers = BOTH
    create(site.folder / "x.zarr")
    zarr.create_array(site.folder / "huge.zarr", shape=(10**6, 10**6), chunks=(10, 10), dtype="f4")
    redate(site.folder, -60)
    x = nf.open(f"{site.url}/x.zarr")
    site.requests.clear()
    x.compute()
    assert len([path for _, path in site.requests if "/c/" in path]) == 6
    site.requests.clear()
    source = dispatch.member(OpenRequest(Location.of(f"{site.url}/huge.zarr")))
    assert len(site.requests) < 12 + snapshots.SAMPLED and len(pickle.dumps(source)) < 2000


def test_the_stores_of_one_open_share_its_requests(site, monkeypatch):
    monkeypatch.setattr(snapshots, "REQUESTS", 8)
    monkeypatch.setattr(snapshots, "SAMPLED", 2)
    site.headers = BOTH
    for n in range(4):
        zarr.create_array(site.folder / f"{n}.zarr", data=np.ones(8), chunks=(1,))
    x = nf.open([f"{site.url}/{n}.zarr" for n in range(4)])
    assert sum("/c/" in request[1] for request in site.requests) == 8 + 3 * 2
    assert x.sum().compute() == 32


@pytest.mark.parametrize(("requests", "expected"), [(12, []), (0, [True])])
def test_undated_chunks_that_are_not_recorded_give_one_warning(site, huge, monkeypatch, requests, expected):
    monkeypatch.setattr(snapshots, "REQUESTS", requests)
    monkeypatch.setattr(snapshots, "SAMPLED", 2)
    site.lists = True
    nf.save({"a": VALUES, "b": VALUES}, site.folder / "g.zarr", chunks=(2, 3))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for path in site.folder / "g.zarr", f"{site.url}/g.zarr":
            for x in nf.open_all(path).values():
                assert_array_equal(x.compute(), VALUES)
    assert ["too many chunks" in str(each.message) for each in caught] == expected
