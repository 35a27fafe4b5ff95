"""`nf.save` of xarray's objects. xarray and netCDF4 say what the files hold."""

import os

import dask.array as da
import h5py
import netCDF4
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from distributed import Client
from numpy.testing import assert_array_equal
from xarray.testing import assert_identical

import ndfold as nf
from ndfold.execution.computation import Computation

pytestmark = pytest.mark.filterwarnings("error:Failed to open Zarr store with consolidated")
both_formats = pytest.mark.parametrize("path", ["out.zarr", "out.nc"])
PACKING = {"dtype": "i2", "scale_factor": 0.5, "add_offset": 280.0, "_FillValue": -99}


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with nf.options(backend="numpy"):
        yield


def weather():
    tas = 280 + np.arange(24.0).reshape(4, 2, 3) / 2
    tas[1, 1, 1] = np.nan
    time = pd.date_range("2020-01-01", periods=4).as_unit("ns")
    return xr.Dataset(
        {
            "tas": (("time", "lat", "lon"), tas, {"units": "K"}),
            "pr": (("time", "lat"), np.eye(4, 2, dtype="f4")),
        },
        {"time": time, "lat": ("lat", [10.0, 20], {"units": "degrees_north"})},
        {"title": "a run"},
    )


def lazy(dataset, wrap=nf.asarray):
    numbers = {name: each for name, each in dataset.items() if each.dtype.kind in "biuf"}
    return dataset.assign({name: each.copy(data=wrap(each.values)) for name, each in numbers.items()})


def read(path, **options):
    return xr.load_dataset(path, engine="zarr" if ".zarr" in path else "netcdf4", **options)


def chunks_of(path, name):
    encoding = read(path)[name].encoding
    return encoding.get("chunks", encoding.get("chunksizes"))


def awkward():
    made = weather()
    days = made.time.values
    noleap = xr.date_range("0001-02-27", periods=3, calendar="noleap", use_cftime=True)
    made = made.assign_coords(
        station=["Zürich", "", "Oslo"],
        code=("station", np.array([b"ab", b"c", b"def"])),
        model_time=noleap,
        height=2.0,
        member="r1",
        area=(("lat", "lon"), np.ones((2, 3))),
        alone=("other", [1, 2]),
    ).assign(
        time_bnds=(("time", "two"), np.stack([days - np.timedelta64(12, "h"), days], 1)),
        seen=(
            "time",
            np.where([True, False, True, True], days + np.timedelta64(1, "ns"), np.datetime64("NaT")),
        ),
        lag=("time", days - days[0]),
        wet=("time", [True, False, True, True]),
        letters=("two", np.array([b"a", b"b"])),
        ids=("station", [2**62 + 1, 0, -1]),
        total=((), 1.5),
        nothing=("none", np.empty(0, "f4")),
    )
    made.time.attrs["bounds"] = "time_bnds"
    made.tas.attrs |= {"note": "é", "empty": "", "range": np.float32([1, 2]), "words": ["a", "b"], "n": 3}
    made.attrs["source"] = np.str_("model")
    return made


@both_formats
@pytest.mark.parametrize("kind", ["memory", "ndfold", "dask"])
def test_a_dataset_opens_as_identical(path, kind):
    expected = awkward()
    given = {"memory": expected, "ndfold": lazy(expected), "dask": expected.chunk(time=3)}[kind]
    nf.save(given, path)
    assert_identical(found := read(path), expected)
    numbers = [name for name, each in expected.variables.items() if each.dtype.kind in "biufMm"]
    assert [found[name].dtype for name in numbers] == [expected[name].dtype for name in numbers]
    assert found.time.encoding["units"] == found.time_bnds.encoding["units"]
    assert not any(each.encoding for each in given.variables.values())


def test_netcdf_reads_and_extends_the_file():
    data = weather()
    data.encoding["unlimited_dims"] = {"time"}
    nf.save(lazy(data), "out.nc")
    with netCDF4.Dataset("out.nc", "a") as file:
        assert (file.title, file["tas"].dimensions, file["tas"][1, 1, 1]) == (
            "a run",
            data.tas.dims,
            np.ma.masked,
        )
        assert [name for name, each in file.dimensions.items() if each.isunlimited()] == ["time"]
        assert set(file.variables) == set(data.variables)
        file["time"][4], file["pr"][4] = 9, [7, 8]
    assert_array_equal(read("out.nc").pr, [*data.pr.values, [7, 8]])
    with h5py.File("out.nc") as file:
        assert file.attrs["title"].dtype == "S5"


