"""Bare values, with no header that ndfold knows."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable
from typing import Any

import numpy as np

from ndfold.errors import FormatError, Message, Parameter
from ndfold.ir.dtypes import supported
from ndfold.ir.indexing import checked_shape
from ndfold.storage.blobs import blob_at
from ndfold.storage.location import Location
from ndfold.storage.strided import Strided


def array(location: Location, dtype: Any, shape: Any, offset: int | None, order: str) -> Strided:
    """With no `shape`, the array is flat. One length may be -1, for as many as the file holds.

    An `offset` says that the file holds more than this array. Without one, the array must fill
    it, which catches a wrong dtype or shape.
    """
    supported(dtype, location.label)
    stored, start = np.dtype(dtype), operator.index(offset or 0)
    if start < 0 or order not in ("C", "F"):
        raise ValueError(
            f"offset must not be negative, and order must be 'C' or 'F', not {offset} and {order!r}."
        )
    blob = blob_at(location)
    available = max(blob.size - start, 0)
    lengths = [-1] if shape is None else list(shape) if isinstance(shape, Iterable) else [shape]
    inferred = lengths.count(-1) == 1
    if inferred:
        row = math.prod(checked_shape([n for n in lengths if n != -1])) * stored.itemsize
        lengths[lengths.index(-1)] = available // row if row else 0
    found = checked_shape(lengths, itemsize=stored.itemsize)
    needed = math.prod(found) * stored.itemsize
    if start + needed > blob.size or (needed < available and (inferred or offset is None)):
        problem = (
            f"{location.label}: shape {found} of {stored} takes {needed:,} bytes, "
            f"and the file holds {available:,} from offset {start:,}."
        )
        if needed < available and not inferred:
            advice = Message(" To read just the start of the file, pass ", Parameter("offset", 0), ".")
            raise FormatError(Message(problem, advice))
        raise FormatError(problem)
    return Strided.dense(blob, start, found, stored, location.label, fortran=order == "F")
