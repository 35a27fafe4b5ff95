"""The COO layout in Zarr."""

import json
import os

import numpy as np
import pytest
import zarr
from numpy.testing import assert_array_equal
from storage.conftest import s3, s3_endpoint  # noqa: F401

import ndfold as nf
from ndfold.storage.formats.zarr import consolidated, publishing, targets
from ndfold.storage.formats.zarr.files import files_at
from ndfold.storage.location import Location

DENSE = np.where(np.arange(120) % 7 < 2, np.arange(1.0, 121), 0).reshape(4, 5, 6)


def sparse(dense=DENSE, fill=0):
    return nf.coo(dense[dense != 0], np.argwhere(dense), dense.shape, fill, chunks=5)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "x.zarr"


def test_the_layout_is_plain_zarr(path):
    nf.save(sparse(), path, chunks=8)
    group, at = zarr.open_group(path), np.argwhere(DENSE)
    assert group.attrs["ndfold_coo"] == {"version": 1, "shape": [4, 5, 6]}
    assert sorted(group) == ["coords_0", "coords_1", "coords_2", "fences", "fill_value", "values"]
    for axis in range(3):
        assert_array_equal(group[f"coords_{axis}"][:], at[:, axis].astype("int32"), strict=True)
    assert_array_equal(group["values"][:], DENSE[DENSE != 0])
    assert_array_equal(group["fences"][:], at[::8])
    assert (group["values"].chunks, group["fill_value"][()]) == ((8,), 0)


@pytest.mark.parametrize(
    ("dtype", "fill"), [("f4", np.nan), ("c16", 1j), ("u8", 2**64 - 1), ("?", False), ("f2", -np.inf)]
)
@pytest.mark.parametrize("chunks", [None, 7, 35])
def test_values_and_fill_come_back(path, dtype, fill, chunks):
    dense = DENSE.astype(dtype)
    nf.save(sparse(dense, fill), path, chunks=chunks)
    x = nf.open(path)
    assert (x.is_sparse, x.nnz) == (True, 35)
    assert_array_equal(x.compute(), np.where(dense != 0, dense, np.array(fill, dtype)), strict=True)


@pytest.mark.parametrize("shape", [(3, 4), (0, 4), (1, 3), (5,)])
def test_no_entries(path, shape):
    nf.save(sparse(np.zeros(shape)), path)
    assert nf.open(path).nnz == 0
    assert_array_equal(nf.open(path).compute(), np.zeros(shape))


def test_a_shape_past_64_bits(path, request):
    nf.save(nf.coo([2, 3], [[2**62, 1], [5, 2**40]], (2**62 + 1, 2**41)), path)
    assert nf.open(path)[2**62, :3].compute().tolist() == [0, 2, 0]
    request.getfixturevalue("no_compute")
    assert nf.open_all(path)["x"].shape == (2**62 + 1, 2**41)


def test_what_is_saved_densely(tmp_path):
    x = sparse()
    cases = {"a.zarr": (x.todense(), DENSE), "b.npy": (x, DENSE), "c.zarr": (x[0, 0, 1], 2)}
    for name, (array, expected) in cases.items():
        nf.save(array, tmp_path / name)
        assert not nf.open(tmp_path / name).is_sparse
        assert_array_equal(nf.open(tmp_path / name).compute(), expected)


def test_losing_the_fill_value_is_refused(path):
    x = sparse(np.diag([1.0, 0, 2]))
    with pytest.raises(ValueError, match="one fill value"):
        nf.save(x / x.sum(axis=1, keepdims=True), path)
    assert os.listdir(path.parent) == []


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
@pytest.mark.parametrize("version", [2, 3])
def test_members_of_a_consolidated_group(path, version):
    zarr.open_group(path, mode="w", zarr_format=version)
    zarr.consolidate_metadata(path)
    nf.save({"a/s": sparse(), "d": DENSE, "t": sparse()}, path)
    nf.save(DENSE + 1, path, True, name="t")
    nf.save(sparse(DENSE[0]), path, True, name="d")
    found = nf.open_all(path)
    assert {name: x.is_sparse for name, x in found.items()} == {"a/s": True, "d": True, "t": False}
    assert sorted(consolidated.copies(files_at(Location.of(path)))) == list(found)
    assert_array_equal(nf.open(path, "a/s").compute(), DENSE)
    assert_array_equal(nf.open(path / "d").compute(), DENSE[0])
    assert_array_equal(zarr.open_consolidated(path)["a/s/values"][:], DENSE[DENSE != 0])
    assert_array_equal(zarr.open_consolidated(path)["t"][:], DENSE + 1)


