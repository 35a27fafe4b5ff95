"""Where data is: a local path, or a URL that fsspec serves."""

from __future__ import annotations

import hashlib
import os
import posixpath
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from threading import Lock
from typing import Any
from urllib.parse import unquote

from ndfold.errors import FormatError, SourceChangedError
from ndfold.storage.failures import is_transient, status_of
from ndfold.system import with_slashes

PathLike = str | os.PathLike[str]

# The layers of a chained URL that keep copies, and those that look inside a file.
CACHES = ("simplecache", "filecache", "blockcache", "cached")
ARCHIVES = ("zip", "tar", "libarchive")
_LONGEST_NAME = 200  # bytes, which leaves room for a role within the usual limit of 255
CONNECTIONS = 100  # to one store, which is aiohttp's own limit
# fsspec is not given these.
_OWN_OPTIONS = ABSENT_STATUS, ABSENT_CHUNKS, IMMUTABLE = "absent_status", "absent_chunks", "immutable"

_USER = re.compile(r"(?<=://)[^/\s]*@")
# A question mark with no equals sign after it is a wildcard, except on the web.
_QUERY = re.compile(r"\?[^/\s]*=\S*")
_LAYER = re.compile(r"([a-z]\w*)(://[^?]*?)?::(?![^/]*\])(.+)")  # the colons of an IPv6 address are no link
_CACHED = rf"(?:(?:{'|'.join(CACHES)})(?:://)?::)*"
_PUBLIC_OPTION = re.compile("endpoint|region|host")
_PACKAGES = {"s3": "ndfold[s3]", "hf": "ndfold[hub]", "gs": "gcsfs", "gcs": "gcsfs"}

_spending = Lock()


@dataclass
class OpenState:
    """What the locations of one open share, so that it gives one warning and makes few requests."""

    has_warned: bool = False
    requests: int = 0  # for the versions of chunks
    token: bytes = field(default_factory=lambda: os.urandom(16))  # stands for a version that a server lacks

    def spend(self, requests: int, limit: float) -> bool:
        """Count some requests, unless that would pass a limit."""
        with _spending:
            is_within = self.requests + requests <= limit
            self.requests += requests * is_within
        return is_within


