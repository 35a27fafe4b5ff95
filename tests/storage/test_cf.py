import pickle

import netCDF4
import numpy as np
import pytest
import xarray as xr
from dask.base import tokenize
from numpy.testing import assert_array_equal

import ndfold as nf
from ndfold.array import expression
from ndfold.storage.formats import cf
from ndfold.storage.memory import InMemory
from ndfold.storage.origins import origin
from ndfold.storage.protocol import Description
from ndfold.storage.variables import Variable

pytestmark = pytest.mark.filterwarnings("ignore::xarray.SerializationWarning")

f4, f8 = np.float32, np.float64
PACKINGS = [
    {},
    {"scale_factor": f4(0.1)},
    {"scale_factor": 0.1},
    {"add_offset": f4(273.15)},
    {"scale_factor": f4(0.1), "add_offset": f4(273.15)},
    {"scale_factor": f8(0.1), "add_offset": f8(273.15)},
    {"scale_factor": f4(0.1), "add_offset": f8(273.15)},
    {"scale_factor": 0.1, "add_offset": 7},
]


def decoded(data, attrs):
    stored = InMemory(np.asarray(data)).described(Description("x", None, attrs, "cf"))
    return nf.Array(Variable([stored]).values())


@pytest.mark.parametrize("dtype", ["i1", "u1", "i2", "u2", "i4", "u4", "i8", "f2", "f4", "f8"])
@pytest.mark.parametrize("packing", PACKINGS, ids=str)
def test_dtypes_and_bits_are_xarrays(dtype, packing):
    data = (np.arange(-20, 20) * 3).astype(dtype)
    sign = {"_Unsigned": "false" if dtype[0] == "u" else "true"}
    for marks in [
        {},
        {"_FillValue": data[3]},
        {"_FillValue": np.nan},
        {"missing_value": data[[5, 30]]},
        {"_FillValue": data[3], "missing_value": [6, 9]},
        {"missing_value": "none"},
        sign,
        {"_FillValue": data[3], **sign},
        {"_FillValue": data[3], "missing_value": data[4], **sign},
    ]:
        attrs = packing | marks
        expected = xr.decode_cf(xr.Dataset({"x": ("n", data, attrs)})).x.values
        if dtype in ("i4", "u4", "i8") and expected.dtype.kind == "f":
            # xarray rounds before it compares, so it misses a large mark or takes its neighbours for it.
            signed = {key: marks[key] for key in marks.keys() & sign}
            unmarked = xr.decode_cf(xr.Dataset({"x": ("n", data, packing | signed)})).x.values
            seen = data.view(dtype.translate(str.maketrans("iu", "ui"))) if signed else data
            listed = np.ravel(marks.get("missing_value", [])).tolist()
            missing = [each in listed for each in seen.tolist()] | (data == marks.get("_FillValue", np.nan))
            expected = np.where(missing, np.nan, unmarked.astype(expected.dtype))
        x = pickle.loads(pickle.dumps(decoded(data, attrs)))
        if dtype == "i8" and not packing and marks.keys() > sign.keys():  # just below 2**64
            with pytest.raises(ValueError, match="would round"):
                x.compute()
            x, expected = x[20:], expected[20:]
        actual = x.compute()
        assert (actual.dtype, actual.tobytes()) == (expected.dtype, expected.tobytes()), attrs


def test_an_integer_scale_loses_nothing():
    scale = {"scale_factor": np.int16(2)}
    assert_array_equal(decoded(np.int16([1, 2]), scale).compute(), np.int16([2, 4]), strict=True)
    assert_array_equal(decoded([1.25], scale).compute(), [2.5])
    assert_array_equal(decoded(np.int16([1, 2]), scale | {"_FillValue": 1}).compute(), [np.nan, 4])


@pytest.mark.parametrize("scale", ["0.1", [1.0, 2.0], []], ids=repr)
def test_a_scale_that_is_no_number_is_refused(scale):
    with pytest.raises(nf.FormatError, match=r"scale_factor.*decode=False"):
        decoded(np.arange(3), {"scale_factor": scale})


