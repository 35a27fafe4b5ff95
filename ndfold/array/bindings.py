"""A binding is an array's current expression. Expressions never change, so a write binds a new one.

A view is bound through its parent, as NumPy's views share memory: it shows the parent's
present expression, and a write to it rebinds the parent.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from weakref import ref

import numpy as np
from numpy.lib.stride_tricks import as_strided

from ndfold.ir.dtypes import F64
from ndfold.ir.functions import components
from ndfold.ir.indexing import MAX_SIZE, IndexMap, Shape, compose, dense_strides, identity, subscript
from ndfold.ir.node import Expr, Operand, cast, coerce, from_parts, imag, real, view
from ndfold.ir.operations import fitted, squeeze, transpose
from ndfold.ir.ops import Op
from ndfold.ir.rearranging import reshape
from ndfold.sparse.assigning import assigned

Strides = tuple[int, ...]


class SliceCopy(NamedTuple):
    """An assignment of one slice of an array to another, with the root's expression before and after it."""

    source: IndexMap
    target: IndexMap
    before: ref[Expr]
    after: ref[Expr]


class Binding:
    """The expression of an array that is not a view."""

    __slots__ = ("expr", "last_copy")

    def __init__(self, expr: Expr) -> None:
        self.expr = expr
        self.last_copy: SliceCopy | None = None

    def current(self) -> Expr:
        return self.expr

    def rebind(self, expr: Expr) -> None:
        """Replace the expression with `expr`, which has the same shape and dtype."""
        self.expr = expr

    def assign(self, key: Any, value: Operand) -> None:
        self.rebind(assigned(self.current(), key, value))

    def sliced(self, index_map: IndexMap, shape: Shape) -> SliceView:
        return SliceView(self, index_map, shape)

    def strides(self) -> Strides:
        """The strides, in elements, that NumPy would have if the base array were in C order."""
        return dense_strides(self.expr.shape)

    def reshaped_strides(self, shape: Shape) -> Strides | None:
        """The strides after a reshape, or None where NumPy would copy."""
        if max(map(abs, self.strides()), default=0) > MAX_SIZE or math.prod(shape) > MAX_SIZE:
            return None
        unread = as_strided(np.empty(1, np.int8), self.expr.shape, self.strides())
        try:
            return unread.reshape(shape, copy=False).strides
        except ValueError:
            return None


class View(Binding):
    """A view, whose `expr` is valid while the root's is `root_expr`. No method recurses, so views nest."""

    __slots__ = ("parent", "root", "root_expr")

    def __init__(self, parent: Binding, expr: Expr) -> None:
        super().__init__(expr)
        self.parent = parent
        self.root: Binding = parent.root if isinstance(parent, View) else parent
        self.root_expr = self.root.expr

    def from_parent(self, whole: Expr) -> Expr:
        """The view's expression, given that its parent's is `whole`."""
        raise NotImplementedError

    def to_parent(self, whole: Expr, new: Expr) -> Expr:
        """The parent's expression once the view is `new`."""
        raise NotImplementedError

    def current(self) -> Expr:
        stale: list[View] = []
        each: Binding = self
        while isinstance(each, View) and each.root_expr is not self.root.expr:
            stale.append(each)
            each = each.parent
        for each in reversed(stale):
            each.expr, each.root_expr = each.from_parent(each.parent.expr), self.root.expr
        return self.expr

    def rebind(self, expr: Expr) -> None:
        changed: list[tuple[View, Expr]] = []
        each: Binding = self
        while isinstance(each, View):
            changed.append((each, expr))
            expr = each.to_parent(each.parent.current(), expr)
            each = each.parent
        self.root.expr = expr
        for each, new in changed:  # so that these views need not be derived from the root again
            each.expr, each.root_expr = new, expr


