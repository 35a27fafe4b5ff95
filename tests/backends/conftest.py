import platform
from functools import cache

import pytest

import ndfold as nf
from ndfold.backends.llvm import jit
from ndfold.backends.numpy import evaluate


@cache
def _baseline_compiler():
    return jit.Compiler(cpu="x86-64", features="")


@pytest.fixture(params=["host", "baseline"])
def processor(request, monkeypatch):
    """The llvm backend, for this processor and for one without FMA, AVX or float16 conversions."""
    if request.param == "baseline":
        if platform.machine() not in ("x86_64", "AMD64"):
            pytest.skip("not an x86 processor")
        monkeypatch.setattr(jit, "compiler", _baseline_compiler)
    with nf.options(backend="llvm"):
        yield


@pytest.fixture
def left_to_numpy(monkeypatch):
    """The ops that NumPy evaluates during a test on the llvm backend."""
    ops, step = set(), evaluate.step

    def recorded(instructions, *args):
        ops.add(instructions[0].op)
        step(instructions, *args)

    monkeypatch.setattr(evaluate, "step", recorded)
    with nf.options(backend="llvm"):
        yield ops
