import os
import random

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from numpy.testing import assert_array_equal

import ndfold as nf
from ndfold import system
from ndfold.stages import raw_reads
from ndfold.stages.map_reduce.tapes import Tape

CODES = ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8", "c8", "c16"]


def sample(dtype, shape=(3, 4, 5)):
    values = np.arange(np.prod(shape, dtype=int)).reshape(shape)
    return np.asarray(values * (1 + 2j) if np.dtype(dtype).kind == "c" else values).astype(dtype)


@pytest.mark.parametrize("code", CODES)
def test_npy(backend, tmp_path, code):
    for byte_order in "<>":
        for order in "CF":
            np.save(tmp_path / "x.npy", sample(byte_order + code).copy(order))
            x = nf.open(tmp_path / "x.npy")
            assert_array_equal(x.compute(), sample(code), strict=True)


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 2), (7,), (2, 1, 1, 1) * 8], ids=len)
def test_npy_versions_and_shapes(tmp_path, version, shape):
    with open(tmp_path / "x.npy", "wb") as file:
        np.lib.format.write_array(file, sample(">f4", shape) + 1, version)
    assert_array_equal(nf.open_all(tmp_path / "x.npy")["x"].compute(), sample("f4", shape) + 1, strict=True)


def test_any_nonzero_byte_is_true(backend, tmp_path):
    np.save(tmp_path / "x.npy", np.array([0, 1, 2, 128, 255], "u1").view(bool))
    x = nf.open(tmp_path / "x.npy")
    assert x.sum().compute() == 4
    assert (~x).compute().tolist() == [True, False, False, False, False]


def test_safetensors(backend, tmp_path):
    tensors = {code: sample(code) for code in CODES if code != "c16"}
    tensors |= {"bf16": sample(ml_dtypes.bfloat16), "rank 0": sample("f4", ()), "é/∅": sample("f4", (0, 3))}
    safetensors.numpy.save_file(tensors, tmp_path / "model", metadata={"format": "np"})
    [got] = nf.compute(nf.open_all(tmp_path / "model"))
    assert got.keys() == tensors.keys()
    for name, want in tensors.items():
        assert_array_equal(got[name], want, strict=True)
    assert_array_equal(nf.open(tmp_path / "model", "bf16")[::-1, 2].compute(), tensors["bf16"][::-1, 2])


