"""Chunks that ndfold decodes itself. The oracle is h5py."""

import ctypes
import itertools
import os
import struct
import zlib
from contextlib import suppress

import h5py
import netCDF4
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import ndfold as nf
from ndfold.storage import blobs
from ndfold.storage.formats import OpenRequest, dispatch, hdf5_decoding, hdf5_index, hdf5_library
from ndfold.storage.location import Location
from ndfold.storage.remote import ahead
from ndfold.storage.remote.web import Web

DATA = np.random.default_rng(0).normal(0, 900, (23, 17, 9))
CHUNKS = (5, 7, 3)
FILTERS = {"s": "set_shuffle", "d": "set_deflate", "f": "set_fletcher32"}


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(hdf5_decoding, "CHUNK_BYTES", range(2**31))
    return tmp_path / "x.h5"


@pytest.fixture
def library_reads(monkeypatch):
    boxes, read = [], hdf5_library.OpenDataset.read_inside
    monkeypatch.setattr(
        hdf5_library.OpenDataset, "read_inside", lambda *args: boxes.append(args[1]) or read(*args)
    )
    return boxes


def properties(filters):
    made = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    made.set_chunk(CHUNKS)
    for letter in filters:
        getattr(made, FILTERS[letter])()
    return made


def write(file, made, data=DATA):
    kind, space = h5py.h5t.py_create(data.dtype, logical=True), h5py.h5s.create_simple(data.shape)
    dataset = h5py.Dataset(h5py.h5d.create(file.id, b"x", kind, space, made))
    dataset[...] = data
    return dataset


def assert_as_h5py(path):
    with h5py.File(path) as file:
        expected = file["x"][...]
    expected = expected.astype(expected.dtype.newbyteorder("="))
    stored = dispatch.member(OpenRequest(Location.of(path), "x"))
    assert_array_equal(stored.load(), expected, strict=True)
    box = range(3, 22, 6), range(6, 17), range(1, 9, 7)
    assert_array_equal(stored.load(box, (2, 0, 1)), expected[np.ix_(*box)])


@pytest.mark.parametrize("filters", ["", "d", "f", "sd", "sdf", "fsd", "dsf", "fs"])
@pytest.mark.parametrize("dtype", ["?", "i1", ">i2", "f2", "f4", ">f4", "i8", ">c8", "c16"])
def test_filters_in_any_order(path, library_reads, filters, dtype):
    with h5py.File(path, "w") as file:
        write(file, properties(filters), (DATA * (1 + 2j) if "c" in dtype else DATA.round(1)).astype(dtype))
    assert_as_h5py(path)
    assert not library_reads or ("d" in filters and len(library_reads) < 4)  # one may deflate to its own size


@pytest.mark.parametrize("libver", ["earliest", "latest"])
@pytest.mark.parametrize("userblock", [0, 1024])
@pytest.mark.parametrize(
    "maxshape", [None, (40, 30, 20), (None, 30, 9), (23, None, 9), (30, 17, None), (None, None, 9)]
)
def test_every_kind_of_index(path, libver, userblock, maxshape):
    with h5py.File(path, "w", libver=libver, userblock_size=userblock) as file:
        file.create_dataset("x", data=DATA, chunks=CHUNKS, maxshape=maxshape, compression="gzip")
    assert_as_h5py(path)


@pytest.mark.parametrize("fill_time", ["ifset", "never"])
def test_chunks_that_were_never_written(path, library_reads, fill_time):
    with h5py.File(path, "w") as file:
        layout = {"chunks": CHUNKS, "compression": "gzip", "fillvalue": -7, "fill_time": fill_time}
        file.create_dataset("x", DATA.shape, ">f4", **layout)[5:15, :7] = DATA[5:15, :7]
    assert_as_h5py(path)
    assert not library_reads


def test_filters_that_a_chunk_skipped(path, library_reads):
    chunk = np.arange(105.0).reshape(CHUNKS)
    with h5py.File(path, "w") as file:
        dataset = write(file, properties("sd"))
        dataset.id.write_direct_chunk((0, 0, 0), zlib.compress(chunk.tobytes()), 0b01)
        dataset.id.write_direct_chunk((5, 0, 0), chunk.view("u1").reshape(-1, 8).T.tobytes(), 0b10)
        dataset.id.write_direct_chunk((10, 0, 0), chunk.tobytes(), 0b11)
    assert_array_equal(nf.open(path)[:15, :7, :3].compute(), np.concatenate([chunk] * 3))
    assert not library_reads


