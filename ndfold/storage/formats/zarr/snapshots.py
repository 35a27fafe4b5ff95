"""Recording how arrays are when they are opened, so that a later change to any chunk can be told.

The surest record is the version of every chunk, which needs no clock. It comes from a listing, or
else from a look at each chunk. Either could take minutes, so each open has an allowance. Past it,
a time on the store's clock stands in, and a chunk with a later date has changed.
"""

from __future__ import annotations

import math
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from ndfold.storage.blobs import NO_VERSIONS
from ndfold.storage.formats.zarr.coding import ChunkLayout
from ndfold.storage.formats.zarr.files import Files
from ndfold.storage.formats.zarr.inventory import ChunkVersions
from ndfold.storage.location import OpenState
from ndfold.storage.versions import SECOND, Version, host

# The allowances of one open, in chunks. Its smallest arrays are served first.
LISTED = 10_000  # ten pages of S3's
LOOKED_AT = 512  # about a second of requests, or a few milliseconds on a local disk
LOOKED_AT_UNDATED = 4096  # where no time can stand in
SAMPLED = 256  # of an array that is past that too, so that a rewrite of much of it shows
SAMPLED_BESIDE_DATES = 16  # whose ETags show a rewrite that keeps the dates, as cp -a does

SLACK = 2 * SECOND  # by which a date may lead its own store's clock. Some servers round them up.

_TOO_MANY = (
    "it has too many chunks to ask for each one's version, and the store's dates cannot stand in, so "
    "a change to a chunk before its first read could go unnoticed. If it may change, copy it first."
)


@dataclass(frozen=True, eq=False)
class Snapshot:
    file: str  # that holds the array's metadata
    metadata: Version
    chunks: ChunkVersions
    time: int | None = None  # that stands for the chunks which `chunks` lacks
    folder: Version | None = None  # the array's own, if it is local
    hides: bool = False  # the server refuses a key that it does not have
    opened_on: str = field(default_factory=host)
    token: str = field(default_factory=lambda: uuid.uuid4().hex)


def take_snapshots(arrays: Mapping[str, tuple[Files, str, ChunkLayout]]) -> dict[str, Snapshot | None]:
    """A snapshot of each array, from its files, metadata file and layout, or None if that file is gone."""
    found: dict[str, Snapshot | None] = {}
    taker = _SnapshotTaker()
    for name in sorted(arrays, key=lambda name: math.prod(arrays[name][2].grid)):
        found[name] = taker.snapshot(*arrays[name])
    time = taker.wait()
    for name, snapshot in found.items():
        if snapshot is not None and not snapshot.chunks.is_whole:
            files = arrays[name][0]
            if time is not None and _is_dated(files, snapshot.metadata):
                found[name] = replace(snapshot, time=time)
            else:
                files.location.warn(_TOO_MANY)
    return found


def _is_dated(files: Files, metadata: Version) -> bool:
    """Whether the store has a clock, and dates its files by it."""
    now = files.now()
    return now is not None and 0 < (metadata.changed or metadata.modified) <= now + SLACK


class _SnapshotTaker:
    """Takes the snapshots of one open, which share the allowances and any wait for the store's clock."""

    def __init__(self) -> None:
        self._local = OpenState()
        self._awaited: tuple[Files, str, int] | None = None

    def snapshot(self, files: Files, file: str, layout: ChunkLayout) -> Snapshot | None:
        if (metadata := files.stat(file)) is None:
            return None
        if files.is_immutable:
            return Snapshot(file, metadata, ChunkVersions({}, True))
        if not metadata.shows_changes:
            files.location.warn(NO_VERSIONS)
        # A local look is too quick to be worth sharing out among the files of a glob.
        spent = self._local if files.location.is_local else files.location.state
        is_dated, count = _is_dated(files, metadata), math.prod(layout.grid)
        folder = files.stat("") if files.location.is_local else None
        versions: Mapping[str, Version | None] | None = files.listing(count, LISTED - spent.chunks_listed)
        # A listing is of no use if it gives versions in another form than a read does.
        if versions and (listed := versions.get(file)) and listed.content == metadata.content:
            spent.chunks_listed += len(versions)
            is_whole, hides = True, False
        else:
            hides = files.hides(file)
            numbers = _chunks_to_stat(
                count, spent, is_dated or not metadata.shows_changes, bool(metadata.tag)
            )
            spent.chunks_looked_at += len(numbers)
            versions, is_whole = files.stat_all(_keys(layout, numbers)), len(numbers) == count
            if hides and not all(versions.values()):
                files.location.warn(
                    "the server refuses some chunks just as it refuses keys that it does not have, so they "
                    "are read as the fill value. If they exist, check your access to them."
                )
        present = [metadata, *filter(None, versions.values())]
        if (is_dated and not is_whole) or files.is_unsettled(present):
            newest = metadata.changed or metadata.modified if is_dated else 0
            if self._awaited is None or newest > self._awaited[2]:
                self._awaited = files, file, newest
        return Snapshot(file, metadata, ChunkVersions(versions, is_whole), None, folder, hides)

    def wait(self) -> int | None:
        """A time that parts all earlier changes from all later ones, if an array needs that."""
        if self._awaited is None:
            return None
        files, file, newest = self._awaited
        return files.wait_for_tick(file, newest)


def _chunks_to_stat(count: int, spent: OpenState, is_dated: bool, has_tags: bool) -> range:
    """The numbers of the chunks to look at: all of them, or else a sample."""
    left = (LOOKED_AT if is_dated else LOOKED_AT_UNDATED) - spent.chunks_looked_at
    sample = min(left, SAMPLED) if not is_dated else SAMPLED_BESIDE_DATES if has_tags else 0
    # An array of one chunk, such as a coordinate, costs little more than its metadata did.
    wanted = count if count <= max(left, 1) else sample
    return range(count - 1, -1, -math.ceil(count / wanted)) if wanted > 0 else range(0)


def _keys(layout: ChunkLayout, numbers: range) -> list[str]:
    if not layout.grid or not numbers:
        return [layout.key(()) for _ in numbers]
    return list(
        map(layout.key, zip(*(axis.tolist() for axis in np.unravel_index(numbers, layout.grid)), strict=True))
    )
