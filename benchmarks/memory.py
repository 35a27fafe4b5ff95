"""Peak resident memory of two passes over a 4 GiB file, interpreter and libraries included."""

import re
from pathlib import Path

import numpy as np

import ndfold as nf
from benchmarks.data import row_blocks
from benchmarks.measuring import Target, in_fresh_process, timed


def centred_norm(path):
    x = nf.open(path)
    seconds, norm = timed((x - x.mean(axis=0)).norm2().compute)
    return seconds, norm, peak_mib()


def peak_mib():
    """From Linux's /proc, because getrusage reports the parent's peak if that is higher."""
    return int(re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())[1]) / 1024


def reference(path):
    values = np.load(path, mmap_mode="r")
    mean = values.mean(axis=0, dtype=np.float64)
    return np.sqrt(sum(np.square(block - mean).sum() for block in row_blocks(values)))


def run(data):
    path = data.matrix(4)
    seconds, norm, peak = in_fresh_process(centred_norm, path)
    np.testing.assert_allclose(norm, reference(path), rtol=1e-6)
    job = f"(x - x.mean(axis=0)).norm2() on {path.stat().st_size / 2**20:,.0f} MiB"
    print(f"{job}: {seconds:.2f} s, {peak:.0f} MiB resident")
    return [Target(f"peak resident memory of {job}", peak, "under", 300, " MiB")]
