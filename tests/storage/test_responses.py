"""Responses that are not what was asked for, and the requests to S3 that botocore does not make."""

import re
import socketserver
import time
import zlib
from base64 import b64encode
from urllib.parse import parse_qs, urlsplit

import numpy as np
import pytest
import zarr
from numpy.testing import assert_array_equal
from storage.servers import Handler

import ndfold as nf

pytestmark = pytest.mark.filterwarnings("error::UserWarning:ndfold")

VALUES = np.arange(1.0, 2**18 + 1).reshape(4, -1)  # a row is a long body


@pytest.fixture(params=["web", "s3"])
def opened(request, site):
    (site.folder / "b").mkdir()
    np.save(site.folder / "b/x.npy", VALUES)
    for name, shards in ("x.zarr", None), ("shards.zarr", VALUES.shape):
        zarr.create_array(
            site.folder / "b" / name, data=VALUES, chunks=(1, 2**16), shards=shards, compressors=None
        )
    root, options = (f"{site.url}/b", {}) if request.param == "web" else ("s3://b", site.as_s3())
    site.headers = {"ETag"}
    return lambda name: nf.open(f"{root}/{name}", storage_options=options)


@pytest.mark.parametrize("name", ["x.npy", "x.zarr", "shards.zarr"])
def test_a_long_body_that_is_cut_short_is_asked_for_again(site, opened, name):
    x = opened(name)
    site.fail("cut", "npy|/c/", times=3, method="GET")
    assert_array_equal(x.compute(), VALUES)
    site.fail("cut", "npy|/c/", method="GET")
    with pytest.raises(ConnectionError):
        x.compute()


@pytest.mark.parametrize("name", ["x.npy", "shards.zarr"])
@pytest.mark.parametrize("status", [206, 200])
def test_other_bytes_than_were_asked_for_are_refused(opened, monkeypatch, name, status):
    def from_the_start(handler, content, headers):
        if span := re.fullmatch(r"bytes=(\d+)-(\d+)", handler.headers.get("Range", "")):
            last = int(span[2]) - int(span[1])
            part = {"Content-Range": f"bytes 0-{last}/{len(content)}"} if status == 206 else {}
            return handler.answer(status, content[: last + 1] if part else content, headers | part)
        return answer(handler, content, headers)

    x, answer = opened(name), Handler.answer_with_file
    monkeypatch.setattr(Handler, "answer_with_file", from_the_start)
    with pytest.raises(OSError, match=rf"{name}.*range"):
        x[2].compute()


@pytest.mark.parametrize("status", [204, 302, 304, 404, 410])
def test_a_response_without_the_chunk_is_never_the_fill_value(site, opened, status):
    x = opened("x.zarr")
    site.fail(status, "c/2/0", method="GET")
    with pytest.raises((OSError, nf.FormatError, nf.SourceChangedError), match=r"x\.zarr"):
        x.compute()


def test_a_server_that_gives_versions_only_for_metadata_is_named_once(site, monkeypatch):
    def answer_chunks_bare(handler, content, headers):
        answer(handler, content, {} if "/c/" in handler.path else headers)

    zarr.create_array(site.folder / "x.zarr", data=VALUES[:, :2], chunks=(1, 2))
    answer = Handler.answer_with_file
    monkeypatch.setattr(Handler, "answer_with_file", answer_chunks_bare)
    with pytest.warns(UserWarning, match="neither an ETag nor a date") as caught:
        x = nf.open(f"{site.url}/x.zarr")
    assert len(caught) == 1
    assert_array_equal(x.compute(), VALUES[:, :2])


@pytest.mark.parametrize("opened", ["s3"], indirect=True)
def test_the_checksum_of_an_object_is_verified(opened, monkeypatch):
    def with_checksum(handler, content, headers):
        checksum = b64encode(zlib.crc32(content).to_bytes(4)).decode()
        sent = content[::-1] if handler.path.endswith("c/3/0") else content
        answer(handler, sent, headers | {"x-amz-checksum-crc32": checksum})

    x, answer = opened("x.zarr"), Handler.answer_with_file
    monkeypatch.setattr(Handler, "answer_with_file", with_checksum)
    assert_array_equal(x[:3].compute(), VALUES[:3])
    with pytest.raises(ConnectionError, match="checksum"):
        x.compute()


