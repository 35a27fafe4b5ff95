"""The lazy array: operators and protocols. `api/` adds the methods that do more."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import dask.base
import dask.threaded
import numpy as np
from numpy.typing import DTypeLike, NDArray

from ndfold.devices import on_device
from ndfold.errors import ImplicitComputeError
from ndfold.expr import dtypes, listing, operations
from ndfold.expr.dtypes import BOOL, DType
from ndfold.expr.indexing import Shape, checked_axes, checked_axis, checked_shape, subscript
from ndfold.expr.node import Expr, Operand, broadcast, cast, imag, real, scalar, view
from ndfold.expr.operations import definite, narrowed, operate
from ndfold.expr.ops import UFUNCS
from ndfold.reductions.products import matrix_product
from ndfold.runtime import buffers, collection
from ndfold.runtime.collection import Collection
from ndfold.runtime.execute import Computation
from ndfold.runtime.sparse.assigning import assigned
from ndfold.runtime.sparse.resolver import looks_sparse
from ndfold.settings import Settings
from ndfold.storage.memory import InMemory
from ndfold.storage.sparse.interchange import from_foreign, is_foreign

F = TypeVar("F", bound=Callable[..., Any])
ArrayLike = Any  # an Array, or what `numpy.asarray` takes


def _unary(op: str) -> Callable[[Array], Array]:
    return lambda x: Array(operate(op, x._expr))


def _binary(op: str) -> Callable[[Array, ArrayLike], Array]:
    def forward(x: Array, y: ArrayLike) -> Any:
        if getattr(type(y), "__array_ufunc__", True) is None:  # NumPy's way to ask for the reflection
            return NotImplemented
        return Array(operate(op, x._expr, operand(y)))

    return forward


def _arithmetic(op: str) -> tuple[Callable[[Array, ArrayLike], Array], ...]:
    """An operator, its reflection, and its in-place form, which keeps the shape and the dtype."""

    def in_place(x: Array, y: ArrayLike) -> Array:
        x._expr = broadcast(narrowed(operate(op, x._expr, operand(y)), x.dtype, op), x.shape)
        return x

    return _binary(op), lambda x, y: Array(operate(op, operand(y), x._expr)), in_place


class Array:
    """A lazy N-dimensional array, and a Dask collection.

    Make one with `open`, `asarray` or a function such as `zeros`. Operators, indexing and
    reductions give new arrays and read nothing; `compute`, `persist`, `save` and `store` do the
    work. Assignment rebinds the array to a new expression, and never writes to its source.

    Examples
    --------
    >>> x = nf.arange(6)
    >>> x[::2] += 10
    >>> x
    ndfold.Array(shape=(6,), dtype=int64)
    >>> x.compute()
    array([10,  1, 12,  3, 14,  5])
    """

    __slots__ = ("__weakref__", "_cached", "_expr")

    def __init__(self, expr: Expr) -> None:
        if not isinstance(expr, Expr):
            raise TypeError("Make an Array with nf.asarray or nf.open.")
        self._expr = expr
        self._cached: tuple[Any, Collection] | None = None

    if TYPE_CHECKING:  # the methods that `method` adds

        def __getattr__(self, name: str) -> Callable[..., Any]: ...

    @property
    def shape(self) -> Shape:
        return self._expr.shape

    @property
    def dtype(self) -> DType:
        return self._expr.dtype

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
        return Array(real(self._expr))

    @property
    def imag(self) -> Array:
        return Array(imag(self._expr))

    def transpose(self, *axes: Any) -> Array:
        """The array with its axes in the order given, or reversed."""
        given = axes[0] if len(axes) == 1 else axes or None
        order = range(self.ndim)[::-1] if given is None else checked_axes(given, self.ndim)
        if len(order) != self.ndim:
            raise ValueError(f"axes {given} must name each axis of shape {self.shape} once.")
        return Array(operations.transpose(self._expr, order))

    def swapaxes(self, axis1: int, axis2: int) -> Array:
        """The array with two axes exchanged."""
        a, b = checked_axis(axis1, self.ndim), checked_axis(axis2, self.ndim)
        return self.transpose([{a: b, b: a}.get(axis, axis) for axis in range(self.ndim)])

    def astype(self, dtype: DTypeLike) -> Array:
        """The values converted as by `numpy.ndarray.astype`."""
        return Array(cast(self._expr, dtypes.supported(dtype, "astype")))

    def copy(self) -> Array:
        """The same expression, which assignments to this array will not affect."""
        return Array(self._expr)

    def __getitem__(self, key: Any) -> Array:
        return Array(view(self._expr, *subscript(key, self.shape)))

    def __setitem__(self, key: Any, value: ArrayLike) -> None:
        if isinstance(key, Array | np.ndarray) and key.dtype == BOOL and key.shape == self.shape:
            self._expr = operations.assign_where(self._expr, expression(key), operand(value))
        else:
            self._expr = assigned(self._expr, key, operand(value))

    # Operators

    __add__, __radd__, __iadd__ = _arithmetic("add")
    __sub__, __rsub__, __isub__ = _arithmetic("subtract")
    __mul__, __rmul__, __imul__ = _arithmetic("multiply")
    __truediv__, __rtruediv__, __itruediv__ = _arithmetic("divide")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _arithmetic("floor_divide")
    __mod__, __rmod__, __imod__ = _arithmetic("remainder")
    __pow__, __rpow__, __ipow__ = _arithmetic("power")
    __and__, __rand__, __iand__ = _arithmetic("bitwise_and")
    __or__, __ror__, __ior__ = _arithmetic("bitwise_or")
    __xor__, __rxor__, __ixor__ = _arithmetic("bitwise_xor")
    __lshift__, __rlshift__, __ilshift__ = _arithmetic("left_shift")
    __rshift__, __rrshift__, __irshift__ = _arithmetic("right_shift")
    __lt__, __le__ = _binary("less"), _binary("less_equal")
    __gt__, __ge__ = _binary("greater"), _binary("greater_equal")
    __eq__, __ne__ = _binary("equal"), _binary("not_equal")  # type: ignore[assignment]
    __neg__, __pos__ = _unary("negative"), _unary("positive")
    __abs__, __invert__ = _unary("absolute"), _unary("invert")
    __hash__ = None  # type: ignore[assignment]

    def __divmod__(self, other: ArrayLike) -> tuple[Array, Array]:
        return self // other, self % other

    def __rdivmod__(self, other: ArrayLike) -> tuple[Array, Array]:
        return other // self, other % self

    def __matmul__(self, other: ArrayLike) -> Array:
        return Array(matrix_product(self._expr, expression(other)))

    def __rmatmul__(self, other: ArrayLike) -> Array:
        return Array(matrix_product(expression(other), self._expr))

    def __array_ufunc__(
        self, ufunc: np.ufunc, method: str, *inputs: Any, out: Any = None, **more: Any
    ) -> Any:
        if ufunc is np.matmul and method == "__call__" and not more:
            return delivered(matrix_product(*map(expression, inputs)), out and out[0])
        if method != "__call__" or more or UFUNCS.get(ufunc.__name__) is not ufunc:
            return NotImplemented
        return delivered(operate(ufunc.__name__, *map(operand, inputs)), out and out[0])

    # Conversions, which compute

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError("A lazy array cannot become a NumPy array without a copy.")
        if Settings.current().prevent_unpack:
            raise ImplicitComputeError(
                f"{self!r} would be computed implicitly, which prevent_unpack (NDFOLD_PREVENT_UNPACK) "
                "forbids. Call .compute() on it."
            )
        return np.asarray(Computation([self._expr], [None]).run()[0], dtype)

    def item(self) -> Any:
        """Compute an array of one element, and give it as a Python number."""
        if self.size != 1:
            raise ValueError(
                f"An array of shape {self.shape} is not one value. Reduce it, as with any() or all()."
            )
        return np.asarray(self).item()

    def __bool__(self) -> bool:
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __complex__(self) -> complex:
        return complex(self.item())

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (listing.listed(self._expr),)

    def __deepcopy__(self, memo: Any) -> Array:
        return self.copy()

    # Dask's collection protocol

    __dask_scheduler__ = staticmethod(dask.threaded.get)
    __dask_optimize__ = staticmethod(lambda graph, keys, **_: graph)

    def _collection(self) -> Collection:
        key = self._expr, collection.circumstances()
        if self._cached is None or self._cached[0] != key:
            self._cached = (
                key,
                Collection(self._expr, partial(_computed, self.copy()) if self._expr.sparse else None),
            )
        return self._cached[1]

    def __dask_graph__(self) -> Mapping[Any, Any]:
        return self._collection().graph

    def __dask_keys__(self) -> list[Any]:
        return self._collection().made.piece_keys()

    def __dask_postcompute__(self) -> tuple[Any, ...]:
        made = self._collection().made
        return collection.assembled, (made.output, self.shape, made.boxes())

    def __dask_postpersist__(self) -> tuple[Any, ...]:
        return _rebuilt, (self._collection().made, self.shape)

    def __dask_tokenize__(self) -> str:
        return dask.base.tokenize(listing.fingerprint(self._expr))


def _computed(x: Array) -> NDArray[Any]:
    return Computation([x._expr], [None], scheduler="sync").run()[0]


def _rebuilt(graph: Mapping[Any, Any], *described: Any, rename: Mapping[str, str] | None = None) -> Array:
    made, shape = described
    return Array(collection.persisted(graph, made, shape, rename))


def _unpickled(listed: listing.Listing) -> Array:
    return Array(listing.restored(listed))


def method(function: F, name: str | None = None) -> F:
    """Make a function whose first argument is an array a method too."""
    setattr(Array, name or function.__name__, function)
    return function


def operand(data: ArrayLike, owner: str = "data") -> Operand:
    """An expression for `data`, unless it is a Python number, whose dtype is still open."""
    if isinstance(data, Array):
        return data._expr
    if isinstance(data, bool | int | float | complex) and not isinstance(data, np.generic):
        return data
    if isinstance(data, np.ma.MaskedArray):
        raise TypeError(
            f"{owner}: a mask would be lost. Pass x.filled(np.nan) with skipna=True, "
            "or x.data with where=~x.mask."
        )
    if is_foreign(data):
        stored, transposed = from_foreign(data)
        return (
            operations.transpose(operations.source(stored), (1, 0))
            if transposed
            else operations.source(stored)
        )
    if dask.base.is_dask_collection(data):
        raise TypeError(
            f"{owner}: a {type(data).__module__} collection would be loaded whole. "
            "Compute it first, or open its file."
        )
    if holds_arrays(data):
        raise TypeError(f"{owner}: the lazy arrays in it would be loaded whole. Compute them first.")
    if on_device(data) and data.device.id != 0:
        raise ValueError(
            f"{owner} is on GPU {data.device.id}, and a process computes on its first visible GPU."
        )
    values = data if on_device(data) else np.asarray(data)
    if isinstance(data, np.generic):
        return scalar(data, dtypes.supported(values.dtype, owner))
    checked_shape(values.shape, owner)
    return operations.source(InMemory(values, owner))


def holds_arrays(data: Any) -> bool:
    """Whether `data` is a list or a tuple with a lazy array in it, at any depth."""
    pending, seen = [data] * isinstance(data, list | tuple), set()
    while pending:
        items = pending.pop()
        kinds = set(map(type, items))
        if any(issubclass(kind, Array) for kind in kinds):
            return True
        if id(items) not in seen and any(issubclass(kind, list | tuple) for kind in kinds):
            seen.add(id(items))
            pending += [item for item in items if isinstance(item, list | tuple)]
    return False


def expression(data: ArrayLike, owner: str = "data") -> Expr:
    return definite(operand(data, owner))


def write_into(value: Operand, target: Any, owner: str, region: Any = None, **scheduling: Any) -> None:
    if isinstance(target, Array):
        raise TypeError(f"{owner} must be a NumPy array. To change a lazy array, assign to it: x[...] = y.")
    buffers.store(value, target, owner, region, **scheduling)


def delivered(value: Operand, out: Any) -> Any:
    """The lazy result or, given ``out=``, that array with the result stored in it."""
    if out is None:
        return Array(definite(value))
    write_into(value, out, "out")
    return out
