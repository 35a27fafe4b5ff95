"""A plugin for `make test-wine`, which skips the tests that need what Windows or that environment lacks."""

import _winapi
import os
import signal
import traceback
from pathlib import Path

import pytest

TESTS = Path(__file__).parent

del _winapi.CopyFile2  # Wine 8 ends a process that calls it, and shutil does without
del os.symlink  # Wine 8 only pretends to make one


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
