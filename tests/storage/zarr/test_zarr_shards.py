"""Saving in shards, and the codecs that skip the library's pipeline. The oracle is zarr."""

import gzip
import itertools
import os
import threading

import numcodecs
import numpy as np
import pytest
import scipy.sparse
import xarray as xr
import zarr
from numpy.testing import assert_array_equal

import ndfold as nf
from ndfold.cli.main import main
from ndfold.storage.formats.zarr import writers
from ndfold.storage.formats.zarr.files import LocalFiles

DATA = np.random.default_rng(0).normal(size=(50, 21))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "x.zarr"


@pytest.mark.parametrize(
    ("chunks", "shards", "expected"),
    [
        ((4, 3), (12, 6), ((4, 3), (12, 6))),
        ((4, 4), -1, ((4, 4), (52, 24))),
        (5, (10, 1000), ((5, 5), (10, 25))),
        (None, (20, -1), ((20, 21), (20, 21))),
    ],
)
def test_shards(path, anywhere, chunks, shards, expected):
    nf.save(nf.asarray(DATA.T.copy()).T * 2, path, chunks=chunks, shards=shards)
    stored = zarr.open_array(path, mode="r")
    assert (stored.chunks, stored.shards) == expected
    assert_array_equal(stored[...], DATA * 2)
    assert_array_equal(nf.open(path).compute(), DATA * 2)


def test_chunks_that_are_not_given_divide_the_shards(path):
    nf.save(nf.zeros((9000, 1024), "f4"), path, shards=(3000, -1))
    assert zarr.open_array(path, mode="r").chunks == (1000, 1024)


def test_shards_take_the_place_of_an_old_layout(path):
    zarr.create_array(path, data=DATA, chunks=(7, 7), shards=(14, 7))
    nf.save(nf.open(path) + 1, path, overwrite=True, chunks=5, shards=10)
    assert zarr.open_array(path, mode="r").shards == (10, 10)
    assert_array_equal(zarr.open_array(path, mode="r")[...], DATA + 1)


def test_a_dataset_and_the_command(path, tmp_path):
    names = np.array([f"station {n}" for n in range(21)], object)
    dataset = xr.Dataset({"v": (("t", "x"), DATA), "name": ("x", names), "one": 1.5}, {"t": np.arange(50)})
    nf.save(dataset, path, chunks={"t": 5, "x": 3}, shards={"x": 9})
    copy = tmp_path / "copy.zarr"
    assert main(["convert", str(path), str(copy), "--chunks", "t=5,x=7", "--shards", "t=25"]) == 0
    for each, shards in (path, (5, 9)), (copy, (25, 7)):
        assert zarr.open_array(each / "v", mode="r").shards == shards
        assert xr.open_zarr(each).identical(dataset)


def test_what_cannot_be_sharded(path, tmp_path):
    with pytest.raises(ValueError, match="shards must hold whole chunks, but 10 is no multiple of 4"):
        nf.save(DATA, path, chunks=4, shards=10)
    with pytest.raises(ValueError, match="shards must be a positive integer"):
        nf.save(DATA, path, shards=(0, 1))
    with pytest.raises(ValueError, match="only Zarr is saved in shards"):
        nf.save(DATA, tmp_path / "x.nc", shards=10)
    with pytest.raises(ValueError, match="a sparse array is not saved in shards"):
        nf.save(nf.asarray(scipy.sparse.eye_array(9)), path, shards=10)
    assert not list(tmp_path.iterdir())
    zarr.create_group(path, zarr_format=2)
    with pytest.raises(ValueError, match="version 2, which has no shards"):
        nf.save(DATA, path, name="a", shards=10)


@pytest.mark.parametrize("index_location", ["start", "end"])
def test_a_store_into_part_of_a_shard(path, index_location):
    shards = {"shape": (12, 12), "index_location": index_location}
    stored = zarr.create_array(path, shape=DATA.shape, dtype="f8", chunks=(4, 3), shards=shards, fill_value=7)
    stored[:9, :4] = DATA[:9, :4]
    expected = stored[...]
    expected[2::9, 1::2] = -1
    nf.store(-1.0, path, np.s_[2::9, 1::2])
    assert_array_equal(stored[...], expected)


