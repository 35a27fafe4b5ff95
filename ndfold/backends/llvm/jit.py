"""Compiling kernels for this processor, and calling them."""

from __future__ import annotations

import array
import ctypes
import threading
import time
from collections.abc import Sequence
from functools import cache
from typing import Any

from ndfold.backends.llvm.kernel import kernel_source
from ndfold.backends.llvm.loops import Kernel
from ndfold.backends.protocol import Launch

# Calls each kernel in a table of (address, argument count, arguments...) that ends with 0, so
# that all the sweeps of a block cost one release of the GIL.
_DRIVER = """
define void @drive(ptr %table, ptr %bases) nounwind {
entry:
  br label %next
next:
  %row = phi ptr [%table, %entry], [%following, %call]
  %kernel = load ptr, ptr %row
  %done = icmp eq ptr %kernel, null
  br i1 %done, label %end, label %call
call:
  %count_at = getelementptr i64, ptr %row, i64 1
  %count = load i64, ptr %count_at
  %arguments = getelementptr i64, ptr %row, i64 2
  call void %kernel(ptr %arguments, ptr %bases)
  %following = getelementptr i64, ptr %arguments, i64 %count
  br label %next
end:
  ret void
}

define void @drive_all(ptr %calls, i64 %count) nounwind {
entry:
  br label %next
next:
  %i = phi i64 [0, %entry], [%following, %call]
  %done = icmp eq i64 %i, %count
  br i1 %done, label %end, label %call
call:
  %table_at = getelementptr [2 x ptr], ptr %calls, i64 %i, i64 0
  %bases_at = getelementptr [2 x ptr], ptr %calls, i64 %i, i64 1
  %table = load ptr, ptr %table_at
  %bases = load ptr, ptr %bases_at
  call void @drive(ptr %table, ptr %bases)
  %following = add i64 %i, 1
  br label %next
end:
  ret void
}
"""

# A kernel that reads from a file. Its arguments are those of `Compiler.reader`.
_READER = f"""
%Arguments = type {{i64, ptr, i64, i64, ptr, ptr, ptr}}

define internal i64 @nanoseconds(ptr %clock) nounwind {{
  %time = alloca {{i64, i64}}
  call i32 %clock(i32 {time.CLOCK_MONOTONIC}, ptr %time)
  %both = load {{i64, i64}}, ptr %time
  %seconds = extractvalue {{i64, i64}} %both, 0
  %part = extractvalue {{i64, i64}} %both, 1
  %whole = mul i64 %seconds, 1000000000
  %now = add i64 %whole, %part
  ret i64 %now
}}

define void @read_tile(ptr %arguments, ptr %bases) nounwind {{
  %given = load %Arguments, ptr %arguments
  %wide_file = extractvalue %Arguments %given, 0
  %tile = extractvalue %Arguments %given, 1
  %nbytes = extractvalue %Arguments %given, 2
  %base = extractvalue %Arguments %given, 3
  %status = extractvalue %Arguments %given, 4
  %pread = extractvalue %Arguments %given, 5
  %clock = extractvalue %Arguments %given, 6
  %file = trunc i64 %wide_file to i32
  %offset_at = getelementptr i64, ptr %bases, i64 %base
  %offset = load i64, ptr %offset_at
  %before = call i64 @nanoseconds(ptr %clock)
  %got = call i64 %pread(i32 %file, ptr %tile, i64 %nbytes, i64 %offset)
  %after = call i64 @nanoseconds(ptr %clock)
  %short = icmp ne i64 %got, %nbytes
  %failed = zext i1 %short to i64
  %spent = sub i64 %after, %before
  %first = insertelement <2 x i64> poison, i64 %failed, i32 0
  %added = insertelement <2 x i64> %first, i64 %spent, i32 1
  %old = load <2 x i64>, ptr %status, align 8
  %new = add <2 x i64> %old, %added
  store <2 x i64> %new, ptr %status, align 8
  ret void
}}
"""


class Compiler:
    """Holds the machine code of every kernel compiled so far. It is safe across threads."""

    def __init__(self, cpu: str | None = None, features: str | None = None) -> None:
        import llvmlite.binding as llvm  # only now, so that the numpy backend works without it

        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        features = llvm.get_host_cpu_features().flatten() if features is None else features
        triple = llvm.get_process_triple()
        self.cpu = cpu or llvm.get_host_cpu_name()
        machine = llvm.Target.from_triple(triple).create_target_machine(
            cpu=self.cpu, features=features, opt=2, jit=True
        )
        self._has_half = "+f16c" in features or triple.startswith(("aarch64", "arm64"))
        self._parse = llvm.parse_assembly
        self._engine = llvm.create_mcjit_compiler(self._parse(""), machine)
        self._addresses: dict[Kernel, int] = {}
        self._lock = threading.Lock()
        driver = self._compile(_DRIVER + _READER, "drive")
        drive_all, self._read_tile = map(self._engine.get_function_address, ("drive_all", "read_tile"))
        self._drive_all = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(drive_all)
        system = ctypes.CDLL(None)
        self._system = [
            ctypes.cast(f, ctypes.c_void_p).value or 0 for f in (system.pread, system.clock_gettime)
        ]
        self._drive = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)(driver)
        self._drive_briefly = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)(driver)

    def _compile(self, source: str, name: str) -> int:
        module = self._parse(source)
        module.verify()
        self._engine.add_module(module)
        self._engine.finalize_object()
        return int(self._engine.get_function_address(name))

    def address(self, kernel: Kernel) -> int:
        with self._lock:
            if kernel not in self._addresses:
                name = f"kernel{len(self._addresses)}"
                self._addresses[kernel] = self._compile(kernel_source(kernel, name, self._has_half), name)
            return self._addresses[kernel]

    def launcher(self, rows: Sequence[int], brief: bool) -> Launch:
        """`brief` work keeps the GIL, since getting it back can take longer than the work."""
        table, drive = array.array("q", rows), self._drive_briefly if brief else self._drive

        def launch(bases: array.array[int], owner: Compiler = self) -> None:  # its code must outlive this
            drive(table.buffer_info()[0], bases.buffer_info()[0])

        vars(launch)["table"] = table.buffer_info()[0]
        return launch

    def reader(self, arguments: Sequence[int]) -> Launch:
        """See `Backend.reader`."""
        given = [*arguments, *self._system]
        return self.launcher([self._read_tile, len(given), *given, 0], brief=False)

    def run_batch(self, calls: Any) -> None:
        self._drive_all(calls.ctypes.data, calls.size // 2)


@cache
def compiler() -> Compiler:
    return Compiler()
