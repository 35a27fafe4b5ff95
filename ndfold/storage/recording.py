"""Keeping an array's results consistent, if its chunks are recorded only as computations come to need them.

All that has been read must have been in the store at one moment. The latest recording is such a moment
if the chunks that were used before it are looked at again after it. Every other read is of a chunk
that was recorded by then, and is compared with its record.
"""

from __future__ import annotations

from collections.abc import Collection
from threading import Lock
from typing import Protocol

from ndfold.ir.indexing import Box


class Recordable(Protocol):
    def note(self, boxes: Collection[Box]) -> bool: ...
    def note_ahead(self, boxes: Collection[Box], chunks: int) -> int: ...
    def confirm(self, boxes: Collection[Box]) -> int: ...


class Usage:
    """The boxes of one array that computations have been given."""

    def __init__(self) -> None:
        self._boxes, self._turn = set[Box](), Lock()
        self._confirmed = 0  # chunks, the last time
        self._is_in_doubt = False  # a recording failed, and may have left records that were not confirmed

    def add(self, array: Recordable, boxes: Collection[Box]) -> None:
        with self._turn:
            was_in_doubt, self._is_in_doubt = self._is_in_doubt, True
            if array.note(boxes) or was_in_doubt:
                # Each look back pays for as long a look ahead, so a loop over slices takes linear time.
                array.note_ahead(boxes, self._confirmed)
                self._confirmed = array.confirm(self._boxes)
            self._boxes.update(boxes)
            self._is_in_doubt = False
