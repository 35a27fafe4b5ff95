import subprocess
import sys
import threading

import dask
import dask.typing
import numpy as np
import pytest
from dask.callbacks import Callback
from dask.utils import key_split
from distributed import get_task_stream

import ndfold as nf
from ndfold.runtime.budgets import worker_budget

DATA = np.random.default_rng(0).normal(size=(60, 40))


@pytest.fixture(params=["threads", "cluster"])
def anywhere(request):
    if request.param == "cluster":
        request.getfixturevalue("client")
    with nf.options(element_threshold=500):
        yield


def test_an_array_is_a_dask_collection(anywhere):
    x = nf.asarray(DATA, chunks=(7, 9))
    assert dask.is_dask_collection(x)
    doubled, total, delayed = dask.compute(x.T * 2, x.sum(), dask.delayed(np.max)(x + 1))
    np.testing.assert_array_equal(doubled, DATA.T * 2)
    assert isinstance(total, np.float64) and total == pytest.approx(DATA.sum())
    assert delayed == DATA.max() + 1


@pytest.mark.parametrize(
    "keep", [nf.Array.persist, lambda x: dask.persist(x)[0], lambda x: dask.optimize(x)[0]]
)
def test_a_kept_array_works_like_any_other(anywhere, keep):
    x = nf.asarray(DATA, chunks=(7, 9))
    kept = keep(x.T + 1)
    np.testing.assert_array_equal(kept[::-3, 5::7].compute(), (DATA.T + 1)[::-3, 5::7])
    np.testing.assert_allclose(
        (kept - kept.mean(axis=0)).norm2().compute(), np.linalg.norm(DATA.T - DATA.mean(1))
    )
    assert keep(x.max()).compute() == DATA.max()
    assert keep(x[:0]).compute().shape == (0, 40)


def test_persisted_values_outlive_their_file_and_a_new_open_sees_the_new_ones(anywhere, tmp_path):
    path = tmp_path / "x.npy"
    np.save(path, np.zeros(5))
    old = nf.open(path).persist()
    np.save(path, np.ones(5))
    assert nf.compute(old.sum(), nf.open(path).persist().sum()) == (0, 5)


def test_a_changed_array_is_not_answered_from_an_earlier_run(anywhere):
    data = np.zeros(5)
    total = nf.asarray(data).sum()
    kept = total.persist()
    assert kept.compute() == 0
    data += 1
    assert (total.compute(), dask.compute(total)[0], kept.compute()) == (5, 5, 0)


def test_tokens_tell_expressions_apart():
    x = nf.asarray(DATA)
    assert dask.base.tokenize(x.sum(axis=0) + 1) == dask.base.tokenize(x.sum(axis=0) + 1)
    others = [x + 1, x + 2, x.sum(0), x.max(0), x.var(ddof=1), x.var(), nf.asarray(DATA) + 1, x[1:], x[:-1]]
    assert len({dask.base.tokenize(other) for other in others}) == len(others)


def test_an_active_client_runs_the_work_unless_a_scheduler_is_named(client):
    total = nf.ones(100, chunks=10).logsumexp()
    with get_task_stream(client) as stream, nf.options(element_threshold=50):
        nf.ones(3).sum().compute(scheduler="threads")
        assert total.compute() == pytest.approx(1 + np.log(100))
    assert {key_split(task["key"]) for task in stream.data} == {"logsumexp-fold", "logsumexp-merge"}


def test_a_small_computation_is_one_task_on_a_cluster(client):
    with get_task_stream(client) as stream:
        assert nf.asarray(DATA).max().compute() == DATA.max()
    assert [key_split(task["key"]) for task in stream.data] == ["max-fold"]


def test_the_clients_own_compute_and_persist_work(client):
    x = nf.asarray(DATA)
    assert client.compute(x.max()).result() == DATA.max()
    assert client.persist(x + 1).max().compute() == DATA.max() + 1


def test_the_budget_follows_the_workers(client):
    assert 2**30 // 10 <= nf.ones(3).sum().explain().memory_limit <= worker_budget(2**30)
    with pytest.raises(nf.MemoryLimitError, match=r"nf\.save"):
        nf.ones(2**28).persist()


def test_workers_store_into_the_clients_memory_and_save(anywhere, tmp_path):
    target = np.zeros((60, 80))
    nf.store(nf.asarray(DATA, chunks=7) + 1, target[:, ::-2])
    np.testing.assert_array_equal(target[:, ::-2], DATA + 1)
    assert not target[:, ::2].any()
    nf.save(nf.asarray(DATA, chunks=7).max(axis=0), tmp_path / "max.npy")
    np.testing.assert_array_equal(np.load(tmp_path / "max.npy"), DATA.max(axis=0))


def test_a_memory_map_goes_to_workers_by_its_path(client, tmp_path):
    np.save(tmp_path / "x.npy", DATA)
    mapped = np.load(tmp_path / "x.npy", mmap_mode="r")
    x = nf.asarray(mapped[3:, ::2])
    if sys.platform == "linux":
        assert not any(key_split(key) == "array" for key in x.__dask_graph__())
    np.testing.assert_array_equal(x.compute(), DATA[3:, ::2])
    nf.save(nf.zeros(DATA.shape), tmp_path / "x.npy", overwrite=True)
    np.testing.assert_array_equal(x.compute(), DATA[3:, ::2])  # the map still shows the old file


def test_errors_come_back_from_workers(anywhere):
    with pytest.raises(OverflowError):
        nf.full(4000, 2**62, chunks=100).sum().compute()


def test_the_multiprocessing_scheduler_works():
    assert nf.asarray(DATA).max().compute(scheduler="processes", num_workers=1) == DATA.max()


def test_computing_from_several_threads_at_once():
    found = {}
    threads = [
        threading.Thread(
            target=lambda n=n: found.update({n: (nf.arange(10**6, chunks=10**4) % n).max().compute()})
        )
        for n in range(2, 8)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert found == {n: n - 1 for n in range(2, 8)}


def test_an_interrupted_computation_stops_its_threads():
    """Each task here would run for minutes, and the interpreter waits for its threads."""
    script = """
import os, signal, threading, ndfold as nf
from dask.callbacks import Callback
timer = threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT))
signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    with nf.options(element_threshold=10**13), Callback(start=lambda graph: timer.start()):
        nf.random(10**14, seed=0).sum().compute()
except KeyboardInterrupt:
    print("stopped")
"""
    assert (
        subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=60).stdout == b"stopped\n"
    )


def test_nested_containers_are_computed_under_one_plan():
    x, runs = nf.asarray([1.0, 3.0]), []
    with Callback(start=runs.append):
        assert nf.compute({"range": (x.min(), x.max())}, [x.mean(), "label"]) == (
            {"range": (1, 3)},
            [2, "label"],
        )
    assert len(runs) == 1


def test_a_chain_of_single_tasks_runs_in_the_callers_thread(monkeypatch):
    x = nf.asarray(DATA, chunks=7)
    lazy = (x - x.mean(axis=0)).max()
    assert len(lazy.explain().passes) == 2
    monkeypatch.setattr(dask.local, "order", None)
    assert lazy.compute() == pytest.approx((DATA - DATA.mean(axis=0)).max())
