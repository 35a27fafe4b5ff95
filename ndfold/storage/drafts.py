"""Hidden working folders beside a target, and the locks that tell live ones from abandoned."""

from __future__ import annotations

import fcntl
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_LOCK = "lock"


def hidden_beside(path: str, role: str) -> str:
    folder, name = os.path.split(path)
    return os.path.join(folder, f".{os.fsdecode(os.fsencode(name)[:200])}.{role}")


@contextmanager
def locked(path: str, wait: bool = True) -> Iterator[None]:
    """Hold a file's lock. The system releases it however the process ends."""
    while True:
        with open(path, "r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            if os.path.samestat(os.stat(file.fileno()), os.stat(path)):  # else its holder replaced it
                yield
                return


@contextmanager
def workbench(target: str, label: str) -> Iterator[str]:
    """A private folder on the target's file system, which is removed afterwards.

    Those that killed processes left for the same target are removed first.
    """
    shared = hidden_beside(target, "partial")
    own = os.path.join(shared, uuid.uuid4().hex[:16])
    try:
        _make(shared, own)
    except OSError as error:
        raise OSError(error.errno, error.strerror, label) from None
    try:
        for other in os.listdir(shared):
            with suppress(OSError), locked(os.path.join(shared, other, _LOCK), wait=False):
                shutil.rmtree(os.path.join(shared, other))
        with open(os.path.join(own, "unlocked"), "xb") as lock:
            # It takes the name that others look for only once it is held.
            with suppress(OSError):  # a file system without locks keeps what is abandoned
                fcntl.flock(lock, fcntl.LOCK_EX)
                os.rename(lock.name, os.path.join(own, _LOCK))
            yield own
    finally:
        shutil.rmtree(own, ignore_errors=True)
        with suppress(OSError):
            os.rmdir(shared)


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


def flush(path: str) -> None:
    """Have a file's bytes, or a folder's names, reach the disk."""
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)
