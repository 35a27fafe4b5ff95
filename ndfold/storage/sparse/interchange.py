"""Entries from what users have: lists of indices, and SciPy's and pydata/sparse's arrays."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from ndfold.ir.dtypes import DType, is_exact, supported
from ndfold.ir.indexing import Shape, sparse_shape
from ndfold.storage.sparse.entries import Coordinates, Entries, canonical, has_fill, index_dtype
from ndfold.storage.sparse.rows import Rows
from ndfold.storage.sparse.sources import Ordered


def checked_coordinates(coords: Coordinates, shape: Shape, owner: str, first: int = 0) -> Coordinates:
    """`coords` in the narrowest dtypes. Errors number the entries from `first`."""
    outside = [
        (c < 0) | (c >= n)
        for c, n in zip(coords, shape, strict=True)
        if c.size and (c.min() < 0 or c.max() >= n)
    ]
    if outside:
        entry = min(int(wrong.argmax()) for wrong in outside)
        position = tuple(int(column[entry]) for column in coords)
        raise IndexError(
            f"{owner}: entry {first + entry}, at {position}, is out of bounds for shape {shape}."
        )
    return tuple(
        c if isinstance(c, Rows) else np.ascontiguousarray(c, index_dtype(n))
        for c, n in zip(coords, shape, strict=True)
    )


def from_columns(values: Any, coords: Coordinates, shape: Any, fill: Any, page: int | None = None) -> Ordered:
    lengths = sparse_shape(shape)
    values = np.ascontiguousarray(values, supported(values.dtype, "values"))
    if len(coords) != len(lengths) or values.ndim != 1 or any(c.size != values.size for c in coords):
        raise ValueError(
            f"The sparse array is damaged: it has {values.size:,} values, and "
            f"{[c.size for c in coords]} indices along the axes of shape {lengths}."
        )
    typed = _fill_value(fill, values.dtype)
    entries = Entries(checked_coordinates(coords, lengths, "indices"), values)
    entries = canonical(entries, lengths)
    made = Ordered.from_entries(entries, lengths, typed, page)
    made.may_store_fill = has_fill(entries.values, typed)
    return made


def _fill_value(fill: Any, dtype: DType) -> Any:
    given = np.asarray(fill)
    if not given.ndim and given.dtype.kind in ("biufVc" if dtype.kind == "c" else "biufV"):
        with np.errstate(all="ignore"):
            typed = given.astype(dtype)
        if not is_exact(dtype) or typed == given:
            return typed
    raise ValueError(f"fill_value must be one number that {dtype} can hold, not {fill!r}.")


def is_foreign(data: Any) -> bool:
    """Whether an object is a SciPy or pydata/sparse array. Neither library is imported to find out."""
    scipy, pydata = sys.modules.get("scipy.sparse"), sys.modules.get("sparse")
    return bool(scipy and scipy.issparse(data)) or isinstance(data, getattr(pydata, "SparseArray", ()))


def from_foreign(data: Any) -> tuple[Ordered, bool]:
    """The array, and whether it is the transpose: compressed columns are sorted that way already."""
    transposed = getattr(data, "format", None) == "csc" and not hasattr(data, "fill_value")
    data = data.T if transposed else data
    if getattr(data, "format", None) == "csr" and data.ndim == 2 and not hasattr(data, "fill_value"):
        return _from_compressed(data), transposed
    listed = data.asformat("coo") if hasattr(data, "fill_value") else data.tocoo(copy=False)
    fill = getattr(listed, "fill_value", 0)
    return from_columns(listed.data, tuple(listed.coords), listed.shape, fill), transposed


def _from_compressed(matrix: Any) -> Ordered:
    offsets = np.array(matrix.indptr)
    count, fits = offsets[-1], len(offsets) == matrix.shape[0] + 1 and not offsets[0]
    if not fits or (offsets[1:] < offsets[:-1]).any() or count > min(len(matrix.indices), len(matrix.data)):
        raise ValueError(
            "The sparse matrix is damaged: its indptr does not ascend from 0 through its entries."
        )
    rows = Rows(0, offsets, index_dtype(matrix.shape[0]))
    made = from_columns(matrix.data[:count], (rows, matrix.indices[:count]), matrix.shape, 0)
    if made.whole is not None and np.may_share_memory(made.whole.values, matrix.data):
        made.shared_count = matrix.indptr[-1:]
    return made
