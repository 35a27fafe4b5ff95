from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ndfold as nf
from ndfold.backends.workspace import ALIGNMENT, WORKSPACE, Workspace


def test_arrays_are_aligned_and_disjoint():
    workspace = Workspace()
    with workspace.scope(1024):
        a, b = workspace.take((3,)), workspace.take((5, 2), np.dtype("f8"))
    assert (b.shape, b.dtype, workspace.spills) == ((5, 2), np.float64, 0)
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
        assert workspace.spills == 2


def test_a_large_buffer_is_given_back():
    workspace = Workspace()
    with workspace.scope(2**24):
        assert workspace.capacity >= 2**24
    with workspace.scope(64):
        assert workspace.capacity < 2**21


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
    x, before = nf.asarray(np.ones((301, 70), dtype), chunks=(99, 33)), WORKSPACE.spills
    nf.compute(x.sum(axis), x.prod(axis), x.var(axis), x.argabsmax(axis), scheduler="sync")
    assert WORKSPACE.spills == before
    assert WORKSPACE.capacity
