"""Recording how arrays are when they are opened, so that a later change to any chunk can be told.

The surest record is the version of every chunk, and an open spends a bounded number of requests on
it. An array that would take more gets a sample, and a time on the store's clock after which any date
shows a change. Its other chunks are recorded before the first computation that reads them starts.
"""

from __future__ import annotations

import math
import os
import random
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ndfold.storage.blobs import NO_VERSIONS
from ndfold.storage.formats.zarr.coding import ChunkLayout
from ndfold.storage.formats.zarr.files import Files
from ndfold.storage.formats.zarr.inventory import ChunkVersions, table
from ndfold.storage.formats.zarr.prefetching import PrefetchedFiles
from ndfold.storage.location import IMMUTABLE, OpenState
from ndfold.storage.protocol import Values
from ndfold.storage.remote.store import UnlistedError
from ndfold.storage.remote.waiting import at_once
from ndfold.storage.versions import SECOND, Version
from ndfold.system import host

REQUESTS = 5000  # of one open, each for one chunk or for some lines of a listing. Small arrays come first.
MOST_REQUESTS = 200_000  # for arrays that lack some chunks or have no dates, where a sample would not do
SAMPLED = 32  # chunks of an array that is past that, so that a change to much of it shows

SLACK = 2 * SECOND  # by which a date may lead its own store's clock. Some servers round them up.

_LISTING_PARTS = 32
_BATCH = 2**14  # versions that are held at once as objects
_UNDATED = (
    "the server gives no dates, and the array has too many chunks to record the version of each now. "
    "A chunk that is replaced before it is first used will be read as it is then."
)


@dataclass(frozen=True, eq=False)
class Snapshot:
    file: str  # that holds the array's metadata
    metadata: Version
    chunks: ChunkVersions
    time: int | None = None  # after which a chunk that `chunks` lacks has changed
    folder: Version | None = None  # the array's own, if it is local
    is_immutable: bool = False  # so its chunks need no record
    copied: bytes = b""  # the fingerprint of a consolidated copy, if that was used in place of `file`
    later: ChunkVersions = field(default_factory=lambda: ChunkVersions([], False))  # recorded since the open
    opened_on: str = ""  # the host, if it is local
    token: bytes = field(default_factory=lambda: os.urandom(16))

    @property
    def shows_every_change(self) -> bool:
        """A local disk does so with no record, since it dates every change to a file or a folder."""
        return (
            self.is_immutable or self.chunks.is_whole or (self.folder is not None and self.time is not None)
        )


class Survey(NamedTuple):
    """The versions of some chunks."""

    tables: list[Values]
    is_unsettled: bool  # one of them could yet be rewritten and keep its version

    @property
    def lacks_chunks(self) -> bool:
        return not all(each[:, 1].all() for each in self.tables)


def take_snapshots(arrays: Mapping[str, tuple[Files, str, ChunkLayout]]) -> dict[str, Snapshot | None]:
    """A snapshot of each array, from its files, metadata file and layout, or None if that file is gone."""
    taker, names = _SnapshotTaker(), sorted(arrays, key=lambda name: math.prod(arrays[name][2].grid))
    each = at_once if any(_takes_requests(arrays[name][0]) for name in names) else map
    found = dict(zip(names, each(lambda name: taker.snapshot(*arrays[name]), names), strict=True))
    time = taker.wait()
    for name, snapshot in found.items():
        if snapshot is not None and not snapshot.shows_every_change:
            if _is_dated(files := arrays[name][0], snapshot.metadata) and time is not None:
                found[name] = replace(snapshot, time=time)
            elif not files.location.is_local:
                files.location.warn(_UNDATED)
    return found


def _takes_requests(files: Files) -> bool:
    return isinstance(files, PrefetchedFiles) and not files.is_as_listed


def _is_dated(files: Files, metadata: Version) -> bool:
    """Whether the store has a clock, and dates its files by it."""
    now = files.now()
    return now is not None and 0 < (metadata.changed or metadata.modified) <= now + SLACK


