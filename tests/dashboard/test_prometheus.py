from prometheus_client.parser import text_string_to_metric_families

import ndfold as nf


def scrape(site):
    samples = [s for family in text_string_to_metric_families(site.text("metrics")) for s in family.samples]
    found = {(s.name, *(value for _, value in sorted(s.labels.items()))): s.value for s in samples}
    assert len(found) == len(samples)
    return found


def test_metrics_follow_a_computation(site, table, held):
    x, before = table(), scrape(site)
    with held(x.sum().compute) as summing:
        site.data(lambda d: d["running"] and d["running"][0]["fraction"])
        during = scrape(site)
    summing.result()
    after, done = scrape(site), ("ndfold_computations_total", "done")
    assert during["ndfold_running_computations",] == during["ndfold_running_passes",] == 1
    assert 0 < during["ndfold_running_tasks_done",] < during["ndfold_running_tasks",]
    assert during["ndfold_running_bytes_per_second",] > 0
    assert after["ndfold_running_computations",] == 0
    assert after[done] == before[done] + 1
    assert after["ndfold_read_bytes_total",] == before["ndfold_read_bytes_total",] + x.nbytes
    assert not any("x.npy" in key for key in during | after)


def test_workers_are_listed_beside_dasks_own_metrics(site):
    def compiling(data):
        meters = {w["name"]: w["meter"] for w in data["workers"] if w["meter"]}
        return [name for name, m in meters.items() if "llvm" in m["backend"] and m["kernel_seconds"]]

    worker = compiling(site.data(compiling))[0]
    found = scrape(site)
    assert found["ndfold_worker_kernel_seconds_total", worker] > 0
    assert any(key[0] == "ndfold_worker_info" and "llvm" in key[1] and key[3] == worker for key in found)
    assert found["dask_scheduler_clients",] >= 1


def test_two_schedulers_in_one_process_keep_their_own_figures(small_cluster):
    with small_cluster() as (one, first), small_cluster("/team/dask") as (two, second):
        for client in (one, two, two):
            nf.arange(5).sum().compute(scheduler=client)
        assert [scrape(site)["ndfold_computations_total", "done"] for site in (first, second)] == [1, 2]
