"""Lists of positions, masks and joins keep an array sparse."""

import gc
import tracemalloc
from unittest import mock

import dask
import numpy as np
import pytest
import scipy.sparse

import ndfold as nf
from ndfold.storage.sparse import selections
from ndfold.storage.sparse.sources import Ordered
from tests.sparse.mirrors import assert_same, mirrored, never_densified

WEIGHTS = np.arange(1.0, 8)
MASK = np.array([1, 0, 1, 1, 0, 0, 1], bool)
SLICES = np.s_[2:5, 6:, ::-2, :1, 5:1:-1, 1::3] * 3
# Each takes an array of shape (7, 7), and its library's `concat`.
PROGRAMS = {
    "rows": lambda x, _: x[[6, 0, 3, 3, -1, 6]],
    "one row": lambda x, _: x[[6]],
    "an empty row": lambda x, _: x[[0, 0]],
    "columns": lambda x, _: x[:, [5, 1, 1, 6]],
    "masks": lambda x, _: x[MASK][:, MASK],
    "of a view": lambda x, _: x[::-2, 1:][[2, 0], ::-1],
    "of a transpose": lambda x, _: x[1:].T[[4, 2, 4]],
    "of one row": lambda x, _: x[6, [3, 3, 0]],
    "of a formula": lambda x, _: (x * WEIGHTS[::-1, None] * WEIGHTS + x.T)[[5, 6, 1]],
    "of a reduction": lambda x, _: (x * x.sum(axis=1, keepdims=True))[[6, 2]],
    "rows joined": lambda x, join: join([x, x[2:3], x[[6, 1]]]),
    "columns joined": lambda x, join: join([x[::-1], x.T[:, 2:]], axis=1),
    "stacked": lambda x, join: join([x[None], x.T[None]])[:, [6, 2]],
    "results joined": lambda x, join: join([x * 2, x * x.sum(axis=1, keepdims=True), x]),
    "many slices joined": lambda x, join: join([x[some, 1:] for some in SLICES]),
    "many columns joined": lambda x, join: join([x.T[::-1, some] for some in SLICES], axis=1),
    "many rows stacked": lambda x, join: join([(x[n % 7] * 2)[:, None] for n in range(20)], axis=1),
    "many results joined": lambda x, join: join([x[s] * WEIGHTS[s, None] * WEIGHTS + x.T[s] for s in SLICES]),
    "many slices of a result": lambda x, join: join([(x * x.sum(axis=1, keepdims=True))[s] for s in SLICES]),
    "many slices side by side": lambda x, join: join([x[n % 5 :][:2] for n in range(20)], axis=1),
    "many unlike results": lambda x, join: join([x[some] * n for n, some in enumerate(SLICES)]),
    "many elements joined": lambda x, join: join([x[n % 7, n % 5, None] for n in range(20)]),
    "flattened": lambda x, _: x.reshape(-1),
    "a view reshaped": lambda x, _: x.T[1:, :4].reshape(2, 2, 6),
    "a result reshaped": lambda x, _: (x * WEIGHTS + x.T)[1:].reshape(14, 3)[[13, 2]],
    "a table of rows": lambda x, _: x[[[6, 2], [1, 6]]],
    "one row again and again": lambda x, _: x[6:][[0, 0]],
    "points": lambda x, _: x[[6, 2, 6], [1, 3, 0]],
    "a table of points": lambda x, _: x[[[6], [2], [0]], [[1, 3], [0, 6], [2, 2]]],
    "points of a view": lambda x, _: x[::-2, 1:].T[[0, 5, 3, 3], [0, 0, 2, 3]],
    "points of a result": lambda x, _: (x * WEIGHTS + x.T)[[6, 2, 6], [1, 3, 0]],
    "a diagonal": lambda x, _: x.diagonal(-2),
    "tiled": lambda x, _: np.tile(x * 2, (2, 17)),
    "repeated": lambda x, _: x.repeat(3, axis=1).repeat(2),
    "padded": lambda x, _: np.pad(x, ((1, 2), (0, 3))),
    "padded with its edges": lambda x, _: np.pad(x, 2, mode="reflect"),
}


@pytest.fixture(autouse=True)
def small_batches():
    with mock.patch.object(selections, "BATCH", 4), nf.options(backend="numpy"):
        yield


def assert_stays_sparse(lazy, expected):
    assert lazy.is_sparse
    with never_densified():
        kept = lazy.persist()
    assert_same(kept.compute(), expected)


