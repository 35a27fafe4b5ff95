"""xarray's groups and windows run on our stages, and give what xarray gives in memory."""

import subprocess
import sys

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from xarray.groupers import BinGrouper, SeasonResampler, UniqueGrouper

import ndfold as nf
from ndfold.xarray_dispatch import hooks

RNG = np.random.default_rng(0)
DIMS = ("lat", "time", "lon")
TIMES = pd.date_range("2020-01-01", periods=60, freq="9D").delete(range(20, 28))
HEAT = np.where(RNG.random((3, 52, 4)) < 0.2, np.nan, RNG.normal(280, 5, (3, 52, 4)))
HEAT[0, :9, 0] = np.nan
EAGER = xr.Dataset(
    {
        "heat": (DIMS, HEAT, {"units": "K"}),
        "days": (DIMS[1::-1], RNG.integers(0, 9, (52, 3), np.int16)),
        "height": (DIMS[::2], RNG.random((3, 4))),
    },
    {
        "time": ("time", TIMES, {"axis": "T"}),
        "lat": [-30.0, 0.0, 45.0],
        "kind": ("time", RNG.choice(["wet", "dry", "fog"], 52), {"long_name": "weather"}),
        "region": (DIMS[::2], [[0, 0, 2, np.nan], [1, 1, 2, 2], [np.nan, 1, 0, 0]]),
        "level": 2,
    },
    {"title": "test"},
)
NAMES = {"np": np, "xr": xr, "Bins": BinGrouper, "Unique": UniqueGrouper, "Seasons": SeasonResampler}


@pytest.fixture(autouse=True)
def uncompiled():
    with nf.options(backend="numpy"):
        yield


def lazy():
    return EAGER.copy(data={key: nf.asarray(x.values) for key, x in EAGER.items()})


def run(program, ds):
    return eval(program, {**NAMES, "ds": ds, "d": ds.heat, "n": ds.days})


def in_memory(program):
    """By xarray's own code. Its accelerators would take seconds to compile."""
    # With flox, these have their dimensions in another order, and keep scalar coordinates.
    by_flox = any(word in program for word in ("quantile", "groupby([", "Unique", "cumsum"))
    with xr.set_options(use_flox=by_flox, use_numbagg=False, use_bottleneck="fill(" in program):
        return run(program, EAGER)


def assert_alike(got, wanted):
    xr.testing.assert_allclose(got, wanted, rtol=1e-11, atol=1e-11)
    xr.testing.assert_identical(got.isnull(keep_attrs=True), wanted.isnull(keep_attrs=True))


