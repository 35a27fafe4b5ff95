"""Putting finished drafts in the place of old arrays.

A save is decided at one step: when its plan, the new arrays' metadata by name, appears where
readers look for it. Until then the store is untouched. From then on every step can be repeated,
and whoever finds the plan carries it out. A whole group is published as if it were one array.
New attributes for groups that stay are recorded before the plan, and set after the arrays.
"""

from __future__ import annotations

import errno
import json
import os
import stat
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from typing import TypeVar

from ndfold.errors import FormatError, Message, Parameter
from ndfold.storage.drafts import LOCK, turn_at, work_folder
from ndfold.storage.formats.zarr.coding import file_count
from ndfold.storage.formats.zarr.files import Files, LocalFiles, RemoteFiles, below, join
from ndfold.storage.formats.zarr.groups import set_attributes
from ndfold.storage.formats.zarr.nodes import (
    OWN,
    V2_ARRAY,
    V2_GROUP,
    V3,
    Document,
    ancestors,
    document_at,
    is_name,
    register,
    write_document,
)
from ndfold.storage.location import Location, hidden_beside
from ndfold.storage.locks import locked
from ndfold.system import flush, patiently, rename

T = TypeVar("T")
SavePlan = dict[str, dict[str, Document]]
GroupAttributes = dict[str, Document]  # of groups, by name
Drafts = tuple[dict[str, Location], str]  # where to write each array's chunks, and a scratch folder

PLAN, GROUPS = "plan.json", "groups.json"
REMOTE_PLAN = join(OWN, PLAN)
REQUESTS = 16


def drafted(
    root: Location, plan: SavePlan, groups: GroupAttributes, check: Callable[[], object]
) -> AbstractContextManager[Drafts]:
    """Drafts that are published if the block ends well, and `check` still raises nothing."""
    return (_local_drafts if root.is_local else _remote_drafts)(root, plan, groups, check)


def is_pending(root: Location) -> bool:
    if root.is_local:
        return any(os.path.lexists(hidden_beside(anchor, "commit")) for anchor in _anchors(root))
    return remote_record(RemoteFiles(root)) is not None


def recover(root: Location) -> None:
    """Wait for a save that is being published, or finish one that was interrupted."""
    try:
        if root.is_local:
            for anchor in _anchors(root):
                _recover_local(root, anchor)
        elif (record := remote_record(files := RemoteFiles(root))) is not None:
            _copy_in(files, record)
    except ConnectionError:
        raise
    except OSError as error:
        raise FormatError(
            f"{root.label}: a save was interrupted, and cannot be finished now ({error.strerror or error}). "
            "Open it where it can be written."
        ) from None


@contextmanager
def _unlisted(files: Files, name: str, documents: dict[str, Document]) -> Iterator[None]:
    """Keep an array out of consolidated metadata while it is replaced."""
    _check_name(files, name)
    version = 3 if V3 in documents else 2
    alone = partial(editing_groups, files.location) if name else nullcontext
    with alone():
        register(files, name, version, {})
    yield
    with alone():
        register(files, name, version, documents)


@contextmanager
def editing_groups(location: Location) -> Iterator[None]:
    """Take turns at a store's consolidated metadata, which appends change beside saves and one another."""
    root = location
    if not root.is_local:
        yield
        return
    while (above := os.path.dirname(root.path)) != root.path and any(
        os.path.isfile(os.path.join(above, file)) for file in (V3, V2_GROUP)
    ):
        root = Location(above, root.label)
    os.makedirs(root.path, exist_ok=True)
    with work_folder(inside := _anchors(root)[1], root.label), turn_at(inside):
        yield


def _check_name(files: Files, name: str) -> None:
    if name and not is_name(name):
        raise FormatError(f"{files.location.label}: the plan of an interrupted save is damaged.")


def _anchors(root: Location) -> tuple[str, str]:
    """The two paths beside which a save's work may lie: the root, and a name inside the root."""
    return root.path, os.path.join(root.path, OWN.lstrip("."))


