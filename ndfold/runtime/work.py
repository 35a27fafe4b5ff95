"""What the tasks of one pass share."""

from __future__ import annotations

import pickle
from dataclasses import dataclass, fields
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import cloudpickle

from ndfold.backends.memory_space import HOST, MemorySpace
from ndfold.ir.dtypes import DType
from ndfold.ir.indexing import IndexMap, Shape
from ndfold.plan.passes import BlockProgram
from ndfold.runtime.limiter import TaskLimiter
from ndfold.settings import Settings
from ndfold.storage.protocol import Stored, Values

_SMALL = 2**18  # in bytes; a larger pass holds data, which should not outlive it


class Output(NamedTuple):
    """Where a product goes. With no `target`, the task returns its own piece of it."""

    index_map: IndexMap
    dtype: DType
    target: Stored | None
    on_device: bool = False  # the piece stays there

    @property
    def order(self) -> list[int]:
        """Its axes, slowest first, in the order that the pass walks them."""
        return sorted(range(len(self.index_map)), key=lambda k: self.index_map[k].axis or 0)

    def allocate(self, shape: Shape, memory_space: MemorySpace = HOST) -> Values:
        order, memory_space = self.order, memory_space if self.on_device else HOST
        empty: Values = memory_space.empty([shape[k] for k in order], self.dtype)
        return empty.transpose([order.index(k) for k in sorted(order)])


@dataclass(frozen=True, repr=False)
class Work:
    """What all tasks of a pass share. A source that is None comes to each task in pieces."""

    routine: BlockProgram
    sources: tuple[Stored | None, ...]
    direct: tuple[Output, ...]
    finished: tuple[Output, ...]
    limiter: TaskLimiter
    settings: Settings
    name: str  # of the pass
    frugal: bool  # not all threads fit in memory, so none keeps its workspace between tasks

    def __reduce__(self) -> tuple[Any, ...]:
        """The scheduler pickles it again for each task, and that task's worker would unpickle it."""
        return _unpacked, (self._packed,)

    @cached_property
    def _packed(self) -> bytes:
        return bytes(cloudpickle.dumps([getattr(self, field.name) for field in fields(self)]))


def _unpacked(packed: bytes) -> Work:
    return (_remembered if len(packed) < _SMALL else _remembered.__wrapped__)(packed)


@lru_cache(maxsize=16)
def _remembered(packed: bytes) -> Work:
    work = Work(*pickle.loads(packed))
    vars(work)["_packed"] = packed
    return work
