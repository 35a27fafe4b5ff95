"""S3. Reads use the client of s3fs directly, because s3fs drops the headers of a response."""

from __future__ import annotations

import errno
import hashlib
import zlib
from base64 import b64encode
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from itertools import pairwise, starmap
from types import SimpleNamespace
from typing import Any, NamedTuple
from urllib.parse import unquote_plus
from weakref import WeakKeyDictionary
from xml.etree import ElementTree

from ndfold.storage.failures import CutShortError, is_transient
from ndfold.storage.remote.signing import Template
from ndfold.storage.remote.store import Data, Pages, Reply, Span, Store, UnlistedError, range_header
from ndfold.storage.remote.waiting import finished
from ndfold.storage.remote.web import HttpStore
from ndfold.storage.versions import Version

_METHODS = {"head_object": "HEAD", "get_object": "GET", "list_objects_v2": "GET"}
_IN_QUERY = {
    "Prefix": "prefix",
    "StartAfter": "start-after",
    "ContinuationToken": "continuation-token",
    "MaxKeys": "max-keys",
    "VersionId": "versionId",
}
_LISTING_QUERY = {"list-type": 2, "encoding-type": "url"}
_CHECKSUMS: dict[str, Callable[[Data], bytes]] = {  # those that botocore verifies
    "x-amz-checksum-crc32": lambda data: zlib.crc32(data).to_bytes(4),
    "x-amz-checksum-sha1": lambda data: hashlib.sha1(data).digest(),
    "x-amz-checksum-sha256": lambda data: hashlib.sha256(data).digest(),
}

# For each of botocore's clients, by operation and bucket. None says that botocore must make the requests.
_templates = WeakKeyDictionary[Any, dict[tuple[str, str], Template | None]]()
_responses: ContextVar[list[Any] | None] = ContextVar("responses", default=None)  # to the call under way


class _Page(NamedTuple):
    versions: dict[str, Version]  # by key
    is_last: bool
    token: str | None  # which asks for the next one


class S3(HttpStore):
    page = 200
    lists_in_pages = True

    async def _response(self, operation: str, bucket: str, **arguments: Any) -> Any:
        """botocore's response, whose `raw` is aiohttp's.

        botocore makes the first request of a kind, and the rest are copies of that. It also repeats any
        copy that fails, so the retries, the redirects and the errors are its own.
        """
        await self.filesystem.set_session()
        client = await self.filesystem.get_s3(bucket)
        credentials = client._request_signer._credentials
        credentials = credentials and await credentials.get_frozen_credentials()
        if (templates := _templates.get(client)) is None:
            templates = _templates[client] = {}
            client.meta.events.register("before-parse.s3.ListObjectsV2", _skip_parsing)
            client.meta.events.register("after-call.s3", _keep_response)
        kind, status = (operation, bucket), 0
        if template := templates.get(kind):
            with suppress(Exception):
                response = await _sent(client, template, operation, arguments, credentials)
                if (status := response.status_code) in (200, 206):
                    return response
                await response.content
            if status == 404:
                raise FileNotFoundError(bucket)
        before = _responses.set(responses := list[Any]())
        try:  # the public `call_s3` would block
            await self.filesystem._call_s3(operation, Bucket=bucket, **self.filesystem.req_kw, **arguments)
        finally:
            _responses.reset(before)
        if status in (301, 307, 400, 401, 403):  # the server takes botocore's request, but not a copy
            templates[kind] = None
        elif kind not in templates:
            sent, key = responses[-1].raw.request_info, arguments.get("Key", "")
            templates[kind] = Template.of(str(sent.url), sent.headers, key, credentials)
        return responses[-1]

    def _address(self, path: str) -> dict[str, str]:
        bucket, key, version = self.filesystem.split_path(path)
        return {"bucket": bucket, "Key": key} | ({"VersionId": version} if version else {})

    def _stat(self, path: str) -> Version:
        if not self._address(path)["Key"]:
            return Store._stat(self, path)
        try:
            return super()._stat(path)
        except FileNotFoundError:
            if finished(self._page(path, MaxKeys=1)).versions:
                raise IsADirectoryError(path) from None
            raise

    async def _head(self, path: str) -> Version:
        response = await self._response("head_object", **self._address(path))
        await response.content  # which frees the connection
        return self._version(response.headers)._replace(size=int(response.headers["content-length"]))

    async def _get(self, path: str, span: Span) -> Reply:
        part = {"Range": range_header(span)} if span else {}
        try:
            response = await self._response("get_object", **self._address(path), **part)
        except OSError as error:
            if getattr(error.__cause__, "response", {}).get("Error", {}).get("Code") == "InvalidRange":
                return Reply(b"")  # the span begins past the end
            raise
        with _whole():
            async with response.raw:
                reply = await self._reply(response.raw, span)
        if span is None:
            _check_sums(reply.data, response.headers)
        return reply

    def upload_if(self, source: str, path: str, old: Version | None) -> None:
        # s3fs sends only the options of a whole file system with the request that ends an upload in parts.
        condition = {"IfMatch": f'"{old.tag}"'} if old else {"IfNoneMatch": "*"}
        options = self.filesystem.storage_options
        options = options | {"s3_additional_kwargs": self.filesystem.s3_additional_kwargs | condition}
        with self.location.reporting(writing=True):
            strict = type(self.filesystem)(*self.filesystem.storage_args, **options, skip_instance_cache=True)
            try:
                strict.put_file(source, path)
                return
            except OSError as error:
                if error.errno != errno.ENOSYS:  # which is how some other makers' servers decline conditions
                    raise
        if old is None and self.exists(path):
            raise FileExistsError(f"{self.location.label} exists.")
        if old is not None and not old.agrees(now := self.stat(path)):
            raise old.error(now, self.location.label)
        self.upload(source, path)

    async def _page(self, path: str, **arguments: Any) -> _Page:
        bucket, key, _ = self.filesystem.split_path(path)
        response = await self._response("list_objects_v2", bucket, Prefix=key and f"{key}/", **arguments)
        with _whole():
            return _parsed(await response.content)

    def listing(self, path: str, cuts: Sequence[str] | None) -> list[Pages]:
        address = self._address(path)
        prefix = address["Key"] and f"{address['Key']}/"

        def pages(after: str, last: str) -> Pages:
            start = {"StartAfter": prefix + after} if after else {}
            while True:
                page = finished(self._with_retries(partial(self._page, path, **start)))
                if not page.is_last and (cuts is None or not page.token):
                    raise UnlistedError
                found = {name.removeprefix(prefix): version for name, version in page.versions.items()}
                yield {
                    name: each for name, each in found.items() if after < name and (name <= last or not last)
                }
                if page.is_last or (last and max(found, default="") >= last):
                    return
                start = {"ContinuationToken": str(page.token)}

        is_ordered = not address["bucket"].endswith("--x-s3")  # as a directory bucket is not
        return list(starmap(pages, pairwise(["", *(cuts if cuts and is_ordered else ()), ""])))


