"""Zarr over HTTP and S3 with 30 ms added to each request, against zarr-python, xarray and dask.array."""

import os
import shutil
import statistics
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest import mock

import dask.array as da
import numpy as np
import obstore.store
import xarray as xr
import zarr

import ndfold as nf
from benchmarks.data import COLUMNS
from benchmarks.measuring import Target, best, fastest
from benchmarks.slow_server import BUCKET, serving

DELAY, RUNS = 0.03, 5
LAYOUTS = {
    "chunks of 256 KiB": {"chunks": (256, 256)},
    "chunks of 4 MiB": {"chunks": (256, COLUMNS)},
    "shards of 16 MiB": {"chunks": (256, 256), "shards": (1024, COLUMNS)},
}
VARIABLES, STORES = 40, 8
REQUESTS = 100  # that the peers may have under way, as ndfold may
PEER_ROWS = (1024, 4096)  # of dask.array's blocks
PEER_THREADS = 8  # more than there are cores, since they mostly wait
PEER_TOLERANCE = 1e-4  # the peers accumulate in float32
NO_LOOKUPS = {"AWS_EC2_METADATA_DISABLED": "true"}


def written(data):
    """The folder of the stores: 256 MiB in each layout, a dataset, and some small arrays."""
    source = data.matrix(0.25)
    folder = source.with_suffix(".served")
    if not folder.exists():
        values, draft = np.load(source), source.with_suffix(".partial-served")
        shutil.rmtree(draft, ignore_errors=True)
        for n, layout in enumerate(LAYOUTS.values()):
            group = zarr.create_group(draft / f"layout{n}.zarr")
            group.create_array("x", data=values, dimension_names=("row", "column"), **layout)
            zarr.consolidate_metadata(group.store)
        small = values[:64, :64]
        dataset = xr.Dataset({f"v{n}": (("row", "column"), small) for n in range(VARIABLES)})
        dataset.to_zarr(draft / "group.zarr", encoding={name: {"chunks": (32, 32)} for name in dataset})
        for n in range(STORES):
            zarr.create_array(draft / f"part{n}.zarr", data=small, chunks=(32, 32))
        draft.rename(folder)
    return folder


class Site:
    """The ways to reach the server by one protocol."""

    def __init__(self, protocol, endpoint):
        self.root, self.options = f"{endpoint}/{BUCKET}", {}
        plain = {"client_options": {"allow_http": True}}
        self._obstore = lambda path: obstore.store.HTTPStore(f"{self.root}/{path}", **plain)
        if protocol == "S3":
            self.root = f"s3://{BUCKET}"
            self.options = {"endpoint_url": endpoint, "key": "dummy", "secret": "dummy"}
            self.options["client_kwargs"] = {"region_name": "us-east-1"}
            keys = {"access_key_id": "dummy", "secret_access_key": "dummy", "region": "us-east-1"}
            self._obstore = lambda path: obstore.store.S3Store(
                BUCKET, prefix=path, endpoint=endpoint, **keys, **plain
            )
        self._tuning = {"config_kwargs": {"max_pool_connections": REQUESTS}} if self.options else {}

    def stores(self, path):
        """zarr's store for a path, by the library that makes its requests."""
        options = self.options | self._tuning
        return {
            "fsspec": zarr.storage.FsspecStore.from_url(f"{self.root}/{path}", options, read_only=True),
            "obstore": zarr.storage.ObjectStore(self._obstore(path), read_only=True),
        }


def array_in(store):
    return zarr.open_array(store, mode="r")


def with_dask(store, rows):
    return (
        da.from_zarr(array_in(store), chunks=(rows, COLUMNS)).mean(axis=0).compute(num_workers=PEER_THREADS)
    )


def with_xarray(store):
    dataset = xr.open_zarr(store, chunks={"row": PEER_ROWS[-1], "column": -1}, consolidated=True)
    return dataset.x.mean("row").compute(num_workers=PEER_THREADS).values


def reductions(site):
    """Each job from its URL to its result: its name, ndfold's call, and the peers' calls by name."""
    for n, name in enumerate(LAYOUTS):
        peers, path = {}, f"layout{n}.zarr"
        for library, store in site.stores(f"{path}/x").items():
            peers[f"zarr, {library}"] = lambda store=store: array_in(store)[...].mean(axis=0)
            peers |= {f"dask.array in {n} rows, {library}": partial(with_dask, store, n) for n in PEER_ROWS}
        peers |= {
            f"xarray, {library}": partial(with_xarray, store) for library, store in site.stores(path).items()
        }
        opened = partial(nf.open, f"{site.root}/{path}", "x", storage_options=site.options)
        yield f"column means of {name}", lambda opened=opened: opened().mean(axis=0).compute(), peers


def openings(site):
    """As `reductions`. Each result is a count of elements."""

    def in_group(store):
        return sum(array.size for _, array in zarr.open_group(store, mode="r").arrays())

    def in_dataset(store):
        return sum(each.size for each in xr.open_zarr(store, consolidated=True).values())

    def in_stores(stores):
        with ThreadPoolExecutor(STORES) as pool:
            return sum(array.size for array in pool.map(array_in, stores))

    stores = site.stores("group.zarr").items()
    yield (
        f"opening a group of {VARIABLES}",
        lambda: sum(
            x.size for x in nf.open_all(f"{site.root}/group.zarr", storage_options=site.options).values()
        ),
        {f"zarr, {library}": partial(in_group, store) for library, store in stores}
        | {f"xarray, {library}": partial(in_dataset, store) for library, store in stores},
    )
    paths = [f"part{n}.zarr" for n in range(STORES)]
    parts = list(map(site.stores, paths))
    yield (
        f"opening {STORES} stores",
        lambda: nf.open([f"{site.root}/{path}" for path in paths], storage_options=site.options).size,
        {f"zarr, {library}": partial(in_stores, [each[library] for each in parts]) for library in parts[0]},
    )


def compared(name, ours, peers):
    """The fastest peer's time over ndfold's."""
    peer = fastest(peers)
    (seconds, result), (peer_seconds, expected) = best(ours, peers[peer], runs=RUNS)
    np.testing.assert_allclose(result, expected, rtol=PEER_TOLERANCE, equal_nan=False)
    print(f"{name:<44}{seconds:8.3f}{peer_seconds:8.3f}  {peer}", flush=True)
    return Target(f"{name}, speed over the fastest peer", peer_seconds / seconds, "at least", 1, "x")


def run(data):
    whole, opening = [], []
    with warnings.catch_warnings(), mock.patch.dict(os.environ, NO_LOOKUPS):
        warnings.filterwarnings("ignore", "Consolidated metadata")
        with serving(written(data), DELAY) as endpoint, zarr.config.set({"async.concurrency": REQUESTS}):
            print(f"{f'best of {RUNS}, seconds':<44}{'ndfold':>8}{'peer':>8}")
            for protocol in "HTTP", "S3":
                site = Site(protocol, endpoint)
                whole += [compared(f"{protocol}: {name}", *calls) for name, *calls in reductions(site)]
                opening += [compared(f"{protocol}: {name}", *calls) for name, *calls in openings(site)]
    mean = statistics.geometric_mean(target.measured for target in whole)
    return [*whole, *opening, Target("remote reductions, geometric mean of speeds", mean, "at least", 2, "x")]
