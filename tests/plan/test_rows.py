"""Listed rows of a raw file are read in its order, and little else is."""

import os

import dask
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import ndfold as nf
from ndfold.array import expression
from ndfold.backends.discovery import backends
from ndfold.ir.ops import Op
from ndfold.ir.rewriting import nodes
from ndfold.stages.regroup import Regrouped
from ndfold.stages.rows import SPAN_BYTES, RowLayout
from tests.plan.measuring import measured, needs_io_counters

RNG = np.random.default_rng(0)
VALUES = np.arange(2**20, dtype="i4")


def opened(folder, values):
    np.save(folder / "x.npy", values)
    return nf.open(folder / "x.npy")


@pytest.mark.parametrize("row", [(), (3,), (4, 16), (1024,), (SPAN_BYTES // 4 + 1,)])
def test_rows_of_any_length_come_in_the_order_of_the_list(tmp_path, backend, row):
    length = len(VALUES) // int(np.prod(row))
    values = np.resize(VALUES, (length, *row))
    x, few = opened(tmp_path, values), RNG.integers(0, length, 12)
    dense = RNG.permutation(length)[:5000]
    for index in few, few.repeat(2).reshape(4, 6), dense, np.sort(dense), [length - 1, 0, 1]:
        assert_array_equal(x[index].compute(), values[index])


@pytest.mark.parametrize(
    "job",
    [
        lambda x, i: x[i][:, 1:3],
        lambda x, i: x[i][::-2, 2, 5:],
        lambda x, i: x[i][..., ::3],
        lambda x, i: x[i].T + 1,
        lambda x, i: x[7:, 1:][i],
        lambda x, i: x[::-2][i],
        lambda x, i: x[3::2, :1, 2:9][i],
        lambda x, i: x[:, i % 4][:9],
        lambda x, i: x[:, 1::2, 3:-2:5][i],
        lambda x, i: x[i, :, 7],
        lambda x, i: x[i, 2, 7],
        lambda x, i: x.reshape(2, -1, 4, 16)[1, i, 1:3, ::2],
        lambda x, i: x.reshape(2, 2, -1, 16)[1, 0, 3::2][i],
    ],
)
@pytest.mark.parametrize("stored", [np.asarray, np.asfortranarray, lambda x: x.astype(">i4")])
def test_views_and_other_layouts(tmp_path, job, stored):
    values, index = stored(VALUES[: 2**16].reshape(-1, 4, 16)), RNG.integers(0, 500, 60)
    assert_array_equal(job(opened(tmp_path, values), index).compute(), job(values, index))


@needs_io_counters
@pytest.mark.parametrize(("columns", "gap"), [(16, 4096), (1024, 4096), (2048, 0)])
def test_little_more_than_the_rows_is_read_and_explain_says_how_much(tmp_path, backend, columns, gap):
    values = VALUES.reshape(-1, columns)
    rows = opened(tmp_path, values)[RNG.permutation(len(values))[:200]]
    _, read, _ = measured(rows)
    assert rows.explain().bytes_read == pytest.approx(read, abs=2**13)
    assert rows.explain().bytes_read <= rows.nbytes + 199 * gap


@needs_io_counters
@pytest.mark.parametrize("last", ["i4", ">i4", "i2"])
def test_rows_of_many_files(tmp_path, last):
    values = VALUES.reshape(-1, 64) % 30011
    for n, part in enumerate(np.split(values, [5, 5, 4000, 9000])):
        np.save(tmp_path / f"{n}.npy", part.astype(last) if n == 4 else part)
    index = np.r_[RNG.integers(0, 8000, 99), 0, 1, 1999, 2000]
    rows = nf.open(tmp_path / "*.npy")[1::2, 8:][index]
    [found], read, _ = measured(rows)
    assert_array_equal(found, values[1::2, 8:][index])
    if last == "i4":
        assert rows.explain().bytes_read == pytest.approx(read, abs=2**13)


@pytest.mark.parametrize(
    "job",
    [
        lambda x, i: x[:, 1::2, 3:-2:5][i],
        lambda x, i: x.reshape(2, -1, 4, 16)[1, i // 2, :, 0],
        lambda x, i: np.roll(x, 5, axis=0)[i],
        lambda x, i: np.repeat(x, 2, axis=0)[2 * i],
        lambda x, i: x[:, 1:].reshape(-1, 16)[3 * i],
        lambda x, i: x.transpose(1, 0, 2).reshape(-1, 16)[3 * i],
        lambda x, i: np.concatenate([x[:9] + 1, x[9:4000] * 2, x[4000:], x[:0]])[i.reshape(4, -1), 1:],
        lambda x, i: np.pad(x, ((2, 2), (0, 0), (0, 0)))[np.r_[0, i]],
        lambda x, i: np.concatenate([x.T, -x.T], axis=2)[..., 2 * i],
    ],
)
def test_python_takes_no_time_for_each_row(tmp_path, backend, job, monkeypatch):
    values, index = VALUES.reshape(-1, 4, 16), RNG.integers(0, 2**14, 1800)
    lazy, window, taken = job(opened(tmp_path, values), index), Regrouped._window, []

    def counted(self, box, span, out, handles):
        if (source := handles.source(self.parts[0])) is not None and not source.in_memory:
            taken.append(span)
        return window(self, box, span, out, handles)

    monkeypatch.setattr(Regrouped, "_window", counted)
    monkeypatch.setattr(Regrouped, "_window_limits", lambda *_: (2**20, 1))  # as if the rows lay far apart
    assert_array_equal(lazy.compute(), job(values, index), strict=True)
    assert len(taken) < 10
    assert_array_equal(lazy[::-3].compute(), job(values, index)[::-3], strict=True)


@pytest.mark.parametrize("row", [(), (3,)])
@pytest.mark.parametrize("run", [256, 1000, SPAN_BYTES // 4 + 1])
@pytest.mark.parametrize("files", [1, 3])
def test_runs_of_consecutive_rows(tmp_path, backend, row, run, files):
    values = VALUES[: 3 * 2**18].reshape(-1, *row)
    for n, part in enumerate(np.array_split(values, files)):
        np.save(tmp_path / f"{n}.npy", part)
    x, last = nf.open(tmp_path / "*.npy"), len(values) - run
    inside, across = np.array([5, 0, 6, last, 5, 900]), np.array([len(values) // 3 - 7, 0])
    for starts in inside, inside.reshape(2, 3), across:
        index = starts[..., None] + np.arange(run)
        assert x[index].compute().flags.c_contiguous
        assert any(each.op is Op.WINDOWS for each in nodes(expression(x[index])))
        for key in ..., np.s_[..., 1:], np.s_[::-1, ..., ::2], np.s_[[1, 0]], np.s_[:, -2:]:
            assert_array_equal((x + 1)[index][key].compute(), (values + 1)[index][key], strict=True)
    index[0, [3, 4]] = index[0, [4, 3]]
    assert_array_equal(x[index].compute(), values[index])


@pytest.mark.parametrize(
    "job",
    [
        lambda x, i: np.sort(x, axis=0)[i],
        lambda x, i: np.sort(x, axis=0)[i, i % 80],
        lambda x, i: np.gradient(x, axis=0)[i, i % 80],
        lambda x, i: np.sort(x, axis=0).ravel(),
    ],
)
def test_positions_along_the_axis_of_some_work_do_not_repeat_it(tmp_path, job):
    values, index = RNG.random((2**16, 80), "f4"), RNG.integers(0, 2**16, 200)
    lazy = job(opened(tmp_path, values), index)
    assert_array_equal(lazy.compute(), job(values, index), strict=True)
    assert lazy.explain().passes[-1].bytes_read < values.nbytes / 100  # it takes from what was kept


def test_a_reshaped_walk_along_a_short_axis_needs_no_temporary_room():
    total = nf.sort(nf.random((3, 10**10), seed=0), axis=0).ravel()[::2].sum()
    assert not total.explain().bytes_spilled


def test_a_batch_of_a_list_along_a_join_reads_only_its_own_rows(tmp_path):
    values, index = VALUES.reshape(-1, 256), RNG.integers(0, 2**13, 1000)
    x = opened(tmp_path, values)
    batch = np.concatenate([x, x])[index][100:110]
    assert_array_equal(batch.compute(), values[index[100:110] % len(values)])
    assert batch.explain().bytes_read < 1000 * 1024 / 4


def test_a_short_read_is_noticed(tmp_path, backend):
    (tmp_path / "x").write_bytes(bytes(100))
    file, out = os.open(tmp_path / "x", os.O_RDONLY), np.empty((2, 8), "u1")
    try:
        for rows, is_whole in ([0, 11], True), ([0, 12], False), ([0, 9000], False):
            recorder = backends()[backend].recorder()
            assert (
                RowLayout(8, 8, 4096).read(file, 0, np.array(rows), np.arange(2), out, recorder) == is_whole
            )
    finally:
        os.close(file)


def test_long_rows_that_repeat_are_read_again_and_not_shared(tmp_path):
    data = np.arange(2**20, dtype="f4").reshape(512, -1)
    np.save(tmp_path / "x.npy", data)
    index = np.random.default_rng(0).integers(0, 512, 2000)
    lazy = nf.open(tmp_path / "x.npy")[index]
    assert not lazy.explain().bytes_shared
    np.testing.assert_array_equal(lazy.compute(), data[index])


def test_threads_share_the_calls_for_a_column_of_a_wide_file(tmp_path):
    values = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.float32, (20_000, 2000))
    values[:, 7] = np.arange(len(values))
    values.flush()
    x = nf.open(tmp_path / "x.npy")
    with dask.config.set(num_workers=2):
        assert x[:, 7].explain().passes[0].tasks > 1
        assert (x - x[:, 7:8]).explain().passes[0].block == (x - 1).explain().passes[0].block
        np.testing.assert_array_equal(x[:, 7].compute(), values[:, 7])


@needs_io_counters
def test_listed_columns_are_read_once(tmp_path):
    values = np.random.default_rng(0).random((1500, 3000), np.float32)
    np.save(tmp_path / "x.npy", values)
    columns = np.random.default_rng(1).integers(0, 3000, 50)
    chosen = nf.open(tmp_path / "x.npy")[:, columns]
    [found], read, _ = measured(chosen)
    np.testing.assert_array_equal(found, values[:, columns])
    assert read == pytest.approx(chosen.explain().bytes_read, rel=0.01) and read < 1.01 * values.nbytes


@needs_io_counters
def test_listed_positions_count_only_as_their_list(tmp_path):
    np.save(tmp_path / "x.npy", np.ones((2000, 4000), np.float32))
    x, rng = nf.open(tmp_path / "x.npy"), np.random.default_rng(0)
    fewer = np.delete(x.ravel(), rng.integers(0, x.size, 100))
    x = x.copy()
    x[np.arange(2000), rng.integers(0, 4000, 2000)] = rng.random(2000)
    for result in fewer.max(), x.max():
        assert result.explain().bytes_read == pytest.approx(measured(result)[1], rel=0.02)


@pytest.mark.parametrize(
    "job",
    [
        lambda x, v, i: ((x - v) / (v + 1))[i],
        lambda x, v, i: (x[7:] - v)[i.reshape(6, 10)],
        lambda x, v, i: (x * v[:, :1])[::-2, 1:, 3:][i],
        lambda x, v, i: (x - x.max(axis=0))[i],
        lambda x, v, i: (x[1:] - x[:-1] * v)[i],
        lambda x, v, i: (x[:500] + x[500:1000, :1])[::-1][i],
        lambda x, v, i: (x - v[0]).T[:, i % 4],
        lambda x, v, i: (x - v)[:, i % 4],
        lambda x, v, i: (x - x[:, :1, :1])[:, :, i % 16],
        lambda x, v, i: (x - v).reshape(32, 32, 4, 16),
        lambda x, v, i: (x - v[0]).reshape(-1, 16),
        lambda x, v, i: (x - v).reshape(-1, 64),
    ],
)
def test_lists_and_reshapes_of_a_formula_with_broadcast_operands(tmp_path, job):
    values, vector, index = VALUES[: 2**16].reshape(-1, 4, 16), RNG.random((4, 16)), RNG.integers(0, 500, 60)
    assert_array_equal(job(opened(tmp_path, values), vector, index).compute(), job(values, vector, index))


def test_rows_are_taken_before_a_vector_is_applied_to_them(tmp_path):
    """Otherwise the formula would run once for each row."""
    x, index = opened(tmp_path, VALUES.reshape(-1, 64))[9:], RNG.integers(0, 16000, 50)
    mean = nf.asarray(RNG.random(64))
    assert (x - mean)[index].explain().bytes_read == x[index].explain().bytes_read + mean.nbytes
    assert expression((x - mean)[index]).op is Op.SUBTRACT
    assert expression((x[1:] + x[:-1])[index]).op is Op.ADD
