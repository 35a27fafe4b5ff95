"""Order statistics, sorting and counting of a file, in NumPy's spelling."""

from functools import partial

import numpy as np

from benchmarks.breadth_sides import by_ndfold, by_numpy, row_by_row, sides


def both(job, path):
    """dask.array is no peer here: it has no sort, estimates percentiles, and has a quadratic `unique`."""
    return partial(by_ndfold, job, [path]), {"NumPy": partial(by_numpy, job, [path])}


def jobs(data):
    matrix = data.matrix(0.25)
    tokens = data.derived("tokens", matrix, lambda x: (x.ravel() * 50_000).astype("uint16"))
    vector = data.derived("short-vector", matrix, lambda x: x.ravel()[: x.size // 4])
    return {
        "medians of columns": sides(lambda x: np.median(x, axis=0), matrix),
        "medians of rows": row_by_row(lambda x: np.median(x, axis=1), matrix),
        "a percentile of all": both(lambda x: np.percentile(x, 99), matrix),
        "sorting rows": row_by_row(lambda x: np.sort(x, axis=1), matrix),
        "sorting columns": both(lambda x: np.sort(x, axis=0), matrix),
        "sorting a vector": both(np.sort, vector),
        "a stable argsort of a vector": both(lambda x: np.argsort(x, stable=True), vector),
        "101 percentiles of a vector": both(lambda x: np.percentile(x, np.arange(101)), vector),
        "unique of a vector of floats": both(np.unique, vector),
        "unique with counts of uint16": both(lambda x: np.unique(x, return_counts=True), tokens),
    }
