"""Turning LLVM IR into machine code, which stays loaded for as long as something refers to it."""

from __future__ import annotations

import ctypes
import threading
import weakref
from dataclasses import dataclass
from typing import Any

from ndfold import system
from ndfold.backends.llvm import disk_cache
from ndfold.backends.llvm.instructions import Processor

# LLVM's levels of code generation. The first compiles four times as soon, and gives the same bits.
QUICK, TUNED = 0, 2

# A fork must not find another thread inside LLVM. It waits for tasks, and for whoever holds this lock.
OUTSIDE_TASKS = threading.Lock()
system.at_fork(
    before=OUTSIDE_TASKS.acquire,
    after_in_parent=OUTSIDE_TASKS.release,
    after_in_child=lambda: OUTSIDE_TASKS._at_fork_reinit(),  # type: ignore[attr-defined]
)


@dataclass(eq=False)
class MachineCode:
    """One loaded module. Whatever holds one of its addresses must also hold this object."""

    addresses: dict[str, int]  # of its functions


class Loader:
    """Compiles and loads modules for one processor, in one thread at a time."""

    def __init__(self, cpu: str | None, features: str | None) -> None:
        import llvmlite.binding as llvm  # only now, so that the numpy backend works without it

        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        # At the level `QUICK`, LLVM's fast selector ends the process on some of AVX-512's masks of one lane.
        llvm.set_option("ndfold", option := "-fast-isel=false")
        for name, function in system.NATIVE_CALLS.items():
            llvm.add_symbol(f"system.{name}", ctypes.cast(function, ctypes.c_void_p).value)
        features = llvm.get_host_cpu_features().flatten() if features is None else features
        triple = llvm.get_process_triple()
        self.cpu = cpu or llvm.get_host_cpu_name()
        has_half = "+f16c" in features or triple.startswith(("aarch64", "arm64"))
        self.processor = Processor(has_half, "+avx512f" in features)
        self._llvm, self._target = llvm, llvm.Target.from_triple(triple)
        self._setup = f"{llvm.llvm_version_info} {option} {triple} {self.cpu} {features}"
        self._machines = {
            level: self._target.create_target_machine(self.cpu, features, opt=level, jit=True)
            for level in (QUICK, TUNED)
        }
        # Closing an engine takes llvmlite's lock, which a fork must not find held. So engines wait here for
        # the next load, which is part of a task, rather than close in whichever thread drops their code.
        self._unused_engines: list[Any] = []

    def load(self, source: str, level: int, *functions: str) -> MachineCode:
        llvm = self._llvm
        self._unused_engines.clear()
        object_file = disk_cache.cached(f"{self._setup} {level} {source}", lambda: self._emit(source, level))
        # LLVM frees machine code only with its engine.
        machine = self._target.create_target_machine(jit=True)
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
        engine.add_object_file(llvm.ObjectFileRef.from_data(object_file))
        code = MachineCode({name: engine.get_function_address(name) for name in functions})
        weakref.finalize(code, self._unused_engines.append, engine)
        return code

    def _emit(self, source: str, level: int) -> bytes:
        # LLVM frees constants only with their context.
        with self._llvm.create_context() as context, self._llvm.parse_assembly(source, context) as module:
            module.verify()
            return bytes(self._machines[level].emit_object(module))
