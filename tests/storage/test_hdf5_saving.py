import errno
import os
import signal
import subprocess
import sys

import h5py
import netCDF4
import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_array_equal

import ndfold as nf
from ndfold import system


@pytest.fixture
def path(tmp_path):
    return tmp_path / "x.h5"


@pytest.fixture
def container(path):
    with h5py.File(path, "w", userblock_size=512) as file:
        file.create_dataset("group/x", data=[1, 2, 3, 4], dtype="i2", compression="gzip").attrs[
            "scale_factor"
        ] = 0.5
        file["text"], file["link"] = "words", h5py.ExternalLink("other.h5", "/")
        file.attrs["title"], file["group"].attrs["n"] = "kept", 3
    return path


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.mark.parametrize("shape", [(), (0, 3), (9, 4, 7)], ids=str)
@pytest.mark.parametrize("dtype", ["?", "u1", "i8", "f2", "c16"])
def test_h5py_reads_what_is_saved(path, shape, dtype):
    data = (np.arange(np.prod(shape)) % 7).reshape(shape).astype(dtype, order="F")
    nf.asarray(data, chunks=3).save(path)
    with h5py.File(path) as file:
        assert_array_equal(file["data"][...], data, strict=True)
    assert_array_equal(nf.open(path).compute(), data, strict=True)
    assert os.listdir(path.parent) == ["x.h5"]


def test_several_arrays_on_a_cluster(path, client):
    x = nf.arange(100, chunks=10)
    nf.save({"a": x, "/é/b": x * 0.5, "a b": x.sum()}, path)
    with h5py.File(path) as file:
        assert_array_equal(file["a"], np.arange(100))
        assert_array_equal(file["é/b"], np.arange(100) / 2)
        assert file["a b"][()] == 4950


def test_a_save_over_its_own_source_keeps_the_rest(container):
    nf.save(nf.open(container) * 4, container, overwrite=True, name="group/x")
    nf.save([5], container, name="group/y")
    with h5py.File(container) as file:
        assert_array_equal(file["group/x"], [2, 4, 6, 8])
        assert not file["group/x"].attrs and file["group/y"][0] == 5
        assert (file["text"][()], file.attrs["title"], file["group"].attrs["n"]) == (b"words", "kept", 3)


def test_replacing_does_not_grow_the_file(path):
    for n in range(4):
        nf.save(nf.ones(10**5) * n, path, overwrite=True)
    assert path.stat().st_size < 9 * 10**5


def test_replacing_a_netcdf_variable(path):
    with netCDF4.Dataset(path, "w") as file:
        file.createDimension("t", None)
        for name in "tab":
            file.createVariable(name, "i4", "t")[:] = [1, 2]
    with pytest.raises(ValueError, match="as a dimension"):
        nf.save([7], path, overwrite=True, name="t")
    nf.save([7], path, overwrite=True, name="a")
    with h5py.File(path) as file:
        assert [file[user].name for user, _ in file["t"].attrs["REFERENCE_LIST"]] == ["/b"]
    with netCDF4.Dataset(path) as file:
        assert [file[name][:].tolist() for name in "ab"] == [[7], [1, 2]]


@pytest.mark.parametrize(
    ("x", "overwrite", "error", "message"),
    [
        (nf.ones(2), True, ValueError, "3 members.*name="),
        ({"group/x": [1]}, False, FileExistsError, "group/x.*overwrite=True"),
        ({"group": [1]}, True, ValueError, "is a group"),
        ({"text/x": [1]}, True, ValueError, "is a dataset"),
        ({"link/x": [1]}, True, ValueError, "is a link"),
        ({"/": [1]}, True, ValueError, "not a name"),
        ({"a": [1], "a b": [1], "a/b": [2]}, True, ValueError, "clash"),
        ({"a": [1], "/a": [2]}, True, ValueError, "clash"),
        (nf.ones(2, "bfloat16"), True, TypeError, "astype"),
        ({"x": nf.ones(2**58)}, True, OSError, "Needs .* free"),
    ],
)
def test_refusals(container, no_compute, x, overwrite, error, message):
    before = contents(container.parent)
    with pytest.raises(error, match=message):
        nf.save(x, container, overwrite)
    assert contents(container.parent) == before


def test_only_an_empty_file_is_replaced_whole(path):
    path.write_text("not HDF5")
    with pytest.raises(nf.FormatError, match="remove it"):
        nf.save([1], path, overwrite=True)
    path.write_text("")
    with pytest.raises(FileExistsError):
        nf.save([1], path)
    nf.save([1], path, overwrite=True)
    assert nf.open(path).compute() == [1]


def test_a_member_added_meanwhile_is_not_lost(container, monkeypatch):
    pwrite = system.write_at

    def racing(*args):
        with h5py.File(container, "r+") as file:
            file.require_dataset("theirs", (1000,), "i4")[:] = 1
        return pwrite(*args)

    monkeypatch.setattr(system, "write_at", racing)
    with pytest.raises(nf.SourceChangedError):
        nf.save([1], container, name="ours")
    assert set(nf.open_all(container, exclude="link")) == {"group/x", "theirs"}


