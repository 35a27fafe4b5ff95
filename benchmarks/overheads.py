"""What is spent beside the kernels: waiting for the disk, holding the GIL, planning and compiling."""

import os
import subprocess
import sys
import time
from contextlib import ExitStack
from functools import partial
from statistics import median
from unittest import mock

import dask.array as da
import numpy as np

import ndfold as nf
from benchmarks.measuring import RUNS, Target, best, in_fresh_process, timed
from benchmarks.reductions import JOBS
from ndfold.backends.llvm import jit
from ndfold.stages.map_reduce import tasks


def evict(path):
    with open(path, "rb") as file:
        os.fdatasync(file)
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def read_through(path):
    buffer = bytearray(2**22)
    with open(path, "rb", buffering=0) as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_SEQUENTIAL)
        while file.readinto(buffer):
            pass


def cold(path, name):
    """A job's rate over that of only reading, each with the file out of the page cache."""
    calls = partial(read_through, path), lambda: nf.compute(JOBS[name][0](nf.open(path)))
    rounds = [[evict(path) or timed(call)[0] for call in calls] for _ in range(2 * RUNS)]
    disk, ours = (path.stat().st_size / min(seconds) / 1e9 for seconds in zip(*rounds, strict=True))
    print(f"cold page cache: reading {disk:.2f} GB/s, {name} {ours:.2f} GB/s")
    return Target(f"{name} with a cold page cache, over the disk's rate", ours / disk, "at least", 0.9, "x")


def gil_share(path, job):
    """All of the tasks' time counts as held, except in reads and in kernels."""
    spent = {"tasks": 0.0, "released": 0.0}

    def clocked(function, account):
        def call(*args):
            start = time.perf_counter()
            result = function(*args)
            spent[account] += time.perf_counter() - start
            return result

        return call

    compiler = jit.compiler()
    with ExitStack() as patches:
        for owner, name in (
            (tasks, "fold_blocks"),
            (os, "preadv"),
            (compiler, "drive"),
        ):
            wrapped = clocked(getattr(owner, name), "tasks" if owner is tasks else "released")
            patches.enter_context(mock.patch.object(owner, name, wrapped))
        for _ in range(2):  # the first round compiles
            spent.update(tasks=0.0, released=0.0)
            nf.compute(job(nf.open(path)), scheduler="sync")
    return 1 - spent["released"] / spent["tasks"]


def compile_times():
    """For each of the six jobs, all of its kernels, in a process that has only found its backend."""
    nf.asarray([1]).max().compute()
    x = nf.asarray(np.ones((64, 4096), "f4"), chunks=(32, -1))
    return [timed(nf.compute, job(x))[0] for job, _ in JOBS.values()]


def sums_on_a_cluster(small, runs=50):
    """The median milliseconds of ndfold's sum of 1,000 elements, and of dask.array's, each in a loop."""
    calls = lambda: nf.asarray(small).sum().compute(), lambda: da.from_array(small).sum().compute()
    ours, theirs = (1e3 * median(timed(call)[0] for _ in range(runs)) for call in calls)
    print(f"sum of 1,000 elements on 2 workers: ndfold {ours:.2f} ms, dask.array {theirs:.2f} ms")
    return ours, theirs


def variance_over_sum(path, columns=2**16):
    values = np.load(path, mmap_mode="r")
    shape = max(values.size // columns, 1), min(values.size, columns)
    wide = nf.open(path, dtype=values.dtype, shape=shape, offset=values.offset)
    (variance, _), (total, _) = best(wide.var(axis=0).compute, wide.sum(axis=0).compute)
    what = f"the time of a variance down {columns:,} columns, over a sum's"
    return Target(what, variance / total, "at most", 1.3, "x")


def run(data):
    path, small = data.matrix(1), np.ones(1000)
    targets = [cold(path, "sum"), cold(path, "ten statistics"), variance_over_sum(path)]
    shares = [gil_share(path, job) for job, _ in JOBS.values()]
    print("share of the tasks' time with the GIL held:", *(f"{share:.1%}" for share in shares))
    compiles = in_fresh_process(compile_times)
    print("first run, which compiles, in seconds:", *(f"{seconds:.3f}" for seconds in compiles))
    sums = best(
        lambda: nf.asarray(small).sum().compute(), lambda: da.from_array(small).sum().compute(), runs=200
    )
    print("sum of 1,000 elements: ndfold {:.2f} ms, dask.array {:.2f} ms".format(*(s * 1e3 for s, _ in sums)))
    with nf.cluster(n_workers=2):
        ours, theirs = sums_on_a_cluster(small)
    targets += [
        Target("sum of 1,000 elements on 2 workers, over dask.array's time", ours / theirs, "under", 1, "x"),
        Target("GIL held, worst job", 100 * max(shares), "under", 5, "%"),
        Target("a job's first run, worst job", max(compiles), "under", 0.2, " s"),
        Target("sum of 1,000 elements", sums[0][0] * 1e3, "under", 1, " ms"),
    ]
    if (checkpoint := data.folder / "distilgpt2.safetensors").exists():
        command = [sys.executable, "-m", "ndfold", "describe", checkpoint]
        [(seconds, _)] = best(partial(subprocess.run, command, check=True, capture_output=True), runs=3)
        return [*targets, Target("ndfold describe on distilgpt2, whole process", seconds, "under", 2, " s")]
    print(f"To time ndfold describe, put distilbert/distilgpt2's weights at {checkpoint}.")
    return targets
