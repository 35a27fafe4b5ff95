"""Indexing by arrays and masks, against NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import ndfold as nf

DATA = np.arange(120).reshape(4, 5, 6)
ROWS, PLANE = np.array([True, False, True, True]), DATA[0] % 3 != 0
MANY = np.arange(40).reshape(2, 20) * 7 % 4
KEYS = [
    np.s_[[3, -4, 3]],
    np.s_[[]],
    np.s_[:, [[0, 1], [4, 2]]],
    np.s_[..., np.array([5, 0], "u1")],
    np.s_[[0, 1], [2, 3]],
    np.s_[[0, 1], :, [2, 3]],
    np.s_[:, [[0], [1]], [2, 3, 5]],
    np.s_[1, :, [2, 3]],
    np.s_[:, 1, [2, 3]],
    np.s_[None, [1, 2], None, ::-2],
    np.s_[:, [1, 2], ..., [0, 3]],
    np.s_[MANY, 1:, MANY[0] + 1],
    np.s_[1:, MANY],
    np.s_[ROWS],
    np.s_[ROWS.tolist(), 2],
    np.s_[ROWS, :, 2],
    np.s_[ROWS, [0, 1, 4]],
    np.s_[::-1, PLANE],
    np.s_[DATA % 7 < 3],
    np.s_[DATA < 0],
    np.s_[np.zeros((0, 5), bool)],
    np.s_[True],
    np.s_[:, False],
    np.s_[np.True_, 2],
]


@pytest.fixture(autouse=True)
def quick():
    with nf.options(backend="numpy"):
        yield


def lazily(key):
    parts = key if isinstance(key, tuple) else (key,)
    return tuple(nf.asarray(p) if isinstance(p, np.ndarray | np.bool_) else p for p in parts)


@pytest.mark.parametrize("number", range(len(KEYS)))
def test_reading_and_assigning(number):
    key = KEYS[number]
    want = DATA[key]
    for given in key, lazily(key):
        assert_array_equal(nf.asarray(DATA, chunks=3)[given].compute(), want, strict=True)
        for value in -1, -np.arange(want.size).reshape(want.shape), -np.arange(want.shape[-1]):
            x, mirror = nf.asarray(DATA), DATA.copy()
            x[given] = mirror[key] = value
            assert_array_equal(x.compute(), mirror, strict=True)


def test_a_mask_that_empties_a_chunk(backend):
    x = nf.asarray([[0, 1], [0, 2], [5, 3], [6, 9]], chunks=2)
    assert x[x[:, 0] > 0].max(axis=1).tolist() == [5, 9]


def test_one_value_through_a_mask_counts_nothing(no_compute):
    x = nf.random((10**9, 10**3), seed=0)
    x[x > 0.5] = 0
    x[x[:, 0] > 0.1] = np.arange(10**3)
    x[:, x[0] > 0.1] = 1
    x[[3, 10**9 - 1], [0, 5]] = [1, 2]
    assert x[[7, 10**8]].shape == (2, 10**3)


@pytest.mark.parametrize("shape", [(3_000_000,), (2, 1_500_000), (3000, 10, 100)])
def test_a_mask_larger_than_a_batch(shape):
    mask = nf.arange(3_000_000).reshape(shape) % 99_991 == 5
    with nf.options(memory_limit="8MiB"):
        found = nf.nonzero(nf.asarray(mask, chunks=round(40_000 ** (1 / len(shape)))))
    assert_array_equal(nf.compute(*found), np.unravel_index(np.arange(5, 3_000_000, 99_991), shape))


def test_nonzero_of_a_vast_sparse_array():
    x = nf.coo([1, 0, 2], [[0, 10**15], [1, 1], [2, 3]], (3, 10**16))
    assert_array_equal(nf.compute(*x.nonzero()), [[0, 2], [10**15, 3]])


def test_indices_that_cannot_fit_are_refused():
    x = nf.ones(2_000_000, "i1", chunks=100_000)
    with nf.options(memory_limit="8MiB"):
        with pytest.raises(nf.MemoryLimitError, match=r"2,000,000 selected.*where="):
            nf.nonzero(x)
        with pytest.raises(nf.MemoryLimitError, match="table of assigned positions"):
            x[np.arange(0, 2_000_000, 10)] = 0


@pytest.mark.parametrize(
    "use",
    [lambda x: x[x > 0], nf.nonzero, np.where, lambda x: x[x], lambda x: x.take(x), lambda x: x.repeat(x)],
)
def test_prevent_unpack_forbids_the_pass(use, no_compute):
    with nf.options(prevent_unpack=True), pytest.raises(nf.ImplicitComputeError):
        use(nf.arange(3))


def test_xarray_gets_orthogonal_and_pointwise_indexing():
    xr = pytest.importorskip("xarray")
    points = xr.DataArray([0, 3], dims="point")
    cube = DATA[:, :4, :4]
    for key in {"a": 0, "c": [3, 1, 2, 0]}, {"a": [0, 1], "b": [2, 3]}, {"b": points, "c": points}:
        got, want = (xr.DataArray(x, dims=list("abc")).isel(key) for x in (nf.asarray(cube), cube))
        assert isinstance(got.data, nf.Array)
        xr.testing.assert_identical(got.compute(), want)
    for key in {"c": [3, 1, 2, 0]}, {"b": points, "c": points}:
        got, want = (xr.DataArray(x, dims=list("abc")) for x in (nf.asarray(cube), cube.copy()))
        got[key] = want[key] = -want[key]
        xr.testing.assert_identical(got.compute(), want)


@pytest.mark.parametrize(
    ("misuse", "error", "message"),
    [
        (lambda x: x[:, [0, 3]], IndexError, "Index 3 .* axis 1 with size 3"),
        (lambda x: x[np.array([2**64 - 1], "u8")], IndexError, "out of bounds"),
        (lambda x: x[[0.5]], IndexError, "float64"),
        (lambda x: x[[0], [0], [0]], IndexError, "Too many"),
        (lambda x: x[[0, 1], [0, 1, 2]], IndexError, r"\(2,\) and \(3,\)"),
        (lambda x: x[x[0] > 0], IndexError, r"mask of shape \(3,\)"),
        (lambda x: x["a"], IndexError, "str"),
        (lambda x: x.take([-7]), IndexError, "size 6"),
        (lambda x: x.__setitem__([0, 1], [1, 2]), ValueError, "broadcast"),
        (lambda x: x.__setitem__([True, True], np.ones((3, 3))), ValueError, r"\(2, 3\)"),
        (lambda x: nf.nonzero(x[0, 0]), ValueError, "one axis"),
    ],
)
def test_misuse(misuse, error, message, no_compute):
    with pytest.raises(error, match=message):
        misuse(nf.ones((2, 3)))


SHORT_AXES = dict.fromkeys(["LONG_AXIS", "LONG_SLOW_AXIS", "FEW_INDICES", "LARGE_BLOCK"], 8)
KEPT, SORTED = {"WIDEST_REACH": 8}, {"WIDEST_REACH": 8, "KEPT_SHARE": 2**60}


@pytest.mark.parametrize("way", [{}, KEPT, SORTED], ids=["in place", "kept", "sorted"])
@pytest.mark.parametrize(
    ("shape", "taken", "axis"), [((900,), (700,), 0), ((90, 3), (70, 3), 0), ((1, 90), (3, 70), 1)]
)
def test_taking_along_a_long_axis(shape, taken, axis, way, tmp_path, monkeypatch):
    for name, value in {**SHORT_AXES, **way}.items():
        monkeypatch.setattr(f"ndfold.forms.lookups.{name}", value)
    monkeypatch.setattr("ndfold.stages.lookup.WINDOW", 64)
    rng = np.random.default_rng(0)
    x, index = rng.random(shape), rng.integers(-shape[axis], shape[axis], taken)
    np.save(tmp_path / "x.npy", np.asfortranarray(x))
    for lazy in nf.asarray(x), nf.open(tmp_path / "x.npy"), nf.open(tmp_path / "x.npy") + 0:
        found = nf.take_along_axis(lazy, nf.asarray(index, 32), axis)
        np.testing.assert_array_equal(found.T.compute(), np.take_along_axis(x, index, axis).T)
        with pytest.raises(IndexError, match="out of bounds"):
            nf.take_along_axis(lazy, index * 0 + shape[axis], axis).compute()


@pytest.mark.parametrize("dtype", ["?", "i1", "f2", "f4", "i4", "f8", "c8", "c16"])
def test_values_that_are_sorted_back_keep_their_bits(dtype, monkeypatch):
    for name, value in {**SHORT_AXES, **SORTED}.items():
        monkeypatch.setattr(f"ndfold.forms.lookups.{name}", value)
    rng = np.random.default_rng(0)
    x = rng.integers(0, 2 if dtype == "?" else 256, 16 * 200, "u1").view(dtype)
    index = rng.integers(0, len(x), 600_000)  # more than one run
    found = nf.take_along_axis(nf.concat([x[:9], x[9:]]), index).compute()
    assert found.dtype == x.dtype and found.tobytes() == x[index].tobytes()


def test_scattered_indices_read_data_that_does_not_fit_a_few_times(tmp_path):
    n = 2**28
    np.lib.format.open_memmap(tmp_path / "x.npy", "w+", "f8", (n,))  # it is never read
    sums = []
    for limit in "512MiB", "64GiB":
        with nf.options(memory_limit=limit):
            index = nf.arange(n) * 2654435761 % n
            sums.append(nf.take_along_axis(nf.open(tmp_path / "x.npy"), index).sum().explain())
    assert sums[0].bytes_read < 100 * n
    assert sums[0].passes[-1].block == sums[1].passes[-1].block


@pytest.mark.parametrize(("axis", "taken"), [(1, (40, 1)), (1, (1, 1)), (0, (3, 40))])
def test_few_values_of_a_raw_file_are_read_alone(axis, taken, backend, tmp_path):
    rng = np.random.default_rng(0)
    x = rng.random((40, 2**15) if axis else (2**15, 40), "f4")
    np.save(tmp_path / "x.npy", x)
    index, lazy = rng.integers(-x.shape[axis], x.shape[axis], taken), nf.open(tmp_path / "x.npy")
    found = nf.take_along_axis(lazy, nf.asarray(index) + 0, axis)
    np.testing.assert_array_equal(found.compute(), np.take_along_axis(x, index, axis), strict=True)
    assert found.explain().bytes_read < x.nbytes // 16
    with pytest.raises(IndexError, match="out of bounds"):
        nf.take_along_axis(lazy, index * 0 + x.shape[axis], axis).compute()
    with open(tmp_path / "x.npy", "r+b") as file:
        file.truncate(1000)
    with pytest.raises(nf.SourceChangedError):
        found.compute()


def test_a_tall_matrix_is_not_taken_by_pairs_of_blocks():
    x = nf.random((2**18, 64))
    plan = nf.take_along_axis(x, nf.zeros(x.shape, dtype=int), 0).max().explain()
    assert all(len(each.shape) <= 2 for each in plan.passes)


def test_generated_data_is_not_taken_by_pairs_of_blocks():
    n = 2**26
    plan = nf.take_along_axis(nf.random(n), nf.arange(n)[::-1]).max().explain()
    assert [each.shape for each in plan.passes] == [(n,), (n,)]