class _SnapshotTaker:
    """Takes the snapshots of one open, which share its requests and any wait for the store's clock."""

    def __init__(self) -> None:
        self._local = OpenState()
        self._awaited: list[tuple[int, Files, str]] = []

    def snapshot(self, files: Files, file: str, layout: ChunkLayout) -> Snapshot | None:
        if (metadata := files.stat(file)) is None:
            return None
        if files.is_immutable or files.location.options.get(IMMUTABLE) is True:
            return Snapshot(file, metadata, ChunkVersions([], False), is_immutable=True)
        if not metadata.shows_changes:
            files.location.warn(NO_VERSIONS)
        # A local look is too quick to be worth sharing out among the files of a glob.
        budget = self._local if files.location.is_local else files.location.state
        count, is_dated = math.prod(layout.grid), _is_dated(files, metadata)
        folder = files.stat("") if files.location.is_local else None
        if folder is None and (found := _listed_within(budget, files, file, metadata, layout)):
            is_whole = True
        else:
            # An array that is no larger than a sample, such as a coordinate, costs no more than one.
            is_whole = budget.spend(count, REQUESTS) or count <= max(SAMPLED, 1)
            found = looked_at(files, layout, range(count) if is_whole else sample(count))
            # Neither a date nor a later look can tell a chunk that was never there from one that has gone.
            is_doubtful = not is_dated or (found.lacks_chunks and folder is None)
            if not is_whole and is_doubtful and budget.spend(count, MOST_REQUESTS):
                found, is_whole = looked_at(files, layout, range(count)), True
        if files.is_unsettled([metadata]) or found.is_unsettled or (is_dated and not is_whole):
            self._awaited.append((metadata.changed or metadata.modified if is_dated else 0, files, file))
        return Snapshot(
            file,
            metadata,
            ChunkVersions(found.tables, is_whole),
            folder=folder,
            opened_on=host() if folder else "",
        )

    def wait(self) -> int | None:
        """A time that parts all earlier changes from all later ones, if an array needs that."""
        if not self._awaited:
            return None
        newest, files, file = max(self._awaited, key=lambda each: each[0])
        return files.wait_for_tick(file, newest)


def _listed_within(
    budget: OpenState, files: Files, file: str, metadata: Version, layout: ChunkLayout
) -> Survey | None:
    """As `listed`. Other arrays are listed at the same time, so it sets aside the most that it could take."""
    most = math.prod(layout.grid) // files.page
    is_affordable = budget.spend(most, REQUESTS)
    found = listed(files, file, metadata, layout, is_affordable)
    taken = sum(map(len, found.tables)) // files.page if found else 0
    budget.spend(taken - most * is_affordable, math.inf)
    return found


def looked_at(files: Files, layout: ChunkLayout, numbers: Sequence[int]) -> Survey:
    """The chunks with these numbers, from a request for each."""
    tables, is_unsettled = [], False
    for start in range(0, len(numbers), _BATCH):
        versions = files.stat_all(list(map(layout.key_of, numbers[start : start + _BATCH])))
        tables.append(table(versions, layout))
        is_unsettled |= files.is_unsettled(found := list(filter(None, versions.values())))
        if not files.location.is_local and not all(each.shows_changes for each in found):
            files.location.warn(NO_VERSIONS)
    return Survey(tables, is_unsettled)


def listed(
    files: Files, file: str, metadata: Version, layout: ChunkLayout, is_affordable: bool
) -> Survey | None:
    """All the chunks that exist, if a listing gives their versions."""
    tables, unsettled, own = list[Values](), list[bool](), list[str]()

    def take(pages: Iterable[Mapping[str, Version]]) -> None:
        for page in pages:
            tables.append(table(page, layout))
            unsettled.append(files.is_unsettled(page.values()))
            if file in page:
                own.append(page[file].content)

    count = math.prod(layout.grid)
    numbers = _spread(count, min(count // (4 * files.page), _LISTING_PARTS))
    try:
        at_once(take, files.listing(sorted(map(layout.key_of, numbers)) if is_affordable else None))
    except (PermissionError, UnlistedError):
        return None
    # A listing is of no use if it gives versions in another form than a read does.
    return Survey(tables, any(unsettled)) if own == [metadata.content] else None


def sample(count: int) -> Sequence[int]:
    return _spread(count, SAMPLED)


def _spread(count: int, wanted: int) -> Sequence[int]:
    """A number from each of `wanted` equal parts of a range. Even steps could all fall in one column."""
    if not 0 < wanted < count:
        return range(min(count, wanted))
    chance = random.Random(0)
    return [chance.randrange(n * count // wanted, (n + 1) * count // wanted) for n in range(wanted)]