@pytest.mark.parametrize("filters", ["s", "sd", "f"])
def test_edge_chunks_that_are_exempt_from_filters(path, filters):
    made, dont_filter_partial_chunks = properties(filters), 2
    assert (
        ctypes.CDLL(h5py.h5p.__file__).H5Pset_chunk_opts(ctypes.c_int64(made.id), dont_filter_partial_chunks)
        == 0
    )
    with h5py.File(path, "w") as file:
        write(file, made)
    assert_array_equal(nf.open(path).compute(), DATA)


@pytest.mark.parametrize("filters", ["d", "sd", "sf", "fsd"])
@pytest.mark.parametrize("damage", ["flipped", "short", "long", "tiny"])
def test_a_damaged_chunk(path, filters, damage):
    with h5py.File(path, "w") as file:
        dataset = write(file, properties(filters))
        _, data = dataset.id.read_direct_chunk((5, 7, 0))
        damaged = {
            "flipped": data[:99] + bytes([data[99] ^ 1]) + data[100:],
            "short": zlib.compress(bytes(800)),
            "long": zlib.compress(bytes(10**6)),
            "tiny": b"ab",
        }
        dataset.id.write_direct_chunk((5, 7, 0), damaged[damage])
    with pytest.raises(nf.FormatError, match=r"x\.h5\['x'\] is damaged .* chunk at \(5, 7, 0\)"):
        nf.open(path).sum().compute()
    assert_array_equal(nf.open(path)[10:].compute(), DATA[10:])


@pytest.mark.parametrize("damaged", [(840, 0, 0, 0, 0), (0, 0, 0, 0, 3)], ids=["position", "size"])
def test_a_damaged_index_is_not_taken_for_unwritten_chunks(path, damaged):
    with h5py.File(path, "w", libver="earliest") as file:
        write(file, properties(""))
    key = struct.Struct("<IIQQQ")  # in the B-tree: a chunk's size, its skipped filters and its position
    before, whole = path.read_bytes(), key.pack(840, 0, 0, 0, 3)
    assert whole in before
    path.write_bytes(before.replace(whole, key.pack(*damaged)))
    with pytest.raises(nf.FormatError, match="is damaged"):
        nf.open(path).compute()


def test_a_damaged_address_is_not_taken_for_part_of_another_chunk(path):
    with h5py.File(path, "w", libver="earliest") as file:
        address = write(file, properties("")).id.get_chunk_info(1).byte_offset
    path.write_bytes(path.read_bytes().replace(struct.pack("<Q", address), struct.pack("<Q", address ^ 8)))
    with pytest.raises(nf.FormatError, match=r"is damaged.*overlap"):
        nf.open(path).compute()


def test_a_damaged_fill_value_does_not_end_the_process(path):
    with h5py.File(path, "w", libver="earliest") as file:
        file["x"] = DATA
    before, whole = path.read_bytes(), bytes([2, 2, 2, 1, 0, 0, 0, 0])  # a message, which ends with its size
    assert before.count(whole) == 1
    path.write_bytes(before.replace(whole, whole[:-1] + b"\x80"))
    with suppress(nf.FormatError):
        assert_array_equal(nf.open(path).compute(), DATA)


def test_a_few_chunks_of_many_are_read_without_listing_them_all(path, monkeypatch):
    values, listings, places = np.arange(4000), [], hdf5_index.chunk_places
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=values, chunks=(4,), compression="gzip")
    monkeypatch.setattr(hdf5_index, "chunk_places", lambda dataset: listings.append(1) or places(dataset))
    x = nf.open(path, chunks=400)
    assert x[1234].compute() == 1234 and not listings
    for _ in range(2):
        assert_array_equal(x.compute(), values)
    assert len(listings) == 1


@pytest.mark.parametrize("axis", [None, 0, 1])
def test_a_pass_decodes_each_chunk_once(path, monkeypatch, axis):
    with h5py.File(path, "w") as file:
        write(file, properties("sd"))
    calls, inflated = itertools.count(), hdf5_decoding.inflated
    monkeypatch.setattr(hdf5_decoding, "inflated", lambda *args: (next(calls), inflated(*args))[1])
    with nf.options(element_threshold=10):
        assert_array_equal(nf.open(path).max(axis=axis).compute(), DATA.max(axis=axis))
    assert next(calls) == 5 * 3 * 3


