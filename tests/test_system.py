"""What ndfold meets on other systems and disks, brought about on any."""

import builtins
import errno
import mmap
import os
import re
import shutil
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import ndfold as nf
from ndfold import system
from ndfold.storage import locks
from ndfold.storage.drafts import work_folder
from ndfold.storage.formats.zarr import publishing, snapshots

VALUES = np.arange(12.0).reshape(4, 3)
CHANGEABLE = ["x.npy", "x.zarr"]


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def failing(number):
    return Mock(side_effect=OSError(number, os.strerror(number)))


def leftovers():
    return [str(path) for path in Path().rglob(".*") if path.name != ".ndfold"]


def written_in_every_way(path):
    nf.save(VALUES, path)
    nf.save(nf.open(path) * 2, path, overwrite=True)
    expected = VALUES * 2
    if path in CHANGEABLE:
        nf.store(nf.open(path)[::-1], path)
        nf.append(VALUES, path)
        expected = np.concatenate([expected[::-1], VALUES])
    assert_array_equal(nf.open(path).compute(), expected)
    assert not leftovers()


def test_no_other_module_uses_what_a_system_lacks():
    lacked = re.compile(
        r"sys\.platform|os\.name\b|import (fcntl|resource|msvcrt)|/proc/|CDLL\(None|clock_gettime|st_ctime|"
        r"os\.(pread|pwrite|fork|register_at_fork|sched_|kill|posix_|getuid)|signal\.(pthread|SIG(?!INT|TERM|_))"
    )
    paths = set(Path(nf.__file__).parent.rglob("*.py")) - {Path(system.__file__)}
    assert {path.name: found[0] for path in paths if (found := lacked.search(path.read_text("utf-8")))} == {}


@pytest.fixture
def no_flock(monkeypatch):
    monkeypatch.setattr(system, "flock", failing(errno.ENOSYS))


@pytest.mark.usefixtures("no_flock")
class TestWithNoFlock:
    HOLDER = """
import errno, sys
from unittest.mock import Mock
from ndfold.storage import drafts, locks

locks.system.flock = Mock(side_effect=OSError(errno.ENOLCK, ""))
with locks.locked(sys.argv[1]), drafts.work_folder(sys.argv[1], ""):
    print(flush=True)
    sys.stdin.read()
"""

    @pytest.mark.parametrize("path", [*CHANGEABLE, "x.h5"])
    def test_every_write_works(self, path):
        written_in_every_way(path)

    @pytest.mark.parametrize("path", CHANGEABLE)
    def test_appends_take_turns(self, path):
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(lambda n: nf.append([n], path, scheduler="sync"), range(9)))
        nf.append([9], path)  # writers that sweep a folder together may leave it to the next
        assert sorted(nf.open(path).compute()) == list(range(10))
        assert not Path(f".{path}.claims").exists()

    def test_a_lock_lasts_as_long_as_its_process(self):
        np.save(path := os.path.abspath("x.npy"), VALUES)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with (
            ThreadPoolExecutor(1) as pool,
            subprocess.Popen([sys.executable, "-c", self.HOLDER, path], **pipes) as holder,
        ):
            holder.stdout.readline()
            appending = pool.submit(nf.append, VALUES, path)
            assert not wait([appending], 0.2).done
            holder.kill()
            appending.result()
        nf.save(nf.open(path)[4:], path, overwrite=True)
        assert_array_equal(np.load(path), VALUES)
        assert not leftovers()

    def test_only_shared_locks_are_held_together(self):
        np.save(path := os.path.abspath("x.npy"), VALUES)
        with locks.locked(path, shared=True), locks.locked(path, shared=True):
            assert locks.acquired(path, "rb", wait=False) is None
        with locks.locked(path):
            assert locks.acquired(path, "rb", shared=True, wait=False) is None

    def test_another_hosts_lock_and_draft_are_never_taken(self, monkeypatch):
        np.save(path := os.path.abspath("x.npy"), VALUES)
        with locks.locked(path), work_folder(path, path) as folder:
            monkeypatch.setattr(system, "process_space", lambda: "elsewhere")
            monkeypatch.setattr(locks, "PATIENCE", 0.05)
            with pytest.raises(TimeoutError, match=r"another host.*delete the folder.*\.x\.npy\.claims"):
                nf.store(1.0, path)
            assert os.path.isdir(folder)
        assert_array_equal(np.load(path), VALUES)

    def test_a_save_that_fails_once_it_is_decided_is_finished_by_the_next_open(self, monkeypatch):
        nf.save(VALUES, "x.zarr")
        with monkeypatch.context() as patched, pytest.raises(OSError):
            patched.setattr(publishing, "_move_in", failing(errno.EIO))
            nf.save(-VALUES, "x.zarr", overwrite=True)
        assert_array_equal(nf.open("x.zarr").compute(), -VALUES)
        assert not leftovers()

    def test_a_lock_is_not_taken_for_a_deleted_chunk(self):
        nf.save(VALUES, "x.zarr")
        os.utime("x.zarr", (1e9, 1e9))
        with locks.locked(os.path.abspath("x.zarr/zarr.json")):
            assert os.stat("x.zarr").st_mtime == 1e9
        assert os.stat("x.zarr").st_mtime == 1e9