def test_saving_over_its_source(path):
    nf.save(sparse(), path, chunks=4)
    old = nf.open(path)
    with pytest.raises(FileExistsError, match="overwrite"):
        nf.save(old, path)
    with pytest.raises(FileExistsError, match="cannot hold named"):
        nf.save(DENSE, path, True, name="values")
    nf.save(old[1].T * 2, path, overwrite=True)
    assert_array_equal(nf.open(path).compute(), DENSE[1].T * 2)
    assert "coords_2" not in os.listdir(path)
    with pytest.raises(nf.SourceChangedError):
        old.sum().compute()


def test_a_save_keeps_what_is_no_part_of_the_layout(path):
    nf.save(sparse(), path)
    (path / "notes.txt").touch()
    with pytest.raises(FileExistsError, match=r"notes\.txt"):
        nf.save(DENSE, path, overwrite=True)


def test_on_s3(s3):  # noqa: F811
    url, options = f"{s3[0]}/x.zarr", {"storage_options": s3[1]}
    nf.save(sparse(), url, chunks=20, **options)
    nf.save(nf.open(url, **options)[1] * 2, url, overwrite=True, **options)
    assert_array_equal(nf.open(url, **options).compute(), DENSE[1] * 2)
    keys = files_at(Location.of(url, s3[1])).keys("")
    assert len(keys) == 1 + 3 * 5


@pytest.mark.parametrize(
    ("owner", "step", "factor"), [(targets._ChunkWriter, "write", 1), (publishing, "_move_in", 2)]
)
def test_an_interrupted_save_leaves_the_old_or_the_new(path, monkeypatch, owner, step, factor):
    def fail(*args):
        raise OSError("interrupted")

    nf.save(sparse(), path)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="interrupted"):
        patch.setattr(owner, step, fail)
        nf.save(sparse() * 2, path, overwrite=True)
    assert_array_equal(nf.open(path).compute(), DENSE * factor)


def test_store_and_dense_chunks_are_refused(path):
    with pytest.raises(ValueError, match="number of stored values"):
        nf.save(sparse(), path, chunks=(2, 2, 2))
    nf.save(sparse(), path)
    with pytest.raises(ValueError, match="sparse array, which store cannot"):
        nf.store(1.0, path)


@pytest.mark.parametrize(
    ("member", "place", "value", "message"),
    [
        ("coords_2", 9, 6, "chunk 1 are out of bounds"),
        ("coords_1", 9, -1, "out of bounds"),
        ("coords_0", 10, 3, "unsorted"),
        ("coords_0", 7, 3, "between their fences"),
        ("fences", (1, 2), 0, "between their fences"),
        ("fences", (1, 0), 3, "fences are unsorted"),
        ("fences", (4, 0), 2**32 + 3, "fences are out of bounds"),
    ],
)
def test_wrong_coordinates(path, member, place, value, message):
    nf.save(sparse(), path, chunks=8)
    zarr.open_group(path)[member][place] = value
    with pytest.raises(nf.FormatError, match=rf"x\.zarr.*{message}"):
        nf.open(path).sum().compute()


@pytest.mark.parametrize(
    ("attribute", "message"),
    [
        ({"version": 2}, "version 2.*Upgrade"),
        ({"version": 1}, "damaged"),
        ({"version": 1, "shape": [4, -5, 6]}, "damaged"),
        ({"version": 1, "shape": [4, 5]}, "fences should have shape"),
        ({"version": 1, "shape": [4, 5, 6, 7]}, "coords_3"),
        (None, "damaged"),
    ],
)
def test_wrong_attributes(path, attribute, message):
    nf.save(sparse(), path)
    document = json.loads((path / "zarr.json").read_text())
    (path / "zarr.json").write_text(json.dumps(document | {"attributes": {"ndfold_coo": attribute}}))
    with pytest.raises(nf.FormatError, match=message):
        nf.open(path)


def test_a_missing_chunk(path):
    nf.save(sparse(), path, chunks=8)
    (path / "values/c/2").unlink()
    with pytest.raises(nf.FormatError, match="missing"):
        nf.open(path).sum().compute()
