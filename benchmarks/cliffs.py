"""Awkward dtypes, shapes and values, 256 MiB in memory, against the faster of NumPy and tuned dask.array."""

import dask.array as da
import ml_dtypes
import numpy as np

import ndfold as nf
from benchmarks.measuring import RUNS, Target, best
from benchmarks.peer import CHUNK_MIB

NBYTES = 2**28


def widened(x):
    """In bfloat16 itself the peers' sums are wrong, and slower."""
    return x.astype("f4") if x.dtype == ml_dtypes.bfloat16 else x


def reductions(axis=None, key=..., skipna=False):
    """A sum, a maximum and a variance, each as ndfold and as its peers spell it."""
    for name in "sum", "max", "var":
        yield (
            name,
            lambda x, name=name: getattr(nf, name)(x[key], axis, skipna=skipna).compute(),
            lambda x, name=name: np.asarray(getattr(np, "nan" * skipna + name)(widened(x)[key], axis)),
        )


def axpy(out):
    def theirs(x):
        if isinstance(x, da.Array):
            da.store(2.5 * x[0] + x[1], out, lock=False)
            return out
        return np.add(np.multiply(x[0], 2.5, out=out), x[1], out=out)

    yield "a * x + y", lambda x: nf.add(2.5 * x[0], x[1], out=out), theirs


def cases(data):
    """Each case's name, array and jobs."""
    rows = data.scaled(NBYTES // 4 // 4096) // 2 * 2
    base = np.random.default_rng(0).random((rows, 4096), np.float32)
    flat, long = base.ravel(), min(10**7, base.size // 2)
    yield "float64", base[: rows // 2].astype("f8"), reductions()
    yield "bfloat16", np.tile(base.astype(ml_dtypes.bfloat16), (2, 1)), reductions()
    yield "int8", np.tile((base * 100).astype("i1"), (4, 1)), reductions()
    yield "rows of 3", flat[: flat.size // 3 * 3].reshape(-1, 3), reductions(1)
    yield "columns of 3", flat[: flat.size // 3 * 3].reshape(-1, 3), reductions(0)
    yield "columns of 10", flat[: flat.size // 10 * 10].reshape(-1, 10), reductions(0)
    yield "rows of 64", flat.reshape(-1, 64), reductions(1)
    yield "rows of 10 million", flat[: flat.size // long * long].reshape(-1, long), reductions(1)
    yield "Fortran order", base.T, reductions(1)
    yield "a middle axis", base.reshape(rows, 64, 64), reductions(1)
    yield "steps of 2", base, reductions(key=np.s_[:, ::2])
    yield "skipna", np.where(base < 0.1, np.nan, base), reductions(skipna=True)
    yield "all NaN", np.full_like(base, np.nan), reductions()
    yield "subnormals", base * np.float32(1e-39), reductions()
    yield "into a buffer", base.reshape(2, -1), axpy(np.empty(base.size // 2, np.float32))


def chunked(values, mib):
    """In whole runs of memory, with no copy and no hashing."""
    slowest = int(np.argmax(values.strides)) if values.shape[np.argmax(values.strides)] > 8 else 1
    length = max(mib * 2**20 * values.shape[slowest] // values.nbytes, 1)
    chunks = da.core.normalize_chunks({slowest: length}, values.shape)

    def block(block_info):
        return values[tuple(slice(*span) for span in block_info[None]["array-location"])]

    return da.map_blocks(block, chunks=chunks, meta=values[(slice(0),) * values.ndim], name="block")


def run(data):
    print(f"{'':<30}{'ndfold':>8}{'NumPy':>9}{'dask':>9}{'ratio':>8}   seconds, best of {RUNS}")
    ratios = []
    for case, values, jobs in cases(data):
        arrays = [values, *(chunked(values, mib) for mib in CHUNK_MIB)]
        for name, ours, theirs in jobs:
            calls = [(ours, nf.asarray(values)), *((theirs, x) for x in arrays)]
            seconds, alone, *shared = (s for s, _ in best(*(lambda f=f, x=x: f(x) for f, x in calls)))
            ratios.append(min(alone, *shared) / seconds)
            times = f"{seconds:8.3f} {alone:8.3f} {min(shared):8.3f}"
            print(f"{case + ', ' + name:<30}{times} {ratios[-1]:6.2f}x", flush=True)
    return [Target("speed on awkward data over the faster peer, worst case", min(ratios), "at least", 1, "x")]
