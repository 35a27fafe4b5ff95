"""What the tasks of one pass share."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from ndfold.backends.site import HOST, Site
from ndfold.expr.dtypes import DType
from ndfold.expr.indexing import Picks, Shape
from ndfold.plan.passes import Routine
from ndfold.runtime.gate import Gate
from ndfold.settings import Settings
from ndfold.storage.protocol import Stored, Values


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
