"""S3. Requests use the client of s3fs directly, because s3fs drops the headers of a response."""

from __future__ import annotations

import errno
from collections.abc import Sequence
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from itertools import pairwise, starmap
from typing import Any
from urllib.parse import unquote_plus
from xml.etree import ElementTree

from ndfold.storage.failures import CutShortError
from ndfold.storage.remote.store import Pages, Reply, Span, Store, UnlistedError, range_header
from ndfold.storage.remote.waiting import finished
from ndfold.storage.remote.web import HttpStore
from ndfold.storage.versions import Version

_taken: ContextVar[dict[str, Version] | None] = ContextVar("taken", default=None)


class S3(HttpStore):
    page = 200
    lists_in_pages = True

    async def _call(self, method: str, **arguments: Any) -> Any:
        """Make a request, which s3fs retries until a response begins. Its public `call_s3` would block."""
        return await self.filesystem._call_s3(method, **self.filesystem.req_kw, **arguments)

    def _address(self, path: str) -> dict[str, str]:
        bucket, key, version = self.filesystem.split_path(path)
        return {"Bucket": bucket, "Key": key} | ({"VersionId": version} if version else {})

    def _stat(self, path: str) -> Version:
        if not self._address(path)["Key"]:
            return Store._stat(self, path)
        try:
            return super()._stat(path)
        except FileNotFoundError:
            if finished(self._page(path, MaxKeys=1)).get("Contents"):
                raise IsADirectoryError(path) from None
            raise

    async def _head(self, path: str) -> Version:
        response = await self._call("head_object", **self._address(path))
        return self._version(_headers(response))._replace(size=response["ContentLength"])

    async def _get(self, path: str, span: Span) -> Reply:
        part = {"Range": range_header(span)} if span else {}
        try:
            response = await self._call("get_object", **self._address(path), **part)
        except OSError as error:
            if getattr(error.__cause__, "response", {}).get("Error", {}).get("Code") == "InvalidRange":
                return Reply(b"")  # the span begins past the end
            raise
        try:
            data = await response["Body"].read()
        except MemoryError:
            raise
        except Exception as error:  # botocore, urllib3 and aiohttp each have errors of their own
            raise CutShortError(f"the response was cut short ({error})") from None
        finally:
            response["Body"].close()
        return self._reply(data, _headers(response))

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

    async def _page(self, path: str, **arguments: Any) -> Any:
        bucket, key, _ = self.filesystem.split_path(path)
        return await self._call("list_objects_v2", Bucket=bucket, Prefix=key and f"{key}/", **arguments)

    def listing(self, path: str, cuts: Sequence[str] | None) -> list[Pages]:
        key = self._address(path)["Key"]
        prefix = key and f"{key}/"

        def fetch(**start: str) -> tuple[dict[str, Version], Any]:
            return finished(self._entries(path, **start))

        def pages(after: str, last: str) -> Pages:
            start = {"StartAfter": prefix + after} if after else {}
            while True:
                entries, page = self.retried(partial(fetch, **start))
                if page.get("IsTruncated") and (cuts is None or "NextContinuationToken" not in page):
                    raise UnlistedError
                found = {name.removeprefix(prefix): version for name, version in entries.items()}
                yield {
                    name: each for name, each in found.items() if after < name and (name <= last or not last)
                }
                if not page.get("IsTruncated") or (last and max(found, default="") >= last):
                    return
                start = {"ContinuationToken": page["NextContinuationToken"]}

        is_ordered = not self._address(path)["Bucket"].endswith("--x-s3")  # as a directory bucket is not
        return list(starmap(pages, pairwise(["", *(cuts if cuts and is_ordered else ()), ""])))

    async def _entries(self, path: str, **arguments: Any) -> tuple[dict[str, Version], Any]:
        """The versions in a page of a listing by key, and the rest of the page."""
        await self.filesystem.set_session()
        client = await self.filesystem.get_s3(self._address(path)["Bucket"])
        client.meta.events.register("before-parse.s3.ListObjectsV2", _take_entries, unique_id=__name__)
        _taken.set(found := dict[str, Version]())
        page = await self._page(path, **arguments)
        return found | {each["Key"]: Version.from_info(each) for each in page.get("Contents", ())}, page


def _take_entries(response_dict: dict[str, Any], **_: Any) -> None:
    """Take the entries out of a response to `_entries`, since botocore parses them many times slower."""
    if (found := _taken.get()) is None or response_dict["status_code"] != 200:
        return
    with suppress(ElementTree.ParseError):  # which botocore will report
        page = ElementTree.fromstring(response_dict["body"])
        space = page.tag.removesuffix("ListBucketResult")
        decode = unquote_plus if page.findtext(f"{space}EncodingType") == "url" else str
        entries = page.findall(f"{space}Contents")
        if all(each.findtext(f"{space}ETag") for each in entries):
            for each in entries:
                key, size, tag = (each.findtext(space + name, "") for name in ("Key", "Size", "ETag"))
                found[decode(key)] = Version(int(size), 0, tag.strip('"'))
            page[:] = [each for each in page if each.tag != f"{space}Contents"]
            response_dict["body"] = ElementTree.tostring(page)


def _headers(response: Any) -> dict[str, str]:
    headers: dict[str, str] = response["ResponseMetadata"]["HTTPHeaders"]
    return headers
