"""Sorts, shuffles and order statistics whose slices no block can hold or read well."""

import tracemalloc

import dask
import ml_dtypes
import numpy as np
import pytest
import scipy.sparse

import ndfold as nf
from ndfold.forms import searching
from ndfold.plan import exchanges

MIB = 2**20


@pytest.fixture
def short_runs(monkeypatch):
    monkeypatch.setattr(exchanges, "LARGE_BLOCK", 400)
    monkeypatch.setattr(exchanges, "SHORTEST_RUN", 400)
    monkeypatch.setattr(exchanges, "USUAL_SLICE", 4)
    monkeypatch.setattr(exchanges, "SMALLEST_SHUFFLE", 1000)


def awkward(dtype, shape, spread=40):
    """Many ties, with zeros of both signs, NaN and the dtype's extremes where it has them."""
    random, dtype = np.random.default_rng(0), np.dtype(dtype)
    values = random.integers(-spread, spread, shape)
    if dtype.kind in "iu":
        return np.where(values == 3, np.iinfo(dtype).max, values.astype(dtype))
    if dtype.kind == "b":
        return values > 0
    values = np.select([values == n for n in range(1, 5)], [np.nan, np.inf, -np.inf, -0.0], values)
    return (values + 1j * random.integers(0, 3, shape) if dtype.kind == "c" else values).astype(dtype)


def actions(lazy):
    return [getattr(each, "action", None) for each in lazy.explain().passes]


