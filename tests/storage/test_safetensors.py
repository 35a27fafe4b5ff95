import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import tracemalloc

import fsspec
import ml_dtypes
import numpy as np
import pytest
import safetensors
from numpy.testing import assert_array_equal
from safetensors.numpy import load, load_file, save_file

import ndfold as nf
from ndfold import system
from ndfold.execution.computation import Computation

DATA = np.arange(35, dtype="f4").reshape(5, 7)
FLOAT8 = [f"float8_{name}" for name in ("e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz", "e8m0fnu")]
DTYPES = ["?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8", "c8", ml_dtypes.bfloat16]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "x.safetensors"


@pytest.fixture
def old(path):
    """The bytes of an existing file."""
    save_file({"a": DATA, "b": DATA[0] > 2}, path, {"format": "pt"})
    return path.read_bytes()


def parsed(content):
    return dict(safetensors.deserialize(content))


@pytest.mark.parametrize("dtype", DTYPES + FLOAT8)
def test_each_dtype_is_read_and_written_as_the_library_does(path, dtype):
    values, copy = (DATA + 1).astype(dtype), path.with_name("copy.safetensors")
    save_file({"data": values}, path)
    assert_array_equal(nf.open(path).compute(), values, strict=True)
    nf.save(nf.open(path), copy)
    assert copy.read_bytes() == path.read_bytes()


def test_tensors_are_aligned_and_in_c_order(path):
    arrays = {"a": DATA[0] > 2, "é": DATA.T, "c": DATA[1].astype("f2"), "d": np.array(2.5), "e": DATA[:0]}
    nf.save(arrays, path)
    content = path.read_bytes()
    start = 8 + int.from_bytes(content[:8], "little")
    for name, entry in json.loads(content[8:start]).items():
        assert (start + entry["data_offsets"][0]) % arrays[name].itemsize == 0
    for name, values in arrays.items():
        assert_array_equal(load(content)[name], values, strict=True)


def test_adding_and_replacing_keep_the_rest(path, old):
    nf.save(DATA.astype("f8"), path, name="c")
    with pytest.raises(FileExistsError, match=r"\['a'\].*overwrite=True"):
        nf.save({"d": DATA, "a": DATA}, path)
    with pytest.raises(ValueError, match="a name is needed"):
        nf.save(DATA, path, overwrite=True)
    nf.save(np.arange(3), path, overwrite=True, name="a")
    np.testing.assert_equal(load_file(path), {"a": np.arange(3), "b": DATA[0] > 2, "c": DATA})
    with safetensors.safe_open(path, "np") as file:
        assert file.metadata() == {"format": "pt"}


def test_with_no_name_the_only_tensor_is_meant(path):
    save_file({"w": DATA}, path)
    with pytest.raises(FileExistsError):
        nf.save(DATA, path)
    nf.save(nf.open(path)[::-1].T + 1, path, overwrite=True)
    np.testing.assert_equal(load_file(path), {"w": DATA[::-1].T + 1})


def test_a_dtype_that_is_not_read_spoils_nothing_and_is_kept(path):
    packed = np.arange(3, dtype="u1")
    spec = safetensors.TensorSpec(
        dtype="float4_e2m1fn_x2", shape=[3], data_ptr=packed.ctypes.data, data_len=3
    )
    safetensors.serialize_file({"q": spec}, path)
    before = parsed(path.read_bytes())
    nf.save(DATA, path, name="w")
    assert parsed(path.read_bytes())["q"] == before["q"]
    with pytest.raises(nf.FormatError, match=r"F4.*exclude=\['q'\]"):
        nf.open_all(path)
    assert list(nf.open_all(path, exclude="q*")) == ["w"]
    assert_array_equal(nf.open(path).compute(), DATA)
    with pytest.raises(nf.FormatError, match=r"'q'.*F4"):
        nf.open(path, "q")


def test_refusals_leave_the_file_alone(path, old):
    with pytest.raises(TypeError, match="complex128"):
        nf.save(DATA.astype("c16"), path, name="z")
    with pytest.raises(ValueError, match="reserves"):
        nf.save(DATA, path, name="__metadata__")
    assert path.read_bytes() == old
    path.write_bytes(old[:-1])
    with pytest.raises(nf.FormatError, match="truncated"):
        nf.save(DATA, path, overwrite=True, name="a")
    assert path.read_bytes() == old[:-1]


