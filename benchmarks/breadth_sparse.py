"""Work on a CSR matrix of 10 million float64 values in memory, beside SciPy."""

import numpy as np
from scipy import sparse
from sklearn.metrics.pairwise import euclidean_distances
from sklearn.utils.sparsefuncs import mean_variance_axis

import ndfold as nf

ROWS = 200_000
COLUMNS = 20_000
PER_ROW = 50
WIDTH = 16  # of the dense side of a product


def matrix(rows, rng):
    """Values on (0, 1] in uniform columns, of which the few that coincide are summed."""
    count = rows * PER_ROW
    offsets = np.arange(0, count + 1, PER_ROW, dtype=np.int32)
    columns = rng.integers(0, COLUMNS, count, np.int32)
    made = sparse.csr_array((1 - rng.random(count), columns, offsets), (rows, COLUMNS))
    made.sum_duplicates()
    return made


def squared(m):
    return sparse.csr_array((m.data * m.data, m.indices, m.indptr), m.shape)


def jobs(data):
    rng = np.random.default_rng(0)
    rows = data.scaled(ROWS)
    m = matrix(rows, rng)
    s = nf.asarray(m)
    tall, q, vector = rng.random((rows, WIDTH)), rng.random((COLUMNS, WIDTH)), rng.random(COLUMNS)
    mean = m.mean(axis=0)
    some_rows, some_columns = rng.integers(0, rows, rows // 10 + 1), rng.permutation(COLUMNS)[: COLUMNS // 10]
    row_mask, column_mask = rng.random(rows) < 0.5, rng.random(COLUMNS) < 0.5

    def chosen(key):
        return lambda: s[key].to_scipy("csr"), {"SciPy": lambda: m[key]}

    return {
        "sparse column sums": (lambda: s.sum(axis=0).compute(), {"SciPy": lambda: m.sum(axis=0)}),
        "sparse column means": (
            lambda: s.mean(axis=0).compute(),
            {"SciPy": lambda: m.sum(axis=0) / rows},
        ),
        "sparse column variances": (
            lambda: s.var(axis=0).compute(),
            {
                "SciPy": lambda: squared(m).sum(axis=0) / rows - (m.sum(axis=0) / rows) ** 2,
                "scikit-learn": lambda: mean_variance_axis(m, 0)[1],
            },
        ),
        "sparse s.T @ dense": (lambda: (s.T @ tall).compute(), {"SciPy": lambda: m.T @ tall}),
        "sparse rows by a list": chosen(np.s_[some_rows]),
        "sparse rows by a mask": chosen(np.s_[row_mask]),
        "sparse columns by a list": chosen(np.s_[:, some_columns]),
        "sparse columns by a mask": chosen(np.s_[:, column_mask]),
        "sparse concat": (
            lambda: nf.concat([s, s]).to_scipy("csr"),
            {"SciPy": lambda: sparse.vstack([m, m], "csr")},
        ),
        "sparse distances to a vector": (
            lambda: nf.euclidean_distance(s, vector, axis=1).compute(),
            {
                "SciPy": lambda: np.sqrt(squared(m).sum(axis=1) - 2 * (m @ vector) + vector @ vector),
                "scikit-learn": lambda: euclidean_distances(m, vector[None]),
            },
        ),
        "sparse (s - mean) @ q": (lambda: ((s - mean) @ q).compute(), {"SciPy": lambda: m @ q - mean @ q}),
    }
