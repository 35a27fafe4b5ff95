"""Changing part of an existing array so that an interruption can always be finished.

The new values are staged in full first. Under the array's lock they then become its journal,
are copied to their places, and are removed. Whoever opens an array with a journal copies again.

A journal is a folder: `values`, the tiles of `staging.Staged`; `plan.json`; and `versions.json`,
which tells the chunks that another program has written since, and that must not be written over.

An append changes no old value, so it needs no journal. It only holds the folder, for readers to wait on.
"""

from __future__ import annotations

import json
import os
import shutil
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import dataclass
from typing import Any

from ndfold.errors import FormatError
from ndfold.ir.dtypes import DType
from ndfold.ir.indexing import Box
from ndfold.storage.blobs import LocalFile, blob_at
from ndfold.storage.location import Location
from ndfold.storage.locks import locked
from ndfold.storage.protocol import Stored
from ndfold.storage.staging import Staged
from ndfold.system import flush, make_folder, patiently, rename

VERSION = 1
VALUES, PLAN, VERSIONS = "values", "plan.json", "versions.json"


@dataclass(frozen=True)
class Destination:
    """An existing array that can be changed in place."""

    label: str
    lock: str  # an existing file
    journal: str  # a folder

    def locked(self) -> AbstractContextManager[None]:
        """Lock the array, in order to store into it."""
        return locked(self.lock)

    def target(self) -> Stored:
        """The array as it is now, for writing."""
        raise NotImplementedError

    def is_marked(self) -> bool:
        """Whether the array is partly changed. By default, the journal is the only sign."""
        return os.path.exists(os.path.join(self.journal, PLAN))

    def mark(self, changing: bool) -> None:
        """Set or clear a sign in the array itself, if the format has room for one."""

    def check_dtype(self, dtype: DType) -> None:
        """Refuse to store values of a dtype, if casting them would be no remedy."""

    def check_writable(self, region: Box) -> None:
        """Refuse a store that could begin and not finish. Taking the lock shows that for a single file."""

    def versions(self, staged: Staged) -> dict[str, Any]:
        """The versions of the chunks that a store changes. A marked file needs none: a rewrite unmarks it."""
        return {}

    def overwritten_chunk(self, staged: Staged, versions: dict[str, Any]) -> str | None:
        """The key of a chunk that another program has written since the store began, if there is one."""
        return None

    def lengthened(self, length: int) -> Stored | None:
        """The array as it would be with so many rows, for writing. None if it cannot grow where it is."""
        raise NotImplementedError

    def grow(self, length: int, fill: Callable[[], None], held: ExitStack) -> None:
        """Make room for more rows, have `fill` write them, and then show them all in one step."""
        raise NotImplementedError

    def tidy(self) -> None:
        """Clear up after `grow`, however far that came."""


def prepare(folder: str, staged: Staged, target: Stored) -> None:
    """Complete the journal whose file `VALUES`, in `folder`, is `staged`, which was cut to suit `target`."""
    plan = {
        "version": VERSION,
        "target": _fingerprint(target),
        "region": [[span.start, span.stop, span.step] for span in staged.region],
        "cuts": staged.cuts,
        "order": staged.order,
    }
    with open(os.path.join(folder, PLAN), "x", encoding="ascii") as file:
        json.dump(plan, file)
    for name in (PLAN, VALUES):
        flush(os.path.join(folder, name))


def commit(
    destination: Destination,
    folder: str,
    staged: Staged,
    copy: Callable[[Staged, Stored], None],
    target: Stored,
) -> None:
    """Apply the journal that was prepared in `folder`. The caller holds the destination."""
    finish(destination)
    if _fingerprint(destination.target()) != _fingerprint(target):
        raise FormatError(f"{destination.label} was replaced by a different array. Nothing was stored.")
    destination.check_writable(staged.region)
    if versions := destination.versions(staged):
        with open(os.path.join(folder, VERSIONS), "x", encoding="ascii") as file:
            json.dump(versions, file)
        flush(file.name)
    rename(folder, destination.journal)
    flush(os.path.dirname(destination.journal))
    destination.mark(True)
    try:
        finish(destination, copy)
    except OSError as error:
        advice = "The store is incomplete, and will be finished when the array is next opened"
        raise OSError(error.errno, f"{error.strerror or error}. {advice}", destination.label) from None


