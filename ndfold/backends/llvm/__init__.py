"""The default CPU backend: fused loops as explicit SIMD loops, compiled by LLVM through llvmlite."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import cache, lru_cache

from ndfold.backends.fused_loop import FusedLoop, scalar_words
from ndfold.backends.llvm import instructions, jit, product_kernel, walk_launches
from ndfold.backends.llvm.cache_blocking import in_panels
from ndfold.backends.llvm.entry_launches import CompiledLoops
from ndfold.backends.llvm.loop_nest import LLVMKernel, arrange
from ndfold.backends.llvm.machine_code import OUTSIDE_TASKS
from ndfold.backends.protocol import Address, Backend, Launch, Recorder
from ndfold.ir.dtypes import DType
from ndfold.ir.indexing import Shape, volume
from ndfold.ir.program import Instruction

_BRIEF = 2**16  # element operations: some microseconds
_OPAQUE_POINTERS = (0, 45)  # an earlier llvmlite cannot read the kernels, and says so on stderr at each try


class LLVMBackend(Backend):
    name = "llvm"
    priority = 10
    generates_code = True
    entry_loops = vector_loops = CompiledLoops()
    block_elements = 2**20  # 4 MiB of float32: Python's share is small, and later loops still hit the cache

    def obstacle(self) -> str | None:
        try:
            if (release := _llvmlite_release()) < _OPAQUE_POINTERS:
                return f"llvmlite {release[0]}.{release[1]} is too old; upgrade it"
            with OUTSIDE_TASKS:
                jit.compiler()
        except (ImportError, OSError, RuntimeError) as error:
            return f"llvmlite failed to start ({error})"
        return None

    def device(self) -> str:
        return f"CPU ({jit.compiler().cpu})"

    def compiles(self, instruction: Instruction, takes: tuple[DType, ...]) -> bool:
        return instructions.supports(instruction.op, takes, instruction.dtype)

    def sources(self, fused_loop: FusedLoop, shape: Shape) -> list[str]:
        processor = instructions.Processor(True, False) if self.obstacle() else jit.compiler().processor
        launches = _arranged(fused_loop, shape, defaultdict(lambda: Address(0, 0)), processor.avx512)
        return [
            jit.source_of(kernel, "kernel", processor) for kernel in dict.fromkeys(k for k, _ in launches)
        ]

    def walk_bytes(self, fused_loop: FusedLoop, block: Shape) -> int:
        return walk_launches.scratch_bytes(fused_loop, block)

    def sparse_multiplier(self, by_columns: bool, index_dtype: DType, width: int) -> Launch:
        return jit.compiler().launch(product_kernel.launches(by_columns, index_dtype, width))

    def recorder(self) -> Recorder:
        return jit.compiler()

    def bind(self, fused_loops: Sequence[FusedLoop], shape: Shape, addresses: dict[int, Address]) -> Launch:
        return _bound(jit.compiler(), tuple(fused_loops), shape, tuple(addresses.items()))


@cache
def _llvmlite_release() -> tuple[int, ...]:
    import llvmlite  # only now, so that the other backends work without it

    return tuple(map(int, re.findall(r"\d+", llvmlite.__version__)[:2]))


def _arranged(
    fused_loop: FusedLoop, shape: Shape, addresses: dict[int, Address], wide: bool, fetch_next: bool = False
) -> Sequence[tuple[LLVMKernel | walk_launches.WalkKernel, list[int]]]:
    if fused_loop.walks:
        return list(walk_launches.arrange(fused_loop, shape, addresses))
    return [arrange(fused_loop, shape, addresses, wide, fetch_next)]


@lru_cache(maxsize=512)
def _bound(
    compiler: jit.Compiler,
    fused_loops: tuple[FusedLoop, ...],
    shape: Shape,
    addresses: tuple[tuple[int, Address], ...],
) -> Launch:
    calls = []
    for fused_loop, panel, moved, fetch_next in in_panels(fused_loops, shape, dict(addresses)):
        for kernel, arguments in _arranged(fused_loop, panel, moved, compiler.processor.avx512, fetch_next):
            calls.append((kernel, arguments + scalar_words(fused_loop, shape)))
    work = sum(volume(shape, fused_loop.axes) * len(fused_loop.body) for fused_loop in fused_loops)
    return compiler.launch(calls, brief=work < _BRIEF)
