"""Sparse matrices that are groups of `data`, `indices` and `indptr`, as in AnnData and in 10x's HDF5.

They are read in place. A page is whole rows, since nothing promises the order of the entries within one.
"""

from __future__ import annotations

import posixpath
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np

from ndfold.errors import FormatError
from ndfold.ir.dtypes import I64
from ndfold.ir.indexing import Shape, sparse_shape
from ndfold.storage.formats import Groups, Members, OpenRequest
from ndfold.storage.formats.lookup import find_array
from ndfold.storage.formats.units import text
from ndfold.storage.protocol import Description, Stored, Values
from ndfold.storage.sparse import sources
from ndfold.storage.sparse.entries import Entries, canonical, index_dtype, is_canonical
from ndfold.storage.sparse.handles import loaded
from ndfold.storage.sparse.rows import Rows
from ndfold.storage.sparse.sorting import Unordered
from ndfold.storage.sparse.sources import Ordered

_PARTS = ("data", "indices", "indptr")
_POINTERS = 2**19  # that are read at once, and so the most rows in a page
# Neighbouring pages both decode the chunk in which they meet, so a page spans several, within this size.
_CHUNKS_PER_PAGE, _LARGE_PAGE = 4, 2**21


def candidates(found: Collection[str]) -> list[str]:
    """The groups whose members have the names of a compressed matrix's."""
    groups = (posixpath.dirname(name) for name in found if posixpath.basename(name) == "indptr")
    return [group for group in groups if all(posixpath.join(group, part) in found for part in _PARTS)]


def assembled(found: Members, groups: Groups, request: OpenRequest) -> Members:
    """The members, with each sparse matrix in the place of its parts."""
    members, wanted = dict(found), (request.name or "").strip("/")
    for group in candidates(found):
        name, label = group or request.location.stem, request.location.label
        attrs, label = groups.get(group, {}), f"{label}[{group!r}]" if group else label
        parts = {part: posixpath.join(group, part) for part in _PARTS}
        layout = text(attrs.get("encoding-type", attrs.get("h5sparse_format", ""))).removesuffix("_matrix")
        if not layout and all(posixpath.join(group, each) in found for each in ("shape", "barcodes")):
            layout, parts["shape"] = "csc", posixpath.join(group, "shape")  # 10x's
        if layout not in ("csr", "csc") or wanted in parts.values():
            continue
        try:
            arrays = {part: find_array(found, path, label) for part, path in parts.items()}
            matrix = _matrix(layout, _shape(attrs, arrays.pop("shape", None), label), arrays, label)
            members[name] = matrix.described(Description(group or None))
        except FormatError as error:
            members[name] = FormatError(str(error))
        for path in parts.values():
            del members[path]
    return dict(sorted(members.items()))


def _damaged(label: str, cause: str) -> FormatError:
    return FormatError(f"{label}: the sparse matrix is damaged ({cause}).")


def _shape(attrs: Mapping[str, Any], member: Stored | None, label: str) -> Shape:
    given = attrs.get("shape", attrs.get("h5sparse_shape"))
    if member is not None and member.shape == (2,):
        given = member.load()
    try:
        rows, columns = sparse_shape(np.asarray(given).tolist())
    except (TypeError, ValueError, OverflowError):
        raise _damaged(label, f"its shape is {given!r:.60}") from None
    return rows, columns


def _matrix(layout: str, shape: Shape, arrays: Mapping[str, Stored], label: str) -> Stored:
    data, indices, indptr = (arrays[part] for part in _PARTS)
    stored = shape if layout == "csr" else shape[::-1]
    if len(data.shape) != 1 or indices.shape != data.shape:
        raise _damaged(label, f"data has shape {data.shape} and indices has {indices.shape}")
    if indptr.shape != (stored[0] + 1,):
        raise _damaged(label, f"indptr has shape {indptr.shape}, which does not suit the shape {shape}")
    if any(array.dtype.kind not in "iu" and array.nbytes for array in (indices, indptr)):
        raise _damaged(label, f"indices are {indices.dtype} and indptr is {indptr.dtype}, not integers")
    rows = CompressedRows(stored, data, indices, indptr, label, "row" if layout == "csr" else "column")
    return rows if layout == "csr" else CompressedColumns(rows)


