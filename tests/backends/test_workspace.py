from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ndfold as nf
from ndfold.backends.discovery import named
from ndfold.backends.workspace import ALIGNMENT, Statistics, Workspace


def test_arrays_are_aligned_and_disjoint():
    workspace = Workspace()
    with workspace.scope(1024):
        a, b = workspace.take((3,)), workspace.take((5, 2), np.dtype("f8"))
    assert (b.shape, b.dtype, workspace.statistics.spills) == ((5, 2), np.float64, 0)
    assert a.ctypes.data % ALIGNMENT == b.ctypes.data % ALIGNMENT == 0
    assert not np.shares_memory(a, b)


def test_a_scope_rewinds_even_after_an_error():
    workspace = Workspace()
    with workspace.scope(1024):
        outer = workspace.take((64,))
        with pytest.raises(KeyError), workspace.scope():
            inner = workspace.take((64,))
            raise KeyError
        again = workspace.take((64,))
    assert np.shares_memory(inner, again)
    assert not np.shares_memory(outer, again)


def test_a_spill_grows_the_next_cycle():
    workspace = Workspace()
    for _ in range(3):
        with workspace.scope():
            assert not np.shares_memory(workspace.take((1000,)), workspace.take((1000,)))
        assert workspace.statistics.spills == 2


def test_a_large_buffer_is_given_back():
    workspace = Workspace()
    with workspace.scope(2**24):
        assert workspace.statistics.capacity >= 2**24
    with workspace.scope(64):
        assert workspace.statistics.capacity < 2**21


def test_each_thread_has_its_own():
    workspace = Workspace()

    def take():
        with workspace.scope(64):
            return workspace.take((64,))

    with ThreadPoolExecutor(1) as pool:
        assert not np.shares_memory(take(), pool.submit(take).result())
    assert np.shares_memory(take(), take())


@pytest.mark.parametrize("dtype", ["float32", "float64", "complex128"])
@pytest.mark.parametrize("axis", [None, 0, 1])
def test_a_task_reserves_all_that_it_takes(backend, dtype, axis):
    statistics = named(backend).memory_space.workspace.statistics
    x, before = nf.asarray(np.ones((301, 70), dtype), chunks=(99, 33)), statistics.spills
    nf.compute(x.sum(axis), x.prod(axis), x.var(axis), x.argabsmax(axis), scheduler="sync")
    assert statistics.spills == before
    assert statistics.capacity


def cycle(workspace, nbytes, **policy):
    with workspace.scope(**policy):
        return workspace.take((nbytes,))


def test_outside_learns_from_the_first_cycle_only():
    workspace = Workspace()
    for nbytes in (640, 640, 6400, 6400):
        cycle(workspace, nbytes, spill="outside")
    assert workspace.statistics == Statistics(640, 6400, allocations=1, spills=3)


def test_fail_refuses_what_does_not_fit():
    workspace = Workspace()
    assert cycle(workspace, 64, reserve=64, spill="fail").nbytes == 64
    with pytest.raises(MemoryError, match="workspace_spill"):
        cycle(workspace, 65, reserve=64, spill="fail")


@pytest.mark.parametrize(("mode", "spills"), [("bypass", 0), ("spill", 2)])
def test_debug_modes_that_leave_the_arena_out(mode, spills):
    workspace = Workspace()
    assert not np.shares_memory(*(cycle(workspace, 64, reserve=640, mode=mode) for _ in range(2)))
    assert (workspace.statistics.capacity, workspace.statistics.spills) == (0, spills)


@pytest.mark.parametrize("reserve", [1024, 1], ids=["in the arena", "spilled"])
def test_poison_shows_up_what_outlives_its_scope(reserve):
    workspace = Workspace()
    with workspace.scope(reserve, mode="poison"):
        outer = workspace.take((4,), np.dtype("f4"))
        outer[:] = 1
        with workspace.scope():
            leaked = workspace.take((4,), np.dtype("f8"))
            leaked[:] = 1
        assert np.isnan(leaked).all() and (outer == 1).all()
    assert np.isnan(outer).all()


def test_nothing_is_given_outside_a_scope():
    with pytest.raises(RuntimeError, match="scope"):
        Workspace().take((1,))


def test_a_steady_stream_of_blocks_allocates_nothing_new(backend):
    def allocations(blocks):
        with nf.options(workspace_spill="fail", element_threshold=6400):
            nf.random((blocks * 10, 40), seed=0, chunks=(10, 40)).std(axis=0).compute(scheduler="sync")
        return named(backend).memory_space.workspace.statistics.allocations

    assert allocations(32) == allocations(256)