def is_signed_rightly(handler, options):
    """By botocore's own signer."""
    from botocore.auth import S3SigV4Auth
    from botocore.awsrequest import AWSRequest
    from botocore.credentials import Credentials

    names, signature = re.search(
        "SignedHeaders=(.*), Signature=(.*)", handler.headers["Authorization"]
    ).groups()
    url, headers = urlsplit(handler.path), {name: handler.headers[name] for name in names.split(";")}
    request = AWSRequest(handler.command, handler.server.url + url.path, headers)
    request.params = {name: value for name, [value] in parse_qs(url.query, keep_blank_values=True).items()}
    request.context["timestamp"] = headers["x-amz-date"]
    signer = S3SigV4Auth(Credentials(options["key"], options["secret"]), "s3", "eu-west-2")
    expected = signer.signature(signer.string_to_sign(request, signer.canonical_request(request)), request)
    must_be_signed = {name.lower() for name in handler.headers if name.lower().startswith("x-amz-")}
    return signature == expected and must_be_signed <= headers.keys()


@pytest.mark.parametrize(
    ("more", "header"),
    [
        ({"token": "a/token=="}, "x-amz-security-token"),
        ({"requester_pays": True}, "x-amz-request-payer"),
        ({"anon": True}, "host"),
    ],
)
def test_requests_to_s3_have_the_users_options_and_a_right_signature(site, monkeypatch, more, header):
    def respond(handler, path):
        is_signed = "Authorization" in handler.headers
        is_right = header in handler.headers and is_signed != ("anon" in more)
        verdicts.append(is_right and (not is_signed or is_signed_rightly(handler, options)))
        by_botocore.append("amz-sdk-request" in handler.headers)
        if "list-type" in handler.path:
            return handler.answer(200, b"<ListBucketResult/>")
        return type(site).respond(site, handler, path)

    name, verdicts, by_botocore = "b/é +&%41~=/x.zarr", [], []
    zarr.create_array(site.folder / name, data=VALUES[:, :4], chunks=(1, 2), shards=(2, 4))
    options = site.as_s3() | more | {"client_kwargs": {"region_name": "eu-west-2"}}
    site.headers, site.absent, site.respond = {"ETag"}, 404, respond
    for _ in range(2):
        by_botocore.clear()
        assert_array_equal(nf.open(f"s3://{name}", storage_options=options).compute(), VALUES[:, :4])
    assert all(verdicts) and by_botocore and not any(by_botocore)


@pytest.mark.parametrize("opened", ["s3"], indirect=True)
def test_a_server_that_takes_only_botocores_requests_is_asked_twice_only_once(site, opened):
    def respond(handler, path):
        if "amz-sdk-request" in handler.headers:
            return type(site).respond(site, handler, path)
        refused.append(path)
        return handler.answer(403)

    refused, site.respond = [], respond
    for _ in range(3):
        refused.clear()
        assert_array_equal(opened("x.npy")[1].compute(), VALUES[1])
    assert not refused


def test_long_bodies_leave_their_connection_fit_for_more(site, opened):
    def respond(handler, path):
        connections.add(handler.connection)
        return type(site).respond(site, handler, path)

    x, connections, site.respond = opened("x.npy"), set(), respond
    for row in range(4):
        assert_array_equal(x[row].compute(), VALUES[row])
    assert len(connections) == 1


@pytest.mark.parametrize("opened", ["web"], indirect=True)
@pytest.mark.parametrize("pause", [0.1, 0.6], ids=["slow", "silent"])
def test_a_long_body_times_out_only_in_silence(site, opened, monkeypatch, pause):
    def trickle(writer, data):
        parts = np.array_split(np.frombuffer(data, "u1"), 6 if len(data) > 2**18 and not slowed else 1)
        slowed.extend(parts[1:])
        for part in parts[:-1]:
            write(writer, part)
            time.sleep(pause)
        write(writer, parts[-1])

    x, write, slowed = opened("x.npy"), socketserver._SocketWriter.write, []
    monkeypatch.setattr("ndfold.storage.remote.web.STALL_SECONDS", 0.4)
    monkeypatch.setattr(socketserver._SocketWriter, "write", trickle)
    site.requests.clear()
    assert_array_equal(x[0].compute(), VALUES[0])
    assert len(site.requests) == 1 + (pause > 0.4)
