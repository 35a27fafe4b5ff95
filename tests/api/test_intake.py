"""Every function takes its arguments' values when it is called, and none drops a mask."""

import inspect
import tracemalloc
import warnings
from collections import deque
from multiprocessing.shared_memory import SharedMemory

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xarray as xr
from numpy.testing import assert_array_equal

import ndfold as nf
from ndfold.array.protocols import NUMPY_FUNCTIONS

LARGE = 2**24 + 8  # bytes


def matrix():
    return np.array([[4.0, 1.0], [1.0, 3.0]])


def vector():
    return np.array([1, 0])


def mask():
    return np.array([True, False])


def lazy():
    return nf.asarray(matrix() / 8)


# Ways to call a function. Each gives fresh arguments, and a function is tested with all that it accepts.
CALLS = [
    lambda: ((matrix(),), {}),
    lambda: ((vector(),), {}),
    lambda: ((matrix(), 1), {}),
    lambda: ((matrix(), 0, 1), {}),
    lambda: ((matrix(), (2, 2)), {}),
    lambda: ((matrix(), "float32"), {}),
    lambda: (([matrix(), matrix()],), {}),
    lambda: (([lazy(), matrix()],), {}),
    lambda: ((lazy(), matrix()), {}),
    lambda: ((matrix(), lazy()), {}),
    lambda: ((lazy(), vector()), {}),
    lambda: ((lazy(), vector()[:, None]), {}),
    lambda: ((lazy()[0], vector()[::-1] / 2), {}),
    lambda: ((lazy(), vector(), 0), {}),
    lambda: ((mask(), lazy(), matrix()), {}),
    lambda: ((lazy(), matrix() / 9, matrix()), {}),
    lambda: ((lazy(), "gt", matrix() / 9), {}),
    lambda: (((2, 2), matrix()), {}),
    lambda: (("ij,jk", lazy(), matrix()), {}),
    lambda: (([mask()], [lazy()], matrix()), {}),
    lambda: ((lazy(),), {"where": mask()}),
    lambda: ((lazy(),), {"weights": matrix()}),
    lambda: ((lazy(),), {"prepend": matrix()}),
    lambda: ((lazy(),), {"aweights": vector() + 1.0}),
    lambda: ((lazy(), 1), {"constant_values": vector()}),
    lambda: ((vector(), vector(), 2), {}),
]
# These share by design, take no array, or give what is not lazy.
OTHERS = {"asarray", "from_dlpack", "cluster", "options", "save", "store", "open", "open_all", "open_dataset"}
OTHERS |= {"append", "compute", "explain", "random", "reduction"}


def functions():
    for module in nf, nf.linalg, nf.fft:
        for name in sorted(set(getattr(module, "__all__", vars(module))) - OTHERS):
            if inspect.isfunction(found := getattr(module, name)):
                yield pytest.param(found, id=f"{module.__name__}.{name}")
    for found in NUMPY_FUNCTIONS:
        yield pytest.param(found, id=f"{found.__module__}.{found.__name__}")


def leaves(held, kind):
    if isinstance(held, list | tuple | dict):
        return [x for each in (held.values() if isinstance(held, dict) else held) for x in leaves(each, kind)]
    return [held] if isinstance(held, kind) else []


def with_mask(held, target):
    if isinstance(held, dict):
        return {key: with_mask(value, target) for key, value in held.items()}
    if isinstance(held, list | tuple):
        return type(held)(with_mask(each, target) for each in held)
    return np.ma.array(held, mask=np.arange(held.size).reshape(held.shape) == 0) if held is target else held


def accepted(function):
    """The calls that give lazy arrays, with those arrays and their values."""
    for call in CALLS:
        args, options = call()
        try:
            with warnings.catch_warnings(action="ignore"):
                results = leaves(function(*args, **options), nf.Array)
                values = nf.compute(results)[0]
        except Exception:  # it does not take such arguments
            continue
        if results:
            yield call, (args, options), results, values


UNREAD = ("_like", "svd", "intersect1d")  # some of their arguments give only a shape, or are flags


@pytest.mark.parametrize("function", list(functions()))
def test_no_function_sees_a_later_change_or_drops_a_mask(function):
    with nf.options(backend="numpy"):
        for call, given, results, values in accepted(function):
            for array in leaves(given, np.ndarray):
                array[...] = ~array if array.dtype == bool else 1 - array
            np.testing.assert_equal(nf.compute(results)[0], values, err_msg=inspect.getsource(call))
            given = call()
            for array in leaves(given, np.ndarray) if not function.__name__.endswith(UNREAD) else ():
                args, options = with_mask(given, array)
                try:
                    results = leaves(function(*args, **options), nf.Array)
                except (TypeError, ValueError):
                    continue
                assert not results, inspect.getsource(call)


