"""Compiling kernels for this processor, and calling them."""

from __future__ import annotations

import array
import ctypes
import itertools
import threading
from collections.abc import Iterable, Sequence
from functools import cache, partial
from typing import cast

import numpy as np

from ndfold.backends.llvm.driver import DRIVER, READ_ROWS
from ndfold.backends.llvm.instructions import Processor
from ndfold.backends.llvm.kernel import kernel_source
from ndfold.backends.llvm.loop_nest import LLVMKernel, copying
from ndfold.backends.llvm.product_kernel import ProductKernel
from ndfold.backends.llvm.record_kernel import RecordBuilder
from ndfold.backends.llvm.walk_kernel import WalkBuilder
from ndfold.backends.llvm.walk_launches import WalkKernel
from ndfold.backends.llvm.window_selection import SelectionKernel
from ndfold.backends.protocol import Call, Launch
from ndfold.ir.indexing import Shape

Kernel = LLVMKernel | WalkKernel | SelectionKernel | ProductKernel

# LLVM's levels of code generation. The first compiles four times as soon, and gives the same bits.
QUICK, TUNED = 0, 2


def source_of(kernel: Kernel, name: str, processor: Processor) -> str:
    if isinstance(kernel, SelectionKernel):
        return kernel.source(name)
    if isinstance(kernel, ProductKernel):
        return kernel.source(name, processor)
    if isinstance(kernel, WalkKernel):
        return (RecordBuilder if kernel.record else WalkBuilder)(kernel, processor).built(name)
    return kernel_source(kernel, name, processor)


class Compiler:
    """A `Recorder` that holds the code of every kernel compiled so far. It is safe across threads."""

    def __init__(self, cpu: str | None = None, features: str | None = None) -> None:
        import llvmlite.binding as llvm  # only now, so that the numpy backend works without it

        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        features = llvm.get_host_cpu_features().flatten() if features is None else features
        triple = llvm.get_process_triple()
        self.cpu = cpu or llvm.get_host_cpu_name()
        machine = partial(llvm.Target.from_triple(triple).create_target_machine, self.cpu, features, jit=True)
        has_half = "+f16c" in features or triple.startswith(("aarch64", "arm64"))
        self.processor = Processor(has_half, "+avx512f" in features)
        self._parse = llvm.parse_assembly
        self._engines = {
            level: llvm.create_mcjit_compiler(self._parse(""), machine(opt=level)) for level in (QUICK, TUNED)
        }
        self._addresses: dict[Kernel, int] = {}
        self._read_rows = 0
        self._lock = threading.Lock()
        driver = self._compile(DRIVER, "drive", QUICK)
        self._run_at, self._read = map(self._engines[QUICK].get_function_address, ("run_at", "read_tile"))
        self.drive = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)(driver)
        self.drive_briefly = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)(driver)

    def _compile(self, source: str, name: str, level: int) -> int:
        module, engine = self._parse(source), self._engines[level]
        module.verify()
        engine.add_module(module)
        engine.finalize_object()
        return int(engine.get_function_address(name))

    def address(self, kernel: Kernel) -> int:
        with self._lock:
            if kernel not in self._addresses:
                name = f"kernel{len(self._addresses)}"
                level = QUICK if isinstance(kernel, LLVMKernel) and kernel.is_scalar else TUNED
                self._addresses[kernel] = self._compile(source_of(kernel, name, self.processor), name, level)
            return self._addresses[kernel]

    def tape(self, calls: Sequence[Call]) -> Launch:
        tables = [cast(CallTable, launch) for launch, _ in calls]
        rows = [
            (self._run_at, [table.address, len(addresses), *itertools.chain(*addresses)])
            for table, (_, addresses) in zip(tables, calls, strict=True)
        ]
        return CallTable(self, rows, brief=len(tables) == 1 and tables[0].brief, called=set(tables))

    def reader(self, nbytes: int, runs: int, step: int, spacing: int) -> Launch:
        return CallTable(self, [(self._read, [nbytes, runs, step, spacing, *_system_functions()])])

    def row_reader(self, nbytes: int) -> Launch:
        with self._lock:
            self._read_rows = self._read_rows or self._compile(READ_ROWS, "read_rows", TUNED)
        pread, _ = _system_functions()
        return CallTable(self, [(self._read_rows, [nbytes, pread])])

    def copier(self, lengths: Shape, strides: Shape, placed: Shape, itemsize: int) -> Launch:
        kernel, arguments = copying(
            lengths, strides, placed, np.dtype("c16" if itemsize == 16 else f"u{itemsize}")
        )
        return CallTable(self, [(self.address(kernel), arguments)])


class CallTable:
    """A launch that calls kernels in order, from a table of their addresses and arguments."""

    def __init__(
        self,
        compiler: Compiler,
        rows: Sequence[tuple[int, list[int]]],
        brief: bool = False,
        called: Iterable[CallTable] = (),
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
def _system_functions() -> list[int]:
    system = ctypes.CDLL(None)
    return [ctypes.cast(f, ctypes.c_void_p).value or 0 for f in (system.pread, system.clock_gettime)]


@cache
def compiler() -> Compiler:
    return Compiler()
