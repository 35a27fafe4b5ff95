"""The oracles are numpy.load and zarr. Kills are real, in processes that the tests start."""

import itertools
import json
import os
import signal
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
import zarr
from numpy.testing import assert_array_equal
from storage.appenders import appended, dying, many, started
from storage.zarr.zarr_faults import errno_within

import ndfold as nf
from ndfold.storage.formats import dispatch, npy
from ndfold.storage.formats.zarr.coding import ChunkCodec
from ndfold.storage.staging import Staged

DATA = np.arange(40 * 6, dtype="f4").reshape(40, 6)
needs_sigkill = pytest.mark.skipif(not hasattr(signal, "SIGKILL"), reason="there is no SIGKILL here")
each_format = pytest.mark.parametrize("path", ["x.npy", "x.zarr"])


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def loaded(path):
    return np.load(path) if path.endswith(".npy") else zarr.open_array(path, mode="r")[...]


def assert_holds(path, expected):
    assert_array_equal(loaded(path), expected, strict=True)
    assert_array_equal(nf.open(path).compute(), expected, strict=True)


def files():
    names = (os.path.join(folder, name) for folder, _, names in os.walk(".") for name in names)
    return {name: np.fromfile(name, "u1").tobytes() for name in names}


@each_format
def test_batches_of_any_length(path, anywhere):
    path = os.path.abspath(path)
    for start, stop in itertools.pairwise([0, 0, 3, 4, 4, 21, 40]):
        nf.append(nf.asarray(np.asfortranarray(DATA[start:stop])) + 0, path)
        assert_holds(path, DATA[:stop])
    assert os.listdir() == [os.path.basename(path)]


@each_format
@pytest.mark.parametrize("shape", [(5,), (5, 0), (5, 2, 3)])
def test_other_ranks(path, shape):
    values = np.arange(np.prod(shape)).reshape(shape) % 2 == 0
    for _ in range(2):
        nf.append(values, path)
    assert_holds(path, np.concatenate([values] * 2))


def test_the_file_is_the_one_that_numpy_would_save():
    np.save("x.npy", DATA[:9])
    np.save("y.npy", DATA)
    inode = os.stat("x.npy").st_ino
    nf.append(DATA[9:], "x.npy")
    assert Path("x.npy").read_bytes() == Path("y.npy").read_bytes() and os.stat("x.npy").st_ino == inode


def write_npy(kind):
    if kind == "tight header":
        text = b"{'descr':'<f4','fortran_order':False,'shape':(9,6)}\n"
        with open("x.npy", "wb") as file:
            file.write(b"\x93NUMPY\1\0" + len(text).to_bytes(2, "little") + text + DATA[:9].tobytes())
    elif kind == "version 2":
        with open("x.npy", "wb") as file:
            np.lib.format.write_array(file, DATA[:9], (2, 0))
    else:
        np.save(
            "x.npy",
            {"fortran": np.asfortranarray(DATA[:9]), "swapped": DATA[:9].astype(">f4")}.get(kind, DATA[:9]),
        )
    if kind == "linked":
        os.link("x.npy", "other.npy")


@pytest.mark.parametrize("kind", ["tight header", "version 2", "fortran", "swapped", "linked"])
def test_a_file_that_cannot_grow_is_rewritten_once(kind):
    write_npy(kind)
    inodes = [os.stat("x.npy").st_ino]
    for rows in DATA[9:20], DATA[20:]:
        nf.append(rows, "x.npy")
        inodes.append(os.stat("x.npy").st_ino)
    assert_array_equal(np.load("x.npy"), DATA)
    assert (inodes[0] == inodes[1]) == (kind in ("version 2", "swapped")) and inodes[1] == inodes[2]
    assert kind != "linked" or len(np.load("other.npy")) == 9


