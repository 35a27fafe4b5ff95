"""What the tasks of one pass share."""

from __future__ import annotations

import pickle
from dataclasses import dataclass, fields
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import cloudpickle

from ndfold.backends.site import HOST, Site
from ndfold.expr.dtypes import DType
from ndfold.expr.indexing import Picks, Shape
from ndfold.plan.passes import Routine
from ndfold.runtime.gate import Gate
from ndfold.settings import Settings
from ndfold.storage.protocol import Stored, Values

_SMALL = 2**18  # in bytes; a larger pass holds data, which should not outlive it


class Output(NamedTuple):
    """Where a product goes. With no `target`, the task returns its own piece of it."""

    picks: Picks
    dtype: DType
    target: Stored | None
    on_device: bool = False  # the piece stays there

    @property
    def order(self) -> list[int]:
        """Its axes, slowest first, in the order that the pass walks them."""
        return sorted(range(len(self.picks)), key=lambda k: self.picks[k].axis or 0)

    def allocate(self, shape: Shape, site: Site = HOST) -> Values:
        order, site = self.order, site if self.on_device else HOST
        empty: Values = site.empty([shape[k] for k in order], self.dtype)
        return empty.transpose([order.index(k) for k in sorted(order)])


@dataclass(frozen=True, repr=False)
class Work:
    """What all tasks of a pass share. A source that is None comes to each task in pieces."""

    routine: Routine
    sources: tuple[Stored | None, ...]
    direct: tuple[Output, ...]
    finished: tuple[Output, ...]
    gate: Gate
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
