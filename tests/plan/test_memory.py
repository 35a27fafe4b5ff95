import gc
import tracemalloc

import dask
import numpy as np
import pytest

import ndfold as nf
from ndfold.backends.discovery import named
from ndfold.backends.workspace import WORKSPACE

JOBS = {
    "column variance": lambda x: x.var(axis=0),
    "two passes": lambda x: (x - x.mean(axis=0)).norm2(),
    "row softmax": lambda x: x.softmax().absmax(axis=1),
    "transposed": lambda x: (x[:1000] + x[:1000].T).sum(),
    "left to numpy": lambda x: nf.cbrt(x[::2, ::-1].astype("f8")).prod(),
    "large result": lambda x: x * 2,
    "rolled": lambda x: nf.roll(x, (5, 300), (0, 1)).max(),
    "taken along rows": lambda x: nf.take_along_axis(x, (x * 999).astype("i4")).max(),
    "taken from a long vector": lambda x: nf.take_along_axis(
        x, (x.ravel() * (x.size - 9)).astype("i4"), None
    ).max(),
}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("memory")
    for rows in (1024, 10_240):
        nf.save(nf.random((rows, 1000), seed=0, dtype="f4"), folder / f"{rows}.npy")
    return [nf.open(folder / f"{rows}.npy") for rows in (1024, 10_240)]


def measured_peak(array):
    array.compute(scheduler="sync")  # compile first
    WORKSPACE.release()  # so that the arena is counted
    tracemalloc.start()
    try:
        array.compute(scheduler="sync")
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("job", JOBS)
def test_measured_memory_is_under_the_plans_figure(files, backend, job):
    array = JOBS[job](files[1])
    assert measured_peak(array) <= array.explain(scheduler="sync").peak_memory


def test_memory_is_flat_when_the_data_grows_tenfold(files):
    small, large = (measured_peak(JOBS["two passes"](x)) for x in files)
    assert large < 1.5 * small


def test_tasks_take_all_their_scratch_from_the_workspace(files, backend):
    statistics = named(backend).memory_space.workspace.statistics
    before = statistics.spills
    for job in JOBS.values():
        job(files[0]).compute(scheduler="sync")
    assert statistics.spills == before


def test_a_result_is_freed_without_the_garbage_collector(files):
    (files[1] * 2).compute()
    gc.disable()
    tracemalloc.start()
    try:
        (files[1] * 2).compute()
        assert tracemalloc.get_traced_memory()[0] < files[1].nbytes / 2
    finally:
        tracemalloc.stop()
        gc.enable()


def test_many_sources_share_a_few_buffers():
    total = sum(nf.asarray(np.broadcast_to(float(i), 10**7)) for i in range(300)).sum()
    assert total.explain(scheduler="sync").peak_memory < 300 * 2**20


@pytest.mark.parametrize("run", [nf.compute, dask.compute, dask.persist, np.asarray, nf.Array.persist])
def test_a_result_too_large_is_refused_with_a_pointer_to_save(run, monkeypatch):
    monkeypatch.delattr("ndfold.stages.map_reduce.stage.MapReduce.add_tasks")  # which would take a minute
    with pytest.raises(nf.MemoryLimitError, match=r"nf\.save"):
        run(nf.ones((10**7, 10**6)) + 1)


def test_what_is_too_large_to_compute_can_be_saved(files, tmp_path):
    with nf.options(memory_limit="24MiB"):
        assert "nf.save" in str((files[1] * 2).explain())
        nf.save(files[1] * 2, tmp_path / "out.npy")
    np.testing.assert_array_equal(np.load(tmp_path / "out.npy"), files[1].compute() * 2)


def test_a_plan_that_cannot_fit_is_refused(files):
    with (
        nf.options(memory_limit="1MiB"),
        pytest.raises(nf.MemoryLimitError, match=r"memory_limit is 1\.00 MiB"),
    ):
        files[1].sum().compute()


def test_an_array_that_workers_cannot_hold_is_refused(client):
    values = np.broadcast_to(1.0, (10**5, 10**5))
    with pytest.raises(nf.MemoryLimitError, match="arrays sent from this process"):
        nf.sum(values).compute()


def test_many_inputs_take_smaller_blocks(files):
    with nf.options(memory_limit="32MiB"):
        slices = [files[1][i : i + 10_000] for i in range(40)]
        assert sum(slices).sum().explain().refusal is None
        assert nf.explain(*(each.sum() for each in slices)).refusal is None


def test_fewer_threads_run_when_not_all_fit(files):
    with dask.config.set(num_workers=64), nf.options(memory_limit="16MiB", element_threshold=1):
        assert files[1].sum().explain().peak_memory <= 2**24
        assert files[1].sum().compute() == pytest.approx(files[1].size / 2, rel=1e-2)


def test_a_long_intermediate_result_is_never_held():
    x = nf.random((10**11, 3), seed=0)
    with nf.options(memory_limit="256MiB"):
        assert x.norm2(axis=1).mean().explain().refusal is None
        assert (x.T - x.T.mean(axis=0)).std().explain().refusal is None
