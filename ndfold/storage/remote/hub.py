"""The Hugging Face Hub, where a branch moves and a commit does not."""

from __future__ import annotations

import importlib
import re
from collections.abc import Sequence
from functools import partial
from typing import Any

from ndfold.errors import SourceChangedError
from ndfold.storage import failures
from ndfold.storage.location import Location
from ndfold.storage.remote.store import Reply, Span, Store
from ndfold.storage.remote.waiting import at_once
from ndfold.storage.versions import Version

_AT_A_COMMIT = re.compile(r"([^/@]+/){1,2}[^/@]+@[0-9a-f]{40}(/|$)")
_GONE = ("RepositoryNotFoundError", "RevisionNotFoundError")


class Hub(Store):
    def __init__(self, location: Location, filesystem: Any, root: str) -> None:
        super().__init__(location, filesystem, root)
        self.is_immutable = _AT_A_COMMIT.match(root) is not None

    def pinned(self) -> str:
        """The URL with the commit that its branch or tag is now at. A bucket has no commits."""
        if self.is_immutable or self.root.startswith("buckets/"):
            return self.location.path
        revision = self.location.options.get("revision")
        place = self.retried(lambda: self.filesystem.resolve_path(self.root, revision))
        library = importlib.import_module("huggingface_hub")  # which only such a URL needs
        api = library.HfApi(endpoint=self.filesystem.endpoint, token=self.filesystem.token)
        about = self.retried(
            lambda: api.repo_info(place.repo_id, revision=place.revision, repo_type=place.repo_type)
        )
        repository = place.unresolve().removesuffix(place.path_in_repo).rstrip("/").partition("@")[0]
        return f"hf://{repository}@{about.sha}/{place.path_in_repo}".rstrip("/")

    def _stat(self, path: str) -> Version:
        try:
            return super()._stat(path)
        except Exception as error:
            if self.is_immutable and any(type(each).__name__ in _GONE for each in (error, error.__cause__)):
                raise self._gone() from None
            raise

    def read(self, path: str, spans: Sequence[Span]) -> list[Reply]:
        """Read parts of a file. Only its version is retried here, since the library retries for bytes."""
        version = self.stat(path)
        with self.location.reporting():
            try:
                results = at_once(partial(self._part, path), spans)
            except Exception as error:
                raise self._gone() if failures.status_of(error) == 404 else error from None
        return [Reply(data, version if self.is_immutable else None) for data in results]

    def _part(self, path: str, span: Span) -> bytes:
        with self.filesystem.open(path, cache_type="none") as file:  # with a cache, it reads 5 MiB more
            start, length = span or (0, file.size)
            file.seek(max(file.size + start, 0) if start < 0 else start)
            return bytes(file.read(max(min(length, file.size - file.tell()), 0)))

    def _gone(self) -> SourceChangedError:
        return SourceChangedError(
            f"{self.location.label} is no longer on the hub at that commit, or is hidden from this token."
        )
