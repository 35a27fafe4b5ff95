"""Intermediates that are partitioned or spilled; and saving and sparse work as stages of one plan."""

import itertools
import pickle
import shutil
import tracemalloc

import dask
import numpy as np
import pytest
import scipy.io
import zarr
from numpy.testing import assert_allclose, assert_array_equal

import ndfold as nf
from ndfold.array import expression
from ndfold.execution.computation import Computation
from ndfold.plan import plan_cache
from ndfold.plan.fitting import fit
from ndfold.plan.plan import Plan
from ndfold.runtime.scheduler import Resources, Scheduler
from ndfold.settings import Settings
from ndfold.sparse.rewriting import SparseRewriter
from ndfold.stages.sparse.sort import Carried
from ndfold.stages.stage import Stage
from ndfold.storage.sparse.sorting import between, spooled
from tests.sparse.mirrors import mirrored, never_densified


@pytest.fixture(autouse=True)
def spills(tmp_path):
    with dask.config.set({"temporary-directory": str(folder := tmp_path / "spills")}):
        folder.mkdir()
        yield folder


def centred(rows=2**23):
    """Its means take 64 MiB, and need an earlier stage since the chunks cut the reduced axis."""
    x = nf.random((4, rows), seed=0, chunks=(2, 2**16))
    return x - x.mean(axis=0)


@pytest.mark.parametrize(("limit", "is_spilled"), [("100MiB", False), ("24MiB", True)])
def test_a_large_intermediate_is_not_refused(limit, is_spilled, spills):
    lazy = centred().var(axis=1)
    expected = lazy.compute()
    with nf.options(memory_limit=limit):
        explained = lazy.explain()
        tracemalloc.start()
        try:
            result, peak = lazy.compute(), tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        assert_array_equal(dask.compute(lazy)[0], expected)
    assert_array_equal(result, expected)
    assert explained.bytes_spilled == (2**26 if is_spilled else 0)
    assert peak <= explained.peak_memory <= explained.memory_limit
    assert not list(spills.iterdir())


def test_a_large_intermediate_on_a_cluster(client):
    lazy = centred().var(axis=1)
    with nf.options(memory_limit="48MiB"):
        result = lazy.compute()
    assert_array_equal(result, lazy.compute(scheduler="threads"))


def test_a_large_intermediate_beneath_a_dask_array():
    with nf.options(memory_limit="32MiB"):
        result = nf.to_dask(centred(), (2, 2**18))[:, ::4097].compute()
    assert_array_equal(result, centred()[:, ::4097].compute())


WAYS_TO_RUN = {
    "compute": nf.compute,
    "persist": nf.Array.persist,
    "dask.compute": dask.compute,
    "to_dask": nf.to_dask,
    "replanning": lambda x: (nf.coo([1.0], [[0]], 4) * x).to_scipy(),
}


@pytest.mark.parametrize("way", WAYS_TO_RUN)
def test_what_the_disk_cannot_take_is_refused(monkeypatch, way):
    usage = shutil.disk_usage(".")._replace(free=2**20)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with nf.options(memory_limit="24MiB"), pytest.raises(nf.MemoryLimitError, match="temporary-directory"):
        WAYS_TO_RUN[way](centred().var(axis=1))


@pytest.fixture
def runs(monkeypatch):
    """The graph of each run."""
    graphs, run = [], Scheduler.run
    monkeypatch.setattr(Scheduler, "run", lambda self, *args: graphs.append(args[0]) or run(self, *args))
    return graphs


def test_a_staged_save_is_one_lowering_and_one_graph(tmp_path, runs):
    np.save(tmp_path / "x.npy", values := np.arange(2**22, dtype="f4").reshape(512, -1))
    plan_cache._cached.cache_clear()
    nf.save(nf.asarray(nf.open(tmp_path / "x.npy"), chunks=(50, -1)), tmp_path / "x.zarr", chunks=(-1, 16))
    [graph] = runs
    assert any(key[0].startswith("store-tiles") for key in graph)
    assert plan_cache._cached.cache_info().misses == 1
    assert_array_equal(zarr.open_array(tmp_path / "x.zarr", mode="r"), values)


SPARSE = {
    "rows": lambda s: s.sum(axis=1),
    "columns": lambda s: s.var(axis=0),
    "chained": lambda s: (s - s.mean(axis=1, keepdims=True)).max(axis=1) + s.sum(),
    "scaled": lambda s: (s * np.arange(40.0)).sum(axis=1),
    "product": lambda s: s @ np.ones((40, 3)),
    "an infinite factor": lambda s: (s * np.where(np.arange(40) == 7, np.inf, 1)).sum(axis=1),
}


@pytest.fixture(scope="module")
def sparse():
    return mirrored(np.random.default_rng(0), (40, 40), density=0.2, chunks=32)


@pytest.mark.parametrize("job", SPARSE)
def test_planning_sparse_work_runs_nothing(sparse, job, no_compute):
    assert Computation([expression(SPARSE[job](sparse[0]))], [None]).plan.refusal is None


@pytest.mark.parametrize(
    ("job", "where"), [*itertools.product(SPARSE, ["threads", "client"]), ("columns", "processes")]
)
def test_sparse_work_under_dask_compute(sparse, job, where, request):
    scheduler = request.getfixturevalue("client") if where == "client" else where
    with np.errstate(all="ignore"):
        lazy, expected = map(SPARSE[job], sparse)
    assert_allclose(dask.compute(lazy, scheduler=scheduler)[0], expected, atol=1e-12)


