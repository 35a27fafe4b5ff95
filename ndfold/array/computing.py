"""The methods that compute an array, keep it, or say what computing it will take."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ndfold.array.base import ArrayBase, check_unpacking, expression
from ndfold.execution.computation import Computation, gathered, sparse_entries
from ndfold.interop import collection
from ndfold.ir import operations
from ndfold.ir.node import Expr
from ndfold.plan.explain import Explanation
from ndfold.sparse.resolver import looks_sparse
from ndfold.storage.sparse.sources import Ordered


def computed(arrays: Iterable[ArrayBase], **scheduling: Any) -> list[Any]:
    """The arrays' values from one plan: NumPy arrays, or NumPy scalars at rank 0."""
    return [collection.unboxed(values) for values in run([x._expr for x in arrays], **scheduling)]


def run(exprs: Sequence[Expr], **scheduling: Any) -> list[NDArray[Any]]:
    return Computation(exprs, [None] * len(exprs), **scheduling).run()


def explain(
    *arrays: ArrayBase, backend: str | None = None, source: bool = False, scheduler: Any = None
) -> Explanation:
    """The passes, tasks, bytes read, peak memory and backend of computing arrays together.

    It reads nothing. Print the result, or use its attributes.

    Parameters
    ----------
    *arrays : Array
    backend : str, optional
        Plan for this backend, even if it cannot run here.
    source : bool
        Include the generated kernels.
    scheduler : optional
        As for `compute`.

    Examples
    --------
    >>> x = nf.random((10**6, 10**4))
    >>> len(nf.explain(x.mean(), x.std()).passes), len((x - x.mean(axis=0)).norm2().explain().passes)
    (1, 2)
    """
    if not arrays:
        raise TypeError("explain needs at least one array.")
    exprs = [expression(x) for x in arrays]
    return Computation(
        exprs, [None] * len(exprs), supposing=backend, sparse="plan", scheduler=scheduler
    ).explain(source)


class Computing(ArrayBase):
    __slots__ = ()

    explain = explain

    def compute(self, *, scheduler: Any = None, num_workers: int | None = None) -> Any:
        """The values: a NumPy array, or a NumPy scalar at rank 0. See `ndfold.compute`."""
        return computed([self], scheduler=scheduler, num_workers=num_workers)[0]

    def persist(self, *, scheduler: Any = None) -> Self:
        """Compute the array and keep it: in this process or in the workers, on GPUs where they fit."""
        if looks_sparse(self._expr) and (found := sparse_entries(self._expr, scheduler)):
            return type(self)(operations.source(Ordered.held(gathered(*found), self.shape, found[0].fill)))
        return type(self)(Computation([self._expr], [None], resident=True, scheduler=scheduler).persist())

    # Conversions, which compute

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError("A lazy array cannot become a NumPy array without a copy.")
        check_unpacking(self)
        return np.asarray(run([self._expr])[0], dtype)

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
