"""The safe reading of the keys that kinds of cluster share."""

from __future__ import annotations

from typing import Any

from distributed import Security

from ndfold.runtime.clusters.configs import LOOPBACK
from ndfold.settings import Settings

PRIVATE_PORT = f"{LOOPBACK}:0"  # any free one


def capped(threads: int) -> int:
    return min(threads, Settings.current().threads or threads)


def dashboard(address: str | int) -> str:
    """Dask takes a bare port to mean every interface."""
    host, _, port = str(address).rpartition(":")
    return f"{host or LOOPBACK}:{int(port)}"


def credentials(given: Any) -> Security | None:
    """True makes a certificate for this cluster alone. A mapping holds the keywords of `Security`."""
    if given is True:
        return Security.temporary()  # type: ignore[no-any-return]
    if given is False or given is None:
        return None
    security = Security(**{"require_encryption": True, **given}) if isinstance(given, dict) else given
    if not isinstance(security, Security):
        raise ValueError(f"security must be true, false or keys such as tls_ca_file, not {given!r}")
    return security
