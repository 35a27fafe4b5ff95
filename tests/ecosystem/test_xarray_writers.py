"""xarray's writers give the right result or refuse, when their target is a source of what they write."""

import os
import pickle
import sys
from pathlib import Path

import dask
import dask.array as da
import fsspec
import numpy as np
import pytest
import tensorstore
import xarray as xr
import zarr
from xarray.testing import assert_identical
from zarr.storage import LocalStore

import ndfold as nf

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata", "ignore:Duplicate name")
DATA = xr.Dataset({"tas": (("time", "lat"), np.arange(16.0).reshape(8, 2))}, {"time": np.arange(8)})
refused = pytest.raises(ValueError, match="Nothing was written")


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with nf.options(backend="numpy"):
        yield


@pytest.fixture
def opened():
    DATA.to_zarr("in.zarr", encoding={"tas": {"chunks": (3, 2)}})
    return nf.open_dataset("in.zarr")


def netcdf(path, data=DATA):
    data.to_netcdf(path, encoding={"tas": {"zlib": True}})
    return nf.open_dataset(path)


def test_a_store_is_not_emptied_by_any_name_or_route(opened):
    os.symlink("in.zarr", "link")
    store = zarr.storage.LocalStore("in.zarr")
    for target in (
        *("./in.zarr/", Path("link"), f"file://{os.getcwd()}/in.zarr", "simplecache::file://in.zarr", "."),
        *("local://in.zarr", "simplecache::local://in.zarr"),
        *(store, zarr.storage.LoggingStore(store), zarr.storage.StorePath(store), fsspec.get_mapper("link")),
        zarr.storage.FsspecStore.from_url(f"file://{os.getcwd()}/in.zarr"),
    ):
        with refused:
            opened.to_zarr(target, mode="w")
    through_dask = nf.to_dask(opened) + 1
    for x in (
        *(opened.tas, opened.tas.rename(None), xr.DataTree.from_dict({"a/b": opened}), through_dask),
        *(opened.map_blocks(lambda each: each), *dask.optimize(through_dask)),
        pickle.loads(pickle.dumps(through_dask)),
        opened.tas.copy(data=nf.asarray(through_dask.tas.data) * 2),
        opened.tas.copy(data=nf.asarray(zarr.open_array("in.zarr/tas"), copy=False)),
        xr.Dataset(coords={"tas": opened.tas}),
    ):
        with refused:
            x.to_zarr("in.zarr", mode="w")
    with refused:
        opened.to_zarr("in.zarr", mode="r+", compute=False)
    assert_identical(xr.load_dataset("in.zarr"), DATA)


def test_a_remote_store_and_a_zip_archive(tmp_path):
    DATA.to_zarr(url := f"memory://{tmp_path.name}/in.zarr")
    for target in url, fsspec.get_mapper(url):
        with refused:
            nf.open_dataset(url).to_zarr(target, mode="w")
    (nf.open_dataset(url) + 1).to_zarr(url, mode="r+")
    assert_identical(xr.load_dataset(url), DATA + 1)
    with zarr.storage.ZipStore("in.zip", mode="w") as store:
        DATA.to_zarr(store)
    with refused:
        nf.open_dataset("in.zip").to_zarr(zarr.storage.ZipStore("in.zip", mode="w"))


def test_what_is_not_read_may_be_replaced(opened):
    for _ in range(2):
        (opened + 1).to_zarr("in.zarr", mode="w", group="more")
        opened.tas.copy(data=nf.asarray(nf.to_dask(opened.tas.data))).to_zarr("in.zarr2", mode="w")
    with refused:
        nf.open_dataset("in.zarr", "more").to_zarr("in.zarr", mode="w", group="/more")
    (opened.tas * 2).rename("twice").to_zarr("in.zarr", mode="a", compute=False).compute()
    assert_identical(xr.load_dataset("in.zarr"), DATA.assign(twice=DATA.tas * 2))
    opened.persist().to_zarr("in.zarr", mode="w")
    assert_identical(xr.load_dataset("in.zarr"), DATA)


def shifted(data):
    return data.tas.copy(data=data.tas.data[::-1] + 1).chunk(time=3).to_dataset()


@pytest.mark.parametrize("convert", [lambda x: x, nf.to_dask])
@pytest.mark.parametrize("mode", ["a", "a-", "r+"])
def test_a_store_is_changed_in_place(opened, mode, convert):
    given = convert(shifted(opened)).chunk(time=3)
    given.to_zarr("in.zarr", mode=mode)
    assert_identical(xr.load_dataset("in.zarr"), shifted(DATA))
    assert os.listdir() == ["in.zarr"]
    with pytest.raises(nf.SourceChangedError):  # the caller's variables still read the old store
        given.compute()


