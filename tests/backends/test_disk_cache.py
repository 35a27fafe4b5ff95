import os
import subprocess
import sys

import pytest

from ndfold.backends.llvm import disk_cache
from ndfold.backends.llvm.machine_code import QUICK, TUNED, Loader

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="Windows has no modes")

SCRIPT = """
import ndfold as nf
from ndfold.backends.llvm.machine_code import Loader

emit, emitted = Loader._emit, []
Loader._emit = lambda *arguments: emitted.append(1) or emit(*arguments)
with nf.options(backend="llvm"):
    print((nf.arange(1000) * 3).sum().compute(), len(emitted))
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv(disk_cache.VARIABLE, str(tmp_path))
    return tmp_path / "kernels"


def total_and_compilations():
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True, check=True)
    return tuple(map(int, done.stdout.split()))


def test_the_next_process_compiles_nothing(folder):
    total, compilations = total_and_compilations()
    assert total == 1498500
    assert compilations > 0
    assert total_and_compilations() == (1498500, 0)


@pytest.mark.parametrize(
    "damage", [lambda x: b"", lambda x: x[:-1], lambda x: x[:-1] + b"?", lambda x: x * 2]
)
def test_a_damaged_file_is_replaced(folder, damage):
    disk_cache.cached("key", lambda: b"first")
    [file] = folder.iterdir()
    file.write_bytes(damage(file.read_bytes()))
    assert disk_cache.cached("key", lambda: b"second") == b"second"
    assert disk_cache.cached("key", lambda: b"third") == b"second"


def test_a_file_that_cannot_be_read_or_written_costs_only_a_compilation(folder):
    disk_cache.cached("key", lambda: b"first")
    [file] = folder.iterdir()
    file.unlink()
    file.mkdir()  # which stops even the superuser
    assert disk_cache.cached("key", lambda: b"second") == b"second"


def test_keys_that_share_a_file_get_their_own_code(folder, monkeypatch):
    monkeypatch.setattr(disk_cache, "_DIGITS", 1)
    for key in [*map(str, range(100))] * 2:
        assert disk_cache.cached(key, key.encode) == key.encode()
    assert len(list(folder.iterdir())) == 16


def test_each_processor_and_level_has_its_own_code(folder, monkeypatch):
    monkeypatch.setattr(disk_cache, "_DIGITS", 16)
    for loader in Loader(None, None), Loader("generic", ""):
        for level in QUICK, TUNED, QUICK:
            loader.load("define void @f() { ret void }", level, "f")
    assert len(list(folder.iterdir())) == 4


@posix_only
def test_a_folder_that_is_open_to_others_is_not_used(folder):
    disk_cache.cached("key", lambda: b"first")
    folder.chmod(0o777)
    assert disk_cache.cached("key", lambda: b"second") == b"second"


@posix_only
def test_another_users_folder_is_not_used(folder, monkeypatch):
    disk_cache.cached("key", lambda: b"first")
    monkeypatch.setattr(os, "geteuid", lambda: folder.stat().st_uid + 1)
    assert disk_cache.cached("key", lambda: b"second") == b"second"


@pytest.mark.parametrize("setting", ["off", "{}/file", "{}/file/below"])
def test_without_a_folder_the_code_is_compiled_each_time(setting, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv(disk_cache.VARIABLE, setting.format(tmp_path))
    assert [disk_cache.cached("key", word.encode) for word in ("a", "b")] == [b"a", b"b"]
    assert os.listdir() == ["file"]


def test_the_default_folder_is_among_the_users_caches(tmp_path, monkeypatch):
    monkeypatch.delenv(disk_cache.VARIABLE)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    disk_cache.cached("key", lambda: b"code")
    assert len(list((tmp_path / "ndfold" / "kernels").iterdir())) == 1