@pytest.mark.parametrize("name", PROGRAMS)
def test_it_stays_sparse(name):
    s, dense = mirrored(np.random.default_rng(0), (7, 7), chunks=8)
    assert_stays_sparse(PROGRAMS[name](s, nf.concat), PROGRAMS[name](dense, np.concatenate))


def test_reductions_under_both_computes():
    s, dense = mirrored(np.random.default_rng(1), (7, 7), fill=2.0, chunks=16)
    lazy = nf.concat([s[[6, 1, 6]], s])[:, MASK].sum(axis=1)
    expected = np.concatenate([dense[[6, 1, 6]], dense])[:, MASK].sum(axis=1)
    assert "densifies" not in str(lazy.explain())
    with never_densified():
        assert_same(lazy.compute(), expected)
        assert_same(dask.compute(lazy)[0], expected)


def test_a_result_that_is_reshaped_under_both_computes():
    s, dense = mirrored(np.random.default_rng(4), (6, 4))
    for weights in np.array([[1, 2, 3, 4], [1, np.inf, 3, 4]]):
        lazy = (s * weights).reshape(8, 3).sum(axis=1)
        assert "densifies" not in str(lazy.explain())
        with np.errstate(invalid="ignore"):
            for result in lazy.compute(), dask.compute(lazy)[0]:
                assert_same(result, (dense * weights).reshape(8, 3).sum(axis=1))


def test_rows_of_a_file_read_only_their_pages(tmp_path):
    dense = np.arange(1.0, 41).reshape(10, 4)
    nf.save(nf.coo(dense.ravel(), np.argwhere(dense), dense.shape), tmp_path / "s.zarr", chunks=6)
    s, read = nf.open(tmp_path / "s.zarr"), Ordered.page_entries
    with mock.patch.object(type(s._expr.attr), "page_entries", autospec=True, side_effect=read) as spy:
        assert_stays_sparse(s[[8, 1, 8]], dense[[8, 1, 8]])
    assert [page for (array, page), _ in spy.call_args_list if array.is_in_files] == [0, 1, 5]


def test_vast_axes():
    s = nf.coo([1, 2, 3], [[0, 5], [10**11, 5], [10**11, 10**11]], (10**12, 10**12))
    chosen = s[[10**11, 7, 0]][:, [10**11, 5]]
    assert_same(chosen.to_scipy("csr").toarray(), [[3, 2], [0, 0], [0, 1]])
    assert_same(nf.concat([s, s], axis=1)[:, 10**12 + 5].sum().compute(), 3)


@pytest.mark.parametrize("density", [0, 0.5])
def test_a_csr_result_owns_its_values(density):
    given = mirrored(np.random.default_rng(3), (5, 4), density=density)[0].to_scipy("coo").tocsr()
    for key in (np.s_[:], np.s_[:1], [4, 0, 0]):
        made = nf.asarray(given)[key].to_scipy("csr")
        made.check_format()
        assert_same(made.toarray(), given.toarray()[key])
        assert not np.shares_memory(made.data, given.data)


def test_joins_promote_and_need_one_fill_value():
    rng = np.random.default_rng(2)
    (a, x), (b, y), (c, z) = (mirrored(rng, (3, 4), *each) for each in [("i2", 0), ("f4", 0), ("f4", 1)])
    assert_stays_sparse(nf.concat([a, b]), np.concatenate([x, y]))
    for lazy, expected in (nf.concat([b, c]), np.concatenate([y, z])), (b.todense()[[2, 0]], y[[2, 0]]):
        assert not lazy.is_sparse
        assert_same(lazy.compute(), expected)


@pytest.mark.parametrize("shape", [(40,), (9, 30), (60, 2), (5, 4, 6), (3, 1, 4, 5)])
@pytest.mark.parametrize("density", [0, 0.1, 0.9])
def test_points_in_memory_and_in_a_file(shape, density, tmp_path):
    rng = np.random.default_rng(5)
    s, dense = mirrored(rng, shape, fill=1.5, density=density)
    nf.save(s, tmp_path / "s.zarr", chunks=7)
    points = tuple(rng.integers(-n, n, 50) for n in shape)
    for x in s, nf.open(tmp_path / "s.zarr"):
        assert_stays_sparse(x[points], dense[points])
        assert_stays_sparse(x.T[points[::-1]], dense[points])
        assert_same(x[..., -1][points[:-1]].compute(), dense[..., -1][points[:-1]])
        assert_same(dask.compute(x[points])[0], dense[points])


