import hashlib
import json
import posixpath
import re
import shutil

import numpy as np
import pytest
import safetensors.numpy
import zarr
from numpy.testing import assert_array_equal
from storage.servers import Handler, Server

import ndfold as nf
from ndfold.storage import failures

VALUES = np.arange(24.0).reshape(4, 6)
API = r"/api/(?:models|datasets)/me/data(?:/(revision|tree)/([^/]+)/?(.*))?"


class Hub(Server):
    """As much of the Hugging Face Hub as reading the repository me/data takes."""

    def __init__(self, folder):
        super().__init__()
        self.folder, self.commits, self.branches = folder, {}, {}
        self.options = {"endpoint": self.url, "token": False}

    def commit(self, values, branch="main"):
        shutil.rmtree(self.folder, ignore_errors=True)
        array = zarr.open_group(self.folder / "g.zarr", mode="w").create_array(
            "a", data=values, chunks=(2, 3)
        )
        array[2:, 3:] = 0  # which leaves that chunk out
        np.save(self.folder / "x.npy", array[...])
        array[...].tofile(self.folder / "x.raw")
        safetensors.numpy.save_file({"w": array[...]}, self.folder / "1.safetensors")
        (self.folder / "index.json").write_text(json.dumps({"weight_map": {"w": "1.safetensors"}}))
        paths = (path for path in self.folder.rglob("*") if path.is_file())
        self.branches[branch] = sha = f"{len(self.commits) + 1:040x}"
        self.commits[sha] = {str(path.relative_to(self.folder)): path.read_bytes() for path in paths}
        return array[...]

    def respond(self, handler, path):
        asked = re.fullmatch(API, path) or re.fullmatch(
            r"(?:/datasets)?/me/data/(resolve)/([^/]+)/(.*)", path
        )
        if asked is None:
            return handler.answer(404, headers={"X-Error-Code": "RepoNotFound"})
        sha = self.branches.get(asked[2] or "main", asked[2])
        if (files := self.commits.get(sha)) is None:
            return handler.answer(404, headers={"X-Error-Code": "RevisionNotFound"})
        if asked[1] == "resolve" and asked[3] in files:
            return handler.answer_with_file(files[asked[3]], {})
        about = (
            self.entries(files, asked[3])
            if asked[1] in ("tree", "resolve")
            else {"id": "me/data", "sha": sha}
        )
        if not about:
            return handler.answer(404, headers={"X-Error-Code": "EntryNotFound"})
        handler.answer(200, json.dumps(about).encode(), {"Content-Type": "application/json"})

    def entries(self, files, folder):
        prefix = posixpath.join(folder, "")
        paths = {prefix + p.removeprefix(prefix).partition("/")[0] for p in files if p.startswith(prefix)}
        return [
            {
                "type": "file" if path in files else "directory",
                "path": path,
                "size": len(files.get(path, b"")),
                "oid": hashlib.sha256(files.get(path, b"")).hexdigest(),
            }
            for path in sorted(paths)
        ]

    def open(self, name, repository="hf://datasets/me/data", **more):
        options = {"hf": self.options} if "::" in repository else self.options
        return nf.open(f"{repository}/{name}", storage_options=options, **more)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setattr(failures, "FIRST_PAUSE", 0.001)
    with Hub(tmp_path / "repository") as server:
        monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        pytest.importorskip("huggingface_hub").HfFileSystem.clear_instance_cache()
        yield server


@pytest.mark.parametrize("name", ["x.npy", "x*.npy", "x.raw", "g.zarr", "g.zarr/a", "index.json"])
def test_an_open_array_keeps_its_commit(hub, name):
    raw = {"dtype": "f8", "shape": (-1, 6)} if name == "x.raw" else {}
    old = hub.commit(VALUES)
    x = hub.open(name, **raw)
    new = hub.commit(np.vstack([-VALUES, VALUES]))
    assert_array_equal(x.compute(), old)
    assert_array_equal(hub.open(name, **raw).compute(), new)


@pytest.mark.parametrize("repository", ["hf://me/data@dev", "simplecache::hf://datasets/me/data@dev"])
def test_another_branch(hub, anywhere, repository):
    hub.commit(VALUES)
    old = hub.commit(VALUES + 1, "dev")
    x = hub.open("g.zarr", repository)
    hub.commit(VALUES + 2, "dev")
    assert_array_equal(x.compute(), old)


@pytest.mark.parametrize("read_before", [False, True])
@pytest.mark.parametrize("name", ["x.npy", "g.zarr"])
def test_a_commit_that_is_removed_is_an_error(hub, name, read_before):
    hub.commit(VALUES)
    x = hub.open(name)
    if read_before:
        x.compute(scheduler="sync")
    hub.commits.clear()
    with pytest.raises(nf.SourceChangedError, match=name):
        x.compute(scheduler="sync")


def test_failures_of_the_hub(hub):
    values = hub.commit(VALUES)
    hub.fail(503, "/api/", times=2)
    x = hub.open("g.zarr")
    hub.fail(403, "/resolve/.*/c/")
    with pytest.raises(PermissionError, match="HTTP status 403"):
        x.compute()
    hub.fail(None)
    assert_array_equal(x.compute(), values)
    for name, repository in ("y.npy", "hf://me/data"), ("x.npy", "hf://me/other"):
        with pytest.raises(FileNotFoundError, match=f"{repository}/{name} does not exist"):
            hub.open(name, repository)


def test_only_the_range_that_is_wanted_is_read(hub, monkeypatch):
    values = hub.commit(VALUES)
    values = np.tile(values, (2**12, 1))
    hub.commits[hub.branches["main"]]["1.safetensors"] = safetensors.numpy.save({"w": values})
    x, answer, sizes = hub.open("1.safetensors"), Handler.answer, []

    def counted(handler, status, body=b"", headers=None):
        sizes.append(len(body))
        answer(handler, status, body, headers)

    monkeypatch.setattr(Handler, "answer", counted)
    assert_array_equal(x[:10].compute(), values[:10])
    assert sum(sizes) < 2**14


def test_a_revision_among_the_options(hub):
    hub.commit(VALUES)
    other = hub.commit(VALUES + 1, "dev")
    x = nf.open("hf://me/data/x.npy", storage_options=hub.options | {"revision": "dev"})
    assert_array_equal(x.compute(), other)
