"""Row statistics of 20 million float64 values in a 1e6 x 1e6 matrix, against pydata/sparse and SciPy."""

from functools import partial

import dask.array as da
import numpy as np
from scipy.sparse import csr_array
from scipy.special import entr

import ndfold as nf
from benchmarks.measuring import RUNS, Target, best, in_fresh_process, timed
from benchmarks.memory import peak_mib

SIDE = 10**6
VALUES = 20 * 10**6
STORED_FACTOR = 10  # so many times as many values are in the file
PEER_BLOCKS = 8
STATISTICS = ("norm2", "var", "entropy")


def matrix(rows, count, seed=0):
    """Values on (0, 1] at uniform positions, of which the few that coincide are summed."""
    rng = np.random.default_rng(seed)
    offsets = np.append(0, np.cumsum(rng.multinomial(count, np.full(rows, 1 / rows)))).astype(np.int32)
    made = csr_array((1 - rng.random(count), rng.integers(0, SIDE, count, np.int32), offsets), (rows, SIDE))
    made.sum_duplicates()
    return made


def with_scipy(name, m):
    def row_sums(values):
        return csr_array((values, m.indices, m.indptr), m.shape).sum(axis=1)

    if name == "entropy":
        return -row_sums(m.data * np.log(m.data))
    squares = row_sums(m.data * m.data)
    return np.sqrt(squares) if name == "norm2" else squares / SIDE - (row_sums(m.data) / SIDE) ** 2


def with_pydata(name, x):
    """Its own `var` would densify. Functions of one array spare it from matching coordinates."""
    if name == "entropy":
        return entr(x).sum(axis=1).todense()
    squares = np.square(x).sum(axis=1).todense()
    return np.sqrt(squares) if name == "norm2" else squares / SIDE - (x.sum(axis=1).todense() / SIDE) ** 2


def with_dask(name, blocks):
    return blocks.map_blocks(partial(with_pydata, name), drop_axis=1, meta=np.empty(0)).compute()


def with_ndfold(name, x):
    return getattr(x, name)(axis=1).compute()


def in_memory(data):
    m = matrix(data.scaled(SIDE), data.scaled(VALUES))
    ours = nf.asarray(m)
    theirs = ours.to_sparse()
    blocks = da.from_array(theirs, (-(-m.shape[0] // PEER_BLOCKS), -1), name=False, asarray=False).persist()
    contenders = {
        "ndfold": (with_ndfold, ours),
        "SciPy CSR": (with_scipy, m),
        "pydata/sparse": (with_pydata, theirs),
        "under dask": (with_dask, blocks),
    }
    print(f"{m.nnz:,} values in {m.shape}, best of {RUNS}, seconds")
    print(" " * 12, *(f"{label:>14}" for label in contenders))
    targets = []
    for name in STATISTICS:
        runs = best(*(partial(function, name, x) for function, x in contenders.values()))
        (seconds, by_hand, *peers), (result, *others) = zip(*runs, strict=True)
        for other in others:
            np.testing.assert_allclose(result, other, rtol=1e-9, equal_nan=False)
        print(f"{'row ' + name:<12}", *(f"{each:14.3f}" for each, _ in runs), flush=True)
        targets += [
            Target(f"sparse row {name}, speed over pydata/sparse", min(peers) / seconds, "at least", 3, "x"),
            Target(f"sparse row {name}, time over SciPy CSR", seconds / by_hand, "under", 2, "x"),
        ]
    return targets


def bands(data):
    """The larger matrix, some rows at a time."""
    rows = data.scaled(SIDE // STORED_FACTOR)
    return (matrix(rows, data.scaled(VALUES), seed) for seed in range(STORED_FACTOR))


def stored(data):
    rows = data.scaled(SIDE // STORED_FACTOR)
    path = data.folder / f"sparse-{rows * STORED_FACTOR}x{SIDE}.zarr"
    if not path.exists():
        data.folder.mkdir(parents=True, exist_ok=True)
        x = nf.coo(np.empty(0), [], (rows * STORED_FACTOR, SIDE))
        for number, band in enumerate(bands(data)):
            x[number * rows : (number + 1) * rows] = band
        nf.save(x, path)
    return path


def from_file(path):
    x = nf.open(path)
    seconds, results = timed(nf.compute, *(getattr(x, name)(axis=1) for name in STATISTICS))
    return x.nnz, seconds, results, peak_mib()


def out_of_core(data):
    count, seconds, results, peak = in_fresh_process(from_file, stored(data))
    expected = np.hstack([[with_scipy(name, band) for name in STATISTICS] for band in bands(data)])
    np.testing.assert_allclose(results, expected, rtol=1e-9, equal_nan=False)
    job = f"three row statistics of {count:,} values in Zarr"
    print(f"{job}: {seconds:.2f} s, {peak:.0f} MiB resident")
    return [Target(f"peak resident memory of {job}", peak, "under", 500, " MiB")]


def run(data):
    return in_memory(data) + out_of_core(data)
