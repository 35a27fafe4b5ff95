import os
import pickle

import h5py
import ml_dtypes
import netCDF4
import numpy as np
import pytest
import xarray as xr
from dask.base import tokenize
from numpy.testing import assert_array_equal
from safetensors.numpy import save_file

import ndfold as nf
from ndfold.storage.blobs import LocalFile
from ndfold.storage.formats.lookup import find_name


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(parts):
    for n, part in enumerate(parts):
        np.save(f"part{n}.npy", part)
    return "part*.npy"


def test_a_glob_is_in_natural_order_and_a_list_in_its_own(tmp_path):
    saved([n] for n in range(12))
    assert nf.open(tmp_path / "part*.npy").compute().tolist() == list(range(12))
    assert nf.open([tmp_path / "part3.npy", "part1*.npy", "part3.npy"]).compute().tolist() == [
        3,
        1,
        10,
        11,
        3,
    ]
    assert tokenize(nf.open("part*.npy")) == tokenize(nf.open("part*.npy")) != tokenize(nf.open("part?.npy"))


@pytest.mark.parametrize("axis", [0, 1, 2, -1])
@pytest.mark.parametrize("stack", [False, True])
@pytest.mark.parametrize("chunks", [None, 3])
def test_mixed_dtypes_and_orders_with_empty_parts(axis, stack, chunks):
    rng, parts = np.random.default_rng(0), []
    for length, dtype, order in zip([0, 3, 1, 0, 5], ["u1", ">i2", "f4", "i1", "<i4"], "CFCFF", strict=True):
        shape = [4, 5, 6]
        shape[axis] = 2 if stack else length
        parts.append(rng.integers(100, size=shape).astype(dtype, order=order))
    x = nf.open(saved(parts), axis=axis, stack=stack, chunks=chunks)
    expected = (np.stack if stack else np.concatenate)(parts, axis)
    assert_array_equal(x.compute(), expected, strict=True)
    assert_array_equal(x[::-2, 1:, ::3].compute(), expected[::-2, 1:, ::3])
    assert_array_equal(x.sum(axis=1).compute(), expected.sum(axis=1))


def test_scalars_empty_parts_and_one_part():
    assert nf.open(saved([1, 2]), stack=True).compute().tolist() == [1, 2]
    with pytest.raises(ValueError, match=r"part0\.npy.*stack=True"):
        nf.open("part*.npy")
    assert nf.open(saved([np.ones((2, 0))] * 3), axis=1).compute().shape == (2, 0)
    assert nf.open(["part0.npy"], stack=True).compute().shape == (1, 2, 0)


def test_zarr_scalars_are_stacked():
    for n in (1, 2):
        nf.save(n, f"{n}.zarr")
    assert nf.open("*.zarr", stack=True).compute().tolist() == [1, 2]


@pytest.mark.parametrize(
    ("path", "keywords", "error", "message"),
    [
        ("part*.npy", {}, ValueError, r"part1\.npy has shape \(2, 4\) and part0\.npy has \(2, 3\)"),
        ("part[01].npy", {"axis": 1, "stack": True}, ValueError, r"part1\.npy.*stacked"),
        ("part*.npy", {"axis": 1}, ValueError, r"part2\.npy has shape \(2,\)"),
        ("part*.npy", {"axis": 2}, ValueError, "axis 2"),
        ("part*.npy", {"axis": None}, TypeError, "axis must be an integer"),
        ("other*.npy", {}, FileNotFoundError, r"other\*\.npy"),
        (["part0.npy", "gone.npy"], {}, FileNotFoundError, r"gone\.npy"),
        ([], {}, ValueError, "empty"),
    ],
)
def test_mismatches_name_the_files(path, keywords, error, message):
    saved([np.ones((2, 3)), np.ones((2, 4)), np.ones(2)])
    with pytest.raises(error, match=message):
        nf.open(path, **keywords)


def test_joining_with_8_bit_floats_rounds_nothing():
    save_file({"w": np.array([0.5], ml_dtypes.float8_e4m3fn)}, "a.safetensors")
    np.save("b.npy", np.int8([101]))
    assert nf.open(["a.safetensors", "b.npy"]).compute().tolist() == [0.5, 101]


def test_containers_are_joined_by_name():
    for n in range(2):
        save_file({"a": np.array([n]), "b": np.array([n + 5])}, f"{n}.safetensors")
    joined = nf.open_all("*.safetensors")
    assert {name: x.compute().tolist() for name, x in joined.items()} == {"a": [0, 1], "b": [5, 6]}
    save_file({"a": np.ones(1), "c": np.ones(1)}, "2.safetensors")
    with pytest.raises(ValueError, match=r"2\.safetensors has 'c'"):
        nf.open_all("*.safetensors")