def test_an_empty_file_may_be_overwritten(path):
    path.touch()
    with pytest.raises(FileExistsError):
        nf.save(DATA, path)
    nf.save(DATA, path, overwrite=True)
    assert_array_equal(load_file(path)["data"], DATA)


def test_the_rest_is_copied_in_bounded_memory(path):
    large = np.arange(2**22 + 5, dtype="i4")
    nf.save(large, path, name="large")
    tracemalloc.start()
    try:
        nf.save(DATA, path, name="small")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < large.nbytes // 2
    assert np.array_equal(load_file(path)["large"], large)


def test_over_its_own_source_on_a_cluster(path, old, client):
    with nf.options(element_threshold=8):
        nf.save(nf.open(path, "a", chunks=2)[::-1] * 2, path, overwrite=True, name="a")
    np.testing.assert_equal(load_file(path), {"a": DATA[::-1] * 2, "b": DATA[0] > 2})


def test_remote(s3):
    url, options = f"{s3[0]}/x.safetensors", s3[1]
    nf.save(DATA, url, name="a", storage_options=options)
    nf.save(nf.open(url, storage_options=options) + 1, url, name="b", storage_options=options)
    with pytest.raises(FileExistsError):
        nf.save(DATA, url, name="b", storage_options=options)
    np.testing.assert_equal(
        load(fsspec.filesystem("s3", **options).cat_file(url)), {"a": DATA, "b": DATA + 1}
    )


KILLED = """
import os, signal, sys
import ndfold as nf
from ndfold.storage.formats import safetensors
safetensors._copy = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
nf.save(nf.arange(1000), sys.argv[1], overwrite=True, name="a")
"""


def test_a_killed_writer_leaves_the_old_file(path, old):
    assert subprocess.run([sys.executable, "-c", KILLED, path]).returncode == -signal.SIGKILL
    assert path.read_bytes() == old
    [draft] = path.parent.glob(".*/*/draft")
    with pytest.raises(nf.FormatError):
        nf.open_all(draft)
    nf.save(DATA, path, name="c")
    assert os.listdir(path.parent) == [path.name]


@pytest.mark.parametrize("when", ["at the start", "midway"])
def test_lack_of_space(path, old, monkeypatch, when):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    if when == "midway":
        monkeypatch.setattr(system, "write_at", full)
    else:
        usage = shutil.disk_usage(path)._replace(free=100)
        monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(OSError, match=path.name) as raised:
        nf.save(DATA, path, name="c")
    assert raised.value.errno == errno.ENOSPC
    assert (path.read_bytes(), os.listdir(path.parent)) == (old, [path.name])


@pytest.mark.parametrize("existed", [False, True])
def test_what_another_writer_saved_meanwhile_is_kept(path, monkeypatch, existed):
    if existed:
        save_file({"a": DATA}, path)
    run = Computation.run
    monkeypatch.setattr(Computation, "run", lambda self: (save_file({"theirs": DATA}, path), run(self))[1])
    with pytest.raises(nf.SourceChangedError, match="changed" if existed else "Save again"):
        nf.save(DATA, path, overwrite=True, name="ours")
    assert list(load_file(path)) == ["theirs"]


def test_save_takes_metadata(tmp_path, monkeypatch):
    def metadata():
        with safetensors.safe_open("w.safetensors", "np") as file:
            return file.metadata()

    monkeypatch.chdir(tmp_path)
    nf.save({"a": nf.arange(3)}, "w.safetensors", metadata={"format": "pt", "step": "007"})
    nf.save({"b": nf.arange(3)}, "w.safetensors", metadata={"format": "pt", "by": "é"})
    assert metadata() == {"format": "pt", "step": "007", "by": "é"}
    with pytest.raises(FileExistsError, match="the metadata 'step' exists"):
        nf.save({"c": nf.arange(3)}, "w.safetensors", metadata={"step": "8"})
    nf.save({"c": nf.arange(3)}, "w.safetensors", True, metadata={"step": "8"})
    assert metadata() == {"format": "pt", "step": "8", "by": "é"}
    nf.save({"c": nf.arange(3)}, "w.safetensors", replace=True, metadata={"step": "9"})
    assert metadata() == {"step": "9"}
    with pytest.raises(TypeError, match="are text"):
        nf.save(nf.arange(3), "v.safetensors", metadata={"step": 9})
    with pytest.raises(ValueError, match="only safetensors"):
        nf.save(nf.arange(3), "v.npy", metadata={})