def test_the_calls_reach_the_functions():
    for function in nf.sum, nf.cross_entropy, nf.take, nf.coo, nf.einsum, nf.linalg.solve, np.select, np.cov:
        assert next(accepted(function), None), function


@pytest.mark.parametrize("limit", [None, "8MiB"])
def test_a_large_buffer_is_reused(limit):
    total, buffer = nf.zeros((), "u1"), np.empty(LARGE, "u1")
    with nf.options(memory_limit=limit):
        tracemalloc.start()
        for value in 1, 2, 3:
            buffer[:] = value
            total = total + buffer
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert nf.compute(total.min(), total.max()) == (6, 6)
    assert limit is None or peak < LARGE // 2  # the copies are on disk


class Tensor:
    """Another library's array, known only through DLPack."""

    def __init__(self, values):
        self.__dlpack__, self.__dlpack_device__ = values.__dlpack__, values.__dlpack_device__


@pytest.mark.parametrize(
    "wrap",
    [
        Tensor,
        memoryview,
        xr.DataArray,
        lambda values: pd.Series(values, copy=False),
        lambda values: np.broadcast_to(values, (2**23, 2)),
        lambda values: scipy.sparse.coo_array((values, ([0, 1],)), copy=False),
    ],
)
def test_other_holders_of_a_buffer(wrap):
    total = nf.max(wrap(buffer := np.array([1.0, 2.0])))
    buffer[:] = 7
    assert total.compute() == 2


def test_memory_that_processes_share_is_a_buffer():
    memory = SharedMemory(create=True, size=8)
    buffer = np.ndarray(1, float, memory.buf)
    total = nf.sum(buffer)
    buffer[0] = 5
    del buffer
    memory.unlink()
    assert total.compute() == 0


def test_the_arguments_of_a_users_function():
    x, offset = nf.zeros((2, 2)), np.ones(2)
    results = [
        nf.map_blocks(np.add, x, offset),
        x.map_blocks(lambda block, by: block + by, by=offset),
        np.apply_along_axis(np.add, 1, x, offset),
    ]
    offset[:] = 9
    assert_array_equal(nf.compute(*results), np.ones((3, 2, 2)))


def test_what_shares(tmp_path):
    data, mapped = np.zeros(LARGE, "u1"), np.memmap(tmp_path / "m", "u1", "w+", shape=4)
    (fixed := data.view()).flags.writeable = False
    sharing = [nf.asarray(data), nf.from_dlpack(data), nf.abs(fixed), nf.abs(mapped), nf.abs(mapped[:2])]
    apart = [nf.asarray(data, copy=True), nf.from_dlpack(data, copy=True), nf.asarray(mapped, copy=True)]
    data[0] = mapped[0] = 5
    assert [int(x[0]) for x in sharing + apart] == [5] * 5 + [0] * 3


def test_work_that_is_done_at_once_copies_nothing(tmp_path):
    data, other, out = np.ones(2**23), np.empty(2**23), np.empty(())
    for work in (
        lambda: nf.sum(data, out=out),
        lambda: nf.vecdot(data, data, out=out),
        lambda: nf.negative(data, out=other),
        lambda: nf.describe(data),
        lambda: nf.zeros_like(data),
        lambda: nf.save(data, tmp_path / "x.npy", overwrite=True),
    ):
        work()  # which compiles, and allocates the workspaces
        tracemalloc.start()
        work()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < data.nbytes // 2


MASKED = np.ma.array([2.0, 99, 4], mask=[0, 1, 0])


@pytest.mark.parametrize(
    "call",
    [
        lambda: nf.asarray([MASKED, MASKED]),
        lambda: nf.asarray([2, np.ma.masked, 4], dtype="f4"),
        lambda: nf.asarray([nf.zeros(3), MASKED]),
        lambda: nf.mean([[2, np.ma.masked, 4]], skipna=True),
        lambda: nf.from_dlpack(MASKED),
        lambda: nf.asarray(deque([MASKED])),
        lambda: nf.linspace(0, np.ma.masked, 2),
        lambda: nf.coo(MASKED, [0, 1, 2], 3),
        lambda: nf.zeros(3)[MASKED > 3],
        lambda: nf.zeros(3).__setitem__(slice(None), MASKED),
        lambda: nf.store(MASKED, np.empty(3)),
    ],
)
def test_a_mask_is_refused(call):
    with pytest.raises(TypeError, match="mask would be lost"):
        call()


def test_a_masked_array_with_nothing_masked_is_an_array():
    assert nf.mean(np.ma.array([2, 4], mask=False)).compute() == 3
