"""Column variance of 1 GiB of float32 in zstd-compressed Zarr, against dask.array's from_zarr."""

from functools import partial

import dask.array as da
import numpy as np
import zarr

import ndfold as nf
from benchmarks.data import COLUMNS, ROWS_PER_STEP
from benchmarks.measuring import RUNS, Target, best

CHUNKS = (256, COLUMNS)  # 4 MiB
PEER_CHUNKS = (None, (4 * CHUNKS[0], COLUMNS))  # those that are stored, and four at a time
PEER_TOLERANCE = 1e-4  # the peer accumulates in float32


def compressed(data):
    """The matrix as the zarr library writes it by default."""
    source = data.matrix(1)
    path = source.with_suffix(".zarr")
    if not path.exists():
        values, draft = np.load(source, mmap_mode="r"), path.with_suffix(".partial-zarr")
        array = zarr.create_array(
            draft, shape=values.shape, dtype=values.dtype, chunks=CHUNKS, overwrite=True
        )
        for start in range(0, len(values), ROWS_PER_STEP):
            array[start : start + ROWS_PER_STEP] = values[start : start + ROWS_PER_STEP]
        draft.rename(path)
    return path


def with_ndfold(path):
    return nf.open(path).var(axis=0).compute()


def with_peer(path, chunks):
    return da.from_zarr(str(path), chunks=chunks).var(axis=0).compute()


def run(data):
    path = compressed(data)
    print(f"{nf.open(path)} in chunks of {CHUNKS}, warm page cache, best of {RUNS}, seconds")
    peers = (partial(with_peer, path, chunks) for chunks in PEER_CHUNKS)
    (seconds, result), *others = best(partial(with_ndfold, path), *peers)
    print(f"{'ndfold':<32}{seconds:8.3f}")
    for chunks, (peer_seconds, expected) in zip(PEER_CHUNKS, others, strict=True):
        np.testing.assert_allclose(result, expected, rtol=PEER_TOLERANCE, equal_nan=False)
        print(f"{f'dask, chunks of {chunks or CHUNKS}':<32}{peer_seconds:8.3f}")
    ratio = min(peer_seconds for peer_seconds, _ in others) / seconds
    return [Target("column variance of compressed Zarr, speed over dask.array", ratio, "at least", 1.5, "x")]
