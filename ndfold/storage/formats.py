"""Telling which format a file is in."""

from __future__ import annotations

import os
from collections.abc import Mapping

from ndfold.errors import FormatError
from ndfold.storage import npy, safetensors
from ndfold.storage.protocol import Stored

# What people most often have in place of an array file, by its first bytes.
_MISTAKEN = {
    b"version https://git-lfs": "a Git LFS pointer: fetch the real file with 'git lfs pull'",
    b"PK\x03\x04": "a zip archive, such as .npz or a PyTorch checkpoint",
    **{bytes([0x80, protocol]): "a pickle, which ndfold never loads" for protocol in range(2, 6)},
}


def members(label: str) -> Mapping[str, Stored]:
    """The arrays in a file, by name. Only the header is read."""
    path = os.path.realpath(os.path.expanduser(label))
    if os.path.exists(path) and not os.path.isfile(path):
        raise FormatError(f"{label} is a folder, pipe or device. ndfold reads .npy and .safetensors files.")
    with open(os.path.expanduser(label), "rb") as file:
        head = file.read(32)
        file.seek(0)
        if head.startswith(npy.MAGIC):
            return npy.members(file, path, label)
        # Its header length can begin with any two bytes, but is far below 2**32.
        if head[4:9] == b"\0\0\0\0{":
            return safetensors.members(file, path, label)
        known = [what for start, what in _MISTAKEN.items() if head.startswith(start)]
        if head and not known and label.lower().endswith(".safetensors"):
            return safetensors.members(file, path, label)
    what = known[0] if known else "in an unknown format" if head else "empty"
    raise FormatError(f"{label} is {what}. ndfold reads .npy and .safetensors files.")
