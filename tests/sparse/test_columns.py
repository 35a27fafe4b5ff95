"""Reductions and products across the stored order, which take no sort."""

import weakref
from unittest import mock

import h5py
import numpy as np
import pytest
import scipy.sparse

import ndfold as nf
from ndfold.backends import llvm
from ndfold.backends.llvm import walk_launches
from ndfold.sparse import pattern, scattering
from ndfold.stages.sparse import partitions
from ndfold.storage.formats.compressed_sparse import CompressedRows
from ndfold.storage.sparse import sources
from tests.sparse.mirrors import assert_same, mirrored, never_densified, scattered


@pytest.fixture
def never_sorted():
    with never_densified(), mock.patch.object(partitions, "in_order", side_effect=AssertionError("sorted")):
        yield


def test_columns_and_products_take_no_sort(never_sorted):
    rng = np.random.default_rng(0)
    (s, dense), tall = mirrored(rng, (9, 6)), rng.integers(-9, 9, (9, 3))
    whole = (s * 9).astype(int), (dense * 9).astype(int)
    for lazy, expected in [
        (s.var(axis=0), dense.var(axis=0)),
        (s[2:, ::2].T.sum(axis=1), dense[2:, ::2].sum(axis=0)),
        ((s - np.arange(6)).max(axis=0), (dense - np.arange(6)).max(axis=0)),
        (s.T @ tall, dense.T @ tall),
        (tall.T @ s[:, 1:], tall.T @ dense[:, 1:]),
        (whole[0].T @ tall, whole[1].T @ tall),
    ]:
        assert "sorted first" not in str(lazy.explain())
        assert_same(lazy.compute(), expected)


@pytest.mark.parametrize("width", [2, 7, 70])
def test_products_of_any_width(backend, never_sorted, width):
    rng = np.random.default_rng(width)
    (s, dense), matrix = mirrored(rng, (9, 9), "f4", chunks=20), rng.random((width, 9)).T
    assert_same((s @ matrix).compute(), dense @ matrix)
    assert_same((s[::2].T @ matrix[:5]).compute(), dense[::2].T @ matrix[:5])


def test_a_position_beside_a_sum():
    s, dense = mirrored(np.random.default_rng(1), (9, 6))
    total, position = nf.compute(s.sum(axis=0), s.argmax(axis=0))
    assert_same(total, dense.sum(axis=0))
    assert_same(position, dense.argmax(axis=0))


def test_columns_are_accurate(never_sorted):
    dense = np.array([[1, 1e12 + 1], [1e17, 1e12 + 3], [-1e17, 1e12 + 1], [1, 1e12 + 3]])
    s = nf.coo(dense.ravel(), np.argwhere(dense), dense.shape, chunks=3)
    assert (s.sum(axis=0).compute()[0], s.var(axis=0).compute()[1]) == (2, 1)


def test_the_bits_do_not_follow_the_scheduler_or_the_memory(never_sorted):
    rng = np.random.default_rng(2)
    s, tall = scattered(rng, (500, 40), 4000, chunks=512)[0], rng.random((500, 3))
    lazy = s.var(axis=0), s.T @ tall
    expected = nf.compute(*lazy)
    with nf.options(memory_limit="16MiB"):
        for actual, each in zip(nf.compute(*lazy, scheduler="sync"), expected, strict=True):
            np.testing.assert_array_equal(actual, each)


