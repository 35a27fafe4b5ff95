"""The directory of a zip archive, and where the bytes of each entry lie."""

from __future__ import annotations

import struct
import zipfile
from typing import BinaryIO

from ndfold.errors import FormatError
from ndfold.storage.blobs import Blob
from ndfold.storage.formats.zipped import ZipMember

_LOCAL_HEADER = struct.Struct("<4s22xHH")  # the signature, and the lengths of the name and the extras
_END = struct.Struct("<10xH10x")  # the count of entries, in the record that only a comment may follow
_MAX_COMMENT = _SEE_ZIP64 = 0xFFFF
_ENCRYPTED, _UTF8 = 0x1, 0x800
_MAX_RATIO = 1032  # deflate's best: 258 bytes from 2 bits


def entries_of(file: BinaryIO, blob: Blob) -> list[zipfile.ZipInfo]:
    try:
        with zipfile.ZipFile(file) as archive:
            entries = archive.infolist()
        # zipfile ignores the count, so a damaged length could hide entries from it.
        file.seek(max(blob.size - _END.size - _MAX_COMMENT, 0))
        tail = file.read(_END.size + _MAX_COMMENT)
        [count] = _END.unpack_from(tail, tail.rindex(b"PK\5\6", 0, len(tail) - _END.size + 4))
        if count not in (len(entries) % 2**16, _SEE_ZIP64):
            raise ValueError(f"it lists {len(entries):,} of its {count:,} files")
    except (zipfile.BadZipFile, NotImplementedError, ValueError, struct.error) as error:
        if isinstance(error.__context__, OSError):  # zipfile takes a failure to read for damage
            raise error.__context__ from None
        raise FormatError(f"{blob.label}: the zip archive is damaged or truncated ({error}).") from None
    return entries


def header_bytes(entry: zipfile.ZipInfo) -> int:
    """The length of an entry's own header up to the end of its name."""
    return _LOCAL_HEADER.size + len(_encoded_name(entry))


def _encoded_name(entry: zipfile.ZipInfo) -> bytes:
    return entry.orig_filename.encode("utf-8" if entry.flag_bits & _UTF8 else "cp437")


def data_start(blob: Blob, entry: zipfile.ZipInfo, name: str, header: bytes) -> int:
    """Where an entry's bytes begin, given what the archive holds from the start of its header."""
    if entry.header_offset >= 0 and len(header) >= header_bytes(entry):
        signature, named, extra = _LOCAL_HEADER.unpack_from(header)
        start: int = entry.header_offset + _LOCAL_HEADER.size + named + extra
        own_name = header[_LOCAL_HEADER.size : _LOCAL_HEADER.size + named]
        fits = start + entry.compress_size <= blob.size
        if fits and signature == b"PK\3\4" and own_name == _encoded_name(entry):
            return start
    raise _mismatch(blob, name)


def member_at(blob: Blob, entry: zipfile.ZipInfo, name: str, start: int) -> ZipMember:
    packed, size = entry.compress_size, entry.file_size
    deflated = entry.compress_type == zipfile.ZIP_DEFLATED
    if entry.flag_bits & _ENCRYPTED or not (deflated or entry.compress_type == zipfile.ZIP_STORED):
        raise FormatError(
            f"{blob.label}[{name!r}] is encrypted, or compressed with something other than deflate. "
            "Unzip it first."
        )
    if size > _MAX_RATIO * packed if deflated else size != packed:
        raise _mismatch(blob, name)
    return ZipMember(blob, name, start, packed, size, entry.CRC, deflated)


def _mismatch(blob: Blob, name: str) -> FormatError:
    return FormatError(f"{blob.label}[{name!r}] is damaged (the zip directory does not match it).")
