import os
import subprocess
import sys
from concurrent.futures import CancelledError
from urllib.error import HTTPError

import dask
import numpy as np
import pytest
from clusters.processes import until
from dask.utils import key_split
from distributed import Client

import ndfold as nf
from ndfold.errors import SourceChangedError
from ndfold.monitoring import dashboard
from ndfold.monitoring.dashboard.ledger import HISTORY, Ledger
from ndfold.monitoring.meter import snapshot
from ndfold.monitoring.summary import StageProgress, Summary

SUMMARY = Summary("sum", "llvm", (), (), (StageProgress("sum", "sum-fold-1", 2, 100),))


def test_tasks_have_readable_names_and_a_span(cluster, site, table):
    table().logsumexp().compute()
    span = cluster.scheduler.extensions["spans"].spans[site.data()["recent"][0]["span"]]
    assert span.name == ("ndfold", "logsumexp")
    assert {"logsumexp-fold", "logsumexp-merge"} <= {key_split(group.name) for group in span.groups}


def test_a_finished_computation_has_the_figures_of_its_plan(site, table):
    x = table()
    spread = ((x - x.mean(axis=0)) ** 2).max()
    plan = spread.explain()
    spread.compute()
    data = site.data()
    last = data["recent"][0]
    assert not data["running"]
    assert (last["state"], last["fraction"], last["sources"]) == ("done", 1, ["x.npy"])
    assert [(p["tasks_done"], p["bytes_read"]) for p in last["passes"]] == [
        (p.tasks, p.bytes_read) for p in plan.passes
    ]
    assert last["bytes_per_second"] == pytest.approx(2 * x.nbytes / last["seconds"])


def test_an_exchange_shows_what_it_moved_and_spilled(site, table):
    x, before = table(), site.data()
    with nf.options(memory_limit="24MiB", element_threshold=None):
        middle = np.sort(x, axis=None)[::1000]
        plan = middle.explain()
        middle.compute()
    data = site.data()
    last = data["recent"][0]
    [merge] = [p for p in last["passes"] if p["title"] == "merge"]
    assert last["title"] == "sort"
    assert merge["bytes_exchanged"] >= x.nbytes
    assert last["bytes_spilled"] == plan.bytes_spilled > 0
    for name in ("bytes_exchanged", "bytes_spilled"):
        assert data[name] - before[name] == last[name]


@pytest.mark.parametrize("how", ["dask.compute", "client.compute", "xarray", "xarray with dask.compute"])
def test_work_that_other_code_starts_is_shown_each_time(how, client, site, table):
    x = table()
    peak = x.max(axis=0)
    if "xarray" in how:
        peak = pytest.importorskip("xarray").DataArray(x, dims=("a", "b")).max("a")
    for _ in range(2):
        before = site.data()["endings"]["done"]
        if how == "client.compute":
            client.compute(peak).result()
        else:
            peak.compute() if how == "xarray" else dask.compute(peak)
        data = site.data()
        last = data["recent"][0]
        assert (data["endings"]["done"], data["running"]) == (before + 1, [])
        assert (last["sources"], last["fraction"], last["bytes_read"]) == (["x.npy"], 1, x.nbytes)
        until(lambda: not any("max" in str(key) for key in client.who_has()))


def test_work_that_other_code_starts_may_fail_or_be_cancelled(client, site, table, held):
    x = table()
    with held(lambda: None):
        future = client.compute(x.sum())
        site.data(lambda d: d["running"])
        future.cancel()
        assert site.data(lambda d: not d["running"])["recent"][0]["state"] == "cancelled"
    np.save("x.npy", np.zeros(3))
    with pytest.raises(SourceChangedError):
        dask.compute(x.sum())
    assert site.data(lambda d: not d["running"])["recent"][0]["state"] == "failed"


def test_a_running_computation_shows_its_progress_and_its_target(site, table, held):
    x = table()
    with held(lambda: nf.save(x + 1, "y.npy")) as saving:
        [running] = site.data(lambda d: d["running"] and d["running"][0]["fraction"])["running"]
    saving.result()
    assert (running["state"], running["sources"], running["targets"]) == ("running", ["x.npy"], ["y.npy"])
    assert 0 < running["fraction"] < 1 and 0 < running["bytes_read"] < x.nbytes


