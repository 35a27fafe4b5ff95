"""Order statistics and groups of sparse arrays, against the same calls on their dense values."""

import dask
import numpy as np
import pytest

import ndfold as nf
from tests.sparse.mirrors import assert_same, mirrored, never_densified, scattered

Q = [0, 0.1, 0.5, 0.85, 1]


@pytest.fixture(autouse=True)
def uncompiled():
    with nf.options(backend="numpy"), never_densified():
        yield


@pytest.mark.parametrize("axis", [None, 0, 2, (0, 1)])
@pytest.mark.parametrize(("dtype", "fill"), [("f8", 0), ("f4", 0.5), ("i1", -3)])
def test_quantiles(dtype, fill, axis):
    s, dense = mirrored(np.random.default_rng(0), (5, 4, 7), dtype, fill, chunks=23)
    for method in ("lower", "higher"):
        assert_same(s.quantile(Q, axis, method=method).compute(), np.quantile(dense, Q, axis, method=method))
    assert_same((s.T * 1.0).median(axis).compute(), np.median(dense.T * 1.0, axis))


@pytest.mark.filterwarnings("ignore:All-NaN")
@pytest.mark.parametrize("fill", [0, np.nan])
def test_nan_propagates_unless_it_is_skipped(fill):
    s, dense = mirrored(np.random.default_rng(1), (9, 8), fill=fill, density=0.6, chunks=30)
    s, dense = nf.where(s > 1, np.nan, s), np.where(dense > 1, np.nan, dense)
    assert_same(s.quantile(Q, 1).compute(), np.quantile(dense, Q, 1))
    assert_same(dask.compute(s.quantile(Q, 1, skipna=True))[0], np.nanquantile(dense, Q, 1))


@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize(("axis", "k"), [(1, 3), (1, 40), (0, 5), (None, 50)])
def test_the_best_values_with_ties_and_nan(axis, k, largest):
    rng = np.random.default_rng(2)
    dense = rng.choice([-np.inf, -1, 0, 1, 2, np.nan], (8, 40))
    stored = (rng.random(dense.shape) < rng.random((8, 1))) & (np.arange(8) != 4)[:, None]
    s, dense = nf.coo(dense[stored], np.argwhere(stored), dense.shape, chunks=70), np.where(stored, dense, 0)
    values, places = nf.compute(*s.top_k(k, axis, largest))
    expected = np.argsort(-dense if largest else dense, axis, stable=True).take(range(k), axis)
    assert_same(places, expected)
    assert_same(values, np.take_along_axis(dense, expected, axis))


@pytest.mark.parametrize("axis", [0, 1, None])
def test_no_shape_is_sent_through_an_exchange(axis):
    s = nf.coo([1.0, 2.0], [[0, 1], [2, 3]], (200_000, 20_000))
    assert "densifies" not in str(s.quantile(Q, axis).explain())


def test_slices_too_long_to_visit():
    s, values, indices = scattered(np.random.default_rng(3), (3, 10**12), 30, chunks=8)
    first = indices[:, 0] == 0
    assert_same(s.quantile([0.5, 1], axis=1).compute()[:, 0], [0, values[first].max()])
    assert s.median().compute() == 0
    assert s.top_k(1)[1].compute()[0] == indices[first, 1][values[first].argmax()]
    assert_same(s.top_k(2, largest=False)[1].compute(), [[0, 1]] * 3)


@pytest.mark.parametrize("axis", [0, 1])
def test_groups_of_a_scaled_selection(axis):
    rng = np.random.default_rng(4)
    (s, dense), weights = mirrored(rng, (12, 9), chunks=16), rng.random((12, 1))
    lazy, dense = ((x * weights)[:, [0, 2, 3, 5, 8]] for x in (s, dense))
    labels = np.arange(dense.shape[axis]) % 3 - 1
    expected = np.stack([dense.compress(labels == n, axis).var(axis) for n in range(2)], axis)
    assert_same(lazy.groupby(labels, axis).var().compute(), expected)
    with pytest.raises(ValueError, match="below the number of groups"):
        lazy.groupby(nf.asarray(labels * 1) + 1, axis, 2).sum().compute()


def test_a_cluster_gives_the_same_bits(client):
    s = scattered(np.random.default_rng(5), (60, 50), 900, chunks=300)[0][:, np.arange(50) % 3 > 0]
    lazy = s.quantile(0.9, 1), s.top_k(2, 0)[1], s.groupby(np.arange(60) % 4).std(), (s - s[0]).norm2(1)
    np.testing.assert_equal(nf.compute(*lazy), nf.compute(*lazy, scheduler="sync"))
