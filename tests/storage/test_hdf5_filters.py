"""NetCDF-4 files whose compression h5py lacks. A process keeps the filters it has found, so each is new."""

import os
import subprocess
import sys

import h5py
import netCDF4
import numpy as np
import pytest

COMPRESSIONS = ["zstd", "bzip2", "blosc_lz", "blosc_lz4", "blosc_lz4hc", "blosc_zlib", "blosc_zstd"]
VALUES = np.arange(40_000, dtype="int32").reshape(200, 200)
READ = """
import numpy as np
import ndfold as nf

def read():
    arrays = nf.open_all("packed.nc")
    np.savez("read.npz", **dict(zip(arrays, nf.compute(*arrays.values()))))
"""
REFUSAL = """
import ndfold as nf

try:
    nf.open("packed.nc", "zstd").sum().compute()
except nf.FormatError as error:
    print(error)
"""


@pytest.fixture
def python(tmp_path, monkeypatch):
    """Runs a script beside packed.nc. Neither it nor its workers can import the `hidden` packages."""
    monkeypatch.chdir(tmp_path)
    with netCDF4.Dataset("packed.nc", "w") as file:
        file.createDimension("n", len(VALUES))
        for name in COMPRESSIONS:
            file.createVariable(name, "i4", ("n", "n"), compression=name, chunksizes=(50, 200))[:] = VALUES
            assert file[name].filters()[name.partition("_")[0]]

    def run(script, hidden=("hdf5plugin",), **variables):
        (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.modules.update(dict.fromkeys({hidden}))")
        # Importing netCDF4 has set this variable here.
        environment = {name: value for name, value in os.environ.items() if name != "HDF5_PLUGIN_PATH"}
        command = [sys.executable, "-c", script]
        return subprocess.check_output(command, env=environment | variables, text=True, timeout=180)

    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    return run


def assert_all_were_read():
    with np.load("read.npz") as read:
        assert sorted(read) == sorted(COMPRESSIONS)
        for values in read.values():
            np.testing.assert_array_equal(values, VALUES, strict=True)


@pytest.mark.parametrize(
    "before",
    [
        "",
        "import h5py, netCDF4",
        "import netCDF4, h5py",
        "import h5py; assert not h5py.h5z.filter_avail(307); import netCDF4",
    ],
)
def test_the_plugins_of_netcdf4_are_found_whatever_was_imported(python, before):
    python(f"{before}\n{READ}\nread()")
    assert_all_were_read()


def test_netcdf4_still_works_afterwards(python):
    python(
        f"{READ}\nread()\nimport netCDF4\nassert netCDF4.Dataset('packed.nc')['zstd'][1, 2] == 202\nread()"
    )
    assert_all_were_read()


def test_they_are_found_when_the_plugin_path_names_another_folder(python, tmp_path):
    python(f"{READ}\nread()", HDF5_PLUGIN_PATH=str(tmp_path / "absent"))
    assert_all_were_read()


def test_workers_find_them(python):
    python(f"{READ}\nwith nf.cluster('laptop', host='127.0.0.1', n_workers=1): read()")
    assert_all_were_read()


@pytest.mark.parametrize("hidden", [("netCDF4",), ()])
def test_hdf5plugin_has_the_filters_too(python, hidden):
    python(f"{READ}\nread()", hidden)
    assert_all_were_read()


def test_with_neither_package_the_error_says_what_to_install(python):
    said = python(REFUSAL, ("hdf5plugin", "netCDF4"))
    assert "needs HDF5 filter 32015" in said and "The hdf5plugin package" in said


@pytest.mark.parametrize("name", ["zstd", "bzip2", "blosc_lz4"])
def test_a_damaged_chunk_is_an_error(python, name):
    with h5py.File("packed.nc") as file:
        offset = file[name].id.get_chunk_info(1).byte_offset
    with open("packed.nc", "r+b") as file:
        file.seek(offset)
        file.write(bytes(64))
    assert "damaged or truncated" in python(REFUSAL.replace("zstd", name))
