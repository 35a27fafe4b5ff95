import gc
import os
import pickle
from collections import Counter
from functools import partial

import h5py
import netCDF4
import numpy as np
import psutil
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ndfold as nf
from ndfold import system
from ndfold.stages.map_reduce import batches
from ndfold.stages.map_reduce.tapes import Tape
from ndfold.storage.formats import OpenRequest, dispatch
from ndfold.storage.location import Location
from ndfold.storage.strided import Strided

DATA = np.arange(60.0 * 40).reshape(60, 40)
LAYOUTS = {"contiguous": {}, "chunked": {"chunks": (7, 9), "compression": "gzip", "shuffle": True}}
each_layout = pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "x.h5"


def write(path, data=DATA, **layout):
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=data, **layout)


def stored(path, name="x"):
    return dispatch.member(OpenRequest(Location.of(path), name))


@each_layout
@pytest.mark.parametrize("dtype", ["?", "i1", ">u2", "i8", "f2", ">f8", "c8", ">c16"])
def test_dtypes_and_slices(path, layout, dtype):
    data = (DATA % 101).astype(dtype)
    write(path, data, **layout)
    expected = data.astype(data.dtype.newbyteorder("="))
    assert_array_equal(nf.open(path).compute(), expected, strict=True)
    assert_array_equal(nf.open(path)[50:3:-4, 5::11].T.compute(), expected[50:3:-4, 5::11].T)
    assert isinstance(stored(path), Strided) == (not layout)
    assert stored(path).storage_chunks == layout.get("chunks")


@pytest.mark.parametrize("userblock", [0, 1024])
def test_unusual_datasets(path, userblock):
    compact = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    compact.set_layout(h5py.h5d.COMPACT)
    twelve_bits = h5py.h5t.STD_I16LE.copy()
    twelve_bits.set_precision(12)
    twelve_bits.set_offset(2)
    with h5py.File(path, "w", userblock_size=userblock) as file:
        file["a/b/scalar"], file["empty"], file["plain é"] = 2.5, np.zeros((0, 3)), DATA
        file.create_dataset("compact", data=[1, 2, 3], dcpl=compact)
        file.create_dataset("unallocated", (3, 2), "f4", fillvalue=7)
        file.create_dataset("unallocated scalar", (), "f4", fillvalue=7)
        file.create_dataset("sparse", (9,), "i4", chunks=(2,), fillvalue=-1)[4] = 5
        file.create_dataset("enum", data=[0, 1], dtype=h5py.enum_dtype({"no": 0, "yes": 1}, "i2"))
        h5py.h5d.create(file.id, b"bits", twelve_bits, h5py.h5s.create_simple((2,)))
        file["bits"][:] = [-5, 100]
        file["soft"], file["a/loop"], file["A"] = h5py.SoftLink("/compact"), file["/"], h5py.SoftLink("/a")
    arrays = nf.open_all(path)
    assert len(arrays) == 10 and "a/b/scalar" in arrays
    assert nf.open(path, "/A/b/scalar").compute() == 2.5
    with h5py.File(path) as file:
        for name, array in arrays.items():
            assert_array_equal(array.compute(), file[name][...], strict=True)


REFUSED = {
    "text": "dtype",
    "table": "dtype",
    "null": "no shape",
    "link": "other.h5",
    "through": "not in this file",
    "dangling": "not in this file",
    "outside": "external storage",
    "virtual": "virtual",
    "filtered": "filter 40000",
}


