"""Finding the names of the arrays and groups below a group."""

from __future__ import annotations

from collections.abc import Collection, Container, Iterator
from contextlib import suppress

from ndfold.errors import FormatError
from ndfold.ir.rewriting import walk
from ndfold.storage.formats.zarr import consolidated
from ndfold.storage.formats.zarr.files import Files, RemoteFiles, join
from ndfold.storage.formats.zarr.nodes import ancestors, is_name, node_at, prefetch_nodes


def array_names(files: Files, copied: Collection[str] = ()) -> list[str]:
    """The names below the root of arrays, and of damaged metadata. That of `copied` is not read."""
    is_served = _is_served(files)
    if not (is_served and (known := _consolidated(files))):
        try:
            if is_served and not files.names(""):  # a listing would have shown the group's own metadata
                raise FormatError(
                    f"{files.location.label} is a group that cannot be listed, "
                    "so it needs the name of an array."
                )
            return [*copied, *_listed_arrays(files, "", copied)]
        except PermissionError as error:
            if not (known := _consolidated(files)):
                raise PermissionError(
                    f"{str(error).rstrip('.')}. A group that cannot be listed needs the name of an array."
                ) from None
            return known
    # Consolidated metadata may lack newer members. A web server need not list its folders, but many do.
    try:
        return [*known, *_listed_arrays(files, "", set(known))]
    except ConnectionError:
        raise
    except OSError:
        return known


def _members(files: Files, group: str, known: Container[str] = ()) -> list[str]:
    """The new names in a group's listing that may be nodes, whose metadata is then on its way."""
    names = [
        join(group, each) for each in files.names(group) if join(group, each) not in known and is_name(each)
    ]
    if isinstance(files, RemoteFiles) and (node := node_at(files, group, needs_attrs=False)):
        prefetch_nodes(files, names, node.version)
    return names


def _listed_arrays(files: Files, group: str, known: Container[str]) -> Iterator[str]:
    """The arrays that listings show below a group, other than the `known` ones."""
    for name in _members(files, group, known):
        try:
            node = node_at(files, name)
        except FormatError:
            yield name
        else:
            if node is not None:
                yield from [name] if node.is_array else _listed_arrays(files, name, known)


def group_names(files: Files) -> list[str]:
    """The groups below the root, with those that are empty where the store can be listed."""

    def is_group(name: str) -> bool:
        with suppress(FormatError):  # `array_names` gives a damaged member, and opening it raises
            return (node := node_at(files, name)) is not None and not node.is_array
        return False

    def inside(group: str) -> list[str]:
        return list(filter(is_group, _members(files, group)))

    try:
        if not _is_served(files):
            return sorted(walk([""], inside))[1:]
        arrays = array_names(files)
    except PermissionError:
        arrays = _consolidated(files)
    return sorted({group for name in arrays for group in ancestors(name)[1:]})


def _is_served(files: Files) -> bool:
    """Whether a store's folders are a web server's, and not those of an archive on one."""
    return isinstance(files, RemoteFiles) and files.location.is_web


def _consolidated(files: Files) -> list[str]:
    """The names that consolidated metadata gives. It may be stale, so this asks for each array's own."""
    for name, node in (found := consolidated.copies(files)).items():
        prefetch_nodes(files, [name], node.version)
    return list(found)
