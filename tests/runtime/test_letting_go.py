"""A computation must not leave its input in a reference cycle, or a loop over large arrays holds several."""

import gc
import weakref

import numpy as np
import pytest
import scipy.sparse

import ndfold as nf

JOBS = {
    "one task": lambda x: x[:9].sum(),
    "two passes": lambda x: (x - x.mean(axis=0)).norm2(),
    "a join": lambda x: np.roll(x, 1, axis=1),
    "a list": lambda x: x[[5, 1, 5]],
    "a mask": lambda x: x[x[:, 0] > 0],
    "a sort": lambda x: np.sort(x, axis=None)[::99],
    "a median": lambda x: x.median(axis=0),
    "groups": lambda x: x.groupby(np.arange(len(x)) % 3).mean(),
    "windows": lambda x: x.rolling(5, axis=0).max(),
    "a product": lambda x: x.T @ x,
    "a search": lambda x: nf.nearest(x[:3], x, 2),
}
SPARSE_JOBS = {
    "rows": lambda s: s.sum(axis=1),
    "columns": lambda s: s.var(axis=0),
    "entries": lambda s: np.hstack([s, 2 * s]).to_scipy(),
    "unique": np.unique,
}


@pytest.fixture(autouse=True)
def no_collections():
    gc.disable()
    with nf.options(threads=2, element_threshold=2**16):
        yield
    gc.enable()


@pytest.mark.parametrize("name", JOBS)
def test_an_array_is_freed_with_its_last_name(name):
    values = np.random.default_rng(0).standard_normal((20_000, 64))
    alive = weakref.ref(values)
    nf.compute(JOBS[name](nf.asarray(values)))
    del values
    assert alive() is None


@pytest.mark.parametrize("path", ["x.npy", "x.zarr", "x.h5", "x.safetensors", "memory://letting-go/x.npy"])
def test_a_saved_array_is_freed(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    values = np.ones((20_000, 64))
    alive = weakref.ref(values)
    nf.save(nf.asarray(values) if path.endswith("npy") else {"x": nf.asarray(values)}, path, overwrite=True)
    del values
    assert alive() is None


@pytest.mark.parametrize("name", SPARSE_JOBS)
def test_a_sparse_matrix_is_freed(name):
    values = np.random.default_rng(0).random(300_000)
    matrix = scipy.sparse.csr_array((values, np.arange(300_000) % 100, np.arange(3001) * 100))
    alive = weakref.ref(values)
    nf.compute(SPARSE_JOBS[name](nf.asarray(matrix, chunks=50_000)))
    del values, matrix
    assert alive() is None