async def _sent(
    client: Any, template: Template, operation: str, arguments: Mapping[str, Any], credentials: Any
) -> Any:
    """Send a copy of a request on the client's own connections, which have its proxies and certificates."""
    query = {_IN_QUERY[name]: value for name, value in arguments.items() if name in _IN_QUERY}
    query |= {} if "Key" in arguments else _LISTING_QUERY
    method, part = _METHODS[operation], {"range": arguments["Range"]} if "Range" in arguments else {}
    url, headers = template.request(method, arguments.get("Key", ""), query, part, credentials)
    request = SimpleNamespace(method=method, url=url, headers=headers, body=None, stream_output=True)
    return await client._endpoint.http_session.send(request)


@contextmanager
def _whole() -> Iterator[None]:
    """Have a body that breaks off asked for again. s3fs retries only until a response begins."""
    try:
        yield
    except Exception as error:
        if is_transient(error) or isinstance(error, ElementTree.ParseError):
            raise CutShortError(f"the response was cut short ({error})") from None
        raise


def _keep_response(http_response: Any, **_: Any) -> None:
    if (responses := _responses.get()) is not None:
        responses.append(http_response)


def _skip_parsing(response_dict: dict[str, Any], **_: Any) -> None:
    """Hide a listing from botocore, which parses many times slower than `_parsed`."""
    if _responses.get() is not None and response_dict["status_code"] == 200:
        response_dict["body"] = b"<ListBucketResult/>"


def _parsed(listing: bytes) -> _Page:
    page = ElementTree.fromstring(listing)
    space, is_listing, _ = page.tag.partition("ListBucketResult")
    if not is_listing:
        raise OSError("the server answers a request for a listing with some other document.")
    decode = unquote_plus if page.findtext(f"{space}EncodingType") == "url" else str
    key, size, tag, date = (space + name for name in ("Key", "Size", "ETag", "LastModified"))
    versions = {
        decode(each.findtext(key, "")): Version.reported(
            each.findtext(size), each.findtext(date, ""), each.findtext(tag)
        )
        for each in page.findall(f"{space}Contents")
    }
    is_last = page.findtext(f"{space}IsTruncated", "").lower() != "true"
    return _Page(versions, is_last, page.findtext(f"{space}NextContinuationToken"))


def _check_sums(data: Data, headers: Mapping[str, str]) -> None:
    for name, checksum in _CHECKSUMS.items():
        # That of an upload in parts has a dash, and is made of the parts' checksums.
        if "-" not in (given := headers.get(name, "-")) and b64encode(checksum(data)).decode() != given:
            raise CutShortError("the response does not match its checksum")
