"""Reading from the stores that URLs name, with retries and with the version of what was read."""

from ndfold.storage.remote.chains import connect, pinned
from ndfold.storage.remote.store import Store

__all__ = ["Store", "connect", "pinned"]
