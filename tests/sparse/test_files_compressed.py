"""AnnData's and 10x's sparse matrices. The oracles are anndata and SciPy."""

import os
import shutil

import h5py
import numpy as np
import pytest
import scipy.sparse as sp
import zarr
from numpy.testing import assert_allclose, assert_array_equal

import ndfold as nf
from ndfold.cli.main import main
from ndfold.storage.formats import compressed_sparse
from ndfold.storage.sparse import sources

pytestmark = pytest.mark.filterwarnings("ignore:::anndata", "ignore:::zarr")


@pytest.fixture(autouse=True)
def small_pages(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sources, "PAGE", 64)
    monkeypatch.setattr(compressed_sparse, "_POINTERS", 16)


def counts(seed=0):
    """It has empty rows at both ends and over a whole slab of pointers, and a row longer than a page."""
    rng = np.random.default_rng(seed)
    values = rng.poisson(0.15, (70, 90)).astype("float32")
    values[[0, -1]] = values[14:40] = 0
    values[50] = rng.integers(1, 9, 90)
    return values


def write(path, matrix, group="X", **changes):
    parts = {"data": matrix.data, "indices": matrix.indices, "indptr": matrix.indptr} | changes
    with h5py.File(path, "w") as file:
        attrs = {"encoding-type": f"{matrix.format}_matrix", "shape": parts.pop("shape", matrix.shape)}
        file.create_group(group).attrs.update(attrs)
        for name, values in parts.items():
            file[group].create_dataset(name, data=values)


def check(s, dense):
    assert (s.shape, s.dtype, s.is_sparse) == (dense.shape, dense.dtype, True)
    assert_array_equal(s.to_scipy().toarray(), dense)
    assert_array_equal(s.compute(), dense)
    assert_array_equal(s[45:60:2, 3:].to_scipy().toarray(), dense[45:60:2, 3:])
    assert_array_equal(s[[50, 3, 20, 50]].to_scipy().toarray(), dense[[50, 3, 20, 50]])
    assert_array_equal(s.max(axis=1).compute(), dense.max(axis=1))
    assert_allclose(s.var(axis=0).compute(), dense.var(axis=0), rtol=1e-5)


@pytest.mark.parametrize("path", ["cells.h5ad", "cells.zarr"])
def test_what_anndata_writes(path):
    anndata = pytest.importorskip("anndata")
    x, layer, raw = counts(0), counts(1), counts(2)
    cells = anndata.AnnData(
        sp.csr_matrix(x), layers={"spliced": sp.csc_matrix(layer)}, obsm={"pca": x[:, :2]}
    )
    cells.raw = anndata.AnnData(sp.csr_matrix(raw))
    for frame in (cells.obs, cells.var, cells.raw.var):
        frame.index = frame.index.astype(object)
    cells.write_zarr(path) if path.endswith("zarr") else cells.write_h5ad(path, compression="gzip")

    assert list(nf.open_all(path)) == ["X", "layers/spliced", "obsm/pca", "raw/X"]
    check(nf.open(path, "X"), x)
    check(nf.open(path, "layers/spliced"), layer)
    assert_array_equal(nf.open(path, "/raw/X").compute(), raw)
    assert_array_equal(nf.open(path, "X/data").compute(), x[x != 0])
    if path.endswith("zarr"):
        assert_array_equal(nf.open("cells.zarr/X").compute(), x)
        assert_array_equal(nf.open(shutil.make_archive(path, "zip", path), "X").compute(), x)


@pytest.mark.parametrize("layout", ["csr", "csc"])
def test_nothing_is_sorted(layout):
    write("a.h5ad", matrix := sp.coo_array(counts()).asformat(layout))
    s = nf.open("a.h5ad")
    for axis in (0, 1):
        assert "sort" not in str(s.sum(axis=axis).explain())
    assert s.nnz == matrix.nnz


def test_rows_read_only_their_pages():
    write("a.h5ad", sp.csr_array(counts()))
    whole, part = (
        s.sum().explain().passes[0].bytes_read for s in (nf.open("a.h5ad"), nf.open("a.h5ad")[60:62])
    )
    assert 0 < part <= 2 * 64 * 8 < whole