def test_a_region_and_an_appendix_from_the_store_itself(opened):
    (opened.isel(time=slice(3, 6)) * 2).to_zarr("in.zarr", region="auto")
    expected = DATA.where((DATA.time < 3) | (DATA.time > 5), DATA * 2)
    nf.open_dataset("in.zarr").isel(time=[0]).to_zarr("in.zarr", append_dim="time")
    tree = xr.DataTree(nf.open_dataset("in.zarr") + 1)
    before = tree["tas"].data
    tree.to_zarr("in.zarr", mode="r+")
    assert tree["tas"].data is before
    assert_identical(xr.load_dataset("in.zarr"), expected.isel(time=[*range(8), 0]) + 1)


@pytest.mark.parametrize("n", [3, 4])
def test_appending_and_regions_elsewhere(opened, n):
    opened.isel(time=slice(n)).to_zarr("grown.zarr")
    opened.isel(time=slice(n, None)).to_zarr("grown.zarr", append_dim="time")
    opened.to_zarr("filled.zarr", compute=False)
    for span in slice(3, 8), slice(0, 3):
        opened.isel(time=span).to_zarr("filled.zarr", region={"time": span})
    for path in "grown.zarr", "filled.zarr":
        assert_identical(xr.load_dataset(path), DATA)


def test_a_netcdf_file_is_added_to_but_not_emptied():
    opened = netcdf("in.nc")
    os.link("in.nc", "same.nc")
    for x in opened, opened.tas, xr.DataTree(opened), nf.to_dask(opened):
        with refused:
            x.to_netcdf("same.nc")
    with refused:
        opened.to_netcdf("in.nc", "a", group="g", compute=False)
    (opened.tas * 2).rename("twice").to_netcdf("in.nc", mode="a")
    assert_identical(xr.load_dataset("in.nc"), DATA.assign(twice=DATA.tas * 2))


def test_a_netcdf_file_is_not_kept_open():
    data = DATA.assign_coords(height=("lat", [2.0, 3])).assign(place=("lat", ["a", "b"]))
    opened = netcdf("in.nc", data)
    assert_identical(opened.compute(), data)
    (opened.tas - 273).rename("c").to_netcdf("in.nc", mode="a")
    nf.open_dataset("in.nc").load().to_netcdf("in.nc")
    assert_identical(xr.load_dataset("in.nc"), data.assign(c=data.tas - 273))
    nf.open_dataset("in.nc")[["place"]].to_netcdf("in.nc")
    assert_identical(xr.load_dataset("in.nc"), data[["place"]])


def test_a_file_with_a_large_unread_coordinate_is_not_emptied(monkeypatch):
    monkeypatch.setattr("ndfold.api.datasets._LOADED_BYTES", 8)
    data = DATA.assign_coords(height=("lat", [2.0, 3]))
    with netcdf("in.nc", data) as opened, pytest.raises(PermissionError):
        opened.drop_vars("tas").to_netcdf("in.nc")
    assert_identical(xr.load_dataset("in.nc"), data)


def test_many_files():
    early, late = netcdf("a.nc", DATA.isel(time=slice(4))), netcdf("b.nc", DATA.isel(time=slice(4, None)))
    with refused:
        nf.open_dataset("?.nc").isel(time=slice(4, None)).to_netcdf("b.nc")
    with refused:
        xr.save_mfdataset([early, late], ["b.nc", "new.nc"])
    with refused:
        xr.save_mfdataset.__wrapped__([early], ["a.nc"])
    xr.save_mfdataset([early, late], ["early.nc", "late.nc"])
    for paths in ["a.nc", "b.nc"], ["early.nc", "late.nc"]:
        assert_identical(xr.concat(map(xr.load_dataset, paths), "time"), DATA)


def test_dasks_writers_do_not_change_a_source(opened):
    x, target = opened.tas.data[::-1], zarr.open_array("in.zarr/tas", mode="r+")
    np.save("x.npy", DATA.tas.values)
    for write in (
        lambda: x.to_zarr("in.zarr/tas", overwrite=True),
        lambda: da.to_zarr(x, "in.zarr", "tas", mode="w"),
        lambda: da.to_zarr(x.to_dask() + 1, url=target),
        lambda: da.store(x, target),
        lambda: da.store([da.ones((8, 2)), x], [target, np.empty((8, 2))]),
        lambda: da.store(nf.open("x.npy")[::-1], np.load("x.npy", "r+")),
    ):
        with refused:
            write()
    assert_identical(xr.load_dataset("in.zarr"), DATA)
    np.testing.assert_array_equal(np.load("x.npy"), DATA.tas)