@pytest.mark.filterwarnings("ignore:Numcodecs codecs")
@pytest.mark.parametrize(
    ("version", "compressor"),
    [
        (2, {"id": "zlib", "level": 1}),
        (2, {"id": "gzip", "level": 1}),
        (3, {"name": "gzip", "configuration": {"level": 1}}),
        (3, {"name": "numcodecs.zlib", "configuration": {"level": 1}}),
    ],
)
def test_deflate(path, version, compressor):
    stored = zarr.create_array(path, data=DATA, chunks=(25, 21), compressors=compressor, zarr_format=version)
    nf.store(nf.open(path)[3:30] * 2, path, np.s_[3:30])
    assert_array_equal(stored[3:30], DATA[3:30] * 2)
    chunk = path / ("0.0" if version == 2 else "c/0/0")
    chunk.write_bytes(chunk.read_bytes()[:-9] + bytes(1) + chunk.read_bytes()[-8:])
    with pytest.raises(nf.FormatError, match="is damaged"):
        nf.open(path).compute()


def test_gzip_in_several_members(path):
    zarr.create_array(path, data=DATA, chunks=DATA.shape, compressors=zarr.codecs.GzipCodec())
    (path / "c/0/0").write_bytes(gzip.compress(DATA[:9].tobytes()) + gzip.compress(DATA[9:].tobytes()))
    assert_array_equal(nf.open(path).compute(), DATA)


def test_each_file_is_flushed_before_it_takes_a_chunks_place(path, monkeypatch):
    nf.save(DATA, path, chunks=(5, -1))
    flushed, moved = set(), []

    def fsync(file, flush=os.fsync):
        flushed.add(os.fstat(file).st_ino)
        flush(file)

    def move_in(files, draft, key, move=LocalFiles.move_in):
        flushed.remove(os.stat(draft).st_ino)
        moved.append(key)
        move(files, draft, key)

    monkeypatch.setattr(writers, "BATCH_FILES", 3)
    monkeypatch.setattr(os, "fsync", fsync)
    monkeypatch.setattr(LocalFiles, "move_in", move_in)
    nf.store(DATA[::-1], path)
    assert_array_equal(zarr.open_array(path)[...], DATA[::-1])
    assert sorted(moved) == [f"c/{n}/0" for n in range(10)]


@pytest.mark.parametrize("step", ["drafted", "move_in"])
@pytest.mark.parametrize("number", [0, 9])
def test_a_write_that_fails_behind_its_task_fails_the_save(path, monkeypatch, step, number):
    calls, method = itertools.count(), getattr(LocalFiles, step)

    def failing(*args, **options):
        if next(calls) == number:
            raise OSError("The disk is full")
        return method(*args, **options)

    monkeypatch.setattr(LocalFiles, step, failing)
    threads = threading.active_count()
    with pytest.raises(OSError, match="The disk is full"):
        nf.save(DATA, path, chunks=(5, -1), scheduler="sync")
    assert not list(path.parent.iterdir()) and threading.active_count() <= threads + 1  # zarr's own


@pytest.mark.parametrize("kind", ["noise", "rounded", "repeated", "masked"])
def test_files_are_as_small_as_at_zstds_default_level(path, kind):
    noise = np.random.default_rng(0).normal(280, 5, 10**6 + 1).astype("f4")
    values = {
        "noise": noise,
        "rounded": noise.round(2),
        "repeated": np.tile(noise[:200_001], 5),
        "masked": np.where(np.arange(noise.size) % 90 < 30, np.nan, noise),
    }[kind]
    nf.save(values, path, chunks=-1)
    assert (path / "c/0").stat().st_size < 1.01 * len(numcodecs.Zstd().encode(values))
    assert_array_equal(zarr.open_array(path, mode="r")[...], values)