def test_a_named_member_is_found_without_a_look_at_the_others():
    class Unlisted(dict):
        items = __iter__ = None

    assert find_name(Unlisted(a=None, b=None), "/b", "x.h5") == "b"


def test_brackets_in_names():
    os.mkdir("run [1]")
    for name, value in {"x[1].npy": 1, "x1.npy": 2, "run [1]/a.npy": 3, "run [1]/b.npy": 4}.items():
        np.save(name, [value])
    assert nf.open("x[1].npy").compute().tolist() == [1]
    assert nf.open("run [1]/*.npy").compute().tolist() == [3, 4]


@pytest.mark.parametrize(
    "name",
    ["my data.npy", "données é.npy", "UPPER.NPY", "50% #1?.npy" if os.name == "posix" else "50% #1.npy"],
)
def test_awkward_names(tmp_path, name):
    nf.save([1, 2], tmp_path / name)
    nf.store(5, tmp_path / name, 0)
    assert os.listdir() == [name] and nf.open(name).compute().tolist() == np.load(name).tolist() == [5, 2]


def test_more_files_than_descriptors():
    resource = pytest.importorskip("resource")
    data = np.arange(1200).reshape(400, 3)
    pattern, limits = saved(data), resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 30, limits[1]))
    try:
        x = nf.open(pattern, stack=True)
        result = (x - x.max(axis=0)).compute()
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert_array_equal(result, data - data.max(axis=0))


@pytest.mark.parametrize("stack", [False, True])
def test_an_inner_axis_opens_each_file_a_few_times(monkeypatch, stack):
    part = np.arange(8000, dtype="f4").reshape(2000, 4)
    x = nf.open(saved([part] * 600), axis=1, stack=stack)
    opened, open_file = [], LocalFile.open
    monkeypatch.setattr(LocalFile, "open", lambda file: opened.append(file) or open_file(file))
    assert x.max().compute() == 7999 and len(opened) <= 3 * 600


def test_many_files_on_a_cluster_make_small_tasks(client):
    x = nf.open(saved([n] for n in range(2000)), chunks=100)
    with nf.options(element_threshold=100):
        total = x.sum()
        task = next(task for key, task in total.__dask_graph__().items() if "fold" in key[0])
        assert len(pickle.dumps(task)) < 60 * 2000
        assert total.compute() == sum(range(2000))
    os.truncate("part1234.npy", 10)
    with pytest.raises(nf.SourceChangedError, match=r"part1234\.npy"):
        x.sum().compute()


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", ["u1", ">f4", "c16", "bfloat16"])
def test_raw_binary(order, dtype):
    data = np.arange(24).reshape(2, 3, 4).astype(dtype)
    with open("x.bin", "wb") as file:
        file.write(b"abc" + data.tobytes(order))
    x = nf.open("x.bin", dtype=dtype, shape=(2, -1, 4), offset=3, order=order)
    assert_array_equal(x.compute(), data.astype(x.dtype), strict=True)
    assert_array_equal(nf.open(["x.bin"] * 2, dtype=dtype, offset=3)[24:].compute(), data.ravel(order))
    assert nf.open("x.bin", dtype="u1", shape=2, offset=0).compute().tobytes() == b"ab"


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"dtype": "f8"}, "takes 8 bytes, and the file holds 12"),
        ({"dtype": "f4", "shape": 4}, "takes 16 bytes"),
        ({"dtype": "f4", "shape": 2}, "offset=0"),
        ({"dtype": "f4", "offset": 20}, "from offset 20"),
        ({"dtype": "f4", "offset": -1}, "negative"),
        ({"dtype": "f4", "shape": (-1, -1)}, "-1"),
        ({"shape": 3}, "needs a dtype"),
    ],
)
def test_raw_binary_that_does_not_fit(keywords, message):
    np.ones(3, "f4").tofile("x.bin")
    with pytest.raises(ValueError, match=message):
        nf.open("x.bin", **keywords)


@pytest.mark.parametrize("name", ["bfloat16", "float16", "float8_e5m2", "float8_e4m3fn"])
def test_narrow_floats_in_the_other_byte_order(name):
    data = np.arange(12).reshape(3, 4).astype(name)
    data.view(f"u{data.itemsize}").byteswap().tofile("x.bin")
    swapped = data.dtype.newbyteorder("S")
    sent = pickle.loads(pickle.dumps(nf.open("x.bin", dtype=swapped, shape=(3, 4))))
    assert np.dtype(name).isnative
    assert_array_equal(sent.compute(), data, strict=True)
    assert_array_equal(sent.T[::2].compute(), data.T[::2], strict=True)
    if name != "float16":
        with pytest.raises(TypeError, match="native byte order"):
            nf.asarray(np.fromfile("x.bin", swapped))


