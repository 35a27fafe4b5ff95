import pickle
import tracemalloc

import netCDF4
import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_array_equal

import ndfold as nf
from ndfold.storage.formats import Asked, dispatch
from ndfold.storage.formats.cf import decoded
from ndfold.storage.location import Location
from ndfold.storage.memory import InMemory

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


def read(stored):
    if isinstance(stored, InMemory):
        return stored.values
    out = np.empty(stored.shape, stored.dtype)
    with stored.open() as handle:
        handle.read(tuple(map(range, stored.shape)), out)
    return out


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
        actual = read(pickle.loads(pickle.dumps(decoded(InMemory(data), attrs))))
        assert (actual.dtype, actual.tobytes()) == (expected.dtype, expected.tobytes()), attrs


def test_an_integer_scale_loses_nothing():
    scale = {"scale_factor": np.int16(2)}
    assert_array_equal(read(decoded(InMemory(np.array([1, 2], "i2")), scale)), np.int16([2, 4]), strict=True)
    assert_array_equal(read(decoded(InMemory(np.array([1.25])), scale)), [2.5])
    assert_array_equal(read(decoded(InMemory(np.int16([1, 2])), scale | {"_FillValue": 1})), [np.nan, 4])


def test_only_the_same_decoding_has_the_same_token():
    stored = InMemory(np.arange(3.0))
    assert decoded(stored, {"units": "K", "_FillValue": np.nan}) is stored
    variants = [*PACKINGS, {"_FillValue": 1}, {"_FillValue": 2}]
    assert len({decoded(stored, attrs).token for attrs in variants * 2}) == len(variants)


@pytest.mark.parametrize("scale", ["0.1", [1.0, 2.0], []], ids=repr)
def test_a_scale_that_is_no_number_is_refused(scale):
    with pytest.raises(nf.FormatError, match=r"scale_factor.*decode=False"):
        decoded(InMemory(np.arange(3)), {"scale_factor": scale})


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


def test_a_read_allocates_no_more_than_it_declares(tmp_path):
    np.save(tmp_path / "x.npy", np.zeros(2**21, "i2"))
    plain = dispatch.member(Asked(Location.of(tmp_path / "x.npy")))
    stored = decoded(plain, {"_FillValue": 0, "missing_value": 1, "scale_factor": 0.5})
    assert (stored.files, stored.strides) == (plain.files, plain.strides)
    out = np.empty(stored.shape, stored.dtype)
    tracemalloc.start()
    with stored.open() as handle:
        handle.read((range(out.size),), out)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak <= stored.handle_bytes(out.nbytes)
