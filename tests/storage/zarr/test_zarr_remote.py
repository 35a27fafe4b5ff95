import functools
import http.server
import itertools
import json
import threading
from unittest.mock import Mock

import numpy as np
import pytest
import s3fs
import xarray as xr
import zarr
from numpy.testing import assert_array_equal
from storage.zarr import zarr_faults as faults

import ndfold as nf
from ndfold.cli.main import main
from ndfold.storage.formats.zarr import publishing
from ndfold.storage.formats.zarr.files import RemoteFiles
from ndfold.storage.location import Location

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")

VALUES = np.arange(24.0).reshape(4, 6)


@pytest.fixture
def bucket(s3):
    url, options = s3
    return f"{url}/x.zarr", options, s3fs.S3FileSystem(use_listings_cache=False, **options)


@pytest.fixture
def website(tmp_path):
    class Unlisted(http.server.SimpleHTTPRequestHandler):
        def list_directory(self, path):
            self.send_error(404)

        def log_message(self, *args):
            pass

    handler = functools.partial(Unlisted, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize("version", [2, 3])
def test_a_web_server_needs_no_listing(tmp_path, website, version):
    group = zarr.open_group(tmp_path / "g.zarr", mode="w", zarr_format=version)
    group.create_array("a/b", data=VALUES, chunks=(1, 1))
    assert_array_equal(nf.open(f"{website}/g.zarr", "a/b").compute(), VALUES)
    zarr.consolidate_metadata(tmp_path / "g.zarr")
    assert list(nf.open_all(f"{website}/g.zarr")) == ["a/b"]


def test_shards_and_changes(bucket, tmp_path):
    url, options, filesystem = bucket
    zarr.create_array(tmp_path / "x", data=VALUES, chunks=(1, 3), shards=(2, 6))
    filesystem.put(str(tmp_path / "x"), url, recursive=True)
    x = nf.open(url, storage_options=options)
    filesystem.cp_file(f"{url}/c/0/0", f"{url}/c/1/0")
    assert_array_equal(x[:2, ::-2].compute(), VALUES[:2, ::-2])
    with pytest.raises(nf.SourceChangedError, match="c/1/0"):
        x.compute()


def test_a_cluster_saves_a_member_over_its_source(bucket, client):
    url, options, filesystem = bucket
    nf.save({"a": VALUES, "b/c": [1]}, url, storage_options=options)
    old = nf.open_all(url, storage_options=options)
    nf.save(old["a"] * 2, url, overwrite=True, name="a", chunks=3, storage_options=options)
    assert_array_equal(zarr.open_group(url, mode="r", storage_options=options)["a"][...], VALUES * 2)
    assert old["b/c"].compute() == [1]
    with pytest.raises(nf.SourceChangedError):
        old["a"].compute()
    assert not filesystem.find(f"{url}/.ndfold")


def test_an_unrelated_prefix_is_kept(bucket):
    url, options, filesystem = bucket
    with pytest.raises(FileNotFoundError):
        nf.open(url, storage_options=options)
    filesystem.pipe_file(f"{url}/notes", b"mine")
    with pytest.raises(FileExistsError, match="will not replace"):
        nf.save(VALUES, url, overwrite=True, storage_options=options)
    assert len(filesystem.find(url)) == 1


def test_a_killed_save_over_its_source(bucket):
    url, options, filesystem = bucket
    states, seen = [[1, 2, 3], [2, 4, 6]], []
    for step in itertools.count():
        if not seen or seen[-1]:
            nf.save(states[0], url, overwrite=True, chunks=2, storage_options=options)
        killed = faults.killed_at(step, faults.doubled, url, None, options, 3)
        if filesystem.exists(f"{url}/zarr.json"):
            assert zarr.open_array(url, mode="r", storage_options=options)[...].tolist() in states
        seen.append(states.index(nf.open(url, storage_options=options).compute().tolist()))
        if not killed:
            break
    assert seen == sorted(seen) and set(seen) == {0, 1}
    assert [key.partition("x.zarr/")[2] for key in filesystem.find(url)] == [
        "c/0",
        "ndfold_complete",
        "zarr.json",
    ]


@pytest.mark.parametrize("name", ["a", None])
def test_any_open_finishes_a_save_that_was_decided(bucket, monkeypatch, name):
    url, options, _ = bucket
    nf.save({"a": [1], "b": [1]}, url, storage_options=options)
    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(publishing, "_copy_in", Mock(side_effect=KeyboardInterrupt))
        nf.save({"a": [2], "b": [2]}, url, overwrite=True, storage_options=options)
    x = (
        nf.open(url, name, storage_options=options)
        if name
        else nf.open_all(url, storage_options=options)["a"]
    )
    assert x.compute() == [2]


def test_a_key_is_created_only_once(bucket, tmp_path):
    for location in Location.of(*bucket[:2]), Location.of(f"memory://{tmp_path.name}"):
        files = RemoteFiles(location)
        files.create("a/b", b"first")
        with pytest.raises(FileExistsError, match="a/b exists"):
            files.create("a/b", b"second")
        assert files.read("a/b") == b"first"


@pytest.mark.parametrize("is_finished", [False, True])
def test_two_saves_at_once_never_blend(bucket, monkeypatch, is_finished):
    url, options, _ = bucket
    create = RemoteFiles.create

    def overtaken(*args):
        monkeypatch.undo()
        with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
            patched.setattr(publishing, "_copy_in", Mock(side_effect=KeyboardInterrupt))
            nf.save([2] * 4, url, overwrite=True, chunks=1, storage_options=options)
        if is_finished:
            nf.open(url, storage_options=options)
        create(*args)

    monkeypatch.setattr(RemoteFiles, "create", overtaken)
    with pytest.raises(OSError, match="Another save"):
        nf.save([1] * 4, url, overwrite=True, chunks=1, storage_options=options)
    assert nf.open(url, storage_options=options).compute().tolist() == [2] * 4


def test_a_dataset_with_nan_in_its_attributes_is_copied(bucket, tmp_path):
    url, options, filesystem = bucket
    xr.Dataset({"v": ("n", [1.0], {"a": np.nan})}, attrs={"b": np.nan}).to_netcdf(tmp_path / "x.nc")
    flags = [
        f"--out-storage-option={key}={json.dumps(value) if isinstance(value, dict) else value}"
        for key, value in options.items()
    ]
    for how in "--overwrite", "--overwrite", "--replace":
        assert main(["convert", str(tmp_path / "x.nc"), url, how, *flags]) == 0
        group = zarr.open_group(url, mode="r", storage_options=options)
        assert np.isnan([group.attrs["b"], group["v"].attrs["a"]]).all() and group["v"][0] == 1
        assert not filesystem.find(f"{url}/.ndfold")