@pytest.mark.parametrize("shape", [(9, 7), (9, 3, 2)])
def test_bands_of_columns_change_no_bit(never_sorted, shape):
    s, dense = mirrored(np.random.default_rng(4), shape)
    offsets = np.arange(dense[0].size).reshape(shape[1:])
    lazy = (s - offsets).max(axis=0), s.var(axis=0)
    expected = nf.compute(*lazy)
    with nf.options(memory_limit=2**26), mock.patch.object(scattering, "STATE_SHARE", 2**26 // 200):
        assert len(lazy[1].explain().passes) > 2
        np.testing.assert_array_equal(nf.compute(*lazy), expected)
    assert_same(expected[0], (dense - offsets).max(axis=0))


def test_far_more_columns_than_entries_are_sorted():
    s, values, indices = scattered(np.random.default_rng(3), (4, 10**4), 30)
    dense, tall = np.zeros(s.shape), np.arange(8.0).reshape(4, 2)
    dense[tuple(indices.T)] = values
    for lazy, expected in (s.var(axis=0), dense.var(axis=0)), (s.T @ tall, dense.T @ tall):
        assert "sorted first" in str(lazy.explain())
        assert_same(lazy.compute(), expected)


@pytest.mark.parametrize("dtype", ["f8", "f4", "i8", "?"])
def test_many_columns_merge_in_records_with_the_same_bits(dtype):
    rng = np.random.default_rng(5)
    s, dense = mirrored(rng, (301, 300), dtype, density=0.1, chunks=None)
    lazy = s.var(axis=0), s.max(axis=0), s[:, 7:].mean(axis=0)
    with nf.options(backend="llvm"):
        results = nf.compute(*lazy)
        with mock.patch.object(walk_launches, "_FEWEST_RECORDS", 2**30):
            llvm._bound.cache_clear()
            np.testing.assert_equal(nf.compute(*lazy), results)
        llvm._bound.cache_clear()
    np.testing.assert_allclose(results[0], dense.var(axis=0, dtype=float), 1e-6)


def test_a_task_takes_several_pages_down_the_columns(never_sorted, monkeypatch):
    monkeypatch.setattr(pattern, "PAGE", 4)
    s, dense = mirrored(np.random.default_rng(6), (40, 9), chunks=4)
    lazy = s.var(axis=0), s.T @ dense
    assert [max(done.tasks for done in each.explain().passes) for each in lazy] == [8, 8]
    for result, expected in zip(nf.compute(*lazy), (dense.var(axis=0), dense.T @ dense), strict=True):
        assert_same(result, expected)


def test_of_two_sparse_matrices_the_smaller_is_made_dense():
    rows = scipy.sparse.random_array((30_000, 20_000), density=1e-4, format="csr", rng=0)
    s, wanted = nf.asarray(rows), (rows[:20] @ rows.T).toarray()
    with nf.options(memory_limit="200MiB"):
        np.testing.assert_allclose((s[:20] @ s.T).compute(), wanted, rtol=1e-14)
        np.testing.assert_allclose((s @ s[:20].T).compute(), wanted.T, rtol=1e-14)


def test_a_task_down_the_columns_holds_one_page_at_a_time(tmp_path, monkeypatch):
    page, rng = 2**15, np.random.default_rng(7)
    matrix = scipy.sparse.random_array((3000, 1000), density=0.33, format="csr", rng=rng)
    with h5py.File(tmp_path / "x.h5ad", "w") as file:  # its pages are whole rows, so their sizes differ
        file.create_group("X").attrs.update({"encoding-type": "csr_matrix", "shape": matrix.shape})
        file["X"].update({name: getattr(matrix, name) for name in ("data", "indices", "indptr")})
    monkeypatch.setattr(sources, "PAGE", page)
    monkeypatch.setattr(pattern, "PAGE", page)
    held, read = weakref.WeakValueDictionary(), CompressedRows.page_entries
    counts = []

    def noted(self, number):
        counts.append(len(held))
        held[number] = (entries := read(self, number)).values
        return entries

    monkeypatch.setattr(CompressedRows, "page_entries", noted)
    with nf.options(threads=1):
        np.testing.assert_allclose(nf.open(tmp_path / "x.h5ad", "X").var(0), matrix.toarray().var(0))
    assert len(counts) > 28
    assert max(counts) <= 1


@pytest.mark.parametrize("dtype", ["?", "i2", "f4", "f8", "c16"])
def test_each_entry_gets_the_factor_of_its_row(dtype, backend):
    rng = np.random.default_rng(8)
    dense = rng.integers(1, 5, (900, 40)) * (rng.random((900, 40)) < rng.random((900, 1)) * 1.4 - 0.2)
    factors = rng.integers(0, 9, (900, 1)).astype(dtype)
    s = nf.asarray(scipy.sparse.csr_array(dense))
    np.testing.assert_array_equal((s * factors).sum(axis=0), (dense * factors).sum(axis=0))
    np.testing.assert_array_equal((s[7:] * factors[7:]).sum(axis=0), (dense * factors)[7:].sum(axis=0))