@pytest.mark.parametrize("kind", ["NETCDF4", "NETCDF3_CLASSIC"])
@pytest.mark.parametrize("number", [f4, f8])
def test_packed_values_have_their_physical_mean(tmp_path, kind, number):
    path, packed = tmp_path / "t.nc", np.int16([[100, -32767], [300, 500]])
    with netCDF4.Dataset(path, "w", format=kind) as file:
        file.createDimension("time", None)
        file.createDimension("x", 2)
        variable = file.createVariable("t", "i2", ("time", "x"), fill_value=-32767)
        variable[:] = packed
        variable.setncatts({"scale_factor": number(0.01), "add_offset": number(280)})
        file.createVariable("time", "i4", "time").units = "days since 2000-01-01"
        file["time"][:] = [0, 1]
    with xr.open_dataset(path) as expected:
        assert_array_equal(nf.open(path, "t").compute(), expected.t.values, strict=True)
    assert nf.open(path, "t").mean(skipna=True).compute() == pytest.approx(283)
    assert_array_equal(nf.open(path, "t", decode=False).compute(), packed, strict=True)
    assert_array_equal(nf.open(path, "time").compute(), np.int32([0, 1]), strict=True)


KINDS = ["NETCDF4", "NETCDF4_CLASSIC", "NETCDF3_CLASSIC", "NETCDF3_64BIT_DATA"]
nan = np.nan


def written(path, kind, dtype, values, length=None, **attrs):
    """A variable whose first stored values are these."""
    with netCDF4.Dataset(path, "w", format=kind) as file:
        file.createDimension("n", length or len(values))
        variable = file.createVariable("v", dtype, "n", fill_value=attrs.pop("_FillValue", None))
        variable.set_auto_maskandscale(False)
        variable[: len(values)] = values
        variable.setncatts(attrs)
    return path


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_a_float_that_was_never_written_is_missing(tmp_path, kind, dtype, backend):
    x = nf.open(path := written(tmp_path / "v.nc", kind, dtype, [2, 4], length=3))
    assert_array_equal(x.compute(), np.array([2, 4, nan], dtype), strict=True)
    assert x.mean(skipna=True).compute() == float(nf.open_dataset(path).v.mean()) == 3
    assert nf.open(path, decode=False)[2].compute() == 9.969209968386869e36


@pytest.mark.parametrize("kind", KINDS)
def test_the_default_fill_counts_only_where_netcdf_says(tmp_path, kind):
    path = tmp_path / "v.nc"
    plain = nf.open(written(path, kind, "i2", [2], length=2))
    assert_array_equal(plain.compute(), np.int16([2, -32767]), strict=True)
    assert_array_equal(
        nf.open(written(path, kind, "i2", [2], length=2, scale_factor=0.5)).compute(), [1, nan]
    )
    assert_array_equal(nf.open(written(path, kind, "i1", [-127], scale_factor=2.0)).compute(), [-254])
    replaced = nf.open(written(path, kind, "f8", [9.969209968386869e36], length=2, _FillValue=-1))
    assert_array_equal(replaced.compute(), [9.969209968386869e36, nan])


@pytest.mark.parametrize("name", ["x.h5", "x.zarr"])
def test_other_formats_have_no_default_fill(tmp_path, name):
    nf.save([9.969209968386869e36], tmp_path / name, name="x")
    assert nf.open(tmp_path / name).compute() == 9.969209968386869e36


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", ["i2", "i4", "f4", "f8"])
@pytest.mark.parametrize("limits", [{"valid_range": [0, 100]}, {"valid_min": 0, "valid_max": 100}], ids=str)
def test_values_outside_a_valid_range_are_missing(tmp_path, kind, dtype, limits):
    attrs = {key: np.array(value, dtype) for key, value in limits.items()}
    path = written(tmp_path / "v.nc", kind, dtype, [20, 40, 30000, -1, 0, 100], **attrs)
    assert nf.open(path)[:3].mean(skipna=True).compute() == 30
    for x in nf.open(path).compute(), nf.open_dataset(path).v.values:
        assert_array_equal(x, [20, 40, nan, nan, 0, 100])