@pytest.mark.parametrize(
    ("names", "clear"),
    [
        ("lev-2 lev-1 lev0 lev1", False),
        ("lev0.25 lev0.5", False),
        ("lev0 lev0.5", False),
        ("lev-1 lev+1", False),
        ("lev0.25 lev0.50 lev1 lev10", True),
        ("2019-12-31 2020-01-02 2020-01-10", True),
        ("m-00001-of-00010 m-00002-of-00010", True),
        ("part.2 part.10", True),
        ("a-2 a-10 b1", True),
        ("v1.2.3 v1.10.0", True),
    ],
)
def test_a_glob_with_signs_and_points(names, clear):
    for n, name in enumerate(names.split()):
        np.save(f"{name}.npy", [n])
    if clear:
        assert nf.open("*.npy").compute().tolist() == list(range(n + 1))
    else:
        with pytest.raises(ValueError, match="Pass a list"):
            nf.open("*.npy")


def test_an_open_file_is_no_list_of_paths():
    np.save("x.npy", [1])
    with open("x.npy", "rb") as file:
        for given in file, [file]:
            with pytest.raises(TypeError, match="not an open file"):
                nf.open(given)


def monthly(n, path, *, dims=("time", "lat", "lon"), units="days since 2000-01-01", lat=(10.0, 20.0), **more):
    tas = xr.DataArray(np.arange(8.0).reshape(2, 2, 2) + 8 * n, dims=("time", "lat", "lon"))
    coords = {"time": ("time", [2 * n, 2 * n + 1], {"units": units}), "lat": list(lat), "height": 2.0}
    made = xr.Dataset({"tas": tas.transpose(*dims), "lat_bounds": (("lat", "b"), np.eye(2)), **more}, coords)
    if path.endswith(".zarr"):
        return made.to_zarr(path, consolidated=False)
    made.to_netcdf(path, format="NETCDF3_CLASSIC" if path.endswith(".cdf") else "NETCDF4")


each_dataset_format = pytest.mark.parametrize("suffix", ["nc", "cdf", "zarr"])


@each_dataset_format
def test_what_the_files_share_is_taken_once(suffix):
    for n, units in enumerate(["days since 2000-01-01", "day since 2000-1-1 00:00:00"]):
        monthly(n, f"m{n}.{suffix}", units=units, late=(("lat", "time"), np.full((2, 2), n)))
    [found] = nf.compute(nf.open_all(f"m*.{suffix}"))
    expected = {
        "time": range(4),
        "lat": [10, 20],
        "height": 2,
        "lat_bounds": np.eye(2),
        "late": [[0, 0, 1, 1]] * 2,
    }
    for name, values in (expected | {"tas": np.arange(16).reshape(4, 2, 2)}).items():
        assert_array_equal(found[name], values)
    assert nf.open(f"m*.{suffix}", "lat").shape == (2,)
    assert nf.open(f"m*.{suffix}", "lat", stack=True).shape == (2, 2)


@each_dataset_format
@pytest.mark.parametrize(
    ("change", "name", "message"),
    [
        ({"units": "days since 2001-01-01"}, "time", "units 'days since 2001-01-01'"),
        ({"units": "hours since 2000-01-01"}, "time", "units 'hours since"),
        ({"dims": ("time", "lon", "lat")}, "tas", r"dimensions \('time', 'lon', 'lat'\)"),
        ({"lat": (20.0, 10.0)}, "tas", r"lat.* differs from"),
    ],
)
def test_files_that_disagree_are_not_joined(suffix, change, name, message):
    monthly(0, f"m0.{suffix}")
    monthly(1, f"m1.{suffix}", **change)
    with pytest.raises(ValueError, match=message):
        nf.open_all(f"m*.{suffix}")
    for stack in False, True:
        with pytest.raises(ValueError, match=message):
            nf.open(f"m*.{suffix}", name, stack=stack)


def test_calendars_must_agree():
    for n, calendar in enumerate(["gregorian", "proleptic_gregorian", "noleap"]):
        with h5py.File(f"{n}.h5", "w") as file:
            file.create_dataset("t", data=[n]).attrs.update(units="days since 2000-01-01", calendar=calendar)
    assert nf.open("[01].h5").compute().tolist() == [0, 1]
    with pytest.raises(ValueError, match="noleap"):
        nf.open("*.h5")


@pytest.mark.parametrize("suffix", ["safetensors", "h5", "zarr"])
def test_arrays_with_different_names_are_not_one(suffix):
    for n, name in enumerate("ab"):
        nf.save([n], f"m-{n}.{suffix}", name=name)
    assert nf.compute(nf.open_all(f"m-*.{suffix}")) == ({"a": [0], "b": [1]},)
    with pytest.raises(ValueError, match="different names"):
        nf.open(f"m-*.{suffix}")
    np.save("more.npy", [7])
    assert nf.open_all(["more.npy", f"m-0.{suffix}"])["a"].compute().tolist() == [7, 0]


