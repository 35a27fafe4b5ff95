"""The methods of sparse arrays, which give their stored values back."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Self

import numpy as np

from ndfold.array.base import ArrayBase, ArrayLike, expression
from ndfold.execution.entries import gathered, sparse_entries
from ndfold.ir.node import node
from ndfold.ir.operations import transpose
from ndfold.ir.ops import Op
from ndfold.sparse.recognizing import looks_sparse
from ndfold.storage.sparse.entries import Entries, index_dtype
from ndfold.storage.sparse.rows import row_starts
from ndfold.storage.sparse.sources import Ordered, Sparse


def _entries(x: ArrayLike, what: str, scheduler: Any = None) -> tuple[Sparse, Iterator[Entries]]:
    expr = expression(x, share=True)
    if 0 in expr.shape and not looks_sparse(expr):  # an empty selection keeps no trace of its source
        return Sparse(expr.shape, expr.dtype, 0, "empty array"), iter(())
    if (found := sparse_entries(expr, scheduler)) is None:
        raise ValueError(
            f"{what} needs a sparse array, and this one is dense, or no longer has one fill value. "
            "That happens when a dense array is added or joined to it, or its zeros meet NaN, an infinity "
            "or a zero divisor, which nf.where(total == 0, 1, total) avoids."
        )
    return found


def to_scipy(x: ArrayLike, format: str = "coo", *, scheduler: Any = None) -> Any:
    """Compute a sparse array whose fill value is 0, as a SciPy array in the format named.

    Examples
    --------
    >>> (nf.coo([1, 2], [[0, 1], [1, 0]], (2, 2)) * 3).to_scipy("csr").toarray()
    array([[0, 3],
           [6, 0]])
    """
    from scipy.sparse import coo_array, csr_array  # only now: it is slow to import

    if format == "csc" and len((expr := expression(x, share=True)).shape) == 2:  # it may be stored that way
        return to_scipy(ArrayBase(transpose(expr, (1, 0))), "csr", scheduler=scheduler).T
    like, batches = _entries(x, "to_scipy", scheduler)
    if like.fill != 0:
        raise ValueError(
            f"SciPy's arrays are 0 where nothing is stored, and this one is {like.fill}. Use to_sparse()."
        )
    coords, values = gathered(like, batches)
    if format == "csr" and len(coords) == 2:  # they are in its order already
        rows, columns = coords
        offsets = row_starts(rows, range(like.shape[0] + 1))
        made = csr_array((values, columns, offsets.astype(index_dtype(len(rows)), copy=False)), like.shape)
        made.has_canonical_format = True
        return made
    return coo_array((values, tuple(map(np.asarray, coords))), like.shape).asformat(format)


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
        np.array([np.asarray(column) for column in coords], np.intp),
        values,
        like.shape,
        has_duplicates=False,
        sorted=True,
        fill_value=like.fill,
    )


class SparseMethods(ArrayBase):
    to_scipy = to_scipy
    to_sparse = to_sparse

    def todense(self) -> Self:
        """The same values, still lazy, as an array that is saved and persisted densely.

        Examples
        --------
        >>> nf.coo([5], [[1]], 3).todense().compute()
        array([0, 5, 0])
        """
        expr = self._expr
        return type(self)(node(Op.DENSE, (expr,), expr.dtype, None, expr.shape))

    @property
    def nnz(self) -> int:
        """How many values a sparse array stores. For the result of an operation, counting reads the data."""
        expr = self._expr
        if expr.op is Op.SOURCE and isinstance(expr.attr, Ordered):
            return expr.attr.nnz
        if not (0 in expr.shape or looks_sparse(expr)):
            raise AttributeError("nnz belongs to sparse arrays. For a dense one, use count_nonzero().")
        return sum(batch.size for batch in _entries(self, "nnz")[1])

    @property
    def is_sparse(self) -> bool:
        """Whether the array is sparse: made from sparse arrays, and still with one fill value."""
        return looks_sparse(self._expr)
