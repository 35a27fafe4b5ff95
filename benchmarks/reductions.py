"""Six jobs on a 1 GiB float32 file, against tuned dask.array. Both times include opening and planning."""

from functools import partial
from statistics import geometric_mean

import dask
import numpy as np

import ndfold as nf
from benchmarks import peer
from benchmarks.measuring import RUNS, Target, best

PEER_TOLERANCE = 1e-4  # the peer accumulates in float32


def ten_statistics(x):
    extremes = x.min(), x.max(), x.absmax(), x.absmin()
    return x.sum(), *extremes, x.abssum(), x.norm2(), x.entropy(), x.logsumexp(), x.match_condition("gt", 0.5)


# ndfold's expression, and the peer's.
JOBS = {
    "sum": (nf.sum, lambda x: x.sum()),
    "norm2": (nf.norm2, peer.norm2),
    "entropy": (nf.entropy, peer.entropy),
    "row logsumexp": (lambda x: x.logsumexp(axis=-1), peer.row_logsumexp),
    "column variance": (lambda x: x.var(axis=0), lambda x: x.var(axis=0)),
    "ten statistics": (ten_statistics, peer.ten_statistics),
}


def with_ndfold(job, path):
    return nf.compute(job(nf.open(path)))


def with_peer(job, path, chunk_mib):
    return dask.compute(job(peer.mapped(path, chunk_mib)))


def run(data, target=4.5):
    path = data.matrix(1)
    print(
        f"{nf.open(path)}, {path.stat().st_size / 2**20:,.0f} MiB, warm page cache, best of {RUNS}, seconds"
    )
    print(f"{'':<16}{'ndfold':>8}", *(f"{f'dask {n} MiB':>13}" for n in peer.CHUNK_MIB), f"{'ratio':>8}")
    ratios = []
    for name, (ours, theirs) in JOBS.items():
        peers = (partial(with_peer, theirs, path, n) for n in peer.CHUNK_MIB)
        (seconds, result), *others = best(partial(with_ndfold, ours, path), *peers)
        peer_seconds, peer_results = zip(*others, strict=True)
        for expected in peer_results:
            np.testing.assert_allclose(result, expected, rtol=PEER_TOLERANCE, equal_nan=False, err_msg=name)
        ratios.append(min(peer_seconds) / seconds)
        print(
            f"{name:<16}{seconds:8.3f}",
            *(f"{s:13.3f}" for s in peer_seconds),
            f"{ratios[-1]:7.2f}x",
            flush=True,
        )
    return [
        Target(
            "speed over tuned dask.array, geometric mean", geometric_mean(ratios), "at least", target, "x"
        ),
        Target("speed over tuned dask.array, worst job", min(ratios), "at least", 1, "x"),
    ]
