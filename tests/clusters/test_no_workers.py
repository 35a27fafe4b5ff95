"""Clusters whose workers are yet to start, and clients that cannot wait for them."""

import asyncio
import operator

import numpy as np
import pytest
from clusters.processes import PATIENCE
from distributed import Client, LocalCluster

import ndfold as nf
from ndfold.runtime import scheduler
from ndfold.runtime.budgets import worker_budget
from ndfold.settings import Settings

LOOPBACK = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "protocol": "tcp"}
SMALL = {"threads_per_worker": 3, "memory_limit": "400MiB", **LOOPBACK}
BUDGET = worker_budget(400 * 2**20)
VALUES = np.random.default_rng(0).random((300, 40))


def test_an_adaptive_cluster_at_zero_gets_the_plan_of_its_workers():
    with LocalCluster(n_workers=0, **SMALL) as cluster, Client(cluster.scheduler_address) as client:
        cluster.adapt(minimum=0, maximum=1, interval="50ms", wait_count=200)
        median = nf.median(nf.random((2**14, 2**12), seed=0), axis=0)
        before = str(median.explain())
        assert list(client.nthreads().values()) == [3]
        assert before == str(median.explain())
        assert scheduler.current(Settings.current()).resources[:3] == (1, 3, BUDGET)
        np.testing.assert_allclose(nf.asarray(VALUES).var(axis=0).compute(), VALUES.var(axis=0))


def test_a_graph_for_a_local_cluster_is_made_before_it_has_workers():
    with LocalCluster(n_workers=0, **SMALL) as cluster, Client(cluster) as client:
        assert scheduler.foreseen(Settings.current()).resources[:3] == (1, 3, BUDGET)
        future = client.compute(nf.asarray(VALUES).sum())
        assert not client.nthreads()
        cluster.scale(1)
        assert future.result(PATIENCE) == pytest.approx(VALUES.sum())


@pytest.mark.parametrize("how", ["cluster", "address", "adaptive"])
def test_an_asynchronous_client_computes(how):
    async def work():
        options = LOOPBACK | {"threads_per_worker": 3, "memory_limit": "100GiB", "processes": False}
        async with (
            LocalCluster(n_workers=int(how != "adaptive"), asynchronous=True, **options) as cluster,
            Client(cluster.scheduler_address if how == "address" else cluster, asynchronous=True) as client,
        ):
            if how == "adaptive":
                cluster.adapt(minimum=0, maximum=1, interval="50ms", wait_count=200)
            planned = scheduler.foreseen(Settings.current()).resources
            x = nf.asarray(VALUES)
            np.testing.assert_allclose(await client.compute(x - x.mean(axis=0)), VALUES - VALUES.mean(axis=0))
            [worker] = cluster.scheduler.workers.values()
            assert planned[:3] == (1, 3, worker_budget(worker.memory_limit))

            assert await client.compute(client.persist(x * 2).max()) == 2 * VALUES.max()
            assert await client.compute(client.persist(x).to_dask().min()) == VALUES.min()
            spectrum = await client.compute(np.fft.rfft(x))
            np.testing.assert_allclose(spectrum, np.fft.rfft(VALUES))

            for blocking in (nf.compute, operator.methodcaller("persist"), float):
                with pytest.raises(nf.ClusterError, match=r"asynchronous.*await client\.compute"):
                    blocking(x.max())
            assert await asyncio.to_thread(x.max().compute) == VALUES.max()
            assert x.max().compute(scheduler="threads") == VALUES.max()

    asyncio.run(asyncio.wait_for(work(), PATIENCE))
