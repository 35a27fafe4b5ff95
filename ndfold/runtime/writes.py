"""Making files and filling buffers, so that a write never reads its own output."""

from __future__ import annotations

import os
import tempfile
from contextlib import closing
from typing import Any

import numpy as np

from ndfold.expr.dtypes import supported, unsigned
from ndfold.expr.node import Expr, Operand, bitcast, node, nodes
from ndfold.expr.operations import fitted, narrowed
from ndfold.plan.layout import Layouts
from ndfold.runtime.execute import Computation
from ndfold.storage import formats, npy
from ndfold.storage.mapped import Mapping, mapping
from ndfold.storage.memory import InMemory
from ndfold.storage.pieces import cells
from ndfold.storage.protocol import Stored, Values
from ndfold.storage.strided_file import StridedFile


def source(stored: Stored) -> Expr:
    return node("source", (), stored.dtype, stored, stored.shape)


def save(expr: Expr, path: str, overwrite: bool, **scheduling: Any) -> None:
    if not path.lower().endswith(".npy"):
        raise ValueError(f"{path}: ndfold saves .npy files, so the name must end in .npy.")
    # As numpy.save does, keep Fortran order rather than transposing it.
    strides = [s for s, n in zip(Layouts().of(expr).strides, expr.shape, strict=True) if n > 1]
    fortran = len(strides) > 1 and 0 not in strides and strides == sorted(set(strides))
    with npy.create(path, expr.shape, expr.dtype, fortran, overwrite) as target:
        Computation([expr], [target], **scheduling).run()


def store(value: Operand, buffer: Any, owner: str, **scheduling: Any) -> None:
    """Write `value`, broadcast and cast, into a NumPy array that errors call `owner`."""
    if not isinstance(buffer, np.ndarray) or isinstance(buffer, np.ma.MaskedArray):
        raise TypeError(f"{owner} must be a NumPy array, not {type(buffer).__name__}.")
    if not buffer.flags.writeable:
        raise ValueError(f"{owner} is read-only.")
    values = np.asarray(buffer)
    expr = fitted(narrowed(value, supported(values.dtype, owner), owner), values.shape)
    mapped = mapping(values)
    if not any(x.op == "source" and _overlaps(x.attr, values, mapped) for x in nodes(expr)):
        Computation([expr], [InMemory(values)], **scheduling).run()
        return
    staging = Computation([expr], [None], **scheduling)
    if staging.plan.refusal:
        # Beside a mapped target there is a disk, whereas the temporary folder may be in memory.
        _store_through_file(expr, values, mapped and os.path.dirname(mapped.path), **scheduling)
    else:
        [values[...]] = staging.run()


def _store_through_file(expr: Expr, values: Values, parent: str | None, **scheduling: Any) -> None:
    if expr.dtype.kind == "V":  # .npy cannot name bfloat16
        expr, values = bitcast(expr, unsigned(expr.dtype)), values.view(unsigned(expr.dtype))
    target = InMemory(values)
    with tempfile.TemporaryDirectory(prefix=".ndfold-", dir=parent) as folder:
        path = os.path.join(folder, "staged.npy")
        save(expr, path, False, **scheduling)
        [staged] = formats.members(path).values()
        # A plain copy, because a second plan could be refused with all the work already done.
        with closing(staged.open()) as handle:
            for _, box in cells(target.cuts):
                piece = np.empty_like(target.view(box), expr.dtype)
                handle.read(box, piece)
                target.view(box)[...] = piece


def _overlaps(stored: Stored, values: Values, written: Mapping | None) -> bool:
    if isinstance(stored, InMemory):
        if np.may_share_memory(stored.values, values):
            return True
        read: Mapping | StridedFile | None = written and mapping(stored.values)
    else:
        read = stored if isinstance(stored, StridedFile) else None
    if written is None or read is None:
        return False
    try:
        return os.path.samefile(read.path, written.path)
    except FileNotFoundError:  # renamed or unlinked since it was mapped, so it cannot be ruled out
        return True
