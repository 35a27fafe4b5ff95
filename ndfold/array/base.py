"""What every method of `Array` builds on: an array's state, and the conversion of arguments.

The mixins cannot import `Array`, which inherits from them. They make results with ``type(self)``, and a
function that has no array at hand is given the class as `kind`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Never, Self, TypeVar

import numpy as np

from ndfold.array.bindings import Binding
from ndfold.errors import ImplicitComputeError
from ndfold.execution import buffers
from ndfold.interop import intake
from ndfold.ir.dtypes import DType
from ndfold.ir.indexing import Shape
from ndfold.ir.node import Expr, Operand, cast
from ndfold.ir.operations import definite
from ndfold.settings import Settings

ArrayLike = Any  # an Array, or what `numpy.asarray` takes
ArrayT = TypeVar("ArrayT", bound="ArrayBase")
Axes = int | Sequence[int]
Axis = int | tuple[int, ...] | None
Chunks = int | Sequence[int | None] | None
ShapeLike = int | Sequence[int]

if TYPE_CHECKING:
    import typing_extensions

    Out = typing_extensions.TypeVar("Out", default=Never)  # the type of ``out=``, if one is given
else:
    Out = TypeVar("Out")


class ArrayBase:
    def __init__(self, expr: Expr | Binding) -> None:
        if not isinstance(expr, Expr | Binding):
            raise TypeError("Make an Array with nf.asarray or nf.open.")
        self._binding = expr if isinstance(expr, Binding) else Binding(expr)

    @property
    def _expr(self) -> Expr:
        return self._binding.current()

    @property
    def shape(self) -> Shape:
        """The length of each axis."""
        return self._binding.expr.shape

    @property
    def dtype(self) -> DType:
        """The NumPy dtype of the elements."""
        return self._binding.expr.dtype

    @property
    def itemsize(self) -> int:
        """The size of one element, in bytes."""
        return self.dtype.itemsize

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The size that the computed array would have, in bytes."""
        return self.size * self.dtype.itemsize

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("An array of rank 0 has no length.")
        return self.shape[0]

    def copy(self) -> Self:
        """A copy, which assignments to this array will not affect. It reads nothing and takes no memory."""
        return type(self)(self._expr)

    def __copy__(self) -> Self:
        return self.copy()

    def __deepcopy__(self, memo: Any) -> Self:
        return self.copy()


def wraps_arrays(kind: type) -> bool:
    """Whether the type wraps arrays such as ours, and so decides what an operation with one gives."""
    return kind.__module__.partition(".")[0] in ("xarray", "pint")


def takes_priority(other: Any) -> bool:
    """Whether an operator is left to the other operand. A `__array_ufunc__` of None asks for that."""
    return getattr(type(other), "__array_ufunc__", True) is None or wraps_arrays(type(other))


def check_unpacking(x: ArrayBase) -> None:
    if Settings.current().prevent_unpack:
        raise ImplicitComputeError(
            f"{x!r} would be computed implicitly, which prevent_unpack (NDFOLD_PREVENT_UNPACK) "
            "forbids. Call .compute() on it."
        )


def operand(data: ArrayLike, owner: str = "data", share: bool = False) -> Operand:
    """An expression for `data`, unless it is a Python number, whose dtype the other operands decide.

    Data that can change is copied. `share` skips the copy, which is safe only for work done at once.
    """
    if isinstance(data, ArrayBase):
        return data._expr
    if isinstance(data, bool | int | float | complex) and not isinstance(data, np.generic):
        return data
    if contains_lazy(data):
        raise TypeError(f"{owner}: the lazy arrays in it would be loaded whole. Wrap it in nf.asarray.")
    return intake.from_data(data, owner, share)


def contains_lazy(data: Any) -> bool:
    """Whether `data` is a list or a tuple with a lazy array in it, at any depth."""
    return any(isinstance(each, ArrayBase) for each in intake.arrays_in(data))


def expression(data: ArrayLike, owner: str = "data", share: bool = False) -> Expr:
    return definite(operand(data, owner, share))


def converted(kind: type[ArrayT], data: ArrayLike) -> ArrayT:
    """`data` itself if it is a lazy array, and otherwise a lazy array of the values that it has now."""
    if isinstance(data, kind):
        return data
    return kind(stacked(data) if contains_lazy(data) else expression(data))


def stacked(items: Sequence[Any], dtype: DType | None = None) -> Expr:
    """Nested lists with lazy arrays in them, joined lazily. Numbers are converted straight to `dtype`."""
    parts = [stacked(x, dtype) if contains_lazy(x) else expression(intake.typed(x, dtype)) for x in items]
    return intake.stacked([x if dtype is None else cast(x, dtype) for x in parts], "asarray")


def write_into(value: Operand, target: Any, owner: str, region: Any = None, **scheduling: Any) -> None:
    if isinstance(target, ArrayBase):
        raise TypeError(f"{owner} must be a NumPy array. To change a lazy array, assign to it: x[...] = y.")
    buffers.store(value, target, owner, region, **scheduling)


def lazy_or_stored(kind: type[ArrayT], value: Operand, out: Out | None) -> ArrayT | Out:
    """The lazy result or, given ``out=``, that array with the result stored in it."""
    if out is None:
        return kind(definite(value))
    write_into(value, out, "out")
    return out