@dataclass(frozen=True)
class Location:
    """A path or a URL. Messages show its `label`: the name as it was given, less any credentials."""

    path: str = field(repr=False)  # absolute, with slashes and with links resolved, or a URL
    label: str = field(compare=False)
    options: Mapping[str, Any] = field(default_factory=dict, hash=False, repr=False)
    state: OpenState = field(default_factory=OpenState, compare=False, repr=False)

    @classmethod
    def of(cls, given: PathLike, options: Mapping[str, Any] | None = None) -> Location:
        text = os.fsdecode(given).removeprefix("file://")
        if not _is_url(text):
            own = {key: value for key, value in (options or {}).items() if key == ABSENT_CHUNKS}
            text = with_slashes(text)
            return cls(with_slashes(os.path.realpath(os.path.expanduser(text))), text, own)
        address, query = _split(text)
        return cls(address.rstrip("/") + query, _USER.sub("", address), dict(options or {}))

    @property
    def is_local(self) -> bool:
        return not _is_url(self.path)

    @property
    def is_web(self) -> bool:
        return _is_web(self.path)

    @property
    def is_archived(self) -> bool:
        """Whether it lies inside another file, as in ``zip://a.npy::s3://bucket/x.zip``."""
        return re.match(rf"{_CACHED}({'|'.join(ARCHIVES)})(://.*)?::", self.path) is not None

    @property
    def protocol(self) -> str:
        """The protocol of a URL's first layer."""
        return self.path.partition(":")[0]

    @property
    def inner(self) -> Location | None:
        """What the first layer of a chained URL reads from, with the options that fsspec would give it."""
        if self.is_local or _is_web(self.path.partition("::")[0]) or not (layer := _LAYER.match(self.path)):
            return None
        path = layer[3] if _is_url(layer[3]) else f"file://{layer[3]}"
        protocols = [each.partition(":")[0] for each in path.split("::")]
        below = {each: self.options[each] for each in protocols[1:] if each in self.options}
        return replace(self, path=path, options={**self.options.get(protocols[0], {}), **below})

    @property
    def fsspec_options(self) -> dict[str, Any]:
        return {key: value for key, value in self.options.items() if key not in _OWN_OPTIONS}

    @property
    def name(self) -> str:
        """The last part of the name that was given, which a link's target may not share."""
        return os.path.basename(self.label.rstrip("/"))

    @property
    def stem(self) -> str:
        """The name without its suffix, which is what a file's only array is called."""
        return os.path.splitext(self.name)[0]

    @property
    def suffix(self) -> str:
        return os.path.splitext(self.name)[1].lower()

    def child(self, name: str) -> Location:
        if self.is_archived:
            return replace(self, path=_in_archive(self.path, name), label=_in_archive(self.label, name))
        address, query = _split(self.path)
        return replace(self, path=f"{address}/{name}{query}", label=f"{self.label.rstrip('/')}/{name}")

    def sibling(self, name: str) -> Location:
        """A file beside the name that was given. A model cache links each name to a blob elsewhere."""
        address, query = (self.label, "") if self.is_local else _split(self.path)
        beside = Location.of(posixpath.join(posixpath.dirname(address), name) + query, self.options)
        return replace(beside, state=self.state)

    def warn(self, problem: str) -> None:
        """Say that a change could go unnoticed, unless this open has said so already."""
        if not self.state.has_warned:
            self.state.has_warned = True
            warnings.warn(f"{self.label}: {problem}", stacklevel=2)

    def check_refusal_means_absent(self, key: str) -> None:
        """Raise for a key that was refused by a server which hides absent ones, unless the user vouches."""
        if self.options.get(ABSENT_STATUS) != 403:
            raise PermissionError(
                f"{self.label}: the server refuses {key}, just as it refuses keys that it does not have "
                "(HTTP status 403), so that file may be absent or forbidden. If you know that you may read "
                f"all of the store, give the storage option {ABSENT_STATUS}=403. Otherwise check your access."
            ) from None

    def filesystem(self) -> tuple[Any, str]:
        """The fsspec file system of a URL, with no cache of listings, and the path within it."""
        import fsspec  # only now: it is slow to import, and local files do without it

        options = {"use_listings_cache": False, **self.fsspec_options}
        if self.protocol in ("s3", "s3a"):  # botocore would allow only ten requests at once
            given = (fsspec.config.conf.get("s3", {}) | options).get("config_kwargs") or {}
            options["config_kwargs"] = {"max_pool_connections": CONNECTIONS, **given}
        try:
            with self.reporting():
                return fsspec.url_to_fs(self.path, **options)  # type: ignore[no-any-return]
        except ImportError as error:
            package = _PACKAGES.get(self.protocol)
            advice = f"Run: pip install '{package}'" if package else str(error)
            raise ImportError(f"{self.label} needs a package that is not installed. {advice}") from None

    @contextmanager
    def reporting(self, writing: bool = False) -> Iterator[None]:
        """Turns a remote store's errors into `OSError`s that name it, pickle, and hold no credentials."""
        try:
            yield
        except (ImportError, MemoryError, FormatError, SourceChangedError):
            raise
        except Exception as error:
            if self.is_local:
                raise
            reported = self._reported(error, writing)
            try:
                raise reported from None
            finally:
                reported.__context__ = None  # a worker would send it along, if it could be pickled
                error.__traceback__ = None  # these two would keep the callers' arrays in reference cycles
                del reported

    def cause_of(self, error: BaseException) -> BaseException:
        """The real cause of an error. fsspec reports every failure of a web server as a missing file."""
        is_disguised = isinstance(error, FileNotFoundError) and re.search(r"(^|::)https?://", self.path)
        return error.__cause__ or error if is_disguised else error

    def _reported(self, error: Exception, writing: bool) -> OSError:
        status = status_of(cause := self.cause_of(error))
        if isinstance(cause, IsADirectoryError):
            return IsADirectoryError(f"{self.label} is a folder.")
        if status == 404 or isinstance(cause, FileNotFoundError | NotADirectoryError):
            if writing:
                return FileNotFoundError(
                    f"{self.label} cannot be saved: its bucket or folder does not exist."
                )
            return FileNotFoundError(f"{self.label} does not exist.")
        text = f"HTTP status {status}" if status else " ".join(str(cause).split()) or type(cause).__name__
        for secret in sorted(self._secrets(), key=len, reverse=True):
            text = re.sub(rf"(?<![^\W_]){re.escape(secret)}(?![^\W_])", "***", text)
        text = _QUERY.sub("", _USER.sub("", text))
        text = text if text.startswith(self.label) else f"{self.label}: {text}"
        if is_transient(cause):
            return ConnectionError(_advised(text, "The server may be busy or down: try again later."))
        if status in (401, 403) or isinstance(cause, PermissionError):
            return PermissionError(_advised(text, "Check your credentials, and what they give access to."))
        return OSError(text)

    def _secrets(self) -> set[str]:
        found = {part for user in _USER.findall(self.path) for part in user[:-1].split(":")}
        pending = list(self.options.items())
        while pending:
            key, value = pending.pop()
            if isinstance(value, Mapping):
                pending += value.items()
            elif isinstance(value, str) and not _PUBLIC_OPTION.search(str(key)):
                found.add(value)
        return {form for secret in found if secret for form in (secret, unquote(secret))}


def _advised(text: str, advice: str) -> str:
    """`text` with `advice` once, since an error may be reported again by an outer request."""
    return text if advice in text else f"{text.rstrip('.')}. {advice}"


def together(locations: Iterable[Location]) -> list[Location]:
    """The same locations, sharing one `OpenState`."""
    state = OpenState()
    return [replace(location, state=state) for location in locations]


def hidden_beside(path: str, role: str) -> str:
    name = os.path.basename(path)
    folder = path.removesuffix(name)
    if len(encoded := os.fsencode(name)) > _LONGEST_NAME:
        name = hashlib.sha256(encoded).hexdigest()  # cut short, it could be another target's too
    return f"{folder}.{name}.{role}"


@contextmanager
def naming(label: str) -> Iterator[None]:
    """Make the system's errors name `label`, which the user knows, and not a draft or a link's target."""
    try:
        yield
    except OSError as error:
        if not error.errno:
            raise
        error.__traceback__ = None  # from Python 3.12, a reference cycle that holds the callers' arrays
        raise OSError(error.errno, os.strerror(error.errno), label) from None


def _split(path: str) -> tuple[str, str]:
    """A URL's address, and its query, which may be a signature."""
    if not _is_url(path) or not (_QUERY.search(path) or _is_web(path)):
        return path, ""
    address, mark, query = path.partition("?")
    return address, mark + query


def _in_archive(url: str, name: str) -> str:
    """The URL of a name below the member of an archive that `url` names."""

    def extended(layer: re.Match[str]) -> str:
        return f"{layer[1]}://{posixpath.join(layer[2] or '', name)}::"

    return re.sub(rf"\b({'|'.join(ARCHIVES)})(?:://(.*?))?::", extended, url, count=1)


def _is_url(text: str) -> bool:
    return re.match(r"[A-Za-z][\w+.:-]+://", text) is not None  # one letter is a drive


def _is_web(text: str) -> bool:
    return re.match(rf"{_CACHED}https?://", text) is not None
