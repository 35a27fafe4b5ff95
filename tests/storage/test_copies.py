"""Workers that have their own copy of a source, at the path where the client opened it."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import zarr
from distributed import Client, LocalCluster
from numpy.testing import assert_array_equal

import ndfold as nf

VALUES = np.vstack([np.arange(1.0, 25).reshape(4, 6), np.zeros((2, 6))])
UNSHARE = ["unshare", "--map-root-user", "--mount"]


@pytest.fixture(scope="module")
def other_host(tmp_path_factory):
    """A cluster whose one worker has this host's name, and sees the second folder in place of the first."""
    here, there = (tmp_path_factory.mktemp(name) for name in ("here", "there"))
    mounting = [*UNSHARE, "sh", "-c", 'mount --bind "$1" "$0" && shift && exec "$@"', here, there]
    if not shutil.which("unshare") or subprocess.run([*mounting, "true"], capture_output=True).returncode:
        pytest.skip("needs to make a mount namespace")
    with LocalCluster(n_workers=0, host="127.0.0.1", dashboard_address="127.0.0.1:0") as cluster:
        worker = [sys.executable, "-m", "distributed.cli.dask_worker", cluster.scheduler_address]
        worker += ["--host=127.0.0.1", "--no-nanny", "--nthreads=1", "--memory-limit=1GiB"]
        worker += ["--no-dashboard", "--dashboard-address=127.0.0.1:0"]
        with subprocess.Popen([*mounting, *worker], stderr=subprocess.DEVNULL) as process:
            try:
                with Client(cluster, set_as_default=False) as client:
                    client.wait_for_workers(1, timeout=60)
                    yield client, here, there
            finally:
                process.kill()


@pytest.fixture
def hosts(other_host, tmp_path):
    client, here, there = other_host
    (here / tmp_path.name).mkdir()
    return client, here / tmp_path.name, there / tmp_path.name


def write(folder):
    np.save(folder / "x.npy", VALUES)
    np.savez_compressed(folder / "x.npz", VALUES)
    nf.save(VALUES, folder / "x.h5")
    zarr.create_array(folder / "v2.zarr", data=VALUES, chunks=(2, 3), zarr_format=2)
    zarr.create_array(folder / "v3.zarr", data=VALUES, chunks=(1, 3), shards=(2, 3))
    shutil.make_archive(folder / "x", "zip", folder / "v3.zarr")
    return sorted(folder.iterdir())


@pytest.mark.parametrize("is_huge", [False, True])
def test_a_copy_made_after_the_open_is_read_until_it_changes(hosts, request, is_huge):
    if is_huge:
        request.getfixturevalue("huge")
    client, here, there = hosts
    opened = {path.name: nf.open(path) for path in write(here)}
    shutil.copytree(here, there)
    for x in opened.values():
        assert_array_equal(x.compute(scheduler=client), VALUES)

    np.save(there / "x.npy", -VALUES)
    zarr.open_array(there / "v2.zarr")[:2] = 0
    zarr.open_array(there / "v3.zarr")[0] = 7
    for name in "x.npy", "v2.zarr", "v3.zarr":
        with pytest.raises(nf.SourceChangedError):
            opened[name].compute(scheduler=client)
        assert_array_equal(opened[name].compute(), VALUES)


def test_a_copy_that_is_out_of_date_is_an_error(hosts):
    client, here, there = hosts
    write(here)
    shutil.copytree(here, there)
    zarr.open_array(here / "v3.zarr")[0] = 7
    with pytest.raises(nf.SourceChangedError, match="at the chunk"):
        nf.open(here / "v3.zarr").compute(scheduler=client)


@pytest.mark.parametrize("is_huge", [False, True])
@pytest.mark.parametrize(("name", "file"), [("x.npy", "x.npy"), ("v2.zarr", "v2.zarr/0.0")])
def test_a_swap_on_the_host_that_opened_it_is_noticed(tmp_path, anywhere, request, name, file, is_huge):
    if is_huge:
        request.getfixturevalue("huge")
    write(tmp_path)
    x = nf.open(tmp_path / name)
    os.replace(shutil.copy2(tmp_path / file, tmp_path / "same size and time"), tmp_path / file)
    with pytest.raises(nf.SourceChangedError):
        x.compute()
