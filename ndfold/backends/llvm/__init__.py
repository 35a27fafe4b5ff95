"""The default CPU backend: sweeps as explicit SIMD loops, compiled by LLVM through llvmlite."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache

from ndfold.backends.llvm import instructions, jit
from ndfold.backends.llvm.kernel import kernel_source
from ndfold.backends.llvm.loops import arrange
from ndfold.backends.protocol import Backend, Batch, Launch, Place
from ndfold.backends.schedule import Sweep
from ndfold.expr.dtypes import DType
from ndfold.expr.indexing import Shape, volume
from ndfold.expr.program import Instruction

_BRIEF = 2**16  # element operations: some microseconds


class LLVMBackend(Backend):
    name = "llvm"
    priority = 10
    generates_code = True
    block_elements = 2**20  # 4 MiB of float32: Python's share is small, and later sweeps still hit the cache

    def obstacle(self) -> str | None:
        try:
            jit.compiler()
        except (ImportError, OSError, RuntimeError) as error:
            return f"llvmlite failed to start ({error})"
        return None

    def device(self) -> str:
        return f"CPU ({jit.compiler().cpu})"

    def compiles(self, instruction: Instruction, takes: tuple[DType, ...]) -> bool:
        return instructions.supports(instruction.op, takes, instruction.dtype)

    def sources(self, sweep: Sweep, shape: Shape) -> list[str]:
        kernel, _ = arrange(sweep, shape, defaultdict(lambda: Place(0, 0)))
        return [kernel_source(kernel, "kernel", has_half=True)]

    def batch(self) -> Batch | None:
        return jit.compiler().run_batch

    def reader(self, file: int, address: int, nbytes: int, base: int, status: int) -> Launch:
        return jit.compiler().reader([file, address, nbytes, base, status])

    def bind(self, sweeps: Sequence[Sweep], shape: Shape, places: dict[int, Place]) -> Launch:
        return _bound(jit.compiler(), tuple(sweeps), shape, tuple(places.items()))


@lru_cache(maxsize=512)
def _bound(
    compiler: jit.Compiler, sweeps: tuple[Sweep, ...], shape: Shape, placed: tuple[tuple[int, Place], ...]
) -> Launch:
    table, places = list[int](), dict(placed)
    for sweep in sweeps:
        kernel, arguments = arrange(sweep, shape, places)
        table += [compiler.address(kernel), len(arguments), *arguments]
    work = sum(volume(shape, sweep.axes) * len(sweep.body) for sweep in sweeps)
    return compiler.launcher([*table, 0], brief=work < _BRIEF)