NATIVE = [
    *(
        f"d.groupby('time.month').{name}()"
        for name in ("mean", "sum", "prod", "min", "max", "count", "median")
    ),
    *(f"d.resample(time='MS').{name}()" for name in ("mean", "sum", "max", "count", "first", "last", "std")),
    *(f"n.resample(time='MS').{name}()" for name in ("mean", "sum", "min", "first")),
    *(f"d.rolling(time=5).{name}()" for name in ("mean", "sum", "prod", "min", "max", "count", "median")),
    *(f"n.rolling(time=4, min_periods=1).{name}()" for name in ("mean", "sum", "max", "count")),
    *(f"d.cumulative('time').{name}()" for name in ("sum", "mean", "max", "count")),
    *"""\
d.groupby('kind').var(ddof=1, keep_attrs=False)
d.groupby('kind').mean(skipna=False)
d.groupby('kind').mean(...)
d.groupby('kind').max(['time', 'lat'])
d.groupby('time.month').sum(min_count=3)
d.groupby('time.season').last(skipna=False)
(d > 285).groupby('time.year').any()
(d > 270).resample(time='MS').all()
d.groupby('region').mean()
d.groupby('region').first()
d.groupby('lon').mean(...)
d.groupby(d.time.dt.month % 2).mean()
d.groupby(['time.year', 'kind']).mean()
d.groupby(kind=Unique(), lat=Bins([-90, 10, 90])).sum()
d.groupby_bins('lat', [-90, -60, 10, 90]).mean()
d.groupby('kind').quantile(0.3)
d.groupby('kind').quantile([0.1, 0.9], skipna=False)
d.resample(time='QS-DEC').quantile([0.1, 0.9])
d.resample(time=Seasons(['DJF', 'MAM', 'JJA', 'SON'])).mean()
d.convert_calendar('noleap').resample(time='YS').max()
d.groupby('time.month') - d.groupby('time.month').mean()
d.groupby('time.month') / xr.DataArray(np.arange(1, 13), {'month': np.arange(1, 13)})
d.groupby(d.region.fillna(7)) - d.groupby(d.region.fillna(7)).mean()
ds[['heat', 'days']].groupby('kind').mean()
ds[['heat', 'days']].groupby('kind').quantile([0.1, 0.9])
ds[['heat', 'days']].resample(time='YS').max()
ds.groupby('time.season').mean()
ds.groupby('kind') - ds.groupby('kind').mean()
d.groupby('time.year').cumsum()
d.groupby('kind').cumsum('time', skipna=False)
d.groupby(['time.year', 'kind']).cumsum()
d.groupby_bins('lon', [0.5, 2.5]).cumsum()
d.groupby_bins('lat', [-10, 90]).cumsum()
d.resample(time='MS').cumsum()
d.resample(time='QS').cumprod(keep_attrs=False)
n.groupby('time.season').cumsum()
(d > 280).groupby('time.month').cumsum()
ds[['heat', 'days']].groupby('kind').cumsum()
ds.assign(days=n.compute()).drop_vars('height').resample(time='YS').cumsum()
d.isel(lat=[2, 1, 0], lon=[1, 2]).sortby('lat')
d.rolling(time=4, center=True, min_periods=2).std(ddof=1)
d.rolling(time=99, center=True, min_periods=30).mean(keep_attrs=False)
d.rolling(time=3, lon=2, min_periods=2).mean()
d.rolling(time=3, center=True).construct('window').mean('window')
d.rolling(time=3).construct('w', stride=2).fillna(0).dot(xr.DataArray([1, 2, 1], dims='w'))
d.rolling(time=3, min_periods=1).reduce(np.nanmax)
ds.rolling(time=3).mean()
ds.rolling(time=3).max(keep_attrs=False)
ds.cumulative('time', min_periods=4).sum()
d.idxmax('lat')
d.where(d > 283).idxmin('lat', fill_value=99)
d[:, 20, 1].idxmax()
n.assign_coords(lat=[7, 8, 9]).idxmin('lat')
ds.idxmax('lat')
d.ffill('time')
d.bfill('time', limit=1)
ds.ffill('time', limit=2)
d.differentiate('time', datetime_unit='D')
n.differentiate('lat', edge_order=2)
n.quantile([0.2, 0.5], 'time')
xr.zeros_like(d) + xr.full_like(n, 2.5)
d.isel(lat=0, lon=[3, 1])
d.isel(lat=[2, 0], lon=[3, 1])
d.isel(lat=xr.DataArray([2, 0], dims='site'), lon=xr.DataArray([3, 1], dims='site'))""".splitlines(),
]


@pytest.mark.parametrize("program", NATIVE)
def test_it_runs_on_our_stages_with_flox_or_without(program):
    wanted = in_memory(program)
    for accelerated in (True, False):
        options = dict.fromkeys(["use_flox", "use_numbagg", "use_bottleneck"], accelerated)
        with xr.set_options(**options), nf.options(prevent_unpack=True):
            got = run(program, lazy())
        main = got.heat if isinstance(got, xr.Dataset) else got
        assert isinstance(main.data, nf.Array)
        assert not main.data.explain().delegated
        assert_alike(got.compute(), wanted)


BY_DASK = """\
d.idxmax('time')
d[0, :, 1].idxmin()
d.fillna(0).interp(lat=[-10, 20], method='quadratic')
d.interpolate_na('time')
d.fillna(d.time.dt.dayofyear).rolling(time=3).argmax()
d.groupby('kind').mean('lon')
d.groupby('kind').map(lambda x: x - x.mean())
d.map_blocks(lambda x: x + 1)
d.time.where(d > 280)
xr.where(d > 280, 'hot', 'cold')
d.time + n * np.timedelta64(1, 'D')
n.astype(str)
xr.apply_ufunc(np.sort, d, input_core_dims=[['time']], output_core_dims=[['time']], dask='parallelized')
ds.assign(wind=ds.heat.copy(data=ds.heat.values)).groupby('kind').mean()
ds.assign(seen=ds.time.chunk()).max('time')""".splitlines()


@pytest.mark.parametrize("program", BY_DASK)
def test_the_rest_works_as_on_a_dask_array(program):
    with xr.set_options(use_numbagg=False):
        got = run(program, lazy().chunk(lon=3).assign_coords(EAGER.coords)).compute()
    xr.testing.assert_allclose(got, in_memory(program), check_dim_order=False)


WHOLE_SLICES = """\
d.interpolate_na('time')
d.rank('time')
d.polyfit('time', 2, full=True)
d[0, :, 0].polyfit('time', 1, cov=True)
d.fillna(0).polyfit('time', 2, full=True)
d.fillna(0).polyfit('lat', 2, full=True)
d.where(d.lat > 0).polyfit('time', 1, full=True)
ds.polyfit('time', 1, w=np.arange(52))
xr.apply_ufunc(np.vecdot, d.fillna(0), n, input_core_dims=[['time']] * 2, dask='parallelized')""".splitlines()


