"""An array of one file, or of several joined, with what the files say about it."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import cached_property, partial

from ndfold.errors import Message, Remedy
from ndfold.ir.dtypes import fits_float64, is_rounded_in
from ndfold.ir.indexing import along
from ndfold.ir.node import Expr, cast, node, require, view
from ndfold.ir.operations import source, transpose
from ndfold.ir.ops import Op
from ndfold.ir.rearranging import concat
from ndfold.storage.comparing import agreed, disagreement, units
from ndfold.storage.formats import cf
from ndfold.storage.formats.compressed_sparse import CompressedColumns
from ndfold.storage.formats.units import UNITS
from ndfold.storage.joined import Joined, PartValues, common_dtype, would_round
from ndfold.storage.protocol import Description, Stored, Values
from ndfold.storage.sparse.joining import joined_sparse
from ndfold.storage.sparse.sorting import Unordered
from ndfold.storage.sparse.sources import Ordered

STACKED = "file"  # the name of the dimension that stacking adds


class Variable:
    """An array whose `parts` lie end to end along `axis` or, with `stack`, along a new axis there."""

    def __init__(self, parts: Sequence[Stored], axis: int = 0, stack: bool = False) -> None:
        self.parts, self._axis, self._stack = parts, axis, stack
        check_agreement(parts)
        self.stored = self._joined(parts)

    @cached_property
    def description(self) -> Description:
        """The first part's description, with only the attributes that no other part contradicts."""
        first, *others = (part.description for part in self.parts)
        dimensions = first.dimensions
        if self._stack and dimensions is not None:
            at = self._axis % (len(dimensions) + 1)
            dimensions = (*dimensions[:at], STACKED, *dimensions[at:])
        # Units may be spelled in several ways, and are known to agree.
        own = {key: first.attrs[key] for key in UNITS if key in first.attrs}
        return first._replace(
            dimensions=dimensions, attrs=agreed([first.attrs, *(each.attrs for each in others)]) | own
        )

    @cached_property
    def _decodings(self) -> list[cf.Decoding | None]:
        return list(map(cf.decoding, self.parts))

    @cached_property
    def _runs(self) -> list[tuple[cf.Decoding | None, Stored]]:
        """Runs of neighbouring parts whose decodings have one form. Each is decoded in one kernel."""
        runs = []
        pairs = zip(self.parts, self._decodings, strict=True)
        for _, run in itertools.groupby(pairs, lambda pair: pair[1] and pair[1].form):
            parts, decodings = zip(*run, strict=True)
            stored = self.stored if len(parts) == len(self.parts) else self._joined(parts)
            found = decodings[0] and cf.merged(decodings, partial(_by_part, stored))
            runs.append((cf.with_missing_times(found, stored), stored))
        return runs

    @property
    def is_uniform(self) -> bool:
        """Whether the same stored number means the same in every file."""
        return all(each == self._decodings[0] for each in self._decodings)

    @property
    def decoding(self) -> cf.Decoding | None:
        """The decoding that all parts share, or None if they differ or have none."""
        return self._runs[0][0] if self.is_uniform else None

    def values(self, decode: bool = True) -> Expr:
        if not decode:
            return _expression(self.stored)
        runs = [(_decoded(found, stored), stored.label) for found, stored in self._runs]
        return runs[0][0] if len(runs) == 1 else concatenated(runs, self._axis % len(self.stored.shape))

    def _joined(self, parts: Sequence[Stored]) -> Stored:
        if len(parts) == 1 and not self._stack:
            return parts[0]
        join = _joined_sparse if any(part.sparse for part in parts) else Joined
        return join(parts, self._axis, self._stack).described(parts[0].description)


def _joined_sparse(parts: Sequence[Stored], axis: int, stack: bool) -> Stored:
    """CSC matrices that lie side by side are the transpose of CSR ones that lie end to end."""
    joined = joined_sparse(parts, axis, stack)
    transposes = [part.transpose for part in parts if isinstance(part, CompressedColumns)]
    if len(transposes) < len(parts) or stack or axis % 2 == 0:
        return joined
    rows = joined_sparse(transposes, 0, False)
    assert isinstance(rows, Ordered)
    return CompressedColumns(rows)


def concatenated(runs: Sequence[tuple[Expr, str]], axis: int) -> Expr:
    """Arrays, each with its label, end to end in their common dtype. An integer that it rounds raises."""
    dtype, checked = common_dtype([run.dtype for run, _ in runs]), []
    for run, label in runs:
        if is_rounded_in(run.dtype, dtype):
            run = require(fits_float64(run), run, ValueError, would_round(label, dtype))
        checked.append(cast(run, dtype))
    return concat(checked, axis)


def _by_part(joined: Stored, numbers: Values) -> Expr:
    """Each file's number, wherever that file lies in the joined array."""
    assert isinstance(joined, Joined)
    axis, shape = joined.layout.axis, joined.shape
    return view(source(PartValues(joined, numbers)), (along(axis, range(shape[axis])),), shape)


def _expression(stored: Stored) -> Expr:
    if isinstance(stored, CompressedColumns):
        return transpose(source(stored.transpose), (1, 0))
    expr = source(stored)
    is_dense = isinstance(stored, Unordered) and stored.dense
    return node(Op.DENSE, (expr,), expr.dtype, None, expr.shape) if is_dense else expr


def _decoded(found: cf.Decoding | None, stored: Stored) -> Expr:
    return _expression(stored) if found is None else found.exactly_applied(source(stored), stored.label)


def check_agreement(parts: Sequence[Stored]) -> None:
    distinct = {(part.description.dimensions, units(part.description)): part for part in parts[::-1]}
    for second, first in itertools.combinations(distinct.values(), 2):
        if found := disagreement(second.description, first.description):
            what, ours, theirs = found
            raise ValueError(
                Message(
                    f"{second.label} has the {what} {ours} and {first.label} has {theirs}, so they cannot be "
                    "joined. ",
                    Remedy.MAKE_ARRAYS_AGREE,
                )
            )
