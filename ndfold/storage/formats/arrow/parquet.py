"""Parquet. To start within a row group, pyarrow is shown the file without the pages that come before."""

from __future__ import annotations

import bisect
import io
import itertools
import math
from collections.abc import Iterator
from functools import cached_property, lru_cache

import pyarrow as pa
import pyarrow.parquet as pq

from ndfold.errors import FormatError
from ndfold.storage.blobs import Blob, LocalFile
from ndfold.storage.formats import Members, OpenRequest
from ndfold.storage.formats.arrow.columns import Column, Cursor, Read, columns, most_rows, reading, translated
from ndfold.storage.formats.arrow.pages import Chunk, Page, PageIndex
from ndfold.storage.formats.arrow.plain import PlainRows
from ndfold.storage.formats.arrow.values import Leaf, RowFormat, is_list, leaves, stored_type
from ndfold.storage.protocol import Values

# By physical type. The last is that of float16.
_VALUE_BYTES = {"INT32": 4, "INT64": 8, "FLOAT": 4, "DOUBLE": 8, "FIXED_LEN_BYTE_ARRAY": 2}
_USUAL_PAGE = 2**20  # bytes, which is also the usual limit of a dictionary
_PAGE_COPIES = 3  # of a page, and of the dictionary: as it is read, buffered or decoded, and decompressed
_SIGNATURE_BYTES = 28  # which follow the footer of a file that has encrypted columns
_FOOTER_COPIES = 16  # parsed, a footer takes so many times its size


def members(blob: Blob, request: OpenRequest) -> Members:
    with translated(blob.label):
        footer = _footer(blob)
        found = leaves(footer.schema.to_arrow_schema())
        if footer.num_row_groups and found and (other := footer.row_group(0).column(0).file_path):
            raise FormatError(f"{blob.label} only describes other files, such as {other}. Open those.")
        rows = sum(footer.row_group(group).num_rows for group in range(footer.num_row_groups))
    return columns(blob, found, rows, request.name, lambda number: ParquetColumn(blob, found[number], number))


@lru_cache(maxsize=4)
def _footer(blob: Blob) -> pq.FileMetaData:
    with blob.stream() as file:
        footer = pq.read_metadata(file)
        file.seek(blob.size - 8)
        length = int.from_bytes(file.read(4), "little")
    # Only this shows it, and pyarrow ends the process if it is asked about an encrypted column.
    if length - footer.serialized_size == _SIGNATURE_BYTES:
        raise FormatError(f"{blob.label} is Parquet with encrypted columns: decrypt it first.")
    return footer


@lru_cache(maxsize=4)
def _untyped_footer(blob: Blob) -> pq.FileMetaData:
    """The footer with Arrow's types hidden. pyarrow reads no single field of an extension type's record."""
    _footer(blob).write_metadata_file(written := io.BytesIO())
    return pq.read_metadata(io.BytesIO(written.getvalue().replace(b"ARROW:schema", b"ARROW:hidden")))


def _chunk(footer: pq.FileMetaData, group: int, number: int) -> Chunk:
    rows, chunk = footer.row_group(group).num_rows, footer.row_group(group).column(number)
    start = min(chunk.dictionary_page_offset or chunk.data_page_offset, chunk.data_page_offset)
    leaf = footer.schema.column(number)
    levels = chunk.num_values, leaf.max_repetition_level, leaf.max_definition_level
    return Chunk(start, start + chunk.total_compressed_size, rows, *levels, chunk.compression)


_page_index = lru_cache(maxsize=16)(lambda blob, *args: PageIndex(*args))


