"""Exact quantiles, and the best few values."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from ndfold.array.base import ArrayBase, ArrayLike, ArrayT, Axis, expression
from ndfold.array.labels import counts_digits, known_labels, with_checked_labels
from ndfold.array.reductions import mask_of
from ndfold.errors import Message, Parameter
from ndfold.forms.best import best
from ndfold.forms.blocks import with_slices_together
from ndfold.forms.buckets import in_buckets
from ndfold.forms.digits import neighbours_by_digits
from ndfold.forms.groups import Groups
from ndfold.forms.prefixes import Prefixes
from ndfold.forms.sorting import sort
from ndfold.forms.window_quantiles import view_quantiles, window_quantiles
from ndfold.forms.windows import SlidingWindows
from ndfold.interop.intake import numpy_array
from ndfold.ir import dtypes, node
from ndfold.ir.dtypes import F64, DType
from ndfold.ir.functions import equal, isfinite, isnan
from ndfold.ir.indexing import MAX_SIZE, Shape, checked_axes, checked_axis, volume
from ndfold.ir.node import Expr, apply, broadcast, cast, scalar
from ndfold.ir.operations import indexed, squeeze, transpose
from ndfold.ir.ops import Op
from ndfold.ir.rearranging import concat, reshape
from ndfold.ir.rewriting import substituted
from ndfold.plan.domain import LARGE_BLOCK
from ndfold.plan.layout import Layouts
from ndfold.plan.resident import is_on_device
from ndfold.reductions import order
from ndfold.reductions.apply import Form, included, reduced
from ndfold.reductions.quantile_methods import METHODS, position_of, rank_of
from ndfold.reductions.sums import Sum
from ndfold.sparse.recognizing import looks_sparse

MAX_QUANTILES = 2**14  # in one call; each has bins of its own
_BINS = 2**19  # how many bins one block counts in, over all its slices and ranks
_WIDEST_DIGIT, _MOST_READS = 16, 3
_LONGEST_SELECTED = 2 * LARGE_BLOCK  # a slice that one block holds
_LARGEST_SORTED = 2**33  # elements; more reads of a larger array cost less than its copies on disk
_RUN = 128  # how many slices a block takes, where they are adjacent in memory


def _with_axes(x: Expr, count: int) -> Expr:
    return indexed(x, (..., *[None] * count))


def _listed(q: Any) -> Expr:
    """The fractions `q` as a vector. A single one is a scalar, so equal calls give one expression."""
    return broadcast(scalar(q[0], F64), (1,)) if len(q) == 1 else expression(q)


def _found(x: Expr, mask: Expr | None, axes: tuple[int, ...], how: Any, added: int, *given: Expr) -> Expr:
    masked = None if mask is None else _with_axes(mask, added)
    return reduced(how, [_with_axes(x, added), *given], masked, axes, keepdims=True)


def _selected(
    x: Expr, mask: Expr | None, axes: tuple[int, ...], fractions: Expr, method: str
) -> tuple[Expr, Expr, Expr]:
    """From slices that a block holds whole."""

    def together(array: Expr) -> Expr:
        return array if looks_sparse(x) else with_slices_together(array, axes, volume(x.shape, axes))

    values = together(x)
    if mask is not None:
        mask = together(substituted([mask], {x: values})[0])
    low, high, count = (
        _found(values, mask, axes, order.Select(each, method), 1, fractions)
        for each in ("low", "high", "count")
    )
    return order.value_of(low, x.dtype), order.value_of(high, x.dtype), count


def _from_sorted(
    x: Expr, mask: Expr | None, axes: tuple[int, ...], fractions: Expr, method: str
) -> tuple[Expr, Expr, Expr]:
    """From one sort of each slice."""
    kept = [k for k in range(len(x.shape)) if k not in axes]
    keys = transpose(order.masked_key(x, mask), [*kept, *axes])
    keys = sort(reshape(keys, (*keys.shape[: len(kept)], volume(x.shape, axes))), len(kept))
    counted = broadcast(node.const(True, dtypes.BOOL) if mask is None else mask, x.shape)
    count, nans = (
        _with_axes(reduced(Sum(), [c], None, axes, True), 1) for c in (counted, counted & isnan(x))
    )
    ranks = concat([rank_of(method, fractions, upper, count) for upper in (0, 1)], len(x.shape))
    listed = reshape(ranks, (*keys.shape[:-1], 1, ranks.shape[-1]))
    found = reduced(order.TakeAlongAxis(), [_with_axes(keys, 1), listed], None, len(kept), keepdims=False)
    found, n = order.value_of(reshape(found, ranks.shape), x.dtype), fractions.shape[0]
    return indexed(found, np.s_[..., :n]), indexed(found, np.s_[..., n:]), node.where(nans > 0, 0, count)


def _neighbours(
    x: Expr, mask: Expr | None, axes: tuple[int, ...], q: Any, method: str
) -> tuple[Expr, Expr, Expr]:
    """The values below and above each quantile, along a new last axis, and how many count."""
    fractions, length = _listed(q), volume(x.shape, axes)
    layout, kept = Layouts().of(x), [k for k in range(len(x.shape)) if k not in axes]
    slowest = max((layout.strides[k] for k in axes if x.shape[k] > 1), default=0)
    beside = min(volume(x.shape, [k for k in kept if 0 < layout.strides[k] < slowest]), _RUN)
    spanned = (min(layout.storage_chunks[k], layout.chunks[k] or x.shape[k], x.shape[k]) for k in kept)
    together = max(beside, math.prod(spanned))
    is_split = any((layout.chunks[k] or x.shape[k]) < x.shape[k] for k in axes)
    left, first = order.key_bits(x.dtype), None
    widest = min(max((_BINS // (together * 2 * len(q))).bit_length() - 1, 4), _WIDEST_DIGIT)
    is_quick = widest == _WIDEST_DIGIT or left <= _MOST_READS * widest

    fits = length <= _LONGEST_SELECTED
    if looks_sparse(x):  # an exchange would visit every element
        counts = not fits
    elif not fits and math.prod(x.shape) > _LARGEST_SORTED:
        counts = True
    elif is_on_device([x]):  # the other ways would take it off its device
        counts = is_split or length * together > _LONGEST_SELECTED
    else:
        counts = is_quick and (is_split or not fits)
    if not counts:
        return (_selected if fits else _from_sorted)(x, mask, axes, fractions, method)

    found = partial(_found, x, mask, axes)
    state = [expression(each[:, None]) for each in (np.tile(q, 2), np.repeat([0, 1], len(q)))]
    for passes in range(-(-left // widest), 0, -1):
        bits = -(-left // passes)
        left -= bits
        given = [broadcast(each, (*each.shape[:-1], 2**bits)) for each in state]
        if first is None:
            *state, first = (
                found(order.FirstDigit(w, method, left), 2, *given) for w in ("key", "rank", "count")
            )
        else:
            state = [found(order.NextDigit(w, method, left, bits), 2, *given) for w in ("key", "rank")]
    assert first is not None
    low, high = (
        order.value_of(indexed(state[0], np.s_[..., n : n + len(q), 0]), x.dtype) for n in (0, len(q))
    )
    return low, high, indexed(first, np.s_[..., :1, 0])


def _between(low: Expr, high: Expr, part: Expr, dtype: DType) -> Expr:
    """NumPy's interpolation to the bit, except where that overflows or makes NaN of an infinity."""
    gap = cast(high - low if low.dtype.kind == "f" else cast(high, F64) - cast(low, F64), dtype)
    low, high, near, far = (cast(each, dtype) for each in (low, high, part, 1 - part))
    usual = node.where(part < 0.5, low + gap * near, high - gap * far)
    return node.where(equal(part, 0), low, node.where(isfinite(gap), usual, low * far + high * near))


