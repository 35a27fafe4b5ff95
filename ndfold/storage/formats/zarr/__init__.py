"""Zarr v2 and v3.

The zarr library checks metadata, names chunks and runs codecs. The files are read and written
here, because the library neither tells when a chunk changed nor replaces an array as a whole.
"""

from ndfold.storage.formats.zarr.creating import create
from ndfold.storage.formats.zarr.opening import destination, groups, is_group, members

__all__ = ["create", "destination", "groups", "is_group", "members"]
