"""Strips of blocks give the bits that a block at a time gives."""

import os

import numpy as np
import pytest

import ndfold as nf
from ndfold.backends.llvm import LLVMBackend
from ndfold.runtime.strips import Strips

JOBS = {
    "whole": lambda x: (x.sum(), x.argmax(), x.var()),
    "rows": lambda x: x.logsumexp(-1),
    "columns beside rows": lambda x: (x.var(0), x.max(1)),
    "a second pass": lambda x: (x - x.mean(0)).norm2(),
    "elementwise": lambda x: x * 2 + nf.arange(len(x))[:, None],
    "two places in one source": lambda x: nf.vecdot(x[1:], x[:-1], axis=None),
    "a new axis": lambda x: (x[:, None] * x[7]).sum((0, 1)),
    "generated": lambda x: nf.random(x.shape, seed=1, chunks=(3, -1)).mean(),
}
NOT_IN_STRIPS = {
    "backward": lambda x: x[::-1].argmin(),
    "gaps": lambda x: x[::2, ::2].sum(),
    "assigned": lambda x: nf.concat([x[:9] + 1, x]).sum(),
    "left to numpy": lambda x: nf.sin(x).sum(),
}


@pytest.fixture
def strips(monkeypatch):
    """Whether each strip that was tried ran."""
    ran, run = [], Strips.run

    def recorded(*args):
        ran.append((result := run(*args)) is not None)
        return result

    monkeypatch.setattr(Strips, "run", recorded)
    with nf.options(backend="llvm"):
        yield ran


@pytest.fixture
def path(tmp_path):
    np.save(tmp_path / "x.npy", np.random.default_rng(0).standard_normal((203, 37)))
    return tmp_path / "x.npy"


@pytest.mark.parametrize("job", JOBS | NOT_IN_STRIPS)
@pytest.mark.parametrize("in_memory", [False, True])
def test_no_bit_changes(job, in_memory, path, strips, monkeypatch):
    x = nf.asarray(np.load(path) if in_memory else nf.open(path), chunks=(3, -1))
    lazy = (JOBS | NOT_IN_STRIPS)[job](x)
    batched = nf.compute(lazy)
    assert any(strips) == (job in JOBS)
    monkeypatch.setattr(LLVMBackend, "batch", lambda _: None)
    np.testing.assert_equal(batched, nf.compute(lazy))


def test_a_file_cut_short_during_a_strip(path, strips, monkeypatch):
    def batch(backend, whole=LLVMBackend.batch):
        return lambda calls: os.truncate(path, 1000) or whole(backend)(calls)

    monkeypatch.setattr(LLVMBackend, "batch", batch)
    with pytest.raises(nf.SourceChangedError):
        nf.open(path, chunks=(3, -1)).sum().compute()
    assert strips and not any(strips)
