"""On two worker processes: five jobs on a 4 GiB file in 400 MiB each, and speed against tuned dask.array."""

import math
import os
import re
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import dask
import numpy as np

import ndfold as nf
from benchmarks.measuring import Target, timed
from ndfold.backends.workspace import WORKSPACE
from ndfold.execution.computation import Computation

SMALL_WORKERS = {"n_workers": 2, "memory_limit": "400MiB"}
PEER_WORKERS = {"n_workers": 2, "memory_limit": "4GiB"}  # room for the peer's blocks and their temporaries
MIB = 2**20


def symmetric_sum(x, folder):
    return (x + x.T).sum().compute()


def opened(path, job):
    """A square slice of a tall matrix would be little of it, so that job takes the same bytes as a square."""
    if job is not symmetric_sum:
        return nf.open(path)
    values = np.load(path, mmap_mode="r")
    return nf.open(path, dtype=values.dtype, shape=(math.isqrt(values.size),) * 2, offset=values.offset)


JOBS = {
    "column variance": lambda x, folder: x.var(axis=0).compute(),
    "centred squares": lambda x, folder: ((x - x.mean(0)) ** 2).sum().compute(),
    "standardise to Zarr": lambda x, folder: nf.save((x - x.mean(0)) / x.std(0), folder / "standard.zarr"),
    "row softmax to .npy": lambda x, folder: nf.save(x.softmax(axis=-1), folder / "softmax.npy"),
    "(s + s.T).sum()": symmetric_sum,
}


class Usage(NamedTuple):
    """Memory is in bytes, on the worker that used most."""

    seconds: float
    idle: int
    peak: int  # above idle
    predicted: int
    spills: int
    restarts: int


def _status(pid, field):
    return int(re.search(rf"{field}:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text())[1]) * 1024


def _spills(client):
    counts = client.run(
        lambda dask_worker: dask_worker.data.cumulative_metrics.get(("disk-write", "count"), 0)
    )
    return int(sum(counts.values()))


def _release():
    WORKSPACE.release()


def warm(client):
    """Have each worker load the libraries that the jobs use."""
    for worker in client.nthreads():
        client.submit(_on_little_data, workers=[worker], pure=False).result()


def _on_little_data():
    os.environ["NDFOLD_KERNEL_CACHE"] = "off"  # or most of LLVM might not be loaded yet
    with tempfile.TemporaryDirectory() as folder, dask.config.set(scheduler="sync"):
        np.save(path := Path(folder, "x.npy"), np.eye(16, dtype=np.float32))
        for job in JOBS.values():
            job(opened(path, job), Path(folder))


def measured(client, job):
    """The job's result, and what it took. Needs Linux's /proc, and workers of one thread."""
    pids, spills, predictions, run = client.run(os.getpid), _spills(client), [], Computation.run
    idle = {}
    for worker, pid in pids.items():
        client.submit(_release, workers=[worker], pure=False).result()
        Path(f"/proc/{pid}/clear_refs").write_text("5")  # forget the peak so far
        idle[pid] = _status(pid, "VmRSS")

    def explained(computation):  # `save` has no `explain` of its own
        predictions.append(computation.explain().peak_memory)
        return run(computation)

    with mock.patch.object(Computation, "run", explained):
        seconds, result = timed(job)
    survivors = idle.keys() & client.run(os.getpid).values()
    peak = max((_status(pid, "VmHWM") - idle[pid] for pid in survivors), default=0)
    spills, restarts = max(_spills(client) - spills, 0), len(idle) - len(survivors)
    return result, Usage(seconds, max(idle.values()), peak, max(predictions), spills, restarts)


def measured_on(client, job, path, folder):
    """`measured`, for one of `JOBS` on a file."""
    return measured(client, partial(job, opened(path, job), folder))


def bounded(data):
    path, usages = data.matrix(4), []
    print(f"{nf.open(path)} on 2 workers of {SMALL_WORKERS['memory_limit']}; memory in MiB")
    print(f"{'':<20}", *(f"{field:>9}" for field in Usage._fields))
    with nf.cluster(**SMALL_WORKERS, threads_per_worker=1) as client:
        warm(client)
        for name, job in JOBS.items():
            with tempfile.TemporaryDirectory(dir=data.folder) as folder:
                _, usage = measured_on(client, job, path, Path(folder))
            usages.append(usage)
            sizes = (f"{size / MIB:9.1f}" for size in (usage.idle, usage.peak, usage.predicted))
            print(
                f"{name:<20}{usage.seconds:10.2f}", *sizes, f"{usage.spills:9} {usage.restarts:9}", flush=True
            )
    return [
        Target(
            "spills and restarts on small workers", sum(u.spills + u.restarts for u in usages), "under", 1
        ),
        Target(
            "worst peak memory over explain's", max(u.peak / u.predicted for u in usages), "under", 1, "x"
        ),
    ]


def run(data):
    from benchmarks import reductions  # only now: small workers import this module, and need no peer

    targets = bounded(data)
    print("\non 2 workers: ", end="")
    with nf.cluster(**PEER_WORKERS):
        speed = reductions.run(data, target=2.5)[0]
    return [*targets, replace(speed, what=f"on 2 workers, {speed.what}")]
