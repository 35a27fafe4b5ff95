import time

import h5py
import numpy as np
import pytest
import zarr
from numpy.testing import assert_array_equal

import ndfold as nf
from ndfold.storage.failures import ATTEMPTS
from ndfold.storage.remote import web

VALUES = np.arange(24.0).reshape(4, 6)
TRANSIENT = [500, 503, 429, "reset", "cut"]
CACHES = ["simplecache::", "filecache::", "blockcache::"]


@pytest.fixture(autouse=True)
def files(site):
    np.save(site.folder / "x.npy", VALUES)
    np.savez_compressed(site.folder / "x.npz", VALUES)
    with h5py.File(site.folder / "x.h5", "w") as file:
        file.create_dataset("x", data=VALUES, chunks=(2, 3))
    zarr.create_array(site.folder / "x.zarr", data=VALUES, chunks=(2, 3))
    zarr.create_array(site.folder / "shards.zarr", data=VALUES, chunks=(1, 3), shards=(2, 6))


@pytest.mark.parametrize("fault", TRANSIENT)
@pytest.mark.parametrize("name", ["x.npy", "x.npz", "x.h5", "x.zarr", "shards.zarr"])
def test_every_other_request_may_fail(site, name, fault):
    site.fault = lambda *request: fault if site.requests.count(request) % 2 else None
    assert_array_equal(nf.open(f"{site.url}/{name}", chunks=-1).compute(scheduler="sync"), VALUES)


@pytest.mark.parametrize("fault", TRANSIENT)
@pytest.mark.parametrize(("name", "where"), [("x.npy", ""), ("x.h5", ""), ("x.zarr", "c/1/1")])
def test_a_lasting_failure_is_an_error(site, name, where, fault):
    x = nf.open(f"{site.url}/{name}")
    failed = site.fail(fault, where, method="GET")
    with pytest.raises(ConnectionError, match=rf"{name}.*try again later"):
        x.compute()
    assert ATTEMPTS <= len(failed) <= 2 * ATTEMPTS  # aiohttp repeats a request whose connection is closed


@pytest.mark.parametrize(("status", "kind"), [(400, OSError), (401, PermissionError), (501, OSError)])
def test_a_permanent_error_is_not_retried(site, anywhere, status, kind):
    x = nf.open(f"{site.url}/x.zarr")
    failed = site.fail(status, "c/1/1")
    with pytest.raises(kind, match=rf"HTTP status {status}($|\. Check your credentials.*chunk c/1/1)"):
        x.compute()
    assert len(failed) == 1


@pytest.mark.parametrize("name", ["x.npy", "x.npz", "x.h5", "x.zarr"])
def test_a_failure_at_any_step_of_an_open_is_reported_as_that(site, name):
    def steps():
        """An open also asks for the files of Zarr 2. It does not wait for those, so they may come last."""
        return sum("/.z" not in path for _, path in site.requests)

    nf.open(f"{site.url}/{name}")
    for step in range(steps()):
        site.requests.clear()
        site.fault = lambda *_, step=step: 503 if steps() > step else None
        with pytest.raises(ConnectionError, match="HTTP status 503"):
            nf.open(f"{site.url}/{name}")


def test_workers_retry(site, client):
    x = nf.open(f"{site.url}/x.zarr") + nf.open(f"{site.url}/x.npy")
    failed = site.fail(503, times=2)
    assert_array_equal(x.compute(), 2 * VALUES)
    assert len(failed) == 2


def test_a_timeout_is_retried(site, monkeypatch):
    x = nf.open(f"{site.url}/x.npy")
    monkeypatch.setattr(web, "STALL_SECONDS", 0.1)
    site.fail("stall")
    with pytest.raises(ConnectionError, match="Timeout"):
        x.compute()
    site.fail("stall", times=1)
    assert_array_equal(x.compute(), VALUES)


def test_the_pause_that_a_server_asks_for_is_kept(site):
    site.fail(429, times=1)
    site.error_headers, start = {"Retry-After": "1"}, time.monotonic()
    assert nf.open(f"{site.url}/x.npy").shape == VALUES.shape
    assert time.monotonic() - start >= 1


@pytest.mark.parametrize("fault", [503, "reset"])
def test_a_folder_that_fails_to_list_is_not_left_out_of_a_glob(site, fault):
    site.lists = True
    for day in 1, 2, 3:
        (site.folder / f"days/{day}").mkdir(parents=True)
        np.save(site.folder / f"days/{day}/x.npy", [day])
    site.fail(fault, "days/2/?$", times=3)
    assert nf.open(f"{site.url}/days/*/x.npy").compute().tolist() == [1, 2, 3]
    site.fail(fault, "days/2/?$")
    with pytest.raises(ConnectionError):
        nf.open(f"{site.url}/days/*/x.npy")


def test_retries_are_not_added_to_those_of_s3fs(site):
    x = nf.open("s3://x.zarr", storage_options=site.as_s3())
    failed = site.fail(503, "c/1/1")
    with pytest.raises(OSError, match=r"x\.zarr"):
        x.compute()
    assert len(failed) == 1 + 2  # a copy of an earlier request, and then what the options allow botocore
    failed = site.fail("cut", "c/1/1")
    with pytest.raises(ConnectionError, match="cut short"):
        x.compute()
    assert len(failed) == ATTEMPTS
    site.fail("cut", "c/1/1", times=2)
    assert_array_equal(x.compute(), VALUES)


@pytest.mark.parametrize("cache", CACHES)
@pytest.mark.parametrize("fault", [503, 403, "cut"])
def test_a_failure_behind_a_cache_is_an_error(site, tmp_path, cache, fault):
    x = nf.open(f"{cache}{site.url}/x.zarr", storage_options={"cache_storage": str(tmp_path / "cache")})
    site.fail(fault, "c/1/1")
    with pytest.raises(PermissionError if fault == 403 else ConnectionError):
        x.compute()
    site.fail(None)
    assert_array_equal(x.compute(), VALUES)
