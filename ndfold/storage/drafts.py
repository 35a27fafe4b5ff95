"""Working folders, mostly hidden beside a target, and the locks that tell live ones from abandoned."""

from __future__ import annotations

import fcntl
import hashlib
import os
import shutil
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO

import dask.config

from ndfold.storage.location import naming

_LOCK = "lock"
_PAUSE = 0.01  # seconds between tries for a turn, which lasts for one check and one rename
_LONGEST_NAME = 200  # bytes, which leaves room for a role within the usual limit of 255


def temporary_directory() -> str:
    """Dask's temporary directory, made if need be, for work that has no local target to lie beside."""
    folder: str = os.path.abspath(dask.config.get("temporary-directory", None) or tempfile.gettempdir())
    os.makedirs(folder, exist_ok=True)
    return folder


def hidden_beside(path: str, role: str) -> str:
    folder, name = os.path.split(path)
    if len(encoded := os.fsencode(name)) > _LONGEST_NAME:
        name = hashlib.sha256(encoded).hexdigest()  # cut short, it could be another target's too
    return os.path.join(folder, f".{name}.{role}")


@contextmanager
def locked(path: str, kind: int = fcntl.LOCK_EX) -> Iterator[None]:
    """Hold a file's lock. The system releases it however the process ends."""
    while True:
        with open(path, "r+b") as file:
            fcntl.flock(file, kind)
            if os.path.samestat(os.stat(file.fileno()), os.stat(path)):  # else its holder replaced it
                yield
                return


@contextmanager
def replacing_alone(path: str) -> Iterator[None]:
    """Keep out others who would change or replace a file, but not its readers. It needs a `work_folder`.

    HDF5 shares a file's lock for as long as it has the file open to read, and a rename does it no harm.
    """
    with turn_at(path), locked(path, fcntl.LOCK_SH):
        yield


@contextmanager
def turn_at(path: str) -> Iterator[None]:
    """Wait for others who have a turn at a path, and keep them out. It needs a `work_folder`."""
    turn = os.path.join(hidden_beside(path, "partial"), "turn")
    while True:
        with suppress(FileExistsError):
            os.mkdir(turn)
        if (lock := _try_lock(turn, lockless=True)) is not None:
            break
        time.sleep(_PAUSE)
    with lock:
        try:
            yield
        finally:
            shutil.rmtree(turn, ignore_errors=True)


@contextmanager
def work_folder(target: str, label: str) -> Iterator[str]:
    """A private folder on the target's file system, which is removed afterwards.

    Folders that killed processes left for the same target are removed first.
    """
    shared = hidden_beside(target, "partial")
    lock = None
    with naming(label):
        while lock is None:  # until it is locked, another writer may take it for abandoned
            own = os.path.join(shared, uuid.uuid4().hex[:16])
            _make(shared, own)
            lock = _try_lock(own, lockless=True)
    try:
        with lock:
            for other in set(os.listdir(shared)) - {os.path.basename(own)}:
                with suppress(OSError):
                    if (abandoned := _try_lock(os.path.join(shared, other), lockless=False)) is not None:
                        with abandoned:
                            shutil.rmtree(os.path.join(shared, other))
            yield own
    finally:
        shutil.rmtree(own, ignore_errors=True)
        with suppress(OSError):
            os.rmdir(shared)


def _try_lock(folder: str, lockless: bool) -> BinaryIO | None:
    """Lock a folder, or give None if another has it. `lockless` accepts a file system that has none."""
    path = os.path.join(folder, _LOCK)
    try:
        lock = open(path, "ab")  # noqa: SIM115
    except FileNotFoundError:
        return None
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        is_ours = os.path.samestat(os.stat(lock.fileno()), os.stat(path))
    except (BlockingIOError, FileNotFoundError):
        is_ours = False
    except OSError:
        is_ours = lockless
    if is_ours:
        return lock
    lock.close()
    return None


def _make(shared: str, own: str) -> None:
    while True:
        with suppress(FileExistsError):
            os.mkdir(shared)
        try:
            return os.mkdir(own, 0o700)  # what it holds may be private
        except FileNotFoundError:
            if os.path.lexists(shared) and not os.path.isdir(shared):
                raise
            # Otherwise another writer has just finished, and removed the shared folder.


def write_at(path: str, position: int, data: bytes) -> None:
    with open(path, "r+b") as file:
        file.seek(position)
        file.write(data)


def flush(path: str) -> None:
    """Have a file's bytes, or a folder's names, reach the disk."""
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)