def test_dasks_writers_take_lazy_arrays(opened):
    x = opened.tas.data
    da.to_zarr(x, "in.zarr", "copy", chunks=(1, 2))
    copy = zarr.open_array("in.zarr/copy", mode="r+")
    np.testing.assert_array_equal(copy[:], DATA.tas)
    da.to_zarr(x * 2, copy, compute=False).compute()
    da.store(da.from_zarr(copy) + 1, copy)
    np.testing.assert_array_equal(copy[:], DATA.tas * 2 + 1)


def obstore_store(path):
    return zarr.storage.ObjectStore(pytest.importorskip("obstore.store").LocalStore(path))


def icechunk_store():
    icechunk = pytest.importorskip("icechunk")
    return icechunk.Repository.create(icechunk.in_memory_storage()).writable_session("main").store


class Folder(zarr.storage.WrapperStore):
    """A store that does not say where it is."""

    def __getattribute__(self, name):
        if name == "_store" and sys._getframe(1).f_globals["__name__"].startswith("ndfold"):
            raise AttributeError(name)
        return super().__getattribute__(name)


def in_tensorstore(path):
    return tensorstore.open({"driver": "zarr3", "kvstore": f"file://{os.path.abspath(path)}/"}).result()


def in_store(store):
    return nf.asarray(zarr.open_array(store, path="t", mode="r"))


# Each gives a target that holds "t", and a way to read that. The first ones use the folder "in.zarr".
ROUTES = {
    "path to obstore": lambda: (obstore_store("in.zarr"), lambda _: nf.open("in.zarr", "t")),
    "obstore to path": lambda: ("in.zarr", lambda _: in_store(obstore_store("in.zarr"))),
    "wrapper to path": lambda: ("in.zarr", lambda p: in_store(zarr.storage.WrapperStore(LocalStore(p)))),
    "fsspec to path": lambda: ("in.zarr", lambda p: in_store(f"file://{os.path.abspath(p)}")),
    "tensorstore to path": lambda: ("in.zarr", lambda p: nf.asarray(in_tensorstore(f"{p}/t"))),
    "Dask to path": lambda: ("in.zarr", lambda p: nf.asarray(xr.open_zarr(p).t.data)),
    "memory": lambda: (zarr.storage.MemoryStore(), in_store),
    "Icechunk": lambda: (icechunk_store(), lambda store: in_store(store.session.store)),
}


class Opaque:
    def __init__(self, array):
        self.shape, self.dtype, self.read = array.shape, array.dtype, array.__getitem__

    def __getitem__(self, key):
        return self.read(key)


UNKNOWN_ROUTES = {
    "target": lambda: (Folder(LocalStore("in.zarr")), lambda _: nf.open("in.zarr", "t")),
    "source": lambda: ("in.zarr", lambda p: nf.asarray(Opaque(zarr.open_array(p, path="t")))),
}


def warmer_than(route):
    os.mkdir("in.zarr")
    target, read = route()
    xr.Dataset({"t": ("x", np.arange(4.0))}).to_zarr(target, mode="w", consolidated=False)
    return target, xr.Dataset({"t": ("x", read(target)[::-1] + 1)})


@pytest.mark.parametrize("route", ROUTES.values(), ids=ROUTES)
@pytest.mark.filterwarnings("ignore:Failed to open Zarr store with consolidated")
def test_the_same_data_is_recognised_in_any_store(route):
    target, warmer = warmer_than(route)
    with refused:
        warmer.to_zarr(target, mode="w")
    warmer.to_zarr(zarr.storage.MemoryStore(), mode="w", compute=False)
    warmer.to_zarr(target, mode="a", consolidated=False)
    np.testing.assert_array_equal(zarr.open_array(target, path="t")[:], [4, 3, 2, 1])


@pytest.mark.parametrize("route", UNKNOWN_ROUTES.values(), ids=UNKNOWN_ROUTES)
def test_what_does_not_say_where_it_is_is_read_first(route):
    target, warmer = warmer_than(route)
    with pytest.raises(ValueError, match="may be computed from"):
        warmer.to_zarr(target, mode="w", compute=False)
    warmer.to_zarr(target, mode="w")
    np.testing.assert_array_equal(zarr.open_array("in.zarr", path="t")[:], [4, 3, 2, 1])