@pytest.mark.parametrize(("axis", "stack"), [(0, False), (-1, False), (1, True)])
def test_each_file_has_its_own_packing(axis, stack):
    scales, stored = [0.5, 0.25, 2.0, None], np.int16([[1, 2], [3, -1]])
    for n, scale in enumerate(scales):
        with h5py.File(f"{n}.h5", "w") as file:
            attrs = {"scale_factor": scale, "_FillValue": -1} if scale else {}
            file.create_dataset("x", data=stored).attrs.update(attrs)
    parts = [np.where(stored == -1, np.nan, stored * scale) if scale else stored for scale in scales]
    expected = (np.stack if stack else np.concatenate)(parts, axis)
    assert_array_equal(nf.open("*.h5", axis=axis, stack=stack).compute(), expected, strict=True)


@pytest.mark.parametrize("where", ["threads", "cluster"])
def test_files_that_differ_only_in_numbers_are_decoded_as_one(where, request):
    if where == "cluster":
        request.getfixturevalue("client")
    for n in range(5):
        with h5py.File(f"{n}.h5", "w") as file:
            numbers = {
                "scale_factor": np.float32(n / 7),
                "add_offset": np.float32(n),
                "_FillValue": n,
                "valid_max": 9 - n,
            }
            file.create_dataset("x", data=np.arange(3 * n, dtype="i2").reshape(n, 3)).attrs.update(numbers)
    x, expected = nf.open("*.h5"), np.concatenate([nf.open(f"{n}.h5").compute() for n in range(5)])
    assert_array_equal(x.compute(), expected, strict=True)
    assert_array_equal(x[::-3].T.compute(), expected[::-3].T)
    assert_array_equal(x[[7, 0, 3]].ravel().compute(), expected[[7, 0, 3]].ravel())


@pytest.mark.parametrize("kind", ["NETCDF4", "NETCDF3_CLASSIC"])
@pytest.mark.parametrize("dated", [False, True])
def test_files_are_joined_along_their_records_whatever_is_largest(kind, dated):
    for n in range(2):
        made = xr.Dataset(
            {"w": (("lat", "lon"), np.ones((3, 4))), "n": ("time", [5.0, 5.0])}, {"lat": [1.0, 2, 3]}
        )
        made = (
            made.assign_coords(time=("time", [n, n + 0.5], {"units": "days since 2000-01-01"}))
            if dated
            else made
        )
        made.to_netcdf(f"{n}.nc", format=kind, unlimited_dims=[] if dated else ["time"])
    shapes = {name: x.shape for name, x in nf.open_all("*.nc").items() if name != "time"}
    assert (
        shapes
        == {"w": (3, 4), "n": (4,), "lat": (3,)}
        == {name: nf.open("*.nc", name).shape for name in shapes}
    )


def test_a_coordinate_is_not_repeated_or_reversed_but_may_be_rounded():
    for n, lat in enumerate([[0.1, 0.2], np.float32([0.1, 0.2]), [0.2, 0.1]]):
        monthly(n, f"m{n}.nc", lat=lat)
        xr.Dataset({"sst": ("lat", [n, n])}, {"lat": [1, 2], "day": n}).to_netcdf(f"d{n}.nc")
    assert nf.open("m[01].nc", "tas").shape == (4, 2, 2)
    with pytest.raises(ValueError, match="differs from"):
        nf.open("m*.nc", "lat")
    with pytest.raises(ValueError, match="stack=True"):
        nf.open_all("d*.nc")
    assert nf.open("d*.nc", "sst", stack=True).shape == (3, 2)


def test_bounds_have_the_units_of_their_coordinate():
    for year in 2000, 2001:
        attrs = {"units": f"days since {year}-01-01", "bounds": "ends"}
        with netCDF4.Dataset(f"{year}.nc", "w") as file:
            file.createDimension("time", 1), file.createDimension("two", 2)
            file.createVariable("time", "f8", "time").setncatts(attrs)
            file.createVariable("ends", "f8", ("time", "two"))[:] = [[0, 1]]
    with pytest.raises(ValueError, match="days since 2001"):
        nf.open("*.nc", "ends")


def test_a_file_for_each_variable_or_shard():
    for name, units in ("u", "m/s"), ("v", "m s**-1"):
        xr.Dataset({name: ("t", [1.0], {"units": units})}, {"t": [7]}).to_netcdf(f"{name}.nc")
        xr.Dataset({"w": ("t", [1.0], {"units": units})}).to_netcdf(f"{name}.cdf")
        save_file({name: np.ones(1)}, f"{name}.safetensors")
    assert {name: x.shape for name, x in nf.open_all("*.nc").items()} == dict.fromkeys("utv", (1,))
    assert (nf.open("*.safetensors", "v").shape, nf.open("*.cdf").shape) == ((1,), (2,))