@pytest.mark.parametrize(
    "layout",
    [
        {"zarr_format": 2, "order": "F"},
        {"compressors": zarr.codecs.BloscCodec()},
        {"shards": (12, 4)},
        {"shards": {"shape": (8, 8), "index_location": "start"}},
    ],
)
def test_zarrs_own_arrays(layout):
    expected = DATA.copy()
    expected[8:10] = 0  # so the last chunks are not stored
    zarr.create_array("x.zarr", data=expected[:10], chunks=(4, 4), attributes={"units": "K"}, **layout)
    for rows in np.split(expected[10:], [1, 15]):
        nf.append(rows, "x.zarr")
    assert_holds("x.zarr", expected)
    assert zarr.open_array("x.zarr").attrs["units"] == "K"


@pytest.mark.parametrize("shards", [None, (400, 6)])
def test_only_the_chunks_that_change_are_encoded(monkeypatch, shards):
    nf.append(np.tile(DATA, (5, 1))[:198], "x.zarr", chunks=(4, -1), shards=shards)
    encoded, encode = [], ChunkCodec.encode
    monkeypatch.setattr(ChunkCodec, "encode", lambda *args: encoded.append(args[1].shape) or encode(*args))
    nf.append(DATA[:5], "x.zarr")
    assert encoded.count((4, 6)) == 2 and zarr.open_array("x.zarr").shards == shards


def test_a_new_zarr_array_has_chunks_for_what_is_to_come():
    nf.append(np.zeros((3, 1000), "f4"), "x.zarr")
    assert zarr.open_array("x.zarr").chunks == (261, 1000)


@pytest.mark.parametrize(
    ("asked", "words"),
    [
        ({"chunks": -1}, "The first axis grows"),
        ({"chunks": -1, "shards": 5}, "The first axis grows"),
        ({"shards": (1, 2, 3)}, r"each axis of shape \(40, 6\)"),
        ({"chunks": True}, "must be a positive integer"),
        ({"chunks": {"time": 5}}, "names 'time', which is not among"),
    ],
)
def test_chunks_that_are_refused(asked, words):
    with pytest.raises(ValueError, match=words):
        nf.append(DATA, "x.zarr", **asked)
    assert not os.listdir()


def test_a_lost_chunk_is_still_noticed():
    nf.append(DATA[:6], "x.zarr", chunks=(4, 6))
    nf.append(DATA[6:10], "x.zarr")
    os.remove("x.zarr/c/2/0")
    for action in nf.open("x.zarr").compute, lambda: nf.append(DATA, "x.zarr"):
        with pytest.raises(nf.FormatError, match="c/2/0 is missing"):
            action()
    assert_array_equal(nf.open("x.zarr")[:8].compute(), DATA[:8])
    assert zarr.open_array("x.zarr").shape == (10, 6)


@each_format
def test_a_batch_may_read_its_target(path):
    nf.append(DATA[:3], path)
    stale = nf.open(path)
    nf.append(stale[::-1] * 2, path)
    assert_holds(path, expected := np.concatenate([DATA[:3], DATA[2::-1] * 2]))
    with pytest.raises(nf.SourceChangedError):
        nf.append(stale + 1, path)
    assert_holds(path, expected)


def fail(block):
    raise ZeroDivisionError


@each_format
def test_what_is_refused_changes_nothing(path):
    nf.append(DATA, path)
    before = files()
    for batch, error, words in [
        (DATA[:, :5], ValueError, r"must have shape \(n, 6\), not \(40, 5\)"),
        (DATA[0], ValueError, r"row\[None\]"),
        (DATA[:0, :1], ValueError, "must have shape"),
        (1.0, ValueError, "a scalar has none"),
        (DATA.astype("f8"), TypeError, r"batch.astype\('float32'\)"),
        (DATA.astype("f2"), TypeError, "has the dtype float16"),
        (xr.DataArray(DATA), TypeError, "goes by position"),
        (nf.map_blocks(fail, nf.asarray(DATA), dtype="f4"), ZeroDivisionError, None),
    ]:
        with pytest.raises(error, match=words):
            nf.append(batch, path)
    assert files() == before


