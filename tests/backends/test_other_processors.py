"""The generated code on processors unlike this one."""

import platform
import re

import llvmlite.binding as llvm
import ml_dtypes
import numpy as np
import pytest
from scipy.special import entr, logsumexp

import ndfold as nf
from ndfold.backends.llvm import jit
from ndfold.backends.llvm.driver import DRIVER
from ndfold.backends.llvm.instructions import Processor

DTYPES = [np.dtype(each) for each in ("f4", "f8", "f2", ml_dtypes.bfloat16, "i1")]


def jobs(values):
    """Each with what NumPy or SciPy makes of it. Rounding and float16 are where libraries get called."""
    x, exact = nf.asarray(values), values.astype("f8")
    yield x.sum(), exact.sum()
    yield x.var(axis=0), exact.var(axis=0)
    yield x.logsumexp(axis=1), logsumexp(exact, axis=1)
    yield abs(x).entropy(), entr(abs(exact)).sum()
    yield x.argmax(axis=1), exact.argmax(axis=1)
    yield x * x, values * values
    for width in 3, 10:  # short rows
        rows = np.resize(values, (70, width))
        yield nf.asarray(rows) * rows[0], rows * rows[0]
        yield nf.asarray(rows).max(axis=1), rows.max(axis=1)
    for op in "floor", "ceil", "rint", "trunc":
        yield getattr(nf, op)(x.astype("f8" if values.itemsize == 8 else "f4")), getattr(np, op)(exact)


def data(dtype):
    return (np.random.default_rng(0).standard_normal((5, 77)) * 4).astype(dtype)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it runs x86-64 code")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("features", ["", "+avx2,+fma,+f16c"])
def test_older_x86_64_is_right(dtype, features, monkeypatch):
    if features and not llvm.get_host_cpu_features()["avx2"]:
        pytest.skip("this processor has no AVX2")
    baseline = jit.Compiler("x86-64", features)
    monkeypatch.setattr(jit, "compiler", lambda: baseline)
    lazy, expected = zip(*jobs(data(dtype)), strict=True)
    with nf.options(backend="llvm"):
        for got, wanted in zip(nf.compute(*lazy), expected, strict=True):
            np.testing.assert_allclose(got.astype("f8"), wanted.astype("f8"), rtol=1e-6)


@pytest.mark.parametrize("avx512", [False, True])
@pytest.mark.parametrize("width", [7, 10, 15])
def test_short_rows_of_bytes_are_masked_only_with_avx512(width, avx512, monkeypatch):
    monkeypatch.setattr(jit.compiler(), "processor", Processor(has_half=True, avx512=avx512))
    job = nf.asarray(np.ones((50_000, width), "u1")).argmax(axis=1)
    assert ("llvm.masked.gather" in str(job.explain(backend="llvm", source=True).source)) != avx512


@pytest.mark.parametrize(
    ("triple", "cpu", "register"),
    [
        ("x86_64-unknown-linux-gnu", "skylake-avx512", "zmm"),
        ("aarch64-unknown-linux-gnu", "generic", r"\.2d"),
        ("arm64-apple-darwin", "apple-m1", r"\.2d"),
    ],
)
def test_it_compiles_with_no_unresolved_symbol(triple, cpu, register, monkeypatch):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple(triple).create_target_machine(cpu=cpu, opt=2)
    monkeypatch.setattr(jit.compiler(), "processor", Processor(has_half=True, avx512="avx512" in cpu))
    lazy = [job for dtype in DTYPES for job, _ in jobs(data(dtype))]
    kernels = nf.explain(*lazy, backend="llvm", source=True).source
    assembly = "".join(machine.emit_assembly(llvm.parse_assembly(kernel)) for kernel in kernels)
    assert re.search(register, assembly)
    assert ("vgetmantps" in assembly) == ("avx512" in cpu)
    assert not re.findall(r"^\s*(?:callq?|bl)\s+(\S+)", assembly, re.MULTILINE)
    assert "read_tile" in machine.emit_assembly(llvm.parse_assembly(DRIVER))
