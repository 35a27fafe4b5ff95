"""examples/single_cell.py on an .h5ad file of 40 million counts, beside h5py, SciPy and scikit-learn."""

import h5py
import numpy as np
from scipy import sparse
from sklearn.utils.sparsefuncs import inplace_row_scale, mean_variance_axis

from benchmarks.measuring import RUNS, Target, best
from examples.single_cell import cluster_means

CELLS, GENES, CLUSTERS = 40_000, 20_000, 12
MIN_GENES, MIN_CELLS, TOP = 200, 3, 2000
CELLS_PER_STEP = 1000


def written(data):
    """Poisson counts, whose rates vary widely by cell, by gene and by cluster. Some fail each filter."""
    cells = max(data.scaled(CELLS), 100)
    path = data.folder / f"cells-{cells}x{GENES}.h5ad"
    if path.exists():
        return path
    from anndata.io import write_elem  # only now: they are slow to import
    from pandas import Categorical

    rng = np.random.default_rng(0)
    rates = np.exp(rng.normal(-5.5, 2.4, GENES) + rng.normal(0, 0.4, (CLUSTERS, GENES)))
    labels, depths = rng.integers(0, CLUSTERS, cells), rng.lognormal(0, 0.9, (cells, 1))
    steps = (slice(start, start + CELLS_PER_STEP) for start in range(0, cells, CELLS_PER_STEP))
    counts = [
        sparse.csr_matrix(rng.poisson(rates[labels[each]] * depths[each]), dtype="f4") for each in steps
    ]
    data.folder.mkdir(parents=True, exist_ok=True)
    with h5py.File(draft := path.with_suffix(".partial"), "w") as file:
        write_elem(file, "X", sparse.vstack(counts, "csr"))
        write_elem(file.create_group("obs"), "cluster", Categorical(labels))
    return draft.replace(path)


def with_scipy(path):
    """In memory, and in place wherever that can be."""
    with h5py.File(path) as file:
        parts, labels = (
            (file["X"][name][:] for name in ("data", "indices", "indptr")),
            file["obs/cluster/codes"][:],
        )
        counts = sparse.csr_array(tuple(parts), tuple(file["X"].attrs["shape"]))
    counts.eliminate_zeros()
    cells = np.flatnonzero(np.diff(counts.indptr) >= MIN_GENES)
    genes = np.flatnonzero(np.bincount(counts.indices, minlength=counts.shape[1]) >= MIN_CELLS)
    counts, labels = counts[cells][:, genes], labels[cells]
    inplace_row_scale(counts, 1e4 / np.maximum(counts.sum(axis=1), 1))
    np.log1p(counts.data, out=counts.data)
    mean, variance = mean_variance_axis(counts, 0)
    variable = np.sort(np.argsort(-variance / np.where(mean > 0, mean, 1), stable=True)[:TOP])
    members = sparse.csr_array((np.ones(len(cells), "f4"), (labels, np.arange(len(cells), dtype="i4"))))
    return genes[variable], (members @ counts[:, variable]).toarray() / np.bincount(labels)[:, None]


def run(data):
    path = written(data)
    calls = lambda: cluster_means(path, "cluster", MIN_GENES, MIN_CELLS, TOP), lambda: with_scipy(path)
    (ours, (genes, means)), (theirs, (their_genes, their_means)) = best(*calls)
    # The peer's variances are float32, so genes at the very edge of the list may differ.
    shared, own, other = np.intersect1d(genes, their_genes, return_indices=True)
    assert len(shared) >= 0.99 * len(genes)
    np.testing.assert_allclose(means[:, own], their_means[:, other], rtol=1e-3)
    print(f"{path.stat().st_size / 2**20:.0f} MiB, best of {RUNS}: ndfold {ours:.3f} s, SciPy {theirs:.3f} s")
    return [Target("single-cell example, speed over SciPy", theirs / ours, "at least", 2, "x")]
