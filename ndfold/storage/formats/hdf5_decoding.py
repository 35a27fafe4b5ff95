"""Reading chunks by position and undoing their filters, outside the lock that all of h5py shares."""

from __future__ import annotations

import itertools
import math
import uuid
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from functools import cached_property
from typing import Any, NamedTuple

import h5py
import numpy as np
from numcodecs import Fletcher32  # type: ignore[import-untyped]

from ndfold.errors import FormatError
from ndfold.ir.indexing import Box, Shape, as_slice
from ndfold.storage.blobs import Blob
from ndfold.storage.formats import hdf5_index
from ndfold.storage.formats.filters import inflated, unshuffled
from ndfold.storage.formats.hdf5_library import DatasetReader, LibraryDataset, OpenDataset, has_plain_type
from ndfold.storage.pieces import Cuts, overlaps
from ndfold.storage.protocol import Handle, Values
from ndfold.storage.remote.ahead import Part

DEFLATE, SHUFFLE, FLETCHER32 = h5py.h5z.FILTER_DEFLATE, h5py.h5z.FILTER_SHUFFLE, h5py.h5z.FILTER_FLETCHER32
CHUNK_BYTES = range(2**14, 2**31)  # the library is quicker with smaller chunks
_CHECKSUM_BYTES = 4


class _Piece(NamedTuple):
    """The part of a chunk that a read wants, and where the chunk is stored."""

    chunk: Shape
    within: Box
    place: Any  # within the box that is read
    offset: int
    size: int
    skipped: int


def _filters(dataset: h5py.Dataset) -> list[tuple[int, tuple[int, ...]]]:
    """The code and the settings of each filter, in the order in which they were applied."""
    properties = dataset.id.get_create_plist()
    found = map(properties.get_filter, range(properties.get_nfilters()))
    return [(code, settings) for code, _, settings, _ in found]


def _has_own_filters(dataset: h5py.Dataset) -> bool:
    """Whether its filters can all be undone here."""
    filters, shuffle = _filters(dataset), (SHUFFLE, (dataset.dtype.itemsize,))
    is_known = all(code in (DEFLATE, FLETCHER32) or (code, how) == shuffle for code, how in filters)
    return is_known and len({code for code, _ in filters}) == len(filters)


def is_decodable(dataset: h5py.Dataset, blob: Blob) -> bool:
    """Remote chunks are worth fetching ahead even if only the library can undo their filters."""
    if not dataset.chunks or not has_plain_type(dataset):
        return False
    return (
        (blob.is_remote or _has_own_filters(dataset))
        and math.prod(dataset.chunks) * dataset.dtype.itemsize in CHUNK_BYTES
        and 0 < math.prod(hdf5_index.grid_of(dataset)) <= hdf5_index.MOST_CHUNKS
        and hdf5_index.can_be_listed(dataset)
    )


class ChunkedDataset(LibraryDataset):
    """A dataset that `is_decodable`."""

    storage_chunks: Shape

    def __init__(self, dataset: h5py.Dataset, *others: Any) -> None:
        super().__init__(dataset, *others)
        self.filters = [code for code, _ in _filters(dataset)]
        self.has_own_filters = _has_own_filters(dataset)
        self.stored_dtype, self.grid = np.dtype(dataset.dtype.str), hdf5_index.grid_of(dataset)
        self.opening = uuid.uuid4().bytes  # a coarse clock may give a rewritten file its old version
        self.is_remote = self.blob.is_remote

    @property
    def cuts(self) -> Cuts:
        axes = zip(self.extent, self.storage_chunks, strict=True)
        return tuple(range(0, n + length, length) for n, length in axes)  # type: ignore[misc]

    def listed(self) -> hdf5_index.ChunkIndex:
        with OpenDataset(self) as library:
            return library.call(hdf5_index.ChunkIndex.of)

    def fetches(self, box: Box) -> Iterable[Part]:
        if not self.is_remote or not all(box := self.inside(box)):
            return
        shared = list(overlaps(self.cuts, box))
        if (
            index := hdf5_index.shared_index(self.opening, self.grid).get(len(shared), self.listed)
        ) is not None:
            pieces = (_Piece(*each, *index.places[each[0]].item()) for each in shared)
            for run in _runs((piece for piece in pieces if piece.size), self.blob):
                yield from self.blob.fetches([run[0].offset], _end(run) - run[0].offset)

    def handle_bytes(self, box_bytes: int) -> int:
        run = min(self.blob.staging_bytes, box_bytes)
        index = math.prod(self.grid) * hdf5_index.PLACE.itemsize
        return super().handle_bytes(box_bytes) + self.chunk_bytes + run + self.blob.buffer_bytes(run) + index

    def open(self) -> Handle:
        return _ChunkReader(self)

    def decoded(self, data: Values, skipped: int) -> Values:
        """A chunk's values. The bits of `skipped` are the filters that were not applied to it."""
        for number, code in reversed(list(enumerate(self.filters))):
            if skipped >> number & 1:
                continue
            if code == DEFLATE:
                data = inflated(data, self.chunk_bytes + _CHECKSUM_BYTES * (FLETCHER32 in self.filters))
            elif code == SHUFFLE:
                data = unshuffled(data, self.dtype.itemsize)
            else:
                data = _checked(data)
        if len(data) != self.chunk_bytes:
            raise ValueError(f"it holds {len(data):,} bytes, not {self.chunk_bytes:,}")
        values: Values = data.view(self.stored_dtype).reshape(self.storage_chunks)
        return values


