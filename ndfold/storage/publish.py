"""Making a file appear whole or not at all."""

from __future__ import annotations

import errno
import os
import re
import shutil
import stat
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial

from ndfold.errors import Message, Parameter, SourceChangedError
from ndfold.sizes import size_text
from ndfold.storage.blobs import Blob, LocalFile, RemoteFile, blob_at
from ndfold.storage.drafts import replacing_alone, temporary_directory, work_folder
from ndfold.storage.location import CACHES, Location, hidden_beside, naming
from ndfold.storage.remote import connect
from ndfold.system import flush, rename, resize, with_slashes

_HASH = re.compile("[0-9a-f]{40}")


def scratch_for(location: Location) -> AbstractContextManager[str]:
    """A folder for work in progress: beside a local target, or else in Dask's temporary one."""
    if location.is_local:
        return work_folder(location.path, location.label)
    return tempfile.TemporaryDirectory(prefix="ndfold-", dir=temporary_directory())


def write_target(location: Location) -> Location:
    """Where a write to a name belongs: at the end of its links, unless they lead into a cache.

    Hugging Face's cache, git-annex and DVC keep each content once, under its hash and mostly with no
    suffix, and any number of names link to it. There the last link is replaced, and the others keep
    their content.
    """
    if not location.is_local or not os.path.isfile(location.path):
        return location
    name = os.path.basename(location.path)
    if name.lower().endswith(location.suffix) and not _HASH.search(name):
        return location
    link = os.path.expanduser(location.label)
    while os.path.islink(link) and os.path.islink(ahead := _followed(link)):
        link = ahead
    folder = os.path.realpath(os.path.dirname(link))
    return Location(with_slashes(os.path.join(folder, os.path.basename(link))), location.label)


def _followed(link: str) -> str:
    return os.path.join(os.path.dirname(link), os.readlink(link))


def is_shared(location: Location) -> bool:
    """Whether changing this file in place would show under another name, of a cache or a hard link."""
    path = location.path
    return location.is_local and os.path.isfile(path) and (os.path.islink(path) or os.stat(path).st_nlink > 1)


def existing(location: Location) -> Blob | None:
    try:
        return blob_at(location)
    except FileNotFoundError:
        return None


def already_exists(label: str) -> FileExistsError:
    return FileExistsError(
        Message(f"{label} exists. To replace it, pass ", Parameter("overwrite", True), ".")
    )


def check_not_web(location: Location) -> None:
    if location.is_web:
        raise ValueError(
            f"{location.label}: a web server can only be read. Save to a path or an object store."
        )


def sized(path: str, size: int, label: str) -> LocalFile:
    """Make or extend a file to `size` bytes, to be filled by position."""
    with open(path, "ab") as file:
        needed, free = size - file.tell(), shutil.disk_usage(path).free
        if needed > free:
            raise OSError(
                errno.ENOSPC, f"Needs {size_text(needed)}, and the disk has {size_text(free)} free", label
            )
        with naming(label):
            resize(file, size)
    return LocalFile.for_writing(path, label)


@contextmanager
def published(
    location: Location, overwrite: bool, based_on: Blob | None = None, dependent: bool = False
) -> Iterator[str]:
    """The path at which to make a draft, which replaces the target when the block succeeds.

    A `dependent` draft is made from the old file. `based_on` is that file or None, and must stay so.
    """
    check_not_web(location)
    _check(location, overwrite, based_on, dependent)
    with scratch_for(location) as folder:
        draft = os.path.join(folder, "draft")
        yield draft
        if not location.is_local:
            _upload(draft, location, overwrite, based_on, dependent)
            return
        flush(draft)
        if overwrite or not _linked(draft, location.path):
            with ExitStack() as stack:
                if os.path.isfile(location.path):
                    os.chmod(draft, stat.S_IMODE(os.stat(location.path).st_mode))
                    stack.enter_context(replacing_alone(location.path))
                _check(location, overwrite, based_on, dependent)
                rename(draft, location.path, replace=True)
        flush(os.path.dirname(location.path))


def _upload(draft: str, location: Location, overwrite: bool, based_on: Blob | None, dependent: bool) -> None:
    """Upload a draft, on a condition that the store checks in the same step if it can."""
    check = partial(_check, location, overwrite, based_on, dependent)
    while location.protocol in CACHES and location.inner is not None:
        location = location.inner
    store, old = connect(location), based_on.version if isinstance(based_on, RemoteFile) else None
    check()
    if not store.filesystem.async_impl:  # the others are object stores, which show no upload until it ends
        beside = hidden_beside(store.root, f"{uuid.uuid4().hex[:16]}.partial")
        try:
            store.upload(draft, beside)
            check()
            with location.reporting(writing=True):
                store.filesystem.mv(beside, store.root)
        except BaseException:
            with suppress(Exception):
                store.filesystem.rm_file(beside)
            raise
    elif overwrite and not dependent:
        store.upload(draft, store.root)
    else:
        try:
            store.upload_if(draft, store.root, old)
        except OSError:
            check()  # stores word a failed condition in many ways
            raise


def _check(location: Location, overwrite: bool, based_on: Blob | None, dependent: bool) -> None:
    now = existing(location)
    if dependent and now != based_on:
        raise SourceChangedError(
            f"{location.label} changed during the save, and was left as it now is. Save again."
        )
    if now is not None and not overwrite:
        raise already_exists(location.label)
    if now is not None and location.is_local:
        check_writable(location.path, location.label)


def check_writable(path: str, label: str) -> None:
    """Refuse a read-only file. A rename needs only the folder's permission, and so would replace it."""
    with naming(label):
        open(path, "r+b").close()


def _linked(draft: str, target: str) -> bool:
    """Try to publish by a hard link, which unlike a rename never replaces a file made meanwhile."""
    try:
        os.link(draft, target)
    except OSError:
        return False
    return True
