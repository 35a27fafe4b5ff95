"""Saving Zarr, against dask.array with files of the same size; and appending, as the array grows."""

import shutil
import tempfile
from functools import partial
from pathlib import Path

import dask.array as da
import numpy as np
import zarr

import ndfold as nf
from benchmarks.hdf5 import MAP, temperatures
from benchmarks.measuring import Target, fastest, in_fresh_process, timed
from benchmarks.memory import peak_mib

DAYS = 365  # 361 MiB
SERIES = (45, 60)  # the places in a chunk of time series, which then has 3.8 MiB
SMALL, SHARD = (1, 180, 180), (32, *MAP)
RUNS = 3
PEER_BLOCKS = (1, 16)  # so many maps
CODEC = zarr.codecs.ZstdCodec(level=0, checksum=True)  # which ndfold writes
MEMORY_LIMIT = "256MiB"
BATCH, APPENDS = (64, 1024), 30


def maps(data, days):
    days = data.scaled(days)
    if not (path := data.folder / f"maps-{days}.zarr").exists():
        layout = {"shape": (days, *MAP), "dtype": "float32", "chunks": (1, *MAP), "overwrite": True}
        array = zarr.create_array(draft := path.with_suffix(".partial-zarr"), **layout)
        for day, values in enumerate(temperatures(days)):
            array[day] = values
        draft.rename(path)
    return path


def with_ndfold(source, target, layout):
    nf.save(nf.open(source), target, **layout)


def with_dask(source, target, layout, block):
    x = da.from_zarr(str(source), chunks=(block, *MAP))
    array = zarr.create_array(target, shape=x.shape, dtype=x.dtype, compressors=CODEC, **layout)
    # A task writes whole files, and no less than it reads.
    file = array.shards or array.chunks
    da.store(x if file == SMALL else x.rechunk(file), array, lock=False)


def check(source, target):
    expected, found = (zarr.open_array(each, mode="r") for each in (source, target))
    for place in np.s_[::91], np.s_[:, 50, 700:]:
        np.testing.assert_array_equal(found[place], expected[place], strict=True)


def compared(source, folder, layout):
    """Our seconds, and the peer's with the better of its blocks. Every run has a new target."""
    targets, sizes = (Path(folder, f"{n}.zarr") for n in range(100)), []

    def seconds(save, is_checked=False):
        taken, _ = timed(save, source, target := next(targets), layout)
        if is_checked:
            check(source, target)
            sizes.append(sum(file.stat().st_size for file in target.rglob("*") if file.is_file()))
        shutil.rmtree(target)
        return taken

    peers = {n: partial(with_dask, block=n) for n in PEER_BLOCKS}
    sides = with_ndfold, peers[fastest({n: partial(seconds, peer) for n, peer in peers.items()})]
    rounds = [[seconds(side, is_checked=not n) for side in sides] for n in range(RUNS + 1)]
    assert sizes[0] <= 1.01 * sizes[1], "ndfold chooses zstd's effort, which must cost no space"
    return tuple(map(min, zip(*rounds[1:], strict=True)))


def layouts(days):
    return {
        "maps into time series": {"chunks": (days, *SERIES)},
        "maps into chunks of 127 KiB": {"chunks": SMALL},
        "the same in shards": {"chunks": SMALL, "shards": SHARD},
    }


def bounded(source, target):
    with nf.options(memory_limit=MEMORY_LIMIT):
        seconds, _ = timed(with_ndfold, source, target, {"chunks": (-1, 15, 30)})
    return seconds, peak_mib()


def append_seconds(folder, suffix, lengths):
    """The median for a batch at the end of an array of each length. The arrays take turns."""
    batch = np.random.default_rng(0).random(BATCH, np.float32)
    paths = {Path(folder, f"rows-{rows}{suffix}"): rows for rows in lengths}
    for path, rows in paths.items():
        nf.append(nf.broadcast_to(batch[:1], (rows, BATCH[1])), path)
    seconds = [[timed(nf.append, batch, path)[0] for path in paths] for _ in range(APPENDS)]
    for path, rows in paths.items():
        np.testing.assert_array_equal(nf.open(path)[rows:].compute(), np.tile(batch, (APPENDS, 1)))
    return np.median(seconds, axis=0)


def run(data):
    source, ratios = maps(data, DAYS), []
    print(f"{nf.open(source)}, warm page cache, best of {RUNS}, seconds. Only ndfold flushes to disk")
    print(f"{'':<32}{'ndfold':>8}{'dask':>8}")
    with tempfile.TemporaryDirectory(dir=data.folder) as folder:
        for what, layout in layouts(data.scaled(DAYS)).items():
            own, theirs = compared(source, folder, layout)
            ratios.append(theirs / own)
            print(f"{what:<32}{own:8.3f}{theirs:8.3f}", flush=True)
        large, target = maps(data, 4 * DAYS), Path(folder, "series.zarr")
        seconds, peak = in_fresh_process(bounded, large, target)
        check(large, target)
        job = f"rechunking {nf.open(large).nbytes / 2**20:,.0f} MiB of maps with a limit of {MEMORY_LIMIT}"
        print(f"{job}: {seconds:.2f} s, {peak:.0f} MiB resident")
        targets = [
            Target("rechunking maps into time series, speed over dask.array", ratios[0], "at least", 2, "x"),
            Target(f"peak resident memory of {job}", peak, "under", 500, " MiB"),
        ]
        for suffix in ".npy", ".zarr":
            short, long = append_seconds(folder, suffix, (BATCH[0], data.scaled(2**18)))
            print(
                f"appending 256 KiB to {suffix}: {short * 1e3:.1f} ms, and {long * 1e3:.1f} ms if it is long"
            )
            targets.append(
                Target(f"an append to a long {suffix} over one to a short", long / short, "under", 2, "x")
            )
    return targets
