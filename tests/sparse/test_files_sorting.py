"""Sorting entries that do not fit in memory."""

import gc
import os
import pickle
import tracemalloc

import dask
import numpy as np
import psutil
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

import ndfold as nf
from ndfold.storage.sparse import sorting
from ndfold.storage.sparse.entries import Entries, concatenated, is_canonical


class Drawn(sorting.Unordered):
    """Batches of 1,000 random entries, of which a share lies at the origin."""

    def __init__(self, shape, count, dtype="f8", heavy=0.0):
        super().__init__(shape, np.dtype(dtype), 0, "drawn")
        self.count, self.heavy = count, heavy

    def batches(self):
        rng = np.random.default_rng(0)
        for _ in range(self.count):
            spread = rng.random(1000) >= self.heavy
            coords = tuple(rng.integers(0, n, 1000) * spread for n in self.shape)
            yield Entries(coords, rng.random(1000).astype(self.dtype))


@pytest.fixture(autouse=True)
def scratch(tmp_path):
    with dask.config.set({"temporary-directory": str(tmp_path / "scratch")}):
        yield tmp_path / "scratch"


@pytest.mark.parametrize(
    ("shape", "heavy"), [((900, 700), 0), ((3, 2), 0), ((50, 60, 70), 0.7), ((2**62, 2**40), 0.1)]
)
def test_the_same_bits_in_any_memory(shape, heavy, scratch, monkeypatch):
    monkeypatch.setattr(sorting, "MERGED_AT_ONCE", 3)
    small, large = (Drawn(shape, 60, heavy=heavy).ordered(memory) for memory in (2**18, 2**30))
    got, held = (sorting.between(each, None, None) for each in (small, large))
    assert is_canonical(got.coords)
    for a, b in zip((*got.coords, got.values), (*held.coords, held.values), strict=True):
        assert_array_equal(a, b, strict=True)
    given = concatenated(list(Drawn(shape, 60, heavy=heavy).batches()))
    places, which = np.unique(np.transpose(given.coords), axis=0, return_inverse=True)
    assert_array_equal(np.transpose(got.coords), places)
    assert_allclose(got.values, np.bincount(which, given.values), rtol=1e-12)


@pytest.mark.parametrize(
    ("shape", "dtype", "heavy"), [((10**6, 10**6), "f8", 0), ((10**6, 10**6), "f8", 0.9), ((9999,), "?", 0)]
)
def test_memory_and_descriptors_are_bounded(shape, dtype, heavy, monkeypatch):
    process, between, descriptors = psutil.Process(), sorting.between, set()

    def counting(*args, **options):
        descriptors.add(process.num_fds())
        return between(*args, **options)

    monkeypatch.setattr(sorting, "between", counting)
    before = process.num_fds()
    tracemalloc.start()
    try:
        Drawn(shape, 300, dtype, heavy).ordered(2**21)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 2**21
    assert max(descriptors) <= before + len(shape) + 1


def test_repeats_that_straddle_the_pages_of_a_run_are_all_summed():
    batches = [Entries((np.arange(700, dtype="i4"),), np.ones(700))] * 90
    summed = sorting.in_order(batches, Drawn((700,), 0), 2**18)
    assert_array_equal(sorting.between(summed, None, None).values, np.full(700, 90))


def test_files_last_as_long_as_the_array(scratch):
    source = Drawn((900, 700), 20)
    nnz = source.ordered(2**18).nnz
    copy = pickle.loads(pickle.dumps(source))
    assert source.ordered(2**30) is source.ordered(2**18)
    assert len(os.listdir(scratch)) == 1
    del source
    assert os.listdir(scratch) == []
    assert sorting.between(copy.ordered(2**30), None, None).size == nnz


def test_a_failure_leaves_no_files(scratch):
    def batches():
        yield from Drawn((900, 700), 20).batches()
        raise nf.FormatError("a bad line")

    with pytest.raises(nf.FormatError):
        sorting.in_order(batches(), Drawn((900, 700), 0), 2**18)
    gc.collect()
    assert os.listdir(scratch) == []


def test_an_unusable_folder_is_named(scratch):
    scratch.touch()
    with pytest.raises(OSError, match=r"drawn does not fit in memory.*scratch.*temporary-directory"):
        Drawn((900, 700), 20).ordered(2**18)


def test_a_file_larger_than_the_limit(scratch, tmp_path):
    coords, values = concatenated(list(Drawn((400, 300), 600).batches()))
    matrix = scipy.sparse.coo_array((values, coords))
    scipy.sparse.save_npz(tmp_path / "x.npz", matrix, compressed=False)
    with nf.options(memory_limit="32MiB"):
        x = nf.open(tmp_path / "x.npz")
        assert_allclose(x.sum(axis=1).compute(), matrix.sum(axis=1))
        assert len(os.listdir(scratch)) == 1
        nf.save(x, tmp_path / "x.zarr")
    assert_allclose(nf.open(tmp_path / "x.zarr").compute(), matrix.toarray())
    del x
    gc.collect()
    assert os.listdir(scratch) == []
