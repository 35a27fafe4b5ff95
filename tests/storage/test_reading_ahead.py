"""Remote reads overlap and share requests, within the memory limit, and still notice a change."""

import asyncio
import os
import pickle
import threading
import tracemalloc
from typing import NamedTuple

import numpy as np
import pytest
import safetensors.numpy
import xarray as xr
import zarr
from numpy.testing import assert_array_equal

import ndfold as nf
from ndfold.storage.remote.ahead import Part, ReadAhead
from ndfold.storage.remote.s3 import S3

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")

VALUES = np.random.default_rng(0).integers(1, 100, (64, 96)).astype("f8")


def asked(site, text, method="GET"):
    return [path for each, path in site.requests if each == method and text in path]


def meet(site, count, text, method="GET"):
    """Have the server answer such requests only once so many of them are waiting."""
    waiting, all_there = [], threading.Event()

    def fault(asked, path):
        if asked == method and text in path:
            waiting.append(path)
            if len(waiting) == count:
                all_there.set()
            return None if all_there.wait(5) else 400
        return None

    site.fault = fault


def test_chunks_are_asked_for_ahead_of_their_blocks(site, anywhere):
    zarr.create_array(site.folder / "x.zarr", data=VALUES, chunks=(4, 96))
    x = nf.open(f"{site.url}/x.zarr", chunks=(4, 96))
    meet(site, 16, "/c/")
    assert_array_equal(x.sum(axis=0).compute(), VALUES.sum(axis=0))
    assert len(asked(site, "/c/")) == 16


def test_joined_stores_are_opened_and_read_at_once(site):
    for n in range(4):
        zarr.create_array(site.folder / f"{n}.zarr", data=VALUES + n, chunks=(64, 96))
        np.save(site.folder / f"{n}.npy", VALUES + n)
    for suffix, opening, reading in (".zarr", "zarr.json", "/c/"), (".npy", ".npy", ".npy"):
        meet(site, 4, opening)
        x = nf.open([f"{site.url}/{n}{suffix}" for n in range(4)], chunks=(64, 96))
        meet(site, 4, reading)
        assert x.sum().compute() == 4 * VALUES.sum() + 6 * VALUES.size


@pytest.mark.parametrize("version", [2, 3])
def test_the_members_of_a_group_are_opened_and_read_at_once(site, version):
    dataset = xr.Dataset({f"v{n}": (("a", "b"), VALUES + n) for n in range(12)})
    dataset.to_zarr(site.folder / "g.zarr", zarr_format=version)
    meet(site, 12, "/v")
    found = nf.open_all(f"{site.url}/g.zarr")
    assert len(asked(site, "/v3/" + ("zarr.json" if version == 3 else ".zarray"))) == 1
    meet(site, 12, "0/0" if version == 3 else "0.0")
    assert list(nf.compute(*(found[name].max() for name in dataset))) == [99 + n for n in range(12)]


@pytest.mark.parametrize("version", [2, 3])
def test_a_group_on_s3_is_opened_with_one_listing_in_two_round_trips(s3, monkeypatch, version):
    url, options = f"{s3[0]}/g.zarr", s3[1]
    group = zarr.create_group(url, zarr_format=version, storage_options=options)
    for name, values in ("a", VALUES), ("b", -VALUES):
        group.create_array(name, data=values, chunks=(32, 96))
    call, sent = S3._response, []

    def counted(self, method, *args, **kwargs):
        sent.append((method, kwargs.get("Key")))
        return call(self, method, *args, **kwargs)

    monkeypatch.setattr(S3, "_response", counted)
    found = nf.open_all(url, storage_options=options)
    assert len(sent) == len(set(sent)) and ("get_object", "g.zarr/.ndfold/plan.json") not in sent
    assert [method for method, _ in sent if method != "get_object"] == ["list_objects_v2"]
    assert_array_equal(found["b"].compute(), -VALUES)


def test_attributes_that_change_during_the_open_never_describe_other_chunks(site):
    def write(scale):
        attrs = {"scale_factor": scale, "_ARRAY_DIMENSIONS": ["n"]}
        values = np.array([8, 16], "i2") // int(scale)
        zarr.create_array(
            site.folder / "x.zarr", data=values, attributes=attrs, zarr_format=2, overwrite=True
        )

    def rewrite(method, path):
        if method == "HEAD":
            site.fault = lambda *_: None
            write(4.0)

    write(2.0)
    site.fault = rewrite
    assert nf.open(f"{site.url}/x.zarr").compute().tolist() == [8, 16]


@pytest.mark.parametrize("index", ["start", "end"])
def test_the_chunks_of_a_shard_share_requests(site, index):
    shards = {"shape": (32, 96), "index_location": index}
    array = zarr.create_array(site.folder / "x.zarr", data=VALUES, chunks=(4, 8), shards=shards)
    array[8:12, 16:40] = 0
    x = nf.open(f"{site.url}/x.zarr")
    assert_array_equal(x.compute(), array[...])
    assert len(asked(site, "/c/")) == 2 * 2
    assert_array_equal(x[5::9, ::-17].compute(), array[...][5::9, ::-17])


def test_small_tensors_share_requests(site, anywhere):
    tensors = {f"w{n}": VALUES[n] for n in range(20)}
    safetensors.numpy.save_file(tensors, site.folder / "x.safetensors")
    found = nf.open_all(f"{site.url}/x.safetensors")
    site.requests.clear()
    assert list(nf.compute(*(found[name].sum() for name in tensors))) == list(VALUES[:20].sum(axis=1))
    assert len(site.requests) == 1
    safetensors.numpy.save_file(
        {name: -each for name, each in tensors.items()}, site.folder / "x.safetensors"
    )
    with pytest.raises(nf.SourceChangedError):
        nf.compute(*(each.sum() for each in found.values()))


