import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import ml_dtypes
import numpy as np
import pytest
import sparse
import xarray as xr
import zarr
from numpy.testing import assert_array_equal

import ndfold as nf
from ndfold.storage.drafts import work_folder
from ndfold.storage.formats.zarr import publishing

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")

VALUES = np.arange(35.0).reshape(5, 7)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "x.zarr"


@pytest.mark.parametrize("dtype", ["?", "u1", "i8", "f2", "f8", "c8"])
@pytest.mark.parametrize("values", [VALUES.T, np.array(3), np.zeros((0, 2))], ids=["F", "scalar", "empty"])
def test_the_library_reads_what_is_saved(path, values, dtype):
    nf.save(values.astype(dtype), path)
    assert_array_equal(zarr.open_array(path)[...], values.astype(dtype), strict=True)
    assert os.listdir(path.parent) == [path.name]


def test_chunks_and_nan(path):
    values = np.where(VALUES < 14, np.nan, VALUES)
    nf.save(values, path, chunks=(2, -1))
    array = zarr.open_array(path)
    assert array.chunks == (2, 7) and np.isnan(array.fill_value)
    assert_array_equal(array[...], values)
    (path / "c/0/0").unlink()
    with pytest.raises(nf.FormatError, match="c/0/0 is missing"):
        nf.open(path).compute()
    (path / "ndfold_complete").unlink()
    assert_array_equal(nf.open(path).compute(), values)


def test_rows_become_columns(path):
    values = np.arange(600 * 2000, dtype="i4").reshape(600, 2000)
    nf.save(values, path, chunks=(-1, 300))
    assert_array_equal(zarr.open_array(path)[...], values)


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, ml_dtypes.float8_e5m2])
def test_narrow_floats_are_refused(path, dtype):
    with pytest.raises(TypeError, match=r"astype\('float32'\)"):
        nf.save(VALUES.astype(dtype), path)
    assert not os.listdir(path.parent)


@pytest.mark.parametrize("names", [["../out"], ["a//b"], ["/"], ["zarr.json"], ["a", "a/b"], ["a", "/a"]])
def test_bad_names_are_refused(path, names):
    with pytest.raises(ValueError, match=r"name of a Zarr array|another of the arrays"):
        nf.save(dict.fromkeys(names, VALUES), path)
    assert not os.listdir(path.parent)


def test_only_an_array_is_replaced(path):
    path.mkdir()
    nf.save(VALUES, path)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        nf.save(VALUES, path)
    with pytest.raises(FileExistsError, match="is an array"):
        nf.save(VALUES, path, overwrite=True, name="a")
    nf.save({"a/b": VALUES}, group := path.with_name("group.zarr"))
    for name in None, "a":
        with pytest.raises(FileExistsError, match="is a group"):
            nf.save(VALUES, group, overwrite=True, name=name)
    (folder := path.with_name("folder.zarr")).mkdir()
    (folder / "notes").write_text("mine")
    (file := path.with_name("file.zarr")).touch()
    for target, name in (folder, None), (folder, "a"), (file, None):
        with pytest.raises(FileExistsError, match="will not replace"):
            nf.save(VALUES, target, overwrite=True, name=name)
    assert os.listdir(folder) == ["notes"]


@pytest.mark.parametrize("version", [2, 3])
def test_a_group_keeps_its_other_members_and_stays_consolidated(path, version):
    xr.Dataset({"a": ("x", [1, 2]), "b": ("x", [3, 4])}).to_zarr(path, zarr_format=version, consolidated=True)
    b = nf.open(path, "b")
    nf.save({"a": nf.open(path, "a") / 2, "new": np.arange(3), "in/ner/most": VALUES}, path, overwrite=True)
    nf.save(b, path / "in" / "too")
    group = zarr.open_group(path, mode="r", use_consolidated=True)
    assert_array_equal(group["in/ner/most"][...], VALUES)
    assert_array_equal(group["in/too"][...], [3, 4])
    expected = xr.Dataset({"a": ("x", [0.5, 1]), "b": ("x", [3, 4]), "new": ("new_dim_0", [0, 1, 2])})
    xr.testing.assert_equal(xr.open_zarr(path, consolidated=True), expected)


def test_of_two_saves_to_a_new_name_one_wins(path):
    def attempt(value):
        try:
            nf.save(np.full(6, value), path, chunks=2)
        except FileExistsError:
            return []
        return [value]

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(attempt, [1, 2])
    assert nf.open(path).compute().tolist() == (first + second) * 6


def test_a_cluster_saves_and_stores_over_the_source(path, client):
    nf.save(VALUES, path, chunks=2)
    nf.save(nf.open(path) * 2, path, overwrite=True, chunks=3)
    nf.store(nf.open(path)[::-1], path)
    assert_array_equal(zarr.open_array(path)[...], VALUES[::-1] * 2)
    x = nf.open(path)
    zarr.open_array(path)[0, 0] = -1
    with pytest.raises(nf.SourceChangedError):
        x.sum().compute()


