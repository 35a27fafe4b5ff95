"""Running a strip of like blocks, with their reads and merges, in one call that holds no GIL.

Along a strip, every address and file offset advances evenly. The kernels and the merge tree are
those of a block at a time, so no bit changes.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from time import perf_counter

import numpy as np

from ndfold.backends.machine import Buffer, Machine
from ndfold.backends.protocol import Batch
from ndfold.expr.indexing import Box
from ndfold.plan.splitter import halves
from ndfold.runtime.access import Access
from ndfold.runtime.meter import TALLY
from ndfold.runtime.work import Work
from ndfold.storage.protocol import Values

# Fewer blocks do not repay the set-up, and more would delay a cancellation.
SHORTEST, LONGEST = 4, 64


class Strips:
    def __init__(
        self,
        work: Work,
        batch: Batch,
        fold: Machine,
        reads: Sequence[Access],
        outputs: Sequence[Access],
    ) -> None:
        self._routine, self._gate, self._batch, self._fold = work.routine, work.gate, batch, fold
        self._reads, self._outputs = reads, outputs
        self.possible = True  # until one is refused, as the others would then be

    def run(self, blocks: Box, merge: Machine | None = None, free: Sequence[Buffer] = ()) -> int | None:
        """Give the place in `free` of the blocks' merged state, or None to have them run one by one."""
        long = [axis for axis, span in enumerate(blocks) if len(span) > 1]
        if not self.possible or len(long) != 1 or not SHORTEST <= len(blocks[long[0]]) <= LONGEST:
            return None
        [axis], whole, start = long, self._routine.elements(blocks), perf_counter()
        count, length = len(blocks[axis]), self._routine.block[axis]
        if len(whole[axis]) != count * length:
            return None
        first = (*whole[:axis], whole[axis][:length], *whole[axis + 1 :])
        self.possible = False
        places = [output.line(whole, axis, length) for output in self._outputs]
        folds = self._fold.recorded(
            first, axis, count, places, lambda n, spare: self._reads[n].line(whole, axis, length, spare)
        )
        if folds is None:
            return None
        calls, result = folds.calls.reshape(count, -1, 2), 0
        if merge is not None:
            merges = merge.recorded(first, axis, count - 1, [], None)
            if merges is None:
                return None
            into, joined, order, result = _tree(count, calls.shape[1], len(merges.calls) // (count - 1))
            addresses = np.array([buffer.address for buffer in free])
            folds.states[:, 0], merges.states[:] = addresses[into], addresses[joined]
            calls = np.concatenate([folds.calls, merges.calls])[order]
        self._gate.check()
        self._batch(calls)
        failures, nanoseconds = folds.status
        if failures:  # read again, in the way that says what is wrong
            return None
        self.possible, counts = True, TALLY.counts
        counts.bytes_read += folds.bytes_read
        counts.read_seconds += nanoseconds / 1e9
        counts.kernel_seconds += perf_counter() - start - nanoseconds / 1e9
        return result


@lru_cache(maxsize=256)
def _tree(count: int, fold_calls: int, merge_calls: int) -> tuple[Values, Values, Values, int]:
    """Each block's buffer, each merge's three, the order of all their calls, and the root's buffer."""
    free, into = list(range(count + 1))[::-1], list[int]()
    joined, order = list[tuple[int, int, int]](), list[int]()

    def state_of(span: Box) -> int:
        if not (children := halves(span, frozenset({0}))):
            order.extend(range(len(into) * fold_calls, (len(into) + 1) * fold_calls))
            into.append(free.pop())
            return into[-1]
        a, b = map(state_of, children)
        first = count * fold_calls + len(joined) * merge_calls
        order.extend(range(first, first + merge_calls))
        joined.append((free.pop(), a, b))
        free.extend([a, b])
        return joined[-1][0]

    root = state_of((range(count),))
    return np.array(into), np.array(joined), np.array(order), root