@pytest.mark.parametrize("name", ["x.npy", "x.zarr", "shards.zarr"])
def test_views_and_virtual_sources_are_read_ahead_rightly(site, anywhere, name):
    np.save(site.folder / "x.npy", VALUES)
    zarr.create_array(site.folder / "x.zarr", data=VALUES, chunks=(16, 48))
    zarr.create_array(site.folder / "shards.zarr", data=VALUES, chunks=(8, 24), shards=(32, 48))
    x, rows = nf.open(f"{site.url}/{name}", chunks=(16, 48)), np.array([60, 3, 3, 17])
    for job in (
        lambda x: x[1:] - x[:-1],
        lambda x: x[rows] + x.reshape(96, 64).T[:4],
        lambda x: x[x[:, 0] > 50][:, ::-5].sum(axis=0),
    ):
        assert_array_equal(job(x).compute(), job(VALUES))


def test_reading_ahead_stays_within_the_memory_limit(site):
    values = np.random.default_rng(0).integers(0, 256, (96, 2**20), "u1")
    zarr.create_array(site.folder / "x.zarr", data=values, chunks=(1, 2**20), compressors=None)
    for path in site.folder.rglob("*"):
        os.utime(path, (10**9, 10**9))
    site.headers = {"Last-Modified"}  # which takes the server no hashing
    total, limit = nf.open(f"{site.url}/x.zarr").sum(), 2**26

    with nf.options(memory_limit=limit):
        assert total.explain().peak_memory <= limit
        tracemalloc.start()
        try:
            assert total.compute() == values.sum()
            assert tracemalloc.get_traced_memory()[1] < limit
        finally:
            tracemalloc.stop()


class Numbers(NamedTuple):
    """An origin whose parts are their own places."""

    fetched: object

    def connect(self):
        return self

    async def fetch(self, key, places):
        self.fetched(places)
        await asyncio.sleep(0)
        return places


@pytest.mark.parametrize("seed", range(5))
def test_any_part_is_given_whatever_was_expected(seed):
    rng, fetched = np.random.default_rng(seed), []
    origin = Numbers(fetched.extend)
    parts = [Part(origin, str(n // 3), n, int(rng.integers(2**20))) for n in range(200)]
    ahead = ReadAhead(parts, int(rng.integers(2**25)))
    for _ in range(60):
        wanted = [parts[n] for n in rng.integers(200, size=rng.integers(9))]
        assert list(ahead.read(wanted, int(rng.integers(2**23)))) == [part.place for part in wanted]
    ahead.close()


def test_a_large_window_is_kept_full():
    parts = [Part(Numbers(len), str(n), n, 2**22) for n in range(100)]
    expected = iter(parts)
    ahead = ReadAhead(expected, 2**28)  # which holds 31 of them
    for part in parts[:6]:
        assert list(ahead.read([part], 0)) == [part.place]
    assert next(expected).place > 31 + 4
    ahead.close()


def test_parts_that_are_passed_over_do_not_stop_the_reading_ahead():
    parts = [Part(Numbers(len), str(n), n, 2**18) for n in range(400)]
    expected = iter(parts)
    ahead = ReadAhead(expected, 2**23)
    for part in parts[:300:2]:
        assert list(ahead.read([part], 0)) == [part.place]
    assert 300 < next(expected).place < 320
    ahead.close()


@pytest.mark.parametrize("kind", ["NETCDF3_CLASSIC", "NETCDF3_64BIT_DATA"])
def test_a_remote_classic_netcdf_file_is_a_dataset(site, kind):
    pytest.importorskip("netCDF4")
    variables = {
        "v": (("time", "x"), VALUES[:3], {"units": "K", "gain": 2.5}),
        "name": ("time", ["a", "bc", "d"]),
    }
    made = xr.Dataset(variables, {"time": xr.date_range("2020", periods=3), "height": 2.0}, {"title": "é"})
    packing = {"v": {"dtype": "i2", "scale_factor": 0.5, "_FillValue": -1}}
    made.to_netcdf(
        site.folder / "x.nc", format=kind, engine="netcdf4", unlimited_dims=["time"], encoding=packing
    )
    found = nf.open_dataset(f"{site.url}/x.nc")
    assert isinstance(found.v.data, nf.Array) and found.encoding["unlimited_dims"] == {"time"}
    with xr.open_dataset(site.folder / "x.nc") as expected:
        xr.testing.assert_identical(found.compute(), expected)
        xr.testing.assert_identical(nf.open_dataset(f"{site.url}/x.nc").name[::-2], expected.name[::-2])


def test_a_remote_netcdf4_dataset_is_read_as_one_version(site):
    def dataset(start):
        coords = {"time": np.arange(4) + start, "name": ("time", list("abcd"))}
        return xr.Dataset({"t": ("time", np.arange(4.0) + start)}, coords)

    dataset(0).to_netcdf(site.folder / "x.nc")
    found = nf.open_dataset(f"{site.url}/x.nc")
    xr.testing.assert_identical(pickle.loads(pickle.dumps(found)).compute(), dataset(0))
    dataset(10).to_netcdf(site.folder / "x.nc")
    assert found.name.values.tolist() == list("abcd")
    with pytest.raises(nf.SourceChangedError):
        found.compute()
