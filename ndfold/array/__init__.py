"""The lazy array: operators and protocols. `api/` adds the methods that do more."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ndfold.array.bindings import Binding, ComplexPart
from ndfold.errors import ImplicitComputeError
from ndfold.execution import buffers
from ndfold.execution.computation import Computation
from ndfold.interop import intake
from ndfold.interop.collection import Collection
from ndfold.ir import listing
from ndfold.ir.dtypes import DType
from ndfold.ir.indexing import Shape, along, checked_axes, checked_axis, subscript
from ndfold.ir.node import Expr, Operand, broadcast, cast, imag
from ndfold.ir.operations import definite, narrowed, operate
from ndfold.ir.ops import Op
from ndfold.reductions.products import matrix_product
from ndfold.settings import Settings
from ndfold.sparse.resolver import looks_sparse

F = TypeVar("F", bound=Callable[..., Any])
ArrayLike = Any  # an Array, or what `numpy.asarray` takes
Operator = Callable[["Array", ArrayLike], "Array"]

if TYPE_CHECKING:
    import typing_extensions

    from ndfold import _methods

    Methods = _methods.Methods
    # What a function with ``out=`` returns: that array or, without one, a lazy array.
    Result = typing_extensions.TypeVar("Result", default="Array")
else:
    Methods, Result = object, TypeVar("Result")


def _unary(op: Op) -> Callable[[Array], Array]:
    return lambda x: Array(operate(op, x._expr))


def _binary(op: Op) -> Operator:
    def forward(x: Array, y: ArrayLike) -> Any:
        return NotImplemented if goes_first(y) else Array(operate(op, x._expr, operand(y)))

    return forward


def _arithmetic(op: Op) -> tuple[Operator, Operator, Operator]:
    """An operator, its reflection, and its in-place form, which keeps the shape and the dtype."""

    def in_place(x: Array, y: ArrayLike) -> Array:
        x._binding.rebind(broadcast(narrowed(operate(op, x._expr, operand(y)), x.dtype, op), x.shape))
        return x

    return _binary(op), lambda x, y: Array(operate(op, operand(y), x._expr)), in_place


class Array(Methods):
    """A lazy N-dimensional array, and a Dask collection.

    Make one with `open`, `asarray` or a function such as `zeros`. Operators, indexing and
    reductions give new arrays and read nothing; `compute`, `persist`, `save` and `store` do the
    work. Assignment rebinds the array to a new expression, and never writes to its source.
    As in NumPy, slices and transposes are views, which share assignments with their base.

    Examples
    --------
    >>> x = nf.arange(6)
    >>> x[::2] += 10
    >>> x
    ndfold.Array(shape=(6,), dtype=int64)
    >>> x.compute()
    array([10,  1, 12,  3, 14,  5])
    """

    __slots__ = ("__weakref__", "_binding", "_cached", "_stand_in")

    def __init__(self, expr: Expr | Binding) -> None:
        if not isinstance(expr, Expr | Binding):
            raise TypeError("Make an Array with nf.asarray or nf.open.")
        self._binding = expr if isinstance(expr, Binding) else Binding(expr)
        self._cached: tuple[Any, Collection] | None = None
        self._stand_in: tuple[Expr, Any] | None = None

    @property
    def _expr(self) -> Expr:
        return self._binding.current()

    @property
    def shape(self) -> Shape:
        return self._binding.held.shape

    @property
    def dtype(self) -> DType:
        return self._binding.held.dtype

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __repr__(self) -> str:
        return f"ndfold.Array(shape={self.shape}, dtype={self.dtype}{', sparse' * looks_sparse(self._expr)})"

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("An array of rank 0 has no length.")
        return self.shape[0]

    def __iter__(self) -> Iterator[Array]:
        return (self[i] for i in range(len(self)))

    def __contains__(self, value: ArrayLike) -> bool:
        return bool((self == value).any())

    # Views

    @property
    def T(self) -> Array:
        return self.transpose()

    @property
    def mT(self) -> Array:
        return self.swapaxes(-1, -2)

    @property
    def real(self) -> Array:
        return Array(ComplexPart(self._binding, 0)) if self.dtype.kind == "c" else self[...]

    @property
    def imag(self) -> Array:
        return Array(ComplexPart(self._binding, 1) if self.dtype.kind == "c" else imag(self._expr))

    def transpose(self, *axes: Any) -> Array:
        """The array with its axes in the order given, or reversed."""
        given = axes[0] if len(axes) == 1 else axes or None
        order = range(self.ndim)[::-1] if given is None else checked_axes(given, self.ndim)
        if len(order) != self.ndim:
            raise ValueError(f"axes {given} must name each axis of shape {self.shape} once.")
        index_map = tuple(along(order.index(axis), range(n)) for axis, n in enumerate(self.shape))
        return Array(self._binding.sliced(index_map, tuple(self.shape[axis] for axis in order)))

    def swapaxes(self, axis1: int, axis2: int) -> Array:
        """The array with two axes exchanged."""
        a, b = checked_axis(axis1, self.ndim), checked_axis(axis2, self.ndim)
        return self.transpose([{a: b, b: a}.get(axis, axis) for axis in range(self.ndim)])

    def __getitem__(self, key: Any) -> Array:
        parts = key if isinstance(key, tuple) else (key,)
        if not all(map(is_basic, parts)):
            return self._gather(parts)
        part = self._binding.sliced(*subscript(key, self.shape))
        # Where NumPy gives a scalar, later assignments do not show.
        return Array(part if part.held.shape or any(each is ... for each in parts) else part.held)

    def __setitem__(self, key: Any, value: ArrayLike) -> None:
        parts = key if isinstance(key, tuple) else (key,)
        if not all(map(is_basic, parts)):
            self._scatter(parts, operand(value, "value"))
        # ``x[key] += y`` ends by assigning the view, which has already written through, to itself.
        elif not (
            isinstance(value, Array)
            and self._binding.sliced(*subscript(key, self.shape)).is_same(value._binding)
        ):
            self._binding.assign(key, operand(value, "value"))

    # Operators

    __add__, __radd__, __iadd__ = _arithmetic(Op.ADD)
    __sub__, __rsub__, __isub__ = _arithmetic(Op.SUBTRACT)
    __mul__, __rmul__, __imul__ = _arithmetic(Op.MULTIPLY)
    __truediv__, __rtruediv__, __itruediv__ = _arithmetic(Op.DIVIDE)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _arithmetic(Op.FLOOR_DIVIDE)
    __mod__, __rmod__, __imod__ = _arithmetic(Op.REMAINDER)
    __pow__, __rpow__, __ipow__ = _arithmetic(Op.POWER)
    __and__, __rand__, __iand__ = _arithmetic(Op.BITWISE_AND)
    __or__, __ror__, __ior__ = _arithmetic(Op.BITWISE_OR)
    __xor__, __rxor__, __ixor__ = _arithmetic(Op.BITWISE_XOR)
    __lshift__, __rlshift__, __ilshift__ = _arithmetic(Op.LEFT_SHIFT)
    __rshift__, __rrshift__, __irshift__ = _arithmetic(Op.RIGHT_SHIFT)
    __lt__, __le__ = _binary(Op.LESS), _binary(Op.LESS_EQUAL)
    __gt__, __ge__ = _binary(Op.GREATER), _binary(Op.GREATER_EQUAL)
    __eq__, __ne__ = _binary(Op.EQUAL), _binary(Op.NOT_EQUAL)  # type: ignore[assignment]
    __neg__, __pos__ = _unary(Op.NEGATIVE), _unary(Op.POSITIVE)
    __abs__, __invert__ = _unary(Op.ABSOLUTE), _unary(Op.INVERT)
    __hash__ = None  # type: ignore[assignment]

    def __divmod__(self, other: ArrayLike) -> tuple[Array, Array]:
        return self // other, self % other

    def __rdivmod__(self, other: ArrayLike) -> tuple[Array, Array]:
        return other // self, other % self

    def __matmul__(self, other: ArrayLike) -> Array:
        if goes_first(other):
            return NotImplemented
        return Array(matrix_product(self._expr, expression(other)))

    def __rmatmul__(self, other: ArrayLike) -> Array:
        return Array(matrix_product(expression(other), self._expr))

    def __imatmul__(self, other: ArrayLike) -> Array:
        product = matrix_product(self._expr, expression(other))
        if product.shape != self.shape:
            raise ValueError(f"@= would change shape {self.shape} to {product.shape}. Write x = x @ y.")
        self._binding.rebind(narrowed(product, self.dtype, "matmul"))
        return self

    # Conversions, which compute

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError("A lazy array cannot become a NumPy array without a copy.")
        check_unpacking(self)
        return np.asarray(Computation([self._expr], [None]).run()[0], dtype)

    def item(self) -> Any:
        """Compute an array of one element, and give it as a Python number."""
        if self.size != 1:
            raise ValueError(
                f"An array of shape {self.shape} is not one value. Reduce it, as with any() or all()."
            )
        return np.asarray(self).item()

    def tolist(self) -> Any:
        """Compute the array, as nested lists of Python numbers."""
        return np.asarray(self).tolist()

    def __bool__(self) -> bool:
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __complex__(self) -> complex:
        return complex(self.item())

    def __index__(self) -> int:
        if self.shape or self.dtype.kind not in "iu":
            raise TypeError(f"Only an integer array of rank 0 is an index, not {self!r}.")
        return int(self)

    def __round__(self, ndigits: int | None = None) -> Any:
        if self.shape:
            raise TypeError(f"round() takes one value, not shape {self.shape}. Use x.round().")
        return round(self.item(), ndigits)

    def __format__(self, spec: str) -> str:
        if spec and self.shape:
            raise TypeError(f"The format {spec!r} takes one value, not shape {self.shape}.")
        return format(self.item(), spec) if spec else repr(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (listing.listed(self._expr),)

    def __copy__(self) -> Array:
        return self.copy()

    def __deepcopy__(self, memo: Any) -> Array:
        return self.copy()


def _unpickled(listed: listing.Listing) -> Array:
    return Array(listing.restored(listed))


def method(function: F, name: str | None = None) -> F:
    """Make a function whose first argument is an array a method too. Declare it in _methods.pyi."""
    setattr(Array, name or function.__name__, function)
    return function


def attribute(name: str, getter: Callable[[Array], Any]) -> None:
    """Give arrays a read-only property. Declare it in _methods.pyi."""
    setattr(Array, name, property(getter))


def is_basic(part: Any) -> bool:
    """Whether this part of a subscript is for `subscript`, and not a mask or an array of indices."""
    return not isinstance(part, Array | list | tuple | range | bool | np.bool_) and not (
        hasattr(part, "__array__") and (np.ndim(part) or getattr(part, "dtype", None) == np.bool_)
    )


def wraps_arrays(kind: type) -> bool:
    """Whether the type holds arrays such as ours, and so decides what an operation with one gives."""
    return kind.__module__.partition(".")[0] in ("xarray", "pint")


def goes_first(other: Any) -> bool:
    """Whether an operator is left to the other operand. A `__array_ufunc__` of None asks for that."""
    return getattr(type(other), "__array_ufunc__", True) is None or wraps_arrays(type(other))


def check_unpacking(x: Array) -> None:
    if Settings.current().prevent_unpack:
        raise ImplicitComputeError(
            f"{x!r} would be computed implicitly, which prevent_unpack (NDFOLD_PREVENT_UNPACK) "
            "forbids. Call .compute() on it."
        )


def operand(data: ArrayLike, owner: str = "data", share: bool = False) -> Operand:
    """An expression for `data`, unless it is a Python number, whose dtype is still open.

    It has the values that `data` has now. To `share` them is safe only for work that is done at once.
    """
    if isinstance(data, Array):
        return data._expr
    if isinstance(data, bool | int | float | complex) and not isinstance(data, np.generic):
        return data
    if holds_arrays(data):
        raise TypeError(f"{owner}: the lazy arrays in it would be loaded whole. Wrap it in nf.asarray.")
    return intake.from_data(data, owner, share)


def holds_arrays(data: Any) -> bool:
    """Whether `data` is a list or a tuple with a lazy array in it, at any depth."""
    return any(isinstance(each, Array) for each in intake.arrays_in(data))


def expression(data: ArrayLike, owner: str = "data", share: bool = False) -> Expr:
    return definite(operand(data, owner, share))


def as_lazy(data: ArrayLike) -> Array:
    """A function's argument as a lazy array: itself if it is one, and otherwise its values of now."""
    if isinstance(data, Array):
        return data
    return Array(stacked(data) if holds_arrays(data) else expression(data))


def stacked(items: Sequence[Any], dtype: DType | None = None) -> Expr:
    """Nested lists with lazy arrays in them, joined lazily. Numbers are converted straight to `dtype`."""
    parts = [stacked(x, dtype) if holds_arrays(x) else expression(intake.typed(x, dtype)) for x in items]
    return intake.stacked([x if dtype is None else cast(x, dtype) for x in parts], "asarray")


def write_into(value: Operand, target: Any, owner: str, region: Any = None, **scheduling: Any) -> None:
    if isinstance(target, Array):
        raise TypeError(f"{owner} must be a NumPy array. To change a lazy array, assign to it: x[...] = y.")
    buffers.store(value, target, owner, region, **scheduling)


def delivered(value: Operand, out: Result | None) -> Result:
    """The lazy result or, given ``out=``, that array with the result stored in it."""
    if out is None:
        return Array(definite(value))  # type: ignore[return-value]
    write_into(value, out, "out")
    return out