def test_a_file_that_h5py_holds_open_for_writing_is_not_replaced(container):
    with h5py.File(container, locking=True) as file:
        nf.save([1], container, name="other")
        assert "other" not in file and nf.open(container, "group/x").sum().compute() == 5
    with h5py.File(container, "r+", locking=True), pytest.raises(BlockingIOError, match=r"Close it.*x\.h5"):
        nf.save([1], container, name="new")


def test_a_full_disk_changes_nothing(container, monkeypatch):
    def full(*args):
        raise OSError(errno.ENOSPC, "No space left")

    before = contents(container.parent)
    monkeypatch.setattr(system, "write_at", full)
    with pytest.raises(OSError, match=r"No space.*x\.h5"):
        nf.save(nf.arange(100), container, overwrite=True, name="group/x")
    assert contents(container.parent) == before


FAILING_WRITER = """
import os, resource, signal, sys
import ndfold as nf

limits = resource.getrlimit(resource.RLIMIT_FSIZE)
resource.setrlimit(resource.RLIMIT_FSIZE, (os.path.getsize(sys.argv[1]) + 8001, limits[1]))
try:  # there is room for the values, but not for what the library adds
    nf.save({f"{n}/x": nf.arange(100) for n in range(10)}, sys.argv[1])
except OSError as error:
    print(error, flush=True)
resource.setrlimit(resource.RLIMIT_FSIZE, limits)

def pwrite(*args, write=os.pwrite):
    write(*args)
    os.kill(os.getpid(), signal.SIGKILL)

os.pwrite = pwrite
nf.save(nf.arange(100, chunks=10), sys.argv[1], overwrite=True, name="group/x")
"""


def test_a_writer_that_runs_out_of_room_or_is_killed_leaves_the_old_file(container):
    before = container.read_bytes()
    ended = subprocess.run([sys.executable, "-c", FAILING_WRITER, container], capture_output=True, text=True)
    assert ended.returncode == -signal.SIGKILL, ended.stderr
    assert f"File too large: '{container}'" in ended.stdout
    assert container.read_bytes() == before
    [draft] = container.parent.glob(".*.partial/*/draft")
    with pytest.raises(nf.FormatError):
        nf.open(draft)


def test_a_remote_save_keeps_other_members(s3):
    url, options = f"{s3[0]}/x.h5", s3[1]
    nf.save({"a": [1, 2], "b": [3]}, url, storage_options=options)
    nf.save(nf.open(url, "a", storage_options=options) * 2, url, True, name="a", storage_options=options)
    arrays = nf.open_all(url, storage_options=options)
    assert {name: x.compute().tolist() for name, x in arrays.items()} == {"a": [2, 4], "b": [3]}


def test_packed_values_are_not_saved_back_without_their_scale(path):
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=[2, 4], dtype=">i2").attrs["scale_factor"] = 0.5
    with pytest.raises(ValueError, match="packed as int16 with scale_factor"):
        nf.save(nf.open(path, decode=False), path, overwrite=True)
    assert_array_equal(nf.open(path).compute(), [1, 2])


def test_replacing_keeps_what_values_mean(path):
    times = np.array(["2020-01-01", "NaT", "2020-01-03"], "M8[ns]")
    attrs = {"units": "m", "é": ["a", "ü"], "none": "", "large": np.arange(10**4)}
    old = xr.Dataset({"t": ("x", times), "n": ("x", [1, np.nan, 3], attrs)})
    old.to_netcdf(path, engine="netcdf4", encoding={"n": {"dtype": "i2", "_FillValue": -9}})
    for n in lambda: nf.open(path, "n", decode=False).astype("i4"), lambda: nf.open(path, "n"):
        nf.save({"t": nf.open(path, "t"), "n": n()}, path, overwrite=True)
        xr.testing.assert_identical(xr.load_dataset(path, engine="netcdf4"), old)


@pytest.mark.parametrize("suffix", [".h5", ".safetensors"])
def test_a_container_made_meanwhile_is_not_lost(path, monkeypatch, suffix):
    path = path.with_suffix(suffix)

    def racing(*args):
        monkeypatch.undo()
        nf.save([2], path, name="theirs", scheduler="sync")
        return system.write_at(*args)

    monkeypatch.setattr(system, "write_at", racing)
    with pytest.raises(nf.SourceChangedError, match="Save again"):
        nf.save([1], path, name="ours", scheduler="sync")
    assert list(nf.open_all(path)) == ["theirs"]


@pytest.mark.parametrize("name", ["x.h5", "x.zarr"])
def test_a_missing_bucket(s3, name):
    with pytest.raises(FileNotFoundError, match="cannot be saved: its bucket"):
        nf.save([1], f"{s3[0]}-absent/{name}", storage_options=s3[1])
