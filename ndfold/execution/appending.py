"""Adding rows to the end of an array in a file, at the cost of those rows."""

from __future__ import annotations

import math
import os
from contextlib import suppress
from typing import Any

from ndfold.errors import SourceChangedError
from ndfold.execution import saving
from ndfold.execution.chunks import CHUNK_BYTES, Chunking
from ndfold.ir.node import Expr
from ndfold.ir.operations import checked_chunks, source
from ndfold.ir.rearranging import concat
from ndfold.runtime.scheduler import current
from ndfold.settings import Settings
from ndfold.storage import journal
from ndfold.storage.drafts import work_folder
from ndfold.storage.formats import OpenRequest, SaveOptions, cf, dispatch
from ndfold.storage.location import Location
from ndfold.storage.pieces import tile_shape
from ndfold.storage.protocol import ArraySpec, Stored
from ndfold.storage.publish import existing, is_shared, write_target

GROWING_CHUNK_BYTES = 2**20  # an append encodes the last chunk again, so that should be quick
_ENDLESS = 2**40  # rows, as a stand-in for the length that an array may reach


def append(batch: Expr, location: Location, name: str | None, chunking: Chunking, scheduler: Any) -> None:
    if not batch.shape:
        raise ValueError("A batch is appended along its first axis, and a scalar has none. Pass [value].")
    saving.check_names([name])
    if not location.is_local:
        raise ValueError(f"{location.label}: append needs a file system with locks. Use save for a URL.")
    location = write_target(location)  # once, since another append may replace a link into a cache
    if not os.path.isfile(location.path) and (name is not None or not _has_files(location.path)):
        with suppress(FileExistsError):  # the array is there, perhaps since a moment ago
            return _start(batch, location, name, chunking, scheduler)
    while not (_in_place(batch, location, name, scheduler) or _rewritten(batch, location, scheduler)):
        pass


def _has_files(folder: str) -> bool:
    return os.path.isdir(folder) and bool(os.listdir(folder))


def _start(batch: Expr, location: Location, name: str | None, chunking: Chunking, scheduler: Any) -> None:
    if not (kind := dispatch.asks_for(location)) or kind not in ("npy", "zarr"):
        raise ValueError(
            f"{location.label}: only a .npy file or a Zarr array can be appended to. "
            "End the name in .npy or .zarr."
        )
    saving.check_chunking(chunking, kind, location.label)
    chunks, shards = _growing(chunking.by_array({name: batch.shape}, {})[name], batch)
    wanted = ArraySpec(batch.shape, batch.dtype, False, chunks, True, shards=shards)
    saving.create(location, {name: wanted}, {name: batch}, SaveOptions(), scheduler)


def _growing(chunking: Chunking, batch: Expr) -> tuple[Any, Any]:
    """The chunks and shards of an array that starts with this batch, and may grow far beyond it."""
    rows, *others = (max(n, 1) for n in batch.shape)
    shape, order, itemsize = (_ENDLESS, *others), list(range(len(batch.shape))), batch.dtype.itemsize
    for word, asked in chunking._asdict().items():
        if asked is not None:
            checked_chunks(asked, batch.shape, word)  # so that an error gives the batch's shape
            if checked_chunks(asked, shape)[0] >= _ENDLESS:
                raise ValueError(
                    "The first axis grows, so no chunk or shard can hold all of it. Give it a length."
                )
    # Batches are mostly alike, and then a whole number of them should fill a chunk.
    is_small = rows * math.prod(others) * itemsize <= CHUNK_BYTES
    usual = tile_shape(shape, (rows, *others) if is_small else None, order, GROWING_CHUNK_BYTES // itemsize)
    return chunking.shapes(shape, itemsize, usual, order)


def _in_place(batch: Expr, location: Location, name: str | None, scheduler: Any) -> bool:
    """Append, unless the file's layout does not allow that."""
    destination = dispatch.destination(location, name)
    # The rows' place is known only under the lock. Nor can another append come between a batch that
    # reads the array and its write.
    with destination.locked():
        journal.finish(destination)
        old = destination.target()
        _check(batch, old, destination)
        if not batch.shape[0]:
            return True
        rows = range(old.shape[0], old.shape[0] + batch.shape[0])
        if is_shared(location) or (target := destination.lengthened(rows.stop)) is None:
            return False
        if not target.nbytes:
            journal.grow(destination, rows.stop, lambda: None)
            return True
        region = (rows, *map(range, old.shape[1:]))
        # A worker would outlive the lock if this process were killed, and write over the next append's rows.
        here = "threads" if current(Settings.current(), scheduler).resources.remote else scheduler
        with work_folder(destination.journal, old.label) as folder:
            staged = saving.stage(cf.within_range(batch, old), target, region, folder, scheduler)
            journal.grow(destination, rows.stop, lambda: saving.copy_staged(staged, target, here))
    return True


def _rewritten(batch: Expr, location: Location, scheduler: Any) -> bool:
    """Replace a .npy file with one in C order that has room to grow, unless another write comes first."""
    before = existing(location)

    def check() -> None:  # an empty array is never read, so no read would show its change
        if existing(location) != before:
            raise SourceChangedError(location.label)

    try:
        old = dispatch.member(OpenRequest(location))
        _check(batch, old, dispatch.destination(location, None))
        whole = concat([source(old), batch], 0)
        wanted = ArraySpec(whole.shape, whole.dtype, False, whole.shape)
        terms = SaveOptions(overwrite=True, reads_target=True)
        saving.create(location, {None: wanted}, {None: whole}, terms, scheduler, check)
    except SourceChangedError:
        if existing(location) == before:  # so it is one of the batch's own sources
            raise
        return False
    return True


def _check(batch: Expr, old: Stored, destination: journal.Destination) -> None:
    if not old.shape:
        raise ValueError(f"{old.label} holds a scalar, which has no axis to append along.")
    if batch.shape[1:] != old.shape[1:]:
        rest = "".join(f" {n}," for n in old.shape[1:])
        advice = " For one row, pass row[None]." if batch.shape == old.shape[1:] else ""
        raise ValueError(
            f"{old.label} has shape {old.shape}, so a batch must have shape (n,{rest.removesuffix(',')}), "
            f"not {batch.shape}.{advice}"
        )
    if batch.dtype != old.dtype:
        destination.check_dtype(batch.dtype)
        raise TypeError(
            f"{old.label} holds {old.dtype}, and the batch has the dtype {batch.dtype}. "
            f"To append it all the same, pass batch.astype('{old.dtype}')."
        )
