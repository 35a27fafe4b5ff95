"""Reductions of gzipped HDF5 and NetCDF-4, against the faster of dask.array and xarray."""

import dask.array as da
import h5py
import netCDF4
import numpy as np
import xarray as xr

import ndfold as nf
from benchmarks.breadth import check
from benchmarks.measuring import Target, best, fastest

MAP = (360, 720)
DAYS = 256  # 253 MiB
RUNS = 3
PEER_BLOCKS = (1, 8)  # so many stored chunks along the first axis


def temperatures(days):
    """Maps with a gradient, a season and noise, which deflate to about three fifths when shuffled."""
    rng, latitude = np.random.default_rng(0), np.linspace(-1.5, 1.5, MAP[0])[:, None]
    for day in range(days):
        yield (250 + 50 * np.cos(latitude) + 10 * np.sin(day / 58) + rng.normal(0, 2, MAP)).astype("float32")


def write_netcdf(path, days):
    with netCDF4.Dataset(path, "w") as file:
        for name, length in zip(("time", "lat", "lon"), (None, *MAP), strict=True):
            file.createDimension(name, length)
        x = file.createVariable("x", "f4", ("time", "lat", "lon"), zlib=True, chunksizes=(1, *MAP))
        for day, values in enumerate(temperatures(days)):
            x[day] = values


def write_hdf5(path, days, shuffle):
    with h5py.File(path, "w") as file:
        layout = {"chunks": (8, 90, 90), "compression": "gzip", "shuffle": shuffle}
        file.create_dataset("x", data=np.stack(list(temperatures(days))), **layout)


FILES = {
    "NetCDF-4, shuffled, 1 MiB chunks": ("maps.nc", write_netcdf),
    "HDF5, shuffled, 253 KiB chunks": ("shuffled.h5", lambda path, days: write_hdf5(path, days, True)),
    "HDF5, not shuffled, 253 KiB chunks": ("plain.h5", lambda path, days: write_hdf5(path, days, False)),
}


def made(data, name, write):
    days = data.scaled(DAYS)
    if not (path := data.folder / f"gzip-{days}-{name}").exists():
        data.folder.mkdir(parents=True, exist_ok=True)
        write(draft := path.with_suffix(".partial"), days)
        draft.replace(path)
    return path


def with_dask(path, chunks):
    with h5py.File(path) as file:
        return da.from_array(file["x"], chunks).mean(axis=0).compute()


def with_xarray(path, chunks):
    with xr.open_dataset(path, engine="netcdf4") as dataset:
        x = dataset["x"].chunk(dict(zip(dataset["x"].dims, chunks, strict=True)))
        return x.mean(x.dims[0], skipna=False).values


def compared(path):
    """Our seconds, the fastest peer's, and its name."""
    with h5py.File(path) as file:
        length = file["x"].chunks[0]
    peers = {
        f"{name}, blocks of {n * length} maps": lambda peer=peer, n=n: peer(path, (n * length, *MAP))
        for name, peer in (("dask.array", with_dask), ("xarray", with_xarray))
        for n in PEER_BLOCKS
    }
    peer = fastest(peers)
    (own, result), (theirs, expected) = best(
        lambda: nf.open(path, "x").mean(axis=0).compute(), peers[peer], runs=RUNS
    )
    check(result, expected, path.name)
    return own, theirs, peer


def run(data):
    print(f"the mean over time, with opening; warm page cache, best of {RUNS}, seconds")
    print(f"{'':<36}{'ndfold':>8}{'peer':>8}")
    targets = []
    for what, (name, write) in FILES.items():
        own, theirs, peer = compared(made(data, name, write))
        print(f"{what:<36}{own:8.3f}{theirs:8.3f}  {peer}", flush=True)
        targets.append(
            Target(f"gzipped {what}, speed over the faster peer", theirs / own, "at least", 3, "x")
        )
    return targets
