"""Plain reductions and statistics of 256 MiB from a file, by ndfold's names and by NumPy's."""

import numpy as np

import ndfold as nf
from benchmarks.breadth_sides import GIBIBYTES, row_by_row, sides, signed, with_gaps
from benchmarks.data import COLUMNS


def summary(x):
    return x.min(), x.max(), x.mean(), x.std(), (x == 0).sum()


def described(x):
    found = nf.describe(x)
    return tuple(found[name] for name in ("min", "max", "mean", "std", "zeros"))


def jobs(data):
    positive, values, gaps = data.matrix(GIBIBYTES), signed(data), with_gaps(data)
    integers = data.derived("int32", positive, lambda x: (2e9 * x - 1e9).astype("i4"))
    query = np.random.default_rng(0).random(COLUMNS, np.float32)

    def cosines(x):
        return np.vecdot(x, query) / np.sqrt(np.vecdot(x, x) * np.vecdot(query, query))

    return {
        "means of columns": sides(lambda x: x.mean(axis=0), positive),
        "np.std of columns": sides(lambda x: np.std(x, axis=0), positive),
        "np.nanmean of columns": sides(lambda x: np.nanmean(x, axis=0), gaps),
        "np.argmax of rows": row_by_row(lambda x: np.argmax(x, axis=1), values),
        "np.ptp of columns": sides(lambda x: np.ptp(x, axis=0), values),
        "sum of int32": sides(lambda x: x.sum(), integers),
        "the share above a threshold": sides(lambda x: (x > 0.9).mean(), positive),
        "np.isnan(x).any()": sides(lambda x: np.isnan(x).any(), values),
        "mean of the positive values": sides(lambda x: x[x > 0].mean(), values),
        "np.average of rows, with weights": row_by_row(lambda x: np.average(x, 1, query), positive),
        "np.linalg.norm of rows": row_by_row(lambda x: np.linalg.norm(x, axis=1), values),
        "cosines to a query": row_by_row(
            lambda x: nf.cosine_similarity(x, query, axis=1), values, theirs=cosines
        ),
        "standardised columns": sides(lambda x: (x - x.mean(axis=0)) / x.std(axis=0), positive),
        "np.histogram": sides(lambda x: np.histogram(x, 100, (-4, 4))[0], values),
        "np.allclose of two files": sides(lambda x, y: np.allclose(8 * x - 4, y), positive, values),
        "describe": sides(described, values, theirs=summary),
    }
