"""Compressed rows and filtered pages, against the coordinates that they stand for."""

import platform

import dask
import numpy as np
import pytest
import scipy.sparse

import ndfold as nf
from ndfold.backends.llvm import jit
from ndfold.sparse import pattern
from ndfold.stages.sparse import batches
from ndfold.storage.sparse import copying, loops, selections
from ndfold.storage.sparse.rows import Rows, joined, row_starts
from tests.sparse.mirrors import assert_same, mirrored, never_densified


@pytest.fixture(params=[0, 2**30], ids=["compiled", "numpy"])
def either_loops(request, monkeypatch):
    monkeypatch.setattr(loops, "FEWEST_COMPILED", request.param)


def test_rows_behave_as_the_array_does():
    rows = Rows.of_counts(5, np.array([0, 2, 0, 0, 0, 0, 0, 0, 3, 1, 0]), np.dtype("i4"))
    array = np.array([6, 6, 13, 13, 13, 14], "i4")
    for key in [*(slice(a, b) for a in range(7) for b in range(7)), np.s_[::-2], [5, -6], array > 6]:
        assert_same(np.asarray(rows[key]), array[key])
    for side in ("left", "right"):
        assert rows.searchsorted(np.arange(20), side).tolist() == array.searchsorted(range(20), side).tolist()
    assert (rows.min(), rows.max(), rows[2]) == (6, 14, 13)
    assert_same(np.asarray(joined([rows[:2], rows[2:3], rows[3:]])), array)
    assert joined([rows[2:], rows[:2]]) is None
    assert [rows[n] for n in range(-6, 6)] == [*array, *array]
    for span in (range(a, b) for a in range(18) for b in range(a, 19)):
        assert row_starts(rows, span).tolist() == array.searchsorted(span).tolist()


