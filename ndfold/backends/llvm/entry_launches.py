"""The `EntryLoops`, as calls of compiled kernels."""

from __future__ import annotations

import array
from collections.abc import Callable

from ndfold.backends.entry_loops import EntryLoops, Vector
from ndfold.backends.llvm import jit
from ndfold.backends.llvm.entry_kernels import EntryKernel


def _compiled(loop: str) -> Callable[..., None]:
    def run(_: EntryLoops, *vectors: Vector) -> None:
        launch = jit.compiler().launch([(EntryKernel(loop, tuple([each.dtype for each in vectors])), [])])
        launch(array.array("q", [len(vectors[0]), *[each.ctypes.data for each in vectors]]))

    return run


class CompiledLoops(EntryLoops):
    look_up = _compiled("look_up")
    copy_runs = _compiled("copy_runs")
    copy_kept = _compiled("copy_kept")
    sort_runs = _compiled("sort_runs")
    deal = _compiled("deal")
    merge_runs = _compiled("merge_runs")
