import asyncio
import errno
import io
import os
import pickle
import re
import sys
import threading
import traceback
import zlib
from functools import partialmethod
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import dask
import fsspec
import numpy as np
import pytest
from dask.base import tokenize
from numpy.testing import assert_array_equal

import ndfold as nf
from ndfold.storage.remote.s3 import S3

DATA = np.arange(2.0**19).reshape(512, 1024)
SECRET = "hunter2"


def npy(values):
    file = io.BytesIO()
    np.save(file, values)
    return file.getvalue()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, content = self.server, self.server.files.get(self.path.partition("?")[0])
        if server.refusal or content is None:
            return self.send_error(server.refusal or 404)
        size, tag = len(content), zlib.crc32(content)
        span = server.ranges and re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        self.send_response(206 if span else 200)
        if span:
            content = content[int(span[1]) : int(span[2]) + 1]
            self.send_header("Content-Range", f"bytes {span[1]}-{span[2]}/{size}")
        self.send_header("Content-Length", str(len(content)))
        self.send_header("ETag", f'"{tag}"')
        self.end_headers()
        if self.command == "GET":
            server.sent += len(content)
            self.wfile.write(content)

    do_HEAD = do_GET

    def log_message(self, *args):
        pass


@pytest.fixture
def web(monkeypatch):
    """A web server on loopback that has /x.npy. Retries in this process hardly pause."""
    monkeypatch.setattr("ndfold.storage.failures.FIRST_PAUSE", 0.001)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.ranges, server.refusal, server.sent = {"/x.npy": npy(DATA)}, True, None, 0
        server.handle_error = lambda *_: None  # clients hang up on answers that they do not want
        server.host = f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


class Bucket:
    def __init__(self, url, options):
        self.url, self.options = url, options
        self.fs, self.root = fsspec.url_to_fs(url, use_listings_cache=False, **options)

    def put(self, name, values):
        self.fs.pipe_file(f"{self.root}/{name}", npy(values))

    def open(self, name):
        return nf.open(f"{self.url}/{name}", storage_options=self.options)

    def save(self, x, name, overwrite=False):
        nf.save(x, f"{self.url}/{name}", overwrite, storage_options=self.options)

    def contents(self):
        paths = self.fs.find(self.root)
        return {os.path.basename(p): np.load(io.BytesIO(self.fs.cat_file(p))).tolist() for p in paths}


@pytest.fixture
def bucket(s3):
    return Bucket(*s3)


def test_web_gives_only_ranges(web, anywhere):
    x = nf.open(f"http://{web.host}/x.npy?signature=abc")
    assert_array_equal(x[100:104, ::3].compute(), DATA[100:104, ::3])
    assert web.sent < 2**18
    assert_array_equal(x.sum(axis=0).compute(), DATA.sum(axis=0))
    assert web.sent < DATA.nbytes + 2**18


def test_s3_gives_only_ranges(bucket, monkeypatch):
    bucket.put("x.npy", DATA)
    call, ranges = S3._response, []

    async def recording(self, method, *args, **kwargs):
        if method == "get_object":
            ranges.append(re.fullmatch(r"bytes=(\d+)-(\d+)", kwargs["Range"]))
        return await call(self, method, *args, **kwargs)

    monkeypatch.setattr(S3, "_response", recording)
    assert_array_equal(bucket.open("x.npy")[300].compute(), DATA[300])
    assert 0 < sum(int(span[2]) - int(span[1]) for span in ranges) < 2**18


def test_a_server_without_ranges(web):
    web.ranges = False
    with pytest.raises(OSError, match=r"x\.npy.*does not support ranged reads"):
        nf.open(f"http://{web.host}/x.npy")


@pytest.mark.parametrize("new", [DATA + 1, DATA[:2], None], ids=["same size", "shorter", "removed"])
def test_a_replaced_object(web, bucket, new):
    bucket.put("x.npy", DATA)
    opened = nf.open(f"http://{web.host}/x.npy"), bucket.open("x.npy")
    if new is None:
        web.files.clear()
        bucket.fs.rm_file(f"{bucket.root}/x.npy")
    else:
        web.files["/x.npy"] = npy(new)
        bucket.put("x.npy", new)
    for x in opened:
        with pytest.raises(nf.SourceChangedError, match=r"x\.npy"):
            x[-1].sum().compute()


def test_a_glob_in_a_bucket(bucket, anywhere):
    for n in (10, 2, 1):
        bucket.put(f"my parts/é{n}.npy", [n])
    assert bucket.open("my parts/é*.npy").compute().tolist() == [1, 2, 10]
    assert bucket.open("my parts/é?.npy").compute().tolist() == [1, 2]


def shown(x):
    return f"{x!r} {x.explain()} {tokenize(x)} {dict(x.__dask_graph__())!r}"


def failure(kind, function, *args, **kwargs):
    with pytest.raises(kind) as caught:
        function(*args, **kwargs)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)
    return "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("form", ["http://me:{}@{}/x.npy", "http://{1}/x.npy?token={0}"])