class ParquetColumn(Column):
    def __init__(self, blob: Blob, leaf: Leaf, number: int) -> None:
        footer = _footer(blob)
        groups = list(map(footer.row_group, range(footer.num_row_groups)))
        self.number, self.edges = number, list(itertools.accumulate((g.num_rows for g in groups), initial=0))
        kinds = list(map(stored_type, leaf.types))
        self.is_field = any(isinstance(kind, pa.StructType) for kind in kinds)
        self.is_fixed = all(isinstance(kind, pa.FixedSizeListType) for kind in kinds if is_list(kind))
        super().__init__(blob, leaf, self.edges[-1])
        # A remote file would take two requests for each page, and is no faster than pyarrow in any case.
        is_as_stored = _VALUE_BYTES.get(footer.schema.column(number).physical_type) == self.dtype.itemsize
        self.may_be_plain = is_as_stored and isinstance(blob, LocalFile)
        sizes = [group.column(number).total_uncompressed_size for group in groups]
        page = dictionary = largest = max(sizes, default=0)
        if largest > 2 * _USUAL_PAGE:  # some writers make one page of it all
            dictionary, page = (max(n, _USUAL_PAGE) for n in self._first_pages(sizes.index(largest)))
        if page > 2 * _USUAL_PAGE and self.storage_chunks:
            self.storage_chunks = max(page // self.row_bytes, 1), *self.storage_chunks[1:]
        buffered = min(_buffer_size(blob), largest)
        self.held_bytes = _PAGE_COPIES * (page + dictionary) + 2 * buffered
        self.held_bytes += blob.buffer_bytes(max(buffered, page, dictionary))
        self.held_bytes += _FOOTER_COPIES * footer.serialized_size * (2 if self.is_field else 1)

    def _first_pages(self, group: int) -> tuple[int, int]:
        """The full sizes of a chunk's dictionary, and of its first page of values."""
        chunk = _chunk(_footer(self.blob), group, self.number)
        with reading(self.blob) as read:
            first = Page(chunk.head(read, chunk.start), chunk.start, chunk)
            second = first if first.levels else Page(chunk.head(read, first.stop), first.stop, chunk)
        return 0 if first.levels else first.full_size, second.full_size

    def cursor(self, read: Read) -> Cursor:
        return _Rows(self, read)


def _buffer_size(blob: Blob) -> int:
    """What pyarrow reads at once, unless a page is larger."""
    return 16 * blob.max_gap


class _Spliced(io.RawIOBase):
    """A file without its bytes in `skipped`, which ends where the column chunk does."""

    def __init__(self, read: Read, size: int) -> None:
        self._read, self._size, self._position = read, size, 0
        self.skipped, self.stop = range(0), size

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def read(self, size: int = -1) -> memoryview:
        start, skipped = self._position, self.skipped
        if skipped and start < skipped.start < start + size:
            return memoryview(
                bytes(self.read(skipped.start - start)) + self.read(start + size - skipped.start)
            )
        start = min(start if start < skipped.start else start + len(skipped), self.stop)
        data = self._read(start, min(size, self.stop - start))
        self._position += len(data)
        return data


class _Rows(Cursor):
    def __init__(self, column: ParquetColumn, read: Read) -> None:
        self._column, self._read = column, read
        self._spliced = _Spliced(read, column.blob.size)
        self._group_rows = self._held = range(0)  # those of the row group at hand, and of its last batch
        self._batch: pa.Array = None

    @cached_property
    def _footer(self) -> pq.FileMetaData:
        return _footer(self._column.blob)

    @cached_property
    def _reader(self) -> pq.ParquetReader:
        """A `ParquetFile` would list all the columns of a wide table again for each one that is read."""
        reader = pq.ParquetReader()
        reader.open(
            self._spliced,
            metadata=_untyped_footer(self._column.blob) if self._column.is_field else self._footer,
            buffer_size=_buffer_size(self._column.blob),
            pre_buffer=False,
            page_checksum_verification=True,
        )
        return reader

    def _enter(self, row: int) -> None:
        """Turn to the row group that has this row."""
        if row not in self._group_rows:
            column = self._column
            self._group = bisect.bisect(column.edges, row) - 1
            self._group_rows = range(*column.edges[self._group : self._group + 2])
            self._chunk = _chunk(self._footer, self._group, column.number)
            self._batches: Iterator[pa.RecordBatch] | None = None
            self._plain: PlainRows | None = None

    def _index(self) -> PageIndex:
        column = self._column
        return _page_index(column.blob, self._chunk, math.prod(column.row_format.lengths), column.is_fixed)

    def values(self, start: int, stop: int, row_format: RowFormat) -> Values:
        self._enter(start)
        if self._plain is None and self._column.may_be_plain and (index := self._index()).row_levels:
            self._plain = PlainRows(self._chunk, index, row_format, self._read)
        first = self._group_rows.start
        found = self._plain.values(start - first, stop - first) if self._plain else None
        return super().values(start, stop, row_format) if found is None else found

    def rows(self, start: int, stop: int) -> pa.Array:
        self._enter(start)
        if self._batches is None or not self._held.start <= start < self._held.stop + self._near:
            self._batches = self._sought(start)
        while start >= self._held.stop:
            if (batch := next(self._batches, None)) is None:
                raise ValueError(f"its pages end at row {self._held.stop:,}")
            self._batch, first = batch.column(0), self._held.stop
            self._held = range(first, min(first + len(batch), self._group_rows.stop))
        return self._batch.slice(start - self._held.start, min(stop, self._held.stop) - start)

    @property
    def _near(self) -> int:
        """To decode so many rows takes no longer than to start again, with the dictionary."""
        return 2 * self._column.piece

    def _sought(self, row: int) -> Iterator[pa.RecordBatch]:
        column, first = self._column, self._group_rows.start
        is_far = row - first >= self._near
        passed, self._spliced.skipped = (
            self._index().skipped(row - first, self._read) if is_far else (0, range(0))
        )
        self._held, self._spliced.stop = range(first + passed, first + passed), self._chunk.stop
        rows = -(-column.piece // 2)  # so that it goes little past a page that is not plain
        rows = min(rows, most_rows(self._chunk.rows, self._chunk.levels))
        # By its number, since a name with a dot in it could mean a column or a field.
        batches: Iterator[pa.RecordBatch] = self._reader.iter_batches(
            rows, [self._group], [column.number], use_threads=False
        )
        return batches
