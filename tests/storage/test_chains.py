import os
import shutil

import numpy as np
import pytest
import zarr
from numpy.testing import assert_array_equal

import ndfold as nf

VALUES = np.arange(24.0).reshape(4, 6)
CACHES = ["simplecache", "filecache", "blockcache"]


def write(path, values):
    if path.suffix == ".npy":
        np.save(path, values)
    elif path.exists():
        zarr.open_array(path)[...] = values
    else:
        shards = (2, 6) if path.stem == "shards" else None
        zarr.create_array(path, data=values, chunks=(1, 3), shards=shards)


@pytest.mark.parametrize("cache", CACHES)
@pytest.mark.parametrize("name", ["x.npy", "x.zarr", "shards.zarr"])
def test_a_cache_serves_only_the_version_that_was_opened(site, tmp_path, cache, name):
    url, options = f"{cache}::{site.url}/{name}", {cache: {"cache_storage": str(tmp_path / "cache")}}
    write(site.folder / name, VALUES)
    x = nf.open(url, storage_options=options)
    assert_array_equal(x[:2].compute(), VALUES[:2])
    write(site.folder / name, VALUES + 100)
    with pytest.raises(nf.SourceChangedError):
        x.compute()
    assert_array_equal(nf.open(url, storage_options=options).compute(), VALUES + 100)

    site.requests.clear()
    assert_array_equal(nf.open(url, storage_options=options).compute(), VALUES + 100)
    methods = {method for method, path in site.requests if (site.folder / path[1:]).is_file()}
    assert os.listdir(tmp_path / "cache") and methods == {"HEAD"}


@pytest.mark.filterwarnings("ignore:.*neither an ETag nor a date")
@pytest.mark.parametrize("cache", ["simplecache", "blockcache"])
@pytest.mark.parametrize("name", ["x.npy", "x.zarr"])
def test_a_copy_with_no_version_serves_only_its_own_open(site, tmp_path, cache, name):
    site.headers, opened = set(), []
    for values in VALUES + 1, VALUES + 2:
        if name == "x.npy":
            write(site.folder / name, values)
        else:  # with files of the same sizes each time
            zarr.create_array(site.folder / name, data=values, compressors=None, overwrite=True)
        opened.append(nf.open(f"{cache}::{site.url}/{name}", storage_options={"cache_storage": tmp_path}))
        assert_array_equal(opened[-1].compute(), values)


def test_a_cache_of_whole_files_needs_no_ranges(site, anywhere):
    site.ranges = False
    write(site.folder / "x.npy", VALUES)
    assert_array_equal(nf.open(f"simplecache::{site.url}/x.npy?token=a")[1:].compute(), VALUES[1:])


def test_a_cache_that_cannot_be_written_is_an_error(site, tmp_path):
    write(site.folder / "x.zarr", VALUES)
    x = nf.open(f"simplecache::{site.url}/x.zarr", storage_options={"cache_storage": str(tmp_path / "c")})
    shutil.rmtree(tmp_path / "c")
    (tmp_path / "c").write_text("")
    with pytest.raises(OSError, match=r"cannot be kept in .*cache_storage"):
        x.compute()


def test_a_cache_before_s3(s3):
    url, options = f"simplecache::{s3[0]}", {"s3": s3[1]}
    nf.save({"a": VALUES}, f"{url}/x.zarr", storage_options=options)
    old = nf.open(f"{url}/*.zarr", storage_options=options)
    assert_array_equal(old.compute(), VALUES)
    nf.save({"a": -VALUES}, f"{s3[0]}/x.zarr", overwrite=True, storage_options=s3[1])
    with pytest.raises(nf.SourceChangedError):
        old.compute()
    assert_array_equal(nf.open(f"{url}/x.zarr", storage_options=options).compute(), -VALUES)


@pytest.mark.parametrize("kind", ["zip", "tar"])
@pytest.mark.parametrize("via", ["{url}", "simplecache::{url}", "blockcache::{url}", "{folder}"])
def test_the_members_of_an_archive_have_its_version(site, tmp_path, kind, via):
    def pack(values):
        write(tmp_path / "packed/x.npy", values)
        group.create_array("a", data=values, chunks=(2, 3), compressors=None, overwrite=True)
        shutil.make_archive(site.folder / "all", kind, tmp_path, "packed")

    group = zarr.open_group(tmp_path / "packed/g.zarr", mode="w")
    archive = f"{via.format(url=site.url, folder=site.folder)}/all.{kind}"
    urls = [f"{kind}://packed/{member}::{archive}" for member in ("x.npy", "*.npy", "g.zarr", "g.zarr/a")]
    pack(VALUES)
    opened = list(map(nf.open, urls))
    for x in opened:
        assert_array_equal(x.compute(), VALUES)
    pack(-VALUES)
    for url, x in zip(urls, opened, strict=True):
        with pytest.raises(nf.SourceChangedError):
            x.compute()
        assert_array_equal(nf.open(url).compute(), -VALUES)


@pytest.mark.parametrize("via", ["zip::", "zip::simplecache::", "simplecache::zip::"])
def test_a_failure_behind_an_archive_is_an_error(site, tmp_path, via):
    write(tmp_path / "x.zarr", VALUES)
    shutil.make_archive(site.folder / "x", "zip", tmp_path / "x.zarr")
    x = nf.open(f"{via}{site.url}/x.zip")
    site.fail(503, times=2)
    assert_array_equal(x.compute(), VALUES)
    site.fail(503)
    with pytest.raises(ConnectionError, match="HTTP status 503"):
        x.compute()