def test_targets_that_are_refused():
    nf.save(DATA, "x.h5")
    nf.save(1.0, "scalar.npy")
    packing = {"v": {"dtype": "i2", "scale_factor": 0.5, "_FillValue": -1}}
    xr.Dataset({"v": (("t", "x"), DATA)}).to_zarr("packed.zarr", encoding=packing, consolidated=False)
    before = files()
    for path, words in {
        "x.h5": "only a .npy file or a Zarr array",
        "new.parquet": "End the name in .npy or .zarr",
        "new.h5": "only a .npy file or a Zarr array",
        "memory://x.zarr": "needs a file system with locks",
        "scalar.npy": "holds a scalar",
        "packed.zarr": "packed with scale_factor",
    }.items():
        with pytest.raises(ValueError, match=words):
            nf.append(DATA, path)
    assert files() == before


@each_format
def test_a_full_disk(path):
    nf.append(DATA, path, **({"chunks": (4, 6)} if path == "x.zarr" else {}))
    before = files()
    assert errno_within(1100 if path == "x.npy" else 300, appended, os.path.abspath(path), DATA[:10])
    assert files() == before


@pytest.mark.parametrize("kind", ["npy", "fortran", "shards", "group"])
@needs_sigkill
def test_a_kill_at_every_step(kind):
    lengths = []
    for step in itertools.count():
        path = os.path.abspath({"shards": f"{step}.zarr", "group": f"{step}.zarr/v"}.get(kind, f"{step}.npy"))
        if kind == "group":
            nf.save(xr.Dataset({"v": (("t", "x"), DATA[:6])}), os.path.dirname(path), chunks=(4, 6))
        elif kind == "shards":
            zarr.create_array(path, data=DATA[:6], chunks=(2, 6), shards=(4, 6))
        else:
            np.save(path, np.asfortranarray(DATA[:6]) if kind == "fortran" else DATA[:6])
        (process := started(dying, step, path, DATA[6:11])).join()
        seen = zarr.open_array(path, mode="r")[...] if ".zarr" in path else np.load(path)
        lengths.append(len(seen))
        assert_array_equal(seen, DATA[: len(seen)])
        if kind == "group":
            listed = xr.open_zarr(os.path.dirname(path), consolidated=True)["v"].values
            assert len(listed) in (6, len(seen)) and np.array_equal(listed, DATA[: len(listed)])
        if step % 2:
            assert_array_equal(nf.open(path).compute(), seen)
        nf.append(DATA[-1:], path)
        assert_array_equal(nf.open(path).compute(), expected := np.concatenate([seen, DATA[-1:]]))
        if kind == "group":
            assert_array_equal(xr.open_zarr(os.path.dirname(path), consolidated=True)["v"], expected)
            with open(f"{path}/ndfold_complete") as mark:
                assert json.load(mark)["lengths"] == list(expected.shape)
        if ".zarr" in path:
            assert len(os.listdir(f"{path}/c")) == -(-len(expected) // 4) and not os.listdir(
                f"{path}/.ndfold"
            )
        if process.exitcode != -signal.SIGKILL:
            break
    assert process.exitcode == 0 and [n for n, _ in itertools.groupby(lengths)] == [6, 11]


@needs_sigkill
def test_a_copy_of_a_killed_append_opens_by_itself():
    for step in itertools.count():
        np.save(path := os.path.abspath("x.npy"), DATA[:6])
        started(dying, step, path, DATA[6:11]).join()
        if os.path.getsize(path) > 128 + DATA[:6].nbytes:
            break
    os.rename(path, "copy.npy")
    assert_holds("copy.npy", DATA[:6])
    nf.append(DATA[6:7], "copy.npy")
    assert_holds("copy.npy", DATA[:7])


