"""Reading an array's files as they were when it was opened, or not at all."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from functools import cached_property, reduce

import numpy as np

from ndfold.errors import FormatError, SourceChangedError
from ndfold.ir.indexing import Box, dense_strides
from ndfold.storage.formats.zarr.coding import ChunkLayout
from ndfold.storage.formats.zarr.consolidated import fingerprint, original
from ndfold.storage.formats.zarr.files import Files, RemoteFiles, as_bytes, files_at
from ndfold.storage.formats.zarr.inventory import ABSENT, ChunkVersions, are_copies, digest
from ndfold.storage.formats.zarr.nodes import ancestors
from ndfold.storage.formats.zarr.prefetching import PrefetchedFiles
from ndfold.storage.formats.zarr.snapshots import SLACK, Snapshot, listed, looked_at
from ndfold.storage.location import ABSENT_CHUNKS, Location
from ndfold.storage.protocol import Values
from ndfold.storage.read_costs import chunks_along
from ndfold.storage.remote.store import Data, Span
from ndfold.storage.remote.waiting import on_a_thread
from ndfold.storage.versions import Version
from ndfold.system import host


class CheckedFiles(Files):
    def __init__(self, location: Location, snapshot: Snapshot, layout: ChunkLayout) -> None:
        super().__init__(location)
        self._files, self._snapshot, self._layout = files_at(location), snapshot, layout
        self._hides = False  # the server was seen to refuse a key that it does not have

    def close(self) -> None:
        self._check_metadata()

    def note(self, boxes: Iterable[Box]) -> bool:
        """As `Stored.note`. The two methods that follow are also those of `Stored`."""
        if (new := np.setdiff1d(self._numbers(boxes), self._known)).size:
            self._add(new)
        return bool(new.size)

    def note_ahead(self, boxes: Iterable[Box], chunks: int) -> int:
        known, count = self._known, math.prod(self._layout.grid)
        following = (
            self._numbers(boxes).max(initial=-1) + 1 + np.arange(min(chunks + len(known), count))
        ) % count
        if (new := following[~np.isin(following, known)][:chunks]).size:
            self._add(new)
        return chunks - len(new)

    def confirm(self, boxes: Iterable[Box]) -> int:
        numbers, snapshot = self._numbers(boxes), self._snapshot
        then = snapshot.chunks.digests(numbers) | snapshot.later.digests(numbers)  # no chunk is in both
        for key in map(self._layout.key_of, numbers[self._digests(numbers) != then].tolist()):
            if not self._is_as_opened(key, self._files.stat_all([key])[key]):
                raise self._changed(key)
        return numbers.size

    @property
    def _known(self) -> Values:
        return np.concatenate([self._snapshot.chunks.columns[0], self._snapshot.later.columns[0]])

    def _numbers(self, boxes: Iterable[Box]) -> Values:
        each = (_numbers(box, self._layout) for box in boxes if all(box))
        return np.unique(np.concatenate([np.empty(0, np.int64), *each]))

    def _add(self, numbers: Values) -> None:
        digests = self._digests(numbers)
        self._check_sample()
        self._snapshot.later.add([np.column_stack([numbers.astype("<u8"), digests.astype("<u8")])])

    def _digests(self, numbers: Values) -> Values:
        """Of these chunks as they are now."""
        snapshot, layout, files, found = self._snapshot, self._layout, self._files, None
        if files.lists_in_pages and math.prod(layout.grid) // files.page < numbers.size:
            found = listed(files, snapshot.file, snapshot.metadata, layout, True)
        found = found or looked_at(files, layout, numbers.tolist())
        if found.is_unsettled:
            files.wait_for_tick(snapshot.file, 0)
        return ChunkVersions(found.tables, False).digests(numbers)

    def _check_sample(self) -> None:
        """Raise unless the chunks that the open recorded still stand, so that new ones are of its array."""
        versions = self._files.stat_all(
            list(map(self._layout.key_of, self._snapshot.chunks.columns[0].tolist()))
        )
        self._check_metadata()
        for key, version in versions.items():
            if not self._is_as_opened(key, version):
                raise self._changed(key)

    def _changed(self, key: str) -> SourceChangedError:
        return SourceChangedError(
            f"{self.location.label} changed after it was opened (at the chunk {key}). Open it again."
        )

    def _recorded(self, key: str) -> int | None:
        return self._snapshot.chunks.get(self._layout.number_of(key))

    def _check_metadata(self) -> None:
        snapshot = self._snapshot
        if not snapshot.copied:
            return self._check_version(self._files.stat(snapshot.file))
        with PrefetchedFiles(self.location) as files:
            own = original(files, snapshot.file)
            self._check_version(own and files.stat(snapshot.file))
        if own and fingerprint(own) != snapshot.copied:
            raise FormatError(
                f"{self.location.label} was opened by its group's consolidated metadata, which is out of "
                "date. Run zarr.consolidate_metadata on the group, or open this array by its name."
            )

    def _check_version(self, now: Version | None) -> None:
        then = self._snapshot.metadata
        if now is None:
            raise SourceChangedError(f"{self.location.label} was removed, or this worker cannot see it.")
        if not then.agrees(now) and not (now.content == then.content and self._is_copy):
            raise SourceChangedError(f"{self.location.label} changed after it was opened. Open it again.")

    @cached_property
    def _is_copy(self) -> bool:
        """Whether this is another host's own copy of a local array, which has other inodes."""
        snapshot = self._snapshot
        if snapshot.folder is None or host() == snapshot.opened_on:
            return False
        return self._files.stat(snapshot.file) != snapshot.metadata

    def read(self, key: str, start: int = 0, length: int | None = None) -> bytes | None:
        try:
            return as_bytes(self._checked(key, *self._files.read_versioned(key, start, length)))
        except PermissionError as error:
            return self._refused(key, error)

    async def fetch(self, key: str, spans: Sequence[Span]) -> Sequence[Data | None]:
        assert isinstance(self._files, RemoteFiles)
        try:
            replies = await self._files.fetch_versioned(key, spans)
        except PermissionError as error:
            return [await on_a_thread(self._refused, key, error)] * len(spans)
        if all(version and self._is_as_opened(key, version) for version in {each[1] for each in replies}):
            return [data for data, _ in replies]
        return await on_a_thread(lambda: [self._checked(key, *each) for each in replies])  # it may ask more

    def _refused(self, key: str, error: PermissionError) -> bytes | None:
        if not self._is_hidden(key):
            raise PermissionError(f"{str(error).rstrip('.')}. The chunk {key} was refused.") from None
        self.location.check_refusal_means_absent(key)
        return as_bytes(self._checked(key, None, None))

    def _checked(self, key: str, data: Data | None, version: Version | None) -> Data | None:
        if not self._is_as_opened(key, version) and not self._is_restated(key, version):
            raise self._changed(key)
        if data is None and not self._snapshot.shows_every_change and self._recorded(key) is None:
            self._check_absence_is_allowed(key)
        return data

    def _check_absence_is_allowed(self, key: str) -> None:
        if self.location.options.get(ABSENT_CHUNKS) != "fill":
            raise SourceChangedError(
                f"{self.location.label}: the chunk {key} is absent, and may have been deleted since the "
                "open, which could not record so many chunks. If you know that nothing deletes from it, "
                f"give the storage option {ABSENT_CHUNKS}=fill, and absent chunks are the fill value."
            )

    def _is_hidden(self, key: str) -> bool:
        """Whether a refusal may mean only that a chunk is absent, and not that access has been lost."""
        is_known = self._hides and self._recorded(key) == ABSENT
        self._hides = is_known or self._files.hides(self._snapshot.file)
        return self._hides

    def _is_restated(self, key: str, version: Version | None) -> bool:
        """Whether a chunk is unchanged though the version in its response differs, as on some servers."""
        if version is None or (stated := self._files.stat(key)) is None:
            return False
        return stated.agrees(version) and self._is_as_opened(key, stated)

    def _is_as_opened(self, key: str, version: Version | None) -> bool:
        snapshot = self._snapshot
        if snapshot.is_immutable:
            return True
        if (then := self._recorded(key)) is not None:
            return self._has(version, then)
        if snapshot.shows_every_change:
            return not (self._may_have_held(key) if version is None else self._is_newer(version))
        then = snapshot.later.get(self._layout.number_of(key))
        if then is not None and not self._has(version, then):
            return False
        return version is None or not self._is_newer(version)

    def _has(self, version: Version | None, recorded: int) -> bool:
        return (now := digest(version)) == recorded or (are_copies(now, recorded) and self._is_copy)

    def _is_newer(self, version: Version) -> bool:
        if (opened := self._snapshot.time) is None:
            return False
        if version.changed and not self._is_copy:
            return version.changed > opened
        # A program can set this date. One that the store's clock has not reached is no time of writing.
        return opened < version.modified <= (self._files.now() or version.modified) + SLACK

    def _may_have_held(self, key: str) -> bool:
        """Whether the local folder of an absent chunk has changed."""
        for folder in reversed(ancestors(key)[1:]):
            if (now := self._files.stat(folder)) is not None:
                return self._is_newer(now)
        now, then = self._files.stat(""), self._snapshot.folder
        if now is None or then is None:
            return True
        return now.modified != then.modified or (now.inode != then.inode and not self._is_copy)


def _numbers(box: Box, layout: ChunkLayout) -> Values:
    """The numbers of the files that a box touches."""
    axes = zip(box, layout.file.shape, dense_strides(layout.grid), strict=True)
    along = (np.array(chunks_along(span, length), np.int64) * stride for span, length, stride in axes)
    return reduce(np.add.outer, along, np.zeros(1, np.int64)).ravel()
