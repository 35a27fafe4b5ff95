"""Making sparse arrays, and getting their stored values back."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from ndfold.api.creation import ShapeLike
from ndfold.array import Array, ArrayLike, attribute, expression, method
from ndfold.errors import Message, Parameter
from ndfold.execution.computation import gathered, sparse_entries
from ndfold.interop.intake import numpy_array
from ndfold.ir.indexing import sparse_shape
from ndfold.ir.node import node
from ndfold.ir.operations import source
from ndfold.ir.ops import Op
from ndfold.sparse.resolver import looks_sparse
from ndfold.storage.sparse.entries import Entries
from ndfold.storage.sparse.interchange import from_columns
from ndfold.storage.sparse.sources import Ordered, Sparse


def coo(
    values: ArrayLike, indices: ArrayLike, shape: ShapeLike, fill_value: Any = 0, *, chunks: int | None = None
) -> Array:
    """A sparse array, which is `fill_value` everywhere but at `indices`.

    Parameters
    ----------
    values : array_like
        One for each index, or one for all. Those at the same position are summed.
    indices : array_like of int
        A row for each value and a column for each axis, in any order.
    shape : int or tuple of int
        Its product may pass 2**63.
    fill_value : number
    chunks : int, optional
        How many stored values one task takes. It is rarely worth choosing.

    Examples
    --------
    >>> s = nf.coo([-2.0, -3.0], [[0, 1], [1, 0]], (2, 10**12))
    >>> s.max(axis=1).compute(), s.nnz
    (array([0., 0.]), 2)
    """
    lengths, listed = sparse_shape(shape), numpy_array(indices, "indices").copy()
    given, fill_value = numpy_array(values, "values").copy(), numpy_array(fill_value, "fill_value")[()]
    if not listed.size or (listed.ndim == 1 and len(lengths) == 1):
        listed = listed.reshape(-1, len(lengths)).astype(listed.dtype if listed.size else int)
    if listed.dtype.kind not in "iu":
        raise TypeError(f"indices must be integers, not {listed.dtype}.")
    if listed.shape[1:] != (len(lengths),) or given.shape not in ((), listed.shape[:1]):
        hint = " Transpose it, if it has a row for each axis." * (
            listed.shape[::-1] == (given.size, len(lengths))
        )
        raise ValueError(
            f"indices has shape {listed.shape}, but needs a row for each of the values, which have shape "
            f"{given.shape}, and a column for each of the {len(lengths)} axes.{hint}"
        )
    if chunks is not None and (not isinstance(chunks, int | np.integer) or chunks < 1):
        raise ValueError(
            Message(Parameter("chunks"), f" must be a positive number of stored values, not {chunks!r}.")
        )
    return Array(
        source(
            from_columns(np.broadcast_to(given, len(listed)), tuple(listed.T), lengths, fill_value, chunks)
        )
    )


def _entries(x: ArrayLike, what: str, scheduler: Any = None) -> tuple[Sparse, Iterator[Entries]]:
    found = sparse_entries(expression(x, share=True), scheduler)
    if found is None:
        raise ValueError(
            f"{what} needs a sparse array, and this one is dense, or no longer has one fill value. "
            "That happens when a dense array is added to it, or its zeros meet NaN, an infinity or a "
            "zero divisor, which nf.where(total == 0, 1, total) avoids."
        )
    return found


@method
def to_scipy(x: ArrayLike, format: str = "coo", *, scheduler: Any = None) -> Any:
    """Compute a sparse array whose fill value is 0, as a SciPy array in the format named.

    Examples
    --------
    >>> (nf.coo([1, 2], [[0, 1], [1, 0]], (2, 2)) * 3).to_scipy("csr").toarray()
    array([[0, 3],
           [6, 0]])
    """
    from scipy.sparse import coo_array  # only now: it is slow to import

    like, batches = _entries(x, "to_scipy", scheduler)
    if like.fill != 0:
        raise ValueError(
            f"SciPy's arrays are 0 where nothing is stored, and this one is {like.fill}. Use to_sparse()."
        )
    coords, values = gathered(like, batches)
    return coo_array((values, coords), like.shape).asformat(format)


@method
def to_sparse(x: ArrayLike, *, scheduler: Any = None) -> Any:
    """Compute a sparse array as a `sparse.COO` of the pydata/sparse package.

    Examples
    --------
    >>> float((nf.coo([1.0], [[0, 1]], (2, 2)) + 1).to_sparse().fill_value)
    1.0
    """
    try:
        import sparse
    except ImportError as error:
        raise ImportError("to_sparse needs pydata/sparse. Run: pip install sparse") from error

    like, batches = _entries(x, "to_sparse", scheduler)
    coords, values = gathered(like, batches)
    return sparse.COO(
        np.array(coords, np.intp), values, like.shape, has_duplicates=False, sorted=True, fill_value=like.fill
    )


@method
def todense(x: ArrayLike) -> Array:
    """The same values, still lazy, as an array that is saved and persisted densely.

    Examples
    --------
    >>> nf.coo([5], [[1]], 3).todense().compute()
    array([0, 5, 0])
    """
    expr = expression(x)
    return Array(node(Op.DENSE, (expr,), expr.dtype, None, expr.shape))


def _nnz(x: Array) -> int:
    """How many values a sparse array stores. For the result of an operation, that takes a pass."""
    expr = expression(x)
    if expr.op is Op.SOURCE and isinstance(expr.attr, Ordered):
        return expr.attr.nnz
    if not looks_sparse(expr):
        raise AttributeError("nnz belongs to sparse arrays. For a dense one, use count_nonzero().")
    return sum(batch.size for batch in _entries(x, "nnz")[1])


def _is_sparse(x: Array) -> bool:
    """Whether the array is made from sparse ones and keeps one fill value. This computes nothing."""
    return looks_sparse(expression(x))


attribute("nnz", _nnz)
attribute("is_sparse", _is_sparse)