def test_a_failure_is_recorded_by_its_type(site, table):
    x = table()
    np.save("x.npy", np.zeros(3))
    with pytest.raises(SourceChangedError):
        x.sum().compute()
    last = site.data()["recent"][0]
    assert (last["state"], last["error"]) == ("failed", "SourceChangedError")


@pytest.mark.parametrize("ending", [KeyboardInterrupt, CancelledError])
def test_an_interrupted_computation_is_cancelled(client, site, ending):
    with pytest.raises(ending), dashboard.watching(client, SUMMARY):
        raise ending
    assert site.data(lambda d: not d["running"])["recent"][0]["state"] == "cancelled"


def test_a_killed_client_leaves_nothing_running(cluster, site, table, held):
    table()
    code = (
        "import sys, distributed, ndfold as nf; client = distributed.Client(sys.argv[1])\n"
        "with nf.options(element_threshold=2**19): nf.open('x.npy').norm2().compute()"
    )
    with (
        held(lambda: None),
        subprocess.Popen([sys.executable, "-c", code, cluster.scheduler_address]) as child,
    ):
        try:
            site.data(lambda d: d["running"])
        finally:
            child.kill()
        last = site.data(lambda d: not d["running"])["recent"][0]
    assert (last["title"], last["state"], last["error"]) == ("norm2", "cancelled", "its client left")


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
def test_a_name_that_is_not_unicode_is_shown_escaped(site, table):
    table(os.fsdecode(b"caf\xe9.npy")).sum().compute()
    assert site.data()["recent"][0]["sources"] == [r"caf\udce9.npy"]


def test_workers_report_what_they_did(client, site, table):
    def read(data):
        return sum(worker["meter"]["bytes_read"] for worker in data["workers"] if worker["meter"])

    x = table()
    x.sum().compute()
    true = sum(totals["bytes_read"] for totals in client.run(snapshot).values())
    meters = [w["meter"] for w in site.data(lambda d: read(d) == true)["workers"]]
    busiest = max((m for m in meters if m and "llvm" in m["backend"]), key=lambda m: m["bytes_read"])
    assert true >= x.nbytes
    assert busiest["device"].startswith("CPU")
    assert min(busiest["read_seconds"], busiest["kernel_seconds"], busiest["workspace_peak_bytes"]) > 0


def test_a_worker_that_joins_later_reports_too(small_cluster):
    with small_cluster() as (client, site):
        dashboard.install(client)
        client.cluster.scale(2)
        workers = site.data(lambda d: sum(bool(w["meter"]) for w in d["workers"]) == 2)["workers"]
    assert [worker["name"] for worker in workers] == ["0", "1"]


def test_another_client_keeps_the_history(cluster, site):
    before = site.data()["endings"]
    with Client(cluster, set_as_default=False) as other:
        dashboard.install(other)
    assert site.data()["endings"] == before and before["done"]


def test_a_scheduler_without_routes_computes_and_serves_no_page(small_cluster):
    with (
        dask.config.set({"distributed.scheduler.http.routes": []}),
        small_cluster() as (client, site),
    ):
        assert nf.arange(5).sum().compute(scheduler=client) == 10
        with pytest.raises(HTTPError, match="404"):
            site.text("ndfold")


def test_a_task_that_finishes_twice_counts_once():
    ledger = Ledger()
    ledger.begin("span", "client", SUMMARY)
    for key in [("sum-fold-1", 0), ("sum-fold-1", 0), ("sum-merge-1", 1), "other", 7, ()]:
        ledger.count(key)
    assert (ledger.fraction("span"), ledger.figures()["bytes_read"]) == (0.5, 50)


def test_the_history_is_bounded_and_the_totals_are_not():
    ledger = Ledger()
    for number in range(2 * HISTORY):
        ledger.begin(str(number), "client", SUMMARY)
        ledger.end(str(number), "done")
    figures = ledger.figures()
    assert [int(c["span"]) for c in figures["recent"]] == list(reversed(range(HISTORY, 2 * HISTORY)))
    assert figures["endings"]["done"] == 2 * HISTORY


def test_dasks_own_pages_are_drawn_by_bokeh(small_cluster):
    """On its own scheduler: Dask's page of groups fails on any that depend on others, dask.array's too."""
    with small_cluster(bokeh=True) as (client, site):
        assert nf.arange(3).sum().compute(scheduler=client) == 3
        for page in "status", "workers", "tasks", "system", "graph", "groups":
            assert "Bokeh.safely" in site.text(page), page
