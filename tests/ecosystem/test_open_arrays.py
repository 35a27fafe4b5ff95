"""Arrays that other libraries have open are read lazily, a chunk at a time."""

import shutil
import tracemalloc
from contextlib import ExitStack

import h5py
import netCDF4
import numpy as np
import pytest
import tensorstore
import tifffile
import xarray as xr
import zarr
from numpy.testing import assert_allclose, assert_array_equal

import ndfold as nf

VALUES = np.random.default_rng(0).random((48, 64)).astype("f4")
CHUNKS = (16, 32)


def in_zarr(path, values, chunks, held):
    return zarr.create_array(path, data=values, chunks=chunks)


def in_h5py(path, values, chunks, held):
    return held.enter_context(h5py.File(path, "w")).create_dataset("v", data=values, chunks=chunks)


def in_netcdf(path, values, chunks, held):
    file = held.enter_context(netCDF4.Dataset(path, "w"))
    names = [file.createDimension(f"d{k}", n) for k, n in enumerate(values.shape)]
    file.createVariable("v", values.dtype, names, chunksizes=chunks)[:] = values
    return file["v"]


def in_xarray(path, values, chunks, held):
    xr.DataArray(values, name="v").to_netcdf(path, engine="netcdf4", encoding={"v": {"chunksizes": chunks}})
    return held.enter_context(xr.open_dataset(path, engine="netcdf4")).v


def in_tensorstore(path, values, chunks, held):
    zarr.create_array(path, data=values, chunks=chunks)
    opened = tensorstore.open({"driver": "zarr3", "kvstore": f"file://{path}"}).result()
    return opened.translate_to[5, -3]


def in_tifffile(path, values, chunks, held):
    tifffile.imwrite(path, values, tile=chunks)
    return held.enter_context(tifffile.TiffFile(path)).series[0]


@pytest.fixture(params=[in_zarr, in_h5py, in_netcdf, in_xarray, in_tensorstore, in_tifffile])
def opened(request, tmp_path):
    with ExitStack() as held:
        yield lambda values, chunks: request.param(tmp_path / "v", values, chunks, held)


@pytest.mark.parametrize("where", ["threads", "cluster"])
def test_values_and_chunks(opened, where, request):
    if where == "cluster":
        request.getfixturevalue("client")
    x = nf.asarray(given := opened(VALUES, CHUNKS))
    assert (x.dtype, x.chunksize) == (VALUES.dtype, CHUNKS)
    assert_array_equal(x[::-3, 5:].T.compute(), VALUES[::-3, 5:].T, strict=True)
    assert_allclose((x - x.mean(axis=0)).compute(), VALUES - VALUES.mean(axis=0), atol=1e-6)
    assert_array_equal(nf.max([given, given], axis=0).compute(), VALUES)
    assert_array_equal(nf.sort(given).compute(), np.sort(VALUES))


@pytest.mark.parametrize("layout", [{}, {"rowsperstrip": 5}, {"tile": (32, 48)}, {"compression": "zlib"}])
def test_parts_of_a_tiff_stack(tmp_path, layout):
    stack = np.arange(5 * 50 * 70, dtype="u2").reshape(5, 50, 70)
    tifffile.imwrite(tmp_path / "v.tif", stack, **layout)
    with tifffile.TiffFile(tmp_path / "v.tif") as file:
        x = nf.asarray(file.series[0])
        for key in np.s_[..., 2, 47:], np.s_[:, 7], np.s_[::2, 3:41:4, 9], np.s_[4, 49, 69], ...:
            assert_array_equal(x[key].compute(), stack[key], strict=True)


def test_memory_is_bounded(opened):
    values = np.ones((4096, 4096), "f4")
    given = opened(values, (256, 256))
    tracemalloc.start()
    with nf.options(memory_limit="32MiB"):
        total = nf.sum(given).compute()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert total == values.size and peak < 2**25


class Counting:
    shape, dtype, chunks = (3000, 1000), np.dtype("i8"), (700, 300)

    def __init__(self):
        self.reads = np.zeros(self.shape, "u1")
        self.keys = []

    def __getitem__(self, key):
        self.reads[key] += 1
        self.keys.append(key)
        return np.ones(self.reads[key].shape, self.dtype)


def test_any_object_with_slices_is_read_once_along_its_chunks():
    x = nf.asarray(given := Counting())
    assert nf.cumsum(x).shape == (3 * 10**6,) and not given.keys
    assert nf.compute(x.sum(), x.max()) == (3 * 10**6, 1) and (given.reads == 1).all()
    assert len(given.keys) > 1 and all(r.start % 700 == c.start % 300 == 0 for r, c in given.keys)


def test_netcdf_masks_and_packing(tmp_path):
    with netCDF4.Dataset(tmp_path / "v.nc", "w") as file:
        file.createDimension("n", 3)
        for name, dtype in {"float": "f4", "packed": "i2", "whole": "i2"}.items():
            file.createVariable(name, dtype, "n", fill_value=-1)
        file["packed"].scale_factor = 0.5
        for variable in file.variables.values():
            variable[:] = np.ma.array([2, 0, 4], mask=[0, 1, 0])
        for name in "float", "packed":
            assert nf.mean(file[name], skipna=True).compute() == 3
            assert nf.asarray([file[name]] * 2).mean(skipna=True).compute() == 3
        with pytest.raises(TypeError, match=r"masked values.*nf\.open"):
            nf.mean(file["whole"], skipna=True).compute()
        with pytest.raises(TypeError, match="mask would be lost"):
            nf.coo(file["float"], [0, 1, 2], 3)
        assert np.isnan(nf.asarray(file.createVariable("scalar", "f8")).compute())


def test_a_copy_outlives_its_file(tmp_path):
    with ExitStack() as held:
        given = in_h5py(tmp_path / "v", VALUES, CHUNKS, held)
        shared, copied = nf.asarray(given), nf.asarray(given, copy=True)
    assert_array_equal(copied.compute(), VALUES)
    with pytest.raises(Exception, match="must still be open"):
        shared.compute()


def test_an_open_array_is_stored_over_itself(tmp_path):
    given = zarr.create_array(tmp_path / "v.zarr", data=VALUES, chunks=CHUNKS)
    nf.store(nf.asarray(given, chunks=CHUNKS)[::-1], tmp_path / "v.zarr")
    assert_array_equal(given[...], VALUES[::-1])


def test_a_closed_variable_does_not_read_the_next_file(tmp_path):
    with ExitStack() as held:
        given = in_netcdf(tmp_path / "a", VALUES, CHUNKS, held)
        shared, taken = nf.asarray(given), nf.abs(given)
    with ExitStack() as held:
        in_netcdf(tmp_path / "b", VALUES + 1, CHUNKS, held)
        assert_array_equal(taken.compute(), VALUES)
        with pytest.raises(nf.SourceChangedError, match="closed"):
            shared.compute()


def test_a_zarr_array_is_found_from_any_folder_or_not_at_all(tmp_path, monkeypatch, client):
    monkeypatch.chdir(tmp_path)
    x = nf.asarray(zarr.create_array("z.zarr", data=VALUES))
    assert_array_equal(x.compute(), VALUES)
    shutil.rmtree("z.zarr")
    with pytest.raises(nf.SourceChangedError, match="removed"):
        x.compute()


@pytest.mark.parametrize("length", [2, 2**21 + 1])
def test_a_zarr_array_in_memory_is_a_buffer(length):
    total, buffer = nf.zeros(length), zarr.zeros(length)
    for value in 1, 2, 3:
        buffer[:] = value
        total += buffer
    assert total.max().compute() == 6
