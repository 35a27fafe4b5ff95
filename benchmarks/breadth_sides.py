"""A job's sides: ndfold on files, and NumPy and dask.array on memory maps of them.

Each side's time includes opening the files, and making the result.
"""

from functools import partial

import dask
import dask.array as da
import numpy as np

import ndfold as nf

GIBIBYTES = 0.25
BLOCK_BYTES = 2**22


def mapped(path):
    return np.asarray(np.load(path, mmap_mode="r"))


def in_blocks(path):
    """A dask array of whole rows. `from_array` would copy the whole map first."""
    x = mapped(path)
    rows, name = max(BLOCK_BYTES // x[0].nbytes, 1), f"rows-{path.stem}"
    blocks = {
        (name, k) + (0,) * (x.ndim - 1): x[start : start + rows]
        for k, start in enumerate(range(0, len(x), rows))
    }
    return da.Array(blocks, name, (tuple(map(len, blocks.values())), *((n,) for n in x.shape[1:])), x.dtype)


def by_ndfold(function, paths):
    return nf.compute(function(*map(nf.open, paths)))[0]


def by_numpy(function, paths):
    """A view of the map has read nothing yet, so it is copied."""
    result = function(*map(mapped, paths))
    return result.copy() if isinstance(result, np.ndarray) and not result.flags.writeable else result


def by_dask(function, paths):
    return dask.compute(function(*map(in_blocks, paths)), scheduler="threads")[0]


def sides(ours, *paths, theirs=None, on_dask=None):
    """Our call, and the peers' by name. The peers' functions are ours, unless others are given."""
    theirs = theirs or ours
    peers = {
        "NumPy": partial(by_numpy, theirs, paths),
        "dask.array": partial(by_dask, on_dask or theirs, paths),
    }
    return partial(by_ndfold, ours, paths), peers


def row_by_row(ours, *paths, theirs=None):
    """For work within rows, of which dask.array is quickest with one task for each block."""
    theirs = theirs or ours

    def on_dask(*arrays):
        sample = theirs(*(mapped(path)[:1] for path in paths))
        indexed = (each for x in arrays for each in (x, "ijkl"[: x.ndim]))
        others = dict(zip("wxyz", sample.shape[1:], strict=False))
        return da.blockwise(theirs, ("i", *others), *indexed, new_axes=others, concatenate=True, meta=sample)

    return sides(ours, *paths, theirs=theirs, on_dask=on_dask)


def signed(data):
    """The path of a matrix that is uniform between -4 and 4."""
    return data.derived("signed", data.matrix(GIBIBYTES), lambda x: 8 * x - 4)


def with_gaps(data):
    """The path of a matrix of which a fifth is NaN."""
    return data.derived("gaps", data.matrix(GIBIBYTES), lambda x: np.where(x < 0.2, np.nan, x))
