"""Quantiles, top-k, histograms and take_along_axis against NumPy."""

import warnings

import ml_dtypes
import numpy as np
import pytest
import zarr

import ndfold as nf

DTYPES = [
    np.dtype(each)
    for each in ["f4", "f8", "f2", ml_dtypes.bfloat16, "i1", "u2", "i4", "i8", "u8", ml_dtypes.float8_e4m3fn]
]


def drawn(rng, dtype, nans=False):
    shape = tuple(rng.choice([1, 2, 5, 17, 40], rng.integers(1, 4)).tolist())
    values = rng.standard_normal(shape) * rng.choice([0.5, 3, 30])
    values = np.round(values) if rng.random() < 0.4 else values  # heavy ties
    if dtype.kind in "iu":
        return (abs(values) if dtype.kind == "u" else values).astype(dtype)
    return np.where(rng.random(shape) < 0.1 * nans, np.nan, values).astype(dtype)


def chunked(values, rng):
    return nf.asarray(
        values, [-(-n // int(rng.integers(1, 4))) for n in values.shape] if rng.random() < 0.6 else None
    )


def wide(values):
    return values if values.dtype.kind in "iu" or values.itemsize > 2 else values.astype("f4")


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_quantiles_equal_numpys(dtype, backend):
    rng = np.random.default_rng(DTYPES.index(dtype))
    for _ in range(4):
        skipna, keepdims = rng.random(2) < 0.5
        values = drawn(rng, dtype, nans=rng.random() < 0.5)
        axis = [None, 0, -1, tuple(range(0, values.ndim, 2))][rng.integers(4)]
        q = [0.3, np.array([0, 0.25, 0.999, 1]), np.array([[0.5], [0.1]])][rng.integers(3)]
        x, given = chunked(values, rng), {"axis": axis, "keepdims": bool(keepdims)}
        with nf.options(element_threshold=200):
            got = nf.compute(nf.quantile(x, q, skipna=skipna, **given), x.median(skipna=skipna, **given))
        with warnings.catch_warnings(action="ignore"):  # of slices that are all NaN
            exact = wide(values) if dtype.kind not in "iu" else values.astype("f8")
            quantile = (np.nanquantile if skipna else np.quantile)(exact, q, **given)
            median = (np.nanmedian if skipna else np.median)(exact, **given)
        if skipna:  # NumPy's nanquantile may round to the data's dtype
            np.testing.assert_allclose(got[0], quantile, rtol=1e-6, atol=1e-6)
        else:
            np.testing.assert_array_equal(got[0], quantile, strict=True)
        np.testing.assert_array_equal(got[1], median, strict=True)


@pytest.mark.parametrize("chunks", [None, 2])
@pytest.mark.parametrize(
    ("values", "median"),
    [
        ([1, 2, 900, 3, 4, 5, 6, 7, 8], 5),
        ([np.inf, 1, np.inf, np.inf], np.inf),
        ([-np.inf, 1, 2, np.inf], 1.5),
        ([1.7e308, 1.7e308, 1.7e308, 0], 1.7e308),
        ([-1.7e308, 1.7e308, 1.7e308, -1.7e308], 0),
        ([5e-324, 0, 1e-323], 5e-324),
        ([-(2**63), 2**63 - 1, -(2**63)], -(2.0**63)),
        ([True, False, True], 1),
        ([], np.nan),
    ],
)
def test_edges_of_the_range(values, median, chunks):
    x = nf.asarray(values, chunks)
    np.testing.assert_array_equal(nf.compute(x.median(), x.quantile(0.5)), [median] * 2)


@pytest.mark.parametrize("chunks", [None, 2])
def test_a_mask_that_empties_a_slice_spoils_no_other(chunks):
    x = nf.asarray([[1, 9, 3], [4, 5, 127]], chunks, dtype="i1")
    np.testing.assert_array_equal(x.median(1, where=x > 8), [9, 127])
    np.testing.assert_array_equal(x.median(0, where=x > 4), [np.nan, 7, 127])


@pytest.mark.parametrize("kind", ["normal", "constant", "narrow"])
def test_a_slice_of_many_blocks(kind, tmp_path):
    rng = np.random.default_rng(0)
    values = {
        "normal": rng.standard_normal,
        "constant": np.ones,
        "narrow": lambda n: 1 + rng.random(n) * 1e-5,
    }
    values, q = values[kind](3_000_001).astype("f4"), np.linspace(0, 1, 21)
    np.save(tmp_path / "x.npy", values)
    x = nf.open(tmp_path / "x.npy")
    with nf.options(memory_limit="100MiB"):
        assert x.median().compute() == np.median(values)
        np.testing.assert_array_equal(x.quantile(q), np.quantile(values, q))


def test_passes_and_memory(no_compute):
    def plan(shape, axis):
        return nf.random(shape, seed=0, dtype="f4").median(axis).explain(scheduler="sync")

    assert len(plan((10**6, 50_000), 1).passes) == 2  # one reads the data, and one interpolates
    assert len(plan((10**9,), None).passes) == 3
    assert plan((10**12,), None).peak_memory < 2**27
    assert plan((10**8, 1000), 0).peak_memory < 2**28
    assert len(plan((10**7, 200), 0).passes) == 4


@pytest.mark.parametrize("rows", [8 * 10**6, 10**8, 10**9])
def test_long_columns_are_never_too_many_to_sort(rows, no_compute):
    deciles = nf.random((rows, 1000), seed=0).quantile(np.arange(1, 10) / 10, 0)
    with nf.options(memory_limit="2GiB"):
        assert deciles.explain(scheduler="sync").peak_memory < 2**31


def test_short_slices_are_selected_inside_a_block(no_compute):
    x = nf.random((10**9, 3), seed=0, dtype="f4")
    for result in x.median(1).max(), x.T.quantile([0.1, 0.9], 0).mean(1), x.top_k(2)[0].sum():
        plan = result.explain(scheduler="sync")
        assert len(plan.passes) == 1 and plan.peak_memory < 2**27


def test_a_small_zarr_array_fits_a_small_worker(tmp_path):
    values = np.random.default_rng(0).random((3000, 2000), "f4")
    zarr.create_array(tmp_path / "x.zarr", data=values, chunks=(250, 300), compressors=None)
    x = nf.open(tmp_path / "x.zarr")
    with nf.options(memory_limit="100MiB"):
        assert x.median().compute() == np.median(values)
        np.testing.assert_array_equal(x.histogram(9, (x.min(), x.max()))[0], np.histogram(values, 9)[0])
        np.testing.assert_array_equal(x.reshape(-1, 3).max(0), values.reshape(-1, 3).max(0))


def test_along_time_in_zarr(tmp_path, client):
    values = np.random.default_rng(0).standard_normal((60, 30, 20)).astype("f4")
    zarr.create_array(tmp_path / "x.zarr", data=values, chunks=(7, 30, 20))
    for x in nf.open(tmp_path / "x.zarr"), nf.asarray(values, chunks=(25, 30, 20)):
        np.testing.assert_array_equal(x - x.median(0), values - np.median(values, 0))


@pytest.mark.parametrize("most_merged", [2**20, 0], ids=["merged", "sorted"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_top_k_is_a_stable_sort(dtype, most_merged, backend, monkeypatch):
    monkeypatch.setattr("ndfold.forms.best.MOST_MERGED", most_merged)
    rng = np.random.default_rng(DTYPES.index(dtype))
    for _ in range(5):
        values, largest = drawn(rng, dtype, nans=True), bool(rng.integers(2))
        axis = int(rng.integers(values.ndim))
        k = int(rng.integers(values.shape[axis] + 1))
        with nf.options(element_threshold=100):
            best, places = nf.compute(*nf.top_k(chunked(values, rng), k, axis, largest))
        order = np.argsort(values.astype("f8") * (-1 if largest else 1), axis, stable=True).take(
            range(k), axis
        )
        np.testing.assert_array_equal(places, order, strict=True)
        assert best.dtype == dtype
        np.testing.assert_array_equal(wide(best), np.take_along_axis(wide(values), order, axis))


def test_millions_of_the_best_come_from_a_sort():
    values, k = np.random.default_rng(0).integers(0, 1000, 3_000_000).astype("f4"), 2**20 + 1
    values[::7] = np.nan
    best = nf.top_k(values, k)
    assert all("top_k" not in each.reductions for each in nf.explain(*best).passes)
    order = np.argsort(-values, stable=True)[:k]
    np.testing.assert_equal(nf.compute(*best), (values[order], order))


@pytest.mark.parametrize("rows", [5_000, 200_000])
def test_many_of_the_best_scores_are_chosen_after_the_scores_are_made(rows):
    scores = nf.manhattan_distance(nf.random((rows, 64), seed=0), nf.random((300, 1, 64), seed=1), axis=-1)
    few, many = ([each.reductions for each in nf.explain(*scores.top_k(k)).passes] for k in (10, 1000))
    assert few == [("top_k",)]
    assert many == [("manhattan_distance",), ("top_k",)]


def test_many_of_the_best_probabilities_take_one_read_and_no_more_tasks():
    probabilities = nf.random((4096, 50_000), seed=0).softmax()
    few, many = (nf.explain(*probabilities.top_k(k)) for k in (2, 500))
    assert len(many.passes) == 1
    assert many.tasks <= 2 * few.tasks


@pytest.mark.parametrize("key", [3, np.s_[:2], np.s_[1:], np.s_[::-1]], ids=str)
def test_part_of_the_ranks_or_bins(key):
    values, edges = np.arange(12.0) ** 2, np.arange(0, 140, 20)
    x = nf.asarray(values, chunks=5)
    np.testing.assert_array_equal(x.top_k(5)[0][key], values[:-6:-1][key])
    np.testing.assert_array_equal(x.histogram(edges)[0][key], np.histogram(values, edges)[0][key])


def test_a_search_takes_one_read_and_ranks_nan_last():
    vectors = np.array([[0, 0], [1, 0], [-1, 0], [1, 1]], "f4")
    best = nf.top_k(nf.cosine_similarity(vectors, vectors[1], axis=1), 4)
    assert nf.compute(*best)[1].tolist() == [1, 3, 2, 0]
    for rows in 10**6, 10**9:
        x = nf.asarray(np.broadcast_to(np.ones(384, "f4"), (rows, 384)))
        plan = nf.explain(*nf.top_k(nf.cosine_similarity(x, np.ones(384, "f4"), axis=1), 10))
        assert plan.bytes_read < 1.01 * x.nbytes and plan.peak_memory < 2**27
    assert nf.top_k([[1, 9], [8, 2]], 2, axis=None)[1].compute().tolist() == [1, 2]
    assert nf.top_k(np.array([2**63 - 1, -(2**63), 2**63 - 2]), 3)[1].compute().tolist() == [0, 2, 1]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_histograms_equal_numpys(dtype, backend):
    rng = np.random.default_rng(DTYPES.index(dtype))
    for given in [{"bins": 7}, {"bins": 1}, {"bins": 12, "range": (-3, 3)}, {"bins": [-2, 0, 0.5, 3]}]:
        values = drawn(rng, dtype)
        weights = [None, rng.random(values.shape), rng.integers(9, size=values.shape)][rng.integers(3)]
        with nf.options(element_threshold=100):
            counts, edges = nf.compute(*nf.histogram(chunked(values, rng), weights=weights, **given))
        expected = np.histogram(wide(values), weights=weights, **given)
        np.testing.assert_allclose(counts, expected[0], rtol=1e-12, atol=1e-12, strict=True)
        np.testing.assert_array_equal(edges, expected[1], strict=True)


def test_histograms_of_what_is_not_finite():
    x = nf.asarray([1.0, np.nan, 3.0, np.inf])
    with pytest.raises(ValueError, match="not finite"):
        nf.compute(*nf.histogram(x))
    assert nf.histogram(x, 2, where=nf.isfinite(x))[0].compute().tolist() == [1, 1]
    assert nf.histogram(x[:3], 2, skipna=True, density=True)[0].compute().tolist() == [0.5, 0.5]
    assert nf.histogram(x, 2, (0, 4), weights=2)[0].compute().tolist() == [2, 2]
    assert nf.histogram(x, 1, where=x < 0)[1].compute().tolist() == [0, 1]
    assert nf.histogram([], 2)[0].compute().tolist() == [0, 0]
    assert nf.histogram([-1.7e308, 1.7e308], 2)[0].compute().tolist() == [1, 1]


@pytest.mark.parametrize("seed", range(12))
def test_take_along_axis(seed, backend):
    rng = np.random.default_rng(seed)
    values = drawn(rng, DTYPES[seed % 3 * 3], nans=True)
    axis = int(rng.integers(values.ndim))
    shape = [rng.integers(1, 50) if k == axis else rng.choice([1, n]) for k, n in enumerate(values.shape)]
    indices = rng.integers(-values.shape[axis], values.shape[axis], shape)
    got = nf.take_along_axis(chunked(values, rng), indices, axis).compute()
    np.testing.assert_array_equal(wide(got), wide(np.take_along_axis(values, indices, axis)), strict=True)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: nf.quantile([1], 50), ValueError, "between 0 and 1"),
        (lambda: nf.quantile([1], np.nan), ValueError, "between 0 and 1"),
        (lambda: nf.median([1j]), TypeError, "complex"),
        (lambda: nf.top_k([1, 2], 3), ValueError, "k must be"),
        (lambda: nf.histogram([1], [2, 1]), ValueError, "monotonically"),
        (lambda: nf.histogram([1], 0), ValueError, "positive"),
        (lambda: nf.take_along_axis([1, 2], [2]).compute(), IndexError, "out of bounds"),
        (lambda: nf.take_along_axis([1, 2], [-3]).compute(), IndexError, "out of bounds"),
        (lambda: nf.take_along_axis([[1, 2]], [0]), ValueError, "does not suit"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()
