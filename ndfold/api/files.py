"""Opening, saving and storing."""

from __future__ import annotations

import os
from typing import Any

from numpy.typing import NDArray

from ndfold.api.creation import Chunks
from ndfold.array import Array, ArrayLike, expression, method, operand, write_into
from ndfold.expr.operations import with_grid
from ndfold.runtime import writes
from ndfold.storage import formats

PathLike = str | os.PathLike[str]

_LISTED_NAMES = 20


def open_all(path: PathLike) -> dict[str, Array]:
    """Every array in a file, by name. Only the header is read.

    The one array of a .npy file is named after the file.

    Examples
    --------
    >>> nf.save(nf.ones(3), "weights.npy")
    >>> nf.open_all("weights.npy")
    {'weights': ndfold.Array(shape=(3,), dtype=float64)}
    """
    return {name: Array(writes.source(stored)) for name, stored in formats.members(os.fspath(path)).items()}


def open(path: PathLike, name: str | None = None, *, chunks: Chunks = None) -> Array:
    """An array in a .npy or .safetensors file. Only the header is read.

    Parameters
    ----------
    path : str or Path
    name : str, optional
        Which array, if the file holds several.
    chunks : int or tuple of int, optional
        The shape of a block. It is rarely worth choosing.

    Raises
    ------
    FormatError
        If the file is damaged, pickled, not numeric or in another format. A file that changes
        later raises `SourceChangedError` when it is read.

    Examples
    --------
    >>> np.save("logits.npy", np.zeros((2, 1), "float32"))
    >>> nf.open("logits.npy").logsumexp(axis=-1).compute()
    array([0., 0.], dtype=float32)
    """
    members = formats.members(os.fspath(path))
    if name is None and len(members) == 1:
        [name] = members
    if name is None or name not in members:
        names = [repr(each) for each in list(members)[:_LISTED_NAMES]]
        names += [f"and {len(members) - len(names):,} more"] * (len(members) > len(names))
        problem = (
            f"holds {len(members):,} arrays, so a name is needed"
            if name is None
            else f"has no array named {name!r}"
        )
        raise ValueError(f"{path} {problem}. It has: {', '.join(names) or 'nothing'}.")
    return Array(with_grid(writes.source(members[name]), chunks))


@method
def save(x: ArrayLike, path: PathLike, overwrite: bool = False, *, scheduler: Any = None) -> None:
    """Compute an array of any size into a new .npy file, which appears whole or not at all.

    Parameters
    ----------
    x : array_like
    path : str or Path
        It may be one of the sources of `x`. On a cluster, workers must see it at this path.
    overwrite : bool
        Whether an existing file may be replaced.
    scheduler : optional
        As for `compute`.

    Examples
    --------
    >>> nf.save(nf.arange(4) * 2, "doubled.npy")
    >>> np.load("doubled.npy")
    array([0, 2, 4, 6])
    """
    if isinstance(x, str | os.PathLike):
        raise TypeError("save takes the array first and then the path: nf.save(x, path).")
    writes.save(expression(x), os.fspath(path), overwrite, scheduler=scheduler)


@method
def store(x: ArrayLike, target: NDArray[Any], *, scheduler: Any = None) -> None:
    """Compute into a NumPy array or a view of one, with any offset and steps.

    `x` is broadcast and cast as for a ufunc's ``out=``. If it reads the target, the new values are
    all computed before any is written, which gives NumPy's result.

    Examples
    --------
    >>> z = np.arange(6)
    >>> x = nf.asarray(z)
    >>> nf.store(x[0::2] + x[3:], z[1::2])
    >>> z
    array([0, 3, 2, 6, 4, 9])
    """
    write_into(operand(x), target, "target", scheduler=scheduler)