@pytest.mark.parametrize("version", [2, 3])
def test_packed_values_are_not_saved_back_without_their_scale(path, version):
    packing = {"t": {"dtype": "i2", "scale_factor": 0.5, "_FillValue": -1}}
    xr.Dataset({"t": (("y", "x"), VALUES)}).to_zarr(path, zarr_format=version, encoding=packing)
    with pytest.raises(ValueError, match="packed as int16 with scale_factor"):
        nf.save(nf.open(path, decode=False), path, overwrite=True, name="t")
    nf.save(nf.open(path), path, overwrite=True, name="t")
    assert_array_equal(nf.open(path).compute(), VALUES)


@pytest.mark.parametrize("version", [2, 3])
def test_other_files_in_an_array_are_not_lost_with_it(path, version):
    zarr.create_array(path, data=VALUES, chunks=(2, 2), zarr_format=version)
    (path / ".DS_Store").touch()
    (path / "notes.txt").write_text("mine")
    with pytest.raises(FileExistsError, match=r"holds 'notes\.txt'"):
        nf.save(VALUES + 1, path, overwrite=True)
    (path / "notes.txt").unlink()
    nf.save(VALUES + 1, path, overwrite=True)
    assert_array_equal(nf.open(path).compute(), VALUES + 1)


def test_a_store_needs_no_extension_to_be_saved_over(tmp_path):
    array, group = tmp_path / "array", tmp_path / "group"
    zarr.create_array(array, data=VALUES)
    zarr.create_group(group).create_array("x", data=VALUES)
    for path, name in (array, None), (group, "x"):
        nf.save(nf.open(path) * 2, path, overwrite=True, name=name, chunks=2)
        assert_array_equal(zarr.open_array(path, path=name or "")[:], VALUES * 2)
    with pytest.raises(ValueError, match="which format"):
        nf.save(VALUES, group / "x", overwrite=True)


def test_opening_the_metadata_points_to_the_folder(path):
    nf.save(VALUES, path)
    with pytest.raises(nf.FormatError, match="Open the folder"):
        nf.open(path / "zarr.json")


@pytest.mark.parametrize("version", [2, 3])
def test_replacing_keeps_what_values_mean(path, version):
    times = np.array(["2020-01-01", "NaT", "2020-01-03"], "M8[ns]")
    old = xr.Dataset({"t": ("x", times), "n": ("x", [1, np.nan, 3], {"units": "m"})})
    old["f"] = old.n
    encoding = {
        "n": {"dtype": "i4", "_FillValue": -9},
        "f": {"dtype": "i2", "scale_factor": 0.5, "_FillValue": 3},
    }
    old.to_zarr(path, zarr_format=version, encoding=encoding)
    with pytest.raises(ValueError, match="holds times as int64"):
        nf.save(nf.open(path, "t", decode=False).astype("f8"), path, True, name="t")
    with pytest.raises(TypeError, match=r"nf\.where\(nf\.isnan\(x\), -9, x\)"):
        nf.store(nf.open(path, "n"), path, name="n")
    for decode in False, True:
        nf.save(nf.open_all(path) | {"n": nf.open(path, "n", decode=decode)}, path, True, chunks=2)
        new = xr.open_zarr(path)
        xr.testing.assert_equal(new, old)
        assert new.n.units == new.f.units == "m"


@pytest.mark.parametrize("version", [2, 3])
def test_a_lone_array_keeps_its_version_and_attributes(path, version):
    zarr.create_array(path, data=np.arange(3), zarr_format=version, attributes={"units": "K"})
    for x in nf.open(path), nf.asarray(sparse.eye(3)), np.arange(3):
        nf.save(x, path, overwrite=True)
        new = zarr.open(path, mode="r")
        assert (new.metadata.zarr_format, new.attrs["units"]) == (version, "K")
    assert set(new.attrs) == {"units", "ndfold_id"}
    assert_array_equal(nf.open(path).compute(), np.arange(3), strict=True)


def test_a_copy_with_its_attributes_may_omit_chunks(path):
    nf.save(values := np.array([np.nan, np.nan, 1, 2]), path, name="a", chunks=2)
    xr.open_zarr(path, consolidated=False).to_zarr(copy := path.with_name("copy.zarr"))
    assert not (copy / "a/c/0").exists()
    assert_array_equal(nf.open(copy).compute(), values)


@pytest.mark.parametrize("refused", [False, True])
def test_another_writer_leaves_while_a_save_is_published(path, monkeypatch, refused):
    nf.save([1], path, name="a")
    renamed = publishing._renamed

    def overtaken(folder, pending):
        with work_folder(str(path / "ndfold"), "other"):
            if refused:
                zarr.create_array(path, name="b", data=np.array([3]))
            return renamed(folder, pending)

    monkeypatch.setattr(publishing, "_renamed", overtaken)
    with pytest.raises(FileExistsError) if refused else nullcontext():
        nf.save([2], path, name="b")
    assert sorted(os.listdir(path)) == ["a", "b", "zarr.json"]
    assert nf.open(path, "b").compute() == 2 + refused


def test_a_store_needs_the_path_of_its_target(path):
    nf.save(VALUES, path)
    for target in nf.open(path), zarr.open_array(path):
        with pytest.raises(TypeError, match=r"store\(x, path, region="):
            nf.store(1, target)
