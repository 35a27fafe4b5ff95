"""A column of a file as a source, whichever of the two formats gives its rows."""

from __future__ import annotations

import math
import re
import struct
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import pyarrow as pa

from ndfold.errors import FormatError, SourceChangedError
from ndfold.ir.indexing import Box, as_slice, checked_shape
from ndfold.storage.blobs import Blob, LocalFile
from ndfold.storage.formats.arrow.values import Leaf, RowFormat
from ndfold.storage.formats.table_parts import TablePart
from ndfold.storage.protocol import Description, Handle, Stored, Values, byte_strides

Read = Callable[[int, int], memoryview]  # given a position in the file and a count of bytes

PIECE_BYTES = 2**20  # of values that are decoded at once, so that they are copied from the cache
_PIECE_COPIES = 12  # Parquet's levels and integers take up to 8 bytes for each value, in buffers that double
_FIRST_ROWS = 16  # that are looked at together, for the length of lists
_LATER_ROWS = 1024  # the same, past first rows that are null or empty
# The row labels that pandas adds, as after a filter, and that Dask always adds. Intervals have two fields.
_PANDAS_INDEX = re.compile(r"(__index_level_\d+__|__null_dask_index__)(\.left|\.right)?")


@contextmanager
def translated(label: str) -> Iterator[None]:
    """Turn the errors that damage causes, in pyarrow or in reading a header, into `FormatError`."""
    try:
        yield
    except (FormatError, SourceChangedError, MemoryError):
        raise
    except pa.ArrowNotImplementedError as error:
        raise FormatError(
            f"{label} holds something that pyarrow cannot read ({str(error).strip():.300}). "
            "Write the table again without it."
        ) from None
    except (pa.ArrowException, OSError, ValueError, LookupError, TypeError, struct.error) as error:
        if isinstance(error, OSError) and (error.errno or type(error) is not OSError or "://" in str(error)):
            raise  # the file could not be reached
        raise FormatError(f"{label} is damaged or truncated ({str(error).strip():.300}).") from None


@contextmanager
def reading(blob: Blob) -> Iterator[Read]:
    def read(start: int, count: int) -> memoryview:
        if not 0 <= start <= start + count <= blob.size:
            raise ValueError(f"it refers to {count:,} bytes at {start:,}, which lie outside it")
        data = memoryview(pa.allocate_buffer(count)).cast("B")
        if count:
            file.read(data, [start], count)
        return data

    with blob.buffered() as file:
        yield read


def most_rows(rows: int, values: int) -> int:
    """How many to decode at once, of rows that have so many values in all.

    A piece is measured by the first row, and those of a ragged column may be far longer.
    """
    return max(PIECE_BYTES // 2 * rows // max(values, 1), 1)


class Cursor:
    """Reads a column's rows from an open file. Going forward is the quickest."""

    def rows(self, start: int, stop: int) -> pa.Array:
        """The first of these rows, and as many of the others as are at hand."""
        raise NotImplementedError

    def values(self, start: int, stop: int, row_format: RowFormat) -> Values:
        """The same as an array."""
        return row_format.values(self.rows(start, stop), start)


class Column(Stored):
    cached_chunks = 1
    held_bytes = 0  # by a cursor, beside the rows that it gives
    row_format: RowFormat

    def __init__(self, blob: Blob, leaf: Leaf, length: int) -> None:
        self.blob, self.label, self.token = blob, f"{blob.label}[{leaf.name!r}]", (blob, leaf.nodes)
        self.piece = _FIRST_ROWS  # the number of rows that are decoded at once
        self.row_format = rows = RowFormat.of(leaf, self._first_rows(length), self.label)
        self.shape, self.dtype = checked_shape((length, *rows.shape), self.label), rows.dtype
        self.strides = byte_strides(self.shape, self.dtype)
        # No task reads a column of empty lists, so none would find that a later list is not empty.
        if 0 in rows.shape:
            row = 0
            for some in self._first_rows(length):
                row += len(rows.values(some, row))
        self.piece = max(PIECE_BYTES // self.row_bytes, 1)
        self.storage_chunks = tuple(max(n, 1) for n in (min(self.piece, length), *rows.shape))

    def cursor(self, read: Read) -> Cursor:
        raise NotImplementedError

    def _first_rows(self, length: int) -> Iterator[pa.Array]:
        with reading(self.blob) as read:
            row = 0
            for piece, stop in (_FIRST_ROWS, min(_FIRST_ROWS, length)), (_LATER_ROWS, length):
                self.piece, cursor = piece, self.cursor(read)  # a cursor keeps the piece that it began with
                while row < stop:
                    yield (rows := cursor.rows(row, row + self.piece))
                    row += len(rows)

    @property
    def row_bytes(self) -> int:
        return max(math.prod(self.shape[1:]) * self.dtype.itemsize, 1)

    @property
    def files(self) -> tuple[str, ...]:
        return (self.blob.location.path,) if isinstance(self.blob, LocalFile) else ()

    def handle_bytes(self, box_bytes: int) -> int:
        piece = min(self.piece, self.shape[0]) * self.row_bytes
        return self.held_bytes + self.blob.buffered_bytes + _PIECE_COPIES * piece

    def open(self) -> Handle:
        return _OpenColumn(self)


class _OpenColumn(Handle):
    def __init__(self, column: Column) -> None:
        self._column, self._closing = column, ExitStack()
        self._cursor = column.cursor(self._closing.enter_context(reading(column.blob)))

    def close(self) -> None:
        self._closing.close()

    def read(self, box: Box, out: Values) -> None:
        column, wanted, within = self._column, box[0], (slice(None), *map(as_slice, box[1:]))
        with translated(column.label):
            while wanted:
                some = wanted[: -(-column.piece // wanted.step)]
                values = self._cursor.values(some[0], some[-1] + 1, column.row_format)[:: wanted.step]
                out[: len(values)] = values[within]
                wanted, out = wanted[len(values) :], out[len(values) :]
                del values  # they may keep a large page alive while the next is read


def columns(
    blob: Blob, leaves: Sequence[Leaf], rows: int, name: str | None, opened: Callable[[int], Column]
) -> TablePart:
    """The column of that name or else all of them. `opened` is given the number of a leaf."""
    counts, found = Counter(leaf.name for leaf in leaves), TablePart(blob.label, rows)
    for number, leaf in enumerate(leaves):
        if leaf.name != name and (name in counts or _PANDAS_INDEX.fullmatch(leaf.name)):
            continue
        try:
            if counts[leaf.name] > 1:
                raise FormatError(f"{blob.label} has several columns named {leaf.name!r}. Rename them.")
            if leaf.is_null:
                found.null_columns.add(leaf.name)
            with translated(blob.label):
                found[leaf.name] = column = opened(number).described(Description(leaf.name))
            if column.row_format.is_null:
                found.null_columns.add(leaf.name)
        except FormatError as error:
            found[leaf.name] = type(error)(str(error))
    return found