@both_formats
@pytest.mark.parametrize("name", ["tas", None, "lat"])
def test_a_data_array_keeps_its_name(path, name):
    expected = weather().tas.rename(name)
    nf.save(expected.copy(data=nf.asarray(expected.values)), path)
    assert_identical(xr.load_dataarray(path), expected)


def test_a_format_without_coordinates_gets_the_values():
    data = lazy(weather())
    nf.save(data.tas, "tas.npy")
    nf.save(data, "all.safetensors")
    assert_array_equal(np.load("tas.npy"), weather().tas)
    assert sorted(nf.open_all("all.safetensors")) == ["pr", "tas"]


@both_formats
def test_chunks_go_by_dimension(path):
    nf.save(lazy(weather()), path, chunks={"time": 3, "lon": 2})
    assert_identical(read(path), weather())
    assert [chunks_of(path, name) for name in ("tas", "pr")] == [(3, 2, 2), (3, 2)]
    assert chunks_of(path, "time") in (None, (4,))
    nf.save(weather(), path, True, chunks=(-1, 1, 1))
    assert chunks_of(path, "tas") == (4, 1, 1)
    with pytest.raises(ValueError, match=r"'level'.*'lat', 'lon', 'time'"):
        nf.save(weather(), path, True, chunks={"level": 1})


def test_all_lazy_variables_are_one_plan(monkeypatch):
    runs, run = [], Computation.run
    monkeypatch.setattr(Computation, "run", lambda self: runs.append(self) or run(self))
    data = lazy(weather()).assign(other=("time", da.arange(4, chunks=2)))
    data.tas.encoding = dict(PACKING)
    nf.save(data, "out.zarr")
    assert len(runs) == 1 and read("out.zarr").other.values.tolist() == [0, 1, 2, 3]


@both_formats
@pytest.mark.parametrize("wrap", [np.asarray, nf.asarray])
@pytest.mark.parametrize(
    ("encoding", "change", "stored"),
    [
        (PACKING, 0, "i2"),
        (PACKING, 1e6, "f8"),  # overflows
        (PACKING, 0.1, "f8"),  # is rounded
        (PACKING, -49.5, "f8"),  # lands on the fill value
        ({"dtype": "i2", "scale_factor": 0.5}, 0, "f8"),  # has no room for NaN
        ({"dtype": "f4"}, 0.1, "f8"),
        ({"_FillValue": 281.0}, 0, "f8"),
        ({"_FillValue": 1e20, "missing_value": -1.0}, 0, "f8"),
    ],
)
def test_a_packing_is_kept_only_if_it_is_exact(path, wrap, encoding, change, stored):
    expected = weather()[["tas"]] + change
    given = lazy(expected, wrap)
    given.tas.encoding = dict(encoding)
    nf.save(given, path)
    assert_identical(found := read(path), expected)
    assert found.tas.encoding["dtype"] == stored


@both_formats
def test_float32_packing_gives_the_same_values(path):
    data = weather().astype("f4")
    data.tas.encoding = PACKING | {"scale_factor": np.float32(0.1), "add_offset": np.float32(273.15)}
    data.to_netcdf("in.nc")
    nf.save(nf.open_dataset("in.nc"), path)
    assert_identical(found := read(path), read("in.nc"))
    assert (found.tas.dtype, found.tas.encoding["dtype"]) == ("f4", "i2" if path == "out.nc" else "f4")


@both_formats
def test_stale_units_of_time_lose_nothing(path):
    data = weather()
    data = data.assign_coords(time=data.time + np.timedelta64(1, "ms"))
    data.time.encoding = {"units": "days since 1900-01-01", "dtype": "i2"}
    nf.save(data, path)
    assert_identical(read(path), data)


