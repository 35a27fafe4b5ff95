"""A plugin for `make test-wine`, which skips the tests that need what Windows or that environment lacks."""

import _winapi
import os
import signal
import traceback
from pathlib import Path

import dask.config
import pytest

TESTS = Path(__file__).parent

del _winapi.CopyFile2  # Wine 8 ends a process that calls it, and shutil does without
del os.symlink  # Wine 8 only pretends to make one

# Each look at a process is slow there, and an idle cluster's looks would take more time than the tests.
dask.config.set(
    {
        "distributed.admin.system-monitor.interval": "1 minute",
        "distributed.worker.memory.monitor-interval": "1 minute",
        "distributed.worker.profile.enabled": False,
    }
)

# Tests of which some cases fail there, by a part of their ids.
KNOWN = {
    "test_hdf5_filters.py": "netCDF4 cannot write the files, for want of its plugins",
    "test_edge_chunks_that_are_exempt": "the test cannot call into HDF5's library",
    "test_safetensors.py::test_each_dtype": "safetensors is too old",
    "test_safetensors.py::test_a_dtype_that_is_not_read": "safetensors is too old",
    "test_reading.py::test_safetensors": "safetensors is too old",
    "test_over_its_own_source[<lambda>-out.nc]": "xarray keeps the file open, so the save is refused",
    "test_a_file_that_h5py_holds_open_for_writing": "a file that h5py only reads cannot be replaced either",
    "test_a_name_that_the_file_system_refuses": "the error says that the path is too long, and not the name",
    "test_a_map_shows_its_own_values": "a file that is mapped cannot be replaced",
    "test_a_cluster_stays_up_until_it_is_stopped": "SIGTERM ends a process at once, with status 1",
    "test_the_temporary_directory_is_made": "a temporary file has a name while it is open",
}


def pytest_collection_modifyitems(items):
    for item in items:
        for reason in (reason for part, reason in KNOWN.items() if part in item.nodeid):
            item.add_marker(pytest.mark.xfail(reason=reason))


def lack(error):
    """A module, or a name in `os` or `signal`, that a test itself asked for. ndfold must need none."""
    if isinstance(error, NotImplementedError) and "os.symlink" in str(error):  # from pathlib
        return "there is no symlink here"
    is_missing = isinstance(error, ModuleNotFoundError) or (
        isinstance(error, AttributeError) and error.obj in (os, signal)
    )
    is_the_tests = (
        is_missing and TESTS in Path(traceback.extract_tb(error.__traceback__)[-1].filename).parents
    )
    return f"there is no {error.name} here" if is_the_tests else None


def judged(report, call, node):
    if (
        report.failed
        and call.excinfo
        and (reason := lack(call.excinfo.value.__cause__ or call.excinfo.value))
    ):
        report.outcome, report.longrepr = "skipped", (str(node.path), 1, f"Skipped: {reason}")
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    report = yield
    return judged(report, report.call, collector)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    return judged((yield), call, item)