@pytest.mark.parametrize("seed", range(6))
def test_ascending_positions_are_picked_from_each_page(seed, tmp_path, either_loops):
    rng = np.random.default_rng(seed)
    s, dense = mirrored(rng, (12, 9, 4)[: 2 + seed % 2], chunks=int(rng.integers(2, 30)))
    if seed > 1:
        nf.save(s, tmp_path / "s.zarr", chunks=7 * seed)
        s = nf.open(tmp_path / "s.zarr")
    rows, columns = (np.sort(rng.permutation(n)[: n // 2 + 1]) for n in (11, 4))
    lazy, expected = (x[1:, 1::2][:, columns][rows] for x in (s, dense))
    total = lazy.sum(axis=0)
    assert len(total.explain().passes) == 2
    with never_densified():
        assert_same(lazy.to_scipy().toarray(), expected)
        assert_same(dask.compute(total)[0], expected.sum(axis=0))
        assert_same((lazy + lazy[::-1]).max(axis=1).compute(), (expected + expected[::-1]).max(axis=1))
    assert_same(lazy.compute(), expected)


@pytest.mark.parametrize("dtype", ["f8", "f2", "c16", "?"])
def test_copies_that_threads_share(dtype, monkeypatch, either_loops):
    monkeypatch.setattr(copying, "SMALLEST_SHARE", 8)
    rng = np.random.default_rng(7)
    s, dense = mirrored(rng, (30, 20), dtype, chunks=64)
    rows, columns = rng.integers(0, 30, 40), rng.permutation(20)[:15]
    for lazy, expected in (s[rows], dense[rows]), (s[:, columns], dense[:, columns]):
        assert_same(nf.concat([lazy, lazy]).persist().compute(), np.concatenate([expected, expected]))


@pytest.mark.parametrize("dtype", ["i4", "i8"])
def test_rows_of_any_length_are_sorted(dtype, either_loops):
    rng = np.random.default_rng(3)
    lengths = [0, 1, 15, 16, 17, 31, 32, 33, 100, 256, 257, 0, 512, 513, 2, 700, 0]
    offsets, keys = np.cumsum([0, *lengths]), rng.integers(-300, 300, sum(lengths)).astype(dtype)
    found, order = copying.sorted_in_rows(offsets, keys, np.arange(len(keys)))
    assert_same(found, np.concatenate([np.sort(row) for row in np.split(keys, offsets[1:-1])]))
    assert_same(keys[order], found)
    assert_same(offsets.searchsorted(order, "right"), offsets.searchsorted(np.sort(order), "right"))
    assert_same(np.sort(order), np.arange(len(keys)))


@pytest.mark.parametrize("shape", [(12, 70), (5, 4, 9)])
def test_every_element_is_found_by_its_position(shape, either_loops):
    rng = np.random.default_rng(12)
    s, dense = mirrored(rng, shape)
    points = np.unravel_index(rng.permutation(dense.size), shape)
    with never_densified():
        found = s[points].persist()
    assert_same(found.compute(), dense[points])


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it runs x86-64 code")
def test_the_loops_need_no_wide_vectors(monkeypatch):
    baseline = jit.Compiler("x86-64", "")
    monkeypatch.setattr(jit, "compiler", lambda: baseline)
    monkeypatch.setattr(loops, "FEWEST_COMPILED", 0)
    s, dense = mirrored(np.random.default_rng(13), (50, 40), chunks=None)
    with nf.options(backend="llvm"):
        assert_same((s @ s[::-1].T).to_scipy().toarray(), dense @ dense[::-1].T)
        assert_same(s.diagonal().compute(), dense.diagonal())


def test_a_chosen_zero_is_dropped():
    given = scipy.sparse.csr_array(([1.0, 0.0, 2.0], [0, 1, 1], [0, 2, 3]), (2, 2))
    assert nf.asarray(given)[[0, 0]].to_scipy("csr").data.tolist() == [1, 1]


@pytest.mark.parametrize(
    ("part", "value", "error"),
    [("indptr", 9, ValueError), ("indices", 2, IndexError), ("indices", -1, IndexError)],
)
def test_a_damaged_scipy_matrix_is_refused(part, value, error):
    given = scipy.sparse.csr_array(np.ones((2, 2)))
    getattr(given, part)[1] = value
    with pytest.raises(error, match=r"damaged|out of bounds"):
        nf.asarray(given)


@pytest.mark.parametrize("dtype", ["f4", "c16"])
def test_transposes_sums_and_joins_of_matrices(dtype, either_loops):
    rng = np.random.default_rng(8)
    (a, dense_a), (b, dense_b), (c, dense_c) = (
        mirrored(rng, (14, 14), dtype, fill, density, chunks=40)
        for fill, density in ((0, 0.3), (2, 0.1), (0, 0.8))
    )
    with never_densified(), nf.options(backend=None if dtype == "f4" else "numpy"):
        summed, joined_up = (a + b.T - c).persist(), nf.concat([a, c.T], axis=1).to_scipy("csc")
    assert_same(summed.compute(), dense_a + dense_b.T - dense_c)
    assert joined_up.format == "csc" and joined_up.has_canonical_format
    assert_same(joined_up.toarray(), np.hstack([dense_a, dense_c.T]))


@pytest.mark.parametrize("has_room", [True, False])
def test_matrices_side_by_side_are_joined_a_row_at_a_time(has_room, either_loops, monkeypatch):
    monkeypatch.setattr(copying, "SMALLEST_SHARE", 8)
    monkeypatch.setattr(selections, "WHOLE_SHARE", 1 if has_room else 2**60)
    rng = np.random.default_rng(5)
    (a, dense_a), (b, dense_b) = (mirrored(rng, (9, 30), dtype, chunks=50) for dtype in ("f4", "f8"))
    found = nf.concat([a, b[::-1], a[:, :7]], axis=1).to_scipy("csr")
    expected = scipy.sparse.csr_array(np.hstack([dense_a, dense_b[::-1], dense_a[:, :7]]))
    for part in ("data", "indices", "indptr"):
        assert_same(getattr(found, part), getattr(expected, part))


def test_repeated_entries_are_summed_after_they_are_dealt(either_loops):
    rng = np.random.default_rng(9)
    indices, values, dense = rng.integers(0, 6, (200, 2)), rng.integers(-2, 3, 200), np.zeros((7, 6), int)
    np.add.at(dense, tuple(indices.T), values)
    found = nf.coo(values, indices, dense.shape).to_scipy("csr")
    assert_same(found.toarray(), dense)
    assert found.nnz == np.count_nonzero(dense)


VIEWS = {
    "whole": lambda s: s,
    "rows": lambda s: s[2:-3],
    "every other row": lambda s: s[1::2],
    "reversed rows": lambda s: s[::-1],
    "every third row back": lambda s: s[-2:1:-3],
    "reversed columns": lambda s: s[:, ::-1],
    "some columns": lambda s: s[::-2, 3:9],
    "transpose": lambda s: s.T,
    "transposed rows": lambda s: s[::-2].T,
    "one row": lambda s: s[-1:],
    "one row as a vector": lambda s: s[-1],
    "new axis": lambda s: s[:, None],
}


@pytest.mark.parametrize("has_room", [True, False])
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_views_in_memory(view, has_room, either_loops, monkeypatch, tmp_path):
    monkeypatch.setattr(copying, "SMALLEST_SHARE", 8)
    monkeypatch.setattr(selections, "WHOLE_SHARE", 1 if has_room else 2**60)
    s, dense = mirrored(np.random.default_rng(4), (17, 12), chunks=16)
    with never_densified():
        found = view(s).to_scipy()
        nf.save(view(s), tmp_path / "s.zarr", chunks=9)
    assert_same(np.array(found.coords, np.intp), np.array(view(dense).nonzero()))
    assert_same(found.toarray(), view(dense))
    assert_same(nf.open(tmp_path / "s.zarr").compute(), view(dense))


@pytest.mark.parametrize("has_room", [True, False])
@pytest.mark.parametrize("shape", [(40, 30), (300,), (6, 5, 7), (1, 50), (30, 1, 9)])
def test_values_that_tasks_compute_for_one_array(backend, shape, has_room, monkeypatch):
    monkeypatch.setattr(selections, "WHOLE_SHARE", 1 if has_room else 2**60)
    monkeypatch.setattr(pattern, "PAGE", 16)  # so that a task takes several pages
    monkeypatch.setattr(batches, "BATCH_ENTRIES", 24)
    rng = np.random.default_rng(6)
    (s, dense), weights = mirrored(rng, shape, chunks=16), rng.integers(0, 3, shape[-1])
    for work in (lambda x: x * 2, lambda x: x > 0.5, lambda x: x * weights, lambda x: x[None].astype("f4")):
        with never_densified():
            found = work(s).to_scipy()
        assert_same(np.array(found.coords, np.intp), np.array(work(dense).nonzero()))
        assert_same(found.toarray(), work(dense))


@pytest.mark.parametrize("format", ["csr", "csc", "coo"])
@pytest.mark.parametrize(
    "make",
    [
        *VIEWS.values(),
        lambda s: nf.concat([s, s[:0]]),
        lambda s: nf.concat([s, s[:, :0]], axis=1),
        lambda s: s[:, range(12)],
        lambda s: s * 2,
    ],
)
def test_a_result_shares_no_buffer_with_its_source(make, format):
    given = scipy.sparse.csr_array(np.ones((8, 12)))
    kept = make(nf.asarray(given)).persist()
    for lazy in make(nf.asarray(given)), kept, kept.T:
        found = lazy.to_scipy(format if lazy.ndim == 2 else "coo")
        for part in found.data, *(found.coords if found.format == "coo" else (found.indices, found.indptr)):
            part[...] = 0
    assert_same(given.toarray(), np.ones((8, 12)))
    expected = make(nf.ones((8, 12))).compute()
    given.data[...] = 5
    assert_same(kept.compute(), expected)


def test_a_shared_matrix_whose_entries_have_moved_is_an_error():
    given = scipy.sparse.csr_array(np.arange(1.0, 7).reshape(2, 3))
    shared, copied = nf.asarray(given), nf.asarray(given, copy=True)
    given.data[0] = 0
    assert shared.sum().compute() == 20
    given.eliminate_zeros()
    with pytest.raises(nf.SourceChangedError, match="eliminate_zeros"):
        shared.sum(axis=0).compute()
    assert copied.sum().compute() == 21


@pytest.mark.parametrize("wild", [2**31 - 1, -(2**31)])
def test_indices_that_change_after_their_check_reach_no_other_memory(wild, either_loops):
    given = scipy.sparse.csr_array(np.ones((4, 4)))
    s = nf.asarray(given)
    given.indices[5] = wild
    with nf.options(backend="llvm"):
        factors = np.ones(4), np.ones((4, 2)), np.ones((4, 2), complex)
        for lazy in s.sum(axis=0), *(x @ factor for x in (s, s.T) for factor in factors):
            assert np.isfinite(lazy.compute()).all()
        assert s[:, [0, 3]].nnz in (8, 9)
        assert s.T.to_scipy("csr").nnz in (15, 16)
        assert (s @ s).to_scipy().sum() == 64


@pytest.mark.parametrize("part", ["data", "col"])
def test_a_coo_matrix_whose_parts_differ_in_length_is_refused(part):
    given = scipy.sparse.coo_array(np.ones((3, 3))).T
    setattr(given, part, getattr(given, part)[:2])
    with pytest.raises(ValueError, match="damaged"):
        nf.asarray(given)
