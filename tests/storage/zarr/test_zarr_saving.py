import os
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
import xarray as xr
import zarr
from numpy.testing import assert_array_equal

import ndfold as nf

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
    del array.attrs["ndfold_complete"]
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