@pytest.mark.parametrize("where", ["threads", "client"])
@pytest.mark.parametrize("program", WHOLE_SLICES)
def test_a_dimension_need_not_be_in_one_chunk(program, where, request):
    if where == "client":
        request.getfixturevalue("client")
    got = run(program, lazy().chunk(time=10, lon=3).assign_coords(EAGER.coords)).compute()
    xr.testing.assert_allclose(got, run(program, EAGER))


@pytest.mark.parametrize("times", [np.arange(2000), np.arange(2000) % 2], ids=["full rank", "deficient"])
@pytest.mark.filterwarnings("ignore:Polyfit may be poorly conditioned")
def test_the_memory_limit_changes_no_bit_of_a_fit(times):
    values, found = np.random.default_rng(0).standard_normal((2000, 1503)), []
    for limit in "64MiB", "100MiB", "2GiB":
        with nf.options(memory_limit=limit, threads=1):
            x = xr.DataArray(nf.asarray(values), {"time": times}, ("time", "x"))
            found.append(x.polyfit("time", 2).polyfit_coefficients.values)
    assert len({each.tobytes() for each in found}) == 1
    expected = x.copy(data=values).polyfit("time", 2).polyfit_coefficients
    np.testing.assert_allclose(found[0], expected, rtol=1e-6)


def test_whole_slices_are_in_chunks_that_fit():
    seen, maps = [], xr.DataArray(nf.ones((500, 100, 100), chunks=(5, -1, -1)), dims=("time", "y", "x"))

    def total(x):
        seen.append(x.nbytes)
        return x.sum(-1)

    with nf.options(memory_limit="64MiB"):
        options = {"input_core_dims": [["time"]], "dask": "parallelized", "output_dtypes": [float]}
        assert (xr.apply_ufunc(total, maps, **options).values == 500).all()
    assert 0 < max(seen) < 2**23


@pytest.mark.parametrize("name", ["mean", "count", "max", "first"])
def test_groups_by_lazy_labels(name):
    def program(ds):
        grouped = ds.heat.assign_coords(days=ds.days).groupby(days=BinGrouper([0, 3, 8, 20, 30]))
        return getattr(grouped, name)()

    with nf.options(prevent_unpack=True):
        got = program(lazy().transpose(*DIMS))
    with xr.set_options(use_flox=False):
        xr.testing.assert_allclose(got.compute(), program(EAGER.transpose(*DIMS)))


def test_groups_neither_drift_nor_wrap():
    def grouped(values):
        return xr.DataArray(nf.asarray(values), {"k": ("n", np.zeros(len(values), int))}, "n").groupby("k")

    assert grouped(np.full(400_000, 288.15, np.float32)).mean().values == np.float32(288.15)
    with pytest.raises(OverflowError):
        grouped(np.full(8, 2**62)).sum().compute()


@pytest.mark.parametrize("chunks", [None, (7, 2)])
@pytest.mark.parametrize("is_sorted", [True, False])
@pytest.mark.parametrize("dtype", ["f4", "f8", "i2"])
def test_running_sums_start_again_in_each_group(backend, chunks, is_sorted, dtype):
    rng = np.random.default_rng(1)
    values, labels = rng.integers(-9, 9, (60, 5)).astype(dtype), rng.integers(0, 4, 60)
    labels = np.sort(labels)[::-1] if is_sorted else labels
    if dtype != "i2":
        values[[3, 20, 41], [0, 1, 2]] = np.inf, np.nan, 2.0**100
    wanted = np.empty(values.shape, values.cumsum().dtype)
    for label in range(4):
        wanted[labels == label] = np.nancumsum(values[labels == label], 0)
    d = xr.DataArray(nf.asarray(values, chunks=chunks), {"k": ("n", labels)}, ("n", "m"))
    with nf.options(backend=backend):
        np.testing.assert_array_equal(d.groupby("k").cumsum().T.values, wanted, strict=True)


