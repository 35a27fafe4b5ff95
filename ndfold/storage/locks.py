"""Locks on files, which do not outlast their process.

A lock is the system's `flock`. Windows has none that lets a file be renamed, and Lustre or NFS may be mounted
with none. There a process makes a *claim*: an empty folder with its name, in a hidden folder beside the file.
"""

from __future__ import annotations

import hashlib
import os
import re
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO

import psutil

from ndfold import system
from ndfold.storage.location import hidden_beside
from ndfold.system import make_folder, patiently

PAUSE = 0.01  # seconds between tries
PATIENCE = 60  # seconds to wait on another host's claim, since its process may be dead
_SHARED = "shared"
_CLAIM = re.compile(r"(shared|sole)\.\w+\.\d+\.\d+\.\w+")


class Claim:
    """A process makes its claim, and then looks for rivals. If it finds one, it withdraws and tries again."""

    def __init__(self, path: str, shared: bool) -> None:
        self._path, self._folder, self._is_shared = path, hidden_beside(path, "claims"), shared
        kind = _SHARED if shared else "sole"
        started = round(psutil.Process().create_time())  # tells this process from a later one with its id
        self._name = f"{kind}.{_machine()}.{os.getpid()}.{started}.{uuid.uuid4().hex[:8]}"

    def take(self, wait: bool) -> None:
        """Raises `BlockingIOError` if there is a rival and no `wait`."""
        first_seen: dict[str, float] = {}
        try:
            while (rival := self._rival()) is not None:
                self.close()
                if not wait:
                    raise BlockingIOError
                waited = time.monotonic() - first_seen.setdefault(rival, time.monotonic())
                if waited > PATIENCE and _machine() not in rival:
                    raise TimeoutError(
                        f"{self._path} is locked by a process on another host. If nothing is writing to it, "
                        f"delete the folder {self._folder}."
                    )
                time.sleep(PAUSE * (0.5 + os.urandom(1)[0] / 256))
        except BaseException:
            self.close()
            raise

    def _rival(self) -> str | None:
        """Make the claim, and give the name of one that is in its way."""
        while True:
            with suppress(FileExistsError), _undated(self._folder):
                make_folder(self._folder)
            with suppress(FileNotFoundError):  # the last holder has just removed the folder
                make_folder(os.path.join(self._folder, self._name))
                if self._name in (names := patiently(os.listdir, self._folder)):
                    break
        for name in names:
            if name == self._name or not _CLAIM.fullmatch(name):  # such as a file that a file manager left
                continue
            if _is_dead(name):
                with suppress(OSError):
                    patiently(os.rmdir, os.path.join(self._folder, name))
            elif not (self._is_shared and name.startswith(_SHARED)):
                return name
        return None

    def close(self) -> None:
        self.close_at(self._path)

    def close_at(self, path: str) -> None:
        """Withdraw it from beside a file, whose folder may have been renamed with the claim inside."""
        with suppress(OSError):
            patiently(os.rmdir, os.path.join(folder := hidden_beside(path, "claims"), self._name))
            with _undated(folder):
                patiently(os.rmdir, folder)


Lock = BinaryIO | Claim


def _machine() -> str:
    return hashlib.sha256(system.process_space().encode()).hexdigest()[:12]


def _is_dead(claim: str) -> bool:
    _, machine, number, started, _ = claim.split(".")
    if machine != _machine():
        return False
    try:
        process = psutil.Process(int(number))
        return process.create_time() > int(started) + 2 or process.status() == psutil.STATUS_ZOMBIE
    except psutil.Error as error:
        return isinstance(error, psutil.NoSuchProcess)


@contextmanager
def _undated(path: str) -> Iterator[None]:
    """Leave the date of a path's folder as it was, since that tells Zarr's readers of a deleted chunk."""
    before = patiently(os.stat, folder := os.path.dirname(path))
    yield
    with suppress(OSError):  # only an owner may set dates
        os.utime(folder, ns=(before.st_atime_ns, before.st_mtime_ns))


def acquired(path: str, mode: str, shared: bool = False, wait: bool = True) -> Lock | None:
    """Lock a file. Gives None if it was replaced meanwhile or, with no `wait`, if it is locked already."""
    file = system.opened(path, mode)
    lock: Lock = file
    try:
        opened = os.fstat(file.fileno())
        try:
            system.flock(file, shared, wait)
        except BlockingIOError:
            raise
        except OSError:
            file.close()
            (lock := Claim(path, shared)).take(wait)
        if os.path.samestat(opened, patiently(os.stat, path)):
            return lock
    except BaseException as error:
        if not isinstance(error, BlockingIOError):
            lock.close()
            raise
    lock.close()
    return None


@contextmanager
def locked(path: str, shared: bool = False) -> Iterator[None]:
    """Hold an existing file's lock."""
    while (lock := acquired(path, "r+b", shared)) is None:
        pass
    try:
        yield
    finally:
        lock.close()
