"""New arrays and groups: where they may go, and what they replace."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

from ndfold.errors import Message, Parameter, SourceChangedError
from ndfold.ir.dtypes import DType
from ndfold.storage.formats import SaveOptions, SparseArraySpec, check_recordable, replacing
from ndfold.storage.formats.zarr import coo, documents, foreign, publishing, spelling, text
from ndfold.storage.formats.zarr.attributes import description, encoded
from ndfold.storage.formats.zarr.coding import layout_key, layout_of
from ndfold.storage.formats.zarr.files import Files, below, files_at, join
from ndfold.storage.formats.zarr.groups import is_consolidated, tree
from ndfold.storage.formats.zarr.nodes import (
    COMPLETE,
    ID,
    OWN,
    V2_ARRAY,
    V3,
    Node,
    ancestors,
    is_name,
    label_of,
    node_at,
    rooted,
)
from ndfold.storage.formats.zarr.targets import ZarrTarget
from ndfold.storage.location import Location
from ndfold.storage.locks import locked
from ndfold.storage.protocol import ArraySpec, Description, Stored
from ndfold.storage.publish import already_exists, check_not_web, check_writable


@contextmanager
def create(
    location: Location, arrays: Mapping[str | None, ArraySpec | SparseArraySpec], options: SaveOptions
) -> Iterator[dict[str | None, Stored]]:
    check_not_web(location)
    root, inner = rooted(location)
    names = _names(location, inner, arrays)
    groups = {join(inner, name): encoded(attrs, location.label) for name, attrs in options.groups.items()}
    if bad := [name for name in groups if name and not is_name(name)]:
        raise ValueError(f"{location.label}: {bad[0]!r} cannot be the name of a Zarr group.")
    publishing.recover(root)
    files = files_at(root)
    # Each of these takes the place of what is there in one step.
    units = [inner] if options.replace else list(names.values())
    for name in (*units, *(() if options.replace else groups)):
        if other := spelling.other_spelling(root, name):
            raise spelling.clash(root, name, other)
    old = _replaced(files, units, groups, options)
    state = _state(files, names.values()) if options.reads_target else None
    version = 3 if (top := node_at(files, "")) is None else top.version

    def check() -> None:
        _replaced(files, units, groups, options)
        if state is not None and _state(files, names.values()) != state:
            raise SourceChangedError(
                f"{location.label} changed during the save, and was left as it now is. Save again."
            )

    attrs, made = {}, {}
    for given, name in names.items():
        wanted, node = arrays[given], None if options.replace else old[name]
        before = {} if node is None else description(node, name).attrs
        attrs[name] = replacing.kept(
            label_of(files, name), before, _dtype_of(node), wanted.dtype, wanted.origin
        )
        if isinstance(wanted, ArraySpec):
            if wanted.shards is not None and version == 2:
                problem = (
                    f"{root.label} is in Zarr's version 2, which has no shards. Save elsewhere, or without "
                )
                raise ValueError(Message(problem, Parameter("shards", ""), "."))
            made[name] = documents.of_array(wanted, name, version, node, attrs[name])
    plan: publishing.SavePlan = {unit: {} for unit in units}
    with publishing.drafted(root, plan, {} if options.replace else groups, check) as (drafts, scratch):
        if root.is_local:
            spelling.check_names(root, [*names.values(), *groups], scratch)
        if options.replace:
            drafts = {name: _within(drafts[inner], name, inner, files) for name in names.values()}
        for given, name in names.items():
            if isinstance(wanted := arrays[given], SparseArraySpec):  # its metadata waits for its count
                own = encoded(attrs[name], label_of(files, name))
                made[name] = coo.written(wanted, drafts[name], scratch, version, own)
        if options.replace:
            # xarray looks for consolidated metadata in a dataset, and warns if there is none.
            is_dataset = "" in groups and any(map(_has_dimensions, arrays.values()))
            plan[inner] = tree(inner, version, made, groups, is_dataset or is_consolidated(files, inner))
        else:
            plan |= made
        targets: dict[str | None, Stored] = {}
        for given, name in names.items():
            if not isinstance(wanted := arrays[given], ArraySpec):
                continue
            document = made[name][V3 if version == 3 else V2_ARRAY]
            if wanted.text is not None:
                text.write(files_at(drafts[name], scratch), document, wanted.text)
            else:
                target = ZarrTarget(drafts[name], layout_key(document), False, scratch)
                targets[given] = target.described(Description(name, None, attrs[name], "cf"))
        yield targets


def _has_dimensions(wanted: ArraySpec | SparseArraySpec) -> bool:
    return bool(wanted.origin.given and wanted.origin.given.dimensions)


def _names(location: Location, inner: str, arrays: Mapping[str | None, Any]) -> dict[str | None, str]:
    """Each array's name within the store, whose group `inner` the location names."""
    names = {given: join(inner, (given or "").strip("/")) for given in arrays}
    uses = Counter(names.values())
    for given, name in names.items():
        if (name or given) and not is_name(name):
            raise ValueError(f"{location.label}: {given or name!r} cannot be the name of a Zarr array.")
        if uses[name] > 1 or any(group in uses for group in ancestors(name)):
            raise ValueError(f"{location.label}: {name!r} would lie in or on another of the arrays.")
        check_recordable(arrays[given].dtype, location.label, "Zarr")
    return names


