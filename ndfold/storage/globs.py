"""The files that a pattern names, in the order that people number them."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from ndfold import system
from ndfold.storage.formats.folders import TABLE_LOGS
from ndfold.storage.location import Location, PathLike, together
from ndfold.storage.remote import Store, connect, pinned

_PARTITIONED = re.compile(r"(|.*?/)(?:[^/=]*=[^/]*/)+[^/]*\.parquet")  # the group is the table
# What Hadoop, Spark, Databricks and Dask leave beside the files that they write.
_BOOKKEEPING = re.compile(
    r"_SUCCESS|_temporary|_(common_|spark_)?metadata|_(started|committed)_\w+|[._].*\.crc"
)
_NUMBER = re.compile(r"((?<![0-9])[-+])?([0-9]+(?:\.[0-9]+)*)")


def matching(given: PathLike, options: Mapping[str, Any] | None, needs_order: bool) -> list[Location]:
    """What a glob matches, in natural order. A plain name matches itself, whether or not it exists.

    A local folder of Parquet files stands for those. If the caller `needs_order`, names whose order is in
    doubt are refused.
    """
    pattern = Location.of(given, options)
    if pattern.is_local and (parts := _parquet_parts(os.path.expanduser(pattern.label))):
        return together(Location.of(name, options) for name in sorted(parts, key=_in_table))
    if not re.search(r"[*?[]", pattern.label):
        return [pattern]
    if pattern.is_local:
        if os.path.exists(pattern.path):
            return [pattern]
        text = os.path.expanduser(pattern.label)
        # Brackets that match nothing as a set of characters may be part of a folder's name.
        names = glob.glob(text, recursive=True) or glob.glob(text.replace("[", "[[]"), recursive=True)
    else:
        store = connect(fixed := pinned(pattern))
        if store.exists(store.root):
            return [pattern]
        names = [_url(fixed, store, path) for path in store.glob(store.root)]
    if not names:
        raise FileNotFoundError(f"No file matches {pattern.label}.")
    names = [name for name in names if not _is_bookkeeping(name, pattern)] or names
    owners: dict[str, str] = {}  # with `**`, a file may match both itself and through its folders
    for name in sorted(names, key=natural):
        for part in (_parquet_parts(name) if pattern.is_local else None) or [name]:
            owners.setdefault(part, _owner(part, name))
    names = sorted(set(owners.values()), key=natural)
    for first, other in zip(names, _by_value(names), strict=True):
        if needs_order and first != other:
            raise ValueError(
                f"{pattern.label}: the order of {Location.of(first).label} and {Location.of(other).label} "
                "depends on whether their numbers have signs and decimal points. Pass a list of paths."
            )
    names = sorted(owners, key=lambda part: (natural(owners[part]), _in_table(part)))
    return together(Location.of(name, options) for name in names)


def _is_bookkeeping(match: str, pattern: Location) -> bool:
    """Whether a wildcard matched a writer's own file or folder. The pattern may still spell one out."""
    matched, spelled = (set(system.with_slashes(each).split("/")) for each in (match, pattern.path))
    return any(map(_BOOKKEEPING.fullmatch, matched - spelled))


def _parquet_parts(folder: str) -> list[str] | None:
    """The files of a table as Spark, Dask and pyarrow write one, or None if this is anything else."""
    if not os.path.isdir(folder) or any(os.path.isdir(os.path.join(folder, log)) for log in TABLE_LOGS):
        return None
    parts: list[str] = []
    with os.scandir(folder) as entries:
        for entry in (each for each in entries if not each.name.startswith((".", "_"))):
            if entry.name.endswith(".parquet") and not entry.is_dir():
                parts.append(entry.path)
            elif "=" in entry.name and (within := _parquet_parts(entry.path)) is not None:  # a partition
                parts += within
            else:
                return None
    return parts


def _owner(path: str, match: str) -> str:
    """What places a file among a glob's matches: its match, or its table if the match is a part of that."""
    partitioned = _PARTITIONED.fullmatch(system.with_slashes(path))
    return min(match, partitioned[1], key=len) if partitioned else match


def _in_table(path: str) -> tuple[str, Any]:
    """Partitions come in the order of their text, so that rows match those of pyarrow, pandas and Polars."""
    folder, name = os.path.split(system.with_slashes(path))
    return f"{folder}/", natural(name)


def _url(pattern: Location, store: Store, path: str) -> str:
    """The URL of a match. What fsspec took off the pattern may hold a host, a user and other layers."""
    front, found, back = pattern.path.partition(store.root)
    return front + path + back if found else str(store.filesystem.unstrip_protocol(path))


def _by_value(names: list[str]) -> list[str]:
    """The names, sorted as if -2 and 0.25 were numbers. A dash that all have in one place is no sign."""
    parts = {name: _NUMBER.split(name) for name in names}  # text, sign, digits, text...
    signs: dict[tuple[int, str], set[str | None]] = {}
    for split in parts.values():
        for i in range(0, len(split) - 1, 3):
            signs.setdefault((i, split[i]), set()).add(split[i + 1])

    def key(name: str) -> list[Any]:
        split, found = parts[name], list[Any]()
        for i in range(0, len(split) - 1, 3):
            text, sign, digits = split[i], split[i + 1] or "", split[i + 2]
            if len(signs[i, text]) == 1:
                text, sign = text + sign, ""
            first, *rest = digits.split(".") if digits.count(".") > 1 else [digits]  # 1.2.10 is no decimal
            found += [text, (Decimal(sign + first), *map(int, rest))]
        return [*found, split[-1]]

    return sorted(names, key=key)


def natural(name: str) -> tuple[list[Any], str]:
    """Sorts part2 before part10."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"([0-9]+)", name))], name
