"""Work in xarray's spelling on 128 MiB of daily maps in NetCDF-4. The topic `climate` has compressed Zarr.

The peers are xarray on Dask, with flox, and xarray without Dask, which loads what it needs.
"""

from functools import partial

import numpy as np
import xarray as xr

import ndfold as nf

DAYS, LATITUDES, LONGITUDES = 2048, 128, 128
DAYS_PER_CHUNK = 256  # 16 MiB

JOBS = {
    "mean over time": lambda d: d.mean("time"),
    "area-weighted mean": lambda d: d.weighted(np.cos(np.deg2rad(d.lat))).mean(("lat", "lon")),
    "means by season": lambda d: d.groupby("time.season").mean().transpose("season", ...),
    "monthly anomaly": lambda d: d.groupby("time.month") - d.groupby("time.month").mean(),
    "hot days in each year": lambda d: (d > 300).resample(time="YS").sum(),
    "a coarser grid": lambda d: d.coarsen(lat=4, lon=4).mean(),
    "correlation with one place": lambda d: xr.corr(d, d.isel(lat=5, lon=7), "time"),
    "a region's series": lambda d: d.sel(lat=slice(30, 60), lon=slice(0, 45)).mean(("lat", "lon")),
}


def maps(data):
    days = data.scaled(DAYS)
    if not (path := data.folder / f"maps-{days}.nc").exists():
        data.folder.mkdir(parents=True, exist_ok=True)
        coordinates = {
            "time": xr.date_range("1980", periods=days),
            "lat": np.linspace(-89, 89, LATITUDES),
            "lon": np.linspace(0, 360, LONGITUDES, endpoint=False),
        }
        season = 10 * np.sin(np.arange(days, dtype=np.float32) / 58)[:, None, None]
        weather = 16 * np.random.default_rng(0).random((days, LATITUDES, LONGITUDES), np.float32)
        xr.DataArray(280 + season + weather, coordinates, name="tas").to_netcdf(path.with_suffix(".partial"))
        path.with_suffix(".partial").replace(path)
    return path


def opened(open_dataset, job, path):
    with open_dataset(path) as dataset:
        return job(dataset.tas).values


def jobs(data):
    path = maps(data)
    peers = {
        "xarray": xr.open_dataset,
        "xarray on Dask": partial(xr.open_dataset, chunks={"time": DAYS_PER_CHUNK}),
    }
    return {
        f"xarray: {name}": (
            partial(opened, nf.open_dataset, job, path),
            {peer: partial(opened, how, job, path) for peer, how in peers.items()},
        )
        for name, job in JOBS.items()
    }