def test_members_that_are_refused(path):
    write(path.with_name("other.h5"), DATA + 1)
    with h5py.File(path, "w") as file:
        file["x"], file["text"], file["null"] = DATA, "words", h5py.Empty("f4")
        file["table"] = np.zeros(2, "i4,f4")
        file["link"], file["dangling"] = h5py.ExternalLink("other.h5", "/"), h5py.SoftLink("/nothing")
        file["through"] = h5py.SoftLink("/link/x")
        file.create_dataset("outside", (2,), "f8", external=[("missing.bin", 0, 16)])
        layout = h5py.VirtualLayout((2,), "f8")
        layout[:] = h5py.VirtualSource("missing.h5", "x", (2,))
        file.create_virtual_dataset("virtual", layout)
        file.create_dataset("filtered", (2,), "f8", compression=40000, allow_unknown_filter=True)
    with pytest.raises(nf.FormatError, match=r"exclude=\[.*'filtered'.*'virtual'"):
        nf.open_all(path)
    assert list(nf.open_all(path, exclude=REFUSED)) == ["x"]
    for name, cause in REFUSED.items():
        with pytest.raises(nf.FormatError, match=rf"x\.h5\['{name}'\].*{cause}"):
            nf.open(path, name)
    for name in ["link/x", "nothing/x", "x/y"]:
        with pytest.raises(ValueError, match="no array named"):
            nf.open(path, name)


@pytest.mark.parametrize("old", [False, True])
def test_netcdf_variables_have_netcdfs_names_and_lengths(path, old):
    with netCDF4.Dataset(path, "w") as file:
        for name, length in {"t": None, "u": None, "x": 3, "y": 2}.items():
            file.createDimension(name, length)
        file.createVariable("t", "f8", "t")[:2] = [1, 2]
        file.createVariable("y", "i4", "x")[:] = [4, 5, 6]
        file.createVariable("short", "i2", ("t", "x"), fill_value=-9, zlib=True)[:1] = 8
        file.createVariable("both", "f4", ("u", "t"))[:2, :3] = 1
        for dtype in ["i1", "u2", "i8", "u8", "f4"]:
            file.createVariable(dtype, dtype, "t", fill_value=False)[:1] = 3
        file.createVariable("unwritten", "i4", "u")
        file.createGroup("inner").createVariable("long", str, "t")[4] = "last"
    with netCDF4.Dataset(path) as file:
        file.set_auto_mask(False)
        expected = {name: variable[...] for name, variable in file.variables.items()}
        expected["both"] = np.stack([file["both"][row] for row in range(2)])
    if old:
        with h5py.File(path, "r+") as file:
            for item in [*file.values(), file["inner/long"]]:
                item.attrs.pop("_Netcdf4Coordinates", None)
    assert nf.open_all(path).keys() == expected.keys()
    for name, values in expected.items():
        assert_array_equal(nf.open(path, name, decode=False).compute(), values, strict=True)
    assert_array_equal(nf.open(path, "short")[::2, 0].compute(), [8, np.nan, np.nan])
    with pytest.raises(ValueError, match="no array named 'x'"):
        nf.open(path, "x")


def test_dimension_scales_alone_do_not_lengthen_a_dataset(path):
    with h5py.File(path, "w") as file:
        file.create_dataset("t", data=[1, 2, 3], maxshape=(None,)).make_scale("t")
        file.create_dataset("x", data=[1], maxshape=(None,)).dims[0].attach_scale(file["t"])
    assert nf.open(path, "x").shape == (1,)


