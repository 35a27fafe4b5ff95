"""Groups as rows of equal length, for a reduction that has no monoid and needs each group's elements at once.

Groups of about one size share a bucket, which lists their positions and pads the shorter ones.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ndfold.forms.blocks import CHUNKED_BLOCK, in_blocks
from ndfold.forms.groups import Groups
from ndfold.forms.runs import positions_along, sliced
from ndfold.ir.attributes import Positions, Regroup
from ndfold.ir.node import Expr, broadcast
from ndfold.ir.operations import indexed, source, transpose
from ndfold.ir.rearranging import concat, materialized, take
from ndfold.ir.regrouping import regrouped
from ndfold.plan.layout import Layouts
from ndfold.reductions.order import no_value
from ndfold.storage.memory import InMemory

PADDING = 1.5  # a bucket has at most so many places for each element, so there are few buckets
BYTES_PER_LABEL, BYTES_PER_GROUP = 48, 64  # the most that it takes to make the lists

# Takes axes, values and a mask. Its result lacks those axes, and has one more at the end.
Reduce = Callable[[tuple[int, ...], Expr, Expr | None], Expr]


def in_buckets(form: Groups, labels: NDArray[Any], x: Expr, where: Expr | None, reduce: Reduce) -> Expr:
    """What `reduce` makes of each group. An empty one has `no_value`."""
    place, labels = form.place, labels.transpose(np.argsort(form.axes)).ravel()
    kept = [k for k in range(len(form.shape)) if k not in form.axes]
    order = [*kept[:place], *sorted(form.axes), *kept[place:]]
    old = tuple(form.shape[k] for k in sorted(form.axes))
    members, starts, sizes = _members(labels, form.groups)
    is_chunked = math.prod(Layouts().of(x).storage_chunks) > 1
    parts, rows, count = [], np.full(form.groups, -1), 0
    for groups in _buckets(sizes):
        size = sizes[groups, None]
        width = max(int(size.max()), 1)
        # A short group repeats its last element, which is being read anyway.
        listed = members[starts[groups, None] + np.minimum(np.arange(width), size - 1)]
        how = Regroup(place, old, listed.shape, Positions(listed))
        taken = regrouped(transpose(x, order), how)
        mask = None if where is None else regrouped(transpose(where, order), how)
        if size.min() < width:
            limit = indexed(source(InMemory(size)), (..., *[None] * (len(kept) - place)))
            exists = positions_along(taken.shape, place + 1) < limit
            mask = exists if mask is None else mask & exists
        if is_chunked and width <= CHUNKED_BLOCK:  # any chunk may hold any group, so a block has all it can
            taken = in_blocks(taken, place + 1, also=place)
        parts.append(reduce((place + 1,), taken, mask))
        rows[groups], count = np.arange(count, count + len(groups)), count + len(groups)
    if len(parts) == 1 and count == form.groups:
        return parts[0]
    empty = broadcast(no_value(parts[0].dtype), sliced(parts[0], place, 0, 1).shape)
    made = [materialized(each) for each in parts]
    return take(concat([*made, empty], place), rows % (count + 1), place)


def _members(labels: NDArray[Any], groups: int) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
    """The positions in the order of their labels; where each group starts among those; and its size."""
    bits = len(labels).bit_length()
    packed = labels.astype(np.int64) << bits | np.arange(len(labels))  # far quicker than a stable argsort
    packed.sort()
    edges = np.searchsorted(packed, np.arange(groups + 1) << bits)
    packed &= (1 << bits) - 1
    return packed, edges[:-1], np.diff(edges)


def _buckets(sizes: NDArray[Any]) -> Iterator[NDArray[Any]]:
    """The groups of each bucket. Empty ones are in none, unless all are empty."""
    left = np.sort(sizes[sizes > 0])[::-1]
    if not len(left):
        yield np.arange(len(sizes))
    while len(left):
        fits = left[0] * np.arange(1, len(left) + 1) <= PADDING * np.cumsum(left)
        smallest = left[np.flatnonzero(fits & np.r_[left[1:] < left[:-1], True])[-1]]
        yield np.flatnonzero((sizes >= smallest) & (sizes <= left[0]))
        left = left[left < smallest]