class CompressedRows(Ordered):
    """A CSR matrix. Opening reads `indptr` through, and keeps where the pages lie, and a short `indptr`.

    A page's fence is the start of its first row. `nnz` counts repeated entries, as SciPy's does.
    """

    def __init__(
        self, shape: Shape, data: Stored, indices: Stored, indptr: Stored, label: str, line: str
    ) -> None:
        self.label, self._indptr, self._line = label, indptr, line  # what the file calls a row
        self._longest_row = 0
        self._sound: set[int] = set()  # the pages that were found in order. A file that changes is an error
        self._kept = indptr.load() if indptr.shape[0] <= _POINTERS else None
        chunk = max((array.storage_chunks or (1,))[0] for array in (data, indices))
        page = max(sources.PAGE, min(_CHUNKS_PER_PAGE * chunk, _LARGE_PAGE), min(chunk, data.shape[0]))
        spans = np.array(list(self._cut(page, data.shape[0])), I64).reshape(-1, 3)
        self._rows, self._edges = spans[:, :2], np.append(0, spans[:, 2])
        fences = spans[:, 0].astype(index_dtype(shape[0])), np.zeros(len(spans), index_dtype(shape[1]))
        super().__init__(
            shape, 0, (indices, data), fences, int(np.diff(self._edges).max(initial=page)), label
        )
        self.token = shape, data.token, indices.token, indptr.token

    def _cut(self, page: int, count: int) -> Iterator[tuple[int, int, int]]:
        """For each page: its first row, the row after its last, and the entry after its last."""
        end, [length] = 0, self._indptr.shape
        for first in range(0, length, _POINTERS):
            pointers = self._pointers(first, min(first + _POINTERS, length - 1))
            if pointers[0] != end:
                raise _damaged(self.label, f"indptr starts at {pointers[0]}, not at 0")
            if (descends := pointers[1:] < pointers[:-1]).any():
                raise _damaged(self.label, f"indptr descends at {self._line} {first + descends.argmax():,}")
            if pointers[-1] > count:
                raise _damaged(self.label, f"indptr reaches {pointers[-1]:,}, and data has {count:,} values")
            self._longest_row = max(self._longest_row, int(np.diff(pointers).max(initial=0)))
            while end < pointers[-1]:
                start = int(pointers.searchsorted(end, "right")) - 1
                stop = max(int(pointers.searchsorted(end + page, "right")) - 1, start + 1)
                end = int(pointers[stop])
                yield first + start, first + stop, end
        if end != count:
            raise _damaged(self.label, f"indptr ends at {end:,}, and data has {count:,} values")

    def _pointers(self, start: int, stop: int) -> Values:
        """Where each of these rows begins, and where the last one ends."""
        found = (
            self._indptr.load((range(start, stop + 1),))
            if self._kept is None
            else self._kept[start : stop + 1]
        )
        return found.astype(I64)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_kept": None, "_sound": set()}

    @property
    def files(self) -> tuple[str, ...]:
        return tuple(file for array in (*self.columns, self._indptr) for file in array.files)

    @property
    def longest_row(self) -> int:
        return self._longest_row

    def entries_in(self, pages: range) -> int:
        edges = self._edges[pages.start : pages.stop + 1]
        return int(edges[-1] - edges[0]) if len(edges) else 0

    def page_bytes(self, pages: range) -> int:
        return self.entries_in(pages) * sum(column.dtype.itemsize for column in self.columns)

    def page_entries(self, page: int) -> Entries:
        start, stop = map(int, self._rows[page])
        span = range(*self._edges[page : page + 2])
        offsets = self._pointers(start, stop) - span.start
        values, indices = (loaded(column, span) for column in self.columns[::-1])  # to check, while cached
        rows = Rows(start, offsets, self.fences[0].dtype)
        ascends = page in self._sound or self._ascends(rows, indices)
        entries = Entries((rows, indices.astype(self.fences[1].dtype, copy=False)), values)
        if not ascends:
            return canonical(entries, self.shape)
        self._sound.add(page)
        return entries

    def _ascends(self, rows: Rows, indices: Values) -> bool:
        """Whether the indices ascend in each row. It raises if one is out of bounds."""
        ascends = is_canonical((rows, indices))  # then only the ends of rows can be out of bounds
        extremes = indices.take([rows.offsets[:-1], rows.offsets[1:] - 1]) if ascends else indices
        if extremes.min() < 0 or extremes.max() >= self.shape[1]:
            wrong = ((indices < 0) | (indices >= self.shape[1])).argmax()
            cause = f"{self._line} {rows[wrong]:,} has the index {indices[wrong]}"
            raise _damaged(self.label, f"{cause}, and its length is {self.shape[1]:,}")
        return ascends


class CompressedColumns(Unordered):
    """A CSC matrix, which is read as a view of its `transpose` unless a join needs it sorted."""

    def __init__(self, transpose: Ordered) -> None:
        super().__init__(transpose.shape[::-1], transpose.dtype, 0, transpose.label)
        self.transpose, self.token = transpose, ("csc", transpose.token)
        self.source_bytes = transpose.page_bytes(range(len(transpose.fences[0])))

    @property
    def most_entries(self) -> int:
        return self.transpose.most_entries

    def batches(self) -> Iterator[Entries]:
        return (Entries(coords[::-1], values) for coords, values in self.transpose.batches())
