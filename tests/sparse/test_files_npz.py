"""The .npz files of SciPy and pydata/sparse."""

import random

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_array_equal

import ndfold as nf
from ndfold.storage.formats import npz_sparse

DENSE = np.where(np.arange(72) % 5 < 2, np.arange(72), 0).astype("float32").reshape(12, 6)
DENSE[2:8] = 0


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(npz_sparse, "BATCH", 4)
    return tmp_path / "x.npz"


def parts(path, layout):
    matrix = scipy.sparse.coo_array(DENSE)
    scipy.sparse.save_npz(path, matrix.tobsr((2, 3)) if layout == "bsr" else matrix.asformat(layout))
    with np.load(path) as archive:
        return dict(archive)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("layout", ["csr", "csc", "coo", "bsr", "dia"])
def test_scipy_matrices(path, layout, save):
    save(path, **parts(path, layout))
    [(name, x)] = nf.open_all(path).items()
    assert (name, x.is_sparse) == ("x", True)
    assert_array_equal(x.compute(), DENSE, strict=True)


@pytest.mark.parametrize(
    "array",
    [
        scipy.sparse.coo_array(DENSE.reshape(3, 4, 6)),
        scipy.sparse.coo_array(DENSE[0]),
        scipy.sparse.csr_array(DENSE[0]),
        scipy.sparse.csc_matrix(DENSE > 9),
        scipy.sparse.csr_array((3, 4)),
        scipy.sparse.csr_array(([1, 2, 2**62], [2, 0, 2], [0, 3, 3]), (2, 3)),
    ],
    ids=["3 axes", "coo vector", "csr vector", "bool", "empty", "unsorted and repeated"],
)
def test_other_scipy_arrays(path, array):
    scipy.sparse.save_npz(path, array)
    assert_array_equal(nf.open(path).compute(), array.toarray(), strict=True)


@pytest.mark.parametrize("axes", [None, (1,), (0, 2)])
def test_pydata_arrays(path, axes):
    sparse = pytest.importorskip("sparse")
    dense = np.where(DENSE == 0, np.nan, DENSE).reshape(3, 4, 6)
    array = sparse.COO.from_numpy(dense, fill_value=np.nan)
    sparse.save_npz(path, array if axes is None else sparse.GCXS(array, compressed_axes=axes))
    assert_array_equal(nf.open(path).compute(), dense, strict=True)


def test_an_older_pydata_file_has_no_format(path):
    np.savez(path, data=[5], shape=[2, 2], fill_value=1, coords=[[1], [0]])
    assert nf.open(path).compute().tolist() == [[1, 1], [5, 1]]


def test_an_archive_with_more_in_it_is_plain(path):
    np.savez(path, **parts(path, "csr"), labels=np.arange(12))
    assert {"data", "labels"} <= set(nf.open_all(path))


@pytest.mark.parametrize(
    ("layout", "name", "change", "message"),
    [
        ("csr", "indices", lambda a: a + 1, r"entry \d+, at \(\d+, 6\), is out of bounds"),
        ("coo", "row", lambda a: a - 1, "entry 0.*out of bounds"),
        ("coo", "row", lambda a: a / 2, "row of floats"),
        ("csr", "indptr", lambda a: a[:-1], "indptr of shape"),
        ("csr", "indptr", lambda a: a // 2, "stops before"),
        ("csc", "indptr", lambda a: a * (a != a[2]), "descends"),
        ("csr", "data", lambda a: a[:-1], "indices of shape"),
        ("csr", "shape", lambda a: -a, "negative"),
        ("csr", "format", lambda a: b"new", "format 'new'"),
    ],
)
def test_wrong_members_are_named(path, layout, name, change, message):
    arrays = parts(path, layout)
    np.savez(path, **arrays | {name: change(arrays[name])})
    with pytest.raises(nf.FormatError, match=rf"x\.npz.*{message}"):
        nf.open(path).sum().compute()


@pytest.mark.parametrize("layout", ["csr", "csc", "coo", "bsr", "dia"])
def test_damage_gives_values_or_a_format_error(path, layout):
    rng, arrays, refused = random.Random(0), parts(path, layout), 0
    changes = [np.negative, np.flip, np.ravel, np.zeros_like, np.sum, np.atleast_2d, lambda a: a * 9]
    for _ in range(40):
        name = rng.choice(sorted(arrays.keys() - {"format", "_is_array"}))
        np.savez(path, **arrays | {name: rng.choice(changes)(arrays[name])})
        try:
            assert nf.open(path).nnz <= arrays["data"].size
        except nf.FormatError as error:
            assert "x.npz" in str(error)
            refused += 1
    assert refused > 5


def test_a_changed_file_is_an_error(path):
    parts(path, "csr")
    x = nf.open(path)
    parts(path, "coo")
    with pytest.raises(nf.SourceChangedError):
        x.sum().compute()
