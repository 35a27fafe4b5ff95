"""Byte counts as people read them."""

from dask.utils import format_bytes


def size_text(nbytes: int) -> str:
    return format_bytes(nbytes).replace("kiB", "KiB")
