"""Groups of a sparse array, from its entries alone.

The entries are a vector, whose labels say which result each belongs to. A group's state is that of its
entries, merged with that of as many fill values as it has other elements.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ndfold.backends.numpy.evaluate import constant
from ndfold.forms.monoids import Monoid, counter
from ndfold.forms.segments import Labels, segmented
from ndfold.ir.dtypes import BOOL, I64
from ndfold.ir.functions import clip, equal
from ndfold.ir.indexing import IndexMap, Shape, axes_of, compose, dense_strides, identity
from ndfold.ir.node import Expr, broadcast, cast, const, scalar, where
from ndfold.ir.operations import indexed, positions, source
from ndfold.ir.ops import ELEMENTWISE, NUMBERS, Op
from ndfold.ir.program import Instruction, flatten
from ndfold.ir.rearranging import arrays_in, looked_up, reshape, with_leaves_changed
from ndfold.ir.rewriting import walk
from ndfold.storage.memory import InMemory
from ndfold.storage.sparse.sources import Ordered

_ALWAYS = const(True, BOOL)


def sparse_operand(monoid: Monoid, operands: Sequence[Expr]) -> Expr | None:
    """The sparse array, or view of one, of which the operands are a formula, if its entries are enough."""
    arrays = arrays_in(operands[:-1])
    if monoid.is_positional or len(arrays) != 1:
        return None
    # The state of the fill value is worked out now, so any other value in the formula must be a plain number.
    others = [x for x in walk(operands[:-1], lambda x: () if x in arrays else x.args) if x not in arrays]
    if any(x.op not in (*ELEMENTWISE, *NUMBERS) and (x.op is not Op.VIEW or x.args[0].shape) for x in others):
        return None
    array, seen = _seen(x := arrays[0])
    repeats = len(axes_of(seen)) < sum(n != 1 for n in x.shape)
    is_listed = isinstance(array, Ordered) and len(array.columns) > len(array.shape)  # a CSR file is not
    return x if is_listed and array.nnz and math.prod(x.shape) and not repeats else None


def _seen(x: Expr) -> tuple[Any, IndexMap]:
    """What lies beneath any views, and how they see it."""
    index_map = identity(x.shape)
    while x.op is Op.VIEW:
        x, index_map = x.args[0], compose(x.attr, index_map)
    return x.attr, index_map


def _entries(x: Expr) -> tuple[list[Expr], Expr, Expr]:
    """Each entry's coordinates in `x`, whether `x` has it at all, and its value."""
    array, seen = _seen(x)
    values = source(array.columns[-1])
    coords, is_inside = [broadcast(const(0, I64), values.shape)] * len(x.shape), _ALWAYS
    for column, length, (axis, span, _) in zip(array.columns, array.shape, seen, strict=False):
        place = cast(source(column), I64)
        if span != range(length):
            offset, step = place - scalar(span.start, I64), scalar(span.step, I64)
            place = offset if span.step == 1 else offset // step
            own = clip(place, 0, scalar(len(span) - 1, I64))
            place, is_inside = own, is_inside & equal(own * step, offset)
        if axis is not None:
            coords[axis] = place
    return coords, is_inside, values


def of_entries(monoid: Monoid, operands: Sequence[Expr], array: Expr, labels: Labels) -> Expr:
    """As `segmented`."""
    coords, is_inside, values = _entries(array)
    kept = [k for k in range(len(array.shape)) if k not in labels.axes]
    shape = (labels.groups, *(array.shape[k] for k in kept))
    vector = reshape(labels.values, (math.prod(labels.values.shape),))
    own = cast(looked_up(vector, _flat([coords[k] for k in labels.axes], labels.values.shape)), I64)
    places = where(is_inside & (own >= 0), _flat([own, *(coords[k] for k in kept)], shape), -1)
    by_place = Labels(places, (0,), math.prod(shape))

    def formula_of(x: Expr) -> list[Expr]:
        """The operands, with `x` in the sparse array's place."""

        def changed(leaf: Expr) -> Expr:
            return x if leaf is array else broadcast(leaf.args[0], x.shape)

        return [*with_leaves_changed(operands[:-1], [], changed), positions(x.shape)]

    def per_place(each: Monoid, given: Sequence[Expr]) -> Expr:
        return reshape(segmented(each, given, by_place), shape)

    counting, all_of = counter(values.shape[0]), [broadcast(_ALWAYS, values.shape), positions(values.shape)]
    state = [per_place(monoid.field(n), formula_of(values)) for n in range(len(monoid.identity))]
    flat = Labels(vector, (0,), labels.groups, labels.are_checked)
    sizes = segmented(
        counter(vector.shape[0]), [broadcast(_ALWAYS, vector.shape), positions(vector.shape)], flat
    )
    missing = indexed(sizes, (..., *[None] * len(kept))) - per_place(counting, all_of)

    fill = scalar(_seen(array)[0].fill, array.dtype)
    return monoid.finished(
        monoid.merged(state, _repeated(monoid, formula_of(fill), missing, vector.shape[0]))
    )


def _repeated(monoid: Monoid, operands: Sequence[Expr], counts: Expr, most: int) -> list[Expr]:
    """The states of so many equal elements. That of 2**n of them is merged in where a count has that bit."""

    def evaluated(instruction: Instruction, args: list[Any]) -> Any:
        return constant(instruction, args) if args else instruction.value

    powers = [flatten(monoid.lifted([*operands[:-1], const(0, I64)])).evaluate(evaluated)]
    for _ in range(1, most.bit_length()):
        last = powers[-1]
        powers.append([x for i, j, combine in monoid.factors for x in combine.call(last[i:j] * 2, evaluated)])
    bits, across = positions((len(powers),)), (..., *[None] * len(counts.shape))
    has_bit = ((counts >> indexed(bits, across)) & 1) > 0
    tables = [indexed(source(InMemory(np.array(each))), across) for each in zip(*powers, strict=True)]
    given = [broadcast(x, has_bit.shape) for x in (*tables, has_bit, const(0, I64))]
    together, of_states = (
        Labels(broadcast(const(0, I64), bits.shape), (0,), 1),
        monoid.of_states().with_mask(),
    )
    return [indexed(segmented(of_states.field(n), given, together), 0) for n in range(len(tables))]


def _flat(coords: Sequence[Expr], shape: Shape) -> Expr:
    terms = [x * scalar(stride, I64) for x, stride in zip(coords[:-1], dense_strides(shape), strict=False)]
    return sum(terms, coords[-1])
