import dask
import pytest
from distributed import Client, LocalCluster

import ndfold as nf
from ndfold.backends.discovery import backends


@pytest.fixture(params=[name for name, each in backends().items() if each.obstacle() is None])
def backend(request):
    with nf.options(backend=request.param):
        yield request.param


@pytest.fixture
def no_compute():
    """Fails the test if anything runs."""

    def refuse(*args, **kwargs):
        pytest.fail("something was computed")

    with dask.config.set(scheduler=refuse):
        yield


@pytest.fixture(scope="session")
def cluster():
    """Two worker processes, on loopback only."""
    with LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        memory_limit="1GiB",
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
    ) as started:
        yield started


@pytest.fixture
def client(cluster):
    """Makes the cluster the active scheduler for one test."""
    with Client(cluster) as connected:
        yield connected
