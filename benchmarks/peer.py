"""dask.array, tuned by hand: each task maps its own block, and all arithmetic stays in float32."""

import dask.array as da
import numpy as np

CHUNK_MIB = (16, 128)


def mapped(path, chunk_mib):
    """A matrix in a .npy file, in blocks of whole rows."""
    whole = np.load(path, mmap_mode="r")
    rows = chunk_mib * 2**20 // whole[0].nbytes
    chunks = da.core.normalize_chunks((rows, -1), whole.shape)
    meta = np.empty((0, 0), whole.dtype)
    return da.map_blocks(_map_block, str(path), whole.offset, chunks=chunks, dtype=whole.dtype, meta=meta)


def _map_block(path, offset, block_info):
    block = block_info[None]
    (start, _), (_, columns) = block["array-location"]
    offset += start * columns * block["dtype"].itemsize
    return np.asarray(np.memmap(path, block["dtype"], "r", offset, block["chunk-shape"]))


def norm2(x):
    return da.sqrt((x * x).sum())


def entropy(x):
    return -(x * da.log(x)).sum()


def row_logsumexp(x):
    return x.map_blocks(_logsumexp_rows, drop_axis=1, meta=np.empty(0, x.dtype))


def _logsumexp_rows(block):
    peak = block.max(axis=1, keepdims=True)
    shifted = block - peak
    return peak[:, 0] + np.log(np.exp(shifted, out=shifted).sum(axis=1))


def ten_statistics(x):
    """In one graph, so each block is mapped once. logsumexp goes by rows, to need no second pass."""
    size, rows = abs(x), row_logsumexp(x)
    peak = rows.max()
    logsumexp = peak + da.log(da.exp(rows - peak).sum())
    count = (x > 0.5).map_blocks(_count, chunks=(1, 1), meta=np.empty((0, 0), np.int64)).sum()
    return (
        x.sum(),
        x.min(),
        x.max(),
        size.max(),
        size.min(),
        size.sum(),
        norm2(x),
        entropy(x),
        logsumexp,
        count,
    )


def _count(block):
    return np.full((1, 1), np.count_nonzero(block))
