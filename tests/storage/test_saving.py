import errno
import os
import signal
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import ndfold as nf
from ndfold import system


@pytest.fixture
def path(tmp_path):
    return tmp_path / "x.npy"


@pytest.mark.parametrize("shape", [(), (0, 3), (50,), (9, 4, 7)], ids=str)
@pytest.mark.parametrize("dtype", ["?", "u1", ">i4", "f2", "c16"])
@pytest.mark.parametrize("order", "CF")
def test_round_trip(path, shape, dtype, order):
    data = np.arange(1, np.prod(shape) + 1).reshape(shape).astype(dtype, order=order)
    with nf.options(element_threshold=10):
        nf.asarray(data, chunks=3).save(path)
    saved = np.load(path)
    assert_array_equal(saved, data.astype(data.dtype.newbyteorder("=")), strict=True)
    assert np.isfortran(saved) == np.isfortran(data)
    assert os.listdir(path.parent) == ["x.npy"]


def test_replacing_needs_overwrite_and_keeps_permissions(path):
    nf.save([1], path)
    path.chmod(0o640)
    mode = path.stat().st_mode
    with pytest.raises(FileExistsError, match="overwrite=True"):
        nf.save([2], path)
    assert np.load(path) == [1]
    nf.save([3], path, overwrite=True)
    assert np.load(path) == [3] and path.stat().st_mode == mode


def test_a_link_is_written_through(path):
    link = path.with_name("link.npy")
    link.symlink_to(path)
    nf.save([1], link)
    nf.save([2], link, overwrite=True)
    assert link.is_symlink() and np.load(path) == [2]


@pytest.mark.parametrize("where", ["threads", "cluster"])
def test_saving_over_the_source(path, where, request):
    if where == "cluster":
        request.getfixturevalue("client")
    data = np.arange(400).reshape(20, 20)
    np.save(path, data)
    x = nf.open(path, chunks=7)
    with nf.options(element_threshold=50):
        nf.save(x[::-1] - x.T + x.max(axis=0), path, overwrite=True)
    assert_array_equal(np.load(path), data[::-1] - data.T + data.max(axis=0))
    with pytest.raises(nf.SourceChangedError):
        x.compute()


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.mark.parametrize("existing", [False, True])
@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "No space left"), KeyboardInterrupt()], ids=repr)
def test_a_failure_midway_changes_nothing(path, monkeypatch, existing, failure):
    if existing:
        np.save(path, [1, 2])
    before, pwrite = contents(path.parent), system.write_at

    def failing(fd, data, offset):
        if offset > 400:
            raise failure
        return pwrite(fd, data, offset)

    monkeypatch.setattr(system, "write_at", failing)
    with pytest.raises(type(failure)):
        nf.save(nf.arange(100, chunks=10), path, overwrite=True)
    assert contents(path.parent) == before


def test_a_file_that_appears_meanwhile_is_not_replaced(path, monkeypatch):
    pwrite = system.write_at

    def racing(*args):
        path.write_text("theirs")
        return pwrite(*args)

    monkeypatch.setattr(system, "write_at", racing)
    with pytest.raises(FileExistsError):
        nf.save(nf.ones(3), path)
    assert contents(path.parent) == {"x.npy": b"theirs"}


KILLED_WRITER = """
import os, signal, sys
import ndfold as nf

def pwrite(fd, data, offset, write=os.pwrite):
    if offset > 400:
        os.kill(os.getpid(), signal.SIGKILL)
    return write(fd, data, offset)

os.pwrite = pwrite
nf.save(nf.arange(100, chunks=10), sys.argv[1], overwrite=True)
"""


@pytest.mark.parametrize("existing", [False, True])
def test_a_killed_writer_leaves_the_old_file_or_none(path, existing):
    if existing:
        np.save(path, [1, 2])
    before = contents(path.parent)
    assert subprocess.run([sys.executable, "-c", KILLED_WRITER, path]).returncode == -signal.SIGKILL
    [draft] = path.parent.glob(".*.partial/*/draft")
    with pytest.raises(nf.FormatError):
        nf.open(draft)
    assert {file.name: file.read_bytes() for file in path.parent.glob("*.npy")} == before
    nf.save([3], path, overwrite=existing)
    assert np.load(path) == [3] and os.listdir(path.parent) == ["x.npy"]


@pytest.mark.parametrize(
    ("x", "name", "error", "message"),
    [
        (nf.ones(2), "x.csv", ValueError, r"x\.csv.*\.npy"),
        (nf.ones(2), "missing/x.npy", FileNotFoundError, "missing/x.npy"),
        (nf.ones(2), "folder.npy", IsADirectoryError, "folder.npy"),
        (nf.ones(2, "bfloat16"), "x.npy", TypeError, "astype"),
        (nf.ones(2**58), "x.npy", OSError, "Needs .* free"),
        ("x.npy", "x.npy", TypeError, "array first"),
    ],
)
def test_refusals(tmp_path, no_compute, x, name, error, message):
    (tmp_path / "folder.npy").mkdir()
    with pytest.raises(error, match=message):
        nf.save(x, tmp_path / name, overwrite=True)
    assert os.listdir(tmp_path) == ["folder.npy"]
