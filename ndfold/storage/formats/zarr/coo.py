"""A sparse array as a Zarr group, which is saved, replaced and listed as if it were one array.

The group's attribute `ndfold_coo` holds the layout's `version` and the array's `shape`. Its members:

    coords_0, coords_1, ...   an index for each entry: int32, or int64 if the axis has 2**31 places or more
    values                    entries are in C order, with none repeated
    fences                    int64, pages x rank: the coordinates of the first entry of each page
    fill_value                a scalar, of the dtype of the values

A page is one chunk of `values`, and of each array of coordinates.
"""

from __future__ import annotations

import re
import uuid
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import chain, repeat

import numpy as np

from ndfold.errors import FormatError
from ndfold.ir.dtypes import I64
from ndfold.ir.indexing import Shape, sparse_shape
from ndfold.storage.formats import Members, SparseArraySpec
from ndfold.storage.formats.lookup import find_array
from ndfold.storage.formats.zarr.coding import layout_key
from ndfold.storage.formats.zarr.documents import Documents, of_array, of_group
from ndfold.storage.formats.zarr.files import join
from ndfold.storage.formats.zarr.nodes import COO, ID, Document, Node
from ndfold.storage.formats.zarr.targets import ZarrTarget
from ndfold.storage.location import Location
from ndfold.storage.protocol import ArraySpec
from ndfold.storage.sparse.entries import (
    Coordinates,
    Entries,
    concatenated,
    index_dtype,
    is_canonical,
    nothing,
)
from ndfold.storage.sparse.sources import Ordered

VERSION = 1
VALUES, FENCES, FILL = "values", "fences", "fill_value"
MEMBER = re.compile(rf"coords_\d+|{VALUES}|{FENCES}|{FILL}")
_ENDLESS = 2**56  # the length of a column while its true one is unknown


def _columns(shape: Shape) -> list[str]:
    return [*(f"coords_{axis}" for axis in range(len(shape))), VALUES]


def written(
    wanted: SparseArraySpec, draft: Location, scratch: str, version: int, kept: Document
) -> Documents:
    """Write the chunks, and give the metadata by file name, with the file that makes it a group last."""

    def target(name: str, array: ArraySpec) -> ZarrTarget:
        *_, document = of_array(array, name, version).values()
        return ZarrTarget(draft.child(name), layout_key(document), False, scratch)

    like, batches = wanted.entries()
    shape, pages = wanted.shape, _in_pages(batches, wanted.page)
    first = next(pages, nothing(shape, wanted.dtype))
    page, count, fences = max(first.size, 1), 0, []
    dtypes = dict(zip(_columns(shape), [*map(index_dtype, shape), wanted.dtype], strict=True))
    with ExitStack() as closing, ThreadPoolExecutor(len(dtypes)) as pool:
        handles = [
            closing.enter_context(target(name, ArraySpec((_ENDLESS,), dtype, False, (page,))).open())
            for name, dtype in dtypes.items()
        ]
        for coords, values in chain([first] if first.size else [], pages):
            box = (range(count, count := count + len(values)),)
            list(pool.map(lambda h, b, v: h.write(b, np.asarray(v)), handles, repeat(box), (*coords, values)))
            fences.append([column[0] for column in coords])
    arrays = {name: ArraySpec((count,), dtype, False, (page,)) for name, dtype in dtypes.items()}
    small = {FENCES: np.array(fences, I64).reshape(-1, len(shape)), FILL: np.array(like.fill, wanted.dtype)}
    for name, values in small.items():
        arrays[name] = ArraySpec(values.shape, values.dtype, False, tuple(max(n, 1) for n in values.shape))
        if values.size:
            with target(name, arrays[name]).open() as handle:
                handle.write(tuple(map(range, values.shape)), values)
    documents = {
        join(name, file): document
        for name, array in arrays.items()
        for file, document in of_array(array, name, version).items()
    }
    attrs = kept | {COO: {"version": VERSION, "shape": list(shape)}, ID: uuid.uuid4().hex}
    return documents | of_group(version, attrs)


def _in_pages(batches: Iterable[Entries], page: int) -> Iterator[Entries]:
    pending, room = list[Entries](), page
    for batch in batches:
        while batch.size >= room:
            yield concatenated([*pending, batch.select(slice(room))])
            pending, batch, room = [], batch.select(slice(room, None)), page
        if batch.size:
            pending.append(batch)
            room -= batch.size
    if pending:
        yield concatenated(pending)


def member_names(node: Node, label: str) -> list[str]:
    return [*_columns(_shape(node, label)), FENCES, FILL]


def _shape(node: Node, label: str) -> Shape:
    try:
        version = node.attrs[COO]["version"]
        if version == VERSION:
            return sparse_shape(node.attrs[COO]["shape"])
    except (KeyError, TypeError, ValueError) as error:
        raise _damaged(label, f"its attribute {COO!r} cannot be read: {error}") from None
    raise FormatError(
        f"{label} is a sparse array in version {version!r:.20} of the layout, "
        f"and this ndfold reads version {VERSION}. Upgrade ndfold."
    )


def _damaged(label: str, cause: str) -> FormatError:
    return FormatError(f"{label}: the sparse array is damaged ({cause}).")


def opened(node: Node, found: Members, label: str) -> Ordered:
    """Open a sparse array, reading its fences and fill value. A page is checked whenever it is read."""
    shape = _shape(node, label)
    *columns, fences, fill = (find_array(found, name, label) for name in member_names(node, label))
    values = columns[-1]
    if len(values.shape) != 1 or not values.storage_chunks:
        raise _damaged(label, f"{VALUES} has shape {values.shape}")
    [nnz], [page] = values.shape, values.storage_chunks
    expected = [
        *((column, (nnz,), index_dtype(n)) for column, n in zip(columns, shape, strict=False)),
        (fences, (-(-nnz // page), len(shape)), I64),
        (fill, (), values.dtype),
    ]
    for array, lengths, dtype in expected:
        if (array.shape, array.dtype) != (lengths, dtype):
            raise _damaged(label, f"{array.label} should have shape {lengths} and dtype {dtype}")
    firsts = tuple(fences.load().T)
    _check(firsts, shape, label, FENCES)
    firsts = tuple(np.ascontiguousarray(c, index_dtype(n)) for c, n in zip(firsts, shape, strict=True))
    made = _CheckedPages(shape, fill.load(), columns, firsts, page, label)
    made.token = shape, tuple(array.token for array in (*columns, fences, fill))
    return made


def _check(coords: Coordinates, shape: Shape, label: str, where: str) -> None:
    if any(c.size and (c.min() < 0 or c.max() >= n) for c, n in zip(coords, shape, strict=True)):
        raise _damaged(label, f"coordinates in {where} are out of bounds for shape {shape}")
    if not is_canonical(coords):
        raise _damaged(label, f"coordinates in {where} are unsorted or repeated")


class _CheckedPages(Ordered):
    def page_entries(self, page: int) -> Entries:
        entries = super().page_entries(page)
        _check(entries.coords, self.shape, self.label, f"chunk {page}")
        first, last = (tuple(int(column[end]) for column in entries.coords) for end in (0, -1))
        if first != self.fence(page) or (page + 1 < len(self.fences[0]) and last >= self.fence(page + 1)):
            raise _damaged(self.label, f"coordinates in chunk {page} do not lie between their fences")
        return entries
