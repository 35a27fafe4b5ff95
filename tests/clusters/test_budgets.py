"""A plan counts on the memory that the workers really have left."""

import math
import os

import numpy as np
import psutil
import pytest
from clusters.processes import until
from distributed import Client, LocalCluster

import ndfold as nf

MIB = 2**20
SMALL = {"n_workers": 1, "threads_per_worker": 1, "memory_limit": "400MiB"}
LOOPBACK = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}


def budget():
    return nf.ones(3).sum().explain().memory_limit


def hold(client, nbytes):
    """Have each worker keep so many bytes, of which Dask knows nothing."""
    client.run(lambda dask_worker: setattr(dask_worker, "ballast", np.ones(nbytes, "u1")))


def test_a_small_worker_that_has_imported_xarray(tmp_path):
    values = np.random.default_rng(0).random((2**14, 2**11), "f4")
    np.save(tmp_path / "x.npy", values)
    with LocalCluster(**SMALL, **LOOPBACK, preload=["xarray", "zarr"]) as cluster, Client(cluster) as client:
        [worker] = map(psutil.Process, client.run(os.getpid).values())
        median = nf.median(nf.open(tmp_path / "x.npy"), axis=0)
        plan = median.explain()
        assert plan.bytes_spilled
        assert plan.memory_limit <= max(280 * MIB - worker.memory_info().rss, 40 * MIB)
        np.testing.assert_array_equal(median.compute()[::64], np.median(values[:, ::64], axis=0))
        assert [*client.run(os.getpid).values()] == [worker.pid], "it was restarted"

        until(lambda: not any(client.has_what().values()))
        cluster.workers[0].memory_manager.memory_terminate_fraction = math.inf  # so it is only paused
        hold(client, 400 * MIB - worker.memory_info().rss)
        with pytest.raises(nf.ClusterError, match="paused every worker"):
            until(lambda: not budget())


def test_the_budget_follows_what_a_worker_holds_but_not_its_data():
    with nf.cluster(**SMALL | {"memory_limit": "1GiB"}) as client:
        before, data = budget(), nf.ones(150 * MIB, dtype="u1").persist()
        hold(client, 200 * MIB)
        until(lambda: budget() < before - 100 * MIB)
        hold(client, 0)
        until(lambda: budget() == before)
        assert data.sum().compute() == 150 * MIB