@contextmanager
def _local_drafts(
    root: Location, plan: SavePlan, groups: GroupAttributes, check: Callable[[], object]
) -> Iterator[Drafts]:
    beside, inside = _anchors(root)
    anchor = inside if "" not in plan and os.path.isdir(root.path) else beside
    pending = hidden_beside(anchor, "commit")
    for name in plan:
        _check_movable(root, name)
    # While `folder` is away as `pending`, the first keeps other writers from removing its parent.
    with work_folder(anchor, root.label), work_folder(anchor, root.label, pending) as folder:
        drafts = {name: Location(f"{folder}/new{n}", below(root, name).label) for n, name in enumerate(plan)}
        for draft in drafts.values():
            os.mkdir(draft.path)
        yield drafts, folder
        _write_metadata(plan, drafts, folder)
        while not _renamed(folder, pending):  # its lock goes with it, and keeps other writers out
            recover(root)
        files = LocalFiles(Location(pending, root.label), pending)
        try:
            check()
            if groups:
                write_document(files, GROUPS, groups)
            write_document(files, PLAN, plan)
        except BaseException:
            rename(pending, folder)
            raise
        flush(pending)
        flush(os.path.dirname(pending))
        _move_in(root, pending)
        rename(pending, folder)


def _write_metadata(plan: SavePlan, drafts: dict[str, Location], scratch: str) -> None:
    """A dataset has many small files. Written side by side, they share their waits for the disk."""
    files = [(drafts[name], file, each) for name in plan for file, each in plan[name].items()]
    _for_each(lambda each: write_document(LocalFiles(each[0], scratch), each[1], each[2]), files)
    _for_each(flush, {join(draft.path, os.path.dirname(file)) for draft, file, _ in files})


def _check_movable(root: Location, name: str) -> None:
    """Refuse a save whose renames are sure to fail, before it is decided."""
    for place in (below(root, each) for each in (*ancestors(name), name)):
        if os.path.exists(place.path) and not os.access(place.path, os.W_OK):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), place.label)
    for group in (below(root, each) for each in ancestors(name)):
        if os.path.exists(group.path) and os.stat(group.path).st_dev != os.stat(root.path).st_dev:
            raise OSError(f"{group.label} is on another disk. Save each array in it by its full path.")
    if os.path.ismount((place := below(root, name)).path):
        advice = Message("Save inside it, by ", Parameter("name", ""), ".")
        raise OSError(Message(f"{place.label} is a mount point, which cannot be replaced. ", advice))


def _renamed(folder: str, target: str) -> bool:
    try:
        rename(folder, target)
    except OSError as error:
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
            raise
        return False
    return True


def _recover_local(root: Location, anchor: str) -> None:
    pending = hidden_beside(anchor, "commit")
    if not os.path.lexists(pending):
        return
    with ExitStack() as stack:
        try:
            stack.enter_context(locked(os.path.join(pending, LOCK)))
        except FileNotFoundError:  # its writer has just finished, unless the folder has lost its lock
            try:  # in one look, since other saves may be coming and going under this name
                if LOCK in patiently(os.listdir, pending):
                    return
            except FileNotFoundError:
                return
        _move_in(root, pending)
        rename(pending, os.path.join(stack.enter_context(work_folder(anchor, root.label)), "done"))


def _move_in(root: Location, pending: str) -> None:
    files = LocalFiles(root, pending)
    records = LocalFiles(Location(pending, pending), pending)
    plan = document_at(records, PLAN) or {}
    for n, (name, documents) in enumerate(plan.items()):
        new, path = f"{pending}/new{n}", below(root, name).path
        with _unlisted(files, name, documents), ExitStack() as stack:
            if os.path.exists(new):
                if os.path.lexists(path):
                    for file in (V3, V2_ARRAY):  # wait for a store into the old array
                        with suppress(OSError):
                            stack.enter_context(locked(os.path.join(path, file)))
                    os.chmod(new, stat.S_IMODE(os.stat(path).st_mode) | stat.S_IRWXU)
                    rename(path, f"{pending}/old{uuid.uuid4().hex}")
                rename(new, path)
        for group in ancestors(name):
            flush(below(root, group).path)
    groups = (document_at(records, GROUPS) or {}) if plan else {}
    _set_group_attributes(files, groups)
    for group in groups:
        flush(below(root, group).path)
    flush(os.path.dirname(root.path))


def _set_group_attributes(files: Files, groups: GroupAttributes) -> None:
    for name in sorted(groups):
        _check_name(files, name)
        with editing_groups(files.location):
            set_attributes(files, name, groups[name])