def test_credentials_in_a_url_are_never_shown(web, anywhere, form):
    url = form.format(SECRET, web.host)
    x = nf.open(url)[0].sum()
    texts = [shown(x), failure(FileNotFoundError, nf.open, url.replace("x.npy", "y.npy"))]
    texts.append(failure(ValueError, nf.save, [1], url, overwrite=True))
    for web.refusal, kind in ((403, PermissionError), (500, OSError)):
        texts += [failure(kind, nf.open, url), failure(kind, x.compute)]
        assert f"{web.host}/x.npy: HTTP status {web.refusal}" in texts[-1]
    assert SECRET not in "".join(texts)


def test_credentials_in_options_are_never_shown(bucket, monkeypatch):
    bucket.put("x.npy", [1, 2])
    x, secret = bucket.open("x.npy").sum(), bucket.options["secret"]
    with_user = bucket.url.replace("://", f"://me:{secret}@") + "/x.npy"
    texts = [shown(x), failure(OSError, nf.open, with_user, storage_options=bucket.options)]

    def echoing(*args, **kwargs):
        raise RuntimeError(f"cannot sign with {secret}")

    monkeypatch.setattr("ndfold.storage.remote.signing._signing_key", echoing)
    monkeypatch.setattr(type(bucket.fs), "_call_s3", echoing)
    texts += [failure(OSError, x.compute), failure(OSError, bucket.save, [1], "y.npy")]
    assert "cannot sign with ***" in texts[-1] and secret not in "".join(texts)


def test_a_missing_package_is_named(s3, monkeypatch):
    monkeypatch.setitem(sys.modules, "s3fs", None)
    monkeypatch.delitem(sys.modules["fsspec.registry"]._registry, "s3", raising=False)
    with pytest.raises(ImportError, match=r"x\.npy.*pip install 'ndfold\[s3\]'"):
        nf.open(f"{s3[0]}/x.npy", storage_options=s3[1])


def test_saving_over_the_source(bucket, anywhere):
    bucket.save(nf.arange(4), "x.npy")
    x = bucket.open("x.npy")
    with pytest.raises(FileExistsError, match="overwrite=True"):
        bucket.save(x, "x.npy")
    bucket.save(x[::-1] * 2, "x.npy", overwrite=True)
    assert bucket.contents() == {"x.npy": [6, 4, 2, 0]}
    with pytest.raises(nf.SourceChangedError):
        x.compute()


def before_call(monkeypatch, bucket, method, action):
    """Do something just before the next such request to S3. Gives a list that will hold its arguments."""
    call, sent = type(bucket.fs)._call_s3, []

    async def delayed(self, name, *args, **kwargs):
        if name == method and not sent:
            sent.append(self.s3_additional_kwargs | kwargs)
            await asyncio.to_thread(action)
        return await call(self, name, *args, **kwargs)

    monkeypatch.setattr(type(bucket.fs), "_call_s3", delayed)
    return sent


@pytest.mark.parametrize("case", ["new", "over its source", "new member"])
def test_a_write_just_before_the_upload_is_not_lost(bucket, monkeypatch, case):
    name = "x.safetensors" if case == "new member" else "x.npy"
    if case != "new":
        bucket.save([1], name)
    values = {"new": [2], "new member": {"b": [2]}}.get(case) or bucket.open(name) + 1
    before_call(monkeypatch, bucket, "put_object", lambda: bucket.put(name, [7]))
    with pytest.raises(FileExistsError if case == "new" else nf.SourceChangedError, match=name):
        bucket.save(values, name, overwrite=case == "over its source")
    assert bucket.contents() == {name: [7]}


def test_an_upload_in_parts_has_its_condition(bucket, monkeypatch):
    monkeypatch.setattr(
        type(bucket.fs), "_put_file", partialmethod(type(bucket.fs)._put_file, chunksize=5 * 2**20)
    )
    sent = before_call(monkeypatch, bucket, "complete_multipart_upload", lambda: bucket.put("x.npy", [7]))
    with pytest.raises(FileExistsError):
        bucket.save(nf.zeros(10 * 2**20, dtype="u1"), "x.npy")
    assert sent and bucket.contents() == {"x.npy": [7]}


def test_a_store_that_declines_conditions_is_still_written(bucket, monkeypatch):
    def decline():
        raise OSError(errno.ENOSYS, "A header you provided implies functionality that is not implemented")

    before_call(monkeypatch, bucket, "put_object", decline)
    bucket.save([1], "x.npy")
    assert bucket.contents() == {"x.npy": [1]}


def test_a_failed_save_leaves_the_old_object(bucket, tmp_path):
    bucket.put("x.npy", [1])
    with dask.config.set({"temporary-directory": str(tmp_path / "new")}):
        for name in ("x.npy", "new.npy"):
            with pytest.raises(OverflowError):
                bucket.save(nf.full(4, 2**62).sum(), name, overwrite=True)
    assert bucket.contents() == {"x.npy": [1]} and os.listdir(tmp_path / "new") == []


def test_a_broken_upload_to_a_plain_file_system(tmp_path, monkeypatch):
    folder = Bucket(f"memory://{tmp_path.name}", {})
    folder.save([1], "x.npy")

    def broken(self, draft, path):
        self.pipe_file(path, b"\x93NU")
        raise ConnectionResetError("connection lost")

    monkeypatch.setattr(type(folder.fs), "put_file", broken)
    with pytest.raises(OSError, match=r"x\.npy: connection lost"):
        folder.save([2], "x.npy", overwrite=True)
    assert folder.contents() == {"x.npy": [1]}
