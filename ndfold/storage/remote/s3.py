"""S3. Requests use the client of s3fs directly, because s3fs drops the headers of a response."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ndfold.storage.failures import CutShortError
from ndfold.storage.remote.store import Reply, Span, range_header
from ndfold.storage.remote.web import HttpStore
from ndfold.storage.versions import Version


class S3(HttpStore):
    async def _call(self, method: str, **arguments: Any) -> Any:
        """Make a request, which s3fs retries until a response begins. Its public `call_s3` would block."""
        return await self.filesystem._call_s3(method, **self.filesystem.req_kw, **arguments)

    def _address(self, path: str) -> dict[str, str]:
        bucket, key, version = self.filesystem.split_path(path)
        return {"Bucket": bucket, "Key": key} | ({"VersionId": version} if version else {})

    def _stat(self, path: str) -> Version:
        if not (address := self._address(path))["Key"]:
            return super()._stat(path)
        try:
            response = self._run_one(self._call("head_object", **address))
        except FileNotFoundError:
            if self._run_one(self._page(path, MaxKeys=1)).get("Contents"):
                raise IsADirectoryError(path) from None
            raise
        return self._version(_headers(response))._replace(size=response["ContentLength"])

    def _read(self, path: str, spans: Sequence[Span]) -> Sequence[Reply | BaseException]:
        return self._run_all(self._get(path, span) for span in spans)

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

    async def _page(self, path: str, **arguments: Any) -> Any:
        bucket, key, _ = self.filesystem.split_path(path)
        return await self._call("list_objects_v2", Bucket=bucket, Prefix=key and f"{key}/", **arguments)

    def listing(self, path: str, expected: int, limit: int) -> dict[str, Version] | None:
        """List a folder. One that is expected to be too large gets one page, in case it is nearly empty."""
        bucket, found, after = self._address(path)["Bucket"], dict[str, Version](), dict[str, str]()
        while True:
            page = self.retried(lambda: self._run_one(self._page(path, **after)))
            found |= {f"{bucket}/{each['Key']}": Version.from_info(each) for each in page.get("Contents", ())}
            if not page.get("IsTruncated"):
                return found
            if max(expected, len(found)) > limit or "NextContinuationToken" not in page:
                return None
            after["ContinuationToken"] = page["NextContinuationToken"]


def _headers(response: Any) -> dict[str, str]:
    headers: dict[str, str] = response["ResponseMetadata"]["HTTPHeaders"]
    return headers
