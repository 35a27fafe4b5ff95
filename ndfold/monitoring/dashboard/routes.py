"""The page, its data and the metrics, on the scheduler's HTTP server."""

from __future__ import annotations

from collections.abc import Callable
from importlib.resources import files
from typing import Any

from tornado.web import RedirectHandler, RequestHandler

from ndfold.monitoring.dashboard.prometheus import Metrics

Figures = Callable[[], dict[str, Any]]

_FILES = {
    "ndfold": ("page.html", "text/html"),
    r"ndfold/page\.css": ("page.css", "text/css"),
    r"ndfold/page\.js": ("page.js", "text/javascript"),
}


class _Handler(RequestHandler):
    def set_default_headers(self) -> None:
        self.set_header("Content-Security-Policy", "default-src 'self'; img-src data:")
        self.set_header("X-Content-Type-Options", "nosniff")
        self.set_header("Cache-Control", "no-cache")


class _File(_Handler):
    def initialize(self, name: str, kind: str) -> None:
        self.name, self.kind = name, kind

    def get(self) -> None:
        self.set_header("Content-Type", f"{self.kind}; charset=utf-8")
        self.write((files(__package__) / "static" / self.name).read_bytes())


class _Data(_Handler):
    def initialize(self, figures: Figures) -> None:
        self.figures = figures

    def get(self) -> None:
        self.write(self.figures())


def add_routes(scheduler: Any, figures: Figures) -> None:
    """Serve beside Dask's own routes, so not at all where those were turned off."""
    application = getattr(scheduler, "http_application", None)
    if application is None:
        return
    routes: list[tuple[Any, ...]] = []
    if (prefix := _prefix_of(application, "health")) is not None:
        routes += [(prefix + path, _File, {"name": n, "kind": kind}) for path, (n, kind) in _FILES.items()]
        routes.append((prefix + r"ndfold/data\.json", _Data, {"figures": figures}))
        routes.append((prefix + "ndfold/", RedirectHandler, {"url": "../ndfold"}))
    if (prefix := _prefix_of(application, "metrics")) is not None:
        routes.append(
            (prefix + "metrics", Metrics, {"dask_server": scheduler, "extra": {"figures": figures}})
        )
    application.add_handlers(".*", routes)


def _prefix_of(application: Any, route: str) -> str | None:
    """The scheduler does not keep its `http_prefix`, except in the patterns of its routes."""
    patterns: list[str] = [rule.matcher.regex.pattern for rule in application.wildcard_router.rules]
    return min(
        (p.removesuffix(f"{route}$") for p in patterns if p.endswith(f"/{route}$")), key=len, default=None
    )