class SliceView(View):
    """Slices and transposes. Any number of them in a row compose into one index map."""

    __slots__ = ("index_map",)

    def __init__(self, parent: Binding, index_map: IndexMap, shape: Shape) -> None:
        super().__init__(parent, view(parent.current(), index_map, shape))
        self.index_map = index_map

    def from_parent(self, whole: Expr) -> Expr:
        return view(whole, self.index_map, self.expr.shape)

    def to_parent(self, whole: Expr, new: Expr) -> Expr:
        if not math.prod(new.shape):
            return whole
        if new.shape == whole.shape and self.index_map == identity(whole.shape):
            return new
        # As a subscript of the parent, whose axes come in the parent's order.
        key = tuple(
            span[0] if axis is None else slice(span.start, span.stop if span.stop >= 0 else None, span.step)
            for axis, span, _ in self.index_map
        )
        axes = [axis_map.axis for axis_map in self.index_map if axis_map.axis is not None]
        new = squeeze(new, [axis for axis in range(len(new.shape)) if axis not in axes])
        return assigned(whole, key, transpose(new, [sorted(axes).index(axis) for axis in axes]))

    def assign(self, key: Any, value: Operand) -> None:
        part = self.sliced(*subscript(key, self.expr.shape))
        part.rebind(fitted(coerce(value, self.expr.dtype, Op.SCALAR), part.expr.shape))

    def sliced(self, index_map: IndexMap, shape: Shape) -> SliceView:
        return SliceView(self.parent, compose(self.index_map, index_map), shape)

    def is_same(self, other: Binding) -> bool:
        return (
            isinstance(other, SliceView)
            and other.parent is self.parent
            and (other.index_map, other.expr.shape) == (self.index_map, self.expr.shape)
        )

    @contextmanager
    def refusing_a_swap(self, value: Binding) -> Iterator[None]:
        """Wrap the assignment of `value` to this view, and refuse it if it ends ``a, b = b, a``.

        The first half of such a swap overwrites what the second would save, so it is undone too.
        NumPy's `shuffle` swaps like that in any array but its own.
        """
        if not isinstance(value, SliceView) or value.parent is not self.parent:
            yield
            return
        before = self.root.expr
        first_half = SliceCopy(self.index_map, value.index_map, ref(value.root_expr), ref(before))
        if value.root_expr is not before and self.parent.last_copy == first_half:
            self.root.expr = value.root_expr
            raise ValueError(
                "Swapping two slices would lose one, because they are views. The array is unchanged. "
                "To swap, write x[[i, j]] = x[[j, i]]. To shuffle, write x = x[rng.permutation(len(x))]."
            )
        yield
        self.parent.last_copy = SliceCopy(value.index_map, self.index_map, ref(before), ref(self.root.expr))

    def strides(self) -> Strides:
        found = [0] * len(self.expr.shape)
        for (axis, span, _), stride in zip(self.index_map, self.parent.strides(), strict=True):
            if axis is not None:
                found[axis] = stride * span.step
        return tuple(found)


class Reshaped(View):
    """A reshape. Any number of them in a row collapse into one."""

    __slots__ = ("_strides",)

    def __init__(self, parent: Binding, shape: Shape, strides: Strides) -> None:
        expr = reshape(parent.current(), shape)
        super().__init__(parent.parent if isinstance(parent, Reshaped) else parent, expr)
        self._strides = strides

    def from_parent(self, whole: Expr) -> Expr:
        return reshape(whole, self.expr.shape)

    def to_parent(self, whole: Expr, new: Expr) -> Expr:
        return reshape(new, whole.shape)

    def strides(self) -> Strides:
        return self._strides


class ComplexPart(View):
    """The real part (`number` 0) or the imaginary part (`number` 1) of a complex array."""

    __slots__ = ("_number",)

    def __init__(self, parent: Binding, number: int) -> None:
        self._number = number
        super().__init__(parent, self.from_parent(parent.current()))

    def from_parent(self, whole: Expr) -> Expr:
        return (real, imag)[self._number](whole)

    def to_parent(self, whole: Expr, new: Expr) -> Expr:
        parts = components(whole)
        parts[self._number] = cast(new, F64)
        return cast(from_parts(*parts), whole.dtype)

    def strides(self) -> Strides:
        return tuple(2 * stride for stride in self.parent.strides())
