"""xarray's linear and nearest `interp` run on our stages, and give what xarray gives in memory."""

import numpy as np
import pytest
import xarray as xr

import ndfold as nf

RNG = np.random.default_rng(0)
DIMS = ("time", "lat", "lon")
HEAT = np.where(RNG.random((9, 7, 8)) < 0.1, np.nan, RNG.normal(280, 5, (9, 7, 8)))
EAGER = xr.Dataset(
    {
        "heat": (DIMS, HEAT, {"units": "K"}),
        "days": (DIMS[1::-1], RNG.integers(0, 9, (7, 9), np.int16)),
        "height": (DIMS[1:], RNG.random((7, 8), np.float32)),
    },
    {
        "time": xr.date_range("2020-01-01", periods=12, freq="2D").delete([3, 4, 8]),
        "lat": [60.0, 45, 20, 0, -10, -30, -60],
        "lon": np.arange(0, 80, 10),
    },
    {"title": "test"},
)
# Points outside the grid, at its ends, on it, halfway along a cell and elsewhere, in no order.
LATS, LONS = (
    np.array([-70, 60, 0, 10, -60, 33.3, 45, 61, -10]),
    np.array([5, 70, 20, 31.5, 0, 99, 40, 10, -1]),
)
NAMES = {
    "np": np,
    "xr": xr,
    "lats": LATS,
    "lons": LONS,
    "times": xr.date_range("2019-12-31", periods=55, freq="12h"),
    "sites": lambda values: xr.DataArray(values, {"site": np.arange(len(values))}, "site"),
    "mesh": lambda values: xr.DataArray(values.reshape(3, 3), dims=("y", "x")),
    "levels": xr.DataArray(RNG.uniform(-70, 70, (8, 2)), dims=("lon", "level")),
}


def run(program, ds, method="linear"):
    return eval(program, {**NAMES, "ds": ds, "d": ds.heat, "n": ds.days, "h": ds.height, "m": method})


def lazy():
    return EAGER.copy(data={key: nf.asarray(x.values) for key, x in EAGER.items()})


def with_float32_kept(x):
    """Older releases of xarray keep that dtype only in what they promise Dask."""
    if isinstance(x, xr.Dataset):
        return x.assign(height=with_float32_kept(x.height))
    return x.astype(np.float32) if x.name == "height" else x


def assert_alike(got, wanted):
    xr.testing.assert_allclose(got, wanted, rtol=1e-6 if "float32" in repr(wanted) else 1e-12)
    xr.testing.assert_identical(got.isnull(keep_attrs=True), wanted.isnull(keep_attrs=True))
    assert getattr(got, "dtype", None) == getattr(wanted, "dtype", None)


NATIVE = """\
d.interp(lat=lats, method=m)
d.interp(lon=lons, lat=lats, method=m)
d.interp(time=times, lat=lats, lon=lons, method=m)
d.interp(lat=10.3, lon=20, method=m)
d.interp(lat=99, method=m)
d.interp(time='2020-01-04', method=m)
d.interp(lat=sites(lats), lon=sites(lons), method=m)
d.interp(time=sites(times[5:14]), lat=sites(lats), lon=sites(lons), method=m)
d.interp(time=times, lat=mesh(lats), lon=mesh(lons), method=m)
d.interp(lat=sites(lats), time=times, lon=sites(lons), method=m)
d.interp(lat=mesh(lats), method=m)
d.interp(lat=levels, method=m)
d.interp(lat=sites(lats).where(lats != 0), lon=sites(lons), method=m, kwargs={'fill_value': -1})
d.interp(lat=lats, method=m, kwargs={'fill_value': 0})
d.interp(lat=lats, lon=lons, method=m, kwargs={'fill_value': 'extrapolate'})
d.interp(lat=sites(lats), lon=sites(lons), method=m, kwargs={'fill_value': None})
d.isel(lat=[3, 0, 6, 1, 2]).interp(lat=lats, method=m)
d.drop_vars('lon').interp(lon=[0.5, 6, 7.5], method=m)
d.interp_like(d.assign_coords(lon=d.lon + 2.5), method=m)
d.convert_calendar('noleap').interp(time=xr.date_range('2020', periods=30, calendar='noleap'), method=m)
d.assign_coords(time=d.time - d.time[0]).interp(time=times - times[2], method=m)
d.resample(time='12h').interpolate(m)
d.where(d.time != d.time[4])[:, 0, 0].interp(time=times, method=m)
d[0].interp(lat=sites(lats), lon=sites(lons), method=m)
(d * (1 + 2j)).interp(lat=lats, method=m)
n.interp(lat=lats, method=m)
h.interp(lat=lats, method=m)
h.assign_coords(lat=h.lat.astype('f4')).interp(lat=lats.astype('f4'), method=m)
h.interp(lat=sites(lats), lon=sites(lons), method=m)
ds.interp(time=times, lon=lons, method=m)""".splitlines()


@pytest.mark.parametrize("method", ["linear", "nearest"])
@pytest.mark.parametrize("program", NATIVE)
def test_it_runs_on_our_stages(program, method):
    with nf.options(prevent_unpack=True, backend="numpy"):
        got = run(program, lazy(), method)
        main = got.heat if isinstance(got, xr.Dataset) else got
        assert not main.data.explain().delegated
        assert_alike(got.compute(), with_float32_kept(run(program, EAGER, method)))


@pytest.mark.parametrize("method", ["linear", "nearest"])
@pytest.mark.parametrize("program", [NATIVE[2], NATIVE[6]])
def test_compiled_on_a_file(program, method, tmp_path):
    EAGER.to_netcdf(tmp_path / "maps.nc")
    with nf.open_dataset(tmp_path / "maps.nc") as ds:
        assert_alike(run(program, ds, method).compute(), run(program, EAGER, method))


@pytest.mark.parametrize("method", ["linear", "nearest"])
def test_a_missing_point_gives_nan(method):
    times = np.array(["2020-01-02", "NaT"], "M8[ns]")
    assert lazy().days.interp(time=times, method=method).isnull().values.tolist() == [[False, True]] * 7


@pytest.mark.parametrize(
    "program",
    [
        "d.fillna(0).interp(lat=lats, method='cubic')",
        "d.interp(lat=lats, kwargs={'fill_value': (0, 1)})",
        "d.interp(lat=n[:, 0].rename(lat='site').drop_vars(['site', 'time']) * 3.0)",
    ],
)
def test_the_rest_is_left_to_dask_and_stays_lazy(program):
    with nf.options(prevent_unpack=True, backend="numpy"):
        got = run(program, lazy())
        assert got.data.explain().delegated
        xr.testing.assert_allclose(got.compute(), run(program, EAGER))


def test_bounds_can_still_be_an_error():
    with pytest.raises(ValueError, match="below the interpolation range"):
        lazy().heat.interp(lat=LATS, kwargs={"bounds_error": True}).compute()
