"""What the tasks of one map-reduce stage share."""

from __future__ import annotations

import pickle
from dataclasses import dataclass, fields
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import cloudpickle

from ndfold.ir.indexing import IndexMap
from ndfold.runtime.context import TaskContext
from ndfold.runtime.partitions import PieceFormat
from ndfold.stages.blocks import BlockProgram
from ndfold.storage.protocol import Stored

_SMALL = 2**18  # in bytes; a larger spec holds data, which should not outlive its stage


class Sink(NamedTuple):
    """Where a task puts one output. With no `target`, it returns its own piece."""

    index_map: IndexMap
    piece: PieceFormat
    target: Stored | None
    spills: bool  # it returns the piece in a temporary file


@dataclass(frozen=True, repr=False)
class TaskSpec:
    """A source that is None comes to each task in pieces."""

    program: BlockProgram
    sources: tuple[Stored | None, ...]
    direct: tuple[Sink, ...]
    finished: tuple[Sink, ...]
    context: TaskContext
    virtual_bytes: int  # what its virtual sources take from its backend's workspace
    read_ahead: int  # the bytes that a task may hold of what it will read from servers

    def __reduce__(self) -> tuple[Any, ...]:
        """The scheduler pickles it again for each task, and that task's worker would unpickle it."""
        return _unpacked, (self._packed,)

    @cached_property
    def _packed(self) -> bytes:
        return bytes(cloudpickle.dumps([getattr(self, field.name) for field in fields(self)]))


def _unpacked(packed: bytes) -> TaskSpec:
    return (_remembered if len(packed) < _SMALL else _remembered.__wrapped__)(packed)


@lru_cache(maxsize=16)
def _remembered(packed: bytes) -> TaskSpec:
    spec = TaskSpec(*pickle.loads(packed))
    vars(spec)["_packed"] = packed
    return spec
