"""Measure ndfold against its targets. The exit status is 1 if any is missed."""

import argparse
import platform
import sys
import tempfile
from functools import partial
from importlib.metadata import version
from pathlib import Path

import psutil
from dask.system import CPU_COUNT
from llvmlite.binding import get_host_cpu_name

from benchmarks import (
    breadth,
    breadth_algebra,
    cliffs,
    climate,
    cluster,
    conversion,
    forms,
    graphs,
    hdf5,
    in_memory,
    many_files,
    memory,
    order,
    overheads,
    parquet,
    reductions,
    remote,
    single_cell,
    sparse,
    writing,
    xarray_anomaly,
    zarr_variance,
)
from benchmarks.data import Data

# Each takes the data, prints what it measures, and returns its targets.
TOPICS = {
    "reductions": reductions.run,
    "in-memory": in_memory.run,
    "cliffs": cliffs.run,
    "overheads": overheads.run,
    "zarr": zarr_variance.run,
    "hdf5": hdf5.run,
    "writing": writing.run,
    "remote": remote.run,
    "parquet": parquet.speed,
    "parquet-memory": parquet.bounded,
    "memory": memory.run,
    "cluster": cluster.run,
    "graphs": graphs.run,
    "conversion": conversion.run,
    "many-files": many_files.run,
    "sparse": sparse.run,
    "single-cell": single_cell.run,
    "order": order.run,
    "breadth": breadth.run,
    "k-means": breadth_algebra.on_threads_and_a_cluster,
    "forms": forms.run,
    "anomaly": forms.anomalies,
    "xarray": xarray_anomaly.run,
    "climate": climate.speed,
    "climate-memory": climate.bounded,
}


def arguments():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("topics", nargs="*", metavar="TOPIC", help=f"{', '.join(TOPICS)}; default: all")
    parser.add_argument("--data", type=Path, metavar="DIR", help="keep and reuse the data here")
    parser.add_argument("--scale", type=float, default=1, help="multiplies each size, for a quick trial")
    parser.add_argument(
        "--family", action="append", choices=breadth.FAMILIES, help="of the topic breadth; default: all"
    )
    args = parser.parse_args()
    if unknown := set(args.topics) - set(TOPICS):
        parser.error(f"unknown topic {min(unknown)!r}. Choose from: {', '.join(TOPICS)}")
    if not args.scale > 0:
        parser.error("--scale must be above 0")
    return args


def print_machine():
    print(
        f"{platform.machine()} ({get_host_cpu_name()}), {CPU_COUNT} cores, "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB, {platform.system()} {platform.release()}"
    )
    packages = (f"{name} {version(name)}" for name in ("ndfold", "dask", "numpy", "llvmlite"))
    print(f"Python {platform.python_version()}", *packages, sep=", ")


def main():
    args = arguments()
    print_machine()
    targets, topics = [], TOPICS | {"breadth": partial(breadth.run, families=args.family or breadth.FAMILIES)}
    with tempfile.TemporaryDirectory(prefix="ndfold-bench-") as temporary:
        data = Data(args.data or Path(temporary), args.scale)
        for topic in args.topics or TOPICS:
            print(f"\n== {topic}", flush=True)
            targets += topics[topic](data)
    print("\n== targets" + (f" (set for scale 1, measured at {args.scale:g})" if args.scale != 1 else ""))
    print(*targets, sep="\n")
    return 0 if all(target.met for target in targets) else 1


if __name__ == "__main__":
    sys.exit(main())
