import os
import threading
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import ndfold as nf
from ndfold.execution import saving
from ndfold.storage import staging
from ndfold.storage.staging import Staged


@pytest.fixture
def path(tmp_path):
    return tmp_path / "x.npy"


@pytest.fixture
def small_tiles(monkeypatch):
    monkeypatch.setattr(staging, "TILE_BYTES", 96)


def random_index(rng, n):
    if rng.random() < 0.2:
        return int(rng.integers(-n, n))
    low, high = sorted(map(int, rng.integers(n + 1, size=2)))
    step = int(rng.choice([1, 1, 2, 3]))
    return slice(low, high + 1, step) if rng.random() < 0.6 else slice(high, low - 1 if low else None, -step)


@pytest.mark.parametrize(("dtype", "order"), [("i8", "C"), ("f4", "F"), (">i4", "C"), (">c8", "F")])
def test_random_regions(path, small_tiles, dtype, order):
    rng = np.random.default_rng(list(map(ord, dtype)))
    expected = np.arange(7 * 9 * 8).reshape(7, 9, 8).astype(dtype, order=order)
    np.save(path, expected)
    for _ in range(25):
        region = [random_index(rng, n) for n in expected.shape[: rng.integers(1, 4)]]
        if rng.random() < 0.2:
            region.insert(rng.integers(len(region)), None)
        shape = [n if rng.random() < 0.8 else 1 for n in expected[*region].shape][rng.integers(2) :]
        values = rng.integers(-9999, 0, shape).astype("i2", order=rng.choice(["C", "F"]))
        nf.store(nf.asarray(values, chunks=rng.choice([None, 2, 5])), path, tuple(region))
        expected[*region] = values
        assert_array_equal(np.load(path), expected, strict=True, err_msg=str(region))
    assert os.listdir(path.parent) == ["x.npy"]


@pytest.mark.parametrize("dtype", ["u1", "f2"])
def test_float16_in_the_other_byte_order(path, dtype):
    np.save(path, np.full(4, 0.5, np.dtype("f2").newbyteorder()))
    nf.store(np.array([1, 2], dtype), path, np.s_[::2])
    assert np.load(path).tolist() == [1, 0.5, 2, 0.5]


@pytest.mark.parametrize("shape", [(), (0, 3), (1,)], ids=str)
def test_degenerate_shapes(path, shape):
    np.save(path, np.zeros(shape, "f4"))
    nf.store(2.5, path)
    assert_array_equal(np.load(path), np.full(shape, 2.5, "f4"), strict=True)


@pytest.mark.parametrize("where", ["threads", "cluster"])
def test_onto_its_own_source(path, small_tiles, where, request):
    if where == "cluster":
        request.getfixturevalue("client")
    data = np.arange(400).reshape(20, 20)
    np.save(path, data)
    x = nf.open(path, chunks=7)
    with nf.options(element_threshold=50):
        nf.store(x.T[::2] - x.max(axis=0), path, np.s_[::-2])
    data[::-2] = data.T[::2] - data.max(axis=0)
    assert_array_equal(np.load(path), data)
    with pytest.raises(nf.SourceChangedError):
        x.compute()


@pytest.mark.parametrize(
    ("x", "keywords", "error", "message"),
    [
        (np.ones(4), {}, TypeError, "float64.*int16.*astype"),
        (np.ones(4, "i4"), {}, TypeError, "int32.*int16"),
        (np.ones(4, "u2"), {}, TypeError, "uint16.*int16"),
        (1.5, {}, TypeError, "int16"),
        (2**15, {}, OverflowError, "int16"),
        (np.ones(3, "i2"), {}, ValueError, "broadcast"),
        (1, {"region": 4}, IndexError, "4"),
        (1, {"name": "w"}, ValueError, "no array named 'w'"),
    ],
)
def test_refusals_change_nothing(path, x, keywords, error, message):
    np.save(path, np.arange(4, dtype="i2"))
    with pytest.raises(error, match=message):
        nf.store(x, path, **keywords)
    assert np.load(path).tolist() == [0, 1, 2, 3] and os.listdir(path.parent) == ["x.npy"]


def test_targets_that_cannot_be_stored_into(path):
    with pytest.raises(FileNotFoundError, match=r"x\.npy"):
        nf.store(1, path)
    nf.save([1], path.with_suffix(".safetensors"), name="w")
    for target in (path.with_suffix(".safetensors"), "memory://x.npy"):
        with pytest.raises(ValueError, match="Use save"):
            nf.store(1, target)


def test_a_task_that_outlives_its_store_cannot_write_over_a_later_one(tmp_path, monkeypatch):
    """Its client is gone, as if killed, while the task has read a tile and has yet to write it."""
    np.save(path := tmp_path / "x.npy", np.zeros(8))
    has_read, may_write, read = threading.Event(), threading.Event(), Staged.read

    def slowly(staged, numbers):
        for tile in read(staged, numbers):
            if not has_read.is_set():
                has_read.set()
                may_write.wait(30)
            yield tile

    def abandoned(*args, **options):
        orphans.append(pool.submit(copy_staged, *args, **options))
        has_read.wait(30)
        raise KeyboardInterrupt

    orphans, copy_staged = [], saving.copy_staged
    monkeypatch.setattr(Staged, "read", slowly)
    with ThreadPoolExecutor(2) as pool:
        with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
            patched.setattr(saving, "copy_staged", abandoned)
            nf.store(nf.ones(8), path)
        later = pool.submit(nf.store, nf.full(8, 2.0), path)
        wait([later], timeout=0.5)
        may_write.set()
        later.result(), orphans[0].result()
    assert np.load(path).tolist() == [2] * 8