def traced(function):
    tracemalloc.start()
    try:
        return function(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize("dtype", ["?", "i1", "u2", "i4", "u8", "f2", "f4", "f8", "c8", ml_dtypes.bfloat16])
def test_a_long_sort_is_stable(short_runs, dtype, descending):
    values = awkward(dtype, 5003)
    wide = values.astype("f4") if dtype is ml_dtypes.bfloat16 else values
    order = np.argsort(wide[::-1] if descending else wide, stable=True)
    order = (len(values) - 1 - order)[::-1] if descending else order
    lazy = nf.sort(values, descending=descending)
    assert "merge" in actions(lazy)
    np.testing.assert_array_equal(nf.argsort(values, descending=descending).compute(), order)
    got = lazy.compute()
    assert got.dtype == values.dtype
    np.testing.assert_array_equal(got.astype(wide.dtype), wide[order])
    zeros = wide[order] == 0
    np.testing.assert_array_equal(np.signbit(got.real[zeros]), np.signbit(values[order].real[zeros]))


@pytest.mark.parametrize("length", [401, 800, 801, 7919])
@pytest.mark.parametrize(
    "make", [np.arange, lambda n: -np.arange(n), np.zeros, lambda n: np.arange(n) % 400, np.hamming]
)
def test_pieces_are_found_in_data_of_any_order(short_runs, make, length):
    values = make(length)
    np.testing.assert_array_equal(nf.sort(values).compute(), np.sort(values))
    np.testing.assert_array_equal(nf.argsort(values).compute(), np.argsort(values, stable=True))


@pytest.mark.parametrize(
    "shape, axis", [((3, 1500), 1), ((1500, 2, 3), 0), ((2, 900, 2), 1), ((30, 50), None)]
)
def test_a_long_axis_among_others(short_runs, shape, axis):
    values = awkward("f8", shape)
    expected = np.sort(values, axis)
    np.testing.assert_array_equal(nf.sort(values, axis=axis).compute(), expected)
    np.testing.assert_array_equal(nf.sort(values, axis=axis)[-1:0:-7].compute(), expected[-1:0:-7])
    np.testing.assert_array_equal(nf.argsort(values, axis).compute(), np.argsort(values, axis, stable=True))


def test_sorts_of_broadcasts_of_sorts_and_of_sparse_arrays(short_runs):
    values = awkward("f4", 1000, 10**6)
    ranks = np.argsort(np.argsort(values, stable=True))
    np.testing.assert_array_equal(nf.argsort(nf.argsort(values)).compute(), ranks)
    np.testing.assert_array_equal(nf.argsort(nf.ones((2, 999))).compute(), [np.arange(999)] * 2)
    np.testing.assert_array_equal(nf.argsort(nf.ones((2, 9))).compute(), [np.arange(9)] * 2)
    sparse = scipy.sparse.random_array((3, 1000), density=0.1, rng=0)
    for axis in 0, 1:
        np.testing.assert_array_equal(nf.sort(sparse, axis=axis).compute(), np.sort(sparse.toarray(), axis))


@pytest.mark.parametrize("scheduler", ["threads", "processes"])
def test_a_long_sort_in_a_graph_that_dask_runs(short_runs, scheduler):
    values = awkward("f8", 1300)
    [got] = dask.compute(nf.argsort(values), scheduler=scheduler)
    np.testing.assert_array_equal(got, np.argsort(values, stable=True))


@pytest.mark.parametrize("function", [np.sort, lambda x: np.argsort(x, stable=True)])
def test_a_vector_larger_than_the_limit_is_sorted_within_it(function, tmp_path):
    values = np.random.default_rng(0).standard_normal(20 * MIB, np.float32)
    np.save(tmp_path / "x.npy", values)
    with nf.options(memory_limit=64 * MIB):
        lazy = function(nf.open(tmp_path / "x.npy"))[::997]
        assert lazy.explain().bytes_spilled >= values.nbytes
        got, peak = traced(lazy.compute)
    assert peak <= 64 * MIB
    np.testing.assert_array_equal(values[got] if got.dtype.kind == "i" else got, np.sort(values)[::997])


@pytest.mark.parametrize("equal_nan", [False, True])
@pytest.mark.parametrize("dtype", ["i8", "f4", "c16"])
def test_unique_of_many_values(dtype, equal_nan):
    values = awkward(dtype, (400, 400), 10**5)
    values[0, 0] = 2**40  # too wide a range to count in a table
    values[::97, 5] = 0 if dtype == "i8" else np.nan
    expected = np.unique(values, True, True, True, equal_nan=equal_nan)
    for got, wanted in zip(
        np.unique(nf.asarray(values), True, True, True, equal_nan=equal_nan), expected, strict=True
    ):
        np.testing.assert_array_equal(got.compute(), wanted, strict=True)
    found, counts = np.unique(nf.asarray(values), return_counts=True, equal_nan=equal_nan)
    np.testing.assert_array_equal(found.compute(), expected[0])
    np.testing.assert_array_equal(counts.compute(), expected[3])


@pytest.mark.parametrize("shape", [(), (30, 70)])
@pytest.mark.parametrize(
    ("dtype", "low", "high"), [("?", 0, 2), ("i1", -128, 128), ("i8", -900, 900), ("u8", 2**64 - 9, 2**64)]
)
def test_integers_in_a_narrow_range_are_counted_for_every_output(dtype, low, high, shape):
    values = np.random.default_rng(0).integers(low, high, shape, dtype).T
    x = nf.asarray(values, 16).copy()
    found = np.unique(x, True, True, True)
    x[...] = 0
    for each, wanted in zip(found, np.unique(values, True, True, True), strict=True):
        assert not each.explain().delegated
        np.testing.assert_array_equal(each.compute(), wanted, strict=True)


def test_a_thin_mask_of_a_spilled_sort_is_read_a_block_at_a_time():
    n = 2**24
    with nf.options(memory_limit="64MiB"):
        ordered = nf.sort(nf.arange(n)[::-1])
        chosen = ordered[nf.arange(n) % 1024 == 0]
        total, peak = traced(chosen.sum().compute)
    assert total == np.arange(0, n, 1024).sum() and peak < 64 * MIB


@pytest.mark.parametrize("function", ["sort", "argsort"])
def test_a_worker_is_sent_only_its_part_of_a_thin_slice_of_a_sort(function, client, request):
    with nf.options(memory_limit=2**26):
        thin = getattr(nf, function)(nf.random(2**25, seed=0, dtype="f4"))[::1000]
        assert thin.explain().peak_memory <= 2**26
    request.getfixturevalue("short_runs")
    values = np.random.default_rng(0).random(2000)
    for key in np.s_[::100], np.s_[1500:3:-37]:
        lazy = getattr(nf, function)(nf.asarray(values))[key]
        np.testing.assert_array_equal(lazy.compute(), getattr(np, function)(values)[key])


def test_long_vectors_are_searched_within_a_small_limit():
    table, x = nf.arange(10**8), nf.random(3 * 10**6, seed=0).astype("f4")
    with nf.options(memory_limit="128MiB"):
        for lazy in np.searchsorted(table, x), np.isin(x, x[:2_500_000]), np.unique(x, True, True)[2]:
            assert not lazy.sum().explain().refusal


def test_a_uniform_start_does_not_lead_unique_past_the_limit():
    x = nf.arange(2**22).clip(2**18) * 0.5
    with nf.options(memory_limit="64MiB"):
        found, peak = traced(lambda: np.unique(x))
    assert found.size == 2**22 - 2**18 and peak < 64 * MIB


def test_a_row_of_sorted_columns_fits_where_the_whole_sort_does(tmp_path):
    values = np.random.default_rng(0).integers(0, 2**40, (20_000, 500))
    np.save(path := tmp_path / "x.npy", values)
    with nf.options(memory_limit="64MiB"):
        row, peak = traced(nf.sort(nf.open(path), axis=0)[5].compute)
    assert peak < 64 * MIB
    np.testing.assert_array_equal(row, np.sort(values, 0)[5])


def test_few_states_wait_while_a_result_in_pieces_is_read(monkeypatch):
    monkeypatch.setattr(searching, "PAIRS_PER_SORTED", 2**40)
    n = 2**23 + 1
    with nf.options(memory_limit="96MiB"):
        places = np.searchsorted(nf.sort(nf.arange(n)[::-1]), nf.arange(n))
        total, peak = traced(places.sum().compute)
    assert total == n * (n - 1) // 2 and peak < 96 * MIB


def test_an_exchange_is_spilled_in_a_graph_that_dask_runs():
    n = 2**24
    with nf.options(memory_limit="96MiB"):
        [total], peak = traced(lambda: dask.compute(nf.sort(nf.arange(n)[::-1]).sum()))
    assert total == n * (n - 1) // 2 and peak < 96 * MIB


@pytest.mark.parametrize("function", [nf.sort, nf.argsort])
def test_the_chunks_of_a_sort_hold_whole_slices(function, tmp_path):
    nf.save(nf.zeros((40_000, 500), "f4"), path := tmp_path / "x.zarr", chunks=(500, 500))
    with nf.options(memory_limit="128MiB"):
        assert function(nf.open(path), axis=0).to_dask().chunks[0] == (40_000,)


def test_unique_values_need_not_fit_in_memory():
    length = 12 * MIB
    with nf.options(memory_limit=80 * MIB):
        # Its start repeats, so the values are first merged in memory, until they outgrow it.
        values = nf.unique_values(nf.maximum(nf.arange(length), MIB) / 2)
        assert values.shape == (length - MIB,) and values.nbytes > 80 * MIB
        np.testing.assert_array_equal(values[-3:].compute(), np.arange(length - 3, length) / 2)


@pytest.fixture
def no_room_for_rows(short_runs, monkeypatch):
    monkeypatch.setattr(exchanges, "KEPT_SHARE", 2**62)


LISTS = {
    "permutation": lambda random, n: random.permutation(n),
    "with repeats": lambda random, n: random.integers(0, n, (2, n)),
    "with a gap": lambda random, n: random.permutation(np.r_[50 : n // 2, n * 6 // 10 : n]),
}


@pytest.mark.parametrize("listed", LISTS.values(), ids=LISTS)
@pytest.mark.parametrize("shape, chunks", [((3000,), None), ((700, 3, 2), None), ((700, 6), (20, 4))])
def test_a_shuffle_is_one_exchange(no_room_for_rows, shape, chunks, listed, tmp_path):
    values, path = awkward("i4", shape, 10**6), tmp_path / ("x.zarr" if chunks else "x.npy")
    nf.save(values, path, chunks=chunks)
    x, index = nf.open(path), listed(np.random.default_rng(0), len(values))
    assert actions(x[index]).count("shuffle") == 1
    np.testing.assert_array_equal(x[index].compute(), values[index])
    np.testing.assert_array_equal(nf.take(x.T, index, axis=-1).compute(), values.T.take(index, -1))


def test_lists_that_need_no_exchange_get_none(no_room_for_rows, tmp_path):
    np.save(tmp_path / "x.npy", values := np.arange(3000.0))
    x, order = nf.open(tmp_path / "x.npy"), np.random.default_rng(0).permutation(3000)
    for job in lambda x: x[order][:100], lambda x: x[np.sort(order)], lambda x: x[order**3 // 3000**2]:
        assert "shuffle" not in actions(job(x))
        np.testing.assert_array_equal(job(x).compute(), job(values))


@pytest.mark.parametrize("limit", [48 * MIB, 2**30])
def test_a_shuffle_of_chunks_decodes_each_once_within_the_limit(limit, tmp_path):
    values = np.arange(16 * MIB, dtype="f4").reshape(-1, 256)
    nf.save(values, tmp_path / "x.zarr", chunks=(1024, 256))
    order = np.random.default_rng(0).permutation(len(values))
    with nf.options(memory_limit=limit):
        lazy = nf.open(tmp_path / "x.zarr")[order].max(axis=1)
        assert lazy.explain().passes[0].bytes_read == values.nbytes
        got, peak = traced(lazy.compute)
    assert peak <= limit
    np.testing.assert_array_equal(got, values[order, -1])


@pytest.mark.parametrize("limit", [56 * MIB, 2**30])
@pytest.mark.parametrize("shape, chunks", [((60, 512, 512), (1, 512, 512)), ((40_000, 400), None)])
def test_quantiles_across_thin_chunks_read_the_file_once(shape, chunks, limit, tmp_path):
    values = np.random.default_rng(0).standard_normal(shape, np.float32)
    values[::7, ::5] = np.nan
    nf.save(values, path := tmp_path / ("x.zarr" if chunks else "x.npy"), chunks=chunks)
    with nf.options(memory_limit=limit):
        lazy = nf.open(path).quantile(0.25, axis=0, skipna=True, method="lower")
        assert lazy.explain().bytes_read <= values.nbytes + lazy.explain().bytes_spilled
        got, peak = traced(lazy.compute)
    assert peak <= limit
    np.testing.assert_array_equal(got[::51], np.nanquantile(values[:, ::51], 0.25, 0, method="lower"))


def test_many_quantiles_of_a_long_slice_take_one_sort():
    values, q = np.random.default_rng(0).standard_normal((2, 2 * MIB + 5)), np.linspace(0, 1, 33)
    values[1, ::9] = np.nan
    x = nf.asarray(values)
    assert actions(x.quantile(q, axis=1)).count("merge") == 1
    np.testing.assert_array_equal(x.quantile(q, axis=1).compute(), np.quantile(values, q, 1))
    np.testing.assert_array_equal(x.quantile(q, skipna=True).compute(), np.nanquantile(values, q))
    assert np.isnan(x.quantile(q, where=False).compute()).all()


@pytest.mark.parametrize("q", [0, 0.5, 1, 0.9999, [0.25, 0.75], [0, 0.5, 1], [0.5, 0.5007, 0.5014]])
def test_a_few_ranks_of_long_slices_are_selected(q):
    values = np.random.default_rng(0).integers(0, 900, (7, 1500)).astype("f4")
    values[3, 17] = np.nan
    np.testing.assert_array_equal(nf.quantile(values, q, axis=1).compute(), np.quantile(values, q, 1))


@pytest.mark.parametrize("length", [2**40, 2**44])
def test_a_vast_sort_is_refused_before_its_graph_is_made(length):
    with nf.options(memory_limit=2**40):
        lazy = nf.sort(nf.arange(length))[0]
        assert lazy.explain().refusal
        with pytest.raises(nf.MemoryLimitError):
            lazy.compute()


@pytest.mark.parametrize("dtypes", [("i2", "i8"), ("f4", "f4"), ("f8", "u1"), ("c8", "f4"), ("u8", "i8")])
def test_two_long_arrays_are_searched_by_sorting_them_as_one(short_runs, dtypes, monkeypatch):
    monkeypatch.setattr(searching, "PAIRS_PER_SORTED", 100)
    table, x = np.sort(awkward(dtypes[0], 900, 700)), awkward(dtypes[1], (30, 41), 900)
    places = [np.searchsorted(nf.asarray(table), x, side) for side in ("left", "right")]
    assert "merge" in actions(places[0])
    expected = np.searchsorted(table, x), np.searchsorted(table, x, "right"), np.isin(x, table)
    for got, wanted in zip(nf.compute(*places, nf.isin(x, table[::-1])), expected, strict=True):
        np.testing.assert_array_equal(got, wanted, strict=True)


def test_a_long_table_is_read_once(tmp_path, no_compute):
    np.lib.format.open_memmap(tmp_path / "x.npy", "w+", "f4", (2, 2**26))
    table, x = nf.open(tmp_path / "x.npy")
    for lazy in np.searchsorted(table, x), np.isin(x, table):
        with nf.options(memory_limit="16GiB"):
            assert lazy.sum().explain().bytes_read < 1.01 * (table.nbytes + x.nbytes)


def test_quantiles_down_the_columns_of_a_product_take_few_passes():
    product = nf.random((100_000, 64)) @ np.ones((64, 128))
    assert len(np.median(product, axis=0).explain().passes) <= 4