def test_choosing_a_member(tmp_path, no_compute):
    path = tmp_path / "m.safetensors"
    safetensors.numpy.save_file({"a": np.ones(2), "b": np.ones(3)}, path)
    with pytest.raises(ValueError, match=r"a name is needed.*'a', 'b'"):
        nf.open(path)
    with pytest.raises(ValueError, match="no array named 'c'"):
        nf.open(path, "c")
    safetensors.numpy.save_file({"a": np.ones(2)}, path)
    assert nf.open(path).shape == (2,)
    safetensors.numpy.save_file({}, path)
    assert nf.open_all(path) == {}


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", ["<i4", ">i4"])
def test_strided_reads(tmp_path, order, dtype):
    """The file is larger than the staging buffer, and steps fall on both sides of a page."""
    data, rng = sample("i4", (37, 23, 1100)), random.Random(order + dtype)
    np.save(tmp_path / "x.npy", data.astype(dtype, order=order))
    mapped = np.load(tmp_path / "x.npy", mmap_mode="r")
    for _ in range(int(os.environ.get("NDFOLD_SEEDS", 100)) // 4):
        x = rng.choice([nf.open(tmp_path / "x.npy"), nf.asarray(mapped), nf.asarray(mapped[::-1].T).T[::-1]])
        key = tuple(
            slice(rng.choice([None, None, rng.randrange(n)]), None, rng.choice([1, 1, -1, 2, -3, 11, 1030]))
            for n in data.shape
        )
        axes = rng.sample(range(3), 3)
        got = x[key].transpose(axes) + nf.zeros(data[key].transpose(axes).shape, "i4")
        assert_array_equal(got.compute(), data[key].transpose(axes), strict=True)


@pytest.fixture
def reads(monkeypatch):
    """The length of each read of a file."""
    lengths, read_at, play = [], system.read_at, Tape.play

    def played(tape, box, lattices, buffers):
        if any(lattice.file is not None for lattice in lattices):
            lengths.append(tape.bytes_read)
        return play(tape, box, lattices, buffers)

    def counted(*args):
        lengths.append(read_at(*args))
        return lengths[-1]

    monkeypatch.setattr(system, "read_at", counted)
    monkeypatch.setattr(Tape, "play", played)
    monkeypatch.setattr(raw_reads, "SMALLEST_BOX", np.inf)  # tests/plan has the system count native reads
    return lengths


@pytest.mark.parametrize("key", [np.s_[5], np.s_[7, 9], np.s_[::-50], np.s_[:, 3:9], np.s_[:0]], ids=str)
def test_only_what_is_needed_is_read(tmp_path, reads, key):
    data = sample("f8", (200, 2000))
    np.save(tmp_path / "x.npy", data)
    x = nf.open(tmp_path / "x.npy")
    assert sum(reads) <= 2**14  # the header
    reads.clear()
    assert_array_equal((x * 2 + x)[key].compute(), 3 * data[key])
    assert sum(reads) == data[key].nbytes


def test_slices_reach_through_reductions_and_assignments(tmp_path, reads):
    data = sample("f8", (200, 2000))
    np.save(tmp_path / "x.npy", data)
    x = nf.open(tmp_path / "x.npy")
    reads.clear()
    assert_array_equal(x.sum(axis=1)[3:5].compute(), data[3:5].sum(axis=1))
    assert sum(reads) == data[3:5].nbytes
    reads.clear()
    x[10:] = 1
    assert x[20:].sum().compute() == 180 * 2000
    assert not reads


def test_a_map_shows_its_own_values_not_those_now_at_its_path(tmp_path, client):
    path = tmp_path / "x.npy"
    np.save(path, np.arange(5))
    is_process_local, replaced = np.load(path, mmap_mode="c"), np.load(path, mmap_mode="r")
    is_process_local[0] = 100
    assert nf.asarray(is_process_local).sum().compute() == 110
    nf.save(nf.zeros(5, int), path, overwrite=True)
    assert nf.asarray(replaced).sum().compute() == 10


def _rewritten(path):
    before = path.stat()
    np.save(path, np.ones(1000))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns + 10**9))


def _replaced(path):
    before = path.stat()
    nf.save(nf.ones(1000), path, overwrite=True)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def _truncated(path):
    os.truncate(path, 500)


@pytest.mark.parametrize("change", [_rewritten, _replaced, _truncated, os.unlink])
def test_a_source_changed_after_opening(tmp_path, change):
    np.save(tmp_path / "x.npy", np.zeros(1000))
    x = nf.open(tmp_path / "x.npy")
    change(tmp_path / "x.npy")
    with pytest.raises(nf.SourceChangedError, match=r"x\.npy"):
        x.sum().compute()


@pytest.mark.parametrize("change", [_rewritten, _truncated])
def test_a_source_changed_during_a_read(tmp_path, monkeypatch, change):
    np.save(tmp_path / "x.npy", np.zeros(1000))
    x, read_at = nf.open(tmp_path / "x.npy"), system.read_at

    def interrupted(*args):
        change(tmp_path / "x.npy")
        return read_at(*args)

    monkeypatch.setattr(system, "read_at", interrupted)
    with nf.options(backend="numpy"), pytest.raises(nf.SourceChangedError, match=r"x\.npy"):
        x.sum().compute()


def test_a_relative_path_survives_a_change_of_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", np.arange(4))
    x = nf.open("x.npy")
    monkeypatch.chdir(tmp_path.parent)
    assert x.sum().compute() == 6