@pytest.mark.parametrize("path", ["x.npy", "fortran.npy", "x.zarr"])
def test_appends_from_several_processes_all_count(path):
    old = np.full((3, 2), -1, order="F")
    if path == "fortran.npy":
        np.save(path, old)
    writers = [started(many, os.path.abspath(path), writer) for writer in range(3)]
    assert [process.join() or process.exitcode for process in writers] == [0] * 3
    batches = loaded(path).reshape(-1, 6)
    assert (batches == batches[:, :1]).all()
    for writer in range(3):
        assert [n % 10 for n in batches[:, 0] if n // 10 == writer] == list(range(6))


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
@pytest.mark.parametrize("version", [2, 3])
def test_arrays_of_one_group_keep_its_consolidated_metadata_true(version):
    zarr.create_group("g.zarr", zarr_format=version)
    nf.append(np.zeros((1, 2), int), "g.zarr", name="a")
    zarr.consolidate_metadata("g.zarr")
    names = ["a", "inner/b", "inner/c"]
    writers = [started(many, os.path.abspath("g.zarr"), 0, name) for name in names]
    assert [process.join() or process.exitcode for process in writers] == [0] * 3
    group = zarr.open_consolidated("g.zarr", mode="r")
    assert [group[name][...].shape for name in names] == [(19, 2), (18, 2), (18, 2)]


def meanwhile(monkeypatch, owner, name, action):
    """Has `action` come just before the next call of a function, as another process might."""
    function = getattr(owner, name)

    def after(*args, **options):
        monkeypatch.setattr(owner, name, function)
        action()
        return function(*args, **options)

    monkeypatch.setattr(owner, name, after)


def cached(values):
    """Makes x.npy a link to a file that is named by a hash, as in Hugging Face's cache."""
    with open(blob := "ab" * 20, "wb") as file:
        np.save(file, values)
    os.symlink(blob, "x.npy")
    return blob


@pytest.mark.parametrize("step", ["destination", "member", "create"])
@pytest.mark.parametrize("kind", ["cached", "empty and linked"])
def test_an_append_that_comes_first_at_a_shared_file_counts(monkeypatch, kind, step):
    if kind == "cached":
        other = cached(old := DATA[:3])
    else:
        np.save("x.npy", old := DATA[:0])
        os.link("x.npy", other := "other.npy")
    meanwhile(monkeypatch, dispatch, step, lambda: nf.append(DATA[len(old) : 5], "x.npy"))
    nf.append(DATA[5:], "x.npy")
    assert_holds("x.npy", DATA)
    assert_array_equal(np.load(other), old)


def test_a_store_leaves_a_cache_alone_when_its_link_has_just_been_replaced(monkeypatch):
    blob = cached(DATA[:3])
    meanwhile(monkeypatch, dispatch, "destination", lambda: nf.append(DATA[3:], "x.npy"))
    nf.store(-1, "x.npy", 0)
    assert_array_equal(np.load(blob), DATA[:3])
    assert_holds("x.npy", np.concatenate([np.full((1, 6), -1, "f4"), DATA[1:]]))


def test_an_append_during_an_open_is_no_error(monkeypatch):
    nf.append(DATA[:3], "x.npy")
    meanwhile(monkeypatch, npy, "array", lambda: nf.append(DATA[3:], "x.npy"))
    assert_array_equal(nf.open("x.npy").compute(), DATA)


@each_format
def test_only_the_holder_of_the_lock_writes_into_the_array(path, client, monkeypatch):
    """A worker would go on writing after its client was killed, where the next append has put its rows."""
    nf.append(DATA[:3], path := os.path.abspath(path))
    copied, copy = [], Staged.copy_into
    monkeypatch.setattr(Staged, "copy_into", lambda *args: copied.append(args[0].shape) or copy(*args))
    nf.append(nf.asarray(DATA[3:]) + 0, path)
    assert copied == [(37, 6)]
    assert_holds(path, DATA)


@needs_sigkill
def test_zarr_may_repeat_an_append_that_was_killed():
    for step in itertools.count():
        nf.append(DATA[:4], path := os.path.abspath(f"{step}.zarr"), chunks=(4, 6))
        started(dying, step, path, DATA[4:8]).join()
        if os.path.exists(f"{path}/c/1/0"):
            break
    array = zarr.open_array(path)
    array.append(blank := np.full((4, 6), array.fill_value))
    assert not os.path.exists(f"{path}/c/1/0")
    assert_holds(path, np.concatenate([DATA[:4], blank]))


@pytest.mark.parametrize("name", [3, ""])
def test_a_name_must_be_text(name):
    with pytest.raises(TypeError, match="name must be text"):
        nf.append(DATA, "x.zarr", name=name)
