import numpy as np
import pytest
import zarr
from numpy.testing import assert_array_equal

import ndfold as nf
from ndfold import system
from ndfold.storage import staging


@pytest.fixture
def moves(monkeypatch):
    """The bytes of each positioned read and write."""
    sizes = []

    def recording(call):
        return lambda *args: sizes.append(done := call(*args)) or done

    for name in ("read_at", "write_at"):
        monkeypatch.setattr(system, name, recording(getattr(system, name)))
    return sizes


@pytest.mark.parametrize("shape", [(8192, 512), (2**20, 4), (5003, 1009)], ids=str)
def test_rows_and_columns_are_exchanged_in_long_runs(tmp_path, monkeypatch, moves, shape):
    monkeypatch.setattr(staging, "TILE_BYTES", 2**20)
    data = np.arange(np.prod(shape), dtype="i4").reshape(shape)
    np.save(tmp_path / "x.npy", data)
    columns, rows = (-1, max(2**17 // shape[0], 1)), (2**17 // shape[1], -1)
    source = tmp_path / "x.npy"
    for name, chunks in {"a.zarr": columns, "b.zarr": rows, "c.zarr": columns, "d.npy": None}.items():
        moves.clear()
        nf.save(nf.open(source), source := tmp_path / name, chunks=chunks)
        assert sum(moves) < 3.1 * data.nbytes and len(moves) < data.nbytes / 2**12, name
        assert_array_equal(np.load(source) if chunks is None else zarr.open_array(source)[...], data)


def test_storing_columns_into_rows(tmp_path, moves):
    data = np.arange(2**22, dtype="i4").reshape(2**15, -1)
    zarr.create_array(tmp_path / "x.zarr", data=data, chunks=(2**15, 8))
    np.save(tmp_path / "y.npy", np.zeros_like(data))
    nf.store(nf.open(tmp_path / "x.zarr", chunks=(-1, 8)), tmp_path / "y.npy")
    assert len(moves) < data.nbytes / 2**14
    assert_array_equal(np.load(tmp_path / "y.npy"), data)


def test_chunks_by_name(tmp_path):
    arrays = {"a": np.ones((4, 4)), "b": np.ones(4)}
    with pytest.raises(ValueError, match="chunks names 'c'"):
        nf.save(arrays, tmp_path / "x.zarr", chunks={"c": 2})
    nf.save(arrays, tmp_path / "x.zarr", chunks={"a": (1, -1)})
    group = zarr.open_group(tmp_path / "x.zarr", mode="r")
    assert (group["a"].chunks, group["b"].chunks) == ((1, 4), (4,))