def test_points_of_a_vast_array():
    s = nf.coo([1, 2, 3], [[0, 5], [10**11, 5], [10**11, 10**11]], (10**12, 10**12))
    assert_same(s[[10**11, 7, 0, 10**11], [5, 5, 5, 10**11]].compute(), [2, 0, 1, 3])
    assert_same(s[s > 1].compute(), [2, 3])
    with pytest.raises(ValueError, match="diagonal has 1,000,000,000,000 elements"):
        s.trace()


def test_a_mask_from_scipy():
    s, dense = mirrored(np.random.default_rng(6), (5, 6))
    assert_same(s[s.to_scipy("csr") > 0].compute(), dense[dense > 0])


@pytest.mark.parametrize("axis", [0, 1, None])
def test_take_along_axis_searches_the_stored_values(axis):
    s, dense = mirrored(np.random.default_rng(7), (6, 8))
    lazy, known = (x.argmax(axis, keepdims=True) for x in (s, dense))
    lazy, known = (lazy.ravel(), known.ravel()) if axis is None else (lazy, known)
    for given, index in (lazy, known), (-known, -known):
        found = np.take_along_axis(s, given, axis)
        assert not found.is_sparse
        assert "take_along_axis" not in str(found.explain())
        assert_same(found.compute(), np.take_along_axis(dense, index, axis))
    with pytest.raises(IndexError):
        np.take_along_axis(s, known + 48, axis).compute()
    with nf.options(prevent_unpack=True):
        found = np.take_along_axis(s, lazy, axis)
    assert_same(found.compute(), np.take_along_axis(dense, known, axis))


def test_padding_with_another_value_is_dense():
    s, dense = mirrored(np.random.default_rng(8), (3, 4), fill=2.0)
    assert_stays_sparse(np.pad(s, 1, constant_values=2), np.pad(dense, 1, constant_values=2))
    assert not np.pad(s, 1).is_sparse
    assert_same(np.pad(s, 1).compute(), np.pad(dense, 1))


@pytest.mark.parametrize(("dtype", "fill"), [("f4", 0), ("f8", np.nan), ("i2", 3), ("?", 0), ("c16", 0)])
@pytest.mark.parametrize("density", [0, 0.4, 1])
def test_unique_counts_the_fill_value(dtype, fill, density):
    s, dense = mirrored(np.random.default_rng(9), (2, 20), dtype, fill, density)
    with never_densified():
        found = [np.asarray(each) for each in np.unique(s, return_index=True, return_counts=True)]
    for each, expected in zip(found, np.unique(dense, return_index=True, return_counts=True), strict=True):
        assert_same(each, expected)
    options = {"return_index": True, "return_inverse": True}
    for lazy, expected in zip(np.unique(s, **options), np.unique(dense, **options), strict=True):
        assert_same(np.asarray(lazy), expected)


@pytest.mark.parametrize("gap", [0, 1, 3, 4, 7, 8])
def test_unique_finds_the_first_element_with_no_entry(gap):
    dense = np.insert(np.array([5, 2, 2, 9, 5, 1, 1, 9]), gap, 0).reshape(3, 3)
    s = nf.coo(dense[dense != 0], np.argwhere(dense), dense.shape, chunks=4)
    for lazy, expected in (s, dense), (s.T, dense.T), (s + 1, dense + 1):
        with never_densified():
            found = np.asarray(np.unique(lazy, return_index=True)[1])
        assert_same(found, np.unique(expected, return_index=True)[1])


@pytest.mark.parametrize("dtype", ["f4", "?"])
def test_nonzero_leaves_out_stored_zeros(dtype):
    given = scipy.sparse.random_array((30, 20), density=0.3, format="csr", rng=11).astype(dtype)
    s = nf.asarray(given)
    given.data[::3] = 0
    with never_densified():
        found = nf.compute(*np.nonzero(s))
    assert_same(np.array(found), np.array(given.toarray().nonzero()))


def test_a_mask_of_an_empty_array():
    s = nf.coo(np.zeros(0), np.zeros((0, 2), int), (4, 0))
    assert_same(s[s < 2].compute(), np.zeros(0))


@pytest.mark.parametrize("mode", ["maximum", "minimum", "mean", "median"])
@pytest.mark.parametrize("dtype", ["?", "i2", "c16"])
def test_padding_with_statistics(dtype, mode):
    s, dense = mirrored(np.random.default_rng(10), (4, 6), dtype)
    if (dtype, mode) != ("c16", "median"):  # which dask.array lacks
        assert_same(np.pad(s, 1, mode).compute(), np.pad(dense, 1, mode))
    assert np.pad(s.real[:, :0], ((1, 1), (0, 0)), mode).shape == (6, 0)