@pytest.mark.parametrize(
    ("data", "attrs", "expected"),
    [
        (np.int16([1, 200]), {"valid_max": np.int16(100), "scale_factor": f4(0.5)}, f4([0.5, nan])),
        # Limits of the scale's type are physical values.
        (np.int16([0, 100, 101]), {"valid_max": f4(1), "scale_factor": f4(0.01)}, f4([0, 1, nan])),
        (np.int16([-3, -2, 1]), {"valid_range": [0.0, 1.0], "scale_factor": -0.5}, f8([nan, 1, nan])),
        (np.int16([0, 5]), {"valid_range": f4([150, 1e9]), "add_offset": f4(148)}, f8([nan, 153])),
        (np.int8([-56, -55]), {"valid_range": np.int8([0, -56]), "_Unsigned": "true"}, f4([200, nan])),
        (np.int8([-56, -55]), {"valid_range": np.int16([0, 200]), "_Unsigned": "true"}, f4([200, nan])),
        (f4([0.1, 0.2]), {"valid_max": 0.1}, f4([0.1, nan])),
        # These exclude nothing, or cannot be about these numbers.
        (np.uint8([0, 255]), {"valid_range": np.uint8([0, 255])}, np.uint8([0, 255])),
        (np.int8([-1, 5]), {"valid_range": np.int16([0, 255])}, np.int8([-1, 5])),
        (np.int16([-1, 5]), {"valid_range": np.int16([0, -2])}, np.int16([-1, 5])),
        (np.int16([-1, 5]), {"valid_range": "0 to 1"}, np.int16([-1, 5])),
        # A mark is compared with the stored value, before any rounding.
        (np.int64([2**62, 2**62 + 1]), {"_FillValue": 2**62 + 1}, f8([2.0**62, nan])),
        (np.uint64([2**63, 2**63 + 1]), {"missing_value": 2**63 + 1}, f8([2.0**63, nan])),
        (np.int32([2**31 - 2]), {"_FillValue": 2**31 - 1, "scale_factor": f4(1)}, f4([2.0**31])),
        (f4([1e20, 1]), {"missing_value": f8(1e20)}, f4([nan, 1])),
        (f4([-999, 1]), {"missing_value": "-999"}, f4([nan, 1])),
        (np.float16([np.inf, 0]), {"missing_value": [1e20, 1e-20]}, np.float16([np.inf, 0])),
        *[(np.int8([-1]), {"_Unsigned": each}, np.uint8([255])) for each in ("True", "TRUE", b"true")],
    ],
    ids=str,
)
def test_limits_and_marks(data, attrs, expected):
    assert_array_equal(decoded(data, attrs).compute(), expected, strict=True)


@pytest.mark.parametrize("dtype", ["i8", "u8"])
@pytest.mark.parametrize("marked", [{"_FillValue": 2**60 + 1}, {"missing_value": 2**60 + 1}], ids=str)
def test_a_64_bit_integer_is_exact_or_raises(dtype, marked, backend):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    near = {
        sign * 2**power + step
        for sign in (1, -1)
        for power in (0, 53, 54, 63, 64)
        for step in (-2048, -2, -1, 0, 1, 2)
    }
    for n in (n for n in near if low <= n <= high):
        x = decoded(np.array([n, 2**60 + 1], dtype), marked)
        if float(n) == n:
            assert_array_equal(x.compute(), [n, nan])
        else:
            with pytest.raises(ValueError, match="would round"):
                x.compute()


@pytest.mark.parametrize("attrs", [{"_FillValue": -1}, {"valid_min": 0}], ids=str)
def test_only_work_that_takes_a_rounded_integer_raises(tmp_path, attrs):
    stored = np.int64([2**53 + 1, -1, 2, 2**53 + 2])
    x = nf.open(path := written(tmp_path / "ids.nc", "NETCDF4", "i8", stored, **attrs))
    for refused in (
        x,
        x.max(skipna=True),
        x == 2**53,
        x[[0]],
        x.cumsum(),
        nf.open_all(path)["v"],
        nf.open_dataset(path).v,
    ):
        with pytest.raises(ValueError, match=r"ids\.nc.*v.*would round.*decode=False"):
            refused.compute()
    for taken in x[2:], x[[2, 3]], x.reshape(2, 2)[1]:
        assert taken.compute().tolist() == [2, 2**53 + 2]
    assert_array_equal(nf.open(path, decode=False).compute(), stored, strict=True)


@pytest.mark.parametrize("marked", [{}, {"valid_min": 1}], ids=str)
@pytest.mark.parametrize("dtype", ["u8", "f4", "f8"])
def test_joining_with_other_dtypes_rounds_no_integer(tmp_path, dtype, marked):
    written(tmp_path / "1.nc", "NETCDF4", dtype, [5], **marked)
    written(tmp_path / "2.nc", "NETCDF4", "i8", [-(2**53) - 2, 2**53 + 1])
    x = nf.open(tmp_path / "*.nc")
    assert x[:2].compute().tolist() == [5, -(2**53) - 2]
    with pytest.raises(ValueError, match=r"2\.nc.*would round.*one by one"):
        x.compute()


def test_joining_sparse_files_rounds_no_integer(tmp_path):
    for name, value in ("1.zarr", 0.5), ("2.zarr", 2**53 + 1):
        nf.save(nf.coo([value], [[0]], 2), tmp_path / name)
    with pytest.raises(ValueError, match=r"2\.zarr.*would round"):
        nf.open(tmp_path / "*.zarr").sum().compute()


