"""The options that all kinds of cluster share, with their safe defaults: threads, dashboard and TLS."""

from __future__ import annotations

import ssl
from typing import Any

from distributed import Security

from ndfold.cluster.configs import LOOPBACK
from ndfold.settings import Settings

PRIVATE_PORT = f"{LOOPBACK}:0"  # any free one


def capped(threads: int) -> int:
    return min(threads, Settings.current().threads or threads)


def dashboard(address: str | int) -> str:
    """The dashboard's address. A bare port is on loopback, though to Dask it means every interface."""
    host, _, port = str(address).rpartition(":")
    return f"{host or LOOPBACK}:{int(port)}"


class _Security(Security):
    """TLS that sends no alert to a peer that has already closed its connection.

    With OpenSSL 3.6, Python does not clear the error of that failed write, and reports it on the other
    connections of the thread. Dask's messages carry their lengths, so one that is cut short still shows.
    """

    def get_connection_args(self, role: str) -> Any:
        return _ignoring_eof(super().get_connection_args(role))

    def get_listen_args(self, role: str) -> Any:
        return _ignoring_eof(super().get_listen_args(role))


def _ignoring_eof(args: dict[str, Any]) -> dict[str, Any]:
    if args["ssl_context"] is not None:
        args["ssl_context"].options |= getattr(ssl, "OP_IGNORE_UNEXPECTED_EOF", 0)  # from OpenSSL 3.0
    return args


def credentials(given: Any) -> Security | None:
    """True makes a certificate for this cluster alone. A mapping holds the keywords of `Security`."""
    if given is True:
        return _Security.temporary()  # type: ignore[no-any-return]
    if given is False or given is None:
        return None
    security = _Security(**{"require_encryption": True, **given}) if isinstance(given, dict) else given
    if not isinstance(security, Security):
        raise ValueError(f"security must be true, false or keys such as tls_ca_file, not {given!r}")
    return security
