"""The `EntryLoops` and the `VectorLoops`, as calls of compiled kernels."""

from __future__ import annotations

import array
from collections.abc import Callable
from functools import lru_cache

from ndfold.backends.entry_loops import EntryLoops, Vector
from ndfold.backends.llvm import jit
from ndfold.backends.llvm.entry_kernels import EntryBuilder, EntryKernel
from ndfold.backends.llvm.entry_products import EntryProductBuilder
from ndfold.backends.llvm.machine_code import OUTSIDE_TASKS
from ndfold.backends.protocol import Launch


@lru_cache(maxsize=256)
def _launch(compiler: jit.Compiler, kernel: EntryKernel) -> Launch:
    with OUTSIDE_TASKS:
        return compiler.launch([(kernel, [])])


def _compiled(loop: str, builder: type[EntryBuilder] = EntryBuilder) -> Callable[..., None]:
    def run(_: EntryLoops, *vectors: Vector) -> None:
        launch = _launch(jit.compiler(), EntryKernel(builder, loop, tuple([each.dtype for each in vectors])))
        launch(array.array("q", [word for each in vectors for word in (each.ctypes.data, len(each))]))

    return run


class CompiledLoops(EntryLoops):
    look_up = _compiled("look_up")
    bisect = _compiled("bisect")
    fill_runs = _compiled("fill_runs")
    copy_runs = _compiled("copy_runs")
    copy_kept = _compiled("copy_kept")
    sort_runs = _compiled("sort_runs")
    count = _compiled("count")
    deal = _compiled("deal")
    merge_runs = _compiled("merge_runs")
    sum_rows = _compiled("sum_rows", EntryProductBuilder)
    add_columns = _compiled("add_columns", EntryProductBuilder)
    multiply_rows = _compiled("multiply_rows", EntryProductBuilder)
