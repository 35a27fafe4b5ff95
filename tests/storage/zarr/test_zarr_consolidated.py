"""On S3 a group opens by its consolidated metadata, which never gives a wrong result if it is out of date."""

import asyncio
import json
import re

import numpy as np
import pytest
import s3fs
import xarray as xr
import zarr
from numpy.testing import assert_array_equal

import ndfold as nf
from ndfold.storage.formats import Detail, OpenRequest, dispatch
from ndfold.storage.location import Location
from ndfold.storage.remote.s3 import S3

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")

VALUES = np.arange(2.0, 18, 2)


class Bucket:
    """A dataset of two packed variables. Its files are uploaded with the consolidated metadata last."""

    def __init__(self, s3, folder, version):
        self.url, self.options, self.folder = f"{s3[0]}/g.zarr", s3[1], folder
        self.holder = "zarr.json" if version == 3 else ".zmetadata"
        packing = {"dtype": "i2", "scale_factor": 2.0, "_FillValue": -1, "chunks": (4,)}
        made = xr.Dataset({"a": ("n", VALUES), "b": ("n", -VALUES * 2)})
        made.to_zarr(folder, zarr_format=version, encoding=dict.fromkeys("ab", packing))
        self.members = zarr.open_group(folder, use_consolidated=False)
        self.files = s3fs.S3FileSystem(use_listings_cache=False, **self.options)

    def upload(self):
        paths = (
            path.relative_to(self.folder).as_posix() for path in self.folder.rglob("*") if path.is_file()
        )
        for key in sorted(paths, key=self.holder.__eq__):
            self.files.pipe_file(f"{self.url}/{key}", (self.folder / key).read_bytes())

    def open_all(self):
        return nf.open_all(self.url, storage_options=self.options)


@pytest.fixture(params=[2, 3])
def bucket(request, s3, tmp_path):
    return Bucket(s3, tmp_path / "g.zarr", request.param)


def test_no_member_is_asked_for_until_it_is_read(bucket, monkeypatch):
    def counted(self, method, *args, **kwargs):
        keys.append(kwargs.get("Key", ""))
        return call(self, method, *args, **kwargs)

    bucket.upload()
    call, keys = S3._response, []
    monkeypatch.setattr(S3, "_response", counted)
    found = bucket.open_all()
    assert keys.count("") == 1 and all(key.count("/") < 2 for key in keys)
    assert_array_equal(found["a"].compute(), VALUES, strict=True)
    zarr.open_array(f"{bucket.url}/a", storage_options=bucket.options)[4:] = 7
    bucket.files.rm(f"{bucket.url}/b", recursive=True)
    for x in found.values():
        with pytest.raises(nf.SourceChangedError):
            x.compute()


def test_changes_that_the_listing_shows_are_followed(bucket):
    bucket.members["a"].attrs["scale_factor"] = 20.0
    bucket.members.create_array("c", data=VALUES)
    del bucket.members["b"]
    bucket.upload()
    found = bucket.open_all()
    assert list(found) == ["a", "c"]
    assert_array_equal(found["a"].compute(), VALUES * 10)


def test_an_original_that_is_newer_than_its_copy_is_read(bucket, monkeypatch):
    async def dated(self, path, **arguments):
        page = await call(self, path, **arguments)
        page.versions.update({k: v._replace(modified=1 + ("/a/" in k)) for k, v in page.versions.items()})
        return page

    bucket.members["a"].attrs["scale_factor"] = 4.0
    bucket.upload()
    call = S3._page
    monkeypatch.setattr(S3, "_page", dated)
    assert_array_equal(bucket.open_all()["a"].compute(), VALUES * 2)


@pytest.mark.parametrize(
    ("change", "anywhere"), [("scale", "threads"), ("shape", "cluster")], indirect=["anywhere"]
)
def test_a_change_that_the_listing_hides_is_an_error(bucket, anywhere, change):
    if change == "scale":
        bucket.members["a"].attrs["scale_factor"] = 4.0
    else:
        bucket.members["a"].resize((4,))
    bucket.upload()
    found, expected = bucket.open_all(), VALUES * 2 if change == "scale" else VALUES[:4]
    assert_array_equal(found["b"].compute(), -VALUES * 2)
    for work in found["a"][0], found["a"].sum() + found["b"].sum():
        with pytest.raises(nf.FormatError, match=r"g\.zarr/a.*out of date.*by its name"):
            work.compute()
    assert_array_equal(nf.open(bucket.url, "a", storage_options=bucket.options).compute(), expected)
    request = OpenRequest(Location.of(bucket.url, bucket.options), detail=Detail.COPYING)
    assert dispatch.members(request)["a"].load().size == expected.size


@pytest.mark.parametrize("entries", [[1], {"a": 1, "a/.zarray": 1}, {"a/.zarray": {"shape": 1}}])
def test_damaged_copies_are_passed_over(bucket, entries):
    holder = json.loads((bucket.folder / bucket.holder).read_text())
    holder.get("consolidated_metadata", holder)["metadata"] = entries
    (bucket.folder / bucket.holder).write_text(json.dumps(holder))
    bucket.upload()
    assert_array_equal(bucket.open_all()["a"].compute(), VALUES)


def test_the_marks_of_a_saved_dataset_are_read_together(s3, monkeypatch):
    async def meeting(self, method, *args, **kwargs):
        if re.search("/[abc]/ndfold_complete", kwargs.get("Key", "")):
            await asyncio.wait_for(all_there.wait(), 5)
        return await call(self, method, *args, **kwargs)

    url, call, all_there = f"{s3[0]}/g.zarr", S3._response, asyncio.Barrier(3)
    nf.save(xr.Dataset(dict.fromkeys("abc", ("n", VALUES))), url, storage_options=s3[1])
    monkeypatch.setattr(S3, "_response", meeting)
    assert_array_equal(nf.open_all(url, storage_options=s3[1])["b"].compute(), VALUES)
