"""Jobs as a new user would write them from the manual, on 256 MiB from a file."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import ndfold as nf
from benchmarks.breadth_sides import GIBIBYTES, mapped, row_by_row, sides, signed, with_gaps


def haversine(points):
    """From one place to each (latitude, longitude), in radians."""
    lat, lon = points[:, 0], points[:, 1]
    a = np.sin((lat - 0.9) / 2) ** 2 + np.cos(lat) * 0.62161 * np.sin((lon - 0.1) / 2) ** 2
    return 12742 * np.arcsin(np.sqrt(a))


def imputed(x):
    return np.where(np.isnan(x), np.nanmean(x, axis=0), x)


def rescaled(x):
    low, high = x.min(axis=0), x.max(axis=0)
    return (x - low) / (high - low)


def skewness(x):
    z = (x - x.mean(axis=0)) / x.std(axis=0)
    return (z * z * z).mean(axis=0)


def without_outliers(x):
    y = x.copy()
    y[abs(y) > 3.5] = 0
    return y


def grey(images):
    return (images * np.array([0.299, 0.587, 0.114], np.float32)).sum(axis=-1)


def total_variation(x):
    return abs(np.diff(x, axis=0)).sum() + abs(np.diff(x, axis=1)).sum()


def drawdown(x):
    prices = np.cumsum(x, axis=1)
    return (np.maximum.accumulate(prices, axis=1) - prices).max(axis=1)


def blurred(x):
    shifts = [(i, j) for i in range(3) for j in range(3)]
    return sum(x[i : i + len(x) - 2, j : j + x.shape[1] - 2] for i, j in shifts) / 9


def jobs(data):
    positive, values, gaps = data.matrix(GIBIBYTES), signed(data), with_gaps(data)
    points = data.derived("points", positive, lambda x: x.reshape(-1, 2))
    table = data.derived("table", positive, lambda x: x.reshape(-1, 16))
    images = data.derived(
        "images", positive, lambda x: (x[:, :3072] * 255).astype("u1").reshape(-1, 32, 32, 3)
    )
    codes = data.derived("codes", positive, lambda x: (x * 255).astype("u1"))
    palette, edges = np.linspace(0, 1, 256, dtype="f4") ** 2, np.linspace(0, 1, 11)
    rows, rng = len(mapped(positive)), np.random.default_rng(0)
    some_rows, some_columns = (np.flatnonzero(rng.random(n) < 0.5) for n in mapped(positive).shape)
    return {
        "distances on the globe": row_by_row(haversine, points),
        "gaps filled with column means": sides(imputed, gaps),
        "np.nan_to_num": row_by_row(np.nan_to_num, gaps),
        "columns scaled from 0 to 1": sides(rescaled, positive),
        "skewness of columns": sides(lambda x: skewness(x * x), positive),
        "outliers set to 0": row_by_row(without_outliers, values),
        "decibels": row_by_row(lambda x: 20 * np.log10(x), positive),
        "np.arctan2 of two files": row_by_row(np.arctan2, values, positive),
        "np.hypot of two files": row_by_row(np.hypot, values, positive),
        "softplus by np.logaddexp": row_by_row(lambda x: np.logaddexp(0, x), values),
        "np.round to 2 places": row_by_row(lambda x: np.round(x, 2), values),
        "angles wrapped by %": row_by_row(lambda x: x % 1.5, values),
        "images to grey": row_by_row(
            grey, images, theirs=lambda x: x @ np.array([0.299, 0.587, 0.114], "f4")
        ),
        "means of each channel": sides(lambda x: x.mean(axis=(0, 1, 2)), images),
        "a palette looked up": row_by_row(lambda x: nf.asarray(palette)[x], codes, theirs=palette.take),
        "np.digitize": row_by_row(lambda x: np.digitize(x, edges), positive),
        "np.isin": row_by_row(lambda x: np.isin(x, [3, 7, 200]), codes),
        "np.argwhere of rare values": sides(lambda x: np.argwhere(x > 0.9999), positive),
        "a table's rows by two conditions": sides(lambda x: x[(x[:, 0] > 0.5) & (x[:, 3] < 0.2)], table),
        "the ratio of two columns": row_by_row(lambda x: x[:, 2] / x[:, 5], table),
        "total variation": sides(total_variation, positive),
        "the largest drawdown": row_by_row(drawdown, values),
        "a 3 x 3 blur": sides(
            lambda x: sliding_window_view(x, (3, 3)).mean(axis=(2, 3)), positive, theirs=blurred
        ),
        "np.einsum of rows": row_by_row(lambda x, y: np.einsum("ij,ij->i", x, y), values, positive),
        "np.pad by the edges": sides(lambda x: np.pad(x, 3, mode="edge"), positive),
        "rows and columns by np.ix_": sides(
            lambda x: x[np.ix_(some_rows, some_columns)],
            positive,
            on_dask=lambda x: x[some_rows][:, some_columns],
        ),
        "energies of overlapping frames": row_by_row(
            lambda x: (sliding_window_view(x, 256, axis=1)[:, ::128] ** 2).sum(axis=2), values
        ),
        "one column": sides(lambda x: x[:, 7], positive),
        "the last 100 rows": sides(lambda x: x[max(rows - 100, 0) :].mean(axis=0), positive),
    }
