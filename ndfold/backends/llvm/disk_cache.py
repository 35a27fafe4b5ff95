"""Keeping compiled code on disk, so that the next process need not compile it."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from ndfold import system

VARIABLE = "NDFOLD_KERNEL_CACHE"
_DIGITS = 3  # of a file's name. Keys that share one replace each other, so there are at most 4,096 files
_SEAL = hashlib.sha256().digest_size


def cached(key: str, compile_it: Callable[[], bytes]) -> bytes:
    """The code for `key`, which must hold all that the code depends on.

    A file starts with a hash of its key and its code. So one that is another key's, damaged or half written
    is never run, and processes need no lock.
    """
    if (folder := _folder()) is None:
        return compile_it()
    digest = hashlib.sha256(key.encode()).digest()
    path = folder / digest.hex()[:_DIGITS]
    with suppress(OSError):
        kept = path.read_bytes()
        if kept == _sealed(digest, kept[_SEAL:]):
            return kept[_SEAL:]
    code = compile_it()
    with suppress(OSError):
        path.write_bytes(_sealed(digest, code))
    return code


def _sealed(digest: bytes, code: bytes) -> bytes:
    return hashlib.sha256(digest + code).digest() + code


def _folder() -> Path | None:
    """None if the cache is off, cannot be made, or could hold code that another user wrote."""
    caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    base = os.path.expanduser(os.environ.get(VARIABLE) or os.path.join(caches, "ndfold"))
    if not os.path.isabs(base):  # as "off" is not
        return None
    folder = Path(base, "kernels")
    with suppress(OSError):
        folder.mkdir(system.PRIVATE, parents=True, exist_ok=True)
        return folder if system.is_private(folder.lstat()) else None
    return None
