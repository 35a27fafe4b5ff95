"""Products of a sparse matrix with another or with a vector, and searches of sparse rows."""

from contextlib import nullcontext
from fractions import Fraction

import dask
import numpy as np
import pytest
import scipy.sparse

import ndfold as nf
from ndfold.storage.sparse import products
from tests.sparse.mirrors import assert_same, mirrored, never_densified


@pytest.mark.parametrize("dtype", ["f8", "f2", "c16", "i2", "?"])
def test_a_product_has_the_dense_ones_values(dtype):
    rng = np.random.default_rng(0)
    (s, a), (t, b) = mirrored(rng, (9, 14), dtype), mirrored(rng, (11, 14), dtype, chunks=50)
    for lazy, dense in [
        (s @ t.T, nf.asarray(a) @ b.T),
        (
            s[::-1, :11].T @ t[[3, 0, 0, 1, 2, 4, 5, 6, 10]],
            nf.asarray(a[::-1, :11].T) @ b[[3, 0, 0, 1, 2, 4, 5, 6, 10]],
        ),
    ]:
        with never_densified():
            found = lazy.to_scipy("csr")
        assert found.copy().has_canonical_format and found.data.all()
        assert_same(found.toarray(), dense.compute(), 1e-5 if dtype == "f2" else 1e-12)


@pytest.mark.parametrize("density", [0.002, 0.05, 0.6])
@pytest.mark.parametrize("most", [7, 2**20])
def test_a_product_has_scipys_entries(backend, density, most, monkeypatch):
    monkeypatch.setattr(products, "MOST_TERMS", most)
    rng = np.random.default_rng(2)
    a, b = (
        scipy.sparse.random_array(n, density=density, format="csr", rng=rng) for n in ((70, 90), (90, 300))
    )
    for each in a, b:
        each.data = rng.choice([-1.0, 1.0, 2.0], each.nnz)  # so that some sums cancel
    found, expected = (nf.asarray(a) @ b).to_scipy("csr"), (a @ b).sorted_indices()
    for part in ("data", "indices", "indptr"):
        assert_same(getattr(found, part), getattr(expected, part))


def test_a_vast_product_costs_only_its_terms(tmp_path):
    side = 10**12
    s = nf.coo([2.0, 3.0, 5.0, -6.0], [[7, 1], [7, side - 1], [side - 2, 1], [9, 4]], (side, side))
    product = s @ s.T
    assert product.is_sparse and product.nnz == 5
    assert "multiplying out" in str(product.sum().explain())
    with never_densified():
        assert product.sum().compute() == dask.compute(product.sum())[0] == 13 + 10 + 10 + 25 + 36
        nf.save(product @ s, tmp_path / "p.zarr")
    assert nf.open(tmp_path / "p.zarr")[7, 1].compute() == 13 * 2 + 10 * 5


def test_the_memory_limit_changes_no_bit_of_a_product(monkeypatch):
    rng = np.random.default_rng(1)
    a, b = (scipy.sparse.random_array((900, 900), density=0.01, format="csr", rng=rng) for _ in range(2))
    lazy, bands, within = nf.asarray(a).T @ nf.asarray(b), set(), products._within
    expected = lazy.to_scipy("csr")
    assert abs(expected - a.T @ b).max() < 1e-14
    monkeypatch.setattr(products, "_within", lambda x, columns: bands.add(columns) or within(x, columns))
    monkeypatch.setattr(products, "sorting_bytes", lambda like, count: 2**10)
    with nf.options(memory_limit="16MiB"):
        found = lazy.to_scipy("csr")
    assert len(bands) > 2 and (found != expected).nnz == 0


def test_a_product_keeps_numpys_infinities_and_refuses_to_wrap():
    s = nf.coo([np.inf, 1.0], [[0, 0], [299, 1]], (300, 300))
    with np.errstate(invalid="ignore"):
        assert_same((s @ s).compute(), s.compute() @ s.compute())
    with pytest.raises(ValueError, match="infinity"):
        (s @ s).to_scipy()
    assert (s[1:] @ s[1:].T).to_scipy().data.tolist() == [1]  # the infinity is only in the same page
    t = nf.coo([2**62, 2**62 - 1], [[0, 0], [0, 1]], (2, 2))
    assert (t @ nf.coo([1, 1], [[0, 0], [1, 0]], (2, 2))).to_scipy().data.tolist() == [2**63 - 1]
    with pytest.raises(OverflowError):
        (t @ nf.coo([4], [[0, 0]], (2, 2))).to_scipy()