@pytest.mark.parametrize("axis", [None, 0, 1])
@pytest.mark.parametrize("chunks", [(100, 130), (1000, 20), (500, 600)])
def test_a_pass_reads_each_chunk_once(path, monkeypatch, axis, chunks):
    data = np.random.default_rng(0).integers(0, 9, (1000, 600)).astype("f8")
    write(path, data, chunks=chunks, compression="lzf")
    middles, reads, read_at = [], Counter(), system.read_at
    with h5py.File(path) as file:
        file["x"].id.chunk_iter(lambda chunk: middles.append(chunk.byte_offset + chunk.size // 2))
    x = nf.open(path)

    def counting(fd, into, offset):
        reads.update(middle for middle in middles if offset <= middle < offset + len(into))
        return read_at(fd, into, offset)

    monkeypatch.setattr(system, "read_at", counting)
    with nf.options(element_threshold=10):
        assert_allclose(x.var(axis=axis).compute(), data.var(axis=axis))
    assert reads == Counter(middles)


@each_layout
def test_nothing_stays_open_after_threads_or_workers(path, layout, client):
    write(path, **layout)
    x = pickle.loads(pickle.dumps(nf.open(path, chunks=(14, 18))))
    before = h5py.h5f.get_obj_count(types=h5py.h5f.OBJ_FILE)
    for scheduler in (client, "threads"):
        assert_array_equal(x.sum(axis=0).compute(scheduler=scheduler), DATA.sum(axis=0))
    assert h5py.h5f.get_obj_count(types=h5py.h5f.OBJ_FILE) <= before
    if os.name == "nt":
        os.unlink(path)  # which Windows refuses while any process has the file open
        return
    for pid in [os.getpid(), *client.run(os.getpid).values()]:
        assert str(path) not in [file.path for file in psutil.Process(pid).open_files()]


@each_layout
@pytest.mark.parametrize("change", ["replaced", "rewritten", "truncated"])
@pytest.mark.parametrize("after", [0, 1])
def test_a_source_that_changes_during_a_computation(path, monkeypatch, layout, change, after):
    if change == "replaced" and os.name == "nt":
        pytest.skip("Windows lets no program replace a file that is being read")
    write(path, **layout)
    write(path.with_name("new.h5"), DATA + 1, **layout)
    os.utime(path, (0, 0))
    x, calls = nf.open(path, chunks=(7, 40)), iter(range(10**6))

    def changing(read, *args):
        if next(calls) == after:
            if change == "replaced":
                os.replace(path.with_name("new.h5"), path)
            else:
                path.write_bytes(
                    path.with_name("new.h5").read_bytes()[: 99 if change == "truncated" else None]
                )
        return read(*args)

    monkeypatch.setattr(system, "read_at", partial(changing, system.read_at))
    monkeypatch.setattr(Tape, "play", lambda *args, play=Tape.play: changing(play, *args))
    monkeypatch.setattr(batches, "LONGEST", 2)
    try:
        total = x.sum().compute()
    except nf.SourceChangedError as error:
        assert "x.h5" in str(error)
    else:  # the old file was already open
        assert change == "replaced" and total == DATA.sum()
    with pytest.raises(nf.SourceChangedError):
        x.sum().compute()


@each_layout
@pytest.mark.parametrize("size", [9, 500, -1])
def test_a_truncated_file_is_refused_at_open(path, layout, size):
    write(path, **layout)
    path.write_bytes(path.read_bytes()[:size])
    with pytest.raises(nf.FormatError, match=r"x\.h5 is damaged or truncated"):
        nf.open(path)


@pytest.mark.parametrize("part", [b"TREE", b"HEAP", b"SNOD", b"\x78\x5e"])
def test_damage_names_the_file(path, part):
    write(path, **LAYOUTS["chunked"])
    path.write_bytes(path.read_bytes().replace(part, bytes(len(part))))
    with pytest.raises(nf.FormatError, match=r"x\.h5.* is damaged"):
        nf.open(path, "x").sum().compute()


@each_layout
def test_a_remote_file(path, s3, layout):
    url, options = f"{s3[0]}/x.h5", s3[1]
    filesystem, key = Location.of(url, options).filesystem()
    write(path, **layout)
    filesystem.put_file(path, key)
    x = nf.open(url, storage_options=options)
    assert_array_equal(x[5:30].compute(), DATA[5:30])
    write(path, DATA + 1, **layout)
    filesystem.put_file(path, key)
    with pytest.raises(nf.SourceChangedError):
        x.sum().compute()
    assert gc.isenabled()


def test_numbers_of_another_dtype_are_not_left_out_unasked(tmp_path):
    with h5py.File(path := tmp_path / "x.h5", "w") as file:
        file["a"], file["text"], file["long"] = [1], "a", np.ones(2, np.longdouble)
        wide = h5py.h5t.STD_I64LE.copy()
        wide.set_size(16)
        h5py.h5d.create(file.id, b"wide", wide, h5py.h5s.create_simple((2,)))
    unread = ["wide"] if np.dtype(np.longdouble) == np.float64 else ["long", "wide"]
    with pytest.raises(nf.FormatError) as caught:
        nf.open_all(path)
    assert f"exclude={unread}" in str(caught.value)