@pytest.mark.parametrize(("rows", "columns"), [(1, 4), (3, 1), (1, 1)])
def test_a_product_with_one_line_has_stored_values(rows, columns):
    rng = np.random.default_rng(11)
    (a, x), (b, y) = (mirrored(rng, shape, density=0.6) for shape in [(rows, 5), (5, columns)])
    assert_same((a @ b).to_scipy("csr").toarray(), x @ y)
    assert_same(b.sum(axis=0, keepdims=True).to_scipy().toarray(), y.sum(axis=0, keepdims=True))


def test_a_join_of_many_slices_reads_each_page_once():
    s, dense = mirrored(np.random.default_rng(0), (200, 9), chunks=300)
    joined = nf.concat([abs(s[n : n + 2]) for n in range(0, 200, 4)])
    with mock.patch.object(Ordered, "page_entries", autospec=True, side_effect=Ordered.page_entries) as read:
        found = joined.to_scipy("csr")
    assert read.call_count < 10
    assert_same(found.toarray(), abs(dense[np.arange(200) % 4 < 2]))


def test_a_list_from_a_slice_that_leaves_a_page_empty():
    dense = np.zeros((8, 4, 3))
    dense[:, :, 0] = dense[7, :, 2] = 1, 2, 3, 4
    at = np.argwhere(dense)
    s = nf.coo(dense[tuple(at.T)], at, dense.shape, chunks=8)
    assert_stays_sparse(s[..., 1:][:, [3, 0, 2]], dense[..., 1:][:, [3, 0, 2]])


@pytest.mark.parametrize("page", [7, 500, 2**19])
def test_every_few_rows_and_rows_side_by_side(page):
    rng = np.random.default_rng(page)
    a, b = (rng.integers(1, 9, (90, 70)) * (rng.random((90, 70)) < 0.6) for _ in range(2))
    a[:4] = a[40:55] = b[50:60] = b[-3:] = 0
    s, t = (nf.asarray(scipy.sparse.csr_array(each), chunks=page) for each in (a, b))
    for rows in np.s_[::2, 3:80:7, 41:54:3, 5::100, 88::2, 70:2:-3]:
        np.testing.assert_array_equal(s[rows].to_scipy("csr").toarray(), a[rows])
        np.testing.assert_array_equal(s[rows, 5::3].T.sum(1), a[rows, 5::3].sum(0))
        np.testing.assert_array_equal(s[rows].compute(), a[rows])
    for join in (lambda x, y: np.hstack([x, y, x[:, :9]])), (lambda x, y: np.hstack([x[::2], y[:45, ::-1]])):
        found = join(s, t).to_scipy("csr")
        assert scipy.sparse.csr_array((found.data, found.indices, found.indptr)).has_canonical_format
        np.testing.assert_array_equal(found.toarray(), join(a, b))


def test_a_join_is_freed_without_the_garbage_collector():
    s = nf.asarray(scipy.sparse.random_array((20_000, 1000), density=0.02, format="csr", rng=0))
    np.hstack([s, s]).to_scipy("csr")  # it compiles
    gc.disable()
    tracemalloc.start()
    try:
        size = np.hstack([s, s]).to_scipy("csr").data.nbytes
        assert tracemalloc.get_traced_memory()[0] < size / 2
    finally:
        tracemalloc.stop()
        gc.enable()


@pytest.mark.parametrize(
    ("job", "shape"),
    [
        (lambda s: s[s.sum(axis=1) > 9], (0, 3)),
        (lambda s: s[:, np.zeros(3, bool)], (3, 0)),
        (lambda s: s[[]] * 2, (0, 3)),
        (lambda s: s[:0] @ s, (0, 3)),
        (lambda s: np.hstack([s[:0], s[:0]]), (0, 6)),
    ],
)
@pytest.mark.parametrize("kind", ["csr", "csc", "coo"])
def test_an_empty_selection_becomes_an_empty_matrix(job, shape, kind):
    lazy = job(nf.coo(np.ones(3, "f4"), [[0, 0], [1, 1], [2, 2]], (3, 3)))
    found = lazy.to_scipy(kind)
    assert (found.format, found.shape, found.dtype, found.nnz) == (kind, shape, np.float32, 0)
    assert lazy.to_sparse().shape == shape
