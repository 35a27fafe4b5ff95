"""Compiling kernels for this processor, and calling them."""

from __future__ import annotations

import array
import ctypes
import itertools
import threading
from collections.abc import Iterable, Sequence
from functools import cache, lru_cache
from typing import cast

import numpy as np

from ndfold.backends.llvm.driver import DRIVER, READ_ROWS
from ndfold.backends.llvm.entry_kernels import EntryKernel
from ndfold.backends.llvm.instructions import Processor
from ndfold.backends.llvm.kernel import kernel_source
from ndfold.backends.llvm.loop_nest import LLVMKernel, copying
from ndfold.backends.llvm.machine_code import QUICK, TUNED, Loader, MachineCode
from ndfold.backends.llvm.product_kernel import ProductKernel
from ndfold.backends.llvm.record_kernel import RecordBuilder
from ndfold.backends.llvm.screen_kernels import CodingKernel, ScreenKernel
from ndfold.backends.llvm.walk_kernel import WalkBuilder
from ndfold.backends.llvm.walk_launches import WalkKernel
from ndfold.backends.llvm.window_selection import SelectionKernel
from ndfold.backends.protocol import Call, Launch
from ndfold.ir.indexing import Shape

Kernel = LLVMKernel | WalkKernel | SelectionKernel | ProductKernel | CodingKernel | ScreenKernel | EntryKernel

KEPT_KERNELS = 1024  # each takes about 50 KB and two of the 65,530 mappings that Linux allows a process


def source_of(kernel: Kernel, name: str, processor: Processor) -> str:
    if isinstance(kernel, SelectionKernel):
        return kernel.source(name)
    if isinstance(kernel, ProductKernel | CodingKernel | ScreenKernel | EntryKernel):
        return kernel.source(name, processor)
    if isinstance(kernel, WalkKernel):
        return (RecordBuilder if kernel.record else WalkBuilder)(kernel, processor).built(name)
    return kernel_source(kernel, name, processor)


class Compiler:
    """A `Recorder` that keeps the code of the kernels last asked for. It is safe across threads.

    An older kernel's code is freed with the last `CallTable` that calls it.
    """

    def __init__(self, cpu: str | None = None, features: str | None = None) -> None:
        self._loader = Loader(cpu, features)
        self.cpu, self.processor = self._loader.cpu, self._loader.processor
        self._compiled = lru_cache(KEPT_KERNELS)(self._compile)
        self._read_rows: MachineCode | None = None
        self._lock = threading.Lock()
        self._driver = self._loader.load(DRIVER, QUICK, "drive", "run_at", "read_tile", "check")
        drive, self._run_at, self._read, self._check = self._driver.addresses.values()
        self.drive = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)(drive)
        self.drive_briefly = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)(drive)

    def _compile(self, kernel: Kernel) -> MachineCode:
        level = QUICK if isinstance(kernel, LLVMKernel) and kernel.is_scalar else TUNED
        return self._loader.load(source_of(kernel, "kernel", self.processor), level, "kernel")

    def launch(self, calls: Iterable[tuple[Kernel, list[int]]], brief: bool = False) -> Launch:
        """A launch that calls each kernel in turn, with its arguments."""
        with self._lock:
            compiled = [(self._compiled(kernel), arguments) for kernel, arguments in calls]
        rows = [(code.addresses["kernel"], arguments) for code, arguments in compiled]
        return CallTable(self, rows, brief, called={code for code, _ in compiled})

    def tape(self, calls: Sequence[Call]) -> Launch:
        tables = [cast(CallTable, launch) for launch, _ in calls]
        rows = [
            (self._run_at, [table.address, len(addresses), *itertools.chain(*addresses)])
            for table, (_, addresses) in zip(tables, calls, strict=True)
        ]
        return CallTable(self, rows, brief=len(tables) == 1 and tables[0].brief, called=set(tables))

    def reader(self, nbytes: int, runs: int, step: int, spacing: int) -> Launch:
        return CallTable(self, [(self._read, [nbytes, runs, step, spacing])])

    def checker(self, count: int) -> Launch:
        return CallTable(self, [(self._check, [count])])

    def row_reader(self, nbytes: int) -> Launch:
        with self._lock:
            self._read_rows = self._read_rows or self._loader.load(READ_ROWS, TUNED, "read_rows")
        return CallTable(self, [(self._read_rows.addresses["read_rows"], [nbytes])])

    def copier(self, lengths: Shape, strides: Shape, placed: Shape, itemsize: int) -> Launch:
        dtype = np.dtype("c16" if itemsize == 16 else f"u{itemsize}")
        return self.launch([copying(lengths, strides, placed, dtype)])


class CallTable:
    """A launch that calls kernels in order, from a table of their addresses and arguments."""

    def __init__(
        self,
        compiler: Compiler,
        rows: Sequence[tuple[int, list[int]]],
        brief: bool = False,
        called: Iterable[CallTable | MachineCode] = (),
    ) -> None:
        """`brief` work keeps the GIL, since getting it back can take longer than the work."""
        words = (word for kernel, arguments in rows for word in (kernel, len(arguments), *arguments))
        self._words = array.array("q", [*words, 0])
        self._compiler, self._called = compiler, called  # the words point into these
        self.address, self.brief = self._words.buffer_info()[0], brief

    def __call__(self, bases: array.array[int]) -> None:
        drive = self._compiler.drive_briefly if self.brief else self._compiler.drive
        drive(self.address, bases.buffer_info()[0])


@cache
def compiler() -> Compiler:
    return Compiler()
