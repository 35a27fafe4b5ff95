"""What tells one content of a file from another."""

from __future__ import annotations

import os
from collections.abc import Mapping
from datetime import datetime
from email.utils import parsedate_to_datetime
from functools import lru_cache
from typing import Any, NamedTuple

from ndfold.errors import SourceChangedError
from ndfold.sizes import size_text

SECOND = 10**9
UNKNOWN_SIZE = -1

# What fsspec's file systems call the name of a content, and the time of the last change.
_TAGS = ("etag", "generation", "md5hash", "sha256", "blob_id", "xet_hash", "modify")
_TIMES = ("lastmodified", "last-modified", "last_modified", "mtime", "updated", "created")


class Version(NamedTuple):
    """A file's version. Times are in nanoseconds by the store's clock, and what is unknown is 0 or empty."""

    size: int
    modified: int = 0
    tag: str = ""  # an ETag or a hash
    inode: int = 0
    changed: int = 0  # the inode's ctime, which a copy or a move does not carry over

    @classmethod
    def of(cls, file: int | str) -> Version:
        """A local file's version. Its ctime is left out, because a new link or mode changes that too."""
        status = os.stat(file)
        return cls(status.st_size, status.st_mtime_ns, inode=status.st_ino)

    @classmethod
    def from_info(cls, info: Mapping[str, Any]) -> Version:
        """A remote file's version, from what fsspec says of it."""
        info = {name.lower(): value for name, value in info.items()}
        tag, time = (next((info[n] for n in names if info.get(n)), "") for names in (_TAGS, _TIMES))
        return cls.reported(info.get("size"), time, tag)

    @classmethod
    def reported(cls, size: int | str | None, time: datetime | str | float, tag: object) -> Version:
        modified = nanoseconds(time)
        # A listing and a header may quote one tag differently. A date that cannot be read serves as a tag.
        tag = str(tag or ("" if modified else time)).removeprefix("W/").strip('"')
        return cls(UNKNOWN_SIZE if size is None else int(size), modified, tag)

    @property
    def shows_changes(self) -> bool:
        return bool(self.tag or self.modified)

    @property
    def content(self) -> str:
        """The part that a copy of the file shares, and that a listing and a read agree on."""
        return self.tag or f"{self.size} {self.modified}"

    @property
    def identity(self) -> tuple[int, int, int]:
        return self.inode, self.modified, self.size

    def agrees(self, other: Version) -> bool:
        """Whether nothing that both versions give differs."""
        if self.size != other.size and UNKNOWN_SIZE not in (self.size, other.size):
            return False
        if self.tag and other.tag:
            return self.tag == other.tag
        pairs = (self.modified, other.modified), (self.inode, other.inode)
        return all(mine == theirs for mine, theirs in pairs if mine and theirs)

    def error(self, now: Version, label: str) -> SourceChangedError:
        sizes = ""
        if UNKNOWN_SIZE not in (self.size, now.size) and size_text(now.size) != size_text(self.size):
            sizes = f" (size {size_text(self.size)}, now {size_text(now.size)})"
        return SourceChangedError(f"{label} changed after it was opened{sizes}. Open it again.")


@lru_cache(maxsize=256)  # a server gives the same few dates again and again
def nanoseconds(when: datetime | str | float) -> int:
    """A time since 1970, or 0 for text that is not a date."""
    if isinstance(when, str):
        try:
            when = datetime.fromisoformat(when) if when[:1].isdigit() else parsedate_to_datetime(when)
        except ValueError:
            return 0
    return round((when.timestamp() if isinstance(when, datetime) else when) * 10**6) * 1000