def _interpolated(
    low: Expr, high: Expr, count: Expr, fractions: Expr, dtype: DType, name: str, method: str
) -> Expr:
    """The quantiles of `count` values, from the two values beside each."""
    position = position_of(method, fractions, count)
    part = position - apply(Op.FLOOR, position)
    if METHODS[method].picks:
        value = cast(low, dtype)
    elif name == "median":  # NumPy takes the mean of the two
        low, high = cast(low, dtype), cast(high, dtype)
        mean = node.where(isfinite(low + high), (low + high) / 2, low / 2 + high / 2)
        value = node.where(equal(part, 0), low, mean)
    else:
        value = _between(low, high, part, dtype)
    return node.where(count > 0, value, order.no_value(dtype))


def checked_fractions(q: Any, dtype: DType, name: str) -> NDArray[Any]:
    """`q` as an array, if values of this dtype have such quantiles."""
    fractions = numpy_array(q, "q")
    if dtype.kind == "c":
        raise TypeError(f"{name} is not defined for {dtype}. Take the real part or the magnitude first.")
    if fractions.dtype.kind not in "biuf" or not ((fractions >= 0) & (fractions <= 1)).all():
        raise ValueError(f"q must be between 0 and 1, not {q!r:.80}. Divide a percentile by 100.")
    if fractions.size > MAX_QUANTILES:
        raise ValueError(f"q has {fractions.size:,} values, and the limit is {MAX_QUANTILES:,}.")
    return fractions


