import os
import signal
import socket
import threading
import urllib.request

import dask.base
import psutil
import pytest
from clusters.processes import PATIENCE, alive, listening, python, until
from distributed import Worker

import ndfold as nf


@pytest.mark.parametrize(
    ("source", "overrides"),
    [
        ("laptop", {"n_workers": 1}),
        ("workstation", {"processes": False, "dashboard_address": ":0"}),
        ("mine.yaml", {}),
        ("mine.yaml", {"host": None, "dashboard_address": None, "security": True}),
    ],
)
def test_everything_listens_on_loopback_until_the_client_closes(source, overrides, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.yaml").write_text("processes: false\nn_workers: 2")
    before = listening()
    with nf.cluster(source, **overrides) as client:
        assert dask.base.get_scheduler().__self__ is client
        assert nf.arange(5).sum().compute() == 10
        opened = listening() - before
        assert len(opened) >= 4
        assert {address.ip for address in opened} == {"127.0.0.1"}
        assert client.scheduler.address.startswith("tls" if "security" in overrides else "tcp")
        with urllib.request.urlopen(client.dashboard_link.replace("/status", "/ndfold")) as page:
            assert b"ndfold" in page.read()
    assert not listening() & opened
    assert dask.base.get_scheduler() is None


def test_an_address_connects_and_leaves_the_cluster_running():
    with nf.cluster(processes=False) as owner:
        for address in (owner.scheduler.address, owner.scheduler.address.removeprefix("tcp://")):
            with nf.cluster(address) as guest:
                assert dask.base.get_scheduler().__self__ is guest
                assert nf.arange(5).sum().compute() == 10
        assert owner.submit(abs, -1).result() == 1


def test_an_address_with_no_scheduler_is_an_error():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(nf.ClusterError, match=r"Cannot connect to 127\.0\.0\.1:"):
            nf.cluster(f"127.0.0.1:{unused.getsockname()[1]}", start_timeout=0.2)


def test_workers_too_small_to_work_are_refused():
    with pytest.raises(nf.ClusterError, match=r"memory_limit of 200\.00 MiB.*at least 240"):
        nf.cluster(n_workers=1, memory_limit="200MiB")


def test_the_threads_setting_caps_each_worker(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    with nf.cluster(processes=False, threads_per_worker=8) as client:
        assert list(client.nthreads().values()) == [3, 3]


def test_task_counts_follow_the_clusters_size():
    total, counts = nf.cbrt(nf.random((2**16, 2**12), seed=0)).sum(), []
    with nf.cluster(processes=False, n_workers=1, threads_per_worker=1) as client:
        for workers in (1, 2, 4):
            client.cluster.scale(workers)
            client.wait_for_workers(workers, PATIENCE)
            counts.append(total.explain().passes[0].tasks)
    assert counts == [counts[0], 2 * counts[0], 4 * counts[0]]


UNGUARDED = """
import os, signal
import dask, ndfold as nf

print("top level", flush=True)
dask.config.set({"distributed.deploy.lost-worker-timeout": "1ms"})  # as if the restart were slow
client = nf.cluster(n_workers=1)
[first] = client.run(os.getpid).values()
os.kill(first, signal.SIGKILL)
print(nf.arange(5).sum().compute())
print(client.submit(lambda: os.getpid()).result(), first)
"""


@pytest.mark.parametrize("where", ["script.py", "-"])
def test_a_script_needs_no_guard_even_to_restart_a_worker(where, tmp_path):
    (tmp_path / "script.py").write_text(UNGUARDED)
    with python(where, cwd=tmp_path) as script:
        out, errors = script.communicate(UNGUARDED, PATIENCE)
    assert script.returncode == 0, errors
    *lines, pids = out.splitlines()
    assert lines == ["top level", "10"]
    second, first = map(int, pids.split())
    assert second != first
    assert not psutil.pid_exists(second)


ENDLESS = """
import signal
import ndfold as nf

signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job inherits SIG_IGN
client = nf.cluster(n_workers=1)
x = nf.random((2**11, 2**10, 2**20), seed=0, dtype="float32")
nf.arange(5).sum().compute()
workers = set(client.nthreads())
assert [*client.run(signal.getsignal, signal.SIGINT).values()] == [signal.SIG_IGN]  # as Windows has no mask
try:
    with nf.options(element_threshold=2**38):
        nf.save(x.sum(axis=(1, 2)), "out/sums.npy")
finally:
    print(nf.arange(5).sum().compute(), set(client.nthreads()) == workers)
"""


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_ctrl_c_cancels_the_work_and_leaves_nothing(send, tmp_path):
    (tmp_path / "out").mkdir()
    with python("-c", ENDLESS, cwd=tmp_path) as script:
        until(lambda: script.poll() is not None or any((tmp_path / "out").iterdir()))
        assert script.poll() is None, script.stderr.read()
        children = script.children(recursive=True)

        def seconds():
            return sum(child.cpu_times().user for child in children)

        idle = seconds()
        until(lambda: seconds() > idle + 0.5)
        send(script.pid, signal.SIGINT)
        out, errors = script.communicate(timeout=PATIENCE)
    assert out == "10 True\n", errors  # the same worker, with its threads free again
    assert errors.count("KeyboardInterrupt") == 1, errors
    assert not list((tmp_path / "out").iterdir())
    until(lambda: not any(map(alive, children)))


def test_ctrl_c_while_a_cluster_starts_leaves_nothing(monkeypatch):
    start, before = Worker.start_unsafe, listening()

    async def interrupted(worker):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return await start(worker)

    monkeypatch.setattr(Worker, "start_unsafe", interrupted)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            nf.cluster(processes=False, n_workers=1)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert listening() <= before
    assert dask.base.get_scheduler() is None


def test_a_failed_connection_leaves_threads_in_charge():
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        with pytest.raises(nf.ClusterError, match="Cannot connect"):
            nf.cluster(f"tcp://127.0.0.1:{unheard.getsockname()[1]}", start_timeout=0.2)
    assert nf.arange(5).sum().compute() == 10


def test_a_persisted_array_says_that_it_needs_its_cluster():
    with nf.cluster(processes=False):
        x = nf.arange(5).persist()
        with pytest.raises(nf.ClusterError, match="persisted on a cluster"):
            x.sum().compute(scheduler="threads")
        assert x.sum().compute() == 10
    with pytest.raises(nf.ClusterError, match="persisted on a cluster"):
        x.sum().compute()
