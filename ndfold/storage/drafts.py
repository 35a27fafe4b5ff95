"""Working folders, mostly hidden beside a target, whose locks tell live ones from abandoned."""

from __future__ import annotations

import os
import shutil
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress

import dask.config

from ndfold import system
from ndfold.storage.location import hidden_beside, naming
from ndfold.storage.locks import PAUSE, Claim, Lock, acquired, locked
from ndfold.system import make_folder, patiently

LOCK = "lock"  # the file in a folder that stands for it


def temporary_directory() -> str:
    """Dask's temporary directory, made if need be, for work that has no local target to lie beside."""
    folder: str = os.path.abspath(dask.config.get("temporary-directory", None) or tempfile.gettempdir())
    os.makedirs(folder, exist_ok=True)
    return folder


@contextmanager
def replacing_alone(path: str) -> Iterator[None]:
    """Keep out others who would change or replace a file, but not its readers. It needs a `work_folder`.

    HDF5 shares a file's lock for as long as it has the file open to read, and a rename does it no harm.
    """
    with turn_at(path), locked(path, shared=True):
        yield


@contextmanager
def turn_at(path: str) -> Iterator[None]:
    """Wait for others who have a turn at a path, and keep them out. It needs a `work_folder`."""
    turn = os.path.join(hidden_beside(path, "partial"), "turn")
    while True:
        with suppress(FileExistsError):
            make_folder(turn)
        if (lock := _try_lock(turn)) is not None:
            break
        time.sleep(PAUSE)
    try:
        with closing(lock):
            try:
                yield
            finally:
                with suppress(OSError):
                    patiently(os.unlink, os.path.join(turn, LOCK))
    finally:
        with suppress(OSError):  # the next has its turn already
            patiently(os.rmdir, turn)


@contextmanager
def work_folder(target: str, label: str, moves_to: str | None = None) -> Iterator[str]:
    """A private folder on the target's file system, which is removed afterwards unless it `moves_to` a place.

    Folders that killed processes left for the same target are removed first.
    """
    shared = hidden_beside(target, "partial")
    own, lock = "", None
    try:
        with naming(label):
            while lock is None:  # until it is locked, another writer may take it for abandoned
                own = os.path.join(shared, uuid.uuid4().hex[:16])
                _make(shared, own)
                lock = _try_lock(own)
        with closing(lock):
            for other in set(patiently(os.listdir, shared)) - {os.path.basename(own)}:
                with suppress(OSError):
                    if (abandoned := _try_lock(os.path.join(shared, other))) is not None:
                        with closing(abandoned):  # it goes in one step, since its lock is inside it
                            os.rename(os.path.join(shared, other), away := os.path.join(own, ".abandoned"))
                        shutil.rmtree(away)
            yield own
    finally:
        if moves_to is not None and isinstance(lock, Claim):
            lock.close_at(os.path.join(moves_to, LOCK))
        shutil.rmtree(own, ignore_errors=True)
        with suppress(OSError):
            patiently(os.rmdir, shared)


def _try_lock(folder: str) -> Lock | None:
    """Lock a folder, or give None if another has it."""
    with suppress(FileNotFoundError):
        return acquired(os.path.join(folder, LOCK), "ab", wait=False)
    return None


def _make(shared: str, own: str) -> None:
    while True:
        with suppress(FileExistsError):
            make_folder(shared)
        try:
            return make_folder(own, system.PRIVATE)  # what it holds may be private
        except FileNotFoundError:
            if os.path.lexists(shared) and not os.path.isdir(shared):
                raise
            # Otherwise another writer has just finished, and removed the shared folder.


def write_at(path: str, position: int, data: bytes) -> None:
    with open(path, "r+b") as file:
        file.seek(position)
        file.write(data)