def _quantiles(
    data: ArrayT,
    q: Any,
    axis: Axis | Form,
    keepdims: bool,
    where: ArrayLike,
    skipna: bool,
    name: str,
    method: str,
) -> ArrayT:
    x, fractions = data._expr, checked_fractions(q, data.dtype, name)
    if not isinstance(method, str) or method not in METHODS:
        raise ValueError(f"method must be one of {', '.join(METHODS)}, not {method!r:.80}.")
    axis = SlidingWindows(x.shape, axis.axis, MAX_SIZE, 0, 1) if isinstance(axis, Prefixes) else axis
    dtype, listed = dtypes.floating(x.dtype), fractions.astype(F64).ravel()
    if METHODS[method].picks:  # as for a maximum, integers stay integers unless a window is to be NaN
        dtype = dtype if isinstance(axis, SlidingWindows) and axis.min_count != 1 else x.dtype
    elif type(q) not in (int, float):
        dtype = np.result_type(dtype, fractions)
    chosen = mask_of([x], where, False)
    interpolate = partial(_interpolated, dtype=dtype, name=name, method=method)

    def along(axes: tuple[int, ...], values: Expr, mask: Expr | None) -> Expr:
        mask = included([values], mask, skipna)
        found = view_quantiles(values, mask, axes, _listed(listed), method, interpolate)
        if found is None:
            found = interpolate(*_neighbours(values, mask, axes, listed, method), _listed(listed))
        return squeeze(found, axes)

    shape = _shape_of_result(x.shape, axis, keepdims)
    if not math.prod(x.shape) or not math.prod(shape) or not listed.size:
        value = broadcast(order.no_value(dtype), (*shape, listed.size))
    elif isinstance(axis, Groups):
        form = with_checked_labels(axis)
        if counts_digits(form, len(listed)):
            low, high, count = neighbours_by_digits(
                form, x, included([x], chosen, skipna), listed.tolist(), method
            )
            value = interpolate(low, high, count, _listed(listed))
        else:
            value = in_buckets(form, known_labels(data, form), x, chosen, along)
    elif isinstance(axis, SlidingWindows):
        value = window_quantiles(axis, x, included([x], chosen, skipna), _listed(listed), method, interpolate)
    else:
        value = along(tuple(sorted(checked_axes(axis, len(x.shape)))), x, chosen)
    rank = len(value.shape) - 1
    value = reshape(transpose(value, [rank, *range(rank)]), (*fractions.shape, *shape))
    may_be_empty = chosen is not None or isinstance(axis, Groups) or not math.prod(x.shape)
    if dtypes.is_exact(dtype) and may_be_empty and all(value.shape):
        counted = broadcast(node.const(True, dtypes.BOOL) if chosen is None else chosen, x.shape)
        is_filled = broadcast(reduced(Sum(), [counted], None, axis, keepdims) > 0, value.shape)
        problem = f"A {name} of no {dtype} values has no value. Convert them to floats, and it is NaN."
        value = node.require(is_filled, value, ValueError, problem)
    return type(data)(value)


def _shape_of_result(shape: Shape, axis: Axis | Form, keepdims: bool) -> Shape:
    if isinstance(axis, Groups):
        kept = [n for k, n in enumerate(shape) if k not in axis.axes]
        return (*kept[: axis.place], axis.groups, *kept[axis.place :])
    axes = () if isinstance(axis, Form) else checked_axes(axis, len(shape))
    return tuple(1 if k in axes else n for k, n in enumerate(shape) if keepdims or k not in axes)


class Order(ArrayBase):
    def quantile(
        self,
        q: float | Sequence[float] | ArrayLike,
        axis: Axis = None,
        *,
        method: str = "linear",
        keepdims: bool = False,
        where: ArrayLike = None,
        skipna: bool = False,
    ) -> Self:
        """Exact quantiles, in memory that does not grow with the data.

        Parameters
        ----------
        x : array_like
        q : float or array_like of float
            From 0 to 1. Its axes come first in the result.
        axis : None, int or tuple of int
        method : str
            Any of `numpy.quantile`'s, such as "nearest" or "median_unbiased". Those that take one of the
            values keep the dtype, so an empty slice of integers raises `ValueError`.
        keepdims : bool
        where : array_like of bool, optional
            Which elements count. A slice with none gives NaN.
        skipna : bool
            Leave out NaN, which otherwise propagates.

        Examples
        --------
        >>> nf.quantile(nf.arange(101), [0.25, 0.995]).compute()
        array([25. , 99.5])
        """
        return _quantiles(self, q, axis, keepdims, where, skipna, "quantile", method)

    def median(
        self, axis: Axis = None, *, keepdims: bool = False, where: ArrayLike = None, skipna: bool = False
    ) -> Self:
        """The exact median. The parameters mean what they do for `quantile`.

        Examples
        --------
        >>> nf.median([1, 2, 900, 3, 4, 5, 6, 7, 8]).compute()
        np.float64(5.0)
        """
        return _quantiles(self, 0.5, axis, keepdims, where, skipna, "median", "linear")

    def top_k(self, k: int, axis: int | None = -1, largest: bool = True) -> tuple[Self, Self]:
        """The `k` largest or smallest values along `axis`, best first, and their positions.

        Ties go to the lowest position, and NaN comes after every number. Compute the two together,
        and they take one read. With ``axis=None``, positions are flat.

        Examples
        --------
        >>> nf.compute(*nf.top_k([3.0, np.nan, 7.0, 3.0], 2))
        (array([7., 3.]), array([2, 0]))
        """
        data, k = self._expr, operator.index(k)
        if axis is None:
            data, axis = reshape(data, (math.prod(data.shape),)), 0
        axis = checked_axis(axis, len(data.shape))
        if not 0 <= k <= data.shape[axis]:
            raise ValueError(
                Message(
                    Parameter("k"),
                    f" must be from 0 to {data.shape[axis]}, the length of axis {axis}, not {k}.",
                )
            )
        values, places = best(data, k, axis, bool(largest))
        return type(self)(values), type(self)(places)