def test_only_a_groups_own_running_sum_can_overflow():
    d = xr.DataArray(nf.full(4, 2**62), {"k": ("n", [0, 1, 2, 3])}, "n")
    assert d.groupby("k").cumsum().values.tolist() == [2**62] * 4
    with pytest.raises(OverflowError):
        d.groupby(d.k // 2).cumsum().compute()


def test_consecutive_positions_give_a_copy():
    d = lazy().heat
    taken = d.isel(time=[0, 1, 2])
    taken += 1
    xr.testing.assert_identical(d.compute(), EAGER.heat)
    with pytest.raises(IndexError):
        d.isel(lat=[1, 2, 3])


@pytest.mark.parametrize(
    "program",
    [
        "d.rolling_exp(time=10).mean()",
        "d.rolling_exp(time=1).mean(keep_attrs=False)",
        "d.rolling_exp(lon=0.3, window_type='alpha', min_weight=0.5).mean()",
        "d.astype('f4').rolling_exp(time=4, window_type='halflife').mean()",
        "d.where(d.time != d.time[2], np.inf).rolling_exp(time=3).mean()",
        "n.rolling_exp(time=5).mean()",
        "n.astype('i8').rolling_exp(time=5).mean()",
        "ds.rolling_exp(time=5).mean()",
    ],
)
@pytest.mark.parametrize("chunks", [-1, 9])
def test_exponential_means(program, chunks, backend):
    ds = EAGER.copy(data={key: nf.asarray(x.values, chunks=chunks) for key, x in EAGER.items()})
    with nf.options(prevent_unpack=True, backend=backend):
        got, wanted = run(program, ds), run(program, EAGER)
        assert not (got.heat if isinstance(got, xr.Dataset) else got).data.explain().delegated
        got = got.compute()
    xr.testing.assert_allclose(got, wanted, rtol=1e-6)
    xr.testing.assert_identical(xr.zeros_like(got), xr.zeros_like(wanted))
    assert getattr(got, "dtype", None) == getattr(wanted, "dtype", None)


def test_a_dataset_is_computed_in_one_plan():
    noise = da.random.default_rng().random(50, chunks=10).map_blocks(np.random.permutation)
    ds = xr.Dataset({"plain": ("n", noise), "ours": ("n", nf.asarray(noise) * 2)})
    for got in ds.compute(), *nf.compute(ds), xr.merge(nf.compute({"a": [ds.plain, ds.ours]})[0]["a"]):
        assert type(got.ours.data) is type(got.plain.data) is np.ndarray
        np.testing.assert_array_equal(got.ours, got.plain * 2)
    assert isinstance(ds.ours.data, nf.Array)


def test_every_hook_has_its_target():
    for hook in hooks.HOOKS:
        owner, name = hooks.owner_of(hook)
        assert getattr(owner, name).__code__.co_name == "hooked", hook.target


def test_without_any_private_hook_the_work_is_still_right():
    programs = [
        "d.groupby('time.month') - d.groupby('time.month').mean()",
        "d.resample(time='MS').max()",
        "d.rolling(time=5, min_periods=1).mean()",
        "d.ffill('time')",
        "d.isel(lat=0, lon=[3, 1])",
    ]
    script = f"""
import runpy, sys, types
sys.modules["ndfold.xarray_dispatch.hooks"] = types.SimpleNamespace(install=lambda _: None)
import ndfold as nf, xarray as xr
del sys.modules["ndfold.xarray_dispatch.hooks"]
from ndfold.xarray_dispatch import hooks
hooks.HOOKS[:] = [h if h.target.startswith("xarray:") else h._replace(needs=("gone",)) for h in hooks.HOOKS]
hooks.install(xr)
test = types.SimpleNamespace(**runpy.run_path({__file__!r}))
xr.set_options(use_numbagg=False, use_bottleneck=True)
for program in {programs!r}:
    with nf.options(backend="numpy"):
        xr.testing.assert_allclose(test.run(program, test.lazy()).compute(), test.in_memory(program))
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("dtype", ["i4", "u1", "bool", "f8"])
@pytest.mark.parametrize("name", ["sum", "prod"])
@pytest.mark.parametrize("skipna", [None, False])
def test_min_count_holds_for_every_dtype(dtype, name, skipna):
    values = np.arange(1, 6).astype(dtype)
    d = xr.DataArray(nf.asarray(values), {"time": xr.date_range("2000-01-29", periods=5)})
    for groups in d.resample(time="MS"), d.groupby("time.month"):
        with nf.options(backend="numpy"):
            found = getattr(groups, name)(min_count=3, skipna=skipna).values
        np.testing.assert_array_equal(found, [getattr(values[:3], name)(), np.nan])


@pytest.mark.parametrize("edge_order", [1, 2])
def test_the_derivative_of_booleans_is_float(edge_order):
    d = xr.DataArray([True, False, False, True], {"lat": [0.0, 2, 4, 6]})
    found = d.copy(data=nf.asarray(d.values)).differentiate("lat", edge_order)
    xr.testing.assert_identical(found.compute(), d.astype(float).differentiate("lat", edge_order))
