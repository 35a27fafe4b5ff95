import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
import scipy.special
import zarr

import ndfold as nf
from benchmarks.cluster import JOBS, MIB, SMALL_WORKERS, measured, measured_on, warm

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads peak memory from /proc")

SIDE = 2048
NOISE = 2 * MIB  # what Dask's own logs, messages and threads may add to a worker meanwhile


@pytest.fixture(scope="module")
def workers():
    with nf.cluster(**SMALL_WORKERS, threads_per_worker=1) as client:
        warm(client)
        yield client


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    paths = [tmp_path_factory.mktemp("data") / "x.npy" for _ in range(2)]
    for path, rows in zip(paths, (SIDE, 10 * SIDE), strict=True):
        nf.save(nf.random((rows, SIDE), seed=0, dtype="float32"), path, scheduler="sync")
    yield paths
    for path in paths:
        path.unlink()


EXPECTED = {
    "column variance": lambda x: x.var(axis=0),
    "centred squares": lambda x: ((x - x.mean(0)) ** 2).sum(),
    "standardise to Zarr": lambda x: (x - x.mean(0)) / x.std(0),
    "row softmax to .npy": lambda x: scipy.special.softmax(x, axis=-1),
    "(s + s.T).sum()": lambda x: 2 * x.sum(),
}


@pytest.mark.parametrize("name", JOBS)
def test_a_job_stays_within_its_plan_however_large_the_data(name, workers, files, tmp_path):
    result, small = measured_on(workers, JOBS[name], files[0], tmp_path)
    in_flight = 0  # Zarr writes one chunk while it computes the next, which a short job may never come to
    for saved in tmp_path.iterdir():
        stored = np.load(saved) if saved.is_file() else zarr.open_array(saved, mode="r")
        result, in_flight = stored[...], 0 if saved.is_file() else stored.nbytes // stored.nchunks
    expected = EXPECTED[name](np.load(files[0]).astype(np.float64))
    np.testing.assert_allclose(result, expected, rtol=1e-5, atol=1e-6 * abs(expected).max())

    with tempfile.TemporaryDirectory(dir=tmp_path) as folder:
        _, large = measured_on(workers, JOBS[name], files[1], Path(folder))
    for usage in (small, large):
        assert (usage.spills, usage.restarts) == (0, 0)
        assert usage.peak < usage.predicted + NOISE
    assert large.peak < small.peak + in_flight + NOISE


def exchanging(name, x, order):
    if name == "sort":
        return np.sort(x[::4], axis=None)[::1001]
    return np.median(x, axis=0) if name == "median" else x.reshape(-1, 16)[order][:, ::-1].max(axis=1)


@pytest.mark.parametrize("name", ["sort", "median", "shuffle"])
def test_an_exchange_sends_each_worker_only_its_parts(name, workers, files):
    values = np.load(files[1])
    order = np.random.default_rng(0).permutation(values.size // 16)[: values.size // 64]
    lazy = exchanging(name, nf.open(files[1]), order)
    assert lazy.explain().bytes_spilled or "exchanges" in str(lazy.explain())
    got, usage = measured(workers, lazy.compute)
    np.testing.assert_array_equal(got, exchanging(name, values, order))
    assert not usage.restarts
