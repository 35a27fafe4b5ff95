"""Where data is: a local path, or a URL that fsspec serves."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class Location:
    """`label` is what messages show: the name as it was given, less any credentials in it."""

    path: str = field(repr=False)  # absolute with links resolved, or a URL
    label: str = field(compare=False)
    options: Mapping[str, Any] = field(default_factory=dict, hash=False, repr=False)

    @classmethod
    def of(cls, given: PathLike, options: Mapping[str, Any] | None = None) -> Location:
        text = os.fsdecode(given).removeprefix("file://")
        if not _is_url(text):
            return cls(os.path.realpath(os.path.expanduser(text)), text)
        label = re.sub(r"(?<=://)[^/]*@", "", text)
        return cls(text.rstrip("/"), label.partition("?")[0] if _is_web(text) else label, dict(options or {}))

    @property
    def is_local(self) -> bool:
        return not _is_url(self.path)

    @property
    def name(self) -> str:
        """The last part of the name that was given, which a link's target may not share."""
        return os.path.basename(self.label.rstrip("/"))

    @property
    def suffix(self) -> str:
        return os.path.splitext(self.name)[1].lower()

    def child(self, name: str) -> Location:
        return Location(f"{self.path}/{name}", f"{self.label.rstrip('/')}/{name}", self.options)

    def sibling(self, name: str) -> Location:
        """Beside the name that was given. A model cache links each name to a blob elsewhere."""
        return Location.of(
            os.path.join(os.path.dirname(self.label if self.is_local else self.path), name), self.options
        )

    def filesystem(self) -> tuple[Any, str]:
        """Its fsspec file system, which remembers no listings, and its path there."""
        import fsspec  # only now: it is slow to import, and local files do without it

        return fsspec.url_to_fs(self.path, **{"use_listings_cache": False, **self.options})  # type: ignore[no-any-return]


def _is_url(text: str) -> bool:
    return re.match(r"[A-Za-z][\w+.:-]*://", text) is not None


def _is_web(text: str) -> bool:
    return text.startswith(("http://", "https://"))


def matching(given: PathLike, options: Mapping[str, Any] | None) -> list[Location] | None:
    """What a glob matches, in natural order, or None if `given` is a plain name."""
    pattern = Location.of(given, options)
    if not re.search(r"[*?[]", pattern.label):
        return None
    if pattern.is_local:
        if os.path.exists(pattern.path):
            return None
        names = glob.glob(os.path.expanduser(pattern.label), recursive=True)
    else:
        filesystem, path = pattern.filesystem()
        if filesystem.exists(path):
            return None
        names = [filesystem.unstrip_protocol(name) for name in filesystem.glob(path)]
    if not names:
        raise FileNotFoundError(f"No file matches {pattern.label}.")
    return [Location.of(name, options) for name in sorted(names, key=_natural)]


def _natural(name: str) -> tuple[list[Any], str]:
    """Sorts part2 before part10."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"([0-9]+)", name))], name