def test_the_check_for_rounding_takes_no_loop_of_its_own():
    narrow, wide = (
        decoded(np.arange(1000, dtype=dtype), {"_FillValue": 7}).max().explain(backend="llvm", source=True)
        for dtype in ("i4", "i8")
    )
    assert len(wide.source) == len(narrow.source)


def write_dataset(dataset, path):
    if path.suffix == ".nc":
        return dataset.to_netcdf(path)
    return dataset.to_zarr(path, zarr_format=int(path.stem[-1]), consolidated=False)


@pytest.mark.parametrize("name", ["t.nc", "v2.zarr", "v3.zarr"])
def test_a_missing_time_is_nan_and_other_times_stay_exact(tmp_path, name):
    times = np.array(["2020-01-01", "NaT", "2020-01-03"], "M8[ns]")
    exact = times[0] + np.array([0, 1, 2**53 + 1], "m8[ns]")
    dataset = xr.Dataset({"t": ("n", times), "lag": ("n", times - times[0]), "exact": ("n", exact)})
    write_dataset(dataset, tmp_path / name)
    found = nf.open_all(tmp_path / name)
    for each in "t", "lag":
        assert_array_equal(found[each].compute(), [0, nan, 2])
    assert_array_equal(found["exact"].compute(), np.int64([0, 1, 2**53 + 1]), strict=True)


def test_many_times_are_never_rounded(monkeypatch):
    times, attrs = 2**60 + np.arange(2**20 + 1), {"units": "nanoseconds since 1970-01-01"}
    assert_array_equal(decoded(times, attrs).compute(), times, strict=True)
    times[-1] = -(2**63)
    with pytest.raises(ValueError, match="would round"):
        decoded(times, attrs).min(skipna=True).compute()
    assert decoded(times, {"units": "m"}).dtype == np.int64
    monkeypatch.setattr(cf, "SEARCHED_TIMES", 10)
    assert_array_equal(decoded(times, attrs)[:-1].compute(), times[:-1], strict=True)
    with pytest.raises(ValueError, match="NaT"):
        decoded(times, attrs).min().compute()


@pytest.mark.parametrize("kind", KINDS)
def test_integers_that_become_floats_have_the_default_fill(tmp_path, kind):
    path = written(tmp_path / "v.nc", kind, "i4", [2, 4, -999], length=4, missing_value=np.int32(-999))
    assert_array_equal(nf.open(path).compute(), [2, 4, nan, nan])
    path = written(tmp_path / "u.nc", kind, "i1", [-1, 1], _Unsigned="True")
    assert nf.open_dataset(path).v.values.tolist() == [255, 1]


def test_decoding_fuses_with_a_read_of_the_stored_values(tmp_path):
    path = written(tmp_path / "v.nc", "NETCDF4", "i2", np.arange(1000), scale_factor=0.5, _FillValue=7)
    plan = nf.open(path).mean(skipna=True).explain()
    assert (len(plan.passes), plan.bytes_read) == (1, 2000)
    assert tokenize(nf.open(path)) == tokenize(nf.open(path)) != tokenize(nf.open(path, decode=False))


def test_open_all_leaves_out_only_what_it_is_told_to(tmp_path):
    xr.Dataset({"good": ("n", [1]), "text": ("n", ["a"]), "bad": ("n", [2])}).to_netcdf(
        path := tmp_path / "v.nc"
    )
    with netCDF4.Dataset(path, "a") as file:
        file["bad"].scale_factor = "two"
    with pytest.raises(nf.FormatError, match=r"scale_factor.*exclude=\['bad'\]"):
        nf.open_all(path)
    assert list(nf.open_all(path, exclude=["bad"])) == list(nf.open_all(path, exclude="bad")) == ["good"]


@pytest.mark.parametrize("key", [np.s_[[1, 0]], np.s_[:, [2, 1]], np.s_[1:, [2, 2]], np.s_[[0, 1], [2, 0]]])
def test_listed_values_of_a_packed_variable_still_count_as_its_own(tmp_path, key):
    values = xr.DataArray(np.arange(6.0).reshape(2, 3), name="t", attrs={"units": "K"})
    values.encoding = {"dtype": "i2", "scale_factor": 0.5, "_FillValue": -1}
    values.to_netcdf(tmp_path / "t.nc")
    x = nf.open(tmp_path / "t.nc")
    assert origin(expression(x[key])).copied.attrs["units"] == b"K"
    assert origin(expression((2 * x)[key])).copied is None
