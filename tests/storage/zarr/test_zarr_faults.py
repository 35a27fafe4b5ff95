import errno
import itertools
import os
import shutil
import tempfile

import numpy as np
import pytest
import zarr
from numpy.testing import assert_array_equal
from storage.zarr import zarr_faults as faults

import ndfold as nf
from ndfold.storage.formats.zarr.coding import ChunkCodec

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")

OLD = [1, 2, 3, 4]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "x.zarr"


def contents(path):
    try:
        return {name: x.compute().tolist() for name, x in nf.open_all(path).items()}
    except FileNotFoundError:
        return None


def outcomes(path, prepare, action, *args):
    """What the store holds after a kill at each step, less repeats."""
    seen = []
    for step in itertools.count():
        shutil.rmtree(path, ignore_errors=True)
        prepare()
        killed = faults.killed_at(step, action, str(path), *args)
        seen.append(contents(path))
        shutil.rmtree(path.with_name(f".{path.name}.partial"), ignore_errors=True)
        if not killed:
            return [state for state, _ in itertools.groupby(seen)]


def test_a_killed_save_over_its_source(path):
    seen = outcomes(path, lambda: nf.save(OLD, path, chunks=1), faults.doubled)
    assert seen == [{"x": OLD}, {"x": [2, 4, 6, 8]}]


@pytest.mark.parametrize("name", [None, "a/b"])
def test_a_killed_first_save(path, name):
    assert outcomes(path, lambda: None, faults.fresh, name) == [None, {name or "x": [0, 1, 2, 3]}]


def test_a_killed_save_changes_all_of_its_members_or_none(path):
    def prepare():
        nf.save({"a": [1], "b": [2, 3], "c": [4]}, path)
        zarr.consolidate_metadata(path)

    seen = outcomes(path, prepare, faults.swapped)
    assert seen == [{"a": [1], "b": [2, 3], "c": [4]}, {"a": [2, 3], "b": [1], "c": [4]}]


def test_a_killed_store_onto_its_source(path):
    seen = outcomes(path, lambda: nf.save(OLD, path, chunks=1), faults.reversed_in_place)
    assert seen == [{"x": OLD}, {"x": OLD[::-1]}]


def test_a_save_finishes_one_that_was_killed_between_its_renames(path):
    nf.save(OLD, path)
    for step in itertools.count():
        assert faults.killed_at(step, faults.doubled, str(path))
        if not path.exists():
            break
        nf.save(OLD, path, overwrite=True)
    with pytest.raises(FileExistsError):
        nf.save([0], path)
    assert zarr.open_array(path)[...].tolist() == [2, 4, 6, 8]
    assert os.listdir(path.parent) == [path.name]


def test_a_name_that_the_file_system_refuses_leaves_the_group_readable(path):
    nf.save({"a": OLD}, path)
    with pytest.raises(OSError, match=r"too long.*x\.zarr/new/bbb"):
        nf.save({"new/" + "b" * 300: [1]}, path)
    assert contents(path) == {"a": OLD} and sorted(os.listdir(path)) == ["a", "zarr.json"]


def test_a_group_on_another_disk_is_refused_and_stays_readable(path):
    nf.save({"far/a": OLD}, path)
    if not os.path.isdir("/dev/shm") or os.stat("/dev/shm").st_dev == path.stat().st_dev:
        pytest.skip("needs a second file system")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as other:
        (path / "far").symlink_to(shutil.move(path / "far", other))
        with pytest.raises(OSError, match="far is on another disk"):
            nf.save({"far/b": [1]}, path)
        assert contents(path) == {"far/a": OLD}
        nf.save([1], path / "far" / "b")
        assert contents(path) == {"far/a": OLD, "far/b": [1]}


def test_a_lack_of_space(path):
    values = np.random.default_rng(0).random(4000)
    nf.save(values, path, chunks=2000)
    assert faults.errno_within(8000, faults.doubled, str(path), None, None, 2000) == errno.EFBIG
    assert faults.errno_within(8000, faults.reversed_in_place, str(path)) == errno.EFBIG
    assert_array_equal(nf.open(path).compute(), values)
    assert os.listdir(path.parent) == [path.name]

    # The journal fits, and the chunks do not.
    assert faults.errno_within(8000, faults.stored, str(path), 5.0, slice(1990, 2010)) == errno.EFBIG
    values[1990:2010] = 5
    assert_array_equal(nf.open(path).compute(), values)


def test_a_store_into_a_damaged_chunk_waits_for_its_repair(path):
    nf.save(OLD, path, chunks=2)
    intact = (chunk := path / "c/0").read_bytes()
    chunk.write_bytes(intact[:-1])
    for action in lambda: nf.store(9, path, slice(1, 3)), lambda: nf.open(path):
        with pytest.raises(nf.FormatError, match=r"c/0 is damaged.*Restore the chunk"):
            action()
    chunk.write_bytes(intact)
    with pytest.raises(nf.FormatError, match=r"c/0 has been written.*delete only versions\.json"):
        nf.open(path)
    (path / ".ndfold/journal/versions.json").unlink()
    assert contents(path) == {"x": [1, 9, 9, 4]}


@pytest.mark.parametrize("shards", [None, (2,)])
@pytest.mark.parametrize(("place", "value"), [(0, 9), (3, 9), (slice(None), 0)])
def test_a_journal_is_not_applied_over_later_writes(path, place, value, shards):
    array = zarr.create_array(path, data=np.array(OLD), chunks=(1,), shards=shards)
    assert faults.killed_at(2, faults.reversed_in_place, str(path))
    assert array[0] == 4 and array[3] == 4, "the store was partly done"
    array[place] = value
    theirs = array[:].tolist()
    for action in lambda: nf.open(path), lambda: nf.store(7, path):
        with pytest.raises(nf.FormatError, match="To keep the array as it is now"):
            action()
    shutil.rmtree(path / ".ndfold/journal")
    assert contents(path) == {"x": theirs}


def modify(path, chunk):
    zarr.open_array(path)[-1] = 9


def move_in_an_older_array(path, chunk):
    shutil.rmtree(path)
    path.with_name("older.zarr").rename(path)


CHANGES = {
    "modified": modify,
    "truncated": lambda path, chunk: os.truncate(path / chunk, 5),
    "deleted": lambda path, chunk: os.unlink(path / chunk),
    "older chunk": lambda path, chunk: shutil.copy2(path.with_name("older.zarr") / chunk, path / chunk),
    "older array": move_in_an_older_array,
    "removed": lambda path, chunk: shutil.rmtree(path),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize(("version", "chunk"), [(2, "3"), (3, "c/3")])
def test_a_change_during_a_computation(path, monkeypatch, change, version, chunk):
    for place, dtype in (path.with_name("older.zarr"), "i2"), (path, "i8"):
        zarr.create_array(place, data=np.array(OLD, dtype), chunks=(1,), zarr_format=version)
    x, decode = nf.open(path), ChunkCodec.decode
    assert x.sum().compute() == 10

    def interrupted(*args):
        monkeypatch.undo()
        CHANGES[change](path, chunk)
        return decode(*args)

    monkeypatch.setattr(ChunkCodec, "decode", interrupted)
    with pytest.raises(nf.SourceChangedError, match=r"x\.zarr"):
        x.sum().compute()


def test_changes_right_before_and_after_an_open_are_told_apart(path):
    array = zarr.create_array(path, data=np.array(OLD))
    for value in range(1, 20):
        x = nf.open(path)
        array[0] = value
        assert nf.open(path)[0].persist().compute() == value
        with pytest.raises(nf.SourceChangedError):
            x.compute()
