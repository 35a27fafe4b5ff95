"""Making files and filling buffers, so that a write never reads its own output."""

from __future__ import annotations

import os
import tempfile
from typing import Any

import numpy as np

from ndfold.expr.dtypes import unsigned
from ndfold.expr.node import Expr, bitcast, node, nodes
from ndfold.plan.layout import Layouts
from ndfold.runtime.execute import Computation
from ndfold.storage import formats, npy
from ndfold.storage.mapped import mapping
from ndfold.storage.memory import InMemory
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


def store(expr: Expr, values: Values, **scheduling: Any) -> None:
    """Write `expr`, which has the shape and the dtype of `values`, into them."""
    target = InMemory(values, "target")
    if not any(x.op == "source" and _overlaps(x.attr, values) for x in nodes(expr)):
        Computation([expr], [target], **scheduling).run()
        return
    staging = Computation([expr], [None], **scheduling)
    if not staging.plan.refusal:
        [values[...]] = staging.run()
        return
    if expr.dtype.kind == "V":  # .npy cannot name bfloat16
        expr, target = bitcast(expr, unsigned(expr.dtype)), InMemory(values.view(unsigned(expr.dtype)))
    # Beside a mapped target there is a disk, whereas the temporary folder may be in memory.
    mapped = mapping(values)
    with tempfile.TemporaryDirectory(
        prefix=".ndfold-", dir=mapped and os.path.dirname(mapped.path)
    ) as folder:
        path = os.path.join(folder, "staged.npy")
        save(expr, path, False, **scheduling)
        [staged] = formats.members(path).values()
        Computation([source(staged)], [target], scheduler="threads").run()


def _overlaps(stored: Stored, values: Values) -> bool:
    if isinstance(stored, InMemory) and np.may_share_memory(stored.values, values):
        return True
    written = mapping(values)
    read = (
        mapping(stored.values)
        if isinstance(stored, InMemory)
        else stored
        if isinstance(stored, StridedFile)
        else None
    )
    if written is None or read is None:
        return False
    return (
        os.path.exists(read.path)
        and os.path.exists(written.path)
        and os.path.samefile(read.path, written.path)
    )
