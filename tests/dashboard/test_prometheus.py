from prometheus_client.parser import text_string_to_metric_families

import ndfold as nf


def scrape(memory_space):
    samples = [
        s for family in text_string_to_metric_families(memory_space.text("metrics")) for s in family.samples
    ]
    found = {(s.name, *(value for _, value in sorted(s.labels.items()))): s.value for s in samples}
    assert len(found) == len(samples)
    return found


def test_metrics_follow_a_computation(memory_space, table, held):
    x, before = table(), scrape(memory_space)
    with held(x.sum().compute) as summing:
        memory_space.data(lambda d: d["running"] and d["running"][0]["fraction"])
        during = scrape(memory_space)
    summing.result()
    after, done = scrape(memory_space), ("ndfold_computations_total", "done")
    assert during["ndfold_running_computations",] == during["ndfold_running_passes",] == 1
    assert 0 < during["ndfold_running_tasks_done",] < during["ndfold_running_tasks",]
    assert during["ndfold_running_bytes_per_second",] > 0
    assert after["ndfold_running_computations",] == 0
    assert after[done] == before[done] + 1
    assert after["ndfold_read_bytes_total",] == before["ndfold_read_bytes_total",] + x.nbytes
    assert not any("x.npy" in key for key in during | after)


def test_workers_are_listed_beside_dasks_own_metrics(memory_space):
    def compiling(data):
        meters = {w["name"]: w["meter"] for w in data["workers"] if w["meter"]}
        return [name for name, m in meters.items() if "llvm" in m["backend"] and m["kernel_seconds"]]

    worker = compiling(memory_space.data(compiling))[0]
    found = scrape(memory_space)
    assert found["ndfold_worker_kernel_seconds_total", worker] > 0
    assert any(key[0] == "ndfold_worker_info" and "llvm" in key[1] and key[3] == worker for key in found)
    assert found["dask_scheduler_clients",] >= 1


def test_two_schedulers_in_one_process_keep_their_own_figures(small_cluster):
    with small_cluster() as (one, first), small_cluster("/team/dask") as (two, second):
        for client in (one, two, two):
            nf.arange(5).sum().compute(scheduler=client)
        assert [
            scrape(memory_space)["ndfold_computations_total", "done"] for memory_space in (first, second)
        ] == [1, 2]
