"""Strips of blocks give the bits that a block at a time gives."""

import os

import numpy as np
import pytest

import ndfold as nf
from ndfold.backends.llvm import LLVMBackend
from ndfold.stages.map_reduce.batches import BlockBatches
from ndfold.stages.map_reduce.tapes import Tape

JOBS = {
    "whole": lambda x: (x.sum(), x.argmax(), x.var()),
    "rows": lambda x: x.logsumexp(-1),
    "columns beside rows": lambda x: (x.var(0), x.max(1)),
    "a second pass": lambda x: (x - x.mean(0)).norm2(),
    "elementwise": lambda x: x * 2 + nf.arange(len(x))[:, None],
    "a new axis": lambda x: (x[:, None] * x[7]).sum((0, 1)),
    "generated": lambda x: nf.random(x.shape, seed=1, chunks=(3, -1)).mean(),
    "a slice beneath a join": lambda x: nf.concat([x[:9], x]).sum(),
    "beneath a join": lambda x: nf.concat([x[:9] + 1, x]).sum(),
    "two places in one source": lambda x: nf.vecdot(x[1:], x[:-1], axis=None),
    "a stencil": lambda x: x[2:, 1:-1] + x[:-2, 1:-1] * x[1:-1, 2:] - x[1:-1, :-2],
    "a deep halo": lambda x: (x[4:, 1:] - x[:-4, :-1]).max(1),
    "gaps": lambda x: x[::2, ::2].sum(),
    "one column": lambda x: x[:, 5].var(),
    "cut rows": lambda x: x[:, 3:30].logsumexp(1),
}
COPIED_FROM_MEMORY = {
    "pairs of columns": lambda x: x[:, 1::2] * x[:, :-1:2],
    "backward": lambda x: x[::-1].argmin(),
    "backward rows": lambda x: x[:, ::-1].argmin(1),
}
NOT_IN_BATCHES = {
    "left to numpy": lambda x: nf.cbrt(x).sum(),
}


@pytest.fixture
def batches(monkeypatch):
    """Whether each batch that was tried ran."""
    ran, run = [], BlockBatches.run

    def recorded(*args):
        ran.append((result := run(*args)) is not None)
        return result

    monkeypatch.setattr(BlockBatches, "run", recorded)
    with nf.options(backend="llvm"):
        yield ran


@pytest.fixture
def path(tmp_path):
    np.save(tmp_path / "x.npy", np.random.default_rng(0).standard_normal((203, 37)))
    return tmp_path / "x.npy"


@pytest.mark.parametrize("job", JOBS | COPIED_FROM_MEMORY | NOT_IN_BATCHES)
@pytest.mark.parametrize("in_memory", [False, True])
def test_no_bit_changes(job, in_memory, path, batches, monkeypatch):
    x = nf.asarray(np.load(path) if in_memory else nf.open(path), chunks=(3, -1))
    lazy = (JOBS | COPIED_FROM_MEMORY | NOT_IN_BATCHES)[job](x)
    batched = nf.compute(lazy)
    assert any(batches) == (job in JOBS or (in_memory and job in COPIED_FROM_MEMORY))
    monkeypatch.setattr(LLVMBackend, "recorder", lambda _: None)
    np.testing.assert_equal(batched, nf.compute(lazy))


@pytest.mark.parametrize("in_memory", [False, True])
def test_blocks_cut_from_long_rows(in_memory, tmp_path, batches):
    values = np.random.default_rng(0).integers(-99, 99, (7, 3 * 4096 + 2500))
    np.save(tmp_path / "x.npy", values)
    x = nf.asarray(values if in_memory else nf.open(tmp_path / "x.npy"), chunks=(3, 4096))
    for axis in None, 0, 1:
        batches.clear()
        np.testing.assert_equal(
            nf.compute(x.sum(axis), x.argmax(axis)), (values.sum(axis), values.argmax(axis))
        )
        assert batches and all(batches)


def test_arrays_of_one_form_share_a_tape_and_nothing_else(batches):
    rng = np.random.default_rng(0)
    for _ in range(150):
        shape = tuple(rng.integers(1, 4, 3) * 3)
        values = (
            rng.integers(-99, 99, shape).astype(rng.choice(["i1", "i2", "i8"])).transpose(rng.permutation(3))
        )
        key = tuple(slice(rng.choice([None, 1]), None, rng.choice([1, 1, 2, -1])) for _ in shape)
        x, wanted = nf.asarray(values, chunks=int(rng.integers(2, 5)))[key], values[key]
        with nf.options(element_threshold=int(rng.choice([8, 64, 512]))):
            np.testing.assert_equal(
                nf.compute(x.argmax(), x.max(1), -x), (wanted.argmax(), wanted.max(1), -wanted)
            )
    assert any(batches)


def test_a_field_of_packed_records(batches):
    records = np.zeros(1000, "i1,f4")
    records["f1"] = np.arange(1000)
    assert nf.asarray(records["f1"], chunks=7).sum().compute() == 499_500


def test_a_file_cut_short_during_a_strip(path, batches, monkeypatch):
    def play(*args, whole=Tape.play):
        os.truncate(path, 1000)
        return whole(*args)

    monkeypatch.setattr(Tape, "play", play)
    with pytest.raises(nf.SourceChangedError):
        nf.open(path, chunks=(3, -1)).sum().compute()
    assert batches and not any(batches)


@pytest.mark.parametrize("row", [0, 100, 202])
def test_a_check_runs_in_a_batch_and_still_raises(path, batches, row):
    x, labels = nf.open(path, chunks=(3, -1)), np.arange(203) % 37
    wanted = x.logsumexp(1).compute() - np.load(path)[np.arange(203), labels]
    batches.clear()
    np.testing.assert_allclose(nf.cross_entropy(x, labels).compute(), wanted, rtol=1e-12)
    assert any(batches)
    labels[row] = 37
    with pytest.raises(IndexError, match="no class"):
        nf.cross_entropy(x, labels).compute()
