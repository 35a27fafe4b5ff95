"""Groups, windows, prefixes and neighbours of 256 MiB from a file. The topic `forms` has more of them."""

from functools import partial

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import ndfold as nf
from benchmarks import forms
from benchmarks.breadth_sides import GIBIBYTES, by_ndfold, by_numpy, mapped, row_by_row, sides, with_gaps


def beside_libraries(path, ours, peers):
    calls = {name: partial(by_numpy, peer, [path]) for name, peer in peers.items()}
    return partial(by_ndfold, ours, [path]), calls


def laplacian(x):
    return x[:-2, 1:-1] + x[2:, 1:-1] + x[1:-1, :-2] + x[1:-1, 2:] - 4 * x[1:-1, 1:-1]


def jobs(data):
    matrix = data.matrix(GIBIBYTES)
    rows, rng = len(mapped(matrix)), np.random.default_rng(0)
    bins = data.derived("bins", matrix, lambda x: (x.ravel() * 4999).astype("int32"))
    taps = rng.random(5, np.float32)
    return {
        "means of 300 classes": beside_libraries(
            matrix, *forms.grouped("mean", rng.permutation(rows) % 300, 0)
        ),
        "maxima of every 30 rows": beside_libraries(matrix, *forms.grouped("max", np.arange(rows) // 30, 0)),
        "np.bincount": sides(partial(np.bincount, minlength=5000), bins),
        "rolling mean of 30 rows": beside_libraries(matrix, *forms.rolling("mean", min(30, rows), 0)),
        "rolling std along rows": beside_libraries(matrix, *forms.rolling("std", 31, 1)),
        "ffill of columns": beside_libraries(with_gaps(data), *forms.filling(0)),
        "np.cumsum of columns": sides(lambda x: np.cumsum(x, axis=0), matrix),
        "np.maximum.accumulate of rows": row_by_row(lambda x: np.maximum.accumulate(x, axis=1), matrix),
        "np.diff of columns": sides(lambda x: np.diff(x, axis=0), matrix),
        "np.gradient of rows": row_by_row(lambda x: np.gradient(x, axis=1), matrix),
        "a five-point stencil": sides(laplacian, matrix),
        "a filter of five taps": row_by_row(
            lambda x: nf.vecdot(nf.sliding_window_view(x, 5, axis=1), taps),
            matrix,
            theirs=lambda x: np.einsum("ijk,k", sliding_window_view(x, 5, axis=1), taps),
        ),
    }