def test_a_lock_is_the_flock_that_earlier_releases_take():
    fcntl = pytest.importorskip("fcntl")
    np.save("x.npy", VALUES)
    with locks.locked("x.npy"), open("x.npy") as file, pytest.raises(BlockingIOError):
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)


def refuse_to_flush(monkeypatch, is_refused, number):
    def fsync(file, flush=os.fsync):
        return (failing(number) if is_refused(os.fstat(file).st_mode) else flush)(file)

    monkeypatch.setattr(os, "fsync", fsync)


@pytest.mark.parametrize("path", CHANGEABLE)
def test_folders_that_refuse_fsync(path, monkeypatch):
    refuse_to_flush(monkeypatch, stat.S_ISDIR, errno.EINVAL)
    written_in_every_way(path)


def test_a_file_that_cannot_be_flushed_is_not_published(monkeypatch):
    refuse_to_flush(monkeypatch, stat.S_ISREG, errno.EINVAL)
    with pytest.raises(OSError):
        nf.save(VALUES, "x.npy")
    assert not os.listdir()


@pytest.fixture
def ignoring_case(monkeypatch, tmp_path):
    """Has a path in the test's folder lead to what is there in any letter case."""

    def found(path):
        if not isinstance(path, str) or not path.startswith(f"{tmp_path}/"):
            return path
        folder, name = found(os.path.dirname(path)), os.path.basename(path)
        listed = listdir(folder) if os.access(f"{folder}/", os.F_OK) else []
        return os.path.join(folder, next((each for each in listed if each.lower() == name.lower()), name))

    def folding(call, paths):
        return lambda *args, **options: call(*map(found, args[:paths]), *args[paths:], **options)

    listdir = os.listdir
    for name in "stat", "lstat", "mkdir", "listdir", "open", "chmod", "rename", "replace":
        monkeypatch.setattr(os, name, folding(getattr(os, name), 2 if name.startswith("re") else 1))
    monkeypatch.setattr(builtins, "open", folding(open, 1))


@pytest.mark.usefixtures("ignoring_case")
class TestIgnoringCase:
    @pytest.mark.parametrize("names", [("T", "t"), ("G/a", "g/b"), ("T", "t/a")])
    @pytest.mark.parametrize("replace", [False, True])
    def test_members_that_would_share_a_folder_are_refused(self, names, replace):
        with pytest.raises(ValueError, match=r"x\.zarr is on a disk that cannot tell '[tg]' from '[TG]'"):
            nf.save(dict.fromkeys(names, VALUES), "x.zarr", replace=replace)
        assert not os.listdir()

    def test_a_member_is_not_taken_for_another(self):
        nf.save({"T": VALUES, "G/a": VALUES}, "x.zarr")
        for name in "t", "g/a", "G/A":
            for attempt in (
                lambda name: nf.save(-VALUES, "x.zarr", name=name, overwrite=True),
                lambda name: nf.append(VALUES, "x.zarr", name=name),
                lambda name: nf.store(0.0, "x.zarr", name=name),
                lambda name: nf.open("x.zarr", name),
            ):
                with pytest.raises(ValueError, match=r"cannot tell|has no array named"):
                    attempt(name)
        nf.save(VALUES, "x.zarr", name="T", overwrite=True)
        found = nf.compute(nf.open_all("x.zarr"))[0]
        np.testing.assert_equal(found, {"T": VALUES, "G/a": VALUES})

    @pytest.mark.parametrize("path", ["x.h5", "x.safetensors"])
    def test_a_single_file_keeps_both(self, path):
        nf.save(both := {"T": VALUES, "t": -VALUES}, path)
        np.testing.assert_equal(nf.compute(nf.open_all(path))[0], both)


