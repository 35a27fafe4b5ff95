"""The single-cell example, on a file whose vectors are in chunks as AnnData writes them."""

import runpy
from pathlib import Path

import h5py
import numpy as np
import pytest
import scipy.sparse

import ndfold as nf
from ndfold.storage.sparse import sources
from tests.sparse.mirrors import never_densified

EXAMPLE = Path(__file__).parents[2] / "examples" / "single_cell.py"


@pytest.mark.parametrize("where", ["threads", "client"])
def test_the_example(where, request, tmp_path, monkeypatch):
    rng, path = np.random.default_rng(0), tmp_path / "cells.h5ad"
    counts = rng.poisson(rng.lognormal(0, 1, (600, 1)) * rng.lognormal(-1, 2.5, 200)).astype("f4")
    matrix, labels = scipy.sparse.csr_array(counts), rng.integers(-1, 3, 600)
    with h5py.File(path, "w") as file:
        file["obs/cluster/codes"] = labels
        file.create_group("X").attrs.update({"encoding-type": "csr_matrix", "shape": counts.shape})
        for name in ("data", "indices", "indptr"):
            file["X"].create_dataset(name, data=getattr(matrix, name), chunks=(4099,), maxshape=(None,))
    monkeypatch.setattr(sources, "PAGE", 2**14)
    if where == "client":
        request.getfixturevalue("client")
    with never_densified(), nf.options(backend="numpy"):
        genes, means = runpy.run_path(EXAMPLE)["cluster_means"](path, min_genes=50, min_cells=9, top=20)

    cells, seen = (counts > 0).sum(axis=1) >= 50, np.flatnonzero((counts > 0).sum(axis=0) >= 9)
    kept = counts[cells][:, seen].astype(float)
    logged = np.log1p(kept * 1e4 / kept.sum(axis=1, keepdims=True))
    variable = np.sort(np.argsort(-logged.var(axis=0) / logged.mean(axis=0))[:20])
    assert not cells.all() and len(seen) < 200 and genes.tolist() == seen[variable].tolist()
    expected = [logged[labels[cells] == n][:, variable].mean(axis=0) for n in range(3)]
    np.testing.assert_allclose(means, expected, rtol=1e-5)


def test_an_anndata_object_is_not_a_matrix():
    anndata = pytest.importorskip("anndata")
    with pytest.raises(TypeError, match=r"Pass one, such as its \.X"):
        nf.asarray(anndata.AnnData(np.ones((3, 2))))
