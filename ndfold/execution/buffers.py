"""Storing into NumPy arrays, so that a write never reads its own output."""

from __future__ import annotations

import os
import tempfile
from typing import Any

import numpy as np

from ndfold.devices import assign, may_overlap, on_device, settle
from ndfold.execution.computation import Computation
from ndfold.ir.dtypes import supported
from ndfold.ir.indexing import subscript
from ndfold.ir.node import Expr, Operand
from ndfold.ir.operations import fitted, narrowed
from ndfold.ir.ops import Op
from ndfold.ir.rewriting import nodes
from ndfold.storage.mapped import Mapping, mapping
from ndfold.storage.memory import PIECE_BYTES, InMemory
from ndfold.storage.pieces import DaskSource
from ndfold.storage.protocol import Stored, Values
from ndfold.storage.publish import sized
from ndfold.storage.sliced import Sliced
from ndfold.storage.staging import StagingFiles, staged_layout


def store(value: Operand, buffer: Any, owner: str, region: Any = None, **scheduling: Any) -> None:
    """Write `value`, broadcast and cast, into a NumPy array that errors call `owner`."""
    device = on_device(buffer)
    if not device and (not isinstance(buffer, np.ndarray) or isinstance(buffer, np.ma.MaskedArray)):
        raise TypeError(f"{owner} must be a NumPy array or a CuPy array, not {type(buffer).__name__}.")
    if not device and not buffer.flags.writeable:
        raise ValueError(f"{owner} is read-only.")
    values = buffer if device else np.asarray(buffer)
    if region is not None:
        subscript(region, values.shape)  # any other kind of index would give a copy
        parts = region if isinstance(region, tuple) else (region,)
        values = values[parts if ... in parts else (*parts, ...)]
    expr = fitted(narrowed(value, supported(values.dtype, owner), owner), values.shape)
    mapped = None if device else mapping(values)
    if not any(x.op is Op.SOURCE and _overlaps(x.attr, values, mapped) for x in nodes(expr)):
        Computation([expr], [InMemory(values)], **scheduling).run()
        return
    staging = Computation([expr], [None], stays_on_device=device, **scheduling)
    if staging.plan.refusal:
        # Beside a mapped target there is a disk, whereas the temporary folder may be in memory.
        _store_through_file(expr, values, (mapped and os.path.dirname(mapped.path)) or None, **scheduling)
    else:
        assign(values, *staging.run())
        settle(values)


def _store_through_file(expr: Expr, values: Values, parent: str | None, **scheduling: Any) -> None:
    target = InMemory(values)
    with tempfile.TemporaryDirectory(prefix=".ndfold-", dir=parent) as folder:
        layout = staged_layout(target, tuple(map(range, values.shape)), PIECE_BYTES)
        staging = StagingFiles(
            [layout], lambda _, nbytes: sized(os.path.join(folder, "staged"), nbytes, folder)
        )
        Computation([expr], [None], staging=staging, **scheduling).run()
        staging.made[0].copy_into(target, range(layout.tiles))


def _overlaps(stored: Stored, values: Values, written: Mapping | None) -> bool:
    if isinstance(stored, DaskSource | Sliced):  # another library's code may read anything
        return True
    if isinstance(stored, InMemory) and may_overlap(stored.values, values):
        return True
    return written is not None and stored.may_read(written.path)
