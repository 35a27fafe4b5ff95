"""Compiling kernels for this processor, and calling them."""

from __future__ import annotations

import array
import ctypes
import threading
from collections.abc import Sequence
from functools import cache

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
        driver = self._compile(_DRIVER, "drive")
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

        return launch


@cache
def compiler() -> Compiler:
    return Compiler()