@pytest.mark.parametrize("group", ["matrix", "GRCh38"])
def test_10x_with_descending_indices(group):
    dense = counts().astype("int32")
    flipped = sp.csc_array(dense[::-1])
    with h5py.File("filtered.h5", "w") as file:
        made = file.create_group(group)
        made["data"], made["indptr"] = flipped.data, flipped.indptr.astype("int64")
        made["indices"], made["shape"] = (69 - flipped.indices).astype("uint64"), np.int32(dense.shape)
        made["barcodes"] = np.full(90, b"AAAC-1")
    check(nf.open("filtered.h5"), dense)


def test_repeated_and_unsorted_entries_are_summed():
    rng = np.random.default_rng(0)
    indptr = np.append(0, np.cumsum(rng.integers(0, 30, 70)))
    data, indices = rng.integers(-3, 9, indptr[-1]).astype(float), rng.integers(0, 12, indptr[-1])
    write("a.h5ad", matrix := sp.csr_array((data, indices, indptr), (70, 12)))
    s, dense, labels = nf.open("a.h5ad"), matrix.toarray(), np.arange(70) % 3
    check(s, dense)
    assert_array_equal((s * s[::-1]).compute(), dense * dense[::-1])
    assert_array_equal(s.groupby(labels).max().compute(), [dense[labels == k].max(axis=0) for k in range(3)])
    nf.save(s, "saved.zarr")
    assert_array_equal(nf.open("saved.zarr").compute(), dense)


@pytest.mark.parametrize("shape", [(0, 4), (4, 0), (40, 3)])
def test_no_entries(shape):
    write("a.h5ad", sp.csr_array(shape))
    assert_array_equal(nf.open("a.h5ad").sum(axis=0).compute(), np.zeros(shape[1]))


def test_the_first_layout_of_anndata():
    write("a.h5ad", sp.csr_array(counts()))
    with h5py.File("a.h5ad", "r+") as file:
        file["X"].attrs.clear()
        file["X"].attrs.update(h5sparse_format=b"csr", h5sparse_shape=(70, 90))
    assert_array_equal(nf.open("a.h5ad").compute(), counts())


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"indptr": [1, 2, 2, 3]}, "indptr starts at 1"),
        ({"indptr": [0, 3, 2, 3]}, "indptr descends at row 1"),
        ({"indptr": [0, 1, 2, 9]}, "indptr reaches 9"),
        ({"indptr": [0, 1, 2, 2]}, "indptr ends at 2"),
        ({"indptr": [0, 1, 3]}, "indptr has shape"),
        ({"indptr": [0.0, 1, 2, 3]}, "not integers"),
        ({"indices": [0, 1]}, "indices has"),
        ({"indices": [0, 3, 2]}, "row 1 has the index 3"),
        ({"indices": [0, 1, -1]}, "row 2 has the index -1"),
        ({"indices": [0, 1, 2**32]}, "row 2 has the index 4294967296"),
        ({"shape": [3, 3, 3]}, "its shape is"),
    ],
)
def test_damage_is_named(changes, cause):
    write("a.h5ad", sp.eye_array(3, format="csr"), **changes)
    with pytest.raises(nf.FormatError, match=rf"a.h5ad\['X'\].*{cause}"):
        nf.open("a.h5ad", "X").sum().compute()


def test_a_changed_file_is_noticed():
    write("a.h5ad", sp.csr_array(counts(0)))
    s = nf.open("a.h5ad")
    write("b.h5ad", sp.csr_array(counts(1)))
    os.replace("b.h5ad", "a.h5ad")
    with pytest.raises(nf.SourceChangedError):
        s.sum().compute()


def test_several_files_are_joined():
    write("a1.h5ad", sp.csr_array(counts(0)))
    write("a2.h5ad", sp.csc_array(counts(1)))
    assert_array_equal(nf.open("a*.h5ad", "X").to_scipy().toarray(), np.vstack([counts(0), counts(1)]))


