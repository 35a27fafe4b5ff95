"""Moving tiles between a program's domain and stored arrays."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from ndfold.backends.memory_space import MemorySpace
from ndfold.devices import assign, on_device
from ndfold.ir.indexing import Box, IndexMap, Shape, as_slice, footprint, locate
from ndfold.storage.protocol import Handle, Values

SMALL_TILE = 2**12  # bytes


class StridedAddress(NamedTuple):
    """`start` is an address or, in an open `file`, an offset. `strides` are along the domain, in bytes."""

    file: int | None
    start: int
    strides: Shape


class TileAccess:
    """One array as a domain of some `shape` sees it through `index_map`."""

    def __init__(
        self, handle: Callable[[], Handle], index_map: IndexMap, shape: Shape, memory_space: MemorySpace
    ) -> None:
        self._handle, self._index_map, self._memory_space = handle, index_map, memory_space
        self._windowed = any(p.axis is not None and len(p.window) != shape[p.axis] for p in index_map)
        used = [axis_map.axis for axis_map in index_map if axis_map.axis is not None]
        self._to_stored = [sorted(used).index(a) for a in used]
        self._to_domain = [used.index(a) for a in sorted(used)]
        directions = [
            None if p.axis is None else slice(None, None, 1 if p.source.step > 0 else -1) for p in index_map
        ]
        in_domain = [slice(None) if axis in used else None for axis in range(len(shape))]
        # The trailing ... keeps a rank-0 result an array.
        self._add_stored, self._drop_stored = (*directions, ...), (*(d or 0 for d in directions), ...)
        self._add_domain, self._drop_domain = (*in_domain, ...), (*(d or 0 for d in in_domain), ...)

    @property
    def on_device(self) -> bool:
        return self._handle().on_device

    def view(self, box: Box) -> Values | None:
        """The stored values for `box`, with whatever strides they have, if they are in memory."""
        stored = footprint(self._index_map, box)
        view = self._handle().view(stored) if all(stored) else None
        return None if view is None else self._as_tile(view)

    def read(self, box: Box, spare: Values | None) -> Values:
        """The tile for `box`: the stored values themselves, if they lie as a tile does or have no `spare`."""
        if spare is None:
            view = self.view(box)
            assert view is not None
            return view
        if not spare.size:
            return spare
        if self._memory_space.on_device and not self.on_device:
            tile: Values = self._memory_space.upload(spare, partial(self._read, box))
            return tile
        return self._read(box, spare)

    def _read(self, box: Box, spare: Values) -> Values:
        part = spare
        if self._windowed:
            for axis, _, window in self._index_map:
                if axis is not None:
                    part = _within_zeros(part, axis, locate(box[axis], window))
            if not part.size:
                return spare
        handle, stored = self._handle(), footprint(self._index_map, box, self._windowed)
        view = handle.view(stored)
        if view is None:
            handle.read(stored, self.as_stored(part))
            return spare
        tile = self._as_tile(view)
        if part is spare and _is_tile(tile, on_device(spare)):
            return tile
        assign(part, tile)
        return spare

    def place(self, box: Box, gapless: bool = True) -> Values | None:
        """The memory that the tile for `box` belongs in, if that is laid out as a tile, or need not be."""
        tile = self.view(box)
        return tile if tile is not None and _is_tile(tile, self._memory_space.on_device, gapless) else None

    def address_of(self, box: Box) -> StridedAddress | None:
        """Where the values for `box` are, if in this process's memory or in a local file."""
        if self._windowed or not all(stored := footprint(self._index_map, box)):
            return None
        handle = self._handle()
        if (view := handle.view(stored)) is None:
            found: tuple[int | None, int, Shape] | None = handle.extent(stored)
        else:
            usable = not on_device(view) and view.flags.aligned and view.dtype.isnative
            found = (None, view.ctypes.data, view.strides) if usable else None
        if found is None:
            return None
        (file, start, steps), strides = found, [0] * len(box)
        for (axis, source, _), span, step in zip(self._index_map, stored, steps, strict=True):
            if axis is not None:
                strides[axis] = step if source.step > 0 else -step
                start += 0 if source.step > 0 else (len(span) - 1) * step
        return StridedAddress(file, start, tuple(strides))

    def write(self, box: Box, tile: Values) -> None:
        if tile.size:
            handle, stored = self._handle(), footprint(self._index_map, box)
            view = handle.view(stored)
            tile = self._memory_space.download(tile) if on_device(tile) and not handle.on_device else tile
            if view is None:
                handle.write(stored, self.as_stored(tile))
            else:
                assign(view, self.as_stored(tile))

    def as_stored(self, tile: Values) -> Values:
        return tile[self._drop_domain].transpose(self._to_stored)[self._add_stored]

    def _as_tile(self, stored: Values) -> Values:
        return stored[self._drop_stored].transpose(self._to_domain)[self._add_domain]


def write_all(box: Box, written: Sequence[tuple[TileAccess, Values]], memory_space: MemorySpace) -> None:
    """Write each tile. Small ones leave a device together, so that there is only one wait for it."""
    tiles = [tile for _, tile in written]
    if memory_space.on_device and len(written) > 1:
        small = [
            n
            for n, (access, tile) in enumerate(written)
            if 0 < tile.nbytes <= SMALL_TILE and not access.on_device
        ]
        for n, tile in zip(small, memory_space.download_all([tiles[n] for n in small]), strict=True):
            tiles[n] = tile
    for (access, _), tile in zip(written, tiles, strict=True):
        access.write(box, tile)


def _within_zeros(tile: Values, axis: int, inside: range) -> Values:
    """Some positions of a tile along an axis. All the others are set to 0."""
    before = [slice(None)] * axis
    is_one_run = len(inside) > 0 and inside.step == 1
    for outside in (slice(inside.start), slice(inside.stop, None)) if is_one_run else [slice(None)]:
        tile[(*before, outside)] = 0
    return tile[(*before, as_slice(inside))]


def _is_tile(values: Values, device: bool, gapless: bool = True) -> bool:
    if on_device(values) != device:
        return False
    return (values.flags.c_contiguous or not gapless) and (
        device or (values.flags.aligned and values.dtype.isnative)
    )
