"""Repeating a request that botocore has made to S3, for other keys, in a fifth of the processor time.

botocore works out the endpoint, the region and the headers from the user's options. All those are
copied from its request, so only the signature (AWS Signature Version 4) is made here.
"""

from __future__ import annotations

import hashlib
import hmac
import re
import time
from collections.abc import Mapping
from functools import lru_cache, reduce
from typing import Any, NamedTuple
from urllib.parse import quote

_AUTHORIZATION = re.compile(
    r"AWS4-HMAC-SHA256 Credential=(.+)/\d{8}/([^/]+/s3/aws4_request), SignedHeaders=([^,]+)"
)
_TOKEN = "x-amz-security-token"
_OF_ONE_REQUEST = {"authorization", "range", "x-amz-date", _TOKEN, "amz-sdk-invocation-id", "amz-sdk-request"}


class Template(NamedTuple):
    origin: str  # the scheme and the host
    folder: str  # the path that a key follows
    headers: dict[str, str]
    scope: str = ""  # the region and the service, unless requests are anonymous
    signed: tuple[str, ...] = ()  # the names of headers

    @classmethod
    def of(cls, url: str, headers: Mapping[str, str], key: str, credentials: Any) -> Template | None:
        """From a request for a key. It is None if that was signed in another way, or by other credentials."""
        place = re.fullmatch(rf"(https?://[^/]+)([^?]*){re.escape(quote(key))}(\?.*)?", url)
        headers = {name.lower(): value for name, value in headers.items()}
        if not place or (key and place[3]):
            return None
        kept = {name: value for name, value in headers.items() if name not in _OF_ONE_REQUEST}
        if "authorization" not in headers:
            return cls(place[1], place[2], kept)
        found = _AUTHORIZATION.match(headers["authorization"])
        if not found or not credentials or found[1] != credentials.access_key:
            return None
        return cls(place[1], place[2], kept, found[2], tuple(n for n in found[3].split(";") if n in kept))

    def request(
        self, method: str, key: str, query: Mapping[str, Any], more: Mapping[str, str], credentials: Any
    ) -> tuple[str, dict[str, str]]:
        """The URL and the headers of another request, which has `more` headers."""
        path = self.folder + quote(key)
        text = "&".join(f"{name}={quote(str(value), safe='')}" for name, value in sorted(query.items()))
        url, headers = self.origin + path + (text and f"?{text}"), {**self.headers, **more}
        if not self.scope:
            return url, headers
        now = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
        headers |= (own := {"x-amz-date": now} | ({_TOKEN: credentials.token} if credentials.token else {}))
        names, scope = sorted([*self.signed, *more, *own]), f"{now[:8]}/{self.scope}"
        lines = "".join(f"{name}:{' '.join(headers[name].split())}\n" for name in names)
        canonical = "\n".join([method, path, text, lines, ";".join(names), headers["x-amz-content-sha256"]])
        summary = f"AWS4-HMAC-SHA256\n{now}\n{scope}\n{hashlib.sha256(canonical.encode()).hexdigest()}"
        headers["authorization"] = (
            f"AWS4-HMAC-SHA256 Credential={credentials.access_key}/{scope}, SignedHeaders={';'.join(names)}, "
            f"Signature={_mac(_signing_key(credentials.secret_key, scope), summary).hex()}"
        )
        return url, headers


def _mac(key: bytes, text: str) -> bytes:
    return hmac.digest(key, text.encode(), "sha256")


@lru_cache(maxsize=16)
def _signing_key(secret: str, scope: str) -> bytes:
    return reduce(_mac, scope.split("/"), f"AWS4{secret}".encode())
