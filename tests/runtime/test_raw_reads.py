import numpy as np
import pytest

import ndfold as nf
from ndfold import system
from ndfold.backends.llvm import jit
from ndfold.stages import raw_reads


@pytest.fixture
def small_buffer(monkeypatch):
    monkeypatch.setattr(raw_reads, "BUFFER_BYTES", 2**13)
    monkeypatch.setattr(raw_reads, "SMALLEST_BOX", 1)
    raw_reads.box_reader.cache_clear()
    yield np.zeros(2**13 + 64, np.uint8)
    raw_reads.box_reader.cache_clear()


@pytest.mark.parametrize("dtype", ["u1", "f4", "c16"])
@pytest.mark.parametrize("order", "CF")
def test_any_box_goes_to_any_place(tmp_path, small_buffer, dtype, order):
    rng = np.random.default_rng(0)
    values = rng.integers(1, 250, (7, 11, 1500)).astype(dtype, order=order)
    np.save(tmp_path / "x.npy", values)
    with raw_reads.RawHandle(nf.open(tmp_path / "x.npy")._expr.attr, jit.compiler(), small_buffer) as handle:
        for _ in range(150):
            starts, steps = rng.integers(0, 2, 3) * rng.integers(values.shape), rng.choice([1, 1, 1, 2, 7], 3)
            box = tuple(map(range, starts.tolist(), values.shape, steps.tolist()))
            wanted = values[tuple(slice(span.start, None, span.step) for span in box)]
            margins, directions = rng.integers(0, 2, 3), rng.choice([1, 1, 1, -1], 3)
            around = np.zeros(wanted.shape + margins, dtype, order)
            out = around[*map(slice, wanted.shape)][*(slice(None, None, each) for each in directions)]
            handle.read(box, out)
            assert np.array_equal(out, wanted) and np.count_nonzero(around) == wanted.size
    assert not small_buffer[2**13 :].any()


@pytest.mark.parametrize(
    "job",
    [
        lambda x: np.pad(x, 3, constant_values=2),
        lambda x: np.pad(x, 3, "reflect"),
        lambda x: np.roll(x, 100, axis=1),
        lambda x: x[::3, ::2].max(axis=0),
        lambda x: x[:, 5:40] + 1,
    ],
)
def test_reads_with_gaps_leave_python_no_calls(tmp_path, monkeypatch, job):
    values = np.random.default_rng(0).random((130, 2000), np.float32)
    np.save(tmp_path / "x.npy", values)
    lazy = job(nf.open(tmp_path / "x.npy"))
    monkeypatch.delattr(system, "read_at")
    with nf.options(backend="llvm"):
        np.testing.assert_array_equal(lazy.compute(), job(values))


@pytest.mark.parametrize("order", "CF")
def test_views_within_a_halo_are_used_where_they_lie(tmp_path, order):
    def stencil(x):
        return (
            x[:-2, 1:-1]
            + np.cbrt(x[2:, 1:-1]) * 0
            + x[1:-1, :-2] * x[1:-1, 2:]
            - x[1:-1, -2:0:-1]
            + x[1:-1, :1]
        )

    values = np.random.default_rng(0).random((300, 700))
    np.save(tmp_path / "x.npy", values.copy(order))
    for chunks in None, (64, 100), (1, -1):
        found = stencil(nf.open(tmp_path / "x.npy", chunks=chunks)).compute()
        np.testing.assert_array_equal(found, stencil(values))


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", ["f4", ">i2"])
@pytest.mark.parametrize(
    "job",
    [
        lambda x: np.roll(x, (2, 7, 30), (0, 1, 2)),
        lambda x: np.roll(x, 9, 1)[::-1, 3:, ::2],
        lambda x: np.roll(x[1::2, 5:, 3:], 30, 2).T,
        lambda x: np.roll(x, 30, 2)[..., ::3] + 1,
        lambda x: np.concatenate([x[..., 1::2], x[..., ::2], x[..., 5:6]], 2),
        lambda x: np.concatenate([x[1:, :, 9:], x[:-1, :, :9]], 2),
        lambda x: np.concatenate([x[..., :8:-1], x[..., :9]], 2),
        lambda x: np.insert(x, [5, 5, 70], [1, 2, 3], 2),
        lambda x: np.insert(x, 20, x[:, 0], 1)[:, 3:],
        lambda x: np.concatenate([x[..., :9] * 2, x[..., 9:], x[..., [3, 1]], x[..., :9]], 2),
    ],
)
def test_slices_of_a_file_side_by_side(tmp_path, monkeypatch, job, dtype, order):
    monkeypatch.setattr("ndfold.stages.joined_slices.BAND_BYTES", 2**12)
    monkeypatch.setattr("ndfold.stages.joined_slices.FEWEST_ROWS", 2)
    values = np.arange(6 * 50 * 80).reshape(6, 50, 80).astype(dtype, order)
    np.save(tmp_path / "x.npy", values)
    np.testing.assert_array_equal(job(nf.open(tmp_path / "x.npy")).compute(), job(values))


def test_a_rolled_file_is_read_once(tmp_path):
    np.save(tmp_path / "x.npy", values := np.ones((3, 2000, 200), "f4"))
    rolled = np.roll(nf.open(tmp_path / "x.npy"), (5, 100), (1, 2))
    assert rolled.explain().bytes_read < 1.01 * values.nbytes


def test_a_file_with_an_inserted_column_is_read_once_into_its_place(tmp_path):
    np.save(tmp_path / "x.npy", values := np.ones((6000, 200), "f4"))
    plan = np.insert(nf.open(tmp_path / "x.npy"), 5, 0, axis=1).explain()
    assert plan.bytes_read < 1.01 * values.nbytes
    assert "shared read" not in str(plan)


@pytest.mark.parametrize("shape", [(100,), (10, 10)])
@pytest.mark.parametrize("axis", [0, -1])
@pytest.mark.parametrize("job", [np.diff, np.gradient])
def test_one_element_of_a_stencil(tmp_path, shape, axis, job):
    np.save(tmp_path / "x.npy", values := np.arange(100.0).reshape(shape) ** 2)
    key = (7,) * len(shape)
    assert job(nf.open(tmp_path / "x.npy"), axis=axis)[key].compute() == job(values, axis=axis)[key]
