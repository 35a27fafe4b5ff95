"""Changing part of an array in place, or adding to it."""

from __future__ import annotations

import errno
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

from ndfold.errors import SourceChangedError
from ndfold.ir.dtypes import DType
from ndfold.ir.indexing import Box
from ndfold.storage import journal
from ndfold.storage.formats import cf, replacing
from ndfold.storage.formats.zarr import growing, publishing
from ndfold.storage.formats.zarr.attributes import description
from ndfold.storage.formats.zarr.coding import layout_key
from ndfold.storage.formats.zarr.files import Files, files_at
from ndfold.storage.formats.zarr.nodes import OWN, Node, ancestors, is_complete, mark_of, node_at, rooted
from ndfold.storage.formats.zarr.targets import ZarrTarget
from ndfold.storage.location import Location
from ndfold.storage.locks import locked
from ndfold.storage.staging import Staged


@dataclass(frozen=True)
class _ZarrDestination(journal.Destination):
    location: Location

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Lock the array once no save is being published, since such a save has checked it for changes."""
        root = rooted(self.location)[0]
        while True:
            with ExitStack() as stack:
                with _unless_replaced(self.label):
                    stack.enter_context(locked(self.lock))
                    os.stat(os.path.dirname(self.journal))  # which an array that replaced this one lacks
                if not publishing.is_pending(root):
                    yield
                    return
            publishing.recover(root)

    def node(self) -> Node:
        if (node := node_at(files_at(self.location), "")) is None:
            raise _replaced(self.label)
        return node

    def target(self) -> ZarrTarget:
        node = self.node()
        complete = is_complete(mark_of(files_at(self.location), node), node)
        target = ZarrTarget(self.location, layout_key(node.document), complete, self.journal)
        return target.described(description(node, None))

    def lengthened(self, length: int) -> ZarrTarget:
        return replace(self.target(), metadata=layout_key(growing.lengthened(self.node(), length)))

    def grow(self, length: int, fill: Callable[[], None], held: ExitStack) -> None:
        growing.grow(self.location, self.journal, self.node(), length, fill, held)

    def tidy(self) -> None:
        growing.tidy(self.location, self.journal)

    def check_dtype(self, dtype: DType) -> None:
        replacing.check_store(self.label, self.node().xarray_attrs, self.target().dtype, dtype)

    def check_writable(self, region: Box) -> None:
        target = self.target()
        keys = (target.layout.key(index) for index, *_ in target.pieces(region))
        for folder in {os.path.join(self.location.path, each) for key in keys for each in ancestors(key)}:
            if os.path.isdir(folder) and not os.access(folder, os.W_OK):
                raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), folder)

    def versions(self, staged: Staged) -> dict[str, Any]:
        target, files = self.target(), files_at(self.location)
        keys = (target.layout.key(index) for index, *_ in target.pieces(staged.region))
        return {key: _version(files, key) for key in keys}

    def overwritten_chunk(self, staged: Staged, versions: dict[str, Any]) -> str | None:
        target, files = self.target(), files_at(self.location)
        for box, values in staged.read(range(staged.tiles)):
            for index, within, place, _ in target.pieces(box):
                key = target.layout.key(index)
                if _version(files, key) != versions.get(key) and not target.holds(key, within, values[place]):
                    return str(key)
        return None


@contextmanager
def _unless_replaced(label: str) -> Iterator[None]:
    """Report a missing folder as a change, since it is away for a moment while a save replaces the array."""
    try:
        yield
    except FileNotFoundError:
        raise _replaced(label) from None


def _replaced(label: str) -> SourceChangedError:
    return SourceChangedError(f"{label} was removed or replaced meanwhile. Nothing was stored.")


def _version(files: Files, key: str) -> list[int]:
    """A chunk's version without its inode, so that an array can move to another disk with its journal."""
    return [] if (version := files.stat(key)) is None else list(version.identity[1:])


def in_place(location: Location, file: str) -> _ZarrDestination:
    path = location.path
    return _ZarrDestination(
        location.label, os.path.join(path, file), os.path.join(path, OWN, "journal"), location
    )


def prepared(location: Location, file: str) -> _ZarrDestination:
    """The array whose metadata is in `file`, with a folder for its journal."""
    found = in_place(location, file)
    about = description(found.node(), None)
    if about.convention and (packing := [each for each in (*cf.PACKING, "_Unsigned") if each in about.attrs]):
        raise ValueError(
            f"{location.label} is packed with {' and '.join(packing)}, which store and append do not apply. "
            "Use save, which writes the values as they are."
        )
    # Readers tell a deleted chunk by the time of the array's folder. So a store works one level
    # down, in a folder that stays, and whose making leaves that time as it was.
    path = location.path
    with _unless_replaced(location.label), suppress(FileExistsError):
        before = os.stat(path)
        os.mkdir(os.path.dirname(found.journal))
        with suppress(PermissionError):  # only an owner may set times
            os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    return found