@pytest.mark.skipif(os.name != "nt", reason="only Windows has these limits")
class TestOnWindows:
    @pytest.mark.parametrize("name", ["a.", "a ", "g./a"])
    def test_a_name_that_would_be_cut_short_is_refused(self, name):
        with pytest.raises(ValueError, match="cannot tell"):
            nf.save({name: VALUES}, "x.zarr")
        assert not os.listdir()

    @pytest.mark.parametrize("path", CHANGEABLE)
    @pytest.mark.parametrize("length", [200, 215, 230])  # each has no room for another of the hidden folders
    def test_a_long_path_is_an_error_and_no_endless_loop(self, path, length, monkeypatch):
        def limited(path, *args, mkdir=os.mkdir):
            (failing(errno.ENOENT) if len(path) >= 248 else mkdir)(path, *args)

        os.mkdir(folder := os.path.abspath("d").ljust(length, "d"))
        monkeypatch.setattr(os, "mkdir", limited)  # Wine has no such limit
        monkeypatch.setattr(system, "_has_long_paths", lambda: False)
        with pytest.raises(OSError, match="LongPathsEnabled"):
            nf.save(VALUES, os.path.join(folder, path))
        assert not os.listdir(folder)


def raw_map(path):
    with open(path, "r+b") as file:
        return np.frombuffer(mmap.mmap(file.fileno(), 0), "i8")


def read_only_map(path):
    with open(path, "rb") as file:
        return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), "i8")


def memmap(path):
    return np.memmap(path, "i8")


def opened(path):
    return nf.open(path, dtype="i8", shape=-1)


@pytest.mark.parametrize("source", [raw_map, read_only_map, memmap, opened])
@pytest.mark.parametrize("target", [raw_map, memmap])
def test_a_store_between_maps_of_one_file_with_no_table_of_maps(source, target, monkeypatch):
    monkeypatch.setattr(system, "MAPS", "absent")
    (values := np.arange(2**18)).tofile("z.bin")
    nf.store(nf.asarray(source("z.bin"), chunks=2**15)[::-1], target("z.bin"), scheduler="sync")
    assert_array_equal(np.fromfile("z.bin", "i8"), values[::-1])


def test_a_buffer_is_still_copied_with_no_table_of_maps(monkeypatch):
    monkeypatch.setattr(system, "MAPS", "absent")
    x = nf.zeros(10) + (values := np.frombuffer(bytearray(80), "i8"))
    values += 1
    assert x.sum().compute() == 0


def test_bytes_that_mean_something_in_text_and_offsets_past_4_gib():
    data, offset = b"\r\n\x1a\n\0\r", 2**32 + 5
    with open("x.bin", "w+b", buffering=0) as file:
        system.resize(file, offset)
        assert system.write_at(file.fileno(), data * 2**10, offset) == 6 * 2**10
        assert system.read_at(file.fileno(), memoryview(bytearray(9)), offset + 6 * 2**10) == 0
    x = nf.open("x.bin", dtype="u1", shape=(2**10, 6), offset=offset)
    assert x.compute().tobytes() == data * 2**10 and x[[700, 3]].compute().tobytes() == data * 2
    os.unlink("x.bin")


def test_a_chunk_that_an_older_file_replaces_is_noticed(monkeypatch):
    for name in "REQUESTS", "MOST_REQUESTS", "SAMPLED":  # as if there were too many chunks to record
        monkeypatch.setattr(snapshots, name, 0)
    nf.save(-VALUES, "older.zarr", chunks=2)
    nf.save(VALUES, "x.zarr", chunks=2)
    x = nf.open("x.zarr")
    shutil.copy2("older.zarr/c/1/1", "x.zarr/c/1/1")
    with pytest.raises(nf.SourceChangedError):
        x.compute()


def test_paths_in_the_systems_own_spelling(tmp_path):
    group = os.path.join(tmp_path, "é.zarr")
    nf.save(VALUES, os.path.join(group, "inner", "a"))
    nf.append(VALUES, os.path.join(group, "inner", "a"))
    assert nf.open(group, "inner/a").shape == (8, 3)
    for n in 10, 2:
        nf.save([n], tmp_path / f"part{n}.npy")
    assert nf.open(os.path.join(tmp_path, "part*.npy")).compute().tolist() == [2, 10]
    assert nf.open((tmp_path / "part2.npy").as_uri()).compute().tolist() == [2]
