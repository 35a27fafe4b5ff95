"""Jobs on a file of 4 MiB, where planning and scheduling are much of ndfold's time."""

import numpy as np

from benchmarks.breadth_losses import softmax
from benchmarks.breadth_sides import row_by_row, sides


def jobs(data):
    path = data.matrix(2**-8)
    return {
        "4 MiB: sum": sides(np.sum, path),
        "4 MiB: std of columns": sides(lambda x: x.std(axis=0), path),
        "4 MiB: softmax": row_by_row(lambda x: x.softmax(), path, theirs=softmax),
        "4 MiB: standardised columns": sides(lambda x: (x - x.mean(axis=0)) / x.std(axis=0), path),
        "4 MiB: cumsum of rows": sides(lambda x: np.cumsum(x, axis=1), path),
    }