def _within(draft: Location, name: str, group: str, files: Files) -> Location:
    """The place of a member in the draft of its whole group."""
    place = below(draft, name.removeprefix(group).lstrip("/"))
    return Location(place.path, label_of(files, name), place.options)


def _replaced(
    files: Files, names: list[str], groups: Iterable[str], options: SaveOptions
) -> dict[str, Node | None]:
    """What is now under each name, if anything. Only what `options` allow to go may be in the way."""
    holders = {group for name in names for group in ancestors(name)}.union(() if options.replace else groups)
    for group in sorted(holders):
        if (node := _node_or_nothing(files, group)) is not None and node.is_array:
            raise FileExistsError(f"{label_of(files, group)} is an array, so it cannot hold named arrays.")
    old = {name: _node_or_nothing(files, name) for name in names}
    for name, node in old.items():
        label = label_of(files, name)
        if node is None:
            continue
        if not node.is_array and not options.replace:
            advice = Message("by ", Parameter("name", ""), ", or pass ", Parameter("replace", True), ".")
            raise FileExistsError(Message(f"{label} is a group. Say which array in it to save, ", advice))
        if not options.overwrite:
            raise already_exists(label)
        if other := _foreign_file(files, name, node):
            kind = "array" if node.is_array else "group"
            raise FileExistsError(
                f"{label} holds {other!r}, which is no part of the {kind} "
                "and would be lost with it. Move that out, or choose another name."
            )
    return old


def _state(files: Files, names: Iterable[str]) -> list[Any]:
    """A value that changes whenever any of these arrays is replaced or stored into."""
    found = []
    for name in names:
        if (node := node_at(files, name)) is None:
            continue
        metadata = files.location.child(join(name, node.file))
        with locked(metadata.path) if metadata.is_local else nullcontext():  # wait for a store
            keys = [node.file, OWN] if metadata.is_local else [node.file, COMPLETE]
            versions = (files.stat(join(name, key)) for key in keys)
            found.append((name, node.attrs.get(ID), [each and each.identity for each in versions]))
    return found


def _dtype_of(node: Node | None) -> DType | None:
    with suppress(Exception):  # an array that cannot be read may still be replaced
        return None if node is None else layout_of(layout_key(node.document)).dtype
    return None


def _foreign_file(files: Files, name: str, node: Node) -> str | None:
    """The name of a file below a node that is no part of Zarr, if any. Raises for a read-only node."""
    if files.location.is_local:
        check_writable(files.location.child(join(name, node.file)).path, label_of(files, name))
    if node.is_array:
        return next(foreign.in_array(files, name, node), None)
    for each in files.names(name):
        if each == V3 or each.startswith("."):
            continue
        if (member := node_at(files, join(name, each))) is None:
            return each
        if found := _foreign_file(files, join(name, each), member):
            return join(each, found)
    return None


def _node_or_nothing(files: Files, name: str) -> Node | None:
    if (node := node_at(files, name)) is not None:
        return node
    if files.read(name, 0, 1) is not None or any(not each.startswith(OWN) for each in files.names(name)):
        raise FileExistsError(
            f"{label_of(files, name)} exists and is no Zarr array, so ndfold will not replace it. "
            "Remove it, or choose another name."
        )
    return None
