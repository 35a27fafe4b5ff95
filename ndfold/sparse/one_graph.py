"""Sparse work in a Dask graph that other code will run, which cannot pause to look at the data."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ndfold.ir.indexing import MAX_SIZE
from ndfold.ir.node import Expr
from ndfold.sparse.recognizing import LARGEST_LISTED
from ndfold.sparse.rewriting import SparseRewriter
from ndfold.sparse.selecting import Computed
from ndfold.stages.sparse.stage import SparseStage
from ndfold.storage.protocol import Stored
from ndfold.storage.sparse.sources import Sparse


class OneGraphRewriter(SparseRewriter):
    """Tasks do all that the client would, so it takes more memory."""

    def ordered(self, array: Sparse) -> Sparse:
        # Where this process has sorted them, the entries may be in files that other machines cannot see.
        ready = array.already_ordered
        is_usable = ready is array or not self.planner.resources.remote
        return ready if ready is not None and is_usable else self._sort(array)

    def kept(self, computed: Computed) -> Sparse | None:
        self.refuse("One graph cannot join or reshape a sparse result.")  # so one task plans and runs it
        return computed

    def multiplies(self, left: Expr, right: Expr) -> bool:
        """A graph needs a bound on a product's entries, and any would be far too high."""
        if is_vast := left.shape[0] * right.shape[1] > LARGEST_LISTED:
            self.refuse("One graph cannot hold a sparse product.")
        return is_vast

    def streamed(self, stage: SparseStage) -> Sequence[Stored]:
        self.planner.stages.append(stage.unstreamed())
        if sparse := [each for each in stage.outputs if isinstance(each, Sparse)]:
            # Later stages are planned for their fill values, which depend on no entry.
            with np.errstate(all="ignore"):
                for output, empty in zip(sparse, stage.assemble(self.backend, [], iter(())), strict=True):
                    output.fill = empty.fill
        return stage.outputs

    @property
    def sorting_room(self) -> int:
        """Workers are sent all that another has sorted, so it must fit in their memory."""
        return MAX_SIZE if self.planner.resources.remote else super().sorting_room
