"""ND4J's buffer ops: offsets and increments in, and `store` or ``out=`` out."""

import mmap
import random
import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import ndfold as nf

OPS = {
    **{name: (getattr(nf, name), getattr(np, name)) for name in ("add", "subtract", "multiply", "divide")},
    "copysign": (nf.copysign, np.copysign),
    "rsub": (nf.rsub, lambda x, y: y - x),
    "rdiv": (nf.rdiv, lambda x, y: y / x),
    "copy": (lambda x, y, **out: nf.copy(x, **out), lambda x, y: x.copy()),
    "sqrt": (lambda x, y, **out: nf.sqrt(x, **out), lambda x, y: np.sqrt(x)),
}


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("overlapping", [False, True])
def test_offsets_and_increments(backend, op, overlapping):
    rng, (ours, theirs) = random.Random(op), OPS[op]
    for trial in range(8):
        z = np.arange(1, 301).astype(rng.choice(["<f8", ">f8", "<f4"]))
        x, y = (z, z) if overlapping else (np.sqrt(np.arange(2.0, 302)), np.arange(300.0, 0, -1))
        n = rng.choice([0, 1, 17, 40])
        a, b, c = (slice(rng.randint(130, 170), None, rng.choice([1, 1, 2, 3, -1, -3])) for _ in range(3))
        want = z.copy()
        want[c][:n] = theirs(x[a][:n], y[b][:n])
        operands, target = (nf.asarray(x, chunks=16)[a][:n], y[b][:n]), z[c][:n]
        with nf.options(element_threshold=16):
            if trial % 2:
                assert ours(*operands, out=target) is target
            else:
                nf.store(ours(*operands), target)
        assert_array_equal(z, want)


def test_a_matrix_over_its_own_transpose_and_statistics(backend):
    z = np.arange(400).reshape(20, 20)
    x, want = nf.asarray(z, chunks=6), z.T - z.max(axis=0)
    nf.store(x.T - x.max(axis=0), z)
    assert_array_equal(z, want)


def test_store_broadcasts_and_casts(backend):
    z = np.zeros((2, 3), "f4", order="F")
    nf.store(nf.arange(3)[None, None], z)
    nf.store(7, z[1, 1, ...])
    z += nf.ones((2, 1))
    assert nf.copy(3, out=np.zeros(2, "u1")).tolist() == [3, 3]
    assert_array_equal(z, np.array([[1, 2, 3], [1, 8, 3]], "f4"), strict=True)


def test_unaligned_sources_and_targets(backend):
    records = np.zeros(50, "u1, f8, f8")
    records["f1"] = np.arange(50)
    shifted = np.zeros(401, "u1")[1:].view("f8")
    nf.multiply(records["f1"], 2, out=shifted)
    nf.add(shifted, 1, out=records["f2"])
    assert records.tolist() == [(0, i, 2 * i + 1) for i in range(50)]


@pytest.mark.parametrize("source", ["same map", "second map", "file", "hard link"])
@pytest.mark.parametrize("limit", [None, "6MiB"])
def test_a_memory_map_over_its_own_file(tmp_path, source, limit):
    path, data = tmp_path / "z.npy", np.arange(2**20)
    np.save(path, data)
    (tmp_path / "link.npy").hardlink_to(path)
    z = np.load(path, mmap_mode="r+")
    x = {
        "same map": nf.asarray(z),
        "second map": nf.asarray(np.load(path, mmap_mode="r")),
        "file": nf.open(path),
        "hard link": nf.open(tmp_path / "link.npy"),
    }[source]
    with nf.options(memory_limit=limit):
        nf.store(nf.asarray(x, chunks=2**14)[::-1], z)
    assert_array_equal(np.load(path), data[::-1])
    assert sorted(p.name for p in tmp_path.iterdir()) == ["link.npy", "z.npy"]


def raw_map(path):
    with open(path, "r+b") as file:
        return np.frombuffer(mmap.mmap(file.fileno(), 0), "i8")


def restrided_map(path):
    return np.lib.stride_tricks.as_strided(np.memmap(path, "i8"))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells which file an address maps")
@pytest.mark.parametrize("mapped", [raw_map, restrided_map])
def test_two_maps_of_a_file_that_are_not_numpy_memmaps(tmp_path, mapped):
    path = tmp_path / "z.bin"
    np.arange(1000).tofile(path)
    nf.store(nf.asarray(mapped(path), chunks=100)[::-1], mapped(path))
    assert_array_equal(np.fromfile(path, "i8"), np.arange(1000)[::-1])


@pytest.mark.parametrize("dtype", ["bfloat16", ">f4"])
def test_an_overlap_too_large_to_stage_in_memory(dtype):
    z = (np.arange(2**22) % 251).astype(dtype)
    want = z[::-1].copy()
    with nf.options(memory_limit="6MiB"):
        nf.store(nf.asarray(z, chunks=2**15)[::-1], z)
    assert (z == want).all()


def test_store_from_a_cluster(client, tmp_path):
    mapped = np.lib.format.open_memmap(tmp_path / "z.npy", "w+", "f8", (40,))
    for z in np.zeros(40), mapped:
        nf.store(nf.arange(20, chunks=7), z[::2])
        nf.add(z[:-1], z[1:], out=z[1:])
        assert z.tolist() == [i // 2 for i in range(40)]


@pytest.mark.parametrize(
    ("value", "target", "error", "message"),
    [
        ([1, 2], [0, 0], TypeError, "target must be a NumPy array"),
        ([1, 2], nf.zeros(2), TypeError, "assign to it"),
        ([1, 2], np.broadcast_to(0, 2), ValueError, "read-only"),
        ([1, 2], np.zeros(3), ValueError, "broadcast"),
        ([[1], [2]], np.zeros(2), ValueError, "broadcast"),
        ([1.5], np.zeros(1, int), TypeError, "astype"),
        (1.5, np.zeros(1, int), TypeError, "astype"),
        (300, np.zeros(1, "u1"), OverflowError, "300"),
        ([1], np.zeros(1, object), TypeError, "target.*object"),
    ],
)
def test_bad_targets(value, target, error, message, no_compute):
    with pytest.raises(error, match=message):
        nf.store(value, target)