@pytest.mark.parametrize("job", [job for job in SPARSE if job != "an infinite factor"])
def test_sparse_work_is_an_ordinary_graph(sparse, job, runs):
    lazy = SPARSE[job](sparse[0])
    assert sum("-sparse-" in key[0] for key in lazy.__dask_graph__()) >= sparse[0].nnz // 32
    with never_densified():
        dask.compute(lazy)
    assert not runs  # no task planned and ran work of its own


def from_text(s, folder):
    scipy.io.mmwrite(folder / "s.mtx", s.to_scipy(), precision=17)
    return nf.open(folder / "s.mtx")


def edited(s, folder):
    s = s.copy()
    s[3, 4] = 7.0
    return s


# Each takes part of the client's time under `nf.compute`: to sort, to send pages, or to take results.
WITH_THE_CLIENT = {
    "a text file": (from_text, lambda s: s.sum(axis=1) + s.max(axis=0)),
    "a text file, densified": (from_text, lambda s: s + np.arange(40)),
    "a text file as a factor": (from_text, lambda s: (s * s[7]).sum(axis=1) + (s @ s).sum(axis=0)),
    "assigned elements": (edited, lambda s: s.sum(axis=0)),
    "a transpose": (None, lambda s: (s + s.T).var(axis=1)),
    "a sparse result": (None, lambda s: (s[:, :, None] + 1).max(axis=2).var(axis=0)),
    "a sparse result, densified": (None, lambda s: (s[:, :, None] + 1).max(axis=2)),
    "a chain": (None, lambda s: s @ (s @ s.sum(axis=1))),
}


@pytest.mark.parametrize("where", ["threads", "client"])
@pytest.mark.parametrize("job", WITH_THE_CLIENT)
def test_tasks_do_the_clients_part_under_dask_compute(sparse, job, where, request, monkeypatch, tmp_path):
    for name in "reducing.DENSE_RESULT", "pattern.UNSTREAMED_BYTES":
        monkeypatch.setattr(f"ndfold.sparse.{name}", 100)
    made, program = WITH_THE_CLIENT[job]
    lazy = program(made(sparse[0], tmp_path) if made else sparse[0])
    with dask.config.set(scheduler=request.getfixturevalue("client") if where == "client" else where):
        assert len(lazy.__dask_graph__()) > 1
        [result] = dask.compute(lazy)
    assert_array_equal(result, lazy.compute(scheduler="sync"))


def test_entries_that_were_sorted_on_disk_reach_another_process(sparse):
    s, dense = sparse
    carried = Carried(spooled([between(expression(s).attr, None, None)], expression(s).attr, memory=0))
    sent = pickle.dumps(carried)
    del carried  # and its files
    assert_array_equal(pickle.loads(sent).load(), dense)


def test_work_with_a_supposition_is_planned_once(sparse, monkeypatch):
    made, make = [], SparseRewriter.__init__
    monkeypatch.setattr(SparseRewriter, "__init__", lambda *args: made.append(args) or make(*args))
    SPARSE["scaled"](sparse[0]).compute()
    assert len(made) == 1


def test_long_sparse_work_is_refused_before_any_of_it_runs(no_compute):
    s = nf.coo([1.0], [[0, 0]], (10**7, 10**7))
    with pytest.raises(nf.MemoryLimitError):
        (s * (s * nf.arange(10.0**7)).sum()).compute()


def test_sparse_and_dense_stages_run_in_one_graph(sparse, runs):
    s, dense = sparse
    assert_allclose(
        (nf.exp(s.sum(axis=0)) + s.max(axis=1)).sum().compute(), (np.exp(dense.sum(0)) + dense.max(1)).sum()
    )
    assert len(runs) == 1


def test_a_slice_of_a_sparse_array_reads_only_its_pages(sparse):
    s = sparse[0]
    whole, part = (each.sum().explain().passes[0] for each in (s, s[:4]))
    assert part.tasks <= 2 < whole.tasks and part.bytes_read <= 2 * 32 * 16


def test_a_dask_array_reduces_its_sparse_operand_once(sparse, runs):
    s, dense = sparse
    lazy = nf.ones((40, 40)) / s.sum(axis=1)
    assert_allclose(nf.to_dask(lazy, (10, 10)).compute(), np.ones((40, 40)) / dense.sum(axis=1))
    assert not runs


def test_tasks_of_several_stages_may_run_together():
    class Fixed(Stage):
        task_count = 2

        def memory(self, threads):
            return 100 * min(threads, 2)

    draft = Plan([Fixed() for _ in range(4)], Settings(), Resources(1, 6, 2**20, remote=False), "numpy")
    assert fit(draft).working_bytes == 600


def test_an_error_leaves_no_spilled_piece(spills):
    lazy = (centred() * nf.where(nf.arange(2**23) < 2**22, 1, 2) ** (1 - nf.arange(2**23) // 2**21)).sum()
    with nf.options(memory_limit="32MiB"):
        assert lazy.explain().bytes_spilled
        with pytest.raises(ValueError, match="negative") as raised:
            lazy.compute()
    assert raised.traceback and not list(spills.iterdir())


def test_a_chain_of_sparse_products_keeps_only_its_last_steps(sparse):
    def peak(steps):
        v = nf.ones(40)
        for _ in range(steps):
            v = sparse[0] @ v
        return v.explain().peak_memory

    assert peak(30) == peak(5) + 25  # a step leaves one byte, which says whether it overflowed
