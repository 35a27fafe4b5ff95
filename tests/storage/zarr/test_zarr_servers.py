"""Stores at ordinary URLs, and on servers that refuse what they do not have."""

import pickle
from contextlib import suppress

import numpy as np
import pytest
import xarray as xr
import zarr
from numpy.testing import assert_array_equal

import ndfold as nf
from ndfold.storage.formats import OpenRequest, dispatch
from ndfold.storage.location import Location

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")

VALUES = np.array([[1.0, 2, 3, 4], [5, 6, 0, 0]])  # the last chunk is not stored


def group(path, version=3):
    made = zarr.open_group(path, mode="w", zarr_format=version, attributes={"title": "t"})
    made.create_array("a/b", data=VALUES, chunks=(1, 2))
    zarr.consolidate_metadata(path)
    for empty in path.glob("a/**/.zattrs"):
        empty.unlink()
    return made["a/b"]


@pytest.fixture(params=["web", "s3"])
def hiding(request, site):
    """The URL and options of a group on a server that answers 403 for absent keys."""
    site.absent = 403
    if request.param == "web":
        return f"{site.url}/bucket/data", {"absent_status": 403}
    options, site.headers = site.as_s3(), {"ETag"}
    return "s3://bucket/data", options | {"absent_status": 403}


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("folders", ["absent", "listed", "listed without ranges"])
def test_a_url_need_not_say_zarr(site, version, folders):
    site.lists, site.ranges = "listed" in folders, "without" not in folders
    group(site.folder / "data", version)
    for url in f"{site.url}/data", f"{site.url}/data/a/b/", f"{site.url}/data?token=1":
        assert_array_equal(nf.open(url).compute(), VALUES)
    with pytest.raises(FileNotFoundError, match="other does not exist"):
        nf.open(f"{site.url}/other")


def test_a_page_that_is_no_store_keeps_its_own_error(site):
    (site.folder / "page").write_text("<html></html>")
    with pytest.raises(nf.FormatError, match="page is in an unknown format"):
        nf.open(f"{site.url}/page")


@pytest.mark.parametrize("version", [2, 3])
def test_absent_keys_may_be_refused(site, hiding, anywhere, version):
    url, options = hiding
    group(site.folder / "bucket/data", version)
    assert_array_equal(nf.open(url, "a/b", storage_options=options).compute(), VALUES)
    assert_array_equal(nf.open(f"{url}/a/b", "b", storage_options=options).compute(), VALUES)
    assert list(nf.open_all(url, storage_options=options)) == ["a/b"]
    assert dispatch.groups(Location.of(url, options)) == {"": {"title": "t"}, "a": {}}
    with pytest.raises(PermissionError):
        nf.open(f"{url}/other", storage_options=options)


def test_a_group_that_cannot_be_listed_needs_a_name(site, hiding):
    nf.save({"a": VALUES}, site.folder / "g.zarr")
    (site.folder / "bucket").mkdir()
    (site.folder / "g.zarr").rename(site.folder / "bucket/data")
    assert_array_equal(nf.open(hiding[0], "a", storage_options=hiding[1]).compute(), VALUES)
    with pytest.raises(PermissionError, match="needs the name of an array"):
        nf.open_all(hiding[0], storage_options=hiding[1])


@pytest.mark.filterwarnings("ignore:.*too many chunks")
@pytest.mark.parametrize("is_huge", [False, True])
def test_lost_access_is_never_the_fill_value(site, hiding, request, is_huge):
    if is_huge:
        request.getfixturevalue("huge")
    group(site.folder / "bucket/data")
    x = nf.open(hiding[0], "a/b", storage_options=hiding[1] | {"absent_chunks": "fill"})
    assert x[1, 2:].compute().tolist() == [0, 0]
    site.fail(403)
    with pytest.raises(PermissionError):
        x[0].compute()


def test_a_chunk_that_is_refused_or_deleted_after_the_open(site, hiding):
    array = group(site.folder / "bucket/data")
    x = nf.open(hiding[0], "a/b", storage_options=hiding[1])
    site.fail(403, "c/0/1")
    array[1] = 0
    for row in x:
        with pytest.raises(nf.SourceChangedError):
            row.compute()


@pytest.mark.parametrize("refused", ["c/0/1", r"\.zattrs"])
def test_a_refusal_is_an_error_where_absent_keys_are_not_refused(site, refused):
    group(site.folder / "g.zarr", 2 if "zattrs" in refused else 3)
    site.fail(403, refused)
    with pytest.raises(PermissionError, match="HTTP status 403"):
        nf.open(f"{site.url}/g.zarr", "a/b").compute()


@pytest.mark.parametrize("cache", ["", "simplecache::"])
def test_a_refusal_is_absence_only_if_the_user_says_so(site, hiding, cache):
    url, options = cache + hiding[0], {k: v for k, v in hiding[1].items() if k != "absent_status"}
    options = {"s3": options} if cache and options else options
    group(site.folder / "bucket/data")
    x = nf.open(url, "a/b", storage_options=options)
    assert_array_equal(x[0].compute(), VALUES[0])
    with pytest.raises(PermissionError, match=r"refuses c/1/1.*absent_status=403"):
        x.compute()
    assert_array_equal(
        nf.open(url, "a/b", storage_options=options | {"absent_status": 403}).compute(), VALUES
    )


