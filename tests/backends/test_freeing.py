"""Compiled kernels are freed, but never while something can call them."""

import array
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import ndfold as nf
from ndfold.backends import llvm
from ndfold.backends.llvm import jit
from ndfold.backends.protocol import Address


@pytest.fixture
def forgetful(monkeypatch):
    """A compiler that keeps only its last kernel."""
    monkeypatch.setattr(jit, "KEPT_KERNELS", 1)
    compiler = jit.Compiler()
    monkeypatch.setattr(jit, "compiler", lambda: compiler)
    return compiler


def executable_mappings():
    return Path("/proc/self/maps").read_text().count(" r-xp 00000000 00:00 0")


def copy_with_each_itemsize(compiler):
    for itemsize in (2, 4, 8, 16):
        compiler.copier((3,), (1,), (1,), itemsize)


@pytest.mark.skipif(sys.platform != "linux", reason="reads the mappings from /proc")
def test_mappings_do_not_grow(forgetful):
    copy_with_each_itemsize(forgetful)
    before = executable_mappings()
    for _ in range(5):
        copy_with_each_itemsize(forgetful)
    assert 0 < executable_mappings() <= before


def test_a_tape_keeps_its_kernels(forgetful):
    values, copied = np.arange(100, dtype="u1"), np.zeros(100, "u1")
    tape = forgetful.tape([(forgetful.copier((100,), (1,), (1,), 1), [Address(0, 0), Address(1, 0)])])
    copy_with_each_itemsize(forgetful)
    tape(array.array("q", [copied.ctypes.data, values.ctypes.data]))
    np.testing.assert_array_equal(copied, values)


def test_threads_compute_while_others_free_kernels(forgetful, monkeypatch):
    monkeypatch.setattr(llvm, "_bound", llvm._bound.__wrapped__)
    values = np.random.default_rng(0).integers(-9, 9, (600, 1000))

    def check(name):
        got = getattr(nf.asarray(values, chunks=(50, -1)) * 3, name)(axis=0).compute(backend="llvm")
        np.testing.assert_array_equal(got, getattr(values * 3, name)(axis=0))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(check, ["sum", "max", "min", "argmax"]))