@pytest.mark.parametrize("axis", [0, 1], ids=["csr", "csc"])
def test_files_that_lie_end_to_end_need_no_sort(axis):
    parts = [counts(0)[:47], np.zeros((3, 90), "float32"), counts(1).astype("int32"), counts(2)[:0]]
    for number, part in enumerate(parts):
        write(f"a{number}.h5ad", sp.csr_array(part).T if axis else sp.csr_array(part))
    s = nf.open("a*.h5ad", "X", axis=axis)
    check(s := s.T if axis else s, np.vstack(parts))
    assert "sorting" not in str(s.sum(axis=0).explain())
    assert s[:5].sum().explain().bytes_read < s.sum().explain().bytes_read / 4


def test_on_a_cluster(client):
    write("a.h5ad", sp.csc_array(counts()))
    assert_array_equal(nf.open("a.h5ad").sum(axis=0).compute(), counts().sum(axis=0))
    assert nf.open(["a.h5ad", "a.h5ad"], axis=1).sum().compute() == 2 * counts().sum()


def test_commands(capsys):
    write("a.h5ad", sp.csr_array(counts()))
    assert main(["describe", "a.h5ad"]) == 0
    assert "indptr" not in capsys.readouterr().out
    assert main(["convert", "a.h5ad", "x.npy", "--name", "X"]) == 0
    assert_array_equal(np.load("x.npy"), counts())
    assert main(["convert", "a.h5ad", "a.h5ad", "both.zarr"]) != 0
    assert "with --name X" in capsys.readouterr().err
    assert main(["convert", "a.h5ad", "a.h5ad", "both.zarr", "--name", "X"]) == 0
    assert_array_equal(nf.open("both.zarr").compute(), np.vstack([counts()] * 2))
    assert main(["convert", "a.h5ad", "a.zarr"]) == 0
    assert zarr.open_group("a.zarr")["X"].attrs["encoding-type"] == "csr_matrix"
    assert main(["diff", "a.h5ad", "a.zarr"]) == 0


@pytest.mark.parametrize("flags", ["--dtype float16 --cast X", "--dtype int16", "--dtype int16 --cast X/*"])
def test_a_cast_leaves_the_indices_alone(flags):
    matrix = sp.csr_array(counts().astype("int32"))
    write("a.h5ad", matrix)
    assert main(["convert", "a.h5ad", "a.zarr", *flags.split()]) == 0
    copy = zarr.open_group("a.zarr")["X"]
    assert_array_equal(copy["data"][:], matrix.data.astype(flags.split()[1]), strict=True)
    for part in "indices", "indptr":
        assert_array_equal(copy[part][:], getattr(matrix, part), strict=True)


def test_a_wrong_name_lists_the_matrix():
    write("a.h5ad", sp.csr_array(counts()))
    with pytest.raises(ValueError, match=r"It has: 'X'\.$"):
        nf.open("a.h5ad", "x")


@pytest.mark.parametrize("where", ["threads", "client"])
def test_rows_and_columns_share_one_read_and_keep_their_bits(where, request):
    write("cells.h5ad", sp.csr_array(dense := counts()))
    if where == "client":
        request.getfixturevalue("client")
    s, weights, labels = nf.open(os.path.abspath("cells.h5ad"), "X"), np.arange(1.0, 91), np.arange(70) % 3
    lazy = (s * weights).sum(axis=1), s.var(axis=0), s.groupby(labels).mean()
    with nf.options(backend="numpy"):
        together, apart = nf.compute(*lazy), [each.compute() for each in lazy]
        passes = nf.explain(s.max(axis=1), s.sum(axis=0)).passes
        dependent = (s * s.max(axis=1, keepdims=True)).sum(axis=0).compute()
    assert [each.reductions for each in passes if each.reductions] == [("max", "sum")]
    for found, expected in zip(together, apart, strict=True):
        assert_array_equal(found, expected)
    assert_allclose(together[0], dense @ weights)
    assert_allclose(dependent, (dense * dense.max(axis=1, keepdims=True)).sum(axis=0))
