"""What the llvm backend compiles, how it cuts long programs, and what it leaves to NumPy."""

import numpy as np
import pytest
from reductions.comparing import calls
from reductions.oracles import DTYPES, PAIRS

import ndfold as nf
from ndfold.api.reductions import REDUCTIONS
from ndfold.array import expression
from ndfold.backends.discovery import named
from ndfold.backends.llvm import LLVMBackend, jit
from ndfold.reductions.declaration import traced


@pytest.fixture
def fused_loops(monkeypatch):
    """For each run of compiled steps that is bound, how many fused loops it has."""
    counts, bind = [], LLVMBackend.bind

    def recorded(self, given, *args):
        counts.append(len(given))
        return bind(self, given, *args)

    monkeypatch.setattr(LLVMBackend, "bind", recorded)
    return counts


def every_reduction(x, **options):
    for name, parameters in calls(REDUCTIONS, np.random.default_rng(0)):
        yield name, REDUCTIONS[name](*[x, x[::-1]][: 1 + (name in PAIRS)], **options, **parameters)


@pytest.mark.parametrize("dtype", [dtype for dtype in DTYPES if dtype.kind != "c"], ids=str)
def test_every_op_of_a_real_fold_or_merge_compiles(dtype):
    x = nf.asarray(np.ones(3, dtype))
    for name, result in every_reduction(x, where=x > 0, keepdims=True):
        programs = traced(expression(result))
        for code in (programs.fold.instructions, programs.merge.instructions):
            for instruction in (i for i in code if i.args):
                takes = tuple(code[arg].dtype for arg in instruction.args)
                assert named("llvm").compiles(instruction, takes), (name, instruction.op, takes)


def test_no_reduction_of_floats_runs_in_numpy(left_to_numpy, fused_loops):
    x = nf.asarray(np.ones((216, 3), "f4"), chunks=(-1, 2))
    nf.compute(*(result for _, result in every_reduction(x, axis=1)), x.softmax(), x.log_softmax())
    assert fused_loops
    assert not left_to_numpy


def test_a_long_chain_is_cut_into_fused_loops(left_to_numpy, fused_loops):
    def chain(x):
        kept = []
        for i in range(400):
            x = abs(x * 0.75 - i % 7) + 0.125
            kept += [x] * (i % 90 == 0)  # values that outlive their fused loop
        return sum(kept, x)

    data = np.random.default_rng(0).random((5, 37), np.float32)
    result = chain(nf.asarray(data, chunks=(3, 37)))
    values, peaks = nf.compute(result, result.max(axis=0))
    np.testing.assert_array_equal(values, chain(data), strict=True)
    np.testing.assert_array_equal(peaks, chain(data).max(axis=0), strict=True)
    assert max(fused_loops) > 4
    assert not left_to_numpy


def test_many_folds_are_cut_into_fused_loops(left_to_numpy, fused_loops):
    data = np.arange(-50, 51, dtype=np.int32)
    results = nf.compute(*((nf.asarray(data[::-1]) * k).max() for k in range(40)))
    assert results == tuple(50 * k for k in range(40))
    assert max(fused_loops) > 1


@pytest.mark.parametrize("chunks", [None, (2, 16)])
def test_ops_left_to_numpy_between_compiled_ones(left_to_numpy, fused_loops, chunks):
    def formula(x, row, xp):
        waves = xp.cbrt(x * 2 + xp.log10(abs(row))) * x
        return abs(waves * 1j + row) - xp.nextafter(waves - 1, row) + abs(x) ** 0.3

    data = np.random.default_rng(0).normal(size=(5, 37))
    x = nf.asarray(data, chunks=chunks)
    result, wanted = formula(x, x[0], nf), formula(data, data[0], np)
    values, totals = nf.compute(result, result.abssum(axis=1))
    np.testing.assert_allclose(values, wanted, rtol=0, atol=1e-14)
    np.testing.assert_allclose(totals, abs(wanted).sum(axis=1), rtol=1e-14)
    assert {"cbrt", "log10", "nextafter", "power"} <= left_to_numpy
    assert not {"subtract", "fold"} & left_to_numpy
    assert len(fused_loops) > 1


def test_shapes_and_numbers_do_not_make_new_kernels(left_to_numpy, monkeypatch):
    assert (nf.asarray(np.ones(100)) * 2).sum().compute() == 200
    monkeypatch.setattr(jit, "kernel_source", lambda *args: pytest.fail("a new kernel was compiled"))
    assert (nf.asarray(np.ones(1001)) * 3).sum().compute() == 3003
