"""The files of one table. A file with no rows, or with only nulls in a column, cannot tell the types."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ndfold.ir.dtypes import DType
from ndfold.ir.indexing import Box
from ndfold.storage.formats import Members, UnfitRowError
from ndfold.storage.joined import common_dtype
from ndfold.storage.protocol import Handle, Stored, Values


class TablePart(Members):
    """The columns of one file."""

    def __init__(self, label: str, rows: int) -> None:
        self.label, self.rows = label, rows
        self.null_columns: set[str] = set()  # those whose dtype or length no row gives, since each is null


class Nulls(Stored, Handle):
    """Null rows, in the form that their column has in other files."""

    def __init__(self, label: str, rows: int, others: Sequence[Stored]) -> None:
        first = others[0]
        self.label, self.description = label, first.description
        self.shape, self.dtype = (rows, *first.shape[1:]), common_dtype([each.dtype for each in others])
        self.strides, self.token = first.strides, (label, self.shape, self.dtype.str)
        self.storage_chunks, self.cached_chunks = first.storage_chunks, first.cached_chunks

    def open(self) -> Handle:
        return self

    def read(self, box: Box, out: Values) -> None:
        if self.dtype.kind != "f":
            raise UnfitRowError(f"{self.label}: row {box[0][0]:,} has {unfit_null(self.dtype)}")
        out[...] = np.nan


def unfit_null(dtype: DType) -> str:
    return f"a null, which {dtype} cannot hold. Fill it, or cast the column to floats."


def is_empty(file: Members) -> bool:
    return isinstance(file, TablePart) and not file.rows


def fill_null_columns(files: Sequence[Members]) -> None:
    """Give each null column the form that it has in the other files. There it may be a record of several."""
    parts = [file for file in files if isinstance(file, TablePart)]
    typed: dict[str, list[Stored]] = {}
    for part in parts:
        for name, column in part.items():
            if isinstance(column, Stored) and name not in part.null_columns:
                typed.setdefault(name, []).append(column)
    for part in parts:
        for null in part.null_columns:
            fields = [name for name in typed if name.startswith(f"{null}.") and name not in part]
            for name in [null] if null in typed else fields:
                part[name] = Nulls(f"{part.label}[{name!r}]", part.rows, typed[name])
            if fields and null not in typed:
                del part[null]