@pytest.mark.parametrize("metric", ["cosine", "dot"])
@pytest.mark.parametrize("is_sparse", [False, True])
def test_the_nearest_sparse_rows_are_the_dense_ones(metric, is_sparse):
    rng = np.random.default_rng(2)
    (s, a), (t, b) = mirrored(rng, (30, 20), chunks=None), mirrored(rng, (6, 20), chunks=None)
    queries = (t if is_sparse else b).reshape(2, 3, 20)
    with nullcontext() if is_sparse else never_densified():  # an empty row's NaN fills sparse scores
        found = nf.compute(*nf.nearest(s, queries, 30, metric))
    for ours, dense in zip(found, nf.compute(*nf.nearest(a, b.reshape(2, 3, 20), 30, metric)), strict=True):
        assert_same(ours, dense)


def test_many_sparse_rows_are_searched_for_one_another():
    side = 300_000
    rows = nf.asarray(
        scipy.sparse.diags_array([3.0, 4.0], offsets=[0, 1], shape=(side, side + 1), format="csr")
    )
    with never_densified():
        scores, places = nf.compute(*nf.nearest(rows, rows, 2))
    assert_same(scores, np.tile([1, 12 / 25], (side, 1)))
    assert_same(places, np.column_stack([np.arange(side), abs(np.arange(side) - 1)]))


def either_way(dense, **options):
    """The matrix, stored by rows and by columns."""
    return [
        nf.coo(x[x != 0], np.argwhere(x != 0), x.shape, **options).transpose(axes)
        for x, axes in ((dense, (0, 1)), (dense.T, (1, 0)))
    ]


@pytest.mark.parametrize("chunks", [7, None])
@pytest.mark.parametrize(
    ("scale", "factor"), [(1, 1), (2.0**500, 2.0**470), (2.0**-540, 2.0**-540), (2.0**-1000, 2.0**1000)]
)
def test_a_product_with_a_vector_is_rounded_once(scale, factor, chunks):
    rng = np.random.default_rng(4)
    dense = rng.integers(-99, 99, (6, 40)) * (rng.random((6, 40)) < [[0], [0.1], [0], [0.5], [1], [1]]) * 1.0
    dense[4, [0, -1]], vector = (2.0**60, -(2.0**60)), np.full(40, 3 * factor)
    dense *= scale
    expected = [float(sum(map(Fraction, row)) * Fraction(vector[0])) for row in dense]
    for s in either_way(dense, chunks=chunks):
        assert (s @ vector).compute().tolist() == dask.compute(nf.vecdot(vector, s))[0].tolist() == expected


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("value", [1, np.inf, np.nan])
def test_a_product_with_a_vector_has_numpys_nans(value, dtype):
    dense, vector = np.array([[1, 0, 0], [0, 0, 0], [-2, 3, 0]], dtype), np.array([2, 3, value], dtype)
    holed = np.where(dense == 1, value, dense).astype(dtype)
    with np.errstate(invalid="ignore"):
        for matrix, given in (dense, vector), (holed, np.ones(3, dtype)):
            for s in either_way(matrix):
                assert_same((s @ given).compute(), (matrix * given).sum(axis=1))


def test_products_with_long_vectors_share_a_read(tmp_path):
    rng = np.random.default_rng(5)
    given = scipy.sparse.random_array((70_000, 70_000), density=2e-5, format="csr", rng=rng)
    nf.save(nf.asarray(given), tmp_path / "s.zarr")
    s, vector = nf.open(tmp_path / "s.zarr"), rng.random(70_000)
    both = s @ vector + vector @ s
    assert (
        sum(each.bytes_read for each in both.explain().passes if hasattr(each, "entries")) == given.nnz * 16
    )
    assert_same(both.compute(), given @ vector + vector @ given)


@pytest.mark.parametrize("is_sparse", [False, True])
def test_a_result_of_no_terms_can_be_reshaped_and_listed(is_sparse):
    x = nf.coo(np.zeros(0), np.zeros((0, 2), int), (20, 0)) if is_sparse else nf.asarray(np.zeros((20, 0)))
    for lazy, value in (x @ x.T[:, :1], 0.0), (x.prod(axis=1, keepdims=True), 1.0):
        assert_same(lazy.reshape(4, 5).compute(), np.full((4, 5), value))
        assert_same(lazy[[2, 1, 2]][:, [0]].compute(), np.full((3, 1), value))
