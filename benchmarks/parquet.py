"""The mean of a Parquet column of embeddings, against pyarrow and Polars, and its peak memory at 4 GiB."""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
from dask.system import CPU_COUNT

import ndfold as nf
from benchmarks.measuring import Target, best, in_fresh_process, timed
from benchmarks.memory import peak_mib

WIDTH = 1024
STEP = 4096  # rows

# pyarrow and Polars are imported where they are used, so that the process whose memory is measured has only
# what ndfold imports.


def table(values, is_fixed):
    import pyarrow as pa

    parts = (values[start : start + STEP].ravel() for start in range(0, len(values), STEP))
    column = pa.chunked_array(pa.FixedSizeListArray.from_arrays(part, WIDTH) for part in parts)
    return pa.table({"embedding": column if is_fixed else column.cast(pa.list_(pa.float32()))})


def write_with_pyarrow(values, path, is_fixed, rows=None):
    import pyarrow.parquet as pq

    pq.write_table(table(values, is_fixed), path, row_group_size=rows)


def write_with_polars(values, path):
    import polars as pl

    pl.DataFrame({"embedding": np.asarray(values)}).write_parquet(path)


WRITERS = {
    "pandas-default": partial(write_with_pyarrow, is_fixed=False),
    "pyarrow-default": partial(write_with_pyarrow, is_fixed=True),
    "small-row-groups": partial(write_with_pyarrow, is_fixed=True, rows=10_000),
    "polars-default": write_with_polars,
}


def embeddings(data, gibibytes, layout):
    """The path of a file, and the mean of its rows."""
    source = data.matrix(gibibytes)
    values = np.load(source, mmap_mode="r").reshape(-1, WIDTH)
    path = source.with_name(f"embeddings-{len(values)}-{layout}.parquet")
    if not path.exists():
        WRITERS[layout](values, draft := path.with_suffix(".partial"))
        draft.replace(path)
    return path, values.mean(axis=0, dtype=np.float64)


def ours(path):
    os.utime(path)  # so that nothing which was learned of the file in an earlier run is used
    return nf.open(path, "embedding").mean(axis=0).compute()


def with_pyarrow(path):
    """Small batches, with a thread for each row group, take about half the time of `read_table`."""
    import pyarrow.parquet as pq

    def total(group):
        file = pq.ParquetFile(path, metadata=footer, buffer_size=2**16, pre_buffer=False)
        batches = file.iter_batches(256, [group], use_threads=False)
        return sum(batch[0].flatten().to_numpy().reshape(-1, WIDTH).sum(axis=0) for batch in batches)

    footer = pq.read_metadata(path)
    with ThreadPoolExecutor(CPU_COUNT) as pool:
        return sum(pool.map(total, range(footer.num_row_groups))) / footer.num_rows


def with_polars(path):
    import polars as pl

    column = pl.read_parquet(path)["embedding"]
    parts = (chunk.flatten().to_numpy() for chunk in (each.to_arrow() for each in column.get_chunks()))
    return sum(part.reshape(-1, WIDTH).sum(axis=0) for part in parts) / len(column)


def measured(path):
    return *timed(ours, path), peak_mib()


def speed(data):
    targets = []
    for layout in WRITERS:
        path, expected = embeddings(data, 0.25, layout)
        runs = best(*(partial(side, path) for side in (ours, with_pyarrow, with_polars)))
        for _, mean in runs:
            np.testing.assert_allclose(mean, expected, rtol=1e-4)
        own, arrow, polars = (seconds for seconds, _ in runs)
        print(f"{layout}: ndfold {own:.3f} s, pyarrow {arrow:.3f} s, Polars {polars:.3f} s")
        what = f"column mean of Parquet, {layout}, against the faster of pyarrow and Polars"
        targets.append(Target(what, min(arrow, polars) / own, "at least", 1, "x"))
    return targets


def bounded(data):
    path, expected = embeddings(data, 4, "pandas-default")
    seconds, mean, peak = in_fresh_process(measured, path)
    np.testing.assert_allclose(mean, expected, rtol=1e-6)
    job = f"a column mean of {path.stat().st_size / 2**20:,.0f} MiB of Parquet in one row group"
    print(f"{job}: {seconds:.2f} s, {peak:.0f} MiB resident")
    return [Target(f"peak resident memory of {job}", peak, "under", 400, " MiB")]
