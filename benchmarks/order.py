"""The exact median of a 2 GiB file against NumPy's in memory, and a cosine search against dask.array."""

from functools import partial

import dask
import numpy as np

import ndfold as nf
from benchmarks import peer
from benchmarks.data import row_blocks
from benchmarks.measuring import RUNS, Target, best, in_fresh_process
from benchmarks.memory import peak_mib

ROWS, WIDTH, K = 1_000_000, 384, 10
PEER_TOLERANCE = 1e-5  # the peer accumulates in float32


def median(path):
    return nf.open(path).median().compute()


def median_and_peak(path):
    return median(path), peak_mib()


def run_median(data):
    path = data.matrix(2)
    job = f"the median of {path.stat().st_size / 2**20:,.0f} MiB"
    alone, peak = in_fresh_process(median_and_peak, path)
    (seconds, result), (numpy_seconds, expected) = best(
        partial(median, path), partial(np.median, np.load(path))
    )
    np.testing.assert_array_equal([alone, result], expected)
    print(f"{job} of float32, warm page cache, best of {RUNS}, seconds")
    print(f"{'ndfold, from the file':<32}{seconds:8.3f}, {peak:.0f} MiB resident")
    print(f"{'np.median, in memory':<32}{numpy_seconds:8.3f}", flush=True)
    return [
        Target(f"peak resident memory of {job}", peak, "under", 400, " MiB"),
        Target(f"{job}, speed over np.median in memory", numpy_seconds / seconds, "at least", 2, "x"),
    ]


def embeddings(data):
    rows = max(data.scaled(ROWS), K)
    path = data.folder / f"normal-{rows}x{WIDTH}.npy"
    if not path.exists():
        draft, rng = path.with_suffix(".partial"), np.random.default_rng(0)
        values = np.lib.format.open_memmap(draft, "w+", np.float32, (rows, WIDTH))
        for block in row_blocks(values):
            rng.standard_normal(dtype=np.float32, out=block)
        values.flush()
        draft.replace(path)
    return path


def with_ndfold(path, query):
    return nf.compute(*nf.cosine_similarity(nf.open(path), query, axis=-1).top_k(K))


def by_array_operations(x, query):
    return (x @ query) / (np.sqrt((x * x).sum(axis=1)) * np.linalg.norm(query))


def by_map_blocks(x, query):
    """One task for each block, and no temporary of its size."""
    return x.map_blocks(_cosines, query / np.linalg.norm(query), drop_axis=1, meta=np.empty(0, x.dtype))


def _cosines(block, unit):
    return np.vecdot(block, unit) / np.sqrt(np.vecdot(block, block))


def with_peer(cosines, path, query, chunk_mib):
    similarities = cosines(peer.mapped(path, chunk_mib), query)
    return dask.compute(similarities.topk(K), similarities.argtopk(K))


def run_search(data):
    path, query = embeddings(data), np.random.default_rng(1).standard_normal(WIDTH, np.float32)
    peers = {
        f"dask, {way}, {n} MiB": partial(with_peer, cosines, path, query, n)
        for way, cosines in (("operations", by_array_operations), ("map_blocks", by_map_blocks))
        for n in peer.CHUNK_MIB
    }
    (seconds, (values, rows)), *others = best(partial(with_ndfold, path, query), *peers.values())
    print(f"cosine top-{K} of {nf.open(path)}, warm page cache, best of {RUNS}, seconds")
    print(f"{'ndfold':<32}{seconds:8.3f}")
    for name, (peer_seconds, (peer_values, peer_rows)) in zip(peers, others, strict=True):
        np.testing.assert_allclose(values, peer_values, rtol=PEER_TOLERANCE, equal_nan=False)
        np.testing.assert_array_equal(rows, peer_rows)
        print(f"{name:<32}{peer_seconds:8.3f}")
    ratio = min(peer_seconds for peer_seconds, _ in others) / seconds
    return [Target(f"cosine top-{K}, speed over tuned dask.array", ratio, "at least", 3, "x")]


def run(data):
    return run_median(data) + run_search(data)