def test_a_rewritten_file_is_a_change_and_not_damage(path, monkeypatch):
    with h5py.File(path, "w") as file:
        write(file, properties("d"))
    os.utime(path, (0, 0))
    with (
        pytest.raises(nf.SourceChangedError),
        dispatch.member(OpenRequest(Location.of(path))).open() as handle,
    ):
        handle.read((range(1),) * 3, np.empty((1, 1, 1)))
        path.write_bytes(bytes(path.stat().st_size))
        handle.read(tuple(map(range, DATA.shape)), np.empty(DATA.shape))


@pytest.mark.parametrize("where", ["local", "remote"])
def test_netcdf_with_records_that_a_variable_lacks(site, tmp_path, anywhere, where):
    values = np.random.default_rng(0).integers(0, 999, (5, 90, 100)).astype("i2")
    with netCDF4.Dataset(path := tmp_path / "site" / "x.nc", "w") as file:
        for name, length in {"t": None, "y": 90, "x": 100}.items():
            file.createDimension(name, length)
        file.createVariable("t", "f8", "t")[:7] = range(7)
        layout = {"zlib": True, "fletcher32": True, "chunksizes": (2, 50, 99), "fill_value": -1}
        file.createVariable("v", "i2", ("t", "y", "x"), **layout)[:5] = values
    place = path if where == "local" else f"{site.url}/x.nc"
    assert isinstance(dispatch.member(OpenRequest(Location.of(place), "v")), hdf5_decoding.ChunkedDataset)
    expected = np.concatenate([values, np.full((2, 90, 100), -1)])
    assert_array_equal(nf.open(place, "v", decode=False).compute(), expected)


def test_remote_chunks_are_asked_for_before_they_are_read(site, tmp_path, monkeypatch):
    values = np.random.default_rng(0).integers(0, 999, (12, 2**13))
    with h5py.File(tmp_path / "site" / "x.h5", "w") as file:
        for name, width in ("gzip", 2**13), ("lzf", 2**10):
            file.create_dataset(name, data=values, chunks=(1, width), compression=name)
    ours, librarys = (nf.open(f"{site.url}/x.h5", name, chunks=(1, -1)) for name in ("gzip", "lzf"))
    were_pending, read_run = [], hdf5_decoding._ChunkReader._read_run

    def noting(*args):
        read_run(*args)
        were_pending.append(len(ahead.current()._pending))

    monkeypatch.setattr(hdf5_decoding._ChunkReader, "_read_run", noting)
    assert_array_equal((librarys + ours).sum(axis=0).compute(), 2 * values.sum(axis=0))
    assert max(were_pending) > 0


@pytest.mark.parametrize("compression", ["gzip", "lzf"])
def test_remote_columns_are_read_without_the_chunks_beside_them(site, monkeypatch, compression):
    values = np.random.default_rng(0).random((1024, 256), "f4").round(2)
    with h5py.File(site.folder / "x.h5", "w") as file:
        file.create_dataset("x", data=values, chunks=(256, 16), compression=compression)
    x, sizes, get = nf.open(f"{site.url}/x.h5"), [], Web._get
    assert x[0, 0].item() == values[0, 0]  # which lists the chunks
    monkeypatch.setattr(blobs, "_GROWTH", 1)  # so that the headers take little of this small file
    monkeypatch.setattr(Web, "_get", lambda web, path, span: sizes.append(span[1]) or get(web, path, span))
    assert_array_equal(x[:, :16].compute(), values[:, :16])
    assert sum(sizes) < values.nbytes // 4


@pytest.mark.parametrize("filters", [{"compression": "lzf", "shuffle": True}, {"scaleoffset": 0}])
def test_remote_chunks_that_only_the_library_decodes(site, anywhere, filters):
    values = np.random.default_rng(0).integers(0, 999, (250, 170))
    with h5py.File(site.folder / "x.h5", "w", userblock_size=512) as file:
        dataset = file.create_dataset("x", (330, 170), ">i4", chunks=(100, 64), fillvalue=7, **filters)
        dataset[:250] = values
        expected = dataset[...]
    x = nf.open(f"{site.url}/x.h5")
    assert_array_equal(x.compute(), expected)
    assert_array_equal(x[::-7, 60:130:3].compute(), expected[::-7, 60:130:3])
