"""Computing several arrays together."""

from __future__ import annotations

from typing import Any

from ndfold.array import Array
from ndfold.array.computing import computed, explain as explain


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
    results = iter(computed(lazy, scheduler=scheduler, num_workers=num_workers))
    return tuple(_replaced(arrays, lambda _: next(results)))


def _replaced(nested: Any, replace: Any) -> Any:
    if isinstance(nested, Array):
        return replace(nested)
    if isinstance(nested, dict):
        return {key: _replaced(value, replace) for key, value in nested.items()}
    if isinstance(nested, list | tuple):
        items = [_replaced(item, replace) for item in nested]
        return getattr(nested, "_make", type(nested))(items)
    return nested
