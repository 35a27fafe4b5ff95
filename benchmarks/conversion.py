"""Peak resident memory and time of converting a 4 GiB file of rows into column-chunked Zarr."""

import tempfile
from pathlib import Path

import numpy as np
import zarr

from benchmarks.measuring import Target, in_fresh_process, timed
from benchmarks.memory import peak_mib
from ndfold.cli.main import main

CHUNK_COLUMNS = 8


def converted(source, target):
    seconds, status = timed(main, ["convert", str(source), str(target), "--chunks", f"-1,{CHUNK_COLUMNS}"])
    if status:
        raise RuntimeError("the conversion failed")
    return seconds, peak_mib()


def check(source, target):
    values, stored = np.load(source, mmap_mode="r"), zarr.open_array(target, mode="r")
    np.testing.assert_equal(stored.chunks, (len(values), CHUNK_COLUMNS))
    columns = np.s_[:, :: values.shape[1] // 13]
    np.testing.assert_array_equal(stored[columns], values[columns], strict=True)


def run(data):
    source = data.matrix(4)
    with tempfile.TemporaryDirectory(dir=data.folder) as folder:
        target = Path(folder, "columns.zarr")
        seconds, peak = in_fresh_process(converted, source, target)
        check(source, target)
    job = f"converting {source.stat().st_size / 2**20:,.0f} MiB of rows into column-chunked Zarr"
    print(f"{job}: {seconds:.2f} s, {peak:.0f} MiB resident")
    return [Target(f"peak resident memory of {job}", peak, "under", 500, " MiB")]
