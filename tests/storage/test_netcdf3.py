import os
import struct

import netCDF4
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy.io import netcdf_file

import ndfold as nf
from ndfold.storage.formats import OpenRequest, dispatch
from ndfold.storage.location import Location

KINDS = ["NETCDF3_CLASSIC", "NETCDF3_64BIT_OFFSET", "NETCDF3_64BIT_DATA"]
MIXED = {"a": ("i2", "tx"), "b": ("f8", "xy"), "c": ("i1", "t"), "d": ("f4", ""), "é": ("i1", "x")}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "x.nc"


def written(path, kind, variables, records=5):
    lengths, arrays = {"t": records, "x": 3, "y": 4}, {}
    with netCDF4.Dataset(path, "w", format=kind) as file:
        file.title = "odd"
        for name, length in lengths.items():
            file.createDimension(name, None if name == "t" else length)
        for name, (dtype, dimensions) in variables.items():
            file.createVariable(name, dtype, tuple(dimensions)).valid_max = np.int16(120)
        for n, (name, (dtype, dimensions)) in enumerate(variables.items()):
            shape = [lengths[each] for each in dimensions]
            arrays[name] = np.arange(n + 1, n + 1 + np.prod(shape)).reshape(shape).astype(dtype)
            file[name][...] = arrays[name]
    return arrays


def read_all(path):
    arrays = {}
    for name, stored in dispatch.members(OpenRequest(Location.of(path))).items():
        if not isinstance(stored, nf.FormatError):
            arrays[name] = np.empty(stored.shape, stored.dtype)
            if arrays[name].size:
                with stored.open() as handle:
                    handle.read(tuple(map(range, stored.shape)), arrays[name])
    return arrays


def assert_same(actual, expected):
    assert actual.keys() == expected.keys()
    for name in expected:
        assert_array_equal(actual[name], expected[name], strict=True)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("records", [0, 1, 5])
@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("variables", [MIXED, {"a": ("i2", "tx")}, {"a": ("i1", "t")}, {"a": ("i4", "y")}])
def test_what_netcdf_writes(path, kind, records, streamed, variables):
    expected = written(path, kind, variables, records)
    if streamed:
        with open(path, "r+b") as file:
            file.seek(4)
            file.write(b"\xff" * (8 if kind.endswith("DATA") else 4))
    assert_same(read_all(path), expected)


def test_the_types_of_cdf5(path):
    expected = written(path, KINDS[2], {dtype: (dtype, "tx") for dtype in ["u1", "u2", "u4", "i8", "u8"]})
    assert_same(read_all(path), expected)


@pytest.mark.parametrize("names", ["a", "ab"])
@pytest.mark.parametrize("records", [0, 3])
def test_what_scipy_writes(path, names, records):
    data = np.arange(records * 3, dtype="i2").reshape(records, 3)
    with netcdf_file(path, "w") as file:
        file.createDimension("t", None)
        file.createDimension("x", 3)
        for name in names:
            file.createVariable(name, "i2", ("t", "x"))[:records] = data
    assert_same(read_all(path), dict.fromkeys(names, data))


def test_slices_on_a_cluster(path, client):
    expected = written(path, KINDS[1], MIXED)["a"]
    assert_array_equal(nf.open(path, "a", chunks=2)[::-2, 1:].compute(), expected[::-2, 1:])


def test_a_remote_file(path, s3):
    bucket, options = s3
    expected = written(path, KINDS[0], MIXED)["a"]
    filesystem, key = Location.of(f"{bucket}/x.nc", options).filesystem()
    filesystem.put_file(path, key)
    assert_array_equal(nf.open(f"{bucket}/x.nc", "a", storage_options=options).compute(), expected)


def test_text_and_too_many_axes_refuse_only_themselves(path):
    with netCDF4.Dataset(path, "w", format=KINDS[0]) as file:
        file.createDimension("x", 1)
        file.createVariable("text", "S1", "x")
        file.createVariable("deep", "i4", ("x",) * 40)
        file.createVariable("a", "i4", "x")[:] = 7
    assert nf.open(path).compute() == [7]
    for name, message in {"text": "holds text", "deep": "40 axes"}.items():
        with pytest.raises(nf.FormatError, match=message):
            nf.open(path, name)


@pytest.mark.parametrize(
    "fields",
    [(10, 2**31 - 1), (10, 1, 2**31 - 1), (0, 0, 0, 0, 11, 1, 1, 65 << 24, 2000)],
    ids=["dimensions", "name", "rank"],
)
def test_limits(path, fields):
    path.write_bytes(b"CDF\x01" + struct.pack(f">{len(fields) + 1}I", 0, *fields))
    os.truncate(path, 2**33)
    with pytest.raises(nf.FormatError, match=r"x\.nc.*limit of"):
        nf.open(path)


@pytest.mark.parametrize("kind", KINDS)
def test_every_truncation_is_refused_at_open(path, kind):
    written(path, kind, MIXED)
    for size in reversed(range(path.stat().st_size - 3)):  # the last three bytes are padding
        os.truncate(path, size)
        with pytest.raises(nf.FormatError, match=r"x\.nc"):
            nf.open(path, "b")


@pytest.mark.parametrize("kind", KINDS)
def test_a_damaged_header_is_refused_or_read_as_netcdf_reads_it(path, kind):
    written(path, kind, MIXED)
    whole, random, compared = path.read_bytes(), np.random.default_rng(3), 0
    header = dispatch.member(OpenRequest(Location.of(path), "b")).offset
    for _ in range(500):
        damaged = bytearray(whole)
        for position in random.integers(4, header, random.integers(1, 3)):
            damaged[position] = random.choice([0, 1, 2, 3, 4, 127, damaged[position] ^ 8, 255])
        path.write_bytes(damaged)
        try:
            actual = read_all(path)
        except nf.FormatError:
            continue
        try:
            file = netCDF4.Dataset(path)
        except (OSError, UnicodeDecodeError):  # it is stricter about what does not touch the values
            continue
        with file:
            file.set_auto_maskandscale(False)
            for name in actual.keys() & file.variables.keys():
                assert_array_equal(actual[name], file[name][...], strict=True)
                compared += 1
    assert compared > 100
