"""`groupby`, `rolling` and `cumulative`, with the checks of their arguments."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from ndfold.array.base import ArrayBase, ArrayLike, Axes, check_unpacking, expression
from ndfold.array.computing import computed
from ndfold.array.reductions import Reductions
from ndfold.array.slices import Slices
from ndfold.errors import Message, Parameter
from ndfold.execution.pinning import keep_values
from ndfold.forms.groups import Groups
from ndfold.forms.prefixes import Prefixes
from ndfold.forms.segments import out_of_range
from ndfold.forms.windows import SlidingWindows
from ndfold.ir.dtypes import is_exact
from ndfold.ir.indexing import MAX_SIZE, checked_axes, checked_axis
from ndfold.ir.node import Expr
from ndfold.ir.operations import source
from ndfold.ir.ops import Op
from ndfold.storage.memory import InMemory

FEW_LABELS = 2**22  # lazy labels that must be read for their largest are kept, if they are no more


def checked_count(value: Any, name: str, least: int = 1, most: int = MAX_SIZE) -> int:
    if isinstance(value, bool | np.bool_) or not isinstance(value, int | np.integer):
        raise TypeError(Message(Parameter(name), f" must be an integer, not {value!r:.80}."))
    if not least <= value <= most:
        bound = f"at least {least}" if value < least else f"at most {most:,}"
        raise ValueError(Message(Parameter(name), f" must be {bound}, not {value}."))
    return int(value)


class Forms(Reductions):
    def groupby(self, labels: ArrayLike, axis: Axes = 0, groups: int | None = None) -> Slices[Self]:
        """Group the elements by label. ``x.groupby(labels).mean()`` gives one mean for each group.

        Parameters
        ----------
        labels : array_like of int
            From 0, with -1 for an element that is in no group. It has the shape of the axes in `axis`.
        axis : int or tuple of int
            One axis of groups replaces these, at the place of the first.
        groups : int, optional
            By default the largest label plus one, for which lazy labels are read now.

        Examples
        --------
        >>> x = nf.asarray([[1.0, 2.0], [3.0, 4.0], [5.0, 9.0]])
        >>> x.groupby([1, 0, 1]).mean().compute()
        array([[3. , 4. ],
               [3. , 5.5]])
        """
        axes = checked_axes(axis, self.ndim)
        if not axes:
            raise ValueError(f"groupby needs at least one axis, and the array has shape {self.shape}.")
        groups = None if groups is None else checked_count(groups, "groups", 0)
        given = labels._expr if isinstance(labels, ArrayBase) else expression(labels, "labels", share=True)
        wanted = tuple(self.shape[k] for k in axes)
        if given.shape != wanted:
            problem = f" has shape {given.shape}, but the array has {wanted} along axis {axis}."
            raise ValueError(Message(Parameter("labels"), problem))
        if not is_exact(given.dtype) and 0 not in wanted:
            advice = "np.unique(keys, return_inverse=True) numbers any keys."
            raise TypeError(Message(Parameter("labels"), f" must be integers, not {given.dtype}. {advice}"))
        known, is_checked = None, True
        if _is_in_memory(given) and not isinstance(labels, ArrayBase):
            known = given.attr.values
        elif 0 in wanted:
            known = np.empty(wanted, int)
        elif groups is None:
            lazy = type(self)(given)
            check_unpacking(lazy)
            keep_values([given], [self._expr])
            if lazy.size <= FEW_LABELS:
                [known] = computed([lazy])
            else:
                groups = _count_of_groups(computed([lazy.min(), lazy.max()]), None)
        else:
            is_checked = False
        if known is not None:
            groups = _count_of_groups([known.min(), known.max()] if known.size else [0, -1], groups)
            known = known.astype(np.min_scalar_type(-groups - 1))
            known.flags.writeable = False  # so a plan may rely on which blocks have which labels
            given = source(InMemory(known))
        assert groups is not None
        form = Groups(self.shape, axes, given, groups, known, is_checked)
        return Slices(self, form, f"groupby(axis={axis}, groups={groups})")

    def rolling(
        self, window: int, axis: int = 0, center: bool = False, min_count: int | None = None
    ) -> Slices[Self]:
        """Sliding windows: ``x.rolling(3).mean()`` is the mean of each element and the two before it.

        A window's result depends on its own elements alone, and takes the same time whatever its length.

        Parameters
        ----------
        window : int
            How many elements it has.
        axis : int
        center : bool
            Put each element in the middle of its window or, if that is even, just after the middle.
        min_count : int, optional
            A window with fewer elements that count gives NaN. By default it is the window's length.
            Integer results become float64 unless it is 1.

        Examples
        --------
        >>> nf.asarray([1, 2, 6, 3]).rolling(2).max().compute()
        array([nan,  2.,  6.,  6.])
        """
        window, along = checked_count(window, "window", most=MAX_SIZE // 4), checked_axis(axis, self.ndim)
        least = window if min_count is None else checked_count(min_count, "min_count", most=window)
        before = window // 2 if center else window - 1
        form = SlidingWindows(self.shape, along, before, window - 1 - before, least)
        return Slices(self, form, f"rolling({window}, axis={axis})")

    def cumulative(self, axis: int = 0) -> Slices[Self]:
        """Running reductions: element i of ``x.cumulative().max()`` is the maximum of elements 0 to i.

        Examples
        --------
        >>> nf.asarray([2, 1, 5, 3]).cumulative().argmax().compute()
        array([0, 0, 2, 2])
        """
        return Slices(self, Prefixes(self.shape, checked_axis(axis, self.ndim)), f"cumulative(axis={axis})")


def _is_in_memory(x: Expr) -> bool:
    return x.op is Op.SOURCE and isinstance(x.attr, InMemory) and not x.attr.on_device


def _count_of_groups(extremes: Sequence[Any], groups: int | None) -> int:
    low, high = map(int, extremes)
    if low < -1 or (groups is not None and high >= groups):
        raise ValueError(out_of_range(f"One is {low if low < -1 else high}", groups))
    return checked_count(high + 1, "groups", 0) if groups is None else groups
