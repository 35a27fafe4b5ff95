"""On two worker processes: five jobs on a 4 GiB file in 400 MiB each, and speed against tuned dask.array."""

import os
import re
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np

import ndfold as nf
from benchmarks import reductions
from benchmarks.measuring import Target, timed
from ndfold.runtime.execute import Computation

SMALL_WORKERS = {"n_workers": 2, "memory_limit": "400MiB"}
PEER_WORKERS = {"n_workers": 2, "memory_limit": "4GiB"}  # room for the peer's blocks and their temporaries
MIB = 2**20


def symmetric_sum(x, folder):
    side = min(x.shape)
    s = x[:side, :side]
    return (s + s.T).sum().compute()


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
    from ndfold.backends.workspace import WORKSPACE

    WORKSPACE.release()


def warm(client):
    """Have each worker load the libraries that the jobs use."""
    workers = list(client.nthreads())
    for worker in workers:
        client.submit(_on_little_data, workers=[worker], pure=False).result()


def _on_little_data():
    import dask

    with tempfile.TemporaryDirectory() as folder, dask.config.set(scheduler="sync"):
        np.save(path := Path(folder, "x.npy"), np.eye(16, dtype=np.float32))
        for job in JOBS.values():
            job(nf.open(path), Path(folder))


def measured(client, job, x, folder):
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
        seconds, result = timed(job, x, folder)
    survivors = idle.keys() & client.run(os.getpid).values()
    peak = max((_status(pid, "VmHWM") - idle[pid] for pid in survivors), default=0)
    spills, restarts = max(_spills(client) - spills, 0), len(idle) - len(survivors)
    return result, Usage(seconds, max(idle.values()), peak, max(predictions), spills, restarts)


def bounded(data):
    x, usages = nf.open(data.matrix(4)), []
    print(f"{x} on 2 workers of {SMALL_WORKERS['memory_limit']}; memory in MiB")
    print(f"{'':<20}", *(f"{field:>9}" for field in Usage._fields))
    with nf.cluster(**SMALL_WORKERS, threads_per_worker=1) as client:
        warm(client)
        for name, job in JOBS.items():
            with tempfile.TemporaryDirectory(dir=data.folder) as folder:
                usages.append(usage := measured(client, job, x, Path(folder))[1])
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
    targets = bounded(data)
    print("\non 2 workers: ", end="")
    with nf.cluster(**PEER_WORKERS):
        return targets + [replace(t, what=f"on 2 workers, {t.what}") for t in reductions.run(data)]
