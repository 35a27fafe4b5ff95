import dask
import numpy as np
import pytest

import ndfold as nf
from ndfold.backends.discovery import named
from ndfold.plan.planner import Planner
from ndfold.runtime.scheduler import Resources
from ndfold.settings import Settings
from ndfold.stages.stage import Request


def counts(array, workers=1, threads=2, **settings):
    resources = Resources(workers, threads, 2**34, remote=False)
    planner = Planner(Settings(**settings), resources, named("llvm"))
    return planner.plan([Request(array._expr)]).stages[0].split.counts


def test_the_grid_is_halved_until_a_piece_is_under_the_threshold():
    total = nf.ones(1024, chunks=16).sum()
    assert [counts(total, element_threshold=n) for n in (1024, 1023, 128, 1)] == [(1,), (2,), (8,), (64,)]


def test_many_output_slices_are_split_first_and_few_last():
    columns = nf.ones((64, 64), chunks=4).sum(axis=0)
    assert counts(columns, element_threshold=1024, tad_threshold=8) == (1, 4)
    assert counts(columns, element_threshold=1024, tad_threshold=32) == (2, 2)
    assert counts(columns, element_threshold=1024, tad_threshold=64) == (4, 1)


def test_default_tasks_follow_the_data_and_the_workers():
    assert counts(nf.ones(10**5).sum()) == (1,)
    assert counts(nf.ones(2**28).sum()) < counts(nf.ones(2**28).sum(), workers=4)


def test_quick_work_is_cut_no_finer_than_the_threads_need():
    x = nf.asarray(np.broadcast_to(np.float32(1), (2**14, 2**12)))
    assert counts(x.sum(), workers=2) < counts(nf.cbrt(x).sum(), workers=2)


@pytest.mark.parametrize("shape", [(1_250_000_000, 10_000), (3_500_000, 3_500_000), (10**4, 10**4, 125_000)])
def test_the_graph_for_100_terabytes_is_small(shape):
    x = nf.ones(shape)
    with dask.config.set(num_workers=2), nf.options(memory_limit="32GiB"):
        result = (x - x.mean(axis=0)).norm2()
        assert result.explain().refusal is None
        assert len(result.__dask_graph__()) < 50_000


def test_a_threshold_that_makes_too_many_tasks_is_refused():
    with nf.options(element_threshold=1), pytest.raises(ValueError, match="element_threshold"):
        nf.ones(10**13).sum().compute()
