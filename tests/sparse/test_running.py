"""The same bits wherever sparse work runs, and what its tasks report."""

from contextlib import contextmanager
from dataclasses import replace

import dask
import numpy as np
import pytest

import ndfold as nf
from ndfold.monitoring import meter
from ndfold.settings import Settings
from ndfold.stages.sparse import batches
from ndfold.storage.sparse import sorting
from tests.sparse.mirrors import assert_same, mirrored, scattered


@pytest.fixture(scope="module")
def s():
    return scattered(np.random.default_rng(0), (300, 300), 20_000, chunks=2000)[0]


def bits(s, **scheduling):
    matrix = np.linspace(0, 1, 300 * 40).reshape(300, 40)
    lazy = s.var(axis=1), s.var(axis=0), (s * matrix[:, 0] + s.T).sum(), s @ matrix
    return [result.tobytes() for result in nf.compute(*lazy, **scheduling)]


def test_threads_do_not_change_the_bits(backend, s):
    assert bits(s, scheduler="sync") == bits(s, num_workers=3)


@pytest.mark.parametrize("scheduler", ["threads", "client"])
def test_sorting_on_disk_does_not_change_the_bits(s, scheduler, request, monkeypatch, tmp_path):
    expected, folders, make = bits(s, scheduler="sync"), [], sorting.tempfile.mkdtemp
    chosen = request.getfixturevalue("client") if scheduler == "client" else scheduler
    monkeypatch.setattr(sorting.tempfile, "mkdtemp", lambda **named: folders.append(named) or make(**named))
    with nf.options(memory_limit="2MiB"), dask.config.set({"temporary-directory": str(tmp_path)}):
        assert bits(s, scheduler=chosen) == expected
    assert folders
    assert not list(tmp_path.iterdir())


def test_a_cluster_gives_the_same_entries(client, s):
    dense = s.compute(scheduler="sync")
    assert_same((s - s.T).to_scipy().toarray(), dense - dense.T)
    assert_same(s.persist().compute(), dense)


def test_slices_that_span_batches(backend, monkeypatch):
    monkeypatch.setattr(batches, "BATCH_ENTRIES", 24 if backend == "llvm" else 96)
    monkeypatch.setattr(batches, "BATCH_SLICES", 2 if backend == "llvm" else 8)
    x, dense = mirrored(np.random.default_rng(1), (14, 14), density=0.2, chunks=40)
    assert_same(x.argmax(axis=1).compute(), dense.argmax(axis=1))
    assert_same((x + x.T).var(axis=1).compute(), (dense + dense.T).var(axis=1))
    assert_same((x @ dense).compute(), dense @ dense)


def test_long_slices_within_one_batch(backend):
    x, dense = mirrored(np.random.default_rng(2), (6, 9000), density=0.5, chunks=None)
    assert_same(x.var(axis=1).compute(), dense.var(axis=1))


def test_dask_computes_it_as_a_collection(s):
    assert_same(dask.compute(s.sum(axis=0))[0], s.compute().sum(axis=0))


def test_tasks_are_metered_and_enter_the_hooks(s, monkeypatch, capsys):
    entered = []

    @contextmanager
    def hook(value):
        entered.append(value)
        yield

    settings = replace(Settings.current(), around_task=((hook, "value"),), verbose=True)
    monkeypatch.setattr(Settings, "current", lambda: settings)
    before = meter.snapshot()
    (s * 2).to_scipy()
    after, pages = meter.snapshot(), -(-s.nnz // 2000)
    assert entered == ["value"] * pages
    assert after["tasks"] - before["tasks"] == pages == capsys.readouterr().err.count("[stored values]")
    assert after["bytes_read"] - before["bytes_read"] == 16 * s.nnz


def test_a_thread_that_ran_only_sparse_tasks_reports_its_device_and_workspace(s, monkeypatch):
    monkeypatch.setattr(meter.THREAD, "counts", counts := meter.Counts())
    with dask.config.set(scheduler="sync"):
        (s * 2).to_scipy()
    assert counts.device.startswith("CPU") and len(counts.workspaces) == 1
