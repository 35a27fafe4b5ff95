"""A dask array has one value throughout a computation, even if its tasks draw random numbers."""

import gc
import os
import tracemalloc

import dask
import dask.array as da
import h5py
import numpy as np
import pytest
import xarray as xr
import zarr
from numpy.testing import assert_allclose, assert_array_equal

import ndfold as nf
from ndfold.array import expression


def noise(length, chunks=8):
    return da.zeros(length, chunks=length // chunks).map_blocks(
        lambda block: np.random.default_rng().random(block.shape), meta=np.empty(0)
    )


@pytest.fixture(autouse=True)
def spills(tmp_path):
    with dask.config.set({"temporary-directory": str(folder := tmp_path / "spills")}):
        folder.mkdir()
        yield folder


@pytest.mark.parametrize("where", ["threads", "cluster"])
@pytest.mark.parametrize("length", [1000, 2**21])
def test_every_use_sees_the_same_values(where, length, request, spills):
    if where == "cluster":
        request.getfixturevalue("client")
    d = noise(length)
    x = nf.asarray(d)
    mapped = nf.zeros(length, chunks=length // 4).map_blocks(
        lambda b: np.random.default_rng().random(b.shape)
    )
    for zero in [
        (x - x.mean()).mean(),
        (mapped - mapped.mean()).mean(),
        (x - nf.asarray(d.mean())).mean(),
        (2 * x - nf.asarray(d + d)).absmax(),
        (x - d).absmax(),
        (nf.cumsum(x - x.mean())[-1] + nf.cumsum(x)[-1] - x.sum()) / length,
        (x > x.median()).mean() - 0.5,
        (x - x.mean()).to_dask().mean(),
    ]:
        assert abs(zero.compute()) < 1e-12
    assert abs(dask.compute((x - x.mean()).mean())[0]) < 1e-12
    gc.collect()
    assert not os.listdir(spills)


@pytest.mark.parametrize("where", ["threads", "cluster"])
def test_work_that_reads_now_and_again_later(where, request):
    if where == "cluster":
        request.getfixturevalue("client")
    x = nf.asarray(noise(1000))
    high, low = x[x > 0.5], x[x <= 0.5]
    assert high.min().compute() > 0.5 and high.size + low.size == 1000
    assert_allclose(*nf.compute(high.sum() + low.sum(), x.sum()))
    x = nf.asarray(noise(1000))
    assert nf.diff(x[nf.argsort(x)]).min().compute() >= 0
    x = (nf.asarray(noise(1000)) * 10**6).astype(int)
    assert np.bincount(x).sum().compute() == 1000
    x = nf.asarray(noise(1000))
    values, inverse = nf.unique_inverse(x)
    assert_array_equal(*nf.compute(values[inverse], x))
    d = noise(1000)
    assert nf.asarray(d[d > 0.5]).min().compute() > 0.5
    x = nf.asarray(noise(1000))
    assert_allclose(*nf.compute(nf.vecdot(nf.coo(1.0, np.arange(1000), 1000), x), x.sum()))


def test_a_mask_of_a_slice_computes_only_that_slice():
    calls = []
    x = nf.asarray(da.ones(100, chunks=10).map_blocks(lambda b: calls.append(1) or b, meta=np.empty(0)))
    assert x[:10][x[:10] > 0].sum().compute() == 10 and len(calls) == 1


@pytest.mark.parametrize(
    "centre", [lambda d, x: x.mean(), lambda d, x: nf.asarray(d.mean())], ids=["ours", "dask's"]
)
def test_memory_is_bounded(centre):
    x = nf.asarray(d := noise(2**25, chunks=64))
    tracemalloc.start()
    assert abs((x - centre(d, x)).mean().compute(num_workers=2)) < 1e-12
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes // 4


def test_only_reads_and_arithmetic_are_run_again(tmp_path):
    values = np.arange(12.0).reshape(3, 4)
    stored = zarr.create_array(tmp_path / "z", data=values, chunks=(1, 4))
    xr.DataArray(values, name="v").to_netcdf(tmp_path / "v.nc")
    with h5py.File(tmp_path / "v.nc") as file, xr.open_dataset(tmp_path / "v.nc", chunks={}) as dataset:
        given = [da.from_zarr(stored), da.from_array(file["v"], lock=True), dataset.v.data, da.arange(12.0)]
        for d in given:
            assert expression(nf.asarray(np.exp(d).T[1:] - d.mean())).attr.reread
            for function in np.random.permutation, np.frompyfunc(abs, 1, 1), lambda block: block:
                assert not expression(nf.asarray(d.map_blocks(function, dtype=float))).attr.reread
    assert not expression(nf.asarray(da.random.default_rng(0).choice(5, 4))).attr.reread
    assert expression(nf.fft.fft(nf.cumsum(nf.open(tmp_path / "z")))).attr.reread
