"""Running arrays, keeping them, and seeing what that will take."""

from __future__ import annotations

from typing import Any

from ndfold.array import Array, expression, method
from ndfold.execution.computation import Computation, gathered, sparse_entries
from ndfold.interop import collection
from ndfold.ir import operations
from ndfold.plan.explain import Explanation
from ndfold.sparse.resolver import looks_sparse
from ndfold.storage.sparse.sources import Ordered


def compute(*arrays: Any, scheduler: Any = None, num_workers: int | None = None) -> tuple[Any, ...]:
    """Compute arrays under one plan, so that they share their reads.

    Parameters
    ----------
    *arrays
        Lazy arrays, or lists, tuples and dicts that hold them. Anything else is passed through.
    scheduler : optional
        A Dask scheduler's name, or a client. By default, the active client or else threads.
    num_workers : int, optional
        How many threads to use, where there is no client.

    Returns
    -------
    tuple
        NumPy arrays, or NumPy scalars at rank 0.

    Raises
    ------
    MemoryLimitError
        Before any work, if the plan or its result cannot fit in memory.

    Examples
    --------
    >>> x = nf.asarray([3.0, 4.0])
    >>> nf.compute(x.min(), x.norm2())
    (np.float64(3.0), np.float64(5.0))
    """
    lazy: list[Array] = []
    _replaced(arrays, lazy.append)
    if not lazy:
        return arrays
    computation = Computation(
        [expression(x) for x in lazy], [None] * len(lazy), scheduler=scheduler, num_workers=num_workers
    )
    results = iter(computation.run())
    return tuple(_replaced(arrays, lambda _: collection.unboxed(next(results))))


def _replaced(held: Any, replace: Any) -> Any:
    if isinstance(held, Array):
        return replace(held)
    if isinstance(held, dict):
        return {key: _replaced(value, replace) for key, value in held.items()}
    if isinstance(held, list | tuple):
        items = [_replaced(item, replace) for item in held]
        return getattr(held, "_make", type(held))(items)
    return held


def explain(
    *arrays: Array, backend: str | None = None, source: bool = False, scheduler: Any = None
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


def _compute_method(x: Array, *, scheduler: Any = None, num_workers: int | None = None) -> Any:
    """The values: a NumPy array, or a NumPy scalar at rank 0. See `ndfold.compute`."""
    return compute(x, scheduler=scheduler, num_workers=num_workers)[0]


def _persist_method(x: Array, *, scheduler: Any = None) -> Array:
    """Compute the array and keep it: in this process or in the workers, on GPUs where they fit."""
    if looks_sparse(expression(x)) and (found := sparse_entries(expression(x), scheduler)):
        return Array(operations.source(Ordered.held(gathered(*found), x.shape, found[0].fill)))
    return Array(Computation([expression(x)], [None], resident=True, scheduler=scheduler).persist())


method(_compute_method, "compute")
method(_persist_method, "persist")
method(explain)
