"""Making a file appear whole or not at all."""

from __future__ import annotations

import errno
import os
import stat
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress


@contextmanager
def published(label: str, overwrite: bool) -> Iterator[str]:
    """The path of an empty draft beside the target, which replaces it when the block succeeds."""
    target = os.path.realpath(os.path.expanduser(label))
    folder, name = os.path.split(target)
    _check_target(target, label, overwrite)
    draft = os.path.join(folder, f".{name[:48]}.{uuid.uuid4().hex[:12]}.partial")
    replaced = stat.S_IMODE(os.stat(target).st_mode) if os.path.exists(target) else None
    try:
        # A draft is never readable by more people than the file that it replaces.
        mode = 0o666 if replaced is None else replaced | 0o600
        os.close(os.open(draft, os.O_CREAT | os.O_EXCL, mode))
    except OSError as error:
        raise OSError(error.errno, error.strerror, label) from None
    try:
        yield draft
        _flush(draft)
        if replaced is not None:
            os.chmod(draft, replaced)
        if overwrite or not _linked(draft, target):
            _check_target(target, label, overwrite)
            os.replace(draft, target)
        _flush(folder)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(draft)


def _check_target(target: str, label: str, overwrite: bool) -> None:
    if os.path.isdir(target):
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), label)
    if not overwrite and os.path.exists(target):
        raise FileExistsError(f"{label} exists. To replace it, pass overwrite=True.")


def _linked(draft: str, target: str) -> bool:
    """Unlike a rename, a link never replaces a file made meanwhile. Some file systems have none."""
    try:
        os.link(draft, target)
    except OSError:
        return False
    return True


def _flush(path: str) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)
