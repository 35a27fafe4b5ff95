"""Sizes and counts as people read them."""

from dask.utils import format_bytes


def size_text(nbytes: int) -> str:
    return format_bytes(nbytes).replace("kiB", "KiB")


def counted(n: int, noun: str) -> str:
    return f"{n:,} {noun}" if n == 1 else f"{n:,} {noun}s"