def test_what_would_be_lost_is_refused():
    data = lazy(weather())
    with pytest.raises(ValueError, match="valid range"):
        nf.save(data.tas.assign_attrs(valid_range=[0.0, 100]), "out.nc")
    with pytest.raises(TypeError, match="fillna"):
        nf.save(data.assign(words=("lat", np.array(["a", None]))), "out.zarr")
    with pytest.raises(TypeError, match="reset_index"):
        nf.save(weather().stack(cell=["lat", "lon"]), "out.zarr")
    with pytest.raises(TypeError, match="complex"):
        nf.save(data * 1j, "out.nc")
    assert not os.listdir()


@both_formats
@pytest.mark.parametrize("opened", [nf.open_dataset, lambda path: xr.open_dataset(path, chunks={})])
def test_over_its_own_source(path, opened):
    def changed(data):
        return data.isel(time=slice(None, 0, -1)).isel(lat=0, drop=True) * 2

    getattr(weather(), "to_zarr" if path == "out.zarr" else "to_netcdf")(path)
    with opened(path) as source:
        with pytest.raises(FileExistsError, match="overwrite=True"):
            nf.save(changed(source), path)
        nf.save(changed(source), path, overwrite=True)
        assert_identical(nf.open_dataset(path).compute(), changed(weather()))  # while the old file is open
    assert_identical(read(path), changed(weather()))
    assert os.listdir() == [path]


@both_formats
def test_other_variables_stay_only_on_the_same_coordinates(path):
    nf.save(before := weather().assign_coords(lat=["a", "b"]), path)
    data = nf.open_dataset(path)
    backwards = data.tas.isel(time=slice(None, None, -1))
    for tas in backwards, backwards.drop_vars("time"), data.tas[:2], data.tas[:, ::-1]:
        with pytest.raises(ValueError, match="replace=True"):
            nf.save(tas, path, overwrite=True)
    assert_identical(read(path), before)
    nf.save(data[["tas"]] + 1, path, overwrite=True)
    nf.save(nf.open_dataset(path).pr.sum("time"), path, name="rain")
    assert_identical(read(path), before.assign(tas=before.tas + 1, rain=before.pr.sum("time")))
    nf.save(nf.open_dataset(path).pr[:2], path, replace=True)
    assert_identical(xr.load_dataarray(path), before.pr[:2])


@both_formats
def test_a_failure_leaves_the_old_dataset(path):
    nf.save(weather(), path)
    broken = da.ones(2).map_blocks(lambda _: 1 / 0, meta=np.empty(0))
    with pytest.raises(ZeroDivisionError):
        nf.save(weather().isel(time=[0]).assign(bad=("lat", broken)), path, overwrite=True)
    assert_identical(read(path), weather())
    assert os.listdir() == [path]


def test_a_variable_that_xarray_has_not_read_is_streamed(monkeypatch):
    monkeypatch.setattr("ndfold.array.dataset_encoding.SMALL_BYTES", 64)
    weather().to_netcdf("in.nc")
    with xr.open_dataset("in.nc") as data:
        nf.save(data, "out.zarr")
        assert not data.tas.variable._in_memory
    assert_identical(read("out.zarr"), weather())


def test_an_object_store_a_group_and_version_2(tmp_path):
    data = weather().assign_coords(lon=["a", "b", "c"])
    data.to_zarr("old.zarr", zarr_format=2)
    for path in f"memory://{tmp_path.name}/out.zarr", "old.zarr":
        nf.save(lazy(data), path, overwrite=True)
        assert_identical(read(path), data)
    nf.save(data.pr[:2], "old.zarr/part")
    assert_identical(read("old.zarr", group="part").pr, data.pr[:2])
    assert zarr.open_group("old.zarr").metadata.zarr_format == 2


def test_on_a_cluster():
    data = weather()
    given = lazy(data).assign(other=data.pr.chunk(time=2))
    given.tas.encoding = PACKING | {"scale_factor": 2.0}
    with Client(n_workers=1, processes=False, protocol="tcp://", host="127.0.0.1", dashboard_address=None):
        for path in "out.zarr", "out.nc":
            nf.save(given, path, chunks={"time": 1})
            assert_identical(read(path), data.assign(other=data.pr))