@contextmanager
def _remote_drafts(
    root: Location, plan: SavePlan, groups: GroupAttributes, check: Callable[[], object]
) -> Iterator[Drafts]:
    # Drafts of the same arrays share a prefix, so that a save clears those of killed ones.
    files, shared = RemoteFiles(root), uuid.uuid5(uuid.NAMESPACE_URL, repr(sorted(plan))).hex
    draft = join(shared, uuid.uuid4().hex)
    record = {"draft": draft, "arrays": plan, "groups": groups}
    try:
        places = {name: root.child(join(OWN, draft, str(n))).path for n, name in enumerate(plan)}
        yield (
            {name: Location(path, below(root, name).label, root.options) for name, path in places.items()},
            "",
        )
        while True:
            recover(root)
            check()
            if not _is_whole(files, record):
                raise _lost(root)
            with suppress(FileExistsError):  # another save was decided first
                files.create(REMOTE_PLAN, json.dumps(record, indent=2).encode())
                break
    except BaseException:
        with suppress(OSError):
            if not _is_current(files, record):  # a request that failed may yet have arrived
                _remove(files, join(OWN, draft), files.keys(join(OWN, draft)))
        raise
    if not _copy_in(files, record) and not all(_has(files, name, plan[name]) for name in plan):
        raise _lost(root)


def _is_whole(files: RemoteFiles, record: Document) -> bool:
    """Whether the drafts of that save have all their chunks."""
    for n, documents in enumerate(record["arrays"].values()):
        arrays = (each for file, each in documents.items() if _is_metadata(file) and "shape" in each)
        chunks = sum(map(file_count, arrays))
        if len(files.keys(join(OWN, record["draft"], str(n)))) != chunks:
            return False
    return True


def _lost(root: Location) -> OSError:
    return OSError(
        f"{root.label} was left as it is, because new chunks went missing. "
        "Another save may have replaced it meanwhile, or a worker sees a different store."
    )


def _has(files: RemoteFiles, name: str, documents: dict[str, Document]) -> bool:
    # Compared as text, since a NaN in an attribute equals nothing.
    return all(
        json.dumps(document_at(files, join(name, f))) == json.dumps(new) for f, new in documents.items()
    )


def _is_current(files: RemoteFiles, record: Document) -> bool:
    """Whether that save is decided and not yet finished."""
    return bool((remote_record(files) or {}).get("draft") == record["draft"])


def remote_record(files: RemoteFiles) -> Document | None:
    if files.location.is_web:
        return None  # nothing is saved to a web server
    with suppress(PermissionError):  # S3's answer for an absent key, to those who may not list
        return document_at(files, REMOTE_PLAN)
    return None


def _copy_in(files: RemoteFiles, record: Document) -> bool:
    """Carry out a decided save. With no locks, the writer and any readers may be doing this at once.

    They all copy the same bytes, and none removes a chunk that the new array has. This is False if the
    drafts are gone: another has finished the save, or a rival cleared them just before it was decided.
    """
    if not _is_whole(files, record):
        if _is_current(files, record):
            files.remove(REMOTE_PLAN)
        return False
    draft = join(OWN, record["draft"])
    for n, (name, documents) in enumerate(record["arrays"].items()):
        with _unlisted(files, name, documents):
            if not _has(files, name, documents):
                _replace(files, join(draft, str(n)), name, documents, record)
    if _is_current(files, record):
        _set_group_attributes(files, record.get("groups", {}))
        # Rival drafts go while the plan still keeps their saves from being decided.
        shared, _, own = draft.rpartition("/")
        _remove(files, shared, [key for key in files.keys(shared) if not key.startswith(f"{own}/")])
        files.remove(REMOTE_PLAN)
    _remove(files, draft, files.keys(draft))
    return True


def _replace(
    files: RemoteFiles, draft: str, name: str, documents: dict[str, Document], record: Document
) -> None:
    chunks, old = files.keys(draft), {key for key in files.keys(name) if not key.startswith(OWN)}
    if not _is_current(files, record):  # another has finished, and the draft may be going
        return
    metadata = set(filter(_is_metadata, old))
    try:
        _remove(files, name, metadata)  # without these, no reader sees an array
        _remove(files, name, old - chunks - metadata - documents.keys())
        _for_each(lambda key: files.copy(join(draft, key), join(name, key)), chunks)
    except FileNotFoundError:
        if _is_current(files, record):
            raise
        return
    for file, document in documents.items():
        write_document(files, join(name, file), document)


def _is_metadata(key: str) -> bool:
    return key.rpartition("/")[2] in (V3, V2_ARRAY, V2_GROUP)


def _remove(files: RemoteFiles, prefix: str, keys: Iterable[str]) -> None:
    _for_each(files.remove, map(partial(join, prefix), keys))


def _for_each(action: Callable[[T], None], items: Iterable[T]) -> None:
    with ThreadPoolExecutor(REQUESTS) as pool:
        list(pool.map(action, items))