def test_refused_attributes_are_not_taken_for_none(site):
    site.absent = 403
    packed = xr.Dataset({"v": ("n", [1.0, 2.0])})
    packed.to_zarr(
        site.folder / "g",
        zarr_format=2,
        encoding={"v": {"scale_factor": 0.5, "dtype": "i2", "_FillValue": -1}},
    )
    site.fail(403, r"v/\.zattrs")
    for url, name in (f"{site.url}/g", "v"), (f"{site.url}/g/v", None):
        with pytest.raises(PermissionError, match=r"\.zattrs.*absent_status=403"):
            nf.open(url, name)


@pytest.mark.parametrize("version", [2, 3])
def test_consolidated_metadata_may_be_stale(site, version):
    group(site.folder / "g.zarr", version)
    members = zarr.open_group(site.folder / "g.zarr", use_consolidated=False)
    for name in "a/b", "a/new":
        members.create_array(name, data=np.arange(5, dtype="i2"), chunks=(3,), overwrite=True)
    for site.lists, names in (False, ["a/b"]), (True, ["a/b", "a/new"]):
        found = nf.open_all(f"{site.url}/g.zarr")
        assert list(found) == names
        for x in found.values():
            assert_array_equal(x.compute(), np.arange(5, dtype="i2"), strict=True)


@pytest.mark.parametrize("status", [403, 404, 405])
def test_a_server_need_not_answer_head(site, status):
    group(site.folder / "g.zarr")
    np.save(site.folder / "x.npy", VALUES)
    site.fail(status, method="HEAD")
    for name in "g.zarr", "x.npy":
        assert_array_equal(nf.open(f"{site.url}/{name}").compute(), VALUES)


def test_a_group_that_cannot_be_listed_is_not_empty(site):
    zarr.create_group(site.folder / "g.zarr").create_array("a", data=VALUES)
    with pytest.raises(nf.FormatError, match="needs the name of an array"):
        nf.open_all(f"{site.url}/g.zarr")


def test_a_dataset_at_any_url(site):
    xr.Dataset({"v": ("n", [1.0, 2.0])}).to_zarr(site.folder / "data")
    assert float(nf.open_dataset(f"{site.url}/data").v.sum()) == 3


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize(("name", "change"), [("height", 0), ("height", 7), ("name", ""), ("name", "z")])
def test_the_coordinates_of_a_dataset_are_retried_and_checked(site, version, name, change):
    made = xr.Dataset(
        {"v": ("n", [1.0, 2.0])},
        {"n": [5, 6], "height": ("n", [3, 4]), "name": ("n", np.array(["a", "b"], object))},
    )
    encoding = {"height": {"chunks": (1,), "shards": (2,)}} if version == 3 else {}
    made.to_zarr(site.folder / "g.zarr", group="in", zarr_format=version, encoding=encoding)
    site.fail(503, "/n/(c/)?0", times=2, method="GET")
    first, second = (nf.open_dataset(f"{site.url}/g.zarr", group="in") for _ in range(2))
    xr.testing.assert_identical(pickle.loads(pickle.dumps(first)).compute(), made)
    zarr.open_array(site.folder / "g.zarr/in" / name)[...] = change
    # Older releases of xarray read version 2's text at the open, and so have the values that it had then.
    may_be_kept = (name, version) == ("name", 2)
    with suppress(nf.SourceChangedError) if may_be_kept else pytest.raises(nf.SourceChangedError, match=name):
        xr.testing.assert_identical(second.compute(), made)


def test_text_that_changes_is_not_read(site):
    names = zarr.create_group(site.folder / "g.zarr").create_array(
        "names", shape=(4,), chunks=(2,), dtype=str
    )
    names[:2] = "a"
    text = dispatch.members(OpenRequest(Location.of(f"{site.url}/g.zarr"), "names"))["names"].text
    assert text.load().tolist() == ["a", "a", "", ""]
    names[:2] = ""
    with pytest.raises(nf.SourceChangedError, match="c/0"):
        text.load()


def test_a_dataset_on_a_server_that_refuses_absent_keys(site, hiding):
    (made := xr.Dataset({"v": ("n", [1.0, 2.0])}, {"n": [5, 6]})).to_zarr(site.folder / "bucket/data")
    xr.testing.assert_identical(nf.open_dataset(hiding[0], storage_options=hiding[1]).compute(), made)


def test_a_dataset_on_s3_that_is_not_consolidated(s3, tmp_path):
    made, url = xr.Dataset({"v": ("n", [1.0, 2.0])}, {"n": [5, 6]}), f"{s3[0]}/g.zarr"
    made.to_zarr(url, consolidated=False, storage_options=s3[1])
    found = nf.open_dataset(url, storage_options=s3[1], consolidated=False)
    xr.testing.assert_identical(found.compute(), made)


@pytest.mark.parametrize("cache", ["", "simplecache::"])
def test_a_store_that_is_said_to_be_immutable_is_not_recorded(site, cache):
    group(site.folder / "g.zarr")
    x = nf.open(f"{cache}{site.url}/g.zarr", "a/b", storage_options={"immutable": True})
    assert not [path for _, path in site.requests if "/c/" in path]
    assert_array_equal(x.compute(), VALUES)
    assert cache or not [path for method, path in site.requests if method == "HEAD" and "/c/" in path]


def test_saving_to_a_web_server_is_refused_before_any_request(site):
    with pytest.raises(ValueError, match="a web server can only be read"):
        nf.save(nf.ones(3), f"{site.url}/x.zarr")
    assert not site.requests