def grow(destination: Destination, length: int, fill: Callable[[], None]) -> None:
    """Give the array so many rows. The caller holds it, and has finished any journal."""
    make_folder(destination.journal)
    with ExitStack() as held:
        try:
            destination.grow(length, fill, held)
        except BaseException:
            with suppress(OSError):  # the next open does it
                finish(destination)
            raise
        try:
            finish(destination)
        except OSError as error:
            advice = "The rows were appended, and the next open will finish recording that"
            raise OSError(error.errno, f"{error.strerror or error}. {advice}", destination.label) from None


def recover(destination: Destination) -> None:
    """Wait for a store that is under way, or finish one that was interrupted."""
    if not destination.is_marked() and not os.path.exists(destination.journal):
        return
    try:
        with locked(destination.lock):
            finish(destination)
    except OSError as error:
        if not destination.is_marked():  # only a journal that is no longer needed
            return
        raise FormatError(
            f"{destination.label} is partly written: a store into it was interrupted, and cannot be finished "
            f"now ({error.strerror or error}). Open it where it can be written, with {destination.journal}."
        ) from None


def finish(destination: Destination, copy: Callable[[Staged, Stored], None] | None = None) -> None:
    """Apply the array's journal, if it has one. The caller holds the lock."""
    if destination.is_marked():
        target = destination.target()
        staged = _read_journal(destination, target)
        if copy is None:
            _check_untouched(destination, staged)
        try:
            (copy or _copy_here)(staged, target)
        except FormatError as error:
            raise FormatError(
                f"{error} Or delete {destination.journal} to leave the store partly done."
            ) from None
        with locked(values := os.path.join(destination.journal, VALUES)):  # see `copying`
            destination.mark(False)
            patiently(os.unlink, os.path.join(destination.journal, PLAN))
            patiently(os.unlink, values)
    destination.tidy()
    shutil.rmtree(destination.journal, ignore_errors=True)


def copying(staged: Staged) -> AbstractContextManager[None]:
    """Keep a journal from being finished while a task copies from it.

    A cluster's worker goes on after its client is killed, and would otherwise write over a later store.
    """
    assert isinstance(staged.file, LocalFile)
    return locked(staged.file.location.path, shared=True)


def _copy_here(staged: Staged, target: Stored) -> None:
    staged.copy_into(target, range(staged.tiles))


def _check_untouched(destination: Destination, staged: Staged) -> None:
    path = os.path.join(destination.journal, VERSIONS)
    try:
        with open(path, encoding="ascii") as file:
            versions = dict(json.load(file))
    except FileNotFoundError:
        return
    except (ValueError, TypeError):
        versions = {}  # so no chunk is known to be as it was
    if (chunk := destination.overwritten_chunk(staged, versions)) is not None:
        raise FormatError(
            f"{destination.label}: a store into it was interrupted, and the chunk {chunk} has been written "
            f"or copied since. To keep the array as it is now, delete {destination.journal}. To finish the "
            f"store over what was written, delete only {VERSIONS} in that folder."
        )


def _fingerprint(target: Stored) -> list[object]:
    return [list(target.shape), str(target.dtype), list(target.storage_chunks or target.strides)]


def _read_journal(destination: Destination, target: Stored) -> Staged:
    try:
        with open(os.path.join(destination.journal, PLAN), encoding="ascii") as file:
            plan = json.load(file)
        if plan["version"] != VERSION or plan["target"] != _fingerprint(target):
            raise ValueError("it is for another array, or from a later release")
        region, cuts = tuple(range(*span) for span in plan["region"]), tuple(map(tuple, plan["cuts"]))
        blob = blob_at(Location.of(os.path.join(destination.journal, VALUES)))
        staged = Staged(blob, region, cuts, target.dtype, tuple(plan["order"]))
        if blob.size != staged.nbytes:
            raise ValueError("its values are truncated")
    except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
        raise FormatError(
            f"{destination.label} is partly written: a store into it was interrupted, and the journal "
            f"{destination.journal} that would finish it is missing or damaged ({error})."
        ) from None
    return staged