def _checked(data: Values) -> Values:
    if len(data) <= _CHECKSUM_BYTES:
        raise ValueError("it is truncated")
    try:
        return np.frombuffer(Fletcher32().decode(data), np.uint8)
    except RuntimeError:
        raise ValueError("its checksum is wrong") from None


class _ChunkReader(DatasetReader):
    _array: ChunkedDataset

    def __init__(self, array: ChunkedDataset) -> None:
        self._array, self._closing = array, ExitStack()
        self._index = hdf5_index.shared_index(array.opening, array.grid)
        self._last: dict[Shape, Values] = {}  # the chunk that was decoded last
        self._file = self._closing.enter_context(array.blob.open())

    @cached_property
    def _library(self) -> OpenDataset:
        return self._closing.enter_context(OpenDataset(self._array))

    def close(self) -> None:
        self._closing.close()

    def read_inside(self, box: Box, out: Values) -> None:
        array = self._array
        is_plain = len(box) == box[0].step == 1 and not array.filters and out.dtype == array.stored_dtype
        if is_plain and out.flags.c_contiguous and not array.blob.is_remote and self._read_plain(box[0], out):
            return
        shared = list(overlaps(array.cuts, box))
        if (index := self._index.get(len(shared), array.listed)) is None:
            return self._library.read_inside(box, out)
        stored = []
        for chunk, within, place in shared:
            piece = _Piece(chunk, within, place, *index.places[chunk].item())
            if chunk in self._last:
                out[place] = self._last[chunk][tuple(map(as_slice, within))]
            elif not piece.size:
                out[place] = index.unwritten
            elif piece.offset < 0 or piece.offset + piece.size > array.blob.size:
                raise self._damaged(piece, "it lies past the end of the file")
            elif self._may_be_unfiltered(piece):
                wanted = tuple(span[part] for span, part in zip(box, place, strict=False))
                self._library.read_inside(wanted, out[place])
            else:
                stored.append(piece)
        for run in _runs(stored, array.blob):
            self._read_run(run, out)

    def _read_plain(self, span: range, out: Values) -> bool:
        """Read part of an unfiltered vector straight into `out`, if all its chunks are in the file."""
        [length], nbytes = self._array.storage_chunks, self._array.chunk_bytes
        first, stop = span.start // length, -(-span.stop // length)
        if (index := self._index.get(stop - first, self._array.listed)) is None:
            return False
        offsets, sizes = (index.places[name][first:stop].tolist() for name in ("offset", "size"))
        if set(sizes) != {nbytes} or min(offsets) < 0 or max(offsets) > self._array.blob.size - nbytes:
            return False
        into, skipped = out.view(np.uint8).data, (span.start - first * length) * out.itemsize
        breaks = [n for n in range(1, len(offsets)) if offsets[n] != offsets[n - 1] + nbytes]
        for low, high in itertools.pairwise([0, *breaks, stop - first]):
            part = into[max(low * nbytes - skipped, 0) : high * nbytes - skipped]
            self._file.read(part, [offsets[low] + (0 if low else skipped)], len(part))
        return True

    def _may_be_unfiltered(self, piece: _Piece) -> bool:
        """A dataset can exempt the chunks that cross its edge from its filters, and h5py cannot tell."""
        array = self._array
        if not array.filters or piece.size != array.chunk_bytes:
            return False
        return any(
            (i + 1) * k > n for i, k, n in zip(piece.chunk, array.storage_chunks, array.extent, strict=True)
        )

    def _read_run(self, run: list[_Piece], out: Values) -> None:
        self._last.clear()
        start = run[0].offset
        data = np.empty(_end(run) - start, np.uint8)
        self._file.read(data.data, [start], len(data))
        for piece in run:
            values = self._decoded(piece, data[piece.offset - start :][: piece.size])
            out[piece.place] = values[tuple(map(as_slice, piece.within))]
            self._last = {piece.chunk: values}

    def _decoded(self, piece: _Piece, data: Values) -> Values:
        if not self._array.has_own_filters:
            axes = zip(piece.chunk, self._array.storage_chunks, strict=True)
            return self._library.chunk(tuple(slice(i * k, (i + 1) * k) for i, k in axes), piece.offset, data)
        try:
            return self._array.decoded(data, piece.skipped)
        except ValueError as error:
            raise self._damaged(piece, str(error)) from None

    def _damaged(self, piece: _Piece, cause: str) -> FormatError:
        self.close()  # the chunks of a file that was rewritten only seem damaged
        start = tuple(map(int.__mul__, piece.chunk, self._array.storage_chunks))
        return FormatError(f"{self._array.label} is damaged or truncated, in the chunk at {start}: {cause}.")


def _end(run: list[_Piece]) -> int:
    return run[-1].offset + run[-1].size


def _runs(pieces: Iterable[_Piece], blob: Blob) -> Iterator[list[_Piece]]:
    """The pieces in groups whose chunks follow one another closely enough to be read at once.

    A gap is no longer than a chunk, or else each strip of columns would download all the chunks beside it.
    """
    run: list[_Piece] = []
    for piece in pieces:
        if run:
            gap, length = piece.offset - _end(run), piece.offset + piece.size - run[0].offset
            longest_gap = min(blob.max_gap, max(piece.size, Blob.max_gap))
            if not 0 <= gap <= longest_gap or length > blob.staging_bytes:
                yield run
                run = []
        run.append(piece)
    if run:
        yield run
